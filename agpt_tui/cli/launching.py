"""What launching commands share: parse the options, queue the runs, wait, report and exit."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import typer

from agpt_core.base.printable import counted, printable
from agpt_core.experiment.config import RunConfig, parse_value, split_assignment
from agpt_core.experiment.kept_code import has_changed
from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.experiment.plan import Overrides, Plan, make_plan, parse_seeds, parse_sweep
from agpt_core.experiment.preflight import CheckedRun, check_runs, corpora_to_fetch
from agpt_core.experiment.presets import Arm, Preset, absolute_plugin, anchored
from agpt_core.experiment.settings import Settings, split_pin
from agpt_core.models.checkpoint import peek_checkpoint
from agpt_core.runs import control
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.queue.processes import open_store
from agpt_core.runs.reports.pinned import winning_preset
from agpt_core.runs.reports.run_files import (
    check_output,
    check_target,
    export_checkpoint,
    export_sample,
)
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import FoundModel, locate_model
from agpt_core.runs.store.records import Run
from agpt_tui.cli.output import print_json, print_line, print_report, print_tables, say
from agpt_tui.cli.progress import preparing, progress_line, showing_progress
from agpt_tui.cli.results import print_run


def read_settings(sets: Sequence[str] | None, named: Settings) -> Settings:
    """Merge named options with `--set`, which wins. Paths are relative to the current folder."""
    settings = {key: value for key, value in named.items() if value is not None}
    for assignment in sets or ():
        key, text = split_assignment(assignment, "--set")
        settings[key] = parse_value(key, text)
    return anchored(settings, Path.cwd())


def read_overrides(
    sets: Sequence[str] | None,
    sweep: Sequence[str] | None,
    arms: Sequence[str] | None,
    seeds: str | None,
    corpus: str | None,
    encoding: str | None,
) -> Overrides:
    return Overrides(
        read_settings(sets, {"corpus.source": corpus, "corpus.encoding": encoding}),
        parse_sweep(sweep or (), Path.cwd()),
        tuple(arms or ()),
        parse_seeds(seeds) if seeds is not None else (),
    )


def announce_plugins(plugins: Iterable[str], *, will_run: bool = True) -> None:
    verb = "Running" if will_run else "This preset would run"
    for plugin in dict.fromkeys(plugins):
        kept = " as it was at launch. Its files have changed since" if has_changed(plugin) else ""
        say(f"{verb} the plugin {split_pin(plugin)[0]}{kept}", "yellow")


def plan_with_notes(preset: Preset, overrides: Overrides, *, run_plugins: bool = True) -> Plan:
    announce_plugins(preset.plugins, will_run=run_plugins)
    plan = make_plan(preset, overrides, run_plugins=run_plugins)
    for note in plan.notes:
        say(f"Note: {note}", "yellow")
    return plan


def find_trained_model(name: str) -> FoundModel:
    """`locate_model`, with a warning if training had not ended."""
    found = locate_model(name)
    if (checkpoint := peek_checkpoint(found.path)).is_unfinished:
        steps = checkpoint.description.metrics.get("steps", 0)
        say(
            f"Note: {name} has not finished training. These are its weights at step {steps:,}.",
            "yellow",
        )
    return found


def launch(
    store: Store, plan: Plan, *, foreground: bool = False, as_json: bool = False, **options: Any
) -> list[Run]:
    checked = prepare(store, [run.config for run in plan.runs])
    if not foreground:
        return control.launch(store, plan, checked=checked, **options)
    say("Each run starts here once a core is free. Watch with `agpt` in another terminal.", "bold")
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a plugin may print
            return control.launch(store, plan, checked=checked, foreground=True, **options)
    except KeyboardInterrupt as interrupt:
        for experiment in interrupt.args:
            say(f"Stopped. To continue: agpt resume {experiment}", "yellow")
        raise typer.Exit(130) from None


def prepare(store: Store, configs: list[RunConfig]) -> list[CheckedRun]:
    """Fetch, read and validate the runs' inputs, showing progress."""
    for corpus in corpora_to_fetch(configs):
        with progress_line(f"Fetching {corpus.name}") as progress:
            corpus.fetch(progress)
    with preparing(store.home) as workspace:
        checked = check_runs(configs, workspace)
    for reading in dict.fromkeys(reading for run in checked for reading in run.readings):
        say(reading, "dim")
    for note in dict.fromkeys(note for run in checked for note in run.notes):
        say(f"Note: {note}", "yellow")
    return checked


def follow(store: Store, runs: Sequence[Run], to_continue: str = "") -> list[Run]:
    """Wait for the runs. Ctrl-C stops them."""
    try:
        with showing_progress(runs) as show:
            return control.wait(store, runs, show)
    except KeyboardInterrupt:
        control.stop(store, runs)
        experiments = " ".join(dict.fromkeys(run.experiment for run in runs))
        say(f"Stopping. To continue: {to_continue or f'agpt resume {experiments}'}", "yellow")
        control.wait(store, runs)
        raise typer.Exit(130) from None


