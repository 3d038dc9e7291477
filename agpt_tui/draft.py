"""A preset that is being designed: its edits, its check, and the field that an error is about.

What is checked, launched and saved is one text, `Draft.toml`, so the three cannot disagree.
"""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_RUNS_PER_EXPERIMENT, MAX_TRIALS
from agpt_core.base.printable import counted
from agpt_core.experiment.catalogue import about, concise, estimated_seconds
from agpt_core.experiment.config import REGISTRIES, Task, parse_value, resolve, schema
from agpt_core.experiment.pipeline import used_settings
from agpt_core.experiment.plan import (
    Overrides,
    Plan,
    check_paths,
    make_plan,
    parse_seeds,
    parse_sweep,
)
from agpt_core.experiment.presets import (
    Arm,
    Preset,
    absolute_plugin,
    anchored,
    parse_preset,
    preset_toml,
    with_common_sections,
)
from agpt_core.experiment.search import SearchOverrides, parse_space, plan_search, written_space
from agpt_core.experiment.settings import (
    CORPUS_KEYS,
    INPUT_KEYS,
    Settings,
    format_value,
    merge,
    nest,
    split_pin,
)
from agpt_core.runs.comparison.labels import READER_KEYS
from agpt_core.runs.notes import checked_name
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import as_repeatable
from agpt_core.runs.store.records import Experiment, Run
from agpt_core.text.options import CorpusOptions
from agpt_core.text.sources import NAMED
from agpt_tui.launcher import whole_number

_DEFAULT_SEARCH = {"train.lr": "1e-3..1e-1:log"}
_DESCRIBE_ONE_FILE = (*READER_KEYS, "corpus.valid", "corpus.test", "corpus.max_documents")
_CHECKSUM = "corpus.sha256"
_NOT_IN_CHECKSUM = ("sha256", "tokenizer", "vocab", "vocab_size", "holdout", "validation")
_FIELDS_BY_FLAG = {
    "--init": "model.init",
    "--vocab": "corpus.vocab",
    "--eval-corpus": "eval.corpus",
    "--plugin": "plugins",
    "--jobs": "jobs",
    "--scheduler": "scheduler",
    "`agpt presets --keys` lists them": "Pick one from the list",
}


class Section(Enum):
    COMMON = "Every arm"
    ARMS = "Arms"
    SWEEP = "Sweep"
    SEARCH = "Search"
    LAUNCH = "Launch"


class Place(NamedTuple):
    """A line of the form. Without a key, it is an arm's heading or a section's "add" line."""

    section: Section
    key: str = ""
    arm: str | None = None


def short_path(path: str) -> str:
    """From the current folder, if it is inside that."""
    short = path.removeprefix(f"{Path.cwd()}{os.sep}")
    return f"./{short}" if short != path and short in NAMED else short


def as_typed(key: str, value: Any) -> str:
    if isinstance(value, list):
        return ",".join(as_typed(key, item) for item in value)
    text = "none" if value is None else format_value(value)
    return short_path(text) if key in INPUT_KEYS else text


def with_typed(settings: Settings, key: str, text: str) -> Settings:
    """With `key` set, or left out if `text` is empty, and without the keys that this outdates."""
    outdated = (key, *_DESCRIBE_ONE_FILE) if key == "corpus.source" else (key,)
    if not text:
        return {k: v for k, v in settings.items() if k not in outdated}
    kept = {k: v for k, v in settings.items() if k not in outdated[1:]}
    typed = anchored({key: parse_value(key, text)}, Path.cwd())
    is_path = key in (*CORPUS_KEYS, "eval.pairs") and typed[key] not in NAMED
    if is_path and not os.path.exists(typed[key]):  # noqa: PTH110 (it never raises)
        raise InputError(f"There is no file or folder {text}.", "Check the path.")
    return merge(kept, typed)


