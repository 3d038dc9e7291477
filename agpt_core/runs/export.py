"""Results as files. Names and text stay text in a spreadsheet and in Markdown."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.files import write_atomically
from agpt_core.base.printable import format_cell, printable
from agpt_core.base.tables import Cell, Table
from agpt_core.experiment.keys import flatten
from agpt_core.experiment.pipeline import SAMPLE_FILE
from agpt_core.experiment.plan import Plan, input_paths
from agpt_core.models.checkpoint import MGPT_SUFFIXES, TRAINER_PREFIX, Checkpoint, read_checkpoint
from agpt_core.runs.comparison import Comparison, compare, preset_baseline
from agpt_core.runs.control import find_model
from agpt_core.runs.curves import Curves
from agpt_core.runs.figures import draw_comparison, draw_curves
from agpt_core.runs.records import Run
from agpt_core.runs.reports import comparison_notes, comparison_tables
from agpt_core.runs.store import Store
from agpt_core.text.records import record_path

TEXT_FORMATS = ("md", "csv", "json")
IMAGE_FORMATS = ("png", "svg")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#!]")


def check_target(path: Path, *, force: bool) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path} is a folder, or its folder is missing.", "Name a file to write.")
    if path.exists() and not force:
        raise InputError(
            f"{path} exists already.", "Pick another name, or overwrite it with --force."
        )


def check_output(plan: Plan, path: Path, *, force: bool) -> None:
    """Before a run starts, refuse an `--out` that would spoil its text or cannot hold its model."""
    config = plan.runs[0].config
    for source in input_paths(plan) - {Path(config.init or "")}:
        if path.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"Writing {path} would change the corpus {source}.", "Write it elsewhere."
            )
    check_target(path, force=force)
    if config.scores and path.suffix in MGPT_SUFFIXES and config.kind.name != "transformer":
        raise InputError("MGPT files hold transformers only.", "Write .safetensors instead.")


def markdown_text(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", printable(text, one_line=True))


def markdown(tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    blocks = []
    for table in tables:
        rows: list[Sequence[Cell]] = [
            table["columns"],
            ["---"] * len(table["columns"]),
            *table["rows"],
        ]
        lines = [
            "| " + " | ".join(markdown_text(format_cell(cell)) for cell in row) + " |"
            for row in rows
        ]
        blocks += [
            f"**{markdown_text(table['title'])}**",
            "\n".join(lines),
            markdown_text(table["note"]),
        ]
    return "\n\n".join(filter(None, [*blocks, *map(markdown_text, notes)])) + "\n"


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe leads."""
    if not isinstance(value, str):
        return json.dumps(value) if isinstance(value, list) else value
    text = printable(value, one_line=True)
    return "'" + text if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text


def records_text(records: Sequence[Mapping[str, Any]], format_: str, title: str) -> str:
    if format_ == "json":
        return json.dumps(records, indent=1) + "\n"
    columns = list(dict.fromkeys(key for record in records for key in record))
    rows = [[record.get(column) for column in columns] for record in records]
    if format_ == "md":
        return markdown([Table(title=title, columns=columns, rows=rows, note="")])
    out = io.StringIO()
    csv.writer(out).writerows([map(_inert, columns), *(map(_inert, row) for row in rows)])
    return out.getvalue()


def tables_text(tables: Sequence[Table], format_: str) -> str:
    if format_ == "md":
        return markdown(tables)
    records = [dict(zip(t["columns"], row, strict=True)) for t in tables for row in t["rows"]]
    return records_text(records, format_, "")


def comparison_text(comparison: Comparison, format_: str) -> str:
    if format_ == "md":
        return markdown(comparison_tables(comparison), comparison_notes(comparison))
    groups = comparison.to_json()
    if format_ == "csv":
        for group in groups:
            group["interval"] = dict(
                zip(("low", "high"), group["interval"] or (None, None), strict=True)
            )
            group["published"], group["runs"] = group["published"] or {}, " ".join(group["runs"])
        groups = [flatten(group) for group in groups]
    return records_text(groups, format_, "")


