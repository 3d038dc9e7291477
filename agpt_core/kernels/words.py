"""The features of `model.contexts = "words"`, and the kernels that compute and weigh them.

A word w has the prior p, the unigram prior u, and four decayed counts from the cache:

    near, far   its share of the recent text, with mean ages of 50 and recent / 4
    one, two    how often it followed the same last token, and last two tokens, over n + 1 matches

A token is a repeat if the 32 before it hold it three times, or once after the same token as now. A
repeat adds to no count, but is one of the n matches. Otherwise each use of a word would make the
next likelier, until a generation loops.

Its features are log p and log u and then, with a cache, five terms log(1 + a share / a prior).

The kernels go through a window's positions in order. `work` is [5, vocabulary], and holds the
current position's values: in scoring p without its unigram term, and the four counts. Only the
entries that change are written, so a position's cost in training does not follow the vocabulary.
It starts and ends as 0. `describe` takes it transposed, so that one word's values lie together.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros

from agpt_core.base.arrays import (
    BytesOut,
    Floats,
    Ints,
    IntsOut,
    Longs,
    LongsOut,
    Matrix,
    MatrixOut,
    Tokens,
    TokensOut,
    Windows,
)
from agpt_core.kernels import emit
from agpt_core.kernels.counts import log_of_square, popcount
from agpt_core.kernels.emit import INDEX, LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.sampled import TokenRowsOut
from agpt_core.kernels.vector import (
    VECTOR,
    Pointer,
    Vector,
    highest,
    load,
    maximum,
    pointer,
    prefetch,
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
REPEAT_SPAN = 32
_MAX_USES = 3
MIN_CANDIDATE = 0.002
"""A context's follower is a candidate for the shortlist if it adds this much to the prior."""

SPARE = 32
"""Slots that take the sums which no one needs."""

_PRIOR, _NEAR, _FAR, _ONE, _TWO, _UNIGRAM, _LOG_UNIGRAM = range(7)
_CACHE_BLEND = np.float32(0.3)  # the weight of `one` and `two` in the shortlist's score
_MIN_PROB = 1e-30
_CACHE_LINE = 64  # bytes
_MAX_PREFETCHED = 4096  # bytes of one list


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


@kernel
def drop_contexts(kept: Matrix, contexts: LongsOut) -> None:
    """Where kept[k, row] is 0, hide the row's contexts of over k tokens. They are [order, rows]."""
    rows = kept.shape[1]
    for k in range(len(kept)):
        for row in range(rows):
            if kept[k, row] == 0:
                for at in range((k + 1) * rows + row, len(contexts), rows):
                    contexts[at] = -1


@routine
def _shares_of(
    precomputed: Floats, computed: Floats, lists: Longs, entry: int
) -> tuple[int, int, Pointer]:
    """A context's first n-gram, how many it has, and their discounted counts."""
    at = lists[4 * entry + 2]
    shares = pointer(precomputed) + at if at >= 0 else pointer(computed) + (-1 - at)
    return lists[4 * entry], lists[4 * entry + 1], shares


@routine
def _index_of(index_numbers: Ints, lists: Longs, entry: int) -> int:
    """A context's number in the `FollowerIndex`, or -1."""
    number = lists[4 * entry + 3]
    return index_numbers[number] if number >= 0 else -1


