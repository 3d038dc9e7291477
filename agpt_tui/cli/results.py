"""Commands that read results."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from agpt_tui.cli.parameters import Baseline, Json, OptionalTargets, PoolCode, ScoreName, WithSd

if TYPE_CHECKING:
    from agpt_core.runs.store import Store
    from agpt_core.runs.store.records import Run


def runs(
    targets: OptionalTargets = None,
    state: Annotated[
        Literal["queued", "running", "done", "failed", "stopped", "interrupted", "pruned"] | None,
        Option(help="Only runs in this state."),
    ] = None,
    filter_: Annotated[
        list[str] | None,
        Option(
            "--filter",
            metavar="WORDS",
            help="Only runs with these words in an id, name, note, arm or corpus, or with a "
            "setting such as train.lr=0.01. Repeatable.",
        ),
    ] = None,
    best: Annotated[
        bool, Option("--best", help="Pool seeds, and rank the rows within each scored text.")
    ] = False,
    metric: ScoreName = None,
    as_json: Json = False,
) -> None:
    """List runs, oldest first, or rank them."""
    from agpt_core.runs.notes import RunFilter
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports.runs import run_table
    from agpt_core.runs.store.lookup import select
    from agpt_tui.cli.output import print_json, print_tables, say

    store = open_store()
    listed = select(store, targets) if targets else store.runs()
    wanted = RunFilter(" ".join(filter_ or ()))
    found = [run for run in listed if state in (None, run.state) and wanted.matches(run)]
    if best or metric:
        _print_best(found, metric, as_json=as_json)
    elif as_json:
        print_json([run.to_json() for run in found])
    elif found:
        print_tables([run_table(found)])
    elif listed:
        say(f"None of the {len(listed):,} runs matches.")
    else:
        say("No runs. Start with: agpt run quickstart")


def _print_best(runs: "list[Run]", metric: str | None, *, as_json: bool) -> None:
    from agpt_core.base.printable import counted
    from agpt_core.runs.reports.leaderboard import leaderboard_json, leaderboards
    from agpt_tui.cli.output import print_json, print_tables, say

    boards = leaderboards(runs, metric)
    if as_json:
        print_json(leaderboard_json(boards))
    else:
        print_tables([board.table for board in boards])
    if unranked := sum(run.state != "done" or (metric or "ppl") not in run.metrics for run in runs):
        say(f"Not ranked, as unfinished or without this score: {counted(unranked, 'run')}.")
    elif not runs:
        say("No runs to rank.")


def note(
    target: Annotated[str, Argument(metavar="RUN|EXPERIMENT")],
    text: Annotated[str | None, Argument(help='The text to append. "" clears the note.')] = None,
    name: Annotated[str | None, Option(help="Name it, to use in place of its id.")] = None,
) -> None:
    """Add to the note on a run or an experiment, name it, or print its note."""
    from agpt_core.runs.notes import annotate, appended
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.store.lookup import find_target
    from agpt_tui.cli.output import print_facts

    store = open_store()
    with store.writing():
        found = find_target(store, target)
        remark = appended(found.remark, text) if text else text
        annotate(store, found, name=name, remark=remark)
    found = find_target(store, found.id)
    facts = {"id": found.id, "name": found.name, "note": found.remark}
    print_facts({heading: fact for heading, fact in facts.items() if fact})


def show(
    run: Annotated[str, Argument(help="A run's id.")],
    log: Annotated[bool, Option("--log", help="Print its log instead.")] = False,
    as_json: Json = False,
) -> None:
    """Show one run: its results, settings and files."""
    from agpt_core.experiment.settings import format_value
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.store.lookup import select_one
    from agpt_tui.cli.output import print_facts, print_json, print_line, print_tables

    found = select_one(open_store(), run)
    if as_json:
        return print_json(found.to_json())
    if log:
        return print_line(found.log_tail())
    machine = ", ".join(f"{name} {version}" for name, version in found.machine.items())
    print_run(found, {"machine": machine, "code": found.code, "folder": str(found.folder)})
    print()
    print_tables(found.tables)
    print_facts({k: format_value(v) for k, v in found.config.settings.items() if v is not None})
    if found.sample:
        print_line(f"\n{found.sample}", "italic")


def print_run(run: "Run", more: dict[str, str]) -> None:
    from agpt_core.experiment.metrics import ItemMetric
    from agpt_core.runs.comparison.labels import run_label
    from agpt_core.runs.reports.comparisons import paradigm_table
    from agpt_core.runs.reports.runs import run_facts, run_resources
    from agpt_tui.cli.output import print_facts, print_tables

    heading = {"run": f"{run.id}, {run_label(run)}, {run.state}", "error": run.error or ""}
    facts = heading | run_facts(run) | run_resources(run) | more
    print_facts({name: fact for name, fact in facts.items() if fact})
    for name, metric in run.metrics.score_metrics().items():
        if isinstance(metric, ItemMetric):
            print()
            print_tables([paradigm_table(name, {run.id: [metric.items(run.metrics)]})])


def named_or_latest(store: "Store", targets: list[str] | None) -> "list[Run]":
    from agpt_core.runs.store.lookup import latest_runs, select

    return select(store, targets) if targets else latest_runs(store)


def compare(
    targets: OptionalTargets = None,
    baseline: Baseline = None,
    metric: ScoreName = None,
    pool_code: PoolCode = False,
    with_sd: WithSd = False,
    as_json: Json = False,
) -> None:
    """Compare runs or experiments, by default the latest `agpt run` or `agpt tune`."""
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports.comparisons import comparison_notes
    from agpt_core.runs.reports.selection import Selection
    from agpt_tui.cli.output import print_json, print_report, say

    store = open_store()
    selection = Selection(store, named_or_latest(store, targets), baseline, pool_code, metric)
    if not as_json:
        return print_report(selection.report(with_sd=with_sd))
    comparison = selection.comparison()
    print_json(comparison.to_json())
    for caveat in comparison_notes(comparison):
        say(caveat, "yellow")


def diff(
    a: Annotated[str, Argument(metavar="A", help="A run or an experiment: the baseline.")],
    b: Annotated[str, Argument(metavar="B", help="Another.")],
    metric: ScoreName = None,
    as_json: Json = False,
) -> None:
    """Show what changed from A to B: code, settings and data, and the verdict."""
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports import diff as diffs
    from agpt_core.runs.reports.comparisons import comparison_notes, score_tables
    from agpt_core.runs.store.lookup import select
    from agpt_tui.cli.output import print_json, print_line, print_patch, print_tables

    store = open_store()
    found = diffs.diff(select(store, [a]), select(store, [b]), metric=metric)
    if as_json:
        return print_json(found.to_json())
    for file in found.code:
        print_patch(file.patch)
    print_tables(found.tables() + score_tables(found.comparison))
    for caveat in comparison_notes(found.comparison) + found.notes:
        print_line(caveat, "yellow")
