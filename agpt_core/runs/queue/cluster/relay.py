"""The local process that runs one experiment on a cluster, and keeps the store up to date."""

import contextlib
import functools
import os
import secrets
import sys
import time
from dataclasses import dataclass
from typing import Any

from filelock import BaseFileLock, Timeout

from agpt_core.base.aliases import with_aliases
from agpt_core.base.errors import AgptError
from agpt_core.base.files import write_atomically
from agpt_core.base.locks import keep_held, process_lock
from agpt_core.base.pipes import decode, encode
from agpt_core.experiment.outcome import Earlier, Outcome
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.queue.cluster.connection import available_devices, connect, package_version
from agpt_core.runs.queue.cluster.messages import (
    Control,
    InputSpec,
    TaskReport,
    TaskStarted,
    input_specs,
    pack,
)
from agpt_core.runs.queue.cluster.task import RETURNED_FILES, RemoteRun, run_task
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import located_config
from agpt_core.runs.store.records import Experiment, Run, Wait

_TICK_SECONDS = 0.2
_HEARTBEAT_SECONDS = 5
_SPARE_TASKS = 2


@dataclass
class Submission:
    """A run that has been submitted to Dask. It stays queued until a worker starts it."""

    future: Any
    lock: BaseFileLock
    device: str
    workers: list[str] | None
    """The Dask workers that it is restricted to, if it needs a GPU."""
    attempt: str = ""
    controls: Any = None
    """The Dask queue to its task, once that has started."""
    last_sent_at: float = 0.0
    stop_sent: bool = False

    def send(self, control: Control) -> None:
        self.controls.put(encode(control))
        self.last_sent_at = time.monotonic()
        self.stop_sent = control.stop


