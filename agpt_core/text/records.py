"""What a checkpoint or a sampled file came from, kept in it or in a file beside it."""

from pathlib import Path
from typing import Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, ValidationError

from agpt_core.base.errors import InputError
from agpt_core.base.files import write_atomically
from agpt_core.text.files import RECORD_SUFFIX, read_file
from agpt_core.text.options import CorpusOptions


class Exposure(BaseModel):
    """A range of a text that a model or its trie saw."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    checksum: str
    start: int
    stop: int
    maybe_derived: bool = False
    """It was paired with another corpus, and may be a sample of it that has lost its record."""
    ceiling: int
    anchors: Base64Bytes
    """Its passages' hashes up to `ceiling`, by which it is known again inside another text."""


class Provenance(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    exposures: tuple[Exposure, ...] = ()
    complete: bool = True
    """False once something of unknown origin went in."""

    def joined(self, other: "Provenance") -> "Provenance":
        exposures = tuple(dict.fromkeys(self.exposures + other.exposures))
        return Provenance(exposures=exposures, complete=self.complete and other.complete)


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)

    format: Literal[1] = 1
    sha256: str
    """Of the file's content. A record says nothing of a file that was edited since."""
    tokenizer: dict[str, str]
    provenance: Provenance
    corpus: CorpusOptions | None = None
    marker: bool = False
    aligned_to: int | None = None


def record_path(path: Path) -> Path:
    return path.with_name(path.name + RECORD_SUFFIX)


def write_record(path: Path, record: Record) -> None:
    write_atomically(record_path(path), record.model_dump_json(indent=1).encode())


def read_record(path: Path) -> Record | None:
    if not path.is_file() or not record_path(path).is_file():
        return None
    try:
        return Record.model_validate_json(read_file(record_path(path)))
    except ValidationError:
        raise InputError(
            f"{record_path(path)} is damaged, or from a newer agpt.", "Remove it, or upgrade agpt."
        ) from None
