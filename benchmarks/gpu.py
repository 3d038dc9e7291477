"""The torch engine on a GPU, beside a plain eager loop over the same module and batches."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from agpt_core.base.arrays import Tokens
from agpt_core.models.kinds import TransformerOptions
from agpt_core.training.options import TrainOptions, device_defaults
from agpt_core.training.trainer import Trainer
from benchmarks.steps import fresh_model
from benchmarks.timing import Row, shown, whole
from benchmarks.torch_peer import stepper, twin_of

_WARM_UP_STEPS = 10
_ROUNDS = 5
_TIMED_STEPS = 40


class Shape(NamedTuple):
    model: TransformerOptions
    train: TrainOptions


SHAPES = {
    "`fast`": Shape(
        TransformerOptions(d_model=64, n_layers=3, seq_len=64),
        TrainOptions(steps=1400, batch_size=16, lr=0.01),
    ),
    "`best`": Shape(
        TransformerOptions(d_model=128, n_layers=4, n_heads=4, seq_len=128),
        TrainOptions(steps=3000, batch_size=32, lr=0.008, weight_decay=0.5, dropout=0.05),
    ),
    "nanoGPT's 10.7M shape": Shape(
        TransformerOptions(d_model=384, n_layers=6, n_heads=6, seq_len=256, mlp="gelu", bias=False),
        TrainOptions(steps=5000, batch_size=64, lr=0.001, dropout=0.2),
    ),
}


def measure() -> Iterator[Row]:
    if not torch.cuda.is_available():
        yield "A step on a GPU", "not measured", "there is no CUDA device", ""
        return
    tokens = whole("shakespeare").tokens
    for name, shape in SHAPES.items():
        for optimizer in ("muon", "adamw"):
            keys = {"optimizer": optimizer} | device_defaults("transformer", "cuda")
            recipe = shape.train.model_copy(update=keys)
            yield _compare(f"{name}, {optimizer}", shape.model, recipe, tokens)


def _compare(name: str, options: TransformerOptions, recipe: TrainOptions, tokens: Tokens) -> Row:
    start = fresh_model(options, "scaled")
    trainer = Trainer(twin_of(start, "cuda"), tokens, recipe, 0)
    plain_step = stepper(twin_of(start, "cuda"), trainer.batches, recipe)

    def ours(steps: int) -> None:
        stop = trainer.step + steps
        while trainer.step < stop:
            trainer.advance()

    def theirs(steps: int) -> None:
        for _ in range(steps):
            plain_step()

    np.testing.assert_allclose(trainer.advance()[0].loss, plain_step(), rtol=0.01)
    ours(_WARM_UP_STEPS)
    theirs(_WARM_UP_STEPS)
    rounds = [(_step_seconds(ours), _step_seconds(theirs)) for _ in range(_ROUNDS)]
    mine, plain = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"Step, {name}, {trainer.model.device_name} ({trainer.engine.step_mode})",
        shown(mine),
        f"PyTorch eager, {shown(plain)}",
        f"{plain / mine:.2f}× faster",
    )


def _step_seconds(take: Callable[[int], None]) -> float:
    """Both read their last loss, so the device has finished when they return."""
    began = time.perf_counter()
    take(_TIMED_STEPS)
    return (time.perf_counter() - began) / _TIMED_STEPS
