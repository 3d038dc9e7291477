"""The sample stage: the text that stands in for the corpus, and how much of it is copied."""

from dataclasses import replace

from agpt_core.base.arrays import Tokens
from agpt_core.experiment.config import FileText, RealText, RunConfig, Task, WalkedText
from agpt_core.experiment.inputs import Inputs
from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.experiment.settings import Settings
from agpt_core.experiment.stages.base import Job, Products, Sizes, Stage, section_settings
from agpt_core.synthesis.methods import FROM_FILE, WalkOptions
from agpt_core.text.samples import write_sample
from agpt_core.trie.options import BUILDERS, SHALLOWEST_SEARCHED

_EXAMINED_TOKENS = 100_000
_SHOWN_TOKENS = 300
_LATEST_TOKENS = 2000
_BYTES_PER_TOKEN = 2
_TRIE_BYTES_PER_TOKEN = 5
_BYTES_PER_WRITTEN_TOKEN = 14


class SampleStage(Stage):
    name = "sample"

    def is_needed(self, config: RunConfig) -> bool:
        return config.task is not Task.BUILD and not isinstance(config.text, RealText)

    def settings(self, config: RunConfig) -> Settings:
        text = config.text
        if isinstance(text, FileText):
            return {"synth.method": FROM_FILE, **section_settings("synth", text)}
        assert isinstance(text, WalkedText)
        used = section_settings("synth", text.options)
        if config.aligned_to:
            used["model.seq_len"] = config.aligned_to
        return used

    def is_random(self, config: RunConfig) -> bool:
        return isinstance(config.text, WalkedText)

    def memory(self, config: RunConfig, sizes: Sizes) -> int:
        if not isinstance(config.text, WalkedText):
            return config.trie.working_bytes(sizes.corpus_tokens)  # to look the file's text up in
        per_token = _BYTES_PER_WRITTEN_TOKEN if config.task is Task.SAMPLE else _BYTES_PER_TOKEN
        total = per_token * config.text.options.tokens
        if config.trie.depth < SHALLOWEST_SEARCHED:
            total += _TRIE_BYTES_PER_TOKEN * sizes.corpus_tokens  # a deeper one, to look it up in
        return total

    def code(self, config: RunConfig) -> list[str]:
        return [BUILDERS["sort"], "agpt_core.synthesis.diagnostics"]

    def run(self, job: Job, products: Products) -> Products:
        if isinstance(job.config.text, WalkedText):
            tokens = _walk(job, products, job.config.text.options)
        else:
            assert products.inputs.file_tokens is not None
            tokens = products.inputs.file_tokens
        _describe(job, products, tokens)
        if job.config.task is Task.SAMPLE:
            _write(job, products.inputs, tokens)
        return replace(products, tokens=tokens, router=None)  # training can use its memory


def _walk(job: Job, products: Products, options: WalkOptions) -> Tokens:
    assert products.router, "the build stage comes first"
    tokenizer = products.inputs.corpus.tokenizer

    def show_latest(tokens: Tokens) -> None:
        job.workspace.record(tokens=len(tokens))
        job.workspace.show(sample=tokenizer.decode(tokens[-_LATEST_TOKENS:]))

    sample = products.router.sample(
        options.tokens,
        job.config.seed,
        job.workspace,
        aligned_to=job.config.aligned_to,
        marker=tokenizer.size if options.marker else None,
        watch=show_latest if job.config.task is Task.SAMPLE else None,
    )
    job.workspace.record(density=sample.density, routed_share=sample.routed_share)
    return sample.tokens


def _describe(job: Job, products: Products, tokens: Tokens) -> None:
    from agpt_core.synthesis.diagnostics import copy_diagnostics

    corpus = products.inputs.corpus
    opening = tokens[:_EXAMINED_TOKENS]
    without_markers = opening[opening != corpus.tokenizer.size]
    trie = products.router.trie if products.router else None
    copying = copy_diagnostics(without_markers, corpus.train_tokens, job.workspace, trie)
    job.workspace.record(tokens=len(tokens), **copying)


def _write(job: Job, inputs: Inputs, tokens: Tokens) -> None:
    tokenizer = inputs.corpus.tokenizer
    write_sample(
        job.workspace.folder / SAMPLE_FILE,
        tokens,
        tokenizer,
        corpus=job.queued_corpus,
        provenance=inputs.provenance,
        marker=inputs.vocab_size > tokenizer.size,
        aligned_to=job.config.aligned_to,
    )
    job.workspace.show(sample=tokenizer.decode(tokens[:_SHOWN_TOKENS]))
