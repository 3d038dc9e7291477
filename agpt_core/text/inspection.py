"""How a corpus is read and split, for people to check before they train on it."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from agpt_core.base.printable import counted
from agpt_core.base.workspace import Workspace
from agpt_core.text import spans
from agpt_core.text.folders import Role
from agpt_core.text.options import CorpusOptions
from agpt_core.text.overlap import repeated_spans
from agpt_core.text.split import Part, SplitText, read_split
from agpt_core.text.symbols import END, SEPARATOR
from agpt_core.text.vocabulary import all_symbols

_PREVIEW_CHARACTERS = 240
_MAX_LISTED = 8
_PARTS: dict[Role, str] = {"train": "train", "valid": "validation", "test": "held-out"}


@dataclass(frozen=True)
class PartView:
    name: str
    characters: int
    documents: int
    repeated: int
    """The characters that repeat earlier text. Only a ready-made part scores them."""
    files: list[str]
    """The files of a ready-made split."""
    opening: str

    def summary(self) -> str:
        clauses = [counted(self.characters, "character")]
        if self.documents:
            clauses.append(counted(self.documents, "document"))
        if self.files:
            clauses.append(f"from {_listed(self.files)}")
        if self.repeated:
            fate = "scored" if self.files else "not scored"
            clauses.append(f"{self.repeated / self.characters:.1%} repeats, which are {fate}")
        return ", ".join(clauses)


@dataclass(frozen=True)
class Inspection:
    source: str
    sha256: str
    format: str
    field: str | None
    files: int
    document_mode: str
    documents: int
    """Running text counts as one."""
    copies: int
    empty_rows: int
    characters: int
    symbols: int
    skipped: list[str]
    skipped_because: list[str]
    parts: list[PartView]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def facts(self) -> dict[str, str]:
        """Labelled lines for display. `PartView.summary` describes the parts."""
        facts = {"read as": self._read_as(), "documents": self._documents()}
        facts["size"] = f"{counted(self.characters, 'character')}, {self.symbols:,} distinct"
        reasons = zip(self.skipped, self.skipped_because, strict=True)
        if skipped := _skipped(reasons, self.empty_rows):
            facts["skipped"] = skipped
        return facts

    def summary(self) -> str:
        """The main facts in one line."""
        clauses = [self._read_as()]
        if self.parts[0].documents:
            clauses.append(counted(self.documents, "document"))
        clauses.append(counted(self.characters, "character"))
        if self.skipped:
            clauses.append(f"{len(self.skipped):,} skipped")
        return ", ".join(clauses)

    def _read_as(self) -> str:
        clauses = [self.format]
        if self.field:
            clauses.append(f"column {self.field}")
        if self.files > 1:
            clauses.append(f"{self.files:,} files")
        return ", ".join(clauses)

    def _documents(self) -> str:
        if not self.parts[0].documents:
            return "none: running text, which is cut in order"
        what = {"lines": "one on each line", "files": "one in each file"}.get(self.document_mode)
        what = what or ("one in each row" if self.field else f"separated by {SEPARATOR}")
        described = f"{self.documents:,}, {what}, shuffled"
        if self.copies:
            described += f"; {self.copies:,} are copies, kept on one side"
        return described


def inspect_corpus(options: CorpusOptions, workspace: Workspace | None = None) -> Inspection:
    workspace = workspace or Workspace()
    split = read_split(options, workspace)
    facts = split.facts
    repeats = repeated_spans(split, workspace)
    parts = zip(_PARTS, split.parts(), strict=True)
    return Inspection(
        source=options.source,
        sha256=facts.checksum,
        format=facts.format,
        field=", ".join(facts.fields) or None,
        files=sum(map(len, facts.files.values())),
        document_mode=split.options.documents,
        documents=sum(part.documents for part in split.parts()) or 1,
        copies=split.copies,
        empty_rows=facts.empty_rows,
        characters=len(split.text),
        symbols=len(all_symbols(split, workspace)),
        skipped=list(facts.skipped),
        skipped_because=list(facts.skipped.values()),
        parts=[_view(split, role, part, repeats) for role, part in parts if part.characters],
    )


def reading_notes(split: SplitText) -> list[str]:
    """What a launch should say of a corpus that it did not simply read as running text."""
    facts = split.facts
    notes = []
    if skipped := _skipped(facts.skipped.items(), facts.empty_rows):
        notes.append(f"Skipped in {split.name}: {skipped}.")
    if split.is_list:
        notes.append(f"{split.name} is read as a list, whose lines are shuffled.")
    if len(facts.checksums) > 1:
        parts = [f"{_PARTS[role]} {_listed(_file_names(split, role))}" for role in facts.files]
        notes.append(f"Ready-made splits: {'; '.join(parts)}.")
    return notes


def _view(split: SplitText, role: Role, part: Part, repeats: spans.Spans) -> PartView:
    return PartView(
        name=_PARTS[role],
        characters=len(part.characters),
        documents=part.documents,
        repeated=spans.length(spans.clipped(repeats, part.characters)),
        files=_file_names(split, role) if len(split.facts.checksums) > 1 else [],
        opening=split.text.read(part.characters[:_PREVIEW_CHARACTERS]).replace(END, SEPARATOR),
    )


def _skipped(reasons: Iterable[tuple[str, str]], empty_rows: int) -> str:
    skipped = [f"{name} ({reason})" for name, reason in reasons]
    if empty_rows:
        skipped.insert(0, counted(empty_rows, "row") + " without text")
    return _listed(skipped)


def _file_names(split: SplitText, role: Role) -> list[str]:
    return [Path(file).name for file in split.facts.files.get(role, [])]


def _listed(names: list[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED])
    if len(names) > _MAX_LISTED:
        listed += f" and {len(names) - _MAX_LISTED:,} more"
    return listed
