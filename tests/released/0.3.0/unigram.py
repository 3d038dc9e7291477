"""A model of your own: each token's frequency, whatever came before it."""

import numpy as np

from agpt_core.base.arrays import Tokens, Windows
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.models.base import CountModel
from agpt_core.models.kinds import MODELS, ModelKind
from agpt_core.nn.parameters import checked_tensor


class Unigram(CountModel):
    def fit(self, tokens: Tokens, workspace: Workspace) -> None:
        counts = np.bincount(tokens, minlength=self.vocab_size)
        self.log_counts = np.log1p(counts).astype(np.float32)

    def logits(self, windows: Windows, last: int) -> np.ndarray:
        return np.broadcast_to(self.log_counts, (len(windows), last, self.vocab_size))

    def tensors(self) -> Arrays:
        return {"odds": self.log_counts}

    def load(self, tensors: Arrays) -> None:
        self.log_counts = checked_tensor(tensors, "odds", (self.vocab_size,), np.float32)


MODELS.register(ModelKind(name="unigram", summary="Token frequencies.", code=Unigram, neural=False))
