"""Per-token losses on a text of any length, by a sliding window."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Doubles, Floats, Longs, Tokens, Windows
from agpt_core.base.parallel import parallel_map
from agpt_core.models.base import LanguageModel
from agpt_core.nn.batch import Batch, Text
from agpt_core.text.spans import NO_SPANS, Spans, holds


class _Windows(NamedTuple):
    """Windows of one length, whose `last` final tokens are scored."""

    starts: Longs
    length: int
    last: int


def token_losses(
    model: LanguageModel,
    tokens: Tokens,
    scored: range,
    symbols: int,
    *,
    stride: int | None = None,
    threads: int = 1,
    progress: Callable[[float], None] | None = None,
) -> Doubles:
    """The loss in nats of each token in `scored`.

    Args:
        model: Any language model.
        tokens: The text. Windows read back into it before `scored`.
        scored: The positions to score, from 1 or later.
        symbols: The tokenizer's size. The softmax leaves out any token beyond it.
        stride: How far a window advances. Unset, it is half a context.
        threads: They change no bit of the result.
        progress: Is called with the fraction that is done.

    Example:
        >>> from agpt_core.models.checkpoint import read_checkpoint
        >>> model = read_checkpoint("model.safetensors").model()
        >>> token_losses(model, np.uint16([3, 1, 4, 1]), range(1, 4), model.vocab_size).shape
        (3,)
    """
    text = model.read(tokens, span_of(scored, model.context))
    return _losses(model, text, _plan_windows(model, scored, stride), symbols, threads, progress)


def logits_at(
    model: LanguageModel, tokens: Tokens, scored: range, position: int, stride: int | None = None
) -> Floats:
    """The prediction of one token, from the window that `token_losses` reads for it."""
    groups = _plan_windows(model, scored, stride)
    group = next(group for group in groups if group.starts[-1] + group.length >= position)
    start = int(group.starts[np.searchsorted(group.starts + group.length, position)])
    text = model.read(tokens, range(start, position + 1))
    return model.batch_logits(Batch(text, np.array([start]), position - start), 1)[0, 0]


def _losses(
    model: LanguageModel,
    text: Text,
    groups: list[_Windows],
    symbols: int,
    threads: int,
    progress: Callable[[float], None] | None = None,
) -> Doubles:
    """The losses of the groups' scored tokens, in order. Each group is one batch."""

    def nll(group: _Windows) -> Doubles:
        batch = Batch(text, group.starts, group.length)
        return model.batch_nll(batch, group.last, symbols).reshape(-1)

    return np.concatenate(parallel_map(nll, groups, threads if model.thread_safe else 1, progress))


def span_of(scored: range, context: int) -> range:
    """The tokens that the windows which score a range may hold."""
    return range(max(0, scored.start - context - 1), scored.stop)


def _plan_windows(model: LanguageModel, scored: range, stride: int | None) -> list[_Windows]:
    context = model.context
    stride = stride or max(1, context // 2)
    groups = []
    # Tokens with less than a whole context before them share the text's first window.
    start = min(max(scored.start, context + 1), scored.stop)
    if start > scored.start:
        groups.append(_Windows(np.array([0]), start - 1, start - scored.start))
    whole, rest = divmod(scored.stop - start, stride)
    starts = start - context - 1 + stride * np.arange(1, whole + 1)
    groups += _split(model, _Windows(starts, context, stride))
    if rest:
        groups.append(_Windows(np.array([scored.stop - context - 1]), context, rest))
    return groups


def _split(model: LanguageModel, group: _Windows) -> list[_Windows]:
    """The windows in batches of about `rows_per_call` positions."""
    size = max(1, model.rows_per_call // group.length)
    firsts = range(0, len(group.starts), size)
    return [group._replace(starts=group.starts[first : first + size]) for first in firsts]


class Probe:
    """A quick estimate of the loss on `scored`, from windows that are spread evenly over it.

    They hold about `positions` tokens, and the later half of each is scored, but for `skipped`.
    """

    def __init__(
        self, tokens: Tokens, scored: range, context: int, positions: int, skipped: Spans = NO_SPANS
    ) -> None:
        length = min(context, scored.stop - 1)
        count = max(1, min(positions, len(scored)) // length)
        first_stop = min(scored.start + length, scored.stop)
        stops = np.linspace(first_stop, scored.stop, count).astype(np.int64)
        last = min(max(1, length // 2), len(scored))
        self._windows = _Windows(np.maximum(stops - length - 1, 0), length, last)
        targets = self._windows.starts[:, None] + np.arange(length - last + 1, length + 1)
        self._is_scored = ~holds(skipped, targets).reshape(-1)
        self._tokens = tokens
        self._span = span_of(scored, context)
        self._texts: dict[LanguageModel, Text] = {}

    @property
    def windows(self) -> Windows:
        """[count, context + 1]"""
        return Batch(Text(self._tokens), self._windows.starts, self._windows.length).windows()

    def loss(self, model: LanguageModel, symbols: int, threads: int = 1) -> float:
        """The mean loss in nats, or NaN if every token is skipped."""
        if model not in self._texts:
            self._texts[model] = model.read(self._tokens, self._span)
        groups = _split(model, self._windows)
        losses = _losses(model, self._texts[model], groups, symbols, threads)[self._is_scored]
        return float(losses.mean()) if len(losses) else math.nan
