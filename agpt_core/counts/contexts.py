"""The contexts of the n-gram cache, and memory estimates for counts. This loads no numba."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

WORD_LOOKBACK = 64
LINE_LOOKBACK = 100
PARAGRAPH_LOOKBACK = 1024
"""No context reads more tokens than its kind's limit."""
SHORTLIST = 16
"""How many of a position's likeliest tokens a model with `contexts = "words"` reads."""


class ContextKind(IntEnum):
    """What two positions must share to match, and what a context's `size` means."""

    TOKENS = 0
    """The last `size` tokens."""
    WORDS = 1
    """The words that the bits of `size` pick, in any letter case. Bit 0 is the word so far."""
    COLUMN = 2
    """The length of the line so far, in steps of `size`, and the class of the last token."""
    OPENING = 3
    """A paragraph's first line so far, and the first line of the one `size` paragraphs back."""


class Context(NamedTuple):
    """One way of matching a position with earlier ones."""

    kind: ContextKind
    size: int
    max_matches: int
    """How many of its most recent earlier occurrences are read."""

    @property
    def span(self) -> int:
        """The most tokens that it reads."""
        limits = {
            ContextKind.WORDS: WORD_LOOKBACK,
            ContextKind.COLUMN: LINE_LOOKBACK,
            ContextKind.OPENING: PARAGRAPH_LOOKBACK,
        }
        return limits.get(self.kind, self.size)


@dataclass(frozen=True)
class CacheSpec:
    """A value of `model.contexts`. Checkpoints depend on these, so a new one gets a new name."""

    contexts: tuple[Context, ...]
    weighted: bool
    """Whether a follower's count is also weighted by its age, and compared with the prior."""

    @property
    def strengths(self) -> int:
        """The number of output features for each follower."""
        return 3 if self.weighted else 1

    @property
    def summary_width(self) -> int:
        """The number of input features for each context."""
        return 3 if self.weighted else 1

    @property
    def span(self) -> int:
        return max(context.span for context in self.contexts)

    @property
    def needs_token_bytes(self) -> bool:
        return any(context.kind != ContextKind.TOKENS for context in self.contexts)

    def max_followers(self, vocab_size: int) -> int:
        """The most entries that one position can have, over all contexts."""
        return sum(min(context.max_matches, vocab_size) for context in self.contexts)

    def typical_followers(self, vocab_size: int) -> int:
        """A position's entries: on English characters, about 0.6·√m for up to m matches."""
        distinct = (min(math.sqrt(context.max_matches), vocab_size) for context in self.contexts)
        return round(0.6 * sum(distinct))

    def working_bytes(self, reach: int, vocab_size: int, rows: int, tokens: int) -> int:
        """The index of a text, that of the part that is scored, and a batch's followers."""
        indexed = tokens + min(tokens, tokens // 10 + reach)
        return 4 * len(self.contexts) * indexed + 28 * rows * self.max_followers(vocab_size)


CACHE_SPECS = {
    "basic": CacheSpec(
        tuple(Context(ContextKind.TOKENS, size, max_matches=8) for size in (2, 4, 6, 10)),
        weighted=False,
    ),
    "rich": CacheSpec(
        (
            *(Context(ContextKind.TOKENS, size, max_matches=64) for size in (1, 2, 3, 4, 5, 6, 8)),
            Context(ContextKind.TOKENS, 12, max_matches=8),
            Context(ContextKind.TOKENS, 20, max_matches=4),
            Context(ContextKind.WORDS, 0b1, max_matches=128),
            Context(ContextKind.WORDS, 0b11, max_matches=64),
            Context(ContextKind.WORDS, 0b101, max_matches=64),
            Context(ContextKind.WORDS, 0b111, max_matches=8),
            Context(ContextKind.COLUMN, 2, max_matches=32),
            Context(ContextKind.OPENING, 1, max_matches=8),
            Context(ContextKind.OPENING, 2, max_matches=8),
        ),
        weighted=True,
    ),
}


_BYTES_PER_NGRAM = 40  # in the tables, in their parts while they are joined, and in a checkpoint
_BYTES_PER_TOKEN = 20  # the trie, and the n-gram at each position for two sizes at a time
_SMALL_VOCABULARY = 65


def table_bytes(order: int, vocab_size: int, tokens: int) -> int:
    """The estimated peak size of the n-gram tables of a text of `tokens` tokens."""
    sizes = range(1, order + 1)
    return _BYTES_PER_NGRAM * sum(_distinct_ngrams(size, vocab_size, tokens) for size in sizes)


def counting_bytes(tokens: int) -> int:
    """The temporary memory of counting, beside the tables."""
    return _BYTES_PER_TOKEN * tokens


def _distinct_ngrams(size: int, vocab_size: int, tokens: int) -> int:
    """An empirical estimate that fits English and Chinese prose, in characters and in BPE.

    It grows as the square root of the text's length, like Heaps's law for words. A token of a
    larger vocabulary counts as several characters.
    """
    chars_per_token = max(1, math.log(vocab_size, _SMALL_VOCABULARY)) ** 1.5
    return min(
        tokens, vocab_size**size, round(math.sqrt(tokens) * (size * chars_per_token) ** 4 / 4)
    )
