"""From a preset and its overrides to runs: arms × sweep × seeds."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tomli_w

from agpt_core.base.errors import InputError, suggest
from agpt_core.base.limits import MAX_RUNS_PER_EXPERIMENT
from agpt_core.experiment.config import RunConfig, merge, resolve
from agpt_core.experiment.keys import (
    CORPUS_KEYS,
    FILE_KEYS,
    Settings,
    nest,
    parse_value,
    split_assignment,
)
from agpt_core.experiment.plugins import BUILT_IN_KINDS, BUILT_IN_METHODS, load_plugin
from agpt_core.experiment.presets import MAX_SEED, Arm, Preset, Published, anchored_sweep
from agpt_core.models.checkpoint import read_checkpoint
from agpt_core.text.named import NAMED
from agpt_core.text.sources import is_at_hand
from agpt_core.training.options import RECIPES

RECIPE_KEYS = [f"train.{key}" for key in RECIPES["published"]]


@dataclass(frozen=True)
class Overrides:
    settings: Settings = field(default_factory=dict)
    sweep: dict[str, list[Any]] = field(default_factory=dict)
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


def parse_seeds(text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if not words or not all(w.isdecimal() and len(w) < 20 and int(w) <= MAX_SEED for w in words):
        raise InputError(f"{text!r} is no list of seeds.", "Give whole numbers, as in 42,44.")
    return tuple(map(int, words))


def parse_sweep(assignments: Iterable[str], folder: Path) -> dict[str, list[Any]]:
    """From words like `trie.depth=16,32`."""
    sweep = {}
    for assignment in assignments:
        key, values = split_assignment(assignment, "--sweep")
        sweep[key] = [
            parse_value(key, value) for value in values.strip("[] ").split(",") if value.strip()
        ]
        if not sweep[key]:
            raise InputError(
                f"--sweep {assignment} has no values.", "List them, as in trie.depth=16,32."
            )
    return anchored_sweep(sweep, folder)


def make_plan(
    preset: Preset, overrides: Overrides | None = None, *, run_plugins: bool = True
) -> Plan:
    """Check and expand. It reads no corpus and, without `run_plugins`, runs no code."""
    overrides = overrides or Overrides()
    for name in overrides.arms:
        if name not in preset.arms:
            hint = "Repeat --arm for each one." if "," in name else suggest(name, preset.arms)
            raise InputError(f"{preset.name} has no arm {name}.", hint)
    for key in overrides.sweep.keys() & overrides.settings.keys():
        raise InputError(f"{key} is both swept and set.", "Keep one of the two.")
    arms = [arm for arm in preset.arms if arm in overrides.arms or not overrides.arms]
    seeds = list(dict.fromkeys(overrides.seeds or preset.seeds))
    sweep = {
        k: v for k, v in (preset.sweep | overrides.sweep).items() if k not in overrides.settings
    }
    count = len(arms) * len(seeds) * math.prod(map(len, sweep.values()))
    if count > MAX_RUNS_PER_EXPERIMENT:
        limit = f"{MAX_RUNS_PER_EXPERIMENT:,}"
        raise InputError(
            f"That is {count:,} runs, past the limit of {limit}.", "Sweep fewer values."
        )
    for plugin in preset.plugins if run_plugins else ():
        load_plugin(plugin)

    @functools.cache
    def checkpoint_keys(path: str) -> Settings:
        about = read_checkpoint(Path(path)).description
        keys = {f"model.{key}": value for key, value in about.model.items()}
        trained_on = about.config.get("corpus", {})
        return keys | {
            f"corpus.{k}": trained_on[k] for k in ("tokenizer", "vocab_size") if k in trained_on
        }

    def config_of(*layers: Settings) -> RunConfig:
        settings = merge(preset.settings, *layers)
        if isinstance(init := settings.get("model.init"), str):
            settings = checkpoint_keys(init) | settings
        config = resolve(settings, unloaded_plugins=bool(preset.plugins) and not run_plugins)
        built_in = config.method.name in BUILT_IN_METHODS and config.kind.name in BUILT_IN_KINDS
        return replace(config, plugins=() if built_in else tuple(preset.plugins))

    points = _grid(sweep)
    by_arm: dict[str, list[PlannedRun]] = {}
    for name in arms:
        arm, by_arm[name] = preset.arms[name], []
        as_published = {
            config_of(arm.settings, p).identity() for p in _grid(preset.sweep) if arm.published
        }
        for point in points:
            config = config_of(arm.settings, point, overrides.settings)
            used = config.settings()
            published = arm.published if config.identity() in as_published else None
            if config.until != "sample" or config.samples:
                by_arm[name].append(
                    PlannedRun(name, config, {k: used[k] for k in point if k in used}, published)
                )
    runs = _distinct(by_arm, seeds, preset.baseline)
    if not runs:
        raise InputError("No arm has anything to sample.", "Set synth.method, as to wrap.")
    kept = {run.arm for run in runs}
    used_keys = {key for run in runs for key in run.config.settings()}
    notes = [f"No run uses {key}." for key in [*overrides.settings, *sweep] if key not in used_keys]
    notes += [f"The arm {arm} has nothing of its own to run." for arm in arms if arm not in kept]
    if "train.recipe" in overrides.settings.keys() | overrides.sweep.keys():
        own = [preset.settings, *(preset.arms[arm].settings for arm in arms)]
        if fixed := [key for key in RECIPE_KEYS if any(key in settings for settings in own)]:
            notes.append(f"The preset's own {', '.join(fixed)} win over train.recipe.")
    resolved = {
        name: _resolved_arm(
            merge(preset.settings, preset.arms[name].settings, overrides.settings),
            by_arm[name],
            sweep,
        )
        for name in arms
        if name in kept
    }
    baseline = preset.baseline if preset.baseline in kept else None
    changes = {
        "settings": {},
        "arms": resolved,
        "seeds": seeds,
        "sweep": sweep,
        "baseline": baseline,
    }
    return Plan(preset.model_copy(update=changes), runs, notes)


def _grid(sweep: dict[str, list[Any]]) -> list[Settings]:
    return [dict(zip(sweep, values, strict=True)) for values in itertools.product(*sweep.values())]


def _distinct(
    by_arm: dict[str, list[PlannedRun]], seeds: list[int], baseline: str | None
) -> list[PlannedRun]:
    """Seed by seed, for an early first answer. Of arms that coincide, the baseline stays."""
    owners: dict[str, PlannedRun] = {}
    for arm in sorted(by_arm, key=lambda arm: arm != baseline):
        for run in by_arm[arm]:
            owners.setdefault(run.config.identity(), run)
    distinct = [
        run for runs in by_arm.values() for run in runs if owners[run.config.identity()] is run
    ]
    return [
        replace(run, config=replace(run.config, seed=seed))
        for seed in seeds
        for run in distinct
        if run.config.is_random or seed == seeds[0]
    ]


def _resolved_arm(given: Settings, runs: list[PlannedRun], sweep: Settings) -> Arm:
    """Each value that the arm uses. Where it follows from a swept key, it is left to follow."""
    values: dict[str, list[Any]] = {}
    for run in runs:
        for key, value in run.config.settings().items():
            values.setdefault(key, []).append(value)
    constant = {key: seen[0] for key, seen in values.items() if all(v == seen[0] for v in seen)}
    settings = {key: value for key, value in given.items() if key in values} | constant
    published = runs[0].published if all(run.published for run in runs) else None
    return Arm(
        settings={k: v for k, v in settings.items() if v is not None and k not in sweep},
        published=published,
    )


def input_paths(plan: Plan) -> set[Path]:
    used = (run.config.settings() for run in plan.runs)
    named = (settings.get(key) for settings in used for key in CORPUS_KEYS + FILE_KEYS)
    return {Path(source) for source in named if source and source not in NAMED}


def check_paths(plan: Plan) -> None:
    """A quick look, which reads nothing."""
    for path in input_paths(plan):
        if not is_at_hand(str(path)):
            raise InputError(f"There is no corpus at {path}.", "Check the path.")


def following_recipe(preset: Preset) -> Preset:
    """A resolved preset less what its recipe gives anyway, so that another recipe takes effect."""
    arms = {}
    for name, arm in preset.arms.items():
        recipe = arm.settings.get("train.recipe")
        implied = resolve({"train.recipe": recipe}).settings() if recipe else {}
        kept = {
            k: v for k, v in arm.settings.items() if k not in RECIPE_KEYS or implied.get(k) != v
        }
        arms[name] = Arm(settings=kept, published=arm.published)
    return preset.model_copy(update={"arms": arms})


def preset_toml(preset: Preset) -> str:
    """A preset file, with what all arms agree on in its sections."""
    arms = {name: merge(preset.settings, arm.settings) for name, arm in preset.arms.items()}
    first = next(iter(arms.values()))
    common = {
        k: v
        for k, v in first.items()
        if all(k in other and other[k] == v for other in arms.values())
    }
    table = preset.model_dump(include={"title", "description", "seeds", "baseline", "plugins"})
    table = {key: value for key, value in table.items() if value} | nest(common) | {"arms": {}}
    for name, arm in preset.arms.items():
        table["arms"][name] = nest({k: v for k, v in arms[name].items() if k not in common})
        if arm.published:
            table["arms"][name]["published"] = arm.published.model_dump(exclude_none=True)
    for key, values in preset.sweep.items():
        if None in values:
            raise InputError(f"A preset file cannot sweep {key} over none.", "Give it a number.")
    return tomli_w.dumps(table | ({"sweep": preset.sweep} if preset.sweep else {}))
