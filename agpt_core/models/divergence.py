"""How far one model's sparse modes stray from its hybrid mode, by position."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from agpt_core.base.arrays import Matrix, Windows
from agpt_core.base.tables import Cell, Table
from agpt_core.models.kinds import GraphAttentionOptions

_SPARSE_MODES = ("geometric", "windowed", "mixed")


def _log_softmax(logits: Matrix) -> Matrix:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def divergence(
    run: Callable[[str, Windows], tuple[Matrix, Matrix]],
    windows: Windows,
    options: GraphAttentionOptions,
) -> Table:
    """`run(mode, windows)` gives the hidden states and the logits at every position."""
    length = windows.shape[1] - 1
    sums = np.zeros((len(_SPARSE_MODES), 3, length))
    for window in windows:
        scored = np.arange(length), window[1:]
        full_hidden, logits = run("hybrid", window[None, :-1])
        full = _log_softmax(logits)
        norms = np.maximum(np.linalg.norm(full_hidden, axis=1), 1e-12)
        for mode, (distance, kl, loss) in zip(_SPARSE_MODES, sums, strict=True):
            hidden, logits = run(mode, window[None, :-1])
            sparse = _log_softmax(logits)
            distance += np.linalg.norm(hidden - full_hidden, axis=1) / norms
            kl += (np.exp(full) * (full - sparse)).sum(axis=1)
            loss += full[scored] - sparse[scored]
    cuts = sorted({0, length, *(1 << power for power in range(length.bit_length()))})
    spans = [(f"{a + 1}–{b}" if b > a + 1 else str(b), a, b) for a, b in pairwise(cuts)]
    rows: list[list[Cell]] = []
    for mode, means in zip(_SPARSE_MODES, sums / len(windows), strict=True):
        for label, start, stop in [*spans, ("all", 0, length)]:
            distance, kl, loss = means[:, start:stop].mean(axis=1).tolist()
            rows.append([mode, label, distance, kl, float(100 * np.expm1(loss))])
    return Table(
        title="Divergence from hybrid",
        columns=["mode", "positions", "distance", "KL", "perplexity %"],
        rows=rows,
        note=f"The same weights in each mode, on {len(windows):,} windows of the scored text. "
        "Distance is between hidden states, relative to hybrid's. KL is in nats. "
        f"windowed has w = {options.window}; mixed has {options.fraction:g} by {options.rule}.",
    )
