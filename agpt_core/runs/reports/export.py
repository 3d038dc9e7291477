"""Exports: what can be written of some runs, and in which formats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError, suggest
from agpt_core.experiment.outcome import MEMORY_CURVES, PROBE_CURVE
from agpt_core.experiment.settings import flatten
from agpt_core.runs.comparison.axes import Axis, default_axes, find_axis
from agpt_core.runs.comparison.frontier import Frontier, budget_key, frontier
from agpt_core.runs.comparison.groups import Comparison
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.curves import CurveCache, Curves
from agpt_core.runs.reports import plots
from agpt_core.runs.reports.bundles import write_bundle
from agpt_core.runs.reports.comparisons import frontier_table
from agpt_core.runs.reports.figures import IMAGE_FORMATS, MAX_STYLES, save_intervals, save_plots
from agpt_core.runs.reports.pinned import winning_preset
from agpt_core.runs.reports.plots import Plot
from agpt_core.runs.reports.run_files import (
    check_target,
    export_checkpoint,
    export_huggingface,
    export_sample,
)
from agpt_core.runs.reports.searches import search_notes, trial_table
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.reports.text_formats import (
    PAGE_FORMATS,
    TEXT_FORMATS,
    page_text,
    records_text,
    tables_text,
    write_text,
)
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Run

_CURVE_RESOLUTION = 1000


@dataclass(frozen=True)
class ExportOptions:
    x: str | None = None
    y: str | None = None
    """A picture's axes. Each subject has its own defaults."""
    log: str | None = None
    """The axes with a log scale: x, y, xy or none."""
    with_sd: bool = False
    """Scores as mean ± sd. LaTeX always has them so."""
    with_checkpoints: bool = False
    """Put the checkpoints in a bundle."""

    def is_log(self, axis: str, *, default: bool = False) -> bool:
        return default if self.log is None else axis in self.log


@dataclass(frozen=True)
class _Export:
    selection: Selection
    format: str
    options: ExportOptions

    def finished(self) -> Selection:
        if not any(run.state == "done" for run in self.selection.runs):
            raise InputError("None of these runs has finished.", "Wait for them, or resume them.")
        return self.selection


def _comparison_text(export: _Export) -> str:
    if export.format in PAGE_FORMATS:
        with_sd = export.options.with_sd or export.format == "tex"
        report = export.finished().report(with_sd=with_sd)
        tables = report.scores + report.details + report.trials
        return page_text(tables, export.format, report.notes)
    groups = export.finished().comparison().to_json()
    records = list(map(flat_group, groups)) if export.format == "csv" else groups
    return records_text(records, export.format)


def flat_group(group: dict[str, Any]) -> dict[str, Any]:
    """A row of `Comparison.to_json`, with one value in each field."""
    low, high = group["interval"] or (None, None)
    in_cells = {
        "interval": {"low": low, "high": high},
        "published": group["published"] or {},
        "code": " ".join(group["code"]),
        "runs": " ".join(group["runs"]),
    }
    return flatten(group | in_cells)


def _curves_text(export: _Export) -> str:
    records = curve_records(export.selection.store, export.selection.runs)
    return records_text(records, export.format, "Curves")


def curve_records(store: Store, runs: Sequence[Run]) -> list[dict[str, Any]]:
    return [
        {
            "run": run.id,
            "arm": run.arm,
            "seed": run.seed,
            "curve": _curve_name(run, name),
            "step": None if name in MEMORY_CURVES else step,
            "seconds": round(seconds, 3),
            "value": float(f"{value:.7g}"),  # all that a float32 holds
        }
        for run in runs
        for name, curve in Curves(store, run.id).read().items()
        for step, value, seconds in curve.tolist()
    ]


def _curve_name(run: Run, stored_as: str) -> str:
    is_of_validation = stored_as == PROBE_CURVE and run.config.protocol == "validation"
    return "validation" if is_of_validation else stored_as


def _run_with_tables(export: _Export) -> Run:
    run = export.selection.only_run()
    if not run.tables:
        hint = "A build, or eval.analyse, makes them."
        raise InputError(f"{run.id} has no tables of its own.", hint)
    return run


def _search_text(export: _Export) -> str:
    searches = export.selection.only_search()
    return tables_text(list(map(trial_table, searches)), export.format, search_notes(searches))


def _intervals_file(export: _Export, path: Path) -> None:
    rankings = [ranking for ranking in export.finished().comparison().studies if ranking.protocol]
    if not rankings:
        raise InputError("None of these runs has a score.", "Name runs that have finished.")
    save_intervals(list(map(plots.interval_plot, rankings)), path, export.format)


def _scene(selection: Selection) -> plots.Scene:
    return plots.Scene(selection.runs, plots.plot_rows(selection.groups()), shown=selection.runs)


