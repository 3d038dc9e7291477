"""The eval stage: score the model, and say what the score can be trusted for."""

from dataclasses import asdict

import numpy as np

from agpt_core.evaluation.exposure import judge
from agpt_core.evaluation.protocols import score_selection
from agpt_core.evaluation.scoring import Probe
from agpt_core.evaluation.selection import Selection, select
from agpt_core.experiment.config import RunConfig, Task
from agpt_core.experiment.inputs import Inputs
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
            used["train.steps"] = 0  # which is what says that the checkpoint is not trained on
            used["train.engine"] = config.train.engine
            used["train.device"] = config.train.device
        return used

    def memory(self, config: RunConfig, sizes: Sizes) -> int:
        if config.task is Task.TRAIN:
            return 0  # it uses what training has set free
        rows = max(config.model.seq_len, _ROWS_AT_ONCE)
        weights = 4 * config.model.weight_count(sizes.vocab_size)
        working = config.model.working_bytes(sizes.vocab_size, rows, sizes.corpus_tokens)
        return 2 * weights + working  # the file's copy and the model's

    def device_memory(self, config: RunConfig, sizes: Sizes) -> int:
        return scoring_device_bytes(config.model, sizes.vocab_size)

    def code(self, config: RunConfig) -> list[str]:
        return model_code(config)

    def run(self, job: Job, products: Products) -> Products:
        model = current_model(job, products)
        job.workspace.record(reach=model.reach)
        corpus = products.inputs.scored
        options = job.config.eval
        selection = select(corpus, options, model.seq_len, job.workspace)
        result = score_selection(model, corpus, selection, options, job.workspace)
        job.workspace.record(**asdict(result), **_standing(job, products.inputs, selection))
        if options.analyse:
            _analyse(job, model, corpus, selection.tokens)
        return products


def _standing(job: Job, inputs: Inputs, selection: Selection) -> dict[str, str | float | None]:
    """Which text was scored, and how far the model knew it already."""
    corpus = inputs.scored
    texts = inputs.sources.texts()
    overlap = judge(inputs.provenance, corpus.split, selection, texts, job.workspace)
    return {
        "protocol": job.config.eval.protocol,
        "seen": overlap.seen,
        "verbatim_share": overlap.share,
        "lacking": selection.lacking,
        "scored_sha256": selection.checksum,
        "tokenizer": corpus.tokenizer.kind,
    }


def _analyse(job: Job, model: LanguageModel, corpus: Corpus, scored: range) -> None:
    probe = Probe(corpus.tokens, scored, model.context, _ANALYSED_POSITIONS)
    for table in model.analyse(np.ascontiguousarray(probe.windows), corpus.tokenizer.size):
        job.workspace.table(table)
