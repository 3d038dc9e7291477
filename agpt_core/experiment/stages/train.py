"""The train stage: fit a count model, or train a network through each of its phases."""

import functools
from collections.abc import Callable
from dataclasses import replace

from agpt_core.base.arrays import Tokens
from agpt_core.base.errors import InputError
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import index_selection, selected_losses
from agpt_core.evaluation.selection import select
from agpt_core.experiment.config import RealText, RunConfig, Task, WalkedText
from agpt_core.experiment.inputs import Inputs
from agpt_core.experiment.run_checkpoint import Phase, RunCheckpoint
from agpt_core.experiment.settings import Settings
from agpt_core.experiment.stages.base import (
    Job,
    Products,
    Sizes,
    Stage,
    current_model,
    model_code,
    model_settings,
    section_settings,
    with_model_origin,
)
from agpt_core.experiment.stages.callbacks import counted_tokens, run_phase, show_sample
from agpt_core.models.base import CountModel, GradientModel, LanguageModel
from agpt_core.models.checkpoint import Description
from agpt_core.synthesis.methods import NO_METHOD
from agpt_core.training.engine import ENGINES, autograd_bytes, training_device_bytes
from agpt_core.training.options import OPTIMIZERS, TrainOptions, shard_count
from agpt_core.training.pace import MOST_TIMED_STEPS, measure_pace
from agpt_core.training.trainer import Trainer

_TIMING_LR_FACTOR = 1e-6  # too low to diverge, but not 0, which an optimizer may refuse
_FEWEST_ROWS = 1024  # scoring takes this many at once
_COPIES_OF_WEIGHTS = 6  # themselves, the optimizer's state, the best ones and a checkpoint's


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
        copies += config.train.accumulate > 1  # the sum of the gradients
        rows = max(batch_size * model.seq_len, _FEWEST_ROWS)
        weights = 4 * model.weight_count(sizes.vocab_size)
        working = model.working_bytes(sizes.vocab_size, rows, tokens)
        working += model.sampling_bytes(sizes.vocab_size, rows, config.train.sampled)
        return copies * weights + working + autograd_bytes(model, config.train, sizes.vocab_size)

    def device_memory(self, config: RunConfig, sizes: Sizes) -> int:
        tokens = _text_length(config, sizes)
        return training_device_bytes(config.model, config.train, sizes.vocab_size, tokens)

    def code(self, config: RunConfig) -> list[str]:
        if config.kind.neural:
            return [*model_code(config), *_engine_code(config.train)]
        return model_code(config)

    def run(self, job: Job, products: Products) -> Products:
        model = current_model(job, products)
        products = with_model_origin(products, model)
        inputs = products.inputs
        assert products.tokens is not None
        checkpoint = RunCheckpoint(model, _describe(job, inputs), job.workspace)
        if isinstance(model, CountModel):
            model.fit(products.tokens, job.workspace)
        else:
            assert isinstance(model, GradientModel)
            _train(job, inputs, model, products.tokens, checkpoint)
        _record_counting(job, inputs, model, len(products.tokens))
        checkpoint.save()
        show_sample(job, inputs, model)
        return replace(products, model=model)


def _text_length(config: RunConfig, sizes: Sizes) -> int:
    if isinstance(config.text, WalkedText):
        return config.text.options.tokens
    return sizes.file_tokens or sizes.corpus_tokens


def _record_counting(job: Job, inputs: Inputs, model: LanguageModel, text_length: int) -> None:
    """What a model's counts cost. For a network, `Logger` adds their pass to that of its steps."""
    options = job.config.model
    workspace = job.workspace
    if isinstance(model, CountModel):
        workspace.record(tokens_consumed=text_length, consumed_share=1.0)
        if flops := options.counting_flops(text_length):  # a plugin may not say
            workspace.record(flops=float(flops))
    elif not counted_tokens(job, inputs, text_length):
        return
    weights = 4 * model.parameter_count if isinstance(model, GradientModel) else 0
    tables = sum(tensor.nbytes for tensor in model.tensors().values()) - weights
    workspace.record(tables_mb=(tables + options.index_bytes(text_length)) / 1e6)


def _describe(job: Job, inputs: Inputs) -> Description:
    return Description(
        model={"kind": job.config.kind.name, **job.config.model.model_dump(mode="json")},
        vocab_size=inputs.vocab_size,
        tokenizer=inputs.corpus.tokenizer.describe(),
        provenance=inputs.provenance,
        config=job.as_queued.to_json(),
    )


def _engine_code(options: TrainOptions) -> list[str]:
    optimizer = OPTIMIZERS[options.optimizer].on(options.engine)
    sampling = ["agpt_core.nn.sampled"] if options.sampled else []
    is_mixed = options.precision == "mixed" and options.engine == "numba"
    mixed = ["agpt_core.kernels.bfloat16"] if is_mixed else []
    return [ENGINES[options.engine], optimizer.code_path, *sampling, *mixed]


