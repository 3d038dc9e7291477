"""The models that the lens looks at, the text that it scores, and each model's losses on it."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Floats, Ints, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.exposure import check_contamination
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import likelihood_of, scored_in_context, selected_losses
from agpt_core.evaluation.scoring import logits_at
from agpt_core.evaluation.selection import narrowed, select
from agpt_core.experiment.config import Task, resolve
from agpt_core.experiment.from_files import open_checkpoint
from agpt_core.experiment.inputs import Inputs, prepare_inputs, read_sources
from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.settings import Settings, StoredConfig
from agpt_core.lens.findings import Prediction
from agpt_core.models.base import LanguageModel
from agpt_core.models.checkpoint import Checkpoint
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import find_model, select_one
from agpt_core.text import spans
from agpt_core.text.hub import is_hf
from agpt_core.text.sources import absolute_path, locate
from agpt_core.text.spans import Spans
from agpt_core.text.tokenizers import Tokenizer

_ANOTHER_TEXT = "Name a text to look at: --text FILE, or the text field in the TUI."


@dataclass(frozen=True)
class Subject:
    name: str
    checkpoint: Checkpoint
    config: StoredConfig
    """The config of the run that scored it."""
    scored_checksum: str | None = None


def open_subject(store: Store, name: str, plugins: tuple[str, ...] = ()) -> Subject:
    """`name` is a run's id or name, a checkpoint's path, or `hf:NAME`."""
    found = find_model(store, name)
    checkpoint = open_checkpoint(found.path, found.plugins, plugins)
    if is_hf(name) or Path(absolute_path(name, Path.cwd())).is_file():
        return Subject(name, checkpoint, StoredConfig.from_json(checkpoint.description.config))
    run = select_one(store, name)
    return Subject(name, checkpoint, run.config, run.metrics.scored_sha256)


@dataclass(frozen=True)
class TextChoice:
    settings: Settings
    """The keys of `[corpus]` and `[eval]` that pick it."""
    checksums: dict[str, str]


def scored_text(subject: Subject, other: Subject | None = None) -> TextChoice:
    """A pretrained model has scored no text, so it takes the other's."""
    if other and is_hf(subject.name):
        subject = other
    settings = subject.config.settings
    if "corpus.source" not in settings:
        raise InputError(f"{subject.name} does not say which text it scored.", _ANOTHER_TEXT)
    own = {key: value for key, value in settings.items() if key.startswith(("corpus.", "eval."))}
    own.pop("eval.pairs", None)
    other_corpus = settings.get("eval.corpus")
    checksums = {
        path: sha for path, sha in subject.config.checksums.items() if path == other_corpus
    }
    return TextChoice(own, checksums)


def whole_text(subject: Subject, source: str, reading: Settings | None = None) -> TextChoice:
    """`reading` has keys of `[corpus]` that say how to read it."""
    settings: Settings = {
        "corpus.source": locate(source, Path.cwd()),
        "corpus.holdout": 0,
        "eval.protocol": "whole",
    }
    if not subject.checkpoint.description.tokenizer:  # an MGPT file takes that of a corpus
        scored_with = subject.config.settings
        settings["corpus.vocab"] = scored_with.get("corpus.vocab") or scored_with.get(
            "corpus.source"
        )
    return TextChoice(settings | (reading or {}), {})


def read_text(
    subject: Subject, text: TextChoice, workspace: Workspace
) -> tuple[Inputs, EvalOptions]:
    """The text in the subject's own tokens, and how to score it."""
    config = replace(
        resolve(text.settings),
        task=Task.SCORE,
        init=str(subject.checkpoint.path),
        checksums=text.checksums,
    )
    try:
        sources = read_sources(config, workspace)
    except InputError as error:
        if "corpus.sha256" not in text.settings:
            raise
        raise InputError(f"The scored text has changed. {error.message}", _ANOTHER_TEXT) from None
    return prepare_inputs(config, sources, workspace), config.eval


MAX_TOKENS = 4_000_000
TOP_K = 6


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """Bytes that make no whole character are escaped."""
    return tokenizer.pieces[token].decode(errors="backslashreplace")


def top_predictions(tokenizer: Tokenizer, weights: np.ndarray, true_token: int) -> list[Prediction]:
    likeliest = np.argsort(-weights, kind="stable")[:TOP_K]
    tokens = likeliest[weights[likeliest] > 0].tolist()
    if true_token not in tokens:
        tokens.append(true_token)
    total = float(weights.sum())
    return [
        Prediction(token_name(tokenizer, t), weights[t] / total, t == true_token) for t in tokens
    ]


