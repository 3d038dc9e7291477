"""The features of `model.contexts = "words"`, and the kernels that compute and weigh them.

A word w has the prior p, the unigram prior u, and four decayed counts from the cache:

    near, far   its share of the recent text, with mean ages of 50 and recent / 4
    one, two    how often it followed the same last token, and last two tokens, over n + 1 matches

Its features are log p and log u and then, with a cache, five terms log(1 + a share / a prior).

The kernels go through a window's positions in order. `work` is [5, vocabulary], and holds the
current position's values: in scoring p without its unigram term, and the four counts. Only the
entries that change are written, so a position's cost in training does not follow the vocabulary.
It starts and ends as 0.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from agpt_core.base.arrays import (
    BytesOut,
    Floats,
    Ints,
    IntsOut,
    Longs,
    Matrix,
    MatrixOut,
    Tokens,
    TokensOut,
)
from agpt_core.kernels import emit
from agpt_core.kernels.counts import log_of_square
from agpt_core.kernels.emit import FLOATS, INDEX, INT, INTS, LANES, POINTER
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.sampled import TokenRows, TokenRowsOut
from agpt_core.kernels.vector import (
    ADDRESS,
    VECTOR,
    Pointer,
    Vector,
    highest,
    load,
    maximum,
    pointer,
    primitive,
    splat,
    store,
    total,
    where_less,
)

PRIOR_FEATURES = 2
FEATURES = 7
SEGMENT = 256
"""The cache is counted afresh after this many positions, before its scale can overflow."""
NEAR_AGE = 50
MIN_CANDIDATE = 0.002
"""A context's follower is a candidate for the shortlist if it adds this much to the prior."""

SPARE = 32
"""Slots that take the sums which no one needs."""

_PRIOR, _NEAR, _FAR, _ONE, _TWO, _UNIGRAM, _LOG_UNIGRAM = range(7)
_CACHE_BLEND = np.float32(0.3)  # the weight of `one` and `two` in the shortlist's score
_MIN_PROB = 1e-30


@intrinsic
def _gather(_: Any, values: Any, index: Any, start: Any) -> Any:
    """values[index[start + lane]] for each lane. All those indices must exist, and be in range."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        data = context.make_array(index)(context, builder, args[1]).data
        lanes = builder.load(
            builder.bitcast(builder.gep(data, [args[2]]), INTS.as_pointer()), align=4
        )
        longs = ir.VectorType(INDEX, LANES)
        offsets = builder.mul(builder.sext(lanes, longs), longs([4] * LANES))
        addresses = builder.add(emit.splat(builder, builder.ptrtoint(args[0], INDEX)), offsets)
        pointers = builder.inttoptr(addresses, ir.VectorType(POINTER, LANES))
        every_lane = ir.VectorType(ir.IntType(1), LANES)([1] * LANES)
        name = f"llvm.masked.gather.v{LANES}f32.v{LANES}p0"
        return emit.call(builder, name, FLOATS, pointers, INT(4), every_lane, emit.constant(0))

    return VECTOR(ADDRESS, index, types.intp), generate


@primitive(types.intp, VECTOR, types.float32)
def _lanes_above(builder: ir.IRBuilder, values: Any, threshold: Any) -> Any:
    """A bit for each lane that exceeds the threshold."""
    above = builder.fcmp_ordered(">", values, emit.splat(builder, threshold))
    return builder.zext(builder.bitcast(above, ir.IntType(LANES)), INDEX)


@routine
def _log(x: Vector) -> Vector:
    return log_of_square(maximum(x, splat(_MIN_PROB))) * splat(0.5)


@routine
def _log1p(x: Vector, scale: float) -> Vector:
    return log_of_square(splat(1.0) + x) * splat(scale / 2)


@routine
def _recency_features(p: Vector, u: Vector, near: Vector, far: Vector) -> tuple[Vector, ...]:
    return (
        _log1p(near / (splat(50.0) * u + splat(0.002)), 1.0),
        _log1p(far / u, 0.5),
        _log1p(far / p, 0.25),
    )


@routine
def _follower_feature(p: Vector, share: Vector) -> Vector:
    return _log1p(share / p, 0.5)


@routine
def _prior(followers: Vector, backoff: float, u: Vector) -> Vector:
    return maximum(followers + splat(backoff) * u, splat(_MIN_PROB))


# The prior, from `counts.prior.SparsePrior`.


@routine
def _shares_of(
    precomputed: Floats, computed: Floats, lists: Longs, entry: int
) -> tuple[int, int, Pointer]:
    """A context's first n-gram, how many it has, and their discounted counts."""
    at = lists[3 * entry + 2]
    shares = pointer(precomputed) + at if at >= 0 else pointer(computed) + (-1 - at)
    return lists[3 * entry], lists[3 * entry + 1], shares


