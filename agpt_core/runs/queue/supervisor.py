"""A supervisor: the detached process that starts one launcher's workers, and exits when idle.

A store's supervisors have no leader. Each applies the same policy to all the active runs, and
starts those of the chosen that are its own. It first marks them in the store as waiting for a
worker, in the transaction in which it chose them, so no two supervisors give away the same core.

Workers write to the store themselves, so they outlive it.
"""

import contextlib
import signal
import sqlite3
import subprocess
from collections.abc import Sequence
from pathlib import Path

import psutil
from filelock import BaseFileLock, Timeout

from agpt_core.base.gpus import Gpu, machine_gpus
from agpt_core.base.locks import is_held, keep_held, process_lock
from agpt_core.base.machine import free_memory
from agpt_core.experiment.outcome import Outcome
from agpt_core.runs.queue.processes import (
    StopWatchdog,
    check_queue,
    has_supervisor,
    needs_supervisor,
    searches_of,
    start_logged,
    supervisor_lock_name,
    this_launcher,
)
from agpt_core.runs.queue.scheduling import (
    Blocked,
    Capacity,
    Choice,
    GpuPlan,
    MemoryWait,
    choose,
    launcher_of,
    need_of,
    share_threads,
)
from agpt_core.runs.queue.starting import WorkerExit, WorkerPool
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Experiment, Launcher, Run, RunChanges, Wait

_TICK_SECONDS = 0.1
_KILL_SIGNAL = getattr(signal, "SIGKILL", 9)


