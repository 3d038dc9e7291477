"""Counts for a large vocabulary (`model.contexts = "words"`), and the layers that read them.

One table E serves the input, the output and the counts. With h the final state, and a sum over a
shortlist of the position's 16 likeliest tokens by the counts alone:

    x         = 4·E[token] + W·Σ (√p + f_far / 8)·E[w] + W_s·summary
    logit(w) += Σ g_k(h)·f_k(w)

`kernels.words` defines the features f. The cache reads the text itself, and needs no index.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import TOKEN, Bytes, Ints, Longs, Matrix, Tokens, Windows
from agpt_core.counts.contexts import CACHE_SPECS, SHORTLIST
from agpt_core.counts.prior import FollowerIndex, Prior, SparsePrior
from agpt_core.counts.reader import Counts, IndexedText
from agpt_core.kernels import words
from agpt_core.kernels.emit import LANES
from agpt_core.kernels.matmul import ADD, TRANSPOSE_A, product
from agpt_core.kernels.sampled import TokenRows, add_weighted_rows, add_weighted_rows_backward
from agpt_core.nn.batch import Batch
from agpt_core.nn.layers import Dropout, Linear
from agpt_core.nn.parameters import Parameter
from agpt_core.nn.tape import Tape

_INPUT_SCALE = 4
_INITIAL_GATES = (1.0, 0.0, 0.2, 0.2, 0.2, 0.2, 0.2)
_NEGLIGIBLE = -30  # a count's weight below e to this power is 0, and never a denormal


class WordFeatures(NamedTuple):
    """One row for each input token of a batch, describing the token after it."""

    own: TokenRows
    """[rows, shortlist], and in training the target as a last column."""
    features: Matrix
    """[rows, features × pitch]: of the shared tokens, then the row's own, then padding."""
    input_weights: Matrix
    """[rows, shortlist]"""
    summary: Matrix
    prior: SparsePrior
    tokens: Tokens
    positions: Longs


class _Derived(NamedTuple):
    """Tables that follow from a prior."""

    prior: Prior
    followers: FollowerIndex
    commonest: Windows
    """[folds + 1, shortlist]"""
    log_unigrams: Matrix


class WordCounts(Counts):
    """A prior of `order`, and a cache of the last `recent` tokens unless that is 0."""

    def __init__(self, order: int, recent: int, vocab_size: int) -> None:
        super().__init__(order, 0, CACHE_SPECS["basic"], vocab_size)  # with no n-gram cache
        self.cached = recent
        self.lookback = max(self.lookback, recent + words.REPEAT_SPAN + 1 if recent else 1)
        self.shortlist = min(SHORTLIST, vocab_size)
        self.feature_count = words.FEATURES if recent else words.PRIOR_FEATURES
        self.summary_size = 2 * order - 1 + (2 if recent else 0)
        ages = np.array([[words.NEAR_AGE], [words.far_age(recent)]])
        exponents = np.arange(-recent, words.SEGMENT) / ages
        self._growth = np.where(exponents > _NEGLIGIBLE, np.exp(exponents), 0).astype(np.float32)
        self._derived: _Derived | None = None

    def read_apart(self, windows: Windows) -> IndexedText | None:
        return None if self.cached else super().read_apart(windows)  # its cache has no index to cut

    def _tables(self) -> _Derived:
        prior = self.prior
        if not self._derived or self._derived.prior is not prior:
            index = prior.index_followers(words.MIN_CANDIDATE)
            commonest = np.argsort(-prior.unigrams, kind="stable")[:, : self.shortlist]
            logs = np.log(prior.unigrams)
            self._derived = _Derived(prior, index, commonest.astype(TOKEN), logs)
        return self._derived

    def describe(self, batch: Batch, shared: Ints | None, tape: Tape) -> WordFeatures:
        """The shortlists' features. With `shared` tokens, also theirs and the targets'.

        The arrays are the tape's buffers, and are valid until its next pass.
        """
        batch = self.checked(batch)
        positions = batch.positions().reshape(-1)
        rows = len(positions)
        summary = tape.buffer("words.summary", rows, self.summary_size)
        contexts = self.prior.find_contexts(batch)
        if tape.dropout:
            _drop_contexts(contexts, rows, tape)
        prior = self.prior.predict_sparse(contexts, positions, batch.text.trained, summary)
        own_count = self.shortlist + (shared is not None)
        first = 0 if shared is None else len(shared)
        slot_count = math.ceil((words.SPARE + own_count + self.vocab_size) / LANES + 2) * LANES
        columns = self._integers(tape, "columns", slot_count).view(np.uint16)
        if shared is not None:
            columns[:first] = shared
        own = tape.buffer("words.own", rows, own_count).view(np.int32)
        pitch = math.ceil((first + own_count) / LANES) * LANES
        features = tape.buffer("words.features", rows, self.feature_count * pitch)
        input_weights = tape.buffer("words.input_weights", rows, self.shortlist)
        tables = self._tables()
        words.describe(
            *prior,
            *tables.followers,
            tables.commonest,
            batch.text.tokens,
            positions,
            batch.length,
            *self._cache_state(tape, self.vocab_size, 5),
            self._integers(tape, "is_proposed", self.vocab_size).view(np.uint8),
            self._integers(tape, "candidates", self.vocab_size + 1).view(np.uint16),
            tape.buffer("words.scores", 3, slot_count),
            first,
            columns,
            self._integers(tape, "slots", self.vocab_size).view(np.uint16),
            tape.buffer("words.by_slot", 7, slot_count),
            own,
            features,
            input_weights,
            summary,
        )
        tokens = batch.text.tokens
        return WordFeatures(own, features, input_weights, summary, prior, tokens, positions)

    def add_all_features(
        self, found: WordFeatures, rows: Ints, last: int, gates: Matrix, logits: Matrix, tape: Tape
    ) -> None:
        """Add every token's gated features to the logits of `rows`, the `last` of each window."""
        words.add_all_features(
            *found.prior,
            self._tables().log_unigrams,
            found.tokens,
            found.positions,
            last,
            *self._cache_state(tape, 5, self.vocab_size),
            self._integers(tape, "latest", self.vocab_size),
            self._integers(tape, "candidates", self.vocab_size + 1).view(np.uint16),
            rows,
            gates,
            logits,
        )

    def _cache_state(self, tape: Tape, *work_shape: int) -> tuple[Matrix, Matrix, Ints, Bytes]:
        """A tape's buffers start as zeros, and the kernels leave them so."""
        work = tape.buffer("words.work", *work_shape)
        places = self._growth.shape[1]
        is_repeat = self._integers(tape, "is_repeat", places).view(np.uint8)[:places]
        return self._growth, work, self._integers(tape, "earlier", places), is_repeat

    @staticmethod
    def _integers(tape: Tape, name: str, size: int) -> Ints:
        integers: Ints = tape.buffer(f"words.{name}", size).view(np.int32)
        return integers