# The cache. A segment of positions from t0 on reads the tokens from origin = t0 − recent on.
# `growth[:, j − origin]` is exp((j − t0) / age), so each count takes a new token with no decay of
# the old ones, and one scale for the position makes it a share. `latest[w]` and `earlier[j −
# origin]` chain each word's occurrences, as j − origin + 1, with 0 for none.


@kernel
def far_age(recent: int) -> float:
    return max(recent / 4, NEAR_AGE)


@routine
def _advance(
    tokens: Tokens,
    at: int,
    offset: int,
    growth: Matrix,
    work: MatrixOut,
    latest: IntsOut,
    earlier: IntsOut,
) -> tuple[float, float]:
    """Make the cache that of position `at`, the segment's `offset`-th. Returns the two scales."""
    recent = growth.shape[1] - SEGMENT
    origin = at - offset - recent
    if offset and at > recent:
        word = tokens[at - recent - 1]
        work[_NEAR, word] -= growth[0, offset - 1]
        work[_FAR, word] -= growth[1, offset - 1]
        if latest[word] == offset:  # no rounding error may stay behind
            work[_NEAR, word] = work[_FAR, word] = latest[word] = 0
    for j in range(at - 1 if offset else max(0, origin), at):
        word = tokens[np.uintp(j)]
        place = np.uintp(j - origin)
        work[_NEAR, word] += growth[0, place]
        work[_FAR, word] += growth[1, place]
        earlier[place] = latest[word]
        latest[word] = j - origin + 1
    newest = recent + offset - 1
    return 1 / (NEAR_AGE * growth[0, newest]), 1 / (far_age(recent) * growth[1, newest])


@routine
def _forget(tokens: Tokens, start: int, stop: int, work: MatrixOut, latest: IntsOut) -> None:
    for j in range(max(0, start), stop):
        word = tokens[np.uintp(j)]
        work[_NEAR, word] = work[_FAR, word] = latest[word] = 0


@routine
def _match(
    tokens: Tokens,
    at: int,
    offset: int,
    growth: Matrix,
    work: MatrixOut,
    earlier: IntsOut,
    followers: IntsOut,
) -> tuple[int, int, int]:
    """Set `one` and `two`, and list the `followers`. Returns their number, and both matches'."""
    recent = growth.shape[1] - SEGMENT
    origin = at - offset - recent
    distinct = ones = twos = 0
    link = earlier[recent + offset - 1]
    while link > offset:
        j = origin + link  # the position after the match
        word = tokens[j]
        weight = growth[1, link - offset + 1]  # by its age alone, wherever the segment began
        if work[_ONE, word] == 0:
            followers[distinct] = word
            distinct += 1
        work[_ONE, word] += weight
        ones += 1
        if j >= 2 and tokens[j - 2] == tokens[at - 2]:
            work[_TWO, word] += weight
            twos += 1
        link = earlier[link - 1]
    for k in range(distinct):
        work[_ONE, followers[k]] /= np.float32(ones + 1)
        work[_TWO, followers[k]] /= np.float32(twos + 1)
    return distinct, ones, twos


@routine
def _unmatch(followers: IntsOut, count: int, work: MatrixOut) -> None:
    for k in range(count):
        work[_ONE, followers[k]] = work[_TWO, followers[k]] = 0


# The shortlist. A row needs p only for the shared tokens and its candidates, so it keeps their
# values by slot, where they stay in the L1 cache and need no gather. `slots[w]` is 0 for any other
# token. The slots are the spare ones, the columns, and then a row's other candidates.


