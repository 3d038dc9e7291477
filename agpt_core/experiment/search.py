"""Planning a search: trials on the validation slice, then a confirmation on the held-out text.

Nothing that chooses a winner reads the held-out text, and no seed that chose it confirms it.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from agpt_core.base.errors import InputError, suggest
from agpt_core.base.limits import MAX_TRIALS
from agpt_core.evaluation.evaluators import built_in_modules
from agpt_core.evaluation.options import PAIRS_ACCURACY
from agpt_core.experiment.config import (
    Key,
    RunConfig,
    Task,
    parse_value,
    schema,
    split_assignment,
    unknown_key,
)
from agpt_core.experiment.metrics import LOSSES
from agpt_core.experiment.pipeline import used_settings
from agpt_core.experiment.plan import (
    Overrides,
    PlannedRun,
    check_overrides,
    make_plan,
    path_of,
    with_paths,
)
from agpt_core.experiment.plugins import plugin_evaluators, use_plugins
from agpt_core.experiment.presets import Arm, Preset, anchored_sweep
from agpt_core.experiment.settings import (
    FILE_KEYS,
    RESOURCE_KEYS,
    Settings,
    format_value,
    merge,
    pointed,
)

_EXAMPLES = "Write a range as 1e-3..1e-1:log or 2..6, and a list as 32,64."
_EDGE_SHARE = 0.1
_DIGITS = 3
_MAX_WHOLE = 2**53  # that a float holds exactly

# Any other key of these sections would change the text that trials are scored on.
_FIXED_SECTIONS = ("corpus.", "eval.")
_SEARCHABLE_CORPUS_KEYS = ("corpus.tokenizer", "corpus.vocab_size")


class Range(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    low: float
    high: float
    log: bool = False
    whole: bool = False

    def rounded(self, value: float) -> float:
        """To three significant digits, or to an integer."""
        if self.whole:
            return round(value)
        spacing = abs(value) if self.log else min(abs(value), self.high - self.low)
        if not spacing:
            return value
        places = _DIGITS - 1 - math.floor(math.log10(spacing))
        return min(max(round(value, places), self.low), self.high)

    def value_at(self, share: float) -> float:
        if self.log:
            return self.low * (self.high / self.low) ** share
        return self.low + (self.high - self.low) * share

    def share_below(self, value: float) -> float:
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


Dimension = Range | list[Any]
Space = dict[str, Dimension]


def written_space(assignments: Iterable[str], folder: Path) -> dict[str, Any]:
    """From words like `train.lr=1e-3..1e-1:log`, to what a preset's `[search]` would hold."""
    written: dict[str, Any] = {}
    for assignment in assignments:
        key, text = split_assignment(assignment, "--space")
        written[key] = text.strip()
        if key in FILE_KEYS:
            words = [word.strip() for word in text.split(",") if word.strip()]
            written |= anchored_sweep({key: words}, folder)
    return written


def parse_space(written: dict[str, Any]) -> Space:
    """From values like "1e-3..1e-1:log", "32,64" and [32, 64]. Plugins' keys must be loaded."""
    known = schema()
    space: Space = {}
    for name, value in written.items():
        if name not in known:
            raise unknown_key(name, known)
        _check_searchable(name)
        space[name] = _parse_dimension(known[name], value)
        for tried in extremes(space[name]):
            _check_value(known[name], tried)
    return space


def _check_one_budget(searched: Collection[str], given: Settings) -> None:
    """Of two keys that both say how long to train, one would be ignored."""
    for key, other in itertools.product(searched, [*searched, *given]):
        if other not in merge({other: None}, {key: None}):
            raise InputError(
                f"{key} cannot be searched together with {other}: each sets how long a trial "
                "trains.",
                "Keep one of the two.",
            )


def _check_searchable(name: str) -> None:
    if name.startswith(_FIXED_SECTIONS) and name not in _SEARCHABLE_CORPUS_KEYS:
        raise InputError(
            f"{name} cannot be searched, as all trials must score one text.", "Set it instead."
        )
    if name == "until" or name in RESOURCE_KEYS:
        raise InputError(f"{name} cannot be searched, as it changes no score.", "Set it instead.")


def _parse_dimension(key: Key, written: Any) -> Dimension:
    is_number = int in key.types or float in key.types
    if isinstance(written, str) and is_number and ".." in written:
        return _parse_range(key, written)
    values = written
    if isinstance(written, str):
        words = [word for word in written.strip("[] ").split(",") if word.strip()]
        values = [parse_value(key.name, word) for word in words]
    if not isinstance(values, list) or len(set(map(repr, values))) < 2:
        raise InputError(f"{key.name} = {written} gives a search nothing to choose.", _EXAMPLES)
    return list({repr(value): value for value in values}.values())


