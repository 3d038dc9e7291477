"""A score's loss and its length cover one stretch of text, whatever the tokenizer."""

import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import score
from agpt_core.evaluation.selection import select
from agpt_core.experiment.metrics import Metrics
from agpt_core.models.kinds import NgramOptions
from agpt_core.models.ngram import Ngram
from agpt_core.text import spans, vocabulary
from agpt_core.text.corpus import load_corpus, tokenize
from agpt_core.text.options import CorpusOptions
from agpt_core.text.tokenizers import BpeTokenizer, ByteTokenizer, CharTokenizer, WordTokenizer
from tests.support.texts import lines, save, split_of

KNOWN = ["heron", "weir", "naïve", "三国", "<unk>", "lock,", "é"]
TOKENIZERS = [
    CharTokenizer("".join(KNOWN) + " \n"),
    ByteTokenizer(),
    BpeTokenizer.learn(" ".join(KNOWN * 9), 290),
    BpeTokenizer.learn(" ".join(KNOWN * 9), 310),
    WordTokenizer(KNOWN),
]


def with_repeats(seed):
    """Some words are unknown, and the repeats begin and end anywhere."""
    draw = random.Random(seed)
    words = [*KNOWN, "€uro", "<unk>s", "zo"]
    gaps = [" ", " ", " ", "", "  ", "\n", "\n  "]

    def fresh(count):
        return "".join(draw.choice(words) + draw.choice(gaps) for _ in range(count))

    text = fresh(900)
    for _ in range(draw.randrange(5)):
        start = draw.randrange(2000)
        text += text[start : start + draw.randrange(140, 250)] + fresh(draw.randrange(40))
    return text + fresh(100)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([None, "score"]), st.none() | st.integers(70, 120))
def test_the_scored_tokens_spell_the_counted_characters(tmp_path_factory, seed, repeats, most):
    path = save(tmp_path_factory.mktemp("text") / "a.txt", with_repeats(seed))
    split = split_of(path, holdout=0.4, documents="none")
    options = EvalOptions(repeats=repeats, max_positions=most)
    spellings = []
    for tokenizer in TOKENIZERS:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(vocabulary, "PIECE", 500)
            corpus = tokenize(split, tokenizer, Workspace())
        chosen = select(corpus, options, 8, Workspace())
        tokens = corpus.tokens[chosen.tokens][~spans.as_mask(chosen.skipped, chosen.tokens)]
        text = split.text.read(chosen.characters)
        is_counted = ~(spans.as_mask(chosen.unscored, chosen.characters) | tokenizer.lacks(text))
        counted = "".join(np.array(list(text))[is_counted])
        assert chosen.covered[:2] == (len(counted), len(counted.encode()))
        spelled = tokenizer.decode(tokens)
        spellings.append(spelled)
        if tokenizer.is_lossless:
            assert spelled == counted
        else:
            assert spelled.split() == counted.split()
            assert spelled.count("\n") == counted.count("\n")
            unknown = sum(word not in KNOWN for word in text.split())
            assert chosen.oov_words == unknown if repeats else chosen.oov_words <= unknown
    assert most or spellings[2] == spellings[3]  # every BPE vocabulary scores the same text


def alternating(seed):
    """A constant line before each three of 400 words, and the entropy of a line in bits."""
    draw = random.Random(seed)
    notice = " The same heading comes again above each entry of this ledger:"
    words = set()
    while len(words) < 400:
        words.add("".join(draw.choices("aeioulmnrstbdk", k=draw.randint(4, 8))))
    words = sorted(words)
    records = [f"{notice}\n {' '.join(draw.choices(words, k=3))}." for _ in range(1800)]
    return lines(records), 3 * math.log2(400)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("repeats", ["skip", "score"])
def test_no_score_is_below_the_entropy_of_its_source(seed, repeats):
    text, bits_per_record = alternating(seed)
    path = save("alternating.txt", text)
    checksums = set()
    for kind, order in [("char", 8), ("byte", 4), ("bpe", 2), ("bpe", 4)]:
        corpus = load_corpus(CorpusOptions(source=path, tokenizer=kind, documents="none"))
        model = Ngram(NgramOptions(order=order), corpus.tokenizer.size)
        model.fit(corpus.train_tokens, Workspace())
        options = EvalOptions(repeats=repeats)
        heldout = corpus.split.text.read(corpus.split.heldout.characters)
        random_part = [line for line in heldout.splitlines(True) if line.endswith(".\n")]
        length = len(heldout if repeats == "score" else "".join(random_part))
        entropy = bits_per_record * len(random_part) / length
        result = score(model, corpus, options)
        assert 0.98 * entropy < result.bpc == result.bpb < 2.5 * entropy
        checksums.add(select(corpus, options, 8, Workspace()).checksum)
    assert len(checksums) == 1


def test_a_miscounted_bpe_score_of_an_earlier_release_is_ranked_apart():
    stored = {"protocol": "heldout", "scored_sha256": "a", "left_out": 9, "tokenizer": "bpe"}
    today = Metrics(stored | {"bpb": 1.0}).scored_text
    assert Metrics(stored).scored_text != today
    assert Metrics(stored | {"left_out": 0}).scored_text == today
    assert Metrics(stored | {"tokenizer": "char"}).scored_text == today
