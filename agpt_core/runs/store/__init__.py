"""The store: the only channel between workers and views."""

import functools
import re
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from agpt_core.base.aliases import ELSEWHERE
from agpt_core.base.errors import InputError
from agpt_core.base.machine import this_host
from agpt_core.base.paths import home_dir
from agpt_core.experiment.kept_code import keep_code, look_for_code_in, with_their_files
from agpt_core.experiment.outcome import STAGE_NAMES, Outcome, Point, State, Status, Update
from agpt_core.experiment.settings import Settings
from agpt_core.runs.store.database import Database
from agpt_core.runs.store.folders import (
    last_experiment_number,
    runs_folder,
    taken_ids,
    unlisted_records,
)
from agpt_core.runs.store.inputs import keep_input, settings_of, sources_to_keep
from agpt_core.runs.store.records import (
    Experiment,
    ExperimentChanges,
    Launcher,
    NewExperiment,
    NewRun,
    Run,
    RunChanges,
    from_row,
    launched_together,
    to_column,
)

_POINT = struct.Struct("<Iff")
_FLOAT32_MAX = 3e38  # that a float32 holds
_MAX_ID_PREFIX = 40
_DIGEST = re.compile("[0-9a-f]{64}")
_EXPERIMENT_FIELDS = {
    f"experiment_{name}": f"(SELECT {name} FROM experiments WHERE id = runs.experiment)"
    for name in ("name", "remark")
}
_RUN_COLUMNS = ", ".join(
    f"{_EXPERIMENT_FIELDS.get(field.name, field.name)} AS {field.name}"
    for field in fields(Run)
    if field.name != "folder"
)
_TRANSIENT = {*Status.__optional_keys__, "threads", "gpu", "waiting_for", "stop_wanted"}
"""Changing only these does not rewrite `run.json`. The next change of state saves them."""
_TO_SERVE = """state IN ('queued', 'running')
    AND (NOT ? OR stop_wanted OR ifnull(json_extract(launcher, '$.host'), '') IN ('', ?))"""
_EXPERIMENT_COLUMNS = ", ".join(field.name for field in fields(Experiment))


class Chunk(NamedTuple):
    """The points that one update added to one curve."""

    number: int
    curve: str
    points: bytes


