"""Preset files: finding, reading and writing them. Reading one runs no code."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import tomli_w
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from agpt_core.base import PACKAGE_DIR
from agpt_core.base.errors import InputError, suggest
from agpt_core.base.limits import MAX_PRESET_BYTES
from agpt_core.experiment.config import parse_value, schema, unknown_key
from agpt_core.experiment.settings import (
    CORPUS_KEYS,
    FILE_KEYS,
    SECTIONS,
    Settings,
    flatten,
    looks_like_a_file,
    merge,
    nest,
    pin,
    split_pin,
    without_rules,
)
from agpt_core.text.files import composed, read_file
from agpt_core.text.hub import HF, TOKENIZER_FILE, is_hf, local_folder
from agpt_core.text.sources import absolute_path, locate

MAX_SEED = 2**63 - 1
Seed = Annotated[int, Field(ge=0, le=MAX_SEED, strict=True)]
_MigratedSettings = Annotated[Settings, AfterValidator(without_rules)]
_STRICT = ConfigDict(extra="forbid", defer_build=True, allow_inf_nan=False)


class Published(BaseModel):
    model_config = _STRICT

    ppl: float = Field(gt=0)
    low: float | None = None
    high: float | None = None


class Arm(BaseModel):
    model_config = _STRICT

    settings: _MigratedSettings = {}
    published: Published | None = None


class Preset(BaseModel):
    """A study as its file describes it, with absolute paths, and sections as dotted keys.

    Example:
        Preset(name="widths", settings={"train.steps": 200}, sweep={"model.d_model": [32, 64]})
    """

    model_config = _STRICT

    name: str
    title: str = ""
    description: str = ""
    topic: str = ""
    """The heading that the TUI lists it under."""
    seeds: list[Seed] = Field([42], min_length=1)
    baseline: str | None = None
    plugins: list[str] = []
    settings: _MigratedSettings = {}
    arms: dict[str, Arm] = Field({"default": Arm()}, min_length=1)
    sweep: Annotated[
        dict[str, Annotated[list[Any], Field(min_length=1)]], AfterValidator(without_rules)
    ] = {}
    search: dict[str, Any] = {}
    """For `agpt tune`: `trials`, `parallel`, and for each searched key its range or values."""


_TOP_LEVEL = (
    "title",
    "description",
    "topic",
    "seeds",
    "baseline",
    "plugins",
    "arms",
    "sweep",
    "search",
)


def preset_files() -> dict[str, Path]:
    """By name. Those in ./presets hide the built-in ones."""
    package = PACKAGE_DIR
    built_in = package / "presets" if (package / "presets").is_dir() else package.parent / "presets"
    folders = (built_in, Path.cwd() / "presets")
    found = {composed(path.stem): path for folder in folders for path in folder.glob("[!.]*.toml")}
    return dict(sorted(found.items(), key=lambda item: (item[0] != "quickstart", item[0])))


def find_preset(name: str) -> Path:
    files = preset_files()
    path = Path(absolute_path(name, Path.cwd()))
    if composed(name) in files:
        return files[composed(name)]
    for candidate in (path, Path(f"{path}.toml")):
        if candidate.is_file():
            return candidate
    raise InputError(f"There is no preset {name}.", suggest(path.stem, files))


def preset_text(path: Path) -> str:
    try:
        return composed(read_file(path, limit=MAX_PRESET_BYTES))
    except InputError as error:
        raise InputError(error.message, "A preset is a small TOML file, saved as UTF-8.") from None


def load_preset(name: str) -> Preset:
    """Read a preset, without running its plugins.

    Args:
        name: A built-in preset, one in ./presets, or the path of a TOML file.

    Example:
        preset = load_preset("quickstart")
    """
    path = find_preset(name)
    text = preset_text(path)
    try:
        return parse_preset(text, composed(path.stem), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint) from None


def parse_preset(text: str, name: str, folder: Path) -> Preset:
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "Text needs straight quotes, and a path with backslashes 'single' ones."
        # Its repr shows invisible characters, such as a no-break space.
        found = re.search(r"at line (\d+)", str(error))
        line = f": {text.split(chr(10))[int(found[1]) - 1][:80]!r}" if found else ""
        raise InputError(f"It is not TOML. {error}{line}.", hint) from None
    return preset_from_table(table, name, folder)


def preset_from_table(table: dict[str, Any], name: str, folder: Path) -> Preset:
    """From the tables of a preset file, which it consumes. Paths are relative to `folder`."""
    if not table:
        raise InputError("It is empty.", "Start from `agpt presets quickstart`.")
    _refuse_old_rules(table)
    top = {key: table.pop(key) for key in _TOP_LEVEL if key in table}
    if isinstance(top.get("arms"), dict):
        top["arms"] = {arm: _parse_arm(arm, keys, folder) for arm, keys in top["arms"].items()}
    for name_of_table in ("sweep", "search"):
        if isinstance(top.get(name_of_table), dict):
            top[name_of_table] = flatten(top[name_of_table])
    try:
        preset = Preset(name=name, settings=_section_keys(table, folder), **top)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise InputError(
            f"{where}: {problem['msg']}.", "Compare `agpt presets wormhole`."
        ) from None
    if preset.baseline is not None and preset.baseline not in preset.arms:
        raise InputError(
            f"The baseline {preset.baseline} is not an arm.", suggest(preset.baseline, preset.arms)
        )
    preset.plugins = [absolute_plugin(plugin, folder) for plugin in preset.plugins]
    preset.sweep = anchored_sweep(_lists_in(preset.sweep), folder)
    preset.search |= anchored_sweep(_lists_in(preset.search), folder)
    return preset


def absolute_plugin(plugin: str, folder: Path) -> str:
    path, version = split_pin(plugin)
    path = absolute_path(path, folder)
    return pin(path, version) if version else path


def with_current_code(preset: Preset) -> Preset:
    """The preset with its plugins as their files are today, in place of any kept versions."""
    return preset.model_copy(update={"plugins": [split_pin(p)[0] for p in preset.plugins]})


def with_first_rich(preset: Preset) -> Preset:
    """A stored preset whose runs are `rich-v1`. Unless it names that, its `rich` meant that."""
    key = "model.contexts"
    migrated = preset.model_copy(deep=True)
    tables = [migrated.settings, *(arm.settings for arm in migrated.arms.values())]
    swept = migrated.sweep.get(key, [])
    if "rich-v1" in (*swept, *(table.get(key) for table in tables)):
        return preset
    swept[:] = ["rich-v1" if value == "rich" else value for value in swept]
    for table in tables:
        if table.get(key) == "rich":
            table[key] = "rich-v1"
    return migrated


def _refuse_old_rules(table: dict[str, Any]) -> None:
    """Presets that 0.2.0 saved have `corpus.rules = 2`, which asks for nothing and is dropped."""
    for key, value in flatten(table).items():
        if key.endswith("corpus.rules") and value not in (2, [2]):
            raise InputError(
                "corpus.rules has been removed: text is read, split and scored in one way.",
                "Delete that line. To read a table or a list as plain text, set "
                'corpus.format = "text".',
            )


def _lists_in(table: dict[str, Any]) -> dict[str, list[Any]]:
    """TOML has no null, so "none" in a list means unset, as it does on the command line."""
    return {
        key: [parse_value(key, value) if value == "none" else value for value in values]
        for key, values in table.items()
        if isinstance(values, list)
    }


def _parse_arm(name: str, table: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise InputError(f"The arm {name} is not a table.", f"Write it as [arms.{name}].")
    return {"published": table.pop("published", None), "settings": _section_keys(table, folder)}


def _section_keys(table: dict[str, Any], folder: Path) -> Settings:
    settings = flatten(table)
    for key in settings:
        if key != "until" and not ("." in key and key.partition(".")[0] in SECTIONS):
            raise unknown_key(key, [*_TOP_LEVEL, *schema()])
    return anchored(settings, folder)


def anchored(settings: Settings, folder: Path) -> Settings:
    """With each path made absolute, from `folder`. What may be a run's id or name stays."""

    def anchor(key: str, value: Any) -> Any:
        if key in ("model.init", "corpus.tokenizer") and is_hf(value):
            if not (found := local_folder(value, folder)):
                return value
            return f"{HF}{found}" if key == "model.init" else str(found / TOKENIZER_FILE)
        if key == "corpus.tokenizer" and str(value).endswith(".json"):
            return absolute_path(str(value), folder)
        if not (isinstance(value, str | Path) and value and key in CORPUS_KEYS + FILE_KEYS):
            return value
        if key in CORPUS_KEYS:
            return locate(str(value), folder)
        path = absolute_path(str(value), folder)
        if key == "eval.pairs":  # which no run stands for
            return path
        return path if looks_like_a_file(str(value)) or os.path.isfile(path) else str(value)  # noqa: PTH113

    return {key: anchor(key, value) for key, value in settings.items()}


