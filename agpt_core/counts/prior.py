"""The n-gram prior: a cross-fitted Kneser-Ney distribution of the next token.

A position of the text that was counted gets the counts of the other nine folds, and any other
position gets them all. So the prior is as unsure in training as it will be on new text.

A gram keeps its whole count, and how much of that each fold would take away. An occurrence goes
with every fold that it touches, so no token of a fold has a say in that fold's counts, not even as
context. Most grams lie in one fold, so this takes a fraction of the room that ten tables would.

Most of their time would go to waiting on memory. So they find the contexts of many rows first,
and ask for each row's counts a few rows before they are needed.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import (
    TOKEN,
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
    Words,
)
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace, digest
from agpt_core.counts.ngrams import Level, Tree, TreeBuilder, child, list_levels
from agpt_core.counts.smoothing import discounts
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import Pointer, load, maximum, pointer, splat, sqrt, store
from agpt_core.nn.batch import Batch
from agpt_core.nn.parameters import checked_tensor
from agpt_core.trie.prefetch import prefetch

FOLDS = 10
WHOLE = FOLDS
"""Stands for the fold of a position outside the counted text. Nothing is left out for it."""

FoldSets = Annotated[NDArray[np.uint16], Layout("uint16")]
"""Sets of folds, with a bit for each."""
FoldSetsOut = Annotated[NDArray[np.uint16], Layout("uint16", writable=True)]

_SIZES = np.bitwise_count(np.arange(1 << FOLDS))
_TALLIED = 6  # counts from 0 to 4, and all the higher ones


class Tally(NamedTuple):
    counts: Ints
    folds: FoldSets
    """The folds that would take something from each count."""
    inside: Ints
    """What they would take: gram by gram, and within a gram fold by fold."""


@routine
def fold_of(position: int, counted: int) -> int:
    """`counted` is how many of this text's first tokens the counts came from."""
    return position * FOLDS // counted if position < counted else WHOLE


@routine
def size_of(folds: int | np.int64) -> int:
    return _SIZES[np.uintp(folds)]


