"""The sampled softmax (`train.sampled`), after Bengio and Senécal (2008) and Jean et al. (2015).

In training, a row's normalizer takes its own tokens exactly: its target, and any shortlist. The
other tokens are stood for by a sample that all rows share, each weighted by 1 / its probability of
being drawn. So a step reads and changes only a few rows of the tables that grow with the
vocabulary. `TokenSampler` draws, `SampledOutput` makes the logits, and `RowOptimizer` updates.
"""

import numpy as np

from agpt_core.base.arrays import Doubles, Floats, Ints, Matrix, Tokens
from agpt_core.base.mapped import release
from agpt_core.kernels.matmul import BIAS, TRANSPOSE_A, TRANSPOSE_B, product, sum_rows
from agpt_core.kernels.rows import add_rows_at
from agpt_core.kernels.sampled import (
    TokenRows,
    add_weighted_rows,
    add_weighted_rows_backward,
    assign_slots,
    bias_backward,
    draw_intervals,
    gather_shared,
    own_logits,
    rmsprop_rows,
    sum_squares,
)
from agpt_core.nn.batch import check_tokens
from agpt_core.nn.parameters import Parameters, aligned_zeros
from agpt_core.nn.tape import Tape

_POWER = 0.75
_COUNTED_AT_ONCE = 1 << 20
_DECAY_EVERY = 32
_MIN_SQUARES = 1e-30  # less would decay into denormals, which are slow


class Slots:
    """Numbers the tokens that a gradient has rows for, in the order that they are added."""

    def __init__(self, vocab_size: int) -> None:
        self.of = np.full(vocab_size, -1, np.int32)
        """Each token's slot, or -1."""
        self.count = 0
        self._used = np.empty(vocab_size, np.int32)

    @property
    def used(self) -> Ints:
        """Each slot's token."""
        return self._used[: self.count]

    def add(self, tokens: Ints) -> None:
        self.count = assign_slots(tokens, self.of, self._used, self.count)

    def clear(self) -> None:
        self.of[self.used] = -1
        self.count = 0


class Sample:
    """One pass's shared tokens, and the slots of its tables' gradients.

    It starts as the whole vocabulary in order. The loss is then exact, and each gradient is dense.
    """

    def __init__(self, vocab_size: int) -> None:
        self.shared = np.arange(vocab_size, dtype=np.int32)
        self.log_probs = np.zeros(vocab_size, np.float32)
        """Of each shared token's being drawn."""
        self.slots = Slots(vocab_size)
        self.own: TokenRows = np.empty((0, 1), np.int32)
        """[rows, n]: each row's own tokens. The last is its target."""

    def add_columns(self, whole: Matrix, logits: Matrix) -> None:
        """Add a term of [rows, vocabulary] to the logits of rows that own only their target."""
        logits[:, :-1] += whole.take(self.shared, 1)
        logits[:, -1:] += np.take_along_axis(whole, self.own, 1)

    def add_columns_backward(self, d_logits: Matrix, d_whole: Matrix) -> None:
        """`d_whole` starts as zeros."""
        d_whole[:, self.shared] = d_logits[:, :-1]
        np.put_along_axis(d_whole, self.own, d_logits[:, -1:], 1)


