"""Scheduling: which queued runs start, on which GPU and with how many threads, and which wait.

`GpuPlan` and `MemoryWait` serve both the local supervisor and a cluster's tasks. `choose` and
`share_threads` are the local queue's policy.
"""

import os
import time
from collections import Counter, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agpt_core.base.errors import InputError
from agpt_core.base.gpus import VISIBLE_GPUS, Gpu, machine_gpus, visible_gpus
from agpt_core.base.machine import memory_timeout
from agpt_core.runs.store.records import Launcher, Run, Wait

_IDLE_GPU_SHARE = 0.75
"""A GPU with this share of its memory free counts as idle: a desktop may hold the rest."""
_SAME_SIZE_SHARE = 0.95
"""GPUs of one nominal size differ by a few percent."""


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
    precision: str = "float32"
    """A value of `train.precision`."""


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
        if number:
            return visible[int(number) : int(number) + 1]
        least = min(need.memory, max((gpu.total_memory for gpu in visible), default=0))
        large = [gpu for gpu in visible if gpu.total_memory >= _SAME_SIZE_SHARE * least]
        # So that an arm's seeds all get one precision, and keep it on a resume.
        with_bfloat16 = [gpu for gpu in large if gpu.has_bfloat16]
        return with_bfloat16 if need.precision == "mixed" and with_bfloat16 else large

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
        # Estimates err high, so a run that seems too large is still tried on an idle GPU,
        # if there is no larger one.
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
    """What one supervisor measures. The limits of each launcher are in its runs' records."""

    launcher: Launcher
    """The supervisor's own."""
    free_memory: int
    """The machine's."""
    free_in_cgroups: int
    """What the supervisor's own cgroups leave of that."""
    gpus: Sequence[Gpu] = ()


class Blocked(NamedTuple):
    run: Run
    shortage: Shortage


class Choice(NamedTuple):
    starting: list[Run]
    """Each with its assigned `gpu`."""
    blocked: list[Blocked]
    """The runs that lack only memory."""


def launcher_of(run: Run) -> Launcher:
    return run.launcher or Launcher("", {})


def _min_threads(run: Run) -> int:
    return min(run.config.threads or 1, launcher_of(run).cores)


class _CoreBudget:
    """The cores that no run has taken.

    A run draws on several pools at once: its launcher's quota, which launchers with the same limits
    share, and each set of CPUs that contains its affinity. Runs on disjoint CPUs share no pool.
    """

    def __init__(self, runs: Iterable[Run]) -> None:
        launchers = {launcher.id: launcher for launcher in map(launcher_of, runs)}.values()
        masks = {launcher.cpus for launcher in launchers}
        unions: list[int] = []  # overlapping affinities are also limited by their union
        for mask in masks:
            joined = mask | sum(union for union in unions if union & mask)
            unions = [joined, *(union for union in unions if not union & mask)]
        masks.update(unions)
        self.free: dict[Hashable, int] = {mask: mask.bit_count() for mask in masks}
        self._pools: dict[str, list[Hashable]] = {}
        for launcher in launchers:
            quota = launcher.cgroups, launcher.cpus, launcher.cores
            containing = [mask for mask in masks if mask | launcher.cpus == mask]
            self._pools[launcher.id] = [quota, *containing]
            for pool in self._pools[launcher.id]:  # AGPT_CORES may exceed the CPUs
                self.free[pool] = max(self.free.get(pool, 0), launcher.cores)

    def room_for(self, run: Run) -> int:
        return min(self.free[pool] for pool in self._pools[launcher_of(run).id])

    def take(self, run: Run, cores: int) -> None:
        for pool in self._pools[launcher_of(run).id]:
            self.free[pool] -= cores

    def hold_for(self, run: Run) -> None:
        """Close the pools that are too low for a run, or smaller runs would starve it of cores."""
        for pool in self._pools[launcher_of(run).id]:
            if self.free[pool] < _min_threads(run):
                self.free[pool] = 0


def host_memory(run: Run) -> int:
    """The run's estimate for RAM. An Apple GPU's memory is part of it."""
    on_host = run.device_memory_estimate if run.config.device == "mps" else 0
    return run.memory_estimate + on_host


def need_of(run: Run) -> Need:
    launcher = launcher_of(run)
    # A process that is already running cannot be given another GPU.
    device = "cuda:0" if launcher.is_foreground and run.config.device == "cuda" else None
    visible = launcher.environment.get(VISIBLE_GPUS)
    return Need(
        device or run.config.device, run.device_memory_estimate, visible, run.config.precision
    )


