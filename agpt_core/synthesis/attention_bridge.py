"""The attention bridge: from a leaf, re-enter at an internal node drawn from an attention α.

A leaf's tail is the shortest end of its path that all but determines the symbol before it. With
P_in the distribution before a tail and P_out that after a candidate node:

    α = softmax([P_in, the tail's last symbols]·W_q · (P_out·W_k)ᵀ / √d_k)

`gather` collects those counts, `train_bridge` fits W_q and W_k, and `attention_bridge` makes the
router. α costs a product with every candidate, so each tail keeps a small pool of independent
draws, refilled when it runs out. The pools' size follows the corpus, not the sample.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from agpt_core.base.arrays import (
    TOKEN,
    Bytes,
    Floats,
    FloatsOut,
    Ints,
    IntsOut,
    Longs,
    LongsOut,
    Matrix,
    Tokens,
    TokensOut,
)
from agpt_core.base.workspace import Arrays, Workspace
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
from agpt_core.nn.optimizers import Optimizer
from agpt_core.nn.parameters import Parameter, Parameters
from agpt_core.synthesis.methods import BridgeOptions, WalkOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.suffix_link import internal_nodes
from agpt_core.synthesis.walk import (
    DEPTH,
    ROUTED,
    WRITTEN,
    Entries,
    Router,
    draw_rank,
    emit,
    enter,
    random_bits,
)
from agpt_core.trie.radix import Trie

_BATCH_SIZE = 256
_EPS = 1e-12  # keeps the logarithm finite at symbols that the training part lacks
_STRIP = 4 * LANES  # candidates whose scores are summed together
_MAX_POOL = 256
_one_per_lane = stack_space(LANES)


@dataclass(frozen=True)
class BridgeData:
    ranks: Ints
    """The starts that have a symbol after their leaf."""
    tail: Ints
    """Each rank's tail, as a row of the matrices below."""
    features: sparse.csr_array
    """P_in of each tail, then a one-hot of each of its last symbols."""
    after_tail: sparse.csr_array
    leaf: Ints
    after_leaf: sparse.csr_array
    bridges: Tokens
    unigram: Floats
    candidates: Entries
    outgoing: Matrix
    """P_out of each candidate."""

    def bayes_inverse(self, ranks: Ints, smoothing: float, *, leave_out: bool = True) -> Matrix:
        """∝ P(x)·P_suffix(tail | x), where P_suffix(tail | x) is count(tail x) / count(x)."""
        joint = self.after_tail[self.tail[ranks]].toarray()
        if leave_out:
            joint -= self.after_leaf[self.leaf[ranks]].toarray()
        joint += smoothing * self.unigram
        return joint / joint.sum(axis=1, keepdims=True)


class _Tails(NamedTuple):
    """Each is a run of the suffix trie's ranks that agree on its length."""

    first: Ints
    mass: Ints
    length: Ints


def gather(source: Source, candidates: int, tail_symbols: int) -> BridgeData:
    """The bridge's training data, for the `candidates` nodes of highest mass and the root."""
    trie = source.trie
    mirror = source.suffix_trie
    size = source.tokenizer.size
    ranks = np.flatnonzero(trie.starts + trie.depth < len(trie.tokens)).astype(np.int32)
    tail, tails = _find_tails(source, ranks)
    entries = _heaviest_nodes(source, candidates)
    outgoing = _count(trie, *entries, size).toarray()
    outgoing /= outgoing.sum(axis=1, keepdims=True)
    opens_leaf = trie.shared < trie.depth
    return BridgeData(
        ranks=ranks,
        tail=tail,
        features=_features(mirror, tails, tail_symbols, size),
        after_tail=_count(mirror, tails.first, tails.mass, -1, size),
        leaf=np.cumsum(opens_leaf, dtype=np.int32) - 1,
        after_leaf=_count_after_leaves(trie, opens_leaf, size),
        bridges=source.symbols_at(trie.depth),
        unigram=outgoing[0],
        candidates=entries,
        outgoing=outgoing,
    )


def _mirrored_ranks(source: Source) -> Ints:
    """For each rank, the suffix trie's rank that reads the same path backwards."""
    starts = source.suffix_trie.starts
    by_position = np.empty(len(starts), np.int32)
    by_position[starts] = np.arange(len(starts), dtype=np.int32)
    return source.mirrored(by_position)


