"""Per-token losses of one model or two on one text, aligned to the first model's tokens."""

import unicodedata
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Floats, Ints, Longs
from agpt_core.base.errors import InputError
from agpt_core.base.printable import counted
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.metrics import Metrics, default_score
from agpt_core.lens.findings import (
    Breakdown,
    CloseUp,
    Difference,
    Extremes,
    Losses,
    LossSlice,
    Passage,
    TokenizedText,
)
from agpt_core.lens.subjects import MAX_TOKENS, Subject, TextChoice, TokenScorer, token_name
from agpt_core.runs.comparison.statistics import Look, block_noise
from agpt_core.runs.reports.runs import PROTOCOL_NAMES
from agpt_core.text import spans
from agpt_core.text.spans import Spans
from agpt_core.text.symbols import code_points

if TYPE_CHECKING:
    from agpt_core.lens.training_text import TrainingText


class Lens:
    def __init__(
        self, subject: Subject, other: Subject | None, text: TextChoice, workspace: Workspace
    ) -> None:
        self.workspace = workspace
        self._is_runs_text = "corpus.sha256" in text.settings
        self.first = TokenScorer(subject, text, workspace)
        self.other = TokenScorer(other, text, workspace, self.first.seq_len) if other else None
        self._excluded = _share_text(self.first, self.other) if self.other else spans.NO_SPANS

    @cached_property
    def text(self) -> TokenizedText:
        first = self.first
        title = f"{first.corpus.split.name}, {PROTOCOL_NAMES[first.options.protocol]}"
        characters = first.corpus.split.text.read(first.selection.characters)
        return TokenizedText(title, characters, first.starts, self._notes())

    def _notes(self) -> list[str]:
        first = self.first
        own = first.own_selection
        notes = []
        if first.is_truncated:
            notes.append(f"Only the first {MAX_TOKENS:,} tokens are scored here.")
        elif self._is_runs_text and first.subject.scored_checksum not in (None, own.checksum):
            notes.append("Its run scored another part of this corpus. It may have seen this one.")
        if repeated := spans.length(own.skipped) - own.oov_words:
            notes.append(f"{counted(repeated, 'token')} repeat earlier text, and are not scored.")
        scorers = [first, self.other] if self.other else [first]
        for scorer in scorers:
            found = scorer.own_selection
            for count, unit in ((found.covered.lacking, "character"), (found.oov_words, "word")):
                if count:
                    notes.append(
                        f"Not scored: {counted(count, unit)} that {scorer.subject.name} lacks."
                    )
        if not self.other:
            return notes
        if len(self._excluded):
            shared = counted(first.selection.covered.characters, "character")
            notes.append(f"Both are scored on the {shared} that both cover.")
        if not self._shares_tokens:
            notes.append("The tokens differ, so the other's loss is spread over its characters.")
        theirs = self.other.subject.scored_checksum
        is_own_text = first.subject.scored_checksum == own.checksum
        if is_own_text and theirs not in (None, self.other.own_selection.checksum):
            notes.append("The other was scored on another text, and may have seen this one.")
        return notes

    @cached_property
    def _shares_tokens(self) -> bool:
        """Whether the tokens that they score are the same, whatever they leave out."""
        assert self.other
        first, other = (
            scorer.starts[scorer.is_scored] + scorer.selection.characters.start
            for scorer in (self.first, self.other)
        )
        return np.array_equal(first, other)

    def _other_starts(self) -> np.ndarray:
        """The other model's token offsets, within the first model's scored characters."""
        assert self.other
        shift = self.other.selection.characters.start - self.first.selection.characters.start
        return (self.other.starts + shift).clip(0, len(self.text.text))

    def losses(self, most: int | None = None) -> Losses:
        """Per-token losses, of about the first `most` tokens or else of all."""
        nll = self.first.losses(most)
        if not self.other:
            return Losses(nll, None)
        stop = self.text.characters(range(min(most or len(nll), len(nll)))).stop
        theirs = self.other.losses(int(self._other_starts().searchsorted(stop)) if most else None)
        aligned = np.where(np.isnan(nll), np.nan, self._aligned(theirs))
        if most:
            return Losses(nll, aligned)
        scores = self.first.metrics(nll), self.other.metrics(theirs)
        return Losses(nll, aligned, _difference(*scores))

    def _aligned(self, theirs: Floats) -> Floats:
        """The other model's losses, on the first one's tokens."""
        assert self.other
        if self._shares_tokens:
            aligned = np.full(len(self.text), np.nan, np.float32)
            aligned[self.first.is_scored] = theirs[self.other.is_scored]
            return aligned
        # Offsets count only the characters that both cover, so no loss is spread beyond those.
        is_covered = ~spans.as_mask(self._excluded, self.first.selection.characters)
        before = np.r_[0, np.cumsum(is_covered, dtype=np.int32)]
        its_starts, starts = before[self._other_starts()], before[self.text.starts]
        return realign_losses(theirs, its_starts, starts, int(before[-1]))

    @cached_property
    def training(self) -> "TrainingText | None":
        from agpt_core.lens.training_text import training_text  # the text need not wait for kernels

        first = self.first
        return training_text(first.subject.checkpoint, first.corpus.tokenizer, self.workspace)

    def training_notes(self) -> list[str]:
        if not self.training:
            return ["The training text is not available, so nothing is looked up in it."]
        if self.training.is_truncated:
            return [
                f"Only the first {len(self.training.trie.tokens):,} training tokens are looked up."
            ]
        return []

    def breakdown(self, losses: Losses) -> Breakdown:
        first = self.first
        if self.other and not self._shares_tokens:
            # Where in a word the other's loss falls is not known, so no kind of token has its own.
            return Breakdown(_slices(np.zeros(len(self.text), np.int64), ["all"], losses), [])
        is_never_seen = np.zeros(len(first.tokens), np.bool_)
        matched = []
        if self.training:
            is_never_seen |= self.training.lacks(first.tokens)
            lengths = self.training.context_lengths(first.corpus.tokens, first.selection.tokens)
            matched = by_match(lengths, losses)
        kinds = token_kinds(self.text, is_never_seen)
        return Breakdown(by_kind(kinds, losses), matched)

    def close_up(self, position: int) -> CloseUp:
        first = self.first
        predictions = [first.predictions(position)]
        if self.other:
            predictions.append(self.other.predictions(self._other_position(position)))
        context_match = None
        if self.training:
            in_corpus = first.selection.tokens[position]
            context_match = self.training.context_match(first.corpus.tokens, in_corpus)
        token = token_name(first.corpus.tokenizer, int(first.tokens[position]))
        return CloseUp(position, token, predictions, context_match)

    def _other_position(self, position: int) -> int:
        """The position of the other model's token that holds this token's first character."""
        if np.array_equal(self._other_starts(), self.text.starts):
            return position
        character = self.text.starts[position]
        return max(0, int(self._other_starts().searchsorted(character, side="right")) - 1)


