"""From a preset and its overrides to runs: arms × sweep × seeds."""

import functools
import itertools
import math
import pkgutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError, suggest
from agpt_core.base.limits import MAX_RUNS_PER_EXPERIMENT
from agpt_core.experiment.config import (
    RealText,
    RunConfig,
    Task,
    large_vocabulary_note,
    parse_value,
    resolve,
    schema,
    split_assignment,
)
from agpt_core.experiment.pipeline import is_random, settings_identity, used_settings
from agpt_core.experiment.plugins import plugin_evaluators, plugin_keys, use_plugins
from agpt_core.experiment.presets import (
    MAX_SEED,
    Arm,
    Preset,
    Published,
    absolute_plugin,
    anchored,
    anchored_sweep,
)
from agpt_core.experiment.pretrained import pretrained_checkpoint
from agpt_core.experiment.settings import (
    CORPUS_KEYS,
    FILE_KEYS,
    Settings,
    format_value,
    merge,
)
from agpt_core.models.checkpoint import read_checkpoint
from agpt_core.models.kinds import HF_KIND, MODELS
from agpt_core.text.hub import is_hf
from agpt_core.text.sources import NAMED, absolute_path, is_available
from agpt_core.training.options import FAST_PATH, OPTIMIZER_KEYS, RECIPES

Sweep = dict[str, list[Any]]

# The store is a layer above, and is opened only for a plan that names a run.
_RUN_FILE_LOOKUP = "agpt_core.runs.store.lookup:locate_run_file"

_HIGHEST_FINE_TUNING_LR = 1e-3

RECIPE_KEYS = [f"train.{key}" for key in RECIPES["published"]]

# The protocol and early stopping can override these. A preset keeps them as they were asked for,
# so that running it with another protocol is the same as a new launch.
SPLIT_KEYS = ("corpus.holdout", "corpus.validation")


@dataclass(frozen=True)
class Overrides:
    """Changes to a preset, as the options of `agpt run` give them.

    Args:
        settings: Values by dotted key, for every arm (`--set`).
        sweep: Lists of values by dotted key (`--sweep`).
        arms: Run only these (`--arm`).
        seeds: In place of the preset's (`--seeds`).

    Example:
        Overrides({"train.steps": 20}, sweep={"train.lr": [0.01, 0.02]}, seeds=(1, 2, 3))
    """

    settings: Settings = field(default_factory=dict)
    sweep: Sweep = field(default_factory=dict)
    arms: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()


@dataclass(frozen=True)
class PlannedRun:
    arm: str
    config: RunConfig
    point: Settings
    """Its values of the swept keys that it uses."""
    published: Published | None


@dataclass(frozen=True)
class Plan:
    preset: Preset
    """With the overrides applied and every value resolved, so that it gives these runs again."""
    runs: list[PlannedRun]
    notes: list[str]
    names_runs: bool = False
    """Whether it was given a run's id or name, which stood for one in the store at `AGPT_HOME`."""


