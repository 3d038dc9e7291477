"""The training loop of every engine: batches, the learning rate, early stopping and callbacks."""

import functools
import math
import numbers
import pkgutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from agpt_core.base.arrays import Longs, Tokens
from agpt_core.base.errors import InputError, RunError
from agpt_core.base.workspace import Arrays
from agpt_core.models.base import GradientModel
from agpt_core.nn.batch import Batch, Text, check_tokens
from agpt_core.nn.parameters import checked_tensor
from agpt_core.training.engine import ENGINES, Engine
from agpt_core.training.options import SCHEDULES, TrainOptions

# A longer text may be mapped from disk, and is not read whole: each batch is checked in its turn.
_CHECKED_AT_ONCE = 16_000_000
_LOG2_SHORT_HISTORY = 4, 12


class Step(NamedTuple):
    number: int
    """Counted from 1."""
    loss: float
    lr: float
    gradient_norm: float
    """Before clipping."""
    curves: dict[str, float]
    """A module's extra losses, and what was given to `agpt_core.log`."""


class Callback:
    """Work to do between steps, such as logging or saving. It ends training by raising.

    Example:
        class PrintLoss(Callback):
            every = 100

            def after_steps(self, trainer, steps):
                if trainer.step % self.every == 0:
                    print(trainer.step, steps[-1].loss)

        Trainer(model, tokens, TrainOptions(), seed=0, callbacks=[PrintLoss()]).run()
    """

    every: int | None = None
    """If set, one call falls on each multiple of so many steps, even on a GPU."""

    def after_steps(self, trainer: "Trainer", steps: Sequence[Step]) -> None:
        """Called with the one or more steps taken since the last call."""


@dataclass
class EarlyStopping:
    """Stops after `patience` validations with no gain, and ends on the best weights."""

    validate: Callable[[], float]
    patience: int
    every: int
    best_step: int = 0
    best_loss: float = math.inf
    stale_checks: int = 0

    def after_steps(self, trainer: "Trainer") -> None:
        if trainer.step % self.every and not trainer.done:
            return
        loss = self.validate()
        _check_finite(loss, trainer.step)
        if loss < self.best_loss:
            self.best_step = trainer.step
            self.best_loss = loss
            self.stale_checks = 0
            trainer.engine.save_best()
        else:
            self.stale_checks += 1
        if trainer.done:
            trainer.engine.load_best()