def check_value(settings: Settings, key: str, *, has_plugins: bool = False) -> None:
    """Refuse a value that is wrong by itself. A clash with another key may yet be put right."""
    known = schema()[key].choices if key in REGISTRIES and not has_plugins else []
    if known and settings.get(key, known[0]) not in known:
        hint = f"Choose from {', '.join(known)}, or add the plugin that has it."
        raise InputError(f"{key} = {settings[key]} is unknown.", hint)
    try:
        resolve(settings, unloaded_plugins=has_plugins)
    except InputError as error:
        if error.message.startswith(f"{key} = ") and " is impossible" in error.message:
            raise InputError(in_form_words(error.message)) from None


def _with_commas(text: str) -> str:
    """Numbers may have spaces between them. Other values may have spaces in them."""
    words = text.split()
    are_numbers = all(re.fullmatch(r"[+-]?\.?\d[\d._eE+-]*", word) for word in words)
    return ",".join(words) if are_numbers else text


def _name_for(settings: Settings) -> str:
    words = [
        Path(value).name
        if isinstance(value, str) and value != "none"
        else f"{key.rpartition('.')[2]}-{as_typed(key, value)}"
        for key, value in settings.items()
    ]
    return "-".join(words) or "default"


@dataclass
class Draft:
    """Each edit raises `InputError` if what was typed is wrong by itself."""

    preset: Preset
    is_search: bool = False
    """Whether `agpt tune` launches it. That ignores `[sweep]`, as `agpt run` does `[search]`."""
    options: dict[str, str] = field(default_factory=dict)
    """The options of the command that no preset holds: name, jobs and scheduler."""

    @property
    def command(self) -> str:
        return "tune" if self.is_search else "run"

    @property
    def space(self) -> Settings:
        return {key: values for key, values in self.preset.search.items() if "." in key}

    @property
    def baseline(self) -> str:
        return self.preset.baseline or next(iter(self.preset.arms))

    @property
    def arms_that_run(self) -> list[str]:
        is_one = self.is_search and not self.preset.search.get("each_arm")
        return [self.baseline] if is_one else list(self.preset.arms)

    def toml(self) -> str:
        return preset_toml(self.preset)

    def settings(self, arm: str | None) -> Settings:
        """Those of an arm, or those that every arm starts from."""
        return merge(self.preset.settings, {} if arm is None else self.preset.arms[arm].settings)

    def table(self, place: Place) -> Settings:
        """What is set in its section, or in its arm."""
        preset = self.preset
        if place.arm not in (None, *preset.arms):
            raise InputError(f"The arm {place.arm} has been removed.")
        if place.section is Section.ARMS:
            return {} if place.arm is None else preset.arms[place.arm].settings
        plugins = [short_path(split_pin(plugin)[0]) for plugin in preset.plugins]
        launch = {"seeds": preset.seeds, "plugins": plugins} | self.options
        return {
            Section.COMMON: preset.settings,
            Section.SWEEP: preset.sweep,
            Section.SEARCH: preset.search,
            Section.LAUNCH: launch,
        }[place.section]

    def text(self, place: Place) -> str:
        table = self.table(place)
        return as_typed(place.key, table[place.key]) if place.key in table else ""

    def enter(self, place: Place, text: str) -> Place:
        """Set a field as it was typed, or with no text remove it. Returns where it then is."""
        if text == self.text(place) and (self.is_search or place.section is not Section.SEARCH):
            return place
        if place.section is Section.LAUNCH:
            self._enter_launch(place.key, text)
            return place
        if place.key.startswith("corpus.") and place.key != _CHECKSUM:
            for table in (self.preset.settings, *(a.settings for a in self.preset.arms.values())):
                table.pop(_CHECKSUM, None)
        for name, arm in self.preset.arms.items():
            if place.arm in (None, name):  # its published figure is of other runs
                arm.published = None
        if place.section is Section.SWEEP:
            self._enter_sweep(place.key, text)
        elif place.section is Section.SEARCH:
            self._enter_search(place.key, text)
        elif place.arm is None:
            self.preset.settings = with_typed(self.preset.settings, place.key, text)
            if text:
                self.preset.sweep.pop(place.key, None)
                self._check(self.preset.settings, place.key)
        else:
            return place._replace(arm=self._enter_in_arm(place.arm, place.key, text))
        return place

    def _check(self, settings: Settings, key: str) -> None:
        check_value(settings, key, has_plugins=bool(self.preset.plugins))

    def _enter_in_arm(self, name: str, key: str, text: str) -> str:
        """A name that was made from the arm's settings follows them, so that it never misleads."""
        arm = self.preset.arms[name]
        follows = re.fullmatch(rf"{re.escape(_name_for(arm.settings))}(-\d+)?", name)
        arm.settings = with_typed(arm.settings, key, text)
        if text:
            self._check(self.settings(name), key)
        wanted = _name_for(arm.settings)
        return self.rename(name, self._free(wanted)) if follows and wanted != name else name

    def _enter_sweep(self, key: str, text: str) -> None:
        if not text.strip("[], ") or text == "none":
            self.preset.sweep.pop(key, None)
            return
        self.preset.sweep |= parse_sweep([f"{key}={_with_commas(text)}"], Path.cwd())
        for value in self.preset.sweep[key]:
            self._check(merge(self.preset.settings, {key: value}), key)

    def _enter_search(self, key: str, text: str) -> None:
        search = self.preset.search
        if text in ("", "none"):
            search.pop(key, None)
            self.is_search = bool(self.space)
        elif key in ("trials", "parallel"):
            search[key] = whole_number(key, text, MAX_TRIALS)
        elif key in ("each_arm", "metric"):
            search[key] = parse_value(key, text)
        else:
            written = written_space([f"{key}={text}"], Path.cwd())
            if key in schema() and not (self.preset.plugins and key in REGISTRIES):
                parse_space(written)
            search |= written
            self.is_search = True

    def _enter_launch(self, key: str, text: str) -> None:
        if key == "seeds":
            self.preset.seeds = list(dict.fromkeys(parse_seeds(text)))
        elif key == "plugins":
            kept = {split_pin(plugin)[0]: plugin for plugin in self.preset.plugins}
            paths = [absolute_plugin(w.strip(), Path.cwd()) for w in text.split(",") if w.strip()]
            for path in paths:
                if path not in kept and not os.path.isfile(path):  # noqa: PTH113 (it never raises)
                    raise InputError(f"There is no file {short_path(path)}.", "Check the path.")
            self.preset.plugins = [kept.get(path, path) for path in dict.fromkeys(paths)]
        else:
            if key == "jobs":
                whole_number(key, text, MAX_RUNS_PER_EXPERIMENT)
            self.options[key] = checked_name(text) if key == "name" else text

    def start_search(self) -> None:
        """Over the preset's own space, or else its sweep, or else the learning rate."""
        if not self.space:
            self.preset.search |= self.preset.sweep or _DEFAULT_SEARCH
        self.is_search = True

    def pin_corpus(self, arm: str, sha256: str) -> None:
        """Set the checksum of `arm`'s corpus, for every arm that reads the same text."""

        def reading(settings: Settings) -> Settings:
            keys = nest(settings).get("corpus", {})
            return {key: value for key, value in keys.items() if key not in _NOT_IN_CHECKSUM}

        preset = self.preset
        if reading(preset.sweep):
            return
        alike = [a for a in preset.arms if reading(self.settings(a)) == reading(self.settings(arm))]
        if len(alike) == len(preset.arms):
            preset.settings[_CHECKSUM] = sha256
        for name in alike:
            if self.settings(name).get(_CHECKSUM) != sha256:  # an arm's own source undoes it
                preset.arms[name].settings[_CHECKSUM] = sha256

    def _free(self, name: str) -> str:
        names = [name, *(f"{name}-{n}" for n in range(2, len(self.preset.arms) + 3))]
        return next(name for name in names if name not in self.preset.arms)

    def add_arm(self, settings: Settings, name: str = "") -> str:
        """Returns its name. Unless one is chosen, the first arm becomes the baseline."""
        self.preset.baseline = self.baseline
        name = self._free(name or _name_for(settings))
        self.preset.arms[name] = Arm(settings=dict(settings))
        return name

    def rename(self, old: str, new: str) -> str:
        preset = self.preset
        if not new or (new != old and new in preset.arms):
            raise InputError("Each arm needs a name of its own.")
        preset.arms = {new if name == old else name: arm for name, arm in preset.arms.items()}
        preset.baseline = new if preset.baseline == old else preset.baseline
        return new

    def remove_arm(self, name: str) -> None:
        if len(self.preset.arms) == 1:
            raise InputError("The last arm cannot be removed.", "Add another first.")
        del self.preset.arms[name]
        if self.preset.baseline == name:
            self.preset.baseline = next(iter(self.preset.arms))

    def place_of(self, message: str, arm: str | None = None) -> Place | None:
        """The field that an error names first, by its key or its path. It may not be set yet."""
        varied = Section.SEARCH if self.is_search else Section.SWEEP
        scopes = [Place(varied), Place(Section.ARMS, arm=arm), Place(Section.COMMON)]
        scopes += [Place(Section.ARMS, arm=name) for name in self.preset.arms if arm is None]
        given = [scope._replace(key=key) for scope in scopes for key in self.table(scope)]
        for key in re.findall(r"\b[a-z]+\.[a-z]\w*", message):
            place = next((place for place in given if place.key == key), None)
            if place or key in schema():
                return place or Place(Section.COMMON if arm is None else Section.ARMS, key, arm)
        for place in given:
            value = self.table(place)[place.key]
            paths = value if isinstance(value, list) else [value]
            if place.key in INPUT_KEYS and any(str(path) in message for path in paths):
                return place
        words = re.findall(r"\w+", message)
        given += [Place(Section.LAUNCH, key) for key in ("plugins", "scheduler", "jobs")]
        named = (p for word in words for p in given if p.key.rpartition(".")[2] == word)
        return next(named, None if arm is None else Place(Section.ARMS, arm=arm))


