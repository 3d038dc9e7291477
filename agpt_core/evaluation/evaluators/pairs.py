"""Minimal pairs (Warstadt et al., 2020): does the grammatical sentence get the lower loss?

Each sentence is a text of its own, read after the tokenizer's opening token. A tie counts a half.
"""

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from agpt_core.base.arrays import Doubles, Longs, Windows
from agpt_core.base.errors import InputError, RunError
from agpt_core.base.parallel import parallel_map
from agpt_core.evaluation.evaluators import Evaluation, Score, evaluator
from agpt_core.evaluation.items import Items
from agpt_core.evaluation.options import PAIRS_ACCURACY
from agpt_core.evaluation.scoring import token_losses
from agpt_core.models.base import LanguageModel
from agpt_core.text.pairs import MinimalPairs, read_pairs
from agpt_core.text.tokenizers import Tokenizer

_TIE = 1e-9  # the same losses, summed in another order, differ by less than this share


@evaluator
def pairs_accuracy(evaluation: Evaluation) -> Score | list[Score]:
    if not evaluation.options.pairs:
        return []
    pairs = read_pairs(evaluation.options.pairs)
    workspace = evaluation.workspace
    tokenizer = evaluation.corpus.tokenizer
    return score_pairs(evaluation.model, tokenizer, pairs, workspace.threads, workspace.progress)


def score_pairs(
    model: LanguageModel,
    tokenizer: Tokenizer,
    pairs: MinimalPairs,
    threads: int = 1,
    progress: Callable[[float], None] | None = None,
) -> Score:
    """The mean over paradigms of the share of pairs that a model gets right.

    Args:
        model: Any language model.
        tokenizer: Its own. A pair with a character or word that it lacks is left out.
        pairs: From `read_pairs`.
        threads: They change no bit of the result.
        progress: Is called with the fraction that is done.

    Example:
        print(score_pairs(model, tokenizer, read_pairs("zorro")).value)
    """
    losses = sentence_losses(model, tokenizer, pairs.sentences, threads, progress)
    good, bad = losses.reshape(-1, 2).T
    _check_some_readable(~np.isnan(good + bad), pairs)
    is_tie = np.abs(bad - good) <= _TIE * good
    right = np.where(is_tie, 0.5, (1 + np.sign(bad - good)) / 2)
    items = Items(pairs.name, pairs.paradigms, right)
    return Score(
        PAIRS_ACCURACY, items, higher_is_better=True, is_fraction=True, data=pairs.checksum
    )


def check_readable(tokenizer: Tokenizer, pairs: MinimalPairs) -> None:
    """Refuse pairs that would all be left out."""
    _, lengths = tokenizer.encode_each(pairs.sentences)
    _check_some_readable((lengths[::2] > 0) & (lengths[1::2] > 0), pairs)


def _check_some_readable(is_readable: np.ndarray, pairs: MinimalPairs) -> None:
    if not is_readable.any():
        raise InputError(
            f"Every pair of {pairs.name} has a character or word that the model lacks.",
            'Train with corpus.tokenizer = "bpe" or "byte", which can encode any text.',
        )


def sentence_losses(
    model: LanguageModel,
    tokenizer: Tokenizer,
    sentences: Sequence[str],
    threads: int = 1,
    progress: Callable[[float], None] | None = None,
) -> Doubles:
    """Each sentence's summed loss in nats, or NaN if the tokenizer cannot spell it."""
    # Equal sentences are scored once, so that they tie whatever the batches' rounding.
    distinct = dict(zip(sentences, count()))
    tokens, lengths = tokenizer.encode_each(sentences)
    firsts = np.cumsum(lengths) - lengths
    (opening,) = tokenizer.opening()
    longest = int(lengths.max(initial=0))
    padded = sliding_window_view(np.pad(tokens, (1, longest)), longest + 1)

    def windows_of(rows: Longs) -> Windows:
        """[rows, longest + 1]: the opening, each sentence, and what follows it as padding."""
        windows = padded[firsts[rows], : lengths[rows].max() + 1]
        windows[:, 0] = opening
        return windows

    def nll(rows: Longs) -> Doubles:
        windows = windows_of(rows)
        if windows.shape[1] - 1 <= model.context:
            return model.sentence_nll(windows, lengths[rows], tokenizer.size)
        (window,) = windows
        return token_losses(model, window, range(1, len(window)), tokenizer.size).sum(keepdims=True)

    rows = np.array(sorted(distinct.values(), key=sentences.__getitem__), np.int64)
    batches = _batches(model, rows[lengths[rows] > 0], lengths)
    found = parallel_map(nll, batches, threads if model.thread_safe else 1, progress)
    losses = np.full(len(sentences), np.nan)
    for batch, own in zip(batches, found, strict=True):
        if not np.isfinite(own).all():
            raise RunError("The model's loss on a sentence is non-finite.", "Lower train.lr.")
        losses[batch] = own
    return losses[np.fromiter(map(distinct.__getitem__, sentences), np.int64)]


def _batches(model: LanguageModel, rows: Longs, lengths: Longs) -> list[Longs]:
    """Alphabetical `rows`, in batches. A sentence that is longer than the context goes alone."""
    is_long = lengths[rows] > model.context
    batches = list(rows[is_long, None])
    rows = rows[~is_long]
    if positions := model.prefix_tree_positions:
        groups = [rows]
    else:  # by length, so that nothing is padded
        groups = [rows[lengths[rows] == length] for length in np.unique(lengths[rows])]
        positions = model.rows_per_call
    for group in filter(len, groups):
        size = max(1, int(positions / lengths[group].mean()))
        batches += [group[first : first + size] for first in range(0, len(group), size)]
    return batches
