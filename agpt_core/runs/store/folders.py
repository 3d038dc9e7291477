"""A backup of the store's rows in plain files, from which a lost store is rebuilt.

`runs/ID/run.json` holds a run's row with the store's format number, and `experiments/ID.json` its
experiment's. So a new column needs no code here, and the store's own migrations bring an old record
up to date. `experiments/last` holds the highest number that an experiment has ever had.
"""

import base64
import functools
import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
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


def removals_folder(home: Path) -> Path:
    return home / "removing"


def pending_removals(home: Path) -> dict[Path, list[str]]:
    """The lists of runs whose removal has begun and has not ended."""
    pending = {}
    for path in removals_folder(home).glob("*.json"):
        with suppress(OSError, ValueError):  # another process has finished it
            pending[path] = _read_json(path)
    return pending


def _experiment_path(home: Path, experiment: str) -> Path:
    return home / "experiments" / f"{experiment}.json"


def _last_number_path(home: Path) -> Path:
    return home / "experiments" / "last"


def last_experiment_number(connection: sqlite3.Connection, home: Path) -> int:
    """The highest that has been used, by this store or by one that was lost."""
    rows = connection.execute("SELECT seq FROM sqlite_sequence WHERE name = 'experiments'")
    numbers = [number for (number,) in rows]
    with suppress(OSError, ValueError):
        numbers.append(int(_last_number_path(home).read_bytes()))
    return max(numbers, default=0)


def write_experiments(connection: sqlite3.Connection, home: Path, ids: Iterable[str]) -> None:
    """Write the record of each experiment, or delete that of one which has been removed."""
    with suppress(OSError):  # this is only a backup
        last = _last_number_path(home)
        last.parent.mkdir(exist_ok=True)
        number = str(last_experiment_number(connection, home)).encode()
        if not last.is_file() or last.read_bytes() != number:
            write_atomically(last, number)
        for name in ids:
            row = connection.execute("SELECT * FROM experiments WHERE id = ?", (name,)).fetchone()
            if row:
                write_atomically(_experiment_path(home, name), json.dumps(dict(row)).encode())
            else:
                _experiment_path(home, name).unlink(missing_ok=True)


def write_record(connection: sqlite3.Connection, home: Path, run_id: str, *, curves: bool) -> None:
    run = connection.execute("SELECT * FROM runs WHERE id = ?", (run_id,)).fetchone()
    if run is None:
        return
    if not _experiment_path(home, run["experiment"]).is_file():  # its own write was cut short
        write_experiments(connection, home, [run["experiment"]])
    record = {"format": connection.execute("PRAGMA user_version").fetchone()[0], "run": dict(run)}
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


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_record(folder: Path, read_shared: Callable[[Path], Row] = _read_json) -> Record | None:
    """None if it is missing or damaged, or if the folder is a copy under another name."""
    try:
        stored = _read_json(folder / RECORD_FILE)
        if "experiment" not in stored:  # up to format 4, each run repeated its experiment's row
            path = _experiment_path(folder.parent.parent, stored["run"]["experiment"])
            stored["experiment"] = read_shared(path)
        record = Record(folder, **stored)
        return record if record.run["id"] == folder.name else None
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _run_folders(home: Path) -> list[Path]:
    removed = {run_id for ids in pending_removals(home).values() for run_id in ids}
    return [path for path in sorted(runs_folder(home).glob("*.*")) if path.name not in removed]


def read_records(home: Path) -> list[Record]:
    read_once = functools.cache(_read_json)
    return [record for folder in _run_folders(home) if (record := read_record(folder, read_once))]


def unlisted_records(home: Path, listed: Iterable[str]) -> list[str]:
    """The text of the record of each other run that has a folder, and of its experiment's."""
    known = set(listed)
    unlisted = [folder for folder in _run_folders(home) if folder.name not in known]
    paths = {folder / RECORD_FILE for folder in unlisted}
    paths |= {_experiment_path(home, folder.stem) for folder in unlisted}
    return [path.read_text("utf-8", "replace") for path in paths if path.is_file()]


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
