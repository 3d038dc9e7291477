"""The published builder: insert each start into a character trie, then fold it.

The character trie is four int32 arrays: symbol, count, first child and next sibling.
"""

import numpy as np

from agpt_core.base.arrays import BytesOut, Ints, IntsOut, Tokens
from agpt_core.base.errors import InputError
from agpt_core.kernels.jit import kernel


def insert_subtree(padded: Tokens, _: int, depth: int, starts: IntsOut, shared: BytesOut) -> None:
    most = len(starts) * depth + 1
    if most >= 2**31:
        raise InputError("This subtree is too large for the compact builder.", "Use sort.")
    # Pages that no node reaches are never touched, and take no memory.
    symbol, count, child, sibling = (np.empty(most, np.int32) for _ in range(4))
    leaves = np.empty(len(starts), np.int32)
    _insert(padded, depth, starts, symbol, count, child, sibling, leaves)
    _fold(depth, count, child, sibling, np.empty(depth + 1, np.int32), shared)
    _place(starts.copy(), leaves, count, starts)


@kernel
def _insert(
    padded: Tokens,
    depth: int,
    starts: Ints,
    symbol: IntsOut,
    count: IntsOut,
    child: IntsOut,
    sibling: IntsOut,
    leaves: IntsOut,
) -> None:
    """Node 0 is the subtree's symbol, so 0 also means no node. Siblings ascend by symbol."""
    child[0], nodes = 0, 1
    for i in range(len(starts)):
        node = 0
        for at in range(starts[i] + 1, starts[i] + depth + 1):
            before, found = 0, child[node]
            while found and symbol[found] < padded[at]:
                before, found = found, sibling[found]
            if not found or symbol[found] != padded[at]:
                symbol[nodes], count[nodes], child[nodes], sibling[nodes] = padded[at], 0, 0, found
                if before:
                    sibling[before] = nodes
                else:
                    child[node] = nodes
                found, nodes = nodes, nodes + 1
            count[found] += 1
            node = found
        leaves[i] = node


@kernel
def _fold(
    depth: int, count: IntsOut, child: Ints, sibling: Ints, path: IntsOut, shared: BytesOut
) -> None:
    """Note where each leaf's path forks from the last one's, and turn its count into its rank."""
    path[0], level, rank = 0, 0, 0
    while True:
        while level < depth:
            path[level + 1] = child[path[level]]
            level += 1
        mass, count[path[depth]] = count[path[depth]], rank
        for tie in range(rank + 1, rank + mass):
            shared[tie] = depth + 1
        rank += mass
        while level and not sibling[path[level]]:
            level -= 1
        if not level:
            return
        path[level], shared[rank] = sibling[path[level]], level


@kernel
def _place(unsorted: Ints, leaves: Ints, ranks: IntsOut, starts: IntsOut) -> None:
    for i in range(len(unsorted)):
        starts[ranks[leaves[i]]] = unsorted[i]
        ranks[leaves[i]] += 1