def _share_text(first: TokenScorer, other: TokenScorer) -> Spans:
    """Make both score one text, as a comparison requires. Returns the characters that go."""
    names = f"{first.subject.name} and {other.subject.name}"
    if first.corpus.tokenizer.is_lossless != other.corpus.tokenizer.is_lossless:
        raise InputError(
            f"{names} are not comparable: a model of words, or with a lossy tokenizer, pays "
            "nothing for white space or for words that it lacks.",
            "Look at each alone.",
        )
    excluded = spans.NO_SPANS
    if first.selection.checksum != other.selection.checksum:
        for _ in range(2):  # a token that goes can take along characters that the other must drop
            excluded = spans.union([first.uncounted(), other.uncounted()])
            first.leave_out(excluded)
            other.leave_out(excluded)
    if first.selection.checksum != other.selection.checksum or not first.selection.positions:
        raise InputError(f"{names} score no part of this text alike.", "Look at each alone.")
    return excluded


def _difference(first: Metrics, other: Metrics) -> Difference:
    """By the score, the blocks and the test that a comparison uses for arms without seeds."""
    metric = default_score([first, other])
    own, theirs = first[metric.name], other[metric.name]
    weights = metric.block_weights(first)
    half_width = None
    if weights and len(weights) > 1 and weights == metric.block_weights(other):
        lengths = np.array(weights, np.float64)
        gaps = np.subtract(metric.block_totals(first), metric.block_totals(other)) / lengths
        noise = block_noise(metric.slope(first.__getitem__, lengths.sum()) * gaps, lengths)
        half_width = Look.at([], noise, []).margin()
    return Difference(metric.long_label, own, theirs, half_width, first.is_as_seen_as(other))


KINDS = ("first of a word", "inside a word", "between words", "never seen")
_FIRST, _INSIDE, _BETWEEN, _NEVER_SEEN = range(4)
_MATCH_BOUNDS = (0, 3, 5, 9, 17, 32)
_PASSAGE_CHARACTERS = 60
_MIN_PASSAGE_TOKENS = 8
_MAX_PASSAGES = 100


