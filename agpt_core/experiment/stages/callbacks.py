"""What a run does between training steps: curves, probes, pruning, samples and checkpoints."""

import math
import time
from array import array
from collections.abc import Sequence

import numpy as np

from agpt_core.base.errors import RunError
from agpt_core.base.limits import MAX_CURVES
from agpt_core.base.mapped import release
from agpt_core.evaluation.protocols import index_selection, probe_of
from agpt_core.evaluation.selection import select
from agpt_core.experiment.inputs import Inputs
from agpt_core.experiment.outcome import (
    GRADIENT_CURVE,
    PROBE_CURVE,
    RATE_CURVE,
    STANDARD_CURVES,
    TRAINING_CURVE,
)
from agpt_core.experiment.run_checkpoint import Phase, RunCheckpoint
from agpt_core.experiment.stages.base import Job
from agpt_core.experiment.workspaces import Pruned, Stopped
from agpt_core.models.base import LanguageModel
from agpt_core.models.generation import generate
from agpt_core.training.trainer import Callback, Step, Trainer

_PROBES = 20
_PROBED_POSITIONS = 8192
_SAMPLE_TOKENS = 160
_SAMPLE_SECONDS = 4.0
_SAMPLING_SHARE = 0.02  # of the time, at most: a large model generates slowly, while its GPU waits
_RECORD_SECONDS = 0.5
_FIRST_RECORD_STEP = 20
_TIMED_STEPS = 100_000


def counted_tokens(job: Job, inputs: Inputs, text_length: int) -> int:
    """How many tokens a network counts before its steps. A graph is built from the corpus."""
    options = job.config.model
    if options.counts_its_text:
        return text_length
    is_built = options.builds and not job.config.init  # a checkpoint brings its own
    return len(inputs.corpus.train_tokens) if is_built else 0


def run_phase(job: Job, inputs: Inputs, trainer: Trainer, checkpoint: RunCheckpoint) -> None:
    """Train to the end of the checkpoint's phase, with a run's callbacks."""
    workspace = job.workspace
    counted = counted_tokens(job, inputs, len(trainer.batches.text.tokens))
    logger = Logger(job, trainer, checkpoint.phase, counted)
    trainer.callbacks = [logger]
    if job.config.eval.protocol != "published":  # which scores the training text
        prober = Prober(job, inputs, trainer, logger)
        trainer.callbacks += [prober, Pruner(job, prober, logger)]
    trainer.callbacks += [Sampler(job, inputs), Checkpointer(job, checkpoint, logger)]
    workspace.has_work_to_save = True
    while not trainer.done:
        trainer.engine.threads = workspace.threads
        trainer.advance()
    logger.record(trainer)


class _Timer:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.restart()

    def restart(self) -> None:
        self.due_at = time.perf_counter() + self.seconds

    @property
    def is_due(self) -> bool:
        return time.perf_counter() > self.due_at


class Logger(Callback):
    """The curves of every step, and twice a second the metrics. Steps count across phases."""

    def __init__(self, job: Job, trainer: Trainer, phase: Phase, counted_tokens: int) -> None:
        self.job = job
        self.counted_tokens = counted_tokens
        self.steps_before = phase.steps_before
        later_phases = job.config.train.further[phase.number :]
        self.planned_steps = phase.steps_before + trainer.total_steps + sum(later_phases)
        self.step = phase.steps_before + trainer.step
        self.first_step = self.step
        self.own_curves: set[str] = set()
        self.step_seconds = array("f")
        self.budget = None if phase.number else job.config.train.seconds
        self.budget_used = job.workspace.metrics.budget_used or 0.0
        self.timer = _Timer(_RECORD_SECONDS)
        parameters = trainer.model.parameter_count
        job.workspace.record(parameters=parameters, tokens_per_step=trainer.tokens_per_step)
        job.workspace.rewind(self.step, TRAINING_CURVE, RATE_CURVE, GRADIENT_CURVE, PROBE_CURVE)

    @property
    def progress(self) -> float:
        return self.step / self.planned_steps

    def after_steps(self, trainer: Trainer, steps: Sequence[Step]) -> None:
        workspace = self.job.workspace
        self.step_seconds.append(trainer.seconds_per_step)
        if self.budget:
            self.budget_used += trainer.seconds_per_step * len(steps) / self.budget
        release(trainer.batches.text.tokens)
        for step in steps:
            self.step = self.steps_before + step.number
            workspace.curve(TRAINING_CURVE, self.step, step.loss)
            workspace.curve(RATE_CURVE, self.step, step.lr)
            workspace.curve(GRADIENT_CURVE, self.step, step.gradient_norm)
            for name, value in step.curves.items():
                if name not in self.own_curves:
                    self._begin_curve(name)
                workspace.curve(name, self.step, value)
        workspace.show(progress=self.progress)
        if self.timer.is_due or trainer.step == _FIRST_RECORD_STEP:
            self.record(trainer)

    def _begin_curve(self, name: str) -> None:
        is_short_text = isinstance(name, str) and name.isprintable() and 0 < len(name) <= 80
        taken = (*STANDARD_CURVES, "validation")
        if not is_short_text or name in taken:
            hint = f"Give it up to 80 characters, and none of: {', '.join(taken)}."
            raise RunError(f"{name!r} cannot name a curve or an extra loss.", hint)
        if len(self.own_curves) == MAX_CURVES:
            hint = "Use the same names at every step."
            raise RunError(f"The run logs more than {MAX_CURVES} curves.", hint)
        self.own_curves.add(name)
        self.job.workspace.rewind(self.first_step, name)

    def record(self, trainer: Trainer) -> None:
        workspace = self.job.workspace
        model = trainer.model
        engine = trainer.engine
        options = self.job.config.model
        text_length = len(trainer.batches.text.tokens)
        trained = self.step * trainer.tokens_per_step
        consumed = trained + self.counted_tokens
        flops = trained * trainer.options.flops_per_token(
            options, model.parameter_count, model.vocab_size
        )
        workspace.record(
            steps=self.step,
            tokens_consumed=consumed,
            consumed_share=consumed / text_length,
            flops=float(flops + options.counting_flops(self.counted_tokens)),
            step_mode=engine.step_mode,
        )
        if self.budget:
            workspace.record(budget_used=self.budget_used)
        if self.step_seconds:
            workspace.record(ms_per_step=1e3 * float(np.median(self.step_seconds[-_TIMED_STEPS:])))
        if (stopping := trainer.early_stopping) and stopping.best_step:
            best_step = self.steps_before + stopping.best_step
            workspace.record(best_step=best_step, validation_nll=stopping.best_loss)
        if held := engine.device_memory_mb():
            peak = max(held, workspace.metrics.peak_device_mb or 0)
            workspace.record(device_mb=held, peak_device_mb=peak)
        self.timer.restart()


