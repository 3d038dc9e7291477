"""What the lens finds, and its wording in the CLI and the TUI. This loads no numba."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agpt_core.base.arrays import Floats, Ints
from agpt_core.base.tables import Cell, Shown, Table


@dataclass(frozen=True)
class TokenizedText:
    title: str
    text: str
    starts: Ints
    """Where each token's characters begin. One that only completes a character has none."""
    notes: list[str]

    def __len__(self) -> int:
        return len(self.starts)

    def characters(self, tokens: range) -> range:
        stop = self.starts[tokens.stop] if tokens.stop < len(self) else len(self.text)
        return range(int(self.starts[tokens.start]), int(stop))

    def spelling(self, tokens: range) -> str:
        characters = self.characters(tokens)
        return self.text[characters.start : characters.stop]


@dataclass(frozen=True)
class Difference:
    """Two models' scores on one text. Lower is better."""

    score: str
    first: float
    other: float
    margin: float | None
    """Half the width of their difference's 95% interval, over the text's blocks."""
    is_comparable: bool
    """False if one saw the text, and the other is not known to."""


@dataclass(frozen=True)
class Losses:
    """Each token's loss in nats. NaN marks one that is not scored, or not yet."""

    nll: Floats
    other_nll: Floats | None
    difference: Difference | None = None
    """With two models, once all of the text is scored."""

    @property
    def gap(self) -> Floats:
        """Below 0 where the first model does better. With no other, its own loss."""
        return self.nll if self.other_nll is None else self.nll - self.other_nll

    def means(self) -> list[float]:
        both = [self.nll] if self.other_nll is None else [self.nll, self.other_nll]
        return [float(np.nanmean(losses, dtype=np.float64)) for losses in both]


@dataclass(frozen=True)
class Passage:
    start: int
    stop: int
    gap: float
    """The sum of its tokens' loss gaps, in nats."""
    peak: int
    """The token that adds most to it."""

    @property
    def tokens(self) -> range:
        return range(self.start, self.stop)


@dataclass(frozen=True)
class Extremes:
    """The most extreme passage comes first."""

    gains: list[Passage]
    """Where the first model beats the other by most. With no other, where it does best."""
    losses: list[Passage]


@dataclass(frozen=True)
class LossSlice:
    """The mean loss over the tokens of one kind."""

    kind: str
    tokens: int
    nll: float
    other_nll: float | None


@dataclass(frozen=True)
class Breakdown:
    by_kind: list[LossSlice]
    by_match: list[LossSlice]
    """By the length of the longest context that the training text holds. Empty without one."""


@dataclass(frozen=True)
class Prediction:
    token: str
    probability: float
    is_target: bool


@dataclass(frozen=True)
class Excerpt:
    """A match in the training text, with what surrounds it."""

    before: str
    found: str
    after: str
    place: int
    """The character offset of `found`."""


@dataclass(frozen=True)
class ContextMatch:
    """The longest suffix of a token's context in the training text, and what follows it there."""

    length: int
    """The suffix's length in tokens."""
    count: int
    next_tokens: list[Prediction]
    example: Excerpt


@dataclass(frozen=True)
class CloseUp:
    position: int
    token: str
    predictions: list[list[Prediction]]
    """Each model's top-k tokens. The target comes last, if it is not among them."""
    context_match: ContextMatch | None


@dataclass(frozen=True)
class Copy:
    """A span of text that is verbatim in the training text."""

    start: int
    stop: int
    """Both in characters."""
    source: Excerpt


_NOTE = (
    "A match is the longest context of a token that also occurs in the training text, in tokens."
)


def summary(names: Sequence[str], losses: Losses) -> str:
    """`names` are those of the first model and of any other."""
    if not (found := losses.difference):
        nll = losses.means()[0]
        return f"{names[0]} has a mean loss of {nll:.4f}, or a perplexity of {math.exp(nll):.2f}."
    scores = f"{found.score} {found.first:.4f} against {found.other:.4f}"
    gap = found.first - found.other
    if not found.is_comparable:
        return f"{names[0]} and {names[1]} are not comparable, as one saw this text: {scores}."
    if found.margin is None or abs(gap) <= found.margin:
        return f"No detectable difference between {names[0]} and {names[1]}: {scores}."
    return f"{names[0]} is {'better' if gap < 0 else 'worse'} than {names[1]} here: {scores}."


def passage_words(names: Sequence[str], passage: Passage, *, is_gain: bool) -> str:
    size = f"{abs(passage.gap):.1f} nats over {len(passage.tokens)} tokens"
    if len(names) > 1:
        return f"{names[0]} {'gains' if is_gain else 'loses'} {size}"
    return f"{'an easy' if is_gain else 'a hard'} passage, with {size}"


def breakdown_table(breakdown: Breakdown) -> Table:
    """Each of its two parts covers all of the tokens."""
    has_other = any(share.other_nll is not None for share in breakdown.by_kind)
    tokens = sum(share.tokens for share in breakdown.by_kind)
    rows = [_row(share.kind, share, tokens) for share in breakdown.by_kind]
    rows += [_row(f"match {share.kind}", share, tokens) for share in breakdown.by_match]
    columns = ["tokens", "share", "loss", *(["other", "gap"] if has_other else []), "adds"]
    title = "Where the gap lies" if has_other else "Where the loss lies"
    adds = f"Adds: the row's part of the mean {'gap' if has_other else 'loss'}."
    note = f"{adds} {_NOTE}" if breakdown.by_match else adds
    return Table(title=title, columns=columns, rows=rows, note=note)


def _row(label: str, share: LossSlice, tokens: int) -> list[Cell]:
    part = share.tokens / tokens
    row: list[Cell] = [label, Shown(f"{part:.1%}", part), _figure(share.nll)]
    if share.other_nll is None:
        return [*row, _figure(part * share.nll)]
    gap = share.nll - share.other_nll
    return [*row, _figure(share.other_nll), _figure(gap, "+"), _figure(part * gap, "+")]


def _figure(value: float, sign: str = "") -> Shown:
    return Shown(format(value, f"{sign}.3f"), value)
