"""A model's loss on the tokens that a protocol selects, in total and by block.

Block boundaries depend on the characters alone, so they are the same for every model and tokenizer.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from agpt_core.base.arrays import Doubles, Longs, Tokens
from agpt_core.base.errors import RunError
from agpt_core.base.mapped import release
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.scoring import Probe, span_of, token_losses
from agpt_core.evaluation.selection import Selection, select
from agpt_core.models.base import LanguageModel
from agpt_core.text import spans
from agpt_core.text.corpus import Corpus
from agpt_core.text.long_text import PIECE
from agpt_core.text.spans import Spans
from agpt_core.text.split import SplitText

_BLOCKS = 30
_SHORTEST_BLOCK = 100  # characters. Shorter neighbours are too correlated to be two samples.


class BlockSums:
    """Sums the selected tokens' losses by block. A token is in the block that it begins in."""

    def __init__(self, corpus: Corpus, selection: Selection) -> None:
        cuts = block_ends(corpus.split, selection)
        before = [_unskipped(selection.characters.start, cut, selection.repeats) for cut in cuts]
        self.characters: list[int] = np.diff([0, *before]).tolist()
        self.losses = np.zeros(len(cuts))
        self._stops = _scored_tokens_before(corpus, selection, cuts[:-1])
        self._added = 0

    def add(self, losses: Doubles) -> None:
        places = np.arange(self._added, self._added + len(losses))
        blocks = np.searchsorted(self._stops, places, side="right")
        self.losses += np.bincount(blocks, losses, len(self.losses))
        self._added += len(losses)


def _unskipped(start: int, stop: int, skipped: Spans) -> int:
    return stop - start - spans.length(spans.clipped(skipped, range(start, stop)))


