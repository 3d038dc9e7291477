"""Turning planned runs into validated queue entries, for launches, searches and extensions."""

from collections.abc import Sequence
from itertools import repeat

from agpt_core.base.errors import InputError
from agpt_core.base.machine import cache_limit, memory_timeout, total_memory, usable_cores
from agpt_core.evaluation.selection import select
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.inputs import check_same_training_text, prepare_inputs, read_sources
from agpt_core.experiment.pipeline import restore_config, store_config
from agpt_core.experiment.plan import PlannedRun
from agpt_core.experiment.preflight import CheckedRun, check_runs
from agpt_core.experiment.workspaces import CachingWorkspace
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.queue.processes import this_launcher
from agpt_core.runs.queue.scheduling import check_devices
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import located_config
from agpt_core.runs.store.records import Launcher, NewRun, PublishedScore, Run, RunChanges


def check_scheduler(scheduler: str | None) -> None:
    """Refuse a scheduler that does not answer, or whose workers have other code."""
    if scheduler:
        from agpt_core.runs.queue.cluster.connection import check_cluster

        check_cluster(scheduler)


def workspace_of(store: Store) -> CachingWorkspace:
    return CachingWorkspace(Cache(store.home), usable_cores())


def checked_runs(
    store: Store,
    planned: Sequence[PlannedRun],
    checked: Sequence[CheckedRun] | None = None,
    *,
    is_local: bool,
) -> list[NewRun]:
    """Validate runs before anything is queued. Pass `checked` if `check_runs` has already run."""
    checked = checked or check_runs([run.config for run in planned], workspace_of(store))
    memory_timeout()  # a bad variable must fail here, not in the supervisor
    cache_limit()
    if is_local:
        _check_memory(checked)
        check_devices(run.config.train.device for run in checked)
    return list(map(_new_run, planned, checked, repeat(this_launcher())))


def check_inputs(store: Store, runs: Sequence[Run]) -> None:
    """Refuse stored runs if an input is missing, or has changed since they were queued."""
    check_runs([restore_config(located_config(run)) for run in runs], workspace_of(store))


def check_can_continue(store: Store, runs: Sequence[Run]) -> None:
    """Refuse runs whose checkpoint was trained on a text that today's reader does not rebuild."""
    for run in runs:
        checkpoint = run.folder / CHECKPOINT_FILE
        if checkpoint.is_file():
            config = restore_config(located_config(run))
            try:
                sources = read_sources(config, workspace_of(store))
            except InputError as error:
                raise InputError(
                    f"{run.id} cannot be trained further. {error.message}",
                    f"A new run can start from its weights, with --init {run.id}. {error.hint}",
                ) from None
            check_same_training_text(checkpoint, config, sources)


def check_search_can_continue(store: Store, runs: Sequence[Run]) -> None:
    """Refuse a search whose later trials would be scored on another text than its finished ones."""
    trial = next((run for run in runs if run.trial and run.metrics.scored_sha256), None)
    if trial is None:
        return
    config = restore_config(located_config(trial))
    workspace = workspace_of(store)
    scored = prepare_inputs(config, read_sources(config, workspace), workspace).scored
    selection = select(scored, config.eval, config.model.seq_len, workspace)
    scored_then = trial.metrics.scored_sha256, trial.metrics.positions
    if (selection.checksum, selection.positions) != scored_then:
        raise InputError(
            f"The search {trial.experiment} cannot continue: the version of agpt that started it "
            f"scored its trials on another part of {scored.split.name}.",
            "Start a new search.",
        )


def _check_memory(checked: Sequence[CheckedRun]) -> None:
    peak = max((run.memory for run in checked), default=0)
    if peak > total_memory():
        raise InputError(
            f"A run would need about {peak / 1e9:,.1f} GB of memory, "
            f"and there is {total_memory() / 1e9:,.1f} GB.",
            "Use a smaller model, batch or corpus.",
        )


def _new_run(planned: PlannedRun, checked: CheckedRun, launcher: Launcher) -> NewRun:
    return NewRun(
        arm=planned.arm,
        config=store_config(checked.config),
        point=planned.point,
        published=PublishedScore(**planned.published.model_dump()) if planned.published else None,
        memory_estimate=checked.memory,
        device_memory_estimate=checked.device_memory,
        launcher=launcher,
    )


def requeue(store: Store, runs: Sequence[Run]) -> None:
    """Queue runs again for this launcher, skipping any whose state changed since it was read."""
    queued = RunChanges(
        state="queued",
        error=None,
        bad_input=False,
        stop_wanted=False,
        note="",
        launcher=this_launcher(),
    )
    for run in runs:
        store.update(run.id, queued, if_state=[run.state])
