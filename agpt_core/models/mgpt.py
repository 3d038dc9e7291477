"""The original trainer's checkpoint format. It holds a transformer's sizes and weights alone."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays
from agpt_core.models.kinds import ModelOptions, TransformerOptions

MAGIC = struct.pack("<I", 0x4D475054)
_HEADER = struct.Struct("<4s6i")
_SHAPE = struct.Struct("<2i")
_HEAD_SIZE = 16
_SIZE_KEYS = {"seq_len", "d_model", "n_layers", "n_heads"}


class _Matrix(NamedTuple):
    tensor: str
    """The name of the checkpoint's tensor that holds it."""
    rows: int
    columns: int
    first_column: int = 0


def _linear(name: str, rows: int, columns: int, first_column: int = 0) -> Iterator[_Matrix]:
    yield _Matrix(f"{name}.weight", rows, columns, first_column)
    yield _Matrix(f"{name}.bias", 1, columns, first_column)


def _norm(name: str, width: int) -> Iterator[_Matrix]:
    yield _Matrix(f"{name}.gain", 1, width)
    yield _Matrix(f"{name}.bias", 1, width)


def _matrices(width: int, layers: int, vocab_size: int) -> Iterator[_Matrix]:
    """The file's matrices, in order."""
    yield _Matrix("embedding", vocab_size, width)
    for layer in range(layers):
        block = f"block{layer}"
        for part in range(3):
            yield from _linear(f"{block}.qkv", width, width, part * width)
        yield from _linear(f"{block}.out", width, width)
        yield from _norm(f"{block}.norm1", width)
        yield from _linear(f"{block}.up", width, 4 * width)
        yield from _linear(f"{block}.down", 4 * width, width)
        yield from _norm(f"{block}.norm2", width)
    yield from _norm("norm", width)
    yield from _linear("head", width, vocab_size)


def parse_mgpt(content: bytes) -> tuple[dict[str, Any], int, Arrays]:
    """The `[model]` keys, the vocabulary's size and the tensors."""
    if len(content) < _HEADER.size:
        raise InputError("It is cut short.")
    _, width, heads, layers, hidden, vocab_size, seq_len = _HEADER.unpack_from(content)
    if min(width, heads, layers, vocab_size, seq_len) < 1 or hidden != 4 * width:
        raise InputError("Its sizes are not those of a transformer with an MLP 4 × d_model wide.")
    parts: dict[str, list[np.ndarray]] = {}
    at = _HEADER.size
    for name, rows, columns, _ in _matrices(width, layers, vocab_size):
        start = at + _SHAPE.size
        if start + 4 * rows * columns > len(content):
            raise InputError("It is cut short.")
        if _SHAPE.unpack_from(content, at) != (rows, columns):
            raise InputError(f"Its matrix {name} has the wrong shape.")
        values = np.frombuffer(content, "<f4", rows * columns, start)
        parts.setdefault(name, []).append(values.reshape(rows, columns))
        at = start + values.nbytes
    if at != len(content):
        raise InputError("It has extra bytes after its last matrix.")
    sizes = {"d_model": width, "n_layers": layers, "n_heads": heads, "seq_len": seq_len}
    tensors = {name: np.hstack(pieces) for name, pieces in parts.items()}
    return {"kind": "transformer", **sizes}, vocab_size, tensors


def check_writable(options: ModelOptions) -> TransformerOptions:
    """Refuse a model that µGPT would not read as it is."""
    hint = "Write .safetensors instead."
    if not isinstance(options, TransformerOptions):
        raise InputError("MGPT files hold transformers only.", hint)
    # Every other key's default is the published model's.
    changed = options.model_dump(exclude=_SIZE_KEYS | options.unused(), exclude_defaults=True)
    if changed:
        keys = ", ".join(f"model.{key}" for key in changed)
        raise InputError(f"MGPT files have no room for this model's {keys}.", hint)
    if options.head_size != _HEAD_SIZE:
        raise InputError(
            f"µGPT takes every head to be {_HEAD_SIZE} wide, whatever the file says, and this "
            f"model's are {options.head_size} wide.",
            hint,
        )
    return options


def format_mgpt(model: ModelOptions, vocab_size: int, tensors: Arrays) -> bytes:
    options = check_writable(model)
    width = options.d_model
    sizes = width, options.heads, options.n_layers, options.hidden, vocab_size, options.seq_len
    parts = [_HEADER.pack(MAGIC, *sizes)]
    for name, rows, columns, first in _matrices(width, options.n_layers, vocab_size):
        parts.append(_SHAPE.pack(rows, columns))
        parts.append(tensors[name][:, first : first + columns].astype("<f4").tobytes())
    return b"".join(parts)