def _parse_range(key: Key, written: str) -> Range:
    def refusal(reason: str) -> InputError:
        return InputError(f"{key.name} = {written} is no range: {reason}.", _EXAMPLES)

    bounds, _, scale = written.partition(":")
    scale = scale.strip().lower()
    if scale not in ("", "log"):
        raise refusal("only :log may follow it")
    try:
        low, high = map(float, bounds.split(".."))
    except ValueError:
        raise refusal("it needs two numbers") from None
    whole = float not in key.types
    if not -math.inf < low < high < math.inf:
        raise refusal("its first number must be the lower")
    if scale and low <= 0:
        raise refusal("a log scale starts above 0")
    span = high / low if scale else high - low
    if span == math.inf or (whole and high > _MAX_WHOLE):
        raise refusal("it is too wide")
    if whole and not (low.is_integer() and high.is_integer()):
        raise refusal("this key takes whole numbers")
    return Range(low=low, high=high, log=bool(scale), whole=whole)


def _check_value(key: Key, value: Any) -> None:
    field: Any = key.field
    try:
        TypeAdapter(Annotated[field.annotation, field]).validate_python(value)
        is_possible = not key.choices or value in key.choices
    except ValidationError:
        is_possible = False
    if not is_possible:
        hint = field.description or ""
        raise InputError(f"{key.name} = {format_value(value)} is impossible.", hint)


def extremes(dimension: Dimension) -> list[Any]:
    """A range's two ends, or all of a list."""
    if not isinstance(dimension, Range):
        return dimension
    ends = [dimension.low, dimension.high]
    return list(map(round, ends)) if dimension.whole else ends


def is_numeric(dimension: Dimension) -> bool:
    return all(type(value) in (int, float) for value in extremes(dimension))


def edge_of(dimension: Dimension, value: Any) -> str | None:
    """`low` or `high` if the value is at that edge of its range, so a better may lie beyond."""
    if not is_numeric(dimension):
        return None
    lowest = min(extremes(dimension))
    if isinstance(dimension, Range):
        share = dimension.share_below(value)
    else:
        share = sorted(dimension).index(value) / (len(dimension) - 1)
    if share <= _EDGE_SHARE and lowest != 0:  # no key goes below 0
        return "low"
    return "high" if share >= 1 - _EDGE_SHARE else None


START_ARM = "start"
TRIAL_ARM = "trial"
WINNER_ARM = "winner"

_SEARCH_OPTIONS = ("trials", "parallel", "metric", "each_arm")  # the rest of [search] is its space
_DEFAULT_TRIALS = 20
_MIN_SEEDS = 3
_MIN_ROUNDS = 3  # with more trials at once, too few would learn from earlier ones
TRIAL_SETTINGS = {"eval.protocol": "validation", "eval.corpus": None}


class Search(BaseModel):
    """With its preset, this decides every trial. Timing and interruptions do not."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    space: Space
    trials: int
    parallel: int
    """A trial learns from all but this many of the latest, which may still be running."""
    seed: int
    """The seed of every trial, and of the sampler."""
    checksums: dict[str, str] = {}
    """The checksums at launch of the inputs other than the corpus."""
    metric: str | None = None
    """The score to optimize. By default, the loss."""
    winner: Settings | None = None
    """The point that went to the confirmation. It outlives the removal of its trial."""
    tried: int | None = None
    """How many trials there were by then."""
    keys_by_arm: dict[str, list[str]] = {}
    """If each arm has a search of its own, the keys of the space that it uses."""
    winners: dict[str, Settings] = {}
    """Then, in place of `winner`, each arm's."""

    def by_arm(self) -> dict[str | None, "Search"]:
        """The search of each arm, or this one under None."""
        return {
            arm: self.model_copy(
                update={
                    "space": {key: self.space[key] for key in keys},
                    "winner": self.winners.get(arm),
                }
            )
            for arm, keys in self.keys_by_arm.items()
        } or {None: self}


@dataclass(frozen=True)
class SearchOverrides:
    space: dict[str, Any] = field(default_factory=dict)
    """As in a preset's `[search]`. If it has any key, it takes the place of the preset's."""
    trials: int | None = None
    metric: str | None = None
    each_arm: bool = False


