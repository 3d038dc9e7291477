"""The Monitor's view of a build or sample run: its stages, then the trie's profile or the text."""

import textwrap
from dataclasses import replace
from pathlib import Path

from rich.cells import chop_cells
from rich.text import Text

from agpt_core.base.printable import format_duration, printable
from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.runs.curves import CurveCache
from agpt_core.runs.reports.plots import (
    CurveView,
    Plot,
    Scene,
    curve_names,
    curve_plot,
    profile_plot,
)
from agpt_core.runs.store.records import Run
from agpt_core.text.sources import short_name
from agpt_tui.charts.canvas import Picture, draw, hint
from agpt_tui.styles import STATE_MARKS, STATUS_STYLES, bar
from agpt_tui.text import one_line

_STAGES = {"build": ("corpus", "build"), "sample": ("corpus", "build", "sample")}


def has_output(run: Run | None) -> bool:
    """Whether it stops before training, so that its result is a trie or a text."""
    return run is not None and run.config.until in _STAGES


def output_path(run: Run, home: Path) -> Path | None:
    """A finished run's text, or its trie's folder in the cache, if that is still there."""
    if run.config.until == "sample":
        paths = [run.folder / SAMPLE_FILE]
    else:
        paths = [home / "cache" / name for name in run.cache if name.startswith("trie-")]
    return next((path for path in paths if run.state == "done" and path.exists()), None)


def draw_output(
    cache: CurveCache, scene: Scene, run: Run, dark: bool, width: int, height: int
) -> Picture:
    above = [_stages(run), _progress(run, width)]
    height -= len(above)
    if run.tables:
        body = draw(_profile(run), dark, width, height)
    elif run.sample:
        body = _text(run, width, height)
    elif names := sorted(curve_names(cache, scene)):  # a router that trains, as the bridge does
        body = draw(
            curve_plot(cache, scene, names[:1], CurveView(), 2 * width), dark, width, height
        )
    else:
        is_sample = run.config.until == "sample"
        waiting = "The text appears as it is sampled." if is_sample else "The profile appears next."
        body = hint(waiting if run.is_active else "There is nothing to draw.", width, height)
    title = body.title or f"{run.config.until.title()} of {short_name(run.config.corpus)}"
    return Picture([*above, *body.lines], title=title)


def _stages(run: Run) -> Text:
    line = Text()
    for stage in _STAGES[run.config.until]:
        state = run.state if stage == run.stage else "done" if stage in run.seconds else "queued"
        took = f" {format_duration(run.seconds[stage])}" if stage in run.seconds else ""
        line.append(STATE_MARKS[state], STATUS_STYLES[state]).append(f" {stage}{took} ")
    return line


def _progress(run: Run, width: int) -> Text:
    metrics = run.metrics
    made = ""
    if metrics.tokens is not None:
        made = f"{metrics.tokens:,} tokens"
    elif metrics.radix_count is not None:
        made = f"{metrics.radix_count:,} nodes"
    if run.state == "running":
        doing = run.note or made or run.stage or ""
        return one_line(f"{bar(run.progress, width // 3)} {run.progress:3.0%} {doing}", "cyan")
    words = made if run.state == "done" else run.error or run.state
    return one_line(words, "dim" if run.state == "done" else STATUS_STYLES[run.state])


def _profile(run: Run) -> Plot:
    table = run.tables[0]
    column = dict(zip(table["columns"], zip(*table["rows"], strict=True), strict=True))
    d_star = run.metrics.d_star
    plot = profile_plot(column["nodes"], column["entropy"], column["branching %"], d_star)
    return replace(plot, title=f"{plot.title}, {short_name(run.config.corpus)}")


def _text(run: Run, width: int, height: int) -> Picture:
    """The file's start once it is written, and until then the latest text."""
    text, path = run.sample, run.folder / SAMPLE_FILE
    if run.state == "done" and path.is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(width * height)
    lines = [
        Text(piece)
        for line in printable(text.expandtabs()).split("\n")
        for piece in _wrapped(line, width)
    ]
    part = "its start" if run.state == "done" else "the latest"
    title = f"Sampled from {short_name(run.config.corpus)}: {part}"
    return Picture(lines[:height] if run.state == "done" else lines[-height:], title=title)


def _wrapped(line: str, width: int) -> list[str]:
    """At spaces, and again where wide characters would overflow."""
    return [cut for piece in textwrap.wrap(line, width) for cut in chop_cells(piece, width)] or [""]
