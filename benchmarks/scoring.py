"""The published protocol, beside PyTorch, and generation."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import score
from agpt_core.models.generation import generate
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.pytorch.transformer import Block, TransformerModule
from agpt_core.models.transformer import Transformer
from benchmarks.peers import Process
from benchmarks.steps import fresh_model
from benchmarks.timing import Row, race, shown, whole
from benchmarks.torch_peer import tune_for_cpu, twin_of

_PEER_BATCH = 64
"""Batches of 32 and 128 windows were as quick, and smaller ones slower."""


def _last_logits(model: TransformerModule, compiled: bool, tokens: Tensor) -> Tensor:
    """The shortcuts of `Transformer.infer`: looked-up projections, and one final query."""
    first, last = model.blocks
    rotations = model.rope.rotations[:, 0]  # [length, 1, pairs, 2]

    def rotated(x: Tensor) -> Tensor:  # at the final positions
        own = rotations[-x.shape[1] :]
        if compiled:  # in halves, as `tune_for_cpu` has ordered the weights
            (a, b), (cos, sin) = x.chunk(2, -1), (part.contiguous() for part in own.unbind(-1))
            return torch.cat((a * cos - b * sin, a * sin + b * cos), -1)
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * torch.view_as_complex(own)).flatten(-2)

    def finish(block: Block, x: Tensor, *qkv: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (block.heads, -1)) for part in qkv)
        by_head = (part.transpose(1, 2) for part in (rotated(q), rotated(k), v))
        mixed = functional.scaled_dot_product_attention(*by_head, is_causal=x.shape[1] > 1)
        x = x + block.out(mixed.transpose(1, 2).flatten(2))
        return x + block.down(block.up(block.norm2(x)).relu_())

    looked_up = functional.embedding(tokens, first.qkv(first.norm1(model.embedding.weight)))
    x = finish(first, model.embedding(tokens), *looked_up.chunk(3, -1))
    normed, width = last.norm1(x), x.shape[-1]
    kv = functional.linear(normed, last.qkv.weight[width:], last.qkv.bias[width:])
    x = finish(last, x[:, -1:], last.qkv(normed[:, -1:])[..., :width], *kv.chunk(2, -1))
    return model.head(model.norm(x[:, 0]))


def _scorer(model: Transformer, windows: Tensor, *, compiled: bool) -> Callable[[], float]:
    twin = twin_of(model)
    tune_for_cpu(twin, compiled=compiled)
    logits_of = partial(_last_logits, twin.module, compiled)
    logits_of = (
        torch.compile(logits_of, dynamic=False, options={"freezing": True})
        if compiled
        else logits_of
    )

    @torch.inference_mode()
    def mean_loss() -> float:
        logits = torch.cat([logits_of(rows[:, :-1]) for rows in windows.split(_PEER_BATCH)])
        return functional.cross_entropy(logits, windows[:, -1]).item()

    return mean_loss


def _rows() -> list[Row]:
    corpus = whole("shakespeare")
    model = fresh_model(TransformerOptions())
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    windows = torch.from_numpy(corpus.tokens[: 128 + 4096].astype("int64")).unfold(0, 129, 1)

    def ours() -> float:
        return score(model, corpus, EvalOptions(protocol="published")).nll

    peers = {
        f"PyTorch {mode}": _scorer(model, windows, compiled=mode == "compiled")
        for mode in ("eager", "compiled")
    }
    np.testing.assert_allclose([peer() for peer in peers.values()], ours(), rtol=1e-5)
    times = race({"ours": ours} | peers, rounds=3)
    fastest, other = sorted(peers, key=times.__getitem__)
    began = time.perf_counter()
    count = len(list(generate(model, corpus.tokenizer, tokens=5000)))
    token = (time.perf_counter() - began) / count
    return [
        (
            "Published protocol, 1 thread",
            shown(times["ours"]),
            f"{fastest}, {shown(times[fastest])}",
            f"{times[fastest] / times['ours']:.2f}× as fast",
        ),
        ("– the other peer", "", f"{other}, {shown(times[other])}", ""),
        ("Generation, a token", shown(token), "", ""),
    ]


def measure() -> Iterator[Row]:
    with Process(1, is_peer=True) as process:
        yield from process.submit(_rows).result()
