"""Bundles: experiments in one file, for another store.

A bundle is a zip. `bundle.json` holds its format and every record, and `runs/N/` the curves and any
checkpoint of the N-th run. It holds no corpus, log, plugin or path of the machine that wrote it.

`/data/texts/book.txt` becomes `/elsewhere/1/book.txt`. A file keeps its name, so tables read the
same, and two files stay two. Importing does this too, so no bundle can name a file of its reader's.
"""

import json
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from agpt_core.base import VERSION
from agpt_core.base.aliases import ELSEWHERE
from agpt_core.base.errors import InputError
from agpt_core.base.files import PARTIAL_SUFFIX, atomic_path
from agpt_core.base.limits import (
    MAX_BUNDLE_BYTES,
    MAX_MANIFEST_BYTES,
    MAX_NAME_CHARACTERS,
    MAX_NOTE_CHARACTERS,
)
from agpt_core.evaluation.items import Items
from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.settings import CORPUS_KEYS, FILE_KEYS, StoredConfig
from agpt_core.models.checkpoint import CHECKPOINT_FILE, Checkpoint, read_checkpoint
from agpt_core.runs.comparison import compare
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.curves import POINTS, Curves
from agpt_core.runs.reports.comparisons import detail_tables, score_tables
from agpt_core.runs.reports.runs import run_facts, run_table
from agpt_core.runs.reports.searches import search_notes, trial_table
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import select_experiment
from agpt_core.runs.store.records import (
    Experiment,
    ExperimentChanges,
    NewExperiment,
    NewRun,
    PublishedScore,
    Run,
    RunChanges,
)
from agpt_core.text.sources import NAMED

FORMAT = 1
MANIFEST = "bundle.json"

Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS)]
Remark = Annotated[str, Field(max_length=MAX_NOTE_CHARACTERS)]
Uid = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, allow_inf_nan=False)


class BundledTable(_Record):
    title: str
    columns: list[str]
    rows: list[list[str | int | float | None]]
    note: str


class _BundledScore(_Record):
    higher_is_better: bool
    is_fraction: bool
    data: str


class BundledItems(_BundledScore):
    source: str
    strata: list[Annotated[list[str | Count], Field(min_length=2, max_length=2)]]
    means: dict[str, float]
    left_out: Count
    items: str

    @model_validator(mode="after")
    def _unpacks(self) -> Self:
        try:
            Items.from_json(dict(self))
        except (TypeError, zlib.error) as error:
            raise ValueError("its items are damaged") from error
        return self


class BundledBlocks(_BundledScore):
    block_totals: list[float]
    block_weights: list[Annotated[float, Field(gt=0)]]


BundledScore = BundledBlocks | BundledItems


class BundledRun(_Record):
    uid: Uid
    arm: str
    name: Name
    remark: Remark
    trial: Count | None
    config: dict[str, Any]
    point: dict[str, Any]
    input_names: dict[str, Name] = {}
    published: dict[Literal["ppl", "low", "high"], float] | None
    memory_estimate: Count
    device_memory_estimate: Count
    state: Literal["done", "failed", "stopped", "interrupted", "pruned"]
    stage: str | None
    progress: float
    error: str | None
    attempt: Count
    metrics: dict[str, int | float | str | list[int | float] | dict[str, BundledScore] | None]
    seconds: dict[str, float]
    cache: dict[str, bool | None]
    tables: list[BundledTable]
    machine: dict[str, str]
    code: str
    curves: list[str]
    """Their names, in the order of their entries."""
    has_checkpoint: bool
    environment_lost: bool = False
    launched_seeds: Count = 0
    """If it is not given, the seeds in the bundle are taken as launched together."""


class BundledExperiment(_Record):
    uid: Uid
    command: str
    name: Name
    remark: Remark
    preset: dict[str, Any]
    search: dict[str, Any] | None
    search_state: Literal["done", "stopped", "failed"] | None
    search_error: str | None
    runs: list[BundledRun] = Field(min_length=1)


class Manifest(_Record):
    format: int
    agpt: str
    """The version that wrote it."""
    experiments: list[BundledExperiment] = Field(min_length=1)

    def numbered_runs(self) -> list[tuple[int, BundledRun]]:
        runs = (run for experiment in self.experiments for run in experiment.runs)
        return list(enumerate(runs))


