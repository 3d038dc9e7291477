"""How much of a synthetic corpus is copied from its source."""

import numpy as np

from agpt_core.base.arrays import Bytes, Ints, IntsOut, Tokens
from agpt_core.base.workspace import Workspace
from agpt_core.kernels.jit import kernel
from agpt_core.trie.radix import Trie, build_trie

GRAM_SIZES = (2, 4, 8)
_EXAMINED = 50_000
_SHALLOWEST = 16  # a shallower trie leaves too many starts tied to search among
_MOST_TIES = 1000


def copy_diagnostics(
    sample: Tokens, source: Tokens, workspace: Workspace, trie: Trie | None = None
) -> dict[str, float]:
    """From the sample's first 50,000 tokens, which hold no marker.

    `real_Ngrams` is the share of its n-grams that the source holds. `copied_length` is the mean
    length of the pieces, when it is cut greedily into the longest that the source holds.
    """
    if trie is None or trie.depth < _SHALLOWEST:
        trie = build_trie(source, 32, workspace)
    sample = np.ascontiguousarray(sample[:_EXAMINED])
    lengths = np.zeros(len(sample), np.int32)
    pieces = _match(trie.tokens, trie.starts, trie.shared, trie.depth, sample, lengths)
    shares = {
        f"real_{size}grams": float(np.mean(lengths[: len(sample) - size + 1] >= size))
        for size in GRAM_SIZES
        if len(sample) >= size
    }
    return {**shares, "copied_length": len(sample) / max(pieces, 1)}


@kernel
def _match(
    tokens: Tokens, starts: Ints, shared: Bytes, depth: int, sample: Tokens, lengths: IntsOut
) -> int:
    """The longest match at each place, to depth + 1 at least. Returns the number of pieces."""
    pieces = piece_start = 0
    for at in range(len(sample)):
        low, high, longest = 0, len(starts), 0
        while low < high:
            middle = (low + high) >> 1
            start, same, most = starts[middle], 0, min(depth + 1, len(sample) - at)
            while (
                same < most
                and start + same < len(tokens)
                and tokens[start + same] == sample[at + same]
            ):
                same += 1
            longest = max(longest, same)
            if same < most and (
                start + same == len(tokens) or tokens[start + same] < sample[at + same]
            ):
                low = middle + 1
            else:
                high = middle
        lengths[at] = longest
        if at < piece_start:
            continue
        for rank in range(low, min(low + _MOST_TIES, len(starts)) if longest > depth else low):
            if rank > low and shared[rank] <= depth:
                break
            start, same = starts[rank], depth + 1
            most = min(len(tokens) - start, len(sample) - at)
            while same < most and tokens[start + same] == sample[at + same]:
                same += 1
            longest = max(longest, same)
        pieces, piece_start = pieces + 1, at + max(longest, 1)
    return pieces
