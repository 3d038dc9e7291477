"""Listings of the presets and their keys, and about how long a plan takes. They run no plugin."""

import contextlib
import functools
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from agpt_core.base.errors import InputError
from agpt_core.base.machine import cpu_has_bfloat16, usable_cores
from agpt_core.base.tables import Cell, Table
from agpt_core.experiment.config import Key, RunConfig, Task, WalkedText, schema
from agpt_core.experiment.pipeline import used_settings
from agpt_core.experiment.plan import Overrides, Plan, make_plan
from agpt_core.experiment.plugins import plugin_keys
from agpt_core.experiment.presets import (
    Preset,
    find_preset,
    load_preset,
    preset_files,
    preset_text,
    with_common_sections,
)
from agpt_core.experiment.settings import SECTIONS, Settings, format_value
from agpt_core.models.kinds import HF_KIND
from agpt_core.synthesis.methods import NO_METHOD
from agpt_core.text.sources import NAMED, is_available, short_name
from agpt_core.training.options import shard_count

_SHARE_OF_PEAK = 0.62
"""What a training step reaches of a small matrix product's rate."""
_FLOPS_BESIDE_PRODUCTS = 150_000
"""What else a token costs, in the same unit."""
_BFLOAT16_COST = 2 / 3
"""Of a product, as a share of float32's."""
_SECONDS_A_RUN = 0.6
_TYPICAL_TOKENS = 1_000_000
_TYPICAL_SYMBOLS = 100
_SIDE = 64
"""Small enough that BLAS keeps to one thread."""
_PRODUCTS = 32
_MOST_FLOPS = 200e9
"""BLAS may use a matrix unit, as on Apple's chips, which the kernels do not."""


@functools.cache
def _flops_a_second() -> float:
    """Of one core. The best of a few tries, so that busy neighbours do not count."""
    matrices = np.ones((_PRODUCTS, _SIDE, _SIDE), np.float32)
    out = np.empty_like(matrices)
    tries = []
    for _ in range(20):
        began = time.perf_counter()
        np.matmul(matrices, matrices, out=out)
        tries.append(time.perf_counter() - began)
    return _SHARE_OF_PEAK * min(2 * _PRODUCTS * _SIDE**3 / min(tries), _MOST_FLOPS)


def estimated_seconds(plan: Plan) -> float | None:
    """With every core free and the kernels compiled. None where that is not known in advance."""
    configs = [run.config for run in plan.runs]
    if plan.preset.plugins or any(config.train.device != "cpu" for config in configs):
        return None
    if any(config.kind.name == HF_KIND for config in configs):
        return None
    cores = usable_cores()
    each = [_core_seconds(config) for config in configs]
    longest = max(s / _usable_threads(c, cores) for s, c in zip(each, configs, strict=True))
    return max(sum(each) / cores, longest)


def _usable_threads(config: RunConfig, cores: int) -> int:
    if config.train.seconds and not config.train.threads:
        return 1
    shards = shard_count(config.train.batch_size, config.model.seq_len)
    return min(config.train.threads or cores, cores, shards)


def _core_seconds(config: RunConfig) -> float:
    if config.task not in (Task.TRAIN, Task.SCORE) or not config.kind.neural:
        return _SECONDS_A_RUN
    train = config.train
    model = config.model
    corpus_tokens = _rough_size(config.corpus.source)
    symbols = _TYPICAL_SYMBOLS if config.corpus.tokenizer == "char" else config.corpus.vocab_size
    flops = train.flops_per_token(model, model.weight_count(symbols), symbols)
    cost = _BFLOAT16_COST if train.precision == "mixed" and cpu_has_bfloat16() else 1
    seconds_a_token = (cost * flops + _FLOPS_BESIDE_PRODUCTS) / _flops_a_second()
    training = train.steps * train.windows_per_step * model.seq_len * seconds_a_token
    if train.epochs:
        text = config.text
        length = text.options.tokens if isinstance(text, WalkedText) else corpus_tokens
        training = train.epochs * length * seconds_a_token
    if train.flops or train.tokens:
        training = (train.tokens or (train.flops or 0) / max(flops, 1)) * seconds_a_token
    if train.seconds:
        training = train.seconds * (train.threads or 1)
    # Scoring only goes forward, which is a third of the work, but reads each token twice.
    scored = min(config.corpus.holdout * corpus_tokens, config.eval.max_positions or corpus_tokens)
    scoring = scored * (flops + _FLOPS_BESIDE_PRODUCTS) / _flops_a_second() * 2 / 3
    return _SECONDS_A_RUN + training + scoring


def _rough_size(source: str) -> int:
    paths = NAMED[source].paths() if source in NAMED else [Path(source)]
    with contextlib.suppress(OSError):
        return sum(path.stat().st_size for path in paths if path.is_file()) or _TYPICAL_TOKENS
    return _TYPICAL_TOKENS


def about(seconds: float) -> str:
    """To the precision that an estimate deserves."""
    if seconds < 50:
        return f"{max(5, 5 * round(seconds / 5))} s"
    minutes = round(seconds / 60)
    if minutes < 90:
        return f"{minutes if minutes < 10 else 5 * round(minutes / 5)} min"
    return f"{round(minutes / 60)} h"


_OWN = "Yours"
_OTHER = "Other"


@dataclass(frozen=True)
class Listing:
    name: str
    preset: Preset | None
    plan: Plan | None
    text: str
    problem: str = ""
    topic: str = ""
    seconds: float | None = None
    """About how long it takes here."""


