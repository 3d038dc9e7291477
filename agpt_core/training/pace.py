"""Timing a training step for `train.seconds`, as far as can be without other work's share."""

import time
from typing import NamedTuple

import numpy as np

from agpt_core.base.workspace import Workspace
from agpt_core.training.trainer import Callback, Trainer

MOST_TIMED_STEPS = 2000
_TIMED_SHARE = 0.05  # of the budget
_SHORTEST_TIMING = 0.2  # a CPU clock may tick only every 16 ms
_LONGEST_TIMING = 2.0
_ENOUGH_TIMINGS = 8
_MOST_STEPS_IN_A_TIMING = 50
_GPU_WARM_UP_STEPS = 5  # the first few run eagerly, and then the step is captured
_REFERENCE_SIDE = 96


class Pace(NamedTuple):
    seconds_per_step: float
    machine_gflops: float | None
    """The CPU's speed meanwhile, at a product that is the same for all runs. None on a GPU."""


def measure_pace(trainer: Trainer, budget: float, workspace: Workspace) -> Pace:
    """Take steps for a small share of `budget` seconds, after a warm-up that is never timed."""
    pause = Callback()
    trainer.callbacks = [pause]
    trainer.engine.threads = workspace.threads
    is_on_cpu = trainer.options.device == "cpu"
    pause.every = 1
    for _ in range(1 if is_on_cpu else _GPU_WARM_UP_STEPS):
        workspace.progress(0, "timing a step")
        trainer.advance()
    pause.every = _MOST_STEPS_IN_A_TIMING
    warm_at = trainer.step
    wanted = min(max(_TIMED_SHARE * budget, _SHORTEST_TIMING), _LONGEST_TIMING)
    longest = max(wanted, budget / 4)
    timings: list[float] = []
    speeds: list[float] = []
    wall = cpu = spent = 0.0
    while not trainer.done and spent < (wanted if len(timings) >= _ENOUGH_TIMINGS else longest):
        workspace.progress(0, "timing a step")
        began = time.process_time()
        steps = trainer.advance()
        cpu += time.process_time() - began
        wall += trainer.seconds_per_step * len(steps)
        spent = min(wall, cpu) if is_on_cpu else wall
        timings.append(trainer.seconds_per_step)
        speeds.append(_reference_gflops())
    workspace.progress(0)
    # Other work only ever slows a step. Short steps often escape it, so take the quicker ones.
    # Long ones never do, but their CPU time leaves out the wait for a core.
    seconds = min(float(np.quantile(timings, 0.25)), spent / (trainer.step - warm_at))
    return Pace(seconds, float(np.quantile(speeds, 0.75)) if is_on_cpu else None)


def _reference_gflops() -> float:
    matrix = np.ones((_REFERENCE_SIDE, _REFERENCE_SIDE), np.float32)
    product = matrix @ matrix  # untimed, so that it matters not what the step left in the caches
    began = time.perf_counter()
    for _ in range(4):
        np.matmul(matrix, matrix, out=product)
    return 4 * 2 * _REFERENCE_SIDE**3 / (time.perf_counter() - began) / 1e9
