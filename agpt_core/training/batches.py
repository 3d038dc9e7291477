"""Which windows a step trains on. They follow from seed and step, so a resume replays none."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from agpt_core.base.arrays import Longs, Tokens, Windows
from agpt_core.base.errors import InputError


class Batches:
    """An epoch tiles the text with windows. Shuffled, the tiling shifts too, unless `aligned`."""

    def __init__(
        self, tokens: Tokens, length: int, size: int, seed: int, *, shuffled: bool, aligned: bool
    ) -> None:
        if len(tokens) <= length:
            raise InputError(
                f"The training text has {len(tokens):,} tokens, too few for a context of {length}.",
                "Use a longer text, or lower model.seq_len.",
            )
        self.length, self.size, self.seed, self.shuffled = length, size, seed, shuffled
        self.windows = sliding_window_view(tokens, length + 1)
        self.shifts = shuffled and not aligned
        room = length if self.shifts else 1
        self.per_epoch = max(1, (len(tokens) - room) // length)
        self.slack = len(tokens) - self.per_epoch * length
        self._epoch, self._starts = -1, np.empty(0, np.int64)

    def __getitem__(self, step: int) -> Windows:
        """The [size, length + 1] windows of a step, counted from 0."""
        at, stop = step * self.size, (step + 1) * self.size
        parts = []
        while at < stop:
            epoch, first = divmod(at, self.per_epoch)
            parts.append(self._starts_of(epoch)[first : first + stop - at])
            at += len(parts[-1])
        return self.windows[parts[0] if len(parts) == 1 else np.concatenate(parts)]

    def _starts_of(self, epoch: int) -> Longs:
        if epoch != self._epoch:
            self._epoch, self._starts = epoch, np.arange(self.per_epoch) * self.length
            if self.shuffled:
                rng = np.random.default_rng([self.seed, epoch, 1])
                rng.shuffle(self._starts)
                if self.shifts:
                    self._starts += rng.integers(self.slack)
        return self._starts
