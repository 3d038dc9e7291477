"""A cluster's GPUs. The relay sends a run to a worker that has its device, and the task picks one.

Several workers, and several experiments, may share a machine's GPUs. So each task keeps its claim
in its job's folder, where the others read it.
"""

import json
import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from agpt_core.base.files import write_atomically
from agpt_core.base.gpus import VISIBLE_GPUS, machine_gpus, visible_gpus
from agpt_core.base.locks import is_held, process_lock
from agpt_core.base.paths import home_dir
from agpt_core.runs.queue.scheduling import Claim, GpuPlan, Need

_CLAIM_FILE = "gpu.json"


def offered_devices(dask_worker: Any) -> list[str]:
    """On a worker: the values of `train.device`, other than cpu, that it can carry out."""
    if find_spec("torch") is None:
        return []
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return ["mps"]
    count = len(visible_gpus(machine_gpus(), os.environ.get(VISIBLE_GPUS)))
    count = count or int(dask_worker.state.total_resources.get("GPU", 0))
    return ["cuda", *(f"cuda:{number}" for number in range(count))] if count else []


class Offers:
    """The relay's list of the workers, with their threads and devices."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.threads: dict[str, int] = {}
        self._devices: dict[str, list[str]] = {}

    def refresh(self) -> None:
        self.threads = self.client.nthreads()

    def workers_with(self, device: str) -> list[str]:
        """Each worker is asked once, when a GPU is first wanted."""
        if new := [worker for worker in self.threads if worker not in self._devices]:
            self._devices |= self.client.run(offered_devices, workers=new, on_error="ignore")
        return [worker for worker in self.threads if device in self._devices.get(worker, ())]


class GpuBooking:
    """One task's claim. It lapses with the lock of its job."""

    def __init__(self, job_folder: Path, device: str, memory: int) -> None:
        self.path = job_folder / _CLAIM_FILE
        self.need = Need(device, memory, os.environ.get(VISIBLE_GPUS))
        self.plan = GpuPlan([], [])
        self.claim: Claim | None = None

    def try_to_book(self) -> bool:
        """Whether the run may start."""
        if not self.need.device.startswith("cuda"):
            return True
        with process_lock(home_dir(), "gpus"):
            self.plan = GpuPlan(machine_gpus(), _live_claims())
            if self.plan.is_full_for(self.need):
                return False
            self.claim = self.plan.place(self.need)
            self._write()
        return True

    @property
    def waits_for_our_runs(self) -> bool:
        wanted = {gpu.uuid for gpu in self.plan.choices(self.need)}
        return any(claim.gpu in wanted for claim in self.plan.claims)

    @property
    def environment(self) -> dict[str, str]:
        return self.plan.environment(self.need, self.claim.gpu if self.claim else None)

    def note_use(self, megabytes: float) -> None:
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