def curve_entry(run: int, curve: int) -> str:
    """It holds the points as `curves.POINTS`."""
    return f"runs/{run}/curve-{curve}.bin"


def checkpoint_entry(run: int) -> str:
    return f"runs/{run}/{CHECKPOINT_FILE}"


# A backslash separates folders only after a drive, a server's name or the home folder.
_PATH_START = re.compile(
    r"(?<![\w.:/\\…})\]])(?:(?P<windows>[A-Za-z]:[/\\]|~\\|\\\\[\w.-]+\\)|(?:file://|~)?/)(?=[^\s/\\])"
)
# Words that go on a folder's name: one more, or several that are capitalized, as in
# `Program Files (x86)`. A file's suffix or punctuation ends it, and so do "and/or" and "3/4".
_MORE_WORDS = re.compile(r"(?: (?:[A-Z0-9(][^\s/\\]*|-))* (?!and/or|\d+/\d+\b|\w+/s\b)[^\s/\\]+")
_PATH_END = re.compile(r"(?:\.[a-z]\w*|[.,;:!?'\"`])$")


def _without_folders(text: str) -> str:
    """Each absolute path's folders become `…/`. All other text stays."""
    pieces, done = [], 0
    while start := _PATH_START.search(text, done):
        end = _end_of_folders(text, start)
        is_bare = end == start.end() and not start["windows"]  # such as /tmp, or a command
        pieces += [text[done : start.start()], start[0] if is_bare else "…/"]
        done = end
    return "".join(pieces) + text[done:]


def _end_of_folders(text: str, start: re.Match[str]) -> int:
    """Spaces make this ambiguous, so quotes and folders that exist settle it where they can."""
    separators = r"/\\" if start["windows"] else "/"
    next_part = re.compile(rf"([^\n{separators}]{{1,255}})[{separators}]")
    quote = text[start.start() - 1 : start.start()].strip()
    end = start.end()
    while part := next_part.match(text, end):
        first, _, rest = part[1].partition(" ")
        is_quoted = quote in ("'", '"', "`") and quote not in part[1]
        more = _MORE_WORDS.match(text, end + len(first))
        reads_as_one = more and more.end() == part.end(1) and not _PATH_END.search(first)
        exists = os.path.isdir(os.path.expanduser(text[start.start() : part.end()]))  # noqa: PTH111, PTH112 (Path's methods raise on odd text)
        if part[1].endswith(" ") or (rest and not (is_quoted or reads_as_one or exists)):
            break
        end = part.end()
    return end


_PATH_KEYS = {*CORPUS_KEYS, *FILE_KEYS, "plugins"}


def _is_absolute(text: str) -> bool:
    return (text.startswith("/") and len(text) > 1) or PureWindowsPath(text).is_absolute()


