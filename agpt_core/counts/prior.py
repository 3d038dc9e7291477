"""The n-gram prior (`model.prior`): a cross-fitted Kneser-Ney distribution of the next token.

The training text is cut into ten folds. A position in one gets the counts of the other nine, and
any other position gets them all. So the prior is as uncertain in training as on new text.

Each n-gram stores its total count, and how much of it each fold accounts for. An occurrence belongs
to every fold that it touches, so no token of a fold affects that fold's counts, even as context.
Most n-grams lie in one fold, so this is far smaller than ten tables.

`Prior` holds the tables, and `count_prior` makes them. The prediction kernels at the end are bound
by memory latency, so they find the contexts of all rows first and prefetch a few rows ahead.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import (
    TOKEN,
    Doubles,
    DoublesOut,
    Floats,
    FloatsOut,
    Ints,
    IntsOut,
    Layout,
    Longs,
    LongsOut,
    Matrix,
    MatrixOut,
    Tokens,
    UInt64s,
)
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace, digest
from agpt_core.counts.ngrams import (
    Level,
    NgramTree,
    NgramTreeBuilder,
    child,
    kneser_ney_discounts,
    list_levels,
)
from agpt_core.kernels.counts import popcount
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import Pointer, load, maximum, pointer, prefetch, splat, sqrt, store
from agpt_core.nn.batch import Batch
from agpt_core.nn.parameters import checked_tensor

FOLDS = 10
_NO_FOLD = FOLDS
"""The fold of a position outside the counted text, for which nothing is held out."""

_FoldSets = Annotated[NDArray[np.uint16], Layout("uint16")]
"""Bit masks, with one bit for each fold."""
_FoldSetsOut = Annotated[NDArray[np.uint16], Layout("uint16", writable=True)]

_COUNT_BINS = 6  # counts from 0 to 4, and all the higher ones


_MIN_PROB = 1e-30  # keeps a logarithm finite, and products clear of denormals
_EVIDENCE_SCALE = np.float32(1 / 5)
_PREFETCH_ROWS = 4
# A few contexts have most of a position's followers, so their discounted counts are precomputed for
# every fold. They are the first ones, with as many n-grams as there are bigrams, and the widest of
# the others. Each kind has at most _MAX_PRECOMPUTED n-grams.
_MIN_PRECOMPUTED = 1 << 16
_MAX_PRECOMPUTED = 1 << 21
_MIN_WIDE = 32  # followers
_MIN_INDEXED = 256  # fewer followers are quicker to go through than to look words up in
_PASSAGE = 64
_TOLERATED_OVERLAP = 0.01  # unrelated texts share some passages, as a text's own folds do
_TOKENS = int(np.iinfo(TOKEN).max) + 1


class SparsePrior(NamedTuple):
    """The prior of some rows: scales[row, 0]·unigrams[folds[row]], and a term for each context.

    A context adds scales[row, size]·its discounted count to each of its followers.
    """

    symbols: Tokens
    """Each n-gram's last token."""
    precomputed: Floats
    computed: Floats
    lists: Longs
    """[rows, order, 4], flat: a context's first n-gram, their number, where their discounted
    counts start (i for `precomputed[i]`, and −1 − i for `computed[i]`), and its number
    among the precomputed contexts, or -1."""
    scales: Matrix
    folds: Longs
    unigrams: Matrix


class _Precomputed(NamedTuple):
    """`_discount` of the first contexts and then of the wide ones, for every fold."""

    discounted: Matrix
    """[folds + 1, their n-grams]"""
    totals: Matrix
    """[folds + 1, first contexts]"""
    backoff_mass: Matrix
    wide: Longs
    """Sorted."""
    wide_starts: Longs
    """Their columns of `discounted`."""
    wide_sums: Doubles
    """[wide, folds + 1, 2], flat: the total and the backoff mass."""


class FollowerIndex(NamedTuple):
    """Finds a few of a context's many followers, without going through them all."""

    numbers: Ints
    """[precomputed contexts]: each one's number among those that are indexed, or -1."""
    bitmaps: Longs
    """[indexed, blocks of 64 tokens, 2], flat: a bit for each follower, and how many lie before."""
    likely: Tokens
    """[n, 2], flat: the place and the token of each follower that is likely in some fold."""
    likely_starts: Longs


