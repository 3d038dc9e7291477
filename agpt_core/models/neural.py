"""A model whose forward and backward passes are written by hand, from the layers of `nn`."""

import functools
import threading
from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Doubles, Ints, Matrix, Windows
from agpt_core.base.workspace import Arrays
from agpt_core.kernels.loss import cross_entropy
from agpt_core.models.base import GradientModel
from agpt_core.models.kinds import ModelOptions
from agpt_core.nn.batch import Batch
from agpt_core.nn.parameters import Parameter, Parameters
from agpt_core.nn.tape import Tape


@functools.lru_cache(maxsize=64)
def final_rows(batch: int, length: int, last: int) -> Ints:
    """The rows of the `last` final positions of each window."""
    rows = np.arange(batch * length, dtype=np.int32).reshape(batch, length)
    return np.ascontiguousarray(rows[:, -last:]).reshape(-1)


def flat_tokens(windows: Windows) -> Ints:
    """One token for each row, as the kernels take them."""
    return windows.astype(np.int32).reshape(-1)


class NeuralModel(GradientModel):
    """A subclass declares its parameters, and writes `forward` and `backward`.

    One that reads beyond its windows finds their text and places in `tape.batch`.
    """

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

    def infer(self, tape: Tape, windows: Windows, last: int) -> Matrix:
        """As `forward`, where no backward pass follows, so that a model may take shortcuts."""
        return self.forward(tape, windows, last)

    @property
    def is_replayable(self) -> bool:
        """Whether `forward` and `backward` do all their computing through `tape.run`."""
        return False

    @property
    def parameter_count(self) -> int:
        return self.parameters.count

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {parameter.name: parameter.shape for parameter in self.parameters.declared}

    def initialize(self, seed: int, scheme: str) -> None:
        self.parameters.initialize(np.random.default_rng([seed, 0]), scheme)

    def tape(self, batch: Batch | None = None) -> Tape:
        """The calling thread's tape, set for inference."""
        if not hasattr(self._threads, "tape"):
            self._threads.tape = Tape(self.parameters.weights)
        tape: Tape = self._threads.tape
        tape.batch = batch
        tape.gradients = {}
        tape.dropout = 0.0
        return tape

    def gradient(
        self,
        batch: Batch,
        gradients: dict[str, Matrix],
        weight: float,
        dropout: float = 0.0,
        noise: int = 0,
    ) -> float:
        """`weight` times the batch's summed loss. Writes its gradient."""
        windows = batch.windows()
        self.check_windows(windows, batch.length, batch.length)
        tape = self.tape(batch)
        tape.gradients = gradients
        tape.dropout = dropout
        tape.noise = noise
        tape.saved["loss.weight"] = weight
        if self.is_replayable:
            tape.replay(self._both_passes, windows)
        else:
            self._both_passes(tape, windows)
        return tape.saved["loss.sum"] * weight

    def _both_passes(self, tape: Tape, windows: Windows) -> None:
        logits = self.forward(tape, windows[:, :-1], windows.shape[1] - 1)
        targets = tape.flat_tokens("loss.targets", windows[:, 1:])
        tape.run(self._loss, tape, logits, targets, np.empty(len(targets)))
        self.backward(tape, logits)

    def _loss(self, tape: Tape, logits: Matrix, targets: Ints, losses: Doubles) -> None:
        """Turns the logits into their gradient."""
        weight = tape.saved["loss.weight"]
        tape.saved["loss.sum"] = cross_entropy(logits, targets, self.vocab_size, weight, losses)

    def logits(self, windows: Windows, last: int) -> NDArray[np.float32]:
        return self._logits(self.tape(), windows, last)

    def batch_logits(self, batch: Batch, last: int) -> NDArray[np.float32]:
        return self._logits(self.tape(batch), batch.inputs(), last)

    def nll(self, windows: Windows, last: int, symbols: int) -> NDArray[np.float64]:
        return self._nll(self.tape(), windows, last, symbols)

    def batch_nll(self, batch: Batch, last: int, symbols: int) -> NDArray[np.float64]:
        return self._nll(self.tape(batch), batch.windows(), last, symbols)

    def _logits(self, tape: Tape, windows: Windows, last: int) -> NDArray[np.float32]:
        self.check_windows(windows, windows.shape[1], last)
        return self.infer(tape, windows, last).reshape(len(windows), last, -1)

    def _nll(self, tape: Tape, windows: Windows, last: int, symbols: int) -> NDArray[np.float64]:
        self.check_windows(windows, windows.shape[1] - 1, last)
        logits = self.infer(tape, windows[:, :-1], last)
        targets = flat_tokens(windows[:, -last:])
        losses = np.empty(len(logits))
        cross_entropy(logits, targets, min(symbols, self.vocab_size), 0.0, losses)
        return losses.reshape(len(windows), last)

    def tensors(self) -> Arrays:
        return self.parameters.weights

    def load(self, tensors: Arrays) -> None:
        self.parameters.load(tensors)
