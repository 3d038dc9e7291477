"""The attention bridge: from a leaf, re-enter at an internal node drawn from α.

α depends on the leaf's tail alone, and costs a product with every candidate. So each tail keeps a
small pool of independent draws, which is refilled when it runs out. The pools' size follows the
corpus, not the sample.
"""

import math

import numpy as np

from agpt_core.base.arrays import (
    TOKEN,
    Bytes,
    FloatsOut,
    Ints,
    Longs,
    LongsOut,
    Matrix,
    Tokens,
    TokensOut,
)
from agpt_core.base.workspace import Arrays
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import (
    LOG2_E,
    LOWEST,
    exp2,
    highest,
    keep_first,
    load,
    maximum,
    pointer,
    splat,
    stack_space,
    store,
    total,
    where_less,
)
from agpt_core.synthesis.bridge_data import gather
from agpt_core.synthesis.bridge_training import train_bridge
from agpt_core.synthesis.methods import BridgeOptions
from agpt_core.synthesis.registry import WalkOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import (
    DEPTH,
    FIRST,
    MASS,
    ROUTED,
    SKIP,
    WRITTEN,
    Router,
    draw_rank,
    emit,
    random_bits,
)
from agpt_core.trie.radix import Trie

_STRIP = 4 * LANES  # candidates whose scores are summed together
_one_per_lane = stack_space(LANES)


def attention_bridge(source: Source, options: BridgeOptions) -> Router:
    def build() -> Arrays:
        data = gather(source, options.candidates, options.tail_symbols)
        w_q, w_k = train_bridge(data, options, source.workspace)
        queries = data.features @ w_q / math.sqrt(options.d_k)
        arrays = {"tail": data.tail, "queries": queries, "keys": data.outgoing @ w_k}
        return arrays | data.candidates._asdict()

    settings = options.model_dump(exclude=set(WalkOptions.model_fields))
    table = source.cached("bridge", build, symbols=source.tokenizer.size, **settings)
    return BridgeRouter(source.trie, table)


class BridgeRouter(Router):
    def __init__(self, trie: Trie, table: Arrays) -> None:
        super().__init__(trie)
        self.table = table
        count, width = table["keys"].shape
        keys = np.zeros((-(-count // _STRIP) * _STRIP, width), np.float32)
        keys[:count] = table["keys"] * LOG2_E
        self.strips = keys.reshape(-1, _STRIP, width).transpose(0, 2, 1).reshape(-1, _STRIP).copy()
        self.sums = np.empty(len(keys), np.float32)
        sizes = np.minimum(2 + 2 * np.bincount(table["tail"], minlength=len(table["queries"])), 256)
        self.pool_starts = np.concatenate(([0], np.cumsum(sizes)))
        self.pools = np.empty(self.pool_starts[-1], TOKEN)
        self.cursors = self.pool_starts[1:].copy()

    def advance(self, state: LongsOut, out: TokensOut, origins: LongsOut, until: int) -> None:
        if not state[WRITTEN]:  # a sample follows from its seed alone
            self.cursors[:] = self.pool_starts[1:]
        trie, table = self.trie, self.table
        attention = table["tail"], table["queries"], self.strips, self.sums
        pools = self.pool_starts, self.cursors, self.pools
        entries = table["first"], table["mass"], table["skip"]
        _follow(trie.tokens, trie.starts, *attention, *pools, *entries, state, out, origins, until)


@routine
def _accumulate(queries: Matrix, tail: int, strips: Matrix, count: int, sums: FloatsOut) -> None:
    """Running sums of the odds, each down its own lane."""
    cells, keys, tops = pointer(sums), pointer(strips), splat(LOWEST)
    for at in range(0, len(sums), _STRIP):
        a = b = c = d = splat(0.0)
        for j in range(queries.shape[1]):
            query = splat(queries[tail, j])
            a, b = a + query * load(keys, LANES), b + query * load(keys + LANES, LANES)
            c += query * load(keys + 2 * LANES, LANES)
            d += query * load(keys + 3 * LANES, LANES)
            keys += _STRIP
        store(cells + at, LANES, a)
        store(cells + (at + LANES), LANES, b)
        store(cells + (at + 2 * LANES), LANES, c)
        store(cells + (at + 3 * LANES), LANES, d)
    for at in range(0, count, LANES):
        tops = maximum(tops, keep_first(load(cells + at, LANES), count - at, LOWEST))
    top, running = splat(highest(tops)), splat(0.0)
    for at in range(0, count, LANES):
        running += keep_first(exp2(load(cells + at, LANES) - top), count - at, 0.0)
        store(cells + at, LANES, running)


@routine
def _draw(
    sums: FloatsOut, count: int, state: LongsOut, pools: TokensOut, start: int, stop: int
) -> None:
    """Fill a pool. Each draw picks a lane by its total, then a row within the lane."""
    cells, rows, bounds = pointer(sums), (count + LANES - 1) // LANES, _one_per_lane()
    totals, whole = cells + (rows - 1) * LANES, np.float32(0)
    for lane in range(LANES):
        whole += totals[lane]
        bounds[lane] = whole
    for cell in range(start, stop):
        point = splat(np.int64(random_bits(state)) * 2.0**-32 * whole)
        passed = where_less(point, load(bounds, LANES), splat(0.0), splat(1.0))
        lane = min(int(total(passed)), LANES - 1)
        odds, low, left = np.int64(random_bits(state)) * 2.0**-32 * totals[lane], lane, rows
        while left > 1:
            half = left >> 1
            low += half * LANES * (cells[low + (half - 1) * LANES] <= odds)
            left -= half
        pools[cell] = min(low, count - 1)


@kernel
def _follow(
    tokens: Tokens,
    starts: Ints,
    tails: Ints,
    queries: Matrix,
    strips: Matrix,
    sums: FloatsOut,
    pool_starts: Longs,
    cursors: LongsOut,
    pools: TokensOut,
    first: Ints,
    mass: Ints,
    skip: Bytes,
    state: LongsOut,
    out: TokensOut,
    origins: LongsOut,
    until: int,
) -> None:
    while state[WRITTEN] < until:
        rank = draw_rank(state, starts)
        state[ROUTED] += 1
        if emit(state, tokens, starts[rank], rank, state[DEPTH], out, origins):
            tail = tails[rank]
            if cursors[tail] == pool_starts[tail + 1]:
                cursors[tail] = pool_starts[tail]
                _accumulate(queries, tail, strips, len(first), sums)
                _draw(sums, len(first), state, pools, pool_starts[tail], pool_starts[tail + 1])
            entry = pools[cursors[tail]]
            cursors[tail] += 1
            state[FIRST], state[MASS], state[SKIP] = first[entry], mass[entry], skip[entry]
