"""Checkpoints: a model's tensors with its settings, vocabulary and provenance.

The file is safetensors. Its `agpt` metadata holds the format's version, a `Description` and a
checksum. `mgpt` has the original trainer's format. Reading either needs no numba.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open

from agpt_core.base.aliases import resolve_aliases, with_aliases
from agpt_core.base.errors import InputError, RunError
from agpt_core.base.files import atomic_path, write_atomically
from agpt_core.base.limits import MAX_VOCABULARY
from agpt_core.base.workspace import Arrays
from agpt_core.models.base import LanguageModel, VocabularyGrowth
from agpt_core.models.kinds import MODELS, ModelKind, ModelOptions
from agpt_core.models.mgpt import MAGIC, format_mgpt, parse_mgpt
from agpt_core.text.records import Provenance, Record, read_record, write_with_record
from agpt_core.text.tokenizers import Tokenizer, restore_tokenizer

CHECKPOINT_FILE = "model.safetensors"
"""The checkpoint's name in a run's folder."""
TRAINER_PREFIX = "trainer."
"""The prefix of the tensors that only a resume needs."""
MGPT_SUFFIXES = (".model", ".mgpt")

Header = dict[str, Any]


def _keep_first_rich(header: Header, tensors: Arrays) -> tuple[Header, Arrays]:
    """In format 1, `rich` counted copies."""
    match header:
        case {"model": {"contexts": "rich"} as model}:
            header = header | {"model": model | {"contexts": "rich-v1"}}
    return header, tensors


MIGRATIONS: list[Callable[[Header, Arrays], tuple[Header, Arrays]]] = [_keep_first_rich]
"""Entry n turns format n + 1 into format n + 2. Append to this, and never edit it."""


class Description(BaseModel):
    """All that a checkpoint holds beside its tensors."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model: dict[str, Any]
    """`kind` and that kind's keys."""
    vocab_size: int = Field(ge=1, le=MAX_VOCABULARY + 1)
    """One more than the tokenizer's, if the model knows the marker."""
    tokenizer: dict[str, str] | None = None
    provenance: Provenance = Provenance(complete=False)
    config: dict[str, Any] = {}
    """The run's config, for the record."""
    metrics: dict[str, float | int | str] = {}
    """The metrics of its training so far."""


@dataclass(frozen=True)
class Checkpoint:
    """What `read_checkpoint` returns. `model()` and `tokenizer()` restore the two."""

    description: Description
    tensors: Arrays
    path: Path = Path("the checkpoint")
    bound_kind: ModelKind | None = None
    """The code that it was opened with, which outlasts that plugin's turn in the registry."""

    @property
    def is_unfinished(self) -> bool:
        return any(name.startswith(TRAINER_PREFIX) for name in self.tensors)

    @property
    def kind(self) -> ModelKind:
        if self.bound_kind:
            return self.bound_kind
        kind = str(self.description.model.get("kind", ""))
        if kind not in MODELS:  # a file must never choose what code runs
            raise InputError(
                f"{self.path} holds a model of kind {kind!r}.", "Name its plugin: --plugin."
            )
        return MODELS[kind]

    def options(self) -> ModelOptions:
        """The model's keys, validated."""
        keys = {key: value for key, value in self.description.model.items() if key != "kind"}
        kind = self.kind
        with _errors_naming(self.path):
            options = kind.options.model_validate(keys)
            stored_weights = sum(tensor.size for tensor in self.tensors.values())
            if options.weight_count(self.description.vocab_size) > stored_weights:
                raise InputError("It has fewer weights than its settings need.")
        return options

    def tokenizer(self, given: Tokenizer | None = None) -> Tokenizer:
        """Its own vocabulary, which `given` must equal. One that has none takes `given`."""
        own = self.description.tokenizer
        size = self.description.vocab_size
        with _errors_naming(self.path):
            tokenizer = restore_tokenizer(own) if own else given
            if tokenizer is None:
                raise InputError(
                    "It holds no vocabulary.", "Name the corpus it was trained on: --vocab."
                )
            if given and given.describe() != tokenizer.describe():
                raise InputError("It was trained with another vocabulary.", "Leave out --vocab.")
            if size - tokenizer.size not in ((0, 1) if own else (0,)):
                raise InputError(
                    f"It has {size:,} tokens, and this vocabulary {tokenizer.size:,}.",
                    "Name the corpus it was trained on: --vocab.",
                )
        tokenizer.reads_separator = self.description.provenance.may_have_separators
        return tokenizer

    def load_into(self, model: LanguageModel) -> None:
        """The model's vocabulary may have grown: old symbols, then new ones, then any marker."""
        added = model.vocab_size - self.description.vocab_size
        with _errors_naming(self.path):
            if added > 0:
                model.load_grown(self.tensors, VocabularyGrowth(self._symbol_count(), added))
            else:
                model.load(self.tensors)

    def _symbol_count(self) -> int:
        own = self.description.tokenizer
        return restore_tokenizer(own).size if own else self.description.vocab_size

    def model(self) -> LanguageModel:
        """The model, with its weights. A plugin's kind must have been registered."""
        model: LanguageModel = self.kind.load()(self.options(), self.description.vocab_size)
        self.load_into(model)
        return model

    def save(self, path: Path) -> None:
        """Write safetensors or, by the suffix, MGPT with its vocabulary in a file beside it."""
        if path.suffix in MGPT_SUFFIXES:
            self.save_mgpt(path)
        else:
            _write_safetensors(path, self.description.model_dump(mode="json"), self.tensors)

    def save_mgpt(self, path: Path) -> None:
        about = self.description
        content = format_mgpt(self.options(), about.vocab_size, self.tensors)
        if not about.tokenizer:
            write_atomically(path, content)
            return
        checksum = hashlib.sha256(content).hexdigest()
        record = Record(sha256=checksum, tokenizer=about.tokenizer, provenance=about.provenance)
        write_with_record(path, content, record)