class TokenSampler:
    """Draws `size` distinct tokens.

    A token is drawn with the probability min(1, c·(its count + 1)^0.75), with the c that makes
    these sum to `size`.

    Args:
        tokens: The training text.
        vocab_size: The number of tokens.
        size: How many to draw. More than the vocabulary is all of it.

    Example:
        >>> sample = Sample(vocab_size=4)
        >>> TokenSampler(np.uint16([2] * 99), vocab_size=4, size=2).draw(sample, seed=0)
        >>> int(sample.shared[0]), np.exp(sample.log_probs).astype(float).round(2).tolist()
        (2, [1.0, 0.33])
    """

    def __init__(self, tokens: Tokens, vocab_size: int, size: int) -> None:
        counts = np.ones(vocab_size)
        for start in range(0, len(tokens), _COUNTED_AT_ONCE):
            part = tokens[start : start + _COUNTED_AT_ONCE]
            check_tokens(part, vocab_size)
            counts += np.bincount(part, minlength=vocab_size)
            release(tokens)
        size = min(size, vocab_size)
        self.probs = _inclusion_probabilities(counts**_POWER, size)
        self._log_probs = np.log(self.probs).astype(np.float32)
        self._certain = np.flatnonzero(self.probs == 1).astype(np.int32)
        self._others = np.flatnonzero(self.probs < 1).astype(np.int32)
        self._edges = np.cumsum(np.append(0, self.probs[self._others]))
        units = np.arange(size - len(self._certain) + 1)
        self._firsts = self._edges[1:-1].searchsorted(units, "right")

    def draw(self, sample: Sample, seed: int) -> None:
        picks = np.empty(len(self._firsts) - 1, np.int32)
        draw_intervals(self._edges, self._firsts, seed, picks)
        sample.shared = np.concatenate((self._certain, self._others[picks]))
        sample.log_probs = self._log_probs[sample.shared]


def _inclusion_probabilities(weights: Doubles, size: int) -> Doubles:
    """min(1, c·weights), summing to `size`."""
    if size == len(weights):
        return np.ones(size)
    ascending = np.sort(weights)
    # Entry k is c if the k heaviest are certain. The first that leaves the next below 1 is right.
    scales = (size - np.arange(size)) / np.cumsum(ascending)[::-1][:size]
    probs = scales[np.argmax(scales * ascending[::-1][:size] < 1)] * weights
    return np.where(probs > 1 - 1e-10, 1, probs)


class SampledOutput:
    """The logits of `tape.sample`: [rows, width] → [rows, shared tokens, then own tokens].

    The last column is the target's. A token that a row holds twice is masked in one place. Run both
    passes whole through `tape.run`, since each step has a new sample.

    Args:
        table: The name of the output layer's weights, laid out as [vocabulary, width].
        bias: The name of its bias, or "".
        inputs: The name of the input's table, which may be the same.
    """

    name = "sampled"

    def __init__(self, table: str, bias: str, inputs: str) -> None:
        self.table = table
        self.bias = bias
        self.inputs = inputs

    @property
    def tables(self) -> list[str]:
        """The parameters whose gradients it lays out by slot."""
        return list(dict.fromkeys(filter(None, (self.inputs, self.table, self.bias))))

    def forward(self, tape: Tape, h: Matrix, inputs: Ints, targets: Ints, logits: Matrix) -> None:
        sample: Sample = tape.sample
        shared = sample.shared
        if logits.shape[1] == len(shared) + 1:  # otherwise the counts have set their shortlists
            sample.own = targets[:, None]
        own = sample.own
        sample.slots.clear()
        for tokens in (shared, own.reshape(-1), inputs):
            sample.slots.add(tokens)
        table = tape.weights[self.table]
        bias = tape.weights[self.bias] if self.bias else tape.buffer("no_bias", 1, len(table))
        # The rows after the shared ones stay 0, so that one product serves all the columns.
        vectors = tape.buffer(f"{self.name}.vectors", logits.shape[1], h.shape[1])
        offsets = tape.buffer(f"{self.name}.offsets", 1, logits.shape[1])
        gather_shared(table, bias, shared, sample.log_probs, vectors, offsets)
        tape.run(product, h, vectors, logits, TRANSPOSE_B | BIAS, offsets)
        own_logits(h, table, bias, own, sample.slots.of, logits)
        tape.saved[self.name] = h, vectors

    def backward(self, tape: Tape, d_logits: Matrix, d_h: Matrix) -> None:
        """Sets `d_h`, and the gradients of `tables`, to which the input's layers then add."""
        sample: Sample = tape.sample
        h, vectors = tape.saved[self.name]
        own = sample.own
        slots = sample.slots
        first = len(sample.shared)
        for name in self.tables:
            as_rows(tape.gradients[name], len(slots.of))[: slots.count] = 0
        tape.run(product, d_logits, vectors, d_h, 0, h)
        add_weighted_rows(d_logits, first, own, own.shape[1], tape.weights[self.table], d_h)
        d_table = tape.gradients[self.table]
        d_vectors = tape.buffer(f"{self.name}.d_vectors", *vectors.shape)
        tape.run(product, d_logits, h, d_vectors, TRANSPOSE_A, h)
        d_table[:first] = d_vectors[:first]
        add_weighted_rows_backward(d_logits, first, own, own.shape[1], slots.of, h, d_table)
        if self.bias:
            sums = tape.buffer(f"{self.name}.offsets", 1, d_logits.shape[1])
            sum_rows(d_logits, sums)
            bias_backward(sums, d_logits, own, slots.of, tape.gradients[self.bias])

    def inputs_backward(self, tape: Tape, inputs: Ints, d_x: Matrix) -> None:
        """The backward pass of the embedding, by slot."""
        add_rows_at(d_x, tape.sample.slots.of.take(inputs), tape.gradients[self.inputs])


