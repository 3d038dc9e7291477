"""Provenance: the texts behind a checkpoint or a sample, kept in it or in a file beside it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Base64Bytes,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from agpt_core.base.aliases import resolve_aliases, with_aliases
from agpt_core.base.errors import InputError
from agpt_core.base.files import RECORD_SUFFIX, write_together
from agpt_core.text.files import read_file
from agpt_core.text.options import CorpusOptions


def _without_rules(corpus: Any) -> Any:
    """Migrates the options that 0.2.0 stored, as `settings.without_rules` does its configs."""
    if not isinstance(corpus, dict):
        return corpus
    kept = {key: value for key, value in corpus.items() if key != "rules"}
    return kept | {"format": "text"} if corpus.get("rules") == 1 else kept


_StoredCorpus = Annotated[CorpusOptions, BeforeValidator(_without_rules)]


class StoredHashSample(BaseModel):
    """An `overlap.HashSample` as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    kind: str
    ceiling: int = Field(ge=0, lt=2**64)
    hashes: Base64Bytes
    repeated: float = Field(ge=0, le=1)


class Exposure(BaseModel):
    """A range of a text that a model or its trie saw."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    name: str
    checksum: str
    start: int
    stop: int
    sketch: tuple[StoredHashSample, ...] = ()
    """For finding it inside another text. An exposure of format 1 has none."""
    corpus: _StoredCorpus | None = None
    """How to read the text again, if its files are still there."""
    is_file: bool = False
    """It was trained on as `synth.path`, with no split."""
    accounted_for: bool = False
    """It is a sample, whose sources are among the other exposures."""
    has_separators: bool = True
    """If not, any `<|endoftext|>` in it was learned as text."""


class Provenance(BaseModel):
    """Every text that went into a model or a sample."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    exposures: tuple[Exposure, ...] = ()
    complete: bool = True
    """False once something of unknown origin went in."""

    @property
    def may_have_separators(self) -> bool:
        is_known = self.complete and self.exposures
        return not is_known or any(exposure.has_separators for exposure in self.exposures)

    def joined(self, other: "Provenance") -> "Provenance":
        exposures = tuple(dict.fromkeys(self.exposures + other.exposures))
        return Provenance(exposures=exposures, complete=self.complete and other.complete)


class Record(BaseModel):
    """The `.agpt.json` beside a sample or an MGPT file."""

    model_config = ConfigDict(defer_build=True)

    format: Literal[2] = 2
    sha256: str
    """The checksum of the file that it describes. It does not hold for an edited file."""
    tokenizer: dict[str, str]
    provenance: Provenance
    corpus: _StoredCorpus | None = None
    marker: bool = False
    aligned_to: int | None = None
    mentions: tuple[int, ...] = ()
    """Which of a sample's separators, counted from 0, are text and close no document."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or stored.get("format") != 1:
            return stored
        corpus = stored.get("corpus")
        if isinstance(corpus, dict):
            corpus = corpus | {"format": "text"}  # format 1 read every file as text
        return stored | {"format": 2, "corpus": corpus}


def record_path(path: Path) -> Path:
    return path.with_name(path.name + RECORD_SUFFIX)


def write_with_record(path: Path, content: bytes, record: Record) -> None:
    stored = json.dumps(with_aliases(record.model_dump(mode="json")), indent=1)
    write_together({path: content, record_path(path): stored.encode()})


def read_record(path: Path) -> Record | None:
    if not path.is_file() or not record_path(path).is_file():
        return None
    try:
        return Record.model_validate(
            resolve_aliases(json.loads(read_file(record_path(path))), path)
        )
    except (ValueError, RecursionError):
        raise InputError(
            f"{record_path(path)} is damaged, or from a newer agpt.", "Remove it, or upgrade agpt."
        ) from None
