"""Reading what a run starts from: texts, a vocabulary and a checkpoint. It needs no numba."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from agpt_core.base.arrays import Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.config import RunConfig
from agpt_core.models.checkpoint import Checkpoint, read_checkpoint
from agpt_core.synthesis.methods import FileOptions
from agpt_core.text.corpus import Corpus, learn_tokenizer, tokenize
from agpt_core.text.files import checksum
from agpt_core.text.records import Provenance, read_record
from agpt_core.text.samples import SampleFile, read_sample
from agpt_core.text.split import SplitText, read_split
from agpt_core.text.tokenizers import Tokenizer, restore_tokenizer


@dataclass(frozen=True)
class Sources:
    """The files as they were read."""

    split: SplitText
    scored: SplitText
    vocabulary: SplitText | None
    file: SampleFile | None
    init: Checkpoint | None
    checksums: dict[str, str]


@dataclass(frozen=True)
class Inputs:
    corpus: Corpus
    scored: Corpus
    """The corpus again, unless `eval.corpus` names another."""
    file_tokens: Tokens | None
    init: Checkpoint | None
    provenance: Provenance
    """Of all that is trained on, but for the corpus itself."""
    vocab_size: int
    aligned_to: int | None


def file_checksum(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None


def check_unchanged(expected: dict[str, str], found: dict[str, str]) -> None:
    for path, now in found.items():
        if expected.get(path, now) != now:
            hint = "Put the old file back, or start a new run."
            raise InputError(f"{path} has changed since the run was queued.", hint)


def read_sources(config: RunConfig) -> Sources:
    checksums = {plugin: file_checksum(plugin) for plugin in config.plugins}

    def other(source: str | None) -> SplitText | None:
        if not source:
            return None
        split = read_split(config.corpus.model_copy(update={"source": source, "sha256": None}))
        checksums[source] = split.source_checksum
        return split

    split, file, init = read_split(config.corpus), None, None
    scored = other(config.eval.corpus if config.scores else None) or split
    vocabulary = other(config.corpus.vocab)
    if isinstance(config.synth, FileOptions) and config.trains:
        file = read_sample(Path(config.synth.path), config.corpus.encoding)
        checksums[config.synth.path] = checksum(file.text)
    if config.init and config.has_model:
        init = read_checkpoint(Path(config.init))
        checksums[config.init] = file_checksum(config.init)
    check_unchanged(config.checksums, checksums)
    return Sources(split, scored, vocabulary, file, init, checksums)


def learns_bpe(config: RunConfig, sources: Sources) -> bool:
    """Whether `prepare_inputs` may be slow."""
    brought = sources.init.description.tokenizer if sources.init else None
    if sources.file and sources.file.record:
        brought = brought or sources.file.record.tokenizer
    return (brought or {"kind": config.corpus.tokenizer})["kind"] == "bpe"


def _tokenizer(config: RunConfig, sources: Sources, workspace: Workspace) -> Tokenizer:
    """In order: a checkpoint's own, that of `corpus.vocab`, a sampled file's, the corpus's."""
    file, init = sources.file, sources.init
    given = (
        learn_tokenizer(sources.vocabulary, config.corpus, workspace)
        if sources.vocabulary
        else None
    )
    if init and init.description.tokenizer:
        return init.tokenizer(given)
    if not given and file and file.record:
        given = restore_tokenizer(file.record.tokenizer)
    if not given:
        more = (file.text if file else "") + (
            sources.scored.text if sources.scored is not sources.split else ""
        )
        given = learn_tokenizer(sources.split, config.corpus, workspace, more)
    return init.tokenizer(given) if init else given


def prepare_inputs(config: RunConfig, sources: Sources, workspace: Workspace) -> Inputs:
    tokenizer, file, init = _tokenizer(config, sources, workspace), sources.file, sources.init
    corpus = tokenize(sources.split, tokenizer, workspace)
    scored = (
        corpus
        if sources.scored is sources.split
        else tokenize(sources.scored, tokenizer, workspace)
    )
    provenance = init.description.provenance if init else Provenance()
    marker, aligned_to = (
        config.samples and getattr(config.synth, "marker", False),
        config.aligned_to,
    )
    if file:
        provenance = provenance.joined(file.provenance)
        marker = bool(file.record and file.record.marker)
        aligned_to = file.record.aligned_to if file.record else None
    elif (config.trains or config.samples) and (record := read_record(Path(config.corpus.source))):
        provenance = provenance.joined(record.provenance)
    vocab_size = init.description.vocab_size if init else tokenizer.size + marker
    if vocab_size < tokenizer.size + marker:
        raise InputError(
            f"{config.init} has no token for the marker.", "Train without one of them."
        )
    file_tokens = file.tokens(tokenizer) if file else None
    return Inputs(corpus, scored, file_tokens, init, provenance, vocab_size, aligned_to)
