"""Every metric, declared once. Tables, plots, JSON and exports read this list.

To add one, declare it in `Metrics`, and record it in a stage: `workspace.record(name=value)`.
The store keeps values by name, so a name that has been released never changes.

An evaluator's score needs no declaration here. It is stored with its own, so a run compares
without the code that scored it.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from statistics import fmean
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from agpt_core.base.errors import InputError, suggest

if TYPE_CHECKING:
    from agpt_core.evaluation.items import Items

Value = TypeVar("Value")


class Place(Flag):
    """Where a metric shows, beside its run's JSON."""

    NOWHERE = 0
    EXPORTS = auto()
    """A comparison's JSON and CSV."""
    TABLE = auto()
    """A column in the comparison's table of text and cost."""
    UNSCORED_TABLE = auto()
    """The same, for runs that stop before scoring."""
    SWEEP = auto()
    """The sweep plot."""
    EVERYWHERE = EXPORTS | TABLE | SWEEP


@dataclass(eq=False)
class Metric(Generic[Value]):
    """On the class `Metrics` this is the declaration, and on one of its instances the value."""

    label: str
    format: str = ""
    """As the built-in `format` takes it."""
    shown: Place = Place.EVERYWHERE
    combine: Callable[[Sequence[Any]], Any] = fmean
    """Reduces the values of a group's seeds to one."""
    meaning: str = ""
    """Goes below a table that has its column."""
    exported_as: str | None = None
    """Its field in a comparison's exports, if that is not its name."""
    lower_is_better: bool = False
    """As for a loss or a cost. A plot marks the Pareto front of two metrics with a direction."""
    higher_is_better: bool = False
    of_training: bool = False
    """It is saved in the checkpoint, for a resume after training has ended."""
    name: str = field(init=False)

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, metrics: None, _: type) -> Self: ...
    @overload
    def __get__(self, metrics: "Metrics", _: type) -> Value | None: ...
    def __get__(self, metrics: "Metrics | None", _: type) -> Self | Value | None:
        return self if metrics is None else metrics.get(self.name)

    def text(self, value: Value | None) -> str:
        return "" if value is None else format(value, self.format)


@dataclass(eq=False)
class ScoreMetric(Metric[float]):
    """A metric that runs are ranked and tested by: all that a comparison knows of a score."""

    long_label: str = ""
    """For sentences and titles, as in "perplexity"."""
    is_fraction: bool = False
    """It runs from 0 to 1, so differences are in percentage points, not percent of the baseline."""
    data: str = ""
    """Identifies what was scored, if that is not the run's scored text."""
    is_per_token: bool = False
    """It compares only within one tokenization."""
    sd_format: str = ""
    """For mean ± sd, which needs more digits than a mean alone."""

    @property
    def direction(self) -> str:
        return "higher is better" if self.higher_is_better else "lower is better"

    @property
    def delta_unit(self) -> str:
        return "points" if self.is_fraction else "%"

    def as_loss(self, value: float) -> float:
        """The value, signed so that lower is better: a sort key, or an objective to minimize."""
        return -value if self.higher_is_better else value

    def block_totals(self, metrics: "Metrics") -> list[float]:
        """For each block of the scored data, its value times its weight."""
        return metrics["scores"][self.name]["block_totals"]

    def block_weights(self, metrics: "Metrics") -> Sequence[float] | None:
        """None for a run that kept no blocks."""
        return metrics["scores"][self.name]["block_weights"]

    def slope(self, mean: Callable[[str], float], weight: float) -> float:
        """The score's derivative by the blocks' weighted mean, for the delta method.

        `mean` gives a group's mean of any metric, and `weight` is that of all the blocks.
        """
        return 1.0


