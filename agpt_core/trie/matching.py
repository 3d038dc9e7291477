"""Longest-match queries: how much of another text, from each position, the trie's text holds."""

import numpy as np

from agpt_core.base.arrays import Bytes, Ints, IntsOut, Tokens
from agpt_core.kernels.jit import kernel, routine
from agpt_core.trie.radix import Trie

_MAX_TIES = 1000


def match_lengths(trie: Trie, sample: Tokens) -> Ints:
    """[len(sample)]: the longest match from each position, up to the trie's depth + 1."""
    lengths = np.zeros(len(sample), np.int32)
    _match_each(trie.tokens, trie.starts, trie.depth, np.ascontiguousarray(sample), lengths)
    return lengths


def longest_match(trie: Trie, sample: Tokens, at: int) -> range:
    """The span of the trie's text that matches the longest prefix of `sample[at:]`."""
    start, length = _longest(trie.tokens, trie.starts, trie.shared, trie.depth, sample, at)
    return range(start, start + length)


@routine
def _common_length(tokens: Tokens, start: int, sample: Tokens, at: int, limit: int) -> int:
    """The common prefix length of `tokens[start:]` and `sample[at:]`, up to `limit`."""
    limit = min(limit, len(tokens) - start, len(sample) - at)
    same = 0
    while same < limit and tokens[start + same] == sample[at + same]:
        same += 1
    return same


@routine
def _search(tokens: Tokens, starts: Ints, depth: int, sample: Tokens, at: int) -> tuple[int, int]:
    """The rank at which the sample from `at` would sort, and its longest match, to depth + 1."""
    limit = min(depth + 1, len(sample) - at)
    low = 0
    high = len(starts)
    longest = 0
    while low < high:
        middle = (low + high) >> 1
        same = _common_length(tokens, starts[middle], sample, at, limit)
        longest = max(longest, same)
        mismatch = starts[middle] + same
        if same < limit and (mismatch == len(tokens) or tokens[mismatch] < sample[at + same]):
            low = middle + 1
        else:
            high = middle
    return low, longest


@kernel
def _match_each(tokens: Tokens, starts: Ints, depth: int, sample: Tokens, lengths: IntsOut) -> None:
    for at in range(len(sample)):
        lengths[at] = _search(tokens, starts, depth, sample, at)[1]


@kernel
def _longest(
    tokens: Tokens, starts: Ints, shared: Bytes, depth: int, sample: Tokens, at: int
) -> tuple[int, int]:
    """The longest match's start and length. It is next to the sample's insertion rank.

    The trie does not order the ranks that agree past its depth, so each of those is tried.
    """
    first, _ = _search(tokens, starts, depth, sample, at)
    best_start = 0
    longest = 0
    for rank in range(max(first - 1, 0), min(first + _MAX_TIES, len(starts))):
        if rank > first and shared[rank] <= depth:
            break
        length = _common_length(tokens, starts[rank], sample, at, len(sample))
        if length > longest:
            best_start = starts[rank]
            longest = length
    return best_start, longest
