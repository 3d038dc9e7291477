"""N-gram models: interpolated modified Kneser-Ney, and Laplace."""

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import TOKEN, Doubles, Floats, Longs, Tokens, Windows
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.counts.ngrams import SmoothedNgrams, child
from agpt_core.kernels.jit import kernel
from agpt_core.models.base import CountModel
from agpt_core.models.kinds import NgramOptions
from agpt_core.nn.batch import Batch


class Ngram(CountModel):
    """`model.kind = "ngram"`. `counts.ngrams` has its tables and its equation."""

    def __init__(self, options: NgramOptions, vocab_size: int) -> None:
        super().__init__(options, vocab_size)
        self.order = options.order
        self.laplace = options.smoothing == "laplace"
        # Scoring gives a token half a window of context at least, which must hold an n-gram.
        self.context = max(options.seq_len, 2 * options.order)

    @property
    def reach(self) -> int:
        return self.order - 1

    def fit(self, tokens: Tokens, workspace: Workspace) -> None:
        self.table = SmoothedNgrams.fit(
            tokens, self.order, self.vocab_size, workspace, laplace=self.laplace
        )

    def logits(self, windows: Windows, last: int) -> NDArray[np.float32]:
        candidates = np.tile(np.arange(self.vocab_size, dtype=TOKEN), (len(windows) * last, 1))
        logits = np.log(self.table.probabilities(windows, last, candidates)).astype(np.float32)
        return logits.reshape(len(windows), last, -1)

    def batch_nll(self, batch: Batch, last: int, symbols: int) -> NDArray[np.float64]:
        windows = batch.windows()
        # p is normalized, so a row needs only its target and the tokens to leave out.
        columns = np.arange(symbols - 1, self.vocab_size, dtype=TOKEN)
        candidates = np.tile(columns, (len(windows) * last, 1))
        candidates[:, 0] = windows[:, -last:].reshape(-1)
        probs = self.table.probabilities(windows[:, :-1], last, candidates)
        return (np.log1p(-probs[:, 1:].sum(axis=1)) - np.log(probs[:, 0])).reshape(-1, last)

    @property
    def prefix_tree_positions(self) -> int:
        return 1 << 16

    def sentence_nll(self, windows: Windows, lengths: Longs, symbols: int) -> Doubles:
        if symbols < self.vocab_size:
            return super().sentence_nll(windows, lengths, symbols)
        table = self.table
        tables = table.tree.children, table.tree.symbols, table.discounted_probs, table.backoffs
        return _sentence_nll(*tables, self.order, self.vocab_size, windows, lengths)

    def tensors(self) -> Arrays:
        return self.table.tensors()

    def load(self, tensors: Arrays) -> None:
        self.table = SmoothedNgrams.load(tensors, self.order, self.vocab_size)


@kernel
def _sentence_nll(
    children: Longs,
    symbols: Tokens,
    discounted_probs: Floats,
    backoffs: Floats,
    order: int,
    vocab_size: int,
    windows: Windows,
    lengths: Longs,
) -> Doubles:
    """Each row goes on from where it parts from the row above.

    `contexts[at, k]` is the n-gram of the k tokens that end at `at`, or -1. So the look-up of a
    token's probability also finds the next token's contexts.
    """
    contexts = np.zeros((windows.shape[1], order + 1), np.int64)
    sums = np.zeros(windows.shape[1])
    losses = np.empty(len(windows))
    for row in range(len(windows)):
        shareable = min(lengths[row - 1], lengths[row]) + 1 if row else 0
        shared = 0
        while shared < shareable and windows[row, shared] == windows[row - 1, shared]:
            shared += 1
        if not shared:
            contexts[0, 1:] = -1
            contexts[0, 1] = child(children, symbols, 0, windows[row, 0])
        for at in range(max(1, shared), lengths[row] + 1):
            prob = 1 / vocab_size
            for size in range(order):
                context = contexts[at - 1, size]
                ngram = contexts[at, size + 1] = child(children, symbols, context, windows[row, at])
                if 0 <= context < len(backoffs):
                    prob = prob * backoffs[context] + (discounted_probs[ngram] if ngram >= 0 else 0)
            sums[at] = sums[at - 1] - np.log(prob)
        losses[row] = sums[lengths[row]]
    return losses
