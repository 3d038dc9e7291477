"""N-gram models: interpolated modified Kneser-Ney, and Laplace.

All grams live in one tree, level by level and sorted, with the root at 0. Prediction starts from
the uniform distribution and takes p = share(context + token) + backoff(context)·p for ever longer
contexts, so both smoothings are only a choice of shares and backoffs.
"""

import numpy as np
from numpy.typing import NDArray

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
    TokensOut,
    Windows,
)
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.kernels.jit import kernel, routine
from agpt_core.models.base import CountModel
from agpt_core.models.kinds import NgramOptions
from agpt_core.nn.parameters import checked_tensor
from agpt_core.trie.radix import build_trie
from agpt_core.trie.sort_builder import sort_subtree  # noqa: F401 (compiles with this module)


def discounts(counts: Ints) -> Doubles:
    """Chen and Goodman's, for counts of 0, 1, 2 and more."""
    n1, n2, n3, n4 = (int(np.count_nonzero(counts == count)) for count in range(1, 5))
    if n1 and n2 and n3:
        y = n1 / (n1 + 2 * n2)
        found = [1 - 2 * y * n2 / n1, 2 - 3 * y * n3 / n2, 3 - 4 * y * n4 / n3]
        if all(0 < discount <= count for count, discount in enumerate(found, 1)):
            return np.array([0, *found])
    return np.array([0, 0.5, 1, 1.5])


class Ngram(CountModel):
    def __init__(self, options: NgramOptions, vocab_size: int) -> None:
        super().__init__(options, vocab_size)
        self.order, self.smoothing = options.order, options.smoothing
        # Scoring gives a token half a window of context at least, which must hold a whole gram.
        self.context = max(options.seq_len, 2 * options.order)

    def fit(self, tokens: Tokens, workspace: Workspace) -> None:
        trie = build_trie(tokens, max(1, self.order - 1), Workspace(workspace.threads))
        symbols, shares, backoffs, fanouts = [np.zeros(1, TOKEN)], [np.zeros(1, np.float32)], [], []
        ids = np.zeros(len(tokens) + 1, np.int32)

        def close_level(size: int, parent: Ints, counts: Ints) -> None:
            share, backoff = self._weights(size, parent, counts, len(shares[-1]))
            fanouts.append(np.bincount(parent, minlength=len(backoff)).astype(np.int32))
            shares.append(share.astype(np.float32))
            backoffs.append(backoff.astype(np.float32))

        shorter_parent = np.empty(0, np.int32)
        for size in range(1, self.order + 1):
            parent, suffix, counts = (np.empty(len(tokens), np.int32) for _ in range(3))
            symbol, shorter, ids = np.empty(len(tokens), TOKEN), ids, np.zeros_like(ids)
            found = _list_grams(
                tokens, trie.starts, trie.shared, size, shorter, ids, parent, suffix, symbol, counts
            )
            if size > 1:  # below the top order, a gram counts the symbols that come before it
                before = np.bincount(suffix[:found], minlength=len(shorter_parent)).astype(np.int32)
                close_level(size - 1, shorter_parent, before)
            shorter_parent = parent[:found]
            symbols.append(symbol[:found].copy())
            workspace.progress(size / self.order)
        close_level(self.order, shorter_parent, counts[:found])
        self.symbols, self.shares = np.concatenate(symbols), np.concatenate(shares)
        self.backoffs = np.concatenate(backoffs)
        self.children = np.cumsum(np.concatenate(([1], *fanouts)))

    def _weights(
        self, size: int, parent: Ints, counts: Ints, contexts: int
    ) -> tuple[Doubles, Doubles]:
        totals = np.bincount(parent, counts, contexts)
        if self.smoothing == "laplace":
            if size < self.order:
                return np.zeros(len(counts)), np.ones(contexts)
            totals = totals + self.vocab_size
            return counts / totals[parent], self.vocab_size / totals
        taken = discounts(counts)[np.minimum(counts, 3)]
        divisors = np.maximum(totals, 1)
        backoff = np.where(totals > 0, np.bincount(parent, taken, contexts) / divisors, 1)
        return (counts - taken) / divisors[parent], backoff

    def _predict(self, windows: Windows, last: int, wanted: NDArray[np.uint16]) -> Doubles:
        """The probability of each token in [batch × last, n] `wanted`."""
        out = np.full(wanted.shape, 1 / self.vocab_size)
        tree = self.children, self.symbols, self.shares, self.backoffs
        contexts = np.empty(self.order, np.int64)
        _predict(*tree, np.ascontiguousarray(windows), last, wanted, contexts, out.reshape(-1))
        return out

    def logits(self, windows: Windows, last: int) -> NDArray[np.float32]:
        wanted = np.tile(np.arange(self.vocab_size, dtype=TOKEN), (len(windows) * last, 1))
        logits = np.log(self._predict(windows, last, wanted), dtype=np.float64).astype(np.float32)
        return logits.reshape(len(windows), last, -1)

    def nll(self, windows: Windows, last: int, symbols: int) -> NDArray[np.float64]:
        wanted = np.tile(
            np.arange(symbols - 1, self.vocab_size, dtype=TOKEN), (len(windows) * last, 1)
        )
        wanted[:, 0] = windows[:, -last:].reshape(-1)
        odds = self._predict(windows[:, :-1], last, wanted)
        return (np.log1p(-odds[:, 1:].sum(axis=1)) - np.log(odds[:, 0])).reshape(-1, last)

    def tensors(self) -> Arrays:
        return {name: getattr(self, name) for name in ("children", "symbols", "shares", "backoffs")}

    def load(self, tensors: Arrays) -> None:
        self.symbols = checked_tensor(tensors, "symbols", (-1,), TOKEN)
        self.shares = checked_tensor(tensors, "shares", self.symbols.shape, np.float32)
        self.backoffs = checked_tensor(tensors, "backoffs", (-1,), np.float32)
        self.children = checked_tensor(tensors, "children", (len(self.backoffs) + 1,), np.int64)
        if self.children.min() < 0 or self.children.max() > len(self.symbols):
            raise InputError("Its tree of n-grams points outside itself.")