def draft_of(store: Store, experiment: Experiment, run: Run | None) -> Draft:
    """What launches the experiment again or, if one is given, just that run of it."""
    experiment, runs = as_repeatable(store.home, experiment, store.runs(experiment.id))
    preset = experiment.pinned_preset(runs)
    if run:
        run = next((same for same in runs if same.id == run.id), run)
        point = run.point
        is_tuned = preset.search.get("each_arm") or run.arm not in preset.arms
        if experiment.search and is_tuned:  # a trial, or a winner
            point = {k: v for k, v in run.config.settings.items() if k in preset.search}
        if run.config.settings.get("corpus.validation") and not run.trial:
            point = point | {"corpus.validation": True}  # another arm's early stopping may set it
        arm = run.arm if run.arm in preset.arms else next(iter(preset.arms))
        preset.arms = {arm: Arm(settings=merge(preset.arms[arm].settings, point))}
        preset.baseline = None
        preset.sweep = {}
        preset.seeds = preset.seeds if run.seed is None or run.trial else [run.seed]
    # A search is stored as it was written, and its trials may use keys that its start does not.
    preset = with_common_sections(preset) if experiment.search else concise(preset)
    options = {"scheduler": experiment.scheduler} if experiment.scheduler else {}
    return Draft(preset, bool(experiment.search and not run), options)