def _find_tails(source: Source, ranks: Ints) -> tuple[Ints, _Tails]:
    """The number of each rank's tail, and the different tails that `ranks` have."""
    mirror = source.suffix_trie
    count = len(mirror.starts)
    lengths = np.maximum(source.tail_lengths[ranks], 1)
    mirrored = _mirrored_ranks(source)[ranks]
    tail = np.zeros(count, np.int32)
    parts = []
    found = 0
    for length in np.unique(lengths).tolist():
        of_length = lengths == length
        cuts = np.append(np.flatnonzero(mirror.shared < length), count)
        run_ends = cuts.searchsorted(mirrored[of_length], "right")
        used, which = np.unique(run_ends, return_inverse=True)
        tail[ranks[of_length]] = found + which
        found += len(used)
        parts.append((cuts[used - 1], cuts[used] - cuts[used - 1], np.full(len(used), length)))
        source.workspace.progress(length / mirror.depth, "gathering the bridge's counts")
    columns = (np.concatenate(column, dtype=np.int32) for column in zip(*parts, strict=True))
    return tail, _Tails(*columns)


def _features(mirror: Trie, tails: _Tails, tail_symbols: int, size: int) -> sparse.csr_array:
    before = _count(mirror, *tails, size)
    blocks = [sparse.diags_array(1 / np.maximum(before.sum(axis=1), 1)) @ before]
    for back in range(tail_symbols):
        rows = np.flatnonzero(tails.length > back)
        symbols = mirror.tokens[mirror.starts[tails.first[rows]] + back]
        ones = np.ones(len(rows), np.float32)
        blocks.append(sparse.csr_array((ones, (rows, symbols)), before.shape))
    return sparse.hstack(blocks, "csr", np.float32)


def _heaviest_nodes(source: Source, count: int) -> Entries:
    """The root, and `count` internal nodes."""
    nodes = internal_nodes(source)
    heaviest = np.argsort(-nodes.mass, kind="stable")[: count + 1]
    return Entries(nodes.first[heaviest], nodes.mass[heaviest], nodes.skip[heaviest])


def _count_after_leaves(trie: Trie, opens_leaf: np.ndarray, size: int) -> sparse.csr_array:
    cuts = np.append(np.flatnonzero(opens_leaf), len(opens_leaf)).astype(np.int32)
    return _count(trie, cuts[:-1], np.diff(cuts), trie.depth, size)


def _count(
    trie: Trie, first: Ints, mass: Ints, offset: np.ndarray | int, size: int
) -> sparse.csr_array:
    """For each run of ranks, the counts of the symbol `offset` places from its starts."""
    most = int(np.minimum(mass, size).sum())
    offsets = np.full(len(first), offset, np.int32)
    histogram = np.zeros(size, np.int32)
    symbols = np.empty(most, np.int32)
    counts = np.empty(most, np.int32)
    ends = np.zeros(len(first) + 1, np.int64)
    _count_runs(trie.tokens, trie.starts, first, mass, offsets, histogram, symbols, counts, ends)
    parts = counts[: ends[-1]].astype(np.float32), symbols[: ends[-1]], ends
    return sparse.csr_array(parts, (len(first), size))


@kernel
def _count_runs(
    tokens: Tokens,
    starts: Ints,
    first: Ints,
    mass: Ints,
    offset: Ints,
    histogram: IntsOut,
    symbols: IntsOut,
    counts: IntsOut,
    ends: LongsOut,
) -> None:
    for run in range(len(first)):
        end = ends[run]
        for rank in range(first[run], first[run] + mass[run]):
            at = starts[rank] + offset[run]
            if 0 <= at < len(tokens):
                if not histogram[tokens[at]]:
                    symbols[end] = tokens[at]
                    end += 1
                histogram[tokens[at]] += 1
        for cell in range(ends[run], end):
            counts[cell] = histogram[symbols[cell]]
            histogram[symbols[cell]] = 0
        ends[run + 1] = end


