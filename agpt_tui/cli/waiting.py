"""From a command's options to queued runs, and waiting until they end."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
from rich.live import Live
from rich.text import Text

from agpt_core.experiment.config import RunConfig, parse_value, split_assignment
from agpt_core.experiment.plan import Overrides, Plan, make_plan, parse_seeds, parse_sweep
from agpt_core.experiment.preflight import CheckedRun, check_runs, corpora_to_fetch
from agpt_core.experiment.presets import Preset, anchored
from agpt_core.experiment.settings import Settings
from agpt_core.models.checkpoint import read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import FoundModel, locate_model
from agpt_core.runs.store.records import Run
from agpt_tui.cli.output import console, say
from agpt_tui.cli.progress import preparing, showing_progress
from agpt_tui.styles import bar


def read_settings(sets: Sequence[str] | None, named: Settings) -> Settings:
    """The options that were given, then `--set`, with paths taken from the current folder."""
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


@contextmanager
def progress_line(label: str) -> Iterator[Callable[[float], None]]:
    if not sys.stderr.isatty():
        say(label)
        yield lambda _: None
        return
    with Live(Text(label), console=console(stderr=True), transient=True) as live:
        yield lambda done: live.update(Text(f"{label} {bar(done, 30)} {done:4.0%}"))


def announce_plugins(plugins: Iterable[str], *, will_run: bool = True) -> None:
    verb = "Running" if will_run else "This preset would run"
    for plugin in dict.fromkeys(plugins):
        say(f"{verb} the plugin {plugin}", "yellow")


def plan_with_notes(preset: Preset, overrides: Overrides, *, run_plugins: bool = True) -> Plan:
    announce_plugins(preset.plugins, will_run=run_plugins)
    plan = make_plan(preset, overrides, run_plugins=run_plugins)
    for note in plan.notes:
        say(f"Note: {note}", "yellow")
    return plan


def find_trained_model(name: str) -> FoundModel:
    """`locate_model`, with a warning if training had not ended."""
    found = locate_model(name)
    if (checkpoint := read_checkpoint(found.path)).is_unfinished:
        steps = checkpoint.description.metrics.get("steps", 0)
        say(
            f"Note: {name} has not finished training. These are its weights at step {steps:,}.",
            "yellow",
        )
    return found


def launch(store: Store, plan: Plan, **options: Any) -> list[Run]:
    checked = prepare(store, [run.config for run in plan.runs])
    return control.launch(store, plan, checked=checked, **options)


def prepare(store: Store, configs: list[RunConfig]) -> list[CheckedRun]:
    """Fetch, read and check the runs' inputs, with progress on show."""
    for corpus in corpora_to_fetch(configs):
        with progress_line(f"Fetching {corpus.name}") as progress:
            corpus.fetch(progress)
    with preparing(store.home) as workspace:
        checked = check_runs(configs, workspace)
    for note in dict.fromkeys(note for run in checked for note in run.notes):
        say(f"Note: {note}", "yellow")
    return checked


def follow(store: Store, runs: Sequence[Run]) -> list[Run]:
    """Wait for the runs. Ctrl-C stops them."""
    try:
        with showing_progress(runs) as show:
            return control.wait(store, runs, show)
    except KeyboardInterrupt:
        control.stop(store, runs)
        experiments = " ".join(dict.fromkeys(run.experiment for run in runs))
        say(f"Stopping. To go on from here: agpt resume {experiments}", "yellow")
        control.wait(store, runs)
        raise typer.Exit(130) from None


def exit_status(runs: Sequence[Run], expected: int) -> int:
    unfinished = [run for run in runs if run.state != "done"]
    if unfinished and len(unfinished) == len(runs) and all(run.bad_input for run in unfinished):
        return 2
    return int(bool(unfinished) or len(runs) < expected)
