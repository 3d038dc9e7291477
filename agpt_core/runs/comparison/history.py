"""A preset's history of tries, and the rule that keeps or discards each version.

A version is one experiment, and its `loop` field lists its tries. So a history has no state of its
own: it is rebuilt, and loses a removed version, with the experiments.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from agpt_core.base.printable import counted
from agpt_core.experiment.metrics import LOSSES, LossMetric, ScoreMetric, default_score, named_score
from agpt_core.runs.comparison import compare
from agpt_core.runs.comparison.groups import Comparison, Group, Need, Verdict, differing_score
from agpt_core.runs.comparison.labels import precision_of
from agpt_core.runs.store.records import Experiment, Run

FIRST_SEEDS = 3
_LOOKS = (FIRST_SEEDS, 5, 8, 12, 20, 30, 50)
"""Counts of seeds. One seed at a time would leave cores idle."""
CONFIRMING_SEEDS = 5
FIRST_ARM = "first"
BEST_ARM = "best"


class Decision(StrEnum):
    FIRST = "first"
    """Nothing comparable came before it, so it is the best so far."""
    KEEP = "keep"
    DISCARD = "discard"
    """It is worse, or it crashed or diverged."""
    UNDECIDED = "undecided"
    """The best so far stays the best."""


@dataclass(frozen=True, kw_only=True)
class Try:
    """One version, tested against the best before it.

    Example:
        tried = try_version(store, "gru.toml", note="wider")
        print(tried.decision, tried.delta, tried.interval)
    """

    experiment: str
    number: int = 0
    decision: Decision | None = None
    """None until it has ended."""
    reason: str = ""
    failure: str | None = None
    """`crashed` or `diverged`."""
    against: str | None = None
    """The experiment of the best version at the time."""
    changes: list[str] = field(default_factory=list)
    """What differs from that one."""
    runs: list[str] = field(default_factory=list)
    """Its own runs that the decision rests on."""
    against_runs: list[str] = field(default_factory=list)
    """The best version's, which runs again after agpt changes. Tries of 0.3.0 have none."""
    metric: str | None = None
    """The score that was asked for. None is the loss."""
    series: str = ""
    """Identifies the scored data and the score. Only tries of one series are compared."""
    verdict: str | None = None
    delta: float | None = None
    interval: Sequence[float] | None = None
    """These three are those of a comparison's `Group`."""
    delta_metric: str | None = None
    """The score that they are of. Two versions with one tokenizer compare per token."""

    @classmethod
    def all_of(cls, experiment: Experiment) -> list[Self]:
        return [
            cls(**one | {"decision": one["decision"] and Decision(one["decision"])})
            for one in (experiment.loop or {}).get("tries", ())
        ]

    @classmethod
    def of_run(cls, experiment: Experiment, run: Run) -> Self | None:
        """The latest try that rests on this run of the experiment, or else its latest."""
        return max(reversed(cls.all_of(experiment)), key=lambda t: run.id in t.runs, default=None)

    @property
    def became_best(self) -> bool:
        return self.decision in (Decision.FIRST, Decision.KEEP)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def series_of(run: Run, metric: str | None) -> str:
    """The same for finished runs whose scores can be compared."""
    score = named_score(metric, [run.metrics]) if metric else default_score([run.metrics])
    own = [] if isinstance(score, LossMetric) else [score.name, score.direction, score.data]
    return " ".join([run.metrics.scored_sha256 or "", *own])


def failure_of(experiment: str, runs: Sequence[Run]) -> Try | None:
    """A version is discarded if any of its seeds fails."""
    failed = next((run for run in runs if run.state == "failed"), None)
    if not failed:
        return None
    failure = "diverged" if "non-finite" in (failed.error or "") else "crashed"
    return Try(
        experiment=experiment,
        decision=Decision.DISCARD,
        failure=failure,
        reason=f"{failed.id} {failure}. {failed.error}",
        runs=[run.id for run in runs],
    )


def decide(
    runs_at: Callable[[int], tuple[list[Run], list[Run]]], max_seeds: int, metric: str | None = None
) -> Try:
    """Test a version against the best, on more and more seeds until there is a verdict.

    `runs_at(n)` gives the first n seeds of the version and of the best, once they have ended. No
    look reads further seeds, so the decision does not depend on what was run before.
    """
    for count in [*(n for n in _LOOKS if n < max_seeds), max_seeds]:
        own, best = runs_at(count)
        experiment = own[0].experiment
        if failed := failure_of(experiment, own):
            return failed
        undecided = Try(
            experiment=experiment,
            decision=Decision.UNDECIDED,
            runs=[run.id for run in own],
            against_runs=[run.id for run in best],
        )
        if any(len(set(map(precision_of, runs))) > 1 for runs in (own, best)):
            reason = "Some seeds of one version trained in bfloat16, and others in float32."
            return replace(undecided, reason=f"{reason} Set train.precision = float32.")
        comparison = compare([*best, *own], best[0].experiment, metric=metric)
        group = next((group for group in comparison.groups if group.against), None)
        if not group or not any(map(differing_score, own, best)):
            reason = "Its scores equal the best's, seed for seed: the change has no effect."
            return replace(undecided, reason=reason, delta=0.0)
        has_seeds = any(run.seed is not None for run in (*own, *best))
        if not (has_seeds and group.verdict in (Verdict.UNDETECTED, Verdict.UNEVEN_TIMING)):
            break
    assert group
    decisions = {Verdict.BETTER: Decision.KEEP, Verdict.WORSE: Decision.DISCARD}
    return replace(
        undecided,
        decision=decisions.get(group.verdict or Verdict.UNTESTED, Decision.UNDECIDED),
        reason=_reason(group),
        verdict=group.verdict,
        delta=group.delta,
        interval=group.interval and list(group.interval),
        delta_metric=comparison.rankings[0].metric.name,
    )


