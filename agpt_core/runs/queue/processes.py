"""Starting and monitoring the queue's detached processes.

Nothing restarts them by itself. Each reader of the store calls `check_queue`, which marks dead runs
as interrupted, and starts a supervisor or a search's driver if one is needed.
"""

import os
import re
import site
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from filelock import Timeout

from agpt_core.base import PACKAGE_DIR
from agpt_core.base.gpus import VISIBLE_GPUS
from agpt_core.base.locks import is_held, process_lock
from agpt_core.base.machine import this_host
from agpt_core.base.paths import data_dir, kernel_dir
from agpt_core.experiment.outcome import Outcome
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import ExperimentChanges, Launcher, Run
from agpt_core.runs.store.removal import finish_removals

SILENT_SECONDS = 10
"""A worker reports five times a second, even while saving. One silent for this long is hung."""
KILLED = Outcome("stopped", f"It did not answer for {SILENT_SECONDS} s, and was killed.")
_WORKER_MODULE = re.compile(r"agpt_core\.runs\.queue\.(?!supervisor)")
"""On the command line of a worker, a fork of a fork server, or a relay, of any version."""
# Parallel work goes through our own threads, whose number the supervisor sets.
_ONE_THREAD = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "NUMBA_NUM_THREADS": "1",
}
_SUPERVISOR_START_SECONDS = 2
_supervisor_started: dict[Path, float] = {}
_DRIVER_START_SECONDS = 3
_driver_started: dict[tuple[Path, str], float] = {}


def this_install() -> Launcher:
    """The interpreter and variables with which another process imports this same code."""
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [str(Path(folder).absolute()) for folder in given if folder]
    package_root = str(PACKAGE_DIR.parent)
    # A site folder is found anyway, and must not come before the standard library.
    if package_root not in [*site.getsitepackages(), site.getusersitepackages(), *folders[:1]]:
        folders.insert(0, package_root)
    environment = {
        "PYTHONPATH": os.pathsep.join(folders),
        "AGPT_DATA": str(data_dir()),
        "AGPT_KERNELS": str(kernel_dir()),
    }
    if VISIBLE_GPUS in os.environ:
        environment[VISIBLE_GPUS] = os.environ[VISIBLE_GPUS]
    return Launcher(sys.executable, environment, this_host())