def _curve_plots(export: _Export) -> list[Plot]:
    options = export.options
    x, y = options.x or "step", options.y or "loss"
    if x not in plots.X_AXES:
        raise InputError(f"Curves cannot be drawn against {x}.", suggest(x, plots.X_AXES))
    cache, scene = CurveCache(export.selection.store), _scene(export.selection)
    recorded = plots.curve_names(cache, scene)
    if not recorded:
        raise InputError("None of these runs has a loss curve.", "Name runs that trained.")
    losses = [name for name in plots.LOSS_CURVES if name in recorded] or [PROBE_CURVE]
    choices = {name: [name] for name in recorded} | {"loss": losses, "difference": [PROBE_CURVE]}
    if PROBE_CURVE in recorded:
        choices["validation"] = [PROBE_CURVE]
    if y not in choices:
        raise InputError(f"These runs have no curve {y}.", suggest(y, choices))
    view = plots.CurveView(
        difference=y == "difference", x_axis=x, log_x=options.is_log("x"), log_y=options.is_log("y")
    )
    return [plots.curve_plot(cache, scene, choices[y], view, _CURVE_RESOLUTION)]


def _memory_plots(export: _Export) -> list[Plot]:
    plot = plots.memory_plot(CurveCache(export.selection.store), _scene(export.selection))
    return [replace(plot, log_x=export.options.is_log("x"), log_y=export.options.is_log("y"))]


def _sweep_plots(export: _Export) -> list[Plot]:
    """Of the largest ranking, since scores of different texts share no axis."""
    options = export.options
    ranking = max(export.finished().comparison().rankings, key=lambda one: len(one.groups))

    def is_log(side: str, axis: Axis) -> bool:
        wanted = options.is_log(side, default=axis.suits_log_scale(ranking.groups))
        if wanted and not axis.can_be_logarithmic(ranking.groups):
            raise InputError(f"{axis.name} reaches 0, so it has no log scale.", "Leave it linear.")
        return wanted

    x, y = default_axes(ranking)
    x = find_axis(ranking, options.x) if options.x else x
    y = find_axis(ranking, options.y) if options.y else y
    view = plots.SweepView(x, y, is_log("x", x), is_log("y", y))
    return [plots.sweep_plot(ranking, view, MAX_STYLES - 1)]


def _frontiers(export: _Export) -> list[Frontier]:
    """One for each scored text with a budget, the largest first."""
    rankings = sorted(export.finished().comparison().rankings, key=lambda one: -len(one.groups))
    return list(map(frontier, list(filter(budget_key, rankings)) or rankings))


def _frontier_text(export: _Export) -> str:
    frontiers = _frontiers(export)
    if export.format in PAGE_FORMATS:
        with_sd = export.options.with_sd or export.format == "tex"
        tables = [frontier_table(one, with_sd=with_sd) for one in frontiers]
        return page_text(tables, export.format, [])
    rows = Comparison([one.ranking for one in frontiers], []).to_json()
    added = (
        {"budget": p.budget, "budget_unit": one.unit, "settings": p.size}
        | {"sizes_tried": p.tried, "at_edge": bool(p.edges)}
        for one in frontiers
        for p in one.points
    )
    groups = [row | more for row, more in zip(rows, added, strict=True)]
    records = list(map(flat_group, groups)) if export.format == "csv" else groups
    return records_text(records, export.format)


def _frontier_plots(export: _Export) -> list[Plot]:
    options = export.options
    if options.x or options.y:
        raise InputError("A frontier is a score against the budget.", "Pick it with --metric.")
    plot = plots.frontier_plot(_frontiers(export)[0])
    return [replace(plot, log_x=options.is_log("x", default=True), log_y=options.is_log("y"))]


def _search_plots(export: _Export) -> list[Plot]:
    return [plot for one in export.selection.only_search() for plot in _trial_plots(export, one)]


def _trial_plots(export: _Export, findings: Findings) -> list[Plot]:
    progress = plots.progress_plot(findings, drop_outliers=False)
    if not progress.y_range:
        raise InputError("No trial has a score.", "Wait for one.")
    low, high = progress.y_range
    log_y = export.options.is_log("y", default=high > 3 * low > 0)
    space = findings.search.space
    effects = [plots.effect_plot(findings, key, drop_outliers=False) for key in space]
    prefix = f"{findings.arm}: " if findings.arm else ""
    if findings.arm:  # all arms share one legend, so it gives no arm's score
        best, *others = progress.legend
        progress = replace(progress, legend=[replace(best, label=plots.Label("best")), *others])
    return [
        replace(plot, y_range=(low, high), log_y=log_y, x_label=prefix + plot.x_label)
        for plot in (progress, *effects)
    ]


def _table_plots(export: _Export) -> list[Plot]:
    """Of the run's first table that is all numbers."""
    found = next(filter(None, map(plots.table_plots, _run_with_tables(export).tables)), None)
    if not found:
        raise InputError("None of its tables is all numbers.", "Export them as csv or md.")
    return [replace(plot, log_y=export.options.is_log("y")) for plot in found]


def _picture(make_plots: Callable[[_Export], list[Plot]]) -> Callable[[_Export, Path], None]:
    return lambda export, path: save_plots(make_plots(export), path, export.format)


def _checkpoint_file(export: _Export, path: Path) -> None:
    export_checkpoint(export.selection.only_run(), path, mgpt=export.format == "mgpt")


