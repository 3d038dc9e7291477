"""Finding the passages that two texts share, by hashes of 50 characters."""

from collections.abc import Iterator

import numpy as np

from agpt_core.base.arrays import BytesOut, CodePoints, Words, WordsOut
from agpt_core.kernels.jit import kernel, routine
from agpt_core.text.tokenizers import code_points

PASSAGE = 50
_CHUNK = 1 << 18
_BASE = np.uint64(0x9E3779B97F4A7C15)
_LEAVING = np.uint64(pow(int(_BASE), PASSAGE, 2**64))


@kernel
def _hash(points: CodePoints, out: WordsOut) -> None:
    rolling = np.uint64(0)
    for i in range(len(points)):
        rolling = rolling * _BASE + points[i]
        if i >= PASSAGE:
            rolling -= _LEAVING * points[i - PASSAGE]
        if i >= PASSAGE - 1:
            out[i - PASSAGE + 1] = ((rolling ^ (rolling >> np.uint64(29))) * _BASE) | np.uint64(1)


def passage_hashes(text: str) -> Iterator[Words]:
    """A hash, never 0, of the passage at each place, a chunk at a time. Records store these."""
    for at in range(0, len(text) - PASSAGE + 1, _CHUNK):
        points = code_points(text[at : at + _CHUNK + PASSAGE - 1])
        hashes = np.empty(len(points) - PASSAGE + 1, np.uint64)
        _hash(points, hashes)
        yield hashes


@routine
def _slot(table: Words, value: np.uint64) -> np.int64:
    slot = np.int64(value >> np.uint64(24)) & (len(table) - 1)
    while table[slot] != value and table[slot]:
        slot = (slot + 1) & (len(table) - 1)
    return slot


@kernel
def _insert(hashes: Words, table: WordsOut) -> None:
    for i in range(len(hashes)):
        table[_slot(table, hashes[i])] = hashes[i]


@kernel
def _mark(hashes: Words, table: Words, found: BytesOut) -> None:
    for i in range(len(hashes)):
        found[_slot(table, hashes[i])] = 1


@kernel
def _cover(hashes: Words, table: Words, found: BytesOut, covered: BytesOut) -> None:
    for i in range(len(hashes)):
        if found[_slot(table, hashes[i])]:
            for j in range(i, i + PASSAGE):
                covered[j] = 1


def verbatim_share(text: str, training: str) -> float:
    """The share of `text` that lies in passages which `training` holds too."""
    if len(text) < PASSAGE:
        return float(text in training)
    table = np.zeros(2 << len(text).bit_length(), np.uint64)
    found, covered = np.zeros(len(table), np.uint8), np.zeros(len(text), np.uint8)
    for hashes in passage_hashes(text):
        _insert(hashes, table)
    for hashes in passage_hashes(training):
        _mark(hashes, table, found)
    for chunk, hashes in enumerate(passage_hashes(text)):
        _cover(hashes, table, found, covered[chunk * _CHUNK :])
    return np.count_nonzero(covered) / len(text)
