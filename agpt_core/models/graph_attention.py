"""Geometric attention: one head over a token's neighbours, and perhaps its context.

Q, K and V depend on the token alone, so they are projected once for each vocabulary entry: for
the entries of a batch in training, and for the whole vocabulary at inference. The modes differ
only in which positions look back along the window, and how far.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Ints, Matrix, Tokens, Windows
from agpt_core.base.errors import InputError
from agpt_core.base.tables import Table
from agpt_core.base.workspace import Arrays, Workspace, digest
from agpt_core.kernels.attention import attend, attend_backward, scratch_size
from agpt_core.kernels.neighbours import Index, attend_neighbours, attend_neighbours_backward
from agpt_core.kernels.rows import add_rows_at
from agpt_core.models.divergence import divergence
from agpt_core.models.kinds import GraphAttentionOptions
from agpt_core.models.neural import NeuralModel, final_rows
from agpt_core.nn.layers import Embedding, Linear, Mlp, Rope
from agpt_core.nn.parameters import Parameter, checked_tensor
from agpt_core.nn.tape import Tape


class _LookBack(NamedTuple):
    """Attention along the window, for the positions that have it."""

    q: Matrix
    kv: Matrix
    at: Ints
    length: int
    reach: int
    out: Matrix
    log_sums: Matrix


class GraphAttention(NeuralModel):
    def __init__(self, options: GraphAttentionOptions, vocab_size: int) -> None:
        self.options, self.width = options, options.d_model
        edges = vocab_size, min(options.neighbours, vocab_size - 1)
        self.embedding = Embedding("embedding", vocab_size, self.width)
        self.qkv = Linear("qkv", self.width, 3 * self.width, bias=False)
        self.mlp = Mlp(self.width, options.hidden, vocab_size)
        self.rope = Rope(options.seq_len, self.width, 1) if options.rope else None
        declared = self.embedding.parameters + self.qkv.parameters + self.mlp.parameters
        if options.curvature:
            declared.append(Parameter("curvature_scale", (1, 1), "gain"))
        if options.plasticity:
            declared.append(Parameter("plasticity", edges, "bias"))
        super().__init__(options, vocab_size, declared)
        self._set_graph(
            {
                "neighbours": np.zeros(edges, np.int32),
                "curvature": np.zeros(edges, np.float32),
                "uncertainty": np.zeros(vocab_size, np.float32),
            }
        )

    def _set_graph(self, graph: Arrays) -> None:
        self.graph = graph
        itself = np.arange(self.vocab_size, dtype=np.int32)[:, None]
        self.attended = np.hstack((itself, graph["neighbours"]))

    def build(self, tokens: Tokens, workspace: Workspace) -> None:
        options, (size, count) = self.options, self.graph["neighbours"].shape
        settings = options.substrate, options.dimensions, options.pmi_window

        def build() -> Arrays:
            from agpt_core.geometry import (
                graph,
            )  # scipy is slow to import, and a cache hit needs none

            neighbours = graph.nearest_neighbours(graph.substrate(tokens, size, *settings), count)
            return {
                "neighbours": neighbours,
                "curvature": graph.curvature(tokens, neighbours),
                "uncertainty": graph.uncertainty_ranks(tokens, size),
            }

        inputs = {
            "tokens": digest(tokens),
            "shape": (size, count),
            "substrate": settings,
            "layout": 1,
        }
        self._set_graph(workspace.cached("graph", inputs, build))

    def looks_back(self, windows: Windows, options: GraphAttentionOptions) -> NDArray[np.bool_]:
        """Which positions attend to earlier ones. The choice reads no later token."""
        if options.attention != "mixed":
            return np.full(windows.shape, options.attention != "geometric")
        positions = np.arange(windows.shape[1])
        if options.rule == "stride":
            chosen = np.floor((positions + 1) * options.fraction) > np.floor(
                positions * options.fraction
            )
            return np.broadcast_to(chosen, windows.shape)
        if options.rule == "entropy":
            return self.graph["uncertainty"][windows] < options.fraction
        # A hash of the token and its place, so that a window is scored the same each time.
        bits = (windows + (positions.astype(np.uint32) << 16) + 1) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
        return bits / 2**32 < options.fraction

    def _project(self, tape: Tape, tokens: Ints) -> tuple[Matrix, Index]:
        """A table of q, k and v, and the rows of it that each position attends to."""
        entries = self.attended.take(tokens, axis=0)
        if tape.gradients:
            used, index = np.unique(entries, return_inverse=True)
            table = self.qkv.forward(tape, self.embedding.forward(tape, used))
            return table, index.reshape(entries.shape).astype(np.int32)
        everything = partial(self.qkv.forward, tape, tape.weights["embedding"])
        return self.parameters.derived("table", everything), entries

    def hidden_states(
        self, tape: Tape, windows: Windows, last: int, options: GraphAttentionOptions
    ) -> Matrix:
        """embedding + attention at the `last` final positions, in the mode of `options`."""
        batch, length = windows.shape
        tokens, rows = windows.astype(np.int32).reshape(-1), final_rows(batch, length, last)
        table, index = self._project(tape, tokens)
        chosen = np.flatnonzero(self.looks_back(windows, options)[:, -last:])
        slot = np.full(len(rows), -1, np.int32)
        slot[chosen] = np.arange(len(chosen))
        context = tape.buffer("context", len(chosen), self.width)
        log_sums, look_back = tape.buffer("log_sums", 1, len(chosen)), None
        if len(chosen):
            q = kv = tape.rows_at("window", table, index[:, 0])
            if self.rope:
                self.rope.forward(kv, 0, length)
            if len(chosen) < len(kv):
                q = tape.rows_at("queries", kv, rows[chosen])
            reach = options.window if options.attention == "windowed" else length
            look_back = _LookBack(q, kv, rows[chosen], length, reach, context, log_sums)
            attend(*look_back, tape.buffer("attention", scratch_size(length, self.width)))
        if last < length:
            tokens, index = tokens[rows], index[rows]
        weights, mixed = (
            tape.zeros("weights", *index.shape),
            tape.buffer("mixed", len(rows), self.width),
        )
        if options.curvature:
            weights[:, 1:] += tape.weights["curvature_scale"] * self.graph["curvature"][tokens]
        if options.plasticity:
            weights[:, 1:] += tape.weights["plasticity"][tokens]
        attend_neighbours(table, index, slot, context, log_sums, weights, mixed)
        tape.saved["attention"] = tokens, table, index, weights, mixed, look_back
        hidden = tape.rows_at("hidden", tape.weights["embedding"], tokens)
        hidden += mixed
        return hidden

    def forward(self, tape: Tape, windows: Windows, last: int) -> Matrix:
        return self.mlp.forward(tape, self.hidden_states(tape, windows, last, self.options))

    def backward(self, tape: Tape, d_logits: Matrix) -> None:
        tokens, table, index, weights, mixed, look_back = tape.saved["attention"]
        d_hidden = tape.buffer("d_stream", *mixed.shape)
        d_hidden[:] = self.mlp.backward(tape, d_logits)
        d_table = tape.zeros("d_table", *table.shape)
        attend_neighbours_backward(table, index, weights, mixed, d_hidden, d_table)
        if look_back:
            add_rows_at(
                self._look_back_backward(tape, look_back, d_hidden), index[:, 0].copy(), d_table
            )
        if self.options.curvature:
            tape.gradients["curvature_scale"][:] = (
                weights[:, 1:] * self.graph["curvature"][tokens]
            ).sum()
        if self.options.plasticity:
            tape.gradients["plasticity"].fill(0)
            add_rows_at(weights[:, 1:].copy(), tokens, tape.gradients["plasticity"])
        self.embedding.backward(tape, self.qkv.backward(tape, d_table))
        add_rows_at(d_hidden, tokens, tape.gradients["embedding"])

    def _look_back_backward(self, tape: Tape, saved: _LookBack, d_hidden: Matrix) -> Matrix:
        d_q, d_kv = tape.zeros("d_queries", *saved.q.shape), tape.zeros("d_window", *saved.kv.shape)
        scratch = tape.buffer("attention", scratch_size(saved.length, self.width))
        attend_backward(*saved, tape.rows_at("d_context", d_hidden, saved.at), d_q, d_kv, scratch)
        add_rows_at(d_q, saved.at, d_kv)
        if self.rope:
            self.rope.backward(d_kv, saved.length)
        return d_kv

    def analyse(self, windows: Windows, symbols: int) -> list[Table]:
        def run(mode: str, part: Windows) -> tuple[Matrix, Matrix]:
            tape, options = self.tape(), self.options.model_copy(update={"attention": mode})
            hidden = self.hidden_states(tape, part, part.shape[1], options)
            return hidden.copy(), self.mlp.forward(tape, hidden)[:, :symbols].copy()

        return [divergence(run, windows, self.options)]

    def tensors(self) -> Arrays:
        return {**super().tensors(), **self.graph}

    def load(self, tensors: Arrays) -> None:
        super().load(tensors)
        graph = {
            n: checked_tensor(tensors, n, a.shape, a.dtype.type) for n, a in self.graph.items()
        }
        if not ((graph["neighbours"] >= 0) & (graph["neighbours"] < self.vocab_size)).all():
            raise InputError("Its neighbours lie outside its vocabulary.")
        self._set_graph(graph)
