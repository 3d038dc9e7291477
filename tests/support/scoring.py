"""Bare windows of tokens through a model's batch interface."""

import numpy as np

from agpt_core.nn.batch import Batch


def _batch(model, windows, length):
    """The windows end to end as one text, so a model with counts reads the earlier ones too."""
    count, width = windows.shape
    return Batch(model.read(windows.reshape(-1)), width * np.arange(count), length)


def logits_of(model, windows, last):
    return model.batch_logits(_batch(model, windows, windows.shape[1]), last)


def nll_of(model, windows, last, symbols):
    return model.batch_nll(_batch(model, windows, windows.shape[1] - 1), last, symbols)
