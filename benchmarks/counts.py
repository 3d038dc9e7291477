"""What counts cost a step, and held-out NLL against seconds, beside Kneser-Ney and PPMd.

The plot is written to `counts.png`, in the current folder.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from agpt_core.base.workspace import Workspace
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.text.corpus import Corpus, load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from benchmarks import ppmd
from benchmarks.timing import Row, race, shown, timed_launch

PICTURE = "counts.png"
SHAPE = {"d_model": 64, "n_layers": 3, "seq_len": 64}
COUNTS = {"prior": 7, "recent": 4096}
VOCABULARIES = {
    "characters": CorpusOptions(source="shakespeare"),
    "4,096 tokens": CorpusOptions(source="gutenberg-5m", tokenizer="bpe"),
}
RICH = ("model.contexts=rich", "model.recent=1000000")
CURVES = {
    "plain": ("plain", ()),
    "prior": ("prior", ()),
    "prior and recent": ("both", ()),
    "prior and rich recent": ("both", RICH),
}
"""Each is an arm of the preset `counts`, with what is set on top of it."""
STEPS = (50, 150, 450, 1400)
PPMD_ORDER = 6


class Point(NamedTuple):
    seconds: float
    nll: float

    def __str__(self) -> str:
        return f"NLL {self.nll:.3f} in {shown(self.seconds)}"


def measure() -> Iterator[Row]:
    for name, options in VOCABULARIES.items():
        yield from _step_costs(name, load_corpus(options))
    peers = {"Kneser-Ney": _launch("kneser-ney"), "PPMd": _ppmd()}
    curves = {
        name: [_launch(arm, *settings, f"train.steps={steps}") for steps in STEPS]
        for name, (arm, settings) in CURVES.items()
    }
    for name, points in curves.items():
        for steps, point in zip(STEPS, points, strict=True):
            yield f"Launch to score, {name}, {steps:,} steps", str(point), "", ""
    for name, point in peers.items():
        yield f"– {name}", "", str(point), ""
    _draw(curves, peers)


def _trainer(corpus: Corpus, threads: int, counts: dict[str, int]) -> Trainer:
    model = Transformer(TransformerOptions(**SHAPE, **counts), corpus.tokenizer.size)
    model.build(corpus.train_tokens, Workspace(threads))
    model.initialize(0, "scaled")
    recipe = TrainOptions(steps=10_000, batch_size=16, lr=0.01)
    return Trainer(model, corpus.train_tokens, recipe, 0, threads=threads)


def _step_costs(name: str, corpus: Corpus) -> Iterator[Row]:
    for threads, label in ((1, "1 thread"), (2, "2 threads")):
        plain = _trainer(corpus, threads, {})
        counted = _trainer(corpus, threads, COUNTS)
        times = race({"plain": plain.advance, "counted": counted.advance}, rounds=25, seconds=0.12)
        yield (
            f"Counted step, {name}, {label}",
            shown(times["counted"]),
            f"plain, {shown(times['plain'])}",
            f"{times['counted'] / times['plain']:.2f}× its time",
        )


def _launch(arm: str, *settings: str) -> Point:
    seconds, metrics = timed_launch("counts", arm, settings)
    return Point(seconds, metrics["nll"])


def _ppmd() -> Point:
    compressed = ppmd.compress(load_corpus(VOCABULARIES["characters"]), PPMD_ORDER)
    return Point(compressed.seconds, compressed.nll)


def _draw(curves: dict[str, list[Point]], peers: dict[str, Point]) -> None:
    figure = Figure((8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        (line,) = axes.plot(*zip(*points, strict=True), "o-", markersize=4)
        _label(axes, name, points[-1], line.get_color(), (8, -3))
    for name, point in peers.items():
        axes.axhline(point.nll, color="grey", linewidth=0.7, linestyle="--", zorder=0)
        _label(axes, f"{name}, {shown(point.seconds)}", Point(1, point.nll), "grey", (4, 3))
    axes.set(xscale="log", xlim=(1, 40), ylim=(1.15, 2.2))
    axes.set(xlabel="seconds from launch to score", ylabel="held-out NLL, nats a character")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(f"Tiny Shakespeare, after {', '.join(map(str, STEPS))} steps", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE)


def _label(axes: Any, text: str, at: Point, colour: str, offset: tuple[int, int]) -> None:
    axes.annotate(text, at, offset, textcoords="offset points", color=colour)
