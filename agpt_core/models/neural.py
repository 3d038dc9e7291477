"""A model that is trained by gradient descent."""

import functools
import threading
from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Ints, Matrix, Windows
from agpt_core.base.workspace import Arrays
from agpt_core.kernels.loss import cross_entropy
from agpt_core.models.base import LanguageModel
from agpt_core.models.registry import ModelOptions
from agpt_core.nn.parameters import Parameter, Parameters
from agpt_core.nn.tape import Tape


@functools.lru_cache(maxsize=64)
def final_rows(batch: int, length: int, last: int) -> Ints:
    """The rows of the `last` final positions of each window."""
    rows = np.arange(batch * length, dtype=np.int32).reshape(batch, length)
    return np.ascontiguousarray(rows[:, -last:]).reshape(-1)


class NeuralModel(LanguageModel):
    """A subclass declares its parameters, and writes `forward` and `backward`."""

    def __init__(self, options: ModelOptions, vocab_size: int, parameters: list[Parameter]) -> None:
        super().__init__(options, vocab_size)
        self.parameters = Parameters(parameters)
        self._threads = threading.local()

    @abstractmethod
    def forward(self, tape: Tape, windows: Windows, last: int) -> Matrix:
        """The logits at each window's `last` final positions, as [batch × last, vocabulary]."""

    @abstractmethod
    def backward(self, tape: Tape, d_logits: Matrix) -> None:
        """Set all of `tape.gradients`, after a forward pass over every position."""

    def tape(self) -> Tape:
        """The calling thread's tape, set for inference."""
        if not hasattr(self._threads, "tape"):
            self._threads.tape = Tape(self.parameters.weights)
        tape: Tape = self._threads.tape
        tape.gradients, tape.dropout = {}, 0.0
        return tape

    def gradient(
        self,
        windows: Windows,
        gradients: dict[str, Matrix],
        weight: float,
        dropout: float = 0.0,
        noise: int = 0,
    ) -> float:
        """`weight` times the summed loss of [batch, length + 1] windows. Writes its gradient."""
        tape = self.tape()
        tape.gradients, tape.dropout, tape.noise = gradients, dropout, noise
        logits = self.forward(tape, windows[:, :-1], windows.shape[1] - 1)
        targets = windows[:, 1:].astype(np.int32).reshape(-1)
        loss = cross_entropy(logits, targets, self.vocab_size, weight, np.empty(len(targets)))
        self.backward(tape, logits)
        return loss * weight

    def logits(self, windows: Windows, last: int) -> NDArray[np.float32]:
        return self.forward(self.tape(), windows, last).reshape(len(windows), last, -1)

    def nll(self, windows: Windows, last: int, symbols: int) -> NDArray[np.float64]:
        logits = self.forward(self.tape(), windows[:, :-1], last)
        losses = np.empty(len(logits))
        cross_entropy(logits, windows[:, -last:].astype(np.int32).reshape(-1), symbols, 0.0, losses)
        return losses.reshape(len(windows), last)

    def tensors(self) -> Arrays:
        return self.parameters.weights

    def load(self, tensors: Arrays) -> None:
        self.parameters.load(tensors)
