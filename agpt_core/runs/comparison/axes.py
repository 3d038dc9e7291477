"""What groups can be plotted by: any metric, their time, or a numeric setting that varies."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from agpt_core.base.errors import InputError, suggest
from agpt_core.experiment.metrics import METRICS, Metric, Metrics, Place, default_score
from agpt_core.runs.comparison.groups import Group, Ranking
from agpt_core.runs.comparison.labels import short_setting

_WIDE_RATIO = 8


@dataclass(frozen=True)
class Axis:
    name: str
    """A metric's name, `seconds`, or a setting's key."""
    label: str
    value: Callable[[Group], float | None]
    sign: int = 0
    """1 if lower is better, -1 if higher is, and 0 if neither."""
    is_setting: bool = False

    def values(self, groups: Sequence[Group]) -> list[float]:
        return [value for group in groups if (value := self.value(group)) is not None]

    def can_be_logarithmic(self, groups: Sequence[Group]) -> bool:
        return all(value > 0 for value in self.values(groups))

    def suits_log_scale(self, groups: Sequence[Group]) -> bool:
        values = self.values(groups)
        return bool(values) and min(values) > 0 and max(values) / min(values) >= _WIDE_RATIO


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def _metric_axis(metric: Metric[float]) -> Axis:
    def value(group: Group) -> float | None:
        if metric is Metrics.peak_rss_mb:  # as in the table, without compiling
            return group.cost.peak_mb if group.cost else None
        return _number(group.mean(metric.name))

    return Axis(metric.name, metric.label, value, metric.lower_is_better - metric.higher_is_better)


def _setting_axis(key: str) -> Axis:
    return Axis(key, key, lambda group: _number(group.settings.get(key)), is_setting=True)


def _seconds(group: Group) -> float | None:
    return group.cost.seconds if group.cost else None


def axes_of(ranking: Ranking) -> list[Axis]:
    """The axes with values: swept settings, other settings, the score, time, other metrics."""
    groups = ranking.groups
    swept = (key for group in groups for key in group.first.point)
    keys = dict.fromkeys([*swept, *(key for group in groups for key in group.settings)])
    known = {**ranking.first.metrics.score_metrics(), **METRICS}
    others = [metric for name, metric in known.items() if name != ranking.metric.name]
    axes = [
        *map(_setting_axis, keys),
        _metric_axis(ranking.metric),
        Axis("seconds", "seconds", _seconds, sign=1),
        *(_metric_axis(metric) for metric in others if metric.shown & Place.SWEEP),
        *(_metric_axis(metric) for metric in others if not metric.shown & Place.SWEEP),
    ]
    return [axis for axis in axes if any(axis.value(group) is not None for group in groups)]


def find_axis(ranking: Ranking, name: str) -> Axis:
    axes = {axis.name: axis for axis in axes_of(ranking)}
    if name not in axes:
        raise InputError(f"These runs have no {name} to plot.", suggest(name, axes))
    return axes[name]


def default_axes(ranking: Ranking) -> tuple[Axis, Axis]:
    """The score against the first swept setting, or else against time."""
    axes = axes_of(ranking)
    swept = {key for group in ranking.groups for key in group.first.point}
    x = next((axis for axis in axes if axis.name in swept or axis.name == "seconds"), axes[0])
    y = next((axis for axis in axes if not axis.is_setting and axis is not x), axes[0])
    return x, y


def sweep_lines(groups: Sequence[Group], x: Axis) -> dict[tuple[str, str], list[Group]]:
    """The groups that differ along `x` alone, by their arm and their other settings.

    If `x` is a metric, a line follows the first swept setting.
    """

    def along(group: Group) -> str:
        return x.name if x.is_setting else next(iter(group.first.point), "")

    def key(group: Group) -> tuple[str, str]:
        point = group.first.point.items()
        return group.arm, " ".join(short_setting(k, v) for k, v in point if k != along(group))

    def position(group: Group) -> tuple[tuple[str, str], str]:
        return key(group), repr(group.identity.get(along(group)))

    # Groups at one position differ in something else, such as their code. Their labels say what.
    uses = Counter(map(position, groups))
    ambiguous = {line for (line, _), count in uses.items() if count > 1}
    found: dict[tuple[str, str], list[Group]] = {}
    for group in groups:
        arm, words = key(group)
        if (arm, words) in ambiguous:
            own = short_setting(along(group), group.first.config.settings.get(along(group)))
            words = f"{group.label[len(arm) :]} ".replace(f" {own} ", " ", 1).strip()
        found.setdefault((arm, words), []).append(group)
    for line in found.values():
        line.sort(key=lambda group: x.value(group) or 0)
    return found


def _contenders(groups: Sequence[Group], axis: Axis) -> Sequence[Group]:
    """The groups that a table by this axis would rank together, and could call best."""
    scored = [group.first.metrics for group in groups]
    scores = [score for metrics in scored if (score := metrics.score_metrics().get(axis.name))]
    if not scores:
        return groups
    has_other_tokens = scores[0].is_per_token and not default_score(scored).is_per_token
    if has_other_tokens or len({score.data for score in scores}) > 1:
        return []
    return [group for group in groups if group.first.metrics.seen != "seen"] or groups


def pareto_front(groups: Sequence[Group], x: Axis, y: Axis) -> list[Group]:
    """The groups that no other beats on both axes. If only one axis has a direction, its best."""
    objectives = [axis for axis in (x, y) if axis.sign]
    if not objectives:
        return []
    for axis in objectives:
        groups = _contenders(groups, axis)
    first, last = objectives[0], objectives[-1]
    costs = [
        (first.sign * (first.value(group) or 0), last.sign * (last.value(group) or 0), index)
        for index, group in enumerate(groups)
        if None not in (first.value(group), last.value(group))
    ]
    front = []
    lowest = math.inf
    for _, cost, index in sorted(costs):
        if cost < lowest:
            lowest = cost
            front.append(groups[index])
    return front
