"""Confidence intervals over seeds and text, statistical power, and Holm's correction.

    variance = s²_A/n_A + s²_B/n_B + s²_d/B

The first two terms are the seeds'. The last is the text's: d is the difference in score on each
of B blocks of the scored data. Seeds disturb d too, so some noise counts twice: it is conservative.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Doubles

ALPHA = 0.05


class Noise(NamedTuple):
    """One term of a difference's variance."""

    variance: float
    dof: int
    """Degrees of freedom."""


class Difference(NamedTuple):
    low: float
    high: float
    p_value: float


def seed_noise(values: Sequence[float]) -> Noise:
    """The variance of the mean of `values`. A single value is taken as exact."""
    count = len(values)
    if count < 2:
        return Noise(0.0, 1)
    mean = math.fsum(values) / count
    squares = math.fsum((value - mean) ** 2 for value in values)
    return Noise(squares / (count - 1) / count, count - 1)


def block_noise(values: Doubles, lengths: Doubles) -> Noise:
    """The variance of the weighted mean of one value per block. It is s²/B for equal blocks."""
    return _block_noise(values, lengths / lengths.sum())


def _block_noise(values: Doubles, weights: Doubles) -> Noise:
    count = len(values)
    deviations = weights * (values - weights @ values)
    return Noise(float(deviations @ deviations) * count / (count - 1), count - 1)


def combined(noises: Iterable[Noise]) -> tuple[float, float]:
    """The standard error, and Satterthwaite's degrees of freedom."""
    terms = list(noises)
    variance = sum(term.variance for term in terms)
    if not variance:
        return 0.0, math.inf
    dof = 1 / sum((term.variance / variance) ** 2 / term.dof for term in terms)
    return math.sqrt(variance), dof


def margin(noises: Iterable[Noise], alpha: float = ALPHA) -> float:
    """The half-width of the t interval: the smallest difference that is significant."""
    from scipy.special import stdtrit  # slow to import

    error, dof = combined(noises)
    return float(stdtrit(dof, 1 - alpha / 2)) * error if error else 0.0


def interval_of(difference: float, noises: Sequence[Noise]) -> Difference:
    """The 95% interval and p-value. With two seed terms alone, this is Welch's test."""
    from scipy.special import stdtr

    error, dof = combined(noises)
    if not error:
        return Difference(difference, difference, float(difference == 0))
    half_width = margin(noises)
    p_value = 2 * float(stdtr(dof, -abs(difference) / error))
    return Difference(difference - half_width, difference + half_width, p_value)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm-Bonferroni adjusted p-values, in the order given."""
    count = len(p_values)
    order = np.argsort(p_values, kind="stable")
    scaled = np.asarray(p_values)[order] * np.arange(count, 0, -1)
    adjusted = np.empty(count)
    adjusted[order] = np.minimum(np.maximum.accumulate(scaled), 1)
    return adjusted.tolist()


SEED_COUNTS = (3, 4, 5, 6, 8, 10, 12, 15, 20, 30, 50, 100)
_Z_POWER = 0.84  # the normal quantile for 80% power


@dataclass(frozen=True)
class Evidence:
    """A difference of two groups' means and its variance terms, in the score's own unit."""

    difference: float
    seeds: list[Noise]
    """One for each group that has randomness."""
    text: Noise | None
    """None if a run has no values by block."""
    seeds_in_text: list[float]
    """For each of `seeds`, how much of the text's variance it causes."""

    @property
    def noises(self) -> list[Noise]:
        return [*self.seeds, self.text] if self.text else self.seeds

    def is_detectable(self, seed_count: float, alpha: float) -> bool:
        """Whether that many seeds give 80% power, if the true difference is the observed one."""
        seeds = []
        saved = 0.0
        for noise, in_text in zip(self.seeds, self.seeds_in_text, strict=True):
            present = noise.dof + 1
            count = max(seed_count, present)
            seeds.append(Noise(noise.variance * present / count, int(min(count, 1e6)) - 1))
            saved += in_text * (1 - present / count)
        text = (
            [self.text._replace(variance=max(0, self.text.variance - saved))] if self.text else []
        )
        power_margin = _Z_POWER * math.sqrt(sum(noise.variance for noise in seeds))
        return abs(self.difference) > margin(seeds + text, alpha) + power_margin


def seed_share_of_block_noise(values: Doubles, lengths: Doubles) -> float:
    """How much of the blocks' variance the seeds cause. `values` is [seeds, blocks]."""
    count = len(values)
    residuals = values - values.mean(axis=0)
    weights = lengths / lengths.sum()
    return sum(_block_noise(own, weights).variance for own in residuals) / (count - 1) / count
