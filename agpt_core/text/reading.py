"""Reading a corpus's files into one normalized text, which is cached until a file changes."""

import hashlib
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace, json_array, json_value
from agpt_core.text.files import TextFile, check_size, checksum, composed
from agpt_core.text.folders import Role, files_of, is_included, ready_made_roles, stamps, unchanged
from agpt_core.text.lists import is_list
from agpt_core.text.long_text import PIECE, LongText
from agpt_core.text.options import CorpusOptions, Format
from agpt_core.text.sources import NAMED
from agpt_core.text.symbols import END, SEPARATOR
from agpt_core.text.tables import NotATable, format_of, table_rows

_LONGEST_CLUSTER = 256


class TextWriter:
    """Normalizes and stores a streamed text. The result does not depend on where blocks end."""

    def __init__(self, name: str, workspace: Workspace, *, compose: bool = True) -> None:
        self.name = name
        self.compose = compose
        self.separators = 0
        self._spool = workspace.spool(np.uint8)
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

    def finish(self) -> tuple[LongText, str]:
        """The text, and its checksum with the separators spelled out."""
        self._store("".join(self._buffer))
        return LongText.from_utf8(self._spool.finish()), self._checksum.hexdigest()

    def _store(self, text: str) -> None:
        utf8 = (composed(text) if self.compose else text).encode()
        self._checksum.update(utf8)
        shortened = utf8.replace(SEPARATOR.encode(), END.encode())
        self.separators += (len(utf8) - len(shortened)) // (len(SEPARATOR) - len(END))
        self._spool.append(shortened)
        check_size(self.name, len(self._spool))


def _safe_cut(text: str) -> int:
    """An index near the end that splits neither a separator, nor a letter from its accents."""
    last = len(text) - len(SEPARATOR)
    positions = range(last, last - _LONGEST_CLUSTER, -1)
    cut = next((position for position in positions if not _joins_previous(text[position])), last)
    straddling = text.find(SEPARATOR, cut - len(SEPARATOR) + 1, cut + len(SEPARATOR) - 1)
    return cut if straddling < 0 else straddling


def _joins_previous(character: str) -> bool:
    is_hangul_vowel_or_final = "\u1160" <= character <= "\u11ff"
    return is_hangul_vowel_or_final or unicodedata.category(character).startswith("M")


_ROWS_BETWEEN_REPORTS = 1024


class SourceFacts(BaseModel):
    """How a corpus was read."""

    model_config = ConfigDict(defer_build=True)

    formats: list[Format] = []
    fields: list[str] = []
    files: dict[Role, list[str]] = {}
    skipped: dict[str, str] = {}
    """Why each file was skipped, by its path inside the folder."""
    empty_rows: int = 0
    has_separators: bool = False
    is_list: bool = False
    checksums: dict[Role, str] = {}

    @property
    def format(self) -> str:
        return ", ".join(self.formats) or "text"

    @property
    def checksum(self) -> str:
        if len(self.checksums) == 1:
            return self.checksums["train"]
        return checksum(" ".join(f"{role} {value}" for role, value in self.checksums.items()))


