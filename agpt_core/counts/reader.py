"""A model's prior and n-gram cache, and the features that they give for a batch."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Longs, Matrix, Tokens, Windows
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace, digest
from agpt_core.counts.contexts import CacheSpec
from agpt_core.counts.prior import Prior, count_prior
from agpt_core.counts.recent import (
    Followers,
    Gaps,
    IncrementalIndex,
    NgramCache,
    TokenTraits,
    find_gaps,
    find_gaps_apart,
)
from agpt_core.nn.batch import Batch, Text, check_tokens
from agpt_core.nn.tape import Tape

_PREFIX = "counts.tables."
_NOT_BUILT = "Call the model's `build` with its training text first."


class Features(NamedTuple):
    """One row for each input token of a batch, describing the token after it."""

    sqrt_probs: Matrix | None
    """[rows, vocabulary]: the square root of the prior."""
    summary: Matrix
    """[rows, summary_size]: log-counts of the prior's contexts, then of the cache's matches."""
    followers: Followers | None


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexedText(Text):
    """A text with the n-gram cache's index of it."""

    span: range
    """Where windows may lie."""
    origin: int
    """The position that `gaps` starts from."""
    gaps: Gaps


class _Index(NamedTuple):
    origin: int
    tokens: Tokens
    """A copy of the text from `origin` on."""
    gaps: Gaps
    traits: TokenTraits


