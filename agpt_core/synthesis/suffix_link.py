"""Suffix links: after the bridge, re-enter at the longest tail of the output that branches."""

from collections.abc import Iterable, Iterator

import numpy as np

from agpt_core.base.arrays import Bytes, BytesOut, Ints, IntsOut
from agpt_core.base.workspace import Arrays
from agpt_core.kernels.jit import kernel
from agpt_core.synthesis.methods import WalkOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import Entries, Routes
from agpt_core.trie.nodes import Nodes
from agpt_core.trie.radix import Trie


def suffix_link(source: Source, _: WalkOptions) -> Routes:
    trie = source.trie

    def build() -> Arrays:
        entries = internal_nodes(source)
        linked = _link_positions(trie, entries)

        def after_bridge(ranks: slice) -> Ints:
            return linked.take(trie.starts[ranks] + (trie.depth + 1), mode="clip")

        return {"target": source.tabulate(np.int32, after_bridge), **entries._asdict()}

    table = source.cached("suffix-links", build)
    entries = Entries(table["first"], table["mass"], table["skip"])
    return Routes(trie, stop=trie.depth + 1, target=table["target"], entries=entries)


def internal_nodes(source: Source) -> Entries:
    """The root, then the nodes that branch above the trie's depth."""
    trie = source.trie

    def of_batch(nodes: Nodes) -> Entries:
        inside = np.flatnonzero(nodes.stop < trie.depth)
        return Entries(nodes.first[inside], nodes.mass[inside], nodes.stop[inside])

    def of_subtree(batches: Iterator[Nodes]) -> Entries:
        return _concatenate(map(of_batch, batches))

    root = Entries(
        first=np.zeros(1, np.int32),
        mass=np.full(1, len(trie.starts), np.int32),
        skip=np.zeros(1, np.uint8),
    )
    return _concatenate([root, *trie.each_subtree(of_subtree, source.workspace)])


def _concatenate(parts: Iterable[Entries]) -> Entries:
    return Entries(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _link_positions(trie: Trie, entries: Entries) -> Ints:
    """For each position in the text, the deepest of the entries whose path ends there."""
    longest = np.zeros(len(trie.tokens) + 1, np.uint8)
    linked = np.zeros(len(trie.tokens) + 1, np.int32)
    _longest_tails(trie.starts, *entries, longest, linked)
    return linked


@kernel
def _longest_tails(
    starts: Ints, first: Ints, mass: Ints, length: Bytes, longest: BytesOut, linked: IntsOut
) -> None:
    for node in range(1, len(first)):
        for rank in range(first[node], first[node] + mass[node]):
            end = starts[rank] + length[node]
            if end < len(longest) and length[node] > longest[end]:
                longest[end] = length[node]
                linked[end] = node
