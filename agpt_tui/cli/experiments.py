"""Commands for presets and whole experiments: presets, run, tune, extend and resume."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from agpt_core.base.limits import MAX_TRIALS
from agpt_tui.cli.parameters import (
    CurrentCode,
    Detach,
    Encoding,
    Foreground,
    Jobs,
    Json,
    Name,
    OtherCorpus,
    PresetName,
    Scheduler,
    ScoreName,
    Seeds,
    Sets,
    Sweeps,
    Targets,
)

if TYPE_CHECKING:
    from agpt_core.experiment.plan import Plan
    from agpt_core.experiment.search import SearchPlan


def presets(
    preset: Annotated[
        str | None,
        Argument(
            help="The preset to print. An experiment or a run gives a preset that reproduces it."
        ),
    ] = None,
    keys: Annotated[bool, Option("--keys", help="List every config key.")] = False,
) -> None:
    """List the presets (experiment configs), or print one."""
    from agpt_core.base.printable import printable
    from agpt_core.experiment.catalogue import key_tables, preset_table
    from agpt_tui.cli.output import print_tables

    if preset:
        print(printable(_preset_text(preset)), end="")
    else:
        print_tables(key_tables() if keys else [preset_table()])


def _preset_text(name: str) -> str:
    from agpt_core.base.errors import InputError
    from agpt_core.experiment.presets import find_preset, preset_text
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports.selection import Selection
    from agpt_core.runs.store.lookup import select

    try:
        path = find_preset(name)
    except InputError as no_preset:
        store = open_store()
        try:
            runs = select(store, [name])
        except InputError:
            raise no_preset from None
        return Selection(store, runs).preset()
    return preset_text(path)


def run(
    preset: PresetName,
    sets: Sets = None,
    sweep: Sweeps = None,
    arm: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this arm (variant). Repeatable.")
    ] = None,
    seeds: Seeds = None,
    corpus: OtherCorpus = None,
    encoding: Encoding = None,
    current_code: CurrentCode = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    name: Name = "",
    detach: Detach = False,
    foreground: Foreground = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the runs without starting them.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a preset, and compare its arms (variants)."""
    from agpt_core.base.errors import InputError
    from agpt_core.runs.control import preset_or_experiment
    from agpt_core.runs.queue.processes import open_store
    from agpt_tui.cli.launching import follow_and_report, launch, plan_with_notes, read_overrides

    if foreground and detach:
        raise InputError("Give either --foreground or --detach.")
    overrides = read_overrides(sets, sweep, arm, seeds, corpus, encoding)
    store = open_store()
    start = preset_or_experiment(store, preset, current_code=current_code)
    plan = plan_with_notes(start, overrides, run_plugins=not dry_run)
    if dry_run:
        _print_plan(plan, as_json=as_json)
    else:
        queued = launch(
            store,
            plan,
            jobs=jobs,
            scheduler=scheduler,
            name=name,
            foreground=foreground,
            as_json=as_json,
        )
        follow_and_report(store, queued, detach=detach, as_json=as_json)


def _print_plan(plan: "Plan", *, as_json: bool) -> None:
    from agpt_core.base.printable import counted
    from agpt_core.base.tables import Cell, Shown, Table
    from agpt_core.experiment.pipeline import store_config
    from agpt_core.experiment.plan import check_paths
    from agpt_tui.cli.output import print_json, print_tables

    check_paths(plan)
    swept = list(plan.preset.sweep)
    records = []
    rows: list[list[Cell]] = []
    for run in plan.runs:
        config = store_config(run.config)
        record = {"arm": run.arm, "seed": config.seed, "point": run.point}
        records.append(record | {"config": config.to_json()})
        seed = None if config.seed is None else Shown(str(config.seed), config.seed)
        rows.append([run.arm, *(str(run.point.get(key, "")) for key in swept), seed])
    if as_json:
        return print_json(records)
    title = f"{plan.preset.name}: {counted(len(rows), 'run')}"
    print_tables([Table(title=title, columns=["arm", *swept, "seed"], rows=rows, note="")])