class _DaskWorkers:
    """The cluster's workers, with their threads and devices."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.threads: dict[str, int] = {}
        self._devices: dict[str, list[str]] = {}

    def refresh(self) -> None:
        self.threads = self.client.nthreads()

    def workers_with(self, device: str) -> list[str]:
        """Each worker is probed once, when a GPU is first needed."""
        if new := [worker for worker in self.threads if worker not in self._devices]:
            self._devices |= self.client.run(available_devices, workers=new, on_error="ignore")
        return [worker for worker in self.threads if device in self._devices.get(worker, ())]


class Relay:
    def __init__(self, store: Store, experiment: Experiment, client: Any) -> None:
        from distributed import Queue

        self.store = store
        self.experiment = experiment
        self.client = client
        self.open_queue = functools.partial(Queue, client=client)
        self.inbox_name = f"agpt-{secrets.token_hex(8)}"
        self.inbox = self.open_queue(self.inbox_name)
        self.workers = _DaskWorkers(client)
        self.devices: dict[str, str] = {}
        """The device of each run that waits to be submitted."""
        self.submissions: dict[str, Submission] = {}
        self.inputs: dict[InputSpec, Any] = {}

    def serve(self, lock: BaseFileLock) -> None:
        while not self.store.is_lost and keep_held(lock):
            # Listed first, so that the last messages of these tasks are in the inbox.
            ended = [run_id for run_id, sent in self.submissions.items() if sent.future.done()]
            self._read_inbox()
            for run_id in ended:
                if run_id in self.submissions:
                    self._end(run_id, _without_outcome(self.submissions[run_id].future))
            for run_id in list(self.submissions):
                self._send_controls(run_id)
            waiting = self._waiting()
            if not (self.submissions or waiting):
                return
            self.workers.refresh()
            self._resubmit_stranded()
            self._submit_some(waiting)
            time.sleep(_TICK_SECONDS)

    def _waiting(self) -> list[str]:
        prefix = f"{self.experiment.id}."
        ours = (run_id for run_id in self.store.ids("queued") if run_id.startswith(prefix))
        return [run_id for run_id in ours if run_id not in self.submissions]

    def _submit_some(self, waiting: list[str]) -> None:
        """Submit enough runs to keep the workers busy."""
        limit = self.experiment.jobs or sum(self.workers.threads.values()) + _SPARE_TASKS
        for run_id in waiting:
            if len(self.submissions) >= limit:
                return
            device = self.devices.get(run_id) or self._look_up_device(run_id)
            if self._has_thread_for(device) and (run := self.store.run(run_id)):
                self._submit(run)

    def _look_up_device(self, run_id: str) -> str:
        run = self.store.run(run_id)
        self.devices[run_id] = run.config.device if run else "cpu"
        if not self._has_thread_for(self.devices[run_id]):
            self.store.update(run_id, {"waiting_for": Wait.DEVICE}, if_state=["queued"])
        return self.devices[run_id]

    def _workers_for(self, device: str) -> list[str] | None:
        return None if device == "cpu" else self.workers.workers_with(device)

    def _has_thread_for(self, device: str) -> bool:
        """A GPU task is pinned to the current workers, so none is submitted in advance."""
        workers = self._workers_for(device)
        if workers is None:
            return True
        sent = sum(submission.device == device for submission in self.submissions.values())
        return sent < sum(self.workers.threads[worker] for worker in workers)

    def _submit(self, run: Run) -> None:
        del self.devices[run.id]
        workers = self._workers_for(run.config.device)
        try:
            future = self._send(run, workers)
        except (AgptError, OSError) as error:
            self.store.end(run.id, Outcome("failed", str(error)), if_state=["queued"])
            return
        lock = process_lock(self.store.home, f"run-{run.id}")
        lock.acquire()
        self.submissions[run.id] = Submission(future, lock, run.config.device, workers)
        self.store.update(run.id, {"waiting_for": Wait.WORKER}, if_state=["queued"])

    def _send(self, run: Run, workers: list[str] | None) -> Any:
        with_aliases({"config": run.config.to_json()})  # to resolve those in the files that return
        config = located_config(run)
        inputs = {sent.source: self._upload(sent) for sent in input_specs(config)}
        remote_run = RemoteRun(run.id, config, run.config, run.device_memory_estimate)
        arguments = remote_run, inputs, self.inbox_name, package_version()
        return self.client.submit(run_task, *arguments, workers=workers, pure=False)

    def _resubmit_stranded(self) -> None:
        """Dask cannot retry a task whose workers are all lost, though others may have joined."""
        for run_id, submission in self.submissions.items():
            if submission.workers and self.workers.threads.keys().isdisjoint(submission.workers):
                workers = self._workers_for(submission.device)
                if workers and (run := self.store.run(run_id)):
                    submission.future.cancel()
                    submission.future = self._send(run, workers)
                    submission.workers = workers

    def _upload(self, spec: InputSpec) -> Any:
        """Sent once for all runs. Unlike scattered data, it survives a lost worker."""
        if spec not in self.inputs:
            self.inputs[spec] = self.client.submit(dict, pack(spec), pure=False)
        return self.inputs[spec]

    def _read_inbox(self) -> None:
        for line in self.inbox.get(batch=True):
            message = decode(line, TaskStarted, TaskReport)
            if isinstance(message, TaskStarted):
                self._on_task_started(message)
            elif isinstance(message, TaskReport):
                self._on_report(message)

    def _on_task_started(self, started: TaskStarted) -> None:
        controls = self.open_queue(f"{self.inbox_name}-{started.attempt}")
        run = self.store.run(started.run)
        submission = self.submissions.get(started.run)
        if not (run and submission and self._begin_attempt(run, submission)):
            controls.put(encode(Control(stop=True)))
            return
        submission.attempt = started.attempt
        submission.controls = controls
        run.folder.mkdir(parents=True, exist_ok=True)
        with run.log.open("a", encoding="utf-8") as log:
            log.write(f"on {started.host}, through {self.experiment.scheduler}\n")
        path = run.folder / CHECKPOINT_FILE
        checkpoint = path.read_bytes() if path.exists() else b""
        submission.send(Control(earlier=Earlier(run.seconds, run.code), checkpoint=checkpoint))

    def _begin_attempt(self, run: Run, submission: Submission) -> bool:
        if not submission.attempt:
            return self.store.claim(run.id, os.getpid()) is not None
        submission.send(Control(stop=True))  # its worker was lost, and Dask has tried another
        return self.store.update(run.id, {"attempt": run.attempt + 1})

    def _on_report(self, report: TaskReport) -> None:
        run = self.store.run(report.run)
        submission = self.submissions.get(report.run)
        if not (run and submission and submission.attempt == report.attempt):
            return  # from an earlier attempt, whose worker was presumed lost
        for sent in report.updates:
            self.store.report(run.id, sent.update())
        run.folder.mkdir(parents=True, exist_ok=True)  # one deleted folder must not end them all
        for name in RETURNED_FILES:
            if name in report.files:
                write_atomically(run.folder / name, report.files[name])
        with run.log.open("ab") as log:
            log.write(report.log)
        if report.outcome:
            self._end(run.id, report.outcome)

    def _send_controls(self, run_id: str) -> None:
        run = self.store.run(run_id)
        submission = self.submissions[run_id]
        if not (run and run.is_active):  # it was stopped or removed before a worker took it
            self.submissions.pop(run_id).lock.release()
            return
        must_send_stop = run.stop_wanted and not submission.stop_sent
        is_due = time.monotonic() - submission.last_sent_at > _HEARTBEAT_SECONDS
        if not submission.controls or not (must_send_stop or is_due):
            return
        if submission.stop_sent and not self._is_on_a_worker(submission):
            self._end(run_id, Outcome("stopped"))  # its worker was lost meanwhile
        else:
            submission.send(Control(stop=run.stop_wanted))

    def _is_on_a_worker(self, submission: Submission) -> bool:
        return any(submission.future.key in keys for keys in self.client.processing().values())

    def _end(self, run_id: str, outcome: Outcome) -> None:
        self.store.end(run_id, outcome, if_state=["queued", "running"])
        self.submissions.pop(run_id).lock.release()


def _without_outcome(future: Any) -> Outcome:
    """The outcome of a run whose task ended without reporting one."""
    if future.status == "error":
        return Outcome("failed", f"The cluster lost it: {future.exception()}.")
    return Outcome("interrupted", "The cluster lost it: its task was cancelled.")


def _relay(store: Store, experiment: Experiment, scheduler: str, lock: BaseFileLock) -> None:
    try:
        client = connect(scheduler)
        Relay(store, experiment, client).serve(lock)
        client.close()
        return
    except AgptError as error:
        cause = str(error)
    except (OSError, RuntimeError) as error:
        cause = f"The relay to {scheduler} lost its connection: {error}"
    for run in store.runs(experiment.id):
        store.end(run.id, Outcome("interrupted", cause), if_state=["queued", "running"])


def main(name: str) -> None:
    store = Store()
    experiment = store.experiment(name)
    if experiment and experiment.scheduler:
        lock = process_lock(store.home, f"relay-{name}")
        with contextlib.suppress(Timeout), lock.acquire(timeout=0.5):
            _relay(store, experiment, experiment.scheduler, lock)


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)  # a client whose scheduler is gone is slow to give up