def _drop_contexts(contexts: Longs, rows: int, tape: Tape) -> None:
    """Dropout of the prior: a row backs off to the unigram, or to the bigram, each at its rate.

    Otherwise a network that has learned an n-gram can tell from the prior's lack of it that it
    lies in the row's own fold, which is no help on new text.
    """
    kept = Dropout("prior").apply(tape, np.ones((2, rows), np.float32), "mask")
    words.drop_contexts(kept, contexts)


class WordLayers:
    """As `counts.layers.CountLayers`. Its backward pass needs `tape.sample`."""

    def __init__(self, name: str, counts: WordCounts, table: str, width: int) -> None:
        self.name = name
        self.counts = counts
        self.table = table
        self.summary = f"{name}.summary"
        self.read = Linear(f"{name}.read", width, width, "embedding", bias=False)
        self.gates = Linear(f"{name}.gates", width, counts.feature_count, "output")
        weight, bias = self.gates.parameters
        summary_std = 1 / math.sqrt(3 * counts.summary_size)
        self.parameters = [
            replace(self.read.parameters[0], std=1 / math.sqrt(3 * self.read.fan_in)),
            Parameter(self.summary, (counts.summary_size, width), "embedding", summary_std),
            replace(weight, fill=0.0),
            replace(bias, fill=_INITIAL_GATES[: counts.feature_count]),
        ]

    def add_to_input(self, tape: Tape, x: Matrix) -> None:
        """`x` has the table's row for each token of `tape.batch`."""
        assert tape.batch is not None, "counts need to know where the windows stand"
        sample = tape.sample
        found = self.counts.describe(tape.batch, sample.shared if sample else None, tape)
        tape.saved[self.name] = found
        if sample:
            sample.own = found.own
        sums = tape.zeros(f"{self.name}.sums", len(x), self.read.fan_in)
        size = self.counts.shortlist
        add_weighted_rows(found.input_weights, 0, found.own, size, tape.weights[self.table], sums)
        x *= _INPUT_SCALE
        self.read.write(tape, sums, x, ADD)
        tape.run(product, found.summary, tape.weights[self.summary], x, ADD, x)

    def input_backward(self, tape: Tape, d_x: Matrix) -> None:
        """Turns `d_x` into the gradient of the tokens' rows."""
        found = self._features(tape)
        tape.run(product, found.summary, d_x, tape.gradients[self.summary], TRANSPOSE_A, d_x)
        add_weighted_rows_backward(
            found.input_weights,
            0,
            found.own,
            self.counts.shortlist,
            tape.sample.slots.of,
            self.read.backward(tape, d_x),
            tape.gradients[self.table],
        )
        d_x *= _INPUT_SCALE

    def add_to_logits(self, tape: Tape, h: Matrix, output_rows: Ints, logits: Matrix) -> None:
        """`h` and `logits` hold the `output_rows` rows of the input."""
        assert tape.batch is not None
        found = self._features(tape)
        gates = self.gates.forward(tape, h)
        if tape.sample:
            words.add_features(found.features, gates, logits)
        else:
            last = len(output_rows) // len(tape.batch)
            self.counts.add_all_features(found, output_rows, last, gates, logits, tape)

    def logits_backward(self, tape: Tape, d_logits: Matrix, d_h: Matrix) -> None:
        """Adds to `d_h`."""
        d_gates = tape.buffer(f"{self.name}.d_gates", len(d_logits), self.gates.fan_out)
        words.add_features_backward(self._features(tape).features, d_logits, d_gates)
        d_h += self.gates.backward(tape, d_gates)

    def _features(self, tape: Tape) -> WordFeatures:
        found: WordFeatures = tape.saved[self.name]
        return found
