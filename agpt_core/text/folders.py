"""Which of a folder's files are its corpus, and whether they have changed."""

import glob
import os
import posixpath
import re
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple

from agpt_core.base.errors import InputError, suggest
from agpt_core.base.files import RECORD_SUFFIX
from agpt_core.text.files import composed
from agpt_core.text.options import Choice, SettingNeeded
from agpt_core.text.sources import NAMED
from agpt_core.text.tables import format_of, suffix_of

Role = Literal["train", "valid", "test"]

_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}
_ROLES: dict[str, Role] = {
    "train": "train",
    "training": "train",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
    "test": "test",
    "testing": "test",
}
_EVALUATION = ("eval", "evaluation", "heldout", "holdout")
"""They name the test part or, beside one, the validation part."""
_SCRIPT = re.compile(
    r"\.(py|ipynb|sh|bat|ps1|[jt]sx?|c|cc|cpp|cu|h|rs|go|java|jl|r|m|lua|rb|ya?ml|toml|cfg|ini)"
)
"""With such a suffix, `train` and `test` say what a file does."""
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ABOUT = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)(\.(md|txt|rst|cff|bib))?"
    r"|(?-i:([A-Z]+[-_])?(README|LICEN[CS]E))([-_.].*)?"
    r"|(dataset_(infos?|dict)|state|(dataset-)?metadata)\.json",
    re.IGNORECASE,
)
EVERY_FILE: Choice = {"include": "*"}
"""With it, no file is left out for its name or for being of another kind than the rest."""


def files_of(source: str) -> list[Path]:
    """A file itself, or every file below a folder that is not hidden, in order of name."""
    path = Path(source)
    if os.path.isdir(source):  # noqa: PTH112 (Path's own tests raise on an overlong name)
        return sorted(_walk(path), key=lambda file: [composed(part) for part in file.parts])
    if not os.path.exists(source):  # noqa: PTH110
        hint = f"Give a file, a folder or a name. {suggest(path.name, NAMED)}"
        raise InputError(f"There is no corpus at {source}.", hint)
    if not path.is_file():
        raise InputError(
            f"{source} is not a file, and each run must be able to reread it.",
            "Save it to a file first.",
        )
    return [path]


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.", "Check the path.")

    files: list[Path] = []
    root = folder.resolve()
    linked: set[Path] = set()

    def is_new(path: Path) -> bool:
        """A link is followed unless it leads to files that are read anyway, or around them."""
        if not path.is_symlink():
            return True
        target = path.resolve()
        if root.is_relative_to(target) or any(map(target.is_relative_to, (root, *linked))):
            return False
        linked.add(target)
        return True

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [n for n in sorted(folders) if _is_visible(n) and is_new(Path(parent, n))]
        files += [Path(parent, name) for name in filter(_is_visible, names)]
    return [file for file in files if file.is_file() and not file.name.endswith(RECORD_SUFFIX)]


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def is_included(name: str, patterns: Sequence[str]) -> bool:
    """`name` is a path inside the folder. A pattern without a slash fits a file at any depth."""
    parts = composed(name).lower().split("/")
    for pattern in patterns:
        wanted = composed(pattern).lower().removeprefix("./").split("/")
        if _glob_matches(parts, wanted if "/" in pattern else ["**", *wanted]):
            return True
    return not patterns


