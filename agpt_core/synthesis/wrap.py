"""Wrap-around: walk to the trie's depth, and re-enter at the symbol that follows."""

import numpy as np

from agpt_core.base.arrays import Bytes, BytesOut, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays
from agpt_core.kernels.jit import kernel
from agpt_core.synthesis.methods import WrapOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import Routes

_FAR = 255  # further than any path is long


def wrap(source: Source, options: WrapOptions) -> Routes:
    """The router that walks to the trie's depth, and re-enters at the symbol that follows.

    Args:
        source: The trie and its tokenizer.
        options: With `space_cut`, a walk ends at the last space in its leaf's edge.

    Example:
        >>> from agpt_core.text.tokenizers import CharTokenizer
        >>> from agpt_core.trie.radix import build_trie
        >>> tokenizer = CharTokenizer("abc")
        >>> source = Source(build_trie(tokenizer.encode("abc" * 9), depth=4), tokenizer)
        >>> sample = wrap(source, WrapOptions()).sample(9, seed=42)
        >>> tokenizer.decode(sample.tokens) in "abc" * 4
        True
    """
    if options.space_cut:
        return _wrap_at_spaces(source)
    trie = source.trie

    def build() -> Arrays:
        return {"target": source.symbols_at(trie.depth), "routed": source.leaves.is_cap}

    table = source.cached("wrap-table", build)
    return Routes(trie, stop=trie.depth, target=table["target"], routed=table["routed"])


def _wrap_at_spaces(source: Source) -> Routes:
    pieces = source.tokenizer.pieces
    if b" " not in pieces:
        raise InputError("The corpus has no space to cut at.", "Turn synth.space_cut off.")
    # A BPE token carries the space in front of its word.
    spaces = [token for token, piece in enumerate(pieces) if piece.startswith(b" ")]

    def build() -> Arrays:
        stop = _last_spaces(source, spaces)
        routed = (stop < source.trie.depth).view(np.uint8)
        return {"stop": stop, "target": source.symbols_at(stop), "routed": routed}

    table = source.cached("wrap-table", build, spaces=spaces)
    return Routes(source.trie, stop=table["stop"], target=table["target"], routed=table["routed"])


def _last_spaces(source: Source, spaces: list[int]) -> Bytes:
    """For each rank, the index of the last space in its leaf's edge, or else the trie's depth."""
    trie = source.trie
    edge_start = source.leaves.edge_start
    is_space = np.zeros(source.tokenizer.size, np.uint8)
    is_space[spaces] = 1
    since_space = np.empty(len(trie.tokens), np.uint8)
    _count_since(trie.tokens, is_space, since_space)

    def last_space(ranks: slice) -> np.ndarray:
        starts = trie.starts[ranks]
        ends = np.minimum(starts + (trie.depth - 1), len(trie.tokens) - 1)
        place = ends - since_space.take(ends) - starts
        return np.where(place >= np.maximum(edge_start[ranks], 1), place, trie.depth)

    return source.tabulate(np.uint8, last_space)


@kernel
def _count_since(tokens: Tokens, is_space: Bytes, since_space: BytesOut) -> None:
    since = _FAR
    for at in range(len(tokens)):
        since = 0 if is_space[tokens[at]] else min(since + 1, _FAR)
        since_space[at] = since
