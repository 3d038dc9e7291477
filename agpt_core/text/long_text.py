"""A text that may be too long to hold as a string."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from agpt_core.base.arrays import Bytes, Longs
from agpt_core.base.mapped import release
from agpt_core.base.workspace import Arrays
from agpt_core.text.symbols import END

PIECE = 1 << 18
"""The characters in one chunk of streamed work."""
_BLOCK = 1 << 14
NO_DOCUMENTS: Longs = np.empty(0, np.int64)


def begins_character(utf8: Bytes) -> np.ndarray:
    return utf8 & 0xC0 != 0x80


def piece_ranges(characters: range) -> list[range]:
    return [characters[start : start + PIECE] for start in range(0, len(characters), PIECE)]


@dataclass(frozen=True, eq=False)
class LongText:
    """UTF-8, perhaps memory-mapped, that is addressed by character."""

    utf8: Bytes
    block_starts: Longs
    """The character index at which each block of bytes begins, and then the text's length."""
    document_ends: Longs
    """The index of the character that closes each document, as the reader recorded it."""

    @classmethod
    def from_utf8(cls, utf8: Bytes, byte_ends: Longs = NO_DOCUMENTS) -> "LongText":
        """`byte_ends` are the documents' ends as offsets in `utf8`."""
        starts = [0]
        ends = byte_ends.copy()
        bounds = np.searchsorted(byte_ends, np.arange(0, len(utf8) + _BLOCK, _BLOCK)).tolist()
        for block, start in enumerate(range(0, len(utf8), _BLOCK)):
            begins = begins_character(utf8[start : start + _BLOCK])
            count = int(np.count_nonzero(begins))
            inside = ends[bounds[block] : bounds[block + 1]]
            if len(inside) and count < len(begins):
                inside -= np.searchsorted(np.flatnonzero(~begins), inside - start)
            inside -= start - starts[-1]
            starts.append(starts[-1] + count)
            if len(starts) % 1024 == 0:
                release(utf8)
        release(utf8)
        return cls(utf8, np.array(starts), ends)

    @classmethod
    def from_string(cls, text: str) -> "LongText":
        """Each `END` in it closes a document."""
        utf8 = np.frombuffer(text.encode(), np.uint8)
        return cls.from_utf8(utf8, np.flatnonzero(utf8 == ord(END)))

    @classmethod
    def from_arrays(cls, arrays: Arrays, name: str) -> "LongText":
        return cls(arrays[name], arrays[f"{name}.marks"], arrays[f"{name}.ends"])

    def to_arrays(self, name: str) -> Arrays:
        marks = {f"{name}.marks": self.block_starts, f"{name}.ends": self.document_ends}
        return {name: self.utf8, **marks}

    def ends_in(self, characters: range) -> Longs:
        """The `document_ends` that lie in a range."""
        first, last = np.searchsorted(self.document_ends, (characters.start, characters.stop))
        return self.document_ends[first:last]

    @property
    def has_separators(self) -> bool:
        """Whether `END` closes its documents. A list's are closed by newlines."""
        return any(self.read(range(end, end + 1)) == END for end in self.document_ends[:1].tolist())

    def __len__(self) -> int:
        return int(self.block_starts[-1])

    def __str__(self) -> str:
        return self.read(range(len(self)))

    def read(self, characters: range) -> str:
        """Whatever of the range lies outside the text is left off."""
        start = self._byte_offset(max(characters.start, 0))
        stop = self._byte_offset(max(characters.stop, 0))
        text = str(self.utf8[start:stop].data, "utf-8")
        release(self.utf8)
        return text

    def pieces(self, characters: range | None = None) -> Iterator[str]:
        return map(self.read, piece_ranges(range(len(self)) if characters is None else characters))

    def excerpts(self, characters: range, count: int, length: int) -> list[str]:
        """Spread evenly over the range. A range no longer than they are together comes whole."""
        if len(characters) <= count * length:
            return [self.read(characters)]
        starts = np.linspace(characters.start, characters.stop - length, count).astype(np.int64)
        return [self.read(range(start, start + length)) for start in starts.tolist()]

    def characters_before(self, byte_offset: int) -> int:
        block = byte_offset // _BLOCK
        inside = begins_character(self.utf8[block * _BLOCK : byte_offset])
        return int(self.block_starts[block] + np.count_nonzero(inside))

    def _byte_offset(self, character: int) -> int:
        if character >= len(self):
            return len(self.utf8)
        block = int(np.searchsorted(self.block_starts, character, side="right")) - 1
        start = block * _BLOCK
        begins = np.flatnonzero(begins_character(self.utf8[start : start + _BLOCK]))
        return start + int(begins[character - self.block_starts[block]])
