"""Searches: an experiment that queues its trials one by one, then confirms the winner.

A search's whole state is in the store, so any process can resume it after another died.
"""

from agpt_core.base.errors import InputError
from agpt_core.base.machine import usable_cores
from agpt_core.experiment.preflight import check_runs
from agpt_core.experiment.search import SearchPlan
from agpt_core.runs.launching import check_scheduler, workspace_of
from agpt_core.runs.notes import checked_name
from agpt_core.runs.queue.processes import check_queue, queueing
from agpt_core.runs.search.proposals import Proposer
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import NewExperiment, Run


def workers_for(jobs: int | None, scheduler: str | None) -> int:
    """How many runs could go at once."""
    if not scheduler:
        return min(jobs or usable_cores(), usable_cores())
    from agpt_core.runs.queue.cluster.connection import connect

    with connect(scheduler) as client:
        return jobs or max(1, sum(client.nthreads().values()))


def launch_search(
    store: Store,
    plan: SearchPlan,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    name: str = "",
) -> list[Run]:
    """Check the inputs, queue the first trial, and leave the rest to a detached process."""
    check_scheduler(scheduler)
    starts = {run.arm: run.config for run in plan.confirmation()}
    checked = check_runs(list(starts.values()), workspace_of(store))
    plan = plan.pinned_to({arm: run.config for arm, run in zip(starts, checked, strict=True)})
    proposer = Proposer(store, plan.by_arm()[0], is_local=not scheduler)
    first = proposer.next_trial([])
    if not first:
        raise proposer.last_error or InputError("No trial can run.", "Check the search's space.")
    experiment = NewExperiment(
        command="tune",
        preset=plan.preset.model_dump(mode="json"),
        jobs=jobs,
        scheduler=scheduler,
        name=checked_name(name),
        search=plan.search.model_dump(mode="json"),
        search_state="running",
    )
    with queueing(store):
        added = store.add_experiment(experiment, [first])
    check_queue(store)
    return store.runs(added)
