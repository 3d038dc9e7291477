"""The next trial of a search, from Optuna, and its pruning thresholds.

The Optuna study is rebuilt from the stored trials each time, seeded by the trial's number, so it
keeps no state that a kill could lose.

A high learning rate looks poor until it has decayed, so median pruning would favour low ones. The
thresholds come from the slowest starter among the better half of the finished trials.
"""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState

from agpt_core.base.errors import InputError
from agpt_core.experiment.metrics import LossMetric, ScoreMetric
from agpt_core.experiment.outcome import PROBE_CURVE
from agpt_core.experiment.search import Dimension, Range, Search, SearchPlan, Space
from agpt_core.experiment.settings import LENGTH_KEYS, Settings
from agpt_core.runs.comparison.trials import ranked, score_of, trial_metric
from agpt_core.runs.curves import Curves
from agpt_core.runs.launching import check_inputs, checked_runs
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import NewRun, Run

_TPE_TRIES = 10  # then random sampling, as TPE can keep proposing points already tried

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Observation(NamedTuple):
    point: Settings
    objective: float | None = None
    """To be minimized. None for a trial that was pruned, failed or is pending."""
    is_pending: bool = False


def suggestions(space: Space, observed: Sequence[Observation], seed: int) -> Iterator[Settings]:
    """Points for the next trial, the most promising first. It never ends."""
    distributions = {key: _distribution(dimension) for key, dimension in space.items()}
    trials = [_frozen(observation, space, distributions) for observation in observed]
    for attempt in itertools.count():
        if attempt == 0 and len(observed) < _startup_trials(space):
            yield _latin_hypercube_point(space, len(observed), seed)
            continue
        state = np.random.SeedSequence([seed, len(observed), attempt]).generate_state(1)
        use_tpe = attempt < _TPE_TRIES
        study = optuna.create_study(sampler=_sampler(int(state[0]), use_tpe))
        if use_tpe:
            study.add_trials(trials)
        asked = study.ask(distributions).params
        yield {key: _value(dimension, asked[key]) for key, dimension in space.items()}


def _sampler(seed: int, use_tpe: bool) -> optuna.samplers.BaseSampler:
    if not use_tpe:
        return optuna.samplers.RandomSampler(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that these options are experimental
        return optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=1, multivariate=True, constant_liar=True
        )


def _startup_trials(space: Space) -> int:
    return 3 + 2 * len(space)


def _latin_hypercube_point(space: Space, number: int, seed: int) -> Settings:
    """The startup trials cover each range evenly, where random sampling would leave gaps."""
    count = _startup_trials(space)
    random = np.random.default_rng(seed)
    point = {}
    for key, dimension in space.items():
        share = (int(random.permutation(count)[number]) + 0.5) / count
        if isinstance(dimension, Range):
            point[key] = dimension.rounded(dimension.value_at(share))
        else:
            point[key] = dimension[int(share * len(dimension))]
    return point


def _distribution(dimension: Dimension) -> BaseDistribution:
    if not isinstance(dimension, Range):
        return CategoricalDistribution(range(len(dimension)))
    if dimension.whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def _value(dimension: Dimension, asked: Any) -> Any:
    return dimension.rounded(asked) if isinstance(dimension, Range) else dimension[asked]


def _frozen(
    observation: Observation, space: Space, distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    """A point lacks the keys that its run did not use."""
    params = {}
    for key, value in observation.point.items():
        dimension = space[key]
        if isinstance(dimension, Range):
            params[key] = value
        elif value in dimension:
            params[key] = dimension.index(value)
    state = TrialState.PRUNED if observation.objective is None else TrialState.COMPLETE
    return optuna.trial.create_trial(
        state=TrialState.RUNNING if observation.is_pending else state,
        value=observation.objective,
        params=params,
        distributions={key: distributions[key] for key in params},
    )


_PRUNE_AT = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_MARGIN = 1.05
_MIN_FINISHED = 3
# If these vary, intermediate losses do not predict the final ranking.
_NO_PRUNING_KEYS = ("corpus.", *LENGTH_KEYS, "train.schedule")


def prune_thresholds(
    store: Store, search: Search, known: Sequence[Run]
) -> tuple[tuple[float, float], ...]:
    """Fractions of a trial's steps, each with the highest validation loss allowed there."""
    metric = trial_metric(search, known)
    if not isinstance(metric, LossMetric):  # a high loss need not mean a poor score
        return ()
    finished = ranked(known, metric)
    varies_curves = any(key.startswith(_NO_PRUNING_KEYS) for key in search.space)
    if len(finished) < _MIN_FINISHED or varies_curves:
        return ()
    losses = []
    for run in finished[: (len(finished) + 1) // 2]:
        curve = Curves(store, run.id).read().get(PROBE_CURVE)
        if curve is None:  # it took no steps
            return ()
        losses.append(np.interp(_PRUNE_AT, curve["step"] / curve["step"][-1], curve["value"]))
    highest = _MARGIN * np.max(losses, axis=0)
    return tuple(zip(_PRUNE_AT, highest.round(4).tolist(), strict=True))


def _observation(trial: Run, metric: ScoreMetric) -> Observation:
    score = score_of(trial, metric)
    return Observation(trial.point, None if score is None else metric.as_loss(score))


_MAX_TRIES = 200


class Proposer:
    def __init__(self, store: Store, plan: SearchPlan, *, is_local: bool) -> None:
        self.store = store
        self.plan = plan
        self.is_local = is_local
        self.last_error: InputError | None = None
        """Why the last invalid point was skipped."""

    def known(self, trials: Sequence[Run]) -> Sequence[Run]:
        """The trials that the sampler sees for the next one, which so waits for them."""
        return trials[: max(0, len(trials) + 1 - self.plan.search.parallel)]

    def next_trial(self, trials: Sequence[Run]) -> NewRun | None:
        """None if every point that can run has been tried."""
        search = self.plan.search
        known = self.known(trials)
        metric = trial_metric(search, known)
        observed = [_observation(run, metric) for run in known]
        # Whether one of the rest has ended by now is an accident of timing.
        observed += [Observation(run.point, is_pending=True) for run in trials[len(known) :]]
        tried = [run.point for run in trials]
        for point in itertools.islice(suggestions(search.space, observed, search.seed), _MAX_TRIES):
            if point in tried:
                continue
            run = self._checked(point, tried)
            if not run and self.last_error and trials:
                # The point is to blame only if the inputs are sound, and it then fails again.
                check_inputs(self.store, trials[:1])
                run = self._checked(point, tried)
            if run:
                return self._as_trial(run, trials)
            tried.append(point)
        return None

    def _checked(self, point: Settings, tried: Sequence[Settings]) -> NewRun | None:
        """None if the point cannot run, or comes to one that has been tried."""
        try:
            planned = self.plan.trial(point)
            if planned.point not in tried:
                return checked_runs(self.store, [planned], is_local=self.is_local)[0]
        except InputError as error:
            self.last_error = error
        return None

    def _as_trial(self, run: NewRun, trials: Sequence[Run]) -> NewRun:
        thresholds = prune_thresholds(self.store, self.plan.search, self.known(trials))
        number = max((earlier.trial or 0 for earlier in trials), default=0) + 1
        return replace(run, trial=number, config=replace(run.config, prune_thresholds=thresholds))
