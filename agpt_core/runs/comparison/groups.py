"""The results of a comparison: groups of seeds, ranked by the text that they scored."""

import functools
import math
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean
from typing import Any, NamedTuple

from agpt_core.evaluation.items import Items
from agpt_core.experiment.metrics import (
    LOSSES,
    METRICS,
    ItemMetric,
    LossMetric,
    Metrics,
    Place,
    ScoreMetric,
    metrics_shown_in,
)
from agpt_core.experiment.outcome import SHARED_STAGES
from agpt_core.experiment.pretrained import starts_from_original
from agpt_core.experiment.settings import Settings
from agpt_core.runs.comparison.statistics import seed_noise
from agpt_core.runs.store.records import PublishedScore, Run


class Verdict(StrEnum):
    BASELINE = "baseline"
    BETTER = "better"
    WORSE = "worse"
    UNDETECTED = "no detectable difference"
    TOO_FEW_SEEDS = "too few seeds"
    NOT_COMPARABLE = "not comparable"
    """One of the two saw the scored text, and the other is not known to."""
    UNTESTED = "not tested"
    """Neither has seeds, and one has no values by block, so no variance can be estimated."""
    UNEVEN_TIMING = "timed unevenly"
    """Under `train.seconds`, the better one may owe its lead to the machine's speed."""


class Need(StrEnum):
    """What it would take to settle a difference that was not detected."""

    SEEDS = "more seeds"
    TEXT = "more text"


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def differing_score(first: Run, repeat: Run) -> ScoreMetric | None:
    """The first score in which two runs differ by more than rounding."""
    repeated = repeat.metrics.score_metrics()
    for name, metric in first.metrics.score_metrics().items():
        if isinstance(metric, ItemMetric) or name not in repeated:  # items may be scored afterwards
            continue
        if not math.isclose(first.metrics[name], repeat.metrics[name], rel_tol=1e-6):
            return metric
    return None


