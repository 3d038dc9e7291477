"""For commands that take files and no preset: the settings that those imply, and their models."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from agpt_core.base.errors import AgptWarning, InputError
from agpt_core.base.paths import home_dir
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.config import resolve
from agpt_core.experiment.inputs import own_corpus
from agpt_core.experiment.kept_code import find_code
from agpt_core.experiment.plugins import has_model, use_plugins, with_own_plugins
from agpt_core.experiment.settings import Settings, merge, split_pin
from agpt_core.experiment.workspaces import CachingWorkspace
from agpt_core.models.base import LanguageModel
from agpt_core.models.checkpoint import Checkpoint, peek_checkpoint, read_checkpoint
from agpt_core.text.options import CorpusOptions
from agpt_core.text.records import read_record
from agpt_core.text.sources import NAMED, is_available, locate
from agpt_core.text.split import SplitText, read_split
from agpt_core.text.tokenizers import Tokenizer
from agpt_core.text.vocabulary import learn_tokenizer

_NOT_INHERITED = {"source", "sha256", "validation", "tokenizer", "vocab_size", "vocab"}


def corpus_options(settings: Settings) -> CorpusOptions:
    """The keys of `[corpus]` among `settings`, checked."""
    own = {key: value for key, value in settings.items() if key.startswith("corpus.")}
    return resolve(own | {"until": "build"}).corpus


def training_settings(
    corpus: str, eval_corpus: str | None, given: Settings, workspace: Workspace
) -> Settings:
    """A sampled file is trained on in place of its source, which is scored.

    `given` is what the command sets besides, which may say how its files are read.
    """
    source = locate(corpus, Path.cwd())
    scored = locate(eval_corpus, Path.cwd()) if eval_corpus else None
    record = None if source in NAMED else read_record(Path(source))
    if record and record.corpus:
        from_file = {"synth.method": "file", "synth.path": source}
        return _origin_settings(source, record.corpus, scored, workspace) | from_file
    settings: Settings = {"corpus.source": source}
    if scored:
        own = read_split(corpus_options(settings | given), workspace)
        other = _split_if_readable(own.options, {"corpus.source": scored}, workspace)
        if not (other and other.checksum == own.checksum):
            settings["eval.corpus"] = scored
    return settings


def _origin_settings(
    sample: str, origin: CorpusOptions, scored: str | None, workspace: Workspace
) -> Settings:
    settings = _as_settings(origin, {"vocab"})
    if scored:
        other = _split_if_readable(origin, {"corpus.source": scored}, workspace)
        if other and other.options.sha256 == origin.sha256:  # the source, wherever it is now
            return settings | {"corpus.source": scored}
    if origin.source in NAMED or is_available(origin.source):
        return settings | {"eval.corpus": scored}
    if not scored:
        message = f"{Path(sample).name} was sampled from {origin.source}, which is gone."
        raise InputError(message, "Name the text to score on: --eval-corpus.")
    vocabulary = {"corpus.tokenizer": origin.tokenizer, "corpus.vocab_size": origin.vocab_size}
    return vocabulary | {"corpus.source": scored, "eval.protocol": "whole"}


def scoring_settings(path: Path, given: Settings, workspace: Workspace) -> Settings:
    """A checkpoint is scored on all of a text, unless it learned from part of that very text.

    Then the text is split as it was for training, under whatever name it now goes.
    """
    checkpoint = peek_checkpoint(path)
    settings: Settings = {"model.init": str(path), "train.steps": 0}
    if not checkpoint.description.tokenizer:  # it takes its own corpus's
        is_own = given.get("corpus.vocab") in (None, given["corpus.source"])
        return settings if is_own else settings | {"eval.protocol": "whole"}
    learned = {exposure.checksum for exposure in checkpoint.description.provenance.exposures}
    for options in _corpora_of(checkpoint):
        split = _split_if_readable(options, given, workspace)
        if split and (split.checksum in learned or split.options.sha256 == options.sha256):
            return settings | _as_settings(options, _NOT_INHERITED)
        if split and options.field and split.facts.fields:
            settings |= {"corpus.field": options.field, "corpus.header": options.header}
    return settings | {"eval.protocol": "whole"}


def _corpora_of(checkpoint: Checkpoint) -> Iterator[CorpusOptions]:
    """The corpora that it was trained on, the latest first."""
    exposures = checkpoint.description.provenance.exposures
    known = [own_corpus(checkpoint), *(e.corpus for e in reversed(exposures) if not e.is_file)]
    yield from dict.fromkeys(options for options in known if options)
    if not any(known):  # an MGPT file with a record of format 1
        yield CorpusOptions(format="text")


def _as_settings(options: CorpusOptions, excluded: set[str]) -> Settings:
    """`options` as dotted keys, less `excluded` and what that run's own protocol implied."""
    excluded = excluded | ({"holdout"} if not options.holdout else set())
    values = options.model_dump(mode="json", exclude=excluded | options.unused())
    return {f"corpus.{key}": value for key, value in values.items() if value is not None}


def _split_if_readable(
    options: CorpusOptions, changes: Settings, workspace: Workspace
) -> SplitText | None:
    """Another source, read as `options` say."""
    as_before = _as_settings(options, set()) | {"corpus.holdout": options.holdout}
    try:
        return read_split(corpus_options(merge(as_before, changes)), workspace)
    except InputError:
        return None


def open_checkpoint(path: Path, own: Sequence[str] = (), named: Sequence[str] = ()) -> Checkpoint:
    """A checkpoint, bound to its model's code: its run's `own` plugins, or `named` ones."""
    plugins = use_plugins(with_own_plugins(named, own))
    checkpoint = read_checkpoint(path)
    if not own:
        warn_of_other_code(checkpoint, plugins)
    return replace(checkpoint, bound_kind=checkpoint.kind)


def warn_of_other_code(checkpoint: Checkpoint, plugins: Sequence[str]) -> None:
    """A file cannot choose its code, but it records the versions that trained it."""
    recorded = checkpoint.description.config.get("checksums")
    if not (isinstance(recorded, dict) and checkpoint.description.config.get("plugins")):
        return
    for plugin in filter(has_model, plugins):
        if not any(map(find_code(plugin).matches, recorded.values())):
            warnings.warn(
                f"{checkpoint.path.name} was not trained with this version of "
                f"{split_pin(plugin)[0]}, so its results may differ. Give the run's id to use its "
                "code snapshot.",
                AgptWarning,
                stacklevel=1,
            )


def restore_model(
    checkpoint: Checkpoint, vocab: str | None = None, encoding: str | None = None
) -> tuple[LanguageModel, Tokenizer]:
    """`vocab` is the corpus that gives an MGPT file its vocabulary."""
    given = None
    if vocab:
        source = locate(vocab, Path.cwd())
        options = corpus_options({"corpus.source": source, "corpus.encoding": encoding or "utf-8"})
        workspace = CachingWorkspace(Cache(home_dir()))
        given = learn_tokenizer(read_split(options, workspace), workspace)
    tokenizer = checkpoint.tokenizer(given)
    return checkpoint.model(), tokenizer
