"""Which of a folder's files are its corpus, and whether they have changed."""

import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple

from agpt_core.base.errors import InputError, suggest
from agpt_core.text.files import RECORD_SUFFIX, composed
from agpt_core.text.sources import NAMED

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
# Of the folder's bytes. A project with a train.py and a test.py is not a data set.
_MIN_SPLIT_SHARE = 0.25


def files_of(source: str) -> list[Path]:
    """A file itself, or every file below a folder that is not hidden, in order of name."""
    path = Path(source)
    if os.path.isdir(source):  # noqa: PTH112 (Path's own tests raise on an overlong name)
        return sorted(_walk(path), key=lambda file: [composed(part) for part in file.parts])
    if not os.path.exists(source):  # noqa: PTH110
        hint = f"Give a file, a folder or a name. {suggest(path.name, NAMED)}"
        raise InputError(f"There is no corpus at {source}.", hint)
    if not path.is_file():
        raise InputError(f"{source} is not a file, and runs read it anew.", "Save it to one first.")
    return [path]


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.", "Check the path.")

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = filter(_is_visible, folders)
        files += [Path(parent, name) for name in filter(_is_visible, names)]
    return [file for file in files if file.is_file() and not file.name.endswith(RECORD_SUFFIX)]


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def is_included(name: str, patterns: Sequence[str]) -> bool:
    """`name` is a path inside the folder. A pattern without a slash fits a file at any depth."""
    parts = composed(name).lower().split("/")
    for pattern in patterns:
        wanted = composed(pattern).lower().removeprefix("./").split("/")
        if _glob_matches(parts, ["**", *wanted] if len(wanted) == 1 else wanted):
            return True
    return not patterns


def _glob_matches(parts: list[str], wanted: list[str]) -> bool:
    if not wanted:
        return not parts
    if wanted[0] in ("**", ""):
        return any(_glob_matches(parts[skipped:], wanted[1:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], wanted[0]) and _glob_matches(parts[1:], wanted[1:])


def ready_made_roles(sizes: dict[str, int]) -> dict[str, Role]:
    """The split that each file is named for, by relative path. Empty unless there are splits."""
    roles = {name: role for name in sizes if (role := _role(name))}
    training = sum(sizes[name] for name, role in roles.items() if role == "train")
    named = sum(sizes[name] for name in roles)
    if 0 < training < named and named >= _MIN_SPLIT_SHARE * sum(sizes.values()):
        return roles
    return {}


def _role(name: str) -> Role | None:
    """A folder's name comes before the file's, as in test/train-ticket.txt."""
    for part in name.split("/"):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)
        roles = {_ROLES[word.lower()] for word in words if word.lower() in _ROLES}
        if len(roles) == 1:
            return roles.pop()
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
