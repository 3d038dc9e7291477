"""Text files as people save them: compressed or not, any line ends, a BOM or none."""

import codecs
import hashlib
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_CORPUS_BYTES

RECORD_SUFFIX = ".agpt.json"
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_BLOCK = 1 << 20
_HEAD = 4096
_ENCODING_HINT = 'Name its encoding, as in --encoding latin-1 or corpus.encoding = "utf-16".'
_ARCHIVE = re.compile(rb"PK\x03\x04|PK\x05\x06|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\x0000|  \0)", re.S)
_DOCUMENT = re.compile(rb"%PDF-\d|\x89PNG|\xff\xd8\xff|GIF8[79]a|\xd0\xcf\x11\xe0")
_CONTROL = re.compile("[\0-\x06\x0e-\x19]")


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def composed(text: str) -> str:
    """Unicode NFC: a letter and its accents as one character."""
    return unicodedata.normalize("NFC", text)


def check_size(name: Path | str, size: int, limit: int = MAX_CORPUS_BYTES) -> None:
    if size > limit:
        raise InputError(f"{name} is past the limit of {limit / 1e6:,.0f} MB.", "Use a part of it.")


class TextFile:
    """A file that may be compressed. What goes wrong in reading it is an `InputError`."""

    def __init__(self, path: Path, encoding: str = "utf-8", limit: int = MAX_CORPUS_BYTES) -> None:
        self.path = path
        self.encoding = encoding
        self.limit = limit
        self.bytes_read = 0
        """Compressed bytes, for progress."""

    def byte_blocks(self) -> Iterator[bytes]:
        with self._open() as (raw, unpacked):
            size = 0
            while block := unpacked.read(_BLOCK):
                size += len(block)
                check_size(self.path, size, self.limit)
                self.bytes_read = raw.tell()
                yield block

    def blocks(self) -> Iterator[str]:
        """The text, with newlines for line ends and no BOM. Accents stay as they were saved."""
        line = 1
        for number, block in enumerate(self._decoded()):
            if "\0" in block:
                line += block.count("\n", 0, block.index("\0"))
                raise InputError(
                    f"Line {line:,} of {self.path} holds a NUL, which no text does.",
                    f"Remove it, unless the file is not {self.encoding}. {_ENCODING_HINT}",
                )
            line += block.count("\n")
            yield block if number else block.removeprefix("\ufeff")

    def lines(self) -> Iterator[str]:
        unfinished: list[str] = []
        for block in self.blocks():
            *finished, rest = block.split("\n")
            if finished:
                finished[0] = "".join([*unfinished, finished[0]])
                unfinished = []
            yield from (line + "\n" for line in finished)
            unfinished.append(rest)
        if any(unfinished):
            yield "".join(unfinished)

    def binary_kind(self) -> str | None:
        """What its first bytes show it to be: "an archive", "not text", or None for text."""
        with self._open() as (_, unpacked):
            head = unpacked.read(_HEAD)
        if _ARCHIVE.match(head):
            return "an archive"
        if _DOCUMENT.match(head):
            return "not text"
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return None
        # A stray NUL, or a wrong encoding, leaves text as text. Reading it then names the fault.
        text = head.decode(self.encoding, "replace")
        odd = len(_CONTROL.findall(text))
        return "not text" if odd > max(1, len(text) // 50) else None

    def _decoded(self) -> Iterator[str]:
        blocks = self.byte_blocks()
        first = next(blocks, b"")
        encoding = "utf-8" if first.startswith(codecs.BOM_UTF8) else self.encoding
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
        try:
            yield from map(newlines.decode, chain([first], blocks))
            yield newlines.decode(b"", final=True)
        except UnicodeError:
            raise InputError(f"{self.path} is not {encoding} text.", _ENCODING_HINT) from None

    @contextmanager
    def _open(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        from xopen import xopen

        try:
            check_size(self.path, self.path.stat().st_size, self.limit)
            raw = self.path.open("rb")
        except OSError as error:
            message = f"Cannot read {self.path}: {error.strerror}."
            raise InputError(message, "Check the path.") from None
        try:
            with raw, xopen(raw, "rb", threads=0) as unpacked:
                yield raw, unpacked
        except InputError:
            raise
        except Exception as error:  # noqa: BLE001 (each codec has errors of its own)
            message = f"{self.path} is damaged or cut short: {error}."
            raise InputError(message, "Copy or pack it again.") from None


def read_file(path: Path, encoding: str = "utf-8", limit: int = MAX_CORPUS_BYTES) -> str:
    return "".join(TextFile(path, encoding, limit).blocks())
