"""Suffix links: after the bridge, re-enter at the longest tail of the output that branches."""

from collections.abc import Callable

import numpy as np

from agpt_core.base.arrays import Bytes, BytesOut, Ints, IntsOut, Longs
from agpt_core.base.workspace import Arrays
from agpt_core.kernels.jit import kernel
from agpt_core.synthesis.registry import WalkOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import Entries, Routes
from agpt_core.trie.nodes import Nodes


def internal_nodes(source: Source, keep: Callable[[Ints], Longs] | None = None) -> Entries:
    """The root, then the nodes that branch above the trie's depth. `keep` picks some by mass."""

    def internal(nodes: Nodes) -> tuple[Ints, Ints, Bytes]:
        inside = nodes.stop < source.trie.depth
        return nodes.first[inside], nodes.mass[inside], nodes.stop[inside]

    parts = source.trie.each_subtree(internal, source.workspace)
    first, mass, stop = (np.concatenate(column) for column in zip(*parts, strict=True))
    kept = keep(mass) if keep else slice(None)
    count = len(source.trie.tokens)
    return Entries(
        np.insert(first[kept], 0, 0), np.insert(mass[kept], 0, count), np.insert(stop[kept], 0, 0)
    )


def suffix_link(source: Source, _: WalkOptions) -> Routes:
    trie = source.trie

    def build() -> Arrays:
        entries, ends = internal_nodes(source), len(trie.tokens) + 1
        linked = np.zeros(ends, np.int32)
        _longest_tails(trie.starts, *entries, np.zeros(ends, np.uint8), linked)
        return {
            "target": linked.take(trie.starts + (trie.depth + 1), mode="clip"),
            **entries._asdict(),
        }

    table = source.cached("suffix-links", build)
    entries = Entries(table["first"], table["mass"], table["skip"])
    return Routes(trie, stop=trie.depth + 1, target=table["target"], entries=entries)


@kernel
def _longest_tails(
    starts: Ints, first: Ints, mass: Ints, length: Bytes, longest: BytesOut, linked: IntsOut
) -> None:
    """For each place in the text, the deepest of the nodes whose path ends there."""
    for node in range(1, len(first)):
        for rank in range(first[node], first[node] + mass[node]):
            end = starts[rank] + length[node]
            if end < len(longest) and length[node] > longest[end]:
                longest[end], linked[end] = length[node], node