@routine
def _prefetch_range(array: Any, start: int, stop: int) -> None:
    stop = min(stop, start + _MAX_PREFETCHED // array.itemsize)
    while start < stop:
        prefetch(array, start)
        start += _CACHE_LINE // array.itemsize
    prefetch(array, stop - 1)


@routine
def _prefetch_followers(
    symbols: Tokens,
    precomputed: Floats,
    lists: Longs,
    entry: int,
    index: tuple[Ints, Longs, Tokens, Longs],
    bitmap_size: int,
) -> None:
    numbers, bitmaps, likely, likely_starts = index
    first, count, at = lists[4 * entry], lists[4 * entry + 1], lists[4 * entry + 2]
    number = _index_of(numbers, lists, entry)
    if number >= 0:
        _prefetch_range(likely, likely_starts[number], likely_starts[number + 1])
        _prefetch_range(bitmaps, number * bitmap_size, (number + 1) * bitmap_size)
    else:
        _prefetch_range(symbols, first, first + count)
    if at >= 0:
        _prefetch_range(precomputed, at, at + count)


@routine
def _add_indexed(
    bitmaps: Longs,
    start: int,
    shares: Pointer,
    scale: float,
    words: Tokens,
    count: int,
    probs: Pointer,
) -> None:
    """probs[k] += scale·the share of words[k], by the `FollowerIndex` bitmap at `start`."""
    for k in range(count):
        word = np.intp(words[k])
        block = start + 2 * (word >> 6)
        upto = bitmaps[np.uintp(block)] << (~word & 63)  # the word's own bit is the sign
        # A word that is no follower reads the share before its place, and adds none of it.
        share = shares[bitmaps[np.uintp(block + 1)] + popcount(upto) - 1]
        probs[k] += scale * np.float32(upto < 0) * share


# The cache. A segment of positions from t0 on reads the tokens from origin = t0 − recent on.
# `growth[:, j − origin]` is exp((j − t0) / age), so each count takes a new token with no decay of
# the old ones, and one scale for the position makes it a share. `latest[w]` and `earlier[j −
# origin]` chain each word's occurrences, as j − origin + 1, with 0 for none.


@kernel
def far_age(recent: int) -> float:
    return max(recent / 4, NEAR_AGE)


@routine
def _mark_repeats(tokens: Tokens, origin: int, is_repeat: BytesOut) -> None:
    """is_repeat[j − origin] = whether token j is a repeat. No later token has a say."""
    stop = min(origin + len(is_repeat), len(tokens))
    for place in range(len(is_repeat)):
        is_repeat[place] = 0
    for gap in range(1, REPEAT_SPAN + 1):  # outermost, so that the inner loop is vectorized
        start = max(origin, gap + 1)
        seen, new, old = is_repeat[start - origin :], tokens[start - 1 :], tokens[start - 1 - gap :]
        for k in range(stop - start):
            same = np.uint8(new[k + 1] == old[k + 1])
            seen[k] += same + np.uint8(_MAX_USES) * (same & np.uint8(new[k] == old[k]))
    for place in range(len(is_repeat)):
        is_repeat[place] = is_repeat[place] >= _MAX_USES


@routine
def _advance(
    tokens: Tokens,
    at: int,
    offset: int,
    growth: Matrix,
    work: MatrixOut,
    latest: IntsOut,
    earlier: IntsOut,
    is_repeat: BytesOut,
) -> tuple[float, float]:
    """Make the cache that of position `at`, the segment's `offset`-th. Returns the two scales."""
    recent = growth.shape[1] - SEGMENT
    origin = at - offset - recent
    if not offset:
        _mark_repeats(tokens, origin, is_repeat)
    elif at > recent:
        word = tokens[at - recent - 1]
        if not is_repeat[offset - 1]:
            work[_NEAR, word] = max(0, work[_NEAR, word] - growth[0, offset - 1])
            work[_FAR, word] = max(0, work[_FAR, word] - growth[1, offset - 1])
        if latest[word] == offset:  # no rounding error may stay behind
            work[_NEAR, word] = work[_FAR, word] = latest[word] = 0
    for j in range(at - 1 if offset else max(0, origin), at):
        word = tokens[np.uintp(j)]
        place = np.uintp(j - origin)
        counts = np.float32(1 - is_repeat[place])
        work[_NEAR, word] += counts * growth[0, place]
        work[_FAR, word] += counts * growth[1, place]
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
    is_repeat: BytesOut,
    followers: TokensOut,
) -> tuple[int, int, int]:
    """Set `one` and `two`, and list the `followers`. Returns their number, and both matches'."""
    recent = growth.shape[1] - SEGMENT
    origin = at - offset - recent
    distinct = ones = twos = 0
    link = earlier[recent + offset - 1]
    second_last = tokens[max(0, at - 2)]
    while link > offset:  # with no branch inside, since none could be predicted
        j = origin + link  # the position after the match
        word = followers[np.uintp(distinct)] = tokens[np.uintp(j)]
        weight = growth[1, np.uintp(link - offset + 1)]  # by its age alone, in any segment
        counts = not is_repeat[np.uintp(link)]
        weight *= np.float32(counts)
        is_two = (j >= 2) & (tokens[np.uintp(max(0, j - 2))] == second_last)
        distinct += counts & (work[_ONE, word] == 0)
        work[_ONE, word] += weight
        work[_TWO, word] += weight * np.float32(is_two)
        ones += 1
        twos += is_two
        link = earlier[np.uintp(link - 1)]
    for k in range(distinct):
        work[_ONE, followers[k]] /= np.float32(ones + 1)
        work[_TWO, followers[k]] /= np.float32(twos + 1)
    return distinct, ones, twos


