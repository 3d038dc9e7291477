"""Commands that take results out of the store, and bring another store's in."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from agpt_tui.cli.parameters import (
    Baseline,
    Force,
    Json,
    OptionalTargets,
    PoolCode,
    ScoreName,
    WithSd,
)

_What = Literal[
    "comparison",
    "curves",
    "sweep",
    "frontier",
    "memory",
    "search",
    "preset",
    "winner",
    "bundle",
    "tables",
    "checkpoint",
    "sample",
]
_Format = Literal[
    "md", "tex", "csv", "json", "png", "svg", "pdf", "toml", "agpt",
    "mgpt", "safetensors", "hf", "txt",
]  # fmt: skip


def export(
    targets: OptionalTargets = None,
    what: Annotated[
        _What | None,
        Option(
            help="sweep plots --y against --x. frontier is each arm's best score at each budget. "
            "winner is a search's best preset. tables are one run's extra tables, such as its "
            "depth profile. [default: by the format, or else comparison]"
        ),
    ] = None,
    format_: Annotated[
        _Format | None,
        Option("--format", help="The output format. [default: the extension of --out, or else md]"),
    ] = None,
    out: Annotated[
        Path | None, Option(help="The file to write, or for hf the folder. [default: stdout]")
    ] = None,
    x: Annotated[
        str | None,
        Option(
            "--x",
            help="The x axis: a metric, a setting or seconds. For curves: step, tokens or seconds.",
        ),
    ] = None,
    y: Annotated[
        str | None,
        Option(
            "--y",
            help="The y axis, as for --x. For curves: loss, train, heldout, difference, lr or "
            "gradient_norm.",
        ),
    ] = None,
    log: Annotated[
        Literal["x", "y", "xy", "none"] | None, Option(help="A picture's logarithmic axes.")
    ] = None,
    with_sd: WithSd = False,
    checkpoints: Annotated[
        bool,
        Option(
            "--checkpoints",
            help="Include the checkpoints in a bundle. They can leak the training text.",
        ),
    ] = False,
    force: Force = False,
    baseline: Baseline = None,
    metric: ScoreName = None,
    pool_code: PoolCode = False,
) -> None:
    """Export tables, plots, a preset, a model, a sample, or a bundle of runs to share."""
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports.export import ExportOptions, export_runs
    from agpt_core.runs.reports.selection import Selection
    from agpt_tui.cli.output import say
    from agpt_tui.cli.results import named_or_latest

    store = open_store()
    found = named_or_latest(store, targets)
    selection = Selection(store, found, baseline, pool_code, metric)
    plots_metrics = (x or y) and not what
    what = "sweep" if plots_metrics else what
    options = ExportOptions(x, y, log, with_sd, checkpoints)
    text = export_runs(selection, out, what=what, format_=format_, force=force, options=options)
    if not out:
        return print(text, end="")
    unfinished = sum(run.state != "done" and not run.trial for run in found)
    caveat = f" {unfinished} of its runs had not finished." if unfinished else ""
    say(f"Wrote {out}.{caveat}")


def import_(
    bundle: Annotated[Path, Argument(help="A .agpt file, from `agpt export`.")],
    as_json: Json = False,
) -> None:
    """Import the runs of a bundle. It executes no code, and changes no finished run."""
    from agpt_core.base.printable import counted
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports.bundles import import_bundle
    from agpt_tui.cli.output import print_json, print_line, say

    imported = import_bundle(open_store(), bundle.expanduser())
    experiments = " ".join(imported.experiments)
    news = [counted(imported.new_runs, "run")]
    if imported.new_checkpoints:
        news.append(counted(imported.new_checkpoints, "checkpoint"))
    tell = say if as_json else print_line
    if imported.new_runs or imported.new_checkpoints:
        tell(f"Imported {' and '.join(news)}. To see them: agpt compare {experiments}")
    elif imported.new_notes:
        tell(f"Only names or notes are new, in {experiments}.")
    else:
        tell(f"Nothing is new: this store has them all, in {experiments}.")
    if as_json:
        print_json([run.to_json() for run in imported.runs])


def checkout(
    target: Annotated[str, Argument(metavar="RUN|EXPERIMENT")],
    out: Annotated[Path, Option(metavar="FOLDER", help="No file in it is overwritten.")],
) -> None:
    """Write a run's code snapshot to a folder, with a preset that runs it."""
    import shlex

    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports.selection import Selection
    from agpt_core.runs.store.lookup import select
    from agpt_tui.cli.output import print_line, say

    store = open_store()
    written = Selection(store, select(store, [target])).checkout(out.expanduser())
    for path in written:
        print_line(str(path))
    say(f"To run it: agpt run {shlex.quote(str(written[0]))}", "bold")
