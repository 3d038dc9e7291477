"""A training step, beside PyTorch and beside the sgemm peak."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from agpt_core.base.arrays import Matrix, Tokens
from agpt_core.kernels.matmul import TRANSPOSE_A, TRANSPOSE_B, product
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.nn.parameters import aligned_zeros
from agpt_core.training.options import RECIPES, TrainOptions
from agpt_core.training.trainer import Trainer
from benchmarks.timing import Row, race, shown, whole
from benchmarks.torch_peer import stepper, twin_of

SHAPES = {
    "published shape": (TransformerOptions(), 1),
    "nanoGPT's CPU shape": (TransformerOptions(d_model=128, n_layers=4, n_heads=4, seq_len=64), 12),
    "context 1,024": (TransformerOptions(seq_len=1024), 2),
}


def fresh_model(options: TransformerOptions, scheme: str = "published") -> Transformer:
    model = Transformer(options, 65)
    model.initialize(0, scheme)
    return model


def operations(options: TransformerOptions, batch: int) -> float:
    """Of the dense layers and causal attention, forward and backward."""
    width = options.d_model
    length = options.seq_len
    return 6.0 * batch * length * (options.n_layers * width * (12 * width + length) + 65 * width)


def contenders_for(
    options: TransformerOptions, recipe: TrainOptions, tokens: Tokens, threads: int
) -> dict[str, Callable[[], object]]:
    """Our step and PyTorch's, eager and compiled, once they have shown the same losses."""
    trainer = Trainer(fresh_model(options), tokens, recipe, 0, threads=threads)
    eager = stepper(twin_of(trainer.model), trainer.batches, recipe, threads)
    compiled = stepper(twin_of(trainer.model), trainer.batches, recipe, threads, compiled=True)
    for _ in range(3):
        np.testing.assert_allclose([eager(), compiled()], trainer.advance()[0].loss, rtol=1e-3)
    steps = {"ours": trainer.advance, "eager": eager, "compiled": compiled}
    return {f"{name} {threads}": step for name, step in steps.items()}


def against_pytorch(work: str, times: dict[str, float], threads: int) -> Row:
    """Beside the faster of its two ways."""
    ours = times[f"ours {threads}"]
    theirs, how = min((times[f"{how} {threads}"], how) for how in ("eager", "compiled"))
    return work, shown(ours), f"PyTorch {how}, {shown(theirs)}", f"{theirs / ours:.2f}× faster"


def measure() -> Iterator[Row]:
    tokens = whole("shakespeare").tokens
    square = np.ones((3, 1024, 1024), np.float32)
    for name, (options, batch) in SHAPES.items():
        torch.compiler.reset()
        recipe = TrainOptions(**RECIPES["published"] | {"batch_size": batch})
        contenders = {"sgemm": partial(np.matmul, *square)}
        for threads in (1, 2):
            contenders |= contenders_for(options, recipe, tokens, threads)
        times = race(contenders)
        yield against_pytorch(f"Step, {name}, 1 thread", times, 1)
        yield against_pytorch(f"Step, {name}, 2 threads", times, 2)
        peak = 2 * 1024**3 / times["sgemm"]
        reached = operations(options, batch) / times["ours 1"]
        yield (
            "– its rate on one thread",
            f"{reached / 1e9:.0f} GFLOP/s",
            f"sgemm, {peak / 1e9:.0f} GFLOP/s",
            f"{reached / peak:.0%}",
        )
        gain = times["ours 1"] / times["ours 2"]
        yield "– two threads against one", "", "", f"{gain:.2f}× faster"
    yield _products(128, 64, 192)
    yield _products(256, 128, 4096)


def _matrix(rows: int, columns: int) -> Matrix:
    return aligned_zeros(rows * columns).reshape(rows, columns)


def _products(rows: int, fan_in: int, fan_out: int) -> Row:
    """A dense layer's three products: forward, the input's gradient and the weight's."""
    x = _matrix(rows, fan_in)
    w = _matrix(fan_in, fan_out)
    y = _matrix(rows, fan_out)
    d_x = _matrix(rows, fan_in)
    d_w = _matrix(fan_in, fan_out)

    def ours() -> None:
        product(x, w, y, 0, x)
        product(y, w, d_x, TRANSPOSE_B, x)
        product(x, y, d_w, TRANSPOSE_A, x)

    def blas() -> None:
        np.matmul(x, w, y)
        np.matmul(y, w.T, d_x)
        np.matmul(x.T, y, d_w)

    times = race({"ours": ours, "blas": blas}, seconds=0.3)
    return (
        f"A {fan_in}×{fan_out} layer's products, {rows} rows",
        shown(times["ours"]),
        f"OpenBLAS, {shown(times['blas'])}",
        f"{times['blas'] / times['ours']:.2f}× as fast",
    )