@routine
def _unmatch(followers: TokensOut, count: int, work: MatrixOut) -> None:
    for k in range(count):
        work[_ONE, followers[k]] = work[_TWO, followers[k]] = 0


# The shortlist. A row needs p only for the shared tokens and its candidates, so it keeps their
# values by slot, where they stay in the L1 cache and need no gather. `slots[w]` is 0 for any other
# token. The slots are the spare ones, the columns, and then a row's other candidates, whose tokens
# follow the columns' in `columns`.


@routine
def _copy_counts(word: int, slot: int, work: MatrixOut, by_slot: MatrixOut) -> None:
    for kind in range(_NEAR, _TWO + 1):
        by_slot[kind, np.uintp(slot)] = work[kind, word]


@routine
def _propose(
    word: int, is_wanted: bool, candidates: TokensOut, count: int, is_proposed: BytesOut
) -> int:
    candidates[np.uintp(count)] = word
    before = is_proposed[word]
    is_proposed[word] = before | is_wanted
    return count + (is_wanted > before)


@routine
def _choose(scores: Pointer, candidates: Tokens, count: int, listed: TokensOut, size: int) -> None:
    """listed[:size] = the candidates with the highest scores, and listed[size] = any other.

    Ranking them needs no branch. Of equal scores, the first candidate goes first.
    """
    ranks = scores + (count + 2 * LANES)
    ties = ranks + (count + 2 * LANES)
    for j in range(0, count, 2 * LANES):  # two sums at once hide each other's latency
        low, high = load(scores + j, LANES), load(scores + (j + LANES), LANES)
        above_low = above_high = splat(0.0)
        for k in range(count):
            other = splat(scores[k])
            above_low = where_less(low, other, above_low + splat(1.0), above_low)
            above_high = where_less(high, other, above_high + splat(1.0), above_high)
        store(ranks + j, LANES, above_low)
        store(ranks + (j + LANES), LANES, above_high)
    for k in range(count):
        ties[k] = 0
    for k in range(count):
        rank = int(ranks[k])
        listed[np.uintp(min(rank + int(ties[rank]), size))] = candidates[k]
        ties[rank] += np.float32(1)


