"""Users' text and tables' cells as `Text`, which nothing reads as markup, fitted to a width."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from agpt_core.base.errors import AgptError
from agpt_core.base.printable import format_cell, printable
from agpt_core.base.tables import Cell, Shown
from agpt_core.runs.comparison.groups import Group
from agpt_core.runs.comparison.labels import short_setting, short_value
from agpt_core.runs.store.records import Run
from agpt_tui.styles import STATUS_STYLES


def literal(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def one_line(text: str, style: str = "") -> Text:
    return Text(printable(text, one_line=True), style, no_wrap=True, overflow="ellipsis")


def cell_text(cell: Cell, *, brief: bool = False) -> Text:
    status = cell.status if isinstance(cell, Shown) else None
    text = printable(format_cell(cell, brief=brief), one_line=True)
    return Text(text, STATUS_STYLES.get(status or "", ""))


def error_words(error: Exception) -> str:
    """Our own errors explain themselves. Any other is named."""
    return str(error) if isinstance(error, AgptError) else f"{type(error).__name__}: {error}"


_SHORTEST_ARM = 4


class Label(NamedTuple):
    arm: str
    settings: str
    """As in "lr=0.01 depth=8"."""
    values: str
    """The same, without the keys."""


def label_of_run(run: Run) -> Label:
    settings = " ".join(short_setting(key, value) for key, value in run.point.items())
    arm = f"{run.trial})" if run.trial else run.arm
    return Label(arm, settings, " ".join(map(short_value, run.point.values())))


def label_of_group(group: Group) -> Label:
    after_arm = len(group.arm) + 1
    return Label(group.arm, group.label[after_arm:], group.brief_label[after_arm:])


def fit_labels(labels: Sequence[Label], width: int) -> list[str]:
    """What goes first is an arm that all share, then the keys, then the middle of the words."""
    arms = [printable(label.arm, one_line=True) for label in labels]
    settings = [printable(label.settings, one_line=True) for label in labels]
    values = [printable(label.values, one_line=True) for label in labels]
    if len(set(arms)) == 1 and all(values):
        wordings = [settings, values]
        last_resort = _shortened(values, width)
    else:
        wordings = [_joined(arms, settings), _joined(arms, values)]
        room = max(_SHORTEST_ARM, width - _widest(values) - any(values))
        last_resort = _shortened(_joined(_shortened(arms, room), values), width)
    return next((words for words in wordings if _widest(words) <= width), last_resort)


def names_apart(runs: Sequence[Run], width: int) -> list[str]:
    """Short names for a few runs: their own, or their labels, or else their ids."""
    given = [run.name or (f"trial {run.trial}" if run.trial else "") for run in runs]
    labels = [Label(n, "", "") if n else label_of_run(r) for n, r in zip(given, runs, strict=True)]
    names = fit_labels(labels, width)
    return names if len(set(names)) == len(runs) else [run.id for run in runs]


def _joined(firsts: Sequence[str], seconds: Sequence[str]) -> list[str]:
    return [f"{first} {second}".rstrip() for first, second in zip(firsts, seconds, strict=True)]


def _widest(words: Sequence[str]) -> int:
    return max(map(cell_len, words), default=0)


def _shortened(words: Sequence[str], width: int) -> list[str]:
    """Each loses its end, or else its middle or its start, whichever leaves most of them apart."""
    if _widest(words) <= width:
        return list(words)
    shared = len(os.path.commonprefix(words))  # noqa: RUF071 (these are no paths)
    ways = [
        [_cut(word, width, kept_end=0) for word in words],
        [_cut(word, width, kept_end=width // 2) for word in words],
        [_cut(f"…{word[shared:]}", width, kept_end=0) for word in words],
        [_cut(word, width, kept_end=width - 1) for word in words],
    ]
    return max(ways, key=lambda way: len(set(way)))


def _cut(word: str, width: int, kept_end: int) -> str:
    if cell_len(word) <= width:
        return word
    end = set_cell_size(word[::-1], kept_end).rstrip()[::-1]
    start = set_cell_size(word, max(0, width - kept_end - 1)).rstrip()
    return f"{start}…{end}"