def folds_touched(length: int, size: int) -> FoldSets:
    """By the gram of `size` tokens that starts at each position of a text."""
    edges = -(-np.arange(FOLDS + 1) * length // FOLDS)
    own = np.repeat((1 << np.arange(FOLDS)).astype(np.uint16), np.diff(edges))
    of_last = own[size - 1 :]
    return of_last * np.uint16(2) - own[: len(of_last)]


def folds_needed(places: Ints, touched: FoldSets, grams: int) -> FoldSets:
    """The folds without which each gram would not occur at all."""
    needed = np.full(grams, (1 << FOLDS) - 1, np.uint16)
    _intersect(places, touched, needed)
    return needed


def tally(owners: Ints, needed: FoldSets, grams: int) -> Tally:
    """Count items by the gram that owns them. An item goes if any fold that it needs goes."""
    counts = np.zeros(grams, np.int32)
    folds = np.zeros(grams, np.uint16)
    _count(owners, needed, counts, folds)
    firsts = first_amounts(folds)
    inside = np.zeros(firsts[-1], np.int32)
    _count_inside(owners, needed, folds, firsts, inside)
    return Tally(counts, folds, inside)


def first_amounts(folds: FoldSets) -> Longs:
    """Where each gram's part of `inside` starts, and where the last one ends."""
    firsts = np.zeros(len(folds) + 1, np.int64)
    np.cumsum(np.bitwise_count(folds), dtype=np.int64, out=firsts[1:])
    return firsts


def fold_discounts(level: Tally) -> Floats:
    """[fold, count]: one level's discounts without each fold, and then with none left out."""
    changes = np.zeros((FOLDS + 1, _TALLIED), np.int64)
    _tally_changes(*level, changes.reshape(-1))
    whole = np.bincount(np.minimum(level.counts, _TALLIED - 1), minlength=_TALLIED)
    return np.array([discounts(row[1:5].tolist()) for row in whole + changes], np.float32)


@kernel
def _intersect(places: Ints, touched: FoldSets, needed: FoldSetsOut) -> None:
    for at in range(len(places)):
        needed[places[at]] &= touched[at]


@kernel
def _count(owners: Ints, needed: FoldSets, counts: IntsOut, folds: FoldSetsOut) -> None:
    for item in range(len(owners)):
        counts[owners[item]] += 1
        folds[owners[item]] |= needed[item]


@kernel
def _count_inside(
    owners: Ints, needed: FoldSets, folds: FoldSets, firsts: Longs, inside: IntsOut
) -> None:
    for item in range(len(owners)):
        gram = owners[item]
        left = np.int64(needed[item])
        while left:
            lowest = left & -left
            inside[firsts[gram] + size_of(folds[gram] & (lowest - 1))] += 1
            left -= lowest


@kernel
def _tally_changes(counts: Ints, folds: FoldSets, inside: Ints, changes: LongsOut) -> None:
    """[fold, count]: how many more grams have that count once the fold is left out."""
    amount = 0
    for gram in range(len(counts)):
        left = np.int64(folds[gram])
        while left:
            lowest = left & -left
            row = size_of(lowest - 1) * _TALLIED
            changes[row + min(counts[gram], _TALLIED - 1)] -= 1
            changes[row + min(counts[gram] - inside[amount], _TALLIED - 1)] += 1
            amount += 1
            left -= lowest


_LEAST = 1e-30  # keeps a logarithm finite, and products clear of denormals
_EVIDENCE_SCALE = np.float32(1 / 5)
_AHEAD = 4


@kernel
def find_contexts(
    children: Longs, symbols: Tokens, tokens: Tokens, starts: Longs, length: int, found: LongsOut
) -> None:
    """[size, row]: the gram of the `size` tokens up to each token of some windows, or -1."""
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
                soon = max(0, found[shorter + min(row + 2 * _AHEAD, rows - 1)])
                prefetch(symbols, children[soon])
                context = child(children, symbols, before, tokens[start + offset])
                prefetch(children, max(0, context))
                found[shorter + rows + row] = context
                before = found[shorter + row]


@routine
def _smooth(
    counts: Ints,
    folds: FoldSets,
    inside: Ints,
    amount: int,
    grams: range,
    fold: int,
    discounts: Pointer,
    kept: Pointer,
) -> tuple[int, float]:
    """Write each gram's count without `fold`, less its discount.

    The grams' amounts start at `inside[amount]`. Returns the counts' sum, and the discounts'.
    """
    total = 0
    taken = 0.0
    own = 1 << fold
    for gram in grams:
        count = counts[np.uintp(gram)]
        holders = folds[np.uintp(gram)]
        if holders & own:
            count = max(0, count - inside[np.uintp(amount + size_of(holders & (own - 1)))])
        amount += size_of(holders)
        discount = discounts[min(count, 3)]
        kept[gram - grams.start] = np.float32(count) - discount
        total += count
        taken += discount
    return total, taken


@kernel
def smooth_ahead(
    children: Longs,
    counts: Ints,
    folds: FoldSets,
    firsts: Longs,
    inside: Ints,
    discounts: Matrix,
    kept: MatrixOut,
    totals: MatrixOut,
    taken: MatrixOut,
) -> None:
    """For every fold, what `mix` would work out for the first contexts: a column each."""
    for fold in range(len(kept)):
        size = 0
        level_stop = 1
        for context in range(totals.shape[1]):
            if context == level_stop:
                size += 1
                level_stop = children[level_stop]
            grams = range(children[context], children[context + 1])
            own = pointer(discounts) + (fold * discounts.shape[1] + 4 * size)
            out = pointer(kept) + (fold * kept.shape[1] + grams.start)
            sums = _smooth(counts, folds, inside, firsts[context], grams, fold, own, out)
            totals[fold, context] = sums[0]
            taken[fold, context] = sums[1]


@routine
def _evidence(total: float) -> float:
    return np.log(np.float32(1 + total)) * _EVIDENCE_SCALE


@routine
def _finish(p: Floats, weight: float, lowest: Pointer, roots: Pointer) -> None:
    """roots = √(p + weight·lowest), and p = 0"""
    for j in range(0, len(p), LANES):
        left = len(p) - j
        mixed = load(pointer(p) + j, left) + splat(weight) * load(lowest + j, left)
        store(roots + j, left, sqrt(maximum(mixed, splat(_LEAST))))
        store(pointer(p) + j, left, splat(0.0))


@kernel
def mix(
    children: Longs,
    symbols: Tokens,
    counts: Ints,
    folds: FoldSets,
    firsts: Longs,
    inside: Ints,
    discounts: Matrix,
    ready_kept: Matrix,
    ready_totals: Matrix,
    ready_taken: Matrix,
    unigrams: Matrix,
    contexts: Longs,
    positions: Longs,
    counted: int,
    spare: FloatsOut,
    p: FloatsOut,
    roots: MatrixOut,
    evidence: MatrixOut,
) -> None:
    """From the longest context down, each hands what it discounted to the next shorter one.

    The `ready` tables are `smooth_ahead`'s. `p` starts and ends as zeros.
    """
    rows = len(positions)
    ready = ready_totals.shape[1]
    for row in range(rows):
        fold = fold_of(positions[row], counted)
        weight = 1.0
        for size in range(len(contexts) // rows - 1, 0, -1):
            level = size * rows
            later = contexts[level + min(row + 2 * _AHEAD, rows - 1)]
            if later >= ready:
                prefetch(firsts, later)
                prefetch(symbols, children[later])
                prefetch(counts, children[later])
                prefetch(folds, children[later])
            soon = contexts[level + min(row + _AHEAD, rows - 1)]
            if soon >= ready:
                prefetch(inside, firsts[soon])
            elif soon >= 0:
                prefetch(ready_kept, fold * ready_kept.shape[1] + children[soon])
                prefetch(ready_totals, fold * ready + soon)
                prefetch(ready_taken, fold * ready + soon)
            context = contexts[level + row]
            evidence[row, size] = 0
            if context < 0:
                continue
            grams = range(children[context], children[context + 1])
            if context < ready:
                kept = pointer(ready_kept) + (fold * ready_kept.shape[1] + grams.start)
                total = ready_totals[fold, context]
                taken = ready_taken[fold, context]
            else:
                kept = pointer(spare)
                own = pointer(discounts) + (fold * discounts.shape[1] + 4 * size)
                total, taken = _smooth(
                    counts, folds, inside, firsts[context], grams, fold, own, kept
                )
            if total:
                scale = np.float32(weight / total)
                for gram in grams:
                    p[np.uintp(symbols[np.uintp(gram)])] += scale * kept[gram - grams.start]
                weight = max(weight * taken / total, _LEAST)
                evidence[row, size] = _evidence(total)
        evidence[row, 0] = _evidence(ready_totals[fold, 0])
        lowest = pointer(unigrams) + fold * len(p)
        _finish(p, weight, lowest, pointer(roots) + row * len(p))


# The shortest contexts are few, and have most of a position's followers. So this many grams are
# smoothed ahead for every fold: all the bigrams, as far as they lie between the two.
_FEWEST_READY = 1 << 16
_MOST_READY = 1 << 21


class Prior:
    """Made from `count_prior`'s tensors or a checkpoint's, which it checks for its kernel."""

    def __init__(self, tensors: Arrays, order: int, vocab_size: int) -> None:
        self.order = order
        self.vocab_size = vocab_size
        self.tree = Tree.load(tensors, vocab_size)
        grams = self.tree.symbols.shape
        self.counts = checked_tensor(tensors, "counts", grams, np.int32)
        self.folds = checked_tensor(tensors, "folds", grams, np.uint16)
        firsts = first_amounts(self.folds)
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
        self._ready = self._smooth_ahead()
        self._unigrams = self._lowest_order()

    def _check(self) -> None:
        children = self.tree.children
        contexts = 1
        for _ in range(self.order - 1):
            contexts = children[min(contexts, len(children) - 1)]
        taken = self.discounts[..., 1:]
        sound = (
            contexts == len(children) - 1
            and np.diff(children).max() <= self.vocab_size
            and self.folds.max() < 1 << FOLDS
            and self.counts.min() >= 0
            and self.inside.min(initial=0) >= 0
            and self.text_length[0] >= 0
            and not self.discounts[..., 0].any()
            and ((taken > 0) & (taken <= (1, 2, 3))).all()
        )
        if not sound:
            raise InputError("Its prior's counts are impossible.")

    def _smooth_ahead(self) -> tuple[Matrix, Matrix, Matrix]:
        children = self.tree.children
        bigrams = children[min(children[1], len(children) - 1)]
        wanted = np.clip(bigrams, _FEWEST_READY, _MOST_READY)
        contexts = np.searchsorted(children, wanted, "right") - 1
        kept = np.zeros((FOLDS + 1, children[contexts]), np.float32)
        totals, taken = np.zeros((2, FOLDS + 1, contexts), np.float32)
        smooth_ahead(children, *self._tables, kept, totals, taken)
        return kept, totals, taken

    def _lowest_order(self) -> Matrix:
        """For each fold, the distribution after the empty context."""
        kept, totals, taken = self._ready
        grams = slice(1, self.tree.children[1])
        odds = np.repeat(taken[:, :1] / self.vocab_size, self.vocab_size, axis=1)
        odds[:, self.tree.symbols[grams]] += kept[:, grams]
        odds[totals[:, 0] == 0] = 1
        return odds / odds.sum(axis=1, keepdims=True)

    def tensors(self) -> Arrays:
        own = ("counts", "folds", "inside", "discounts", "text_length", "text_sha256", "passages")
        return {**self.tree.tensors(), **{name: getattr(self, name) for name in own}}

    def counted_in(self, tokens: Tokens) -> int:
        """The length of the counted text, if `tokens` begins with it, and otherwise 0."""
        length = int(self.text_length[0])
        is_same = length <= len(tokens) and digest(tokens[:length]) == self.text_sha256.data.hex()
        return length if is_same else 0

    def predict(self, batch: Batch, positions: Longs, roots: Matrix, evidence: Matrix) -> None:
        """Fill a row for each of the `positions` that `batch` predicts.

        `roots` gets √p. The first `order` columns of `evidence` get log(1 + the context's total
        count) / 5, from the shortest context up. The text's `trained` is its `counted_in`.
        """
        children = self.tree.children
        symbols = self.tree.symbols
        contexts = np.empty(self.order * len(roots), np.int64)
        find_contexts(children, symbols, batch.text.tokens, batch.starts, batch.length, contexts)
        spare = np.empty(self.vocab_size, np.float32)
        p = np.zeros(self.vocab_size, np.float32)
        mix(
            children,
            symbols,
            *self._tables,
            *self._ready,
            self._unigrams,
            contexts,
            positions,
            batch.text.trained,
            spare,
            p,
            roots,
            evidence,
        )


_PASSAGE = 64
_TOLERATED_OVERLAP = 0.01  # unrelated texts share some passages, as a text's own folds do
_TOKENS = int(np.iinfo(TOKEN).max) + 1


def count_prior(
    tokens: Tokens, order: int, vocab_size: int, workspace: Workspace, earlier: Prior | None = None
) -> Prior:
    """The prior for training on `tokens`.

    It keeps the counts of `earlier`, unless that has counted some of this text already. Those
    could not be left out fold by fold, and would tell the model its answers.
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
    levels = list_levels(tokens, order, workspace)
    merged = _merged(levels, earlier) if earlier else _alone(levels)
    builder = TreeBuilder()
    tallies = []
    for level, known in merged:
        builder.add(level)
        touched = folds_touched(len(tokens), level.size)
        if level.size > 1:
            # Below the top order, a gram counts the distinct tokens that come before it.
            needed = folds_needed(level.places, touched, len(known))
            needed[known > 0] = 0
            tallies.append(tally(level.suffixes, needed, level.contexts))
        if level.size == order:
            top = tally(level.places, touched, len(known))
            tallies.append(top._replace(counts=top.counts + known))
    discounts = np.stack([fold_discounts(level) for level in tallies], axis=1)
    empty_gram = Tally(np.zeros(1, np.int32), np.zeros(1, np.uint16), np.zeros(0, np.int32))
    columns = map(np.concatenate, zip(empty_gram, *tallies, strict=True))
    passages = _passage_codes(tokens, _PASSAGE)
    return {
        **builder.tree().tensors(),
        **dict(zip(Tally._fields, columns, strict=True)),
        "discounts": discounts,
        "text_length": np.array([len(tokens)], np.int64),
        "text_sha256": np.frombuffer(bytes.fromhex(digest(tokens)), np.uint8),
        "passages": np.union1d(passages, earlier.passages if earlier else passages),
    }


def _alone(levels: Iterator[Level]) -> Iterator[tuple[Level, Ints]]:
    for level in levels:
        yield level, np.zeros(len(level.symbols), np.int32)


def _merged(levels: Iterator[Level], earlier: Prior) -> Iterator[tuple[Level, Ints]]:
    """Each level with the earlier grams among its own, and their counts, which are 1 at least.

    A gram's code is its parent's index and its last token, so sorted codes are a level's order.
    """
    children = earlier.tree.children
    old_parents = range(1)
    # These three describe the level below, and start as the empty gram's.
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


def _passage_codes(tokens: Tokens, stride: int) -> Words:
    """A hash of the passage that starts at every `stride`-th position."""
    if len(tokens) < _PASSAGE:
        return np.zeros(0, np.uint64)
    passages = np.lib.stride_tricks.sliding_window_view(tokens, _PASSAGE)[::stride]
    powers = np.cumprod(np.full(_PASSAGE, 0x9E3779B97F4A7C15, np.uint64))
    return np.einsum("pt,t->p", passages, powers)


def _overlap(tokens: Tokens, passages: Words) -> float:
    """Roughly the share of `tokens` that lies in the text that `passages` tile."""
    if not len(passages):
        return 0.0
    # A long text is sampled. An odd stride meets the tiles as often at any offset.
    stride = len(tokens) // 1_000_000 | 1
    codes = _passage_codes(tokens, stride)
    nearest = passages[np.searchsorted(passages, codes) % len(passages)]
    return len(np.unique(codes[nearest == codes])) * stride * _PASSAGE / len(tokens)
