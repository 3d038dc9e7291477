"""Commands that read results."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from agpt_tui.cli.parameters import Baseline, Force, Json, OptionalTargets

if TYPE_CHECKING:
    from agpt_core.runs.records import Run
    from agpt_core.runs.store import Store


def runs(
    targets: OptionalTargets = None,
    state: Annotated[
        Literal["queued", "running", "done", "failed", "stopped", "interrupted"] | None,
        Option(help="Only runs in this state."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List runs, oldest first."""
    from agpt_core.base.tables import Cell, Table
    from agpt_core.runs.processes import open_store
    from agpt_core.runs.reports import run_label, run_result
    from agpt_tui.cli.output import print_json, print_tables, say

    store = open_store()
    found = [
        run
        for run in (store.select(targets) if targets else store.runs())
        if state in (None, run.state)
    ]
    if as_json:
        return print_json([run.to_json() for run in found])
    if not found:
        return say("No runs. Start with: agpt run quickstart")
    rows: list[list[Cell]] = []
    for run in found:
        live = f"{run.stage} {run.progress:.0%}" if run.state == "running" else ""
        rows.append(
            [run.id, run_label(run), run.state, live or run.error or run.note or run_result(run)]
        )
    print_tables(
        [Table(title="Runs", columns=["id", "arm and seed", "state", "result"], rows=rows, note="")]
    )


def show(
    run: Annotated[str, Argument(help="A run's id.")],
    log: Annotated[bool, Option("--log", help="Print its log instead.")] = False,
    as_json: Json = False,
) -> None:
    """Show one run: its results, settings and files."""
    from agpt_core.experiment.config import stored_settings
    from agpt_core.experiment.keys import format_value
    from agpt_core.runs.processes import open_store
    from agpt_core.runs.reports import run_facts
    from agpt_tui.cli.output import print_facts, print_json, print_line, print_tables

    found = open_store().select_one(run)
    if as_json:
        return print_json(found.to_json())
    if log:
        return print_line(found.log_tail())
    machine = ", ".join(f"{name} {version}" for name, version in found.machine.items())
    print_facts(run_facts(found) | {"machine": machine, "folder": str(found.folder)})
    print()
    print_tables(found.tables)
    print_facts(
        {k: format_value(v) for k, v in stored_settings(found.config).items() if v is not None}
    )
    if found.sample:
        print_line(f"\n{found.sample}", "italic")


def print_comparison(store: "Store", runs: "Sequence[Run]", baseline: str | None = None) -> None:
    from agpt_core.runs.comparison import compare, preset_baseline
    from agpt_core.runs.reports import comparison_notes, comparison_tables, narrowed
    from agpt_tui.cli.output import console, print_line, print_tables

    comparison = compare(runs, baseline or preset_baseline(store.experiment, runs))
    # The scores go last, where the eye lands.
    tables = comparison_tables(comparison)
    tables = list(map(narrowed, tables)) if console().width < 100 else tables
    print_tables(sorted(tables, key=lambda table: "n" in table["columns"]))
    for note in comparison_notes(comparison):
        print_line(note, "yellow")


def compare(
    targets: OptionalTargets = None, baseline: Baseline = None, as_json: Json = False
) -> None:
    """Compare runs or experiments, by default the latest `agpt run`."""
    from agpt_core.runs import comparison
    from agpt_core.runs.processes import open_store
    from agpt_core.runs.reports import comparison_notes
    from agpt_tui.cli.output import print_json, say

    store = open_store()
    found = store.select(targets) if targets else comparison.latest_runs(store)
    if not as_json:
        return print_comparison(store, found, baseline)
    result = comparison.compare(
        found, baseline or comparison.preset_baseline(store.experiment, found)
    )
    print_json(result.to_json())
    for note in comparison_notes(result):
        say(note, "yellow")


def export(
    targets: OptionalTargets = None,
    what: Annotated[
        Literal["comparison", "curves", "tables", "checkpoint", "sample"] | None,
        Option(help="tables are a run's own, such as its depth profile. [default: comparison]"),
    ] = None,
    format_: Annotated[
        Literal["csv", "json", "md", "png", "svg", "mgpt", "safetensors", "txt"] | None,
        Option("--format", help="[default: by the suffix of --out, or else md]"),
    ] = None,
    out: Annotated[Path | None, Option(help="The file to write. [default: stdout]")] = None,
    force: Force = False,
    baseline: Baseline = None,
) -> None:
    """Write a comparison, curves, a checkpoint or a sample to a file."""
    from agpt_core.runs.comparison import latest_runs
    from agpt_core.runs.export import export_runs
    from agpt_core.runs.processes import open_store
    from agpt_tui.cli.output import say

    store = open_store()
    found = store.select(targets) if targets else latest_runs(store)
    text = export_runs(
        store, found, out, what=what, format_=format_, force=force, baseline=baseline
    )
    if out:
        partial = [run.id for run in found if run.state != "done"]
        say(f"Wrote {out}." + f" {len(partial)} of its runs had not finished." * bool(partial))
    else:
        print(text, end="")
