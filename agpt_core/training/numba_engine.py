"""The numba engine. A batch is cut into fixed shards, so no thread count changes a bit."""

import zlib

import numpy as np

from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays
from agpt_core.models.neural import NeuralModel
from agpt_core.nn.batch import Batch, Text
from agpt_core.nn.optimizers import Optimizer
from agpt_core.nn.parameters import checked_tensor
from agpt_core.training.engine import Engine, StepResult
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
        self._results: list[StepResult] = []

    @property
    def step_mode(self) -> str:
        return "numba"

    def step(self, batch: Batch, lr: float) -> None:
        threads = self.threads if len(self._rows) > 1 else 1
        *earlier, last = self.micro_batches(batch)
        loss = 0.0
        accumulated = np.zeros_like(self.optimizer.gradients[0]) if earlier else None
        for number, micro_batch in enumerate(earlier):
            loss += self._gradient(micro_batch, number, threads)
            accumulated += self.optimizer.gradients.sum(0)
        loss += self._gradient(last, len(earlier), threads)
        if accumulated is not None:
            self.optimizer.gradients[0] += accumulated
        self.steps_taken += 1
        with np.errstate(all="ignore"):  # overflow shows as the next step's loss
            norm = self.optimizer.step(self.steps_taken, lr, threads)
        self.model.parameters.version += 1
        self._results.append(StepResult(loss, norm, {}))

    def _gradient(self, batch: Batch, number: int, threads: int) -> float:
        """Writes each shard's gradient of a micro-batch, and returns its share of the loss."""
        dropout = self.options.dropout
        weight = 1 / (self.options.windows_per_step * batch.length)
        shards = len(self._rows)

        def shard_loss(shard: int) -> float:
            key = f"{self.seed} {self.steps_taken} {number * shards + shard}"
            seed = zlib.crc32(key.encode()) if dropout else 0
            part = batch.part(self._rows[shard])
            return self.model.gradient(part, self._gradients[shard], weight, dropout, seed)

        return sum(parallel_map(shard_loss, range(shards), threads))

    def sync(self) -> list[StepResult]:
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
