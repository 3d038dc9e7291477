"""The contexts of the n-gram cache, and memory estimates for counts. This loads no numba."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

WORDS_BACK = 64
LINE_BACK = 100
PARAGRAPHS_BACK = 1024
"""No context reads more tokens than its kind's limit."""


class Kind(IntEnum):
    """What two places must share, and what a context's `size` means."""

    TOKENS = 0
    """The last `size` tokens."""
    WORDS = 1
    """The words that the bits of `size` pick, in any letter case. Bit 0 is the word so far."""
    COLUMN = 2
    """The length of the line so far, in steps of `size`, and the class of the last token."""
    OPENING = 3
    """A paragraph's first line so far, and the first line of the one `size` paragraphs back."""


class Context(NamedTuple):
    kind: Kind
    size: int
    kept: int
    """How many of its latest places are read."""

    @property
    def span(self) -> int:
        """The most tokens that it reads."""
        limits = {Kind.WORDS: WORDS_BACK, Kind.COLUMN: LINE_BACK, Kind.OPENING: PARAGRAPHS_BACK}
        return limits.get(self.kind, self.size)


@dataclass(frozen=True)
class Design:
    """A value of `model.contexts`. Checkpoints depend on these, so a new one gets a new name."""

    contexts: tuple[Context, ...]
    weighed: bool
    """Whether a follower is also weighed by its age, and against the prior."""

    @property
    def strengths(self) -> int:
        """How many numbers tell the output of each follower."""
        return 3 if self.weighed else 1

    @property
    def summaries(self) -> int:
        """How many numbers tell the input of each context."""
        return 3 if self.weighed else 1

    @property
    def span(self) -> int:
        return max(context.span for context in self.contexts)

    @property
    def needs_spelling(self) -> bool:
        return any(context.kind != Kind.TOKENS for context in self.contexts)

    def most_followers(self, vocab_size: int) -> int:
        """Of one position, counting a token once for each context."""
        return sum(min(context.kept, vocab_size) for context in self.contexts)

    def working_bytes(self, reach: int, vocab_size: int, rows: int, tokens: int) -> int:
        """The index of a text, that of the part that is scored, and a batch's followers."""
        indexed = tokens + min(tokens, tokens // 10 + reach)
        return 4 * len(self.contexts) * indexed + 28 * rows * self.most_followers(vocab_size)


DESIGNS = {
    "basic": Design(
        tuple(Context(Kind.TOKENS, size, kept=8) for size in (2, 4, 6, 10)), weighed=False
    ),
    "rich": Design(
        (
            *(Context(Kind.TOKENS, size, kept=64) for size in (1, 2, 3, 4, 5, 6, 8)),
            Context(Kind.TOKENS, 12, kept=8),
            Context(Kind.TOKENS, 20, kept=4),
            Context(Kind.WORDS, 0b1, kept=128),
            Context(Kind.WORDS, 0b11, kept=64),
            Context(Kind.WORDS, 0b101, kept=64),
            Context(Kind.WORDS, 0b111, kept=8),
            Context(Kind.COLUMN, 2, kept=32),
            Context(Kind.OPENING, 1, kept=8),
            Context(Kind.OPENING, 2, kept=8),
        ),
        weighed=True,
    ),
}


_BYTES_PER_GRAM = 40  # in the tables, in their parts while they are joined, and in a checkpoint
_BYTES_PER_TOKEN = 20  # the trie, and the gram at each place for two sizes at a time
_SMALL_VOCABULARY = 65


def table_bytes(order: int, vocab_size: int, tokens: int) -> int:
    sizes = range(1, order + 1)
    return _BYTES_PER_GRAM * sum(_distinct_grams(size, vocab_size, tokens) for size in sizes)


def counting_bytes(tokens: int) -> int:
    """Beside the tables, and only while they are made."""
    return _BYTES_PER_TOKEN * tokens


def _distinct_grams(size: int, vocab_size: int, tokens: int) -> int:
    """A rule of thumb that fits English and Chinese prose, in characters and in BPE.

    Their number grows as the root of the text's length, as Heaps's law has it for words. A token
    of a larger vocabulary says as much as several of a small one.
    """
    worth = max(1, math.log(vocab_size, _SMALL_VOCABULARY)) ** 1.5
    return min(tokens, vocab_size**size, round(math.sqrt(tokens) * (size * worth) ** 4 / 4))
