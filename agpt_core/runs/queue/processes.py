"""Starting and monitoring the queue's detached processes.

Each launcher starts a supervisor of its own, from which its workers and its search's driver
descend. So they inherit its environment, cores, limits and job, and none of that is written down.

Each reader of the store calls `check_queue`. It marks dead runs as interrupted, restarts the
processes of its own launches, and adopts the runs of a launcher that has no process left.
"""

import hashlib
import json
import os
import re
import secrets
import site
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from filelock import Timeout

from agpt_core.base import PACKAGE_DIR, machine
from agpt_core.base.gpus import VISIBLE_GPUS
from agpt_core.base.locks import is_held, process_lock
from agpt_core.base.paths import data_dir, kernel_dir
from agpt_core.experiment.outcome import Outcome
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import ExperimentChanges, Launcher, Run, RunChanges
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
_SUPERVISOR = "agpt_core.runs.queue.supervisor"
_DRIVER = "agpt_core.runs.search.driver"
_LAUNCHER_VARIABLE = "AGPT_LAUNCHER"
"""In a queue's process, the `Launcher` that it works for, as JSON."""
_DIGEST_VARIABLE = "AGPT_LAUNCHER_DIGEST"
"""In a queue's process, the `_digest` of its launcher."""
_launchers: dict[str, Launcher] = {}
"""Those that this process has been, by `_digest`."""


class _QueueProcess(NamedTuple):
    command: list[str]
    """Its module and arguments."""
    launcher: Launcher
    digest: str
    home: str


def _queue_command(words: list[str]) -> list[str]:
    """The module and arguments in a command line of the queue's. Empty for any other."""
    command = words[words.index("-m") + 1 :] if "-m" in words else []
    return command if command and command[0].startswith("agpt_core.runs.") else []


def _queue_processes() -> Iterator[_QueueProcess]:
    """Unlike its lock, a process shows here from the moment that it is started."""
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError, KeyError, TypeError):  # gone, or of another version
            process = psutil.Process(pid)
            if command := _queue_command(process.cmdline()):
                found = process.environ()
                launcher = Launcher(**json.loads(found[_LAUNCHER_VARIABLE]))
                yield _QueueProcess(command, launcher, found[_DIGEST_VARIABLE], found["AGPT_HOME"])


def _processes_for(store: Store, launcher: Launcher) -> list[list[str]]:
    """The commands of the live processes that work for a launcher in this store."""
    return [
        found.command
        for found in _queue_processes()
        if found.launcher.id == launcher.id and Path(found.home).resolve() == store.home.resolve()
    ]


def _inherited_launcher() -> Launcher | None:
    given = _queue_command(sys.orig_argv) and os.environ.get(_LAUNCHER_VARIABLE)
    return Launcher(**json.loads(given)) if given else None


def _digest() -> str:
    """A hash of all that a child would inherit. It covers secrets, so it stays in memory too."""
    state = [sys.executable, PACKAGE_DIR, _install_variables(), sorted(os.environ.items())]
    return hashlib.sha256(ascii([state, machine.inherited_state()]).encode()).hexdigest()


def this_launcher() -> Launcher:
    """The launcher of the runs that this process queues.

    Launches from one shell with nothing changed between them get the same, so that a loop of them
    shares one supervisor and one fork server.
    """
    if inherited := _inherited_launcher():
        return inherited
    digest = _digest()
    if digest not in _launchers:
        same = (found.launcher for found in _queue_processes() if found.digest == digest)
        _launchers[digest] = next(same, None) or new_launcher()
    return _launchers[digest]


def _is_ours(launcher: Launcher | None) -> bool:
    """Whether a child of this process would inherit what the launcher had."""
    return launcher is not None and launcher == (_inherited_launcher() or _launchers.get(_digest()))


def new_launcher() -> Launcher:
    """This process's install and limits, under a new id."""
    return Launcher(
        python=sys.executable,
        environment=_install_variables(),
        host=machine.this_host(),
        id=secrets.token_hex(8),
        cpus=sum(1 << cpu for cpu in machine.allowed_cpus()),
        cores=machine.usable_cores(),
        memory=machine.total_memory(),
        cgroups=machine.limiting_cgroups(),
    )


def _install_variables() -> dict[str, str]:
    """The variables with which another process imports this same code."""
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
    return environment


def start_module(
    module: str,
    *arguments: str,
    launcher: Launcher | None = None,
    environment: Mapping[str, str] | None = None,
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """Run `python -m module` in a new session, out of reach of the terminal's signals."""
    launcher = launcher or Launcher(sys.executable, _install_variables())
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
    launcher: Launcher,
    environment: Mapping[str, str] | None = None,
    piped: bool = False,
) -> "subprocess.Popen[bytes]":
    """`start_module` for a store, with output to `log`. `piped` keeps stdio for a `Pipe`."""
    log.parent.mkdir(parents=True, exist_ok=True)
    variables = {
        **(environment or {}),
        "AGPT_HOME": str(home),
        _LAUNCHER_VARIABLE: json.dumps(asdict(launcher)),
    }
    if launcher.is_substitute or not _inherited_launcher():
        variables[_DIGEST_VARIABLE] = "none" if launcher.is_substitute else _digest()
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


