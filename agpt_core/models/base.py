"""What scoring, generation, checkpoints and the pipeline ask of any model.

A model that reads only its window writes `logits`. One that reads further back sets `reach`,
indexes a text in `read`, and writes `batch_logits` and `batch_nll`, whose batches know their text.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import TOKEN, Floats, Tokens, Windows
from agpt_core.base.errors import InputError
from agpt_core.base.tables import Table
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.models.kinds import EngineName, ModelOptions
from agpt_core.nn.batch import Batch, Text, check_tokens


@dataclass(frozen=True)
class Growth:
    """`count` new tokens go in after the first `kept`, and push a marker's token along."""

    kept: int
    count: int

    def widened(self, name: str, tensor: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        """`tensor` in its new shape. An axis that grows is one that runs over the tokens.

        A new token starts at the mean of the old ones, which disturbs the model least.
        """
        if tensor.ndim != len(shape):
            raise InputError(f"Its tensor {name!r} is misshapen.")
        for axis, size in enumerate(shape):
            if tensor.shape[axis] == size:
                continue
            if tensor.shape[axis] + self.count != size or tensor.shape[axis] < self.kept:
                raise InputError(
                    f"Its tensor {name!r} cannot take on {self.count:,} more tokens.",
                    "Train on text that its vocabulary covers.",
                )
            old, rest = np.split(tensor, [self.kept], axis)
            new = old.mean(axis, keepdims=True).astype(tensor.dtype).repeat(self.count, axis)
            tensor = np.concatenate((old, new, rest), axis)
        return tensor

    def renumbered(self, tokens: NDArray[Any]) -> NDArray[Any]:
        """Old tokens under their new numbers."""
        return np.where(tokens < self.kept, tokens, tokens + self.count)


class LanguageModel(ABC):
    """A registered model is made as `Model(options, vocab_size)`."""

    rows_per_call = 512
    """Positions to score in one call: enough to hide its overhead, and few enough for the cache."""
    thread_safe = True
    """Whether several threads may score with it at once."""
    device_name = "cpu"

    def __init__(self, options: ModelOptions, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.seq_len = options.seq_len
        self.context = options.seq_len
        """The longest window that the model is given."""

    @property
    def reach(self) -> int:
        """The most earlier tokens that a prediction may read."""
        return self.context

    def spell(self, pieces: Sequence[bytes]) -> None:  # noqa: B027
        """Learn each token's text, before `build`. Few models need it."""

    def build(self, tokens: Tokens, workspace: Workspace) -> None:  # noqa: B027
        """Derive fixed structure, such as a graph or counts, from the real training text."""

    def read(self, tokens: Tokens, span: range | None = None, *, training: bool = False) -> Text:
        """Prepare a text, once, for batches that lie within `span` of it (unset: anywhere).

        `training` says that the model is about to be trained on it.
        """
        return Text(tokens, len(tokens) if training else 0)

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
        self.check_windows(windows, windows.shape[1] - 1, last)
        logits = self.logits(np.ascontiguousarray(windows[:, :-1]), last)[..., :symbols]
        shifted = logits - logits.max(axis=-1, keepdims=True)
        chosen = np.take_along_axis(shifted, windows[:, -last:, None], axis=-1)[..., 0]
        return np.log(np.exp(shifted).sum(axis=-1, dtype=np.float64)) - chosen

    def batch_logits(self, batch: Batch, last: int) -> NDArray[np.float32]:
        """As `logits`, for windows whose place in a text is known."""
        return self.logits(batch.inputs(), last)

    def batch_nll(self, batch: Batch, last: int, symbols: int) -> NDArray[np.float64]:
        """As `nll`, for windows whose place in a text is known."""
        return self.nll(batch.windows(), last, symbols)

    def check_windows(self, windows: Windows, length: int, last: int) -> None:
        """Refuse windows, of which `length` tokens are read, that would give a wrong result."""
        if length > self.context:
            raise InputError(
                f"A window of {length:,} tokens is longer than the context of {self.context:,}.",
                "Score a long text with token_losses, which moves a window along it.",
            )
        if not 1 <= last <= length:
            raise InputError(f"A window of {length:,} tokens has no last {last:,} positions.")
        check_tokens(windows, self.vocab_size)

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

    def load_grown(self, tensors: Arrays, growth: Growth) -> None:
        """As `load`, from a model whose vocabulary this one's has outgrown."""
        raise InputError(
            "This kind of model cannot take on new tokens.",
            "Train on text that its vocabulary covers.",
        )


class CountModel(LanguageModel):
    """A model that is fitted in one pass, with no randomness and no recipe."""

    @abstractmethod
    def fit(self, tokens: Tokens, workspace: Workspace) -> None: ...

    def load_grown(self, tensors: Arrays, growth: Growth) -> None:
        """A vocabulary grows only for training, and `fit` keeps nothing of what was loaded."""


class GradientModel(LanguageModel):
    """A model that `Trainer` trains."""

    engine: EngineName = "numba"

    @property
    @abstractmethod
    def parameter_count(self) -> int: ...

    @abstractmethod
    def initialize(self, seed: int, scheme: str) -> None:
        """Draw the first weights. `scheme` is a value of `train.initialization`."""

    @abstractmethod
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors whose shapes follow from the options and the vocabulary."""

    def load_grown(self, tensors: Arrays, growth: Growth) -> None:
        shapes = self.weight_shapes()
        grown = {
            name: growth.widened(name, tensor, shapes[name]) if name in shapes else tensor
            for name, tensor in tensors.items()
        }
        self.load(grown)


class Decoder:
    """Predicts as a text grows. This one reads the whole window again for each token."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.tokens = np.empty(0, TOKEN)
        """The end of the text so far, as far back as the model reaches or its window holds."""

    def feed(self, tokens: Tokens) -> Floats:
        """Append one or more tokens, and return the logits of the next."""
        self.append(tokens)
        length = min(len(self.tokens), self.model.context)
        return self.model.batch_logits(self.final_batch(length), 1)[0, 0]

    def append(self, tokens: Tokens) -> None:
        check_tokens(tokens, self.model.vocab_size)
        kept = max(self.model.context, self.model.reach)
        self.tokens = np.concatenate((self.tokens, tokens))[-max(1, kept) :]

    def final_batch(self, length: int) -> Batch:
        """One window, of the last `length` tokens."""
        start = len(self.tokens) - length
        text = self.model.read(self.tokens, range(start, len(self.tokens)))
        return Batch(text, np.array([start]), length)
