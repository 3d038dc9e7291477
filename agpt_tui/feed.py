"""The app's snapshot of the store, which a thread updates incrementally."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from agpt_core.runs.queue.processes import check_queue
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Experiment, Run

_BRIEF_LABEL = 14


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

    @cached_property
    def states(self) -> Counter[str]:
        return Counter(run.state for run in self.runs.values())

    @cached_property
    def outline(self) -> object:
        """It changes with anything but the progress of active runs."""
        at_rest = (run.revision for run in self.runs.values() if not run.is_active)
        return self.states, max(at_rest, default=-1)

    @cached_property
    def _of_one_arm(self) -> set[str]:
        arms = {name: {run.arm for run in runs} for name, runs in self.by_experiment.items()}
        return {name for name in arms if len(arms[name]) == 1}

    def count(self, state: str) -> int:
        return self.states[state]

    def runs_with_models(self, experiment: str | None) -> Iterator[Run]:
        """Those of `experiment` first, then the others from the newest on. Trials come last."""
        newest_first = reversed(self.by_experiment)
        for name in sorted(newest_first, key=lambda name: name != experiment):
            runs = sorted(self.by_experiment[name], key=lambda run: bool(run.trial))
            yield from (run for run in runs if run.has_score)

    def label_of(self, run: Run, *, brief: bool = False) -> str:
        """Its arm, unless it is a sweep's only one, and its point. `brief` may drop the keys."""
        from agpt_core.runs.comparison.labels import setting_words  # it imports numpy

        settings, values = setting_words(run.named_point)
        is_one_arm = settings and run.experiment in self._of_one_arm and not run.trial
        arm = [] if is_one_arm else [run.arm]
        label = " ".join(arm + settings)
        return " ".join(arm + values) if brief and len(label) > _BRIEF_LABEL else label

    def baseline_of(self, run: Run) -> Run | None:
        """The run that it is measured against, on the same seed if there is one.

        That is its row's baseline, or for a try, the best version at the time.
        """
        # These import numpy, which the first frame must not wait for.
        from agpt_core.runs.comparison import group_runs, preset_baseline, searched_metric
        from agpt_core.runs.comparison.history import Try

        experiment = self.experiments[run.experiment]
        if tried := Try.of_run(experiment, run):
            best = self.by_experiment.get(tried.against or "", [])
            met = tried.against_runs if run.id in tried.runs else []
            others = [one for one in best if one.id in met] or best
        else:
            siblings = [one for one in self.by_experiment[run.experiment] if not one.trial]
            baseline = preset_baseline(self.experiments.get, siblings)
            groups = group_runs(siblings, baseline, metric=searched_metric([experiment]))
            own = next((g for g in groups if run in (*g.runs, *g.repeats, *g.twins)), None)
            others = own.against.runs if own and own.against else []
        return min(
            others,
            key=lambda one: (one.state != "done", one.seed != run.seed, one.code != run.code),
            default=None,
        )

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
    snapshot = Snapshot(runs, experiments, revision)
    _ = snapshot.by_experiment, snapshot.outline  # in this thread, and not while a key waits
    return snapshot