class Prior:
    """The tables of `count_prior` or of a checkpoint, validated since kernels check no bounds."""

    def __init__(self, tensors: Arrays, order: int, vocab_size: int) -> None:
        self.order = order
        self.vocab_size = vocab_size
        self.tree = NgramTree.load(tensors, vocab_size)
        ngrams = self.tree.symbols.shape
        self.counts = checked_tensor(tensors, "counts", ngrams, np.int32)
        self.folds = checked_tensor(tensors, "folds", ngrams, np.uint16)
        firsts = _inside_offsets(self.folds)
        self.inside = checked_tensor(tensors, "inside", (int(firsts[-1]),), np.int32)
        self.discounts = checked_tensor(tensors, "discounts", (FOLDS + 1, order, 4), np.float32)
        self.text_length = checked_tensor(tensors, "text_length", (1,), np.int64)
        self.text_sha256 = checked_tensor(tensors, "text_sha256", (32,), np.uint8)
        self.passages = checked_tensor(tensors, "passages", (-1,), np.uint64)
        """Sorted hashes of the passages that tile all the counted text."""
        self._check()
        by_context = firsts[self.tree.children]
        by_fold = self.discounts.reshape(FOLDS + 1, -1)
        self._tables = self.counts, self.folds, by_context, self.inside, by_fold
        self._precomputed = self._precompute()
        self.unigrams = self._lowest_order()

    def _check(self) -> None:
        children = self.tree.children
        contexts = 1
        for _ in range(self.order - 1):
            contexts = children[min(contexts, len(children) - 1)]
        discounts = self.discounts[..., 1:]
        is_valid = (
            contexts == len(children) - 1
            and np.diff(children).max() <= self.vocab_size
            and self.folds.max() < 1 << FOLDS
            and self.counts.min() >= 0
            and self.inside.min(initial=0) >= 0
            and self.text_length[0] >= 0
            and not self.discounts[..., 0].any()
            and ((discounts > 0) & (discounts <= (1, 2, 3))).all()
        )
        if not is_valid:
            raise InputError("Its prior's counts are impossible.")

    def _precompute(self) -> _Precomputed:
        children = self.tree.children
        bigrams = children[min(children[1], len(children) - 1)]
        wanted = np.clip(bigrams, _MIN_PRECOMPUTED, _MAX_PRECOMPUTED)
        first = np.searchsorted(children, wanted, "right") - 1
        wide = first + np.flatnonzero(np.diff(children[first:]) >= _MIN_WIDE)
        wide = wide[np.argsort(children[wide] - children[wide + 1], kind="stable")]
        wide = wide[np.cumsum(children[wide + 1] - children[wide]) <= _MAX_PRECOMPUTED]
        contexts = np.concatenate((np.arange(first), np.sort(wide)))
        starts = np.cumsum(np.append(1, children[contexts + 1] - children[contexts]))
        discounted = np.zeros((FOLDS + 1, starts[-1]), np.float32)
        sums = np.zeros((len(contexts), FOLDS + 1, 2))
        _precompute(children, *self._tables, contexts, starts, discounted, sums.reshape(-1))
        totals, backoff_mass = np.ascontiguousarray(sums[:first].T, np.float32)
        of_wide = contexts[first:], starts[first:], sums[first:].flatten()
        return _Precomputed(discounted, totals, backoff_mass, *of_wide)

    def _lowest_order(self) -> Matrix:
        """[folds + 1, vocabulary]: the unigram distribution, interpolated with the uniform one."""
        discounted, totals, backoff_mass, *_ = self._precomputed
        ngrams = slice(1, self.tree.children[1])
        probs = np.repeat(backoff_mass[:, :1] / self.vocab_size, self.vocab_size, axis=1)
        probs[:, self.tree.symbols[ngrams]] += discounted[:, ngrams]
        probs[totals[:, 0] == 0] = 1
        return probs / probs.sum(axis=1, keepdims=True)

    def tensors(self) -> Arrays:
        own = ("counts", "folds", "inside", "discounts", "text_length", "text_sha256", "passages")
        return {**self.tree.tensors(), **{name: getattr(self, name) for name in own}}

    def counted_in(self, tokens: Tokens) -> int:
        """The length of the counted text, if `tokens` begins with it, and otherwise 0."""
        length = int(self.text_length[0])
        is_same = length <= len(tokens) and digest(tokens[:length]) == self.text_sha256.data.hex()
        return length if is_same else 0

    def predict(self, batch: Batch, positions: Longs, sqrt_probs: Matrix, evidence: Matrix) -> None:
        """Fill one row for each of the `positions` that `batch` predicts.

        `sqrt_probs`, [rows, vocabulary], gets √p. The first `order` columns of `evidence` get log(1
        + the context's total count) / 5, from the shortest context up. `batch.text.trained` must be
        the text's `counted_in`.
        """
        children = self.tree.children
        symbols = self.tree.symbols
        contexts = self.find_contexts(batch)
        scratch = np.empty(self.vocab_size, np.float32)
        probs = np.zeros(self.vocab_size, np.float32)
        tables = children, symbols, *self._tables, *self._precomputed
        _interpolate(
            *tables,
            self.unigrams,
            contexts,
            positions,
            batch.text.trained,
            scratch,
            probs,
            sqrt_probs,
            evidence,
        )

    def predict_sparse(
        self, contexts: Longs, positions: Longs, counted: int, summary: Matrix
    ) -> SparsePrior:
        """As `predict`, with no work for each token of the vocabulary.

        `summary` gets a 1, and then each context's evidence and backoff weight, shortest first.
        """
        children = self.tree.children
        precomputed, totals, *_ = self._precomputed
        rows = len(positions)
        found = SparsePrior(
            self.tree.symbols,
            precomputed.reshape(-1),
            np.empty(_count_followers(children, contexts, totals.shape[1]), np.float32),
            np.empty(4 * rows * self.order, np.int64),
            np.empty((rows, self.order), np.float32),
            np.empty(rows, np.int64),
            self.unigrams,
        )
        tables = children, found.symbols, *self._tables, *self._precomputed
        outputs = found.computed, found.lists, found.scales, found.folds, summary
        _list_followers(*tables, contexts, positions, counted, *outputs)
        return found

    def index_followers(self, min_prob: float) -> FollowerIndex:
        """A follower is likely if its context may add `min_prob` to its probability."""
        discounted, totals, _, wide, wide_starts, wide_sums = self._precomputed
        children = self.tree.children
        contexts = np.concatenate((np.arange(totals.shape[1]), wide))
        columns = np.concatenate((children[: totals.shape[1]], wide_starts))
        totals = np.hstack((totals, wide_sums[::2].reshape(-1, FOLDS + 1).T))
        indexed = np.flatnonzero(children[contexts + 1] - children[contexts] >= _MIN_INDEXED)
        numbers = np.full(len(contexts), -1, np.int32)
        numbers[indexed] = np.arange(len(indexed))
        bitmaps = np.zeros((len(indexed), -(-self.vocab_size // 64), 2), np.int64)
        likely = [np.zeros(0, TOKEN)]
        for at, bitmap in zip(indexed, bitmaps, strict=True):
            followers = self.tree.symbols[children[contexts[at]] : children[contexts[at] + 1]]
            is_follower = np.zeros(64 * len(bitmap), bool)
            is_follower[followers] = True
            bitmap[:, 0] = np.packbits(is_follower, bitorder="little").view("<i8")
            bitmap[1:, 1] = is_follower.reshape(-1, 64).sum(1).cumsum()[:-1]
            least = 0.999 * min_prob * totals[:, at, None]  # with room for rounding
            is_likely = discounted[:, columns[at] : columns[at + 1]] > least
            places = np.flatnonzero(is_likely.any(0)).astype(TOKEN)
            likely.append(np.column_stack((places, followers[places])).reshape(-1))
        starts = np.cumsum([len(part) for part in likely])
        return FollowerIndex(numbers, bitmaps.reshape(-1), np.concatenate(likely), starts)

    def find_contexts(self, batch: Batch) -> Longs:
        """[order, rows], flat: the n-gram of each size that ends at each input token, or -1."""
        contexts = np.empty(self.order * len(batch) * batch.length, np.int64)
        tree = self.tree
        tokens = batch.text.tokens
        _find_contexts(tree.children, tree.symbols, tokens, batch.starts, batch.length, contexts)
        if batch.histories is not None:
            contexts[(np.arange(self.order)[:, None] > batch.readable().ravel()).ravel()] = -1
        return contexts


def count_prior(
    tokens: Tokens, order: int, vocab_size: int, workspace: Workspace, earlier: Prior | None = None
) -> Prior:
    """Count the prior for training on `tokens`.

    It adds to the counts of `earlier`, unless those overlap this text: they could not be held out
    by fold, and would leak the targets.
    """
    if earlier and earlier.counted_in(tokens) == len(tokens):
        return earlier
    if earlier and _overlap(tokens, earlier.passages) > _TOLERATED_OVERLAP:
        earlier = None
    inputs = {
        "tokens": digest(tokens),
        "order": order,
        "earlier": earlier and [digest(tensor) for tensor in earlier.tensors().values()],
    }
    tensors = workspace.cached(
        "prior", inputs, lambda: _count_text(tokens, order, workspace, earlier)
    )
    return Prior(tensors, order, vocab_size)


def _count_text(tokens: Tokens, order: int, workspace: Workspace, earlier: Prior | None) -> Arrays:
    builder, orders = _count_orders(tokens, order, workspace, earlier)
    tree = builder.tree()
    del builder
    discounts = np.stack([_fold_discounts(level) for level in orders], axis=1)
    empty_ngram = _FoldCounts(np.zeros(1, np.int32), np.zeros(1, np.uint16), np.zeros(0, np.int32))
    columns = map(np.concatenate, zip(empty_ngram, *orders, strict=True))
    passages = _passage_hashes(tokens, _PASSAGE)
    return {
        **tree.tensors(),
        **dict(zip(_FoldCounts._fields, columns, strict=True)),
        "discounts": discounts,
        "text_length": np.array([len(tokens)], np.int64),
        "text_sha256": np.frombuffer(bytes.fromhex(digest(tokens)), np.uint8),
        "passages": np.union1d(passages, earlier.passages if earlier else passages),
    }


def _count_orders(
    tokens: Tokens, order: int, workspace: Workspace, earlier: Prior | None
) -> tuple[NgramTreeBuilder, list["_FoldCounts"]]:
    """Its working arrays are as large as the tables, and are freed before those are joined."""
    levels = list_levels(tokens, order, workspace)
    merged = _merge_with_earlier(levels, earlier) if earlier else _without_earlier(levels)
    builder = NgramTreeBuilder()
    orders = []
    for level, known in merged:
        builder.add(level)
        touched = _folds_touched(len(tokens), level.size)
        if level.size > 1:
            # Below the top order, Kneser-Ney uses continuation counts: distinct preceding tokens.
            needed = _folds_needed(level.places, touched, len(known))
            needed[known > 0] = 0
            orders.append(_count_by_fold(level.suffixes, needed, level.contexts))
        if level.size == order:
            top = _count_by_fold(level.places, touched, len(known))
            orders.append(top._replace(counts=top.counts + known))
    return builder, orders


def _without_earlier(levels: Iterator[Level]) -> Iterator[tuple[Level, Ints]]:
    for level in levels:
        yield level, np.zeros(len(level.symbols), np.int32)


def _merge_with_earlier(levels: Iterator[Level], earlier: Prior) -> Iterator[tuple[Level, Ints]]:
    """Each level merged with the earlier n-grams, and their earlier counts (at least 1).

    An n-gram's code is its parent's index and its last token, so sorted codes are a level's order.
    """
    children = earlier.tree.children
    old_parents = range(1)
    # These three describe the level below, and start as the empty n-gram's.
    old_index = new_index = np.zeros(1, np.int64)
    below = np.zeros(1, np.int64)
    suffixes = np.zeros(1, np.int64)
    for level in levels:
        edges = children[old_parents.start : old_parents.stop + 1]
        old = slice(edges[0], edges[-1])
        old_codes = _codes(np.repeat(old_index, np.diff(edges)), earlier.tree.symbols[old])
        new_codes = _codes(new_index[level.parents], level.symbols)
        codes = np.sort(np.concatenate((old_codes, new_codes)), kind="stable")
        codes = codes[np.diff(codes, prepend=-1) > 0]
        old_index = np.searchsorted(codes, old_codes)
        new_index = np.searchsorted(codes, new_codes)
        parents = codes // _TOKENS
        symbols = (codes % _TOKENS).astype(TOKEN)
        if level.size == 1:
            suffixes = parents
        else:
            suffixes = np.searchsorted(below, _codes(suffixes[parents], symbols))
        occurrences = np.zeros(len(codes), np.int32)
        occurrences[new_index] = level.occurrences
        known = np.zeros(len(codes), np.int32)
        known[old_index] = np.maximum(earlier.counts[old], 1)
        both = replace(
            level,
            contexts=len(below),
            parents=parents.astype(np.int32),
            suffixes=suffixes.astype(np.int32),
            symbols=symbols,
            occurrences=occurrences,
            places=new_index.astype(np.int32)[level.places],
        )
        yield both, known
        below = codes
        old_parents = range(old.start, old.stop)


def _codes(parents: Longs, symbols: Tokens) -> Longs:
    return parents * _TOKENS + symbols


def _passage_hashes(tokens: Tokens, stride: int) -> UInt64s:
    """A hash of the passage that starts at every `stride`-th position."""
    if len(tokens) < _PASSAGE:
        return np.zeros(0, np.uint64)
    passages = np.lib.stride_tricks.sliding_window_view(tokens, _PASSAGE)[::stride]
    powers = np.cumprod(np.full(_PASSAGE, 0x9E3779B97F4A7C15, np.uint64))
    return np.einsum("pt,t->p", passages, powers)


def _overlap(tokens: Tokens, passages: UInt64s) -> float:
    """Roughly the share of `tokens` that lies in the text that `passages` tile."""
    if not len(passages):
        return 0.0
    # A long text is sampled. An odd stride meets the tiles as often at any offset.
    stride = len(tokens) // 1_000_000 | 1
    codes = _passage_hashes(tokens, stride)
    nearest = passages[np.searchsorted(passages, codes) % len(passages)]
    return len(np.unique(codes[nearest == codes])) * stride * _PASSAGE / len(tokens)


# Counts by fold.


class _FoldCounts(NamedTuple):
    counts: Ints
    folds: _FoldSets
    """[n-grams]: the folds whose removal would lower the count."""
    inside: Ints
    """By how much: n-gram by n-gram, and within one fold by fold."""


def _folds_touched(length: int, size: int) -> _FoldSets:
    """[positions]: the folds that the n-gram of `size` tokens at each position touches."""
    edges = -(-np.arange(FOLDS + 1) * length // FOLDS)
    own = np.repeat((1 << np.arange(FOLDS)).astype(np.uint16), np.diff(edges))
    of_last = own[size - 1 :]
    return of_last * np.uint16(2) - own[: len(of_last)]


def _folds_needed(places: Ints, touched: _FoldSets, ngrams: int) -> _FoldSets:
    """[n-grams]: the folds that every occurrence of each n-gram touches."""
    needed = np.full(ngrams, (1 << FOLDS) - 1, np.uint16)
    _intersect(places, touched, needed)
    return needed


def _count_by_fold(owners: Ints, needed: _FoldSets, ngrams: int) -> _FoldCounts:
    """Count items by their n-gram, `owners`. Holding out any `needed` fold removes an item."""
    counts = np.zeros(ngrams, np.int32)
    folds = np.zeros(ngrams, np.uint16)
    _count(owners, needed, counts, folds)
    firsts = _inside_offsets(folds)
    inside = np.zeros(firsts[-1], np.int32)
    _count_inside(owners, needed, folds, firsts, inside)
    return _FoldCounts(counts, folds, inside)


def _inside_offsets(folds: _FoldSets) -> Longs:
    """Where each n-gram's part of `inside` starts, and where the last one ends."""
    firsts = np.zeros(len(folds) + 1, np.int64)
    np.cumsum(np.bitwise_count(folds), dtype=np.int64, out=firsts[1:])
    return firsts


def _fold_discounts(level: _FoldCounts) -> Floats:
    """[folds + 1, 4]: one order's discounts with each fold held out, and then with none."""
    changes = np.zeros((FOLDS + 1, _COUNT_BINS), np.int64)
    _count_of_counts_changes(*level, changes.reshape(-1))
    whole = np.bincount(np.minimum(level.counts, _COUNT_BINS - 1), minlength=_COUNT_BINS)
    return np.array(
        [kneser_ney_discounts(row[1:5].tolist()) for row in whole + changes], np.float32
    )


@kernel
def _intersect(places: Ints, touched: _FoldSets, needed: _FoldSetsOut) -> None:
    for at in range(len(places)):
        needed[places[at]] &= touched[at]


@kernel
def _count(owners: Ints, needed: _FoldSets, counts: IntsOut, folds: _FoldSetsOut) -> None:
    for item in range(len(owners)):
        counts[owners[item]] += 1
        folds[owners[item]] |= needed[item]


@kernel
def _count_inside(
    owners: Ints, needed: _FoldSets, folds: _FoldSets, firsts: Longs, inside: IntsOut
) -> None:
    for item in range(len(owners)):
        ngram = owners[item]
        left = np.int64(needed[item])
        while left:
            lowest = left & -left
            inside[firsts[ngram] + popcount(folds[ngram] & (lowest - 1))] += 1
            left -= lowest


@kernel
def _count_of_counts_changes(
    counts: Ints, folds: _FoldSets, inside: Ints, changes: LongsOut
) -> None:
    """[folds, count]: how the number of n-grams with that count changes without the fold."""
    inside_at = 0
    for ngram in range(len(counts)):
        left = np.int64(folds[ngram])
        while left:
            lowest = left & -left
            row = popcount(lowest - 1) * _COUNT_BINS
            changes[row + min(counts[ngram], _COUNT_BINS - 1)] -= 1
            changes[row + min(counts[ngram] - inside[inside_at], _COUNT_BINS - 1)] += 1
            inside_at += 1
            left -= lowest


# Prediction.


@routine
def _fold_of(position: int, counted: int) -> int:
    """`counted` is how many of this text's first tokens the counts came from."""
    return position * FOLDS // counted if position < counted else _NO_FOLD


@kernel
def _find_contexts(
    children: Longs, symbols: Tokens, tokens: Tokens, starts: Longs, length: int, found: LongsOut
) -> None:
    """[order, rows]: the n-gram of each size that ends at each token of the windows, or -1."""
    rows = len(starts) * length
    for row in range(rows):
        found[row] = 0
    for size in range(1, len(found) // rows):
        shorter = (size - 1) * rows
        for window in range(len(starts)):
            start = starts[window]
            before = 0 if start >= size - 1 else -1
            for at in range(max(0, start - size + 1), start):
                before = child(children, symbols, before, tokens[at])
            for offset in range(length):
                row = window * length + offset
                soon = max(0, found[shorter + min(row + 2 * _PREFETCH_ROWS, rows - 1)])
                prefetch(symbols, children[soon])
                context = child(children, symbols, before, tokens[start + offset])
                prefetch(children, max(0, context))
                found[shorter + rows + row] = context
                before = found[shorter + row]


@routine
def _discount(
    counts: Ints,
    folds: _FoldSets,
    inside: Ints,
    inside_at: int,
    ngrams: range,
    fold: int,
    discounts: Pointer,
    discounted: Pointer,
) -> tuple[int, float]:
    """Write max(count − D, 0) for each n-gram, with `fold` held out.

    The n-grams' entries start at `inside[inside_at]`. Returns the sum of the counts and the sum of
    the discounts, whose ratio is the backoff weight.
    """
    total = 0
    backoff_mass = 0.0
    own = 1 << fold
    for ngram in ngrams:
        count = counts[np.uintp(ngram)]
        ngram_folds = folds[np.uintp(ngram)]
        if ngram_folds & own:
            count = max(0, count - inside[np.uintp(inside_at + popcount(ngram_folds & (own - 1)))])
        inside_at += popcount(ngram_folds)
        discount = discounts[min(count, 3)]
        discounted[ngram - ngrams.start] = np.float32(count) - discount
        total += count
        backoff_mass += discount
    return total, backoff_mass


@kernel
def _precompute(
    children: Longs,
    counts: Ints,
    folds: _FoldSets,
    firsts: Longs,
    inside: Ints,
    discounts: Matrix,
    contexts: Longs,
    starts: Longs,
    discounted: MatrixOut,
    sums: DoublesOut,
) -> None:
    """`_discount` of the sorted `contexts`, for every fold. `sums` is [contexts, folds + 1, 2]."""
    size = 0
    level_stop = 1
    for k in range(len(contexts)):
        context = contexts[k]
        while context >= level_stop:
            size += 1
            level_stop = children[level_stop]
        ngrams = range(children[context], children[context + 1])
        for fold in range(FOLDS + 1):
            own = pointer(discounts) + (fold * discounts.shape[1] + 4 * size)
            out = pointer(discounted) + (fold * discounted.shape[1] + starts[k])
            at = 2 * (k * (FOLDS + 1) + fold)
            found = _discount(counts, folds, inside, firsts[context], ngrams, fold, own, out)
            sums[at], sums[at + 1] = found


@routine
def _find_wide(wide: Longs, context: int) -> int:
    """Its index in `wide`, or -1."""
    low = 0
    left = len(wide)
    while left > 1:
        half = left >> 1
        low += half if wide[np.uintp(low + half)] <= context else 0
        left -= half
    return low if left and wide[low] == context else -1


@routine
def _evidence(total: float) -> float:
    return np.log(np.float32(1 + total)) * _EVIDENCE_SCALE


@routine
def _finish(probs: Floats, weight: float, lowest: Pointer, sqrt_probs: Pointer) -> None:
    """sqrt_probs = √(probs + weight·lowest), and probs = 0"""
    for j in range(0, len(probs), LANES):
        left = len(probs) - j
        mixed = load(pointer(probs) + j, left) + splat(weight) * load(lowest + j, left)
        store(sqrt_probs + j, left, sqrt(maximum(mixed, splat(_MIN_PROB))))
        store(pointer(probs) + j, left, splat(0.0))


@routine
def _followers(
    children: Longs,
    symbols: Tokens,
    tables: tuple[Ints, _FoldSets, Longs, Ints, Matrix],
    pre_tables: tuple[Matrix, Matrix, Matrix, Longs, Longs, Doubles],
    contexts: Longs,
    rows: int,
    row: int,
    size: int,
    fold: int,
    scratch: Pointer,
) -> tuple[int, int, Pointer, float, float, int]:
    """The row's context of `size` tokens: its first n-gram, how many, and `_discount` of them.

    The discounted counts are in `scratch`, unless they were precomputed. The last value is the
    context's number among those that were, or -1.
    """
    counts, folds, firsts, inside, discounts = tables
    pre_discounted, pre_totals, pre_backoff_mass, wide, wide_starts, wide_sums = pre_tables
    precomputed = pre_totals.shape[1]
    level = size * rows
    later = contexts[level + min(row + 2 * _PREFETCH_ROWS, rows - 1)]
    if later >= precomputed:
        prefetch(firsts, later)
        prefetch(symbols, children[later])
        prefetch(counts, children[later])
        prefetch(folds, children[later])
    soon = contexts[level + min(row + _PREFETCH_ROWS, rows - 1)]
    if soon >= precomputed:
        prefetch(inside, firsts[soon])
    elif soon >= 0:
        prefetch(pre_discounted, fold * pre_discounted.shape[1] + children[soon])
        prefetch(pre_totals, fold * precomputed + soon)
        prefetch(pre_backoff_mass, fold * precomputed + soon)
    context = contexts[level + row]
    if context < 0:
        return 0, 0, scratch, 0.0, 0.0, -1
    ngrams = range(children[context], children[context + 1])
    count = ngrams.stop - ngrams.start
    k = _find_wide(wide, context) if context >= precomputed and count >= _MIN_WIDE else -1
    of_fold = pointer(pre_discounted) + fold * pre_discounted.shape[1]
    if context < precomputed:
        number = context
        discounted = of_fold + ngrams.start
        total = pre_totals[fold, context]
        backoff_mass = pre_backoff_mass[fold, context]
    elif k >= 0:
        number = precomputed + k
        discounted = of_fold + wide_starts[k]
        total = wide_sums[2 * (k * (FOLDS + 1) + fold)]
        backoff_mass = wide_sums[2 * (k * (FOLDS + 1) + fold) + 1]
    else:
        number = -1
        discounted = scratch
        own = pointer(discounts) + (fold * discounts.shape[1] + 4 * size)
        total, backoff_mass = _discount(
            counts, folds, inside, firsts[context], ngrams, fold, own, discounted
        )
    return ngrams.start, count, discounted, total, backoff_mass, number


@kernel
def _interpolate(
    children: Longs,
    symbols: Tokens,
    counts: Ints,
    folds: _FoldSets,
    firsts: Longs,
    inside: Ints,
    discounts: Matrix,
    pre_discounted: Matrix,
    pre_totals: Matrix,
    pre_backoff_mass: Matrix,
    wide: Longs,
    wide_starts: Longs,
    wide_sums: Doubles,
    unigrams: Matrix,
    contexts: Longs,
    positions: Longs,
    counted: int,
    scratch: FloatsOut,
    probs: FloatsOut,
    sqrt_probs: MatrixOut,
    evidence: MatrixOut,
) -> None:
    """Interpolated Kneser-Ney, from the longest context down, each scaled by the backoffs above.

    The `pre_` tables are from `_precompute`. `probs` starts and ends as zeros.
    """
    rows = len(positions)
    for row in range(rows):
        fold = _fold_of(positions[row], counted)
        weight = 1.0
        for size in range(len(contexts) // rows - 1, 0, -1):
            first, count, discounted, total, backoff_mass, _ = _followers(
                children,
                symbols,
                (counts, folds, firsts, inside, discounts),
                (pre_discounted, pre_totals, pre_backoff_mass, wide, wide_starts, wide_sums),
                contexts,
                rows,
                row,
                size,
                fold,
                pointer(scratch),
            )
            evidence[row, size] = 0
            if total:
                scale = np.float32(weight / total)
                for k in range(count):
                    probs[np.uintp(symbols[np.uintp(first + k)])] += scale * discounted[k]
                weight = max(weight * backoff_mass / total, _MIN_PROB)
                evidence[row, size] = _evidence(total)
        evidence[row, 0] = _evidence(pre_totals[fold, 0])
        lowest = pointer(unigrams) + fold * len(probs)
        _finish(probs, weight, lowest, pointer(sqrt_probs) + row * len(probs))


@kernel
def _count_followers(children: Longs, contexts: Longs, first: int) -> int:
    """Of those `contexts` that are numbered `first` or higher."""
    count = 0
    for context in contexts:
        if context >= first:
            count += children[context + 1] - children[context]
    return count


@kernel
def _list_followers(
    children: Longs,
    symbols: Tokens,
    counts: Ints,
    folds: _FoldSets,
    firsts: Longs,
    inside: Ints,
    discounts: Matrix,
    pre_discounted: Matrix,
    pre_totals: Matrix,
    pre_backoff_mass: Matrix,
    wide: Longs,
    wide_starts: Longs,
    wide_sums: Doubles,
    contexts: Longs,
    positions: Longs,
    counted: int,
    computed: FloatsOut,
    lists: LongsOut,
    scales: MatrixOut,
    row_folds: LongsOut,
    summary: MatrixOut,
) -> None:
    """As `_interpolate`, but it leaves the terms unsummed, as the fields of `SparsePrior`."""
    rows, order = scales.shape
    filled = 0
    for row in range(rows):
        fold = row_folds[row] = _fold_of(positions[row], counted)
        weight = 1.0
        for size in range(order - 1, 0, -1):
            first, count, _, total, backoff_mass, number = _followers(
                children,
                symbols,
                (counts, folds, firsts, inside, discounts),
                (pre_discounted, pre_totals, pre_backoff_mass, wide, wide_starts, wide_sums),
                contexts,
                rows,
                row,
                size,
                fold,
                pointer(computed) + filled,
            )
            entry = 4 * (row * order + size)
            lists[entry] = first
            lists[entry + 1] = count
            lists[entry + 3] = number
            if number >= 0:
                k = number - pre_totals.shape[1]
                column = first if k < 0 else wide_starts[k]
                lists[entry + 2] = fold * pre_discounted.shape[1] + column
            else:
                lists[entry + 2] = -1 - filled
                filled += count
            backoff = backoff_mass / total if total else 1.0
            scales[row, size] = weight / total if total else 0.0
            weight = max(weight * backoff, _MIN_PROB)
            summary[row, 2 * size - 1] = _evidence(total)
            summary[row, 2 * size] = backoff
        scales[row, 0] = weight
        summary[row, 0] = 1
