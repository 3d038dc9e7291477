"""N-gram models: interpolated modified Kneser-Ney, and Laplace."""

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import TOKEN, Tokens, Windows
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.counts.ngrams import SmoothedNgrams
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

    def tensors(self) -> Arrays:
        return self.table.tensors()

    def load(self, tensors: Arrays) -> None:
        self.table = SmoothedNgrams.load(tensors, self.order, self.vocab_size)