@routine
def _copy_counts(word: int, slots: TokensOut, work: MatrixOut, by_slot: MatrixOut) -> None:
    for kind in range(_NEAR, _TWO + 1):
        by_slot[kind, slots[word]] = work[kind, word]


@routine
def _propose(word: int, candidates: IntsOut, count: int, is_proposed: BytesOut) -> int:
    candidates[count] = word
    count += 1 - is_proposed[word]
    is_proposed[word] = 1
    return count


@routine
def _choose(scores: Pointer, candidates: IntsOut, count: int, listed: IntsOut, size: int) -> None:
    """listed[:size] = the candidates with the highest scores. Ranking them needs no branch."""
    for k in range(size):
        listed[k] = -1
    ranks = scores + count
    for j in range(0, count, LANES):
        own = load(scores + j, count - j)
        above = splat(0.0)
        for k in range(count):
            above += where_less(own, splat(scores[k]), splat(1.0), splat(0.0))
        store(ranks + j, count - j, above)
    for k in range(count):
        rank = int(ranks[k])
        while rank < size and listed[rank] >= 0:  # a tie
            rank += 1
        if rank < size:
            listed[rank] = candidates[k]


@kernel
def describe(
    symbols: Tokens,
    precomputed: Floats,
    computed: Floats,
    lists: Longs,
    scales: Matrix,
    folds: Longs,
    unigrams: Matrix,
    commonest: TokenRows,
    tokens: Tokens,
    positions: Longs,
    length: int,
    growth: Matrix,
    work: MatrixOut,
    latest: IntsOut,
    earlier: IntsOut,
    is_proposed: BytesOut,
    candidates: IntsOut,
    scores: MatrixOut,
    shared: int,
    columns: IntsOut,
    slots: TokensOut,
    by_slot: MatrixOut,
    own: TokenRowsOut,
    features: MatrixOut,
    input_weights: MatrixOut,
    summary: MatrixOut,
) -> None:
    """Choose each row's shortlist, and describe it and the `shared` first tokens of `columns`.

    `own` gets the shortlist. If it has a column more, that gets the target, which is read only
    then and has no say in any other column. `features` is [rows, features × pitch], and
    the pitch is shared + own, rounded up to whole vectors.
    `input_weights` gets the shortlist's √p plus, with a cache, log(1 + far / u) / 16. The last two
    columns of `summary` then get log(1 + n) / 2 and log(1 + n) of the matches.
    """
    vocab_size = work.shape[1]
    recent = growth.shape[1] - SEGMENT
    order = scales.shape[1]
    size = commonest.shape[1]
    width = shared + own.shape[1]
    pitch = features.shape[1] // (FEATURES if recent else PRIOR_FEATURES)
    listed = columns[shared:]
    probs = pointer(by_slot)
    stride = by_slot.shape[1]
    by_column = probs + SPARE
    first_other = SPARE + len(columns)
    for k in range(shared):
        slots[columns[k]] = SPARE + k
    for row in range(len(positions)):
        at = positions[row]
        offset = row % length % SEGMENT
        unigram = pointer(unigrams) + folds[row] * vocab_size
        backoff = scales[row, 0]

        near_scale = far_scale = 0.0
        matched = twos = 0
        if recent:
            near_scale, far_scale = _advance(tokens, at, offset, growth, work, latest, earlier)
            matched, ones, twos = _match(tokens, at, offset, growth, work, earlier, candidates)
            summary[row, summary.shape[1] - 2] = np.log(np.float32(1 + ones)) / 2
            summary[row, summary.shape[1] - 1] = np.log(np.float32(1 + twos))

        count = matched
        for k in range(matched):
            is_proposed[candidates[k]] = 1
        for k in range(size):
            count = _propose(commonest[folds[row], k], candidates, count, is_proposed)
        for level in range(order - 1, 0, -1):
            first, followers, shares = _shares_of(precomputed, computed, lists, row * order + level)
            scale = scales[row, level]
            for j in range(0, followers, LANES):
                found = _lanes_above(load(shares + j, followers - j) * splat(scale), MIN_CANDIDATE)
                while found:
                    word = symbols[np.uintp(first + j + trailing_zeros(found))]
                    count = _propose(word, candidates, count, is_proposed)
                    found &= found - 1

        wanted = count
        if own.shape[1] > size:  # the target needs a slot too, but is no candidate
            listed[size] = candidates[count] = tokens[at]
            wanted += 1
        free = first_other
        for k in range(wanted):
            word = candidates[k]
            is_proposed[word] = 0
            is_new = slots[word] == 0
            slots[word] = free if is_new else slots[word]
            free += is_new
        for j in range(0, free, LANES):
            store(probs + j, LANES, splat(0.0))
        for level in range(order - 1, 0, -1):
            first, followers, shares = _shares_of(precomputed, computed, lists, row * order + level)
            scale = scales[row, level]
            for k in range(followers):  # spread over the spare slots, no sum waits for the last
                slot = max(np.intp(slots[symbols[np.uintp(first + k)]]), k & (SPARE - 1))
                probs[slot] += scale * shares[k]

        for k in range(count):
            word = candidates[k]
            cached = _CACHE_BLEND * (work[_ONE, word] + work[_TWO, word]) if k < matched else 0
            scores[0, k] = probs[slots[word]] + backoff * unigram[word] + cached
        _choose(pointer(scores), candidates, count, listed, size)
        for k in range(own.shape[1]):
            own[row, k] = listed[k]
            by_column[shared + k] = probs[slots[listed[k]]]
        for k in range(wanted):
            slot = slots[candidates[k]]
            slots[candidates[k]] = slot if slot < first_other else 0

        # From row to row, few of the shared tokens' values change.
        kept = shared - shared % LANES if offset and folds[row] == folds[row - 1] else 0
        for j in range(kept, width, LANES):
            u = _gather(unigram, columns, j)
            store(by_column + (_UNIGRAM * stride + j), LANES, u)
            store(by_column + (_LOG_UNIGRAM * stride + j), LANES, _log(u))
            for kind in range(_NEAR, _TWO + 1 if recent else 0):
                counts = _gather(pointer(work) + kind * vocab_size, columns, j)
                store(by_column + (kind * stride + j), LANES, counts)
        if recent:
            _copy_counts(tokens[at - 1], slots, work, by_slot)
            _copy_counts(tokens[max(0, at - recent - 1)], slots, work, by_slot)
            for k in range(matched):
                _copy_counts(candidates[k], slots, work, by_slot)

        out = pointer(features) + row * features.shape[1]
        for j in range(0, width, LANES):
            values = by_column + j
            u = load(values + _UNIGRAM * stride, LANES)
            p = _prior(load(values, LANES), backoff, u)
            store(out + j, LANES, _log(p))
            store(out + (pitch + j), LANES, load(values + _LOG_UNIGRAM * stride, LANES))
            if recent:
                near = load(values + _NEAR * stride, LANES) * splat(near_scale)
                far = load(values + _FAR * stride, LANES) * splat(far_scale)
                one = load(values + _ONE * stride, LANES)
                two = load(values + _TWO * stride, LANES)
                near_to_u, far_to_u, far_to_p = _recency_features(p, u, near, far)
                store(out + (2 * pitch + j), LANES, near_to_u)
                store(out + (3 * pitch + j), LANES, far_to_u)
                store(out + (4 * pitch + j), LANES, far_to_p)
                store(out + (5 * pitch + j), LANES, _follower_feature(p, one))
                store(out + (6 * pitch + j), LANES, _follower_feature(p, two) if twos else two)
        for k in range(size):
            input_weights[row, k] = np.sqrt(by_column[shared + k] + backoff * unigram[listed[k]])
            if recent:
                input_weights[row, k] += out[3 * pitch + shared + k] / 8

        _unmatch(candidates, matched, work)
        for k in range(matched):
            _copy_counts(candidates[k], slots, work, by_slot)
        if recent and (offset == SEGMENT - 1 or row % length == length - 1):
            _forget(tokens, at - recent, at, work, latest)
    for k in range(shared):
        slots[columns[k]] = 0


