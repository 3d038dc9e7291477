"""The store's SQLite file: connections, transactions, upgrades and recovery.

`Database`, at the end, is the base of `Store`. It rebuilds a lost or damaged file from the runs'
folders, and falls back to a copy in memory when the disk is full or read-only.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from agpt_core.base.errors import AgptError, InputError
from agpt_core.base.files import file_identity, why_unwritable
from agpt_core.base.locks import any_held
from agpt_core.base.machine import is_on_network
from agpt_core.runs.store import folders
from agpt_core.runs.store.migrations import MIGRATIONS

_SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")
_AFTER_REBUILDING = [
    # Nothing restarts by itself: whoever deleted the store may have meant to empty the queue.
    """UPDATE runs SET state = 'interrupted', error = 'The store was lost before it began.'
        WHERE state = 'queued'""",
    "UPDATE experiments SET search_state = 'stopped' WHERE search_state = 'running'",
]

_log = logging.getLogger("agpt")


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    with connection:  # first, since Ctrl-C during the wait for the lock arrives once it is held
        connection.execute("BEGIN IMMEDIATE")
        yield


def _open(name: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(
        name, timeout=60, isolation_level=None, check_same_thread=False, uri=isinstance(name, str)
    )
    connection.row_factory = sqlite3.Row
    return connection


def _maintenance_lock(path: Path) -> FileLock:
    return FileLock(path.with_suffix(".lock"))


def connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not _has_content(path):
        with _maintenance_lock(path):
            _create(path)
    connection = _open(path)
    try:
        if _version(connection, path) < len(MIGRATIONS):
            with _maintenance_lock(path):
                _upgrade(connection, path)
        _choose_journal(connection, path)
        connection.execute("PRAGMA foreign_keys = ON")
    except BaseException:
        connection.close()
        raise
    return connection


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _create(path: Path) -> None:
    if _has_content(path):  # another process was first
        return
    # Processes that still hold the lost file must share none of these with the new one.
    for suffix in ("", *_SIDECAR_SUFFIXES):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    with closing(_open(path)) as connection:
        if not is_on_network(path.parent):
            connection.execute("PRAGMA journal_mode = WAL")
        _upgrade(connection, path)


def _uses_wal(connection: sqlite3.Connection) -> bool:
    return connection.execute("PRAGMA journal_mode").fetchone()[0] == "wal"


def _choose_journal(connection: sqlite3.Connection, path: Path) -> None:
    """WAL keeps its index in shared memory, which a second host would not see."""
    if _uses_wal(connection) and is_on_network(path.parent):
        with suppress(sqlite3.OperationalError):  # it is in use, so the next opening tries again
            connection.execute("PRAGMA journal_mode = DELETE")
    if _uses_wal(connection):
        connection.execute("PRAGMA synchronous = NORMAL")


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise InputError(
            f"The store {path} has format {version}, from a newer agpt.",
            "Upgrade agpt, or set AGPT_HOME to another folder.",
        )
    return version


def _upgrade(connection: sqlite3.Connection, path: Path) -> None:
    home = path.parent
    with transaction(connection):
        version = _version(connection, path)
        if version == len(MIGRATIONS):  # another process was first
            return
        if version and any_held(home, "supervisor"):
            raise InputError(
                f"An older agpt is still running the queue of {home}.",
                "Let its runs end, or stop them with it. The store is then upgraded.",
            )
        _migrate(connection, version, [] if version else folders.read_records(home))
    count = connection.execute("SELECT count(*) FROM runs").fetchone()[0]
    if not (version or count):
        return
    with transaction(connection):
        experiments = connection.execute("SELECT id FROM experiments").fetchall()
        folders.write_experiments(connection, home, [row["id"] for row in experiments])
        for (run_id,) in connection.execute("SELECT id FROM runs").fetchall():
            folders.write_record(connection, home, run_id, curves=bool(version))
    if not version:
        _log.warning("The store was rebuilt from the folders of its runs (%d).", count)


def _migrate(
    connection: sqlite3.Connection, version: int, records: Sequence[folders.Record] = ()
) -> None:
    """Apply the migrations. Each record is inserted at its own format, then migrated too."""
    for reached, steps in enumerate(MIGRATIONS[version:], version + 1):
        for step in steps:
            if isinstance(step, str):
                connection.execute(step)
            else:
                step(connection)
        for record in records:
            if record.format == reached:
                folders.restore(connection, record)
    if records:
        for statement in _AFTER_REBUILDING:
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def _copy_in_memory(path: Path) -> sqlite3.Connection:
    """For a store on a full or read-only disk, where WAL cannot make its index."""
    try:
        copy = _copied(path, "mode=ro")
    except sqlite3.OperationalError:  # so no process has it open, and none can be writing
        copy = _copied(path, "immutable=1")
    with transaction(copy):
        _migrate(copy, _version(copy, path))
    return copy


def _copied(path: Path, mode: str) -> sqlite3.Connection:
    copy = _open(":memory:")
    with closing(_open(f"{path.absolute().as_uri()}?{mode}")) as source:
        _version(source, path)  # fails at once on a bad file, where a backup would retry forever
        source.backup(copy)
    return copy


def _is_corruption(error: Exception) -> bool:
    primary_code = (getattr(error, "sqlite_errorcode", None) or 0) & 0xFF
    return primary_code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _quarantine(path: Path, damaged: tuple[int, int] | None) -> None:
    """Move a corrupt file aside, if it is still `damaged`. The next `connect` rebuilds it."""
    with _maintenance_lock(path):
        if damaged is None or file_identity(path) != damaged:  # another process was first
            return
        kept = path.with_name(f"damaged-{time.strftime('%Y%m%d-%H%M%S')}-{path.name}")
        for suffix in (*_SIDECAR_SUFFIXES, ""):
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(f"{kept}{suffix}")
    _log.warning("The store was damaged, and is kept as %s.", kept)


class StoreError(AgptError, sqlite3.OperationalError):
    """A write to the store failed. A retry may succeed."""


class Database:
    """A connection to the store, which threads may share."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.path = home / "store.sqlite"
        self._lock = threading.RLock()
        self._dirty_records: dict[str, bool] = {}
        """The runs whose `run.json` is out of date, and whether their curves are too."""
        self._dirty_experiments: set[str] = set()
        self._open()

    def _open(self) -> None:
        self.is_writable = True
        """If False, this is an in-memory copy of the store as it was when opened."""
        try:
            self._db = self._connect()
        except (OSError, sqlite3.Error) as error:
            self._db = self._copy(error)
            self.is_writable = False
        self._identity = file_identity(self.path)
        self.is_shared = self.is_writable and not _uses_wal(self._db)
        """Whether it is on a network file system, where other hosts may use it too."""

    def _connect(self) -> sqlite3.Connection:
        identity = file_identity(self.path)
        try:
            return connect(self.path)
        except sqlite3.DatabaseError as error:
            if not _is_corruption(error):
                raise
        _quarantine(self.path, identity)
        return connect(self.path)

    def _copy(self, error: Exception) -> sqlite3.Connection:
        cause = why_unwritable(self.home)
        if cause:
            with suppress(sqlite3.Error):
                return _copy_in_memory(self.path)
        hint = "Check that folder and its disk, or set AGPT_HOME to another."
        raise InputError(f"Cannot open the store {self.path}: {cause or error}.", hint) from None

    def reopen(self) -> None:
        with self._lock:
            self._db.close()
            self._open()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @property
    def is_lost(self) -> bool:
        """Whether its file has been deleted or replaced since it was opened."""
        return file_identity(self.path) != self._identity

    def _rebuild(self) -> None:
        self._db.close()
        try:
            _quarantine(self.path, self._identity)
        finally:
            self._open()

    def _query(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        with self._lock:
            try:
                return self._db.execute(sql, values).fetchall()
            except sqlite3.DatabaseError as error:
                if self._db.in_transaction or not _is_corruption(error):
                    raise
            self._rebuild()
            return self._db.execute(sql, values).fetchall()

    def revision(self) -> int:
        """A counter that increases with every write."""
        return self._query("SELECT revision FROM clock")[0][0]

    @contextmanager
    def writing(self) -> Iterator[int]:
        """A transaction, which may nest. It yields the revision that its changes carry."""
        with self._lock:
            if self._db.in_transaction:
                yield self.revision()
                return
            with self._translating_errors(), transaction(self._db):
                self._db.execute("UPDATE clock SET revision = revision + 1")
                yield self.revision()
            self._write_records()

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        if not self.is_writable:
            raise self._write_error(why_unwritable(self.home) or "it could not be opened to write")
        try:
            yield
        except sqlite3.DatabaseError as error:
            if _is_corruption(error):
                self._rebuild()
                raise StoreError("The store was damaged, and is rebuilt.", "Try again.") from error
            if isinstance(error, sqlite3.OperationalError):
                raise self._write_error(why_unwritable(self.home) or str(error)) from error
            raise

    def _write_error(self, cause: str) -> StoreError:
        hint = "Free some space there, or fix its permissions."
        return StoreError(f"Cannot write to {self.home}: {cause}.", hint)

    def _record_later(self, run_id: str, *, curves: bool = False) -> None:
        self._dirty_records[run_id] = curves or self._dirty_records.get(run_id, False)

    def _write_records(self) -> None:
        """Update the runs' folders after the commit, which gets a full disk's last space.

        It takes the write lock again, so that no writer leaves an older record over a newer one.
        """
        if self._dirty_records or self._dirty_experiments:
            with suppress(sqlite3.DatabaseError), transaction(self._db):
                if self._dirty_experiments:
                    folders.write_experiments(self._db, self.home, self._dirty_experiments)
                    self._dirty_experiments.clear()
                while self._dirty_records:
                    run_id, curves = self._dirty_records.popitem()
                    folders.write_record(self._db, self.home, run_id, curves=curves)

    def shrink(self) -> None:
        """Give the file's free pages back to the disk, once they are a tenth of it."""
        with self._lock, suppress(sqlite3.OperationalError):  # it needs room for a second copy
            free = self._query("PRAGMA freelist_count")[0][0]
            if 10 * free >= self._query("PRAGMA page_count")[0][0]:
                self._db.execute("VACUUM")
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def restore(self, folder: Path) -> None:
        """Import the record that a worker of a lost store has left in its run's folder."""
        record = folders.read_record(folder)
        if record and record.format == self._query("PRAGMA user_version")[0][0]:
            with self.writing():
                folders.restore(self._db, record)
