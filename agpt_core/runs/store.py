"""The store: the only channel between workers and views."""

import json
import re
import sqlite3
import struct
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError, suggest
from agpt_core.base.paths import home_dir
from agpt_core.runs.database import connect, transaction
from agpt_core.runs.records import Experiment, Run, State

POINT = struct.Struct("<Iff")
"""A curve's step, value and seconds."""

_JSON = {
    "config",
    "point",
    "published",
    "metrics",
    "seconds",
    "cache",
    "tables",
    "machine",
    "preset",
    "environment",
}
_FLAGS = {"bad_input", "stop_wanted"}
_RUN_COLUMNS = {field.name for field in fields(Run)} - {"folder"}


def _decoded(row: sqlite3.Row) -> dict[str, Any]:
    values = dict(row)
    values.update((name, json.loads(values[name])) for name in _JSON & values.keys())
    values.update((name, bool(values[name])) for name in _FLAGS & values.keys())
    return values


def _storable(name: str, value: Any) -> Any:
    if name in _JSON:
        return json.dumps(value)
    # A path that the locale could not decode has surrogates, which SQLite refuses.
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


class Store:
    """Threads may share one."""

    def __init__(self, home: Path | None = None) -> None:
        self.home = home or home_dir()
        self.path = self.home / "store.sqlite"
        self._db, self._lock = connect(self.path), threading.RLock()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _query(self, sql: str, *values: Any) -> list[sqlite3.Row]:
        with self._lock:
            return self._db.execute(sql, values).fetchall()

    @contextmanager
    def writing(self) -> Iterator[int]:
        """A transaction, which may nest. It yields the revision that its changes carry."""
        with self._lock:
            if self._db.in_transaction:
                yield self.revision()
                return
            with transaction(self._db):
                self._db.execute("UPDATE clock SET revision = revision + 1")
                yield self.revision()

    def revision(self) -> int:
        """Goes up with every change."""
        return self._query("SELECT revision FROM clock")[0][0]

    def _insert(self, table: str, values: Mapping[str, Any]) -> int:
        sql = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        return self._db.execute(sql, [_storable(*item) for item in values.items()]).lastrowid or 0

    def add_experiment(
        self, name: str, details: Mapping[str, Any], runs: Sequence[Mapping[str, Any]]
    ) -> str:
        """Queue `runs`. Returns an id like `wormhole-3`, whose first run is `wormhole-3.1`."""
        stem = re.sub(r"[\W_]+", "-", name)[:40].strip("-") or "run"
        with self.writing() as revision:
            number = self._insert("experiments", {**details, "created": time.time()})
            experiment = f"{stem}-{number}"
            self._db.execute("UPDATE experiments SET id = ? WHERE number = ?", (experiment, number))
            for place, run in enumerate(runs, 1):
                own = {
                    "id": f"{experiment}.{place}",
                    "experiment": experiment,
                    "revision": revision,
                }
                self._insert("runs", {**run, **own})
        return experiment

    def _experiments(self, where: str, *values: Any) -> list[Experiment]:
        columns = ", ".join(field.name for field in fields(Experiment))
        rows = self._query(
            f"SELECT {columns} FROM experiments WHERE {where} ORDER BY number", *values
        )
        return [Experiment(**_decoded(row)) for row in rows]

    def experiments(self) -> list[Experiment]:
        return self._experiments("1")

    def experiment(self, name: str) -> Experiment | None:
        return next(iter(self._experiments("id = ?", _storable("id", name))), None)

    def _runs(self, where: str, *values: Any) -> list[Run]:
        columns = ", ".join(_RUN_COLUMNS)
        rows = self._query(f"SELECT {columns} FROM runs WHERE {where} ORDER BY number", *values)
        return [Run(**_decoded(row), folder=self.home / "runs" / row["id"]) for row in rows]

    def runs(self, experiment: str | None = None, *, after_revision: int = -1) -> list[Run]:
        if experiment:
            return self._runs("experiment = ? AND revision > ?", experiment, after_revision)
        return self._runs("revision > ?", after_revision)

    def run(self, run_id: str) -> Run | None:
        return next(iter(self._runs("id = ?", _storable("id", run_id))), None)

    def in_state(self, state: State) -> list[Run]:
        return self._runs("state = ?", state)

    def ids(self, state: State | None = None) -> list[str]:
        where = ("WHERE state = ?", state) if state else ("",)
        return [
            row[0]
            for row in self._query(f"SELECT id FROM runs {where[0]} ORDER BY number", *where[1:])
        ]

    def count(self) -> int:
        return self._query("SELECT count(*) FROM runs")[0][0]

    def select(self, targets: Sequence[str]) -> list[Run]:
        """The runs that ids name. A preset's name stands for its latest experiment."""
        found: dict[str, Run] = {}
        for target in targets:
            if run := self.run(target):
                found[run.id] = run
                continue
            experiments = self.experiments()
            named = [e for e in experiments if e.id == target]
            named = named or [e for e in experiments if e.preset["name"] == target]
            if not named:
                near = suggest(target, [e.id for e in experiments[-8:]]) if experiments else ""
                raise InputError(
                    f"There is no run or experiment {target}.",
                    f"{near} `agpt runs` lists them.".strip(),
                )
            found |= {run.id: run for run in self.runs(named[-1].id)}
        return list(found.values())

    def select_one(self, target: str) -> Run:
        runs = self.select([target])
        if len(runs) > 1:
            raise InputError(
                f"{target} has {len(runs)} runs.", f"Name one of them, such as {runs[0].id}."
            )
        return runs[0]

    def update(
        self, run_id: str, changes: Mapping[str, Any], *, if_state: Sequence[State] = ()
    ) -> bool:
        """False if the run is gone, or in none of the given states."""
        assert changes.keys() <= _RUN_COLUMNS
        assignments = "".join(f"{name} = ?, " for name in changes)
        guard = f" AND state IN ({', '.join('?' * len(if_state))})" if if_state else ""
        with self.writing() as revision:
            values = [*(_storable(*item) for item in changes.items()), revision, run_id, *if_state]
            sql = f"UPDATE runs SET {assignments}revision = ? WHERE id = ?{guard}"
            return self._db.execute(sql, values).rowcount > 0

    def claim(self, run_id: str, pid: int) -> Run | None:
        """Start a queued run's next attempt. The caller holds the run's lock."""
        with self.writing():
            run = self.run(run_id)
            if not run or run.state != "queued":
                return None
            start = {"state": "running", "pid": pid, "attempt": run.attempt + 1, "note": ""}
            self.update(run_id, {**start, "stage": "compile", "progress": 0.0})
            return run

    def report(
        self,
        run_id: str,
        fields: Mapping[str, Any],
        points: Mapping[str, Sequence[Sequence[float]]],
        rewind: Mapping[str, int],
    ) -> None:
        """Apply a worker's update. A checkpoint follows an update, so a rewind splits no chunk."""
        with self.writing():
            if not self.update(run_id, fields, if_state=["running"]):
                return
            for name, step in rewind.items():
                self._db.execute(
                    "DELETE FROM curves WHERE run = ? AND name = ? AND first_step > ?",
                    (run_id, name, step),
                )
            for name, added in points.items():
                packed = b"".join(
                    POINT.pack(int(step), min(value, 3e38), at) for step, value, at in added
                )
                self._insert(
                    "curves",
                    {"run": run_id, "name": name, "first_step": added[0][0], "points": packed},
                )

    def curve_chunks(self, run_id: str, after: int = 0) -> list[tuple[int, str, bytes]]:
        """Each chunk's number, its curve's name and its packed points."""
        sql = "SELECT number, name, points FROM curves WHERE run = ? AND number > ? ORDER BY number"
        return [(row[0], row[1], row[2]) for row in self._query(sql, run_id, after)]

    def chunk_count(self, run_id: str, through: int) -> int:
        return self._query(
            "SELECT count(*) FROM curves WHERE run = ? AND number <= ?", run_id, through
        )[0][0]

    def delete(self, run_id: str) -> bool:
        """False if it is queued or running. An experiment goes with its last run."""
        with self.writing():
            sql = "DELETE FROM runs WHERE id = ? AND state NOT IN ('queued', 'running')"
            deleted = self._db.execute(sql, (run_id,)).rowcount > 0
            self._db.execute(
                "DELETE FROM experiments WHERE id NOT IN (SELECT experiment FROM runs)"
            )
        return deleted