@dataclass(eq=False)
class Group:
    """Runs that differ only by seed: one row of a comparison.

    Example:
        for group in compare(runs, baseline="real").groups:
            print(group.label, group.mean("ppl"), group.delta, group.interval, group.verdict)
    """

    runs: list[Run]
    identity: Settings
    """The settings that decide its result."""
    repeats: list[Run] = field(default_factory=list)
    """Runs of the same settings that it does not count: unfinished ones, and seeds run twice."""
    twins: list[Run] = field(default_factory=list)
    """Also not counted: runs whose loss equals another seed's, to the bit."""
    disagreements: list[tuple[Run, Run]] = field(default_factory=list)
    """An earlier run, and a repeat of it in this group that gave another score."""
    settings: Settings = field(default_factory=dict)
    """Its values of the settings that differ among the groups."""
    label: str = ""
    brief_label: str = ""
    """With the settings' values, and without their keys."""
    has_other_code: bool = False
    """Whether another group ran the same settings on other code."""
    against: "Group | None" = None
    """The baseline that it is compared with."""
    delta: float | None = None
    """Its score less the baseline's: in percent of that, or in points if it is a fraction."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `delta`. It holds however often seeds are added."""
    covers_text: bool = False
    """Whether the interval allows for the scored text being a sample, beside the seeds."""
    p_value: float | None = None
    """Adjusted for repeated looks, and by Holm's method for the number of comparisons."""
    published_delta: float | None = None
    """The published perplexities' own difference from the baseline, in percent."""
    verdict: Verdict | None = None
    need: Need | None = None
    seeds_needed: int | None = None
    """For 80% power, in each of the two groups. None if 100 would not do."""

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def arm(self) -> str:
        return self.first.arm

    @property
    def is_baseline(self) -> bool:
        return self.verdict is Verdict.BASELINE

    @property
    def is_withheld_by_holm(self) -> bool:
        """Whether its interval leaves out 0, and only the number of rows denies it a verdict."""
        low, high = self.interval or (0, 0)
        return self.verdict is Verdict.UNDETECTED and not low <= 0 <= high

    @property
    def verdict_text(self) -> str:
        """The verdict as a row shows it."""
        return "not detected after Holm" if self.is_withheld_by_holm else self.verdict or ""

    @property
    def is_exact(self) -> bool:
        """Whether it has no randomness.

        A given checkpoint or file is one random draw. A pretrained model is itself the subject.
        """
        config = self.first.config
        is_drawn = config.init and not starts_from_original(config.settings)
        return config.seed is None and not (is_drawn or self.identity.get("synth.path"))

    @property
    def codes(self) -> list[str]:
        """Its runs' fingerprints. There are several only if they were pooled on request."""
        return list(dict.fromkeys(run.code for run in self.runs))

    @property
    def published(self) -> PublishedScore | None:
        return next((run.published for run in self.runs if run.published), None)

    def planned_seeds(self, other: "Group") -> int:
        """How many seeds it was to have at the first look at its difference from `other`.

        That is its earliest launch's, or more if it had more by the time `other` was launched.
        """
        theirs = other._first_launch
        seeds = {run.seed for run in theirs}
        start = theirs[0]
        by_then = {
            run.seed
            for run in self._finished
            if run.number < start.number
            or (run.experiment == start.experiment and run.seed in seeds)
        }
        return max(self._first_seed_count, len(by_then), 2)

    @functools.cached_property
    def _finished(self) -> list[Run]:
        done = (run for run in (*self.runs, *self.repeats) if run.state == "done")
        return sorted(done, key=lambda run: run.number)

    @functools.cached_property
    def _first_seed_count(self) -> int:
        """One seed allows no test, so a launch of one counts with the next."""
        first, *later = self._finished
        added = [run for run in later if run.seed != first.seed]
        if first.launched_seeds > 1 or not added:
            return first.launched_seeds
        repeated = {run.experiment for run in later if run.seed == first.seed}
        return added[0].launched_seeds + (added[0].experiment not in repeated)

    @property
    def _first_launch(self) -> list[Run]:
        return self._finished[: self._first_seed_count]

    def values(self, metric: str) -> list[Any]:
        """Each seed's value of a metric or score, as in `group.values("ppl")`."""
        return [value for run in self.runs if (value := run.metrics.get(metric)) is not None]

    def mean(self, metric: str) -> Any:
        """The mean over seeds, as in `group.mean("ppl")`, or None if they have no such metric.

        A metric may declare another way to combine seeds: a peak of memory takes their maximum.
        """
        values = self.values(metric)
        combine = METRICS[metric].combine if metric in METRICS else fmean
        return combine(values) if values else None

    def sd(self, metric: str) -> float | None:
        """The sample standard deviation over seeds, or None with fewer than two."""
        values = self.values(metric)
        if len(values) < 2:
            return None
        return math.sqrt(seed_noise(values).variance * len(values))

    @functools.cached_property
    def cost(self) -> Cost | None:
        """Time and memory without the shared stages, so that cache hits do not change it.

        Where the build is all there is, the runs that hit the cache are left out instead.
        """
        if self.first.config.until != "build":
            seconds = fmean(_own_seconds(run) for run in self.runs)
            return Cost(seconds, self.mean(Metrics.working_rss_mb.name) or 0)
        fresh = [run for run in self.runs if not any(run.cache.values())]
        if not fresh:
            return None
        seconds = fmean(run.seconds.get("build", 0) for run in fresh)
        return Cost(seconds, max(map(_peak_without_code, fresh)))


def _peak_without_code(run: Run) -> float:
    return (run.metrics.peak_rss_mb or 0) - (run.metrics.compile_mb or 0)


def _own_seconds(run: Run) -> float:
    return sum(seconds for stage, seconds in run.seconds.items() if stage not in SHARED_STAGES)


