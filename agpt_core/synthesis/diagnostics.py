"""How much of a synthetic corpus is copied from its source."""

import numpy as np

from agpt_core.base.arrays import Tokens
from agpt_core.base.workspace import Workspace
from agpt_core.trie.matching import longest_match, match_lengths
from agpt_core.trie.options import SHALLOWEST_SEARCHED
from agpt_core.trie.radix import Trie, build_trie

GRAM_SIZES = (2, 4, 8)
_MAX_TOKENS = 50_000


def copy_diagnostics(
    sample: Tokens, source: Tokens, workspace: Workspace, trie: Trie | None = None
) -> dict[str, float]:
    """From the sample's first 50,000 tokens, which hold no marker.

    `real_Ngrams` is the share of its n-grams that the source holds. `copied_length` is the mean
    length of the pieces, when it is cut greedily into the longest that the source holds.
    """
    if trie is None or trie.depth < SHALLOWEST_SEARCHED:
        trie = build_trie(source, 32, workspace)
    sample = np.ascontiguousarray(sample[:_MAX_TOKENS])
    lengths = match_lengths(trie, sample)
    pieces = _count_pieces(trie, sample)
    shares = {
        f"real_{size}grams": float(np.mean(lengths[: len(sample) - size + 1] >= size))
        for size in GRAM_SIZES
        if len(sample) >= size
    }
    return {**shares, "copied_length": len(sample) / max(pieces, 1)}


def _count_pieces(trie: Trie, sample: Tokens) -> int:
    pieces = 0
    at = 0
    while at < len(sample):
        at += max(1, len(longest_match(trie, sample, at)))
        pieces += 1
    return pieces