def _glob_matches(parts: list[str], wanted: list[str]) -> bool:
    if not wanted:
        return not parts
    if wanted[0] in ("**", ""):
        return any(_glob_matches(parts[skipped:], wanted[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], wanted[0]) and _glob_matches(parts[1:], wanted[1:])


def including(names: Collection[str], others: Collection[str]) -> Choice:
    """A value of `corpus.include` that takes some of a folder's files, and none of the others."""

    def literal(text: str) -> str:
        return glob.escape(text).replace(",", "?")

    by_suffix = ["*" + literal(Path(name).suffix or Path(name).name) for name in names]
    by_folder = [literal(name.partition("/")[0]) + "/" * ("/" in name) for name in names]
    by_start = [literal(re.split(r"(?<=\D)\d", name)[0]) + "*" for name in names]
    for patterns in (by_suffix, by_folder, by_start, [f"./{literal(name)}" for name in names]):
        patterns = list(dict.fromkeys(patterns))
        if not any(is_included(other, patterns) for other in others):
            break
    return {"include": ",".join(patterns)}


def is_data(name: str) -> bool:
    """Whether a file is named as a table or as plain text, and not as code or markup."""
    return suffix_of(Path(name)) in ("", ".txt") or format_of(Path(name)) != "text"


def is_about_data(name: str) -> bool:
    return bool(_ABOUT.fullmatch(Path(name).name))


def ready_made_roles(source: str, names: Sequence[str], every_file: bool) -> dict[str, Role]:
    """The split that each file is named for, by relative path. Empty unless there are splits.

    The splits of one set have the same name up to the word for the split.
    """
    # A folder that holds them all names no split.
    shared = len(posixpath.commonpath([posixpath.dirname(n) for n in names])) if names else 0
    found = {name: word for name in names if (word := _split_word(name[shared:]))}
    are_tables = all(format_of(Path(name)) != "text" for name in found)
    sets: dict[str, list[str]] = {}
    for name, (prefix, _) in found.items():
        sets.setdefault(prefix, []).append(name)

    def words(members: Iterable[str]) -> set[str]:
        return {_ROLES.get(found[name][1], "eval") for name in members}

    trained = [members for members in sets.values() if "train" in words(members)]
    if not are_tables:  # a story may have a train in its title
        trained = [members for members in trained if len(words(members)) > 1]
    if len(trained) > 1 and not every_file:
        first, second = trained[0][0], trained[1][0]
        one = including(trained[0], set(names) - set(trained[0]))
        message = f"{source} holds more than one data set: {first} and {second}."
        raise SettingNeeded(message, {"for the first": one, "to merge them": EVERY_FILE})
    members = list(found) if are_tables else [name for members in trained for name in members]
    if not trained or len(words(members)) == 1:
        if not every_file:
            _refuse_lone_evaluation(source, names)
        return {}
    suffixes = {suffix_of(Path(name)) for name in members}
    strays = [n for n in set(names) - set(members) if suffix_of(Path(n)) in suffixes]
    if strays := sorted(name for name in strays if not is_about_data(name)):
        if every_file or not all(map(is_data, members)):  # such as train.md, test.md and faq.md
            return {}
        choices = {"for the splits": including(members, set(names) - set(members))}
        message = f"{source} holds files that are named as splits, and {strays[0]}, which is not."
        raise SettingNeeded(message, choices | {"to split all its files as one text": EVERY_FILE})
    evaluation: Role = "valid" if "test" in words(members) else "test"
    return {name: _ROLES.get(found[name][1], evaluation) for name in members}


def _refuse_lone_evaluation(source: str, names: Sequence[str]) -> None:
    """`test.jsonl` beside `data.jsonl` is not trained on unasked."""
    stems = {name.lower().partition(".")[0]: name for name in names}
    roles = _ROLES | dict.fromkeys(_EVALUATION, "valid" if "test" in stems else "test")
    lone = {roles[stem]: name for stem, name in stems.items() if stem in roles}
    if "train" not in lone and 0 < len(lone) < len(names) and all(map(is_data, names)):
        given: Choice = {role: str(Path(source, name)) for role, name in lone.items()}
        message = f"{source} holds {min(lone.values())}, but no file that is named for training."
        raise SettingNeeded(message, {"to hold it out": given, "to train on it": EVERY_FILE})


def _split_word(name: str) -> tuple[str, str] | None:
    """The path up to the first word that names a split, and that word."""
    is_script = _SCRIPT.fullmatch(suffix_of(Path(name)))
    for found in _WORD.finditer(posixpath.dirname(name) if is_script else name):
        if (word := found[0].lower().removesuffix("set")) in (*_ROLES, *_EVALUATION):
            return name[: found.start()].lower(), word
    return None


_SECOND = 10**9


class FileStamp(NamedTuple):
    path: str
    size: int = 0
    inode: int = 0
    modified: int = 0
    changed: int = 0
    """The ctime, which moves with every write, even one that restores `modified`."""


def stamps(sources: Sequence[str]) -> list[FileStamp]:
    found = []
    for source in sources:
        if source in NAMED:
            # A corpus without files comes with Python.
            found += [_stamp(path) for path in NAMED[source].paths()] or [FileStamp(sys.version)]
        else:
            found += [_stamp(path) for path in files_of(source)]
    return found


@contextmanager
def unchanged(sources: Sequence[str], before: Sequence[FileStamp]) -> Iterator[None]:
    """Raise if, after the block, any file differs from its stamp in `before`."""
    _wait_for_clock_tick(max((stamp.changed for stamp in before), default=0))
    yield
    for stamp in set(stamps(sources)) ^ set(before):
        message = f"{stamp.path} changed while the corpus was being read."
        raise InputError(message, "Try again when it is written.")


def _stamp(path: Path) -> FileStamp:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    times = (status.st_mtime_ns, status.st_ctime_ns)
    return FileStamp(str(path.absolute()), status.st_size, status.st_ino, *times)


def _wait_for_clock_tick(changed: int) -> None:
    """A second write within one tick of the file system's clock would leave the same stamp."""
    tick = 2.0 if changed % _SECOND == 0 else 0.02
    age = (time.time_ns() - changed) / _SECOND
    if 0 <= age < tick:
        time.sleep(tick - age)
