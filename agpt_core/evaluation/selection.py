"""The tokens that a protocol scores. They follow from the corpus, never from the model's losses.

A score's length is that of the text of its scored tokens, so loss and length cover the same text.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Longs, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.mapped import release
from agpt_core.base.workspace import Arrays, Workspace, digest, json_array, json_value
from agpt_core.evaluation.options import EvalOptions, Protocol
from agpt_core.text import spans
from agpt_core.text.corpus import Corpus, EncodedPiece
from agpt_core.text.folders import Role
from agpt_core.text.long_text import piece_ranges
from agpt_core.text.spans import NO_SPANS, Spans
from agpt_core.text.symbols import code_points, from_code_points

PUBLISHED_POSITIONS = 4096
MIN_POSITIONS = 64
"""The fewest scored tokens that a held-out part or a validation slice may have."""
_ROLES: dict[Protocol, Role] = {"heldout": "test", "validation": "valid"}
# A repeat can begin or end inside a word, of which BPE scores all. If that changes the scored
# length by no more than this, it counts as the same text as other tokenizers'.
_EDGE_SHARE = 0.002
_EDGE_CHARACTERS = 32


class Coverage(NamedTuple):
    """The text of the scored tokens."""

    characters: int
    utf8_bytes: int
    lacking: int
    """The characters in the range that the vocabulary has no token for."""
    checksum: str
    """The SHA-256 of the scored text. Scores are comparable only if it is equal."""


@dataclass(frozen=True)
class Selection:
    """The tokens of a corpus that are scored, and the text that they cover."""

    tokens: range
    skipped: Spans
    """The tokens in that range that are not scored: repeats, and out-of-vocabulary words."""
    oov_words: int
    """How many of those are out-of-vocabulary words that are no repeats."""
    characters: range
    unscored: Spans
    """The characters of the skipped tokens."""
    repeats: Spans
    """The characters that are to be left out, whatever the tokenizer."""
    is_ready_made: bool
    """Whether it is a part that came in files of its own."""
    without_repeats: bool
    """Whether repeats are skipped."""
    repeated_share: float
    """The share of `characters` that repeats earlier text, and is scored all the same."""
    hidden: range
    """The tokens just before these that no prediction reads: a ready-made validation part."""
    covered: Coverage

    @property
    def positions(self) -> int:
        return len(self.tokens) - spans.length(self.skipped)

    @property
    def left_out(self) -> int:
        return spans.length(self.skipped) + self.covered.lacking

    @property
    def checksum(self) -> str:
        return self.covered.checksum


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
        skipped, unscored, oov = _skip(corpus, characters, repeats)
        kept = _whole_characters(corpus, _first_positions(tokens, skipped, options.max_positions))
        read = characters
        if kept != tokens:
            read = range(characters.start, corpus.characters(kept).stop)
        skipped, unscored = spans.clipped(skipped, kept), spans.clipped(unscored, read)
        covered = _coverage(corpus, kept, skipped, read, unscored, repeats)
        facts = [kept.stop, read.stop, spans.length(spans.clipped(oov, kept)), *covered]
        return {"skipped": skipped, "unscored": unscored, "facts": json_array(facts)}

    inputs = {
        "split": corpus.split.key,
        "tokenizer": corpus.tokenizer.checksum,
        "ranges": [tokens.start, tokens.stop, characters.start, characters.stop],
        "repeats": digest(repeats),
        "most": options.max_positions,
    }
    arrays = workspace.cached("selection", inputs, build)
    token_stop, character_stop, oov_words, *covered = json_value(arrays["facts"])
    read = range(characters.start, character_stop)
    follows_other_files = role == "test" and corpus.split.is_ready_made("valid")
    selection = Selection(
        tokens=range(tokens.start, token_stop),
        skipped=arrays["skipped"],
        oov_words=oov_words,
        characters=read,
        unscored=arrays["unscored"],
        repeats=spans.clipped(repeats, read),
        is_ready_made=is_ready_made,
        without_repeats=without_repeats,
        repeated_share=spans.length(spans.clipped(scored_repeats, read)) / max(1, len(read)),
        hidden=corpus.validation if follows_other_files else range(0),
        covered=Coverage(*covered),
    )
    _check_enough(corpus, options, selection)
    return selection


def narrowed(corpus: Corpus, selection: Selection, excluded: Spans) -> Selection:
    """`selection`, less each token that holds any of the `excluded` characters."""
    tokens, characters = selection.tokens, selection.characters
    more = [
        piece.spans_of(spans.overlaps(excluded, piece.starts, piece.stops))
        for piece in _located_pieces(corpus, characters)
    ]
    skipped = spans.clipped(spans.union([selection.skipped, *(own for own, _ in more)]), tokens)
    unscored = spans.union([selection.unscored, *(text for _, text in more)])
    unscored = spans.clipped(unscored, characters)
    repeats = spans.clipped(spans.union([selection.repeats, excluded]), characters)
    covered = _coverage(corpus, tokens, skipped, characters, unscored, repeats)
    return replace(selection, skipped=skipped, unscored=unscored, repeats=repeats, covered=covered)


def _protocol_range(corpus: Corpus, protocol: Protocol, seq_len: int) -> tuple[range, range]:
    """In tokens, and in characters."""
    if protocol == "heldout":
        return corpus.heldout, corpus.split.heldout.characters
    if protocol == "validation":
        return corpus.validation, corpus.split.validation.characters
    if protocol == "whole":
        return range(len(corpus.tokens)), range(len(corpus.split.text))
    tokens = _whole_characters(corpus, corpus.train[seq_len:][:PUBLISHED_POSITIONS])
    return tokens, corpus.characters(tokens)


def _whole_characters(corpus: Corpus, tokens: range) -> range:
    """`tokens`, less the bytes at either end whose character is partly outside them."""

    def is_inside_character(token: int) -> bool:
        return token < len(corpus.tokens) and corpus.tokenizer.continues[corpus.tokens[token]]

    while tokens and is_inside_character(tokens.start):
        tokens = tokens[1:]
    while tokens and is_inside_character(tokens.stop):
        tokens = tokens[:-1]
    return tokens


class _LocatedPiece(NamedTuple):
    """A piece's tokens, with the bounds of each in the corpus's text."""

    place: EncodedPiece
    text: str
    tokens: Tokens
    starts: Longs
    stops: Longs

    def spans_of(self, chosen: NDArray[np.bool_]) -> tuple[Spans, Spans]:
        """Some of its tokens, and their characters. A word has the white space before it."""
        own = spans.from_mask(chosen, 0)
        edges = np.r_[self.place.characters.start, self.stops]
        return own + self.place.tokens.start, edges[own]


def _located_pieces(corpus: Corpus, characters: range) -> Iterator[_LocatedPiece]:
    for piece in corpus.pieces:
        first = piece.characters.start
        if first < characters.stop and characters.start < piece.characters.stop:
            text = corpus.split.text.read(piece.characters)
            tokens = corpus.tokens[piece.tokens.start : piece.tokens.stop]
            starts, stops = corpus.tokenizer.bounds(text, tokens)
            yield _LocatedPiece(piece, text, tokens, starts + first, stops + first)
            release(corpus.tokens)


def _skip(corpus: Corpus, characters: range, repeats: Spans) -> tuple[Spans, Spans, Spans]:
    """The tokens to skip, their characters, and those of the tokens that are out of vocabulary."""
    tokenizer = corpus.tokenizer
    found = [(NO_SPANS, NO_SPANS, NO_SPANS)]
    may_skip = len(repeats) or not tokenizer.is_lossless
    for piece in _located_pieces(corpus, characters) if may_skip else ():
        first = piece.place.characters.start
        bounds = piece.starts - first, piece.stops - first
        starts, stops = tokenizer.extents(piece.text, *bounds)
        is_repeat = spans.covers(repeats, starts + first, stops + first)
        is_oov = tokenizer.is_oov(piece.text, piece.tokens, *bounds) & ~is_repeat
        found.append((*piece.spans_of(is_repeat | is_oov), piece.spans_of(is_oov)[0]))
    skipped, unscored, oov = map(spans.union, zip(*found, strict=True))
    return skipped, unscored, oov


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


def _coverage(
    corpus: Corpus, tokens: range, skipped: Spans, read: range, unscored: Spans, repeats: Spans
) -> Coverage:
    """The arguments are a `Selection`'s."""
    own = _measure_text(corpus, read, unscored)
    if not corpus.tokenizer.is_lossless:
        return own._replace(checksum=_checksum_of_words(corpus, tokens, skipped))
    if np.array_equal(unscored, repeats):
        return own
    shared = _measure_text(corpus, read, repeats)
    allowed = max(_EDGE_CHARACTERS, _EDGE_SHARE * shared.characters)
    is_same_text = abs(own.characters - shared.characters) <= allowed
    return own._replace(checksum=shared.checksum) if is_same_text else own


