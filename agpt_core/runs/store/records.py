"""The store's records, `Experiment` and `Run`, and their conversion to and from SQLite rows."""

import json
import secrets
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

from agpt_core.base.tables import Table
from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.outcome import State, Status
from agpt_core.experiment.settings import Settings, StoredConfig, pinned_by, pointed

if TYPE_CHECKING:
    from agpt_core.experiment.presets import Preset


_LOG_TAIL_BYTES = 100_000
_NOT_IN_JSON = {
    "number",
    "uid",
    "bad_input",
    "stop_wanted",
    "revision",
    "launcher",
    "remark",
    "experiment_remark",
    "inputs",
    "input_names",
    "launched_seeds",
}

SearchState = Literal["running", "done", "stopped", "failed"]


def _new_uid() -> str:
    return secrets.token_hex(16)


class Wait(StrEnum):
    """Why a queued run cannot start, other than a lack of free cores."""

    MEMORY = "memory"
    DEVICE_MEMORY = "device memory"
    WORKER = "a worker"
    DEVICE = "a worker with its device"


@dataclass(frozen=True)
class Launcher:
    """The process that queued a run: its install and its limits, but not its environment."""

    python: str
    environment: dict[str, str]
    """Only the variables that locate its package, corpora, kernels and GPUs."""
    host: str = ""
    id: str = ""
    """Random. The runs that share it share a supervisor, which has inherited the environment."""
    cpus: int = 1
    """Its CPU affinity, as a bit mask."""
    cores: int = 1
    memory: int = 0
    cgroups: str = ""
    """The cgroups that set `cores` and `memory`, if any do."""
    is_foreground: bool = False
    """It executes its runs itself."""
    is_substitute: bool = False
    """It took over the runs of a launcher whose processes had all died."""


@dataclass(frozen=True)
class PublishedScore:
    ppl: float
    low: float | None = None
    high: float | None = None

    def to_json(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class NewExperiment:
    command: str
    """What launched it: run, tune, try, confirm, build, sample, train or eval."""
    preset: dict[str, Any]
    """The JSON of its `Preset`, with its overrides applied and every value resolved."""
    jobs: int | None = None
    scheduler: str | None = None
    name: str = ""
    remark: str = ""
    """The user's note."""
    uid: str = field(default_factory=_new_uid)
    """Unlike its id, this stays the same in every store that imports it."""
    search: dict[str, Any] | None = None
    """The JSON of its `Search`, if `agpt tune` launched it."""
    search_state: SearchState | None = None
    search_error: str | None = None
    loop: dict[str, Any] | None = None
    """Its place in a preset's `History`, if `agpt try` or `agpt confirm` launched it."""

    @property
    def preset_name(self) -> str:
        return self.preset["name"]

    @property
    def baseline(self) -> str | None:
        return self.preset["baseline"]

    def load_preset(self) -> "Preset":
        from agpt_core.experiment.presets import Preset  # the schema is slow to import

        return Preset.model_validate(self.preset)

    def pinned_preset(self, runs: Iterable["NewRun"]) -> "Preset":
        """Its preset, with the code that it ran. Of a 0.2.0 experiment, only `runs` record that."""
        from agpt_core.experiment.presets import with_first_rich

        configs = [run.config for run in runs]
        checksums = {path: sha for config in configs for path, sha in config.checksums.items()}
        preset = self.load_preset()
        if any(config.settings.get("model.contexts") == "rich-v1" for config in configs):
            preset = with_first_rich(preset)
        arms = (arm.settings for arm in preset.arms.values())
        named = set().union(preset.settings, preset.sweep, preset.search, *arms)
        formats = {config.settings.get("corpus.format") for config in configs}
        if formats == {"text"} and "corpus.format" not in named:
            # 0.1.0 read every file as text, which only its runs' migrated configs say.
            preset.settings |= {"corpus.format": "text"}
        return preset.model_copy(update={"plugins": pinned_by(preset.plugins, checksums)})


@dataclass(frozen=True, kw_only=True)
class Experiment(NewExperiment):
    id: str
    created: float
    inputs: dict[str, str] = field(default_factory=dict)
    """The digest of each kept file that its preset or search starts from, by its given path."""


class ExperimentChanges(TypedDict, total=False):
    """The fields of an experiment that change after its launch."""

    name: str
    remark: str
    preset: dict[str, Any]
    inputs: dict[str, str]
    search: dict[str, Any]
    search_state: SearchState
    search_error: str | None
    loop: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class NewRun:
    arm: str
    config: StoredConfig
    point: Settings
    """Its values of the swept keys."""
    published: PublishedScore | None
    memory_estimate: int
    launcher: Launcher | None
    device_memory_estimate: int = 0
    trial: int | None = None
    """Its trial number in a search, from 1."""
    input_names: dict[str, str] = field(default_factory=dict)
    """For each input that a named run made, that name at launch. It labels rows."""
    launched_seeds: int = 0
    """How many seeds of its row were queued together, itself among them. Verdicts depend on it."""
    uid: str = field(default_factory=_new_uid)
    """Unlike its id, this stays the same in every store that imports it."""

    @property
    def row(self) -> str:
        """A key shared by the runs of one experiment that differ only by seed."""
        return json.dumps([self.arm, self.point], sort_keys=True)


def launched_together(runs: Sequence[NewRun]) -> list[NewRun]:
    """The runs with their `launched_seeds`. An imported run keeps its own."""
    counts = Counter(run.row for run in runs)
    return [replace(run, launched_seeds=run.launched_seeds or counts[run.row]) for run in runs]


@dataclass(frozen=True, kw_only=True)
class Run(NewRun):
    """A snapshot of one run: its config, state, progress and results."""

    id: str
    number: int
    """Its position among all runs, in launch order."""
    experiment: str
    name: str
    remark: str
    """The user's note."""
    experiment_name: str
    experiment_remark: str
    state: State
    waiting_for: Wait | None
    stage: str | None
    progress: float
    note: str
    """What its stage is doing."""
    error: str | None
    bad_input: bool
    pid: int | None
    attempt: int
    environment_lost: bool
    """Whether it started without its launcher's environment, cores and limits."""
    stop_wanted: bool
    threads: int
    gpu: str | None
    """The UUID of the GPU that the local queue gave it."""
    metrics: Metrics
    seconds: dict[str, float]
    cache: dict[str, bool | None]
    """The cache entries that it uses, and whether each was a hit."""
    tables: list[Table]
    sample: str
    machine: dict[str, str]
    code: str
    """The fingerprint of the code that decided its result. Empty until it starts."""
    revision: int
    folder: Path
    inputs: dict[str, str] = field(default_factory=dict)
    """The digest of each kept file that it starts from, by its given path."""

    @property
    def seed(self) -> int | None:
        return self.config.seed

    @property
    def place(self) -> int:
        """Its index in its experiment, from 1."""
        return int(self.id.rpartition(".")[2])

    @property
    def named_point(self) -> Settings:
        """Its point for a label, with the names of runs in place of their files."""
        return pointed(self.point, self.input_names)

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def has_score(self) -> bool:
        """Whether it has finished, with a model that was scored."""
        return self.state == "done" and self.metrics.ppl is not None

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def log_tail(self) -> str:
        if not self.log.is_file():
            return ""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _LOG_TAIL_BYTES))
            return file.read().decode(errors="replace").rstrip()

    def to_json(self) -> dict[str, Any]:
        names = [column.name for column in fields(self) if column.name not in _NOT_IN_JSON]
        heading = {"id": self.id, "experiment": self.experiment, "arm": self.arm, "seed": self.seed}
        converted = {
            "config": self.config.to_json(),
            "published": self.published.to_json() if self.published else None,
            "metrics": dict(self.metrics),
            "folder": str(self.folder),
            "activity": self.note,
            "name": self.name or self.experiment_name,
            "note": self.remark,
            "experiment_note": self.experiment_remark,
        }
        return heading | {name: getattr(self, name) for name in names} | converted


