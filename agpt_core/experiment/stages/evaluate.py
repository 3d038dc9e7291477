"""The eval stage: measure the loss, check for contamination, and run the evaluators."""

import importlib
from dataclasses import asdict

import numpy as np

from agpt_core.base.errors import InputError, RunError
from agpt_core.evaluation.evaluators import Evaluation, built_in_modules, evaluators_in
from agpt_core.evaluation.exposure import check_contamination
from agpt_core.evaluation.protocols import probe_of, score_selection
from agpt_core.evaluation.selection import Selection, select
from agpt_core.experiment.config import RunConfig, Task
from agpt_core.experiment.inputs import Inputs
from agpt_core.experiment.metrics import METRICS
from agpt_core.experiment.plugins import plugin_evaluators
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
from agpt_core.models.base import LanguageModel
from agpt_core.text.corpus import Corpus
from agpt_core.training.engine import scoring_device_bytes

_ANALYSED_POSITIONS = 32_768
_ROWS_AT_ONCE = 1024


class EvalStage(Stage):
    name = "eval"

    def is_needed(self, config: RunConfig) -> bool:
        return config.task in (Task.TRAIN, Task.SCORE)

    def settings(self, config: RunConfig) -> Settings:
        used = model_settings(config) | section_settings("eval", config.eval)
        if config.task is Task.SCORE and config.kind.neural:
            used["train.steps"] = 0  # marks a checkpoint that is only scored
            used["train.engine"] = config.train.engine
            used["train.device"] = config.train.device
        return used

    def memory(self, config: RunConfig, sizes: Sizes) -> int:
        if config.task is Task.TRAIN:
            return 0  # it reuses the memory that training has freed
        rows = max(config.model.seq_len, _ROWS_AT_ONCE)
        weights = 4 * config.model.weight_count(sizes.vocab_size)
        working = config.model.working_bytes(sizes.vocab_size, rows, sizes.corpus_tokens)
        return 2 * weights + working  # the file's copy and the model's

    def device_memory(self, config: RunConfig, sizes: Sizes) -> int:
        return scoring_device_bytes(config.model, sizes.vocab_size)

    def code(self, config: RunConfig) -> list[str]:
        return [*model_code(config), *built_in_modules()]

    def run(self, job: Job, products: Products) -> Products:
        model = current_model(job, products)
        if job.config.task is Task.SCORE:  # an earlier release's checkpoint does not say
            products = with_model_origin(products, model)
        job.workspace.record(reach=model.reach)
        corpus = products.inputs.scored
        options = job.config.eval
        selection = select(corpus, options, model.seq_len, job.workspace)
        likelihood = score_selection(model, corpus, selection, options, job.workspace)
        job.workspace.record(**asdict(likelihood), **_scored_text(job, products.inputs, selection))
        if job.config.task is Task.TRAIN and options.protocol == "heldout" and corpus.validation:
            _score_validation(job, model, corpus)
        _run_evaluators(
            job, Evaluation(model, corpus, selection, options, job.workspace, likelihood)
        )
        if options.analyse:
            _analyse(job, model, corpus, selection)
        return products


def _score_validation(job: Job, model: LanguageModel, corpus: Corpus) -> None:
    """So that one run can be chosen among several without a look at their held-out scores."""
    options = job.config.eval.model_copy(update={"protocol": "validation"})
    try:
        selection = select(corpus, options, model.seq_len, job.workspace)
    except InputError:  # the slice is too short to score
        return
    likelihood = score_selection(model, corpus, selection, options, job.workspace)
    job.workspace.record(validation_bpc=likelihood.bpc)


def _run_evaluators(job: Job, evaluation: Evaluation) -> None:
    modules = map(importlib.import_module, built_in_modules())
    evaluators = [found for module in modules for found in evaluators_in(module)]
    stored = {}
    for evaluate in evaluators + plugin_evaluators(job.config.plugins):
        for score in evaluate(evaluation):
            if score.name in METRICS or score.name in stored:
                raise RunError(f"A metric {score.name} exists already.", "Pick another name.")
            stored[score.name] = score.to_json()
            job.workspace.record(scores=dict(stored), **{score.name: score.value})


def _scored_text(job: Job, inputs: Inputs, selection: Selection) -> dict[str, str | float | None]:
    """Which text was scored, and how much of it the model was trained on."""
    corpus = inputs.scored
    texts = inputs.sources.texts()
    overlap = check_contamination(inputs.provenance, corpus.split, selection, texts, job.workspace)
    return {
        "protocol": job.config.eval.protocol,
        "seen": overlap.seen,
        "verbatim_share": overlap.share,
        "repeated_share": selection.repeated_share,
        "lacking": selection.covered.lacking,
        "oov_words": selection.oov_words,
        "scored_sha256": selection.checksum,
        "tokenizer": corpus.tokenizer.kind,
    }


def _analyse(job: Job, model: LanguageModel, corpus: Corpus, selection: Selection) -> None:
    probe = probe_of(model, corpus, selection, _ANALYSED_POSITIONS)
    for table in model.analyse(np.ascontiguousarray(probe.windows), corpus.tokenizer.size):
        job.workspace.table(table)
