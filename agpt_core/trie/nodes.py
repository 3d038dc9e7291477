"""A subtree's nodes, read off its sorted starts."""

from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Bytes, BytesOut, Floats, FloatsOut, Ints, IntsOut
from agpt_core.kernels.jit import kernel


class Nodes(NamedTuple):
    """One entry a node. A parent comes before its children."""

    first: Ints
    """The node's starts are the ranks from `first` to `first + mass`."""
    mass: Ints
    start: Bytes
    """Its edge is `path[start:stop]`."""
    stop: Bytes
    fanout: Ints
    """The different symbols that follow the edge. A cap has one."""
    entropy: Floats
    """Of the endpoint counts, in nats."""


def list_nodes(starts: Ints, shared: Bytes, depth: int, low: int, high: int) -> Nodes:
    """The nodes of the subtree whose starts are the ranks from `low` to `high`."""
    kinds = (np.int32, np.int32, np.uint8, np.uint8, np.int32, np.float32)
    columns: list[np.ndarray] = [np.empty(2 * (high - low), kind) for kind in kinds]
    pending = np.empty(3 * (high - low), np.int32)
    count = _list(starts, shared, depth, low, high, pending, _SMALL_TERMS, *columns)
    return Nodes(*(column[:count] for column in columns))


_SMALL_TERMS = (np.arange(1024) * np.log(np.maximum(np.arange(1024), 1))).astype(np.float32)


@kernel
def _list(
    starts: Ints,
    shared: Bytes,
    depth: int,
    low: int,
    high: int,
    pending: IntsOut,
    terms: Floats,
    first: IntsOut,
    mass: IntsOut,
    start: BytesOut,
    stop: BytesOut,
    fanout: IntsOut,
    entropy: FloatsOut,
) -> int:
    """entropy = (n·log n − Σ c·log c) / n, with `terms` a table of c·log c."""
    pending[0], pending[1], pending[2] = low, high, 0
    top, count = 3, 0
    while top:
        top -= 3
        low, high, begins = pending[top], pending[top + 1], pending[top + 2]
        # Starts that run into the end of the text sort first. They make no branch.
        live, ends = low, depth
        while live < high:
            ends = depth
            for rank in range(np.uintp(live + 1), np.uintp(high)):
                ends = min(ends, shared[rank])
            if starts[live] + ends < len(starts):
                break
            live += 1
        if live == high:
            continue
        node, count = count, count + 1
        branches, spread, run = 0, 0.0, live
        for after in range(live + 1, high + 1):
            if after < high and shared[np.uintp(after)] != ends:
                continue
            size = after - run
            branches += 1
            spread += terms[size] if size < len(terms) else size * np.log(size)
            if ends < depth and size == 1 and starts[run] + depth < len(starts):
                # Most nodes are a lone start's cap, which needs no turn on the stack.
                first[count], mass[count], start[count], stop[count] = run, 1, ends, depth
                fanout[count], entropy[count] = 1, 0
                count += 1
            elif ends < depth:
                pending[top], pending[top + 1], pending[top + 2] = run, after, ends
                top += 3
            run = after
        size = high - live
        whole = terms[size] if size < len(terms) else size * np.log(size)
        first[node], mass[node], start[node], stop[node] = low, high - low, begins, ends
        fanout[node], entropy[node] = branches, (whole - spread) / size
    return count


@kernel
def paint(first: Ints, mass: Ints, values: Ints, by_rank: IntsOut) -> None:
    """Give each node's value to its starts. Later nodes paint over earlier ones."""
    for node in range(len(first)):
        for rank in range(first[node], first[node] + mass[node]):
            by_rank[rank] = values[node]
