"""Sentences as a prefix tree, so that a network reads a shared beginning once.

A node is a prefix, and nodes are numbered depth first. Their depths alone then give the tree: a
node's parent is the latest one that is shallower. Attention takes a vector of consecutive nodes at
a time, under a tree mask, as in SpecInfer (Miao et al., 2024).
"""

import numpy as np

from agpt_core.base.arrays import Doubles, FloatsOut, Ints, Longs, Matrix, MatrixOut, Windows
from agpt_core.kernels.attention import exponentiate
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.loss import softmax_terms
from agpt_core.kernels.matmul import WIDTH, multiply, pack_transposed, transpose
from agpt_core.kernels.vector import (
    LOG2_E,
    LOWEST,
    Pointer,
    load,
    pointer,
    splat,
    stack_space,
    store,
    swap_pairs,
    where_less,
)

_one_per_query = stack_space(LANES)


@routine
def _shared_tokens(windows: Windows, lengths: Longs, row: int) -> int:
    """How many of the tokens that a row reads begin the row above too."""
    shareable = min(lengths[row - 1], lengths[row]) if row else 0
    shared = 0
    while shared < shareable and windows[row, shared] == windows[row - 1, shared]:
        shared += 1
    return shared


@kernel
def find_nodes(windows: Windows, lengths: Longs) -> Longs:
    """Where each node's last token is in the flat `windows`, whose rows read `lengths` tokens."""
    positions = np.empty(windows.size, np.int64)
    count = 0
    for row in range(len(windows)):
        for depth in range(_shared_tokens(windows, lengths, row), lengths[row]):
            positions[count] = row * windows.shape[1] + depth
            count += 1
    return positions[:count]


@kernel
def sum_losses(logits: Matrix, symbols: int, windows: Windows, lengths: Longs) -> Doubles:
    """Each row's summed cross-entropy, from the nodes' `logits[:, :symbols]`."""
    losses = np.zeros(len(windows))
    # By depth, of the row's nodes:
    path = np.empty(windows.shape[1], np.int64)
    maxima = np.empty(windows.shape[1], np.float32)
    log_partitions = np.empty(windows.shape[1])
    node = 0
    for row in range(len(windows)):
        for depth in range(_shared_tokens(windows, lengths, row), lengths[row]):
            own = pointer(logits) + node * logits.shape[1]
            maxima[depth], partition = softmax_terms(own, symbols, False)
            log_partitions[depth] = np.log(partition)
            path[depth] = node
            node += 1
        for depth in range(lengths[row]):
            margin = maxima[depth] - logits[path[depth], windows[row, depth + 1]]
            losses[row] += log_partitions[depth] + margin
    return losses


@routine
def _copy(source: Pointer, target: Pointer, size: int) -> None:
    for j in range(0, size, LANES):
        store(target + j, size - j, load(source + j, size - j))


@routine
def _rotate(
    source: Pointer, heads: int, size: int, cos: Pointer, sin: Pointer, target: Pointer
) -> None:
    """target = RoPE(source), for one position. `kernels.rows.rotate` describes the tables."""
    for j in range(0, size, LANES):
        c = load(cos + j, size - j)
        s = load(sin + j, size - j)
        for at in range(j, heads * size, size):
            value = load(source + at, size - j)
            store(target + at, size - j, value * c + swap_pairs(value) * s)


def tree_scratch_size(length: int, width: int) -> int:
    return (WIDTH + LANES) * width + (length + LANES) * (WIDTH + 2 * width)


@kernel
def attend_to_ancestors(
    qkv: Matrix,
    rows: Ints,
    depths: Longs,
    cos: Matrix,
    sin: Matrix,
    out: MatrixOut,
    scratch: FloatsOut,
) -> None:
    """out = softmax(q·k / √head) @ v, where each node attends to itself and its ancestors.

    Node i has `qkv[rows[i]]`, before RoPE. A masked key adds exactly 0, so no bit of a node's
    result depends on the other branches.
    """
    width = out.shape[1]
    head_size = cos.shape[1]
    heads = width // head_size
    scale = np.float32(LOG2_E / np.sqrt(head_size))
    most_keys = depths.max() + LANES
    panel = pointer(scratch)
    scores = panel + head_size * WIDTH
    queries = scores + most_keys * WIDTH
    kv = queries + LANES * width  # the ancestors of a block's first node, then the block
    path = np.empty(most_keys, np.int64)  # by depth, the keys of the latest node's ancestors
    last_lanes = np.empty(most_keys, np.float32)  # by key, its last descendant in the block
    maxima = _one_per_query()
    sums = _one_per_query()
    for lane in range(LANES):
        sums[lane] = np.float32(lane)
    lanes = load(sums, LANES)
    for first in range(0, len(depths), LANES):
        count = min(LANES, len(depths) - first)
        above = depths[first]
        keys = above + count
        for depth in range(above):
            if path[depth] != depth:
                _copy(kv + path[depth] * 2 * width, kv + depth * 2 * width, 2 * width)
                path[depth] = depth
        height = shared = above
        for lane in range(count):
            depth = depths[first + lane]
            for closed in range(depth, height):
                last_lanes[path[closed]] = lane - 1
            path[depth] = above + lane
            height = depth + 1
            shared = min(shared, depth)
            node = pointer(qkv) + rows[first + lane] * 3 * width
            own = kv + (above + lane) * 2 * width
            c = pointer(cos) + depth * head_size
            s = pointer(sin) + depth * head_size
            _rotate(node, heads, head_size, c, s, queries + lane * width)
            _rotate(node + width, heads, head_size, c, s, own)
            _copy(node + 2 * width, own + width, width)
        for depth in range(height):
            last_lanes[path[depth]] = LANES
        for head in range(heads):
            k = kv + head * head_size
            pack_transposed(queries + head * head_size, width, head_size, count, panel)
            multiply((k, 2 * width, 1, keys, head_size), panel, scores, WIDTH, LANES, 0, panel)
            for key in range(shared, keys):
                cell = scores + key * WIDTH
                score = where_less(lanes, splat(key - above), splat(LOWEST), load(cell, LANES))
                store(cell, LANES, where_less(splat(last_lanes[key]), lanes, splat(LOWEST), score))
            exponentiate(scores, keys, scale, maxima, sums)
            v = k + width
            multiply((v, 1, 2 * width, head_size, keys), scores, panel, WIDTH, LANES, 0, panel)
            inv_sum = splat(1.0) / load(sums, LANES)
            for at in range(0, head_size * WIDTH, WIDTH):
                store(panel + at, LANES, load(panel + at, LANES) * inv_sum)
            mixed = pointer(out) + (first * width + head * head_size)
            transpose(panel, WIDTH, head_size, count, mixed, width)
