"""The supervisor: one detached process for each store, which starts workers and exits when idle.

Workers write to the store themselves, so they outlive it, and the next supervisor adopts them.
"""

import contextlib
import signal
import sqlite3
import subprocess

from filelock import BaseFileLock, Timeout

from agpt_core.base.gpus import machine_gpus
from agpt_core.base.locks import is_held, keep_held, process_lock
from agpt_core.base.machine import free_memory, total_memory, usable_cores
from agpt_core.experiment.outcome import Outcome
from agpt_core.runs.queue.processes import (
    StopWatchdog,
    mark_interrupted,
    start_logged,
    supervisor_lock_name,
)
from agpt_core.runs.queue.scheduling import (
    Blocked,
    Capacity,
    GpuPlan,
    MemoryWait,
    choose,
    need_of,
    share_threads,
)
from agpt_core.runs.queue.starting import WorkerExit, WorkerPool
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Experiment, Run, RunChanges

_TICK_SECONDS = 0.1
_KILL_SIGNAL = getattr(signal, "SIGKILL", 9)


class Supervisor:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.cores = usable_cores()
        self.memory = total_memory()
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
                    mark_interrupted(self.store)
                    self._read_changes()
                    if self._is_idle():
                        return
                    self._schedule()
                self.pool.sleep(_TICK_SECONDS)

    def _is_idle(self) -> bool:
        """A search's queue may be empty between two trials."""
        return not (self.active or self.workers or self.relays or self._has_live_search())

    def _has_live_search(self) -> bool:
        return any(is_held(self.store.home, f"search-{name}") for name in self.store.searching())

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

    def _schedule(self) -> None:
        local = []
        for run in self.active.values():
            experiment = self.experiments.get(run.experiment)
            if experiment and not experiment.scheduler:
                local.append(run)
            elif experiment and run.state == "queued":
                self._start_relay(run)
        self.watchdog.check(local)
        self._schedule_locally(local)

    def _schedule_locally(self, runs: list[Run]) -> None:
        running = [run for run in runs if run.state == "running" or run.id in self.workers]
        queued = [run for run in runs if run.state == "queued" and run.id not in self.workers]
        jobs = {name: experiment.jobs for name, experiment in self.experiments.items()}
        wants_gpu = any(run.config.device.startswith("cuda") for run in queued)
        gpus = machine_gpus() if wants_gpu else []
        capacity = Capacity(self.cores, self.memory, free_memory(), gpus)
        choice = choose(queued, running, jobs, capacity)
        threads = share_threads(running + choice.starting, self.cores)
        for run in running + choice.starting:
            if threads[run.id] != run.threads:
                self.store.update(run.id, {"threads": threads[run.id]})
        self._wait_for_memory(choice.blocked)
        for run in choice.starting:
            self._start_worker(run, GpuPlan(gpus, []).environment(need_of(run), run.gpu))

    def _wait_for_memory(self, blocked: list[Blocked]) -> None:
        timed_out = self.memory_wait.timed_out({run.id: shortage for run, shortage in blocked})
        for run, shortage in blocked:
            if run.id in timed_out:
                self._fail(run, shortage.error)
            elif run.waiting_for is not shortage.waiting_for:
                change = RunChanges(waiting_for=shortage.waiting_for)
                self.store.update(run.id, change, if_state=["queued"])

    def _start_worker(self, run: Run, gpu_environment: dict[str, str]) -> None:
        if run.config.device != "cpu":
            # Reset the device memory that an earlier attempt reported.
            metrics = run.metrics.updated(device_mb=0)
            self.store.update(run.id, {"gpu": run.gpu, "metrics": metrics}, if_state=["queued"])
        try:
            self.pool.start(run, self.experiments[run.experiment].environment | gpu_environment)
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
                launcher=run.launcher,
                environment=self.experiments[name].environment,
            )
        except OSError as error:
            self._fail(run, f"Cannot start its relay: {error}.")


def _exit_cause(run: Run, status: int) -> str:
    if status < 0:
        return f"Its process was ended by signal {-status} ({signal.strsignal(-status)})."
    with contextlib.suppress(OSError, IndexError):
        return run.log_tail().splitlines()[-1]
    return f"Its process exited with status {status}."


def main() -> None:
    store = Store()
    lock = process_lock(store.home, supervisor_lock_name(store))
    # Recheck after releasing the lock: a launch during our exit saw it held, and started no one.
    while store.is_writable and not store.is_lost and store.needs_supervisor():
        try:
            with lock.acquire(timeout=0.5):
                Supervisor(store).serve(lock)
        except Timeout:
            return


if __name__ == "__main__":
    main()
