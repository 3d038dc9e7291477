"""What a search's trials have found. They have one seed each, so they are ranked, never tested."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agpt_core.runs.store.records import Experiment, Run

if TYPE_CHECKING:
    from agpt_core.experiment.search import Search


def score_of(trial: Run) -> float | None:
    """Bits per character, which hold across tokenizers. None for a trial that did not finish."""
    return trial.metrics.bpc if trial.state == "done" else None


def ranked(trials: Sequence[Run]) -> list[Run]:
    """Those that have a score, the best first. Of equals, the earlier."""
    scored = [run for run in trials if score_of(run) is not None]
    return sorted(scored, key=lambda run: (score_of(run), run.trial))


@dataclass(frozen=True)
class Findings:
    """Of one search, so far."""

    experiment: Experiment
    search: "Search"
    trials: list[Run]
    confirmation: list[Run]
    """The starting recipe's runs and the winner's, once the trials have ended."""

    @classmethod
    def of(cls, experiment: Experiment, runs: Sequence[Run]) -> "Findings":
        from agpt_core.experiment.search import Search  # the schema is slow to import

        own = [run for run in runs if run.experiment == experiment.id]
        trials = [run for run in own if run.trial]
        confirmation = [run for run in own if not run.trial]
        return cls(experiment, Search.model_validate(experiment.search), trials, confirmation)

    @property
    def best(self) -> Run | None:
        return next(iter(ranked(self.trials)), None)

    def best_so_far(self) -> list[tuple[int, Run]]:
        """From the first trial that has a score: each one's number, and the best up to it."""
        steps = []
        leaders: list[Run] = []
        for run in self.trials:
            leaders = ranked([*leaders, run])[:1]
            if run.trial and leaders and not run.is_active:
                steps.append((run.trial, leaders[0]))
        return steps

    def edges(self) -> dict[str, str]:
        """The keys whose best value lies at the low or the high end of what was tried."""
        from agpt_core.experiment.search import edge_of

        point = self.best.point if self.best else {}
        found = {key: edge_of(self.search.space[key], value) for key, value in point.items()}
        return {key: edge for key, edge in found.items() if edge}
