"""Reading a corpus's files into one normalized text, which is cached until a file changes."""

import hashlib
import unicodedata
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import Field

from agpt_core.base.arrays import Longs
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace, json_array, json_value
from agpt_core.text.file_choice import (
    FileChoice,
    FileChooser,
    format_for,
    open_table,
    sources_by_role,
    total_size,
)
from agpt_core.text.files import TextFile, check_size, checksum, composed
from agpt_core.text.folders import Role, stamps, unchanged
from agpt_core.text.lists import LineKind, line_kind
from agpt_core.text.long_text import PIECE, LongText
from agpt_core.text.options import CorpusOptions, Format
from agpt_core.text.sources import NAMED
from agpt_core.text.symbols import END, SEPARATOR
from agpt_core.text.tables import BLANK, Table

_LONGEST_CLUSTER = 256


class TextWriter:
    """Normalizes and stores a streamed text, in which `END` closes a document.

    The result does not depend on where blocks end.
    """

    def __init__(self, name: str, workspace: Workspace, *, compose: bool = True) -> None:
        self.name = name
        self.compose = compose
        self._spool = workspace.spool(np.uint8)
        self._ends = workspace.spool(np.int64)
        self._checksum = hashlib.sha256()
        self._buffer: list[str] = []
        self._buffer_length = 0

    def write(self, block: str) -> None:
        self._buffer.append(block)
        self._buffer_length += len(block)
        if self._buffer_length >= PIECE:
            text = "".join(self._buffer)
            cut = _safe_cut(text)
            self._store(text[:cut])
            self._buffer = [text[cut:]]
            self._buffer_length = len(text) - cut

    def finish(self) -> tuple[LongText, Longs, str]:
        """The text, its documents' ends in bytes, and its checksum with separators spelled out."""
        self._store("".join(self._buffer))
        ends = self._ends.finish()
        return LongText.from_utf8(self._spool.finish(), ends), ends, self._checksum.hexdigest()

    def _store(self, text: str) -> None:
        utf8 = (composed(text) if self.compose else text).encode()
        self._checksum.update(utf8.replace(END.encode(), SEPARATOR.encode()))
        ends = np.flatnonzero(np.frombuffer(utf8, np.uint8) == ord(END))
        self._ends.append(ends + len(self._spool))
        self._spool.append(utf8)
        check_size(self.name, len(self._spool))


def separated(blocks: Iterable[str], mentions: Container[int] = ()) -> Iterator[str]:
    """A text with `END` for each separator, but for those whose number is in `mentions`."""
    number = 0
    held = ""
    for block in blocks:
        *closed, rest = (held + block).split(SEPARATOR)
        for text in closed:
            yield text + (SEPARATOR if number in mentions else END)
            number += 1
        cut = max(0, len(rest) - len(SEPARATOR) + 1)
        yield rest[:cut]
        held = rest[cut:]
    yield held


def _safe_cut(text: str) -> int:
    """An index near the end that does not part a letter from its accents."""
    last = len(text) - 1
    positions = range(last, last - _LONGEST_CLUSTER, -1)
    return next((position for position in positions if not _joins_previous(text[position])), last)


def _joins_previous(character: str) -> bool:
    is_hangul_vowel_or_final = "\u1160" <= character <= "\u11ff"
    return is_hangul_vowel_or_final or unicodedata.category(character).startswith("M")


_ROWS_BETWEEN_REPORTS = 1024


class SourceFacts(FileChoice):
    """How a corpus was read."""

    formats: list[Format] = Field(default_factory=list)
    fields: list[str] = Field(default_factory=list)
    empty_rows: int = 0
    mended_rows: int = 0
    lines: LineKind = "running"
    checksums: dict[Role, str] = Field(default_factory=dict)

    @property
    def format(self) -> str:
        return ", ".join(self.formats) or "text"

    @property
    def checksum(self) -> str:
        if len(self.checksums) == 1:
            return self.checksums["train"]
        return checksum(" ".join(f"{role} {value}" for role, value in self.checksums.items()))