def _memory_pool(launcher: Launcher) -> tuple[str, int]:
    return launcher.cgroups, launcher.memory


class _MemoryBudget:
    """The memory that no run has reserved: on the host, in each launcher's limit, on each GPU."""

    def __init__(self, running: Sequence[Run], capacity: Capacity) -> None:
        # A running run reserves its whole estimate, though it may not use it yet.
        self.on_host = capacity.free_memory
        self.in_own_cgroups = capacity.free_in_cgroups
        self.reserved: Counter[tuple[str, int]] = Counter()
        self.capacity = capacity
        for run in running:
            self._take(run, in_use=min(int((run.metrics.rss_mb or 0) * 1e6), host_memory(run)))
        claims = [
            Claim(run.gpu, run.device_memory_estimate, int((run.metrics.device_mb or 0) * 1e6))
            for run in running
            if run.gpu
        ]
        self.gpus = GpuPlan(capacity.gpus, claims)
        self.has_runs = bool(running)

    def _is_in_own_cgroups(self, run: Run) -> bool:
        return launcher_of(run).cgroups == self.capacity.launcher.cgroups

    def _take(self, run: Run, in_use: int = 0) -> None:
        self.reserved[_memory_pool(launcher_of(run))] += host_memory(run)
        self.on_host -= host_memory(run) - in_use
        if self._is_in_own_cgroups(run):
            self.in_own_cgroups -= host_memory(run) - in_use

    def _room_for(self, run: Run) -> int:
        launcher = launcher_of(run)
        room = min(self.on_host, launcher.memory - self.reserved[_memory_pool(launcher)])
        if self._is_in_own_cgroups(run):
            return min(room, self.in_own_cgroups)
        return 0 if run.waiting_for is Wait.MEMORY else room  # only its supervisor can measure it

    def shortage(self, run: Run) -> Shortage | None:
        if host_memory(run) <= self._room_for(run):
            return self.gpus.shortage(need_of(run)) if self.gpus.gpus else None
        needs = f"It needs about {host_memory(run) / 1e6:,.0f} MB of memory"
        if host_memory(run) > launcher_of(run).memory:  # its first launcher's limit was higher
            error = f"{needs}, more than the queue may use."
            return Shortage(Wait.MEMORY, error, self.has_runs, is_permanent=True)
        free = f"{self.capacity.free_in_cgroups / 1e6:,.0f} MB"
        error = f"{needs}, and other programs leave {free} free. End some, then resume."
        return Shortage(Wait.MEMORY, error, self.has_runs)

    def reserve(self, run: Run) -> Run:
        self._take(run)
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
    cores = _CoreBudget([*running, *queued])
    for run in running:
        cores.take(run, _min_threads(run))
    budget = _MemoryBudget(running, capacity)
    busy = Counter(run.experiment for run in running)

    def is_below_job_limit(run: Run) -> bool:
        limit = 1 if launcher_of(run).is_foreground else jobs[run.experiment]
        return limit is None or busy[run.experiment] < limit

    choice = Choice([], [])
    waiting = list(queued)
    while waiting := [
        run for run in waiting if is_below_job_limit(run) and cores.room_for(run) > 0
    ]:
        checked = [(run, budget.shortage(run)) for run in waiting]
        choice.blocked.extend(Blocked(run, shortage) for run, shortage in checked if shortage)
        waiting = [run for run, shortage in checked if not shortage]
        if not waiting:
            break
        run = min(waiting, key=lambda run: (busy[run.experiment], run.number))
        if _min_threads(run) > cores.room_for(run):
            cores.hold_for(run)
            continue
        waiting = [other for other in waiting if other is not run]
        choice.starting.append(budget.reserve(run))
        busy[run.experiment] += 1
        cores.take(run, _min_threads(run))
    return choice


def share_threads(running: Sequence[Run]) -> dict[str, int]:
    """Threads by run id. Spare cores go round-robin to runs that set no `train.threads`."""
    cores = _CoreBudget(running)
    threads = {run.id: _min_threads(run) for run in running}
    for run in running:
        cores.take(run, threads[run.id])
    flexible = deque(sorted((r for r in running if not r.config.threads), key=lambda r: r.number))
    while flexible:
        run = flexible.popleft()
        if cores.room_for(run) > 0:
            cores.take(run, 1)
            threads[run.id] += 1
            flexible.append(run)
    return threads
