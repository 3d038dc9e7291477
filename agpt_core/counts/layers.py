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

_SPREAD = 0.1
_FOLLOWERS_TRUST = 1.2  # what their gates add up to at first


class CountLayers:
    """The gates are the prior's, if there is one, and then those of each context's strengths."""

    def __init__(self, name: str, counts: Counts, width: int) -> None:
        self.name = name
        self.counts = counts
        self.prior = f"{name}.prior"
        self.summary = f"{name}.summary"
        self.followers = f"{name}.followers"
        shapes = {self.summary: (counts.summary_size, width)}
        trust = []
        if counts.order:
            shapes[self.prior] = counts.vocab_size, width
            trust.append(1.0)
        self.first_gate = len(trust)
        if counts.recent:
            shapes[self.followers] = counts.vocab_size, len(counts.contexts) * width
            strengths = len(counts.contexts) * counts.design.strengths
            trust += [_FOLLOWERS_TRUST / strengths] * strengths
        self.gates = Linear(f"{name}.gates", width, len(trust), "output")
        weight, bias = self.gates.parameters
        self.parameters = [
            *(Parameter(part, shape, "embedding", _SPREAD) for part, shape in shapes.items()),
            replace(weight, fill=0.0),
            replace(bias, fill=tuple(trust)),
        ]

    def add_to_input(self, tape: Tape, x: Matrix) -> None:
        """`x` has a row for each token of `tape.batch`."""
        assert tape.batch is not None, "counts need to know where the windows stand"
        features = self.counts.features(tape.batch, tape)
        tape.saved[self.name] = features
        roots, summary, followers = features
        product(summary, tape.weights[self.summary], x, ADD, summary)
        if roots is not None:
            product(roots, tape.weights[self.prior], x, ADD, roots)
        if followers is not None:
            rows, contexts, symbols, shares, _ = followers
            embed_followers(rows, contexts, symbols, shares, tape.weights[self.followers], x)

    def input_backward(self, tape: Tape, d_x: Matrix) -> None:
        roots, summary, followers = self._features(tape)
        product(summary, d_x, tape.gradients[self.summary], TRANSPOSE_A, d_x)
        if roots is not None:
            product(roots, d_x, tape.gradients[self.prior], TRANSPOSE_A, d_x)
        if followers is not None:
            rows, contexts, symbols, shares, _ = followers
            d_table = tape.gradients[self.followers]
            d_table.fill(0)
            embed_followers_backward(rows, contexts, symbols, shares, d_x, d_table)

    def add_to_logits(self, tape: Tape, h: Matrix, wanted: Ints, logits: Matrix) -> None:
        """`h` and `logits` hold the `wanted` rows of the input."""
        roots, summary, followers = self._features(tape)
        gates = self.gates.forward(tape, h)
        if roots is not None:
            add_prior(roots, wanted, gates, logits)
        if followers is not None:
            rows, contexts, symbols, _, strengths = followers
            outputs = _places_among(wanted, len(summary))
            add_followers(
                rows, contexts, symbols, strengths, outputs, gates, self.first_gate, logits
            )

    def logits_backward(self, tape: Tape, d_logits: Matrix, d_h: Matrix) -> None:
        """Adds to `d_h`."""
        roots, _, followers = self._features(tape)
        d_gates = tape.zeros(f"{self.name}.d_gates", len(d_logits), self.gates.fan_out)
        if roots is not None:
            add_prior_backward(roots, d_logits, d_gates)
        if followers is not None:
            rows, contexts, symbols, _, strengths = followers
            add_followers_backward(
                rows, contexts, symbols, strengths, d_logits, self.first_gate, d_gates
            )
        d_h += self.gates.backward(tape, d_gates)

    def _features(self, tape: Tape) -> Features:
        features: Features = tape.saved[self.name]
        return features


def _places_among(wanted: Ints, rows: int) -> Ints:
    """Each row's place among the `wanted` ones, which are in order, or -1."""
    if len(wanted) == rows:
        return wanted
    places = np.full(rows, -1, np.int32)
    places[wanted] = np.arange(len(wanted))
    return places