class LossMetric(ScoreMetric):
    """A function of the loss on the scored text. Its blocks hold nats, weighted by characters."""

    def block_totals(self, metrics: "Metrics") -> list[float]:
        return metrics["block_losses"]

    def block_weights(self, metrics: "Metrics") -> Sequence[float] | None:
        return metrics.get("block_characters")

    def slope(self, mean: Callable[[str], float], weight: float) -> float:
        # Perplexity is exp(nll), and each of the others is a multiple of nll.
        by_nll = mean("ppl") if self.name == "ppl" else mean(self.name) / (mean("nll") or 1)
        return by_nll * weight / mean("positions")


class ItemMetric(ScoreMetric):
    """A score of `Items`. It rests on its own data, whatever text the run scored."""

    def items(self, metrics: "Metrics") -> "Items":
        from agpt_core.evaluation.items import Items  # a supervisor loads no numpy

        return Items.from_json(metrics["scores"][self.name])

    def with_items(self, metrics: "Metrics", items: "Items") -> "Metrics":
        stored = metrics["scores"][self.name] | items.to_json()
        return metrics.with_score(self.name, items.mean, stored)

    def block_totals(self, metrics: "Metrics") -> list[float]:
        items = self.items(metrics)
        return (items.values[items.is_scored] * items.weights()).tolist()

    def block_weights(self, metrics: "Metrics") -> Sequence[float] | None:
        return self.items(metrics).weights().tolist()


def _loss(label: str, long_label: str, formats: tuple[str, str], *, per_token: bool) -> LossMetric:
    return LossMetric(
        label,
        formats[0],
        Place.EXPORTS | Place.SWEEP,
        exported_as=f"{label}_mean",
        lower_is_better=True,
        long_label=long_label,
        is_per_token=per_token,
        sd_format=formats[1],
    )


def _stored_score(name: str, stored: Mapping[str, Any]) -> ScoreMetric:
    metric = (ItemMetric if "items" in stored else ScoreMetric)(
        name,
        ".3f",
        Place.EXPORTS | Place.SWEEP,
        exported_as=f"{name}_mean",
        lower_is_better=not stored["higher_is_better"],
        higher_is_better=stored["higher_is_better"],
        long_label=name,
        is_fraction=stored["is_fraction"],
        data=stored["data"],
        sd_format=".4f",
    )
    metric.name = name
    return metric


def _first(values: Sequence[Value]) -> Value:
    return values[0]


def _fact(label: str, shown: Place = Place.NOWHERE) -> Metric[str]:
    """A string that is the same for all of a group's seeds."""
    return Metric(label, shown=shown, combine=_first)


def _training_cost(label: str, format_: str, shown: Place = Place.EVERYWHERE) -> Metric[float]:
    return Metric(label, format_, shown, lower_is_better=True, of_training=True)


_PLOTTED = Place.EXPORTS | Place.SWEEP
_LISTED = Place.EXPORTS | Place.TABLE