@kernel
def describe(
    symbols: Tokens,
    precomputed: Floats,
    computed: Floats,
    lists: Longs,
    scales: Matrix,
    folds: Longs,
    unigrams: Matrix,
    index_numbers: Ints,
    bitmaps: Longs,
    likely: Tokens,
    likely_starts: Longs,
    commonest: Windows,
    tokens: Tokens,
    positions: Longs,
    length: int,
    growth: Matrix,
    by_word: MatrixOut,
    earlier: IntsOut,
    is_repeat: BytesOut,
    is_proposed: BytesOut,
    candidates: TokensOut,
    scores: MatrixOut,
    shared: int,
    columns: TokensOut,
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
    work = by_word.T
    latest = by_word.view(np.int32).T[_PRIOR]  # the prior is kept by slot, so this is free
    vocab_size = len(by_word)
    bitmap_size = 2 * ((vocab_size + 63) >> 6)
    recent = growth.shape[1] - SEGMENT
    order = scales.shape[1]
    size = commonest.shape[1]
    width = shared + own.shape[1]
    kinds = FEATURES if recent else PRIOR_FEATURES
    pitch = features.shape[1] // kinds
    listed = columns[shared:]
    probs = pointer(by_slot)
    stride = by_slot.shape[1]
    by_column = probs + SPARE
    first_other = SPARE + width + 1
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
            near_scale, far_scale = _advance(
                tokens, at, offset, growth, work, latest, earlier, is_repeat
            )
            matched, ones, twos = _match(
                tokens, at, offset, growth, work, earlier, is_repeat, candidates
            )
            summary[row, summary.shape[1] - 2] = np.log(np.float32(1 + ones)) / 2
            summary[row, summary.shape[1] - 1] = np.log(np.float32(1 + twos))

        count = matched
        for k in range(matched):
            is_proposed[candidates[k]] = 1
        for k in range(size):
            word = commonest[folds[row], k]
            count = _propose(word, True, candidates, count, is_proposed)
        for level in range(order - 1, 0, -1):
            entry = row * order + level
            first, followers, shares = _shares_of(precomputed, computed, lists, entry)
            scale = scales[row, level]
            number = _index_of(index_numbers, lists, entry)
            if number >= 0:
                for j in range(likely_starts[number], likely_starts[number + 1], 2):
                    is_wanted = shares[likely[np.uintp(j)]] * scale > np.float32(MIN_CANDIDATE)
                    word = likely[np.uintp(j + 1)]
                    count = _propose(word, is_wanted, candidates, count, is_proposed)
                continue
            for j in range(0, followers, LANES):
                found = _lanes_above(load(shares + j, followers - j) * splat(scale), MIN_CANDIDATE)
                while found:
                    word = symbols[np.uintp(first + j + trailing_zeros(found))]
                    count = _propose(word, True, candidates, count, is_proposed)
                    found &= found - 1

        wanted = count
        if own.shape[1] > size:  # the target needs a slot too, but is no candidate
            candidates[count] = tokens[at]
            wanted += 1
        free = first_other
        for k in range(wanted):
            word = columns[np.uintp(free - SPARE)] = candidates[k]
            prefetch(unigrams, folds[row] * vocab_size + word)
            is_proposed[word] = 0
            is_new = slots[word] == 0
            slots[word] += free * is_new
            free += is_new
        for j in range(0, free, LANES):
            store(probs + j, LANES, splat(0.0))
        for level in range(order - 1, 0, -1):
            entry = row * order + level
            first, followers, shares = _shares_of(precomputed, computed, lists, entry)
            scale = scales[row, level]
            number = _index_of(index_numbers, lists, entry)
            if number >= 0:
                start = number * bitmap_size
                _add_indexed(bitmaps, start, shares, scale, columns, free - SPARE, by_column)
                continue
            for k in range(followers):  # spread over the spare slots, no sum waits for the last
                slot = max(np.intp(slots[symbols[np.uintp(first + k)]]), k & (SPARE - 1))
                probs[slot] += scale * shares[k]

        for k in range(count):
            word = candidates[k]
            cached = _CACHE_BLEND * (work[_ONE, word] + work[_TWO, word]) if k < matched else 0
            scores[0, k] = probs[slots[word]] + backoff * unigram[word] + cached
        _choose(pointer(scores), candidates, count, listed, size)
        listed[size] = candidates[wanted - 1]
        for k in range(own.shape[1]):
            own[row, k] = listed[k]
            by_column[shared + k] = probs[slots[listed[k]]]
        for k in range(first_other - SPARE, free - SPARE):
            slots[columns[np.uintp(k)]] = 0

        following = min(row + 1, len(positions) - 1) * order
        for entry in range(following + 1, following + order):
            index = index_numbers, bitmaps, likely, likely_starts
            _prefetch_followers(symbols, precomputed, lists, entry, index, bitmap_size)

        # From row to row, few of the shared tokens' values change.
        kept = shared if offset and folds[row] == folds[row - 1] else 0
        for k in range(kept, width):
            word = columns[np.uintp(k)]
            by_column[_UNIGRAM * stride + k] = unigram[word]
            if recent:
                _copy_counts(word, SPARE + k, work, by_slot)
        if recent:
            for word in (tokens[at - 1], tokens[max(0, at - recent - 1)]):
                _copy_counts(word, slots[word], work, by_slot)
            for k in range(matched):
                _copy_counts(candidates[k], slots[candidates[k]], work, by_slot)
        for j in range(kept - kept % LANES, width, LANES):
            u = load(by_column + (_UNIGRAM * stride + j), LANES)
            store(by_column + (_LOG_UNIGRAM * stride + j), LANES, _log(u))

        out = pointer(features) + row * features.shape[1]
        for j in range(0, width, LANES):
            for k in range(kinds):
                prefetch(features, (row + 1) * features.shape[1] + k * pitch + j)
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
            _copy_counts(candidates[k], slots[candidates[k]], work, by_slot)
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
    earlier: IntsOut,
    is_repeat: BytesOut,
    latest: IntsOut,
    followers: TokensOut,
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
            near_scale, far_scale = _advance(
                tokens, at, offset, growth, work, latest, earlier, is_repeat
            )
            matched, _, _ = _match(tokens, at, offset, growth, work, earlier, is_repeat, followers)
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
                prefetch(features, at + features.shape[1])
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
                prefetch(features, ((i + 1) * d_gates.shape[1] + k) * pitch + j)
                sums += load(feature + j, left) * load(pointer(d_logits) + (i * width + j), left)
            d_gates[i, k] = total(sums)
