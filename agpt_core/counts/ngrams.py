"""N-gram tables: counting, look-up and smoothing.

`list_levels` reads the distinct n-grams off the text's trie, one order at a time. `NgramTree`
stores them as a sorted-array trie, as in KenLM (Heafield, 2011), with the empty n-gram at 0. An
n-gram's children add one token to it, so a context's followers are contiguous.

`SmoothedNgrams` is the interpolated estimate (Chen and Goodman, 1998), applied from the uniform
distribution up through ever longer contexts h:

    p(w | h) = discounted_probs(h w) + backoffs(h) · p(w | h without its first token)

Modified Kneser-Ney and Laplace smoothing differ only in those two tables.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from agpt_core.base.arrays import (
    TOKEN,
    Bytes,
    Doubles,
    DoublesOut,
    Floats,
    Ints,
    IntsOut,
    Longs,
    LongsOut,
    Tokens,
    Windows,
)
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.kernels.jit import kernel, routine
from agpt_core.nn.parameters import checked_tensor
from agpt_core.trie.radix import build_trie
from agpt_core.trie.sort_builder import sort_subtree  # noqa: F401 (compiles with this module)


@dataclass(frozen=True)
class Level:
    """The distinct n-grams of one order, sorted. Each is identified by its index in the level."""

    size: int
    contexts: int
    """How many (n − 1)-grams there are."""
    parents: Ints
    """Each n-gram's context: itself without its last token."""
    suffixes: Ints
    """Each n-gram without its first token."""
    symbols: Tokens
    """Each n-gram's last token."""
    occurrences: Ints
    places: Ints
    """The n-gram that starts at each position of the text."""


def list_levels(tokens: Tokens, order: int, workspace: Workspace) -> Iterator[Level]:
    """The n-grams of each size from 1 to `order`."""
    trie = build_trie(tokens, max(1, order - 1), Workspace(workspace.threads))
    shorter = np.zeros(len(tokens) + 1, np.int32)
    contexts = 1
    for size in range(1, order + 1):
        places = np.zeros(max(0, len(tokens) - size + 1), np.int32)
        firsts = np.empty(len(places), np.int32)
        occurrences = np.empty(len(places), np.int32)
        found = _number_ngrams(trie.starts, trie.shared, size, places, firsts, occurrences)
        firsts = firsts[:found]
        yield Level(
            size,
            contexts,
            parents=shorter[firsts],
            suffixes=shorter[firsts + 1],
            symbols=tokens[firsts + size - 1],
            occurrences=occurrences[:found].copy(),
            places=places,
        )
        shorter = places
        contexts = found
        workspace.progress(size / order)


@kernel
def _number_ngrams(
    starts: Ints, shared: Bytes, size: int, places: IntsOut, firsts: IntsOut, occurrences: IntsOut
) -> int:
    """Give each position its n-gram's index, and each n-gram a position and a count.

    Returns the number of distinct n-grams.
    """
    found = 0
    for rank in range(len(starts)):
        start = starts[rank]
        if start < len(places):
            if shared[rank] < size:
                firsts[found] = start
                occurrences[found] = 0
                found += 1
            places[start] = found - 1
            occurrences[found - 1] += 1
    return found


@dataclass(frozen=True)
class NgramTree:
    children: Longs
    """The children of n-gram g are the n-grams from `children[g]` to `children[g + 1]`."""
    symbols: Tokens
    """Each n-gram's last token."""

    def tensors(self) -> Arrays:
        return {"children": self.children, "symbols": self.symbols}

    @classmethod
    def load(cls, tensors: Arrays, vocab_size: int) -> "NgramTree":
        children = checked_tensor(tensors, "children", (-1,), np.int64)
        symbols = checked_tensor(tensors, "symbols", (-1,), TOKEN)
        in_order = len(children) > 1 and children[0] == 1 and (children[1:] >= children[:-1]).all()
        if not in_order or children[-1] != len(symbols) or symbols.max() >= vocab_size:
            raise InputError("Its n-gram tree has an index outside the tree.")
        return cls(children, symbols)


