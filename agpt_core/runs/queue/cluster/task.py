"""The Dask task of one run: it reserves a GPU, starts the remote worker, and forwards messages."""

import contextlib
import json
import os
import queue
import secrets
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

from agpt_core.base.files import RECORD_SUFFIX, write_atomically
from agpt_core.base.gpus import VISIBLE_GPUS, machine_gpus
from agpt_core.base.locks import is_held, process_lock
from agpt_core.base.paths import home_dir
from agpt_core.base.pipes import Pipe, ProtocolError, decode, encode
from agpt_core.experiment.outcome import SAMPLE_FILE, Outcome, Status, Update
from agpt_core.experiment.settings import StoredConfig
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.queue.cluster.connection import package_version
from agpt_core.runs.queue.cluster.messages import (
    INPUTS_FOLDER,
    Control,
    PackedInput,
    RemoteJob,
    RemoteUpdate,
    TaskReport,
    TaskStarted,
    unpack,
)
from agpt_core.runs.queue.processes import KILLED, SILENT_SECONDS, start_module
from agpt_core.runs.queue.scheduling import Claim, GpuPlan, MemoryWait, Need, Shortage

RETURNED_FILES = (CHECKPOINT_FILE, SAMPLE_FILE + RECORD_SUFFIX, SAMPLE_FILE)
_RELAY_TIMEOUT_SECONDS = 90
"""After this long without a heartbeat from the relay, the run is abandoned."""
_REPORT_SECONDS = 0.4
_CLAIM_FILE = "gpu.json"


class RemoteRun(NamedTuple):
    """What a task needs of its run's record."""

    id: str
    config: StoredConfig
    """With the paths of the inputs that are sent with it."""
    as_queued: StoredConfig
    device_memory: int


def run_task(run: RemoteRun, inputs: dict[str, PackedInput], inbox: str, version: str) -> None:
    with contextlib.closing(_Attempt(run, inbox)) as attempt:
        # A retry on another worker resumes from the last checkpoint that reached the relay.
        start = attempt.announce()
        if version != package_version():
            has = f"{socket.gethostname()} has agpt {package_version()}, not {version}."
            attempt.end(Outcome("failed", f"{has} Install the same one there."))
        elif not start.stop:
            _remove_abandoned_jobs()
            attempt.execute(run, inputs, start)


def _remove_abandoned_jobs() -> None:
    for folder in (home_dir() / "jobs").glob("[0-9a-f]" * 16):
        if not is_held(home_dir(), f"job-{folder.name}"):
            shutil.rmtree(folder, ignore_errors=True)


class _Attempt:
    """One execution of the task, with its own job folder and control queue."""

    def __init__(self, run: RemoteRun, inbox: str) -> None:
        from distributed import Queue

        self.run_id = run.id
        self.name = secrets.token_hex(8)
        self.folder = home_dir() / "jobs" / self.name
        self.to_relay = Queue(inbox)
        self.controls = Queue(f"{inbox}-{self.name}")
        self.last_heard = time.monotonic()
        self.reservation = _GpuReservation(self.folder, run.config, run.device_memory)

    def close(self) -> None:
        self.controls.close()

    def announce(self) -> Control:
        started = TaskStarted(run=self.run_id, attempt=self.name, host=socket.gethostname())
        self.to_relay.put(encode(started))
        return decode(self.controls.get(timeout=_RELAY_TIMEOUT_SECONDS), Control)

    def end(self, outcome: Outcome) -> None:
        self.to_relay.put(encode(TaskReport(self.run_id, self.name, outcome=outcome)))

    def execute(self, run: RemoteRun, inputs: dict[str, PackedInput], start: Control) -> None:
        with process_lock(home_dir(), f"job-{self.name}"):
            try:
                job = RemoteJob(
                    config=unpack(run.config, inputs, self.folder / INPUTS_FOLDER).to_json(),
                    as_queued=run.as_queued.to_json(),
                    earlier=start.earlier,
                    folder=str(self.folder),
                )
                if start.checkpoint:
                    (self.folder / CHECKPOINT_FILE).write_bytes(start.checkpoint)
                if outcome := self._wait_for_gpu():
                    return self.end(outcome)
                with contextlib.closing(_RunProcess(job, self.reservation.environment)) as process:
                    self._forward_messages(process)
            finally:
                shutil.rmtree(self.folder, ignore_errors=True)

    def _relay_is_alive(self) -> bool:
        return time.monotonic() - self.last_heard < _RELAY_TIMEOUT_SECONDS

    def _stop_requested(self) -> bool:
        controls = [decode(control, Control) for control in self.controls.get(batch=True)]
        if controls:
            self.last_heard = time.monotonic()
        return any(control.stop for control in controls)

    def _wait_for_gpu(self) -> Outcome | None:
        """None once the run may start, or else its outcome."""
        wait = MemoryWait()
        while shortage := self.reservation.try_reserve():
            if self._stop_requested() or not self._relay_is_alive():
                return Outcome("stopped")
            if wait.timed_out({self.run_id: shortage}):
                return Outcome("failed", shortage.error)
            waiting = RemoteUpdate.of(Update(Status(note=f"waiting for {shortage.waiting_for}")))
            self.to_relay.put(encode(TaskReport(self.run_id, self.name, updates=[waiting])))
            time.sleep(_REPORT_SECONDS)
        return None

    def _forward_messages(self, process: "_RunProcess") -> None:
        while self._relay_is_alive():
            report = process.poll(self.run_id, self.name)
            self.to_relay.put(encode(report))
            if report.outcome:
                return
            if process.is_stuck:
                return self.end(KILLED)
            if report.updates:
                self.reservation.record_usage(
                    report.updates[-1].update().status["metrics"].device_mb or 0
                )
            if self._stop_requested():
                process.stop()


