"""The n-gram cache (`model.recent`): what came next at the latest places with the same context.

Following these gaps lists a context's latest places. A gap depends on the text before its position
alone, so one index serves training, scoring and generation.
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
    WordsOut,
)
from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.counts.contexts import LINE_BACK, PARAGRAPHS_BACK, WORDS_BACK, Context, Design, Kind
from agpt_core.kernels.jit import kernel, routine
from agpt_core.nn.parameters import checked_tensor
from agpt_core.nn.tape import Tape
from agpt_core.trie.prefetch import prefetch

# A token's class. The last three are letters, and a piece such as " the" starts its word.
OTHER, LINE_END, LOWER, UPPER, WORD_START = range(5)


class Spelling(NamedTuple):
    classes: Bytes
    letters: Ints
    """A code that tokens share if they differ only in letter case, or by a leading space."""

    @classmethod
    def blank(cls, vocab_size: int) -> "Spelling":
        return cls(np.full(vocab_size, OTHER, np.uint8), np.zeros(vocab_size, np.int32))

    @classmethod
    def of(cls, pieces: Sequence[bytes]) -> "Spelling":
        texts = [piece.decode(errors="replace") for piece in pieces]
        letters = [zlib.crc32(text.lstrip(" ").casefold().encode()) >> 1 for text in texts]
        return cls(np.array([_class(t) for t in texts], np.uint8), np.array(letters, np.int32))

    @classmethod
    def load(cls, tensors: Arrays, vocab_size: int) -> "Spelling":
        classes = checked_tensor(tensors, "classes", (vocab_size,), np.uint8)
        return cls(classes, checked_tensor(tensors, "letters", (vocab_size,), np.int32))


def _class(text: str) -> int:
    if text.endswith("\n"):
        return LINE_END
    if not text.lstrip(" ").isalpha():
        return OTHER
    if text.startswith(" "):
        return WORD_START
    return UPPER if text[-1].isupper() else LOWER


NO_KEY = np.uint64(0)
"""Of a position that has no such context."""

_SEED = np.uint64(0x243F6A8885A308D3)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_BREAK = -1  # between two parts of a key, and unlike any token or letter


@routine
def context_key(
    tokens: Tokens, classes: Bytes, letters: Ints, kind: int, size: int, at: int
) -> np.uint64:
    if kind == Kind.TOKENS:
        return _with_tokens(_SEED, tokens, at - size, at) if at >= size else NO_KEY
    if kind == Kind.WORDS:
        return _words_key(tokens, classes, letters, size, at)
    if kind == Kind.COLUMN:
        return _column_key(tokens, classes, size, at)
    return _opening_key(tokens, classes, size, at)


@routine
def _with(key: np.uint64, value: int) -> np.uint64:
    key = (key ^ np.uint64(value)) * _ODD
    return key ^ (key >> np.uint64(29))


@routine
def _with_tokens(key: np.uint64, tokens: Tokens, start: int, stop: int) -> np.uint64:
    for at in range(start, stop):
        key = _with(key, tokens[np.uintp(at)])
    return key


@routine
def _words_key(tokens: Tokens, classes: Bytes, letters: Ints, picked: int, at: int) -> np.uint64:
    """Between words, the word so far is empty, and the last token stands for it."""
    low = max(0, at - WORDS_BACK)
    key = _SEED
    if classes[tokens[at - 1]] < LOWER:
        key = _with(_with(key, _BREAK), tokens[at - 1])
    while picked:
        while at > low and classes[tokens[at - 1]] >= LOWER:
            at -= 1
            if picked & 1:
                key = _with(key, letters[tokens[at]])
            if classes[tokens[at]] == WORD_START:
                break
        while at > low and classes[tokens[at - 1]] < LOWER:
            at -= 1
        key = _with(key, _BREAK)
        picked >>= 1
    return key


@routine
def _line_start(tokens: Tokens, classes: Bytes, at: int) -> int:
    low = max(0, at - LINE_BACK)
    while at > low and classes[tokens[np.uintp(at - 1)]] != LINE_END:
        at -= 1
    return at


@routine
def _column_key(tokens: Tokens, classes: Bytes, step: int, at: int) -> np.uint64:
    last = tokens[at - 1]
    key = _with(_SEED, (at - _line_start(tokens, classes, at) + 1) // step)
    if classes[last] >= LOWER:
        return _with(_with(key, _BREAK), classes[last])
    return _with(key, last)


@routine
def _follows_blank_line(tokens: Tokens, classes: Bytes, at: int) -> bool:
    return at >= 2 and classes[tokens[at - 1]] == LINE_END and classes[tokens[at - 2]] == LINE_END


@routine
def _opening_key(tokens: Tokens, classes: Bytes, back: int, at: int) -> np.uint64:
    """In a play, this knows who usually answers whom."""
    start = _line_start(tokens, classes, at)
    if not _follows_blank_line(tokens, classes, start):
        return NO_KEY
    key = _with(_with_tokens(_SEED, tokens, start, at), _BREAK)
    low = max(0, at - PARAGRAPHS_BACK) + 2
    while back and start > low:
        start -= 1
        if _follows_blank_line(tokens, classes, start):
            back -= 1
    if back:
        return NO_KEY
    stop = start
    while classes[tokens[stop]] != LINE_END:
        stop += 1
    return _with_tokens(key, tokens, start, stop)


Gaps = Annotated[NDArray[np.int32], Layout("int32", 2)]
"""[context, position], up to the position after the last token. 0 is for none within reach."""


class _Linker:
    """Finds one context's gaps, with a hash table of the places that are within reach."""

    def __init__(self, context: Context, spelling: Spelling, reach: int, most: int) -> None:
        """It will be given `most` tokens at most."""
        self.context = context
        self.spelling = spelling
        self.reach = reach
        size = 1 << min(reach, most).bit_length()
        self._latest = np.zeros(size, np.int32)
        self._keys = np.zeros(size, np.uint64)
        self._before = np.zeros(size, np.int32)

    def link(self, tokens: Tokens, known: int, gaps: Ints) -> None:
        """Set the gaps that come with the tokens after the first `known`."""
        kind, size, _ = self.context
        classes, letters = self.spelling
        table = self._latest, self._keys, self._before
        _link(tokens, classes, letters, int(kind), size, self.reach, known, *table, gaps)


