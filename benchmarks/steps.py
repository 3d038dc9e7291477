"""A training step, beside the fastest of JAX and PyTorch, and beside the fastest matrix product.

`steps:nanogpt` times one shape, and `steps:nanogpt,1` on one thread alone.
"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Matrix
from agpt_core.kernels.matmul import TRANSPOSE_A, TRANSPOSE_B, product
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.nn.parameters import aligned_zeros
from agpt_core.training.options import RECIPES, TrainOptions
from agpt_core.training.trainer import Trainer
from benchmarks.peers import Process
from benchmarks.timing import Row, race, shown, turn, whole


class Shape(NamedTuple):
    title: str
    options: TransformerOptions
    batch: int = 1


SHAPES = {
    "published": Shape("published shape", TransformerOptions()),
    "nanogpt": Shape(
        "nanoGPT's CPU shape",
        TransformerOptions(d_model=128, n_layers=4, n_heads=4, seq_len=64),
        12,
    ),
    "long": Shape("context 1,024", TransformerOptions(seq_len=1024), 2),
}
SWITCHES = {
    "rms": Shape("RMSNorm", TransformerOptions(norm="rms")),
    "relu2": Shape("squared ReLU", TransformerOptions(mlp="relu2")),
    "gelu": Shape("GELU", TransformerOptions(mlp="gelu")),
    "swiglu": Shape("SwiGLU", TransformerOptions(mlp="swiglu")),
    "ratio": Shape("MLP ratio 2", TransformerOptions(mlp_ratio=2)),
    "unbiased": Shape("no biases", TransformerOptions(bias=False)),
    "tied": Shape("tied embeddings", TransformerOptions(tied=True)),
    "llama": Shape(
        "Llama's shape", TransformerOptions(norm="rms", mlp="swiglu", mlp_ratio=8 / 3, bias=False)
    ),
}
_SIDE = 1024
"""Of the square product that serves as the limit."""
_LOSS_TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-3}


class Contender(NamedTuple):
    role: str
    """`agpt`, `peer` or `limit`."""
    name: str
    precision: str
    """That of its products."""


Calls = dict[Contender, Callable[[], object]]
_calls: Calls = {}
"""Those of this process."""


def fresh_model(options: TransformerOptions, scheme: str = "published") -> Transformer:
    model = Transformer(options, 65)
    model.initialize(0, scheme)
    return model


def operations(options: TransformerOptions, batch: int) -> float:
    """Of the dense layers and causal attention, forward and backward."""
    width = options.d_model
    length = options.seq_len
    dense = 4 * width + options.up_width + options.hidden
    return 6.0 * batch * length * (options.n_layers * width * (dense + length) + 65 * width)


def _trainer(shape: Shape, threads: int, precision: str = "float32") -> Trainer:
    recipe = TrainOptions(**RECIPES["published"] | {"batch_size": shape.batch, "steps": 10**9})
    recipe = recipe.model_copy(update={"precision": precision})
    tokens = whole("shakespeare").tokens
    return Trainer(fresh_model(shape.options), tokens, recipe, 0, threads=threads)


def _agpt(shape: Shape, threads: int) -> Calls:
    square = np.ones((3, _SIDE, _SIDE), np.float32)
    calls: Calls = {Contender("limit", "numpy", "float32"): partial(np.matmul, *square)}
    for precision in ("float32", "mixed"):
        trainer = _trainer(shape, threads, precision)
        contender = Contender("agpt", precision, trainer.engine.precision)
        calls[contender] = lambda trainer=trainer: trainer.advance()[0].loss
    return calls


def _jax(shape: Shape, threads: int) -> Calls:
    from benchmarks.jax_peer import stepper

    ours = _trainer(shape, threads)
    return {
        Contender("peer", "JAX", dtype): stepper(ours.model, ours.batches, ours.options, dtype)
        for dtype in ("float32", "bfloat16")
    }


def _pytorch(shape: Shape, threads: int) -> Calls:
    import torch

    from benchmarks.torch_peer import stepper, twin_of

    torch.set_flush_denormal(True)
    torch.compiler.reset()
    ours = _trainer(shape, threads)
    calls: Calls = {}
    for dtype in ("float32", "bfloat16"):
        a, b, out = torch.ones((3, _SIDE, _SIDE), dtype=getattr(torch, dtype))
        calls[Contender("limit", "PyTorch", dtype)] = partial(torch.mm, a, b, out=out)
        for mode in ("eager", "compiled"):
            calls[Contender("peer", f"PyTorch {mode}", dtype)] = stepper(
                twin_of(ours.model),
                ours.batches,
                ours.options,
                threads,
                compiled=mode == "compiled",
                autocast=dtype == "bfloat16",
            )
    return calls


def _prepare(library: Callable[[Shape, int], Calls], shape: Shape, threads: int) -> dict:
    """Makes a library's contenders in this process, and gives each one's first losses."""
    _calls.clear()
    _calls.update(library(shape, threads))
    return {
        contender: None if contender.role == "limit" else [call() for _ in range(5)]
        for contender, call in _calls.items()
    }


def _turn(contender: Contender, seconds: float) -> list[float]:
    _calls[contender]()  # its weights come back into the cache
    return turn(_calls[contender], seconds)


def _race(shape: Shape, threads: int, processes: dict[Callable, Process]) -> dict[Contender, float]:
    """Each contender's median time, once all have shown the same losses."""
    process_of = {}
    losses = {}
    for library, process in processes.items():
        first_losses = process.submit(_prepare, library, shape, threads).result()
        process_of |= dict.fromkeys(first_losses, process)
        losses |= {contender: first for contender, first in first_losses.items() if first}
    reference = losses[Contender("agpt", "float32", "float32")]
    for contender, first in losses.items():
        tolerance = _LOSS_TOLERANCE[contender.precision]
        np.testing.assert_allclose(first, reference, tolerance, err_msg=str(contender))
    times: dict[Contender, list[float]] = {c: [] for c in process_of if threads == 1 or c in losses}
    for _ in range(7):
        for contender, taken in times.items():
            seconds = 0.1 if contender in losses else 0.01
            taken += process_of[contender].submit(_turn, contender, seconds).result()
    return {c: (statistics.median if c in losses else min)(taken) for c, taken in times.items()}


