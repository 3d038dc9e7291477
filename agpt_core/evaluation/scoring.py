"""The loss of a model on a range of tokens."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Doubles, Floats, Longs, Tokens, Windows
from agpt_core.base.parallel import parallel_map
from agpt_core.models.base import LanguageModel
from agpt_core.nn.batch import Batch, Text
from agpt_core.text.spans import NO_SPANS, Spans, holds


class _Call(NamedTuple):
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
    """The loss of each token in `scored`, which starts at 1 or later.

    Windows advance by `stride`, half a context unless given, and reach back before the range.
    """
    text = model.read(tokens, _span(scored, model.context))
    calls = _calls(model, scored, stride or max(1, model.context // 2))

    def losses(call: _Call) -> Doubles:
        batch = Batch(text, call.starts, call.length)
        return model.batch_nll(batch, call.last, symbols).reshape(-1)

    return np.concatenate(
        parallel_map(losses, calls, threads if model.thread_safe else 1, progress)
    )


def logits_at(
    model: LanguageModel, tokens: Tokens, scored: range, position: int, stride: int | None = None
) -> Floats:
    """The prediction of one token, from the window that `token_losses` reads for it."""
    calls = _calls(model, scored, stride or max(1, model.context // 2))
    call = next(call for call in calls if call.starts[-1] + call.length >= position)
    start = int(call.starts[np.searchsorted(call.starts + call.length, position)])
    text = model.read(tokens, range(start, position + 1))
    return model.batch_logits(Batch(text, np.array([start]), position - start), 1)[0, 0]


def _span(scored: range, context: int) -> range:
    """The tokens that the windows which score a range may hold."""
    return range(max(0, scored.start - context - 1), scored.stop)


def _calls(model: LanguageModel, scored: range, stride: int) -> list[_Call]:
    context = model.context
    calls = []
    # Tokens with less than a whole context before them share the text's first window.
    start = min(max(scored.start, context + 1), scored.stop)
    if start > scored.start:
        calls.append(_Call(np.array([0]), start - 1, start - scored.start))
    whole, rest = divmod(scored.stop - start, stride)
    starts = start - context - 1 + stride * np.arange(1, whole + 1)
    calls += _in_batches(model, _Call(starts, context, stride))
    if rest:
        calls.append(_Call(np.array([scored.stop - context - 1]), context, rest))
    return calls


def _in_batches(model: LanguageModel, call: _Call) -> list[_Call]:
    size = max(1, model.rows_per_call // call.length)
    firsts = range(0, len(call.starts), size)
    return [call._replace(starts=call.starts[first : first + size]) for first in firsts]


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
        self._call = _Call(np.maximum(stops - length - 1, 0), length, last)
        places = self._call.starts[:, None] + np.arange(length - last + 1, length + 1)
        self._is_scored = ~holds(skipped, places)
        self._tokens = tokens
        self._span = _span(scored, context)
        self._texts: dict[LanguageModel, Text] = {}

    @property
    def windows(self) -> Windows:
        """[count, context + 1]"""
        return Batch(Text(self._tokens), self._call.starts, self._call.length).windows()

    def loss(self, model: LanguageModel, symbols: int, threads: int = 1) -> float:
        if model not in self._texts:
            self._texts[model] = model.read(self._tokens, self._span)

        def losses_of(call: _Call) -> Doubles:
            batch = Batch(self._texts[model], call.starts, call.length)
            return model.batch_nll(batch, call.last, symbols)

        calls = _in_batches(model, self._call)
        parts = parallel_map(losses_of, calls, threads if model.thread_safe else 1)
        losses = np.concatenate(parts)[self._is_scored]
        return float(losses.mean()) if len(losses) else math.nan