def find_gaps(
    tokens: Tokens,
    contexts: tuple[Context, ...],
    spelling: Spelling,
    reach: int,
    workspace: Workspace,
) -> Gaps:
    gaps = np.zeros((len(contexts), len(tokens) + 1), np.int32)

    def link(row: int) -> None:
        _Linker(contexts[row], spelling, reach, len(tokens)).link(tokens, 0, gaps[row])

    parallel_map(link, range(len(contexts)), workspace.threads, workspace.progress)
    return gaps


class GrowingIndex:
    """A text and its gaps, as it is written. Both have room to spare, past `length`."""

    def __init__(self, contexts: tuple[Context, ...], spelling: Spelling, reach: int) -> None:
        self.contexts = contexts
        self.spelling = spelling
        self.reach = reach
        self.length = 0
        self.tokens = np.zeros(0, TOKEN)

    def extend(self, tokens: Tokens) -> None:
        known = self.length
        self.length += len(tokens)
        if self.length > len(self.tokens):
            self._make_room(2 * self.length + 256)
            linked = 0
        else:
            linked = known
        self.tokens[known : self.length] = tokens
        for linker, gaps in zip(self._linkers, self.gaps, strict=True):
            linker.link(self.tokens[: self.length], linked, gaps)

    def _make_room(self, most: int) -> None:
        self.tokens = np.pad(self.tokens, (0, most - len(self.tokens)))
        self.gaps = np.zeros((len(self.contexts), most + 1), np.int32)
        self._linkers = [
            _Linker(context, self.spelling, self.reach, most) for context in self.contexts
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
    keys: WordsOut,
    before: IntsOut,
    gaps: IntsOut,
) -> None:
    """`latest` holds each bucket's last place. The rings `keys` and `before` hold, for each place
    within reach, its key and its bucket's place before it. Position 0 has no context."""
    mask = len(keys) - 1
    for at in range(known + 1, len(tokens) + 1):
        key = context_key(tokens, classes, letters, kind, size, at)
        if key == NO_KEY:
            continue
        bucket = (key >> np.uint64(32)) & np.uint64(mask)
        oldest = max(1, at - reach)
        place = latest[bucket]
        while place >= oldest and keys[place & mask] != key:
            place = before[place & mask]
        if place >= oldest:
            gaps[at] = at - place
        keys[at & mask] = key
        before[at & mask] = latest[bucket]
        latest[bucket] = at


_HALF_AGE = np.float32(1000)  # a place this far back weighs half
# A token's tally is one integer, which takes one quick addition for each place: its count, and
# below that its places' weights in fixed point.
_COUNT_SHIFT = 48
_FULL_WEIGHT = np.float32(2**36)
_ONE = np.float32(1)


class Followers(NamedTuple):
    """An entry for each token that followed a row's context: c times in that context's n places."""

    rows: Ints
    contexts: Ints
    symbols: Ints
    shares: Floats
    """c / (n + 1)"""
    strengths: Matrix
    """[entry, 1]: log(1 + c). Or in a weighed design, with p the token's prior, [entry, 3]:
    log(1 + share / p) / 2, log(1 + c with each place weighed by its age), and 2 × share."""