@dataclass(frozen=True)
class SearchPlan:
    preset: Preset
    """Its arms are the starting recipes, and its seeds are the confirmation's."""
    search: Search
    notes: list[str] = field(default_factory=list)
    copies: dict[str, str] = field(default_factory=dict)
    """Kept files, which its runs read in place of the originals."""
    arm: str | None = None
    """In a search of each arm, the one whose trials this plans."""

    def by_arm(self) -> list["SearchPlan"]:
        return [replace(self, search=own, arm=arm) for arm, own in self.search.by_arm().items()]

    def trial(self, point: Settings, *, run_plugins: bool = True) -> PlannedRun:
        overrides = Overrides(
            pointed(point, self.copies) | TRIAL_SETTINGS,
            arms=(self.arm or START_ARM,),
            seeds=(self.search.seed,),
        )
        (run,) = make_plan(self._with_copies(self.preset), overrides, run_plugins=run_plugins).runs
        used = used_settings(run.config)
        own_point = {k: point[k] if k in FILE_KEYS else used[k] for k in point if k in used}
        return PlannedRun(self.arm or TRIAL_ARM, self._pinned(run.config), own_point, None)

    def confirmation(self) -> list[PlannedRun]:
        """The start and the winner, or each arm with its winner. Identical arms run only once."""
        arms = with_winners(self.preset, self.search.winners)
        if not self.search.keys_by_arm:
            arms[WINNER_ARM] = Arm(
                settings=merge(arms[START_ARM].settings, self.search.winner or {})
            )
        runs = make_plan(self._with_copies(self.preset.model_copy(update={"arms": arms}))).runs
        return [replace(run, config=self._pinned(run.config)) for run in runs]

    def pinned_to(self, checked: Mapping[str, RunConfig]) -> "SearchPlan":
        """From now on, inputs that differ from those of each arm's checked run are refused."""
        arms = dict(self.preset.arms)
        checksums: dict[str, str] = {}
        for arm, config in checked.items():
            arms[arm] = Arm(settings=arms[arm].settings | {"corpus.sha256": config.corpus.sha256})
            checksums |= config.checksums
        preset = self.preset.model_copy(update={"arms": arms})
        search = self.search.model_copy(update={"checksums": checksums})
        return SearchPlan(preset, search, self.notes)

    def _with_copies(self, preset: Preset) -> Preset:
        return Preset.model_validate(pointed(preset.model_dump(), self.copies))

    def _pinned(self, config: RunConfig) -> RunConfig:
        return replace(config, checksums=pointed(self.search.checksums, self.copies))


def with_winners(preset: Preset, winners: Mapping[str, Settings]) -> dict[str, Arm]:
    """Its arms, each with its winner's values if it has one."""
    return {
        name: Arm(settings=merge(arm.settings, winners.get(name, {})))
        for name, arm in preset.arms.items()
    }


