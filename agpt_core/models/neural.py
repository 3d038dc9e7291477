"""A model whose forward and backward passes are written by hand, from the layers of `nn`."""

import functools
import threading
from abc import abstractmethod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Doubles, Ints, Matrix, Windows
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays
from agpt_core.kernels.loss import cross_entropy
from agpt_core.models.base import MOST_CONSTANTS, GradientModel
from agpt_core.models.kinds import ModelOptions
from agpt_core.nn.batch import Batch
from agpt_core.nn.parameters import Parameter, Parameters
from agpt_core.nn.tape import Tape, Variants

if TYPE_CHECKING:
    from agpt_core.nn.sampled import Sample


@functools.lru_cache(maxsize=64)
def final_rows(batch: int, length: int, last: int) -> Ints:
    """The rows of the `last` final positions of each window."""
    rows = np.arange(batch * length, dtype=np.int32).reshape(batch, length)
    return np.ascontiguousarray(rows[:, -last:]).reshape(-1)


def flat_tokens(windows: Windows) -> Ints:
    """[batch × length] int32 tokens, as the kernels take them."""
    return windows.astype(np.int32).reshape(-1)


class NeuralModel(GradientModel):
    """A network on the numba engine. It gets every optimizer, threads and resuming.

    A subclass declares its parameters, and writes `forward` and `backward` from the layers of
    `nn.layers`. `check_gradients` tests them. One that reads beyond its windows finds their text
    and positions in `tape.batch`.

    Args:
        options: The keys of `[model]`.
        vocab_size: The number of tokens.
        parameters: Those of all its layers.

    Example:
        >>> from agpt_core.nn.layers import Embedding
        >>> class Bigram(NeuralModel):
        ...     def __init__(self, options, vocab_size):
        ...         self.table = Embedding("table", vocab_size, vocab_size)
        ...         super().__init__(options, vocab_size, self.table.parameters)
        ...     def forward(self, tape, windows, last):
        ...         return self.table.forward(tape, flat_tokens(windows[:, -last:]))
        ...     def backward(self, tape, d_logits):
        ...         self.table.backward(tape, d_logits)
        >>> from agpt_core.models.gradient_check import check_gradients
        >>> list(check_gradients(Bigram(ModelOptions(), vocab_size=5)))
        ['table']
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

    def prepare_sampling(self) -> list[str]:
        """Get ready for `train.sampled`. Returns the tables whose gradients are then sparse."""
        raise InputError("This kind of model has no sampled softmax.", "Set train.sampled = 0.")

    @property
    def parameter_count(self) -> int:
        return self.parameters.count

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {parameter.name: parameter.shape for parameter in self.parameters.declared}

    def initialize(self, seed: int, scheme: str) -> None:
        self.parameters.initialize(np.random.default_rng([seed, 0]), scheme)

    def is_pretrained(self) -> bool:
        """Whether an `initialize` of its own sets many distinct values that no seed changes."""
        if type(self).initialize is NeuralModel.initialize:
            return False

        def weights() -> Arrays:
            return {name: weight.copy() for name, weight in self.parameters.weights.items()}

        kept = weights()
        self.initialize(0, "scaled")
        first = weights()
        self.initialize(1, "scaled")
        fixed = [weight[weight == first[name]] for name, weight in weights().items()]
        self.parameters.load(kept)
        return len(np.unique(np.concatenate(fixed))) > MOST_CONSTANTS

    def tape(self, batch: Batch | None = None) -> Tape:
        """The calling thread's tape, set for inference."""
        if not hasattr(self._threads, "tape"):
            self._threads.tape = Tape(self.parameters.weights)
        tape: Tape = self._threads.tape
        tape.batch = batch
        tape.gradients = {}
        tape.dropout = 0.0
        tape.sample = None
        tape.variants = {}
        return tape

    def gradient(
        self,
        batch: Batch,
        gradients: dict[str, Matrix],
        weight: float,
        dropout: float = 0.0,
        dropout_seed: int = 0,
        sample: "Sample | None" = None,
        variants: Variants | None = None,
    ) -> float:
        """Return `weight` times the batch's summed loss, and write its gradient to `gradients`.

        With a `sample`, the loss is the sampled softmax's, and the gradients of the tables that
        `prepare_sampling` named are laid out by the sample's slots. `variants` is for the tape.
        """
        windows = batch.windows()
        self.check_windows(windows, batch.length, batch.length)
        tape = self.tape(batch)
        tape.gradients = gradients
        tape.dropout = dropout
        tape.dropout_seed = dropout_seed
        tape.sample = sample
        tape.variants = variants or {}
        tape.saved["loss.weight"] = weight
        if self.is_replayable:
            tape.replay(self._forward_backward, windows)
        else:
            self._forward_backward(tape, windows)
        return tape.saved["loss.sum"] * weight

    def _forward_backward(self, tape: Tape, windows: Windows) -> None:
        targets = tape.saved["loss.targets"] = tape.flat_tokens("loss.targets", windows[:, 1:])
        logits = self.forward(tape, windows[:, :-1], windows.shape[1] - 1)
        if tape.sample:  # the target is the last column
            targets = np.full(len(logits), logits.shape[1] - 1, np.int32)
        tape.run(self._loss, tape, logits, targets, np.empty(len(targets)))
        self.backward(tape, logits)

    def _loss(self, tape: Tape, logits: Matrix, targets: Ints, losses: Doubles) -> None:
        """Turns the logits into their gradient."""
        weight = tape.saved["loss.weight"]
        symbols = logits.shape[1] if tape.sample else self.vocab_size
        tape.saved["loss.sum"] = cross_entropy(logits, targets, symbols, weight, losses)

    def batch_logits(self, batch: Batch, last: int) -> NDArray[np.float32]:
        inputs = batch.inputs()
        self.check_windows(inputs, batch.length, last)
        return self.infer(self.tape(batch), inputs, last).reshape(len(batch), last, -1)

    def batch_nll(self, batch: Batch, last: int, symbols: int) -> NDArray[np.float64]:
        windows = batch.windows()
        self.check_windows(windows, batch.length, last)
        logits = self.infer(self.tape(batch), windows[:, :-1], last)  # [batch × last, vocabulary]
        targets = flat_tokens(windows[:, -last:])
        losses = np.empty(len(logits))
        cross_entropy(logits, targets, min(symbols, self.vocab_size), 0.0, losses)
        return losses.reshape(len(batch), last)

    def tensors(self) -> Arrays:
        return self.parameters.tensors()

    def load(self, tensors: Arrays) -> None:
        self.parameters.load(tensors)