class FollowerLister:
    """Works out once what every batch needs, since threads take turns at Python code."""

    def __init__(self, design: Design, reach: int, vocab_size: int) -> None:
        self.reach = reach
        self.vocab_size = vocab_size
        self.strengths = design.strengths
        self.kept = np.array([context.kept for context in design.contexts], np.int32)
        self.most_places = int(self.kept.max())
        self.most_followers = design.most_followers(vocab_size)

    def list(
        self,
        tokens: Tokens,
        gaps: Gaps,
        positions: Longs,
        roots: Matrix,
        summary: Matrix,
        tape: Tape,
    ) -> Followers:
        """The followers for a row at each of `positions`. Only a weighed design reads `roots`, √p.

        Each context gets some of the last columns of `summary`: log(1 + n) and, in a weighed
        design, how fresh its latest place is and how well its followers agree with the prior.
        """
        most = len(positions) * self.most_followers + 1
        indices = tape.buffer("followers.indices", 3, most).view(np.int32)
        shares = tape.buffer("followers.shares", most)
        strengths = tape.buffer("followers.strengths", most, self.strengths)
        entries = indices[0], indices[1], indices[2], shares, strengths
        going = np.empty(len(positions), np.int32)
        ages = tape.buffer("followers.ages", len(positions) * self.most_places).view(np.int32)
        scratch = going, ages, np.zeros(self.vocab_size, np.int64)
        text = tokens, gaps, self.kept, self.reach
        listed = _list(*text, positions, roots, *scratch, *entries, summary)
        return Followers(*[column[:listed] for column in entries])


@routine
def _walk(
    tokens: Tokens,
    gaps: Gaps,
    context: int,
    kept: int,
    reach: int,
    positions: Longs,
    going: IntsOut,
    ages: IntsOut,
) -> None:
    """ages[row, :kept] = how far back each of the row's latest places is, and a 0 after the last.

    All rows take a step together. Each step waits on memory, and this way their waits overlap.
    `going` lists the rows that have more places.
    """
    left = len(positions)
    for row in range(left):
        going[row] = row
    for depth in range(kept):
        still = 0
        for turn in range(left):
            row = going[np.uintp(turn)]
            cell = np.uintp(row * kept + depth)
            age = ages[cell - np.uintp(1)] if depth else 0
            position = positions[np.uintp(row)]
            gap = gaps[np.uintp(context), np.uintp(position - age)]
            found = (gap > 0) & (age + gap <= reach)
            age += gap
            ages[cell] = age if found else 0
            prefetch(gaps, context * gaps.shape[1] + position - age)
            prefetch(tokens, position - age)
            going[np.uintp(still)] = row
            still += found
        left = still


@kernel
def _list(
    tokens: Tokens,
    gaps: Gaps,
    kept: Ints,
    reach: int,
    positions: Longs,
    roots: Matrix,
    going: IntsOut,
    ages: IntsOut,
    tallies: LongsOut,
    rows: IntsOut,
    contexts: IntsOut,
    symbols: IntsOut,
    shares: FloatsOut,
    strengths: MatrixOut,
    summary: MatrixOut,
) -> int:
    """Returns how many entries there are. `tallies` starts and ends as zeros."""
    weighed = strengths.shape[1] > 1
    columns = 3 if weighed else 1
    entries = 0
    for context in range(len(kept)):
        _walk(tokens, gaps, context, kept[context], reach, positions, going, ages)
        column = summary.shape[1] - (len(kept) - context) * columns
        for row in range(len(positions)):
            first = row * kept[context]
            places = 0
            distinct = 0
            while places < kept[context] and ages[np.uintp(first + places)]:
                age = ages[np.uintp(first + places)]
                symbol = np.uintp(tokens[np.uintp(positions[row] - age)])
                # Only a token's first place moves `distinct` on, and that takes no branch.
                symbols[np.uintp(entries + distinct)] = symbol
                distinct += tallies[symbol] == 0
                weight = _FULL_WEIGHT * _HALF_AGE / (_HALF_AGE + np.float32(age))
                tallies[symbol] += (1 << _COUNT_SHIFT) + np.int64(weight)
                places += 1
            agreement = np.float32(0)
            for _ in range(distinct):
                entry = np.uintp(entries)
                symbol = np.uintp(symbols[entry])
                count = np.float32(tallies[symbol] >> _COUNT_SHIFT)
                weight = np.float32(tallies[symbol] & ((1 << _COUNT_SHIFT) - 1)) / _FULL_WEIGHT
                tallies[symbol] = 0
                share = count / np.float32(places + 1)
                rows[entry] = row
                contexts[entry] = context
                shares[entry] = share
                if weighed:
                    root = roots[row, symbol]
                    agreement += count * root
                    strengths[entry, 0] = np.log(_ONE + share / (root * root)) / np.float32(2)
                    strengths[entry, 1] = np.log(_ONE + weight)
                    strengths[entry, 2] = share + share
                else:
                    strengths[entry, 0] = np.log(_ONE + count)
                entries += 1
            summary[row, column] = np.log(np.float32(1 + places))
            if weighed:
                freshness = (14 - np.log(np.float32(ages[first]))) / 5 if places else 0
                summary[row, column + 1] = freshness
                summary[row, column + 2] = 2 * agreement / max(places, 1)
    return entries
