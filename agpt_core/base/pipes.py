"""The protocol between agpt's processes: dataclasses as lines of JSON, validated on arrival.

A line is `[class name, fields]`. The receiver lists the classes that it accepts, and refuses any
other class, and any missing, unknown or mistyped field. Nothing is unpickled. Fields may also hold
bytes, flat numpy arrays and pydantic models. Sending imports neither numpy nor pydantic.
"""

import base64
import contextlib
import dataclasses
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

Message = TypeVar("Message")
_BYTES = "$base64"
_READ_BYTES = 1 << 16


class ProtocolError(ConnectionError):
    """The other end sent something that is not one of the expected messages."""


def encode(message: object) -> bytes:
    return json.dumps([type(message).__name__, message], default=_to_json).encode()


def decode(line: bytes, *expected: type[Message]) -> Message:
    try:
        name, fields = json.loads(line, object_hook=_from_json)
        kind: Any = {kind.__name__: kind for kind in expected}[name]
        return _validator(kind).validate_python([fields])[0]
    except (ValueError, TypeError, KeyError) as error:
        raise ProtocolError(f"Unexpected message {line[:80]!r}: {error}") from error


class Pipe(Generic[Message]):
    """One end of a two-way channel. Iterating yields messages until the other end closes or dies.

    Example:
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        pipe = Pipe.to_child(child, [Pong])  # the child calls Pipe.to_parent([Ping])
        pipe.send(Ping())
        pong = next(iter(pipe))
    """

    def __init__(
        self, reader: IO[bytes], writer: IO[bytes], expected: Iterable[type[Message]]
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._expected: tuple[Any, ...] = tuple(expected)
        self._buffer = bytearray()
        self._messages = self._until_closed()

    @classmethod
    def to_child(
        cls, child: "subprocess.Popen[bytes]", expected: Iterable[type[Message]]
    ) -> "Pipe[Message]":
        assert child.stdin and child.stdout
        return cls(child.stdout, child.stdin, expected)

    @classmethod
    def to_parent(cls, expected: Iterable[type[Message]]) -> "Pipe[Message]":
        """Take over stdin and stdout. Whatever a plugin or a C library prints goes to stderr."""
        pipe = cls(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), expected)
        with Path(os.devnull).open("rb") as devnull:
            os.dup2(devnull.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        return pipe

    def send(self, message: object) -> None:
        self._writer.write(encode(message) + b"\n")
        self._writer.flush()

    def read(self) -> list[Message]:
        """Read once, and return the messages that this completes. Raises EOFError at the end.

        It does not block if `select` has reported the pipe as readable.
        """
        chunk = os.read(self.fileno(), _READ_BYTES)
        if not chunk:
            raise EOFError
        self._buffer += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        return [decode(bytes(line), *self._expected) for line in lines]

    def _until_closed(self) -> Iterator[Message]:
        with contextlib.suppress(EOFError):
            while True:
                yield from self.read()

    def __iter__(self) -> Iterator[Message]:
        return self._messages

    def preload(self) -> None:
        """Build the validators ahead of the first message, which would have to wait for them."""
        for kind in self._expected:
            _validator(kind)

    def fileno(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._reader:
            self._writer.close()


@functools.cache
def _validator(kind: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    # Inside a tuple, since only then does a dataclass take a config from outside.
    return TypeAdapter(tuple[kind], config=ConfigDict(arbitrary_types_allowed=True, extra="forbid"))


def _to_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_unset=True)
    if value.ndim == 0:  # a numpy scalar
        return value.item()
    return _to_json(value.tobytes()) | {"dtype": value.dtype.str}


def _from_json(fields: dict[str, Any]) -> Any:
    if not isinstance(fields.get(_BYTES), str):
        return fields
    content = base64.b64decode(fields[_BYTES])
    if "dtype" not in fields:
        return content
    import numpy as np

    return np.frombuffer(content, fields["dtype"])
