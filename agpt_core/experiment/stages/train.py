"""The train stage: fit counts, or descend a gradient.

A schedule must know its end from the start, and a run must be repeatable, so the clock never ends
one. Steps are timed first, at a learning rate of 0. The pace is cached, so all seeds share it.
"""

import functools
import math
import pkgutil
import statistics
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from agpt_core.base.arrays import Tokens
from agpt_core.base.fingerprint import code_fingerprint
from agpt_core.base.machine import cpu_name
from agpt_core.base.mapped import release
from agpt_core.base.workspace import Arrays, json_array, json_value
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import selected_losses
from agpt_core.evaluation.scoring import Probe
from agpt_core.evaluation.selection import Selection, select
from agpt_core.experiment.config import RealText, RunConfig, Task, WalkedText
from agpt_core.experiment.inputs import Inputs
from agpt_core.experiment.outcome import GRADIENT_CURVE, PROBE_CURVE, RATE_CURVE, TRAINING_CURVE
from agpt_core.experiment.run_checkpoint import Leg, RunCheckpoint
from agpt_core.experiment.settings import Settings, deciding
from agpt_core.experiment.stages.base import (
    Job,
    Products,
    Sizes,
    Stage,
    current_model,
    model_code,
    model_settings,
    section_settings,
)
from agpt_core.experiment.workspaces import Pruned, Stopped
from agpt_core.models.base import CountModel, GradientModel, LanguageModel
from agpt_core.models.checkpoint import Description
from agpt_core.models.generation import generate
from agpt_core.synthesis.methods import NO_METHOD
from agpt_core.training.learner import Learner
from agpt_core.training.memory import autograd_bytes, training_device_bytes
from agpt_core.training.options import TrainOptions, shard_count

_TIMED_SHARE = 0.05  # of the budget
_SHORTEST_TIMING = 0.1
_LONGEST_TIMING = 2.0
_ENOUGH_CALLS = 12  # the first few fill caches or, on a GPU, capture the step
_STEPS_IN_A_CALL = 50
_MOST_TIMED_STEPS = 2000
_STANDING_STILL = {"lr": 0.0, "patience": None}
# Arms that differ only in these get one count of steps, not two noisy ones.
_NO_SAY_IN_PACE = ("lr", "beta2", "schedule", "warmup", "weight_decay", "further", "initialization")


def steps_in_budget(
    job: Job, model: GradientModel, make_learner: Callable[[TrainOptions], Learner[Any]]
) -> int:
    options = job.config.train
    budget = options.seconds or 0

    def measure() -> Arrays:
        timed = options.for_steps(_MOST_TIMED_STEPS).model_copy(update=_STANDING_STILL)
        return {"seconds": json_array(_seconds_per_step(job, make_learner(timed), budget))}

    settings = deciding(job.as_queued.settings)
    inputs = {
        "settings": {key: value for key, value in settings.items() if _affects_pace(key)},
        "machine": [cpu_name(), model.device_name],
        "code": code_fingerprint(*model_code(job.config), options.learner_code),
    }
    steps = budget / json_value(job.workspace.cached("pace", inputs, measure)["seconds"])
    return max(1, round(float(f"{steps:.3g}")))


def _affects_pace(key: str) -> bool:
    section, _, name = key.partition(".")
    return section in ("corpus", "model") or (section == "train" and name not in _NO_SAY_IN_PACE)