class Store(Database):
    """The database of runs, experiments and curves. Any number of processes may open it.

    Records are snapshots: read a run again to see its progress. To launch, stop or remove runs,
    use `agpt_core.runs.control`.

    Args:
        home: The store's folder, which is created if needed. By default, `AGPT_HOME`.

    Example:
        store = Store()
        for run in store.runs("quickstart-1"):
            print(run.id, run.arm, run.state, run.metrics.ppl)
    """

    def __init__(self, home: Path | None = None) -> None:
        super().__init__(Path(home or home_dir()))
        look_for_code_in(self.home)

    def _insert(self, table: str, values: Mapping[str, Any]) -> int:
        sql = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({_placeholders(len(values))})"
        columns = [to_column(name, value) for name, value in values.items()]
        return self._db.execute(sql, columns).lastrowid or 0

    def add_experiment(self, experiment: NewExperiment, runs: Sequence[NewRun]) -> str:
        """Queue `runs`. Returns an id like `wormhole-3`, whose first run is `wormhole-3.1`."""
        stem = re.sub(r"[\W_]+", "-", experiment.preset_name)[:_MAX_ID_PREFIX].strip("-") or "run"
        with self.writing():
            number = self._last_experiment_number() + 1
            name = f"{stem}-{number}"
            own = {"number": number, "id": name, "created": time.time()}
            keep_code(self.home, experiment.preset.get("plugins", ()))
            sources = set(self._sources(settings_of(experiment)))
            inputs = {source: keep_input(self.home, source, Path(source)) for source in sources}
            self._insert("experiments", {**vars(experiment), **own, "inputs": inputs})
            self.add_runs(name, runs)
        return name

    def _last_experiment_number(self) -> int:
        """Includes removed experiments, and those known only from run folders."""
        suffixes = [experiment.rpartition("-")[2] for experiment, _ in taken_ids(self.home)]
        numbers = [int(ending) for ending in suffixes if ending.isdecimal()]
        return max([*numbers, last_experiment_number(self._db, self.home)])

    def _sources(self, tables: Sequence[Settings]) -> list[str]:
        """The files to keep. Those of an imported run are on another machine."""
        named = sources_to_keep(self.home, tables)
        return [source for source in named if not source.startswith(ELSEWHERE)]

    def add_runs(self, experiment: str, runs: Sequence[NewRun]) -> list[str]:
        """Queue more runs in an experiment, keep what they start from, and return their ids."""
        keep_once = functools.cache(keep_input)
        with self.writing() as revision:
            keep_code(self.home, {plugin for run in runs for plugin in run.config.pinned_plugins})
            ids = self._take_ids(experiment, len(runs))
            for run_id, run in zip(ids, launched_together(runs), strict=True):
                config = run.config
                inputs, names = {}, dict(run.input_names)
                for source in self._sources([config.settings]):
                    # Only a checkpoint's checksum is that of its bytes.
                    checksum = config.checksums.get(source) if source == config.init else None
                    inputs[source] = keep_once(self.home, source, Path(source), checksum)
                    if name := self._name_of_maker(Path(source)):
                        names.setdefault(source, name)
                own = {"id": run_id, "experiment": experiment, "revision": revision}
                kept = {"inputs": inputs, "input_names": names}
                self._insert("runs", {**vars(run), **own, **kept, "seed": config.seed})
                self._record_later(run_id)
        return ids

    def _take_ids(self, experiment: str, count: int) -> list[str]:
        """The experiment's counter only rises, so the id of a removed run is never used again."""
        rows = self._query("SELECT last_run FROM experiments WHERE id = ?", experiment)
        if not rows:
            raise InputError(f"{experiment} has been removed.", "Launch a new experiment.")
        in_folders = [place for owner, place in taken_ids(self.home) if owner == experiment]
        last = max([rows[0]["last_run"], *in_folders])
        sql = "UPDATE experiments SET last_run = ? WHERE id = ?"
        self._db.execute(sql, (last + count, experiment))
        self._dirty_experiments.add(experiment)
        return [f"{experiment}.{last + place}" for place in range(1, count + 1)]

    def _name_of_maker(self, path: Path) -> str:
        """The name of the run that wrote a file, or of the experiment whose only run it is."""
        is_own = path.resolve().is_relative_to(self.home.resolve())
        if not (maker := self.run(path.parent.name) if is_own else None):
            return ""
        siblings = self._query("SELECT 1 FROM runs WHERE experiment = ? LIMIT 2", maker.experiment)
        return maker.name or (maker.experiment_name if len(siblings) == 1 else "")

    def digests(self) -> set[str]:
        """Every SHA-256 in the record of a run or an experiment: the kept files that are needed.

        A run's folder that the store lacks counts too, since a rebuild may bring it back.
        """
        sql = """SELECT config || inputs FROM runs
            UNION ALL SELECT preset || search || inputs FROM experiments"""
        texts = [text for (text,) in self._query(sql)] + unlisted_records(self.home, self.ids())
        named = {digest for text in texts for digest in _DIGEST.findall(text)}
        return with_their_files(self.home, named)

    def update_experiment(self, experiment: str, changes: ExperimentChanges) -> None:
        assert changes.keys() <= ExperimentChanges.__optional_keys__
        assignments = ", ".join(f"{name} = ?" for name in changes)
        columns = [to_column(name, value) for name, value in changes.items()]
        with self.writing() as revision:
            sql = f"UPDATE experiments SET {assignments} WHERE id = ?"
            self._db.execute(sql, [*columns, experiment])
            # Views follow the runs' revisions, and show a run with its experiment.
            sql = "UPDATE runs SET revision = ? WHERE experiment = ?"
            self._db.execute(sql, (revision, experiment))
            self._dirty_experiments.add(experiment)

    def searching(self) -> list[str]:
        """The ids of experiments whose search is running, and so will queue more runs."""
        rows = self._query("SELECT id FROM experiments WHERE search_state = 'running'")
        return [row["id"] for row in rows]

    def _experiments(self, where: str, *values: Any) -> list[Experiment]:
        sql = f"SELECT {_EXPERIMENT_COLUMNS} FROM experiments WHERE {where} ORDER BY number"
        return [Experiment(**from_row(row)) for row in self._query(sql, *values)]

    def experiments(self) -> list[Experiment]:
        """All experiments, oldest first."""
        return self._experiments("1")

    def experiment(self, name: str) -> Experiment | None:
        """The experiment with this id, such as `quickstart-1`, or None."""
        return next(iter(self._experiments("id = ?", to_column("id", name))), None)

    def _runs(self, where: str, *values: Any) -> list[Run]:
        rows = self._query(
            f"SELECT {_RUN_COLUMNS} FROM runs WHERE {where} ORDER BY number", *values
        )
        return [Run(**from_row(row), folder=runs_folder(self.home) / row["id"]) for row in rows]

    def runs(self, experiment: str | None = None, *, after_revision: int = -1) -> list[Run]:
        """Runs in launch order: all, or one experiment's, or those changed after a revision."""
        if experiment:
            return self._runs("experiment = ? AND revision > ?", experiment, after_revision)
        return self._runs("revision > ?", after_revision)

    def run(self, run_id: str) -> Run | None:
        """The run with this id, such as `quickstart-1.1`, or None."""
        return next(iter(self._runs("id = ?", to_column("id", run_id))), None)

    def last_run(self, experiment: str) -> Run:
        where = "number = (SELECT max(number) FROM runs WHERE experiment = ?)"
        return self._runs(where, experiment)[0]

    def runs_named(self, name: str) -> list[Run]:
        return self._runs("name = ? AND name != ''", to_column("name", name))

    def in_state(self, state: State) -> list[Run]:
        return self._runs("state = ?", state)

    def ids(self, state: State | None = None) -> list[str]:
        if state:
            rows = self._query("SELECT id FROM runs WHERE state = ? ORDER BY number", state)
        else:
            rows = self._query("SELECT id FROM runs ORDER BY number")
        return [row["id"] for row in rows]

    def is_local(self, run: Run) -> bool:
        """Whether this host manages the run. On a shared disk, the host that queued it does."""
        return not (self.is_shared and run.launcher and run.launcher.host not in ("", this_host()))

    def ids_to_serve(self) -> list[str]:
        """The active runs of this host, and any other that has been told to stop."""
        sql = f"SELECT id FROM runs WHERE {_TO_SERVE}"
        return [row["id"] for row in self._query(sql, self.is_shared, this_host())]

    def waiting_launchers(self) -> list[Launcher | None]:
        """The launchers of this host's queued runs."""
        sql = f"SELECT DISTINCT launcher FROM runs WHERE {_TO_SERVE} AND state = 'queued'"
        return [from_row(row)["launcher"] for row in self._query(sql, self.is_shared, this_host())]

    def is_stopping(self) -> bool:
        """Whether any running run has been asked to stop."""
        return bool(self._query("SELECT 1 FROM runs WHERE state = 'running' AND stop_wanted"))

    def count(self) -> int:
        return self._query("SELECT count(*) FROM runs")[0][0]

    def update(self, run_id: str, changes: RunChanges, *, if_state: Sequence[State] = ()) -> bool:
        """False if the run is gone, or in none of the given states."""
        assert changes.keys() <= RunChanges.__optional_keys__
        assignments = "".join(f"{name} = ?, " for name in changes)
        guard = f" AND state IN ({_placeholders(len(if_state))})" if if_state else ""
        sql = f"UPDATE runs SET {assignments}revision = ? WHERE id = ?{guard}"
        columns = [to_column(name, value) for name, value in changes.items()]
        with self.writing() as revision:
            is_changed = self._db.execute(sql, [*columns, revision, run_id, *if_state]).rowcount > 0
            if is_changed and changes.keys() - _TRANSIENT:
                has_ended = changes.get("state") not in (None, "queued", "running")
                self._record_later(run_id, curves=has_ended)
            return is_changed

    def claim(self, run_id: str, pid: int) -> Run | None:
        """Start a queued run's next attempt. The caller holds the run's lock."""
        with self.writing():
            run = self.run(run_id)
            if not run or run.state != "queued":
                return None
            start = RunChanges(
                state="running",
                pid=pid,
                attempt=run.attempt + 1,
                waiting_for=None,
                stage=STAGE_NAMES[0],
                progress=0.0,
            )
            if run.launcher and run.launcher.is_substitute:
                start["environment_lost"] = True
            self.update(run_id, start)
            return run

    def report(self, run_id: str, update: Update) -> None:
        """Apply a worker's update. A checkpoint follows an update, so a rewind splits no chunk."""
        with self.writing():
            if not self.update(run_id, RunChanges(**update.status), if_state=["running"]):
                return
            for name, step in update.rewind.items():
                sql = "DELETE FROM curves WHERE run = ? AND name = ? AND first_step > ?"
                self._db.execute(sql, (run_id, name, step))
            for name, points in update.points.items():
                chunk = {"name": name, "first_step": points[0][0], "points": _packed(points)}
                self._insert("curves", {"run": run_id, **chunk})

    def end(self, run_id: str, outcome: Outcome, *, if_state: Sequence[State]) -> bool:
        """Record how a run ended. False if it is gone, or in none of the given states."""
        changes = RunChanges(
            state=outcome.state,
            error=outcome.error,
            bad_input=outcome.bad_input,
            pid=None,
            waiting_for=None,
            note="",
        )
        if outcome.state == "done":
            changes["progress"] = 1.0
        return self.update(run_id, changes, if_state=if_state)

    def curve_chunks(self, run_id: str, after: int = 0) -> list[Chunk]:
        sql = "SELECT number, name, points FROM curves WHERE run = ? AND number > ? ORDER BY number"
        return [Chunk(*row) for row in self._query(sql, run_id, after)]

    def add_curve(self, run_id: str, name: str, points: bytes) -> None:
        """Add a curve copied from another run or a bundle, packed like `Chunk.points`."""
        first_step = _POINT.unpack_from(points)[0]
        with self.writing():
            chunk = {"name": name, "first_step": first_step, "points": points}
            self._insert("curves", {"run": run_id, **chunk})
            self._record_later(run_id, curves=True)

    def clear_curves(self, run_id: str) -> None:
        with self.writing():
            self._db.execute("DELETE FROM curves WHERE run = ?", (run_id,))

    def chunk_count(self, run_id: str, through: int) -> int:
        sql = "SELECT count(*) FROM curves WHERE run = ? AND number <= ?"
        return self._query(sql, run_id, through)[0][0]

    def delete(self, ids: Sequence[str]) -> None:
        """Delete the rows of those that are not active. An experiment goes with its last run."""
        with self.writing():
            sql = "DELETE FROM runs WHERE id = ? AND state NOT IN ('queued', 'running')"
            self._db.executemany(sql, [(run_id,) for run_id in ids])
            sql = "DELETE FROM experiments WHERE id NOT IN (SELECT experiment FROM runs)"
            self._db.execute(sql)
            self._dirty_experiments.update(run_id.rpartition(".")[0] for run_id in ids)


def _placeholders(count: int) -> str:
    return ", ".join(["?"] * count)


def _packed(points: Sequence[Point]) -> bytes:
    return b"".join(
        _POINT.pack(int(step), min(value, _FLOAT32_MAX), seconds) for step, value, seconds in points
    )
