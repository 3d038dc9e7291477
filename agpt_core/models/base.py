"""The interface of every language model.

A model is scored in one way: `read` prepares a text, and `batch_logits` predicts a `Batch` of
windows in it. The losses (`batch_nll`) and generation (`decoder`) follow from that, and a model
overrides them only for speed. One that reads beyond its window sets `reach`, and indexes the text
in `read`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import TOKEN, Doubles, Floats, Longs, Tokens, Windows
from agpt_core.base.errors import InputError
from agpt_core.base.tables import Table
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.models.kinds import EngineName, ModelOptions
from agpt_core.nn.batch import Batch, Text, check_tokens

MOST_CONSTANTS = 64
"""A model with more fixed values than this, of which agpt knows no origin, is pretrained."""


@dataclass(frozen=True)
class VocabularyGrowth:
    """`added` new tokens go after the first `old_size`, and before any transition marker."""

    old_size: int
    added: int

    def resize(self, name: str, tensor: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        """`tensor`, grown to `shape` along its vocabulary axes.

        A new token starts at the mean of the old ones, which changes the predictions least.
        """
        if tensor.ndim != len(shape):
            raise InputError(f"Its tensor {name!r} has the wrong shape.")
        for axis, size in enumerate(shape):
            if tensor.shape[axis] == size:
                continue
            if tensor.shape[axis] + self.added != size or tensor.shape[axis] < self.old_size:
                raise InputError(
                    f"Its tensor {name!r} cannot grow by {self.added:,} tokens.",
                    "Train on text that its vocabulary covers.",
                )
            old, rest = np.split(tensor, [self.old_size], axis)
            new = old.mean(axis, keepdims=True).astype(tensor.dtype).repeat(self.added, axis)
            tensor = np.concatenate((old, new, rest), axis)
        return tensor

    def renumber(self, tokens: NDArray[Any]) -> NDArray[Any]:
        """The new ids of old tokens."""
        return np.where(tokens < self.old_size, tokens, tokens + self.added)


class LanguageModel(ABC):
    """The base of all models. A plugin extends `CountModel` or `NeuralModel`.

    Args:
        options: The keys of `[model]`.
        vocab_size: The number of tokens, with the transition marker if there is one.
    """

    rows_per_call = 512
    """The scoring batch, in positions: enough to amortize a call, and few enough for the cache."""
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
        """The effective context: the most earlier tokens that a prediction may read."""
        return self.context

    def is_pretrained(self) -> bool:
        """Whether its own code loads weights. Its scores are then never labelled "unseen"."""
        return False

    def set_token_bytes(self, pieces: Sequence[bytes]) -> None:  # noqa: B027
        """Give the model each token's UTF-8 bytes, before `build`. Few models need them."""

    def build(self, tokens: Tokens, workspace: Workspace) -> None:  # noqa: B027
        """Derive fixed structure, such as a graph or counts, from the real training text."""

    def index(self, tokens: Tokens, span: range, workspace: Workspace) -> None:  # noqa: B027
        """Do once, in the cache, any slow work that each `read` within `span` would repeat."""

    def read(self, tokens: Tokens, span: range | None = None, *, training: bool = False) -> Text:
        """Prepare a text, once, for batches that lie within `span` of it (unset: anywhere).

        `training` says that the model is about to be trained on it.
        """
        return Text(tokens, len(tokens) if training else 0)

    @abstractmethod
    def batch_logits(self, batch: Batch, last: int) -> NDArray[np.float32]:
        """[batch, last, vocab_size]: the logits after each window's `last` final positions.

        1 ≤ last ≤ batch.length ≤ context. The result may be a view that the next call overwrites.
        """

    def batch_nll(self, batch: Batch, last: int, symbols: int) -> NDArray[np.float64]:
        """[batch, last]: the cross-entropy of `batch_logits`, in nats.

        The softmax is over the first `symbols` tokens, which leaves out a transition marker.
        Override it only to get the same losses faster.
        """
        windows = batch.windows()
        self.check_windows(windows, batch.length, last)
        logits = self.batch_logits(batch, last)[..., :symbols]
        shifted = logits - logits.max(axis=-1, keepdims=True)
        target_logits = np.take_along_axis(shifted, windows[:, -last:, None], axis=-1)[..., 0]
        return np.log(np.exp(shifted).sum(axis=-1, dtype=np.float64)) - target_logits

    def read_apart(self, windows: Windows) -> Text | None:
        """As `read` of the rows end to end, for windows that each have a row and no history.

        None if the model cannot keep them apart. Each is then read alone.
        """
        return self.read(windows.reshape(-1)) if self.reach <= self.context else None

    def sentence_nll(self, windows: Windows, lengths: Longs, symbols: int) -> Doubles:
        """[batch]: each row's summed loss, as a text of its own.

        `windows` is [batch, length + 1]: a first token, `lengths` that are scored, and padding.
        """
        count, length = len(windows), windows.shape[1] - 1
        if text := self.read_apart(windows):
            starts = np.arange(count) * (length + 1)
            batches = [Batch(text, starts, length, histories=np.zeros_like(starts))]
        else:
            batches = [Batch(self.read(row), np.array([0]), length) for row in windows]
        losses = np.concatenate([self.batch_nll(batch, length, symbols) for batch in batches])
        return losses.sum(axis=1, where=np.arange(length) < lengths[:, None])

    @property
    def prefix_tree_positions(self) -> int:
        """A batch's size, if `sentence_nll` skips what a row shares with the row above, or 0."""
        return 0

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
        """A new generation, with no tokens yet."""
        return Decoder(self)

    def analyse(self, windows: Windows, symbols: int) -> list[Table]:
        """The tables of `eval.analyse`, from [batch, context + 1] windows of the scored text."""
        return []

    @abstractmethod
    def tensors(self) -> Arrays:
        """All that a checkpoint must hold, including what `build` made."""

    @abstractmethod
    def load(self, tensors: Arrays) -> None:
        """Restore what `tensors` gave. Raise InputError for a wrong name, shape, dtype or index."""

    def load_grown(self, tensors: Arrays, growth: VocabularyGrowth) -> None:
        """As `load`, from a model with a smaller vocabulary."""
        raise InputError(
            "This kind of model cannot grow its vocabulary.",
            "Train on text that its vocabulary covers.",
        )


