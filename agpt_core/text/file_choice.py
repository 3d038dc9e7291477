"""Choosing a corpus's files: which are read, as which part, and what closes their documents."""

import re
from collections import Counter
from collections.abc import Container, Iterable
from contextlib import closing, suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.text import folders
from agpt_core.text.files import ARROW, LFS_POINTER, TextFile
from agpt_core.text.folders import EVERY_FILE, Role, files_of, including
from agpt_core.text.options import AS_TEXT, CorpusOptions, Format, SettingNeeded
from agpt_core.text.sources import NAMED
from agpt_core.text.symbols import SEPARATOR
from agpt_core.text.tables import NotATable, Table, format_of, holds_json_lines


class FileChoice(BaseModel):
    """Which files make up a corpus, and what closes a document in them."""

    model_config = ConfigDict(defer_build=True)

    files: dict[Role, list[str]] = {}
    skipped: dict[str, str] = {}
    """Why each file was skipped, by its path inside the folder."""
    separates: bool = False
    """Whether rows and separators close documents. If not, both are running text."""
    mentions: int = 0
    """How often the separator stands in a text file as text."""


_MAIN_SHARE = 0.8
"""Of a folder's bytes, what its tables or its other files must hold to be the corpus alone."""
_MENTION = re.compile(rf"""[ "'`“‘(\[*_=]{re.escape(SEPARATOR)}[ "'`”’)\]*_.,:;]""")
_MANY_MENTIONS = 20
_ENOUGH_SEPARATORS = 1000