@kernel
def add_all_features(
    symbols: Tokens,
    precomputed: Floats,
    computed: Floats,
    lists: Longs,
    scales: Matrix,
    folds: Longs,
    unigrams: Matrix,
    log_unigrams: Matrix,
    tokens: Tokens,
    positions: Longs,
    length: int,
    growth: Matrix,
    work: MatrixOut,
    latest: IntsOut,
    earlier: IntsOut,
    followers: IntsOut,
    output_rows: Ints,
    gates: Matrix,
    logits: MatrixOut,
) -> None:
    """logits[i, w] += gates[i]·features(w) at `output_rows[i]`, for the whole vocabulary.

    The rows are runs of `length` consecutive positions.
    """
    vocab_size = work.shape[1]
    recent = growth.shape[1] - SEGMENT
    order = scales.shape[1]
    probs = pointer(work)
    for i in range(len(output_rows)):
        row = output_rows[i]
        at = positions[row]
        offset = i % length % SEGMENT
        near_scale = far_scale = 0.0
        matched = 0
        if recent:
            near_scale, far_scale = _advance(tokens, at, offset, growth, work, latest, earlier)
            matched, _, _ = _match(tokens, at, offset, growth, work, earlier, followers)
        for level in range(order - 1, 0, -1):
            first, count, shares = _shares_of(precomputed, computed, lists, row * order + level)
            scale = scales[row, level]
            for k in range(count):
                probs[symbols[np.uintp(first + k)]] += scale * shares[k]
        out = pointer(logits) + i * vocab_size
        gate = pointer(gates) + i * gates.shape[1]
        for j in range(0, vocab_size, LANES):
            left = vocab_size - j
            u = load(pointer(unigrams) + (folds[row] * vocab_size + j), left)
            log_u = load(pointer(log_unigrams) + (folds[row] * vocab_size + j), left)
            p = _prior(load(probs + j, left), scales[row, 0], u)
            store(probs + j, left, splat(0.0))
            sums = load(out + j, left) + splat(gate[0]) * _log(p) + splat(gate[1]) * log_u
            far = load(probs + (_FAR * vocab_size + j), left) * splat(far_scale)
            if highest(far) > 0:
                near = load(probs + (_NEAR * vocab_size + j), left) * splat(near_scale)
                near_to_u, far_to_u, far_to_p = _recency_features(p, u, near, far)
                sums += splat(gate[2]) * near_to_u + splat(gate[3]) * far_to_u
                sums += splat(gate[4]) * far_to_p
                one = load(probs + (_ONE * vocab_size + j), left)
                if highest(one) > 0:
                    two = load(probs + (_TWO * vocab_size + j), left)
                    sums += splat(gate[5]) * _follower_feature(p, one)
                    sums += splat(gate[6]) * _follower_feature(p, two)
            store(out + j, left, sums)
        _unmatch(followers, matched, work)
        if recent and (offset == SEGMENT - 1 or i % length == length - 1):
            _forget(tokens, at - recent, at, work, latest)


