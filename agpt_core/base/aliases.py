"""Aliases for local paths, in checkpoints and sidecar files, since those get shared.

`/data/book.txt` is written as `/elsewhere/HASH/book.txt`. Only a store that has kept the path, in
its `aliases/HASH`, reads it back.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any

from agpt_core.base.files import write_atomically
from agpt_core.base.paths import home_dir

ELSEWHERE = "/elsewhere"
"""Stands for the folders of the machine that an imported run or a shared file came from."""
_FOLDER = "aliases"
_ALIAS = re.compile(rf"{ELSEWHERE}/([0-9a-f]{{32}})/")
_FIELDS = ("config", "provenance", "corpus")
"""Those that say where the inputs were. A vocabulary may begin with a slash, and is no path."""


def alias_of(text: str) -> str:
    """Anything but a local absolute path stays as it is."""
    path = PurePath(text)
    if not (path.is_absolute() and path.name) or text.startswith(f"{ELSEWHERE}/"):
        return text
    return f"{ELSEWHERE}/{hashlib.sha256(os.fsencode(text)).hexdigest()[:32]}/{path.name}"


def with_aliases(stored: dict[str, Any]) -> dict[str, Any]:
    """Plain JSON with an alias for each path, which the store at `AGPT_HOME` keeps."""

    def keep(text: str) -> str:
        alias = alias_of(text)
        if alias != text and _resolved(alias, home_dir()) != text:
            file = home_dir() / _FOLDER / alias.split("/")[2]
            with contextlib.suppress(OSError):  # a full or read-only store can still export
                file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(file, os.fsencode(text))
        return alias

    def keep_if_local(text: str) -> str:
        """A model is built from its keys, so one that only looks like a path must stay."""
        return keep(text) if os.path.lexists(Path(*PurePath(text).parts[:2])) else text

    return _in_fields(_in_fields(stored, keep, _FIELDS), keep_if_local, ["model"])


def resolve_aliases(stored: Any, file: Path) -> Any:
    """Undo `with_aliases`, by the store at `AGPT_HOME` or the one whose run holds `file`."""
    own_store = file.absolute().parent.parent.parent

    def resolve(text: str) -> str:
        return _resolved(_resolved(text, home_dir()), own_store)

    return _in_fields(stored, resolve, [*_FIELDS, "model"])


def _resolved(text: str, home: Path) -> str:
    if found := _ALIAS.match(text):
        with contextlib.suppress(OSError, UnicodeError):
            path = os.fsdecode((home / _FOLDER / found[1]).read_bytes())
            return path if alias_of(path) == text else text
    return text


def _in_fields(stored: Any, change: Callable[[str], str], fields: Iterable[str]) -> Any:
    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            # A sketch is in base64, which may begin with a slash.
            return {changed(k): v if k == "sketch" else changed(v) for k, v in value.items()}
        if isinstance(value, list):
            return list(map(changed, value))
        return change(value) if isinstance(value, str) else value

    if not isinstance(stored, dict):
        return stored
    return stored | {name: changed(stored[name]) for name in fields if name in stored}
