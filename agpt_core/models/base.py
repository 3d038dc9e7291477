"""What scoring, generation, checkpoints and the pipeline ask of any model."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import TOKEN, Floats, Tokens, Windows
from agpt_core.base.tables import Table
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.models.registry import ModelOptions


class LanguageModel(ABC):
    """A registered model is made as `Model(options, vocab_size)`."""

    def __init__(self, options: ModelOptions, vocab_size: int) -> None:
        self.vocab_size, self.seq_len = vocab_size, options.seq_len
        self.context = options.seq_len
        """The longest window that the model is given."""

    def build(self, tokens: Tokens, workspace: Workspace) -> None:  # noqa: B027
        """Derive fixed structure, such as a graph, from the real training text."""

    @abstractmethod
    def logits(self, windows: Windows, last: int) -> NDArray[np.float32]:
        """Unnormalized log-probabilities of the token after each of the `last` final positions.

        `windows` is [batch, length], with 1 ≤ last ≤ length ≤ context. The result is
        [batch, last, vocab_size], and may be a view that the next call overwrites.
        """

    def nll(self, windows: Windows, last: int, symbols: int) -> NDArray[np.float64]:
        """The loss in nats of each of the `last` final tokens of [batch, length + 1] windows.

        Probabilities are normalized over the first `symbols` tokens, which leaves out a marker.
        """
        logits = self.logits(np.ascontiguousarray(windows[:, :-1]), last)[..., :symbols]
        shifted = logits - logits.max(axis=-1, keepdims=True)
        chosen = np.take_along_axis(shifted, windows[:, -last:, None], axis=-1)[..., 0]
        return np.log(np.exp(shifted).sum(axis=-1, dtype=np.float64)) - chosen

    def decoder(self) -> "Decoder":
        return Decoder(self)

    def analyse(self, windows: Windows, symbols: int) -> list[Table]:
        """Findings of the model's own, on [batch, context + 1] windows of the scored text."""
        return []

    @abstractmethod
    def tensors(self) -> Arrays:
        """All that a checkpoint must hold, including what `build` made."""

    @abstractmethod
    def load(self, tensors: Arrays) -> None:
        """Take `tensors()` back. Raise InputError if a name, shape, dtype or index is wrong."""


class CountModel(LanguageModel):
    """A model that is fitted in one pass, with no randomness and no recipe."""

    @abstractmethod
    def fit(self, tokens: Tokens, workspace: Workspace) -> None: ...


class Decoder:
    """Predicts as a text grows. This one reads the whole window again for each token."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.window = np.empty(0, TOKEN)

    def feed(self, tokens: Tokens) -> Floats:
        """Append one or more tokens, and return the logits of the next."""
        self.window = np.concatenate((self.window, tokens))[-self.model.context :]
        return self.model.logits(self.window[None], 1)[0, 0]