def curves_text(store: Store, runs: Sequence[Run], format_: str) -> str:
    records = [
        {
            "run": run.id,
            "arm": run.arm,
            "seed": run.seed,
            "curve": name,
            "step": None if name == "memory" else step,
            "seconds": round(seconds, 3),
            "value": round(value, 6),
        }
        for run in runs
        for name, curve in Curves(store, run.id).read().items()
        for step, value, seconds in curve.tolist()
    ]
    return records_text(records, format_, "Curves")


def write_text(path: Path, text: str) -> None:
    # Excel reads a CSV as UTF-8 only after a BOM, which plain ASCII can do without.
    needs_bom = path.suffix == ".csv" and not text.isascii()
    write_atomically(path, text.encode("utf-8-sig" if needs_bom else "utf-8"))


def export_checkpoint(store: Store, name: str, path: Path, *, mgpt: bool = False) -> None:
    source = read_checkpoint(find_model(store, name)[0])
    weights = {
        key: tensor for key, tensor in source.tensors.items() if not key.startswith(TRAINER_PREFIX)
    }
    checkpoint = Checkpoint(source.description, weights, source.path)
    (checkpoint.save_mgpt if mgpt else checkpoint.save)(path)


def export_sample(run: Run, path: Path) -> None:
    sample = run.folder / SAMPLE_FILE
    if run.state != "done" or not sample.is_file():
        raise InputError(f"{run.id} wrote no sample.", "Name a finished run of `agpt sample`.")
    write_atomically(record_path(path), record_path(sample).read_bytes())
    write_atomically(path, sample.read_bytes())


_FORMATS = {
    "comparison": TEXT_FORMATS + IMAGE_FORMATS,
    "curves": TEXT_FORMATS + IMAGE_FORMATS,
    "tables": TEXT_FORMATS,
    "checkpoint": ("mgpt", "safetensors"),
    "sample": ("txt",),
}


def export_runs(
    store: Store,
    runs: Sequence[Run],
    out: Path | None,
    *,
    what: str | None = None,
    format_: str | None = None,
    force: bool = False,
    baseline: str | None = None,
) -> str:
    """Write to `out` or, with none, return the text. Its suffix gives whatever is left unsaid."""
    suffix = out.suffix.lower().removeprefix(".").replace("model", "mgpt") if out else ""
    format_ = format_ or suffix or _FORMATS[what or "comparison"][0]
    what = what or next(
        (name for name, formats in _FORMATS.items() if format_ in formats), "comparison"
    )
    if format_ not in _FORMATS[what]:
        raise InputError(
            f"The {what} cannot be written as {format_}.", f"Use {', '.join(_FORMATS[what])}."
        )
    if what in ("checkpoint", "sample", "tables") and len(runs) > 1:
        raise InputError(f"That is {len(runs)} runs.", f"Name one of them, such as {runs[0].id}.")
    if what == "tables" and not runs[0].tables:
        raise InputError(
            f"{runs[0].id} has no tables of its own.", "A build, or eval.analyse, makes them."
        )
    if out:
        check_target(out, force=force)

    def comparison() -> Comparison:
        if not any(run.state == "done" for run in runs):
            raise InputError("None of these runs has finished.", "Wait for them, or resume them.")
        return compare(runs, baseline or preset_baseline(store.experiment, runs))

    if format_ in TEXT_FORMATS:
        text = {
            "comparison": lambda: comparison_text(comparison(), format_),
            "curves": lambda: curves_text(store, runs, format_),
            "tables": lambda: tables_text(runs[0].tables, format_),
        }[what]()
        if out:
            write_text(out, text)
        return text
    if not out:
        raise InputError(f"{format_} goes to a file.", "Name it with --out.")
    {
        "comparison": lambda: draw_comparison(comparison(), out, format_),
        "curves": lambda: draw_curves(store, runs, out, format_),
        "checkpoint": lambda: export_checkpoint(store, runs[0].id, out, mgpt=format_ == "mgpt"),
        "sample": lambda: export_sample(runs[0], out),
    }[what]()
    return ""
