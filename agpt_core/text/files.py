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
from agpt_core.text.options import SettingNeeded

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_BLOCK = 1 << 20
_HEAD = 4096
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVE = re.compile(rb"PK\x03\x04|PK\x05\x06|7z\xbc\xaf|Rar!\x1a|.{257}ustar(\x0000|  \0)", re.S)
_DOCUMENT = re.compile(
    rb"%PDF-\d|\x89PNG|\xff\xd8\xff|GIF8[79]a|\xd0\xcf\x11\xe0|.{4}\0{4}\{", re.S
)
_ARROW = re.compile(rb"ARROW1\0\0|\xff\xff\xff\xff...\0", re.S)
_LFS = b"version https://git-lfs.github.com/spec/"
_CONTROL = re.compile("[\0-\x06\x0e-\x19]")

ARCHIVE = "an archive"
ARROW = "an Arrow file"
LFS_POINTER = "a Git LFS pointer"
TOKEN_IDS = "token ids"
BINARY = "not text"
_REFUSALS = {
    ARCHIVE: (
        "is an archive, or an office document",
        "Unpack it and give the folder, or save it as text or CSV.",
    ),
    ARROW: (
        "is an Arrow file, as `save_to_disk` writes, which agpt does not read",
        "Export the dataset with `to_parquet` or `to_json`.",
    ),
    LFS_POINTER: ("is a Git LFS pointer, not the data", "Run git lfs pull in its repository."),
    TOKEN_IDS: ("seems to hold token ids, not text", "Give the text that they were made from."),
    BINARY: (
        "is not text: it is binary, or holds NULs from its first lines on",
        "Save it as text.",
    ),
}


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
                    "Remove it.",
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

    def head(self, size: int = _HEAD) -> bytes:
        with self._open() as (_, unpacked):
            return unpacked.read(size)

    def binary_kind(self) -> str | None:
        """What its first bytes show it to be, such as `ARCHIVE`, or None for text."""
        head = self.head()
        if head.startswith(_LFS):
            return LFS_POINTER
        for kind, magic in ((ARCHIVE, _ARCHIVE), (BINARY, _DOCUMENT), (ARROW, _ARROW)):
            if magic.match(head):
                return kind
        # A stray NUL, or a wrong encoding, leaves text as text. Reading it then names the fault.
        if _is_text(head.decode(self._encoding_of(head), "replace")) or _wide_encoding(head):
            return None
        return TOKEN_IDS if self.path.suffix.lower() in (".bin", ".npy") else BINARY

    def refusal(self, kind: str) -> InputError:
        """The error for a corpus that is of a `binary_kind`."""
        problem, hint = _REFUSALS[kind]
        return InputError(f"{self.path} {problem}.", hint)

    def _encoding_of(self, head: bytes) -> str:
        return next((name for bom, name in _BOMS.items() if head.startswith(bom)), self.encoding)

    def _decoded(self) -> Iterator[str]:
        blocks = self.byte_blocks()
        first = next(blocks, b"")
        encoding = self._encoding_of(first)
        problem = f"{self.path} is not {encoding} text."
        if (wide := _wide_encoding(first[:_HEAD])) and "\0" in first.decode(encoding, "replace"):
            raise SettingNeeded(problem, {"to read it as UTF-16": {"encoding": wide}})
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
        try:
            yield from map(newlines.decode, chain([first], blocks))
            yield newlines.decode(b"", final=True)
        except UnicodeError:
            if first.startswith(tuple(_BOMS)):
                hint = "It begins with that encoding's BOM, so it is damaged. Save it again."
                raise InputError(problem, hint) from None
            raise SettingNeeded(problem, self._other_encodings(encoding)) from None

    def _other_encodings(self, tried: str) -> dict[str, dict[str, str]]:
        if codecs.lookup(tried).name != "utf-8":
            return {"if that is how it was saved": {"encoding": "utf-8"}}
        undefined = re.compile(rb"[\x81\x8d\x8f\x90\x9d]")  # in cp1252
        name = "latin-1" if any(map(undefined.search, self.byte_blocks())) else "cp1252"
        return {"if it is in a Western language, and else to its own encoding": {"encoding": name}}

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


def _is_text(head: str) -> bool:
    return len(_CONTROL.findall(head)) <= max(1, len(head) // 50)


def _wide_encoding(head: bytes) -> str | None:
    """UTF-16 without a BOM, which shows as a NUL beside most letters and spaces."""
    for name, zeros in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        text = head.decode(name, "replace")
        if zeros.count(0) > len(zeros) / 2 and _is_text(text):
            return name
    return None


def read_file(path: Path, encoding: str = "utf-8", limit: int = MAX_CORPUS_BYTES) -> str:
    """A file that is no corpus, such as a preset, so that no key of `[corpus]` applies."""
    try:
        return "".join(TextFile(path, encoding, limit).blocks())
    except SettingNeeded as error:
        raise InputError(error.message, "Save it as UTF-8.") from None