def _train(
    job: Job, inputs: Inputs, model: GradientModel, tokens: Tokens, checkpoint: RunCheckpoint
) -> None:
    """From the first weights, or from wherever an earlier attempt's checkpoint stands."""
    options = job.config.train
    workspace = job.workspace
    make_trainer = functools.partial(
        Trainer,
        model,
        tokens,
        seed=job.config.seed,
        aligned=inputs.aligned_to == model.context,
        validate=_validation_loss(job, inputs, model),
    )

    model.index(tokens, range(len(tokens)), workspace)
    if not inputs.init:
        model.initialize(job.config.seed, options.initialization)
    is_finished, state = checkpoint.restore()
    if is_finished:
        return
    if had := workspace.metrics.precision:  # the checkpoint's, whatever this device has
        precision = "float32" if had == "float32" else "mixed"
        options = options.model_copy(update={"precision": precision})
    if options.seconds:
        if not workspace.metrics.budgeted_steps:  # a resumed run keeps those that it recorded
            # Not the checkpoint itself, to whose counts the build stage has added this text's.
            start = {k: v.copy() for k, v in model.tensors().items()} if inputs.init else {}
            _fix_budgeted_steps(job, make_trainer)
            # Timed steps change the weights, and a module may keep more than those.
            model.initialize(job.config.seed, options.initialization)
            if start:
                model.load(start)
        options = options.for_steps(workspace.metrics.budgeted_steps or 0)
    elif options.budget:
        options = options.for_steps(_steps_within_budget(job, inputs, model, len(tokens)))
    phases = [options, *map(options.for_steps, options.further)]
    for phase_options in phases[checkpoint.phase.number :]:
        phase = checkpoint.phase
        trainer = make_trainer(phase_options, skipped_batches=phase.steps_before)
        _fix_precision(job, trainer.engine.precision)
        if state:
            trainer.restore(state)
        run_phase(job, inputs, trainer, checkpoint)
        checkpoint.phase = Phase(phase.number + 1, phase.steps_before + trainer.step)
        state = {}
        del trainer  # so that a GPU never holds two phases' optimizers


def _fix_precision(job: Job, precision: str) -> None:
    """A run that changed precision midway would belong with the seeds of neither."""
    had = job.workspace.metrics.precision or precision
    if had != precision:
        raise InputError(
            f"The run began in {had}, which this device does not have.",
            "Resume it on one that does, or start a new run from its weights: --init.",
        )
    job.workspace.record(precision=precision)


def _validation_loss(job: Job, inputs: Inputs, model: GradientModel) -> Callable[[], float] | None:
    if not job.config.train.patience:
        return None
    options = EvalOptions(protocol="validation", repeats=job.config.eval.repeats)
    selection = select(inputs.corpus, options, model.seq_len, job.workspace)
    index_selection(model, inputs.corpus, selection, job.workspace)

    def mean_loss() -> float:
        parts = selected_losses(model, inputs.corpus, selection, job.workspace.threads)
        return sum(float(losses.sum()) for losses in parts) / selection.positions

    return mean_loss


def _steps_within_budget(job: Job, inputs: Inputs, model: GradientModel, text_length: int) -> int:
    """The steps that bring the metric `flops` or `tokens_consumed` nearest to its budget."""
    options, shape = job.config.train, job.config.model
    left = options.left_of_budget(shape, counted_tokens(job, inputs, text_length))
    per_step = options.windows_per_step * model.context
    if options.flops:
        per_step *= options.flops_per_token(shape, model.parameter_count, model.vocab_size)
    return max(1, round(left / per_step))


def _fix_budgeted_steps(job: Job, make_trainer: Callable[[TrainOptions], Trainer]) -> None:
    """From `train.seconds` to a number of steps.

    A schedule must know its end from the start, and a run must be repeatable, so the clock never
    ends one. Each run times its own step, so the timing's noise shows in the spread of the seeds.
    """
    options = job.config.train
    workspace = job.workspace
    if steps := options.steps_of_seed(job.config.seed):
        workspace.record(budgeted_steps=steps)
        return
    changes = {"lr": _TIMING_LR_FACTOR * options.lr, "patience": None}
    trainer = make_trainer(options.for_steps(MOST_TIMED_STEPS).model_copy(update=changes))
    budget = options.seconds or 0
    pace = measure_pace(trainer, budget, workspace)
    workspace.record(budgeted_steps=max(1, round(budget / pace.seconds_per_step)))
    if pace.machine_gflops:
        workspace.record(machine_gflops=pace.machine_gflops)
