"""A score of your own: does the model prefer a passage to a copy with two tokens swapped?"""

import hashlib

import numpy as np

from agpt_core.evaluation.evaluators import Evaluation, Score, evaluator
from agpt_core.evaluation.scoring import token_losses

LENGTH = 16


@evaluator
def word_order(evaluation: Evaluation) -> Score:
    corpus = evaluation.corpus

    def loss(tokens: np.ndarray) -> float:
        return token_losses(evaluation.model, tokens, range(1, LENGTH), corpus.tokenizer.size).sum()

    starts = evaluation.selection.tokens[:-LENGTH:LENGTH][:200]
    passages = np.array([corpus.tokens[start : start + LENGTH] for start in starts])
    swapped = passages.copy()
    swapped[:, [7, 8]] = passages[:, [8, 7]]
    margins = [loss(bad) - loss(good) for good, bad in zip(passages, swapped, strict=True)]
    right = (np.sign(margins) + 1) / 2  # a tie counts a half
    data = hashlib.sha256(passages).hexdigest()  # another tokenizer cuts other passages
    return Score("order_accuracy", right, higher_is_better=True, is_fraction=True, data=data)