class CountModel(LanguageModel):
    """A model that is fitted in one deterministic pass, without gradients.

    Write `fit`, `logits`, `tensors` and `load`, and register it as a `ModelKind` with
    `neural=False`.

    Args:
        options: The keys of `[model]`.
        vocab_size: The number of tokens.

    Example:
        >>> class Unigram(CountModel):
        ...     def fit(self, tokens, workspace):
        ...         self.scores = np.log1p(np.bincount(tokens, minlength=self.vocab_size))
        ...     def logits(self, windows, last):
        ...         return np.broadcast_to(self.scores, (len(windows), last, self.vocab_size))
        ...     def tensors(self):
        ...         return {"scores": self.scores}
        ...     def load(self, tensors):
        ...         self.scores = tensors["scores"]
        >>> model = Unigram(ModelOptions(), vocab_size=3)
        >>> model.fit(np.uint16([0, 2, 2]), Workspace())
        >>> int(model.decoder().feed(np.uint16([0])).argmax())
        2
    """

    @abstractmethod
    def fit(self, tokens: Tokens, workspace: Workspace) -> None:
        """Count the training text, in place of whatever the model held."""

    @abstractmethod
    def logits(self, windows: Windows, last: int) -> NDArray[np.float32]:
        """[batch, last, vocab_size]: the logits after each of the `last` final positions.

        `windows` is [batch, length] tokens, with 1 ≤ last ≤ length ≤ context.
        """

    def batch_logits(self, batch: Batch, last: int) -> NDArray[np.float32]:
        return self.logits(batch.inputs(), last)

    def load_grown(self, tensors: Arrays, growth: VocabularyGrowth) -> None:
        """A vocabulary grows only for training, and `fit` keeps nothing of what was loaded."""


class GradientModel(LanguageModel):
    """A model that `Trainer` trains."""

    engine: EngineName = "numba"

    @property
    @abstractmethod
    def parameter_count(self) -> int: ...

    @property
    def short_histories(self) -> float:
        """The share of its training windows whose `Batch.histories` is short."""
        return 0.0

    @abstractmethod
    def initialize(self, seed: int, scheme: str) -> None:
        """Draw the initial weights. `scheme` is a value of `train.initialization`."""

    @abstractmethod
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that follow from the options and the vocabulary."""

    def load_grown(self, tensors: Arrays, growth: VocabularyGrowth) -> None:
        shapes = self.weight_shapes()
        grown = {
            name: growth.resize(name, tensor, shapes[name]) if name in shapes else tensor
            for name, tensor in tensors.items()
        }
        self.load(grown)


class Decoder:
    """Incremental decoding. This one has no KV cache, and reads the whole window for each token."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.tokens = np.empty(0, TOKEN)
        """The latest tokens, as many as the model can read."""

    def feed(self, tokens: Tokens) -> Floats:
        """Append one or more tokens, and return the next one's logits, [vocab_size]."""
        self.append(tokens)
        length = min(len(self.tokens), self.model.context)
        return self.model.batch_logits(self.final_batch(length), 1)[0, 0]

    def append(self, tokens: Tokens) -> None:
        check_tokens(tokens, self.model.vocab_size)
        history = max(self.model.context, self.model.reach)
        self.tokens = np.concatenate((self.tokens, tokens))[-max(1, history) :]

    def final_batch(self, length: int) -> Batch:
        """One window, of the last `length` tokens."""
        start = len(self.tokens) - length
        text = self.model.read(self.tokens, range(start, len(self.tokens)))
        return Batch(text, np.array([start]), length)