def start_module(
    module: str,
    *arguments: str,
    launcher: Launcher | None = None,
    environment: Mapping[str, str] | None = None,
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """Run `python -m module` in a new session, out of reach of the terminal's signals."""
    launcher = launcher or this_install()
    # -P keeps a user's numpy.py in the current folder from being imported.
    command = [launcher.python, "-P", "-X", "utf8", "-m", module, *arguments]
    inherited = {name: value for name, value in os.environ.items() if name != VISIBLE_GPUS}
    variables = {**inherited, **_ONE_THREAD, **launcher.environment, **(environment or {})}
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(command, env=variables, **detached(), **options)


def detached() -> dict[str, Any]:
    """The options of `Popen` for a child that outlives our terminal."""
    if sys.platform != "win32":
        return {"start_new_session": True}
    # A hidden console of its own. With none at all, each of its children would open a window.
    return {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}


def start_logged(
    module: str,
    *arguments: str,
    log: Path,
    home: Path,
    launcher: Launcher | None = None,
    environment: Mapping[str, str] | None = None,
    piped: bool = False,
) -> "subprocess.Popen[bytes]":
    """`start_module` for a store, with output to `log`. `piped` keeps stdio for a `Pipe`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    variables = {**(environment or {}), "AGPT_HOME": str(home)}
    with log.open("ab") as file:
        return start_module(
            module,
            *arguments,
            launcher=launcher,
            environment=variables,
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else file,
            stderr=file,
            cwd=home,
        )


def supervisor_lock_name(store: Store) -> str:
    return f"supervisor-{this_host()}" if store.is_shared else "supervisor"


def wake_supervisor(store: Store) -> None:
    """Start the store's supervisor, unless one is running."""
    if is_held(store.home, supervisor_lock_name(store)):
        return
    _supervisor_started[store.home] = time.monotonic()
    log = store.home / "supervisor.log"
    child = start_logged("agpt_core.runs.queue.supervisor", log=log, home=store.home)
    threading.Thread(target=child.wait, daemon=True).start()  # reaps it


def _supervisor_is_starting(store: Store) -> bool:
    started = _supervisor_started.get(store.home)
    return started is not None and time.monotonic() - started < _SUPERVISOR_START_SECONDS


def _wake_driver(store: Store, experiment: str) -> None:
    """Start the process that queues a search's trials, unless it is running."""
    started = _driver_started.get((store.home, experiment))
    is_starting = started is not None and time.monotonic() - started < _DRIVER_START_SECONDS
    if is_starting or is_held(store.home, f"search-{experiment}"):
        return
    _driver_started[store.home, experiment] = time.monotonic()
    latest = store.runs(experiment)[-1]
    if not store.is_local(latest):
        return
    log = store.home / "search.log"

    def fail_search(cause: str) -> None:
        failed = ExperimentChanges(search_state="failed", search_error=cause)
        with suppress(sqlite3.Error):  # the store may be closed by now
            store.update_experiment(experiment, failed)

    def watch(child: "subprocess.Popen[bytes]") -> None:
        if child.wait() > 0:
            fail_search(f"Its process failed. See {log}.")

    try:
        child = start_logged(
            "agpt_core.runs.search.driver",
            experiment,
            log=log,
            home=store.home,
            launcher=latest.launcher,
        )
    except FileNotFoundError as error:  # the install that launched it is gone
        fail_search(f"Cannot start its process: {error}.")
    else:
        threading.Thread(target=watch, args=(child,), daemon=True).start()


def process_of(store: Store, run: Run) -> psutil.Process | None:
    """The live process that executes a run. None if it exited or its pid was reused."""
    if not (run.pid and store.is_local(run)):
        return None
    with suppress(psutil.Error, OSError):
        process = psutil.Process(run.pid)
        is_worker = any(map(_WORKER_MODULE.match, process.cmdline()))
        if is_worker and store.home.samefile(process.environ().get("AGPT_HOME", "")):
            return process
    return None


def mark_interrupted(store: Store) -> None:
    """Mark as interrupted each running run whose process has died."""
    vanished = Outcome("interrupted", "Its process vanished.")
    for run_id in store.ids("running"):
        lock = process_lock(store.home, f"run-{run_id}")
        # While we hold its lock, the run cannot end and restart.
        with suppress(Timeout), lock.acquire(blocking=False):
            run = store.run(run_id)
            # A live worker's lock looks free if its file has been deleted.
            if run and store.is_local(run) and not process_of(store, run):
                store.end(run_id, vanished, if_state=["running"])


def wake_suspended(store: Store, runs: Iterable[Run]) -> None:
    """Resume suspended workers, so that they can save and release the store's lock."""
    for run in runs:
        with suppress(psutil.Error):
            process = process_of(store, run)
            if process and process.status() == psutil.STATUS_STOPPED:
                process.resume()


class _Silence(NamedTuple):
    revision: int
    seconds: float


class StopWatchdog:
    """Kills workers that were asked to stop and have stopped reporting."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._silences: dict[str, _Silence] = {}
        self._checked_at = time.monotonic()

    def check(self, runs: Iterable[Run]) -> None:
        # Capped, since a long gap means that the whole machine or job was paused.
        elapsed = min(1.0, time.monotonic() - self._checked_at)
        self._checked_at = time.monotonic()
        earlier = self._silences
        self._silences = {}
        for run in (run for run in runs if run.state == "running" and run.stop_wanted):
            before = earlier.get(run.id)
            seconds = before.seconds + elapsed if before and before.revision == run.revision else 0
            self._silences[run.id] = _Silence(run.revision, seconds)
            if seconds > SILENT_SECONDS:
                self._kill(run)

    def _kill(self, run: Run) -> None:
        with suppress(psutil.Error):
            if process := process_of(self.store, run):
                process.kill()
        self.store.end(run.id, KILLED, if_state=["running", "interrupted"])


def check_queue(store: Store) -> None:
    """Mark dead runs as interrupted, and start whichever queue processes are needed."""
    if store.is_lost:
        store.reopen()
    if not store.is_writable:
        return
    with suppress(OSError, sqlite3.OperationalError):  # a full disk can still be read
        mark_interrupted(store)
        if store.needs_supervisor() and not _supervisor_is_starting(store):
            wake_supervisor(store)
        for experiment in store.searching():
            _wake_driver(store, experiment)


def open_store(home: Path | None = None) -> Store:
    """Open a store, finish any removal that was interrupted, and run `check_queue` on it."""
    store = Store(home)
    with suppress(OSError, sqlite3.OperationalError):  # a full disk can still be read
        finish_removals(store)
    check_queue(store)
    return store
