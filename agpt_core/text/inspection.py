"""How a corpus is read and split, for people to check before they train on it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from agpt_core.base.printable import counted
from agpt_core.base.workspace import Workspace
from agpt_core.text import spans
from agpt_core.text.file_choice import sources_by_role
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
    summary: str
    """The line that a launch prints."""
    sha256: str
    format: str
    field: str | None
    files: int
    document_mode: str
    documents: int
    """Running text counts as one."""
    copies: int
    near_copies: int
    empty_rows: int
    notes: list[str]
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
        if self.notes:
            facts["notes"] = " ".join(self.notes)
        return facts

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
        copies = {"copies": self.copies, "near-copies": self.near_copies}
        if found := [f"{count:,} are {kind}" for kind, count in copies.items() if count]:
            described += f"; {' and '.join(found)}, each in the split of its original"
        return described


def inspect_corpus(options: CorpusOptions, workspace: Workspace | None = None) -> Inspection:
    workspace = workspace or Workspace()
    split = read_split(options, workspace)
    facts = split.facts
    repeats = repeated_spans(split, workspace)
    parts = zip(_PARTS, split.parts(), strict=True)
    return Inspection(
        source=options.source,
        summary=split.summary(),
        sha256=facts.checksum,
        format=facts.format,
        field=", ".join(facts.fields) or None,
        files=sum(map(len, facts.files.values())),
        document_mode=split.options.documents,
        documents=split.documents or 1,
        copies=split.copies,
        near_copies=split.near_copies,
        empty_rows=facts.empty_rows,
        notes=_changes(split),
        characters=len(split.text),
        symbols=len(all_symbols(split, workspace)),
        skipped=list(facts.skipped),
        skipped_because=list(facts.skipped.values()),
        parts=[_view(split, role, part, repeats) for role, part in parts if part.characters],
    )


def reading_notes(split: SplitText) -> list[str]:
    """What a launch should say of a corpus beside its summary."""
    notes = _changes(split)
    if len(split.facts.checksums) > 1:
        roles = split.facts.checksums
        parts = [f"{_PARTS[role]} {_listed(_file_names(split, role))}" for role in roles]
        notes.append(f"Ready-made splits: {'; '.join(parts)}.")
    return notes


def _changes(split: SplitText) -> list[str]:
    """What was left out, or was not read as one might expect."""
    facts = split.facts
    skipped = [f"{name} ({reason})" for name, reason in facts.skipped.items()]
    if facts.empty_rows:
        skipped.insert(0, counted(facts.empty_rows, "row") + " without text")
    notes = [f"Skipped in {split.name}: {_listed(skipped)}."] if skipped else []
    if facts.mended_rows:
        notes.append(
            f"In {counted(facts.mended_rows, 'cell')} of {split.name}, a number is read as text, "
            "or a broken character as U+FFFD."
        )
    if facts.mentions:
        notes.append(f"{SEPARATOR} is read as text in {split.name}, where it ends no document.")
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


def _file_names(split: SplitText, role: Role) -> list[str]:
    """A named corpus has its name in place of files."""
    files = split.facts.files.get(role)
    if files == []:
        return [sources_by_role(split.options).get(role, split.name)]
    return [Path(file).name for file in files or []]


def _listed(names: list[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED])
    if len(names) > _MAX_LISTED:
        listed += f" and {len(names) - _MAX_LISTED:,} more"
    return listed
