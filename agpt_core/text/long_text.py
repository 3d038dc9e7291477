"""A text that may be too long to hold as a string."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from agpt_core.base.arrays import Bytes, Longs
from agpt_core.base.mapped import release
from agpt_core.base.workspace import Arrays

PIECE = 1 << 18
"""The characters in one chunk of streamed work."""
_BLOCK = 1 << 14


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

    @classmethod
    def from_utf8(cls, utf8: Bytes) -> "LongText":
        counts = [0]
        for start in range(0, len(utf8), _BLOCK):
            counts.append(int(np.count_nonzero(begins_character(utf8[start : start + _BLOCK]))))
            if len(counts) % 1024 == 0:
                release(utf8)
        release(utf8)
        return cls(utf8, np.cumsum(counts))

    @classmethod
    def from_string(cls, text: str) -> "LongText":
        return cls.from_utf8(np.frombuffer(text.encode(), np.uint8))

    @classmethod
    def from_arrays(cls, arrays: Arrays, name: str) -> "LongText":
        return cls(arrays[name], arrays[f"{name}.marks"])

    def to_arrays(self, name: str) -> Arrays:
        return {name: self.utf8, f"{name}.marks": self.block_starts}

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
