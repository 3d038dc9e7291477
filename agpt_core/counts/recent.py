"""The n-gram cache (`model.recent`), a cache language model (Kuhn and De Mori, 1990).

A match is an earlier position with the same context, and a follower is the token that came next
there. This file goes in three steps:

1. Each position's context is hashed to a key, from its tokens and their `TokenTraits`.
2. `find_gaps` indexes how far back each key last occurred. A gap depends only on earlier text, so
   one index serves training, scoring and generation.
3. `NgramCache.lookup` follows the gaps to the latest matches, and counts their followers.
"""

import zlib
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import (
    TOKEN,
    Bytes,
    Floats,
    FloatsOut,
    Ints,
    IntsOut,
    Layout,
    Longs,
    LongsOut,
    Matrix,
    MatrixOut,
    Tokens,
    UInt64sOut,
    Windows,
)
from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.counts.contexts import (
    LINE_LOOKBACK,
    PARAGRAPH_LOOKBACK,
    WORD_LOOKBACK,
    CacheSpec,
    Context,
    ContextKind,
)
from agpt_core.kernels.jit import kernel, routine
from agpt_core.kernels.vector import prefetch
from agpt_core.nn.parameters import checked_tensor
from agpt_core.nn.tape import Tape

# A token's class. The last three are letters, and a piece such as " the" starts its word.
_OTHER, _LINE_END, _LOWER, _UPPER, _WORD_START = range(5)


class TokenTraits(NamedTuple):
    """[vocabulary] each: what the word and line contexts need to know of a token's text."""

    classes: Bytes
    letters: Ints
    """A code that tokens share if they differ only in letter case, or by a leading space."""

    @classmethod
    def blank(cls, vocab_size: int) -> "TokenTraits":
        return cls(np.full(vocab_size, _OTHER, np.uint8), np.zeros(vocab_size, np.int32))

    @classmethod
    def of(cls, pieces: Sequence[bytes]) -> "TokenTraits":
        texts = [piece.decode(errors="replace") for piece in pieces]
        letters = [zlib.crc32(text.lstrip(" ").casefold().encode()) >> 1 for text in texts]
        return cls(
            np.array([_token_class(t) for t in texts], np.uint8), np.array(letters, np.int32)
        )

    @classmethod
    def load(cls, tensors: Arrays, vocab_size: int) -> "TokenTraits":
        classes = checked_tensor(tensors, "classes", (vocab_size,), np.uint8)
        return cls(classes, checked_tensor(tensors, "letters", (vocab_size,), np.int32))


def _token_class(text: str) -> int:
    if text.endswith("\n"):
        return _LINE_END
    if not text.lstrip(" ").isalpha():
        return _OTHER
    if text.startswith(" "):
        return _WORD_START
    return _UPPER if text[-1].isupper() else _LOWER


_NO_KEY = np.uint64(0)
"""The key of a position that has no such context."""

_SEED = np.uint64(0x243F6A8885A308D3)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SEPARATOR = -1  # between two parts of a key, and unlike any token or letter


@routine
def _context_key(
    tokens: Tokens, classes: Bytes, letters: Ints, kind: int, size: int, at: int
) -> np.uint64:
    if kind == ContextKind.TOKENS:
        return _hash_tokens(_SEED, tokens, at - size, at) if at >= size else _NO_KEY
    if kind == ContextKind.WORDS:
        return _words_key(tokens, classes, letters, size, at)
    if kind == ContextKind.COLUMN:
        return _column_key(tokens, classes, size, at)
    return _opening_key(tokens, classes, size, at)


@routine
def _hash(key: np.uint64, value: int) -> np.uint64:
    key = (key ^ np.uint64(value)) * _MULTIPLIER
    return key ^ (key >> np.uint64(29))


@routine
def _hash_tokens(key: np.uint64, tokens: Tokens, start: int, stop: int) -> np.uint64:
    for at in range(start, stop):
        key = _hash(key, tokens[np.uintp(at)])
    return key


@routine
def _words_key(tokens: Tokens, classes: Bytes, letters: Ints, picked: int, at: int) -> np.uint64:
    """Between words, the word so far is empty, and the last token stands for it."""
    low = max(0, at - WORD_LOOKBACK)
    key = _SEED
    if classes[tokens[at - 1]] < _LOWER:
        key = _hash(_hash(key, _SEPARATOR), tokens[at - 1])
    while picked:
        while at > low and classes[tokens[at - 1]] >= _LOWER:
            at -= 1
            if picked & 1:
                key = _hash(key, letters[tokens[at]])
            if classes[tokens[at]] == _WORD_START:
                break
        while at > low and classes[tokens[at - 1]] < _LOWER:
            at -= 1
        key = _hash(key, _SEPARATOR)
        picked >>= 1
    return key