class Trainer:
    """Trains a model in place, from the weights that it has, on the engine that it is made for.

    Args:
        model: A `NeuralModel` or a `TorchModel`.
        tokens: The training text.
        options: The keys of `[train]`.
        seed: Decides the order of the batches, and dropout.
        threads: For the numba engine, whose result they never change.
        aligned: Start every window on a multiple of the context.
        validate: Gives the validation loss, which `options.patience` needs.
        skipped_batches: Batches consumed by earlier phases.
        callbacks: Called in order between steps.

    Example:
        model = Transformer(TransformerOptions(), corpus.tokenizer.size)
        model.initialize(seed=0, scheme="scaled")
        losses = Trainer(model, corpus.train_tokens, TrainOptions(steps=100), seed=0).run()
    """

    def __init__(
        self,
        model: GradientModel,
        tokens: Tokens,
        options: TrainOptions,
        seed: int,
        *,
        threads: int = 1,
        aligned: bool = False,
        validate: Callable[[], float] | None = None,
        skipped_batches: int = 0,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        check_tokens(tokens[:_CHECKED_AT_ONCE], model.vocab_size)
        self.model = model
        self.options = options
        self.callbacks = list(callbacks)
        self.batches = Batches(
            model.read(tokens, training=True),
            model.context,
            options.windows_per_step,
            seed,
            shuffled=options.order == "random",
            aligned=aligned,
            skipped=skipped_batches,
            short_histories=model.short_histories,
        )
        self.tokens_per_step = options.windows_per_step * model.context
        if options.epochs:
            validate_every = math.ceil(self.batches.per_epoch / options.windows_per_step)
            self.total_steps = options.epochs * validate_every
        else:
            validate_every = max(1, options.steps // 10)
            self.total_steps = options.steps
        self.early_stopping = None
        if validate and options.patience:
            self.early_stopping = EarlyStopping(validate, options.patience, validate_every)
        schedule = SCHEDULES[options.schedule]
        self.schedule = functools.partial(schedule.load(), **options.keys_of(schedule))
        make_engine = pkgutil.resolve_name(ENGINES[model.engine])
        self.engine: Engine[Any] = make_engine(
            model, self.batches.text, options, seed, self.total_steps
        )
        self.engine.threads = threads
        self.seconds_per_step = 0.0
        """Over the latest steps, without validation and callbacks."""

    @property
    def step(self) -> int:
        """How many steps have been taken."""
        return self.engine.steps_taken

    @property
    def done(self) -> bool:
        stopping = self.early_stopping
        is_stale = stopping is not None and stopping.stale_checks >= stopping.patience
        return is_stale or self.step >= self.total_steps

    def lr(self, step: int) -> float:
        """The learning rate of a step, counted from 0: a linear warm-up, then the schedule."""
        warmup = int(self.options.warmup * self.total_steps)
        if step < warmup:
            return self.options.lr * (step + 1) / warmup
        progress = (step - warmup) / (self.total_steps - warmup)
        factor = self.schedule(progress)
        if not (isinstance(factor, numbers.Real) and 0 <= float(factor) < math.inf):
            raise RunError(
                f"The schedule {self.options.schedule!r} returns {factor!r} at {progress:.3g}.",
                "Return a factor for the learning rate: a number of 0 or more.",
            )
        return self.options.lr * float(factor)

    def run(self) -> list[float]:
        """Train to the end, and return every step's loss."""
        losses: list[float] = []
        while not self.done:
            losses += [step.loss for step in self.advance()]
        return losses

    def advance(self) -> list[Step]:
        """Take one step, or on a GPU as many as fit before something is due. Then call back."""
        began = time.perf_counter()
        first = self.step
        rates = [self.lr(step) for step in range(first, self._next_pause())]
        for step, lr in enumerate(rates, first):
            self.engine.step(self.batches[step], lr)
        results = zip(rates, self.engine.sync(), strict=True)
        steps = [
            Step(number, loss, lr, norm, curves)
            for number, (lr, (loss, norm, curves)) in enumerate(results, first + 1)
        ]
        self.seconds_per_step = (time.perf_counter() - began) / len(steps)
        for taken in steps:
            _check_finite(taken.loss, taken.number)
        if self.early_stopping:
            self.early_stopping.after_steps(self)
        for callback in self.callbacks:
            callback.after_steps(self, steps)
        return steps

    def _next_pause(self) -> int:
        step = self.step
        pause = min(step + self.engine.steps_per_sync, self.total_steps)
        for hook in (self.early_stopping, *self.callbacks):
            if hook and hook.every:
                pause = min(pause, step + hook.every - step % hook.every)
        return max(pause, step + 1)

    def state(self) -> Arrays:
        """All but the weights. The random state and the place in the data follow from the step."""
        counters = np.array([self.step, 0, 0, 0], np.float64)
        if (stopping := self.early_stopping) and stopping.best_step:
            counters[1:] = stopping.best_step, stopping.stale_checks, stopping.best_loss
        return {**self.engine.state(), "counters": counters}

    def restore(self, state: Arrays) -> None:
        """Take `state()` back, once the model has its weights of that moment."""
        counters = checked_tensor(state, "counters", (4,), np.float64)
        step, best_step, stale_checks, best_loss = counters.tolist()
        self.engine.steps_taken = int(step)
        self.engine.restore(state)
        if self.early_stopping and best_step:
            self.early_stopping.best_step = int(best_step)
            self.early_stopping.stale_checks = int(stale_checks)
            self.early_stopping.best_loss = best_loss


def _check_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise RunError(f"The loss turned non-finite at step {step}.", "Lower train.lr.")


class Batches:
    """Each step's windows. They follow from the seed and the step, so a resume replays none.

    An epoch tiles the text with windows. Shuffled, the tiling shifts too, unless `aligned`. A share
    `short_histories` of the windows is read as if the text began at or shortly before them.
    """

    def __init__(
        self,
        text: Text,
        length: int,
        size: int,
        seed: int,
        *,
        shuffled: bool,
        aligned: bool,
        skipped: int = 0,
        short_histories: float = 0.0,
    ) -> None:
        total = len(text.tokens)
        if total <= length:
            raise InputError(
                f"The training text has {total:,} tokens, too few for a context of {length}.",
                "Use a longer text, or lower model.seq_len.",
            )
        self.text = text
        self.length = length
        self.size = size
        self.seed = seed
        self.skipped = skipped
        self.short_histories = short_histories
        self.shuffled = shuffled
        self.shifts = shuffled and not aligned
        room = length if self.shifts else 1
        self.per_epoch = max(1, (total - room) // length)
        self.slack = total - self.per_epoch * length
        self._epoch = -1
        self._starts = np.empty(0, np.int64)

    def __getitem__(self, step: int) -> Batch:
        """The batch of a step, counted from 0."""
        at = (self.skipped + step) * self.size
        stop = at + self.size
        parts = []
        while at < stop:
            epoch, first = divmod(at, self.per_epoch)
            parts.append(self._starts_of(epoch)[first : first + stop - at])
            at += len(parts[-1])
        starts = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return Batch(self.text, starts, self.length, self._histories(step))

    def _histories(self, step: int) -> Longs | None:
        """Half of the short ones are empty, and the rest have a log-uniform length."""
        if not self.short_histories:
            return None
        rng = np.random.default_rng([self.seed, self.skipped + step, 2])
        draws = rng.random(self.size)
        histories = (2 ** rng.uniform(*_LOG2_SHORT_HISTORY, self.size)).astype(np.int64)
        histories[draws < self.short_histories / 2] = 0
        histories[draws >= self.short_histories] = len(self.text.tokens)
        return histories

    def _starts_of(self, epoch: int) -> Longs:
        if epoch != self._epoch:
            self._epoch = epoch
            self._starts = np.arange(self.per_epoch) * self.length
            if self.shuffled:
                rng = np.random.default_rng([self.seed, epoch, 1])
                rng.shuffle(self._starts)
                if self.shifts:
                    self._starts += rng.integers(self.slack)
        return self._starts
