"""The queue and the history, by experiment."""

from dataclasses import dataclass
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from agpt_core.base.printable import format_duration
from agpt_core.runs.notes import RunFilter
from agpt_core.runs.reports.plots import label_of_run
from agpt_core.runs.reports.runs import experiment_seconds_left, run_result, seconds_left
from agpt_core.runs.store.records import Experiment, Run
from agpt_core.text.sources import short_name
from agpt_tui.feed import Snapshot
from agpt_tui.styles import STATE_MARKS, STATUS_STYLES, bar
from agpt_tui.text import fit_labels, one_line
from agpt_tui.widgets.hints import Hint
from agpt_tui.widgets.rows import Rows

_WIDE = 48
_INDENT = 3  # the pin, the state's mark and a gap
_STATUS_WIDTH = 6
_WIDE_STATUS_WIDTH = 11
_TRIAL_STATUS_WIDTH = 14
_TEXTS = {"heldout": "held-out ", "validation": "validation "}


class RunList(Rows):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", show=False),
        Binding("left", "screen.view('left')", show=False),
        Binding("right", "screen.view('right')", show=False),
    ]

    @dataclass
    class Chosen(Message):
        run_id: str

    def __init__(self) -> None:
        super().__init__("runs")
        self.snapshot = Snapshot()
        self.filter_text = ""
        """The filter's text."""
        self.rows: list[str] = []
        """The ids of experiments and runs, which never coincide."""
        self.matching: dict[str, list[Run]] = {}
        self.opened: set[str] = set()
        self.pinned: set[str] = set()
        self.only_pinned = False
        self._hint: Hint | None = None
        self._labels: dict[tuple[str, int, int], dict[str, str]] = {}

    @property
    def current(self) -> str | None:
        return self.rows[self.cursor] if self.rows else None

    @property
    def run(self) -> Run | None:
        return self.snapshot.runs.get(self.current or "")

    @property
    def experiment(self) -> str | None:
        return self.run.experiment if self.run else self.current

    @property
    def targets(self) -> list[Run]:
        """The run under the cursor, or those of its experiment that the filter lets through."""
        return [self.run] if self.run else self.matching.get(self.current or "", [])

    def show(self, snapshot: Snapshot, filter_text: str) -> None:
        current = self.current
        self.snapshot = snapshot
        self.filter_text = filter_text.strip()
        self.matching = dict(reversed(snapshot.by_experiment.items()))
        if self.filter_text or self.only_pinned:
            has_words = RunFilter(filter_text).matches

            def matches(run: Run) -> bool:
                return (not self.only_pinned or run.id in self.pinned) and has_words(run)

            found = {name: list(filter(matches, runs)) for name, runs in self.matching.items()}
            self.matching = {name: runs for name, runs in found.items() if runs}
        self.rows = []
        for name, runs in self.matching.items():
            self.rows.append(name)
            if self._is_open(name):
                self.rows += [run.id for run in runs]
        if current in self.rows:
            self.cursor = self.rows.index(current)
        self.set_count(len(self.rows))
        hint = Hint("enter", "open or fold", "focused.open")
        if self.only_pinned:
            hint = Hint("esc", "leave the marked", "app.go_back")
        if hint != self._hint:
            self._hint = hint
            self.border_subtitle = hint.content

    def _is_open(self, experiment: str) -> bool:
        return bool(self.filter_text) or self.only_pinned or experiment in self.opened

    def go_to(self, target: str) -> None:
        """Unfold an experiment and go to it, or to one of its runs if the filter shows that."""
        run = self.snapshot.runs.get(target)
        experiment = run.experiment if run else target
        self.opened.add(experiment)
        self.show(self.snapshot, self.filter_text)
        self.scroll_to(y=self.rows.index(experiment), animate=False, force=True, immediate=True)
        self.move_to(self.rows.index(target if target in self.rows else experiment))

    def action_open(self) -> None:
        if self.run:
            self.post_message(self.Chosen(self.run.id))
        else:
            self.action_fold()

    def action_fold(self) -> None:
        if experiment := self.experiment:
            self.opened ^= {experiment}
            self.show(self.snapshot, self.filter_text)
            self.move_to(self.rows.index(experiment))

    def on_click(self, event: events.Click) -> None:
        if (row := self.row_under(event)) is not None:
            name = self.rows[row]
            folds = name in self.matching and (row == self.cursor or name not in self.opened)
            self.move_to(row)
            if folds:
                self.action_fold()
            elif self.run and event.chain > 1:
                self.action_open()

    def other_text(self, y: int, width: int) -> Text:
        if self.rows or y or self.snapshot.revision < 0:
            return Text()
        return Text("No run matches. Esc clears." if self.filter_text else "No runs yet.", "dim")

    def row_text(self, row: int, width: int) -> Text:
        name = self.rows[row]
        if name in self.matching:
            left = self._experiment_label(name, width)
            right = _experiment_status(
                self.snapshot.experiments[name], self.snapshot.by_experiment[name]
            )
        else:
            run = self.snapshot.runs[name]
            left = self._run_label(run, width)
            style = "" if run.state == "done" else STATUS_STYLES[run.state]
            right = Text(_status(run, width - left.cell_len - 1, width >= _WIDE), style)
        left.truncate(max(1, width - right.cell_len - 1), overflow="ellipsis", pad=True)
        return Text.assemble(left, " ", right)

    def _experiment_label(self, experiment: str, width: int) -> Text:
        first = self.snapshot.by_experiment[experiment][0]
        fold = "▾" if self._is_open(experiment) else "▸"
        label = Text.assemble(one_line(f"{fold} {first.experiment_name or experiment}", "bold"))
        if width >= _WIDE:
            label.append(one_line(f" on {short_name(first.config.corpus)}", "dim"))
        return label

    def _run_label(self, run: Run, width: int) -> Text:
        pin = "+" if run.id in self.pinned else " "
        words = one_line(run.name or self._fitted_labels(run.experiment, width)[run.id])
        line = Text.assemble(pin, (STATE_MARKS[run.state], STATUS_STYLES[run.state]), " ", words)
        if run.seed is not None and not run.trial and self._seed_width(run.experiment):
            line.append(f" #{run.seed}", "dim")
        return line

    def _seed_width(self, experiment: str) -> int:
        """0 if all runs share one seed."""
        seeds = {run.seed for run in self.snapshot.by_experiment[experiment] if not run.trial} - {
            None
        }
        return max(len(f" #{seed}") for seed in seeds) if len(seeds) > 1 else 0

    def _fitted_labels(self, experiment: str, width: int) -> dict[str, str]:
        runs = self.snapshot.by_experiment[experiment]
        key = experiment, runs[-1].number, width
        if key not in self._labels:
            status = _WIDE_STATUS_WIDTH if width >= _WIDE else _STATUS_WIDTH
            room = width - _INDENT - status - self._seed_width(experiment)
            trials = [run for run in runs if run.trial]
            others = [run for run in runs if not run.trial]
            labels = fit_labels(
                list(map(label_of_run, trials)), width - _INDENT - _TRIAL_STATUS_WIDTH
            )
            labels += fit_labels(list(map(label_of_run, others)), max(room, 6))
            self._labels[key] = dict(zip((run.id for run in trials + others), labels, strict=True))
        return self._labels[key]