def bridge_loss(
    w_q: Matrix,
    w_k: Matrix,
    features: sparse.csr_array,
    outgoing: Matrix,
    targets: Tokens,
    inverse: Matrix,
    cycle_weight: float,
) -> tuple[float, Matrix, Matrix]:
    """The mean of NLL + λ·KL(P_prefix ‖ BayesInv), and its gradients for W_q and W_k."""
    rows = np.arange(len(targets))
    scale = 1 / math.sqrt(w_q.shape[1])
    queries = features @ w_q * scale  # [batch, d_k]
    keys = outgoing @ w_k  # [candidates, d_k]
    alpha = queries @ keys.T
    alpha -= alpha.max(axis=1, keepdims=True)
    np.exp(np.maximum(alpha, -40, out=alpha), out=alpha)
    alpha /= alpha.sum(axis=1, keepdims=True)
    prefix = alpha @ outgoing + _EPS  # [batch, symbols]
    log_ratio = np.log(prefix / (inverse + _EPS))
    loss = cycle_weight * (prefix * log_ratio).sum() - np.log(prefix[rows, targets]).sum()

    d_prefix = cycle_weight * (log_ratio + 1)
    d_prefix[rows, targets] -= 1 / prefix[rows, targets]
    d_prefix /= len(rows)
    d_scores = d_prefix @ outgoing.T
    d_scores -= (d_prefix * (prefix - _EPS)).sum(axis=1, keepdims=True)
    d_scores *= alpha
    d_w_q = features.T @ (d_scores @ keys * scale)
    d_w_k = outgoing.T @ (d_scores.T @ queries)
    return float(loss) / len(rows), d_w_q, d_w_k


def train_bridge(
    data: BridgeData, options: BridgeOptions, workspace: Workspace
) -> tuple[Matrix, Matrix]:
    """W_q and W_k. The seed is fixed, so all of an arm's runs share one bridge."""
    parameters = Parameters(
        [
            Parameter("q", (data.features.shape[1], options.d_k), "embedding"),
            Parameter("k", (data.outgoing.shape[1], options.d_k), "embedding"),
        ]
    )
    rng = np.random.default_rng(0)
    parameters.initialize(rng, "scaled")
    optimizer = Optimizer(parameters, beta2=0.99)
    w_q, w_k = parameters.weights.values()
    d_w_q, d_w_k = parameters.views(optimizer.gradients[0]).values()
    for step in range(options.bridge_steps):
        ranks = data.ranks[rng.integers(len(data.ranks), size=_BATCH_SIZE)]
        inverse = data.bayes_inverse(ranks, options.cycle_smoothing)
        batch = data.features[data.tail[ranks]], data.outgoing, data.bridges[ranks], inverse
        loss, d_w_q[:], d_w_k[:] = bridge_loss(w_q, w_k, *batch, options.cycle_weight)
        optimizer.step(step + 1, options.bridge_lr * (1 - step / options.bridge_steps))
        workspace.curve("bridge", step + 1, loss)
        workspace.progress((step + 1) / options.bridge_steps, "training the bridge")
    return w_q, w_k


def attention_bridge(source: Source, options: BridgeOptions) -> Router:
    """The router of `synth.method = "attention-bridge"`. Its trained tables are cached."""

    def build() -> Arrays:
        data = gather(source, options.candidates, options.tail_symbols)
        w_q, w_k = train_bridge(data, options, source.workspace)
        queries = data.features @ w_q / math.sqrt(options.d_k)
        arrays = {"tail": data.tail, "queries": queries, "keys": data.outgoing @ w_k}
        return arrays | data.candidates._asdict()

    settings = options.model_dump(exclude=set(WalkOptions.model_fields))
    table = source.cached("bridge", build, symbols=source.tokenizer.size, **settings)
    return _BridgeRouter(source.trie, table)


