"""Runs in the process that launched them, where a debugger or a profiler can see them.

That process is their supervisor, so they take turns with other launches, and their worker too.
"""

import _thread
import bdb
import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

from agpt_core.base.locks import process_lock
from agpt_core.base.machine import reset_peak_resident
from agpt_core.experiment.outcome import Outcome
from agpt_core.experiment.settings import StoredConfig
from agpt_core.experiment.workspaces import Stopped, log
from agpt_core.runs.queue.processes import end_queued, new_launcher, supervisor_lock_name
from agpt_core.runs.queue.supervisor import Supervisor, delete_lock
from agpt_core.runs.queue.worker import STOP_SIGNALS, Execution, Worker
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Launcher, Run


class ForegroundExecution(Execution):
    """Returns when the run ends, and leaves no thread or signal handler behind."""

    was_interrupted = False
    """By Ctrl-C, SIGTERM or quitting the debugger, which end the later runs too."""
    _can_interrupt = False
    _is_overdue = False

    def run(self, config: StoredConfig, as_queued: StoredConfig | None = None) -> None:
        with contextlib.ExitStack() as cleanup:
            if threading.current_thread() is threading.main_thread():
                for number in STOP_SIGNALS:
                    cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))
                self._can_interrupt = True
            heartbeat = threading.Thread(target=self._heartbeat, daemon=True)
            heartbeat.start()
            outcome = Outcome("failed", "Its code exited the process.")
            try:
                outcome = self._attempt(config, as_queued)
            finally:
                self._has_ended.set()
                heartbeat.join()
                log(f"{outcome.state} {outcome.error or ''}".strip())
                self.finish(outcome)

    def _run_pipeline(self, config: StoredConfig, as_queued: StoredConfig | None) -> None:
        from agpt_core.experiment.plugins import at_user_paths

        try:
            with at_user_paths(config.pinned_plugins):
                super()._run_pipeline(config, as_queued)
        except (bdb.BdbQuit, KeyboardInterrupt):
            self.was_interrupted = True
            raise Stopped from None

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        if not self._is_overdue:
            self.was_interrupted = True
            self._request_stop()
        elif any(each.f_code is Execution._attempt.__code__ for each in _stack(frame)):
            raise Stopped

    def _force_stop(self) -> None:
        """Interrupt code that never checks for a stop, unless it waits at a debugger's prompt."""
        stack = _stack(sys._current_frames()[threading.main_thread().ident or 0])
        is_debugging = any(frame.f_globals is vars(bdb) for frame in stack)
        if is_debugging:
            self._stop_requested_at = None  # it gets its time to save once it continues
        elif self._can_interrupt and not self._is_overdue:
            self._is_overdue = True
            _thread.interrupt_main(signal.SIGTERM)


def _stack(frame: FrameType | None) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)]


class _ForegroundSupervisor(Supervisor):
    def _is_idle(self) -> bool:
        return not any(map(self._is_own, self.active.values()))

    def _start_worker(self, run: Run, gpu_environment: dict[str, str]) -> None:
        with process_lock(self.store.home, f"run-{run.id}"):
            claimed = self.store.claim(run.id, os.getpid())
            if not claimed:
                return
            log(f"{run.id} starts")
            with contextlib.suppress(OSError), run.log.open("a", encoding="utf-8") as file:
                file.write("It ran in the foreground, and its output went to the terminal.\n")
            gc.collect()  # the previous run's model
            reset_peak_resident()
            worker = Worker(self.store, claimed)
            execution = ForegroundExecution(worker.workspace, worker.finish)
            worker.work(execution)
        if execution.was_interrupted:
            raise KeyboardInterrupt


def run_in_foreground(store: Store, queue: Callable[[Launcher], str]) -> str:
    """Execute the runs that `queue` adds for the given launcher. Both return the experiment's id.

    Raises:
        KeyboardInterrupt: With the experiment's id, once its runs have stopped.
    """
    launcher = replace(new_launcher(), is_foreground=True)
    with process_lock(store.home, supervisor_lock_name(launcher)) as lock:
        experiment = queue(launcher)
        try:
            _ForegroundSupervisor(store, launcher).serve(lock)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(experiment) from None
        finally:
            end_queued(store, launcher, Outcome("stopped"))
            delete_lock(lock)
    return experiment
