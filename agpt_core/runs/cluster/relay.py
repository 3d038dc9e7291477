"""The local process that runs one experiment on a cluster, and keeps the store up to date."""

import contextlib
import functools
import json
import os
import secrets
import sys
import time
from dataclasses import dataclass
from typing import Any

from filelock import BaseFileLock, Timeout

from agpt_core.base.errors import AgptError
from agpt_core.base.files import write_atomically
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.cluster.connection import connect, package_version
from agpt_core.runs.cluster.shipping import inputs_of, pack
from agpt_core.runs.cluster.task import RETURNED_FILES, run_task
from agpt_core.runs.processes import process_lock
from agpt_core.runs.records import Experiment, Run
from agpt_core.runs.store import Store

_HEARTBEAT = 5
_REPORTED = {
    "stage",
    "progress",
    "note",
    "metrics",
    "seconds",
    "cache",
    "tables",
    "sample",
    "machine",
}
_OUTCOME = {"state", "error", "bad_input", "progress"}


@dataclass
class Flight:
    """A run that has been submitted. It stays queued until a worker takes it."""

    future: Any
    lock: BaseFileLock
    attempt: str = ""
    orders: Any = None
    told: float = 0.0
    stopping: bool = False


class Relay:
    def __init__(self, store: Store, experiment: Experiment, client: Any) -> None:
        from distributed import Queue

        self.store, self.experiment, self.client = store, experiment, client
        self.queue = functools.partial(Queue, client=client)
        self.inbox_name = f"agpt-{secrets.token_hex(8)}"
        self.inbox = self.queue(self.inbox_name)
        self.flights: dict[str, Flight] = {}
        # Sent once, however many runs read it. Unlike scattered data, it survives a lost worker.
        self.parcel = functools.cache(lambda *what: client.submit(dict, pack(*what), pure=False))

    def serve(self) -> None:
        while self.store.path.exists():
            ended = [run_id for run_id, flight in self.flights.items() if flight.future.done()]
            for message in self.inbox.get(batch=True):
                self._receive(message)
            for run_id in ended:
                self._land_silent(run_id)
            for run_id in list(self.flights):
                self._steer(run_id)
            waiting = self._submit_more()
            if not (self.flights or waiting):
                return
            time.sleep(0.2)

    def _submit_more(self) -> bool:
        """Keeps the workers busy, with a few to spare. Returns whether any run still waits."""
        prefix = f"{self.experiment.id}."
        waiting = [
            i for i in self.store.ids("queued") if i.startswith(prefix) and i not in self.flights
        ]
        room = self.experiment.jobs or sum(self.client.nthreads().values()) + 2
        for run in filter(None, map(self.store.run, waiting[: max(0, room - len(self.flights))])):
            encoding, lock = (
                run.config["corpus"]["encoding"],
                process_lock(self.store.home, f"run-{run.id}"),
            )
            try:
                parcels = {
                    source: self.parcel(source, key, encoding)
                    for source, key in inputs_of(run.config).items()
                }
            except (AgptError, OSError) as error:
                self.store.update(
                    run.id, {"state": "failed", "error": str(error)}, if_state=["queued"]
                )
                continue
            lock.acquire()
            details = run.id, json.dumps(run.config), parcels, self.inbox_name, package_version()
            self.flights[run.id] = Flight(self.client.submit(run_task, *details, pure=False), lock)
            self.store.update(run.id, {"note": "waiting for a worker"}, if_state=["queued"])
        return bool(waiting)

    def _receive(self, message: dict[str, Any]) -> None:
        run, flight = self.store.run(message["run"]), self.flights.get(message["run"])
        if "hello" in message:
            return self._greet(run, flight, message)
        if not (run and flight and flight.attempt == message["attempt"]):
            return  # from a worker that was given up for lost
        # What a cluster sends is trusted with a run's own fields and files, and nothing else.
        for update in json.loads(message.get("updates", "[]")):
            fields = {key: value for key, value in update["fields"].items() if key in _REPORTED}
            self.store.report(run.id, fields, update["points"], update["rewind"])
        for name in (name for name in RETURNED_FILES if name in message.get("files", {})):
            write_atomically(run.folder / name, bytes(message["files"][name]))
        with run.log.open("ab") as log:
            log.write(message.get("log", b""))
        if outcome := message.get("outcome"):
            self._land(run.id, {key: value for key, value in outcome.items() if key in _OUTCOME})

    def _greet(self, run: Run | None, flight: Flight | None, message: dict[str, Any]) -> None:
        orders = self.queue(f"{self.inbox_name}-{message['attempt']}")
        if run and flight and flight.attempt:  # its last worker was lost, and Dask has retried it
            flight.orders.put("stop")
            self.store.update(run.id, {"attempt": run.attempt + 1})
        elif not (run and flight and self.store.claim(run.id, os.getpid())):
            return orders.put("stop")
        flight.attempt, flight.orders, flight.stopping = message["attempt"], orders, False
        run.folder.mkdir(parents=True, exist_ok=True)
        with run.log.open("a", encoding="utf-8") as log:
            log.write(f"on {message['hello']}, through {self.experiment.scheduler}\n")
        checkpoint = run.folder / CHECKPOINT_FILE
        orders.put(
            {
                "seconds": run.seconds,
                "checkpoint": checkpoint.read_bytes() if checkpoint.exists() else b"",
            }
        )

    def _steer(self, run_id: str) -> None:
        run, flight = self.store.run(run_id), self.flights[run_id]
        if not (run and run.is_active):  # it was stopped or removed before a worker took it
            self._land(run_id, {})
        elif flight.orders and (
            run.stop_wanted > flight.stopping or time.monotonic() - flight.told > _HEARTBEAT
        ):
            if flight.stopping and not any(
                flight.future.key in keys for keys in self.client.processing().values()
            ):
                return self._land(run_id, {"state": "stopped"})  # its worker was lost meanwhile
            flight.orders.put("stop" if run.stop_wanted else "go on")
            flight.told, flight.stopping = time.monotonic(), run.stop_wanted

    def _land_silent(self, run_id: str) -> None:
        """For a task that ended, and whose messages held no outcome."""
        if flight := self.flights.get(run_id):
            cause = flight.future.exception() if flight.future.status == "error" else None
            state = "failed" if cause else "interrupted"
            self._land(
                run_id,
                {
                    "state": state,
                    "error": f"The cluster lost it: {cause or 'its task was cancelled'}.",
                },
            )

    def _land(self, run_id: str, outcome: dict[str, Any]) -> None:
        flight = self.flights.pop(run_id)
        if outcome:
            self.store.update(
                run_id, {**outcome, "pid": None, "note": ""}, if_state=["queued", "running"]
            )
        flight.lock.release()


def main(name: str) -> None:
    store = Store()
    experiment = store.experiment(name)
    with (
        contextlib.suppress(Timeout),
        process_lock(store.home, f"relay-{name}").acquire(timeout=0.5),
    ):
        if not (experiment and experiment.scheduler):
            return
        try:
            client = connect(experiment.scheduler)
            Relay(store, experiment, client).serve()
            client.close()
        except (AgptError, OSError, RuntimeError) as error:
            cause = (
                str(error)
                if isinstance(error, AgptError)
                else f"The relay to {experiment.scheduler} broke off: {error}"
            )
            for run in store.runs(name):
                store.update(
                    run.id,
                    {"state": "interrupted", "error": cause, "pid": None},
                    if_state=["queued", "running"],
                )


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # a client whose scheduler is gone is slow to give up
