"""The loss of a model on a range of tokens."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from agpt_core.base.arrays import Doubles, Tokens, Windows
from agpt_core.base.parallel import parallel_map
from agpt_core.models.base import LanguageModel

_ROWS_PER_CALL = 512  # enough to hide the calls' overhead, and few enough to stay in cache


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
    context = model.context
    stride = stride or max(1, context // 2)
    # Tokens with less than a whole context before them share the text's first window.
    start = min(max(scored.start, context + 1), scored.stop)
    calls: list[tuple[Windows, int]] = []
    if start > scored.start:
        calls.append((tokens[None, :start], start - scored.start))
    whole, rest = divmod(scored.stop - start, stride)
    if whole:
        windows = sliding_window_view(tokens, context + 1)[start + stride - context - 1 :: stride]
        batch = max(1, _ROWS_PER_CALL // context)
        calls += [(windows[at : min(at + batch, whole)], stride) for at in range(0, whole, batch)]
    if rest:
        calls.append((tokens[None, scored.stop - context - 1 : scored.stop], rest))

    def losses(call: tuple[Windows, int]) -> Doubles:
        return model.nll(np.ascontiguousarray(call[0]), call[1], symbols).reshape(-1)

    return np.concatenate(parallel_map(losses, calls, threads, progress))


def spread_windows(tokens: Tokens, scored: range, context: int, positions: int) -> Windows:
    """Windows of `context` + 1 tokens, spread evenly, that hold about `positions` of `scored`."""
    length = min(context, scored.stop - 1)
    count = max(1, min(positions, len(scored)) // length)
    first_stop = min(scored.start + length, scored.stop)
    stops = np.linspace(first_stop, scored.stop, count).astype(np.int64)
    return sliding_window_view(tokens, length + 1)[np.maximum(stops - length - 1, 0)]


def sampled_loss(model: LanguageModel, windows: Windows, scored: range, symbols: int) -> float:
    """A quick estimate of the loss, from the later half of each of `spread_windows`."""
    length = windows.shape[1] - 1
    last, batch = min(max(1, length // 2), len(scored)), max(1, _ROWS_PER_CALL // length)
    parts = [
        model.nll(windows[at : at + batch], last, symbols) for at in range(0, len(windows), batch)
    ]
    return float(np.concatenate(parts).mean())
