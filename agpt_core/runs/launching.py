"""From planned runs to what the store queues, for all that launches or extends an experiment."""

import os
from collections.abc import Sequence

from agpt_core.base.errors import InputError
from agpt_core.base.machine import memory_timeout, total_memory, usable_cores
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.pipeline import store_config
from agpt_core.experiment.plan import PlannedRun
from agpt_core.experiment.preflight import CheckedRun, check_runs
from agpt_core.experiment.workspaces import CachingWorkspace
from agpt_core.runs.queue.processes import this_install
from agpt_core.runs.queue.scheduling import check_devices
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import NewRun, PublishedScore, Run, RunChanges

_CLUSTER_VARIABLES = "DASK_DISTRIBUTED__COMM__"


def cluster_environment(scheduler: str | None) -> dict[str, str]:
    """What it takes to reach the scheduler, which must answer."""
    if not scheduler:
        return {}
    from agpt_core.runs.queue.cluster.connection import check_cluster

    check_cluster(scheduler)
    return {k: v for k, v in os.environ.items() if k.startswith(_CLUSTER_VARIABLES)}


def workspace_of(store: Store) -> CachingWorkspace:
    return CachingWorkspace(Cache(store.home), usable_cores())


def checked_runs(
    store: Store,
    planned: Sequence[PlannedRun],
    checked: Sequence[CheckedRun] | None = None,
    *,
    is_local: bool,
) -> list[NewRun]:
    """Bad input is refused here, before anything is queued, unless it is `checked` already."""
    checked = checked or check_runs([run.config for run in planned], workspace_of(store))
    usable_cores()  # a bad variable must fail here, not in the supervisor
    memory_timeout()
    if is_local:
        _check_memory(checked)
        check_devices(run.config.train.device for run in checked)
    return list(map(_new_run, planned, checked))


def _check_memory(checked: Sequence[CheckedRun]) -> None:
    most = max((run.memory for run in checked), default=0)
    if most > total_memory():
        raise InputError(
            f"A run would need about {most / 1e9:,.1f} GB of memory, "
            f"and there is {total_memory() / 1e9:,.1f} GB.",
            "Use a smaller model, batch or corpus.",
        )


def _new_run(planned: PlannedRun, checked: CheckedRun) -> NewRun:
    return NewRun(
        arm=planned.arm,
        config=store_config(checked.config),
        point=planned.point,
        published=PublishedScore(**planned.published.model_dump()) if planned.published else None,
        memory_estimate=checked.memory,
        device_memory_estimate=checked.device_memory,
        launcher=this_install(),
    )


def requeue(store: Store, runs: Sequence[Run]) -> None:
    """Each that is still in the state that it was read in. This install will carry it out."""
    queued = RunChanges(
        state="queued",
        error=None,
        bad_input=False,
        stop_wanted=False,
        note="",
        launcher=this_install(),
    )
    for run in runs:
        store.update(run.id, queued, if_state=[run.state])