class PathRedactor:
    """Replaces local paths with placeholders. One serves a whole bundle, so they are consistent."""

    def __init__(self) -> None:
        self._placeholders: dict[str, str] = {}

    def path(self, path: str) -> str:
        if path not in self._placeholders:
            parts = [part for part in re.split(r"[/\\]", path) if part.strip(".")]
            kept = parts[-2:] if parts[-1:] == [CHECKPOINT_FILE] else parts[-1:]
            if len(kept) == 2 and not re.search(r"-\d+\.\d+$", kept[0]):  # it is no run's id
                kept = kept[1:]
            self._placeholders[path] = "/".join(
                [ELSEWHERE, str(len(self._placeholders) + 1), *kept]
            )
        return self._placeholders[path]

    def within(self, value: Any, key: str = "") -> Any:
        """Plain JSON, with each path replaced. `key` is the setting that it is the value of."""
        if isinstance(value, dict):
            return {
                self.within(name): self.within(item, f"{key}.{name}".lstrip("."))
                for name, item in value.items()
            }
        if isinstance(value, list | tuple):
            return type(value)(self.within(item, key) for item in value)
        if not isinstance(value, str) or not value:
            return value
        names_a_file = key in _PATH_KEYS and (key == "plugins" or value not in NAMED)
        return self.path(value) if names_a_file or _is_absolute(value) else value

    def preset(self, preset: dict[str, Any]) -> dict[str, Any]:
        arms = {
            name: arm | {"settings": self.within(arm["settings"])}
            for name, arm in preset["arms"].items()
        }
        tables = {
            name: self.within(preset.get(name, {})) for name in ("settings", "sweep", "search")
        }
        words = {name: self.prose(preset[name]) for name in ("title", "description")}
        plugins = self.within(preset["plugins"], "plugins")
        return preset | tables | words | {"arms": arms, "plugins": plugins}

    def checkpoint(self, checkpoint: Checkpoint) -> Checkpoint:
        about = checkpoint.description
        exposures = []
        for exposure in about.provenance.exposures:
            corpus = exposure.corpus
            if corpus:
                corpus = corpus.model_copy(update=self.within(corpus.model_dump(), "corpus"))
            exposures.append(exposure.model_copy(update={"corpus": corpus}))
        changes = {
            "config": self.within(about.config),
            "model": self.within(about.model, "model"),
            "provenance": about.provenance.model_copy(update={"exposures": tuple(exposures)}),
        }
        return Checkpoint(about.model_copy(update=changes), checkpoint.tensors)

    def prose(self, text: str) -> str:
        """A note or a message, with files named alone."""
        known = [path for path in self._placeholders if _is_absolute(path)]
        for path in sorted(known, key=len, reverse=True):
            name = self._placeholders[path].rpartition("/")[2]
            text = name.join(re.split(rf"(?<![\w.~-]){re.escape(path)}(?![\w/\\-])", text))
        # The folders above the runs' files, whose spaces end no path even once they are gone.
        spaced = {str(up) for path in known for up in (Path(path), *Path(path).parents)}
        for folder in sorted((f for f in spaced if " " in f), key=len, reverse=True):
            text = re.sub(rf"{re.escape(folder)}(?=[/\\])", lambda m: m[0].replace(" ", "_"), text)
        home = str(Path.home())
        if len(home) > 1:
            text = re.sub(re.escape(home) + r"(?![\w.-])", "~", text)
        return _without_folders(text)


def write_bundle(store: Store, runs: Sequence[Run], path: Path, *, checkpoints: bool) -> None:
    """Write those of `runs` that have ended to `path`, with their `checkpoints` if asked."""
    by_experiment: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.number):  # a row's earliest launch counts
        if not run.is_active:
            by_experiment.setdefault(run.experiment, []).append(run)
    if not by_experiment:
        raise InputError("None of these runs has ended.", "Wait for them.")
    with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        writer = _Writer(store, archive, checkpoints=checkpoints)
        experiments = [
            writer.experiment(select_experiment(store, name), own)
            for name, own in by_experiment.items()
        ]
        manifest = Manifest(format=FORMAT, agpt=VERSION, experiments=experiments)
        archive.writestr(MANIFEST, manifest.model_dump_json(), zipfile.ZIP_DEFLATED)
        _check_importable(archive)


def _check_importable(archive: zipfile.ZipFile) -> None:
    total = sum(entry.file_size for entry in archive.infolist())
    if total > MAX_BUNDLE_BYTES or archive.getinfo(MANIFEST).file_size > MAX_MANIFEST_BYTES:
        raise InputError("That is more than a bundle can hold.", "Export fewer runs at a time.")


