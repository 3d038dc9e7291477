"""A backup of each run's record in its folder, from which a lost store is rebuilt.

`run.json` holds the run's row and its experiment's, with the store's format number. So a new column
needs no code here, and the store's own migrations bring an old record up to date.
"""

import base64
import json
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from agpt_core.base.files import write_atomically

RECORD_FILE = "run.json"
CURVES_FILE = "curves.json"

Row = dict[str, Any]


class Record(NamedTuple):
    folder: Path
    format: int
    experiment: Row
    run: Row


def runs_folder(home: Path) -> Path:
    return home / "runs"


def write_record(connection: sqlite3.Connection, home: Path, run_id: str, *, curves: bool) -> None:
    run = connection.execute("SELECT * FROM runs WHERE id = ?", (run_id,)).fetchone()
    if run is None:
        return
    sql = "SELECT * FROM experiments WHERE id = ?"
    record = {
        "format": connection.execute("PRAGMA user_version").fetchone()[0],
        "experiment": dict(connection.execute(sql, (run["experiment"],)).fetchone()),
        "run": dict(run),
    }
    folder = runs_folder(home) / run_id
    with suppress(OSError):  # this is only a backup, and a worker reports a bad disk
        folder.parent.mkdir(exist_ok=True)  # but not a home that has been deleted
        folder.mkdir(exist_ok=True)
        if curves and (chunks := _chunks(connection, run_id)):
            write_atomically(folder / CURVES_FILE, json.dumps(chunks).encode(), flushed=False)
        write_atomically(folder / RECORD_FILE, json.dumps(record).encode(), flushed=False)


def _chunks(connection: sqlite3.Connection, run_id: str) -> list[tuple[str, int, str]]:
    sql = "SELECT name, first_step, points FROM curves WHERE run = ? ORDER BY number"
    rows = connection.execute(sql, (run_id,))
    return [(name, step, base64.b64encode(points).decode()) for name, step, points in rows]


def read_record(folder: Path) -> Record | None:
    """None if it is missing or damaged, or if the folder is a copy under another name."""
    try:
        record = Record(folder, **json.loads((folder / RECORD_FILE).read_bytes()))
        return record if record.run["id"] == folder.name else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def read_records(home: Path) -> list[Record]:
    return list(filter(None, map(read_record, sorted(runs_folder(home).glob("*.*")))))


def restore(connection: sqlite3.Connection, record: Record) -> None:
    """Insert a record into tables of its format, replacing any row of that run."""
    # Jump past every revision of the lost store, so that open views reload.
    microseconds = time.time_ns() // 1000
    connection.execute("UPDATE clock SET revision = max(revision + 1, ?)", (microseconds,))
    (revision,) = connection.execute("SELECT revision FROM clock").fetchone()
    connection.execute("DELETE FROM runs WHERE id = ?", (record.run["id"],))
    with suppress(sqlite3.IntegrityError):  # the folder came from another store
        _insert(connection, "experiments", record.experiment)
        if _insert(connection, "runs", record.run | {"revision": revision}):
            sql = "INSERT INTO curves (run, name, first_step, points) VALUES (?, ?, ?, ?)"
            connection.executemany(sql, _stored_chunks(record))


def _insert(connection: sqlite3.Connection, table: str, row: Mapping[str, Any]) -> bool:
    known = [column["name"] for column in connection.execute(f"PRAGMA table_info({table})")]
    names = [name for name in known if name in row]
    sql = f"INSERT OR IGNORE INTO {table} ({', '.join(names)}) VALUES (:{', :'.join(names)})"
    return connection.execute(sql, row).rowcount > 0


def _stored_chunks(record: Record) -> Iterator[tuple[str, str, int, bytes]]:
    with suppress(OSError, ValueError, TypeError):  # a run is worth listing without its curves
        for name, step, points in json.loads((record.folder / CURVES_FILE).read_bytes()):
            yield record.folder.name, name, step, base64.b64decode(points)


def taken_ids(home: Path) -> list[tuple[str, int]]:
    """The experiment and index of each run folder. None is reused, even if the store lacks it."""
    with suppress(OSError):
        parts = [folder.name.rpartition(".") for folder in runs_folder(home).iterdir()]
        return [(experiment, int(place)) for experiment, _, place in parts if place.isdecimal()]
    return []
