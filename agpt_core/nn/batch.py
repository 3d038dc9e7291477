"""A batch of windows, as positions in a text, so that a model can read beyond its window."""

from dataclasses import dataclass

import numpy as np

from agpt_core.base.arrays import Longs, Tokens, Windows
from agpt_core.base.errors import InputError


@dataclass(frozen=True, eq=False)
class Text:
    """What `LanguageModel.read` gives. A model's own subclass may hold an index of the tokens."""

    tokens: Tokens
    trained: int = 0
    """How many of its first tokens are the model's training text."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Windows of a text: the input of every model, in training, scoring and generation.

    Args:
        text: What the model's `read` returned.
        starts: [batch], the position of each window's first token.
        length: How many tokens a window reads. It predicts the token after each.
        histories: [batch], the most tokens before each window that counts may read, as if the
            text began there. Unset, they have all of it.

    Example:
        >>> batch = Batch(Text(np.uint16([5, 6, 7, 8, 9])), np.array([0, 2]), length=2)
        >>> batch.inputs().tolist(), batch.windows().tolist()
        ([[5, 6], [7, 8]], [[5, 6, 7], [7, 8, 9]])
    """

    text: Text
    starts: Longs
    length: int
    histories: Longs | None = None

    def __len__(self) -> int:
        return len(self.starts)

    def part(self, rows: slice) -> "Batch":
        histories = None if self.histories is None else self.histories[rows]
        return Batch(self.text, self.starts[rows], self.length, histories)

    def inputs(self) -> Windows:
        """[batch, length]: the tokens that are read."""
        return self._tokens(self.length)

    def windows(self) -> Windows:
        """[batch, length + 1]: the inputs, and the last token that is predicted."""
        return self._tokens(self.length + 1)

    def positions(self) -> Longs:
        """[batch, length]: where the predicted tokens stand in the text."""
        return self.starts[:, None] + np.arange(1, self.length + 1)

    def readable(self) -> Longs:
        """[batch, length]: how many tokens before each of them may be read."""
        before = self.starts if self.histories is None else self.histories
        return before[:, None] + np.arange(1, self.length + 1)

    def _tokens(self, count: int) -> Windows:
        return np.asarray(self.text.tokens).take(self.starts[:, None] + np.arange(count))


def check_tokens(tokens: Tokens, vocab_size: int) -> None:
    """Kernels check no bounds, so a token outside the vocabulary must never reach one."""
    highest = int(tokens.max(initial=0))
    if highest >= vocab_size:
        raise InputError(
            f"Token {highest:,} lies outside the model's vocabulary of {vocab_size:,}.",
            "Encode the text with the model's own tokenizer.",
        )
