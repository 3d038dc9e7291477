"""The corpus stage: read the inputs, split and tokenize them, and note what the run will see."""

from dataclasses import replace

from agpt_core.evaluation.exposure import corpus_exposure, file_exposure
from agpt_core.experiment.config import RunConfig, Task
from agpt_core.experiment.inputs import (
    Inputs,
    check_same_training_text,
    prepare_inputs,
    read_sources,
)
from agpt_core.experiment.settings import Settings
from agpt_core.experiment.stages.base import Job, Products, Sizes, Stage, section_settings
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.text.records import Provenance
from agpt_core.text.vocabulary import BPE_SAMPLE

# Tokens are mapped from the cache and given back as a run goes, so only its pieces count.
_BYTES_PER_TOKEN = 14
_MAX_BYTES = 100_000_000
_BPE_BYTES_PER_CHARACTER = 40  # to learn from a script without spaces; with them, half


class CorpusStage(Stage):
    name = "corpus"

    def is_needed(self, config: RunConfig) -> bool:
        return True

    def settings(self, config: RunConfig) -> Settings:
        return section_settings("corpus", config.corpus)

    def memory(self, config: RunConfig, sizes: Sizes) -> int:
        reading = min(_BYTES_PER_TOKEN * (sizes.characters + sizes.file_tokens), _MAX_BYTES)
        if config.corpus.tokenizer != "bpe":
            return reading
        return max(reading, _BPE_BYTES_PER_CHARACTER * min(sizes.characters, BPE_SAMPLE))

    def code(self, config: RunConfig) -> list[str]:
        return ["agpt_core.text.bpe_encoder"] if config.corpus.tokenizer == "bpe" else []

    def run(self, job: Job, products: Products) -> Products:
        sources = read_sources(job.config, job.workspace)
        inputs = prepare_inputs(job.config, sources, job.workspace)
        inputs = replace(inputs, provenance=inputs.provenance.joined(_own_provenance(job, inputs)))
        corpus = inputs.corpus
        saved = job.workspace.folder / CHECKPOINT_FILE
        check_same_training_text(saved, job.config, sources, corpus.tokenizer)
        job.workspace.record(corpus_tokens=len(corpus.tokens), vocab_size=corpus.tokenizer.size)
        return replace(products, prepared=inputs, tokens=corpus.train_tokens)


def _own_provenance(job: Job, inputs: Inputs) -> Provenance:
    """The texts that this run trains on, named as queued and not as a cluster's copies."""
    queued = job.queued_corpus
    exposures = []
    if _learns_from_corpus(job.config, inputs):
        exposures.append(corpus_exposure(inputs.corpus.split, queued, job.workspace))
    if file := inputs.sources.file:
        path = job.as_queued.settings["synth.path"]
        exposures.append(file_exposure(file, queued.for_other(path), job.workspace))
    return Provenance(exposures=tuple(exposures))


def _learns_from_corpus(config: RunConfig, inputs: Inputs) -> bool:
    """A file stands in for the corpus, unless a graph or a tokenizer is still built from that."""
    sources = inputs.sources
    if not sources.file:
        return config.task in (Task.SAMPLE, Task.TRAIN)
    is_inherited = sources.init or sources.vocabulary or sources.file.record
    return config.model.builds or (inputs.corpus.tokenizer.is_learned and not is_inherited)