class Metrics(Mapping[str, Any]):
    """What a run has measured so far. As a mapping, it is the `metrics` of the run's JSON."""

    # The loss on the scored text, in four units, and the evaluators' scores.
    ppl = _loss("ppl", "perplexity", (".2f", ".3f"), per_token=True)
    nll = _loss("nll", "mean loss", (".4f", ".4f"), per_token=True)
    bpc = _loss("bpc", "bits per character", (".3f", ".4f"), per_token=False)
    bpb = _loss("bpb", "bits per byte", (".3f", ".4f"), per_token=False)
    scores = Metric[dict[str, dict[str, Any]]]("scores", "", Place.NOWHERE, _first)
    """By name, the direction and blocks of each. Its value is a metric of the same name."""
    positions = Metric[int]("tokens scored", ",.0f", Place.NOWHERE)
    left_out = Metric[int]("tokens left out", ",.0f", Place.EXPORTS)
    lacking = Metric[int]("characters that the model lacks", ",.0f", Place.NOWHERE)
    oov_words = Metric[int]("words that the model lacks", ",.0f", Place.EXPORTS)
    repeated_share = Metric[float]("repeated", ".1%", Place.EXPORTS)
    verbatim_share = Metric[float]("verbatim", ".1%", Place.EXPORTS)
    protocol = _fact("protocol", Place.EXPORTS)
    seen = _fact("text", Place.EXPORTS)
    reach = Metric[int]("reach", ",.0f", Place.EXPORTS, max)
    block_losses = Metric[list[float]]("nats in each block", "", Place.NOWHERE, _first)
    block_characters = Metric[list[int]]("characters in each block", "", Place.NOWHERE, _first)
    validation_bpc = Metric[float]("validation bpc", ".4f", Place.EXPORTS, lower_is_better=True)
    """Of a run that is scored on held-out text and has a validation slice. It picks a size."""
    tokenizer = _fact("tokenizer")
    scored_sha256 = _fact("scored text's checksum")

    # The corpus and its trie.
    corpus_tokens = Metric[int]("corpus tokens", ",.0f", Place.NOWHERE)
    vocab_size = Metric[int]("vocabulary", ",.0f", Place.NOWHERE)
    radix_count = Metric[int]("nodes", ",.0f", _PLOTTED | Place.UNSCORED_TABLE)
    total_edge_chars = Metric[int]("edge chars", ",.0f", _PLOTTED | Place.UNSCORED_TABLE)
    caps = Metric[int]("caps", ",.0f", Place.NOWHERE)
    d_star = Metric[int]("D*", ".0f", Place.NOWHERE)

    # The synthetic text.
    tokens = Metric[int]("tokens sampled", ",.0f", Place.NOWHERE)
    density = Metric[float]("density", ".1f", meaning="sampled tokens per jump in the trie")
    routed_share = Metric[float](
        "routed", ".0%", _LISTED, meaning="jumps made by the method's own rule"
    )
    real_2grams = Metric[float]("real 2-grams", ".0%", Place.EXPORTS)
    real_4grams = Metric[float]("real 4-grams", ".0%", Place.EXPORTS)
    real_8grams = Metric[float](
        "real 8-grams", ".0%", _LISTED, meaning="sampled 8-grams that occur in the corpus"
    )
    copied_length = Metric[float]("copied", ".1f", meaning="mean length of verbatim spans")

    # Training.
    parameters = _training_cost("parameters", ",.0f")
    tokens_consumed = _training_cost("tokens read", ",.0f")
    flops = _training_cost("FLOPs", ".2e")
    tables_mb = _training_cost("tables MB", ",.1f")
    """Of a model that counts its text: its tables, and its index of that text."""
    budgeted_steps = Metric[int]("steps in its seconds", ",.0f", _LISTED, of_training=True)
    budget_used = Metric[float]("budget used", ".0%", _LISTED, of_training=True)
    """The time that those steps took, over `train.seconds`."""
    machine_gflops = Metric[float]("machine GFLOP/s", ".0f", Place.NOWHERE, of_training=True)
    """The CPU's speed at a fixed product, while the step was timed."""
    steps = Metric[int]("steps", ",.0f", Place.NOWHERE, of_training=True)
    tokens_per_step = Metric[int]("tokens a step", ",.0f", Place.NOWHERE, of_training=True)
    consumed_share = Metric[float](
        "read", ".2f", _LISTED, meaning="passes over the training text", of_training=True
    )
    ms_per_step = _training_cost("ms a step", ".2f", _PLOTTED)
    best_step = Metric[int]("best step", ",.0f", Place.NOWHERE, of_training=True)
    validation_nll = Metric[float]("validation nll", ".4f", Place.NOWHERE, of_training=True)

    # What ran the model. Scoring is always in float32.
    device = _fact("device")
    precision = Metric[str]("precision", "", Place.NOWHERE, _first, of_training=True)
    step_mode = Metric[str]("step", "", Place.NOWHERE, _first, of_training=True)
    device_mb = Metric[float]("device MB", ",.0f", Place.NOWHERE, max)
    peak_device_mb = Metric[float]("peak device MB", ",.0f", _LISTED, max, of_training=True)

    # Resident memory: now, at its peak, and at its peak after the stages that runs share.
    rss_mb = Metric[float]("MB", ",.0f", Place.NOWHERE, max)
    peak_rss_mb = Metric[float]("peak MB", ",.0f", Place.NOWHERE, max, lower_is_better=True)
    compile_mb = Metric[float]("compile MB", ",.0f", Place.NOWHERE, max)
    """What compiling and loading kernels added. `working_rss_mb` leaves it out."""
    working_rss_mb = Metric[float]("working MB", ",.0f", Place.NOWHERE, max, lower_is_better=True)

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values = dict(values or {})

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)  # a comparison asks a million times

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Metrics({self._values})"

    def updated(self, **values: Any) -> "Metrics":
        for name in values.keys() - METRICS.keys() - values.get("scores", {}).keys():
            raise KeyError(f"No metric {name} is declared.")
        return Metrics(self._values | values)

    def with_score(self, name: str, value: float, stored: dict[str, Any]) -> "Metrics":
        """`stored` is what `Score.to_json` gives."""
        return self.updated(scores={**(self.scores or {}), name: stored}, **{name: value})

    def of_training(self) -> dict[str, Any]:
        return {k: v for k, v in self.items() if k in METRICS and METRICS[k].of_training}

    @property
    def scored_text(self) -> Hashable:
        """Scores are ranked or pooled together only if this is equal."""
        # Before bpb, BPE skipped a token that began in a repeat, but counted the rest of it.
        is_miscounted = self.tokenizer == "bpe" and self.bpb is None and bool(self.left_out)
        return self.protocol, self.scored_sha256, is_miscounted

    def is_as_seen_as(self, other: "Metrics") -> bool:
        """A score on text that the model saw gets no verdict against one that it did not see."""
        return (self.seen == "seen") == (other.seen == "seen")

    def score_metrics(self) -> dict[str, ScoreMetric]:
        """The scores that the run has, by name."""
        losses = {metric.name: metric for metric in LOSSES if metric.name in self._values}
        stored = self._values.get("scores") or {}
        return losses | {
            k: _stored_score(k, score) for k, score in stored.items() if k in self._values
        }


