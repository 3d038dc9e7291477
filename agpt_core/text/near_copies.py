"""Groups of documents that are nearly the same, such as a post and its reposts.

Two documents are near-copies if half of their word trigrams are shared: a Jaccard similarity of
0.5 (Broder, 1997). It is estimated by one-permutation MinHash (Li, Owen and Zhang, 2012), which
hashes each trigram once, and keeps a document's least hash in each of 32 bins.
"""

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Bytes, Longs

BINS = 32
_MIN_WORDS = 8
"""Shorter documents share trigrams by chance."""
_MAX_SHARE = 0.02
_MIN_TEMPLATE = 10
"""A trigram is part of a template, and is not counted, if more documents than both hold it."""
_PAIRS_AT_ONCE = 1 << 16
_EMPTY = np.uint32(2**32 - 1)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_LOWER_CASE = np.uint64(0x2020202020202020)
_FIRST_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)

Signatures = NDArray[np.uint32]


def signatures(utf8: Bytes, starts: Longs) -> Signatures:
    """The MinHash signature, (documents, BINS), of each document of a stretch of text.

    Args:
        utf8: The documents, with only white space and terminators between them.
        starts: Where each begins, from 0.
    """
    padded = np.zeros(len(utf8) + 9, np.uint8)
    padded[1 : len(utf8) + 1] = utf8
    in_word = padded > ord(" ")
    edges = np.flatnonzero(in_word[1:] != in_word[:-1])
    begins = edges[::2]
    lengths = edges[1::2] - begins
    if utf8.max(initial=0) >= 0xE3:  # scripts without spaces, where two characters are a word
        ideographs = np.flatnonzero((utf8 >= 0xE3) & (utf8 < 0xEE))
        begins = np.concatenate((begins, ideographs))
        lengths = np.concatenate((lengths, np.full(len(ideographs), 6)))
        begins, kept = np.unique(begins, return_index=True)
        lengths = lengths[kept]
    words = np.ndarray(len(utf8), "<u8", padded, offset=1, strides=(1,))[begins]
    words |= _LOWER_CASE
    words &= _FIRST_BYTES.take(lengths, mode="clip")

    bounds = np.append(np.searchsorted(begins, starts), len(begins))
    counts = np.diff(bounds)
    hashes = words * _MULTIPLIER
    for ahead in (1, 2):  # a document's last two trigrams are cut short
        words[bounds[:-1][counts >= ahead] + (ahead - 1)] = 0
        hashes ^= hashes >> np.uint64(29)
        hashes[:-ahead] += words[ahead:]
        hashes *= _MULTIPLIER
    hashes >>= np.uint64(27)
    cells = np.repeat(np.arange(len(starts)) * BINS, counts)
    cells += (hashes >> np.uint64(32)).view(np.int64)
    least = np.full((len(starts), BINS), _EMPTY)
    np.minimum.at(least.reshape(-1), cells, hashes.astype(np.uint32))
    least[counts < _MIN_WORDS] = _EMPTY
    return least


def can_be_near_copy(signature: Signatures) -> NDArray[np.bool_]:
    return np.asarray((signature != _EMPTY).any(axis=1))


def clusters(rows: Signatures, order: Longs) -> Longs:
    """For each document, the first that a chain of near-copies links it to, or else itself.

    Args:
        rows: The signatures of distinct documents.
        order: The row of each document.
    """
    rows = rows[order]
    for column in rows.T:
        _erase_templates(column)
    leaders = np.arange(len(rows))
    for column in rows.T:
        documents, is_new = _sorted(column)
        later = np.flatnonzero(~is_new)
        pairs = np.column_stack((documents[later - 1], documents[later]))
        batches = np.split(pairs, range(_PAIRS_AT_ONCE, len(pairs), _PAIRS_AT_ONCE))
        _join(leaders, np.concatenate([batch[_are_similar(rows, batch)] for batch in batches]))
    return leaders


def _sorted(column: Signatures) -> tuple[NDArray[np.uint32], NDArray[np.bool_]]:
    """The documents with a hash in one bin, by that hash, and where the hash changes."""
    filled = np.flatnonzero(column != _EMPTY)
    packed = np.sort(column[filled].astype(np.uint64) << np.uint64(32) | filled.view(np.uint64))
    is_new = np.diff(packed >> np.uint64(32), prepend=np.uint64(_EMPTY)) != 0
    return packed.astype(np.uint32), is_new


def _erase_templates(column: Signatures) -> None:
    documents, is_new = _sorted(column)
    sizes = np.diff(np.append(np.flatnonzero(is_new), len(documents)))
    in_template = np.repeat(sizes > max(_MIN_TEMPLATE, _MAX_SHARE * len(column)), sizes)
    column[documents[in_template]] = _EMPTY


def _are_similar(rows: Signatures, pairs: NDArray[np.uint32]) -> NDArray[np.bool_]:
    ours, theirs = (rows.take(side, axis=0) for side in pairs.T)
    either = np.count_nonzero(np.minimum(ours, theirs) != _EMPTY, axis=1)
    both = np.count_nonzero(ours == theirs, axis=1) - (BINS - either)
    return (2 * both >= either) & (both >= _MIN_WORDS // 2)


def _join(leaders: Longs, pairs: NDArray[np.uint32]) -> None:
    """Union-find on all the pairs at once. Each document is left pointing at its leader."""
    while len(pairs := pairs[leaders[pairs[:, 0]] != leaders[pairs[:, 1]]]):
        roots = leaders[pairs]
        np.minimum.at(leaders, roots.max(axis=1), roots.min(axis=1))
        while not np.array_equal(above := leaders[leaders], leaders):
            leaders[:] = above