def _experiment_status(experiment: Experiment, runs: list[Run]) -> Text:
    if experiment.search and experiment.search_state != "done" and all(run.trial for run in runs):
        is_running = experiment.search_state == "running"
        doing = "trial" if is_running else f"{experiment.search_state} at"
        arms = len(experiment.search.get("keys_by_arm", ())) or 1
        words = f"{doing} {len(runs)}/{arms * experiment.search['trials']}"
        return Text(words, STATUS_STYLES[experiment.search_state or "running"])
    runs = [run for run in runs if not run.trial] or runs
    status = Text(f"{sum(run.state in ('done', 'pruned') for run in runs)}/{len(runs)}")
    if failed := sum(run.state in ("failed", "interrupted") for run in runs):
        status.append(f" ✗{failed}", "red")
    if any(run.state == "running" for run in runs) and (left := experiment_seconds_left(runs)):
        status.append(f" {left / 60:.0f}m left" if left >= 90 else f" {left:.0f}s left", "cyan")
    return status


def _status(run: Run, room: int, is_wide: bool) -> str:
    """The longest status that fits."""
    candidates = _progress(run) if run.state == "running" else result_words(run, is_wide)
    return next((words for words in candidates if len(words) <= room), candidates[-1])


def result_words(run: Run, is_wide: bool) -> list[str]:
    """Ways to give its result, the longest first."""
    if run.waiting_for:
        return [f"waits for {run.waiting_for}", "waits"]
    if run.state != "done":
        return [run.state]
    if run.metrics.ppl is None:
        return [run_result(run, brief=True)]
    metrics = run.metrics
    score = f"{metrics.ppl:.2f}"
    seen = "" if metrics.seen == "unseen" else f" {metrics.seen}"
    in_full = [f"{_TEXTS.get(metrics.protocol or '', '')}ppl {score}{seen}"] if is_wide else []
    if metrics.protocol == "validation":  # never a bare number, beside held-out ones
        return [*in_full, f"val ppl {score}{seen}", f"val {score}"]
    return [*in_full, f"ppl {score}{seen}", f"{score}{seen}", score]


def _progress(run: Run) -> list[str]:
    doing = "stopping" if run.stop_wanted else run.stage
    percent = f"{run.progress:3.0%}"
    with_bar = f"{doing} {bar(run.progress, 8)} {percent}"
    candidates = [with_bar, f"{doing} {percent}", percent]
    if left := seconds_left(run):
        candidates.insert(0, f"{format_duration(left)} left · {with_bar}")
    return candidates
