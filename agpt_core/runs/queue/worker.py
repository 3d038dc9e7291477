"""The worker process of one run.

`Execution` runs the pipeline, with a heartbeat thread that reports progress and enforces a stop. A
cluster's worker uses it too. `Worker` connects it to the local store.
"""

import contextlib
import errno
import itertools
import os
import signal
import sqlite3
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from filelock import Timeout

from agpt_core.base.errors import AgptError, InputError
from agpt_core.base.files import PARTIAL_SUFFIX
from agpt_core.base.locks import process_lock
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.outcome import Earlier, Outcome, Update
from agpt_core.experiment.settings import StoredConfig
from agpt_core.experiment.workspaces import Pruned, RunWorkspace, Stopped, log
from agpt_core.runs.queue.processes import check_queue, needs_supervisor, wake_supervisor
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import located_config
from agpt_core.runs.store.records import Run

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_HEARTBEAT_SECONDS = 0.2
_BEATS_PER_SLOWDOWN = 1500
_SECONDS_TO_STOP = 1.0
_SECONDS_TO_SAVE_AND_STOP = 60.0
_SUPERVISOR_CHECK_SECONDS = 2
_RESERVE_BYTES = 256_000


class Execution:
    """Runs the pipeline, then calls `finish` once and ends the process."""

    def __init__(self, workspace: RunWorkspace, finish: Callable[[Outcome], None]) -> None:
        self.workspace = workspace
        self.finish = finish
        self._ending = threading.Lock()
        self._has_ended = threading.Event()
        self._stop_requested_at: float | None = None

    def run(self, config: StoredConfig, as_queued: StoredConfig | None = None) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._request_stop)
        threading.Thread(target=self._heartbeat, daemon=True).start()
        self._end(self._attempt(config, as_queued))

    def _request_stop(self, *_: object) -> None:
        self.workspace.stop_wanted = True

    def _run_pipeline(self, config: StoredConfig, as_queued: StoredConfig | None) -> None:
        with self.workspace.stage("compile"):
            from agpt_core.experiment.pipeline import run_pipeline
        run_pipeline(config, self.workspace, as_queued)

    def _attempt(self, config: StoredConfig, as_queued: StoredConfig | None) -> Outcome:
        try:
            self._run_pipeline(config, as_queued)
        except Stopped:
            return Outcome("stopped")
        except Pruned:
            return Outcome("pruned")
        except (OSError, sqlite3.Error) as error:
            return storage_failure(error)
        except AgptError as error:
            return Outcome("failed", str(error), bad_input=isinstance(error, InputError))
        except Exception as error:  # noqa: BLE001 (a bug, ours or a plugin's, must be recorded too)
            log(traceback.format_exc())
            return Outcome("failed", f"{type(error).__name__}: {error}")
        return Outcome("done")

    def _heartbeat(self) -> None:
        for beat in itertools.count(1):
            # Memory is sampled ever more rarely, so that a day's run has a few thousand points.
            with_memory = beat % (1 + beat // _BEATS_PER_SLOWDOWN) == 0
            with contextlib.suppress(OSError, sqlite3.OperationalError):
                self.workspace.flush(with_memory=with_memory)
            if self.workspace.stop_wanted:
                self._stop_requested_at = self._stop_requested_at or time.monotonic()
                if time.monotonic() - self._stop_requested_at > self._grace_seconds():
                    self._force_stop()
            if self._has_ended.wait(_HEARTBEAT_SECONDS):
                return

    def _force_stop(self) -> None:
        self._end(Outcome("stopped"))

    def _grace_seconds(self) -> float:
        return _SECONDS_TO_SAVE_AND_STOP if self.workspace.has_work_to_save else _SECONDS_TO_STOP

    def _end(self, outcome: Outcome) -> None:
        error = outcome.error or ""
        with self._ending:
            log(f"{outcome.state} {error}".strip())
            try:
                self.finish(outcome)
            except (OSError, sqlite3.Error) as failure:
                log(f"{error} The store cannot be written: {failure}.".strip())
                os._exit(1)
            os._exit(0)  # tearing LLVM down is slow, and another thread may be inside it


def storage_failure(error: Exception) -> Outcome:
    """The outcome of a run that hit a file or database error, with a hint."""
    if isinstance(error, FileNotFoundError) and error.filename:
        path = Path(os.fsdecode(error.filename))
        missing = [path, *(folder for folder in path.parents if not folder.exists())][-1]
        hint = "If it was deleted during the run, resume."
        return Outcome("failed", f"{missing} is missing. {hint}")
    if isinstance(error, AgptError):
        return Outcome("failed", str(error))
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    hint = "Free some space, then resume." if is_full else "Fix the error above, then resume."
    return Outcome("failed", f"A file could not be written or read: {error}. {hint}")


class Worker:
    """Executes a claimed run, and writes its updates and outcome to the store."""

    def __init__(self, store: Store, run: Run) -> None:
        self.store = store
        self.run = run
        earlier = Earlier(run.seconds, run.code)
        self.workspace = RunWorkspace(run.folder, Cache(store.home), self._send, earlier)
        self.workspace.threads = run.threads
        self.reserve = run.folder / f".reserve{PARTIAL_SUFFIX}"
        """Ballast. On a full disk, deleting it leaves space to record why the run failed."""
        self._supervisor_checked_at = time.monotonic()

    def work(self, execution: Execution) -> None:
        for leftover in self.run.folder.glob(f".*{PARTIAL_SUFFIX}"):
            leftover.unlink()
        with contextlib.suppress(OSError):
            self.reserve.write_bytes(os.urandom(_RESERVE_BYTES))
        execution.run(located_config(self.run), self.run.config)

    def _send(self, update: Update) -> None:
        now = self.store.run(self.run.id)
        if now:
            self.workspace.threads = now.threads
        if not now or now.stop_wanted or now.state != "running" or self.store.is_lost:
            self.workspace.stop_wanted = True
        self.store.report(self.run.id, update)
        self._keep_supervisor()

    def _keep_supervisor(self) -> None:
        """While a worker lives, so does its launcher's environment, and no one else adopts."""
        if time.monotonic() - self._supervisor_checked_at > _SUPERVISOR_CHECK_SECONDS:
            self._supervisor_checked_at = time.monotonic()
            launcher = self.run.launcher
            if launcher and not launcher.is_foreground and needs_supervisor(self.store, launcher):
                wake_supervisor(self.store, launcher)

    def finish(self, outcome: Outcome) -> None:
        try:
            self.workspace.flush()
        except sqlite3.OperationalError as error:
            if outcome.state != "failed":
                outcome = storage_failure(error)
        with self.workspace.silenced():  # or the next heartbeat would use up the freed space
            self.reserve.unlink(missing_ok=True)
            self.store.end(self.run.id, outcome, if_state=["running"])
        if not self.store.is_lost:
            check_queue(self.store)
        elif self.store.path.exists():  # the store was rebuilt from an older record of this run
            Store(self.store.home).restore(self.run.folder)


def main(run_id: str) -> None:
    store = Store()
    lock = process_lock(store.home, f"run-{run_id}")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        return  # an earlier supervisor has already started a worker for it
    if run := store.claim(run_id, os.getpid()):
        worker = Worker(store, run)
        worker.work(Execution(worker.workspace, worker.finish))


if __name__ == "__main__":
    main(sys.argv[1])