def block_ends(split: SplitText, selection: Selection) -> list[int]:
    """The character offset at which each block ends. No block is empty."""
    scored = selection.characters
    length = _unskipped(scored.start, scored.stop, selection.repeats)
    count = min(_BLOCKS, max(2, length // _SHORTEST_BLOCK))
    even = _offsets(scored.start, selection.repeats, np.arange(1, count) * length // count)
    radius = min(length // count // 2, PIECE)
    cuts = sorted(_between_documents(split, place, radius) for place in even.tolist())
    by_length_before = {_unskipped(scored.start, cut, selection.repeats): cut for cut in cuts}
    inner = [cut for before, cut in by_length_before.items() if 0 < before < length]
    return [*inner, scored.stop]


def _offsets(start: int, skipped: Spans, counts: Longs) -> Longs:
    """For each count, the offset with that many unskipped characters between `start` and it."""
    skipped_before = np.r_[0, np.cumsum(skipped[:, 1] - skipped[:, 0])]
    kept_before = skipped[:, 0] - start - skipped_before[:-1]
    return start + counts + skipped_before[np.searchsorted(kept_before, counts, side="right")]


def _between_documents(split: SplitText, place: int, radius: int) -> int:
    """The nearest end of a document within `radius`, or else `place` itself."""
    if split.options.documents == "none":
        return place
    ends = split.text.ends_in(range(place - radius, place + radius)) + 1
    return int(ends[np.abs(ends - place).argmin()]) if len(ends) else place


def _scored_tokens_before(corpus: Corpus, selection: Selection, places: list[int]) -> list[int]:
    starts_in = functools.lru_cache(maxsize=1)(corpus.token_starts)
    counts = []
    for place in places:
        piece = next(piece for piece in corpus.pieces if place in piece.characters)
        token = piece.tokens.start + int(np.searchsorted(starts_in(piece), place))
        counts.append(_unskipped(selection.tokens.start, token, selection.skipped))
    return counts


_TOKENS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Likelihood:
    """A model's loss on a text. `ppl`, `nll`, `bpc` and `bpb` are scores with the same blocks."""

    nll: float
    """The mean negative log-likelihood of a token, in nats."""
    ppl: float
    """Perplexity: exp(nll)."""
    bpc: float
    """Bits per character, which compares across tokenizers."""
    bpb: float
    """Bits per byte of UTF-8, likewise."""
    positions: int
    """How many tokens were scored."""
    left_out: int = 0
    """Tokens that repeat earlier text, and words and characters that the model lacks."""
    block_losses: list[float] = field(default_factory=list, repr=False)
    """In nats, summed over each block of the text."""
    block_characters: list[int] = field(default_factory=list, repr=False)
    """Each block's weight: its length without skipped repeats, the same for every model."""


def score(
    model: LanguageModel,
    corpus: Corpus,
    options: EvalOptions | None = None,
    workspace: Workspace | None = None,
) -> Likelihood:
    """Measure a model's loss on a corpus.

    Args:
        model: Any trained model with the corpus's vocabulary.
        corpus: From `load_corpus`.
        options: Which part to score. By default the held-out part.
        workspace: Gives the threads, and takes the progress.

    Example:
        print(score(model, corpus).ppl)
        print(score(model, corpus, EvalOptions(max_positions=10_000)).bpc)
    """
    options = options or EvalOptions()
    workspace = workspace or Workspace()
    selection = select(corpus, options, model.seq_len, workspace)
    return score_selection(model, corpus, selection, options, workspace)


def score_selection(
    model: LanguageModel,
    corpus: Corpus,
    selection: Selection,
    options: EvalOptions,
    workspace: Workspace,
) -> Likelihood:
    stride = 1 if options.protocol == "published" else None
    index_selection(model, corpus, selection, workspace)
    parts = selected_losses(model, corpus, selection, workspace.threads, stride, workspace.progress)
    return likelihood_of(parts, corpus, selection)


def likelihood_of(parts: Iterable[Doubles], corpus: Corpus, selection: Selection) -> Likelihood:
    """The scores that follow from the loss of each selected token, as `selected_losses` gives."""
    blocks = BlockSums(corpus, selection)
    total = 0.0
    for losses in parts:
        total += float(losses.sum())
        blocks.add(losses)
    nll = total / selection.positions
    if not nll < 700:  # past this, the perplexity itself is infinite
        raise RunError("The model's loss on the scored text is non-finite.", "Lower train.lr.")
    bits = total / math.log(2)
    return Likelihood(
        nll=nll,
        ppl=math.exp(nll),
        bpc=bits / selection.covered.characters,
        bpb=bits / selection.covered.utf8_bytes,
        positions=selection.positions,
        left_out=selection.left_out,
        block_losses=blocks.losses.round(6).tolist(),
        block_characters=blocks.characters,
    )


def scored_in_context(
    model: LanguageModel, corpus: Corpus, selection: Selection
) -> tuple[Tokens, range, Spans]:
    """The text that a model reads to score a selection, with its range and skipped tokens there.

    Held-out text follows the training text as if a ready-made validation part were not there.
    A pretrained model reads its start token before the text.
    """
    tokens, skipped, hidden = selection.tokens, selection.skipped, selection.hidden
    stop = hidden.start if hidden else tokens.start
    first = max(0, stop - model.reach - model.context - 1)
    has_start = corpus.tokenizer.start is not None and not first
    if not (hidden or has_start):
        return corpus.tokens, tokens, skipped
    before = corpus.tokens[first:stop]
    if has_start:
        before = np.concatenate((corpus.tokenizer.opening(), before))
    text = np.concatenate((before, corpus.tokens[tokens.start : tokens.stop]))
    release(corpus.tokens)
    return text, range(len(before), len(text)), skipped + (len(before) - tokens.start)


def index_selection(
    model: LanguageModel, corpus: Corpus, selection: Selection, workspace: Workspace
) -> None:
    """Let the model prepare all that scoring a selection will read."""
    text, tokens, _ = scored_in_context(model, corpus, selection)
    model.index(text, span_of(tokens, model.context), workspace)


def probe_of(model: LanguageModel, corpus: Corpus, selection: Selection, positions: int) -> Probe:
    """A quick estimate of the loss on a selection, from about that many of its tokens."""
    text, tokens, skipped = scored_in_context(model, corpus, selection)
    return Probe(text, tokens, model.context, positions, skipped)


def selected_losses(
    model: LanguageModel,
    corpus: Corpus,
    selection: Selection,
    threads: int = 1,
    stride: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> Iterator[Doubles]:
    """The loss of each selected token in turn, in parts of a bounded size."""
    symbols = corpus.tokenizer.size
    text, tokens, skipped = scored_in_context(model, corpus, selection)
    if tokens.start == 0:  # the first token has no context, so it is given a line's end
        opened = np.concatenate((corpus.tokenizer.opening(), text[:1]))
        yield token_losses(model, opened, range(1, 2), symbols)[~spans.as_mask(skipped, range(1))]
        tokens = tokens[1:]
    for done in range(0, len(tokens), _TOKENS_AT_ONCE):
        part = tokens[done : done + _TOKENS_AT_ONCE]
        is_skipped = spans.as_mask(skipped, part)
        if is_skipped.all():
            continue

        def report(share: float, done: int = done, size: int = len(part)) -> None:
            if progress:
                progress((done + share * size) / len(tokens))

        losses = token_losses(
            model, text, part, symbols, stride=stride, threads=threads, progress=report
        )
        release(corpus.tokens)
        yield losses[~is_skipped]