@routine
def _line_start(tokens: Tokens, classes: Bytes, at: int) -> int:
    low = max(0, at - LINE_LOOKBACK)
    while at > low and classes[tokens[np.uintp(at - 1)]] != _LINE_END:
        at -= 1
    return at


@routine
def _column_key(tokens: Tokens, classes: Bytes, step: int, at: int) -> np.uint64:
    last = tokens[at - 1]
    key = _hash(_SEED, (at - _line_start(tokens, classes, at) + 1) // step)
    if classes[last] >= _LOWER:
        return _hash(_hash(key, _SEPARATOR), classes[last])
    return _hash(key, last)


@routine
def _follows_blank_line(tokens: Tokens, classes: Bytes, at: int) -> bool:
    return at >= 2 and classes[tokens[at - 1]] == _LINE_END and classes[tokens[at - 2]] == _LINE_END


@routine
def _opening_key(tokens: Tokens, classes: Bytes, back: int, at: int) -> np.uint64:
    """A paragraph's first line so far, with an earlier one's: in a play, who answers whom."""
    start = _line_start(tokens, classes, at)
    if not _follows_blank_line(tokens, classes, start):
        return _NO_KEY
    key = _hash(_hash_tokens(_SEED, tokens, start, at), _SEPARATOR)
    low = max(0, at - PARAGRAPH_LOOKBACK) + 2
    while back and start > low:
        start -= 1
        if _follows_blank_line(tokens, classes, start):
            back -= 1
    if back:
        return _NO_KEY
    stop = start
    while classes[tokens[stop]] != _LINE_END:
        stop += 1
    return _hash_tokens(key, tokens, start, stop)


Gaps = Annotated[NDArray[np.int32], Layout("int32", 2)]
"""[contexts, tokens + 1]: the distance back to the context's last occurrence, or 0 for none."""


class _GapIndexer:
    """Finds one context's gaps, with a hash table of the positions within reach."""

    def __init__(self, context: Context, traits: TokenTraits, reach: int, capacity: int) -> None:
        """`capacity` is the most tokens that it will be given."""
        self.context = context
        self.traits = traits
        self.reach = reach
        size = 1 << min(reach, capacity).bit_length()
        self._latest = np.zeros(size, np.int32)
        self._keys = np.zeros(size, np.uint64)
        self._before = np.zeros(size, np.int32)

    def link(self, tokens: Tokens, known: int, gaps: Ints) -> None:
        """Set the gaps that come with the tokens after the first `known`."""
        kind, size, _ = self.context
        classes, letters = self.traits
        table = self._latest, self._keys, self._before
        _link(tokens, classes, letters, int(kind), size, self.reach, known, *table, gaps)

    def link_apart(self, windows: Windows, gaps: Ints) -> None:
        """Set the gaps within each row, which end to end have the places of `gaps`."""
        kind, size, _ = self.context
        classes, letters = self.traits
        table = self._latest, self._keys, self._before
        _link_rows(windows, classes, letters, int(kind), size, self.reach, *table, gaps)


def find_gaps(
    tokens: Tokens,
    contexts: tuple[Context, ...],
    traits: TokenTraits,
    reach: int,
    workspace: Workspace,
) -> Gaps:
    """Index a text, with one thread for each context."""
    gaps = np.zeros((len(contexts), len(tokens) + 1), np.int32)

    def link(row: int) -> None:
        _GapIndexer(contexts[row], traits, reach, len(tokens)).link(tokens, 0, gaps[row])

    parallel_map(link, range(len(contexts)), workspace.threads, workspace.progress)
    return gaps


def find_gaps_apart(
    windows: Windows, contexts: tuple[Context, ...], traits: TokenTraits, reach: int
) -> Gaps:
    """As `find_gaps` of the rows end to end, with each row a text of its own."""
    gaps = np.zeros((len(contexts), windows.size + 1), np.int32)
    for context, own in zip(contexts, gaps, strict=True):
        _GapIndexer(context, traits, reach, windows.shape[1]).link_apart(windows, own)
    return gaps


class IncrementalIndex:
    """A text and its gaps during generation. Both arrays have spare capacity past `length`."""

    def __init__(self, contexts: tuple[Context, ...], traits: TokenTraits, reach: int) -> None:
        self.contexts = contexts
        self.traits = traits
        self.reach = reach
        self.length = 0
        self.tokens = np.zeros(0, TOKEN)

    def extend(self, tokens: Tokens) -> None:
        known = self.length
        self.length += len(tokens)
        if self.length > len(self.tokens):
            self._grow(2 * self.length + 256)
            linked = 0
        else:
            linked = known
        self.tokens[known : self.length] = tokens
        for indexer, gaps in zip(self._indexers, self.gaps, strict=True):
            indexer.link(self.tokens[: self.length], linked, gaps)

    def _grow(self, capacity: int) -> None:
        self.tokens = np.pad(self.tokens, (0, capacity - len(self.tokens)))
        self.gaps = np.zeros((len(self.contexts), capacity + 1), np.int32)
        self._indexers = [
            _GapIndexer(context, self.traits, self.reach, capacity) for context in self.contexts
        ]


@kernel
def _link(
    tokens: Tokens,
    classes: Bytes,
    letters: Ints,
    kind: int,
    size: int,
    reach: int,
    known: int,
    latest: IntsOut,
    keys: UInt64sOut,
    before: IntsOut,
    gaps: IntsOut,
) -> None:
    """A chained hash table over a sliding window, as in LZ77 match finders.

    `latest` holds each bucket's last position. The ring buffers `keys` and `before` hold each
    position's key and its predecessor in the bucket. Position 0 has no context.
    """
    mask = len(keys) - 1
    for at in range(known + 1, len(tokens) + 1):
        key = _context_key(tokens, classes, letters, kind, size, at)
        if key == _NO_KEY:
            continue
        bucket = (key >> np.uint64(32)) & np.uint64(mask)
        oldest = max(1, at - reach)
        match = latest[bucket]
        while match >= oldest and keys[match & mask] != key:
            match = before[match & mask]
        if match >= oldest:
            gaps[at] = at - match
        keys[at & mask] = key
        before[at & mask] = latest[bucket]
        latest[bucket] = at


@kernel
def _link_rows(
    windows: Windows,
    classes: Bytes,
    letters: Ints,
    kind: int,
    size: int,
    reach: int,
    latest: IntsOut,
    keys: UInt64sOut,
    before: IntsOut,
    gaps: IntsOut,
) -> None:
    for row in range(len(windows)):
        latest[:] = 0
        own = gaps[row * windows.shape[1] :]
        _link(windows[row, :-1], classes, letters, kind, size, reach, 0, latest, keys, before, own)


_HALF_AGE = np.float32(1000)  # a match this far back has half the weight
# A token's tally is one integer, so that a match costs one addition: the count in the high bits,
# and the sum of the age weights in fixed point below it.
_COUNT_SHIFT = 48
_FULL_WEIGHT = np.float32(2**36)
_ONE = np.float32(1)


class Followers(NamedTuple):
    """A sparse table with an entry for each token that followed c of a context's n matches."""

    rows: Ints
    contexts: Ints
    symbols: Ints
    shares: Floats
    """[entries]: the relative frequency c / (n + 1)."""
    strengths: Matrix
    """The features that the output gates multiply. [entries, 1]: log(1 + c). If weighted,
    [entries, 3]: log(1 + share / prior) / 2, log(1 + the age-weighted c), and 2 × share."""


class NgramCache:
    """Looks followers up. Its constants are computed once, to hold the GIL less in each batch."""

    def __init__(self, cache_spec: CacheSpec, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.copies = cache_spec.contexts.index(cache_spec.copies) if cache_spec.copies else -1
        self.strengths = cache_spec.strengths
        self.max_matches = np.array(
            [context.max_matches for context in cache_spec.contexts], np.int32
        )
        self.most_matches = int(self.max_matches.max())
        self.max_followers = cache_spec.max_followers(vocab_size)

    def lookup(
        self,
        tokens: Tokens,
        gaps: Gaps,
        positions: Longs,
        reaches: Longs,
        sqrt_probs: Matrix,
        summary: Matrix,
        tape: Tape,
    ) -> Followers:
        """The followers for a row at each of `positions`, at most its `reaches` back.

        Each context also gets some of the last columns of `summary`: log(1 + n) and, if weighted,
        the latest match's recency and the followers' agreement with the prior, `sqrt_probs`.
        """
        capacity = len(positions) * self.max_followers + 1
        indices = tape.buffer("followers.indices", 3, capacity).view(np.int32)
        shares = tape.buffer("followers.shares", capacity)
        strengths = tape.buffer("followers.strengths", capacity, self.strengths)
        entries = indices[0], indices[1], indices[2], shares, strengths
        active = np.empty(len(positions), np.int32)
        ages = tape.buffer("followers.ages", len(positions) * self.most_matches).view(np.int32)
        scratch = active, ages, np.zeros(self.vocab_size, np.int64)
        text = tokens, gaps, self.max_matches, reaches, self.copies
        n_entries = _lookup(*text, positions, sqrt_probs, *scratch, *entries, summary)
        return Followers(*[column[:n_entries] for column in entries])


@routine
def _find_matches(
    tokens: Tokens,
    gaps: Gaps,
    context: int,
    max_matches: int,
    reaches: Longs,
    positions: Longs,
    active: IntsOut,
    ages: IntsOut,
) -> None:
    """ages[row] = the distance back to each of the row's latest matches, and a 0 after the last.

    All rows advance together, so that their cache misses overlap. `active` lists the rows that have
    more matches.
    """
    left = len(positions)
    for row in range(left):
        active[row] = row
    for depth in range(max_matches):
        still_active = 0
        for turn in range(left):
            row = active[np.uintp(turn)]
            cell = np.uintp(row * max_matches + depth)
            age = ages[cell - np.uintp(1)] if depth else 0
            position = positions[np.uintp(row)]
            gap = gaps[np.uintp(context), np.uintp(position - age)]
            found = (gap > 0) & (age + gap <= reaches[np.uintp(row)])
            age += gap
            ages[cell] = age if found else 0
            prefetch(gaps, context * gaps.shape[1] + position - age)
            prefetch(tokens, position - age)
            active[np.uintp(still_active)] = row
            still_active += found
        left = still_active


@kernel
def _lookup(
    tokens: Tokens,
    gaps: Gaps,
    max_matches: Ints,
    reaches: Longs,
    copies: int,
    positions: Longs,
    sqrt_probs: Matrix,
    active: IntsOut,
    ages: IntsOut,
    tallies: LongsOut,
    rows: IntsOut,
    contexts: IntsOut,
    symbols: IntsOut,
    shares: FloatsOut,
    strengths: MatrixOut,
    summary: MatrixOut,
) -> int:
    """Returns how many entries there are. `tallies` starts and ends as zeros.

    `copies` is the row of `gaps` that tells which matches are copies, or -1.
    """
    weighted = strengths.shape[1] > 1
    columns = 3 if weighted else 1
    entries = 0
    for context in range(len(max_matches)):
        _find_matches(tokens, gaps, context, max_matches[context], reaches, positions, active, ages)
        column = summary.shape[1] - (len(max_matches) - context) * columns
        for row in range(len(positions)):
            first = row * max_matches[context]
            stop = first
            while stop < first + max_matches[context] and ages[np.uintp(stop)]:
                stop += 1
            matches = 0
            distinct = 0
            for cell in range(first, stop):
                age = ages[np.uintp(cell)]
                at = positions[row] - age
                if copies >= 0:
                    gap = gaps[np.uintp(copies), np.uintp(at + 1)]
                    if gap > 0 and age + gap <= ages[np.uintp(stop - 1)]:
                        continue
                symbol = np.uintp(tokens[np.uintp(at)])
                # Only a token's first match moves `distinct` on, and that takes no branch.
                symbols[np.uintp(entries + distinct)] = symbol
                distinct += tallies[symbol] == 0
                weight = _FULL_WEIGHT * _HALF_AGE / (_HALF_AGE + np.float32(age))
                tallies[symbol] += (1 << _COUNT_SHIFT) + np.int64(weight)
                matches += 1
            agreement = np.float32(0)
            for _ in range(distinct):
                entry = np.uintp(entries)
                symbol = np.uintp(symbols[entry])
                count = np.float32(tallies[symbol] >> _COUNT_SHIFT)
                weight = np.float32(tallies[symbol] & ((1 << _COUNT_SHIFT) - 1)) / _FULL_WEIGHT
                tallies[symbol] = 0
                share = count / np.float32(matches + 1)
                rows[entry] = row
                contexts[entry] = context
                shares[entry] = share
                if weighted:
                    sqrt_prob = sqrt_probs[row, symbol]
                    agreement += count * sqrt_prob
                    ratio = share / (sqrt_prob * sqrt_prob)
                    strengths[entry, 0] = np.log(_ONE + ratio) / np.float32(2)
                    strengths[entry, 1] = np.log(_ONE + weight)
                    strengths[entry, 2] = share + share
                else:
                    strengths[entry, 0] = np.log(_ONE + count)
                entries += 1
            summary[row, column] = np.log(np.float32(1 + matches))
            if weighted:
                recency = (14 - np.log(np.float32(ages[first]))) / 5 if matches else 0
                summary[row, column + 1] = recency
                summary[row, column + 2] = 2 * agreement / max(matches, 1)
    return entries
