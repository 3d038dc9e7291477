"""The tokens that a protocol scores. They follow from the corpus, never from the model's losses."""

import hashlib
from dataclasses import dataclass

import numpy as np

from agpt_core.base.errors import InputError
from agpt_core.base.mapped import release
from agpt_core.base.workspace import Arrays, Workspace, digest, json_array, json_value
from agpt_core.evaluation.options import EvalOptions, Protocol
from agpt_core.text import spans
from agpt_core.text.corpus import Corpus
from agpt_core.text.folders import Role
from agpt_core.text.long_text import piece_ranges
from agpt_core.text.spans import NO_SPANS, Spans
from agpt_core.text.symbols import code_points, from_code_points

PUBLISHED_POSITIONS = 4096
MIN_POSITIONS = 64
"""The fewest scored tokens that a held-out part or a validation slice may have."""
_ROLES: dict[Protocol, Role] = {"heldout": "test", "validation": "valid"}


@dataclass(frozen=True)
class Selection:
    """The tokens of a corpus that are scored, and the text that they cover."""

    tokens: range
    skipped: Spans
    """The tokens in that range that are not scored, since they repeat earlier text."""
    characters: range
    repeats: Spans
    """The characters of the skipped tokens."""
    is_ready_made: bool
    """Whether it is a part that came in files of its own."""
    without_repeats: bool
    """Whether repeats are skipped."""
    repeated_share: float
    """The share of `characters` that repeats earlier text, and is scored all the same."""
    lacking: int
    """The characters in the range that the vocabulary has no token for."""
    scored_characters: int
    checksum: str
    """The SHA-256 of the scored text. Scores are comparable only if it is equal."""

    @property
    def positions(self) -> int:
        return len(self.tokens) - spans.length(self.skipped)

    @property
    def left_out(self) -> int:
        return spans.length(self.skipped) + self.lacking


def select(corpus: Corpus, options: EvalOptions, seq_len: int, workspace: Workspace) -> Selection:
    """Choose the tokens that `options` score. Only the published protocol uses `seq_len`."""
    tokens, characters = _protocol_range(corpus, options.protocol, seq_len)
    role = _ROLES.get(options.protocol)
    found = spans.clipped(corpus.repeats, characters) if role else NO_SPANS
    is_ready_made = role is not None and corpus.split.is_ready_made(role)
    is_cut = role is not None and not is_ready_made
    without_repeats = options.repeats == "skip" if options.repeats else is_cut
    repeats, scored_repeats = (found, NO_SPANS) if without_repeats else (NO_SPANS, found)

    def build() -> Arrays:
        skipped = _tokens_in(corpus, repeats)
        kept = _first_positions(tokens, skipped, options.max_positions)
        read = characters
        if kept != tokens:
            read = range(characters.start, corpus.characters(kept).stop)
        skipped = spans.clipped(skipped, kept)
        lacking, scored, checksum = _count_characters(corpus, read, repeats)
        if not corpus.tokenizer.is_lossless:
            checksum = _checksum_with_unk(corpus, kept, skipped)
        facts = [kept.stop, read.stop, lacking, scored, checksum]
        return {"skipped": skipped, "facts": json_array(facts)}

    inputs = {
        "split": corpus.split.key,
        "tokenizer": corpus.tokenizer.checksum,
        "ranges": [tokens.start, tokens.stop, characters.start, characters.stop],
        "repeats": digest(repeats),
        "most": options.max_positions,
    }
    arrays = workspace.cached("selection", inputs, build)
    token_stop, character_stop, lacking, scored, checksum = json_value(arrays["facts"])
    read = range(characters.start, character_stop)
    selection = Selection(
        tokens=range(tokens.start, token_stop),
        skipped=arrays["skipped"],
        characters=read,
        repeats=spans.clipped(repeats, read),
        is_ready_made=is_ready_made,
        without_repeats=without_repeats,
        repeated_share=spans.length(spans.clipped(scored_repeats, read)) / max(1, len(read)),
        lacking=lacking,
        scored_characters=scored,
        checksum=checksum,
    )
    _check_enough(corpus, options, selection)
    return selection