@dataclass
class Ranking:
    """Groups that were scored on one text by one protocol, or not scored at all."""

    groups: list[Group]
    metric: ScoreMetric
    """The score that they are ranked by, with its name, label, direction and format."""

    def score(self, group: Group) -> float:
        """The group's mean of that score."""
        return group.mean(self.metric.name)

    def sort_key(self, group: Group) -> float:
        """Sorts the best group first, and one without a score last."""
        score = group.mean(self.metric.name)
        return math.inf if score is None else self.metric.as_loss(score)

    @property
    def best(self) -> Group | None:
        """A score on text that the model saw cannot beat one on text that it did not see."""
        if not self.protocol:
            return None
        if self.items:
            return min(self.groups, key=self.sort_key)
        return min(self.groups, key=lambda g: (g.first.metrics.seen == "seen", self.sort_key(g)))

    @functools.cached_property
    def items(self) -> Items | None:
        """Its first run's, if the score has items. All its runs leave out the same ones."""
        metric = self.metric
        return metric.items(self.first.metrics) if isinstance(metric, ItemMetric) else None

    @property
    def is_by_loss(self) -> bool:
        return isinstance(self.metric, LossMetric)

    @property
    def first(self) -> Run:
        return self.groups[0].first

    @property
    def protocol(self) -> str | None:
        return self.first.metrics.protocol

    @property
    def is_of_trials(self) -> bool:
        return all(group.first.trial for group in self.groups)


@dataclass
class Comparison:
    """What `compare` returns: one ranking for each scored text."""

    rankings: list[Ranking]
    unfinished: list[Run]
    lacking_score: list[Run] = field(default_factory=list)
    """Finished runs that do not have the score that was asked for."""

    @property
    def groups(self) -> list[Group]:
        return [group for ranking in self.rankings for group in ranking.groups]

    @property
    def studies(self) -> list[Ranking]:
        """The rankings, but for a search's trials, which have a table of their own."""
        return [ranking for ranking in self.rankings if not ranking.is_of_trials]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            _group_json(group, ranking, number)
            for number, ranking in enumerate(self.rankings)
            for group in ranking.groups
        ]


def _group_json(group: Group, ranking: Ranking, number: int) -> dict[str, Any]:
    perplexities = group.values(Metrics.ppl.name)
    cost = group.cost
    scores = {metric.name: metric for metric in LOSSES} | group.first.metrics.score_metrics()
    exported = [*metrics_shown_in(Place.EXPORTS), *scores.values()]
    return {
        "arm": group.arm,
        "label": group.label,
        "settings": group.settings,
        "baseline": group.is_baseline,
        "compared_with": group.against.label if group.against else None,
        "n": len(group.runs),
        "metric": ranking.metric.name,
        "delta_percent": None if ranking.metric.is_fraction else group.delta,
        "interval": list(group.interval) if group.interval else None,
        "p_holm": group.p_value,
        "covers_text": group.covers_text if group.interval else None,
        "verdict": group.verdict,
        "needs": group.need,
        "seeds_needed": group.seeds_needed,
        "published": group.published.to_json() if group.published else None,
        "ranking": number,
        "ppl_min": min(perplexities, default=None),
        "ppl_max": max(perplexities, default=None),
        **{metric.exported_as or metric.name: group.mean(metric.name) for metric in exported},
        **{f"{name}_sd": group.sd(name) for name in scores},
        "seconds": cost.seconds if cost else None,
        "peak_rss_mb": cost.peak_mb if cost else None,
        "code": group.codes,
        "runs": [run.id for run in group.runs],
        "higher_is_better": ranking.metric.higher_is_better,
        "delta_points": group.delta if ranking.metric.is_fraction else None,
        "items_left_out": ranking.items.left_out if ranking.items else None,
        "withheld_by_holm": group.is_withheld_by_holm,
        "disagrees_with": [first.id for first, _ in group.disagreements],
    }