class NgramTreeBuilder:
    def __init__(self) -> None:
        self._fanouts = [np.ones(1, np.int32)]  # the first child comes after the empty n-gram
        self._symbols = [np.zeros(1, TOKEN)]

    def add(self, level: Level) -> None:
        fanouts = np.bincount(level.parents, minlength=level.contexts)
        self._fanouts.append(fanouts.astype(np.int32))
        self._symbols.append(level.symbols)

    def tree(self) -> NgramTree:
        children = np.cumsum(np.concatenate(self._fanouts), dtype=np.int64)
        return NgramTree(children, np.concatenate(self._symbols))


_SIMD_TOKENS = 32
_INT = ir.IntType(32)
_TOKENS = ir.VectorType(ir.IntType(16), _SIMD_TOKENS)
_FIRST_LANE = ir.VectorType(_INT, _SIMD_TOKENS)([0] * _SIMD_TOKENS)
_ZERO_IS_ALLOWED = ir.IntType(1)(0)


@intrinsic
def _first_match(_: Any, tokens: Any, start: Any, token: Any) -> Any:
    """The offset of a token within `tokens[start:][:_SIMD_TOKENS]`, or else `_SIMD_TOKENS`.

    All of those tokens must exist.
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        data = context.make_array(tokens)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), _TOKENS.as_pointer())
        one = builder.insert_element(_TOKENS(ir.Undefined), args[2], _INT(0))
        repeated = builder.shuffle_vector(one, one, _FIRST_LANE)
        equal = builder.icmp_unsigned("==", builder.load(address, align=2), repeated)
        offset = builder.cttz(builder.bitcast(equal, ir.IntType(_SIMD_TOKENS)), _ZERO_IS_ALLOWED)
        return builder.zext(offset, ir.IntType(64))

    return types.intp(tokens, types.intp, types.uint16), generate


@routine
def child(children: Longs, symbols: Tokens, ngram: int, symbol: int) -> int:
    """The n-gram that adds `symbol` to `ngram`, or -1."""
    if not 0 <= ngram < len(children) - 1:
        return -1
    low = children[ngram]
    left = children[ngram + 1] - low
    while left > _SIMD_TOKENS:
        half = left >> 1
        low += half if symbols[np.uintp(low + half)] <= symbol else 0
        left -= half
    offset = 0
    if low + _SIMD_TOKENS <= len(symbols):
        offset = _first_match(symbols, low, symbol)
    else:
        while offset < left and symbols[low + offset] != symbol:
            offset += 1
    return low + offset if offset < left else -1


def kneser_ney_discounts(count_of_counts: Sequence[int]) -> Doubles:
    """Modified Kneser-Ney discounts [0, D1, D2, D3+] (Chen and Goodman, 1998).

    With n_k the number of n-grams that occur k times, for k from 1 to 4, and Y = n1 / (n1 + 2·n2):
    D_k = k − (k + 1)·Y·n_(k+1) / n_k. Where the counts are too few for that, D_k = k / 2.
    """
    n1, n2, n3, n4 = count_of_counts
    if n1 and n2 and n3:
        y = n1 / (n1 + 2 * n2)
        found = [1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3]
        if all(0 < discount <= count for count, discount in enumerate(found, 1)):
            return np.array([0, *found])
    return np.array([0, 0.5, 1, 1.5])


@dataclass(frozen=True)
class SmoothedNgrams:
    """A smoothed n-gram distribution. The module's docstring has its equation."""

    tree: NgramTree
    discounted_probs: Floats
    """[n-grams]: max(count − D, 0) / the context's total. Stored as `shares`."""
    backoffs: Floats
    """[contexts]: the interpolation weight γ of the next lower order."""
    order: int
    vocab_size: int

    @classmethod
    def fit(
        cls, tokens: Tokens, order: int, vocab_size: int, workspace: Workspace, *, laplace: bool
    ) -> "SmoothedNgrams":
        builder = NgramTreeBuilder()
        discounted_probs = [np.zeros(1, np.float32)]
        backoffs = []
        for level, counts in _with_continuation_counts(list_levels(tokens, order, workspace)):
            if not laplace:
                prob, backoff = _kneser_ney(level, counts)
            elif level.size == order:
                prob, backoff = _laplace(level, vocab_size)
            else:
                prob = np.zeros(len(counts))
                backoff = np.ones(level.contexts)
            builder.add(level)
            discounted_probs.append(prob.astype(np.float32))
            backoffs.append(backoff.astype(np.float32))
        tables = builder.tree(), np.concatenate(discounted_probs), np.concatenate(backoffs)
        return cls(*tables, order, vocab_size)

    @classmethod
    def load(cls, tensors: Arrays, order: int, vocab_size: int) -> "SmoothedNgrams":
        tree = NgramTree.load(tensors, vocab_size)
        discounted_probs = checked_tensor(tensors, "shares", tree.symbols.shape, np.float32)
        backoffs = checked_tensor(tensors, "backoffs", (len(tree.children) - 1,), np.float32)
        return cls(tree, discounted_probs, backoffs, order, vocab_size)

    def tensors(self) -> Arrays:
        return {**self.tree.tensors(), "shares": self.discounted_probs, "backoffs": self.backoffs}

    def probabilities(self, windows: Windows, last: int, candidates: Windows) -> Doubles:
        """[batch × last, n]: p of the `candidates`, after each window's `last` final positions."""
        out = np.full(candidates.shape, 1 / self.vocab_size)
        tables = self.tree.children, self.tree.symbols, self.discounted_probs, self.backoffs
        contexts = np.empty(self.order, np.int64)
        _predict(
            *tables, np.ascontiguousarray(windows), last, candidates, contexts, out.reshape(-1)
        )
        return out


