"""The Dask task of one run. It passes messages between the run's process and the relay."""

import contextlib
import queue
import secrets
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

from agpt_core.base.locks import is_held, process_lock
from agpt_core.base.machine import memory_timeout
from agpt_core.base.paths import home_dir
from agpt_core.experiment.outcome import SAMPLE_FILE, Outcome, Status, Update
from agpt_core.experiment.settings import StoredConfig
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.queue.cluster.connection import package_version
from agpt_core.runs.queue.cluster.devices import GpuBooking
from agpt_core.runs.queue.cluster.messages import (
    Hello,
    News,
    Order,
    Parcel,
    ProcessLine,
    RemoteJob,
    SentUpdate,
    unpack,
)
from agpt_core.runs.queue.processes import KILLED, SILENT_SECONDS, start_module
from agpt_core.text.files import RECORD_SUFFIX

RETURNED_FILES = (CHECKPOINT_FILE, SAMPLE_FILE + RECORD_SUFFIX, SAMPLE_FILE)
_SILENCE_SECONDS = 90
"""Without a word from the relay for this long, nobody is taken to want the run."""
_NEWS_SECONDS = 0.4


class SentRun(NamedTuple):
    """What a task needs of its run's record."""

    id: str
    config: StoredConfig
    """Pointed at the inputs that are sent with it."""
    as_queued: StoredConfig
    device_memory: int


def run_task(run: SentRun, parcels: dict[str, Parcel], inbox: str, version: str) -> None:
    with contextlib.closing(_Attempt(run, inbox)) as attempt:
        # A retry on another worker goes on from the last checkpoint that reached the relay.
        start = attempt.greet()
        if version != package_version():
            has = f"{socket.gethostname()} has agpt {package_version()}, not {version}."
            attempt.end(Outcome("failed", f"{has} Install the same one there."))
        elif not start.stop:
            _remove_abandoned_jobs()
            attempt.carry_out(run, parcels, start)


def _remove_abandoned_jobs() -> None:
    for folder in (home_dir() / "jobs").glob("[0-9a-f]" * 16):
        if not is_held(home_dir(), f"job-{folder.name}"):
            shutil.rmtree(folder, ignore_errors=True)


class _Attempt:
    def __init__(self, run: SentRun, inbox: str) -> None:
        from distributed import Queue

        self.run_id = run.id
        self.name = secrets.token_hex(8)
        self.folder = home_dir() / "jobs" / self.name
        self.to_relay = Queue(inbox)
        self.orders = Queue(f"{inbox}-{self.name}")
        self.last_heard = time.monotonic()
        self.booking = GpuBooking(self.folder, run.config.device, run.device_memory)

    def close(self) -> None:
        self.orders.close()

    def greet(self) -> Order:
        hello = Hello(run=self.run_id, attempt=self.name, host=socket.gethostname())
        self.to_relay.put(hello.encoded())
        return Order.model_validate_json(self.orders.get(timeout=_SILENCE_SECONDS))

    def end(self, outcome: Outcome) -> None:
        self.to_relay.put(News(run=self.run_id, attempt=self.name, outcome=outcome).encoded())

    def carry_out(self, run: SentRun, parcels: dict[str, Parcel], start: Order) -> None:
        with process_lock(home_dir(), f"job-{self.name}"):
            try:
                job = RemoteJob(
                    config=unpack(run.config, parcels, self.folder / "inputs").to_json(),
                    as_queued=run.as_queued.to_json(),
                    earlier=start.earlier,
                    folder=str(self.folder),
                )
                if start.checkpoint:
                    (self.folder / CHECKPOINT_FILE).write_bytes(start.checkpoint)
                if gave_up := self._wait_for_gpu():
                    return self.end(gave_up)
                with contextlib.closing(_RunProcess(job, self.booking.environment)) as process:
                    self._pass_messages(process)
            finally:
                shutil.rmtree(self.folder, ignore_errors=True)

    def _is_wanted(self) -> bool:
        return time.monotonic() - self.last_heard < _SILENCE_SECONDS

    def _is_told_to_stop(self) -> bool:
        orders = [Order.model_validate_json(order) for order in self.orders.get(batch=True)]
        if orders:
            self.last_heard = time.monotonic()
        return any(order.stop for order in orders)

    def _wait_for_gpu(self) -> Outcome | None:
        """Returns how the run ends, if it never gets one."""
        stalled_since = time.monotonic()
        while not self.booking.try_to_book():
            if self._is_told_to_stop() or not self._is_wanted():
                return Outcome("stopped")
            if self.booking.waits_for_our_runs:
                stalled_since = time.monotonic()
            elif time.monotonic() - stalled_since > memory_timeout():
                return Outcome("failed", self.booking.plan.shortage(self.booking.need))
            waiting = SentUpdate.of(Update(Status(note="waiting for device memory")))
            self.to_relay.put(News(run=self.run_id, attempt=self.name, updates=[waiting]).encoded())
            time.sleep(_NEWS_SECONDS)
        return None

    def _pass_messages(self, process: "_RunProcess") -> None:
        while self._is_wanted():
            news = process.news(self.run_id, self.name)
            self.to_relay.put(news.encoded())
            if news.outcome:
                return
            if process.is_stuck:
                return self.end(KILLED)
            if news.updates:
                self.booking.note_use(news.updates[-1].update().status["metrics"].device_mb or 0)
            if self._is_told_to_stop():
                process.stop()


class _RunProcess:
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
        self.updates: queue.SimpleQueue[SentUpdate] = queue.SimpleQueue()
        self.outcome: Outcome | None = None
        self.heard_at = time.monotonic()
        self.is_stopping = False
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()
        self.tell(job.encoded())

    def _read(self) -> None:
        whole_lines = (line for line in self.child.stdout or () if line.endswith(b"\n"))
        for line in map(ProcessLine.model_validate_json, whole_lines):
            self.heard_at = time.monotonic()
            if line.update:
                self.updates.put(line.update)
            self.outcome = self.outcome or line.outcome
        cause = f"Its process on the cluster died, with status {self.child.wait()}."
        self.outcome = self.outcome or Outcome("interrupted", cause)

    def stop(self) -> None:
        if not self.is_stopping:
            self.heard_at = time.monotonic()
            self.is_stopping = True
            self.tell(b"stop")

    @property
    def is_stuck(self) -> bool:
        return self.is_stopping and time.monotonic() - self.heard_at > SILENT_SECONDS

    def tell(self, line: bytes) -> None:
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError):  # it has ended, which `news` will say
            self.child.stdin.write(line + b"\n")
            self.child.stdin.flush()

    def news(self, run_id: str, attempt: str) -> News:
        """What the next moment brings."""
        self.reader.join(_NEWS_SECONDS)
        outcome = self.outcome  # before the rest, so that nothing comes after it
        files = self._changed_files()
        if files:  # a checkpoint must not arrive before the points that lead up to it
            self.reader.join(0.05)
        updates = [self.updates.get() for _ in range(self.updates.qsize())]
        log = self.log.read()
        return News(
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
