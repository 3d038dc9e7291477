"""Validation perplexity against seconds on Penn Treebank, beside a PyTorch LSTM and transformer.

Each point is a run of its own on two threads, with its whole schedule. Ours are timed from launch
to score, counts included. The peers get as long as `minute` took, for their steps alone. The plot
goes to `treebank.png`.
"""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from agpt_core.base.machine import cpu_has_bfloat16, cpu_name
from agpt_core.base.workspace import Arrays
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import score
from agpt_core.models.base import LanguageModel
from agpt_core.models.kinds import ModelOptions, TransformerOptions
from agpt_core.models.pytorch.model import load_arrays, to_arrays
from agpt_core.models.pytorch.transformer import TorchTransformer
from agpt_core.nn.batch import Batch, Text
from agpt_core.text.corpus import Corpus, load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.training.trainer import Batches
from benchmarks.peers import Process
from benchmarks.timing import Row, race, shown, timed_launch
from benchmarks.torch_peer import tune_for_cpu

PICTURE = "treebank.png"
THREADS = 2
STEPS = (150, 400, 1100)
"""Of the arms `static` and `minute`."""
CONTEXT = 64
BATCH_SIZE = 8
WIDTH = 128
WARMUP = 0.03


class Point(NamedTuple):
    seconds: float
    ppl: float

    def __str__(self) -> str:
        return f"ppl {self.ppl:.1f} in {shown(self.seconds)}"


class Lstm(nn.Module):
    """One layer, with tied embeddings. These budgets are too short for more, or for dropout."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, vocab_size)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


def _transformer(vocab_size: int, compiled: bool) -> nn.Module:
    options = TransformerOptions(d_model=WIDTH, n_layers=2, n_heads=4, seq_len=CONTEXT, tied=True)
    model = TorchTransformer(options, vocab_size)
    model.initialize(0, "scaled")
    tune_for_cpu(model, compiled=compiled)
    return model.module


class Peer(NamedTuple):
    make: Callable[[int, bool], nn.Module]
    """From the vocabulary's size, and whether it will be compiled."""
    lr: float


PEERS = {
    "PyTorch LSTM": Peer(lambda vocab_size, _: Lstm(vocab_size), 0.025),
    "PyTorch transformer": Peer(_transformer, 0.003),
}


class PeerModel(LanguageModel):
    """A module with fused AdamW, scored on the same windows as our models."""

    def __init__(self, peer: Peer, corpus: Corpus, mode: str, dtype: str) -> None:
        super().__init__(ModelOptions(seq_len=CONTEXT), corpus.tokenizer.size)
        torch.manual_seed(0)
        self.module = peer.make(self.vocab_size, mode == "compiled")
        self.autocast = dtype == "bfloat16"
        text = Text(corpus.train_tokens)
        self.batches = Batches(text, CONTEXT, BATCH_SIZE, 0, shuffled=True, aligned=False)
        self.steps = 0
        counts = np.bincount(text.tokens, minlength=self.vocab_size) + 1
        with torch.no_grad():  # it starts as the unigram model
            bias = self.module.get_parameter("head.bias")
            bias.copy_(torch.from_numpy(np.log(counts / counts.sum())))
        groups = [
            {"params": [p for p in self.module.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in self.module.parameters() if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
        self.loss = torch.compile(self._loss, dynamic=False) if mode == "compiled" else self._loss
        self.loss(self._windows()).backward()  # so that no budget pays for compiling
        self.optimizer.zero_grad()

    def _windows(self) -> Tensor:
        return torch.from_numpy(self.batches[self.steps].windows().astype(np.int64))

    def _loss(self, windows: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.autocast):
            logits = self.module(windows[:, :-1])
            return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def step(self, lr: float = 0.0) -> None:
        self.loss(self._windows()).backward()
        nn.utils.clip_grad_norm_(self.module.parameters(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def train(self, lr: float, seconds: float) -> None:
        """A linear warm-up, then a linear decay to 0, by the clock."""
        began = time.perf_counter()
        while (done := (time.perf_counter() - began) / seconds) < 1:
            self.step(lr * min(done / WARMUP, (1 - done) / (1 - WARMUP)))

    @torch.no_grad()
    def batch_logits(self, batch: Batch, last: int) -> NDArray[np.float32]:
        return self.module(torch.from_numpy(batch.inputs().astype(np.int64)))[:, -last:].numpy()

    def tensors(self) -> Arrays:
        return to_arrays(self.module.state_dict())

    def load(self, tensors: Arrays) -> None:
        load_arrays(self.module.state_dict(), tensors)


def measure() -> Iterator[Row]:
    kneser_ney = _launch("kneser-ney")
    yield "Penn Treebank, launch to score, `kneser-ney`", str(kneser_ney), "", ""
    curves: dict[str, list[Point]] = {}
    for arm in ("static", "minute"):
        for steps in STEPS:
            point = _launch(arm, f"train.steps={steps}")
            curves.setdefault(f"agpt {arm}", []).append(point)
            yield f"– `{arm}`, {steps:,} steps", str(point), "", ""
    budgets = [point.seconds for point in curves["agpt minute"]]
    for name in PEERS:
        with Process(THREADS, is_peer=True) as process:
            rows, curves[name] = process.submit(_train_peer, name, budgets).result()
        yield from rows
    _draw(curves, kneser_ney)


def _launch(arm: str, *settings: str) -> Point:
    keys = "eval.protocol=validation", f"train.threads={THREADS}", *settings
    seconds, metrics = timed_launch("penn-treebank", arm, keys)
    return Point(seconds, metrics["ppl"])


def _train_peer(name: str, budgets: list[float]) -> tuple[list[Row], list[Point]]:
    """In whichever mode and precision steps the fastest."""
    torch.set_flush_denormal(True)
    corpus = load_corpus(CorpusOptions(source="ptb", tokenizer="word"))
    peer = PEERS[name]
    dtypes = ["float32"] + ["bfloat16"] * cpu_has_bfloat16()  # without it, oneDNN has no such LSTM
    setups = {f"{m} {dtype}": (m, dtype) for m in ("eager", "compiled") for dtype in dtypes}
    times = race({key: PeerModel(peer, corpus, *setup).step for key, setup in setups.items()}, 3)
    fastest = min(times, key=times.__getitem__)
    step_times = ", ".join(f"{key} {shown(seconds)}" for key, seconds in times.items())
    rows = [(f"– {name} {torch.__version__}, a step", "", step_times, "")]
    points = []
    for seconds in budgets:
        model = PeerModel(peer, corpus, *setups[fastest])
        model.train(peer.lr, seconds)
        points.append(Point(seconds, score(model, corpus, EvalOptions(protocol="validation")).ppl))
        rows.append((f"– {name}, {fastest}, {model.steps:,} steps", "", str(points[-1]), ""))
    return rows, points


def _draw(curves: dict[str, list[Point]], kneser_ney: Point) -> None:
    figure = Figure((8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), "o-", markersize=4, label=name)
    label = f"Kneser-Ney 5-gram, {shown(kneser_ney.seconds)}"
    axes.axhline(kneser_ney.ppl, color="grey", linewidth=0.7, linestyle="--", label=label)
    axes.set(xlim=(0, None), xlabel="seconds", ylabel="validation perplexity")
    axes.set_title(f"Penn Treebank, on {THREADS} cores of {cpu_name()}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(PICTURE)
