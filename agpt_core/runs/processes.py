"""Starting the queue's processes, and knowing whether they live.

A process holds a file lock for as long as it works. The system frees it on any death, so neither a
reused process id nor a reboot can make a dead one look alive.
"""

import contextlib
import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from agpt_core.runs.store import Store

# Parallel work goes through our own threads, whose number the supervisor sets.
_ONE_THREAD = dict.fromkeys(
    (
        "OPENBLAS_NUM_THREADS",
        "OMP_NUM_THREADS",
        "MKL_NUM_THREADS",
        "VECLIB_MAXIMUM_THREADS",
        "NUMBA_NUM_THREADS",
    ),
    "1",
)
_last_started: dict[Path, float] = {}


def process_lock(home: Path, name: str) -> FileLock:
    return FileLock(home / "locks" / name, thread_local=False)


def is_held(home: Path, name: str) -> bool:
    try:
        with process_lock(home, name).acquire(blocking=False):
            return False
    except Timeout:
        return True


def start_module(
    module: str, *arguments: str, environment: Mapping[str, str] | None = None, **options: Any
) -> "subprocess.Popen[bytes]":
    """A child in a session of its own, which a terminal's signals do not reach."""
    # -P keeps a user's numpy.py in the current folder from being imported.
    command = [sys.executable, "-P", "-X", "utf8", "-m", module, *arguments]
    variables = {**os.environ, **_ONE_THREAD, **(environment or {})}
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(command, env=variables, start_new_session=True, **options)


def start_logged(
    module: str,
    *arguments: str,
    log: Path,
    home: Path,
    environment: Mapping[str, str] | None = None,
) -> "subprocess.Popen[bytes]":
    log.parent.mkdir(parents=True, exist_ok=True)
    variables = {**(environment or {}), "AGPT_HOME": str(home)}
    with log.open("ab") as file:
        return start_module(
            module, *arguments, environment=variables, stdout=file, stderr=file, cwd=home
        )


def wake_supervisor(store: Store) -> None:
    if not is_held(store.home, "supervisor"):
        _last_started[store.home] = time.monotonic()
        child = start_logged(
            "agpt_core.runs.supervisor", log=store.home / "supervisor.log", home=store.home
        )
        threading.Thread(target=child.wait, daemon=True).start()  # leaves no zombie


def mark_interrupted(store: Store) -> None:
    for run_id in store.ids("running"):
        # While we hold its lock, the run cannot end and start again behind our back.
        with (
            contextlib.suppress(Timeout),
            process_lock(store.home, f"run-{run_id}").acquire(blocking=False),
        ):
            changes = {"state": "interrupted", "pid": None, "error": "Its process vanished."}
            store.update(run_id, changes, if_state=["running"])


def tend(store: Store) -> None:
    """What every reader does first: notice dead runs, and restart a dead queue."""
    with contextlib.suppress(OSError, sqlite3.OperationalError):  # a full disk can still be read
        mark_interrupted(store)
        starting = time.monotonic() - _last_started.get(store.home, -10) < 2
        if store.ids("queued") and not starting:
            wake_supervisor(store)


def open_store(home: Path | None = None) -> Store:
    store = Store(home)
    tend(store)
    return store