def read_checkpoint(path: str | PathLike[str]) -> Checkpoint:
    """Read and verify a checkpoint. The file never chooses what code runs.

    Args:
        path: A safetensors file that agpt wrote, or an MGPT file.

    Raises:
        InputError: If the file is missing, damaged or of a newer format.

    Example:
        >>> checkpoint = read_checkpoint("model.safetensors")
        >>> model, tokenizer = checkpoint.model(), checkpoint.tokenizer()
        >>> model.vocab_size == tokenizer.size
        True
    """
    path = Path(path)
    with _errors_naming(path):
        with path.open("rb") as file:
            is_mgpt = file.read(len(MAGIC)) == MAGIC
        header, tensors = _read_mgpt(path) if is_mgpt else _read_safetensors(path)
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise InputError("Some of its weights are not finite.")
        return Checkpoint(Description.model_validate(header), tensors, path)


def peek_checkpoint(path: Path) -> Checkpoint:
    """Its description and its tensors' names, for a command that reads it in full later.

    The tensors are empty and nothing is verified, so it is as quick for a model of any size.
    """
    with suppress(Exception), safe_open(path, "numpy") as file:  # the full read says what is wrong
        metadata = json.loads(file.metadata()["agpt"])
        if metadata["format"] == len(MIGRATIONS) + 1:
            header = resolve_aliases(metadata["header"], path)
            tensors: Arrays = dict.fromkeys(file.keys(), np.empty(0))
            return Checkpoint(Description.model_validate(header), tensors, path)
    return read_checkpoint(path)


def _read_mgpt(path: Path) -> tuple[Header, Arrays]:
    content = path.read_bytes()
    record = read_record(path)
    model, vocab_size, tensors = parse_mgpt(content)
    header = {"model": model, "vocab_size": vocab_size}
    if record and record.sha256 == hashlib.sha256(content).hexdigest():
        header |= {"tokenizer": record.tokenizer, "provenance": record.provenance}
    return header, tensors


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    hint = "Give a run's id, or a checkpoint that agpt or µGPT wrote."
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot use {path}. {error.message}", error.hint or hint) from None
    except ValidationError:
        raise InputError(f"Cannot use {path}. Its settings are impossible.", hint) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", hint) from None


def _write_safetensors(path: Path, header: Header, tensors: Arrays) -> None:
    header = with_aliases(header)
    metadata = {
        "format": len(MIGRATIONS) + 1,
        "header": header,
        "sha256": _checksum(header, tensors),
    }
    # The library's `save` holds two copies of every tensor, and its `save_file` hides the errno of
    # a full disk. The widest types go first, so that each tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    plain = {name: np.asarray(tensor, order="C") for name, tensor in ordered}
    contents: dict[str, object] = {"__metadata__": {"agpt": json.dumps(metadata)}}
    end = 0
    for name, tensor in plain.items():
        if tensor.dtype.char not in "?bBhHiIlLqQefdF" or not tensor.dtype.isnative:
            raise RunError(
                f"The model's tensor {name} is of {tensor.dtype}, which no checkpoint can hold.",
                "Return arrays of floats, integers or booleans from `tensors`.",
            )
        kind = tensor.dtype.kind
        dtype = "BOOL" if kind == "b" else f"{kind.upper()}{8 * tensor.itemsize}"
        start, end = end, end + tensor.nbytes
        contents[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(contents).encode()
    text += b" " * (-len(text) % 8)
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.reshape(-1).data for tensor in plain.values())


def _read_safetensors(path: Path) -> tuple[Header, Arrays]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})["agpt"])
            version = metadata["format"]
            if version > len(MIGRATIONS) + 1:
                raise InputError(f"It has format {version}, from a newer agpt.", "Upgrade agpt.")
            tensors: Arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        header = metadata["header"]
        is_intact = metadata["sha256"] == _checksum(metadata["header"], tensors)
        migrations = MIGRATIONS[version - 1 :]
    except (SafetensorError, KeyError, TypeError, ValueError, AttributeError):
        raise InputError("It is damaged, or agpt did not write it.") from None
    if not is_intact:
        raise InputError("It is damaged: its checksum differs.")
    for migrate in migrations:
        header, tensors = migrate(header, tensors)
    return resolve_aliases(header, path), tensors


def _checksum(header: Header, tensors: Arrays) -> str:
    sha256 = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        sha256.update(f"{name} {tensor.dtype.str} {tensor.shape}".encode())
        sha256.update(np.ascontiguousarray(tensor).reshape(-1).data)
    return sha256.hexdigest()
