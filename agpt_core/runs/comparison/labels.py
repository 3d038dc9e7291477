"""What tells runs and groups apart, and the labels that say so."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from pathlib import PurePath
from typing import Any

from agpt_core.experiment.settings import (
    INPUT_KEYS,
    Settings,
    deciding,
    format_value,
    pointed,
    split_pin,
)
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.comparison.groups import Group
from agpt_core.runs.store.records import NewRun, Run
from agpt_core.text.hub import TOKENIZER_FILE

# The corpus's checksum and the keys that a recipe sets already cover these.
_REDUNDANT_KEYS = {"corpus.encoding", "corpus.sha256", "train.recipe", "eval.analyse"}
_REDUNDANT_KEYS |= {"train.timed_steps"}  # it only repeats what train.seconds came to
_REDUNDANT_KEYS |= {"eval.pairs"}  # its score says which pairs it is of
READER_KEYS = (
    "corpus.format",
    "corpus.field",
    "corpus.header",
    "corpus.documents",
    "corpus.include",
)


def identity(run: NewRun) -> Settings:
    """The settings that decide its result. Inputs count by content, not by path."""
    config = run.config
    settings = {k: v for k, v in deciding(config.settings).items() if k not in _REDUNDANT_KEYS}
    for key in INPUT_KEYS:
        if settings.get(key) in config.checksums:
            settings[key] = config.checksums[settings[key]]
    if "train.batch_size" in settings:  # so that a run without these keys differs from one with
        settings["train.precision"] = config.precision
        settings["train.further"] = tuple(settings.get("train.further", ()))
    settings["corpus.source"] = config.settings["corpus.sha256"]
    settings["plugins"] = [config.checksums[plugin] for plugin in config.plugins]
    return settings


def identities(runs: Sequence[Run]) -> list[Settings]:
    """As `identity`, but runs whose corpus came to the same split match, however they asked."""
    asked: dict[Hashable, Settings] = {}
    for run in sorted(runs, key=lambda run: run.number):  # the latest way of asking stands
        settings = run.config.settings
        asked[_split_of(run)] = {key: settings[key] for key in READER_KEYS if key in settings}

    def by_split(run: Run) -> Settings:
        own = {key: value for key, value in identity(run).items() if key not in READER_KEYS}
        return own | asked[_split_of(run)]

    return [by_split(run) for run in runs]


def _split_of(run: Run) -> Hashable:
    """A text and the part of it that was scored show how it was split."""
    settings = run.config.settings
    if not run.metrics.scored_sha256 or settings.get("eval.corpus"):
        return run.id
    # A ready-made test part is scored alike however the training part was shuffled.
    shuffled_by = settings.get("corpus.documents", "none")
    return settings["corpus.sha256"], run.metrics.scored_sha256, shuffled_by


def precision_of(run: Run) -> str:
    """What its steps really had. `train.precision = mixed` gives float32 on some devices."""
    return run.metrics.precision or "float32"


def identity_key(settings: Settings, defaults: Settings) -> str:
    """Defaults are left out, so that a run from before a key existed matches one from after."""
    distinguishing = {k: v for k, v in settings.items() if k not in defaults or v != defaults[k]}
    return json.dumps(distinguishing, sort_keys=True)


def differing_keys(all_settings: Iterable[Settings]) -> list[str]:
    """A key that only some have is implied by another, unless those that have it disagree."""
    firsts: Settings = {}
    differing = set()
    for settings in all_settings:
        for key, value in settings.items():
            if firsts.setdefault(key, value) != value:
                differing.add(key)
    return [key for key in firsts if key in differing]


_CODE_DIGITS = 6
_FURTHER = "train.further"


def short_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(short_value, value)) or "none"
    text = format_value(value) or "none"
    path = PurePath(text)
    if not path.is_absolute():
        return text
    has_usual_name = path.name in (CHECKPOINT_FILE, TOKENIZER_FILE)
    return path.parent.name if has_usual_name else path.name  # such as a run's id


def short_setting(key: str, value: Any) -> str:
    if key == _FURTHER and value:
        return "".join(f"+{steps}" for steps in value) + " steps"
    return f"{key.rpartition('.')[2]}={short_value(value)}"


def setting_words(settings: Settings) -> tuple[list[str], list[str]]:
    """A label's words for each setting: with its key, and as briefly as can still be read."""
    shown = {key: value for key, value in settings.items() if value or key != _FURTHER}
    full = [short_setting(key, value) for key, value in shown.items()]
    brief = [short_setting(k, v) if k == _FURTHER else short_value(v) for k, v in shown.items()]
    return full, brief


def run_label(run: Run, *, seed: bool = True) -> str:
    words = [run.arm, *setting_words(run.named_point)[0]]
    if seed and run.seed is not None:
        words.append(str(run.seed))
    return " ".join(words)


def short_code(code: str) -> str:
    return "+".join(part[:_CODE_DIGITS] for part in code.split("+"))


def short_plugin(plugin: str) -> str:
    """As in `gru.py@3fa9c1`, which tells two versions of a file apart."""
    path, version = split_pin(plugin)
    return f"{PurePath(path).name}@{version[:_CODE_DIGITS]}"


def label_groups(groups: Sequence[Group]) -> None:
    """Give each group its labels, and the settings that differ among them all."""

    def arm_of(group: Group) -> tuple[str, bool]:
        return group.arm, bool(group.first.trial)  # an arm's trials have a table of their own

    by_arm: dict[tuple[str, bool], list[Settings]] = {}
    for group in groups:
        by_arm.setdefault(arm_of(group), []).append(group.identity)
    within_arm = {arm: differing_keys(identities) for arm, identities in by_arm.items()}
    among_all = differing_keys(group.identity for group in groups)
    for group in groups:
        as_given = group.first.config.settings | {"plugins": list(group.first.config.plugins)}
        group.settings = {key: as_given.get(key) for key in among_all if key in group.identity}
        keys = dict.fromkeys([*group.first.point, *within_arm[arm_of(group)]])
        named = pointed(as_given, group.first.input_names)
        named["plugins"] = list(map(short_plugin, group.first.config.pinned_plugins))
        _set_labels(group, {key: named[key] for key in keys if key in named})
    _label_precisions([group for group in groups if group.first.metrics.precision])
    _disambiguate_labels(groups)


def _label_precisions(trained: Sequence[Group]) -> None:
    """Where one value of `train.precision` came to different precisions, say which each had."""
    for asked in ("float32", "mixed"):
        alike = [group for group in trained if group.first.config.precision == asked]
        if len({precision_of(group.first) for group in alike}) > 1:
            for group in alike:
                _append(group, f"in {precision_of(group.first)}")


def _set_labels(group: Group, distinguishing: Settings) -> None:
    full, brief = setting_words(distinguishing)
    group.label = " ".join([group.arm, *full])
    group.brief_label = " ".join([group.arm, *brief])
    if group.has_other_code:
        _append(group, f"code={short_code(group.first.code)}")


def _disambiguate_labels(groups: Sequence[Group]) -> None:
    """Add the experiment to equal labels, as when a file was edited between two runs."""
    uses = Counter(group.label for group in groups)
    named_uses = Counter((group.label, group.first.experiment_name) for group in groups)
    for group in groups:
        if uses[group.label] > 1:
            name = group.first.experiment_name
            is_distinct = name and named_uses[group.label, name] == 1
            _append(group, f"({name if is_distinct else group.first.experiment})")


def _append(group: Group, words: str) -> None:
    group.label += f" {words}"
    group.brief_label += f" {words}"
