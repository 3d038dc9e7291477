"""The app's snapshot of the store, which a thread updates incrementally."""

from dataclasses import dataclass, field
from functools import cached_property

from agpt_core.runs.queue.processes import check_queue
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Experiment, Run


@dataclass(frozen=True)
class Snapshot:
    runs: dict[str, Run] = field(default_factory=dict)
    experiments: dict[str, Experiment] = field(default_factory=dict)
    """Oldest first."""
    revision: int = -1

    @cached_property
    def by_experiment(self) -> dict[str, list[Run]]:
        grouped: dict[str, list[Run]] = {name: [] for name in self.experiments}
        for run in self.runs.values():
            grouped.get(run.experiment, []).append(run)
        return {name: runs for name, runs in grouped.items() if runs}

    def count(self, state: str) -> int:
        return sum(run.state == state for run in self.runs.values())

    def failed_since(self, before: "Snapshot") -> list[Run]:
        return [
            run
            for run in self.runs.values()
            if run.state in ("failed", "interrupted")
            and not (run.trial and run.state == "failed")  # a search expects some to diverge
            and run.revision > before.revision
            and (run.id not in before.runs or before.runs[run.id].state != run.state)
        ]


def read_snapshot(store: Store, before: Snapshot) -> Snapshot:
    check_queue(store)
    revision = store.revision()
    if revision == before.revision:
        return before
    changed = store.runs(after_revision=before.revision)
    runs = before.runs | {run.id: run for run in changed}
    if len(runs) != store.count():  # some were removed
        runs = {run_id: runs[run_id] for run_id in store.ids() if run_id in runs}
    if before.experiments.keys() == {run.experiment for run in runs.values()}:
        # A change to an experiment counts as one to its runs.
        updated = filter(None, map(store.experiment, {run.experiment for run in changed}))
        experiments = before.experiments | {experiment.id: experiment for experiment in updated}
    else:
        experiments = {experiment.id: experiment for experiment in store.experiments()}
    return Snapshot(runs, experiments, revision)
