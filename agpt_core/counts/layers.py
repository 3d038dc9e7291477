"""The two layers through which a network reads counts, with p the prior and h its final state.

    x      += W_p·√p + W_s·summary + W_r·shares
    logits += g(h)·log p + Σ g_k(h)·strengths_k

The gates g start constant, at 1 for the prior, so an untrained network is close to Kneser-Ney.
"""

from dataclasses import replace

import numpy as np

from agpt_core.base.arrays import Ints, Matrix
from agpt_core.counts.reader import Counts, Features
from agpt_core.kernels.counts import (
    add_followers,
    add_followers_backward,
    add_prior,
    add_prior_backward,
    embed_followers,
    embed_followers_backward,
)
from agpt_core.kernels.matmul import ADD, TRANSPOSE_A, product
from agpt_core.nn.layers import Linear
from agpt_core.nn.parameters import Parameter
from agpt_core.nn.tape import Tape

_INIT_STD = 0.1
_CACHE_GATE_SUM = 1.2  # the sum of the cache's initial gates


class CountLayers:
    """The gates are the prior's, if there is one, and then one for each context's strength."""

    def __init__(self, name: str, counts: Counts, width: int) -> None:
        self.name = name
        self.counts = counts
        self.prior = f"{name}.prior"
        self.summary = f"{name}.summary"
        self.followers = f"{name}.followers"
        shapes = {self.summary: (counts.summary_size, width)}
        gate_biases = []
        if counts.order:
            shapes[self.prior] = counts.vocab_size, width
            gate_biases.append(1.0)
        self.first_gate = len(gate_biases)
        if counts.recent:
            shapes[self.followers] = counts.vocab_size, len(counts.contexts) * width
            strengths = len(counts.contexts) * counts.cache_spec.strengths
            gate_biases += [_CACHE_GATE_SUM / strengths] * strengths
        self.gates = Linear(f"{name}.gates", width, len(gate_biases), "output")
        weight, bias = self.gates.parameters
        self.parameters = [
            *(Parameter(part, shape, "embedding", _INIT_STD) for part, shape in shapes.items()),
            replace(weight, fill=0.0),
            replace(bias, fill=tuple(gate_biases)),
        ]

    def add_to_input(self, tape: Tape, x: Matrix) -> None:
        """`x` has a row for each token of `tape.batch`."""
        assert tape.batch is not None, "counts need to know where the windows stand"
        features = self.counts.features(tape.batch, tape)
        tape.saved[self.name] = features
        sqrt_probs, summary, followers = features
        tape.run(product, summary, tape.weights[self.summary], x, ADD, summary)
        if sqrt_probs is not None:
            tape.run(product, sqrt_probs, tape.weights[self.prior], x, ADD, sqrt_probs)
        if followers is not None:
            rows, contexts, symbols, shares, _ = followers
            embed_followers(rows, contexts, symbols, shares, tape.weights[self.followers], x)

    def input_backward(self, tape: Tape, d_x: Matrix) -> None:
        sqrt_probs, summary, followers = self._features(tape)
        tape.run(product, summary, d_x, tape.gradients[self.summary], TRANSPOSE_A, d_x)
        if sqrt_probs is not None:
            tape.run(product, sqrt_probs, d_x, tape.gradients[self.prior], TRANSPOSE_A, d_x)
        if followers is not None:
            rows, contexts, symbols, shares, _ = followers
            d_table = tape.gradients[self.followers]
            d_table.fill(0)
            embed_followers_backward(rows, contexts, symbols, shares, d_x, d_table)

    def add_to_logits(self, tape: Tape, h: Matrix, output_rows: Ints, logits: Matrix) -> None:
        """`h` and `logits` hold the `output_rows` rows of the input."""
        sqrt_probs, summary, followers = self._features(tape)
        gates = self.gates.forward(tape, h)
        terms = self._whole(tape, len(h)) if tape.sample else logits
        if sqrt_probs is not None:
            add_prior(sqrt_probs, output_rows, gates, terms)
        if followers is not None:
            rows, contexts, symbols, _, strengths = followers
            outputs = _output_indices(output_rows, len(summary))
            add_followers(
                rows, contexts, symbols, strengths, outputs, gates, self.first_gate, terms
            )
        if tape.sample:
            tape.sample.add_columns(terms, logits)

    def logits_backward(self, tape: Tape, d_logits: Matrix, d_h: Matrix) -> None:
        """Adds to `d_h`."""
        sqrt_probs, _, followers = self._features(tape)
        d_gates = tape.zeros(f"{self.name}.d_gates", len(d_logits), self.gates.fan_out)
        if tape.sample:
            d_sampled, d_logits = d_logits, self._whole(tape, len(d_logits))
            tape.sample.add_columns_backward(d_sampled, d_logits)
        if sqrt_probs is not None:
            add_prior_backward(sqrt_probs, d_logits, d_gates)
        if followers is not None:
            rows, contexts, symbols, _, strengths = followers
            add_followers_backward(
                rows, contexts, symbols, strengths, d_logits, self.first_gate, d_gates
            )
        d_h += self.gates.backward(tape, d_gates)

    def _whole(self, tape: Tape, rows: int) -> Matrix:
        """Zeros for every token's logit. These counts are dense, even under a sampled softmax."""
        zeros: Matrix = tape.zeros(f"{self.name}.whole", rows, self.counts.vocab_size)
        return zeros

    def _features(self, tape: Tape) -> Features:
        features: Features = tape.saved[self.name]
        return features


def _output_indices(output_rows: Ints, rows: int) -> Ints:
    """[rows]: each row's index among the sorted `output_rows`, or -1."""
    if len(output_rows) == rows:
        return output_rows
    indices = np.full(rows, -1, np.int32)
    indices[output_rows] = np.arange(len(output_rows))
    return indices
