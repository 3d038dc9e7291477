"""Wrap-around: walk to the trie's depth, and re-enter at the symbol that follows."""

import numpy as np

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays
from agpt_core.synthesis.methods import WrapOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import Routes


def wrap(source: Source, options: WrapOptions) -> Routes:
    trie = source.trie
    if options.space_cut and b" " not in source.tokenizer.pieces:
        raise InputError("The corpus has no space to cut at.", "Turn synth.space_cut off.")
    # A BPE token carries the space in front of its word.
    spaces = [
        t for t, p in enumerate(source.tokenizer.pieces) if options.space_cut and p[:1] == b" "
    ]

    def build() -> Arrays:
        stop = np.full(len(trie.tokens), trie.depth, np.uint8)
        routed = source.leaves.is_cap > 0
        if spaces:
            places = np.arange(len(trie.tokens), dtype=np.int32)
            last_space = np.maximum.accumulate(np.where(np.isin(trie.tokens, spaces), places, -1))
            cut = last_space.take(trie.starts + (trie.depth - 1), mode="clip") - trie.starts
            routed = cut >= np.maximum(source.leaves.edge_start, 1)
            stop[routed] = cut[routed]
        return {"stop": stop, "target": source.symbols_at(stop), "routed": routed}

    table = source.cached("wrap-table", build, spaces=spaces)
    return Routes(trie, stop=table["stop"], target=table["target"], routed=table["routed"])