class _Writer:
    def __init__(self, store: Store, archive: zipfile.ZipFile, *, checkpoints: bool) -> None:
        self.store = store
        self.archive = archive
        self.with_checkpoints = checkpoints
        self.redact = PathRedactor()
        self.runs_written = 0

    def experiment(self, experiment: Experiment, runs: Sequence[Run]) -> BundledExperiment:
        """Without its cluster, whose address and credentials are its owner's."""
        bundled_runs = [self._run(run) for run in runs]
        state = experiment.search_state
        return BundledExperiment(
            uid=experiment.uid,
            command=experiment.command,
            name=experiment.name,
            remark=self.redact.prose(experiment.remark),
            preset=self.redact.preset(experiment.preset),
            search=self.redact.within(experiment.search),
            search_state="stopped" if state == "running" else state,
            search_error=experiment.search_error and self.redact.prose(experiment.search_error),
            runs=bundled_runs,
        )

    def _run(self, run: Run) -> BundledRun:
        """Without its sample, which may quote the corpus."""
        number = self.runs_written
        self.runs_written += 1
        same = {name: getattr(run, name) for name in BundledRun.model_fields if hasattr(run, name)}
        changed = {
            "config": self.redact.within(run.config.to_json()),
            "point": self.redact.within(run.point),
            "input_names": self.redact.within(run.input_names),
            "remark": self.redact.prose(run.remark),
            "error": run.error and self.redact.prose(run.error),
            "published": run.published and run.published.to_json(),
            "metrics": dict(run.metrics),
            "curves": self._write_curves(run, number),
            "has_checkpoint": self._write_checkpoint(run, number),
        }
        return BundledRun.model_validate(same | changed)

    def _write_curves(self, run: Run, number: int) -> list[str]:
        curves = Curves(self.store, run.id).read()
        for index, curve in enumerate(curves.values()):
            self.archive.writestr(curve_entry(number, index), curve.tobytes(), zipfile.ZIP_DEFLATED)
        return list(curves)

    def _write_checkpoint(self, run: Run, number: int) -> bool:
        source = run.folder / CHECKPOINT_FILE
        if not (self.with_checkpoints and run.state == "done" and source.is_file()):
            return False
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder) / CHECKPOINT_FILE
            self.redact.checkpoint(read_checkpoint(source)).save(copy)
            self.archive.write(copy, checkpoint_entry(number))
        return True


_MAX_COMPRESSION_RATIO = (
    50  # curves and weights hardly compress, so more than this is no bundle's doing
)
_SLACK_BYTES = 10_000_000
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


def damaged(reason: str) -> InputError:
    return InputError(f"It is damaged, or is not a bundle: {reason}.", "Ask for it again.")


class Bundle:
    """Entries are only ever read by the names that the format gives them, and never extracted."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive = archive
        self._check_sizes(size)
        self.manifest = self._read_manifest()
        self._check_entries()

    def _check_sizes(self, packed: int) -> None:
        sizes = [(entry.filename, entry.file_size) for entry in self._archive.infolist()]
        records = sum(size for name, size in sizes if name == MANIFEST)
        rest = sum(size for _, size in sizes) - records
        limit = min(MAX_BUNDLE_BYTES, _MAX_COMPRESSION_RATIO * packed + _SLACK_BYTES)
        if records > MAX_MANIFEST_BYTES or rest > limit:
            raise InputError(
                f"It is too large: it would unpack to {(records + rest) / 1e6:,.0f} MB.",
                "Ask for fewer runs at a time.",
            )

    def _read_manifest(self) -> Manifest:
        if MANIFEST not in self._archive.namelist():
            raise damaged(f"it has no {MANIFEST}")
        try:
            plain = json.loads(self._read(MANIFEST))
            if plain["format"] > FORMAT:
                message = f"It has format {plain['format']}, from a newer agpt."
                raise InputError(message, "Upgrade agpt.")
            return Manifest.model_validate(plain)
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise damaged(f"{where} is wrong in {MANIFEST}") from None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise damaged(f"its {MANIFEST} cannot be read") from None

    def _check_entries(self) -> None:
        expected = {MANIFEST}
        for number, run in self.manifest.numbered_runs():
            expected.update(curve_entry(number, index) for index in range(len(run.curves)))
            if run.has_checkpoint:
                expected.add(checkpoint_entry(number))
        found = set(self._archive.namelist())
        for name in sorted(found - expected):
            raise damaged(f"the entry {name[:80]!r} does not belong in one")
        for name in sorted(expected - found):
            raise damaged(f"it lacks {name}")

    def _read(self, entry: str) -> bytes:
        # Given a size, zipfile unpacks no more than the entry declares, even if it holds more.
        with self._archive.open(entry) as file:
            return file.read(self._archive.getinfo(entry).file_size + 1)

    def curve(self, run: int, index: int) -> bytes:
        points = self._read(curve_entry(run, index))
        if not points or len(points) % POINTS.itemsize:
            raise damaged(f"{curve_entry(run, index)} is cut short")
        curve = np.frombuffer(points, POINTS)
        if not (np.isfinite(curve["value"]).all() and np.isfinite(curve["seconds"]).all()):
            raise damaged(f"{curve_entry(run, index)} holds no curve")
        return points

    def copy_checkpoint(self, run: int, target: Path) -> None:
        with self._archive.open(checkpoint_entry(run)) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)


@contextmanager
def open_bundle(path: Path) -> Iterator[Bundle]:
    """Whatever is wrong with it, then or inside the block, is an InputError that names it."""
    if not path.is_file():
        raise InputError(f"There is no bundle at {path}.", "Check the path.")
    try:
        try:
            with zipfile.ZipFile(path) as archive:
                yield Bundle(archive, path.stat().st_size)
        except (*_ZIP_ERRORS, ValueError) as error:
            raise damaged(str(error).rstrip(".")) from None
    except InputError as error:
        raise InputError(f"Cannot import {path}. {error.message}", error.hint) from None


@dataclass
class Imported:
    runs: list[Run] = field(default_factory=list)
    """All of the bundle's runs, as this store has them."""
    new_runs: int = 0
    new_checkpoints: int = 0
    new_notes: int = 0

    @property
    def experiments(self) -> list[str]:
        return list(dict.fromkeys(run.experiment for run in self.runs))


