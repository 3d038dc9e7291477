"""The checkpoints and runs' files that runs and experiments start from, kept by content.

A record names each input by the path that it was given, and its `inputs` hold the digest of the
copy. The copy has the original's folder and name, so that it labels rows alike.
"""

import filecmp
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.files import RECORD_SUFFIX
from agpt_core.base.kept import file_digest, keep, kept_folder
from agpt_core.experiment.settings import CORPUS_KEYS, FILE_KEYS, Settings, StoredConfig, pointed
from agpt_core.runs.store.folders import runs_folder
from agpt_core.runs.store.records import Experiment, NewExperiment, Run


def _name_of_copy(source: Path) -> str:
    return Path(source.parent.name, source.name).as_posix()


def _with_record(path: Path) -> list[Path]:
    return [path, *filter(Path.is_file, [Path(f"{path}{RECORD_SUFFIX}")])]


def keep_input(home: Path, source: str, path: Path, checksum: str | None = None) -> str:
    """Keep `path`, with its record, as the input `source`. Returns the digest of the two.

    Raises:
        InputError: The file is gone, or its checksum is not the given one.
    """
    name = _name_of_copy(Path(source))
    try:
        files = _with_record(path)
        checksums = list(map(file_digest, files))
        digest = hashlib.sha256(" ".join(checksums).encode()).hexdigest()
        for record in files[1:]:  # first, so that a copy is never found without it
            keep(home, digest, name + RECORD_SUFFIX, record)
        copy = keep(home, digest, name, path)
    except FileNotFoundError:
        raise InputError(f"{source} has been removed.", "Start from another run.") from None
    if file_digest(copy) != checksums[0]:
        copy.unlink()
    if not copy.is_file() or checksum not in (None, checksums[0]):
        raise InputError(f"{source} changed while it was being read.", "Launch it again.")
    return digest


def sources_to_keep(home: Path, tables: Sequence[Settings]) -> Iterator[str]:
    """Every checkpoint that these settings name, and every other file of the store's own.

    A value may be a list, as in a sweep.
    """
    own_folders = runs_folder(home).resolve(), kept_folder(home).resolve()
    for settings in tables:
        for key in CORPUS_KEYS + FILE_KEYS:
            value = settings.get(key)
            for source in value if isinstance(value, list) else [value]:
                if not (isinstance(source, str) and Path(source).is_absolute()):
                    continue
                path = Path(source).resolve()
                is_own = any(map(path.is_relative_to, own_folders)) and not path.is_dir()
                if is_own or key == "model.init":
                    yield source


def settings_of(experiment: NewExperiment) -> list[Settings]:
    """All that its preset and its search's space set."""
    preset = experiment.preset
    arms = [arm["settings"] for arm in preset["arms"].values()]
    return [preset["settings"], preset["sweep"], (experiment.search or {}).get("space", {}), *arms]


def _copies(home: Path, inputs: Mapping[str, str]) -> dict[str, str]:
    return {
        source: str(kept_folder(home) / digest / _name_of_copy(Path(source)))
        for source, digest in inputs.items()
    }


def run_copies(run: Run) -> dict[str, str]:
    """Where each of the run's kept inputs is. Stores of format 4 kept them in its folder."""
    own = {path: run.folder / "inputs" / _name_of_copy(Path(path)) for path in run.config.checksums}
    found = {source: str(path) for source, path in own.items() if path.is_file()}
    return found | _copies(run.folder.parent.parent, run.inputs)


def experiment_copies(home: Path, experiment: Experiment, runs: Sequence[Run]) -> dict[str, str]:
    """Where each kept input of the experiment, or of one of its `runs`, is."""
    of_runs = {source: copy for run in runs for source, copy in run_copies(run).items()}
    return of_runs | _copies(home, experiment.inputs)


def located_config(run: Run) -> StoredConfig:
    """The run's config, with paths pointing at its kept inputs."""
    return run.config.pointed_at(run_copies(run))


def as_repeatable(
    home: Path, experiment: Experiment, runs: Sequence[Run]
) -> tuple[Experiment, list[Run]]:
    """The same records, but naming the copy of each input that is gone or has changed."""
    copies = experiment_copies(home, experiment, runs)
    moved = {source: copy for source, copy in copies.items() if not _is_same(source, copy)}
    changes: dict[str, Any] = {
        name: pointed(getattr(experiment, name), moved) for name in ("preset", "search")
    }
    return replace(experiment, **changes), [
        replace(run, config=run.config.pointed_at(moved), point=pointed(run.point, moved))
        for run in runs
    ]


def _is_same(source: str, copy: str) -> bool:
    originals, copies = _with_record(Path(source)), _with_record(Path(copy))
    try:
        pairs = zip(originals, copies, strict=True)
        return all(filecmp.cmp(*pair, shallow=False) for pair in pairs)
    except (OSError, ValueError):
        return False
