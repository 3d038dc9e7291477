"""The messages between the relay, a run's Dask task and its remote worker, and its packed inputs.

Messages use the encoding of `base.pipes`, over Dask queues or a pipe. They are validated on
arrival, so a cluster can set a run's own status and files, and nothing else.
"""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypedDict

from agpt_core.base.files import write_atomically
from agpt_core.base.kept import kept_folder
from agpt_core.experiment.kept_code import find_code
from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.outcome import Earlier, Outcome, Point, Status, Update
from agpt_core.experiment.settings import CORPUS_KEYS, FILE_KEYS, StoredConfig, split_pin
from agpt_core.text.files import TextFile, checksum
from agpt_core.text.folders import files_of, is_included
from agpt_core.text.hub import is_hf, tokenizer_file
from agpt_core.text.records import record_path
from agpt_core.text.sources import NAMED
from agpt_core.text.tables import format_of

INPUTS_FOLDER = "inputs"
"""In a job's folder."""
_SPLIT_KEYS = ("corpus.source", "corpus.valid", "corpus.test")


@dataclass(frozen=True)
class RemoteUpdate:
    """An `Update` as plain JSON."""

    status: dict[str, Any]
    points: dict[str, list[Point]]
    rewind: dict[str, int]

    @classmethod
    def of(cls, update: Update) -> "RemoteUpdate":
        status = {**update.status, "metrics": dict(update.status.get("metrics", {}))}
        return cls(status=status, points=update.points, rewind=update.rewind)

    def update(self) -> Update:
        status: Any = {k: v for k, v in self.status.items() if k in Status.__optional_keys__}
        status["metrics"] = Metrics(status["metrics"])
        return Update(status, self.points, self.rewind)


@dataclass(frozen=True)
class RemoteJob:
    """From the task to the remote worker."""

    config: dict[str, Any]
    as_queued: dict[str, Any]
    earlier: Earlier
    folder: str


@dataclass(frozen=True)
class TaskStarted:
    """From a task to the relay, as it starts. Dask may start a run's task more than once."""

    run: str
    attempt: str
    host: str


@dataclass(frozen=True)
class TaskReport:
    """From a task to the relay. The outcome comes only in the last report."""

    run: str
    attempt: str
    updates: list[RemoteUpdate] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    log: bytes = b""
    outcome: Outcome | None = None


@dataclass(frozen=True)
class Control:
    """A heartbeat or a stop, from the relay to a task. The first carries the state to resume."""

    stop: bool = False
    earlier: Earlier = field(default_factory=Earlier)
    checkpoint: bytes = b""


class PackedInput(TypedDict):
    """One input's files. Paths mirror the launcher's, so a file in a folder stays in it."""

    place: str
    files: dict[str, bytes]


class InputSpec(NamedTuple):
    """One input, with the settings that decide which of its files are sent."""

    source: str
    include: tuple[str, ...]
    encoding: str
    takes_any_file: bool
    """Whether a folder's files are read even if they do not look like text."""


def input_specs(config: StoredConfig) -> list[InputSpec]:
    settings = config.settings
    include = tuple(settings.get("corpus.include", ()))
    patterns: dict[str, tuple[str, ...]] = dict.fromkeys(config.pinned_plugins, ())
    for key in CORPUS_KEYS + FILE_KEYS:
        if source := settings.get(key):
            patterns[source] = include if key in _SPLIT_KEYS else ()
    if settings["corpus.tokenizer"] in config.checksums:
        patterns[settings["corpus.tokenizer"]] = ()
    takes_any_file = settings.get("corpus.format") == "parquet"
    encoding = settings["corpus.encoding"]
    return [InputSpec(*item, encoding, takes_any_file) for item in patterns.items()]


def pack(spec: InputSpec) -> PackedInput:
    """Files are sent as they are, and a named corpus as its text, so a worker needs no network."""
    source = spec.source
    if version := split_pin(source)[1]:
        kept = find_code(source).stored_files(version)
        place = kept_folder(Path()).name
        return PackedInput(place=place, files={f"{place}/{name}": kept[name] for name in kept})
    if source in NAMED:
        place = f"named/{source}"
        corpus = NAMED[source]
        texts = {f"{place}/{part}.txt": corpus.read(part) for part in corpus.parts}
        texts = texts or {place: corpus.read()}
        return PackedInput(place=place, files={n: t.encode("utf-8-sig") for n, t in texts.items()})
    if is_hf(source):
        place = f"hub/{checksum(source)}.json"
        return PackedInput(place=place, files={place: tokenizer_file(source).read_bytes()})
    paths = [path for path in files_of(source) if _is_read(path, spec)]
    paths += [record_path(path) for path in paths if record_path(path).is_file()]
    files = {_mirrored(path): path.read_bytes() for path in paths}
    return PackedInput(place=_mirrored(Path(source)), files=files)


def _is_read(path: Path, spec: InputSpec) -> bool:
    if path == Path(spec.source):
        return True
    if not is_included(path.relative_to(spec.source).as_posix(), spec.include):
        return False
    if spec.takes_any_file or format_of(path) == "parquet":
        return True
    return TextFile(path, spec.encoding).binary_kind() is None


def _mirrored(path: Path) -> str:
    return str(PurePosixPath("files", *path.absolute().parts[1:]))


def unpack(config: StoredConfig, inputs: dict[str, PackedInput], folder: Path) -> StoredConfig:
    """Write the inputs below `folder`, and return the config that reads them from there."""
    for packed in inputs.values():
        for name, content in packed["files"].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)
    moved = {source: str(folder / packed["place"]) for source, packed in inputs.items()}
    return config.pointed_at(moved)