def _bundle_file(export: _Export, path: Path) -> None:
    selection = export.selection
    checkpoints = export.options.with_checkpoints
    write_bundle(selection.store, selection.runs, path, checkpoints=checkpoints)


@dataclass(frozen=True)
class Subject:
    """One choice of `agpt export --what`."""

    summary: str
    formats: tuple[str, ...]
    """The first is its default."""
    text: Callable[[_Export], str] | None = None
    """Returns the text formats."""
    file: Callable[[_Export, Path], None] | None = None
    """Writes the other formats."""


SUBJECTS = {
    "comparison": Subject(
        "The tables of scores and costs, or a picture of the intervals",
        TEXT_FORMATS + IMAGE_FORMATS,
        _comparison_text,
        _intervals_file,
    ),
    "curves": Subject(
        "Losses, learning rates and gradient norms over training",
        TEXT_FORMATS + IMAGE_FORMATS,
        _curves_text,
        _picture(_curve_plots),
    ),
    "sweep": Subject(
        "Any metric or setting against another, with the Pareto front marked",
        IMAGE_FORMATS,
        file=_picture(_sweep_plots),
    ),
    "frontier": Subject(
        "Each arm's score at its best size, against the budget",
        TEXT_FORMATS + IMAGE_FORMATS,
        _frontier_text,
        _picture(_frontier_plots),
    ),
    "memory": Subject("Memory over time", IMAGE_FORMATS, file=_picture(_memory_plots)),
    "search": Subject(
        "A search's trials, its best so far and each setting's effect",
        TEXT_FORMATS + IMAGE_FORMATS,
        _search_text,
        _picture(_search_plots),
    ),
    "preset": Subject(
        "A pinned preset that reproduces these runs",
        ("toml",),
        lambda export: export.selection.preset(),
    ),
    "winner": Subject(
        "The preset that won a search",
        ("toml",),
        lambda export: winning_preset(export.selection.only_search()),
    ),
    "bundle": Subject("The runs in one file, for `agpt import`", ("agpt",), file=_bundle_file),
    "tables": Subject(
        "One run's own tables, such as its depth profile",
        TEXT_FORMATS + IMAGE_FORMATS,
        lambda export: tables_text(_run_with_tables(export).tables, export.format),
        _picture(_table_plots),
    ),
    "checkpoint": Subject("One run's model", ("mgpt", "safetensors", "hf"), file=_checkpoint_file),
    "sample": Subject(
        "The synthetic corpus of one run of `agpt sample`",
        ("txt",),
        file=lambda export, path: export_sample(export.selection.only_run(), path),
    ),
}
_FORMAT_OF_SUFFIX = {"model": "mgpt"}


def export_runs(
    selection: Selection,
    out: Path | None,
    *,
    what: str | None = None,
    format_: str | None = None,
    force: bool = False,
    options: ExportOptions | None = None,
) -> str:
    """Export runs as `agpt export` does. Text formats are also returned.

    Args:
        selection: The runs, and how to compare them.
        out: The file to write. Text formats need none.
        what: A key of `SUBJECTS`. Unset, the first subject that has the format.
        format_: Unset, the suffix of `out`, or else the subject's default.
        force: Overwrite `out` if it exists.
        options: A picture's axes, and other choices of one subject.

    Example:
        export_runs(Selection(store, store.runs("quickstart-1")), Path("a.pdf"), what="curves")
    """
    subject, format_ = _subject_and_format(what, format_ or _format_of(out))
    export = _Export(selection, format_, options or ExportOptions())
    _check_options(export)
    if format_ == "hf":
        export_huggingface(selection.only_run(), out, force=force)
        return ""
    if out:
        check_target(out, force=force)
    if subject.text and format_ not in IMAGE_FORMATS:
        text = subject.text(export)
        if out:
            write_text(out, text)
        return text
    if not (out and subject.file):
        raise InputError(f"{format_} goes to a file.", "Name it with --out.")
    subject.file(export, out)
    return ""


def _check_options(export: _Export) -> None:
    options = export.options
    if (options.x or options.y or options.log) and export.format not in IMAGE_FORMATS:
        raise InputError("--x, --y and --log are for pictures.", "Write a .png, .svg or .pdf.")
    if options.with_checkpoints and export.format != "agpt":
        raise InputError("--checkpoints is for bundles.", "Write a .agpt file.")


def _format_of(path: Path | None) -> str:
    suffix = path.suffix.lower().removeprefix(".") if path else ""
    return _FORMAT_OF_SUFFIX.get(suffix, suffix)


def _subject_and_format(what: str | None, format_: str) -> tuple[Subject, str]:
    with_that_format = (name for name, subject in SUBJECTS.items() if format_ in subject.formats)
    what = what or next(with_that_format, "comparison")
    subject = SUBJECTS[what]
    if format_ and format_ not in subject.formats:
        hint = f"Use {', '.join(subject.formats)}."
        raise InputError(f"The {what} cannot be written as {format_}.", hint)
    return subject, format_ or subject.formats[0]
