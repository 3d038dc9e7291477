from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.scoring import token_losses
from agpt_core.models.kinds import NgramOptions
from agpt_core.models.ngram import Ngram
from agpt_core.text.tokenizers import CharTokenizer
from tests.support import prose
from tests.support.scoring import logits_of, nll_of


def kneser_ney(text, order, size):
    def counts_of(n):
        if n == order:
            return Counter(text[at : at + n] for at in range(len(text) - n + 1))
        return Counter(gram[1:] for gram in {text[at : at + n + 1] for at in range(len(text) - n)})

    def discounts_of(counts):
        n = Counter(counts.values())
        if not (n[1] and n[2] and n[3]):
            return [0.5, 1, 1.5]
        found = [c - (c + 1) * n[1] / (n[1] + 2 * n[2]) * n[c + 1] / n[c] for c in (1, 2, 3)]
        return found if all(0 < d <= c for c, d in enumerate(found, 1)) else [0.5, 1, 1.5]

    levels = [(counts, discounts_of(counts)) for counts in map(counts_of, range(1, order + 1))]

    def probability(history, symbol):
        p = 1 / size
        for k, (counts, discounts) in enumerate(levels[: len(history) + 1]):
            seen = {g[-1]: c for g, c in counts.items() if g[:-1] == history[len(history) - k :]}
            taken = {s: discounts[min(c, 3) - 1] for s, c in seen.items()}
            if seen:
                p = (seen.get(symbol, 0) - taken.get(symbol, 0) + sum(taken.values()) * p) / sum(
                    seen.values()
                )
        return p

    return probability


def fitted(text, tokenizer, extra=0, **options):
    model = Ngram(NgramOptions(seq_len=4, **options), tokenizer.size + extra)
    model.fit(tokenizer.encode(text), Workspace())
    return model


@given(st.text("abc", min_size=1, max_size=120) | st.just(prose(1500)), st.integers(1, 9))
def test_kneser_ney_matches_its_definition(text, order):
    scored = text[:20] + "abzca"
    tokenizer = CharTokenizer(text + scored)
    model, probability = (
        fitted(text, tokenizer, order=order),
        kneser_ney(text, order, tokenizer.size),
    )
    losses = token_losses(model, tokenizer.encode(scored), range(1, len(scored)), tokenizer.size)
    np.testing.assert_allclose(
        np.exp(-losses),
        [probability(scored[:at], scored[at]) for at in range(1, len(scored))],
        rtol=1e-4,
    )
    np.testing.assert_allclose(
        np.exp(logits_of(model, tokenizer.encode(scored[:2])[None], 2)).sum(axis=-1), 1, rtol=1e-5
    )


def test_laplace_adds_one():
    tokenizer = CharTokenizer("abcd")
    model = fitted("abacab", tokenizer, order=2, smoothing="laplace")
    after = np.exp(logits_of(model, tokenizer.encode("ad")[None], 2)[0])
    np.testing.assert_allclose(after, [[1 / 7, 3 / 7, 2 / 7, 1 / 7], [0.25] * 4], rtol=1e-6)


def test_scores_are_normalized_without_the_marker():
    model = fitted("abcabccb", CharTokenizer("abc"), order=3)
    windows = np.array([[0, 1, last] for last in (0, 1)], np.uint16)
    assert np.exp(-nll_of(model, windows, 1, 2)).sum() == pytest.approx(1)
