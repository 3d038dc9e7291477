"""Timing a step, against made-up clocks."""

import itertools
import time
from types import SimpleNamespace

import pytest

from agpt_core.base.workspace import Workspace
from agpt_core.training import pace


class MadeUpTrainer:
    """Each step takes the next (wall, CPU) seconds of `times`."""

    done = False

    def __init__(self, device, times):
        self.options = SimpleNamespace(device=device)
        self.engine = SimpleNamespace()
        self.times = times
        self.step = 0
        self.cpu = 0.0

    def advance(self):
        self.seconds_per_step, cpu = next(self.times)
        self.cpu += cpu
        self.step += 1
        return [self.step]


def seconds_per_step(monkeypatch, device, first, later):
    trainer = MadeUpTrainer(device, itertools.chain(first, itertools.cycle(later)))
    clocks = SimpleNamespace(process_time=lambda: trainer.cpu, perf_counter=time.perf_counter)
    monkeypatch.setattr(pace, "time", clocks)
    return pace.measure_pace(trainer, 1.0, Workspace()).seconds_per_step


def test_a_gpus_eager_steps_and_capture_are_never_timed(monkeypatch):
    warm_up = [(2.0, 2.0), (0.1, 0.1), (0.1, 0.1), (0.5, 0.5)]
    assert seconds_per_step(monkeypatch, "cuda", warm_up, [(0.01, 0.001)]) == pytest.approx(0.01)


@pytest.mark.parametrize(
    "steps",
    [
        [(0.03, 0.01)],  # it always waits for a core
        [(0.01, 0.01), (0.05, 0.015), (0.04, 0.015)],  # other work comes and goes
        [(0.01, 0.04)],  # on four threads
    ],
)
def test_other_work_does_not_change_the_pace(monkeypatch, steps):
    assert seconds_per_step(monkeypatch, "cpu", [(1, 1)], steps) == pytest.approx(0.01)