def corpus_of(experiment: Experiment, run: Run) -> Settings:
    """The run's corpus, and each key that has it read otherwise than by default."""
    preset = experiment.load_preset()
    arm = preset.arms.get(run.arm) or next(iter(preset.arms.values()))
    # The run has what "auto" came to, which would misread the corpus of an arm that is added.
    documents = merge(preset.settings, arm.settings, run.point).get("corpus.documents")
    own = run.config.settings | {"corpus.documents": documents}
    defaults = CorpusOptions().model_dump(mode="json")
    keys = *_DESCRIBE_ONE_FILE, "corpus.encoding"
    read = {k: own[k] for k in keys if own.get(k) not in (None, (), defaults[k.partition(".")[2]])}
    return {"corpus.source": run.config.corpus} | read


def in_form_words(message: str) -> str:
    """With each option of a command replaced by the form's field for it."""
    for flag, name in _FIELDS_BY_FLAG.items():
        message = message.replace(flag, name)
    return message.replace(f"{Path.cwd()}{os.sep}", "")


class Problem(NamedTuple):
    message: str
    place: Place | None = None


@dataclass(frozen=True)
class Checked:
    draft: Draft
    problem: Problem | None = None
    plan: Plan | None = None
    """For a search, that of the arms that it starts from."""
    summary: str = ""
    """How many runs it makes, and about how long they take."""
    values: dict[str, list[Settings]] = field(default_factory=dict)
    """For each arm that runs, every key that it uses, at each point of the sweep."""