def _seconds_per_step(job: Job, learner: Learner[Any], budget: float) -> float:
    wanted = min(max(_TIMED_SHARE * budget, _SHORTEST_TIMING), _LONGEST_TIMING)
    longest = max(wanted, budget / 4)
    timings: list[float] = []
    spent = 0.0
    while not learner.done:
        job.workspace.progress(0, "timing a step")
        learner.threads = job.workspace.threads
        began = time.perf_counter()
        steps = len(learner.advance(_STEPS_IN_A_CALL))
        took = time.perf_counter() - began
        timings.append(took / steps)
        spent += took
        is_enough = spent >= wanted and len(timings) >= _ENOUGH_CALLS
        if is_enough or (spent >= longest and len(timings) > 1):
            break
    job.workspace.progress(0)
    return statistics.median(timings[(len(timings) + 2) // 3 :])


_PROBES = 20
_PROBED_POSITIONS = 8192
_SAMPLE_TOKENS = 160
_SAMPLE_SECONDS = 4.0
_SAMPLING_SHARE = 0.02  # of the time, at most: a large model writes slowly, while its GPU waits
_REPORT_SECONDS = 0.5
_FIRST_REPORT_STEP = 20
_TIMED_STEPS = 100_000


def show_sample(job: Job, inputs: Inputs, model: LanguageModel) -> None:
    pieces = generate(model, inputs.corpus.tokenizer, tokens=_SAMPLE_TOKENS, seed=job.config.seed)
    with np.errstate(all="ignore"):  # a run that diverges says so at its next step
        job.workspace.show(sample="".join(pieces))


class _Timer:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.restart()

    def restart(self) -> None:
        self.due_at = time.perf_counter() + self.seconds

    @property
    def is_due(self) -> bool:
        return time.perf_counter() > self.due_at


class Loop:
    """Between a learner's steps, it does whatever is due."""

    def __init__(
        self,
        job: Job,
        inputs: Inputs,
        learner: Learner[Any],
        tokens: Tokens,
        checkpoint: RunCheckpoint,
    ) -> None:
        self.job = job
        self.workspace = job.workspace
        self.inputs = inputs
        self.learner = learner
        self.tokens = tokens
        self.checkpoint = checkpoint
        self.steps_before = checkpoint.leg.steps_before
        self.probe = self._make_probe()
        self.probe_every = max(10, math.ceil(learner.steps / _PROBES))
        self.step_seconds = array("f")
        self.reporting = _Timer(_REPORT_SECONDS)
        self.sampling = _Timer(_SAMPLE_SECONDS)
        self.saving = _Timer(job.config.train.checkpoint_seconds)

    def _make_probe(self) -> Probe | None:
        options = self.job.config.eval
        if options.protocol == "published":  # which scores the training text
            return None
        model = self.learner.model
        corpus = self.inputs.scored
        scored = select(corpus, options, model.seq_len, self.workspace)
        return Probe(corpus.tokens, scored.tokens, model.context, _PROBED_POSITIONS, scored.skipped)

    def run(self) -> None:
        self.workspace.has_work_to_save = True
        curves = TRAINING_CURVE, RATE_CURVE, GRADIENT_CURVE, PROBE_CURVE
        self.workspace.rewind(self.steps_before + self.learner.step, *curves)
        while not self.learner.done:
            self._advance()
            if self.reporting.is_due or self.learner.step == _FIRST_REPORT_STEP:
                self._report()
            if self.sampling.is_due:
                self._sample()
            if self.workspace.stop_wanted:
                self._save()
                raise Stopped
            if self.saving.is_due:
                self._save()
        self._report()

    def _advance(self) -> None:
        learner = self.learner
        learner.threads = self.workspace.threads
        began = time.perf_counter()
        steps = learner.advance(self.probe_every - learner.step % self.probe_every)
        self.step_seconds.append((time.perf_counter() - began) / len(steps))
        release(self.tokens)
        for step in steps:
            number = self.steps_before + step.number
            self.workspace.curve(TRAINING_CURVE, number, step.loss)
            self.workspace.curve(RATE_CURVE, number, step.rate)
            self.workspace.curve(GRADIENT_CURVE, number, step.gradient_norm)
        taken = self.steps_before + learner.step
        self.workspace.show(progress=taken / self._planned_steps())
        if self.probe and (learner.step % self.probe_every == 0 or learner.done):
            symbols = self.inputs.corpus.tokenizer.size
            loss = self.probe.loss(learner.model, symbols, learner.threads)
            self.workspace.curve(PROBE_CURVE, taken, loss)
            release(self.inputs.scored.tokens)
            self._give_up_if_behind(taken / self._planned_steps(), loss)

    def _planned_steps(self) -> int:
        later_legs = self.job.config.train.further[self.checkpoint.leg.number :]
        return self.steps_before + self.learner.steps + sum(later_legs)

    def _give_up_if_behind(self, share: float, loss: float) -> None:
        if not self.job.as_queued.bar:
            return
        shares, highest = zip(*self.job.as_queued.bar, strict=True)
        if loss > np.interp(share, shares, highest, left=math.inf, right=math.inf):
            self._report()
            raise Pruned

    def _sample(self) -> None:
        began = time.perf_counter()
        show_sample(self.job, self.inputs, self.learner.model)
        took = time.perf_counter() - began
        self.sampling = _Timer(max(_SAMPLE_SECONDS, took / _SAMPLING_SHARE))

    def _report(self) -> None:
        learner = self.learner
        taken = self.steps_before + learner.step
        consumed = taken * learner.tokens_per_step
        model = learner.model
        flops = self.job.config.model.flops_per_token(model.parameter_count, model.vocab_size)
        self.workspace.record(
            steps=taken,
            tokens_consumed=consumed,
            consumed_share=consumed / len(self.tokens),
            flops=float(flops * consumed),
        )
        if self.step_seconds:
            median = float(np.median(self.step_seconds[-_TIMED_STEPS:]))
            self.workspace.record(ms_per_step=1e3 * median)
        if learner.best_step:
            best_step = self.steps_before + learner.best_step
            self.workspace.record(best_step=best_step, validation_nll=learner.best_loss)
        self.workspace.record(precision=learner.precision, step_mode=learner.step_mode)
        if held := learner.device_memory_mb():
            peak = max(held, self.workspace.metrics.peak_device_mb or 0)
            self.workspace.record(device_mb=held, peak_device_mb=peak)
        self.reporting.restart()

    def _save(self) -> None:
        self._report()
        self.checkpoint.save(self.learner.state())
        self.saving.restart()


@dataclass
class Descent:
    job: Job
    inputs: Inputs
    model: GradientModel
    tokens: Tokens
    checkpoint: RunCheckpoint

    def run(self) -> None:
        self._initialize()
        earlier = self.checkpoint.restore()
        if earlier and earlier.is_finished:
            return
        leg = earlier.leg if earlier else Leg()
        state = earlier.learner_state if earlier else {}
        legs = self._legs()
        while leg.number < len(legs):
            steps = self._train(leg, legs[leg.number], state)
            leg = Leg(leg.number + 1, leg.steps_before + steps)
            state = {}

    def _initialize(self) -> None:
        if not self.inputs.init:
            self.model.initialize(self.job.config.seed, self.job.config.train.initialization)

    def _legs(self) -> list[TrainOptions]:
        options = self.job.config.train
        first = options.for_steps(self._budgeted_steps()) if options.seconds else options
        return [first, *map(options.for_steps, options.further)]

    def _budgeted_steps(self) -> int:
        """A resumed run keeps to those that its checkpoint records."""
        workspace = self.job.workspace
        if not workspace.metrics.budgeted_steps:
            workspace.record(budgeted_steps=steps_in_budget(self.job, self.model, self._learner))
            self._initialize()  # a module may keep more than its weights
        return workspace.metrics.budgeted_steps or 0

    def _train(self, leg: Leg, options: TrainOptions, state: Arrays) -> int:
        """Returns the steps that the leg took."""
        learner = self._learner(options, leg.steps_before)
        if state:
            learner.restore(state)
        self.checkpoint.leg = leg
        parameters = self.model.parameter_count
        self.job.workspace.record(parameters=parameters, tokens_per_step=learner.tokens_per_step)
        Loop(self.job, self.inputs, learner, self.tokens, self.checkpoint).run()
        return learner.step

    def _learner(self, options: TrainOptions, steps_before: int = 0) -> Learner[Any]:
        return pkgutil.resolve_name(options.learner_code)(
            self.model,
            self.tokens,
            options,
            self.job.config.seed,
            aligned=self.inputs.aligned_to == self.model.context,
            validate=self._validation_loss,
            skipped_batches=steps_before,
        )

    @functools.cached_property
    def _validation_tokens(self) -> Selection:
        options = EvalOptions(protocol="validation")
        return select(self.inputs.corpus, options, self.model.seq_len, self.job.workspace)

    def _validation_loss(self) -> float:
        selection = self._validation_tokens
        threads = self.job.workspace.threads
        parts = selected_losses(self.model, self.inputs.corpus, selection, threads)
        return sum(float(losses.sum()) for losses in parts) / selection.positions


_FEWEST_ROWS = 1024  # scoring takes this many at once
_COPIES_OF_WEIGHTS = 6  # themselves, the optimizer's averages, the best ones and a checkpoint's


class TrainStage(Stage):
    name = "train"

    def is_needed(self, config: RunConfig) -> bool:
        return config.task is Task.TRAIN

    def settings(self, config: RunConfig) -> Settings:
        used = model_settings(config)
        if isinstance(config.text, RealText):
            used["synth.method"] = NO_METHOD
        if config.kind.neural:
            unused = ["initialization"] if config.init else []
            used |= section_settings("train", config.train, *unused, *config.kind.unused_train_keys)
        return used

    def is_random(self, config: RunConfig) -> bool:
        return config.kind.neural

    def memory(self, config: RunConfig, sizes: Sizes) -> int:
        model = config.model
        batch_size = config.train.batch_size
        tokens = _text_length(config, sizes)
        copies = _COPIES_OF_WEIGHTS + shard_count(batch_size, model.seq_len)
        rows = max(batch_size * model.seq_len, _FEWEST_ROWS)
        weights = 4 * model.weight_count(sizes.vocab_size)
        working = model.working_bytes(sizes.vocab_size, rows, tokens)
        return copies * weights + working + autograd_bytes(model, config.train, sizes.vocab_size)

    def device_memory(self, config: RunConfig, sizes: Sizes) -> int:
        tokens = _text_length(config, sizes)
        return training_device_bytes(config.model, config.train, sizes.vocab_size, tokens)

    def code(self, config: RunConfig) -> list[str]:
        if config.kind.neural:
            return [*model_code(config), config.train.learner_code]
        return model_code(config)

    def run(self, job: Job, products: Products) -> Products:
        assert products.tokens is not None
        inputs = products.inputs
        model = current_model(job, products)
        checkpoint = RunCheckpoint(model, _describe(job, inputs), job.workspace)
        if isinstance(model, CountModel):
            model.fit(products.tokens, job.workspace)
        else:
            assert isinstance(model, GradientModel)
            Descent(job, inputs, model, products.tokens, checkpoint).run()
        checkpoint.save()
        show_sample(job, inputs, model)
        return replace(products, model=model)


def _text_length(config: RunConfig, sizes: Sizes) -> int:
    if isinstance(config.text, WalkedText):
        return config.text.options.tokens
    return sizes.file_tokens or sizes.corpus_tokens


def _describe(job: Job, inputs: Inputs) -> Description:
    return Description(
        model={"kind": job.config.kind.name, **job.config.model.model_dump(mode="json")},
        vocab_size=inputs.vocab_size,
        tokenizer=inputs.corpus.tokenizer.describe(),
        provenance=inputs.provenance,
        config=job.as_queued.to_json(),
    )
