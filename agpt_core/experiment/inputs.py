"""Reading what a run starts from: texts, a vocabulary and a checkpoint."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from agpt_core.base.arrays import Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.config import FileText, RunConfig, Task, WalkedText
from agpt_core.experiment.settings import StoredConfig, nest
from agpt_core.models.checkpoint import Checkpoint, read_checkpoint
from agpt_core.text.corpus import Corpus, tokenize
from agpt_core.text.hub import tokenizer_file
from agpt_core.text.long_text import LongText
from agpt_core.text.options import CorpusOptions
from agpt_core.text.pairs import MinimalPairs, read_pairs
from agpt_core.text.records import Provenance, read_record
from agpt_core.text.samples import SampleFile, read_sample
from agpt_core.text.split import SplitText, read_secondary, read_split
from agpt_core.text.symbols import MARKER
from agpt_core.text.tokenizers import (
    CharTokenizer,
    Tokenizer,
    WordTokenizer,
    restore_tokenizer,
    unknown_symbols_error,
)
from agpt_core.text.vocabulary import grow_words, learn_tokenizer, symbols_in, vocabulary_symbols

_NO_SPLIT = {"holdout": 0.0, "validation": False, "max_documents": None}


@dataclass(frozen=True)
class Sources:
    """The files as they were read."""

    split: SplitText
    scored: SplitText
    vocabulary: SplitText | None
    file: SampleFile | None
    init: Checkpoint | None
    pairs: MinimalPairs | None
    checksums: dict[str, str]

    def texts(self) -> dict[str, LongText]:
        """The texts that a model may be trained on, by checksum."""
        return {source.checksum: source.text for source in (self.split, self.file) if source}


@dataclass(frozen=True)
class Inputs:
    """The sources as tokens, ready for the later stages."""

    sources: Sources
    corpus: Corpus
    scored: Corpus
    """The corpus again, unless `eval.corpus` names another."""
    file_tokens: Tokens | None
    init: Checkpoint | None
    provenance: Provenance
    """Inherited from the starting checkpoint and samples. The corpus stage adds its own texts."""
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


def own_corpus(checkpoint: Checkpoint) -> CorpusOptions | None:
    """The corpus options of the run that wrote the checkpoint, if they are known."""
    try:
        settings = StoredConfig.from_json(checkpoint.description.config).settings
        return CorpusOptions(**nest(settings)["corpus"]) if "corpus.source" in settings else None
    except (TypeError, ValueError):  # a newer agpt's, or not agpt's
        return None


def read_sources(config: RunConfig, workspace: Workspace) -> Sources:
    """Read every input of a run, and refuse one whose checksum has changed."""
    options = config.corpus
    checksums: dict[str, str] = {}
    split = read_split(options, workspace)
    if options.valid:
        checksums[options.valid] = split.facts.checksums["valid"]
    if options.test:
        checksums[options.test] = split.facts.checksums["test"]
    scored = split
    is_whole = config.eval.protocol == "whole"
    cut = options.model_copy(update=_NO_SPLIT) if is_whole else options
    if config.eval.corpus not in (None, options.source) and config.until == "eval":
        scored = read_secondary(cut, str(config.eval.corpus), workspace, in_order=is_whole)
        checksums[scored.options.source] = scored.facts.checksum
    elif is_whole and split.documents and config.until == "eval":
        kept = {"max_documents": options.max_documents, "documents": split.options.documents}
        scored = read_split(cut.model_copy(update=kept), workspace, in_order=True)
    vocabulary = None
    if options.vocab:
        vocabulary = read_secondary(options, options.vocab, workspace)
        checksums[options.vocab] = vocabulary.facts.checksum
    file = None
    if isinstance(config.text, FileText):
        file = read_sample(options.for_other(config.text.path), workspace)
        checksums[config.text.path] = file.checksum
    init = None
    if config.init:
        init = read_checkpoint(Path(config.init))
        checksums[config.init] = file_checksum(config.init)
    is_inherited = (init and init.description.tokenizer) or (file and file.record)
    if options.has_outside_tokenizer and (vocabulary or not is_inherited):
        checksums[options.tokenizer] = file_checksum(str(tokenizer_file(options.tokenizer)))
    pairs = None
    if config.eval.pairs and config.until == "eval":
        pairs = read_pairs(config.eval.pairs)
        checksums[config.eval.pairs] = pairs.checksum
    check_unchanged(config.checksums, checksums)
    return Sources(split, scored, vocabulary, file, init, pairs, checksums)


def check_same_training_text(
    path: Path, config: RunConfig, sources: Sources, tokenizer: Tokenizer | None = None
) -> None:
    """Refuse to resume a run's checkpoint if it was trained on another split or vocabulary.

    The files' checksums can match while the text does not, if another release read them.
    """
    try:
        saved = read_checkpoint(path).description
    except InputError:  # there is none yet, or it is damaged, which the train stage reports
        return
    if saved.config.get("corpus", {}).get("sha256") != config.corpus.sha256:
        return  # another run's, likewise
    split = sources.split
    learned = {(e.checksum, e.start, e.stop) for e in saved.provenance.exposures}
    reads_split = not sources.file or config.model.builds
    if reads_split and (split.checksum, 0, split.train.characters.stop) not in learned:
        problem = f"read or split {split.name} differently"
    elif tokenizer and restore_tokenizer(saved.tokenizer).pieces != tokenizer.pieces:
        problem = f"learned another vocabulary from {split.name}"
    else:
        return
    run = path.parent.name
    raise InputError(
        f"{run} cannot be trained further: the version of agpt that started it {problem}.",
        f"Start a new run. To start from these weights, add --init {run}.",
    )


def learns_bpe(config: RunConfig, sources: Sources) -> bool:
    """Whether `prepare_inputs` may be slow."""
    inherited = sources.init.description.tokenizer if sources.init else None
    if sources.file and sources.file.record:
        inherited = inherited or sources.file.record.tokenizer
    return (inherited["kind"] if inherited else config.corpus.tokenizer) == "bpe"


def prepare_inputs(config: RunConfig, sources: Sources, workspace: Workspace) -> Inputs:
    """Choose the run's tokenizer, and tokenize its sources."""
    tokenizer = _tokenizer(sources, workspace)
    has_marker = _needs_marker(config, sources)
    if sources.init:
        has_marker |= sources.init.description.vocab_size > tokenizer.size
        if config.task is Task.TRAIN:
            tokenizer = _grow_vocabulary(tokenizer, sources, workspace)
    corpus = tokenize(sources.split, tokenizer, workspace)
    if config.task is not Task.SCORE and not sources.file:
        _check_no_unknown_symbols(corpus, workspace)
    scored = corpus
    if sources.scored is not sources.split:
        scored = tokenize(sources.scored, tokenizer, workspace)
    record = sources.file.record if sources.file else None
    return Inputs(
        sources=sources,
        corpus=corpus,
        scored=scored,
        file_tokens=sources.file.tokens(tokenizer, workspace) if sources.file else None,
        init=sources.init,
        provenance=_provenance(config, sources),
        # The marker's token is one past the tokenizer's last.
        vocab_size=tokenizer.size + 1 if has_marker else tokenizer.size,
        aligned_to=record.aligned_to if record else config.aligned_to,
    )