def list_preset(name: str) -> Listing:
    preset = None
    text = ""
    try:
        text = preset_text(find_preset(name))
        preset = load_preset(name)
        return Listing(name, preset, make_plan(preset, run_plugins=False), text)
    except InputError as error:
        return Listing(name, preset, None, text, str(error))


def list_presets() -> list[Listing]:
    """By topic: quickstart's first, then the user's own, and those of no topic last."""
    listings = []
    for name, path in preset_files().items():
        listing = list_preset(name)
        topic = listing.preset.topic if listing.preset else ""
        is_own = path.parent == Path.cwd() / "presets" and not topic
        seconds = estimated_seconds(listing.plan) if listing.plan else None
        listings.append(
            replace(listing, topic=_OWN if is_own else topic or _OTHER, seconds=seconds)
        )
    first = listings[0].topic
    return sorted(
        listings,
        key=lambda one: (one.topic != first, one.topic != _OWN, one.topic == _OTHER, one.topic),
    )


def corpora_at_hand(plan: Plan) -> dict[str, bool]:
    return {run.config.corpus.source: is_available(run.config.corpus.source) for run in plan.runs}


def corpus_status(plan: Plan) -> str:
    return ", ".join(
        short_name(source) if at_hand else f"{short_name(source)} (not downloaded)"
        for source, at_hand in corpora_at_hand(plan).items()
    )


def preset_table() -> Table:
    rows: list[list[Cell]] = []
    for listing in map(list_preset, preset_files()):
        if plan := listing.plan:
            question = plan.preset.description or plan.preset.title
            rows.append([listing.name, len(plan.runs), corpus_status(plan), question])
        else:
            rows.append([listing.name, None, None, listing.problem])
    note = "Run one with `agpt run NAME`. Copy one with `agpt presets NAME > mine.toml`."
    return Table(
        title="Presets", columns=["name", "runs", "corpus", "question"], rows=rows, note=note
    )


def key_tables() -> list[Table]:
    rows: dict[str, list[list[Cell]]] = {section: [] for section in SECTIONS}
    for key in schema().values():
        section, _, name = key.name.partition(".")
        if section in rows:
            rows[section].append([name, format_value(key.default), _meaning(key)])
    columns = ["key", "default", "meaning"]
    return [Table(title=f"[{name}]", columns=columns, rows=rows[name], note="") for name in rows]


def _meaning(key: Key) -> str:
    meaning = key.field.description or ""
    if key.choices and bool not in key.types:
        meaning += f" One of: {', '.join(key.choices)}."
    if 0 < len(key.users) < 4:  # more would be nearly all
        meaning += f" For {', '.join(key.users)}."
    return meaning


def distinctions(preset: Preset) -> dict[str, str]:
    """For each arm, the keys that it sets, in a few words."""
    return {
        name: ", ".join(_in_words(key, value) for key, value in arm.settings.items())
        for name, arm in preset.arms.items()
    }


def _in_words(key: str, value: Any) -> str:
    if (key, value) == ("synth.method", NO_METHOD):
        return "the real text"
    if key in ("synth.method", "model.kind"):
        return format_value(value)
    return f"{key.rpartition('.')[2]} {format_value(value)}"


_MOST_RUNS_TO_REPLAN = 100
"""Planning more, once for each key, would keep the form waiting."""


def concise(preset: Preset) -> Preset:
    """A resolved preset as one would write it: without defaults, and with shared values once.

    Each step is kept only if every run's settings stay the same.
    """

    def runs_of(candidate: Preset) -> list[tuple[str, Settings]] | None:
        with contextlib.suppress(InputError):
            plan = make_plan(candidate, Overrides(seeds=(0,)), run_plugins=False)
            return [(run.arm, used_settings(run.config)) for run in plan.runs]
        return None

    def try_moving(items: list[tuple[str, Any]], *, to_sections: bool = False) -> bool:
        nonlocal preset
        candidate = preset.model_copy(deep=True)
        candidate.settings |= items if to_sections else {}
        for arm in candidate.arms.values():
            arm.settings = {k: v for k, v in arm.settings.items() if (k, v) not in items}
        is_same = runs_of(candidate) == runs
        preset = candidate if is_same else preset
        return is_same

    def arm_items() -> list[tuple[str, Any]]:
        return [item for arm in preset.arms.values() for item in arm.settings.items()]

    def distinct(items: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        return list({repr(item): item for item in items}.values())

    if not (runs := runs_of(preset)):
        return with_common_sections(preset)
    # A plugin has not run, so the defaults that it brings to these sections are unknown.
    unknown = {key.partition(".")[0] for _, settings in runs for key in plugin_keys(settings)}
    unknown |= {"train"} if unknown else set()
    items = [item for item in distinct(arm_items()) if item[0].partition(".")[0] not in unknown]
    known = schema()
    try_moving([(k, v) for k, v in items if k in known and v == known[k].default])
    if len(runs) > _MOST_RUNS_TO_REPLAN:
        return with_common_sections(preset)
    for item in items:
        if item in arm_items():
            try_moving([item])
    for item in distinct(arm_items()):
        same_key = [other for other in arm_items() if other[0] == item[0]]
        if same_key.count(item) == len(same_key) >= min(2, len(preset.arms)):
            try_moving([item], to_sections=True)
    return preset
