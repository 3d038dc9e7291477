"""Each group's score, and its interval on a scale of percent from the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from agpt_core.runs.comparison.groups import Group, Ranking
from agpt_tui.charts.canvas import Picture
from agpt_tui.charts.palette import GroupKey, Look, group_key
from agpt_tui.styles import BEST_MARK, STATUS_STYLES
from agpt_tui.text import fit_labels, label_of_group

_SCORE_WIDTH = 8  # with the best one's mark
_VERDICT_WIDTH = 26
_NARROWEST_WITH_VERDICTS = 90
_NARROWEST_SCALE = 9


@dataclass(frozen=True)
class _Scale:
    low: float
    high: float
    columns: int

    def place(self, percent: float) -> int:
        return round((percent - self.low) / (self.high - self.low) * (self.columns - 1))


def interval_picture(
    ranking: Ranking,
    looks: dict[GroupKey, Look],
    width: int,
    height: int,
    focus: Group | None = None,
) -> Picture:
    """If the groups do not all fit, the best one and `focus` are among those that show."""
    best = ranking.best
    verdicts = _VERDICT_WIDTH if width >= _NARROWEST_WITH_VERDICTS else 0
    room = width - 2 - _SCORE_WIDTH - verdicts
    all_labels = list(map(label_of_group, ranking.groups))
    fitted = fit_labels(all_labels, max(room // 2, min(24, room)))
    labels = dict(zip(ranking.groups, fitted, strict=True))
    label_width = max(map(cell_len, fitted))
    scale = _scale(ranking.groups, room - label_width - 1)
    shown = _those_that_fit(ranking, height - 1, best, focus)
    if len(ranking.groups) == height and not scale:
        shown = ranking.groups
    lines = []
    for group in shown:
        colour, mark = looks[group_key(group.first)]
        words = set_cell_size(labels[group], label_width)
        score = ranking.metric.text(group.mean(ranking.metric.name))
        star = BEST_MARK if group is best and len(ranking.groups) > 1 else " "
        line = Text.assemble((f"{mark} ", colour), words, score.rjust(_SCORE_WIDTH - 1), star)
        if group is best:
            line.stylize("bold", 2)
        if scale:
            line.append(" ").append(_interval(group, scale, Look(colour, mark)))
        if verdicts and group.verdict:
            line.append(f"  {group.verdict}", STATUS_STYLES.get(group.verdict, ""))
        lines.append(line)
    hidden = len(ranking.groups) - len(shown)
    start = label_width + 3 + _SCORE_WIDTH
    footer = (f"+{hidden:,} more" if hidden else "").ljust(start) + _scale_ends(scale)
    if verdicts and any(group.published_delta is not None for group in shown):
        footer += "  P: published"
    return Picture([*lines, Text(footer, "dim")])


def _those_that_fit(
    ranking: Ranking, rows: int, best: Group | None, focus: Group | None
) -> list[Group]:
    """The baseline next, and then by score. They keep their order."""

    def urgency(group: Group) -> tuple[bool, bool, bool, float]:
        is_lone_baseline = group.is_baseline and baselines == 1
        score = group.mean(ranking.metric.name)
        return group is not best, group is not focus, not is_lone_baseline, score

    baselines = sum(group.is_baseline for group in ranking.groups)
    kept = set(sorted(ranking.groups, key=urgency)[: max(1, rows)])
    return [group for group in ranking.groups if group in kept]


def _scale(groups: Sequence[Group], columns: int) -> _Scale | None:
    """None if it would be too narrow to read, or if nothing differs."""
    percents = [0.0]
    for group in groups:
        own = (*(group.interval or ()), group.delta, group.published_delta)
        percents += [percent for percent in own if percent is not None]
    if columns < _NARROWEST_SCALE or min(percents) == max(percents):
        return None
    return _Scale(min(percents), max(percents), columns)


def _interval(group: Group, scale: _Scale, look: Look) -> Text:
    cells = [(" ", "")] * scale.columns
    cells[scale.place(0)] = "┊", "dim"
    if group.interval:
        start, stop = map(scale.place, group.interval)
        cells[start : stop + 1] = [("─", look.colour)] * (stop + 1 - start)
        cells[start] = "├", look.colour
        cells[stop] = "┤", look.colour
    if group.is_baseline or group.delta is not None:
        cells[scale.place(group.delta or 0)] = look.mark, look.colour
    if group.published_delta is not None:
        cells[scale.place(group.published_delta)] = "P", "bold"
    return Text.assemble(*cells)


def _scale_ends(scale: _Scale | None) -> str:
    if not scale:
        return ""
    low = _percent(scale.low)
    high = _percent(scale.high)
    if len(low) + len(high) >= scale.columns:
        return ""
    zero = scale.place(0)
    if len(low) < zero < scale.columns - len(high) - 1:
        low = low.ljust(zero) + "0"
    return low + high.rjust(scale.columns - len(low))


def _percent(value: float) -> str:
    if not value:
        return "0"
    return f"{value:+.1f}%" if abs(value) < 10 else f"{value:+.0f}%"
