"""Scheduling: which queued runs start, on which GPU and with how many threads, and which wait.

`GpuPlan` and `MemoryWait` serve both the local supervisor and a cluster's tasks. `choose` and
`share_threads` are the local queue's policy.
"""

import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agpt_core.base.errors import InputError
from agpt_core.base.gpus import VISIBLE_GPUS, Gpu, machine_gpus, visible_gpus
from agpt_core.base.machine import memory_timeout
from agpt_core.runs.store.records import Run, Wait

_IDLE_GPU_SHARE = 0.75
"""A GPU with this share of its memory free counts as idle: a desktop may hold the rest."""


class Shortage(NamedTuple):
    """A lack of host or GPU memory that keeps a run from starting."""

    waiting_for: Wait
    error: str
    """What the run fails with if it gives up."""
    is_held_by_our_runs: bool
    is_permanent: bool = False


class MemoryWait:
    """The wait for memory, in the local queue and on a cluster's machine alike.

    agpt's own runs will end and free their memory, so a run waits for them without limit. Other
    programs may never, so it gives up on them after `AGPT_WAIT_SECONDS`.
    """

    def __init__(self) -> None:
        self.timeout = memory_timeout()
        self._deadlines: dict[str, float] = {}

    def timed_out(self, blocked: Mapping[str, Shortage]) -> set[str]:
        """Call it on every poll, with all blocked runs by id. Returns those that must fail."""
        now = time.monotonic()
        self._deadlines = {
            run_id: self._deadlines.get(run_id, now + self.timeout)
            for run_id, shortage in blocked.items()
            if not shortage.is_held_by_our_runs
        }
        overdue = {run_id for run_id, deadline in self._deadlines.items() if now > deadline}
        return overdue | {run_id for run_id, shortage in blocked.items() if shortage.is_permanent}


class Need(NamedTuple):
    """A run's request for a device and its memory, in bytes."""

    device: str
    """A value of `train.device`."""
    memory: int
    visible: str | None
    """CUDA_VISIBLE_DEVICES of the shell that launched the run."""


class Claim(NamedTuple):
    """A placed run's reservation on a GPU, and how much of it the run has allocated."""

    gpu: str
    estimate: int
    in_use: int = 0


class GpuPlan:
    """Places runs on a machine's GPUs, given the claims of the runs already there."""

    def __init__(self, gpus: Sequence[Gpu], claims: Iterable[Claim]) -> None:
        self.gpus = gpus
        self.claims = list(claims)

    def choices(self, need: Need) -> list[Gpu]:
        """The GPUs that the run may use. With none it starts unplaced, and PyTorch decides."""
        kind, _, number = need.device.partition(":")
        visible = visible_gpus(self.gpus, need.visible) if kind == "cuda" else []
        return visible[int(number) : int(number) + 1] if number else visible

    def place(self, need: Need) -> Claim | None:
        """Claim the GPU with the fewest runs among those that fit, since runs share its time."""
        with_room = self._with_memory(need)
        if not with_room:
            return None
        best = min(
            with_room, key=lambda gpu: (len(self._claims_on(gpu)), -self.unclaimed_memory(gpu))
        )
        self.claims.append(Claim(best.uuid, need.memory))
        return self.claims[-1]

    def environment(self, need: Need, gpu: str | None) -> dict[str, str]:
        """The variables that make `need.device` refer to `gpu`."""
        if gpu is None:
            return {}
        if need.device == "cuda":
            return {VISIBLE_GPUS: gpu}
        # By UUID, since CUDA numbers GPUs fastest first, and not as nvidia-smi does.
        return {VISIBLE_GPUS: ",".join(each.uuid for each in visible_gpus(self.gpus, need.visible))}

    def shortage(self, need: Need) -> Shortage | None:
        """Why the run cannot start yet, or None if it can."""
        choices = self.choices(need)
        if not choices or self._with_memory(need):
            return None
        free = max(gpu.free_memory for gpu in choices)
        error = (
            f"It needs about {need.memory / 1e6:,.0f} MB on {need.device}, and other programs "
            f"leave {free / 1e6:,.0f} MB free. End them (nvidia-smi lists them), then resume."
        )
        return Shortage(Wait.DEVICE_MEMORY, error, any(map(self._claims_on, choices)))

    def unclaimed_memory(self, gpu: Gpu) -> int:
        """Free memory, less what runs have reserved and not yet allocated."""
        unallocated = sum(max(0, claim.estimate - claim.in_use) for claim in self._claims_on(gpu))
        return gpu.free_memory - unallocated

    def _claims_on(self, gpu: Gpu) -> list[Claim]:
        return [claim for claim in self.claims if claim.gpu == gpu.uuid]

    def _with_memory(self, need: Need) -> list[Gpu]:
        return [gpu for gpu in self.choices(need) if self._fits(gpu, need.memory)]

    def _fits(self, gpu: Gpu, memory: int) -> bool:
        if self._claims_on(gpu):
            return gpu.is_shareable and memory <= self.unclaimed_memory(gpu)
        # Estimates err high, so a run that seems too large is still tried on an idle GPU.
        return min(memory, _IDLE_GPU_SHARE * gpu.total_memory) <= gpu.free_memory


