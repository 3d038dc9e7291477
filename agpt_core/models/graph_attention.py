"""Geometric attention: one head over a token's neighbours in a graph of the vocabulary.

Q, K and V depend on the token alone, so they are projected once for each vocabulary entry: for
the entries of a batch in training, and for the whole vocabulary at inference. The modes differ
only in which positions look back along the window, and how far.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Doubles, Ints, Matrix, Tokens, Windows
from agpt_core.base.errors import InputError
from agpt_core.base.tables import Cell, Table
from agpt_core.base.workspace import Arrays, Workspace, digest
from agpt_core.kernels.attention import attend, attend_backward, scratch_size
from agpt_core.kernels.neighbours import Index, attend_neighbours, attend_neighbours_backward
from agpt_core.kernels.rows import add_rows_at
from agpt_core.models.base import VocabularyGrowth
from agpt_core.models.kinds import GraphAttentionOptions
from agpt_core.models.neural import NeuralModel, final_rows, flat_tokens
from agpt_core.nn.layers import Embedding, Linear, Mlp, Rope
from agpt_core.nn.parameters import Parameter, checked_tensor
from agpt_core.nn.tape import Tape


class _CausalAttention(NamedTuple):
    """The arguments of `attend`, for the positions that attend along the window."""

    q: Matrix
    kv: Matrix
    at: Ints
    length: int
    reach: int
    out: Matrix
    logsumexp: Matrix


class GraphAttention(NeuralModel):
    """`model.kind = "graph-attention"`: logits = MLP(embedding + attention)."""

    def __init__(self, options: GraphAttentionOptions, vocab_size: int) -> None:
        self.options = options
        self.width = options.d_model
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

    @property
    def reach(self) -> int:
        options = self.options
        if options.attention == "windowed":
            return min(options.window + 1, self.context)
        never_looks_back = options.attention == "mixed" and not options.fraction
        return 1 if options.attention == "geometric" or never_looks_back else self.context

    def _set_graph(self, graph: Arrays) -> None:
        self.graph = graph
        itself = np.arange(self.vocab_size, dtype=np.int32)[:, None]
        self.attended = np.hstack((itself, graph["neighbours"]))

    def build(self, tokens: Tokens, workspace: Workspace) -> None:
        size, count = self.graph["neighbours"].shape
        settings = self.options.substrate, self.options.dimensions, self.options.pmi_window

        def build() -> Arrays:
            # scipy is slow to import, and a cache hit needs none.
            from agpt_core.models import token_graph as graph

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
            due = np.floor(np.arange(len(positions) + 1) * options.fraction)
            return np.broadcast_to(np.diff(due) > 0, windows.shape)
        if options.rule == "entropy":
            return self.graph["uncertainty"][windows] < options.fraction
        # A hash of the token and its position, so that a window is scored the same each time.
        bits = (windows + (positions.astype(np.uint32) << 16) + 1) * np.uint32(0x9E3779B1)
        bits = (bits ^ (bits >> 15)) * np.uint32(0x85EBCA6B)
        return bits / 2**32 < options.fraction

    def forward(self, tape: Tape, windows: Windows, last: int) -> Matrix:
        return self.mlp.forward(tape, self.hidden_states(tape, windows, last, self.options))

    def hidden_states(
        self, tape: Tape, windows: Windows, last: int, options: GraphAttentionOptions
    ) -> Matrix:
        """embedding + attention at the `last` final positions, in the mode of `options`."""
        batch, length = windows.shape
        tokens = flat_tokens(windows)
        rows = final_rows(batch, length, last)
        table, index = self._project(tape, tokens)
        chosen = np.flatnonzero(self.looks_back(windows, options)[:, -last:])
        slot = np.full(len(rows), -1, np.int32)
        slot[chosen] = np.arange(len(chosen))
        reach = options.window if options.attention == "windowed" else length
        causal = self._attend_causally(tape, table, index[:, 0], rows[chosen], length, reach)
        if last < length:
            tokens = tokens[rows]
            index = index[rows]
        weights = self._edge_biases(tape, tokens)  # attention turns them into its weights
        mixed = tape.buffer("mixed", len(rows), self.width)
        attend_neighbours(table, index, slot, causal.out, causal.logsumexp, weights, mixed)
        tape.saved["attention"] = tokens, table, index, weights, mixed, causal
        hidden = tape.rows_at("hidden", tape.weights["embedding"], tokens)
        hidden += mixed
        return hidden

    def _project(self, tape: Tape, tokens: Ints) -> tuple[Matrix, Index]:
        """A table of q, k and v, and the rows of it that each position attends to."""
        entries = self.attended.take(tokens, axis=0)
        if tape.gradients:
            used, index = np.unique(entries, return_inverse=True)
            table = self.qkv.forward(tape, self.embedding.forward(tape, used))
            return table, index.reshape(entries.shape).astype(np.int32)
        project_vocabulary = partial(self.qkv.forward, tape, tape.weights["embedding"])
        return self.parameters.derived("table", project_vocabulary), entries

    def _attend_causally(
        self, tape: Tape, table: Matrix, own: Ints, at: Ints, length: int, reach: int
    ) -> _CausalAttention:
        """`own` is each position's row of the table, and `at` the positions that look back."""
        out = tape.buffer("context", len(at), self.width)
        logsumexp = tape.buffer("log_sums", 1, len(at))
        if not len(at):
            return _CausalAttention(out, out, at, length, reach, out, logsumexp)
        kv = tape.rows_at("window", table, own)
        if self.rope:
            self.rope.forward(kv, 0, length)
        q = tape.rows_at("queries", kv, at) if len(at) < len(kv) else kv
        causal = _CausalAttention(q, kv, at, length, reach, out, logsumexp)
        attend(*causal, tape.buffer("attention", scratch_size(length, self.width)))
        return causal

    def _edge_biases(self, tape: Tape, tokens: Ints) -> Matrix:
        biases = tape.zeros("weights", len(tokens), self.attended.shape[1])
        if self.options.curvature:
            biases[:, 1:] += tape.weights["curvature_scale"] * self.graph["curvature"][tokens]
        if self.options.plasticity:
            biases[:, 1:] += tape.weights["plasticity"][tokens]
        return biases

    def backward(self, tape: Tape, d_logits: Matrix) -> None:
        tokens, table, index, weights, mixed, causal = tape.saved["attention"]
        d_hidden = self.mlp.backward(tape, d_logits)
        d_table = tape.zeros("d_table", *table.shape)
        attend_neighbours_backward(table, index, weights, mixed, d_hidden, d_table)
        if len(causal.at):
            d_window = self._attend_causally_backward(tape, causal, d_hidden)
            add_rows_at(d_window, index[:, 0].copy(), d_table)
        self._edge_biases_backward(tape, tokens, weights[:, 1:])
        self.embedding.backward(tape, self.qkv.backward(tape, d_table))
        add_rows_at(d_hidden, tokens, tape.gradients["embedding"])

    def _attend_causally_backward(
        self, tape: Tape, causal: _CausalAttention, d_hidden: Matrix
    ) -> Matrix:
        d_out = tape.rows_at("d_context", d_hidden, causal.at)
        d_q = tape.zeros("d_queries", *causal.q.shape)
        d_kv = tape.zeros("d_window", *causal.kv.shape)
        scratch = tape.buffer("attention", scratch_size(causal.length, self.width))
        attend_backward(*causal, d_out, d_q, d_kv, scratch)
        add_rows_at(d_q, causal.at, d_kv)
        if self.rope:
            self.rope.backward(d_kv, causal.length)
        return d_kv

    def _edge_biases_backward(self, tape: Tape, tokens: Ints, d_biases: Matrix) -> None:
        if self.options.curvature:
            curvature = self.graph["curvature"][tokens]
            tape.gradients["curvature_scale"][:] = (d_biases * curvature).sum()
        if self.options.plasticity:
            tape.gradients["plasticity"].fill(0)
            add_rows_at(d_biases.copy(), tokens, tape.gradients["plasticity"])

    def analyse(self, windows: Windows, symbols: int) -> list[Table]:
        def run(mode: str, part: Windows) -> tuple[Matrix, Matrix]:
            tape = self.tape()
            options = self.options.model_copy(update={"attention": mode})
            hidden = self.hidden_states(tape, part, part.shape[1], options)
            return hidden.copy(), self.mlp.forward(tape, hidden)[:, :symbols].copy()

        return [_divergence(run, windows, self.options)]

    def tensors(self) -> Arrays:
        return {**super().tensors(), **self.graph}

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors().items()}

    def load(self, tensors: Arrays) -> None:
        super().load(tensors)
        graph = {
            name: checked_tensor(tensors, name, own.shape, own.dtype.type)
            for name, own in self.graph.items()
        }
        if not ((graph["neighbours"] >= 0) & (graph["neighbours"] < self.vocab_size)).all():
            raise InputError("Its neighbours lie outside its vocabulary.")
        self._set_graph(graph)

    def load_grown(self, tensors: Arrays, growth: VocabularyGrowth) -> None:
        """A new token has no point on the sphere, so it is its own only neighbour."""
        old = checked_tensor(tensors, "neighbours", (-1, -1), np.int32)
        super().load_grown({**tensors, "neighbours": growth.renumber(old)}, growth)
        new = np.arange(growth.old_size, growth.old_size + growth.added)
        self.graph["neighbours"][new] = new[:, None]
        self._set_graph(self.graph)


