"""Inputs that live in another run's folder. A run keeps its own copy when that run is removed."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from agpt_core.base.files import atomic_path
from agpt_core.experiment.settings import StoredConfig
from agpt_core.runs.store.records import Run
from agpt_core.text.records import record_path


def _kept_path(reader: Run, path: Path) -> Path:
    return reader.folder / "inputs" / path.parent.name / path.name


def located_config(run: Run) -> StoredConfig:
    """The run's config, with paths pointing at any inputs that it has kept."""
    kept = {source: _kept_path(run, Path(source)) for source in run.config.checksums}
    found = {source: str(path) for source, path in kept.items() if path.is_file()}
    return run.config.pointed_at(found)


class Dependency(NamedTuple):
    reader: Run
    path: Path
    owner: Run


def files_read_from(owners: Sequence[Run], readers: Sequence[Run]) -> Iterator[Dependency]:
    """Each input of `readers` that lies in the folder of one of `owners`."""
    by_id = {owner.id: owner for owner in owners}
    for reader in readers:
        for path in map(Path, reader.config.checksums):
            for folder in path.parents:
                owner = by_id.get(folder.name)
                if owner and folder.resolve() == owner.folder.resolve():
                    yield Dependency(reader, path, owner)


def keep_input(reader: Run, path: Path) -> None:
    """Copy an input into the reader's folder, as a hard link where the disk supports them."""
    for source in filter(Path.is_file, (record_path(path), path)):
        target = _kept_path(reader, source)
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(target) as partial:
            try:
                partial.hardlink_to(source)
            except OSError:
                shutil.copyfile(source, partial)
