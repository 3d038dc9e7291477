"""Progress on stderr, for downloads, corpus preparation and runs.

A terminal gets live bars. A file or a pipe gets plain lines, a few seconds apart.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from rich.console import Group
from rich.live import Live
from rich.text import Text

from agpt_core.base.machine import usable_cores
from agpt_core.base.paths import home_dir
from agpt_core.base.printable import format_duration, printable
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.workspaces import CachingWorkspace
from agpt_core.runs.comparison.labels import run_label
from agpt_core.runs.reports.runs import experiment_seconds_left, run_activity, run_result
from agpt_core.runs.store.records import Run
from agpt_tui.cli.output import console, say
from agpt_tui.styles import STATE_MARKS, STATUS_STYLES, bar

_QUIET_SECONDS = 0.5
_PREPARING_INTERVAL = 5
_PLAIN_INTERVAL = 10
_MAX_LIVE_LINES = 16


class _ProgressWorkspace(CachingWorkspace):
    """Shows the progress of any step that takes more than half a second."""

    def __init__(self, home: Path) -> None:
        super().__init__(Cache(home), usable_cores())
        self.live = Live(console=console(stderr=True), transient=True)
        self.started_at = time.monotonic()
        self.printed_at = self.started_at

    def progress(self, fraction: float, note: str = "") -> None:
        now = time.monotonic()
        if now - self.started_at < _QUIET_SECONDS:
            return
        if sys.stderr.isatty():
            self.live.update(Text(f"{note.capitalize()} {bar(fraction, 30)} {fraction:4.0%}"))
            self.live.start()
        elif now - self.printed_at > _PREPARING_INTERVAL:
            say(f"{note.capitalize()}: {fraction:.0%}")
            self.printed_at = now


@contextmanager
def preparing(home: Path | None = None) -> Iterator[CachingWorkspace]:
    """A workspace that shows its progress, and fills the cache that runs will read."""
    workspace = _ProgressWorkspace(home or home_dir())
    try:
        yield workspace
    finally:
        workspace.live.stop()


@contextmanager
def progress_line(label: str) -> Iterator[Callable[[float], None]]:
    """Yields a callback that takes the fraction done."""
    if not sys.stderr.isatty():
        say(label)
        yield lambda _: None
        return
    with Live(Text(label), console=console(stderr=True), transient=True) as live:
        yield lambda done: live.update(Text(f"{label} {bar(done, 30)} {done:4.0%}"))


@contextmanager
def showing_progress(runs: Sequence[Run]) -> Iterator[Callable[[list[Run]], None]]:
    """Yields a callback that takes the runs' current records."""
    if not sys.stderr.isatty():
        yield _PlainLines(runs).show
        return
    with Live(console=console(stderr=True), transient=True, auto_refresh=False) as live:
        yield _LiveLines(runs, live).show


class _Printed(NamedTuple):
    state: str = "queued"
    stage: str | None = None
    when: float = 0.0


class _PlainLines:
    """Prints a line when a run changes stage, and every ten seconds while it is active."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.printed = {run.id: _Printed(run.state, run.stage) for run in runs}

    def show(self, runs: list[Run]) -> None:
        now = time.monotonic()
        for run in runs:
            printed = self.printed.get(run.id, _Printed())
            has_changed = (run.state, run.stage) != (printed.state, printed.stage)
            is_ongoing = run.state == "running" or run.waiting_for
            if has_changed or (is_ongoing and now - printed.when > _PLAIN_INTERVAL):
                self.printed[run.id] = _Printed(run.state, run.stage, now)
                console(stderr=True).print(_line(run), soft_wrap=True)


class _LiveLines:
    """Prints a permanent line for each finished run, above a live bar for each running one."""

    def __init__(self, runs: Sequence[Run], live: Live) -> None:
        self.live = live
        self.ended = {run.id for run in runs if not run.is_active}

    def show(self, runs: list[Run]) -> None:
        for run in runs:
            if run.is_active:
                self.ended.discard(run.id)  # a search restarts an interrupted run
            elif run.id not in self.ended:
                self.ended.add(run.id)
                self.live.console.print(_line(run), soft_wrap=True)
        active = [run for run in runs if run.is_active]
        shown = [run for run in active if run.state == "running"] or active[:1]
        lines = [_line(run, with_bar=True) for run in shown[:_MAX_LIVE_LINES]]
        if len(runs) > 1 and active:
            lines.append(Text(_summary(runs), "dim"))
        self.live.update(Group(*lines), refresh=True)


def _summary(runs: Sequence[Run]) -> str:
    ended = sum(not run.is_active for run in runs)
    if all(run.trial for run in runs):  # more are to come, so no time left is known
        return f"{ended} trials ended"
    left = experiment_seconds_left(runs)
    estimate = f", about {format_duration(left)} left" if left else ""
    return f"{ended} of {len(runs)} runs ended{estimate}"


def _line(run: Run, *, with_bar: bool = False) -> Text:
    if run.state == "running":
        drawn = f" {bar(run.progress, 16)}" if with_bar else ""
        speed = f"{run.metrics.ms_per_step:.1f} ms/step" if run.metrics.ms_per_step else ""
        status = f"{run.stage:7}{drawn} {run.progress:4.0%} {run.note or speed}"
    else:
        status = f"{run.state} {run.error or run_activity(run) or run_result(run)}"
    line = f"{STATE_MARKS[run.state]} {run.id} {run_label(run)}: {status}".rstrip()
    style = STATUS_STYLES[run.state]
    return Text(printable(line, one_line=True), style, no_wrap=run.is_active, overflow="ellipsis")