# The analysis of `eval.analyse`.

_Run = Callable[[str, Windows], tuple[Matrix, Matrix]]
"""Given a mode and windows, the hidden states and the logits at every position."""
_SPARSE_MODES = ("geometric", "windowed", "mixed")


def _divergence(run: _Run, windows: Windows, options: GraphAttentionOptions) -> Table:
    """How far each sparse mode's states and predictions are from hybrid's, by position."""
    length = windows.shape[1] - 1
    means = np.mean([_differences(run, window) for window in windows], axis=0)
    rows: list[list[Cell]] = []
    for mode, by_position in zip(_SPARSE_MODES, means, strict=True):
        for label, span in _spans(length).items():
            distance, kl, loss = by_position[:, span].mean(axis=1).tolist()
            rows.append([mode, label, distance, kl, float(100 * np.expm1(loss))])
    return Table(
        title="Divergence from hybrid",
        columns=["mode", "positions", "distance", "KL", "perplexity %"],
        rows=rows,
        note=f"The same weights in each mode, on {len(windows):,} windows of the scored text. "
        "Distance is between hidden states, relative to hybrid's. KL is in nats. "
        f"windowed has w = {options.window}; mixed has {options.fraction:g} by {options.rule}.",
    )


def _differences(run: _Run, window: Tokens) -> Doubles:
    """[mode, measure, position], where the measures are distance, KL and added loss."""
    inputs = window[None, :-1]
    scored = np.arange(len(window) - 1), window[1:]
    full_hidden, logits = run("hybrid", inputs)
    full = _log_softmax(logits)
    norms = np.maximum(np.linalg.norm(full_hidden, axis=1), 1e-12)
    found = []
    for mode in _SPARSE_MODES:
        hidden, logits = run(mode, inputs)
        sparse = _log_softmax(logits)
        distance = np.linalg.norm(hidden - full_hidden, axis=1) / norms
        kl = (np.exp(full) * (full - sparse)).sum(axis=1)
        found.append([distance, kl, full[scored] - sparse[scored]])
    return np.array(found, np.float64)


def _log_softmax(logits: Matrix) -> Matrix:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _spans(length: int) -> dict[str, slice]:
    """Positions in groups that double in size, and then all of them."""
    cuts = sorted({0, length, *(1 << power for power in range(length.bit_length()))})
    spans = {}
    for start, stop in pairwise(cuts):
        label = f"{start + 1}–{stop}" if stop > start + 1 else str(stop)
        spans[label] = slice(start, stop)
    return spans | {"all": slice(0, length)}
