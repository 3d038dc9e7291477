"""The results of a search's trials. Each has one seed, so they are ranked and never tested."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agpt_core.experiment.metrics import Metrics, ScoreMetric, default_score
from agpt_core.experiment.settings import Settings
from agpt_core.runs.store.records import Experiment, Run

if TYPE_CHECKING:
    from agpt_core.experiment.search import Search


def trial_metric(search: "Search", trials: Sequence[Run]) -> ScoreMetric:
    """The score that the search names. By default perplexity, or bpc if the tokens vary.

    An evaluator's score is known only from a finished trial. Until then, this is the default.
    """
    scored = [run.metrics for run in trials if run.state == "done"]
    if search.metric and scored and (named := scored[0].score_metrics().get(search.metric)):
        return named
    varies_tokens = any(key.startswith("corpus.") for key in search.space)
    return Metrics.bpc if varies_tokens else default_score(scored)


def trials_of(arm: str | None, runs: Sequence[Run]) -> list[Run]:
    """Those of one arm's search or, for None, all."""
    return [run for run in runs if run.trial and arm in (None, run.arm)]


def score_of(trial: Run, metric: ScoreMetric) -> float | None:
    """None for a trial that did not finish."""
    return trial.metrics.get(metric.name) if trial.state == "done" else None


def ranked(trials: Sequence[Run], metric: ScoreMetric) -> list[Run]:
    """The trials that have a score, best first. A tie goes to the earlier."""
    scored = [run for run in trials if score_of(run, metric) is not None]
    return sorted(scored, key=lambda run: (metric.as_loss(run.metrics[metric.name]), run.trial))


@dataclass(frozen=True)
class Findings:
    """One search's results so far."""

    experiment: Experiment
    search: "Search"
    trials: list[Run]
    confirmation: list[Run]
    """The starting recipe's runs and the winner's, once the trials have ended."""
    metric: ScoreMetric
    """The score that the trials are ranked by, with its name, label, direction and format."""
    arm: str | None = None
    """The one that was searched, if each arm was."""

    @classmethod
    def of(cls, experiment: Experiment, runs: Sequence[Run]) -> list["Findings"]:
        """One, or one for each arm that was searched."""
        from agpt_core.experiment.search import Search  # the schema is slow to import

        own = [run for run in runs if run.experiment == experiment.id]
        confirmation = [run for run in own if not run.trial]
        found = []
        for arm, search in Search.model_validate(experiment.search).by_arm().items():
            trials = trials_of(arm, own)
            metric = trial_metric(search, trials)
            found.append(cls(experiment, search, trials, confirmation, metric, arm))
        return found

    def score(self, trial: Run) -> float | None:
        return score_of(trial, self.metric)

    def ranked(self) -> list[Run]:
        """The trials that have a score, best first."""
        return ranked(self.trials, self.metric)

    @property
    def best(self) -> Run | None:
        return next(iter(self.ranked()), None)

    @property
    def winner(self) -> Settings | None:
        """The point that was confirmed, even if its trial is removed. Until then, the best."""
        from agpt_core.experiment.search import WINNER_ARM

        if self.search.winner is not None:
            return self.search.winner
        for run in self.confirmation:  # a search of 0.2.0 did not record it
            if run.arm == WINNER_ARM and not self.arm:
                settings = run.config.settings
                return {key: settings[key] for key in self.search.space if key in settings}
        return self.best.point if self.best else None

    def best_so_far(self) -> list[tuple[int, Run]]:
        """From the first trial that has a score: each one's number, and the best up to it."""
        steps = []
        leaders: list[Run] = []
        for run in self.trials:
            leaders = ranked([*leaders, run], self.metric)[:1]
            if run.trial and leaders and not run.is_active:
                steps.append((run.trial, leaders[0]))
        return steps

    def edges(self) -> dict[str, str]:
        """The keys whose best value lies at the low or the high end of what was tried."""
        from agpt_core.experiment.search import edge_of

        point = self.winner or {}
        found = {key: edge_of(self.search.space[key], value) for key, value in point.items()}
        return {key: edge for key, edge in found.items() if edge}
