"""A run's page: all that is known of it, and one key for each thing to do next."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table as Grid
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.style import Style
from textual.widget import Widget
from textual.widgets import Static

from agpt_core.base.errors import InputError
from agpt_core.base.printable import counted, format_duration
from agpt_core.base.tables import Table
from agpt_core.experiment.metrics import LOSSES, ItemMetric, Metrics
from agpt_core.experiment.settings import format_value
from agpt_core.runs.comparison import compare, preset_baseline, searched_metric
from agpt_core.runs.comparison.history import Try
from agpt_core.runs.comparison.labels import short_code, short_plugin, short_value
from agpt_core.runs.curves import CurveCache
from agpt_core.runs.reports.comparisons import paradigm_table, row_name, signed
from agpt_core.runs.reports.diff import Diff, FileChange, code_changes, diff, ran_other_code
from agpt_core.runs.reports.plots import Plot
from agpt_core.runs.reports.runs import (
    PROTOCOL_NAMES,
    run_activity,
    run_facts,
    run_name,
    run_resources,
    run_result,
)
from agpt_core.runs.store.records import Run
from agpt_tui.background import Background
from agpt_tui.charts.losses import CHANGES
from agpt_tui.charts.output import has_output
from agpt_tui.feed import Snapshot
from agpt_tui.screens import run_actions
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.styles import STATE_MARKS, STATUS_STYLES
from agpt_tui.text import cell_text, error_words, literal, one_line, patch_text
from agpt_tui.widgets.hints import set_title
from agpt_tui.widgets.monitor import LossChart, SceneBuilder

_LOG_LINES = 300
_COSTS = (Metrics.parameters, Metrics.steps, Metrics.ms_per_step, Metrics.flops)
_CHART_KEYS = (
    ("v", "losses", "Show the held-out loss, the training loss or both"),
    ("a", "difference", "Show the difference from the baseline"),
    ("d", "other_curve", "Show the gradient norm, the learning rate or a plugin's curve"),
    ("x", "x_axis", "Put steps, tokens or seconds on x"),
    ("y", "log_y", "Make y logarithmic"),
)


@dataclass(frozen=True)
class _Subject:
    run: Run
    baseline: Run | None
    changes: Diff | None
    has_other_code: bool
    verdict: Text


def _subject(snapshot: Snapshot, run: Run) -> _Subject:
    baseline = snapshot.baseline_of(run)
    changes = diff([baseline], [run]) if baseline else None
    has_other_code = ran_other_code(baseline, run) if baseline else False
    return _Subject(run, baseline, changes, has_other_code, _verdict(snapshot, run))


def _verdict(snapshot: Snapshot, run: Run) -> Text:
    """That of its row, as Compare or the history has it. One run alone gets none."""
    experiment = snapshot.experiments[run.experiment]
    if run.trial:
        return Text("A trial has one seed, on the validation slice, so it gets no verdict.")
    if (tried := Try.of_run(experiment, run)) and (decision := tried.decision):
        word = Text(f"{decision}. ", STATUS_STYLES.get(decision, ""))
        return Text.assemble(word, literal(tried.reason))
    siblings = [one for one in snapshot.by_experiment[run.experiment] if not one.trial]
    baseline = preset_baseline(snapshot.experiments.get, siblings)
    for ranking in compare(siblings, baseline, metric=searched_metric([experiment])).rankings:
        for row in ranking.groups:
            if row.against and run.id in {one.id for one in (*row.runs, *row.twins)}:
                metric = ranking.metric
                words = "only one saw the text, so no difference is given"
                if row.delta is not None:
                    words = f"{metric.label} {signed(row.delta)} {metric.delta_unit}"
                    words = words.replace(" %", "%")
                if row.interval:
                    words += f" ({' to '.join(map(signed, row.interval))})"
                seeds = "" if row.is_exact else f", {counted(len(row.runs), 'seed')}"
                verdict = Text(row.verdict_text, STATUS_STYLES.get(row.verdict or "", ""))
                against = f" against {row_name(row.against, ranking)}"
                return Text.assemble(verdict, literal(f": {words}{against}{seeds}"))
    return Text()


def _heading(run: Run, label: str) -> Text:
    seed = "" if run.seed is None else f"seed {run.seed}"
    parts = run.id, run_name(run), label, seed
    state = f"{run.stage} {run.progress:.0%}" if run.state == "running" else run.state
    mark = Text(f"{STATE_MARKS[run.state]} {state}  ", STATUS_STYLES[run.state])
    return Text.assemble(mark, one_line(" · ".join(filter(None, parts)), "bold"))


def _grid(facts: Mapping[str, str], *, figures: bool = False) -> Grid:
    grid = Grid.grid(padding=(0, 1 if figures else 2), expand=figures)
    grid.add_column(style="dim", overflow="fold")
    grid.add_column(justify="right" if figures else "left", overflow="fold", no_wrap=figures)
    for name, fact in facts.items():
        grid.add_row(literal(name), literal(fact))
    return grid


def _table(table: Table) -> RenderableType:
    grid = Grid(box=None, pad_edge=False)
    for heading in table["columns"]:
        grid.add_column(one_line(heading))
    for row in table["rows"]:
        grid.add_row(*map(cell_text, row))
    return Group(Text(), literal(table["title"], "bold"), grid)


def _fact(name: str, words: str) -> Text:
    return Text.assemble(literal(f"{name} ", "dim"), literal(words))


def _differences(subject: _Subject) -> RenderableType:
    if not (changes := subject.changes):
        why = "It is not measured against another run. Settings lists its keys."
        point = {key: short_value(value) for key, value in subject.run.named_point.items()}
        return _grid(point) if subject.run.trial else Text(why, "dim")

    def side(values: list[object]) -> str:
        return short_value(values) if values else "–"

    lines = [
        _fact(change.key, f"{side(change.a)} → {side(change.b)}")
        for change in sorted([*changes.settings, *changes.data], key=lambda c: not (c.a and c.b))
        if change.key != "arms" and (change.key != "scored text" or (change.a and change.b))
    ]
    lines += [_fact(file.path, f"{file.status}: see Code") for file in changes.code]
    if subject.has_other_code:
        lines.append(_fact("agpt", "another version: see Code"))
    return Text("\n").join(lines) or Text("No setting differs.", "dim")


def _scores(run: Run) -> RenderableType:
    metrics = run.metrics
    scores = sorted(metrics.score_metrics().values(), key=lambda one: one in LOSSES[1:])
    if not scores:
        return literal(run_result(run) or ("None yet." if run.is_active else "None."), "dim")
    facts = {score.label: score.text(metrics[score.name]) for score in scores}
    return _grid(facts | {"text": metrics.seen or "unknown"}, figures=True)


def _cost(run: Run) -> RenderableType:
    seconds = sum(seconds for stage, seconds in run.seconds.items() if stage != "compile")
    facts = {"time": format_duration(seconds) if seconds else ""}
    for metric in (Metrics.peak_rss_mb, Metrics.peak_device_mb, *_COSTS):
        facts[metric.label] = metric.text(run.metrics.get(metric.name) or None)
    return _grid({name: fact for name, fact in facts.items() if fact}, figures=True)


def _sample(subject: _Subject) -> RenderableType:
    return literal(subject.run.sample) or Text("It has written no sample.", "dim")


def _details(subject: _Subject) -> RenderableType:
    run = subject.run
    machine = ", ".join(f"{name} {version}" for name, version in run.machine.items())
    facts = {"error": run.error} | run_facts(run) | run_resources(run) | {"machine": machine}
    tables = [
        paradigm_table(name, {run.id: [score.items(run.metrics)]})
        for name, score in run.metrics.score_metrics().items()
        if isinstance(score, ItemMetric)
    ]
    known = {name: fact for name, fact in facts.items() if fact}
    return Group(_grid(known), *map(_table, [*tables, *run.tables]))


def _settings(subject: _Subject) -> RenderableType:
    settings = subject.run.config.settings
    return _grid({key: format_value(value) for key, value in settings.items() if value is not None})


def _log(subject: _Subject) -> RenderableType:
    lines = subject.run.log_tail().splitlines()[-_LOG_LINES:]
    return literal("\n".join(lines)) or Text("Nothing is logged.", "dim")


def _files(subject: _Subject) -> RenderableType:
    folder = subject.run.folder
    paths = sorted(path for path in folder.glob("*") if path.is_file())
    sizes = _grid({path.name: decimal(path.stat().st_size) for path in paths})
    hint = Text("\nPress e to copy its model, sample or tables out of the store.", "dim")
    return Group(literal(str(folder), "bold"), sizes, hint)


def _code(subject: _Subject) -> RenderableType:
    config = subject.run.config
    plugins = " ".join(map(short_plugin, config.pinned_plugins)) or "none"
    facts = {"agpt's code": short_code(subject.run.code), "plugins, as kept at launch": plugins}
    parts: list[RenderableType] = [_grid(facts)]

    def add(title: str, files: list[FileChange]) -> None:
        parts.append(literal(f"\n{title}", "bold"))
        parts.extend([patch_text(file.patch) for file in files] or ["No plugin differs."])

    if changes := subject.changes:
        add(f"From its baseline, {changes.a}, to this run", changes.code)
        parts.extend(literal(note, "yellow") for note in changes.notes if "plugins" in note)
        parts.extend(_table(table) for table in changes.tables() if table["title"] == "Versions")
    if config.plugins:
        try:
            add(
                "From this run to today's files",
                code_changes(config.pinned_plugins, config.plugins),
            )
        except InputError as error:
            parts.append(literal(f"\nToday's files cannot be compared. {error.message}", "dim"))
    return Group(*parts)


_CURVES = "Curves"
_SECTIONS: dict[str, Callable[[_Subject], RenderableType]] = {
    "Sample": _sample,
    "Details": _details,
    "Settings": _settings,
    "Log": _log,
    "Files": _files,
    "Code": _code,
}
_TABS = (_CURVES, *_SECTIONS)


class RunScreen(LabScreen):
    AUTO_FOCUS = ""
    HELP = (
        "The scores and the cost are this run's own. The verdict is its row's, over all seeds. Its "
        "baseline is its experiment's, on the same seed, or for a try the best version before "
        "it. The left and right keys turn to its curves, its latest sample, all that it measured "
        "(with minimal pairs by paradigm), its settings, its log, its files and its code. A run "
        "keeps its plugins as they were at launch, so Code can show what changed before and since."
    )
    TERMS = ("baseline", "ppl", "nll", "bpc", "bpb", "text", "verdict", "FLOPs")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "app.go_back", "back", tooltip="Go back"),
        Binding("g", "try_model('generate')", "generate", tooltip="Generate from it"),
        Binding("l", "try_model('lens')", "lens", tooltip="See where in the text it gains"),
        Binding("c", "clone", "change", tooltip="Launch it again with changes"),
        Binding("e", "export", "export", tooltip="Export its model, curves or preset"),
        Binding("n", "name", "name", tooltip="Name it, or write a note"),
        Binding("right", "turn(1)", show=False, priority=True, tooltip="Show the next section"),
        Binding("left", "turn(-1)", show=False, priority=True, tooltip="Show the one before"),
        Binding("right_square_bracket", "step(1)", show=False, tooltip="Open the next run"),
        Binding("left_square_bracket", "step(-1)", show=False, tooltip="Open the one before"),
        *(Binding(k, f"view('{name}')", show=False, tooltip=tip) for k, name, tip in _CHART_KEYS),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.heading = Static(id="run-heading")
        self.verdict = Static(id="run-verdict")
        self.panels = {name: Static() for name in ("differences", "run-scores", "run-cost")}
        self.tabs = Static(id="run-tabs")
        self.loss = LossChart(CurveCache(self.app.store))
        self.scenes = SceneBuilder()
        self.text = Static()
        self.section = VerticalScroll(self.text, id="section")
        self.background = Background(self, self._show_error)
        self.reader = Background(self, self._show_error)
        self.subject: _Subject | None = None
        self.inputs: object = None
        self.tab = _CURVES

    def compose_body(self) -> Iterable[Widget]:
        yield self.heading
        yield self.verdict
        with Horizontal(id="run-summary"):
            for (name, panel), title in zip(self.panels.items(), ("", "", "Cost"), strict=True):
                yield titled(VerticalScroll(panel, id=name), title)
        yield self.tabs
        yield titled(self.section, "")
        yield titled(self.loss, "Loss")

    def show_snapshot(self) -> None:
        snapshot, run = self.app.snapshot, self.app.selected_run
        if not run:  # it was deleted
            return self.app.action_go_back()
        inputs = run.id, [one.revision for one in snapshot.by_experiment[run.experiment]]
        if inputs == self.inputs:
            return None
        self.inputs = inputs
        self.refresh_bindings()
        self.heading.update(_heading(run, snapshot.label_of(run)), layout=False)
        self.panels["run-scores"].update(_scores(run))
        self.panels["run-cost"].update(_cost(run))
        text = PROTOCOL_NAMES.get(run.metrics.protocol or "", "").partition(":")[0]
        set_title(self.query_one("#run-scores"), f"On {text}" if text else "Scores")
        if not (self.subject and self.subject.run.id == run.id):
            self.subject = None  # nothing of another run may stand under this one's name
            for widget in (self.verdict, self.panels["differences"], self.text):
                widget.update("")
            self.loss.plot(Plot(empty=" "))
            if self.tab == _CURVES and not (run.is_active or "train" in run.seconds):
                self.tab = "Details"
            self._show_tabs()
        self.background.run(partial(_subject, snapshot, run), self._show)

    def _show_error(self, error: Exception) -> None:
        self.verdict.update(literal(error_words(error), "red"))

    def _show(self, subject: _Subject) -> None:
        run, baseline = subject.run, subject.baseline
        if run.id != self.app.selection:
            return
        self.subject = subject
        if run.error or run.is_active:
            self.verdict.update(literal(run.error or run_activity(run), "red" if run.error else ""))
        else:
            self.verdict.update(subject.verdict)
        title = f"Differs from {self.app.label_of(baseline)}" if baseline else "What differs"
        if baseline and baseline.experiment != run.experiment:
            title = f"Since {baseline.experiment}"
        set_title(self.query_one("#differences"), title)
        self.panels["differences"].update(_differences(subject))
        self._show_section()

    def _show_tabs(self) -> None:
        self.loss.display = self.tab == _CURVES
        self.section.display = self.tab != _CURVES
        self.set_focus(self.section if self.section.display else None)
        tabs = (
            Content(f" {name} ")
            .stylize("bold reverse" if name == self.tab else "")
            .stylize(Style.from_meta({"@click": f"screen.show('{name}')"}))
            for name in _TABS
        )
        self.tabs.update(Content.assemble(("[←→]", "bold $text-accent"), " ", *tabs), layout=False)

    def _show_section(self) -> None:
        if not (subject := self.subject):
            return
        if self.tab == _CURVES:
            run, baseline = subject.run, subject.baseline
            runs = [run, baseline] if baseline else [run]
            self.loss.show(partial(self.scenes.build, runs, runs, run, runs[-1].id, None))
        else:
            read = partial(_SECTIONS[self.tab], subject)
            self.reader.run(read, partial(self._show_text, subject, self.tab))

    def _show_text(self, subject: _Subject, tab: str, content: RenderableType) -> None:
        if subject is self.subject and tab == self.tab:
            self.text.update(content)
            if tab == "Log" and self.section.scroll_y == self.section.max_scroll_y:
                self.section.scroll_end(animate=False)

    def action_show(self, tab: str) -> None:
        self.tab = tab
        self.text.update("")
        self._show_tabs()
        self._show_section()

    def action_turn(self, step: int) -> None:
        self.action_show(_TABS[(_TABS.index(self.tab) + step) % len(_TABS)])

    def action_view(self, change: str) -> None:
        self.loss.change(CHANGES[change](self.loss.view))
        self.action_show(_CURVES)

    def action_step(self, step: int) -> None:
        if run := self.app.selected_run:
            ids = [one.id for one in self.app.snapshot.by_experiment[run.experiment]]
            self.app.select(ids[(ids.index(run.id) + step) % len(ids)])
            self.show_snapshot()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        run = self.app.selected_run
        return not (action == "try_model" and run and has_output(run))

    def action_try_model(self, screen: str) -> None:
        run_actions.try_model(self.app, screen)

    def action_clone(self) -> None:
        if run := self.app.selected_run:
            run_actions.clone(self.app, self.app.snapshot.experiments[run.experiment], run)

    def action_name(self) -> None:
        if run := self.app.selected_run:
            run_actions.name_and_note(self.app, run.id)

    def action_export(self) -> None:
        from agpt_tui.screens.exporting import Exportable, export

        if run := self.app.selected_run:
            experiment = self.app.snapshot.experiments[run.experiment]
            export(self.app, Exportable([experiment], run, (), (), only=[run.id]))
