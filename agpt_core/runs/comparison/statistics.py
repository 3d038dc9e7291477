"""Confidence intervals over seeds and text, statistical power, and Holm's correction.

    variance = s²_A/n_A + s²_B/n_B + s²_d/B

The first two terms are the seeds'. The last is the text's: d is the difference in loss on each of
B blocks of the scored text. Seeds disturb that too, so some noise counts twice, on the safe side.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Doubles
from agpt_core.experiment.metrics import Metric, Metrics
from agpt_core.runs.comparison.groups import Group

LEVEL = 0.05


class Noise(NamedTuple):
    """One term of a difference's variance."""

    variance: float
    freedom: int


class Difference(NamedTuple):
    low: float
    high: float
    p_value: float


def seed_noise(values: Sequence[float]) -> Noise:
    """Of the mean of `values`. A lone one is taken as exact."""
    count = len(values)
    if count < 2:
        return Noise(0.0, 1)
    mean = math.fsum(values) / count
    squares = math.fsum((value - mean) ** 2 for value in values)
    return Noise(squares / (count - 1) / count, count - 1)


def block_noise(values: Doubles, lengths: Doubles) -> Noise:
    """Of the mean of a value for each block, weighted by length. It is s²/B for equal blocks."""
    count = len(values)
    weights = lengths / lengths.sum()
    deviations = weights * (values - weights @ values)
    return Noise(float(deviations @ deviations) * count / (count - 1), count - 1)


def combined(noises: Iterable[Noise]) -> tuple[float, float]:
    """The standard error, and Satterthwaite's degrees of freedom."""
    terms = list(noises)
    variance = sum(term.variance for term in terms)
    if not variance:
        return 0.0, math.inf
    freedom = 1 / sum((term.variance / variance) ** 2 / term.freedom for term in terms)
    return math.sqrt(variance), freedom


def margin(noises: Iterable[Noise], level: float = LEVEL) -> float:
    """How far from 0 a difference must be to be detected."""
    from scipy.special import stdtrit  # slow to import

    error, freedom = combined(noises)
    return float(stdtrit(freedom, 1 - level / 2)) * error if error else 0.0


def interval_of(difference: float, noises: Sequence[Noise]) -> Difference:
    """Its 95% interval. With two seed terms alone, this is Welch's test."""
    from scipy.special import stdtr

    error, freedom = combined(noises)
    if not error:
        return Difference(difference, difference, float(difference == 0))
    reach = margin(noises)
    p_value = 2 * float(stdtr(freedom, -abs(difference) / error))
    return Difference(difference - reach, difference + reach, p_value)


def holm(p_values: Sequence[float]) -> list[float]:
    """Each p-value, adjusted for how many there are."""
    count = len(p_values)
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values)[order] * np.arange(count, 0, -1)
    adjusted = np.empty(count)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted.tolist()


SEED_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20, 30, 50, 100)
_FOUR_IN_FIVE = 0.84  # standard deviations that fresh seeds fall short by only one time in five


@dataclass(frozen=True)
class Evidence:
    """In the unit of the ranking's metric."""

    difference: float
    seeds: list[Noise]
    """One for each group that has randomness."""
    text: Noise | None
    """None if a run has no losses by block."""
    seeds_in_text: list[float]
    """For each of `seeds`, how much of the text's variance it causes."""

    @property
    def noises(self) -> list[Noise]:
        return [*self.seeds, self.text] if self.text else self.seeds

    def is_detectable(self, seed_count: float, level: float) -> bool:
        """Whether it would likely be detected with that many seeds, if it is as large as now."""
        seeds = []
        saved = 0.0
        for noise, in_text in zip(self.seeds, self.seeds_in_text, strict=True):
            present = noise.freedom + 1
            count = max(seed_count, present)
            seeds.append(Noise(noise.variance * present / count, int(min(count, 1e6)) - 1))
            saved += in_text * (1 - present / count)
        text = (
            [self.text._replace(variance=max(0, self.text.variance - saved))] if self.text else []
        )
        drift = _FOUR_IN_FIVE * math.sqrt(sum(noise.variance for noise in seeds))
        return abs(self.difference) > margin(seeds + text, level) + drift


def weigh(group: Group, baseline: Group, metric: Metric[float]) -> Evidence:
    ours = group.values(metric.name)
    theirs = baseline.values(metric.name)
    difference = fmean(ours) - fmean(theirs)
    random = [side for side in (group, baseline) if len(side.runs) > 1]
    seeds = [seed_noise(side.values(metric.name)) for side in random]
    lengths = _shared_blocks(group, baseline)
    if lengths is None:
        return Evidence(difference, seeds, None, [0.0] * len(seeds))
    scale = _per_nat(group, metric, lengths)
    losses = {side: scale * _block_losses(side) / lengths for side in (group, baseline)}
    text = block_noise(losses[group].mean(axis=0) - losses[baseline].mean(axis=0), lengths)
    return Evidence(difference, seeds, text, [_in_text(losses[side], lengths) for side in random])


def _shared_blocks(group: Group, baseline: Group) -> Doubles | None:
    """Their lengths in characters, if every run has the same."""
    first, *others = (run.metrics.block_characters for run in (*group.runs, *baseline.runs))
    if not first or len(first) < 2 or any(other != first for other in others):
        return None
    return np.array(first, np.float64)


def _block_losses(group: Group) -> Doubles:
    """[seeds, blocks]"""
    return np.array(group.values(Metrics.block_losses.name))


def _per_nat(group: Group, metric: Metric[float], lengths: Doubles) -> float:
    """How far the metric moves when the loss moves by a nat for each character."""
    if metric is Metrics.bpc:
        return 1 / math.log(2)
    return group.mean(metric.name) * lengths.sum() / group.mean(Metrics.positions.name)


def _in_text(losses: Doubles, lengths: Doubles) -> float:
    count = len(losses)
    residuals = losses - losses.mean(axis=0)
    return sum(block_noise(own, lengths).variance for own in residuals) / (count - 1) / count
