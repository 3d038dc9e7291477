"""Launching, stopping, resuming and removing runs."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from agpt_core.base.errors import InputError
from agpt_core.base.files import remove_abandoned
from agpt_core.base.paths import home_dir
from agpt_core.experiment.cache import Cache, Entry
from agpt_core.experiment.outcome import Outcome
from agpt_core.experiment.plan import Plan, without_recipe_defaults
from agpt_core.experiment.preflight import CheckedRun
from agpt_core.experiment.presets import (
    Preset,
    find_preset,
    load_preset,
    preset_files,
    with_current_code,
)
from agpt_core.runs.launching import (
    check_can_continue,
    check_inputs,
    check_scheduler,
    check_search_can_continue,
    checked_runs,
    requeue,
)
from agpt_core.runs.notes import checked_name
from agpt_core.runs.queue.foreground import run_in_foreground
from agpt_core.runs.queue.processes import (
    check_queue,
    queueing,
    this_launcher,
    wake_suspended,
)
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import as_repeatable
from agpt_core.runs.store.lookup import experiment_named, select
from agpt_core.runs.store.records import Experiment, ExperimentChanges, Launcher, NewExperiment, Run
from agpt_core.runs.store.removal import remove_runs

_POLL_SECONDS = 0.1


def preset_or_experiment(store: Store, name: str, *, current_code: bool = False) -> Preset:
    """A preset by name or path, or the one that launched the experiment with this id or name.

    An experiment brings the code that it kept, unless `current_code` asks for today's files.
    """
    preset = _named_preset(store, name)
    return with_current_code(preset) if current_code else preset


def _named_preset(store: Store, name: str) -> Preset:
    experiment = None if name in preset_files() else store.experiment(name)
    if not experiment:
        try:
            find_preset(name)
        except InputError:
            if not (experiment := experiment_named(store, name)):
                raise
        else:
            return load_preset(name)
    experiment, runs = as_repeatable(store.home, experiment, store.runs(experiment.id))
    return experiment.pinned_preset(runs)


def launch(
    store: Store,
    plan: Plan,
    *,
    command: str = "run",
    jobs: int | None = None,
    scheduler: str | None = None,
    name: str = "",
    checked: Sequence[CheckedRun] | None = None,
    foreground: bool = False,
) -> list[Run]:
    """Validate a plan's inputs, queue its runs as a new experiment, and return them at once.

    Args:
        store: Where the runs are recorded.
        plan: The runs, from `make_plan`.
        command: The command to record as having launched the experiment.
        jobs: The most runs at once. By default, as many as cores and memory allow.
        scheduler: A Dask scheduler's address, to run on a cluster.
        name: A name for the experiment, usable wherever its id is.
        checked: The result of `check_runs`, if the caller has already run it.
        foreground: Execute the runs in this process, one after another, and return when they have
            ended, so that `breakpoint()` and profilers work. Ctrl-C stops them, then raises.

    Raises:
        InputError: An input is missing or invalid. Nothing is queued.

    Example:
        runs = control.launch(Store(), make_plan(load_preset("quickstart")), jobs=2)
    """
    if foreground and scheduler:
        raise InputError("A run in the foreground cannot go to a cluster.", "Choose one of them.")
    if plan.names_runs and store.home.resolve() != home_dir().resolve():
        raise InputError(
            f"This plan names a run of the store at {home_dir()}, and not of {store.home}.",
            "Give the path of its file, as in `run.folder / 'model.safetensors'`.",
        )
    check_scheduler(scheduler)
    runs = checked_runs(store, plan.runs, checked, is_local=not scheduler)
    experiment = NewExperiment(
        command=command,
        preset=without_recipe_defaults(plan.preset).model_dump(mode="json"),
        jobs=jobs,
        scheduler=scheduler,
        name=checked_name(name),
    )

    def add_for(launcher: Launcher) -> str:
        return store.add_experiment(experiment, [replace(run, launcher=launcher) for run in runs])

    if foreground:
        return store.runs(run_in_foreground(store, add_for))
    with queueing(store):
        added = add_for(this_launcher())
    return store.runs(added)


def wait(
    store: Store, runs: Sequence[Run], watch: Callable[[list[Run]], None] = lambda _: None
) -> list[Run]:
    """Block until none of `runs` is queued or running, and return their final records.

    A failed run raises nothing: check each `state`. For a search, this also waits for the runs
    that it queues later.

    Args:
        store: The store that holds the runs.
        runs: What `launch`, `resume` or `stop` returned.
        watch: Called with the current records ten times a second.

    Example:
        for run in control.wait(store, control.launch(store, plan)):
            print(run.id, run.state, run.metrics.ppl)
    """
    latest = {run.id: run for run in runs}
    searches = {search.id for search in _searches_of(store, runs)}
    # Minus one, since a run may have been read in the transaction that then changed it.
    seen_revision = min((run.revision for run in runs), default=0) - 1
    while True:
        check_queue(store)
        will_queue_more = not searches.isdisjoint(store.searching())
        revision = store.revision()
        for run in store.runs(after_revision=seen_revision):
            if run.id in latest or run.experiment in searches:
                latest[run.id] = run
        seen_revision = revision
        remaining = [latest[run_id] for run_id in store.ids() if run_id in latest]
        watch(remaining)
        if not (will_queue_more or any(run.is_active for run in remaining)):
            return remaining
        time.sleep(_POLL_SECONDS)


def _searches_of(store: Store, runs: Sequence[Run]) -> list[Experiment]:
    experiments = map(store.experiment, dict.fromkeys(run.experiment for run in runs))
    return [experiment for experiment in experiments if experiment and experiment.search]


def stop(store: Store, runs: Sequence[Run]) -> list[Run]:
    """Ask the active ones of `runs` to stop, and return them. Training saves a checkpoint first.

    Stopping any run of a search stops the whole search.

    Example:
        control.wait(store, control.stop(store, runs))
    """
    wake_suspended(store, runs)
    wanted = {run.id: run for run in runs}
    with store.writing():
        for search in _searches_of(store, runs):
            if search.search_state == "running":
                store.update_experiment(search.id, ExperimentChanges(search_state="stopped"))
                wanted |= {run.id: run for run in store.runs(search.id)}
        return [
            run
            for run in wanted.values()
            if store.end(run.id, Outcome("stopped"), if_state=["queued"])
            or store.update(run.id, {"stop_wanted": True}, if_state=["running"])
        ]


def resume(store: Store, runs: Sequence[Run]) -> list[Run]:
    """Requeue the stopped, interrupted and failed ones of `runs`, and return all of `runs`.

    Raises:
        InputError: An input has changed since the run was queued.

    Example:
        control.wait(store, control.resume(store, store.runs("quickstart-1")))
    """
    paused = [s for s in _searches_of(store, runs) if s.search_state in ("stopped", "failed")]
    unfinished = [run for run in runs if _is_unfinished(run) and not run.trial]
    for search in paused:
        check_search_can_continue(store, store.runs(search.id))
        unfinished += _unfinished_trials(search, store.runs(search.id))
    check_can_continue(store, unfinished)
    check_inputs(store, unfinished)
    with queueing(store):
        requeue(store, unfinished)
        for search in paused:
            running = ExperimentChanges(search_state="running", search_error=None)
            store.update_experiment(search.id, running)
            # A search is driven for the launcher of its latest run.
            store.update(store.runs(search.id)[-1].id, {"launcher": this_launcher()})
    check_queue(store)
    return select(store, [run.id for run in runs])


def _is_unfinished(run: Run) -> bool:
    return run.state in ("stopped", "interrupted", "failed")


def _unfinished_trials(search: Experiment, runs: Sequence[Run]) -> list[Run]:
    """Failed trials are retried only if none of their arm succeeded: the cause may lie outside."""
    trials = [run for run in runs if run.trial and _is_unfinished(run)]
    if search.search_state == "failed" and all(run.trial for run in runs):
        scored_arms = {run.arm for run in runs if run.state == "done"}
        return [run for run in trials if run.state != "failed" or run.arm not in scored_arms]
    return [run for run in trials if run.state != "failed"]


def remove(store: Store, runs: Sequence[Run]) -> None:
    """Delete runs and their folders. If any of them is active, nothing is deleted.

    Their ids are never used again. What started from one of them keeps the file that it needs.

    Example:
        control.remove(store, store.runs("quickstart-1"))
    """
    remove_runs(store, [run.id for run in runs])


def clear_cache(store: Store) -> list[Entry]:
    """Delete the cache entries that no process maps, and return them."""
    remove_abandoned(store.home)  # left by an import that was killed
    return Cache(store.home).clear()