class RunChanges(Status, total=False):
    """The fields of a run that change after it is queued."""

    state: State
    waiting_for: Wait | None
    error: str | None
    bad_input: bool
    pid: int | None
    attempt: int
    stop_wanted: bool
    threads: int
    gpu: str | None
    launcher: Launcher
    inputs: dict[str, str]
    environment_lost: bool
    name: str
    remark: str


class _AsJson(NamedTuple):
    """Converts a field to and from plain JSON."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


_PLAIN = _AsJson(lambda value: value, lambda value: value)
_JSON_COLUMNS = {
    "config": _AsJson(StoredConfig.to_json, StoredConfig.from_json),
    "metrics": _AsJson(dict, Metrics),
    "published": _AsJson(PublishedScore.to_json, lambda plain: PublishedScore(**plain)),
    "launcher": _AsJson(asdict, lambda plain: Launcher(**plain)),
    **dict.fromkeys(["point", "seconds", "cache", "tables", "machine"], _PLAIN),
    **dict.fromkeys(["inputs", "input_names"], _PLAIN),
    **dict.fromkeys(["preset", "search", "loop"], _PLAIN),
}
_OTHER_TYPES: dict[str, Callable[[Any], Any]] = {
    "bad_input": bool,
    "stop_wanted": bool,
    "environment_lost": bool,
    "waiting_for": Wait,
}


def to_column(name: str, value: Any) -> Any:
    if name in _JSON_COLUMNS:
        return json.dumps(None if value is None else _JSON_COLUMNS[name].dump(value))
    if isinstance(value, str):
        # A path that the locale could not decode has surrogates, which SQLite refuses.
        return value.encode(errors="backslashreplace").decode()
    return value


def from_row(row: sqlite3.Row) -> dict[str, Any]:
    values = dict(row)
    for name in _JSON_COLUMNS.keys() & values.keys():
        plain = json.loads(values[name])
        values[name] = None if plain is None else _JSON_COLUMNS[name].load(plain)
    for name in _OTHER_TYPES.keys() & values.keys():
        if values[name] is not None:
            values[name] = _OTHER_TYPES[name](values[name])
    return values