class Counts:
    """A prior of `order`, and an n-gram cache over the last `recent` tokens. 0 turns either off."""

    def __init__(self, order: int, recent: int, cache_spec: CacheSpec, vocab_size: int) -> None:
        self.order = order
        self.recent = recent
        self.cache_spec = cache_spec
        self.contexts = cache_spec.contexts if recent else ()
        self.vocab_size = vocab_size
        self.summary_size = order + len(self.contexts) * cache_spec.summary_width
        self.lookback = max(1, order - 1, recent + cache_spec.span if recent else 0)
        """The most tokens before a position that its features depend on."""
        self._cache = NgramCache(cache_spec, vocab_size)
        self._prior: Prior | None = None
        self._traits: TokenTraits | None = None
        self._indexes: deque[_Index] = deque(maxlen=3)  # training, validation and scoring

    @property
    def prior(self) -> Prior:
        if self._prior is None:
            raise InputError("The model's prior has counted no text.", _NOT_BUILT)
        return self._prior

    @property
    def traits(self) -> TokenTraits:
        if not (self.recent and self.cache_spec.needs_token_bytes):
            return TokenTraits.blank(self.vocab_size)
        if self._traits is None:
            raise InputError(
                "The model reads words, and has not been given its tokens' bytes.",
                "Call its `set_token_bytes` with the tokenizer's pieces first.",
            )
        return self._traits

    def set_token_bytes(self, pieces: Sequence[bytes]) -> None:
        if self.recent and self.cache_spec.needs_token_bytes:
            self._traits = TokenTraits.of([pieces[token] for token in range(self.vocab_size)])

    def build(self, tokens: Tokens, workspace: Workspace) -> None:
        """Count and index the text that the model is about to be trained on."""
        check_tokens(tokens, self.vocab_size)
        if self.order:
            self._prior = count_prior(tokens, self.order, self.vocab_size, workspace, self._prior)
        self.index(tokens, range(len(tokens)), workspace)

    def index(self, tokens: Tokens, span: range, workspace: Workspace) -> None:
        """Keep the index for windows within `span`, so that `read` need not make it."""
        origin = max(0, span.start - self.lookback)
        reached = np.ascontiguousarray(tokens[origin : span.stop])
        if not self.recent or self._kept_index(reached, origin):
            return
        check_tokens(reached, self.vocab_size)
        inputs = {
            "tokens": digest(reached),
            "contexts": [[int(kind), size] for kind, size, _ in self.contexts],
            "spelling": [digest(table) for table in self.traits],
            "reach": min(self.recent, len(reached)),
        }

        def build() -> Arrays:
            return {"tokens": reached.copy(), "gaps": self._gaps(reached, workspace)}

        cached = workspace.cached("followers", inputs, build)
        self._indexes.append(_Index(origin, cached["tokens"], cached["gaps"], self.traits))

    def _kept_index(self, reached: Tokens, origin: int) -> _Index | None:
        """One whose text has the tokens `reached` from `origin` on. No others have a say."""
        for index in self._indexes:
            same = index.tokens[origin - index.origin :][: len(reached)]
            is_alike = index.origin <= origin and np.array_equal(same, reached)
            if is_alike and np.array_equal(index.traits, self.traits):
                return index
        return None

    def _gaps(self, tokens: Tokens, workspace: Workspace) -> Gaps:
        return find_gaps(tokens, self.contexts, self.traits, self.recent, workspace)

    def read(self, tokens: Tokens, span: range | None, *, training: bool) -> IndexedText:
        """Index as much of a text as windows within `span` can reach."""
        tokens = np.ascontiguousarray(tokens)
        span = range(len(tokens)) if span is None else span
        span = range(max(0, span.start), min(span.stop, len(tokens)))
        origin = max(0, span.start - self.lookback)
        reached = tokens[origin : span.stop]
        check_tokens(reached, self.vocab_size)
        counted = 0
        if self.order and span.start < self.prior.text_length[0]:
            counted = self.prior.counted_in(tokens)
        if training and self.order and counted != len(tokens):
            raise InputError(
                "The model's prior was counted from another text, so it cannot be cross-fitted.",
                _NOT_BUILT,
            )
        if index := self._kept_index(reached, origin):
            origin, gaps = index.origin, index.gaps
        else:
            gaps = self._gaps(reached, Workspace())
        trained = len(tokens) if training else counted
        return IndexedText(tokens, trained, span=span, origin=origin, gaps=gaps)

    def read_apart(self, windows: Windows) -> IndexedText | None:
        """Index each row alone. No gap then leads out of its row."""
        tokens = windows.reshape(-1)
        check_tokens(tokens, self.vocab_size)
        gaps = find_gaps_apart(windows, self.contexts, self.traits, self.recent)
        return IndexedText(tokens, span=range(len(tokens)), origin=0, gaps=gaps)

    def checked(self, batch: Batch) -> Batch:
        """The batch as the kernels take it, if it lies within what `read` prepared."""
        text = batch.text
        starts = np.ascontiguousarray(batch.starts, np.int64)
        if not isinstance(text, IndexedText):
            raise InputError("This text has no index.", "Prepare it with the model's `read`.")
        listed = starts.tolist()  # faster than numpy on a few values
        if min(listed) < text.span.start or max(listed) + batch.length > text.span.stop:
            raise InputError("A window lies outside the part of the text that was read.")
        return Batch(text, starts, batch.length, batch.histories)

    def features(self, batch: Batch, tape: Tape | None = None) -> Features:
        """With a `tape`, the arrays are its buffers, and are valid until its next pass."""
        batch = self.checked(batch)
        text = batch.text
        assert isinstance(text, IndexedText)
        tape = tape or Tape({})
        positions = batch.positions().reshape(-1)
        rows = len(positions)
        summary = tape.buffer("counts.summary", rows, self.summary_size)
        sqrt_probs = tape.buffer("counts.roots", rows if self.order else 0, self.vocab_size)
        followers = None
        if self.order:
            self.prior.predict(batch, positions, sqrt_probs, summary)
        if self.recent:
            tokens = text.tokens[text.origin :]
            places = positions - text.origin if text.origin else positions
            followers = self._cache.lookup(
                tokens, text.gaps, places, self._reaches(batch), sqrt_probs, summary, tape
            )
        return Features(sqrt_probs if self.order else None, summary, followers)

    def _reaches(self, batch: Batch) -> Longs:
        """[rows]: the greatest age of a match. A history's first token follows nothing."""
        return np.minimum(batch.readable() - 1, self.recent, dtype=np.int64).reshape(-1)

    def generated_text(self, window: int) -> "GeneratedText":
        """An empty text, for windows of at most `window` tokens."""
        index = IncrementalIndex(self.contexts, self.traits, self.recent)
        return GeneratedText(index, self.lookback + window)

    def tensors(self) -> Arrays:
        tensors = dict(self.prior.tensors()) if self.order else {}
        if self.recent and self.cache_spec.needs_token_bytes:
            tensors |= self.traits._asdict()
        return {_PREFIX + name: tensor for name, tensor in tensors.items()}

    def token_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that grow with the vocabulary."""
        return {_PREFIX + name: (self.vocab_size,) for name in TokenTraits._fields}

    def load(self, tensors: Arrays) -> None:
        names = [name for name in tensors if name.startswith(_PREFIX)]
        own = {name.removeprefix(_PREFIX): tensors[name] for name in names}
        if self.order:
            self._prior = Prior(own, self.order, self.vocab_size)
        if self.recent and self.cache_spec.needs_token_bytes:
            self._traits = TokenTraits.load(own, self.vocab_size)


class GeneratedText:
    """A text that a decoder extends, indexed as it grows."""

    def __init__(self, index: IncrementalIndex, reach: int) -> None:
        self._index = index
        self._reach = reach

    def extend(self, tokens: Tokens) -> None:
        self._index.extend(tokens[-self._reach :])  # the start of a long prompt has no say

    def final_batch(self, length: int) -> Batch:
        """One window, of the last `length` tokens."""
        index = self._index
        span = range(index.length)
        text = IndexedText(index.tokens, span=span, origin=0, gaps=index.gaps)
        return Batch(text, np.array([index.length - length]), length)
