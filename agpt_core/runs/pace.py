"""How fast runs go, and how long they have left."""

from collections.abc import Sequence
from statistics import fmean

from agpt_core.runs.records import Run


def seconds_left(run: Run) -> float | None:
    """Of its training, once that has gone on long enough to tell."""
    spent = run.seconds.get("train", 0)
    if run.state != "running" or run.stage != "train" or run.progress <= 0 or spent < 0.5:
        return None
    return spent * (1 - run.progress) / run.progress


def experiment_seconds_left(runs: Sequence[Run]) -> float | None:
    """A queued run is taken to last as long as others of its arm did, or else as the average."""
    durations: dict[str, list[float]] = {}
    for run in runs:
        if (left := 0 if run.state == "done" else seconds_left(run)) is not None:
            working = sum(s for stage, s in run.seconds.items() if stage != "compile")
            durations.setdefault(run.arm, []).append(working + left + 1)
    running = [run for run in runs if run.state == "running"]
    if not durations or not running:
        return None
    by_arm = {arm: fmean(seconds) for arm, seconds in durations.items()}
    typical = fmean(by_arm.values())
    lefts = [
        seconds_left(run) or by_arm.get(run.arm, typical) * (run.stage != "eval")
        for run in runs
        if run.is_active
    ]
    return max(sum(lefts) / len(running), max(seconds_left(run) or 0 for run in running))