def _tokenizer(sources: Sources, workspace: Workspace) -> Tokenizer:
    """In order: a checkpoint's own, that of `corpus.vocab`, a sampled file's, the corpus's."""
    file = sources.file
    init = sources.init
    given = learn_tokenizer(sources.vocabulary, workspace) if sources.vocabulary else None
    if init and init.description.tokenizer:
        return init.tokenizer(given)
    if not given and file and file.record:
        given = restore_tokenizer(file.record.tokenizer)
    if not given:
        given = learn_tokenizer(sources.split, workspace)
        if isinstance(given, CharTokenizer) and not init:
            given = CharTokenizer(_symbols(sources, workspace))
    return init.tokenizer(given) if init else given


def _symbols(sources: Sources, workspace: Workspace) -> str:
    """The distinct characters of every text that is trained on or scored."""
    symbols = "".join(
        vocabulary_symbols(text, workspace) for text in (sources.split, sources.scored)
    )
    if file := sources.file:
        in_file = symbols_in(file.text, file.checksum, range(len(file.text)), workspace)
        symbols += in_file.replace(MARKER, "") if file.has_marker else in_file
    return symbols


def _grow_vocabulary(tokenizer: Tokenizer, sources: Sources, workspace: Workspace) -> Tokenizer:
    """A checkpoint's vocabulary, with room for the text that it is fine-tuned on."""
    if isinstance(tokenizer, CharTokenizer):
        return tokenizer.grown([_symbols(sources, workspace)])
    if not isinstance(tokenizer, WordTokenizer):
        return tokenizer  # it has bytes for whatever is new
    if file := sources.file:
        return grow_words(tokenizer, file.text, file.checksum, range(len(file.text)), workspace)
    split = sources.split
    return grow_words(tokenizer, split.text, split.checksum, split.train.characters, workspace)


def _check_no_unknown_symbols(corpus: Corpus, workspace: Workspace) -> None:
    """Scoring leaves out what the vocabulary lacks. Training on such gaps would teach them."""
    split = corpus.split
    trained = split.train.characters
    if isinstance(corpus.tokenizer, CharTokenizer) and len(corpus.train) < len(trained):
        symbols = symbols_in(split.text, split.checksum, trained, workspace)
        lacking = unknown_symbols_error(set(symbols) - set(corpus.tokenizer.symbols))
        raise InputError(
            lacking.message, "Leave out --vocab to build the vocabulary from the text."
        )


def _needs_marker(config: RunConfig, sources: Sources) -> bool:
    if sources.file:
        return sources.file.has_marker
    return isinstance(config.text, WalkedText) and config.text.options.marker


def _provenance_of(checkpoint: Checkpoint) -> Provenance:
    """An exposure of format 1 does not say where its text is, but its checkpoint's config may."""
    provenance = checkpoint.description.provenance
    found_at = {"corpus": own_corpus(checkpoint)}
    exposures = tuple(
        e if e.corpus else e.model_copy(update=found_at) for e in provenance.exposures
    )
    return Provenance(exposures=exposures, complete=provenance.complete)


def _provenance(config: RunConfig, sources: Sources) -> Provenance:
    provenance = _provenance_of(sources.init) if sources.init else Provenance()
    if sources.file:
        return provenance.joined(sources.file.provenance)
    if config.task in (Task.SAMPLE, Task.TRAIN):
        for file in sources.split.facts.files.get("train", ()):
            if record := read_record(Path(file)):
                provenance = provenance.joined(record.provenance)
    return provenance
