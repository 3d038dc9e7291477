"""What is checked before a run is queued, so that bad input is refused at once."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path

from agpt_core.base.arrays import Bytes, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.paths import home_dir
from agpt_core.base.workspace import Workspace
from agpt_core.counts.memory import bpe_stand_in, distinct_ngrams, table_bytes
from agpt_core.evaluation.evaluators.pairs import check_readable
from agpt_core.evaluation.selection import select
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.config import (
    RunConfig,
    Task,
    WalkedText,
    large_vocabulary_note,
    refuse_cross_fitting,
)
from agpt_core.experiment.inputs import Inputs, Sources, learns_bpe, prepare_inputs, read_sources
from agpt_core.experiment.kept_code import pinned
from agpt_core.experiment.pipeline import estimate_device_memory, estimate_memory, used_settings
from agpt_core.experiment.plugins import reuse_plugins
from agpt_core.experiment.settings import CORPUS_KEYS, FILE_KEYS
from agpt_core.experiment.stages.base import Sizes
from agpt_core.experiment.workspaces import CachingWorkspace
from agpt_core.text.inspection import reading_notes
from agpt_core.text.records import read_record
from agpt_core.text.sources import NAMED, NamedCorpus


@dataclass(frozen=True)
class CheckedRun:
    config: RunConfig
    """With the checksum of every input."""
    memory: int
    """An estimate of its peak, in bytes."""
    device_memory: int
    """The same on its GPU, or 0."""
    readings: list[str]
    """A line for each of its texts, on how that was read."""
    notes: list[str]
    """What else there is to say of them."""


def corpora_to_fetch(configs: list[RunConfig]) -> list[NamedCorpus]:
    names = {settings.get(key) for settings in map(used_settings, configs) for key in CORPUS_KEYS}
    return [corpus for corpus in NAMED.values() if corpus.name in names and corpus.missing()]


def check_runs(configs: list[RunConfig], workspace: Workspace | None = None) -> list[CheckedRun]:
    """Each distinct set of inputs is prepared once, into the cache that the runs will read."""
    workspace = workspace or CachingWorkspace(Cache(home_dir()))
    places_by_inputs: dict[Hashable, list[int]] = {}
    for place, config in enumerate(configs):
        places_by_inputs.setdefault(_inputs_key(config), []).append(place)
    checked: dict[int, CheckedRun] = {}
    for places in places_by_inputs.values():
        alike = [configs[place] for place in places]
        checked |= zip(places, _check_alike(alike, workspace), strict=True)
    return [checked[place] for place in range(len(configs))]


def _inputs_key(config: RunConfig) -> Hashable:
    settings = used_settings(config)
    named = tuple(settings.get(key) for key in (*CORPUS_KEYS, *FILE_KEYS, "synth.marker"))
    reads = config.task, config.eval.protocol == "whole"
    return config.corpus, config.plugins, named, reads, tuple(config.checksums.items())


def _check_alike(configs: list[RunConfig], workspace: Workspace) -> list[CheckedRun]:
    reuse_plugins(configs[0].plugins)
    sources = read_sources(configs[0], workspace)
    if any(config.task is Task.TRAIN and config.model.cross_fits for config in configs):
        _check_not_sampled(sources)
    # BPE is slow to learn, so a worker does that, with progress, and makes these checks.
    tokens: Tokens | Bytes
    train_tokens: Tokens | Bytes
    if learns_bpe(configs[0], sources):
        vocab_size = configs[0].corpus.vocab_size
        tokens = train_tokens = bpe_stand_in(sources.split.text.utf8, vocab_size)
        if sources.file:
            train_tokens = bpe_stand_in(sources.file.text.utf8, vocab_size)
    else:
        inputs = prepare_inputs(configs[0], sources, workspace)
        vocab_size = inputs.vocab_size
        tokens = inputs.corpus.tokens
        train_tokens = tokens if inputs.file_tokens is None else inputs.file_tokens
        for config in configs:
            _check_lengths(config, inputs)
        if sources.pairs:
            check_readable(inputs.corpus.tokenizer, sources.pairs)
        for scoring, seq_len in {(c.eval, c.model.seq_len) for c in configs if c.until == "eval"}:
            select(inputs.scored, scoring, seq_len, workspace)
    file_tokens = len(sources.file.text) if sources.file else 0
    sizes = Sizes(len(sources.split.text), len(tokens), file_tokens, vocab_size)
    by_source = {split.options.source: split for split in (sources.scored, sources.split)}
    readings = [split.summary() for split in reversed(by_source.values())]
    notes = list(dict.fromkeys(reading_notes(sources.split) + reading_notes(sources.scored)))
    if configs[0].corpus.tokenizer == "char" and not any(c.train.sampled for c in configs):
        notes += filter(None, {large_vocabulary_note(config, vocab_size) for config in configs})

    @functools.cache
    def distinct(order: int) -> list[int]:
        return distinct_ngrams(train_tokens, order, workspace).tolist()

    return [
        CheckedRun(
            _pinned(config, sources),
            estimate_memory(config, _with_tables(config, sizes, distinct)),
            estimate_device_memory(config, sizes),
            readings,
            notes,
        )
        for config in configs
    ]


def _with_tables(config: RunConfig, sizes: Sizes, distinct: Callable[[int], list[int]]) -> Sizes:
    order = config.model.table_order
    if not order or config.task is Task.SAMPLE:
        return sizes
    counts = [] if config.task is Task.SCORE else distinct(order)
    if isinstance(config.text, WalkedText):  # its joins bring new n-grams
        growth = max(1, config.text.options.tokens / sizes.corpus_tokens)
        counts = [round(growth * count) for count in counts]
    stored = Path(config.init).stat().st_size if config.init else 0
    return replace(sizes, table_bytes=table_bytes(counts, sizes.vocab_size, stored))


def _pinned(config: RunConfig, sources: Sources) -> RunConfig:
    config = replace(config, plugins=tuple(map(pinned, config.plugins)))
    return replace(config, corpus=sources.split.options, checksums=sources.checksums)


def _check_not_sampled(sources: Sources) -> None:
    for file in sources.split.facts.files.get("train", ()):
        if read_record(Path(file)):
            refuse_cross_fitting(f"{Path(file).name}, which is a sample")


def _check_lengths(config: RunConfig, inputs: Inputs) -> None:
    length = len(inputs.corpus.train if inputs.file_tokens is None else inputs.file_tokens)
    if isinstance(config.text, WalkedText):
        _check_longer(length, "trie.depth", config.trie.depth)
    elif config.task is Task.TRAIN and config.kind.neural:
        _check_longer(length, "model.seq_len", config.model.seq_len)
        if config.model.counts_its_text and (config.train.flops or config.train.tokens):
            config.train.left_of_budget(config.model, length)


def _check_longer(length: int, key: str, needed: int) -> None:
    if length <= needed:
        raise InputError(
            f"The text is too short: {length:,} tokens to train on, with {key} = {needed}.",
            f"Use a longer text, or lower {key}.",
        )
