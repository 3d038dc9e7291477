"""The training loop, one step at a time, with all that a resume needs."""

import math
import zlib
from collections.abc import Callable

import numpy as np

from agpt_core.base.arrays import Tokens
from agpt_core.base.errors import RunError
from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays
from agpt_core.models.neural import NeuralModel
from agpt_core.nn.optimizers import Optimizer
from agpt_core.nn.parameters import checked_tensor
from agpt_core.training.batches import Batches
from agpt_core.training.options import TrainOptions, shard_count


def learning_rate(options: TrainOptions, step: int, steps: int) -> float:
    """The rate of a step, counted from 0."""
    warmup = int(options.warmup * steps)
    if step < warmup:
        return options.lr * (step + 1) / warmup
    done = (step - warmup) / (steps - warmup)
    shapes = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return options.lr * shapes[options.schedule]


class Trainer:
    """Trains `model` from the weights that it has. `validate` gives the loss for early stopping."""

    def __init__(
        self,
        model: NeuralModel,
        tokens: Tokens,
        options: TrainOptions,
        seed: int,
        *,
        threads: int = 1,
        aligned: bool = False,
        validate: Callable[[], float] | None = None,
    ) -> None:
        self.model, self.options, self.seed, self.threads = model, options, seed, threads
        self.validate = validate if options.patience else None
        size, shuffled = options.batch_size, options.order == "random"
        self.batches = Batches(
            tokens, model.context, size, seed, shuffled=shuffled, aligned=aligned
        )
        self.tokens_per_step = size * model.context
        if options.epochs:
            self.check_every = -(-self.batches.per_epoch // size)
            self.steps = options.epochs * self.check_every
        else:
            self.steps, self.check_every = options.steps, max(1, options.steps // 10)
        shards = shard_count(size, model.context)
        self.optimizer = Optimizer(
            model.parameters,
            shards,
            muon=options.optimizer == "muon",
            beta2=options.beta2,
            weight_decay=0.0 if options.optimizer == "adam" else options.weight_decay,
            clip=options.clip,
        )
        self._rows = [slice(size * i // shards, size * (i + 1) // shards) for i in range(shards)]
        self._gradients = [model.parameters.views(flat) for flat in self.optimizer.gradients]
        self.step = 0
        self.best_step, self.best_loss, self.stale_checks = 0, math.inf, 0
        self._best = model.parameters.flat.copy() if self.validate else np.empty(0, np.float32)

    @property
    def done(self) -> bool:
        return self.step >= self.steps or self.stale_checks == self.options.patience

    def advance(self) -> float:
        """Take one step, and return its loss."""
        windows, dropout = self.batches[self.step], self.options.dropout

        def shard_loss(shard: int) -> float:
            noise = zlib.crc32(f"{self.seed} {self.step} {shard}".encode()) if dropout else 0
            rows, weight = windows[self._rows[shard]], 1 / self.tokens_per_step
            return self.model.gradient(rows, self._gradients[shard], weight, dropout, noise)

        loss = sum(parallel_map(shard_loss, range(len(self._rows)), self.threads))
        if not math.isfinite(loss):
            raise RunError(
                f"The loss turned non-finite at step {self.step + 1}.", "Lower train.lr."
            )
        rate = learning_rate(self.options, self.step, self.steps)
        self.step += 1
        # Overflow shows as the next step's loss.
        with np.errstate(all="ignore"):
            self.optimizer.step(self.step, rate, self.threads if len(self._rows) > 1 else 1)
        if self.validate and (self.step % self.check_every == 0 or self.done):
            self._check(self.validate())
        return loss

    def run(self) -> list[float]:
        """Train to the end, and return every loss."""
        losses = []
        while not self.done:
            losses.append(self.advance())
        return losses

    def _check(self, loss: float) -> None:
        parameters = self.model.parameters
        if loss < self.best_loss:
            self.best_step, self.best_loss, self.stale_checks = self.step, loss, 0
            self._best[:] = parameters.flat
        else:
            self.stale_checks += 1
        if self.done:
            parameters.flat[:] = self._best
            parameters.version += 1

    def _buffers(self) -> Arrays:
        return {"first": self.optimizer.first, "second": self.optimizer.second, "best": self._best}

    def state(self) -> Arrays:
        """All but the weights. The random state and the place in the data follow from the step."""
        best_loss = self.best_loss if self.best_step else 0
        counters = np.array([self.step, self.best_step, self.stale_checks, best_loss], np.float64)
        return {**self._buffers(), "counters": counters}

    def restore(self, state: Arrays) -> None:
        for name, buffer in self._buffers().items():
            buffer[:] = checked_tensor(state, name, buffer.shape, np.float32)
        *counts, best_loss = checked_tensor(state, "counters", (4,), np.float64)
        self.step, self.best_step, self.stale_checks = map(int, counts)
        self.best_loss = float(best_loss) if self.best_step else math.inf