def _measure_text(corpus: Corpus, characters: range, left_out: Spans) -> Coverage:
    hasher = hashlib.sha256()
    lacking = scored = utf8_bytes = 0
    for piece in piece_ranges(characters):
        text = corpus.split.text.read(piece)
        is_lacking = corpus.tokenizer.lacks(text)
        is_left_out = is_lacking | spans.as_mask(left_out, piece)
        if is_left_out.any():
            text = from_code_points(code_points(text)[~is_left_out])
        utf8 = text.encode()
        hasher.update(utf8)
        lacking += int(np.count_nonzero(is_lacking))
        scored += len(text)
        utf8_bytes += len(utf8)
    return Coverage(scored, utf8_bytes, lacking, hasher.hexdigest())


def _checksum_of_words(corpus: Corpus, tokens: range, skipped: Spans) -> str:
    """A lossy tokenizer pays nothing for what it drops, so its text is never a lossless one's."""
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
    if selection.oov_words and selection.positions + selection.oov_words >= minimum:
        hint = (
            'Raise corpus.vocab_size, or set corpus.tokenizer = "bpe", which can encode any word.'
        )
        raise InputError(f"{message}: the vocabulary lacks its words.", hint)
    if len(selection.tokens) >= minimum:
        raise InputError(
            f"{message}: {selection.left_out:,} tokens repeat earlier text, and are left out.",
            "Remove the repeats, or keep a line's copies on one side: corpus.documents = "
            '"lines". To score text that was trained on, set eval.repeats = "score".',
        )
    if selection.covered.lacking:
        hint = "Score it with a model of such text, or fine-tune this one on it: --init."
        raise InputError(f"{message}: the model lacks its characters.", hint)
    hint = (
        "a shorter model.seq_len" if options.protocol == "published" else "a larger corpus.holdout"
    )
    raise InputError(f"{message}.", f"Use a longer text or {hint}.")