METRICS: dict[str, Metric[Any]] = {
    name: declared for name, declared in vars(Metrics).items() if isinstance(declared, Metric)
}
LOSSES = (Metrics.ppl, Metrics.nll, Metrics.bpc, Metrics.bpb)


def metrics_shown_in(place: Place) -> list[Metric[Any]]:
    return [metric for metric in METRICS.values() if metric.shown & place]


def default_score(scored: Iterable[Metrics]) -> ScoreMetric:
    """Perplexity. Across tokenizations, bits per character, or per byte beside an outside one."""
    scored = list(scored)
    tokenizations = {(metrics.tokenizer, metrics.positions) for metrics in scored}
    if len(tokenizations) <= 1:
        return Metrics.ppl
    has_bytes = all(metrics.bpb is not None for metrics in scored)  # no run of 0.2.0 has
    is_outside = any(kind == "hf" for kind, _ in tokenizations)
    return Metrics.bpb if is_outside and has_bytes else Metrics.bpc


def named_score(name: str, scored: Sequence[Metrics]) -> ScoreMetric:
    """The score `name` of some scored runs. It raises if they cannot be ranked by it."""
    known = {key: metric for metrics in scored for key, metric in metrics.score_metrics().items()}
    if name not in known:
        raise InputError(f"These runs have no score {name}.", suggest(name, known))
    if known[name].is_per_token and default_score(scored) is not Metrics.ppl:
        raise InputError(f"{name} is per token, and these runs' tokens differ.", "Use bpc or bpb.")
    return known[name]
