"""The prior and the recent followers, against their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.counts.memory import distinct_ngrams
from agpt_core.counts.reader import Counts
from agpt_core.counts.recent import TokenTraits
from agpt_core.models.kinds import TransformerOptions
from agpt_core.nn.batch import Batch
from agpt_core.text.tokenizers import CharTokenizer
from tests.support import prose
from tests.support.oracles import counts as oracle
from tests.support.texts import play

BASIC = TransformerOptions(prior=4, recent=50)
RICH = TransformerOptions(prior=3, recent=700, contexts="rich")


def unbuilt(options, tokenizer):
    counts = Counts(options.prior, options.recent, options.cache_spec, tokenizer.size)
    counts.set_token_bytes(tokenizer.pieces)
    return counts


def built(options, tokenizer, *texts, workspace=None):
    counts = unbuilt(options, tokenizer)
    for text in texts:
        counts.build(tokenizer.encode(text), workspace or Workspace())
    return counts


def whole(counts, tokenizer, text):
    """The features of every position from 1 on."""
    read = counts.read(tokenizer.encode(text), None, training=False)
    return oracle.densified(counts, Batch(read, np.array([0]), len(text)))


def assert_close(found, expected):
    for name, ours, theirs in zip(found._fields, found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-7, err_msg=name)


@given(st.text("abc", min_size=1, max_size=150) | st.just(prose(700)), st.integers(1, 8))
def test_the_prior_matches_its_definition_and_sums_to_one(training, order):
    text = training + training[:15] + "abzca"
    options = TransformerOptions(prior=order)
    tokenizer = CharTokenizer(text)
    found = whole(built(options, tokenizer, training), tokenizer, text)
    expected = oracle.features(text, len(training), options, tokenizer.symbols)
    assert_close(found, expected.at(np.s_[1:]))
    np.testing.assert_allclose(found.prior.sum(axis=1), 1, rtol=1e-6)


@given(st.text("ab", min_size=1, max_size=200), st.integers(1, 70))
def test_basic_followers_match_their_definition(text, reach):
    options = TransformerOptions(recent=reach)
    tokenizer = CharTokenizer("ab")
    expected = oracle.features(text, 0, options, tokenizer.symbols)
    assert_close(whole(unbuilt(options, tokenizer), tokenizer, text), expected.at(np.s_[1:]))


@pytest.mark.parametrize("contexts", ["rich", "rich-v1"])
def test_rich_followers_match_their_definition(contexts):
    text = play(900) + prose(1100) + play(700, seed=1)
    options = RICH.model_copy(update={"recent": 2000, "contexts": contexts})
    tokenizer = CharTokenizer(text)
    found = whole(built(options, tokenizer, text[:2400]), tokenizer, text)
    assert_close(found, oracle.features(text, 2400, options, tokenizer.symbols).at(np.s_[1:]))
    assert found.shares.any(axis=(0, 1)).all(), "the text leaves a context untested"


def test_a_phrase_that_repeats_gains_no_count():
    phrase = "so it goes on, "
    text = prose(300) + 40 * phrase
    tokenizer = CharTokenizer(text)
    shares = whole(built(RICH, tokenizer, text[:300]), tokenizer, text).shares[-len(phrase) :]
    assert shares[:, :, 4:8].max() < 0.67, "two matches at most, where 39 would give 0.975"


@pytest.mark.parametrize("history", [0, 1, 150])
def test_a_short_history_hides_the_text_before_it(history):
    text = play(600)
    tokenizer = CharTokenizer(text)
    counts = built(RICH, tokenizer, text)
    read = counts.read(tokenizer.encode(text), None, training=True)
    batch = Batch(read, np.array([100, 500]), 60, np.array([600, history])).part(slice(1, 2))
    expected = oracle.features(text, 600, RICH, tokenizer.symbols, begins=500 - history)
    assert_close(oracle.densified(counts, batch), expected.at(np.s_[501:561]))


def test_a_kept_index_serves_only_its_own_text():
    text = play(900)
    tokenizer = CharTokenizer(text)
    counts = built(RICH, tokenizer, text[:300])
    tokens = tokenizer.encode(text).copy()
    counts.index(tokens, range(900), Workspace())
    tokens[400:] = tokenizer.encode(changed := text[:399:-1])
    batch = Batch(counts.read(tokens, None, training=False), np.array([0]), 900)
    expected = oracle.features(text[:400] + changed, 300, RICH, tokenizer.symbols)
    assert_close(oracle.densified(counts, batch), expected.at(np.s_[1:]))


@pytest.mark.parametrize("length", [0, 3, 5000, 300_000])
@pytest.mark.parametrize("symbols", [2, 64])
def test_distinct_ngrams_are_estimated_within_a_few_percent(length, symbols):
    tokens = np.random.default_rng(0).integers(symbols, size=length).astype(np.uint16)
    codes = np.zeros(length + 1, np.int64)
    for size, found in enumerate(distinct_ngrams(tokens, 8, Workspace())):
        codes = codes[:-1] * symbols + tokens[size:]
        assert found == pytest.approx(len(np.unique(codes)), rel=0.03, abs=length / 2000)


def test_no_training_positions_prior_counted_that_position():
    text = prose(400)
    tokenizer = CharTokenizer(text + "#")
    options = TransformerOptions(prior=5)
    before = whole(built(options, tokenizer, text), tokenizer, text)
    for at in range(1, len(text)):
        changed = text[:at] + "#" + text[at + 1 :]
        after = whole(built(options, tokenizer, changed), tokenizer, changed)
        assert (after.prior[at - 1] == before.prior[at - 1]).all()
        assert (after.summary[at - 1] == before.summary[at - 1]).all()
        assert (after.prior[-1] != before.prior[-1]).any(), "later text does count it"


@pytest.mark.parametrize("options", [BASIC, RICH], ids=["basic", "rich"])
def test_a_span_is_read_as_in_the_whole_text(options):
    text = play(4000)
    tokenizer = CharTokenizer(text)
    counts = built(options, tokenizer, text[:3000])
    expected = whole(counts, tokenizer, text)
    for start in (0, 5, 1900, 2990, 3000, 3970):
        read = counts.read(tokenizer.encode(text), range(start, start + 30), training=False)
        is_trained_on = start + 30 <= 3000  # that part's index is kept
        assert is_trained_on or read.gaps.shape[1] <= counts.lookback + 31
        batch = Batch(read, np.array([start + 20, start]), 10)
        found = oracle.densified(counts, batch)
        for ours, theirs in zip(found, expected.at(batch.positions().ravel() - 1), strict=True):
            assert (ours == theirs).all()
        with pytest.raises(InputError, match="outside the part"):
            counts.features(Batch(read, np.array([start + 21]), 10))


@settings(max_examples=25)
@given(st.text("abc", min_size=1, max_size=60), st.text("bcd", min_size=1, max_size=60))
def test_a_second_text_is_counted_on_top_of_the_first(first, second):
    text = second + "d" + first
    options = TransformerOptions(prior=4)
    tokenizer = CharTokenizer("abcd")
    counts = built(options, tokenizer, first, second + "d")
    expected = oracle.features(text, len(second) + 1, options, tokenizer.symbols, earlier=[first])
    assert_close(whole(counts, tokenizer, text), expected.at(np.s_[1:]))


@pytest.mark.parametrize("shared", [np.s_[:], np.s_[:3000], np.s_[1234:1400]], ids=str)
def test_text_that_was_counted_before_is_not_counted_twice(shared):
    first = prose(4000)
    second = first[shared] + (prose(2000, seed=1) if shared.start else "")
    tokenizer = CharTokenizer(first + second)
    again = built(BASIC, tokenizer, first, second).tensors()
    for name, tensor in built(BASIC, tokenizer, second).tensors().items():
        assert np.array_equal(again[name], tensor), name


def test_training_on_a_text_that_was_not_counted_is_refused():
    text = prose(500)
    tokenizer = CharTokenizer(text)
    with pytest.raises(InputError, match="counted no text"):
        unbuilt(BASIC, tokenizer).read(tokenizer.encode(text), None, training=True)
    for other in (text[:400], text + text, text[::-1]):
        with pytest.raises(InputError, match="cannot be cross-fitted"):
            built(BASIC, tokenizer, text).read(tokenizer.encode(other), None, training=True)


def test_a_token_outside_the_vocabulary_never_reaches_a_kernel():
    counts = built(BASIC, CharTokenizer("ab"), "abba" * 9)
    tokens = np.array([0, 1, 7, 0, 1, 0, 1, 1], np.uint16)
    with pytest.raises(InputError, match="Token 7"):
        counts.read(tokens, range(5, 8), training=False)
    with pytest.raises(InputError, match="Token 7"):
        counts.build(tokens, Workspace())


def test_a_large_vocabulary_takes_no_table_of_positions_by_tokens():
    rng = np.random.default_rng(0)
    tokens = (rng.zipf(1.3, 20_000) % 60_000).astype(np.uint16)
    counts = Counts(7, 4096, BASIC.cache_spec, 60_000)
    counts.build(tokens, Workspace())
    assert sum(tensor.nbytes for tensor in counts.tensors().values()) < 150 * len(tokens)
    text = counts.read(tokens, None, training=True)
    sqrt_probs = counts.features(Batch(text, np.array([9000]), 16)).sqrt_probs
    np.testing.assert_allclose((sqrt_probs.astype(np.float64) ** 2).sum(axis=1), 1, rtol=1e-6)


def test_tables_are_cached_by_all_that_they_depend_on():
    class Remembering(Workspace):
        entries: dict = {}  # noqa: RUF012

        def cached(self, kind, inputs, build):
            key = kind, repr(inputs)
            if key not in self.entries:
                self.entries[key] = build()
            return self.entries[key]

    text = play(600)
    tokenizer = CharTokenizer(text)
    shorter = BASIC.model_copy(update={"prior": 2, "recent": 5})
    cases = [(BASIC, text), (shorter, text), (RICH, text), (BASIC, text[::-1]), (BASIC, text)]
    for options, training in cases:
        batches = []
        for workspace in (Remembering(), Workspace()):
            counts = built(options, tokenizer, training, workspace=workspace)
            read = counts.read(tokenizer.encode(training), None, training=True)
            batches.append(oracle.densified(counts, Batch(read, np.array([0]), 599)))
        assert_close(*batches)
    assert len(Remembering.entries) == 8


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("children", lambda a: a + 1),
        ("children", lambda a: np.where(np.arange(len(a)) == 5, 10**9, a)),
        ("children", lambda a: np.delete(a, 7)),
        ("children", lambda a: np.where((a > 1) & (a < a[-1]), 1, a)),
        ("symbols", lambda a: a + np.uint16(500)),
        ("counts", lambda a: -a),
        ("counts", lambda a: a[1:]),
        ("folds", lambda a: a << np.uint16(1)),
        ("folds", lambda a: a * np.uint16(0)),
        ("inside", lambda a: a[:-1]),
        ("inside", lambda a: -a),
        ("discounts", lambda a: 9 * a),
        ("discounts", lambda a: a[:, :2]),
        ("text_length", lambda a: -a),
        ("classes", lambda a: a[:-1]),
        ("letters", lambda a: a.astype(np.int64)),
    ],
)
def test_damaged_tables_are_refused(name, damage):
    text = play(600)
    tokenizer = CharTokenizer(text)
    tensors = dict(built(RICH, tokenizer, text).tensors())
    unbuilt(RICH, tokenizer).load(tensors)
    tensors[f"counts.tables.{name}"] = damage(tensors[f"counts.tables.{name}"])
    with pytest.raises(InputError):
        unbuilt(RICH, tokenizer).load(tensors)


def test_words_are_found_among_pieces_in_any_letter_case():
    pieces = [b" the", b" The", b" cat", b"s", b".", b" c", b"\xe4"]
    counts = Counts(1, 100, RICH.cache_spec, len(pieces))
    counts.set_token_bytes(pieces)
    tokens = np.array([0, 2, 3, 4, 6, 5, 2, 3, 5, 1, 2, 3], np.uint16)
    counts.build(tokens, Workspace())
    gaps = counts.read(tokens, None, training=False).gaps
    by_words = {
        c.size: gaps[row, -1] for row, c in enumerate(counts.contexts) if c.kind.name == "WORDS"
    }
    assert by_words[0b1] == 4, "cats"
    assert by_words[0b11] == 9, "the cats"
    assert by_words[0b111] == 0
    assert TokenTraits.of(pieces).letters[0] != TokenTraits.of(pieces).letters[2]
