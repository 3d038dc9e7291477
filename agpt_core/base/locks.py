"""Process liveness, through file locks.

A process holds a file lock for as long as it works. The OS releases it on any exit, so neither a
reused process id nor a reboot makes a dead process look alive.
"""

from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from filelock import BaseFileLock, FileLock, Timeout

_held_inodes: WeakKeyDictionary[BaseFileLock, int | None] = WeakKeyDictionary()


def lock_path(home: Path, name: str) -> Path:
    return home / "locks" / name


def process_lock(home: Path, name: str) -> FileLock:
    return FileLock(lock_path(home, name), thread_local=False)


def is_held(home: Path, name: str) -> bool:
    try:
        with process_lock(home, name).acquire(blocking=False):
            return False
    except Timeout:
        return True


def any_held(home: Path, prefix: str) -> bool:
    return any(is_held(home, path.name) for path in (home / "locks").glob(f"{prefix}*"))


def keep_held(lock: BaseFileLock) -> bool:
    """Reacquire a held lock if its file was deleted. False if another process took it first.

    Call it once right after acquiring, to record the inode. Probing a deleted lock creates a new
    file of the same name, so only the inode reveals the deletion.
    """
    found = _inode(lock)
    if found is None or _held_inodes.setdefault(lock, found) != found:
        lock.release(force=True)
        with suppress(OSError):
            lock.acquire(timeout=0.5)
        _held_inodes[lock] = _inode(lock)
    return lock.is_locked


def _inode(lock: BaseFileLock) -> int | None:
    try:
        return Path(lock.lock_file).stat().st_ino
    except OSError:
        return None
