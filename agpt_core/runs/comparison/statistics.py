"""Repeated confidence intervals over seeds and text, statistical power, and Holm's correction.

    variance = s²_A/n_A + s²_B/n_B + s²_d/B

The first two terms are the seeds'. The last is the text's: d is the difference in score on each
of B blocks of the scored data. Seeds disturb d too, so some noise counts twice: it is conservative.

Every added seed is another look at the data, and another chance of a false verdict. So the test is
group sequential, with alpha spending (Lan and DeMets, 1983; Jennison and Turnbull, 1989): each
count of seeds has its own nominal level. Most is spent at the count that was first launched, a
little before it, and the rest after it. How often anyone looked does not matter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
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


# Chosen by simulation, so that looks at every count from 2 to 100 spend about 6% in all.
_PLANNED_LEVEL = 0.04
_RISE = 6  # the power of the share of the planned seeds, before that look
_DECAY = 0.75  # and after it
_LATE_LEVEL_AGAINST_EXACT = 0.006


def _late_level(planned: float) -> float:
    """On few seeds Welch's test spends less than its level, which leaves more for later looks."""
    return 0.005 + 0.025 / planned


def _nominal_level(seeds: Sequence[Noise], planned: Sequence[int], variance: float) -> float:
    """The two-sided level of the look at these seeds. `variance` includes the text's."""
    sides = [(term, term.dof + 1, plan) for term, plan in zip(seeds, planned, strict=True)]
    reached = geometric_mean(min(count / plan, 1) for _, count, plan in sides)
    # Information time, in seeds. No seed lessens the text's noise, so that part stands still.
    added = sum(term.variance * max(count - plan, 0) for term, count, plan in sides) / variance
    first = fmean(planned)
    late = _late_level(first) if len(seeds) > 1 else _LATE_LEVEL_AGAINST_EXACT
    late *= (first / (first + max(added, 1))) ** _DECAY
    return _PLANNED_LEVEL * reached**_RISE * (late / _PLANNED_LEVEL) ** min(added, 1)


class Look(NamedTuple):
    """The t test of a difference at the seeds that there are."""

    error: float
    """The standard error."""
    dof: float
    level: float
    """The nominal level at which all looks together have the level `ALPHA`."""

    @classmethod
    def at(cls, seeds: Sequence[Noise], text: Noise | None, planned: Sequence[int]) -> "Look":
        """`seeds` and `planned` have one entry for each random group. Two alone give Welch's."""
        text = text or Noise(0.0, 1)
        of_seeds = sum(term.variance for term in seeds)
        variance = of_seeds + text.variance
        if not variance:
            return cls(0.0, math.inf, ALPHA)
        if not seeds:  # there is no second look
            return cls(math.sqrt(variance), text.dof, ALPHA)
        # Satterthwaite's formula would trust a few seeds that agree by chance, once the text's term
        # outweighs them. So the two are weighted by their variance, after Cochran and Cox (1950).
        # One group's seeds agree by chance more often than two groups', and get more weight.
        weight = (of_seeds / variance) ** (len(seeds) / 2)
        welch = sum((term.variance / (of_seeds or 1)) ** 2 / term.dof for term in seeds)
        # Welch's test is too bold if one group has few seeds, and the other many.
        welch = max(welch, 1 / (len(seeds) * min(term.dof for term in seeds)))
        dof = 1 / (weight * welch + (1 - weight) / text.dof)
        return cls(math.sqrt(variance), dof, _nominal_level(seeds, planned, variance))

    def margin(self, alpha: float = ALPHA) -> float:
        """The smallest difference that is significant, at the level `alpha` over all looks."""
        from scipy.special import stdtrit  # slow to import

        return -float(stdtrit(self.dof, self.level * alpha / ALPHA / 2)) * self.error

    def test(self, difference: float) -> Difference:
        """The 95% interval and the p-value, which is under `ALPHA` if that leaves out 0."""
        from scipy.special import stdtr

        if not self.error:
            return Difference(difference, difference, float(difference == 0))
        half_width = self.margin()
        nominal = 2 * float(stdtr(self.dof, -abs(difference) / self.error))
        p_value = min(1.0, nominal * ALPHA / self.level)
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
ENDLESS_SEEDS = 10**6
_PILOT_CONFIDENCE = 0.65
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
    planned: list[int]
    """For each of `seeds`, how many there were to be at the first look."""

    @property
    def look(self) -> Look:
        return Look.at(self.seeds, self.text, self.planned)

    def is_detectable(self, seed_count: int, alpha: float) -> bool:
        """Whether that many seeds give 80% power, if the true difference is the observed one."""
        from scipy.special import chdtri

        # A few seeds show their variance only roughly, and the ones that look promising understate
        # it. So plan on an upper confidence limit, as for a pilot study (Browne, 1995).
        dof = sum(noise.dof for noise in self.seeds) or 1
        caution = dof / float(chdtri(dof, _PILOT_CONFIDENCE))
        seeds = []
        saved = 0.0
        for noise, in_text in zip(self.seeds, self.seeds_in_text, strict=True):
            present = noise.dof + 1
            count = max(seed_count, present)
            seeds.append(Noise(caution * noise.variance * present / count, count - 1))
            saved += in_text * (1 - present / count)
        text = self.text and self.text._replace(variance=max(0, self.text.variance - saved))
        power_margin = _Z_POWER * math.sqrt(sum(noise.variance for noise in seeds))
        return (
            abs(self.difference) > Look.at(seeds, text, self.planned).margin(alpha) + power_margin
        )


def seed_share_of_block_noise(values: Doubles, lengths: Doubles) -> float:
    """How much of the blocks' variance the seeds cause. `values` is [seeds, blocks]."""
    count = len(values)
    residuals = values - values.mean(axis=0)
    weights = lengths / lengths.sum()
    return sum(_block_noise(own, weights).variance for own in residuals) / (count - 1) / count
