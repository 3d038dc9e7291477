"""The runs to report on, and how to compare them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.tables import Table
from agpt_core.runs.comparison import compare, group_runs, preset_baseline, searched_metric
from agpt_core.runs.comparison.groups import Comparison, Group
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.reports.comparisons import comparison_notes, detail_tables, score_tables
from agpt_core.runs.reports.pinned import experiment_preset, runs_preset, write_checkout
from agpt_core.runs.reports.searches import search_notes, trial_table
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import as_repeatable
from agpt_core.runs.store.records import Experiment, Run


@dataclass(frozen=True)
class Report:
    trials: list[Table]
    scores: list[Table]
    details: list[Table]
    notes: list[str]


@dataclass(frozen=True)
class Selection:
    store: Store
    runs: Sequence[Run]
    baseline: str | None = None
    pool_code: bool = False
    metric: str | None = None

    def baseline_name(self) -> str | None:
        return self.baseline or preset_baseline(self.store.experiment, self.runs)

    def metric_name(self) -> str | None:
        return self.metric or searched_metric(self.experiments())

    def comparison(self) -> Comparison:
        baseline, metric = self.baseline_name(), self.metric_name()
        return compare(self.runs, baseline, pool_code=self.pool_code, metric=metric)

    def groups(self) -> list[Group]:
        """The comparison's groups and baselines, with the runs that have no score yet."""
        baseline, metric = self.baseline_name(), self.metric_name()
        return group_runs(self.runs, baseline, pool_code=self.pool_code, metric=metric)

    def report(self, *, with_sd: bool = False) -> Report:
        """`with_sd` gives scores as mean ± sd, in place of mean and range."""
        comparison = self.comparison()
        searches = self.searches()
        notes = search_notes(searches)
        return Report(
            [trial_table(findings) for findings in searches if findings.trials],
            score_tables(comparison, with_sd=with_sd),
            detail_tables(comparison),
            comparison_notes(comparison) + notes,
        )

    def experiments(self) -> list[Experiment]:
        names = dict.fromkeys(run.experiment for run in self.runs)
        return list(filter(None, map(self.store.experiment, names)))

    def searches(self) -> list[Findings]:
        """The full results of each search that has a trial among the runs."""
        with_trials = {run.experiment for run in self.runs if run.trial}
        found = [experiment for experiment in self.experiments() if experiment.id in with_trials]
        return [one for search in found for one in Findings.of(search, self.store.runs(search.id))]

    def preset(self) -> str:
        """A preset file that gives these runs again."""
        experiment = self.only_experiment()
        is_whole = len(self.runs) == len(self.store.runs(experiment.id))
        repeatable = as_repeatable(self.store.home, experiment, self.runs)
        return (experiment_preset if is_whole else runs_preset)(*repeatable)

    def checkout(self, folder: Path) -> list[Path]:
        """Write the runs' kept code into `folder`, with a preset that runs them from there.

        Args:
            folder: It is created if needed. A search's trials count only if selected alone.

        Returns:
            The files written, the preset first.

        Raises:
            InputError: A file exists already, or the code is gone. Nothing is written.

        Example:
            preset, *code = Selection(store, store.runs("gru-1")).checkout(Path("old"))
        """
        runs = [run for run in self.runs if not run.trial] or self.runs
        return write_checkout(*as_repeatable(self.store.home, self.only_experiment(), runs), folder)

    def only_run(self) -> Run:
        if len(self.runs) > 1:
            hint = f"Name one of them, such as {self.runs[0].id}."
            raise InputError(f"That is {len(self.runs)} runs.", hint)
        return self.runs[0]

    def only_experiment(self) -> Experiment:
        first, *others = self.experiments()
        if others:
            hint = f"Name one of them, such as {first.id}."
            raise InputError(f"That is {len(others) + 1} experiments.", hint)
        return first

    def only_search(self) -> list[Findings]:
        """Its findings, which are several if each arm was searched."""
        experiment = self.only_experiment()
        if not experiment.search:
            raise InputError(f"{experiment.id} is no search.", "Name one that `agpt tune` made.")
        runs = self.store.runs(experiment.id)
        return Findings.of(*as_repeatable(self.store.home, experiment, runs))