class Prober(Callback):
    """The loss on a fixed sample of the scored text, about twenty times in a phase."""

    every: int

    def __init__(self, job: Job, inputs: Inputs, trainer: Trainer, logger: Logger) -> None:
        self.workspace = job.workspace
        self.corpus = inputs.scored
        self.logger = logger
        self.every = max(10, math.ceil(trainer.total_steps / _PROBES))
        model = trainer.model
        scored = select(self.corpus, job.config.eval, model.seq_len, job.workspace)
        index_selection(model, self.corpus, scored, job.workspace)
        self.probe = probe_of(model, self.corpus, scored, _PROBED_POSITIONS)
        self.loss: float | None = None
        """After the latest step, if it was probed."""

    def after_steps(self, trainer: Trainer, steps: Sequence[Step]) -> None:
        self.loss = None
        if trainer.step % self.every == 0 or trainer.done:
            symbols = self.corpus.tokenizer.size
            self.loss = self.probe.loss(trainer.model, symbols, trainer.engine.threads)
            self.workspace.curve(PROBE_CURVE, self.logger.step, self.loss)
            release(self.corpus.tokens)


class Pruner(Callback):
    """Ends a search's trial whose probed loss is above the threshold for its progress."""

    def __init__(self, job: Job, prober: Prober, logger: Logger) -> None:
        self.thresholds = job.as_queued.prune_thresholds
        self.prober = prober
        self.logger = logger

    def after_steps(self, trainer: Trainer, steps: Sequence[Step]) -> None:
        if self.prober.loss is None or not self.thresholds:
            return
        progress, losses = zip(*self.thresholds, strict=True)
        highest = np.interp(self.logger.progress, progress, losses, left=math.inf, right=math.inf)
        if self.prober.loss > highest:
            self.logger.record(trainer)
            raise Pruned


class Sampler(Callback):
    """A short generated text, every few seconds."""

    def __init__(self, job: Job, inputs: Inputs) -> None:
        self.job = job
        self.inputs = inputs
        self.timer = _Timer(_SAMPLE_SECONDS)

    def after_steps(self, trainer: Trainer, steps: Sequence[Step]) -> None:
        if self.timer.is_due:
            began = time.perf_counter()
            show_sample(self.job, self.inputs, trainer.model)
            took = time.perf_counter() - began
            self.timer = _Timer(max(_SAMPLE_SECONDS, took / _SAMPLING_SHARE))


def show_sample(job: Job, inputs: Inputs, model: LanguageModel) -> None:
    pieces = generate(model, inputs.corpus.tokenizer, tokens=_SAMPLE_TOKENS, seed=job.config.seed)
    with np.errstate(all="ignore"):  # a run that diverges says so at its next step
        job.workspace.show(sample="".join(pieces))


class Checkpointer(Callback):
    """Saves every `train.checkpoint_seconds`, and before a stop."""

    def __init__(self, job: Job, checkpoint: RunCheckpoint, logger: Logger) -> None:
        self.workspace = job.workspace
        self.checkpoint = checkpoint
        self.logger = logger
        self.timer = _Timer(job.config.train.checkpoint_seconds)

    def after_steps(self, trainer: Trainer, steps: Sequence[Step]) -> None:
        is_stopping = self.workspace.stop_wanted
        if is_stopping or self.timer.is_due:
            self.logger.record(trainer)
            self.checkpoint.save(trainer.state())
            self.timer.restart()
        if is_stopping:
            raise Stopped
