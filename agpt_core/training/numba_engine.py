"""The numba engine. A batch is cut into fixed shards, so no thread count changes a bit."""

import zlib
from typing import TYPE_CHECKING

import numpy as np

from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays
from agpt_core.kernels.emit import HAS_BFLOAT16
from agpt_core.models.neural import NeuralModel
from agpt_core.nn.batch import Batch, Text
from agpt_core.nn.optimizers import Optimizer
from agpt_core.nn.parameters import checked_tensor
from agpt_core.nn.tape import Variants
from agpt_core.training.engine import Engine, StepResult
from agpt_core.training.options import OPTIMIZERS, TrainOptions, shard_count

if TYPE_CHECKING:
    from agpt_core.nn.sampled import Sample


class _Sampling:
    """What `train.sampled` adds: a sample for each shard, and the optimizer of the tables."""

    def __init__(self, model: NeuralModel, text: Text, options: TrainOptions, shards: int) -> None:
        from agpt_core.nn.sampled import RowOptimizer, Sample, TokenSampler

        vocab_size = model.vocab_size
        self.optimizer = RowOptimizer(model.parameters, model.prepare_sampling(), vocab_size)
        self.sampler = TokenSampler(text.tokens, vocab_size, options.sampled)
        self.samples = [Sample(vocab_size) for _ in range(shards)]

    def draw(self, shard: int, seed: int) -> "Sample":
        self.sampler.draw(self.samples[shard], seed)
        return self.samples[shard]


class NumbaEngine(Engine[NeuralModel]):
    def __init__(
        self, model: NeuralModel, text: Text, options: TrainOptions, seed: int, total_steps: int
    ) -> None:
        super().__init__(model, text, options, seed, total_steps)
        parameters = model.parameters
        size = options.batch_size
        shards = shard_count(size, model.context)
        kind = OPTIMIZERS[options.optimizer].on("numba")
        arguments = kind.arguments(options)
        self._sampling = _Sampling(model, text, options, shards) if options.sampled else None
        if self._sampling:
            arguments["rows"] = self._sampling.optimizer
        self.optimizer: Optimizer = kind.load()(parameters, shards, **arguments)
        self._rows = [slice(size * i // shards, size * (i + 1) // shards) for i in range(shards)]
        self._gradients = [parameters.views(flat) for flat in self.optimizer.gradients]
        self._best = parameters.flat.copy() if options.patience else np.empty(0, np.float32)
        self._results: list[StepResult] = []
        self._variants: Variants = {}
        if options.precision == "mixed" and HAS_BFLOAT16:
            from agpt_core.kernels.bfloat16 import variants

            self.precision = "bfloat16"
            self._variants = variants()

    @property
    def step_mode(self) -> str:
        return "numba"

    def step(self, batch: Batch, lr: float) -> None:
        threads = self.threads if len(self._rows) > 1 else 1
        *earlier, last = self.micro_batches(batch)
        loss = 0.0
        pieces = self.optimizer.pieces if self._sampling else [slice(None)]
        accumulated = np.zeros(self.optimizer.gradients.shape[1] if earlier else 0, np.float32)
        for number, micro_batch in enumerate(earlier):
            loss += self._gradient(micro_batch, number, threads)
            for piece in pieces:
                accumulated[piece] += self.optimizer.gradients[:, piece].sum(0)
        loss += self._gradient(last, len(earlier), threads)
        for piece in pieces if earlier else ():
            self.optimizer.gradients[0, piece] += accumulated[piece]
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
        sampling = self._sampling

        def shard_loss(shard: int) -> float:
            key = f"{self.seed} {self.steps_taken} {number * shards + shard}"
            seed = zlib.crc32(key.encode())
            part = batch.part(self._rows[shard])
            sample = sampling.draw(shard, seed) if sampling else None
            gradients = self._gradients[shard]
            return self.model.gradient(
                part, gradients, weight, dropout, seed, sample, self._variants
            )

        loss = sum(parallel_map(shard_loss, range(shards), threads))
        if sampling:
            for sample, gradients in zip(sampling.samples, self._gradients, strict=True):
                sampling.optimizer.add(sample, gradients)
        return loss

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
