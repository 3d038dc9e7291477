"""The store's tables, as the steps that lead from an empty file to today's format."""

import json
import sqlite3
from collections.abc import Callable

Step = str | Callable[[sqlite3.Connection], None]

_FORMAT_1: list[Step] = [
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
]


def _forget_implied_splits(connection: sqlite3.Connection) -> None:
    """Format 1 kept the split that a protocol implied as if the preset had asked for it."""
    implied_by = {"validation": "corpus.validation", "published": "corpus.holdout"}
    for number, text in connection.execute("SELECT number, preset FROM experiments").fetchall():
        preset = json.loads(text)
        for arm in preset["arms"].values():
            settings = arm["settings"]
            settings.pop(implied_by.get(settings.get("eval.protocol"), ""), None)
        sql = "UPDATE experiments SET preset = ? WHERE number = ?"
        connection.execute(sql, (json.dumps(preset), number))


_FORMAT_2: list[Step] = [
    "ALTER TABLE runs ADD COLUMN launcher TEXT NOT NULL DEFAULT 'null'",
    "ALTER TABLE runs ADD COLUMN waiting_for TEXT",
    "ALTER TABLE runs ADD COLUMN code TEXT NOT NULL DEFAULT ''",
    # Runs had no fingerprint, so the release stands in for it.
    "UPDATE runs SET code = '0.1.0' WHERE attempt > 0",
    "UPDATE runs SET note = '' WHERE state = 'queued'",
    _forget_implied_splits,
    # These now come from whichever install queues or resumes a run.
    """UPDATE experiments SET environment =
        json_remove(environment, '$.PYTHONPATH', '$.AGPT_DATA', '$.AGPT_KERNELS')""",
]

_FORMAT_3: list[Step] = [
    "ALTER TABLE experiments ADD COLUMN name TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE experiments ADD COLUMN remark TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE experiments ADD COLUMN uid TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE experiments ADD COLUMN search TEXT NOT NULL DEFAULT 'null'",
    "ALTER TABLE experiments ADD COLUMN search_state TEXT",
    "ALTER TABLE experiments ADD COLUMN search_error TEXT",
    "ALTER TABLE runs ADD COLUMN name TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN remark TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN uid TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN trial INTEGER",
    "UPDATE experiments SET uid = lower(hex(randomblob(16)))",
    "UPDATE runs SET uid = lower(hex(randomblob(16)))",
    "CREATE INDEX experiments_by_search_state ON experiments (search_state)",
]

_FORMAT_4: list[Step] = [
    "ALTER TABLE runs ADD COLUMN device_memory_estimate INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN gpu TEXT",
]

_FORMAT_5: list[Step] = [
    "ALTER TABLE experiments ADD COLUMN last_run INTEGER NOT NULL DEFAULT 0",
    """UPDATE experiments SET last_run = (
        SELECT ifnull(max(CAST(substr(id, length(experiment) + 2) AS INTEGER)), 0)
        FROM runs WHERE experiment = experiments.id)""",
    "ALTER TABLE experiments ADD COLUMN inputs TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE runs ADD COLUMN inputs TEXT NOT NULL DEFAULT '{}'",
    "ALTER TABLE runs ADD COLUMN input_names TEXT NOT NULL DEFAULT '{}'",
]

_FORMAT_6: list[Step] = [
    "ALTER TABLE runs ADD COLUMN environment_lost INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE experiments DROP COLUMN environment",
]

_FORMAT_7: list[Step] = [
    "ALTER TABLE runs ADD COLUMN launched_seeds INTEGER NOT NULL DEFAULT 1",
    # Runs have no time of launch. But in one launch, their numbers and their ids rise in step.
    """UPDATE runs SET launched_seeds = launches.seeds FROM (
        SELECT id, count(*) OVER (PARTITION BY experiment, arm, point, trial,
            number - CAST(substr(id, length(experiment) + 2) AS INTEGER)) AS seeds
        FROM runs) AS launches WHERE launches.id = runs.id""",
]

_FORMAT_8: list[Step] = ["ALTER TABLE experiments ADD COLUMN loop TEXT NOT NULL DEFAULT 'null'"]

# A try may have `against_runs`, which a reader of format 8 would fail on.
_FORMAT_9: list[Step] = []

MIGRATIONS: list[list[Step]] = [
    _FORMAT_1,
    _FORMAT_2,
    _FORMAT_3,
    _FORMAT_4,
    _FORMAT_5,
    _FORMAT_6,
    _FORMAT_7,
    _FORMAT_8,
    _FORMAT_9,
]
"""Entry n turns format n into format n + 1. Append to this, and never edit a released entry."""