def check(draft: Draft) -> Checked:
    """Plan the draft's own text, as its launch will. No plugin runs."""
    preset = None
    try:
        preset = parse_preset(draft.toml(), draft.preset.name, Path.cwd())
        plan, summary = (_plan_search if draft.is_search else _plan_runs)(draft, preset)
        check_paths(plan)
    except InputError as error:
        place = draft.place_of(str(error), _failing_arm(preset, error) if preset else None)
        return Checked(draft, Problem(in_form_words(str(error)), place))
    values: dict[str, list[Settings]] = {}
    for run in plan.runs:
        if run.config.seed == plan.runs[0].config.seed:
            values.setdefault(run.arm, []).append(used_settings(run.config))
    return Checked(draft, None, plan, summary, values)


def _failing_arm(preset: Preset, error: InputError) -> str | None:
    """The first arm that has this error, unless all of several do."""
    failing = list(preset.arms)
    for arm in preset.arms:
        try:
            check_paths(make_plan(preset, Overrides(arms=(arm,)), run_plugins=False))
        except InputError as own:
            if own.message == error.message:
                continue
        failing.remove(arm)
    return failing[0] if 0 < len(failing) < len(preset.arms) else None


def _plan_runs(draft: Draft, preset: Preset) -> tuple[Plan, str]:
    plan = make_plan(preset, run_plugins=False)
    points = math.prod(map(len, preset.sweep.values()))
    factors = {"arm": len(preset.arms), "point": points, "seed": len(preset.seeds)}
    several = [counted(count, name) for name, count in factors.items() if count > 1]
    size = counted(len(plan.runs), "run")
    if several and math.prod(factors.values()) == len(plan.runs):
        size += f" ({' × '.join(several)})"
    notes = plan.notes
    trains = any(run.config.task is Task.TRAIN and run.config.kind.neural for run in plan.runs)
    if trains and len(preset.seeds) == 1 < len(plan.runs):
        notes = ["One seed gives no verdict: add more under Launch.", *notes]
    return plan, _summary(draft, size, estimated_seconds(plan), notes)


def _plan_search(draft: Draft, preset: Preset) -> tuple[Plan, str]:
    chosen = Overrides(arms=tuple(draft.arms_that_run))
    search = plan_search(preset, chosen, SearchOverrides(), workers=1, run_plugins=False)
    arms = dict(zip(chosen.arms, search.preset.arms.values(), strict=True))
    start = make_plan(search.preset.model_copy(update={"arms": arms}), run_plugins=False)
    trials = search.search.trials
    seconds = estimated_seconds(start)
    seeds = len(search.preset.seeds)
    each = " for each arm" if search.search.keys_by_arm else ""
    # As if no trial were pruned. The confirmation has each winner, or the start and the winner.
    seconds = seconds and seconds * ((1 if each else 2) + trials / seeds)
    size = f"{counted(trials, 'trial')}{each}, then {seeds} seeds to confirm the best"
    return start, _summary(draft, size, seconds, search.notes)


def _summary(draft: Draft, size: str, seconds: float | None, notes: Iterable[str]) -> str:
    if draft.options.get("scheduler"):
        time = "on the cluster"
    elif seconds:
        time = f"in about {about(seconds)}"
    else:
        time = "with no estimate of time for a plugin, a GPU or a pretrained model"
    return " ".join([f"{size}, {time}.", *notes])