def anchored_sweep(sweep: dict[str, list[Any]], folder: Path) -> dict[str, list[Any]]:
    return {key: [anchored({key: v}, folder)[key] for v in values] for key, values in sweep.items()}


# tomli_w gives each item of a list a line.
_NUMBERS = re.compile(r"\[\n((?: +[\d.e+-]+,\n)* +[\d.e+-]+),\n\]")


def preset_toml(preset: Preset, *, with_topic: bool = False) -> str:
    """A preset file. If the preset has no sections, they get what all arms agree on."""
    tables = [preset.settings, *(arm.settings for arm in preset.arms.values())]
    if not preset.settings or any(None in settings.values() for settings in tables):
        preset = with_common_sections(preset)
    heading = preset.model_dump(include={"title", "description", "seeds", "baseline", "plugins"})
    heading["topic"] = preset.topic if with_topic else ""
    table = {key: value for key, value in heading.items() if value} | nest(preset.settings)
    table["arms"] = {}
    for name, arm in preset.arms.items():
        own = nest(arm.settings)
        if arm.published:
            own["published"] = arm.published.model_dump(exclude_none=True)
        table["arms"][name] = own
    for name, varied in (("sweep", preset.sweep), ("search", preset.search)):
        if varied:
            lists = _lists_in(varied).items()
            table[name] = varied | {k: ["none" if v is None else v for v in vs] for k, vs in lists}
    return _NUMBERS.sub(lambda found: f"[{' '.join(found[1].split())}]", tomli_w.dumps(table))


def with_common_sections(preset: Preset) -> Preset:
    """The same runs, with what all arms agree on in the sections, and no key set to None."""
    settings = {name: _to_write(preset, arm) for name, arm in preset.arms.items()}
    common = _in_common(list(settings.values()))
    arms = {}
    for name, whole in settings.items():
        own = {key: value for key, value in whole.items() if key not in common}
        # An arm's steps undo the sections' budget, so an arm that has both keeps both.
        own |= {key: value for key, value in common.items() if key not in merge(common, own)}
        arms[name] = Arm(settings=own, published=preset.arms[name].published)
    return preset.model_copy(update={"settings": common, "arms": arms})


def _to_write(preset: Preset, arm: Arm) -> Settings:
    """TOML has no null. A key that is left out is unset."""
    merged = merge(preset.settings, arm.settings)
    return {key: value for key, value in merged.items() if value is not None}


def _in_common(arms: list[Settings]) -> Settings:
    return {
        key: value
        for key, value in arms[0].items()
        if all(key in other and other[key] == value for other in arms)
    }
