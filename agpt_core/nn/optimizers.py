"""AdamW, and Muon (Jordan and others, 2024) for the hidden matrices, on the numba engine.

Work is cut into fixed pieces, whatever the threads.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from agpt_core.base.arrays import Floats, Matrix
from agpt_core.base.parallel import parallel_map
from agpt_core.kernels.muon import muon_step
from agpt_core.kernels.updates import adam, sum_shards
from agpt_core.nn.parameters import Parameters, aligned_zeros

if TYPE_CHECKING:
    from agpt_core.nn.sampled import RowOptimizer

_PIECE = 131_072


class _Update(NamedTuple):
    step: int
    lr: float
    clip_factor: float
    """What clipping multiplies the gradient by."""


class Optimizer:
    """Adam, AdamW or Muon. Shards write to the rows of `gradients`, and `step` applies their sum.

    Another optimizer for the numba engine needs the same `gradients`, `step` and `state`. A resume
    writes into the float32 arrays that `state` returns.

    Args:
        parameters: Their `flat` array is updated in place.
        shards: How many rows `gradients` has.
        rows: With a sampled softmax, it takes the tables that have a row for each token.

    Example:
        class Sgd(Optimizer):
            def step(self, step, lr, threads=1):
                gradient = self.gradients.sum(0)
                self.parameters.flat -= lr * gradient
                return float(np.linalg.norm(gradient))
    """

    def __init__(
        self,
        parameters: Parameters,
        shards: int = 1,
        *,
        muon: bool = False,
        beta1: float = 0.9,
        beta2: float = 0.999,
        weight_decay: float = 0.0,
        clip: float = 0.0,
        rows: "RowOptimizer | None" = None,
    ) -> None:
        self.parameters = parameters
        self.betas = beta1, beta2
        self.weight_decay = weight_decay
        self.clip = clip
        size = len(parameters.flat)
        self.gradients = aligned_zeros(shards * size).reshape(shards, size)
        self.first = aligned_zeros(size)
        self.second = aligned_zeros(size)
        self.rows = rows
        self.pieces = self._pieces(0, size)
        """The parts of a gradient that are dense."""
        # Where nothing needs the sum first, Adam's own pass measures the gradient.
        self._sums = self.pieces if shards > 1 or clip or muon or rows else []
        self._jobs: list[Callable[[_Update], float]] = (
            [partial(self._update_rows, rows)] if rows else []
        )
        self._jobs += self._muon_jobs() if muon else []
        first_matrix = parameters.spans["embedding"].start if muon else 0
        first_vector = parameters.spans["gain"].start
        for piece in self._pieces(first_matrix, first_vector):
            self._jobs.append(partial(self._adam, piece, weight_decay))
        for piece in self._pieces(first_vector, size):  # gains and biases never decay
            self._jobs.append(partial(self._adam, piece, 0.0))

    def _pieces(self, start: int, stop: int) -> list[slice]:
        """From `start` to `stop` of the flat buffer, but for the tables of `rows`."""
        tables = self.rows.tables.items() if self.rows else ()
        gaps = sorted((self.parameters.starts[name], table.size) for name, table in tables)
        pieces = []
        for gap, size in [*(gap for gap in gaps if start <= gap[0] < stop), (stop, 0)]:
            pieces += [slice(at, min(at + _PIECE, gap)) for at in range(start, gap, _PIECE)]
            start = gap + size
        return pieces

    def _muon_jobs(self) -> list[Callable[[_Update], float]]:
        """The largest first, so that threads end together."""
        parameters = self.parameters
        gradients = parameters.views(self.gradients[0])
        momenta = parameters.views(self.first)
        hidden = [p for p in parameters.declared if p.role in ("hidden", "residual")]
        return [
            partial(self._muon, parameters.weights[p.name], gradients[p.name], momenta[p.name])
            for p in sorted(hidden, key=lambda p: -math.prod(p.shape))
        ]

    def state(self) -> dict[str, Floats]:
        """Adam's first and second moments. Muon's momentum is in the first."""
        moments = {"first": self.first, "second": self.second}
        return moments | (self.rows.state() if self.rows else {})

    def step(self, step: int, lr: float, threads: int = 1) -> float:
        """`step` counts from 1. Returns the gradient's norm, before clipping."""
        sparse = self.rows.squared_norm() if self.rows else 0.0
        norm = math.sqrt(sum(parallel_map(self._sum, self._sums, threads)) + sparse)
        clip_factor = self.clip / norm if 0 < self.clip < norm else 1.0
        update = _Update(step, lr, clip_factor)
        squares = parallel_map(lambda job: job(update), self._jobs, threads)
        return norm if self._sums else math.sqrt(sum(squares))

    def _sum(self, piece: slice) -> float:
        return sum_shards(self.gradients, piece.start, piece.stop)

    def _adam(self, piece: slice, decay: float, update: _Update) -> float:
        weights = self.parameters.flat[piece]
        gradient = self.gradients[0, piece]
        first = self.first[piece]
        second = self.second[piece]
        step, lr, clip_factor = update
        return adam(weights, gradient, first, second, step, lr, *self.betas, decay, clip_factor)

    def _update_rows(self, rows: "RowOptimizer", update: _Update) -> float:
        rows.step(update.step, update.lr, self.betas[1], self.weight_decay, update.clip_factor)
        return 0.0

    def _muon(self, weight: Matrix, gradient: Matrix, momentum: Matrix, update: _Update) -> float:
        muon_step(weight, gradient, momentum, update.lr, self.weight_decay, update.clip_factor)
        return 0.0