class _GpuReservation:
    """One task's claim on a GPU, valid while its job's lock is held.

    Several Dask workers and experiments may share a machine's GPUs, so each task writes its claim
    to its job's folder, where the others read it.
    """

    def __init__(self, job_folder: Path, config: StoredConfig, memory: int) -> None:
        self.path = job_folder / _CLAIM_FILE
        self.need = Need(config.device, memory, os.environ.get(VISIBLE_GPUS), config.precision)
        self.plan = GpuPlan([], [])
        self.claim: Claim | None = None

    def try_reserve(self) -> Shortage | None:
        """Claim a GPU if the run needs one. Returns what it lacks, or None if it may start."""
        if not self.need.device.startswith("cuda"):
            return None
        with process_lock(home_dir(), "gpus"):
            self.plan = GpuPlan(machine_gpus(), _live_claims())
            if shortage := self.plan.shortage(self.need):
                return shortage
            self.claim = self.plan.place(self.need)
            self._write()
        return None

    @property
    def environment(self) -> dict[str, str]:
        return self.plan.environment(self.need, self.claim.gpu if self.claim else None)

    def record_usage(self, megabytes: float) -> None:
        if self.claim and self.claim.in_use != int(megabytes * 1e6):
            self.claim = self.claim._replace(in_use=int(megabytes * 1e6))
            self._write()

    def _write(self) -> None:
        if self.claim:
            write_atomically(self.path, json.dumps(self.claim).encode())


def _live_claims() -> list[Claim]:
    claims = []
    for path in (home_dir() / "jobs").glob(f"*/{_CLAIM_FILE}"):
        try:
            if is_held(home_dir(), f"job-{path.parent.name}"):
                claims.append(Claim(*json.loads(path.read_bytes())))
        except FileNotFoundError:  # its job has just ended
            continue
    return claims


class _RunProcess:
    """The task's end of the remote worker."""

    def __init__(self, job: RemoteJob, environment: dict[str, str]) -> None:
        self.folder = Path(job.folder)
        self.returned = _stamps(self.folder)
        with (self.folder / "log").open("wb") as log:
            self.child = start_module(
                "agpt_core.runs.queue.cluster.remote",
                environment=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.log = (self.folder / "log").open("rb")
        self.pipe: Pipe[RemoteUpdate | Outcome] = Pipe.to_child(self.child, [RemoteUpdate, Outcome])
        self.updates: queue.SimpleQueue[RemoteUpdate] = queue.SimpleQueue()
        self.outcome: Outcome | None = None
        self.heard_at = time.monotonic()
        self.is_stopping = False
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()
        self._send(job)

    def _read(self) -> None:
        try:
            for message in self.pipe:
                self.heard_at = time.monotonic()
                if isinstance(message, Outcome):
                    self.outcome = message
                else:
                    self.updates.put(message)
        except ProtocolError as error:
            self.outcome = Outcome("failed", str(error))
        cause = f"Its process on the cluster died, with status {self.child.wait()}."
        self.outcome = self.outcome or Outcome("interrupted", cause)

    def stop(self) -> None:
        if not self.is_stopping:
            self.heard_at = time.monotonic()
            self.is_stopping = True
            self._send(Control(stop=True))

    @property
    def is_stuck(self) -> bool:
        return self.is_stopping and time.monotonic() - self.heard_at > SILENT_SECONDS

    def _send(self, message: RemoteJob | Control) -> None:
        with contextlib.suppress(BrokenPipeError):  # it has exited, which `poll` will report
            self.pipe.send(message)

    def poll(self, run_id: str, attempt: str) -> TaskReport:
        """Wait briefly, then collect the new updates, files and log."""
        self.reader.join(_REPORT_SECONDS)
        outcome = self.outcome  # read first, so that no update can follow it
        files = self._changed_files()
        if files:  # a checkpoint must not arrive before the points that lead up to it
            self.reader.join(0.05)
        updates = [self.updates.get() for _ in range(self.updates.qsize())]
        log = self.log.read()
        return TaskReport(
            run=run_id, attempt=attempt, updates=updates, files=files, log=log, outcome=outcome
        )

    def _changed_files(self) -> dict[str, bytes]:
        stamps = _stamps(self.folder)
        changed = [name for name in stamps if stamps[name] != self.returned.get(name)]
        self.returned = stamps
        return {name: (self.folder / name).read_bytes() for name in changed}

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.log, self.child:
            self.child.kill()
            self.reader.join()


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    found = {name: (folder / name).stat() for name in RETURNED_FILES if (folder / name).exists()}
    return {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in found.items()}