def import_bundle(store: Store, path: Path) -> Imported:
    """Add the bundle at `path` to the store: all of it or nothing. Runs it has are skipped."""
    with (
        open_bundle(path) as bundle,
        tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", store.home) as staging,
    ):
        return _Importer(store, bundle, Path(staging)).run()


class _Importer:
    def __init__(self, store: Store, bundle: Bundle, staging: Path) -> None:
        self.store = store
        self.bundle = bundle
        self.staging = staging
        self.redact = PathRedactor()
        self.result = Imported()
        self.places: dict[int, Run] = {}
        """By a run's number in the bundle."""

    def run(self) -> Imported:
        staged = self._stage_checkpoints()  # which is slow, so not while others wait for the store
        placed: list[Path] = []
        try:
            with self.store.writing():
                self._add_records()
                for number, source in staged.items():
                    placed += self._place(source, self.places[number])
        except BaseException:
            for path in placed:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise
        self.result.runs = [self.places[number] for number in sorted(self.places)]
        return self.result

    def _stage_checkpoints(self) -> dict[int, Path]:
        staged = {}
        for number, run in self.bundle.manifest.numbered_runs():
            if run.has_checkpoint:
                staged[number] = self.staging / f"{number}.safetensors"
                self.bundle.copy_checkpoint(number, staged[number])
                try:
                    checkpoint = read_checkpoint(staged[number])
                except InputError:
                    raise damaged(
                        f"the checkpoint of its run {number + 1} cannot be read"
                    ) from None
                self.redact.checkpoint(checkpoint).save(staged[number])
        return staged

    def _place(self, checkpoint: Path, run: Run) -> list[Path]:
        """Returns what it has made."""
        target = run.folder / CHECKPOINT_FILE
        if target.exists() or run.state != "done":
            return []
        made = target if run.folder.exists() else run.folder
        run.folder.mkdir(parents=True, exist_ok=True)
        checkpoint.rename(target)
        self.result.new_checkpoints += 1
        return [made]

    def _add_records(self) -> None:
        local_ids = {experiment.uid: experiment.id for experiment in self.store.experiments()}
        try:
            for experiment in self.bundle.manifest.experiments:
                if experiment.uid not in local_ids:
                    added = self.store.add_experiment(self._new_experiment(experiment), [])
                    local_ids[experiment.uid] = added
                runs_before = self.result.new_runs
                self._add_runs(local_ids[experiment.uid], experiment)
                local = select_experiment(self.store, local_ids[experiment.uid])
                self._merge_notes(local, experiment)
                if self.result.new_runs > runs_before or experiment.search_state == "done":
                    self._merge_progress(local, experiment)
                _check_displayable(self.store, local_ids[experiment.uid])
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):
            raise damaged("its records do not fit together") from None

    def _new_experiment(self, bundled: BundledExperiment) -> NewExperiment:
        preset = Preset.model_validate(self.redact.preset(bundled.preset))
        return NewExperiment(
            uid=bundled.uid,
            command=bundled.command,
            name=bundled.name,
            remark=bundled.remark,
            preset=preset.model_dump(mode="json"),
            search=self.redact.within(bundled.search),
            search_state=bundled.search_state,
            search_error=bundled.search_error,
        )

    def _add_runs(self, experiment: str, bundled: BundledExperiment) -> None:
        present = {run.uid: run for run in self.store.runs(experiment)}
        first = len(self.places)
        new: dict[int, BundledRun] = {}
        ids: dict[int, str] = {}
        for number, run in enumerate(bundled.runs, first):
            known = present.get(run.uid)
            if known and (known.attempt >= run.attempt or known.state == "done"):
                self.places[number] = known
                self._merge_notes(known, run)
                continue
            new[number] = run
            # One that was resumed since an earlier bundle takes the place of its older self,
            # unless that has been trained here too.
            if known and not (known.is_active or (known.folder / CHECKPOINT_FILE).exists()):
                ids[number] = known.id
                self.store.clear_curves(known.id)
        unknown = {number: self._new_run(run) for number, run in new.items() if number not in ids}
        ids |= zip(unknown, self.store.add_runs(experiment, list(unknown.values())), strict=True)
        for number, run in new.items():
            self.store.update(ids[number], _results(run))
            for index, name in enumerate(run.curves):
                self.store.add_curve(ids[number], name, self.bundle.curve(number, index))
            added = self.store.run(ids[number])
            assert added
            self._merge_notes(added, run)
            self.places[number] = self.store.run(added.id) or added
        self.result.new_runs += len(new)

    def _merge_notes(
        self, local: Run | Experiment, bundled: BundledRun | BundledExperiment
    ) -> None:
        """Add the lines of the bundle's note that are new, and its name if there is none."""
        remark = bundled.remark
        if local.remark:
            # A bundle of this very store has its notes, but for their folders.
            known = self.redact.prose(local.remark).replace("…/", "").splitlines()
            more = [line for line in remark.splitlines() if line.replace("…/", "") not in known]
            remark = "\n".join([local.remark, *more])[:MAX_NOTE_CHARACTERS]
        changes: Any = {"name": local.name or bundled.name, "remark": remark}
        if changes != {"name": local.name, "remark": local.remark}:
            update = self.store.update if isinstance(local, Run) else self.store.update_experiment
            update(local.id, changes)
            self.result.new_notes += 1

    def _merge_progress(self, local: Experiment, bundled: BundledExperiment) -> None:
        """Take the seeds that were added, and how far a search that is paused here has come."""
        seeds = list(dict.fromkeys([*local.preset["seeds"], *bundled.preset["seeds"]]))
        preset = local.preset | {"seeds": seeds}
        Preset.model_validate(preset)
        changes = ExperimentChanges(preset=preset)
        if local.search and bundled.search_state and local.search_state in ("stopped", "failed"):
            search = self.redact.within(bundled.search)
            changes["search"] = local.search | {
                key: search[key] for key in ("winner", "tried", "winners") if key in search
            }
            changes["search_state"] = bundled.search_state
            changes["search_error"] = bundled.search_error
        self.store.update_experiment(local.id, changes)

    def _new_run(self, run: BundledRun) -> NewRun:
        published: Any = run.published
        config = StoredConfig.from_json(self.redact.within(run.config))
        if not all(plugin.startswith(ELSEWHERE) for plugin in config.plugins):
            raise damaged("a run's plugins are not a list of paths")
        return NewRun(
            uid=run.uid,
            arm=run.arm,
            trial=run.trial,
            config=config,
            point=self.redact.within(run.point),
            input_names=self.redact.within(run.input_names),
            published=PublishedScore(**published) if published else None,
            memory_estimate=run.memory_estimate,
            device_memory_estimate=run.device_memory_estimate,
            launched_seeds=run.launched_seeds,
            launcher=None,
        )


def _results(run: BundledRun) -> RunChanges:
    plain: Any = run.model_dump(include=set(RunChanges.__optional_keys__) - {"name", "remark"})
    return plain | {"metrics": Metrics(plain["metrics"])}


def _check_displayable(store: Store, name: str) -> None:
    """A record that no view can read would break every later listing of the store."""
    runs = store.runs(name)
    comparison = compare(runs)
    comparison.to_json()
    score_tables(comparison)
    detail_tables(comparison)
    run_table(runs)
    for run in runs:
        run_facts(run)
    experiment = select_experiment(store, name)
    if experiment.search:
        searches = Findings.of(experiment, runs)
        list(map(trial_table, searches))
        search_notes(searches)