class Supervisor:
    def __init__(self, store: Store, launcher: Launcher) -> None:
        self.store = store
        self.launcher = launcher
        self.memory_wait = MemoryWait()
        self.pool = WorkerPool(store.home)
        self.watchdog = StopWatchdog(store)
        self.workers: dict[str, int] = {}
        """The runs whose workers it started, each with its attempt count before that start."""
        self.exits: list[WorkerExit] = []
        self.relays: dict[str, subprocess.Popen[bytes]] = {}
        self.experiments: dict[str, Experiment] = {}
        self.active: dict[str, Run] = {}
        self.revision: int | None = None

    def serve(self, lock: BaseFileLock) -> None:
        with contextlib.closing(self.pool):
            while not self.store.is_lost and keep_held(lock):
                with contextlib.suppress(sqlite3.OperationalError):  # a full disk may clear
                    self._collect_workers()
                    self._collect_relays()
                    check_queue(self.store)
                    self._read_changes()
                    self._schedule()
                    if self._is_idle():
                        return
                self.pool.sleep(self._tick_seconds())

    def _tick_seconds(self) -> float:
        """Far back in the queue it polls less often, or a hundred launches would fill the cores."""
        queued = [run for run in self.active.values() if run.state == "queued"]
        first = min((run.number for run in queued if self._is_own(run)), default=0)
        ahead = {launcher_of(run).id for run in queued if run.number < first}
        return _TICK_SECONDS * (1 if self.workers else max(1, len(ahead) / 2))

    def _is_idle(self) -> bool:
        """A search's queue may be empty between two trials."""
        has_runs = any(self._is_own(run) or run.stop_wanted for run in self.active.values())
        has_children = self.workers or self.relays
        return not (has_runs or has_children or searches_of(self.store, self.launcher))

    def _is_own(self, run: Run) -> bool:
        return launcher_of(run).id == self.launcher.id

    def _read_changes(self) -> None:
        revision = self.store.revision()
        if self.revision is None:
            changed = self.store.in_state("queued") + self.store.in_state("running")
        else:
            changed = self.store.runs(after_revision=self.revision)
        self.active |= {run.id: run for run in changed}
        live = set(self.store.ids_to_serve())
        self.active = {run_id: run for run_id, run in self.active.items() if run_id in live}
        for name in {run.experiment for run in self.active.values()} - self.experiments.keys():
            if experiment := self.store.experiment(name):
                self.experiments[name] = experiment
        self.revision = revision

    def _collect_workers(self) -> None:
        self.exits += self.pool.poll()
        while self.exits:  # each stays listed until the store has recorded it
            exited = self.exits[0]
            if exited.status and (run := self.store.run(exited.run)):
                self._record_death(run, exited.status)
            del self.workers[self.exits.pop(0).run]

    def _record_death(self, run: Run, status: int) -> None:
        attempts_before = self.workers[run.id]
        never_started = run.state == "queued" and run.attempt == attempts_before
        is_same_attempt = run.attempt == attempts_before + 1
        died_mid_run = run.state in ("running", "interrupted") and is_same_attempt
        if never_started or died_mid_run:
            was_killed = status == -_KILL_SIGNAL or (status < 0 and never_started)
            outcome = Outcome("interrupted" if was_killed else "failed", _exit_cause(run, status))
            self.store.end(run.id, outcome, if_state=[run.state])

    def _collect_relays(self) -> None:
        for name, relay in list(self.relays.items()):
            status = relay.poll()
            if status is None:
                continue
            if status > 0:
                error = f"The cluster's relay failed. See {self.store.home / 'relay.log'}."
                for run in self.store.runs(name):
                    self._fail(run, error)
            del self.relays[name]

    def _fail(self, run: Run, error: str) -> None:
        self.store.end(run.id, Outcome("failed", error), if_state=["queued"])

    def _local_runs(self) -> list[Run]:
        local = {name for name, experiment in self.experiments.items() if not experiment.scheduler}
        return [run for run in self.active.values() if run.experiment in local]

    def _schedule(self) -> None:
        for run in self.active.values():
            experiment = self.experiments.get(run.experiment)
            if experiment and experiment.scheduler and run.state == "queued" and self._is_own(run):
                self._start_relay(run)
        local = self._local_runs()
        self.watchdog.check(local)
        wants_gpu = any(r.state == "queued" and r.config.device.startswith("cuda") for r in local)
        gpus = machine_gpus() if wants_gpu else []
        choice, threads = self._choose(gpus)
        if choice.starting or threads:  # choose again, while no other supervisor can
            with self.store.writing():
                self._read_changes()
                choice, threads = self._choose(gpus)
                for run_id, count in threads.items():
                    self.store.update(run_id, {"threads": count})
                for run in choice.starting:
                    self._reserve(run)
                self.revision = min(self.revision or 0, self.store.revision() - 1)  # to read these
        self._wait_for_memory(choice.blocked)
        for run in choice.starting:
            self._start_worker(run, GpuPlan(gpus, []).environment(need_of(run), run.gpu))

    def _choose(self, gpus: Sequence[Gpu]) -> tuple[Choice, dict[str, int]]:
        """Our runs that start or are blocked, and the threads of any run whose share changes."""
        runs = self._local_runs()
        launchers = {launcher_of(run).id: run.launcher for run in runs if run.state == "queued"}
        served = {
            key for key, launcher in launchers.items() if has_supervisor(self.store, launcher)
        }
        running, queued = [], []
        for run in runs:
            if run.state == "running" or run.id in self.workers:
                running.append(run)
            elif self._is_own(run):
                queued.append(run)
            elif launcher_of(run).id in served:
                (running if run.waiting_for is Wait.WORKER else queued).append(run)
        jobs = {name: experiment.jobs for name, experiment in self.experiments.items()}
        capacity = Capacity(self.launcher, psutil.virtual_memory().available, free_memory(), gpus)
        choice = choose(queued, running, jobs, capacity)
        starting = list(filter(self._is_own, choice.starting))
        blocked = [each for each in choice.blocked if self._is_own(each.run)]
        shares = share_threads(running + choice.starting)
        threads = {r.id: shares[r.id] for r in running + starting if shares[r.id] != r.threads}
        return Choice(starting, blocked), threads

    def _reserve(self, run: Run) -> None:
        changes = RunChanges(waiting_for=Wait.WORKER)
        if run.config.device != "cpu":
            # Reset the device memory that an earlier attempt reported.
            changes |= RunChanges(gpu=run.gpu, metrics=run.metrics.updated(device_mb=0))
        self.store.update(run.id, changes, if_state=["queued"])

    def _wait_for_memory(self, blocked: list[Blocked]) -> None:
        timed_out = self.memory_wait.timed_out({run.id: shortage for run, shortage in blocked})
        for run, shortage in blocked:
            if run.id in timed_out:
                self._fail(run, shortage.error)
            elif run.waiting_for is not shortage.waiting_for:
                change = RunChanges(waiting_for=shortage.waiting_for)
                self.store.update(run.id, change, if_state=["queued"])

    def _start_worker(self, run: Run, gpu_environment: dict[str, str]) -> None:
        try:
            self.pool.start(run, gpu_environment)
        except OSError as error:
            self._fail(run, f"Cannot start its worker: {error}.")
        else:
            self.workers[run.id] = run.attempt

    def _start_relay(self, run: Run) -> None:
        name = run.experiment
        if name in self.relays or is_held(self.store.home, f"relay-{name}"):
            return
        try:
            self.relays[name] = start_logged(
                "agpt_core.runs.queue.cluster.relay",
                name,
                log=self.store.home / "relay.log",
                home=self.store.home,
                launcher=self.launcher,
            )
        except OSError as error:
            self._fail(run, f"Cannot start its relay: {error}.")


def _exit_cause(run: Run, status: int) -> str:
    if status < 0:
        return f"Its process was ended by signal {-status} ({signal.strsignal(-status)})."
    with contextlib.suppress(OSError, IndexError):
        return run.log_tail().splitlines()[-1]
    return f"Its process exited with status {status}."


def delete_lock(lock: BaseFileLock) -> None:
    """Or each launch would leave a file."""
    with contextlib.suppress(OSError):  # Windows deletes it on release
        Path(lock.lock_file).unlink()


def _is_needed(store: Store, launcher: Launcher) -> bool:
    if store.is_lost or not store.is_writable:
        return False
    with contextlib.suppress(sqlite3.OperationalError), store.writing():
        pass  # wait for a launch that has seen our lock, or started us, but has not yet committed
    return needs_supervisor(store, launcher)


def main() -> None:
    store = Store()
    launcher = this_launcher()
    lock = process_lock(store.home, supervisor_lock_name(launcher))
    # Recheck after releasing the lock: a launch during our exit saw it held, and started no one.
    while _is_needed(store, launcher):
        try:
            with lock.acquire(timeout=0.5):
                Supervisor(store, launcher).serve(lock)
                if lock.is_locked:
                    delete_lock(lock)
        except Timeout:
            return


if __name__ == "__main__":
    main()
