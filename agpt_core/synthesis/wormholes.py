"""Wormholes: at a cap, jump to the root's child for one symbol of the cap's own path.

Other leaves bridge as `wrap` does. So do caps that are children of the root, which would
otherwise lead back to themselves for ever.
"""

from collections.abc import Callable

import numpy as np

from agpt_core.base.arrays import Bytes
from agpt_core.base.workspace import Arrays
from agpt_core.synthesis.methods import WormholeOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import Routes


def by_cap_head(source: Source, options: WormholeOptions) -> Routes:
    return _wormhole(source, options, "head", lambda: source.leaves.edge_start)


def by_boundary(source: Source, options: WormholeOptions) -> Routes:
    def boundary() -> Bytes:
        tails, depth = source.tail_lengths, source.trie.depth
        return np.where((tails > 0) & (tails < depth), depth - tails, source.leaves.edge_start)

    return _wormhole(source, options, "boundary", boundary)


def _wormhole(
    source: Source, options: WormholeOptions, rule: str, index: Callable[[], Bytes]
) -> Routes:
    depth, leaves = source.trie.depth, source.leaves

    def build() -> Arrays:
        routed = leaves.is_cap.astype(bool) & (leaves.edge_start > 0)
        return {"routed": routed, "target": source.symbols_at(np.where(routed, index(), depth))}

    table = source.cached("wormhole-table", build, rule=rule)
    stop = (
        np.where(table["routed"], leaves.edge_start, depth) if options.tunnel == "skip" else depth
    )
    return Routes(source.trie, stop=stop, target=table["target"], routed=table["routed"])