def tune(
    preset: PresetName,
    space: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUES",
            help="A range, as in train.lr=1e-3..1e-1:log, or a list, as in model.d_model=32,64. "
            "Repeatable. [default: the preset's [search]]",
        ),
    ] = None,
    trials: Annotated[
        int | None,
        Option(min=1, max=MAX_TRIALS, help="The number of trials. [default: the preset's, or 20]"),
    ] = None,
    metric: ScoreName = None,
    sets: Sets = None,
    sweep: Sweeps = None,
    arm: Annotated[
        list[str] | None, Option(metavar="NAME", help="The arm to tune. [default: the baseline]")
    ] = None,
    each_arm: Annotated[
        bool, Option("--each-arm", help="Give every arm the same search, and compare the winners.")
    ] = False,
    seeds: Annotated[
        str | None,
        Option(
            metavar="42,44", help="The seeds that retest the winner. Trials use a different one."
        ),
    ] = None,
    corpus: OtherCorpus = None,
    encoding: Encoding = None,
    current_code: CurrentCode = False,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    name: Name = "",
    detach: Detach = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the plan without starting it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Search hyperparameters, then retest the winner on held-out text."""
    from pathlib import Path

    from agpt_core.experiment.search import SearchOverrides, plan_search, written_space
    from agpt_core.runs.control import preset_or_experiment
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.search import launch_search, workers_for
    from agpt_tui.cli.launching import announce_plugins, follow_and_report, prepare, read_overrides
    from agpt_tui.cli.output import say

    overrides = read_overrides(sets, sweep, arm, seeds, corpus, encoding)
    wanted = SearchOverrides(written_space(space or (), Path.cwd()), trials, metric, each_arm)
    store = open_store()
    start = preset_or_experiment(store, preset, current_code=current_code)
    announce_plugins(start.plugins, will_run=not dry_run)
    workers = workers_for(jobs, None if dry_run else scheduler)
    plan = plan_search(start, overrides, wanted, workers, run_plugins=not dry_run)
    for note in plan.notes:
        say(f"Note: {note}", "yellow")
    if dry_run:
        return _print_search_plan(plan, as_json=as_json)
    prepare(store, [run.config for run in plan.confirmation()])
    queued = launch_search(store, plan, jobs=jobs, scheduler=scheduler, name=name)
    follow_and_report(store, queued, detach=detach, as_json=as_json)


def _print_search_plan(plan: "SearchPlan", *, as_json: bool) -> None:
    from agpt_tui.cli.output import print_facts, print_json

    search = plan.search
    if as_json:
        return print_json(search.model_dump(mode="json") | {"confirming_seeds": plan.preset.seeds})
    trials = f"{search.trials}, {search.parallel} at once, with the seed {search.seed}"
    if search.keys_by_arm:
        trials += f", for each of {', '.join(search.keys_by_arm)}"
    seeds = ", ".join(map(str, plan.preset.seeds))
    space = {key: str(plan.preset.search[key]) for key in search.space}
    print_facts(space | {"trials": trials, "confirmation": f"with the seeds {seeds}"})


def extend(
    target: Annotated[
        str,
        Argument(metavar="EXPERIMENT|RUN", help="A run selects all seeds of its configuration."),
    ],
    seeds: Annotated[
        str | None, Option(metavar="1,2,3", help="Run whichever of these seeds are missing.")
    ] = None,
    steps: Annotated[
        int | None,
        Option(min=1, max=10**9, help="Train finished runs for this many more steps."),
    ] = None,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Add seeds to an experiment, or train its runs further."""
    from agpt_core.base.errors import InputError
    from agpt_core.experiment.plan import parse_seeds
    from agpt_core.runs.extension import add_seeds, add_steps
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.store.lookup import select
    from agpt_tui.cli.launching import announce_plugins, follow_and_report

    if (seeds is None) == (steps is None):
        raise InputError(
            "Give either --seeds or --steps.", "To do both, run extend twice, with --seeds first."
        )
    store = open_store()
    runs = select(store, [target])
    announce_plugins(plugin for run in runs for plugin in run.config.pinned_plugins)
    if steps:
        added = add_steps(store, runs, steps)
    else:
        added = add_seeds(store, runs, parse_seeds(seeds or ""))
    follow_and_report(store, added, detach=detach, as_json=as_json, experiment=runs[0].experiment)


def resume(targets: Targets, detach: Detach = False, as_json: Json = False) -> None:
    """Resume stopped, interrupted or failed runs, or a search."""
    from agpt_core.runs import control
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.store.lookup import select
    from agpt_tui.cli.launching import announce_plugins, follow_and_report

    store = open_store()
    runs = select(store, targets)
    announce_plugins(p for run in runs if run.state != "done" for p in run.config.pinned_plugins)
    follow_and_report(store, control.resume(store, runs), detach=detach, as_json=as_json)