def supervisor_lock_name(launcher: Launcher) -> str:
    return f"supervisor-{launcher.id}"


def has_supervisor(store: Store, launcher: Launcher | None) -> bool:
    return launcher is not None and is_held(store.home, supervisor_lock_name(launcher))


def _start_watched(
    store: Store, launcher: Launcher, command: list[str], log_name: str, fail: Callable[[str], None]
) -> None:
    """Start a queue's process. If it cannot start, or crashes, `fail` gets the cause."""
    log = store.home / log_name

    def watch(child: "subprocess.Popen[bytes]") -> None:
        if child.wait() > 0:
            with suppress(sqlite3.Error):  # the store may be closed by now
                fail(f"Its process failed. See {log}.")

    try:
        child = start_logged(*command, log=log, home=store.home, launcher=launcher)
    except FileNotFoundError as error:  # the install that launched it is gone
        fail(f"Cannot start its process: {error}.")
    else:
        threading.Thread(target=watch, args=(child,), daemon=True).start()


def _queued_by(store: Store, launcher: Launcher | None) -> list[Run]:
    queued = store.in_state("queued")
    return [run for run in queued if run.launcher == launcher and store.is_local(run)]


def end_queued(store: Store, launcher: Launcher, outcome: Outcome) -> None:
    with store.writing():
        for run in _queued_by(store, launcher):
            store.end(run.id, outcome, if_state=["queued"])


def _start_supervisor(store: Store, launcher: Launcher) -> None:
    def fail(cause: str) -> None:
        end_queued(store, launcher, Outcome("failed", cause))

    _start_watched(store, launcher, [_SUPERVISOR], "supervisor.log", fail)


@contextmanager
def queueing(store: Store) -> Iterator[None]:
    """A transaction that queues runs, and starts their supervisor.

    The supervisor exists before any reader sees the runs, so none takes them for orphans.
    """
    with store.writing():
        yield
        launcher = this_launcher()
        if needs_supervisor(store, launcher) and not has_supervisor(store, launcher):
            _start_supervisor(store, launcher)


def needs_supervisor(store: Store, launcher: Launcher) -> bool:
    """Running runs need none until they are asked to stop, and then any supervisor will do."""
    is_waiting = launcher in store.waiting_launchers()
    return is_waiting or store.is_stopping() or bool(searches_of(store, launcher))


def searches_of(store: Store, launcher: Launcher | None) -> list[str]:
    """A running search belongs to the launcher of its latest run."""
    return [name for name in store.searching() if store.last_run(name).launcher == launcher]


def wake_supervisor(store: Store, launcher: Launcher) -> None:
    """Start our launcher's supervisor, unless it is running or starting."""
    if not has_supervisor(store, launcher) and [_SUPERVISOR] not in _processes_for(store, launcher):
        _start_supervisor(store, launcher)


def _wake_driver(store: Store, experiment: str) -> None:
    """Start the process that queues a search's trials, unless it is running or starting."""
    if is_held(store.home, f"search-{experiment}"):
        return
    latest = store.last_run(experiment)

    def fail(cause: str) -> None:
        failed = ExperimentChanges(search_state="failed", search_error=cause)
        store.update_experiment(experiment, failed)

    if latest.launcher and _is_ours(latest.launcher):
        if [_DRIVER, experiment] not in _processes_for(store, latest.launcher):
            _start_watched(store, latest.launcher, [_DRIVER, experiment], "search.log", fail)
    elif store.is_local(latest):
        _adopt_if_dead(store, latest.launcher)


def _is_alive(store: Store, launcher: Launcher | None) -> bool:
    """Any one process of a launcher's restarts the others."""
    return bool(launcher and (has_supervisor(store, launcher) or _processes_for(store, launcher)))


def _adopt_if_dead(store: Store, launcher: Launcher | None) -> None:
    """Serve a dead launcher's runs and searches from its install, but in our environment."""
    if _is_alive(store, launcher):
        return
    with store.writing():
        if _is_alive(store, launcher):
            return
        if launcher and launcher.is_foreground:
            end_queued(store, launcher, Outcome("interrupted", "Its process vanished."))
            return
        substitute = replace(new_launcher(), is_substitute=True)
        if launcher and launcher.id:  # an install that gave no id cannot open this store
            substitute = replace(
                substitute, python=launcher.python, environment=launcher.environment
            )
        orphans = [*_queued_by(store, launcher), *map(store.last_run, searches_of(store, launcher))]
        for run in orphans:
            store.update(run.id, RunChanges(launcher=substitute, waiting_for=None))
        if orphans:
            _start_supervisor(store, substitute)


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
        for launcher in store.waiting_launchers():
            if has_supervisor(store, launcher):
                continue
            if launcher and _is_ours(launcher):
                wake_supervisor(store, launcher)
            else:
                _adopt_if_dead(store, launcher)
        if store.is_stopping():
            wake_supervisor(store, this_launcher())
        for experiment in store.searching():
            _wake_driver(store, experiment)


def open_store(home: Path | None = None) -> Store:
    """Open a store, finish any removal that was interrupted, and run `check_queue` on it."""
    store = Store(home)
    with suppress(OSError, sqlite3.OperationalError):  # a full disk can still be read
        finish_removals(store)
    check_queue(store)
    return store
