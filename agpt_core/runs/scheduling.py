"""Which queued runs start, and how many threads each running one gets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agpt_core.runs.records import Run


@dataclass(frozen=True)
class Capacity:
    cores: int
    total_memory: int
    free_memory: int


def _asked_threads(run: Run) -> int | None:
    return run.config.get("train", {}).get("threads")


def _least_threads(run: Run, cores: int) -> int:
    return min(_asked_threads(run) or 1, cores)


def choose(
    queued: Sequence[Run],
    running: Sequence[Run],
    jobs: Mapping[str, int | None],
    capacity: Capacity,
) -> tuple[list[Run], list[Run]]:
    """The runs to start, and those that only memory holds back.

    Experiments take turns, so that a quick run does not wait out a long sweep.
    """
    cores = capacity.cores - sum(_least_threads(run, capacity.cores) for run in running)
    promised = sum(run.memory_estimate for run in running)
    in_use = sum(min(run.metrics.get("rss_mb", 0) * 1e6, run.memory_estimate) for run in running)
    memory = min(capacity.total_memory, capacity.free_memory + in_use) - promised
    busy = Counter(run.experiment for run in running)
    waiting, starting, held = list(queued), [], []
    while cores > 0:
        waiting = [
            run
            for run in waiting
            if busy[run.experiment] < (jobs[run.experiment] or len(queued) + len(running))
        ]
        held += [run for run in waiting if run.memory_estimate > memory]
        waiting = [run for run in waiting if run.memory_estimate <= memory]
        if not waiting:
            break
        run = min(waiting, key=lambda run: (busy[run.experiment], run.number))
        if _least_threads(run, capacity.cores) > cores:
            break  # smaller runs must not keep taking the cores that it waits for
        waiting.remove(run)
        starting.append(run)
        busy[run.experiment] += 1
        cores, memory = cores - _least_threads(run, capacity.cores), memory - run.memory_estimate
    return starting, held


def share_threads(running: Sequence[Run], cores: int) -> dict[str, int]:
    """Spare cores go to the runs that name no count, and are taken back when another starts."""
    threads = {run.id: _least_threads(run, cores) for run in running}
    flexible = [run.id for run in running if not _asked_threads(run)]
    for turn in range(cores - sum(threads.values()) if flexible else 0):
        threads[flexible[turn % len(flexible)]] += 1
    return threads
