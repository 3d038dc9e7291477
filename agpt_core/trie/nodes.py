"""A subtree's nodes, read off its sorted starts.

A node takes 18 bytes and there are up to two for each start, so they come in batches.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Bytes, BytesOut, Floats, FloatsOut, Ints, IntsOut
from agpt_core.kernels.jit import kernel, routine

BATCH = 1 << 16
_COLUMN_TYPES = (np.int32, np.int32, np.uint8, np.uint8, np.int32, np.float32)
_N_LOG_N = (np.arange(1024) * np.log(np.maximum(np.arange(1024), 1))).astype(np.float32)


class Nodes(NamedTuple):
    """One entry for each node, in preorder."""

    first: Ints
    """The node's starts are the ranks from `first` to `first + mass`."""
    mass: Ints
    start: Bytes
    """Its edge is `path[start:stop]`."""
    stop: Bytes
    fanout: Ints
    """How many distinct symbols follow the edge. A cap, a leaf that never branches, has one."""
    entropy: Floats
    """Of the next symbol after the edge, in nats."""


def list_nodes(
    starts: Ints, shared: Bytes, depth: int, symbols: int, ranks: range
) -> Iterator[Nodes]:
    """The nodes of the subtree whose starts are `ranks`."""
    pending = np.empty(3 * (min(len(ranks), depth * symbols) + 1), np.int32)
    pending[:3] = ranks.start, ranks.stop, 0
    top = 3
    capacity = min(2 * len(ranks), BATCH + symbols)  # a batch's last node may bring a cap a symbol
    while top:
        columns: list[np.ndarray] = [np.empty(capacity, kind) for kind in _COLUMN_TYPES]
        count, top = _fill_batch(starts, shared, depth, pending, top, BATCH, _N_LOG_N, *columns)
        yield Nodes(*(column[:count] for column in columns))


@routine
def push(stack: IntsOut, top: int, low: int, high: int, level: int) -> int:
    """Put a range of ranks on a stack, and return the new top."""
    stack[top] = low
    stack[top + 1] = high
    stack[top + 2] = level
    return top + 3


@routine
def _edge_end(starts: Ints, shared: Bytes, depth: int, low: int, high: int) -> tuple[int, int]:
    """The first rank whose path goes on past the edge, and the edge's end.

    Starts that run into the end of the text sort first, and make no branch.
    """
    live = low
    ends = depth
    while live < high:
        ends = depth
        for rank in range(np.uintp(live + 1), np.uintp(high)):
            ends = min(ends, shared[rank])
        if starts[live] + ends < len(starts):
            break
        live += 1
    return live, ends


@routine
def _n_log_n(count: int, terms: Floats) -> float:
    """count·log count."""
    return terms[count] if count < len(terms) else count * np.log(count)


@kernel
def _fill_batch(
    starts: Ints,
    shared: Bytes,
    depth: int,
    pending: IntsOut,
    top: int,
    batch_size: int,
    terms: Floats,
    first: IntsOut,
    mass: IntsOut,
    start: BytesOut,
    stop: BytesOut,
    fanout: IntsOut,
    entropy: FloatsOut,
) -> tuple[int, int]:
    """List nodes off the `pending` stack. Returns their number, and the stack's new top.

    entropy = (n·log n − Σ c·log c) / n
    """
    count = 0
    while top and count < batch_size:
        top -= 3
        low = pending[top]
        high = pending[top + 1]
        live, ends = _edge_end(starts, shared, depth, low, high)
        if live == high:
            continue
        node = count
        count += 1
        first[node] = low
        mass[node] = high - low
        start[node] = pending[top + 2]
        stop[node] = ends

        branches = 0
        sum_n_log_n = 0.0
        run = live
        for after in range(live + 1, high + 1):
            if after < high and shared[np.uintp(after)] != ends:
                continue
            branches += 1
            sum_n_log_n += _n_log_n(after - run, terms)
            if ends < depth and after - run == 1 and starts[run] + depth < len(starts):
                # Most nodes are a lone start's cap, which need not go on the stack.
                first[count] = run
                mass[count] = 1
                start[count] = ends
                stop[count] = depth
                fanout[count] = 1
                entropy[count] = 0
                count += 1
            elif ends < depth:
                top = push(pending, top, run, after, ends)
            run = after
        fanout[node] = branches
        entropy[node] = (_n_log_n(high - live, terms) - sum_n_log_n) / (high - live)
    return count, top