def leading_tokens(starts: Ints, characters: int) -> Longs:
    """For each token, the index of the token that begins its character: usually its own."""
    has_characters = np.diff(starts, append=characters) > 0
    return np.maximum.accumulate(np.where(has_characters, np.arange(len(starts)), 0))


def realign_losses(losses: Floats, its_starts: Ints, starts: Ints, characters: int) -> Floats:
    """Move losses to another tokenization, by spreading each evenly over its characters."""
    its_places = np.append(its_starts, characters)
    totals = np.append(0, np.nancumsum(losses, dtype=np.float64))
    is_last_at_its_place = np.diff(its_places, append=characters + 1) > 0
    so_far = np.interp(
        np.append(starts, characters),
        its_places[is_last_at_its_place],
        totals[is_last_at_its_place],
    )
    so_far[0] = 0
    return np.diff(so_far).astype(np.float32)


def extremes(text: TokenizedText, losses: Losses) -> Extremes:
    size = round(_PASSAGE_CHARACTERS * len(text) / max(1, len(text.text.encode())))
    size = min(max(size, _MIN_PASSAGE_TOKENS), len(text))
    gaps = np.nan_to_num(losses.gap)
    sums = _window_sums(gaps, size)
    priority = -sums
    if losses.other_nll is None:
        is_whole = _window_sums(np.isnan(losses.nll), size) == 0  # what is skipped is not easy
        priority = is_whole / (1 + sums)

    def passage(start: int) -> Passage:
        peak = start + int(np.argmax(gaps[start : start + size] * np.sign(sums[start])))
        return Passage(start, start + size, float(sums[start]), peak)

    return Extremes([*map(passage, _peaks(priority, size))], [*map(passage, _peaks(sums, size))])


def _window_sums(values: np.ndarray, size: int) -> NDArray[np.float64]:
    totals = np.append(0, np.cumsum(values, dtype=np.float64))
    return totals[size:] - totals[:-size]


def _peaks(priority: np.ndarray, size: int) -> list[int]:
    """Non-maximum suppression: the starts of the top windows above 0 that do not overlap."""
    # Each one that is taken rules out fewer than 2 × size others.
    enough = min(len(priority), 2 * size * _MAX_PASSAGES)
    candidates = np.argpartition(-priority, enough - 1)[:enough]
    is_free = np.ones(len(priority), np.bool_)
    peaks: list[int] = []
    for start in candidates[np.lexsort((candidates, -priority[candidates]))].tolist():
        if priority[start] <= 0 or len(peaks) == _MAX_PASSAGES:
            break
        if is_free[start]:
            peaks.append(start)
            is_free[max(0, start - size + 1) : start + size] = False
    return peaks


def token_kinds(text: TokenizedText, is_never_seen: NDArray[np.bool_]) -> Longs:
    """Indices into `KINDS`. A word is a run of letters, digits and their accents."""
    points = code_points(text.text)
    is_word = np.zeros(int(points.max()) + 1, np.bool_)
    for point in np.flatnonzero(np.bincount(points)).tolist():
        is_word[point] = unicodedata.category(chr(point))[0] in "LMN"
    in_word = is_word[points]
    begins_word = in_word & ~np.append(False, in_word[:-1])

    def tokens_with(characters: NDArray[np.bool_]) -> NDArray[np.bool_]:
        before = np.append(0, np.cumsum(characters))
        return np.diff(before[text.starts], append=before[-1]) > 0

    kinds = np.select([tokens_with(begins_word), tokens_with(in_word)], [_FIRST, _INSIDE], _BETWEEN)
    return np.where(is_never_seen, _NEVER_SEEN, kinds[leading_tokens(text.starts, len(points))])


def by_kind(kinds: Longs, losses: Losses) -> list[LossSlice]:
    return _slices(kinds, KINDS, losses)


def by_match(lengths: Longs, losses: Losses) -> list[LossSlice]:
    names = [f"{low} to {high - 1}" for low, high in pairwise(_MATCH_BOUNDS)]
    names.append(f"{_MATCH_BOUNDS[-1]} or more")
    return _slices(np.searchsorted(_MATCH_BOUNDS, lengths, side="right") - 1, names, losses)


def _slices(classes: Longs, names: Sequence[str], losses: Losses) -> list[LossSlice]:
    is_scored = ~np.isnan(losses.nll)
    shares = []
    for number, name in enumerate(names):
        chosen = is_scored & (classes == number)
        if chosen.any():
            other = None if losses.other_nll is None else losses.other_nll[chosen]
            nll, *others = Losses(losses.nll[chosen], other).means()
            shares.append(LossSlice(name, int(chosen.sum()), nll, others[0] if others else None))
    return shares