class FileChooser:
    """Decides what is certain about a corpus's files, and else raises `SettingNeeded`."""

    def __init__(self, options: CorpusOptions, workspace: Workspace) -> None:
        self.options = options
        self.workspace = workspace
        self.choice = FileChoice()
        self._every_file = options.include == (EVERY_FILE["include"],)

    def choose(self) -> FileChoice:
        options = self.options
        given = sources_by_role(options)
        del given["train"]
        parts = {role: list(self._files(source, ()).values()) for role, source in given.items()}
        taken = {path.resolve() for paths in parts.values() for path in paths}
        own = self._files(options.source, taken)
        roles = folders.ready_made_roles(options.source, list(own), self._every_file)
        parts["train"] = []
        for named_part in NAMED[options.source].parts if options.source in NAMED else ():
            parts.setdefault(named_part, [])
        for name, path in own.items():
            role = roles.get(name) if roles else "train"
            if role is None:
                self.choice.skipped[name] = "not named as a split"
            elif role in given:
                self.choice.skipped[name] = f"corpus.{role} takes its place"
            else:
                parts.setdefault(role, []).append(path)
        for role, paths in parts.items():
            # Tables come first, since a text file beside them is a document too.
            paths.sort(key=lambda path: format_for(path, options) == "text")
            self.choice.files[role] = [str(path.absolute()) for path in paths]
        self.choice.separates = self._separates(parts["train"])
        return self.choice

    def _file(self, path: Path) -> TextFile:
        return TextFile(path, self.options.encoding)

    def _files(self, source: str, taken: Container[Path]) -> dict[str, Path]:
        """The files of one source, by their paths inside it."""
        if source in NAMED:
            return {}
        paths = files_of(source)
        if Path(source).is_dir():
            found = {path.relative_to(source).as_posix(): path for path in paths}
            chosen = self._in_folder(source, found, taken)
        elif kind := self._binary_kind(paths[0]):
            raise self._file(paths[0]).refusal(kind)
        else:
            chosen = {paths[0].name: paths[0]}
        texts = [path for path in chosen.values() if format_for(path, self.options) == "text"]
        records = [p for p in texts if not self.options.format and holds_json_lines(self._file(p))]
        if total_size(records) > total_size(chosen.values()) / 2:
            choices = {"for the text of its records": {"format": "jsonl"}} | AS_TEXT
            raise SettingNeeded(f"{records[0]} holds JSON lines, but is not named so.", choices)
        return chosen

    def _binary_kind(self, path: Path) -> str | None:
        kind = self._file(path).binary_kind()
        return None if format_for(path, self.options) == "parquet" and kind != LFS_POINTER else kind

    def _in_folder(
        self, source: str, found: dict[str, Path], taken: Container[Path]
    ) -> dict[str, Path]:
        files = {}
        unread = []
        for name, path in found.items():
            if not folders.is_included(name, self.options.include) or path.resolve() in taken:
                continue
            kind = self._binary_kind(path)
            if kind == LFS_POINTER and folders.is_data(name):
                raise self._file(path).refusal(kind)
            if kind:
                self.choice.skipped[name] = kind
                unread += [path] * (kind == ARROW)
            else:
                files[name] = path
        about = [name for name in files if folders.is_about_data(name)]
        data = {name: path for name, path in files.items() if name not in about}
        if unread and (not data or total_size(unread) > total_size(data.values())):
            raise self._file(unread[0]).refusal(ARROW)
        tables = self._tables(source, data)
        texts = [name for name, path in data.items() if format_for(path, self.options) == "text"]
        if tables and texts and not self._every_file:
            in_tables = total_size(data[name] for name in tables)
            share = in_tables / (in_tables + total_size(data[name] for name in texts) or 1)
            if share >= _MAIN_SHARE or self.options.field:
                self.choice.skipped |= dict.fromkeys(texts, "not a table")
                texts = []
            elif share <= 1 - _MAIN_SHARE:
                self.choice.skipped |= dict.fromkeys(tables, "a table among text files")
                tables = []
            else:
                raise SettingNeeded(
                    f"{source} holds tables, such as {tables[0]}, and text, such as {texts[0]}.",
                    {
                        "for the tables": including(tables, texts),
                        "for the text": including(texts, tables),
                        "for both": EVERY_FILE,
                    },
                )
        # Among notes or code, a README is one more file of the kind.
        is_data_set = data and all(map(folders.is_data, texts)) and not self._every_file
        chosen = {*tables, *texts}
        for name in about:
            if is_data_set or format_of(files[name]) != "text":
                self.choice.skipped[name] = "about the data"
            else:
                chosen.add(name)
        return {name: path for name, path in files.items() if name in chosen}

    def _tables(self, source: str, files: dict[str, Path]) -> list[str]:
        """Those that have a text column, or are too broken to tell."""
        options = self.options
        names = [name for name, path in files.items() if format_for(path, options) != "text"]
        columns: dict[str, str | None] = {}
        lacking: list[InputError] = []
        for name in names:
            try:
                with closing(open_table(files[name], options, self.workspace)) as table:
                    if table.columns:
                        columns[name] = ",".join(table.columns)
            except NotATable as error:
                wanted = f"column {options.field!r}" if options.field else "text column"
                self.choice.skipped[name] = f"no {wanted}"
                lacking.append(error)
            except InputError:  # reading it says why, if it is read
                columns[name] = None
        if lacking and not columns and (options.field or len(names) == len(files)):
            raise lacking[0]
        is_main = total_size(files[name] for name in columns) > total_size(files.values()) / 2
        known = {name: column for name, column in columns.items() if column}
        if known and is_main and not options.field and not self._every_file:
            main = max(known, key=lambda name: files[name].stat().st_size)
            alike = [name for name in known if known[name].casefold() == known[main].casefold()]
            for other in (name for name in columns if name not in alike):
                if other not in known:
                    with suppress(SettingNeeded):  # a broken file is named first
                        open_table(files[other], options, self.workspace).close()
                raise SettingNeeded(
                    f"In {source}, {main} has its text in {known[main]!r}, and {other} does not.",
                    {"to read only the tables with that column": {"field": known[main]}},
                )
        return list(columns)

    def _separates(self, paths: list[Path]) -> bool:
        """The separator closes documents if most of the text is in files where it does."""
        options = self.options
        if options.documents == "separator":
            return True
        if any(format_for(path, options) != "text" for path in paths):
            return options.documents != "none"
        if options.source in NAMED:
            return SEPARATOR in NAMED[options.source].read()
        sizes: Counter[str] = Counter()
        total = 0
        for path in paths:
            count = mentions = 0
            for block in self._file(path).blocks():
                self.workspace.progress(0, "reading the corpus")
                if found := block.count(SEPARATOR):
                    count += found
                    mentions += len(_MENTION.findall(block))
                if count >= _ENOUGH_SEPARATORS:
                    break
            total += count
            if 2 * mentions < count:
                sizes["separated"] += path.stat().st_size
            elif mentions >= _MANY_MENTIONS:
                sizes["unclear"] += path.stat().st_size
        if total > 1 and sizes["separated"] > total_size(paths) / 2:
            return True
        if options.documents == "auto" and sizes["unclear"] > total_size(paths) / 2:
            raise SettingNeeded(
                f"In {options.source}, {SEPARATOR} stands between spaces, quotes or brackets.",
                {
                    "if it ends documents": {"documents": "separator"},
                    "if it is only mentioned": {"documents": "none"},
                },
            )
        self.choice.mentions = total
        return False


def sources_by_role(options: CorpusOptions) -> dict[Role, str]:
    named: dict[Role, str | None] = {"valid": options.valid, "test": options.test}
    return {"train": options.source, **{role: source for role, source in named.items() if source}}


def format_for(path: Path, options: CorpusOptions) -> Format:
    return options.format or format_of(path)


def open_table(path: Path, options: CorpusOptions, workspace: Workspace) -> Table:
    file = TextFile(path, options.encoding)
    return Table(file, format_for(path, options), options, workspace.scratch)


def total_size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)