class _BridgeRouter(Router):
    def __init__(self, trie: Trie, table: Arrays) -> None:
        super().__init__(trie)
        self.table = table
        self.strips = _strips(table["keys"])
        self.sums = np.empty(_whole_strips(len(table["keys"])), np.float32)
        uses = np.bincount(table["tail"], minlength=len(table["queries"]))
        sizes = np.minimum(2 + 2 * uses, _MAX_POOL)
        self.pool_starts = np.concatenate(([0], np.cumsum(sizes)))
        self.pools = np.empty(self.pool_starts[-1], TOKEN)
        self.cursors = self.pool_starts[1:].copy()

    def advance(self, state: LongsOut, out: TokensOut, origins: LongsOut, until: int) -> None:
        if not state[WRITTEN]:  # a sample follows from its seed alone
            self.cursors[:] = self.pool_starts[1:]
        trie = self.trie
        table = self.table
        attention = table["tail"], table["queries"], self.strips, self.sums
        pools = self.pool_starts, self.cursors, self.pools
        entries = table["first"], table["mass"], table["skip"]
        _follow(trie.tokens, trie.starts, *attention, *pools, *entries, state, out, origins, until)


def _whole_strips(count: int) -> int:
    return math.ceil(count / _STRIP) * _STRIP


def _strips(keys: Matrix) -> Matrix:
    """[strips × d_k, _STRIP]: the keys in the order that `_score` reads them, scaled for exp2."""
    count, width = keys.shape
    padded = np.zeros((_whole_strips(count), width), np.float32)
    padded[:count] = keys * LOG2_E
    return padded.reshape(-1, _STRIP, width).transpose(0, 2, 1).reshape(-1, _STRIP).copy()


@routine
def _score(queries: Matrix, tail: int, strips: Matrix, scores: FloatsOut) -> None:
    """The product of a tail's query with each key. A strip's four vectors stay in registers."""
    cells = pointer(scores)
    keys = pointer(strips)
    for at in range(0, len(scores), _STRIP):
        a = b = c = d = splat(0.0)
        for j in range(queries.shape[1]):
            query = splat(queries[tail, j])
            a += query * load(keys, LANES)
            b += query * load(keys + LANES, LANES)
            c += query * load(keys + 2 * LANES, LANES)
            d += query * load(keys + 3 * LANES, LANES)
            keys += _STRIP
        store(cells + at, LANES, a)
        store(cells + (at + LANES), LANES, b)
        store(cells + (at + 2 * LANES), LANES, c)
        store(cells + (at + 3 * LANES), LANES, d)


@routine
def _cumulative_softmax(sums: FloatsOut, count: int) -> None:
    """Turn scores into unnormalized cumulative probabilities, each down its own lane."""
    cells = pointer(sums)
    maxima = splat(LOWEST)
    for at in range(0, count, LANES):
        maxima = maximum(maxima, keep_first(load(cells + at, LANES), count - at, LOWEST))
    max_score = splat(highest(maxima))
    running = splat(0.0)
    for at in range(0, count, LANES):
        running += keep_first(exp2(load(cells + at, LANES) - max_score), count - at, 0.0)
        store(cells + at, LANES, running)


@routine
def _uniform(state: LongsOut) -> float:
    return np.int64(random_bits(state)) * 2.0**-32


@routine
def _draw(
    sums: FloatsOut, count: int, state: LongsOut, pools: TokensOut, start: int, stop: int
) -> None:
    """Fill a pool. Each draw picks a lane by its total, then a row within the lane."""
    cells = pointer(sums)
    rows = (count + LANES - 1) // LANES
    totals = cells + (rows - 1) * LANES
    bounds = _one_per_lane()
    whole = np.float32(0)
    for lane in range(LANES):
        whole += totals[lane]
        bounds[lane] = whole
    for cell in range(start, stop):
        point = splat(_uniform(state) * whole)
        passed = where_less(point, load(bounds, LANES), splat(0.0), splat(1.0))
        lane = min(int(total(passed)), LANES - 1)
        threshold = _uniform(state) * totals[lane]
        low = lane
        left = rows
        while left > 1:
            half = left >> 1
            # A product, as a branch here would be mispredicted half the time.
            low += half * LANES * (cells[low + (half - 1) * LANES] <= threshold)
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
                _score(queries, tail, strips, sums)
                _cumulative_softmax(sums, len(first))
                _draw(sums, len(first), state, pools, pool_starts[tail], pool_starts[tail + 1])
            entry = pools[cursors[tail]]
            cursors[tail] += 1
            enter(state, first[entry], mass[entry], skip[entry])