class CorpusReader:
    """Chooses a corpus's files, and reads each as text or as a table."""

    def __init__(self, options: CorpusOptions, workspace: Workspace) -> None:
        self.options = options
        self.workspace = workspace
        self.facts = SourceFacts()
        self._names: dict[Path, str] = {}
        """The relative path of each file that was found in a folder."""
        self._total_bytes = 1
        self._bytes_done = 0

    def read(self) -> tuple[dict[Role, LongText], SourceFacts]:
        sources = self._sources()
        files = self._choose_files(sources)
        self._total_bytes += sum(path.stat().st_size for paths in files.values() for path in paths)
        check_size(self.options.source, self._total_bytes - 1)
        texts = {}
        for role in ("train", "valid", "test"):
            if role in files:
                source = sources.get(role, self.options.source)
                texts[role] = self._read_part(role, source, files[role])
        self.facts.is_list = is_list(texts["train"])
        return texts, self.facts

    def _sources(self) -> dict[Role, str]:
        sources: dict[Role, str] = {"train": self.options.source}
        if self.options.valid:
            sources["valid"] = self.options.valid
        if self.options.test:
            sources["test"] = self.options.test
        return sources

    def _choose_files(self, sources: dict[Role, str]) -> dict[Role, list[Path]]:
        files = {role: self._text_files(source) for role, source in sources.items()}
        given = {path.resolve() for role in files if role != "train" for path in files[role]}
        in_folder = [path for path in files["train"] if path in self._names]
        if not in_folder:
            return files
        roles = ready_made_roles({self._names[path]: path.stat().st_size for path in in_folder})
        files["train"] = []
        for path in in_folder:
            name = self._names[path]
            role = roles.get(name) if roles else "train"
            if path.resolve() in given:
                continue
            if role is None:
                self.facts.skipped[name] = "not named as a split"
            elif role != "train" and role in sources:
                self.facts.skipped[name] = f"corpus.{role} takes its place"
            else:
                files.setdefault(role, []).append(path)
        return files

    def _text_files(self, source: str) -> list[Path]:
        if source in NAMED:
            return []
        paths = files_of(source)
        if not Path(source).is_dir():
            self._refuse_unless_text(paths[0])
            return paths
        chosen = []
        for path in paths:
            name = path.relative_to(source).as_posix()
            if not is_included(name, self.options.include):
                continue
            self._names[path] = name
            if other := self._binary_kind(path):
                self.facts.skipped[name] = other
            else:
                chosen.append(path)
        return chosen

    def _format_of(self, path: Path) -> Format:
        return self.options.format or format_of(path)

    def _binary_kind(self, path: Path) -> str | None:
        if self._format_of(path) == "parquet":
            return None
        return TextFile(path, self.options.encoding).binary_kind()

    def _refuse_unless_text(self, path: Path) -> None:
        other = self._binary_kind(path)
        if other == "an archive":
            raise InputError(
                f"{path} is an archive, or an office document.",
                "Unpack it and give the folder, or save it as text or CSV.",
            )
        if other:
            raise InputError(
                f"{path} is not text: it is binary, or holds NULs from its first lines on.",
                "Save it as text. If it is UTF-16, say so: --encoding utf-16-le, "
                "or corpus.encoding.",
            )

    def _read_part(self, role: Role, source: str, paths: list[Path]) -> LongText:
        writer = TextWriter(source, self.workspace)
        if source in NAMED:
            writer.write(NAMED[source].read())
        has_tables = False
        # Tables come first, since a text file beside them is a document too.
        for path in sorted(paths, key=lambda path: self._format_of(path) == "text"):
            file = TextFile(path, self.options.encoding)
            if self._format_of(path) == "text":
                is_document = has_tables or self.options.documents == "files"
                self._copy_text(file, writer, is_document)
            elif self._copy_table(file, writer):
                has_tables = True
            else:
                continue
            self._bytes_done += path.stat().st_size
            self.facts.files.setdefault(role, []).append(str(path.absolute()))
            _add_once(self.facts.formats, self._format_of(path))
        text, self.facts.checksums[role] = writer.finish()
        if len(text) <= writer.separators:
            raise self._empty_error(role, source)
        if role == "train":
            self.facts.has_separators = writer.separators > 0
        return text

    def _copy_text(self, file: TextFile, writer: TextWriter, is_document: bool) -> None:
        last = "\n"
        for block in filter(None, file.blocks()):
            writer.write(block)
            last = block[-1]
            self._report(file)
        if is_document:
            writer.write(SEPARATOR)
        elif file.path in self._names and last != "\n":
            writer.write("\n")

    def _copy_table(self, file: TextFile, writer: TextWriter) -> bool:
        """False if it turns out to be a folder's other data, such as a package.json."""
        options = self.options
        rows = table_rows(file, self._format_of(file.path), options.field, self.workspace.scratch)
        try:
            for number, (column, text) in enumerate(rows):
                if number % _ROWS_BETWEEN_REPORTS == 0:
                    _add_once(self.facts.fields, column)
                    self._report(file)
                if text:
                    writer.write(text + SEPARATOR)
                else:
                    self.facts.empty_rows += 1
        except NotATable:
            if file.path not in self._names:
                raise
            wanted = f"column {options.field!r}" if options.field else "text column"
            self.facts.skipped[self._names[file.path]] = f"no {wanted}"
            return False
        return True

    def _report(self, file: TextFile) -> None:
        done = (self._bytes_done + file.bytes_read) / self._total_bytes
        self.workspace.progress(min(done, 1), "reading the corpus")

    def _empty_error(self, role: Role, source: str) -> InputError:
        if self.facts.empty_rows:
            message = f"No row of {source} has text in {', '.join(map(repr, self.facts.fields))}."
            return InputError(message, "Name another column: --set corpus.field=NAME.")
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


_KEYS = {"source", "valid", "test", "format", "field", "include", "encoding"}


@dataclass(frozen=True)
class RawCorpus:
    """A corpus as it was read, before any shuffle or split."""

    texts: dict[Role, LongText]
    """In NFC and in the order of the files, with `END` after each row of a table."""
    facts: SourceFacts


def read_corpus(options: CorpusOptions, workspace: Workspace | None = None) -> RawCorpus:
    """Read the files that `options` name. A named corpus is downloaded if it is missing."""
    workspace = workspace or Workspace()
    sources = options.sources()
    for name in NAMED.keys() & sources:
        NAMED[name].fetch(lambda done: workspace.progress(done, "fetching the corpus"))
    inputs = options.model_dump(mode="json", include=_KEYS)
    inputs["files_are_documents"] = options.documents == "files"
    inputs["files"] = stamps(sources)

    def read() -> Arrays:
        with unchanged(sources, inputs["files"]):
            texts, facts = CorpusReader(options, workspace).read()
        arrays = {"facts": json_array(facts.model_dump())}
        for role, text in texts.items():
            arrays |= text.to_arrays(role)
        return arrays

    arrays = workspace.cached("text", inputs, read)
    facts = SourceFacts(**json_value(arrays["facts"]))
    _check_pinned(options, facts)
    return RawCorpus({role: LongText.from_arrays(arrays, role) for role in facts.checksums}, facts)


def read_source(source: str, encoding: str = "utf-8") -> str:
    """A corpus as one string, for those that are small."""
    texts = read_corpus(CorpusOptions(source=source, encoding=encoding)).texts
    return "".join(map(str, texts.values())).replace(END, SEPARATOR)


def _check_pinned(options: CorpusOptions, facts: SourceFacts) -> None:
    if options.sha256 is None or options.sha256 == facts.checksum:
        return
    raise InputError(
        f"{options.source} has changed since its checksum was recorded, "
        f"from {options.sha256[:12]} to {facts.checksum[:12]}, or this agpt reads it differently.",
        "Put the old text back, or start a new run. A preset pins the text in corpus.sha256.",
    )