class TokenScorer:
    """One model's per-token losses and predictions. Position 0 is the first selected token."""

    def __init__(
        self, subject: Subject, text: TextChoice, workspace: Workspace, seq_len: int | None = None
    ) -> None:
        """`seq_len` places the published protocol's tokens. Unset, it is the model's own."""
        self.subject = subject
        self.workspace = workspace
        inputs, self.options = read_text(subject, text, workspace)
        self.corpus = inputs.scored
        self._provenance = inputs.provenance
        self.seq_len = seq_len or subject.checkpoint.options().seq_len
        self.selection = select(self.corpus, self.options, self.seq_len, workspace)
        self.is_truncated = self.selection.positions > MAX_TOKENS
        if self.is_truncated:
            fewer = self.options.model_copy(update={"max_positions": MAX_TOKENS})
            self.selection = select(self.corpus, fewer, self.seq_len, workspace)
        self.own_selection = self.selection
        """Before any `leave_out`."""
        self._stride = 1 if self.options.protocol == "published" else None

    @cached_property
    def model(self) -> LanguageModel:
        model = self.subject.checkpoint.model()
        model.set_token_bytes(self.corpus.tokenizer.pieces)
        return model

    @property
    def tokens(self) -> Tokens:
        return self.corpus.tokens[self.selection.tokens.start : self.selection.tokens.stop]

    @property
    def is_scored(self) -> NDArray[np.bool_]:
        return ~spans.as_mask(self.selection.skipped, self.selection.tokens)

    @cached_property
    def starts(self) -> Ints:
        """Each token's character offset within the selection."""
        selected = self.selection.tokens
        parts = []
        for piece in self.corpus.pieces:
            if piece.tokens.start < selected.stop and selected.start < piece.tokens.stop:
                first = max(0, selected.start - piece.tokens.start)
                parts.append(
                    self.corpus.token_starts(piece)[first : selected.stop - piece.tokens.start]
                )
        return (np.concatenate(parts) - self.selection.characters.start).astype(np.int32)

    def uncounted(self) -> Spans:
        """The characters of the corpus that its score does not cover."""
        scored = self.selection.characters
        text = self.corpus.split.text
        lacking = spans.from_mask(self.corpus.tokenizer.lacks(text.read(scored)), scored.start)
        outside = np.array([[-1, scored.start], [scored.stop, len(text) + 1]])
        return spans.union([self.selection.unscored, lacking, outside])

    def leave_out(self, characters: Spans) -> None:
        self.selection = narrowed(self.corpus, self.selection, characters)

    def metrics(self, losses: Floats) -> Metrics:
        """The scores that a run would record for these losses."""
        corpus, selection = self.corpus, self.selection
        scored = losses[self.is_scored].astype(np.float64)
        found = check_contamination(self._provenance, corpus.split, selection, {}, self.workspace)
        facts = {"seen": found.seen, "tokenizer": corpus.tokenizer.kind}
        return Metrics(asdict(likelihood_of([scored], corpus, selection)) | facts)

    def losses(self, most: int | None = None) -> Floats:
        """With NaN for the tokens that are skipped, and for all past the first `most`."""
        tokens = self.selection.tokens[:most]
        parts = selected_losses(
            self.model,
            self.corpus,
            replace(self.selection, tokens=tokens),
            self.workspace.threads,
            self._stride,
            lambda share: self.workspace.progress(share, f"scoring {self.subject.name}"),
        )
        losses = np.full(len(self.selection.tokens), np.nan, np.float32)
        losses[: len(tokens)][self.is_scored[:most]] = np.concatenate([[], *parts])
        return losses

    def predictions(self, position: int) -> list[Prediction]:
        """The top-k tokens, from the same window that gave the token's loss."""
        tokenizer = self.corpus.tokenizer
        tokens, selected, _ = scored_in_context(self.model, self.corpus, self.selection)
        if selected[position] == 0:
            opened = np.concatenate((tokenizer.opening(), tokens[:1]))
            logits = logits_at(self.model, opened, range(1, 2), 1)
        else:
            scored = range(max(1, selected.start), selected.stop)
            logits = logits_at(self.model, tokens, scored, selected[position], self._stride)
        symbols = logits[: tokenizer.size].astype(np.float64)  # without the marker
        return top_predictions(
            tokenizer, np.exp(symbols - symbols.max()), int(self.tokens[position])
        )