def _with_continuation_counts(levels: Iterator[Level]) -> Iterator[tuple[Level, Ints]]:
    """Each level with Kneser-Ney's counts: below the top order, the distinct preceding tokens."""
    level = next(levels)
    for longer in levels:
        yield level, np.bincount(longer.suffixes, minlength=longer.contexts).astype(np.int32)
        level = longer
    yield level, level.occurrences


def _kneser_ney(level: Level, counts: Ints) -> tuple[Doubles, Doubles]:
    count_of_counts = [int(np.count_nonzero(counts == count)) for count in range(1, 5)]
    discounts = kneser_ney_discounts(count_of_counts)[np.minimum(counts, 3)]
    totals = np.bincount(level.parents, counts, level.contexts)
    divisors = np.maximum(totals, 1)
    backoffs = np.where(
        totals > 0, np.bincount(level.parents, discounts, level.contexts) / divisors, 1
    )
    return (counts - discounts) / divisors[level.parents], backoffs


def _laplace(level: Level, vocab_size: int) -> tuple[Doubles, Doubles]:
    totals = np.bincount(level.parents, level.occurrences, level.contexts) + vocab_size
    return level.occurrences / totals[level.parents], vocab_size / totals


@kernel
def _predict(
    children: Longs,
    symbols: Tokens,
    discounted_probs: Floats,
    backoffs: Floats,
    windows: Windows,
    last: int,
    candidates: Windows,
    contexts: LongsOut,
    out: DoublesOut,
) -> None:
    """`contexts[k]` is the n-gram of the last k tokens, or -1."""
    length = windows.shape[1]
    row = 0
    for window in range(len(windows)):
        for size in range(len(contexts)):
            contexts[size] = -1 if size else 0
        for at in range(max(0, length - last - len(contexts)), length):
            for size in range(len(contexts) - 1, 0, -1):
                contexts[size] = child(children, symbols, contexts[size - 1], windows[window, at])
            if at < length - last:
                continue
            for context in contexts:
                if 0 <= context < len(backoffs):
                    for column in range(candidates.shape[1]):
                        ngram = child(children, symbols, context, candidates[row, column])
                        prob = discounted_probs[ngram] if ngram >= 0 else 0
                        cell = row * candidates.shape[1] + column
                        out[cell] = out[cell] * backoffs[context] + prob
            row += 1
