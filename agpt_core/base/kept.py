"""Files kept by content, under `AGPT_HOME/kept/DIGEST/`. A kept file is never replaced.

An entry lives while the record of a run or an experiment holds its digest. So keep files inside
`Store.writing()`, with the record that names them: removal sweeps under the same lock.
"""

import hashlib
import shutil
from collections.abc import Container
from pathlib import Path

from agpt_core.base.files import atomic_path


def kept_folder(home: Path) -> Path:
    return home / "kept"


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def keep(home: Path, digest: str, name: str, content: Path | bytes) -> Path:
    """Store `content` as the file `name`, a relative path, of the entry `digest`, unless it is."""
    target = kept_folder(home) / digest / name
    if not target.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(target) as partial:
            if isinstance(content, bytes):
                partial.write_bytes(content)
            else:
                shutil.copyfile(content, partial)  # a hard link would follow an edit in place
    return target


def drop_unused(home: Path, used: Container[str]) -> None:
    """Delete each entry whose digest is not among `used`."""
    for entry in kept_folder(home).glob("*"):
        if entry.name not in used:
            shutil.rmtree(entry, ignore_errors=True)
