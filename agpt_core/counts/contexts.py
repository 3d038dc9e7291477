"""The contexts of the n-gram cache, and what they cost. This loads no numba."""

import math
from dataclasses import dataclass, replace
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
    copies: Context | None = None
    """A match is a copy, and does not count, if this context of the token after its follower has
    occurred before, with a follower no older than the oldest match read. Counting copies makes each
    repeat of a phrase likelier than the last, until a generation loops."""
    short_histories: float = 0.0
    """The share of training windows that are read as if the text began shortly before them."""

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


_LAST_12 = Context(ContextKind.TOKENS, 12, max_matches=8)
_RICH_V1 = CacheSpec(
    (
        *(Context(ContextKind.TOKENS, size, max_matches=64) for size in (1, 2, 3, 4, 5, 6, 8)),
        _LAST_12,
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
)
CACHE_SPECS = {
    "basic": CacheSpec(
        tuple(Context(ContextKind.TOKENS, size, max_matches=8) for size in (2, 4, 6, 10)),
        weighted=False,
    ),
    "rich": replace(_RICH_V1, copies=_LAST_12, short_histories=0.35),
    "rich-v1": _RICH_V1,
}
COUNTING_BYTES = 20
"""For each token, beside the tables: the trie, and its n-gram of two sizes at a time."""