@kernel
def add_features(features: Matrix, gates: Matrix, logits: MatrixOut) -> None:
    """logits[i] += Σ_k gates[i, k]·features[i, k]"""
    width = logits.shape[1]
    pitch = features.shape[1] // gates.shape[1]
    for i in range(len(logits)):
        for j in range(0, width, LANES):
            left = width - j
            sums = load(pointer(logits) + (i * width + j), left)
            for k in range(gates.shape[1]):
                at = (i * gates.shape[1] + k) * pitch + j
                sums += splat(gates[i, k]) * load(pointer(features) + at, left)
            store(pointer(logits) + (i * width + j), left, sums)


@kernel
def add_features_backward(features: Matrix, d_logits: Matrix, d_gates: MatrixOut) -> None:
    """d_gates[i, k] = d_logits[i]·features[i, k]"""
    width = d_logits.shape[1]
    pitch = features.shape[1] // d_gates.shape[1]
    for i in range(len(d_logits)):
        for k in range(d_gates.shape[1]):
            feature = pointer(features) + (i * d_gates.shape[1] + k) * pitch
            sums = splat(0.0)
            for j in range(0, width, LANES):
                left = width - j
                sums += load(feature + j, left) * load(pointer(d_logits) + (i * width + j), left)
            d_gates[i, k] = total(sums)