@kernel
def _list_grams(
    tokens: Tokens,
    starts: Ints,
    shared: Bytes,
    size: int,
    shorter: Ints,
    ids: IntsOut,
    parent: IntsOut,
    suffix: IntsOut,
    symbol: TokensOut,
    counts: IntsOut,
) -> int:
    """The distinct grams of one size, sorted. `ids` and `shorter` number the gram at each place."""
    found = 0
    for rank in range(len(starts)):
        start = starts[rank]
        if start + size <= len(tokens):
            if shared[rank] < size:
                parent[found], suffix[found] = shorter[start], shorter[start + 1]
                symbol[found], counts[found] = tokens[start + size - 1], 0
                found += 1
            ids[start] = found - 1
            counts[found - 1] += 1
    return found


@routine
def _child(children: Longs, symbols: Tokens, node: int, symbol: int) -> int:
    if not 0 <= node < len(children) - 1:
        return -1
    low, high = children[node], children[node + 1]
    while low < high:
        middle = (low + high) >> 1
        if symbols[middle] == symbol:
            return middle
        low, high = (middle + 1, high) if symbols[middle] < symbol else (low, middle)
    return -1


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
    """`contexts[k]` is the node of the last k tokens, or -1."""
    length, row = windows.shape[1], 0
    for window in range(len(windows)):
        for size in range(len(contexts)):
            contexts[size] = -1 if size else 0
        for at in range(max(0, length - last - len(contexts)), length):
            for size in range(len(contexts) - 1, 0, -1):
                contexts[size] = _child(children, symbols, contexts[size - 1], windows[window, at])
            if at < length - last:
                continue
            for node in contexts:
                if 0 <= node < len(backoffs):
                    for column in range(wanted.shape[1]):
                        gram = _child(children, symbols, node, wanted[row, column])
                        cell = row * wanted.shape[1] + column
                        out[cell] = out[cell] * backoffs[node] + (shares[gram] if gram >= 0 else 0)
            row += 1
