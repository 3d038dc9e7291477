"""Users' text and tables' cells as `Text`, which nothing reads as markup, fitted to a width."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from agpt_core.base.errors import AgptError
from agpt_core.base.printable import format_cell, printable
from agpt_core.base.tables import Cell, Shown
from agpt_core.runs.store.records import Run
from agpt_tui.styles import PATCH_STYLES, STATUS_STYLES

if TYPE_CHECKING:  # it imports numpy and pydantic, which the TUI's first frame must not wait for
    from agpt_core.runs.reports.plots import Label


def literal(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def one_line(text: str, style: str = "") -> Text:
    return Text(printable(text, one_line=True), style, no_wrap=True, overflow="ellipsis")


def path_end(path: str, width: int) -> str:
    """A path that is too long loses its start, since its end names the file."""
    return path if cell_len(path) <= width else _truncate(path, width, kept_end=max(1, width - 1))


def option_text(name: str, meaning: str) -> Text:
    """An entry in a list to pick from."""
    return one_line(name.ljust(15)).append(" ").append(one_line(meaning, "dim"))


def patch_text(patch: str) -> Text:
    """A unified diff, in colour."""
    lines = patch.expandtabs().splitlines()
    return Text("\n").join(literal(line, PATCH_STYLES.get(line[:1], "")) for line in lines)


def cell_text(cell: Cell, *, brief: bool = False) -> Text:
    status = cell.status if isinstance(cell, Shown) else None
    text = printable(format_cell(cell, brief=brief), one_line=True)
    return Text(text, STATUS_STYLES.get(status or "", ""))


def error_words(error: Exception) -> str:
    """An `AgptError`'s message. Any other error also gets its type's name."""
    return str(error) if isinstance(error, AgptError) else f"{type(error).__name__}: {error}"


_SHORTEST_ARM = 4


def fit_labels(labels: Sequence["Label"], width: int) -> list[str]:
    """Shorten labels to `width`: drop an arm that all share, then the keys, then characters."""
    arms = [printable(label.arm, one_line=True) for label in labels]
    settings = [printable(label.settings, one_line=True) for label in labels]
    values = [printable(label.values, one_line=True) for label in labels]
    if len(set(arms)) == 1 and all(values):
        candidates = [settings, values]
        last_resort = _truncate_all(values, width)
    else:
        candidates = [_joined(arms, settings), _joined(arms, values)]
        room = max(_SHORTEST_ARM, width - _widest(values) - any(values))
        last_resort = _truncate_all(_joined(_truncate_all(arms, room), values), width)
    return next((words for words in candidates if _widest(words) <= width), last_resort)


def names_apart(runs: Sequence[Run], width: int) -> list[str]:
    """Short names for a few runs: their own, or their labels, or else their ids."""
    from agpt_core.runs.reports.plots import Label, label_of_run

    given = [run.name or (f"trial {run.trial}" if run.trial else "") for run in runs]
    labels = [Label(n, "", "") if n else label_of_run(r) for n, r in zip(given, runs, strict=True)]
    names = fit_labels(labels, width)
    return names if len(set(names)) == len(runs) else [run.id for run in runs]


def _joined(firsts: Sequence[str], seconds: Sequence[str]) -> list[str]:
    return [f"{first} {second}".rstrip() for first, second in zip(firsts, seconds, strict=True)]


def _widest(words: Sequence[str]) -> int:
    return max(map(cell_len, words), default=0)


def _truncate_all(words: Sequence[str], width: int) -> list[str]:
    """Truncate at the end, the middle or the start, whichever keeps most of them distinct."""
    if _widest(words) <= width:
        return list(words)
    shared = len(os.path.commonprefix(words))  # noqa: RUF071 (these are no paths)
    candidates = [
        [_truncate(word, width, kept_end=0) for word in words],
        [_truncate(word, width, kept_end=width // 2) for word in words],
        [_truncate(f"…{word[shared:]}", width, kept_end=0) for word in words],
        [_truncate(word, width, kept_end=width - 1) for word in words],
    ]
    return max(candidates, key=lambda candidate: len(set(candidate)))


def _truncate(word: str, width: int, kept_end: int) -> str:
    if cell_len(word) <= width:
        return word
    end = set_cell_size(word[::-1], kept_end).rstrip()[::-1]
    start = set_cell_size(word, max(0, width - kept_end - 1)).rstrip()
    return f"{start}…{end}"