class CorpusReader:
    """Reads the chosen files, each as text or as a table, and records where documents end."""

    def __init__(self, options: CorpusOptions, choice: FileChoice, workspace: Workspace) -> None:
        self.options = options
        self.workspace = workspace
        self.facts = SourceFacts(**choice.model_dump())
        self._total_bytes = total_size(
            Path(file) for files in choice.files.values() for file in files
        )
        self._bytes_done = 0

    def read(self) -> Arrays:
        check_size(self.options.source, self._total_bytes)
        arrays: Arrays = {}
        for role in ("train", "valid", "test"):
            if role in self.facts.files:
                source = sources_by_role(self.options).get(role, self.options.source)
                text, ends, self.facts.checksums[role] = self._read_part(role, source).finish()
                if len(text) <= len(ends):
                    raise self._empty_error(role, source)
                if role == "train" and not len(ends):
                    self.facts.lines = line_kind(text)
                arrays = {**arrays, **text.to_arrays(role), f"{role}.bytes": ends}
        return {**arrays, "facts": json_array(self.facts.model_dump(exclude=_CHOSEN))}

    def _read_part(self, role: Role, source: str) -> TextWriter:
        writer = TextWriter(source, self.workspace)
        if source in NAMED:
            self._copy([NAMED[source].read(role)], writer)
        paths = [Path(file) for file in self.facts.files[role]]
        formats = [format_for(path, self.options) for path in paths]
        beside_rows = self.facts.separates and any(format_ != "text" for format_ in formats)
        for path, format_ in zip(paths, formats, strict=True):
            _add_once(self.facts.formats, format_)
            if format_ != "text":
                self._copy_table(open_table(path, self.options, self.workspace), writer)
            else:
                last = self._copy(self._blocks(TextFile(path, self.options.encoding)), writer)
                if beside_rows or self.options.documents == "files":
                    writer.write(END)
                elif last != "\n" and Path(source).is_dir():
                    writer.write("\n")
            self._bytes_done += path.stat().st_size
        return writer

    def _blocks(self, file: TextFile) -> Iterator[str]:
        for block in file.blocks():
            self._report(file)
            yield block

    def _copy(self, blocks: Iterable[str], writer: TextWriter) -> str:
        """Returns the last character."""
        last = "\n"
        for block in filter(None, separated(blocks) if self.facts.separates else blocks):
            writer.write(block)
            last = block[-1]
        return last

    def _copy_table(self, table: Table, writer: TextWriter) -> None:
        if table.columns:
            _add_once(self.facts.fields, ",".join(table.columns))
        are_documents = self.facts.separates or self.options.documents == "files"
        for number, row in enumerate(table.rows()):
            if number % _ROWS_BETWEEN_REPORTS == 0:
                self._report(table.file)
            if not are_documents:
                writer.write(row if row.endswith("\n") else row + "\n")
            elif not (text := row.strip(BLANK)):
                self.facts.empty_rows += 1
            elif text.endswith(SEPARATOR):  # as rows that were made ready for training do
                writer.write(text.removesuffix(SEPARATOR) + END + END)
            else:
                writer.write(text + END)
        self.facts.mended_rows += table.mended

    def _report(self, file: TextFile) -> None:
        done = (self._bytes_done + file.bytes_read) / (self._total_bytes + 1)
        self.workspace.progress(min(done, 1), "reading the corpus")

    def _empty_error(self, role: Role, source: str) -> InputError:
        if self.facts.empty_rows:
            message = f"No row of {source} has text in {', '.join(map(repr, self.facts.fields))}."
            return InputError(message, "Name a column that has some in corpus.field.")
        if not Path(source).is_dir():
            return InputError(f"{source} is empty.", "Give a corpus with text in it.")
        message = (
            f"{source} is empty" if role == "train" else f"The {role} part of {source} is empty"
        )
        if self.facts.skipped:
            reasons = [f"{name} ({reason})" for name, reason in self.facts.skipped.items()]
            message += f" but for {', '.join(reasons[:5])}"
        if self.options.include:
            return InputError(f"{message}, as corpus.include sees it.", "Change its patterns.")
        return InputError(f"{message}.", "Give a folder with text in it.")


def _add_once(items: list, item: object) -> None:
    if item not in items:
        items.append(item)


_KEYS = {"source", "valid", "test", "format", "field", "header", "encoding"}
_CHOSEN = set(FileChoice.model_fields)


@dataclass(frozen=True)
class RawCorpus:
    """A corpus as it was read, before any shuffle or split."""

    texts: dict[Role, LongText]
    """In NFC and in the order of the files, with `END` after each document."""
    byte_ends: dict[Role, Longs]
    """Each text's `document_ends`, as offsets in its UTF-8."""
    facts: SourceFacts


def read_corpus(options: CorpusOptions, workspace: Workspace | None = None) -> RawCorpus:
    """Read the files that `options` name. A named corpus is downloaded if it is missing."""
    workspace = workspace or Workspace()
    for name in NAMED.keys() & options.sources():
        NAMED[name].fetch(lambda done: workspace.progress(done, "fetching the corpus"))
    sources = options.sources()
    before = stamps(sources)
    inputs = options.model_dump(mode="json", include=_KEYS) | {"stamps": before}

    def choose() -> Arrays:
        with unchanged(sources, before):
            return {"choice": json_array(FileChooser(options, workspace).choose().model_dump())}

    def read() -> Arrays:
        with unchanged(sources, before):
            return CorpusReader(options, choice, workspace).read()

    # Apart, so that the text is read once for "auto" and for the mode that it comes to.
    asked = options.model_dump(mode="json", include={"documents", "include"})
    choice = FileChoice(**json_value(workspace.cached("text", inputs | asked, choose)["choice"]))
    inputs |= choice.model_dump(include={"files", "separates"})
    inputs["files_are_documents"] = options.documents == "files"
    arrays = workspace.cached("text", inputs, read)
    facts = SourceFacts(**json_value(arrays["facts"]), **choice.model_dump())
    if options.sha256 not in (None, facts.checksum):
        raise InputError(
            f"{options.source} has changed since its checksum was recorded, from "
            f"{str(options.sha256)[:12]} to {facts.checksum[:12]}, or this agpt reads it "
            "differently.",
            "Put the old text back, or start a new run. A preset pins the text in corpus.sha256.",
        )
    texts = {role: LongText.from_arrays(arrays, role) for role in facts.checksums}
    return RawCorpus(texts, {role: arrays[f"{role}.bytes"] for role in texts}, facts)