def _protocol_range(corpus: Corpus, protocol: Protocol, seq_len: int) -> tuple[range, range]:
    """In tokens, and in characters."""
    if protocol == "heldout":
        return corpus.heldout, corpus.split.heldout.characters
    if protocol == "validation":
        return corpus.validation, corpus.split.validation.characters
    if protocol == "whole":
        return range(len(corpus.tokens)), range(len(corpus.split.text))
    tokens = corpus.train[seq_len:][:PUBLISHED_POSITIONS]
    return tokens, corpus.characters(tokens)


def _tokens_in(corpus: Corpus, characters: Spans) -> Spans:
    return spans.union(
        spans.from_mask(spans.holds(characters, corpus.token_starts(piece)), piece.tokens.start)
        for piece in corpus.pieces
        if len(spans.clipped(characters, piece.characters))
    )


def _first_positions(tokens: range, skipped: Spans, limit: int | None) -> range:
    """The shortest prefix of `tokens` with `limit` tokens that are not skipped."""
    if limit is None:
        return tokens
    stop = tokens.start + limit
    for skip_start, skip_stop in skipped.tolist():
        if skip_start >= stop:
            break
        stop += skip_stop - skip_start
    return range(tokens.start, min(stop, tokens.stop))


def _count_characters(corpus: Corpus, characters: range, repeats: Spans) -> tuple[int, int, str]:
    """How many characters the vocabulary lacks, how many are scored, and the checksum of those."""
    hasher = hashlib.sha256()
    lacking = 0
    scored = 0
    for piece in piece_ranges(characters):
        text = corpus.split.text.read(piece)
        is_lacking = corpus.tokenizer.lacks(text)
        is_left_out = is_lacking | spans.as_mask(repeats, piece)
        if is_left_out.any():
            text = from_code_points(code_points(text)[~is_left_out])
        hasher.update(text.encode())
        lacking += int(np.count_nonzero(is_lacking))
        scored += len(text)
    return lacking, scored, hasher.hexdigest()


def _checksum_with_unk(corpus: Corpus, tokens: range, skipped: Spans) -> str:
    """With `<unk>` in place of words, a model has an easier text to predict than the file's."""
    hasher = hashlib.sha256(corpus.tokenizer.kind.encode())
    for piece in piece_ranges(tokens):
        kept = corpus.tokens[piece.start : piece.stop][~spans.as_mask(skipped, piece)]
        hasher.update(corpus.tokenizer.decode(kept).encode())
        release(corpus.tokens)
    return hasher.hexdigest()


def _check_enough(corpus: Corpus, options: EvalOptions, selection: Selection) -> None:
    minimum = 1
    if options.protocol in _ROLES:
        minimum = min(MIN_POSITIONS, options.max_positions or MIN_POSITIONS)
    if selection.positions >= minimum:
        return
    amount = "too little" if selection.positions else "nothing"
    message = f"{corpus.split.name} leaves the {options.protocol} protocol {amount} to score"
    if selection.positions:
        message += f" ({selection.positions} of the {minimum} tokens that a score needs)"
    if len(selection.tokens) >= minimum:
        raise InputError(
            f"{message}: {selection.left_out:,} tokens repeat earlier text, and are left out.",
            "Remove the repeats, or keep a line's copies on one side: corpus.documents = "
            '"lines". To score text that was trained on, set eval.repeats = "score".',
        )
    if selection.lacking:
        hint = "Score it with a model of such text, or fine-tune this one on it: --init."
        raise InputError(f"{message}: the model lacks its characters.", hint)
    hint = (
        "a shorter model.seq_len" if options.protocol == "published" else "a larger corpus.holdout"
    )
    raise InputError(f"{message}.", f"Use a longer text or {hint}.")
