"""Exports: what can be written of some runs, and in which formats."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.experiment.outcome import MEMORY_CURVES, PROBE_CURVE
from agpt_core.experiment.settings import flatten
from agpt_core.runs.curves import Curves
from agpt_core.runs.reports.bundles import write_bundle
from agpt_core.runs.reports.figures.comparisons import draw_intervals, draw_sweep
from agpt_core.runs.reports.figures.curves import draw_curves, draw_memory
from agpt_core.runs.reports.figures.page import IMAGE_FORMATS, Picture
from agpt_core.runs.reports.figures.searches import draw_search
from agpt_core.runs.reports.figures.tables import draw_table
from agpt_core.runs.reports.pinned import winning_preset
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
from agpt_core.runs.store.records import Run


@dataclass(frozen=True)
class ExportOptions:
    x: str | None = None
    y: str | None = None
    log: str | None = None
    """These three are a `Picture`'s."""
    with_sd: bool = False
    """Scores as mean ± sd. LaTeX always has them so."""
    with_checkpoints: bool = False
    """In a bundle."""


@dataclass(frozen=True)
class _Request:
    selection: Selection
    format: str
    options: ExportOptions

    def picture(self, path: Path) -> Picture:
        return Picture(path, self.format, self.options.x, self.options.y, self.options.log)

    def finished(self) -> Selection:
        if not any(run.state == "done" for run in self.selection.runs):
            raise InputError("None of these runs has finished.", "Wait for them, or resume them.")
        return self.selection


def _comparison_text(request: _Request) -> str:
    if request.format in PAGE_FORMATS:
        with_sd = request.options.with_sd or request.format == "tex"
        report = request.finished().report(with_sd=with_sd)
        tables = report.scores + report.details + report.trials
        return page_text(tables, request.format, report.notes)
    groups = request.finished().comparison().to_json()
    records = list(map(_csv_record, groups)) if request.format == "csv" else groups
    return records_text(records, request.format)


def _csv_record(group: dict[str, Any]) -> dict[str, Any]:
    low, high = group["interval"] or (None, None)
    in_cells = {
        "interval": {"low": low, "high": high},
        "published": group["published"] or {},
        "code": " ".join(group["code"]),
        "runs": " ".join(group["runs"]),
    }
    return flatten(group | in_cells)


def _curves_text(request: _Request) -> str:
    records = [
        {
            "run": run.id,
            "arm": run.arm,
            "seed": run.seed,
            "curve": _curve_name(run, name),
            "step": None if name in MEMORY_CURVES else step,
            "seconds": round(seconds, 3),
            "value": float(f"{value:.7g}"),  # all that a float32 holds
        }
        for run in request.selection.runs
        for name, curve in Curves(request.selection.store, run.id).read().items()
        for step, value, seconds in curve.tolist()
    ]
    return records_text(records, request.format, "Curves")


def _curve_name(run: Run, stored_as: str) -> str:
    is_of_validation = stored_as == PROBE_CURVE and run.config.protocol == "validation"
    return "validation" if is_of_validation else stored_as


def _run_with_tables(request: _Request) -> Run:
    run = request.selection.only_run()
    if not run.tables:
        hint = "A build, or eval.analyse, makes them."
        raise InputError(f"{run.id} has no tables of its own.", hint)
    return run


def _search_text(request: _Request) -> str:
    findings = request.selection.only_search()
    return tables_text([trial_table(findings)], request.format, search_notes(findings))


def _curves_picture(request: _Request, path: Path) -> None:
    selection = request.selection
    draw_curves(selection.store, selection.runs, selection.baseline_name(), request.picture(path))


def _memory_picture(request: _Request, path: Path) -> None:
    draw_memory(request.selection.store, request.selection.runs, request.picture(path))


def _checkpoint_file(request: _Request, path: Path) -> None:
    export_checkpoint(request.selection.only_run(), path, mgpt=request.format == "mgpt")


def _bundle_file(request: _Request, path: Path) -> None:
    selection = request.selection
    checkpoints = request.options.with_checkpoints
    write_bundle(selection.store, selection.runs, path, checkpoints=checkpoints)


@dataclass(frozen=True)
class Subject:
    summary: str
    formats: tuple[str, ...]
    """The first is its default."""
    text: Callable[[_Request], str] | None = None
    """Gives the text formats."""
    file: Callable[[_Request, Path], None] | None = None
    """Writes the others."""


SUBJECTS = {
    "comparison": Subject(
        "The tables of scores and costs, or a picture of the intervals",
        TEXT_FORMATS + IMAGE_FORMATS,
        _comparison_text,
        lambda request, path: draw_intervals(
            request.finished().comparison(), request.picture(path)
        ),
    ),
    "curves": Subject(
        "Losses, learning rates and gradient norms over training",
        TEXT_FORMATS + IMAGE_FORMATS,
        _curves_text,
        _curves_picture,
    ),
    "sweep": Subject(
        "Any metric or setting against another, with the best trade-offs marked",
        IMAGE_FORMATS,
        file=lambda request, path: draw_sweep(
            request.finished().comparison(), request.picture(path)
        ),
    ),
    "memory": Subject("Memory over time", IMAGE_FORMATS, file=_memory_picture),
    "search": Subject(
        "A search's trials, its best so far and each setting's effect",
        TEXT_FORMATS + IMAGE_FORMATS,
        _search_text,
        lambda request, path: draw_search(request.selection.only_search(), request.picture(path)),
    ),
    "preset": Subject(
        "A pinned preset that gives these runs again",
        ("toml",),
        lambda request: request.selection.preset(),
    ),
    "winner": Subject(
        "The preset that won a search",
        ("toml",),
        lambda request: winning_preset(request.selection.only_search()),
    ),
    "bundle": Subject("The runs in one file, for `agpt import`", ("agpt",), file=_bundle_file),
    "tables": Subject(
        "One run's own tables, such as its depth profile",
        TEXT_FORMATS + IMAGE_FORMATS,
        lambda request: tables_text(_run_with_tables(request).tables, request.format),
        lambda request, path: draw_table(_run_with_tables(request).tables, request.picture(path)),
    ),
    "checkpoint": Subject("One run's model", ("mgpt", "safetensors", "hf"), file=_checkpoint_file),
    "sample": Subject(
        "The synthetic corpus of one run of `agpt sample`",
        ("txt",),
        file=lambda request, path: export_sample(request.selection.only_run(), path),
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
    """Write to `out` or, with none, return the text. Its suffix gives whatever is left unsaid."""
    subject, format_ = _subject_and_format(what, format_ or _format_of(out))
    request = _Request(selection, format_, options or ExportOptions())
    _check_options(request)
    if format_ == "hf":
        export_huggingface(selection.only_run(), out, force=force)
        return ""
    if out:
        check_target(out, force=force)
    if subject.text and format_ not in IMAGE_FORMATS:
        text = subject.text(request)
        if out:
            write_text(out, text)
        return text
    if not (out and subject.file):
        raise InputError(f"{format_} goes to a file.", "Name it with --out.")
    subject.file(request, out)
    return ""


def _check_options(request: _Request) -> None:
    options = request.options
    if (options.x or options.y or options.log) and request.format not in IMAGE_FORMATS:
        raise InputError("--x, --y and --log are for pictures.", "Write a .png, .svg or .pdf.")
    if options.with_checkpoints and request.format != "agpt":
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