def as_rows(table: Matrix, vocab_size: int) -> Matrix:
    """[vocabulary, width], also for a bias."""
    return table.reshape(vocab_size, -1)


class RowOptimizer:
    """RMSProp with one second moment for each row of a table, and decoupled weight decay.

    It has no momentum, so a row with no gradient stays as it is, and is skipped. The weights and
    the second moments decay all at once, every 32 steps.

    Args:
        parameters: A model's weights.
        tables: The names of those that have a row for each token.
        vocab_size: The number of tokens.
    """

    def __init__(self, parameters: Parameters, tables: list[str], vocab_size: int) -> None:
        self.tables = {name: as_rows(parameters.weights[name], vocab_size) for name in tables}
        self._decayed = [
            p.name for p in parameters.declared if p.name in tables and p.role != "bias"
        ]
        self.squares = {name: aligned_zeros(vocab_size) for name in tables}
        """Each row's decayed sum of its gradient's mean square."""
        self._slots = Slots(vocab_size)
        self._sums = {
            name: aligned_zeros(table.size).reshape(table.shape)
            for name, table in self.tables.items()
        }

    def add(self, sample: Sample, gradients: dict[str, Matrix]) -> None:
        """Add a pass's gradients to the step's."""
        slots = self._slots
        known = slots.count
        slots.add(sample.slots.used)
        index = slots.of.take(sample.slots.used)
        for name, sums in self._sums.items():
            sums[known : slots.count] = 0
            add_rows_at(as_rows(gradients[name], len(sums)), index, sums)

    def squared_norm(self) -> float:
        return sum(sum_squares(sums[: self._slots.count]) for sums in self._sums.values())

    def step(self, step: int, lr: float, beta2: float, decay: float, clip_factor: float) -> None:
        """Apply the step's gradient, and clear it. `step` counts from 1."""
        periods, within = divmod(step - 1, _DECAY_EVERY)
        kept = beta2**_DECAY_EVERY
        steps_summed = within + 1 + _DECAY_EVERY * kept * (1 - kept**periods) / (1 - kept)
        for name, table in self.tables.items():
            gradient = self._sums[name]
            squares = self.squares[name]
            rmsprop_rows(table, self._slots.used, gradient, squares, steps_summed, lr, clip_factor)
            if step % _DECAY_EVERY == 0:
                squares *= kept
                squares[squares < _MIN_SQUARES] = 0
                if decay and name in self._decayed:
                    table *= np.float32(1 - lr * decay) ** _DECAY_EVERY
        self._slots.clear()

    def state(self) -> dict[str, Floats]:
        return {f"squares.{name}": squares for name, squares in self.squares.items()}