def exit_status(runs: Sequence[Run], expected: int) -> int:
    unfinished = [run for run in runs if run.state != "done"]
    if unfinished and len(unfinished) == len(runs) and all(run.bad_input for run in unfinished):
        return 2
    return int(bool(unfinished) or len(runs) < expected)


def follow_and_report(
    store: Store,
    queued: Sequence[Run],
    *,
    detach: bool,
    as_json: bool,
    experiment: str | None = None,
) -> NoReturn:
    """Wait, print the report and exit. With `experiment`, the report covers all its runs."""
    experiments = experiment or " ".join(dict.fromkeys(run.experiment for run in queued))
    if not any(run.launcher and run.launcher.is_foreground for run in queued):
        say(
            f"{experiments}: {_describe_queued(Selection(store, queued))}. "
            "Watch with `agpt` in another terminal.",
            "bold",
        )
    ended = queued if detach else follow(store, queued)
    selection = Selection(store, store.runs(experiment) if experiment else ended)
    if as_json:
        print_json([run.to_json() for run in selection.runs])
    elif detach:
        print(experiments)
    else:
        for _, searches in groupby(Selection(store, ended).searches(), lambda s: s.experiment.id):
            _print_winner(list(searches))
        print_report(selection.report())
    if detach:
        raise typer.Exit(0)
    raise typer.Exit(_status(Selection(store, ended), queued, quietly=not as_json))


def _describe_queued(queued: Selection) -> str:
    for findings in queued.searches():
        if findings.experiment.search_state == "running" and not findings.confirmation:
            each = " for each arm" if findings.arm else ""
            return f"{counted(findings.search.trials, 'trial')}{each}, then a confirmation"
    return f"{sum(run.is_active for run in queued.runs)} to run"


def _print_winner(searches: Sequence[Findings]) -> None:
    findings = searches[0]
    if findings.confirmation:
        command = f"agpt export {findings.experiment.id} --what winner --out tuned.toml"
        print_line(f"The winning preset. To save it: {command}", "bold")
        print(printable(winning_preset(searches)))


def _status(ended: Selection, queued: Sequence[Run], *, quietly: bool) -> int:
    """The exit status. Failed or pruned trials do not fail a search."""
    unfinished = [s.experiment for s in ended.searches() if s.experiment.search_state != "done"]
    for search in {one.id: one for one in unfinished}.values():
        if search.search_error and not quietly:
            say(f"The search failed. {search.search_error}", "red")
    if unfinished:
        return exit_status(ended.runs, 0) or 1
    runs = [run for run in ended.runs if not run.trial]
    return exit_status(runs, sum(not run.trial for run in queued))


@dataclass(frozen=True, kw_only=True)
class SingleRun:
    """The one run of `build`, `sample`, `train` or `eval`."""

    command: str
    implied: Settings
    """Settings that the command and its files imply."""
    given: Settings
    """Settings from the command's options, which override those."""
    name: str
    as_json: bool
    seed: int = 42
    plugins: Sequence[str] = ()
    """Of two versions of a file, the later one runs."""
    out: Path | None = None
    force: bool = False
    foreground: bool = False

    def run_and_exit(self) -> NoReturn:
        plan = plan_with_notes(self._preset(), Overrides(self.given))
        if self.out:
            check_output(plan, self.out, force=self.force)
        store = open_store()
        queued = launch(
            store,
            plan,
            command=self.command,
            name=self.name,
            foreground=self.foreground,
            as_json=self.as_json,
        )
        runs = follow(store, queued)
        for run in runs:  # none, if it was removed meanwhile
            if run.state == "done" and self.out:
                self._write(run, self.out)
            self._print(run)
        raise typer.Exit(exit_status(runs, 1))

    def _preset(self) -> Preset:
        given = [absolute_plugin(plugin, Path.cwd()) for plugin in self.plugins]
        plugins = {split_pin(plugin)[0]: plugin for plugin in given}
        return Preset(
            name=self.command,
            seeds=[self.seed],
            plugins=list(plugins.values()),
            settings=self.implied,
            arms={self.command: Arm()},
        )

    def _write(self, run: Run, out: Path) -> None:
        check_target(out, force=self.force)  # it may have appeared while the run went on
        if run.config.until == "sample":
            export_sample(run, out)
        else:
            export_checkpoint(run, out)

    def _print(self, run: Run) -> None:
        if self.as_json:
            print_json(run.to_json())
        elif run.state == "done":
            default_path = run.folder / SAMPLE_FILE if run.config.until == "sample" else ""
            print_tables(run.tables)
            print_run(run, {"written to": str(self.out or default_path)})
