"""The published builder: insert each start into a character trie, then fold it.

The character trie is four int32 arrays: symbol, count, first child and next sibling. Node 0 is
what the starts agree on, so 0 also means no node. Siblings ascend by symbol.
"""

import numpy as np

from agpt_core.base.arrays import BytesOut, Ints, IntsOut, Tokens
from agpt_core.kernels.jit import kernel
from agpt_core.trie.pieces import sort_symbol


def insert_subtree(
    tokens: Tokens, _: int, level: int, depth: int, starts: IntsOut, shared: BytesOut
) -> None:
    """Sort starts whose first `level` symbols agree, and fill in `shared` but for the first."""
    height = depth + 1 - level
    max_nodes = len(starts) * height + 1
    # Pages that no node reaches are never touched, and take no memory.
    symbol, count, child, sibling = (np.empty(max_nodes, np.int32) for _ in range(4))
    leaves = np.empty(len(starts), np.int32)
    path = np.zeros(height + 1, np.int32)
    _insert(tokens, level, depth, starts, symbol, count, child, sibling, leaves)
    _fold(level, count, child, sibling, path, shared)
    _place(starts.copy(), leaves, count, starts)


@kernel
def _insert(
    tokens: Tokens,
    level: int,
    depth: int,
    starts: Ints,
    symbol: IntsOut,
    count: IntsOut,
    child: IntsOut,
    sibling: IntsOut,
    leaves: IntsOut,
) -> None:
    child[0] = 0
    nodes = 1
    for i in range(len(starts)):
        node = 0
        for at in range(starts[i] + level, starts[i] + depth + 1):
            wanted = sort_symbol(tokens, at)
            before = 0
            found = child[node]
            while found and symbol[found] < wanted:
                before = found
                found = sibling[found]
            if not found or symbol[found] != wanted:
                symbol[nodes] = wanted
                count[nodes] = 0
                child[nodes] = 0
                sibling[nodes] = found
                if before:
                    sibling[before] = nodes
                else:
                    child[node] = nodes
                found = nodes
                nodes += 1
            count[found] += 1
            node = found
        leaves[i] = node


@kernel
def _fold(
    level: int, count: IntsOut, child: Ints, sibling: Ints, path: IntsOut, shared: BytesOut
) -> None:
    """Note where each leaf's path forks from the last one's, and turn its count into its rank."""
    height = len(path) - 1
    step = 0
    rank = 0
    while True:
        while step < height:
            path[step + 1] = child[path[step]]
            step += 1
        mass = count[path[height]]
        count[path[height]] = rank
        for tie in range(rank + 1, rank + mass):
            shared[tie] = level + height
        rank += mass
        while step and not sibling[path[step]]:
            step -= 1
        if not step:
            return
        path[step] = sibling[path[step]]
        shared[rank] = level + step - 1


@kernel
def _place(unsorted: Ints, leaves: Ints, ranks: IntsOut, starts: IntsOut) -> None:
    for i in range(len(unsorted)):
        starts[ranks[leaves[i]]] = unsorted[i]
        ranks[leaves[i]] += 1
