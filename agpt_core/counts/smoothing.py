"""Smoothed n-gram probabilities: interpolated modified Kneser-Ney, and Laplace.

Prediction starts from the uniform distribution and takes
p = share(context + token) + backoff(context)·p for ever longer contexts, so both smoothings are
only a choice of shares and backoffs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from agpt_core.base.arrays import (
    Doubles,
    DoublesOut,
    Floats,
    Ints,
    Longs,
    LongsOut,
    Tokens,
    Windows,
)
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.counts.ngrams import Level, Tree, TreeBuilder, child, list_levels
from agpt_core.kernels.jit import kernel
from agpt_core.nn.parameters import checked_tensor


def discounts(tallies: Sequence[int]) -> Doubles:
    """Chen and Goodman's, for counts of 0, 1, 2 and more, from how many counts are 1 to 4."""
    n1, n2, n3, n4 = tallies
    if n1 and n2 and n3:
        y = n1 / (n1 + 2 * n2)
        found = [1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3]
        if all(0 < discount <= count for count, discount in enumerate(found, 1)):
            return np.array([0, *found])
    return np.array([0, 0.5, 1, 1.5])


@dataclass(frozen=True)
class Smoothed:
    tree: Tree
    shares: Floats
    """Of each gram."""
    backoffs: Floats
    """Of each gram below the top order."""
    order: int
    vocab_size: int

    @classmethod
    def fit(
        cls, tokens: Tokens, order: int, vocab_size: int, workspace: Workspace, *, laplace: bool
    ) -> "Smoothed":
        builder = TreeBuilder()
        shares = [np.zeros(1, np.float32)]
        backoffs = []
        for level, counts in _with_counts(list_levels(tokens, order, workspace)):
            if not laplace:
                share, backoff = _kneser_ney(level, counts)
            elif level.size == order:
                share, backoff = _add_one(level, vocab_size)
            else:
                share = np.zeros(len(counts))
                backoff = np.ones(level.contexts)
            builder.add(level)
            shares.append(share.astype(np.float32))
            backoffs.append(backoff.astype(np.float32))
        tables = builder.tree(), np.concatenate(shares), np.concatenate(backoffs)
        return cls(*tables, order, vocab_size)

    @classmethod
    def load(cls, tensors: Arrays, order: int, vocab_size: int) -> "Smoothed":
        tree = Tree.load(tensors, vocab_size)
        shares = checked_tensor(tensors, "shares", tree.symbols.shape, np.float32)
        backoffs = checked_tensor(tensors, "backoffs", (len(tree.children) - 1,), np.float32)
        return cls(tree, shares, backoffs, order, vocab_size)

    def tensors(self) -> Arrays:
        return {**self.tree.tensors(), "shares": self.shares, "backoffs": self.backoffs}

    def probabilities(self, windows: Windows, last: int, wanted: Windows) -> Doubles:
        """Of the [batch × last, n] `wanted` tokens, after each window's `last` final positions."""
        out = np.full(wanted.shape, 1 / self.vocab_size)
        tables = self.tree.children, self.tree.symbols, self.shares, self.backoffs
        contexts = np.empty(self.order, np.int64)
        _predict(*tables, np.ascontiguousarray(windows), last, wanted, contexts, out.reshape(-1))
        return out


def _with_counts(levels: Iterator[Level]) -> Iterator[tuple[Level, Ints]]:
    """Below the top order, a gram counts the distinct tokens that come before it."""
    level = next(levels)
    for longer in levels:
        yield level, np.bincount(longer.suffixes, minlength=longer.contexts).astype(np.int32)
        level = longer
    yield level, level.occurrences


def _kneser_ney(level: Level, counts: Ints) -> tuple[Doubles, Doubles]:
    tallies = [int(np.count_nonzero(counts == count)) for count in range(1, 5)]
    taken = discounts(tallies)[np.minimum(counts, 3)]
    totals = np.bincount(level.parents, counts, level.contexts)
    divisors = np.maximum(totals, 1)
    backoffs = np.where(totals > 0, np.bincount(level.parents, taken, level.contexts) / divisors, 1)
    return (counts - taken) / divisors[level.parents], backoffs


def _add_one(level: Level, vocab_size: int) -> tuple[Doubles, Doubles]:
    totals = np.bincount(level.parents, level.occurrences, level.contexts) + vocab_size
    return level.occurrences / totals[level.parents], vocab_size / totals


@kernel
def _predict(
    children: Longs,
    symbols: Tokens,
    shares: Floats,
    backoffs: Floats,
    windows: Windows,
    last: int,
    wanted: Windows,
    contexts: LongsOut,
    out: DoublesOut,
) -> None:
    """`contexts[k]` is the gram of the last k tokens, or -1."""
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
                    for column in range(wanted.shape[1]):
                        gram = child(children, symbols, context, wanted[row, column])
                        share = shares[gram] if gram >= 0 else 0
                        cell = row * wanted.shape[1] + column
                        out[cell] = out[cell] * backoffs[context] + share
            row += 1
