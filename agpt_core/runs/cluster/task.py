"""The Dask task of one run. It passes messages between the run's process and the relay."""

import contextlib
import json
import queue
import secrets
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agpt_core.base.paths import home_dir
from agpt_core.experiment.pipeline import SAMPLE_FILE
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.cluster.connection import package_version
from agpt_core.runs.cluster.shipping import Parcel, unpack
from agpt_core.runs.processes import is_held, process_lock, start_module
from agpt_core.text.files import RECORD_SUFFIX

RETURNED_FILES = (CHECKPOINT_FILE, SAMPLE_FILE + RECORD_SUFFIX, SAMPLE_FILE)
_SILENCE = 90
"""Seconds without a word from the relay, after which nobody is taken to want the run."""


def run_task(
    run_id: str, config: str, parcels: dict[str, Parcel], inbox: str, version: str
) -> None:
    from distributed import Queue

    attempt = secrets.token_hex(8)
    to_relay = Queue(inbox)

    def send(**message: Any) -> None:
        to_relay.put({"run": run_id, "attempt": attempt, **message})

    orders = Queue(f"{inbox}-{attempt}")
    send(hello=socket.gethostname())
    # A retry on another worker goes on from the last checkpoint that reached the relay.
    start = orders.get(timeout=_SILENCE)
    if version != package_version():
        error = (
            f"{socket.gethostname()} has agpt {package_version()}, not {version}. "
            "Install the same one there."
        )
        send(outcome={"state": "failed", "error": error})
    elif start != "stop":
        jobs = home_dir() / "jobs"
        for stale in jobs.glob("[0-9a-f]" * 16):  # of workers that were killed
            if not is_held(home_dir(), f"job-{stale.name}"):
                shutil.rmtree(stale, ignore_errors=True)
        with process_lock(home_dir(), f"job-{attempt}"):
            try:
                job = {
                    "config": unpack(json.loads(config), parcels, jobs / attempt / "inputs"),
                    "seconds": start["seconds"],
                }
                if start["checkpoint"]:
                    (jobs / attempt / CHECKPOINT_FILE).write_bytes(start["checkpoint"])
                _attend(job, jobs / attempt, send, orders)
            finally:
                shutil.rmtree(jobs / attempt, ignore_errors=True)
    orders.close()


def _attend(job: dict[str, Any], folder: Path, send: Callable[..., None], orders: Any) -> None:
    heard = time.monotonic()
    with contextlib.closing(_RunProcess(job, folder)) as process:
        while time.monotonic() - heard < _SILENCE:
            news = process.news()
            send(**news)
            if news["outcome"]:
                return
            for order in orders.get(batch=True):
                heard = time.monotonic()
                if order == "stop":
                    process.tell("stop")


class _RunProcess:
    def __init__(self, job: dict[str, Any], folder: Path) -> None:
        self.folder, self.returned = folder, _stamps(folder)
        with (folder / "log").open("wb") as log:
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.child = start_module("agpt_core.runs.cluster.remote", stderr=log, **pipes)
        self.log = (folder / "log").open("rb")
        self.updates: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.outcome: dict[str, Any] | None = None
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()
        self.tell(json.dumps({**job, "folder": str(folder)}))

    def _read(self) -> None:
        whole_lines = (line for line in self.child.stdout or () if line.endswith(b"\n"))
        for message in map(json.loads, whole_lines):
            if "update" in message:
                self.updates.put(message["update"])
            else:
                self.outcome = message["outcome"]
        cause = f"Its process on the cluster died, with status {self.child.wait()}."
        self.outcome = self.outcome or {"state": "interrupted", "error": cause}

    def tell(self, line: str) -> None:
        assert self.child.stdin
        with contextlib.suppress(BrokenPipeError):  # it has ended, which `news` will say
            self.child.stdin.write(line.encode() + b"\n")
            self.child.stdin.flush()

    def news(self) -> dict[str, Any]:
        """What the next moment brings. The outcome comes only with or after all else."""
        self.reader.join(0.4)
        outcome, stamps = self.outcome, _stamps(self.folder)
        changed = [name for name in stamps if stamps[name] != self.returned.get(name)]
        files, self.returned = {name: (self.folder / name).read_bytes() for name in changed}, stamps
        if files:  # a checkpoint must not arrive before the points that lead up to it
            self.reader.join(0.05)
        updates = json.dumps([self.updates.get() for _ in range(self.updates.qsize())])
        return {"updates": updates, "files": files, "log": self.log.read(), "outcome": outcome}

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.log, self.child:
            self.child.kill()
            self.reader.join()


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    found = {name: (folder / name).stat() for name in RETURNED_FILES if (folder / name).exists()}
    return {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in found.items()}