def _reason(group: Group) -> str:
    seeds = "" if group.is_exact else f" on {counted(len(group.runs), 'seed')}"
    match group.verdict:
        case Verdict.BETTER | Verdict.WORSE:
            return f"It is {group.verdict}{seeds}."
        case Verdict.UNDETECTED if group.seeds_needed:
            return (
                f"No significant difference{seeds}. --max-seeds {group.seeds_needed} may settle it."
            )
        case Verdict.UNDETECTED if group.need is Need.TEXT:
            return (
                f"No significant difference{seeds}. The validation slice is too short to detect "
                "one this small."
            )
        case Verdict.UNDETECTED:
            return f"No significant difference{seeds}."
        case Verdict.NOT_COMPARABLE:
            return "One of the two has trained on the validation slice, so they do not compare."
        case Verdict.UNEVEN_TIMING:
            return "Under train.seconds, the better of the two ran on a faster or idler machine."
        case _:
            return "The noise cannot be estimated: the seeds give one result, or there are none."


@dataclass(frozen=True)
class Confirmation:
    """The first version and the best on held-out text: an experiment each, or one if they match."""

    experiments: list[Experiment]
    runs: list[Run]

    @property
    def versions(self) -> list[str]:
        return [(experiment.loop or {})["confirms"] for experiment in self.experiments]

    @property
    def metric(self) -> str | None:
        """That of the tries, unless it is per token and these two versions' tokens differ."""
        name: str | None = (self.experiments[0].loop or {})["metric"]
        scored = [run.metrics for run in self.runs if run.state == "done"]
        is_per_token = any(loss.name == name and loss.is_per_token for loss in LOSSES)
        return None if is_per_token and not default_score(scored).is_per_token else name

    def comparison(self) -> Comparison:
        return compare(self.runs, self.experiments[0].id, metric=self.metric)

    def tested(self) -> Group | None:
        """The best version's row, with its verdict, once every run is done."""
        is_done = all(run.state == "done" for run in self.runs)
        groups = self.comparison().groups if is_done else []
        return next((group for group in groups if group.against and group.arm == BEST_ARM), None)


class History:
    """Every try of one preset, oldest first.

    Args:
        preset: What its experiments record: the file's path, or a built-in preset's name.
        experiments: Any that include its own, oldest first.
        runs: Any that include its own. `heldout_runs` looks among them all.

    Example:
        history = read_history(Store(), "gru.toml")
        print([(tried.experiment, tried.decision) for tried in history.tries], history.best())
    """

    def __init__(self, preset: str, experiments: Iterable[Experiment], runs: Iterable[Run]) -> None:
        self.preset = preset
        self.experiments = {one.id: one for one in experiments if preset_of(one) == preset}
        self.runs = {run.id: run for run in runs}
        tries = (tried for one in self.experiments.values() for tried in Try.all_of(one))
        self.tries = sorted(tries, key=lambda tried: tried.number)
        latest = next((tried for tried in reversed(self.tries) if tried.series), None)
        self.series = latest.series if latest else ""
        """That of the latest try that was scored."""
        self.metric = latest.metric if latest else None

    @property
    def name(self) -> str:
        return next((one.preset_name for one in self.experiments.values()), self.preset)

    def kept(self, series: str | None = None) -> list[Try]:
        """Each best so far in turn, by default of the latest series."""
        return [t for t in self.tries if t.became_best and t.series == (series or self.series)]

    def best(self, series: str | None = None) -> Try | None:
        return next(reversed(self.kept(series)), None)

    def group(self, tried: Try) -> Group | None:
        """The runs that its decision rests on, unless it failed or has not ended."""
        runs = [self.runs[run_id] for run_id in tried.runs if run_id in self.runs]
        return Group(runs, {}) if runs and not tried.failure else None

    def score_metric(self, series: str | None = None) -> ScoreMetric:
        """What a series is shown by: bits per character if its tokenizers differ."""
        own = [tried for tried in self.tries if tried.series == (series or self.series)]
        scored = [group.first.metrics for group in map(self.group, own) if group]
        loss = default_score(scored)
        named = scored[-1].score_metrics().get(own[-1].metric or "") if scored else None
        return named if named and (loss.is_per_token or not named.is_per_token) else loss

    def confirmations(self) -> list[Confirmation]:
        pairs: dict[str, list[Experiment]] = {}
        for experiment in self.experiments.values():
            if pair := (experiment.loop or {}).get("pair"):
                pairs.setdefault(pair, []).append(experiment)
        return [Confirmation(pair, self.runs_of(pair)) for pair in pairs.values()]

    def runs_of(self, experiments: Iterable[Experiment]) -> list[Run]:
        ids = {experiment.id for experiment in experiments}
        return [run for run in self.runs.values() if run.experiment in ids]

    def heldout_runs(self) -> list[Run]:
        """Those that have scored the versions' held-out text, if only for a live curve."""
        texts = set(map(_heldout_file, self.runs_of(self.experiments.values())))
        return [
            run
            for run in self.runs.values()
            if run.config.protocol in ("heldout", "whole")
            and (run.metrics.protocol or run.metrics.steps)
            and _heldout_file(run) in texts
        ]


def _heldout_file(run: Run) -> str | None:
    """The checksum of the corpus that the held-out text is, or is cut from."""
    settings = run.config.settings
    other = settings.get("eval.corpus") or settings.get("corpus.test") or ""
    return run.config.checksums.get(other) or settings.get("corpus.sha256")


def preset_of(experiment: Experiment) -> str | None:
    """The preset whose history it belongs to, if `agpt try` or `agpt confirm` launched it."""
    return (experiment.loop or {}).get("preset")
