"""The store's SQLite file: its tables, and how an older one is brought up to date."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from agpt_core.base.errors import InputError

MIGRATIONS: list[list[str]] = [
    [
        """CREATE TABLE experiments (
            number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, command TEXT NOT NULL,
            preset TEXT NOT NULL, jobs INTEGER, scheduler TEXT, environment TEXT NOT NULL,
            created REAL NOT NULL)""",
        """CREATE TABLE runs (
            number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE,
            experiment TEXT NOT NULL REFERENCES experiments (id), arm TEXT NOT NULL, seed INTEGER,
            config TEXT NOT NULL, point TEXT NOT NULL, published TEXT NOT NULL,
            memory_estimate INTEGER NOT NULL, state TEXT NOT NULL DEFAULT 'queued', stage TEXT,
            progress REAL NOT NULL DEFAULT 0, note TEXT NOT NULL DEFAULT '', error TEXT,
            bad_input INTEGER NOT NULL DEFAULT 0, pid INTEGER, attempt INTEGER NOT NULL DEFAULT 0,
            stop_wanted INTEGER NOT NULL DEFAULT 0, threads INTEGER NOT NULL DEFAULT 1,
            metrics TEXT NOT NULL DEFAULT '{}', seconds TEXT NOT NULL DEFAULT '{}',
            cache TEXT NOT NULL DEFAULT '{}', tables TEXT NOT NULL DEFAULT '[]',
            sample TEXT NOT NULL DEFAULT '', machine TEXT NOT NULL DEFAULT '{}',
            revision INTEGER NOT NULL DEFAULT 0)""",
        "CREATE INDEX runs_by_state ON runs (state)",
        "CREATE INDEX runs_by_experiment ON runs (experiment)",
        "CREATE INDEX runs_by_revision ON runs (revision)",
        """CREATE TABLE curves (
            number INTEGER PRIMARY KEY AUTOINCREMENT,
            run TEXT NOT NULL REFERENCES runs (id) ON DELETE CASCADE, name TEXT NOT NULL,
            first_step INTEGER NOT NULL, points BLOB NOT NULL)""",
        "CREATE INDEX curves_by_run ON curves (run, number)",
        "CREATE TABLE clock (revision INTEGER NOT NULL)",
        "INSERT INTO clock VALUES (0)",
    ],
]
"""Entry n turns format n into format n + 1. Append to this, and never edit a released entry."""


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def connect(path: Path) -> sqlite3.Connection:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(
            path, timeout=60, isolation_level=None, check_same_thread=False
        )
        connection.row_factory = sqlite3.Row
        if _version(connection, path) < len(MIGRATIONS):
            # Turning WAL on does not wait its turn as other statements do.
            with FileLock(path.with_suffix(".lock")):
                connection.execute("PRAGMA journal_mode = WAL")
                _migrate(connection, path)
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA synchronous = NORMAL")
    except (OSError, sqlite3.Error) as error:
        hint = "Check that folder and its disk, or set AGPT_HOME to another."
        raise InputError(f"Cannot open the store {path}: {error}.", hint) from None
    return connection


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise InputError(
            f"The store {path} has format {version}, from a newer agpt.",
            "Upgrade agpt, or set AGPT_HOME to another folder.",
        )
    return version


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    with transaction(connection):
        for statements in MIGRATIONS[_version(connection, path) :]:
            for statement in statements:
                connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