def _rows(shape: Shape, threads: int, times: dict[Contender, float]) -> Iterator[Row]:
    ranked = sorted(times, key=times.__getitem__)
    peers = [contender for contender in ranked if contender.role == "peer"]

    def timed(peer: Contender) -> str:
        return f"{peer.name}, {peer.precision}, {shown(times[peer])}"

    for ours in (contender for contender in times if contender.role == "agpt"):
        precision = ours.name if ours.name == ours.precision else f"{ours.name} ({ours.precision})"
        work = f"Step, {shape.title}, {threads} thread{'s' * (threads > 1)}, {precision}"
        yield work, shown(times[ours]), timed(peers[0]), f"{times[peers[0]] / times[ours]:.2f}×"
        if ours.name == "float32":
            peer = next(peer for peer in peers if peer.precision == "float32")
            yield "– the fastest in float32", "", timed(peer), f"{times[peer] / times[ours]:.2f}×"
        if limits := [c for c in ranked if c.role == "limit" and c.precision == ours.precision]:
            peak = 2 * _SIDE**3 / times[limits[0]]
            reached = operations(shape.options, shape.batch) / times[ours]
            limit = f"{limits[0].name}'s {ours.precision} product, {peak / 1e9:.0f} GFLOP/s"
            yield "– its rate", f"{reached / 1e9:.0f} GFLOP/s", limit, f"{reached / peak:.0%}"
    yield "– the other peers", "", "; ".join(map(timed, peers[1:])), ""


def _measure(shapes: dict[str, Shape], selection: Sequence[str], *counts: int) -> Iterator[Row]:
    names = [word for word in selection if not word.isdigit()] or list(shapes)
    if set(names) - set(shapes):
        raise SystemExit(f"Choose among {', '.join(shapes)}, or give a number of threads.")
    whole("shakespeare")  # into the cache, once
    for threads in [int(word) for word in selection if word.isdigit()] or counts:
        with ExitStack() as stack:
            processes = {
                library: stack.enter_context(Process(threads, is_peer=library is not _agpt))
                for library in (_agpt, _jax, _pytorch)
            }
            for name in names:
                yield from _rows(shapes[name], threads, _race(shapes[name], threads, processes))


def measure(*selection: str) -> Iterator[Row]:
    return _measure(SHAPES, selection, 1, 2)


def measure_switches(*selection: str) -> Iterator[Row]:
    """Each of the transformer's switches, at the published size."""
    return _measure(SWITCHES, selection, 1)


def measure_products() -> Iterator[Row]:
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
