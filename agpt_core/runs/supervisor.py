"""The queue's one detached process for a store. It starts workers, and exits when idle.

Workers write to the store themselves, so they outlive it, and its successor counts them in.
"""

import contextlib
import signal
import sqlite3
import subprocess
import time

import psutil
from filelock import Timeout

from agpt_core.base.machine import total_memory, usable_cores
from agpt_core.runs.processes import is_held, mark_interrupted, process_lock, start_logged
from agpt_core.runs.records import Experiment, Run
from agpt_core.runs.scheduling import Capacity, choose, share_threads
from agpt_core.runs.store import Store

_TICK = 0.1


class Supervisor:
    def __init__(self, store: Store) -> None:
        self.store, self.cores, self.memory = store, usable_cores(), total_memory()
        self.workers: dict[str, tuple[subprocess.Popen[bytes], int]] = {}
        """Each with the run's attempt before it."""
        self.relays: dict[str, subprocess.Popen[bytes]] = {}
        self.experiments: dict[str, Experiment] = {}
        self.active: dict[str, Run] = {}
        self.revision = -1

    def serve(self) -> None:
        while self.store.path.exists():
            with contextlib.suppress(sqlite3.OperationalError):  # a full disk may clear
                self._reap()
                mark_interrupted(self.store)
                self._refresh()
                if not (self.active or self.workers or self.relays):
                    return
                self._schedule()
            time.sleep(_TICK)

    def _refresh(self) -> None:
        revision = self.store.revision()
        if self.revision < 0:
            changed = self.store.in_state("queued") + self.store.in_state("running")
        else:
            changed = self.store.runs(after_revision=self.revision)
        self.active |= {run.id: run for run in changed}
        live = {*self.store.ids("queued"), *self.store.ids("running")}
        self.active = {run_id: run for run_id, run in self.active.items() if run_id in live}
        for name in {run.experiment for run in self.active.values()} - self.experiments.keys():
            if experiment := self.store.experiment(name):
                self.experiments[name] = experiment
        self.revision = revision

    def _reap(self) -> None:
        for run_id, (child, attempt) in list(self.workers.items()):
            if (code := child.poll()) is None:
                continue
            run = self.store.run(run_id)
            never_began = run and run.state == "queued" and run.attempt == attempt
            cut_off = run and run.state in ("running", "interrupted") and run.attempt == attempt + 1
            if run and code and (never_began or cut_off):
                killed = code == -getattr(signal, "SIGKILL", 9) or (code < 0 and never_began)
                state = "interrupted" if killed else "failed"
                changes = {"state": state, "pid": None, "error": _cause_of_death(run, code)}
                self.store.update(run_id, changes, if_state=[run.state])
            del self.workers[run_id]
        for name, relay in list(self.relays.items()):
            if (code := relay.poll()) is not None:
                for run in self.store.runs(name) if code > 0 else ():
                    error = f"The cluster's relay failed. See {self.store.home / 'relay.log'}."
                    self.store.update(
                        run.id, {"state": "failed", "error": error}, if_state=["queued"]
                    )
                del self.relays[name]

    def _schedule(self) -> None:
        known = [run for run in self.active.values() if run.experiment in self.experiments]
        local = [run for run in known if not self.experiments[run.experiment].scheduler]
        for name in {r.experiment for r in known if r.state == "queued"} - {
            r.experiment for r in local
        }:
            if name not in self.relays and not is_held(self.store.home, f"relay-{name}"):
                self.relays[name] = start_logged(
                    "agpt_core.runs.cluster.relay",
                    name,
                    log=self.store.home / "relay.log",
                    home=self.store.home,
                    environment=self.experiments[name].environment,
                )
        running = [run for run in local if run.state == "running" or run.id in self.workers]
        queued = [run for run in local if run.state == "queued" and run.id not in self.workers]
        jobs = {name: experiment.jobs for name, experiment in self.experiments.items()}
        capacity = Capacity(self.cores, self.memory, psutil.virtual_memory().available)
        starting, held = choose(queued, running, jobs, capacity)
        threads = share_threads(running + starting, self.cores)
        for run in running + starting:
            if threads[run.id] != run.threads:
                self.store.update(run.id, {"threads": threads[run.id]})
        for run in held:
            note = f"waiting for {run.memory_estimate / 1e6:,.0f} MB of free memory"
            if run.memory_estimate > self.memory:  # it was queued from a shell that allowed more
                error = (
                    f"It needs about {run.memory_estimate / 1e6:,.0f} MB, "
                    "more than the queue may use."
                )
                self.store.update(run.id, {"state": "failed", "error": error}, if_state=["queued"])
            elif run.note != note:
                self.store.update(run.id, {"note": note}, if_state=["queued"])
        for run in starting:
            self._start(run)

    def _start(self, run: Run) -> None:
        environment = self.experiments[run.experiment].environment
        try:
            child = start_logged(
                "agpt_core.runs.worker",
                run.id,
                log=run.log,
                home=self.store.home,
                environment=environment,
            )
            self.workers[run.id] = child, run.attempt
        except OSError as error:
            changes = {"state": "failed", "error": f"Cannot start its worker: {error}."}
            self.store.update(run.id, changes, if_state=["queued"])


def _cause_of_death(run: Run, code: int) -> str:
    if code < 0:
        return f"Its process was ended by signal {-code} ({signal.strsignal(-code)})."
    with contextlib.suppress(OSError, IndexError):
        return run.log_tail().splitlines()[-1]
    return f"Its process exited with status {code}."


def main() -> None:
    store = Store()
    # Whoever queued a run while we were leaving saw the lock held, and started no supervisor.
    while store.path.exists() and store.ids("queued"):
        try:
            with process_lock(store.home, "supervisor").acquire(timeout=0.5):
                Supervisor(store).serve()
        except Timeout:
            return


if __name__ == "__main__":
    main()
