"""The memory that a text's n-gram tables will take, before they are counted. This loads no numba.

A log of random ids has far more distinct n-grams than prose, so they are measured, by distinct
sampling (Gibbons, 2001): of the n-grams' hashes, only those in a small range are kept and counted.
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from agpt_core.base.arrays import Bytes, Longs, Tokens
from agpt_core.base.mapped import release
from agpt_core.base.workspace import Arrays, Workspace, digest

_BYTES_PER_NGRAM = 52  # in the tables, in their parts while they are joined, and in a checkpoint
_STORED_BYTES_PER_NGRAM = 16  # at least
_SAMPLED = 1 << 16  # positions, for each size
_PIECE = 1 << 16
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def distinct_ngrams(tokens: Tokens | Bytes, order: int, workspace: Workspace) -> Longs:
    """[order]: about how many distinct n-grams of each size a text has.

    `tokens` may be [tokens, bytes of each].
    """

    def build() -> Arrays:
        one_in = max(1, len(tokens) // _SAMPLED)
        highest = np.uint64((2**64 - 1) // one_in)
        kept = [[np.zeros(0, np.uint64)] for _ in range(order)]
        for start in range(0, len(tokens), _PIECE):
            piece = tokens[start : start + _PIECE + order - 1]
            codes = np.ones(len(piece), np.uint64)
            for column in piece.reshape(len(piece), -1).T:
                codes = (codes << np.uint64(16)) + column
            hashes = np.zeros(len(codes), np.uint64)
            for size, of_size in enumerate(kept[: len(codes)]):
                hashes = hashes[: len(codes) - size]
                hashes ^= hashes >> np.uint64(29)
                hashes += codes[size:]
                hashes *= _MULTIPLIER
                of_size.append(hashes[hashes <= highest])
            release(tokens)
        counts = [one_in * len(np.unique(np.concatenate(of_size))) for of_size in kept]
        return {"counts": np.array(counts, np.int64)}

    inputs = {"tokens": digest(tokens), "shape": tokens.shape, "order": order}
    return workspace.cached("distinct", inputs, build)["counts"]


def bpe_stand_in(utf8: Bytes, vocab_size: int) -> Bytes:
    """[tokens, bytes of each]: a text cut evenly, for a BPE vocabulary that is not learned yet.

    A token holds at most log2(`vocab_size`) bits, so text that compresses badly needs more of them.
    """
    starts = np.linspace(0, len(utf8), 16, endpoint=False, dtype=np.int64)
    length = min(_PIECE, len(utf8) // 16 + 1)
    sample = b"".join(utf8[start : start + length].tobytes() for start in starts)
    bits_per_byte = max(4.0, 8 * len(zlib.compress(sample, 1)) / len(sample) - 0.5)
    size = min(3, max(1, int(math.log2(vocab_size) / bits_per_byte)))
    return utf8[: len(utf8) // size * size].reshape(-1, size)


def table_bytes(distinct: Sequence[int], vocab_size: int, stored_bytes: int = 0) -> int:
    """The peak size of tables with these many n-grams of each size, on top of a checkpoint's."""
    ngrams = sum(min(count, vocab_size**size) for size, count in enumerate(distinct, 1))
    return _BYTES_PER_NGRAM * (ngrams + stored_bytes // _STORED_BYTES_PER_NGRAM)