def check_devices(devices: Iterable[str]) -> None:
    """Refuse a `cuda:N` that does not exist. If NVML lists no GPU, that is left to PyTorch."""
    numbered = {device for device in devices if ":" in device}
    gpus = visible_gpus(machine_gpus(), os.environ.get(VISIBLE_GPUS)) if numbered else []
    present = [f"cuda:{number}" for number in range(len(gpus))]
    if gpus and (missing := sorted(numbered.difference(present))):
        hint = f"Choose from: cuda, {', '.join(present)}."
        raise InputError(f"There is no device {missing[0]} here.", hint)


@dataclass(frozen=True)
class Capacity:
    cores: int
    total_memory: int
    free_memory: int
    gpus: Sequence[Gpu] = ()


class Blocked(NamedTuple):
    run: Run
    shortage: Shortage


class Choice(NamedTuple):
    starting: list[Run]
    """Each with its assigned `gpu`."""
    blocked: list[Blocked]
    """The runs that lack only memory."""


def _min_threads(run: Run, cores: int) -> int:
    return min(run.config.threads or 1, cores)


def host_memory(run: Run) -> int:
    """The run's estimate for RAM. An Apple GPU's memory is part of it."""
    on_host = run.device_memory_estimate if run.config.device == "mps" else 0
    return run.memory_estimate + on_host


def need_of(run: Run) -> Need:
    visible = run.launcher.environment.get(VISIBLE_GPUS) if run.launcher else None
    return Need(run.config.device, run.device_memory_estimate, visible)


class _MemoryBudget:
    """The memory that no run has reserved, on the host and on each GPU."""

    def __init__(self, running: Sequence[Run], capacity: Capacity) -> None:
        # A running run reserves its whole estimate, though it may not use it yet.
        reserved = sum(map(host_memory, running))
        in_use = sum(min((run.metrics.rss_mb or 0) * 1e6, host_memory(run)) for run in running)
        self.memory = min(capacity.total_memory, capacity.free_memory + in_use) - reserved
        claims = [
            Claim(run.gpu, run.device_memory_estimate, int((run.metrics.device_mb or 0) * 1e6))
            for run in running
            if run.gpu
        ]
        self.gpus = GpuPlan(capacity.gpus, claims)
        self.capacity = capacity
        self.has_runs = bool(running)

    def shortage(self, run: Run) -> Shortage | None:
        if host_memory(run) <= self.memory:
            return self.gpus.shortage(need_of(run)) if self.gpus.gpus else None
        needs = f"It needs about {host_memory(run) / 1e6:,.0f} MB of memory"
        if host_memory(run) > self.capacity.total_memory:  # its launcher's limit was higher
            error = f"{needs}, more than the queue may use."
            return Shortage(Wait.MEMORY, error, self.has_runs, is_permanent=True)
        free = f"{self.capacity.free_memory / 1e6:,.0f} MB"
        error = f"{needs}, and other programs leave {free} free. End some, then resume."
        return Shortage(Wait.MEMORY, error, self.has_runs)

    def reserve(self, run: Run) -> Run:
        self.memory -= host_memory(run)
        self.has_runs = True
        claim = self.gpus.place(need_of(run))
        return replace(run, gpu=claim.gpu if claim else None)


def choose(
    queued: Sequence[Run],
    running: Sequence[Run],
    jobs: Mapping[str, int | None],
    capacity: Capacity,
) -> Choice:
    """Pick the runs to start. Experiments take turns, so a long sweep starves no quick run."""
    cores = capacity.cores - sum(_min_threads(run, capacity.cores) for run in running)
    budget = _MemoryBudget(running, capacity)
    busy = Counter(run.experiment for run in running)

    def is_below_job_limit(run: Run) -> bool:
        limit = jobs[run.experiment]
        return limit is None or busy[run.experiment] < limit

    choice = Choice([], [])
    waiting = list(queued)
    while cores > 0:
        checked = [(run, budget.shortage(run)) for run in waiting if is_below_job_limit(run)]
        choice.blocked.extend(Blocked(run, shortage) for run, shortage in checked if shortage)
        waiting = [run for run, shortage in checked if not shortage]
        if not waiting:
            break
        run = min(waiting, key=lambda run: (busy[run.experiment], run.number))
        threads = _min_threads(run, capacity.cores)
        if threads > cores:
            break  # or smaller runs would starve it of cores
        waiting.remove(run)
        choice.starting.append(budget.reserve(run))
        busy[run.experiment] += 1
        cores -= threads
    return choice


def share_threads(running: Sequence[Run], cores: int) -> dict[str, int]:
    """Threads by run id. Spare cores go round-robin to runs that set no `train.threads`."""
    threads = {run.id: _min_threads(run, cores) for run in running}
    flexible = [run.id for run in running if not run.config.threads]
    if flexible:
        for turn in range(cores - sum(threads.values())):
            threads[flexible[turn % len(flexible)]] += 1
    return threads
