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


def _attend(job: dict[str, Any], folder: Path, send: Any, orders: Any) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    with (
        (folder / "log").open("wb") as log_out,
        (folder / "log").open("rb") as log,
        start_module(
            "agpt_core.runs.cluster.remote", environment=None, stderr=log_out, **pipes
        ) as child,
    ):
        assert child.stdin and child.stdout

        def tell(line: str) -> None:
            assert child.stdin
            child.stdin.write(line.encode() + b"\n")
            child.stdin.flush()

        def read() -> None:
            for line in child.stdout or ():
                lines.put(line)

        tell(json.dumps({**job, "folder": str(folder)}))
        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        heard, returned = time.monotonic(), _stamps(folder)
        outcome = last_word = None
        try:
            while not outcome and time.monotonic() - heard < _SILENCE:
                reader.join(0.4)
                ended, stamps = not reader.is_alive(), _stamps(folder)
                files = {
                    name: (folder / name).read_bytes()
                    for name in stamps
                    if stamps[name] != returned.get(name)
                }
                # A checkpoint must not arrive before the points that lead up to it.
                reader.join(0.05 * bool(files))
                whole = (
                    line
                    for line in (lines.get() for _ in range(lines.qsize()))
                    if line.endswith(b"\n")
                )
                said = [json.loads(line) for line in whole]
                last_word = next(
                    (message["outcome"] for message in said if "outcome" in message), last_word
                )
                if ended:
                    died = {
                        "state": "interrupted",
                        "error": f"Its process on the cluster died ({child.wait()}).",
                    }
                    outcome = last_word or died
                updates = [message["update"] for message in said if "update" in message]
                send(updates=json.dumps(updates), files=files, log=log.read(), outcome=outcome)
                returned = stamps
                for order in orders.get(batch=True):
                    heard = time.monotonic()
                    if order == "stop":
                        with contextlib.suppress(BrokenPipeError):  # it has just ended anyway
                            tell("stop")
        finally:
            child.kill()
            with contextlib.suppress(BrokenPipeError):
                child.stdin.close()


def _stamps(folder: Path) -> dict[str, tuple[int, int]]:
    found = {name: (folder / name).stat() for name in RETURNED_FILES if (folder / name).exists()}
    return {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in found.items()}
