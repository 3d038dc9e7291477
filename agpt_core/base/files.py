"""Atomic file writes: each either completes or leaves the old file intact."""

import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
RECORD_SUFFIX = ".agpt.json"
_READER_SECONDS = 10
_ABANDONED_SECONDS = 3600
_PROBE_BYTES = 65_536


@contextmanager
def atomic_path(target: Path, *, flushed: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which replaces `target` if the block succeeds.

    `flushed=False` skips the fsync. That saves milliseconds, but a power cut may empty the file.
    """
    partial = target.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        if flushed:
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
        _replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _replace(partial: Path, target: Path) -> None:
    """Retries on Windows, which refuses while another process has the target open."""
    deadline = time.monotonic() + _READER_SECONDS
    while sys.platform == "win32" and time.monotonic() < deadline:
        with suppress(PermissionError):
            partial.replace(target)
            return
        time.sleep(0.05)
    partial.replace(target)


def write_atomically(target: Path, content: bytes, *, flushed: bool = True) -> None:
    with atomic_path(target, flushed=flushed) as partial:
        partial.write_bytes(content)


def write_together(files: Mapping[Path, bytes]) -> None:
    """Write all files before replacing any, so that a full disk leaves all the old ones."""
    with ExitStack() as replacing:
        for target, content in files.items():
            with replacing.enter_context(atomic_path(target)).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # some file systems report a full disk only here


def remove_abandoned(folder: Path) -> None:
    """Delete the partial folders in `folder` that have not been modified for an hour."""
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(partial)


def file_identity(path: Path) -> tuple[int, int] | None:
    """Device and inode, which change when the file is replaced but not when it is written to."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def why_unwritable(folder: Path) -> str | None:
    """The OS error for a write to `folder`, if any. SQLite hides it in its own errors."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(_PROBE_BYTES))
    except OSError as error:
        return error.strerror
    return None