def parse_seeds(text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if not words or not all(w.isdecimal() and len(w) < 20 and int(w) <= MAX_SEED for w in words):
        raise InputError(f"{text!r} is not a list of seeds.", "Give whole numbers, as in 42,44.")
    return tuple(map(int, words))


def parse_sweep(assignments: Iterable[str], folder: Path) -> Sweep:
    """From words like `trie.depth=16,32`."""
    sweep = {}
    for assignment in assignments:
        key, listed = split_assignment(assignment, "--sweep")
        words = [word for word in listed.strip("[] ").split(",") if word.strip()]
        if not words:
            raise InputError(
                f"--sweep {assignment} has no values.", "List them, as in trie.depth=16,32."
            )
        sweep[key] = [parse_value(key, word) for word in words]
    return anchored_sweep(sweep, folder)


def make_plan(
    preset: Preset, overrides: Overrides | None = None, *, run_plugins: bool = True
) -> Plan:
    """Check a preset, and expand it into a config for each run. No corpus is read.

    A relative path starts at the current folder. `model.init` and `synth.path` may also be the id
    or name of a run in the store at `AGPT_HOME`.

    Args:
        preset: From `load_preset`.
        overrides: Changes to it.
        run_plugins: If true, the plan holds the plugins as they are at this call. If false, no
            user code runs, no pretrained model is fetched, and their keys go unchecked.

    Example:
        plan = make_plan(load_preset("quickstart"), Overrides(arms=("real", "wrap")))
        print([(run.arm, run.config.seed) for run in plan.runs])
    """
    overrides = overrides or Overrides()
    planner = _Planner(*with_paths(preset, overrides, run_plugins), run_plugins)
    candidates = _with_common_split(planner.candidates())
    distinct = _distinct(candidates, preset.baseline)
    if not distinct:
        raise InputError("No arm has anything to sample.", "Set synth.method, for example to wrap.")
    kept_arms = {run.arm for run in distinct}
    resolved = planner.resolved_preset([run for run in candidates if run.arm in kept_arms])
    runs = _for_each_seed(distinct, planner.seeds)
    return Plan(resolved, runs, planner.notes(distinct), _names_runs(preset, overrides))


def _is_a_run(key: str, value: Any) -> bool:
    if not (key in FILE_KEYS and isinstance(value, str) and value) or is_hf(value):
        return False
    return not Path(anchored({key: value}, Path.cwd())[key]).is_absolute()


def _names_runs(preset: Preset, overrides: Overrides) -> bool:
    tables = [preset.settings, preset.sweep, *(arm.settings for arm in preset.arms.values())]
    return any(
        _is_a_run(key, value)
        for table in tables
        for key, given in (table | overrides.settings | overrides.sweep).items()
        for value in (given if isinstance(given, list) else [given])
    )


def path_of(key: str, value: Any, fetch: bool = True) -> Any:
    """The absolute path of a file or of a run's file, if `key` takes one. Otherwise `value`.

    With `fetch`, a pretrained model becomes the path of its checkpoint.
    """
    if not (isinstance(value, str) and Path(value).is_absolute()):
        value = anchored({key: value}, Path.cwd())[key]
    if key == "model.init" and is_hf(value):
        return absolute_path(str(pretrained_checkpoint(value)), Path.cwd()) if fetch else value
    if _is_a_run(key, value):
        return pkgutil.resolve_name(_RUN_FILE_LOOKUP)(key, value)
    return value


def with_paths(
    preset: Preset, overrides: Overrides, fetch: bool = True
) -> tuple[Preset, Overrides]:
    """Both, with absolute paths in place of relative ones, and of runs' ids and names."""

    def located(settings: Settings) -> Settings:
        return {key: path_of(key, value, fetch) for key, value in settings.items()}

    def swept(sweep: Sweep) -> Sweep:
        return {
            key: [path_of(key, value, fetch) for value in values] for key, values in sweep.items()
        }

    def unless_overridden(table: Settings) -> Settings:
        """A run that is not used need not exist."""
        given = overrides.settings.keys() | overrides.sweep.keys()
        return {k: v for k, v in table.items() if k not in FILE_KEYS or k not in given}

    arms = {
        name: arm.model_copy(update={"settings": located(unless_overridden(arm.settings))})
        for name, arm in preset.arms.items()
        if name in overrides.arms or not overrides.arms
    }
    changes = {
        "settings": located(unless_overridden(preset.settings)),
        "arms": preset.arms | arms,
        "plugins": [absolute_plugin(plugin, Path.cwd()) for plugin in preset.plugins],
        "sweep": swept(unless_overridden(preset.sweep)),
    }
    own = replace(overrides, settings=located(overrides.settings), sweep=swept(overrides.sweep))
    return preset.model_copy(update=changes), own


class _Planner:
    def __init__(self, preset: Preset, overrides: Overrides, run_plugins: bool) -> None:
        check_overrides(preset, overrides)
        self.preset = preset
        self.overrides = overrides
        self.arms = [arm for arm in preset.arms if arm in overrides.arms or not overrides.arms]
        self.seeds = list(dict.fromkeys(overrides.seeds or preset.seeds))
        self.sweep = {
            key: values
            for key, values in (preset.sweep | overrides.sweep).items()
            if key not in overrides.settings
        }
        self._check_size()
        self.unloaded_plugins = bool(preset.plugins) and not run_plugins
        pinned = use_plugins(preset.plugins if run_plugins else ())
        self.plugins = pinned or tuple(preset.plugins)
        self.has_evaluators = bool(plugin_evaluators(pinned))
        self.init_checkpoint = functools.cache(_InitCheckpoint)

    def _check_size(self) -> None:
        count = len(self.arms) * len(self.seeds) * math.prod(map(len, self.sweep.values()))
        if count > MAX_RUNS_PER_EXPERIMENT:
            raise InputError(
                f"That is {count:,} runs, past the limit of {MAX_RUNS_PER_EXPERIMENT:,}.",
                "Sweep fewer values.",
            )

    def config_of(self, *layers: Settings) -> RunConfig:
        settings = merge(self.preset.settings, *layers)
        init = settings.get("model.init")
        if is_hf(init):  # it has not been fetched
            settings = {"model.kind": HF_KIND} | settings
        elif isinstance(init, str):
            settings = self.init_checkpoint(init).settings() | settings
        config = resolve(settings, unloaded_plugins=self.unloaded_plugins)
        if config.init and not is_hf(init):
            self.init_checkpoint(config.init).check_fits(config)
        if plugin_keys(used_settings(config)) or (self.has_evaluators and config.until == "eval"):
            return replace(config, plugins=self.plugins)
        return config

    def candidates(self) -> list[PlannedRun]:
        """A run for each arm at each point of the sweep. Some may be identical."""
        runs = []
        for name in self.arms:
            arm = self.preset.arms[name]
            as_published = self._published_identities(arm)
            for point in _grid(self.sweep):
                config = self.config_of(arm.settings, point, self.overrides.settings)
                if config.task is Task.SAMPLE and isinstance(config.text, RealText):
                    continue
                used = used_settings(config)
                own_point = {key: used[key] for key in point if key in used}
                published = arm.published if settings_identity(config) in as_published else None
                runs.append(PlannedRun(name, config, own_point, published))
        return runs

    def _published_identities(self, arm: Arm) -> set[str]:
        """A published figure applies only to the runs of the unchanged preset."""
        if not arm.published:
            return set()
        configs = (self.config_of(arm.settings, point) for point in _grid(self.preset.sweep))
        return set(map(settings_identity, configs))

    def notes(self, runs: list[PlannedRun]) -> list[str]:
        used_keys = {key for run in runs for key in used_settings(run.config)}
        kept_arms = {run.arm for run in runs}
        changed = [*self.overrides.settings, *self.sweep]
        notes = [f"No run uses {key}." for key in changed if key not in used_keys]
        for arm in self.arms:
            if arm not in kept_arms:
                notes.append(f"The arm {arm} only duplicates the runs of other arms.")
        if "train.recipe" in self.overrides.settings | self.overrides.sweep:
            own = merge(self.preset.settings, *(self.preset.arms[a].settings for a in self.arms))
            if fixed := [key for key in RECIPE_KEYS if key in own]:
                notes.append(
                    f"The preset's own {', '.join(fixed)} take precedence over train.recipe."
                )
        tuned = (run.config for run in runs if run.config.kind.name == HF_KIND)
        if any(c.task is Task.TRAIN and c.train.lr > _HIGHEST_FINE_TUNING_LR for c in tuned):
            notes.append("That train.lr will undo a model's pretraining. Fine-tune at about 5e-5.")
        # The size of a vocabulary of characters is known only once the text is read.
        configs = [run.config for run in runs if run.config.corpus.tokenizer in ("bpe", "word")]
        if not any(config.train.sampled for config in configs):
            advice = {large_vocabulary_note(config, config.corpus.vocab_size) for config in configs}
            notes += filter(None, advice)
        return notes

    def resolved_preset(self, runs: list[PlannedRun]) -> Preset:
        names = dict.fromkeys(run.arm for run in runs)
        arms = {name: self._resolved_arm([r for r in runs if r.arm == name]) for name in names}
        changes = {
            "settings": {},
            "arms": arms,
            "seeds": self.seeds,
            "plugins": list(self.plugins),
            "sweep": self.sweep,
            "baseline": self.preset.baseline if self.preset.baseline in arms else None,
        }
        return self.preset.model_copy(update=changes)

    def _resolved_arm(self, runs: list[PlannedRun]) -> Arm:
        own = self.preset.arms[runs[0].arm].settings
        given = merge(self.preset.settings, own, self.overrides.settings)
        settings = _resolved_settings(given, [run.config for run in runs], self.sweep)
        published = runs[0].published if all(run.published for run in runs) else None
        return Arm(settings=settings, published=published)


_INHERITED_CORPUS_KEYS = ("tokenizer", "vocab_size")


class _InitCheckpoint:
    """What the checkpoint of `model.init` brings to a run's settings, and what it fixes."""

    def __init__(self, path: str) -> None:
        checkpoint = read_checkpoint(Path(path))
        self.name = Path(path).name
        self.description = checkpoint.description
        self.fixed: dict[str, object] = {"kind": self.description.model.get("kind")}
        if self.fixed["kind"] in MODELS:  # a plugin's may not have been loaded
            self.fixed |= checkpoint.options().fixed()

    def settings(self) -> Settings:
        """Defaults for the run, which its own settings override."""
        inherited = {f"model.{name}": value for name, value in self.description.model.items()}
        trained_on = self.description.config.get("corpus", {})
        for name in _INHERITED_CORPUS_KEYS:
            if name in trained_on:
                inherited[f"corpus.{name}"] = trained_on[name]
        return inherited

    def check_fits(self, config: RunConfig) -> None:
        wanted = {"kind": config.kind.name, **config.model.fixed()}
        for name, held in self.fixed.items():
            if wanted.get(name, held) != held:
                raise InputError(
                    f"{self.name} has model.{name} = {format_value(held)}, "
                    f"not {format_value(wanted[name])}.",
                    "The checkpoint fixes that key: leave it unset.",
                )


def check_overrides(preset: Preset, overrides: Overrides) -> None:
    for name in overrides.arms:
        if name not in preset.arms:
            hint = "Repeat --arm for each one." if "," in name else suggest(name, preset.arms)
            raise InputError(f"{preset.name} has no arm {name}.", hint)
    for key in overrides.sweep.keys() & overrides.settings.keys():
        raise InputError(f"{key} is both swept and set.", "Keep one of the two.")


def _grid(sweep: Sweep) -> list[Settings]:
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def _with_common_split(runs: list[PlannedRun]) -> list[PlannedRun]:
    """If one run sets the validation slice aside to stop early, all do, to train on one text."""
    if all(run.config.train.patience is None for run in runs):
        return runs
    return [run if run.config.corpus.validation else _with_validation(run) for run in runs]


def _with_validation(run: PlannedRun) -> PlannedRun:
    corpus = run.config.corpus.model_copy(update={"validation": True})
    return replace(run, config=replace(run.config, corpus=corpus), published=None)


def _distinct(runs: list[PlannedRun], baseline: str | None) -> list[PlannedRun]:
    """Of runs with identical settings, keep the baseline's, or else the first."""
    identities = [settings_identity(run.config) for run in runs]
    kept: dict[str, int] = {}
    for place in sorted(range(len(runs)), key=lambda place: runs[place].arm != baseline):
        kept.setdefault(identities[place], place)
    return [runs[place] for place in sorted(kept.values())]


def _for_each_seed(runs: list[PlannedRun], seeds: list[int]) -> list[PlannedRun]:
    """Seed by seed, for an early first answer."""
    random_runs = [run for run in runs if is_random(run.config)]
    seeded = []
    for seed in seeds:
        for run in runs if seed == seeds[0] else random_runs:
            seeded.append(replace(run, config=replace(run.config, seed=seed)))
    return seeded


def _resolved_settings(
    given: Settings, configs: Sequence[RunConfig], swept: Collection[str]
) -> Settings:
    """Each value that an arm's runs use, except those that are derived from a swept key."""
    values: dict[str, list[Any]] = {}
    for config in configs:
        for key, value in used_settings(config).items():
            values.setdefault(key, []).append(value)
    settings = {key: value for key, value in given.items() if key in values}
    for key, seen in values.items():
        if all(value == seen[0] for value in seen):
            settings[key] = seen[0]
    for key in SPLIT_KEYS:
        settings[key] = given.get(key, schema()[key].default)
    settings["train.patience"] = given.get("train.patience")  # it cuts the text of any arm
    for key in {f"train.{name}" for name in FAST_PATH} - given.keys():
        settings.pop(key, None)  # or another model.kind would inherit the transformer's
    return {key: value for key, value in settings.items() if value is not None and key not in swept}


def without_recipe_defaults(preset: Preset) -> Preset:
    """A resolved preset without its recipe's own values, so that another recipe takes effect."""
    arms = {}
    for name, arm in preset.arms.items():
        recipe = arm.settings.get("train.recipe")
        implied = used_settings(resolve({"train.recipe": recipe})) if recipe else {}
        optimizers = preset.sweep.get("train.optimizer", ())
        tables = [arm.settings, *({"train.optimizer": name} for name in optimizers)]
        # A plugin's optimizer may have defaults of its own.
        if any("train.optimizer" in plugin_keys(table) for table in tables):
            implied = {
                k: v for k, v in implied.items() if k.partition(".")[2] not in OPTIMIZER_KEYS
            }
        if kind := MODELS.components.get(arm.settings.get("model.kind", "")):  # and so may this
            own = {f"train.{key}" for key in kind.train_defaults}
            implied = {key: value for key, value in implied.items() if key not in own}
        kept = {
            key: value
            for key, value in arm.settings.items()
            if key not in RECIPE_KEYS or implied.get(key) != value
        }
        arms[name] = Arm(settings=kept, published=arm.published)
    return preset.model_copy(update={"arms": arms})


def input_paths(plan: Plan) -> set[Path]:
    used = (used_settings(run.config) for run in plan.runs)
    named = (settings.get(key) for settings in used for key in CORPUS_KEYS + FILE_KEYS)
    return {Path(name) for name in named if name and name not in NAMED and not is_hf(name)}


def check_paths(plan: Plan) -> None:
    """Check that the inputs exist, without reading them."""
    for path in input_paths(plan):
        if not is_available(str(path)):
            raise InputError(f"There is no corpus at {path}.", "Check the path.")
