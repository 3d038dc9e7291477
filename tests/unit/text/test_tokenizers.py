import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_VOCABULARY
from agpt_core.base.workspace import Workspace
from agpt_core.text import vocabulary
from agpt_core.text.corpus import load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.text.symbols import END, SEPARATOR
from agpt_core.text.tokenizers import (
    BpeTokenizer,
    ByteTokenizer,
    CharTokenizer,
    WordTokenizer,
    restore_tokenizer,
)
from tests.support import prose
from tests.support.texts import save

SPACED = prose(20_000).replace("a ", "a   ")
BPE = BpeTokenizer.learn(SPACED, 400)
BPE_WITHOUT_SPACES = BpeTokenizer.learn(prose(5000).replace(" ", ""), 320)
AWKWARD = st.sampled_from([" ", "  the ", "\n", "▁", "<unk>", "<0x41>", END, "\t", "\ufeff", "a b"])


@given(st.lists(st.text(max_size=5) | AWKWARD).map("".join))
def test_tokenizers_lose_nothing(text):
    for tokenizer in (BPE, BPE_WITHOUT_SPACES, ByteTokenizer(), CharTokenizer(text + "a")):
        tokens = restore_tokenizer(tokenizer.describe()).encode(text)
        assert tokenizer.decode(tokens) == text.replace(END, SEPARATOR)
        assert tokenizer.lengths[tokens].sum() == len(text)


@pytest.mark.parametrize(
    "line",
    [
        SPACED.replace("\n", " \t") + "  三国 ",
        prose(20_000, seed=1).replace("\n", "").replace(" ", ""),
        "l" * 100_001 + " " * 33,
    ],
    ids=["words", "one word", "ties"],
)
def test_bpe_gives_the_tokens_that_sentencepiece_does(line):
    expected = SentencePieceProcessor(model_proto=BPE.model).encode(line)
    assert BPE.encode(line).tolist() == expected


@pytest.mark.parametrize("name", ["tinyshakespeare.txt", "23950-0.txt"])
def test_bpe_gives_the_tokens_that_sentencepiece_does_on_real_text(corpora, name):
    line = (corpora / name).read_text(encoding="utf-8")[:300_000].replace("\n", " ")
    tokenizer = BpeTokenizer.learn(line[:100_000], 4096)
    expected = SentencePieceProcessor(model_proto=tokenizer.model).encode(line)
    assert tokenizer.encode(line).tolist() == expected


@pytest.mark.parametrize("kind", ["char", "byte", "bpe", "word"])
def test_a_corpus_has_the_same_tokens_in_pieces_of_any_size(monkeypatch, kind):
    text = SPACED.replace("o", "ö")
    options = CorpusOptions(source=save("a.txt", text), tokenizer=kind, vocab_size=400)
    monkeypatch.setattr(vocabulary, "PIECE", 333)
    corpus = load_corpus(options, Workspace(threads=2))
    assert len(corpus.pieces) > 60
    cut = corpus.split.train.characters.stop
    whole = [corpus.tokenizer.encode(part) for part in (text[:cut], text[cut:])]
    assert corpus.tokens.tolist() == np.concatenate(whole).tolist()
    assert corpus.characters(corpus.heldout) == range(cut, len(text))
    if kind in ("char", "bpe"):
        middle = corpus.characters(range(1001, 2002))
        assert text[middle.start : middle.stop] == corpus.tokenizer.decode(corpus.tokens[1001:2002])


@pytest.mark.parametrize("kind", ["bpe", "word"])
def test_a_vocabulary_is_learned_on_the_training_part_alone(kind):
    save("a.txt", prose(18_000) + " zzyzx" * 333)
    corpus = load_corpus(CorpusOptions(source="a.txt", tokenizer=kind, vocab_size=400))
    assert len(corpus.train) < 0.5 * 18_000
    assert not any(b"zz" in piece for piece in corpus.tokenizer.pieces)


def test_bpe_learns_from_a_bounded_sample_of_all_the_training_part(monkeypatch):
    monkeypatch.setattr(vocabulary, "BPE_SAMPLE", 20_000)
    learned_from = []
    learn = BpeTokenizer.learn
    monkeypatch.setattr(BpeTokenizer, "learn", lambda t, n: learned_from.append(t) or learn(t, n))
    save("a.txt", prose(80_000) + "zzyzx " * 4000)
    corpus = load_corpus(CorpusOptions(source="a.txt", tokenizer="bpe", vocab_size=400))
    assert len(learned_from[0]) < 21_000
    assert b" zzyzx" in corpus.tokenizer.pieces


def test_words_are_split_at_white_space_with_line_ends_and_unk():
    tokenizer = WordTokenizer.learn(["the cat <unk> sat\nthe  cat\tran the\n"], size=5)
    restored = restore_tokenizer(tokenizer.describe())
    tokens = restored.encode(f" the  dog <unk>\n\ncat{END}")
    assert tokens.tolist() == [3, 0, 0, 1, 1, 4, 2]
    assert restored.decode(tokens) == f"the <unk> <unk>\n\ncat{SEPARATOR}"


def test_every_word_is_kept_unless_fewer_are_asked_for():
    text = " ".join(f"w{n}" for n in range(6000))
    options = CorpusOptions(source=save("a.txt", text), tokenizer="word", holdout=0)
    assert load_corpus(options).tokenizer.size == 6003


def test_a_grown_vocabulary_keeps_its_numbers():
    for old, text in ((CharTokenizer("mz "), "a€z"), (WordTokenizer(["m", "z"]), "a € z")):
        grown = restore_tokenizer(old.grown([text]).describe())
        assert grown.pieces[: old.size] == old.pieces[: old.size]
        assert grown.size == old.size + 2
        assert grown.decode(grown.encode(text)) == text


def test_the_hint_for_too_many_symbols_works():
    symbols = "".join(map(chr, range(0x30000, 0x30001 + MAX_VOCABULARY)))
    save("a.txt", symbols)
    for kind in ("char", "bpe"):
        with pytest.raises(InputError) as raised:
            load_corpus(CorpusOptions(source="a.txt", tokenizer=kind, holdout=0))
        (hinted,) = re.findall(r'corpus.tokenizer = "(\w+)"', raised.value.hint)
        corpus = load_corpus(CorpusOptions(source="a.txt", tokenizer=hinted))
        assert corpus.tokenizer.decode(corpus.tokens) == symbols
