"""The numba engine. A batch is cut into fixed shards, so no thread count changes a bit."""

import zlib

import numpy as np

from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays
from agpt_core.models.neural import NeuralModel
from agpt_core.nn.batch import Batch, Text
from agpt_core.nn.optimizers import Optimizer
from agpt_core.nn.parameters import checked_tensor
from agpt_core.training.engine import Engine
from agpt_core.training.options import OPTIMIZERS, TrainOptions, shard_count


class NumbaEngine(Engine[NeuralModel]):
    def __init__(
        self, model: NeuralModel, text: Text, options: TrainOptions, seed: int, total_steps: int
    ) -> None:
        super().__init__(model, text, options, seed, total_steps)
        parameters = model.parameters
        size = options.batch_size
        shards = shard_count(size, model.context)
        kind = OPTIMIZERS[options.optimizer].on("numba")
        self.optimizer: Optimizer = kind.load()(parameters, shards, **kind.arguments(options))
        self._rows = [slice(size * i // shards, size * (i + 1) // shards) for i in range(shards)]
        self._gradients = [parameters.views(flat) for flat in self.optimizer.gradients]
        self._best = parameters.flat.copy() if options.patience else np.empty(0, np.float32)
        self._results: list[tuple[float, float]] = []

    @property
    def step_mode(self) -> str:
        return "numba"

    def step(self, batch: Batch, lr: float) -> None:
        shards = range(len(self._rows))
        threads = self.threads if len(shards) > 1 else 1
        loss = sum(parallel_map(lambda shard: self._shard_loss(batch, shard), shards, threads))
        self.steps_taken += 1
        with np.errstate(all="ignore"):  # overflow shows as the next step's loss
            norm = self.optimizer.step(self.steps_taken, lr, threads)
        self._results.append((loss, norm))

    def _shard_loss(self, batch: Batch, shard: int) -> float:
        dropout = self.options.dropout
        seed = zlib.crc32(f"{self.seed} {self.steps_taken} {shard}".encode()) if dropout else 0
        part = batch.part(self._rows[shard])
        weight = 1 / (len(batch) * batch.length)
        return self.model.gradient(part, self._gradients[shard], weight, dropout, seed)

    def sync(self) -> list[tuple[float, float]]:
        results = self._results
        self._results = []
        return results

    def save_best(self) -> None:
        self._best[:] = self.model.parameters.flat

    def load_best(self) -> None:
        self.model.parameters.flat[:] = self._best
        self.model.parameters.version += 1

    def state(self) -> Arrays:
        return {**self.optimizer.state(), "best": self._best}

    def restore(self, state: Arrays) -> None:
        for name, buffer in self.state().items():
            buffer[:] = checked_tensor(state, name, buffer.shape, np.float32)
