"""Aliases for local paths, in files that are made to be shared. Only this store resolves them."""

import contextlib
import hashlib
import json
import os
import re
from pathlib import PurePath

from agpt_core.base.files import write_atomically
from agpt_core.base.paths import home_dir

ELSEWHERE = "/elsewhere"
"""Stands for the folders of the machine that an imported run or an exported file came from."""
_FOLDER = "aliases"
_QUOTED_ALIAS = re.compile(rf'"{ELSEWHERE}/([0-9a-f]{{32}})/(?:[^"\\]|\\.)*"')


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def alias_of(path: str) -> str:
    return f"{ELSEWHERE}/{_digest(path)}/{PurePath(path).name}"


def keep_alias(path: str) -> str:
    """`alias_of`, with the path kept in the store for `resolve_aliases`."""
    with contextlib.suppress(OSError):  # a full or read-only store can still export
        (home_dir() / _FOLDER).mkdir(exist_ok=True)
        write_atomically(home_dir() / _FOLDER / _digest(path), json.dumps(path).encode())
    return alias_of(path)


def resolve_aliases(json_text: str) -> str:
    """With the paths back in place of those aliases that this store made."""

    def resolved(match: re.Match[str]) -> str:
        kept = home_dir() / _FOLDER / match[1]
        return kept.read_text(encoding="utf-8") if kept.is_file() else match[0]

    return _QUOTED_ALIAS.sub(resolved, json_text)