def plan_search(
    preset: Preset,
    overrides: Overrides,
    wanted: SearchOverrides,
    workers: int,
    *,
    run_plugins: bool = True,
) -> SearchPlan:
    """`workers` is how many runs could go at once. Without its plugins, less is checked."""
    check_overrides(preset, overrides)
    preset, overrides = with_paths(preset, overrides, run_plugins)
    is_checkable = run_plugins or not preset.plugins
    if run_plugins:
        preset = preset.model_copy(update={"plugins": list(use_plugins(preset.plugins))})
    notes: list[str] = []
    each_arm = wanted.each_arm or preset.search.get("each_arm", False)
    if not isinstance(each_arm, bool):
        raise InputError(f"search.each_arm = {each_arm} is impossible.", "Give true or false.")
    if each_arm:
        names = {arm: arm for arm in preset.arms if arm in overrides.arms or not overrides.arms}
        baseline = preset.baseline if preset.baseline in names else next(iter(names))
    else:
        names = {START_ARM: _arm_to_tune(preset, overrides, notes)}
        baseline = START_ARM
    arms = {name: _starting_arm(preset, arm, overrides, notes) for name, arm in names.items()}
    written = _written_space(preset, overrides, wanted)
    space = parse_space(written) if is_checkable else {key: [written[key]] for key in written}
    _check_one_budget(space, overrides.settings)
    if is_checkable:
        for key in space.keys() & FILE_KEYS:
            paths = [path_of(key, value, run_plugins) for value in extremes(space[key])]
            space[key] = written[key] = paths
    trials = _count("trials", wanted.trials or preset.search.get("trials", _DEFAULT_TRIALS))
    default_parallel = max(1, min(workers, trials // _MIN_ROUNDS))
    parallel = _count("parallel", preset.search.get("parallel", default_parallel))
    metric = wanted.metric or preset.search.get("metric")
    if metric is not None and not isinstance(metric, str):
        raise InputError(f"search.metric = {metric} is impossible.", "Name a score, such as bpc.")
    seeds = _confirming_seeds(list(dict.fromkeys(overrides.seeds or preset.seeds)))
    unused_seed = next(seed for seed in itertools.count() if seed not in seeds)
    check_tuning_metric(metric, preset.plugins if is_checkable else None)
    optional = {key: value for key, value in (("metric", metric), ("each_arm", each_arm)) if value}
    changes = {
        "settings": {},
        "arms": arms,
        "baseline": baseline,
        "seeds": seeds,
        "sweep": {},
        "search": {"trials": trials, "parallel": parallel, **optional, **written},
    }
    search = Search(space=space, trials=trials, parallel=parallel, seed=unused_seed, metric=metric)
    plan = SearchPlan(preset.model_copy(update=changes), search, notes)
    used = {arm: list(space) for arm in arms}
    if is_checkable:
        used = {arm: _used_keys(replace(plan, arm=arm), run_plugins) for arm in arms}
    for key in space.keys() - set().union(*used.values()):
        raise InputError(f"No trial would use {key}.", "Search a key that this model has.")
    if not each_arm:
        return plan
    notes += [
        f"The arm {arm} uses no searched key, so it runs as it is." for arm in arms if not used[arm]
    ]
    keys_by_arm = {arm: keys for arm, keys in used.items() if keys}
    return replace(plan, search=search.model_copy(update={"keys_by_arm": keys_by_arm}))


def check_tuning_metric(metric: str | None, plugins: Sequence[str] | None) -> None:
    """Refuse a score that cannot pick a winner. `plugins` is None if they have not been run."""
    if metric == PAIRS_ACCURACY:
        raise InputError(
            "Minimal pairs have no validation part, so a winner would be confirmed on the very "
            "pairs that chose it.",
            f"Tune on the loss. Then: agpt compare --metric {PAIRS_ACCURACY}",
        )
    losses = [loss.name for loss in LOSSES]
    if not metric or metric in losses or plugins is None:
        return
    # An evaluator names its scores only as it runs, so with any but the pairs' a run must tell.
    others = [module for module in built_in_modules() if not module.endswith(".pairs")]
    if not others and not plugin_evaluators(plugins):
        raise InputError(f"This preset has no score {metric}.", suggest(metric, losses))


def _starting_arm(preset: Preset, arm: str, overrides: Overrides, notes: list[str]) -> Arm:
    start = merge(preset.settings, preset.arms[arm].settings, overrides.settings)
    scores_another_text = start.get("eval.protocol") == "whole" and start.get("eval.corpus")
    if start.get("eval.protocol", "heldout") != "heldout" and not scores_another_text:
        note = "The confirmation scores the held-out text, whatever eval.protocol says."
        notes += [] if note in notes else [note]
        del start["eval.protocol"]
    return Arm(settings=start)


def _arm_to_tune(preset: Preset, overrides: Overrides, notes: list[str]) -> str:
    if len(set(overrides.arms)) > 1:
        raise InputError("A search tunes one arm.", "Name one with --arm, or give --each-arm.")
    if overrides.arms:
        return overrides.arms[0]
    arm = preset.baseline or next(iter(preset.arms))
    if len(preset.arms) > 1:
        notes.append(f"Tuning only one arm: {arm}. Name another with --arm, or give --each-arm.")
    return arm


def _written_space(preset: Preset, overrides: Overrides, wanted: SearchOverrides) -> dict[str, Any]:
    """A sweep is a space of lists. A key that is set is no longer searched, unless so asked."""
    if asked := overrides.sweep | wanted.space:
        return asked
    own = {key: value for key, value in preset.search.items() if key not in _SEARCH_OPTIONS}
    written = {k: v for k, v in (own or preset.sweep).items() if k not in overrides.settings}
    if not written:
        raise InputError(
            f"{preset.name} has nothing to search.",
            "Give --space train.lr=1e-3..1e-1:log, or add [search] to the preset.",
        )
    return written


def _count(name: str, value: Any) -> int:
    if type(value) is not int or not 1 <= value <= MAX_TRIALS:
        hint = f"Give a whole number from 1 to {MAX_TRIALS:,}."
        raise InputError(f"search.{name} = {value} is impossible.", hint)
    return value


def _confirming_seeds(seeds: list[int]) -> list[int]:
    """A single seed gives no verdict, so it is topped up to three."""
    if len(seeds) > 1:
        return seeds
    others = (seed for seed in itertools.count(1) if seed not in seeds)
    return [*seeds, *itertools.islice(others, _MIN_SEEDS - 1)]


def _used_keys(plan: SearchPlan, run_plugins: bool) -> list[str]:
    """Those of the space that some trial would use."""
    space = plan.search.space
    configs = [plan.trial({}, run_plugins=run_plugins).config]
    for key, dimension in space.items():
        for value in extremes(dimension):
            with contextlib.suppress(InputError):  # it may fit other values of the other keys
                configs.append(plan.trial({key: value}, run_plugins=run_plugins).config)
    if all(config.task in (Task.BUILD, Task.SAMPLE) for config in configs):
        raise InputError("A search needs a score, and these runs stop before it.", "Unset until.")
    used = {key for config in configs for key in used_settings(config)}
    has_words = any(config.corpus.tokenizer == "word" for config in configs)
    if has_words and any(key.startswith("corpus.") for key in space):
        raise InputError(
            "A search cannot vary a vocabulary of words: each <unk> makes the text easier.",
            "Search among char, byte and bpe.",
        )
    return [key for key in space if key in used]
