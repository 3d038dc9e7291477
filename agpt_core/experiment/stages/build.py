"""The build stage: what all seeds share. That is a trie with its router, or a model's structure."""

from dataclasses import replace
from typing import TYPE_CHECKING

from agpt_core.experiment.config import RealText, RunConfig, Task, WalkedText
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
from agpt_core.synthesis.methods import WalkOptions
from agpt_core.text.corpus import Corpus
from agpt_core.trie.options import BUILDERS

if TYPE_CHECKING:
    from agpt_core.synthesis.walk import Router


def _builds_trie(config: RunConfig) -> bool:
    if isinstance(config.text, WalkedText):
        return True
    return config.task is Task.BUILD and not _builds_model(config)


def _builds_model(config: RunConfig) -> bool:
    """A checkpoint brings its structure along, but not the counts of a text that is new to it."""
    if config.task in (Task.SAMPLE, Task.SCORE):
        return False
    if config.model.counts_its_text:
        return isinstance(config.text, RealText)  # any other text is indexed as training starts
    return config.model.builds and not config.init


class BuildStage(Stage):
    name = "build"

    def is_needed(self, config: RunConfig) -> bool:
        return _builds_trie(config) or _builds_model(config)

    def settings(self, config: RunConfig) -> Settings:
        used: Settings = {}
        if isinstance(config.text, WalkedText):
            used |= section_settings("trie", config.trie, "reverse")
            used["synth.method"] = config.text.method.name
            used |= section_settings("synth", config.text.options, *WalkOptions.model_fields)
        elif _builds_trie(config):
            used |= section_settings("trie", config.trie)
        if _builds_model(config):
            used |= model_settings(config)
        return used

    def memory(self, config: RunConfig, sizes: Sizes) -> int:
        total = 0
        if _builds_trie(config):
            total += config.trie.working_bytes(sizes.corpus_tokens)
        if isinstance(config.text, WalkedText):
            total += config.text.method.bytes_per_token * sizes.corpus_tokens
            total += config.text.options.working_bytes(sizes.vocab_size)
        if config.task is Task.BUILD and _builds_model(config):  # else the train stage counts it
            total += config.model.working_bytes(sizes.vocab_size, 1, sizes.corpus_tokens)
        return total

    def code(self, config: RunConfig) -> list[str]:
        paths = []
        if _builds_trie(config):
            paths += ["agpt_core.trie.profile", BUILDERS[config.trie.builder]]
        if isinstance(config.text, WalkedText):
            paths += ["agpt_core.synthesis.walk", config.text.method.code_path]
        if _builds_model(config):
            paths += model_code(config)
        return paths

    def run(self, job: Job, products: Products) -> Products:
        corpus = products.inputs.corpus
        if _builds_trie(job.config):
            products = replace(products, router=_build_trie(job, corpus))
        if _builds_model(job.config):
            model = current_model(job, products)
            model.index(corpus.tokens, range(len(corpus.tokens)), job.workspace)
            model.build(corpus.train_tokens, job.workspace)
            products = replace(products, model=model)
        return products


def _build_trie(job: Job, corpus: Corpus) -> "Router | None":
    from agpt_core.synthesis.source import Source
    from agpt_core.trie.profile import profile_trie
    from agpt_core.trie.radix import build_trie

    options = job.config.trie
    workspace = job.workspace
    if not options.cache:
        workspace.bypass_cache()
    trie = build_trie(
        corpus.train_tokens,
        options.depth,
        workspace,
        reverse=options.reverse,
        builder=options.builder,
    )
    profile = profile_trie(trie, workspace)
    workspace.record(
        radix_count=profile.radix_count,
        total_edge_chars=profile.total_edge_chars,
        caps=profile.caps,
        d_star=profile.d_star,
    )
    if job.config.task is Task.BUILD:
        workspace.table(profile.table())
    text = job.config.text
    if not isinstance(text, WalkedText):
        return None
    return text.method.load()(Source(trie, corpus.tokenizer, workspace), text.options)
