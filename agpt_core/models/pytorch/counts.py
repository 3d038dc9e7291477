"""The layers of `counts.layers` in PyTorch. The counts themselves are looked up on the host.

A batch's features come as four tensors, of which those that the model does not read are empty:

- `summary` and `sqrt_probs`, as in `counts.reader.Features`;
- `cells`, [followers, 3]: each follower's row, context and symbol;
- `values`, [followers, 1 + strengths]: its share, then its strengths. All 0, it changes nothing.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from agpt_core.counts.reader import Counts
from agpt_core.nn.batch import Batch


class CountLayers(nn.Module):
    def __init__(self, counts: Counts, width: int) -> None:
        super().__init__()
        self.source = counts
        self.contexts = len(counts.contexts)
        self.first_gate = 1 if counts.order else 0
        self.summary = nn.Parameter(torch.zeros(counts.summary_size, width))
        if counts.order:
            self.prior = nn.Parameter(torch.zeros(counts.vocab_size, width))
        if counts.recent:
            self.followers = nn.Parameter(torch.zeros(counts.vocab_size, self.contexts * width))
        self.gates = nn.Linear(width, self.first_gate + self.contexts * counts.cache_spec.strengths)

    def arrays(self, batch: Batch, first_row: int = 0) -> list[NDArray[Any]]:
        """The features of a batch, on the host, with its rows numbered from `first_row`."""
        sqrt_probs, summary, followers = self.source.features(batch)
        nothing = np.empty((0, 0), np.float32)
        cells: NDArray[Any] = nothing
        values = nothing
        if followers is not None:
            cells = np.stack((followers.rows + first_row, followers.contexts, followers.symbols), 1)
            values = np.column_stack((followers.shares, followers.strengths))
        return [summary, nothing if sqrt_probs is None else sqrt_probs, cells, values]

    def look_up(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """The features of [batch, length] tokens, where each window is a text of its own."""
        length = tokens.shape[1]
        parts = []
        for number, window in enumerate(tokens.cpu().numpy().astype(np.uint16)):
            alone = Batch(self.source.read(window, None, training=False), np.array([0]), length)
            parts.append(self.arrays(alone, number * length))
        arrays = (np.concatenate(column) for column in zip(*parts, strict=True))
        return tuple(torch.from_numpy(array).to(tokens.device) for array in arrays)

    def add_to_input(self, x: Tensor, *features: Tensor) -> Tensor:
        summary, sqrt_probs, cells, values = features
        flat = x.flatten(0, 1) + summary @ self.summary  # [rows, width]
        if self.source.order:
            flat = flat + sqrt_probs @ self.prior
        if self.source.recent:
            rows, contexts, symbols = cells.long().unbind(1)
            table = self.followers.view(-1, flat.shape[1])
            embedded = table.index_select(0, symbols * self.contexts + contexts)
            flat = flat.index_add(0, rows, values[:, :1] * embedded)
        return flat.view_as(x)

    def add_to_logits(self, logits: Tensor, h: Tensor, *features: Tensor) -> Tensor:
        _, sqrt_probs, cells, values = features
        # A gate scales a log-probability, which would magnify bfloat16's rounding.
        with torch.autocast(h.device.type, enabled=False):
            gates = self.gates(h.flatten(0, 1).float())
        flat = logits.flatten(0, 1).float()  # [rows, vocabulary]
        if self.source.order:
            flat = flat + gates[:, :1] * (2 * sqrt_probs.clamp(min=1e-30).log())
        if self.source.recent:
            rows, contexts, symbols = cells.long().unbind(1)
            strengths = values[:, 1:]
            by_context = gates[:, self.first_gate :].reshape(-1, strengths.shape[1])
            gains = (by_context.index_select(0, rows * self.contexts + contexts) * strengths).sum(1)
            flat = flat.flatten().index_add(0, rows * flat.shape[1] + symbols, gains)
        return flat.view_as(logits)
