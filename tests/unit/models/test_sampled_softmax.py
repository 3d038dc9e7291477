"""The sampled softmax and the word model: their arithmetic, and the ways they could cheat.

`test_counted_transformer.py` puts the word model through the tests of every counted model too.
"""

import math
from functools import partial

import numpy as np
import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.counts import prior
from agpt_core.evaluation.scoring import token_losses
from agpt_core.models.gradient_check import check_gradients
from agpt_core.models.kinds import TransformerOptions, TrigramOptions
from agpt_core.models.transformer import Transformer
from agpt_core.models.trigram import TrigramMlp
from agpt_core.nn.batch import Batch
from agpt_core.nn.layers import Dropout
from agpt_core.nn.parameters import Parameter, Parameters
from agpt_core.nn.sampled import RowOptimizer, Sample, TokenSampler
from agpt_core.nn.tape import Tape
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from tests.support.oracles import counts as counts_oracle
from tests.support.oracles import twins
from tests.support.oracles import words as oracle

VOCABULARY = 90
SYMBOLS = [chr(0x4E00 + token) for token in range(VOCABULARY)]
CUT = 900
CONTEXT = 12
WIDTH = 36
MODELS = {
    "plain": {},
    "tied, no bias": {"tied": True, "bias": False},
    "basic counts": {"prior": 3, "recent": 50},
    "words": {"contexts": "words", "prior": 4, "recent": 300},
    "short cache": {"contexts": "words", "prior": 1, "recent": 5, "bias": False},
    "static": {"contexts": "words", "prior": 3, "recent": 0},
}
WORD_MODELS = ["words", "short cache", "static"]


def zipf_text(length):
    """Words with Zipf's frequencies, in phrases that recur."""
    rng = np.random.default_rng(0)
    weights = 1 / np.arange(1, VOCABULARY + 1)
    phrases = rng.choice(VOCABULARY, (length // 8, 3), p=weights / weights.sum())
    return phrases[rng.integers(len(phrases), size=length)].astype(np.uint16).ravel()[:length]


TOKENS = zipf_text(1500)
TEXT = "".join(SYMBOLS[token] for token in TOKENS)


def make(name, tokens=TOKENS[:CUT], vocab_size=VOCABULARY, **keys):
    sizes = {"d_model": WIDTH, "n_heads": 2, "n_layers": 1, "seq_len": CONTEXT}
    model = Transformer(TransformerOptions(**sizes | MODELS[name] | keys), vocab_size)
    model.build(tokens, Workspace())
    return model, twins.randomize(model)


def windows_of(model, starts=(0, 440, 895, 1400), length=CONTEXT):
    return Batch(model.read(TOKENS), np.array(starts), length)


def tape_with(dropout=0.0, dropout_seed=0):
    tape = Tape({})
    tape.dropout, tape.dropout_seed = dropout, dropout_seed
    return tape


def mask_of(layer, shape, **dropout):
    return Dropout(layer).apply(tape_with(**dropout), np.ones(shape, np.float32), "mask")


def shortlists(model, batch, **dropout):
    own = model.counts.describe(batch, None, tape_with(**dropout)).own
    return own.reshape(len(batch), batch.length, 16)


def twin_of(model, batch, **dropout):
    options = model.options
    if options.reads_words:
        dropped = mask_of("prior", (2, batch.positions().size), **dropout) == 0
        orders = np.select(dropped, [1, 2], options.prior)
        described = oracle.describe(TEXT, CUT, options, SYMBOLS, batch.positions(), orders)
        listed = shortlists(model, batch, **dropout)
        return partial(oracle.transformer, options=options, described=described, shortlists=listed)
    counts = None
    if options.prior:
        counts = counts_oracle.features(TEXT, CUT, options, SYMBOLS).at(batch.positions())
    return partial(twins.transformer, options=options, counts=counts)


def sampled_gradients(model, batch, size, **dropout):
    """The loss, the gradients laid out as the checkpoint's tensors, and the sample."""
    tables = model.prepare_sampling()
    sampler = TokenSampler(TOKENS[:CUT], VOCABULARY, size)
    sample = Sample(VOCABULARY)
    gradients = model.parameters.views(np.full_like(model.parameters.flat, np.nan))
    weight = 1 / (len(batch) * batch.length)
    for seed in (7, 2**31):  # the second pass is a replay, and must keep nothing of the first
        sampler.draw(sample, seed)
        loss = model.gradient(batch, gradients, weight, sample=sample, **dropout)
    for name in tables:
        by_slot = gradients[name].reshape(VOCABULARY, -1)
        by_token = np.zeros_like(by_slot)
        by_token[sample.slots.used] = by_slot[: sample.slots.count]
        gradients[name] = by_token if name == "embedding" else by_token.T
    return loss, gradients, (sample.shared, sampler.probs)


@pytest.mark.parametrize("name", WORD_MODELS)
def test_the_word_models_logits_and_gradients_match_the_twin(name):
    model, weights = make(name)
    batch = windows_of(model)
    twin = twin_of(model, batch)
    for last in (1, 5, CONTEXT):
        expected = twin(weights, batch.inputs())[:, -last:]
        np.testing.assert_allclose(model.batch_logits(batch, last), expected, atol=2e-3)
    twins.assert_gradients_match(model, weights, batch.windows(), twin, batch)


def test_a_window_longer_than_the_caches_segment_matches_the_twin():
    model, weights = make("words", seq_len=300, recent=40)
    batch = windows_of(model, [1000], 300)
    expected = twin_of(model, batch)(weights, batch.inputs())
    np.testing.assert_allclose(model.batch_logits(batch, 300), expected, atol=2e-3)


def test_the_word_model_passes_the_users_gradient_check():
    assert max(check_gradients(make("words")[0]).values()) < 0.05


@pytest.mark.parametrize("name", WORD_MODELS)
def test_the_shortlist_holds_the_best_candidates(name):
    model, _ = make(name)
    batch = windows_of(model, range(0, 1400, 150))
    scores = oracle.describe(TEXT, CUT, model.options, SYMBOLS, batch.positions()).scores
    listed = shortlists(model, batch)
    assert (np.diff(np.sort(listed)) > 0).all()
    # Ties among the commonest tokens give the oracle more candidates, which can only do better.
    found = np.take_along_axis(scores, listed, -1)
    best = -np.sort(-scores)[..., :16]
    assert (found > 0).all()
    assert np.isclose(found, best, rtol=1e-4).mean() > 0.95
    np.testing.assert_allclose(found[..., :4], best[..., :4], rtol=1e-4)


@pytest.mark.parametrize("indexed", [1, 40])
def test_precomputing_and_indexing_followers_change_no_bit(indexed, monkeypatch):
    """The twins' texts are too small for either."""
    weights = 1 / np.arange(1, 201)
    tokens = np.random.default_rng(0).choice(200, 30_000, p=weights / weights.sum())
    tokens = tokens.astype(np.uint16)
    monkeypatch.setattr(prior, "_MIN_PRECOMPUTED", 1)

    def described(wide, indexed):
        monkeypatch.setattr(prior, "_MIN_WIDE", wide)
        monkeypatch.setattr(prior, "_MIN_INDEXED", indexed)
        model, _ = make("words", tokens[:27_000], 200)
        batch = Batch(model.read(tokens), np.arange(0, 29_900, 299), CONTEXT)
        found = model.counts.describe(batch, np.arange(1, 200, 3, dtype=np.int32), Tape({}))
        features = found.features.reshape(len(found.own), 7, -1)[..., : 67 + 17]
        precomputed = np.count_nonzero(found.prior.lists.reshape(-1, 4, 4)[:, 2, 3] >= 0)
        return precomputed, found.own, features, found.summary, model.batch_logits(batch, CONTEXT)

    none, *expected = described(10**6, 10**6)
    some, *found = described(32, indexed)
    assert none == 0 < some
    for old, new in zip(expected, found, strict=True):
        np.testing.assert_array_equal(new, old)


@pytest.mark.parametrize("name", ["words", "static"])
@pytest.mark.parametrize("start", [400, 1200], ids=["training text", "held out"])
def test_no_token_has_a_say_in_its_own_shortlist_or_in_any_feature_before_it(name, start):
    """In the training text the counts are made again, from the changed text."""
    shared = np.arange(VOCABULARY, dtype=np.int32)

    def described(tokens):
        model, _ = make(name, tokens[:CUT])
        batch = Batch(model.read(tokens), np.array([start]), CONTEXT)
        found = model.counts.describe(batch, shared, Tape({}))
        features = found.features.reshape(CONTEXT, model.counts.feature_count, -1)
        return (
            found.own[:, :-1],
            features[..., : VOCABULARY + 16],
            found.input_weights,
            found.summary,
        )

    before = described(TOKENS)
    for row in (0, 5, CONTEXT - 2):
        garbled = TOKENS.copy()
        later = slice(start + row + 1, start + 40)  # within one fold
        garbled[later] = (garbled[later] + 1 + row) % VOCABULARY
        after = described(garbled)
        for old, new in zip(before, after, strict=True):
            assert (old[: row + 1] == new[: row + 1]).all()
        assert (before[1][row + 1] != after[1][row + 1]).any()


@pytest.mark.parametrize("name", MODELS)
def test_the_sampled_loss_and_its_gradients_match_the_twin(name):
    model, weights = make(name)
    batch = windows_of(model)
    windows = batch.windows()
    dropout = {"dropout": 0.3, "dropout_seed": 5}
    twin = twin_of(model, batch, **dropout)
    listed = shortlists(model, batch, **dropout) if name in WORD_MODELS else None
    loss, gradients, drawn = sampled_gradients(model, batch, 20, **dropout)

    def mask(layer):
        return mask_of(layer, (4 * CONTEXT, WIDTH), **dropout).reshape(4, CONTEXT, WIDTH)

    def sampled_twin(w, inputs):
        return oracle.sampled(twin(w, inputs, mask=mask), windows[:, 1:], *drawn, listed)

    twins.assert_gradients_are(gradients, loss, weights, windows, sampled_twin)


@pytest.mark.parametrize("name", MODELS)
def test_a_sample_of_the_whole_vocabulary_gives_the_exact_gradient(name):
    model, _ = make(name)
    batch = windows_of(model)
    exact = model.parameters.views(np.zeros_like(model.parameters.flat))
    model.gradient(batch, exact, 1 / (4 * CONTEXT))
    scored = model.batch_nll(batch, CONTEXT, VOCABULARY).mean()
    loss, gradients, _ = sampled_gradients(model, batch, 1000)
    assert loss == pytest.approx(scored, rel=1e-5)
    for parameter, gradient in gradients.items():
        np.testing.assert_allclose(gradient, exact[parameter], atol=2e-5, err_msg=parameter)


@pytest.mark.parametrize("size", [1, 20, 89])
def test_tokens_are_drawn_as_often_as_their_weights_assume(size):
    sampler = TokenSampler(TOKENS, VOCABULARY, size)
    sample = Sample(VOCABULARY)
    drawn = np.zeros(VOCABULARY)
    for seed in range(4000):
        sampler.draw(sample, seed)
        assert len(set(sample.shared.tolist())) == size
        drawn[sample.shared] += 1
    errors = np.sqrt(sampler.probs * (1 - sampler.probs) / 4000)
    assert (np.abs(drawn / 4000 - sampler.probs) <= 4 * errors).all()
    np.testing.assert_allclose(sample.log_probs, np.log(sampler.probs[sample.shared]), atol=1e-6)
    ratios = sampler.probs / (np.bincount(TOKENS, minlength=VOCABULARY) + 1) ** 0.75
    uncertain = ratios[sampler.probs < 1]
    np.testing.assert_allclose(uncertain, ratios.max())


def test_the_row_optimizer_matches_a_dense_twin():
    parameters = Parameters([Parameter("table", (30, 5), "embedding")])
    rng = np.random.default_rng(0)
    parameters.initialize(rng, "scaled")
    expected = parameters.weights["table"].astype(np.float64)
    optimizer = RowOptimizer(parameters, ["table"], 30)
    squares, steps_summed = np.zeros((30, 1)), 0
    sample = Sample(30)
    for step in range(1, 71):
        dense = np.zeros((30, 5))
        for _shard in range(2):
            sample.slots.clear()
            sample.slots.add(rng.integers(30, size=6, dtype=np.int32))
            by_slot = rng.normal(size=(30, 5)).astype(np.float32)
            optimizer.add(sample, {"table": by_slot})
            dense[sample.slots.used] += by_slot[: sample.slots.count]
        assert optimizer.squared_norm() == pytest.approx((dense**2).sum(), rel=1e-5)
        optimizer.step(step, lr=0.01, beta2=0.99, decay=0.3, clip_factor=0.5)
        squares += ((dense / 2) ** 2).mean(1, keepdims=True)
        steps_summed += 1
        expected -= 0.01 * dense / 2 / (np.sqrt(squares / steps_summed) + 1e-8)
        if step % 32 == 0:
            squares *= 0.99**32
            steps_summed *= 0.99**32
            expected *= (1 - 0.01 * 0.3) ** 32
    np.testing.assert_allclose(parameters.weights["table"], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["plain", "words", "static"])
def test_random_words_score_no_better_than_chance(name):
    """Nor does the sampled training loss, in which a shortlist that saw its target would show."""
    tokens = np.random.default_rng(0).integers(300, size=60_000, dtype=np.uint16)
    model, _ = make(name, tokens[:50_000], 300)
    model.initialize(0, "scaled")
    options = TrainOptions(steps=120, batch_size=16, lr=0.01, sampled=64)
    losses = Trainer(model, tokens[:50_000], options, seed=0).run()
    assert np.mean(losses[-30:]) > math.log(300) - 0.01
    held_out = token_losses(model, tokens, range(50_000, 60_000), 300).mean()
    assert math.log(300) - 0.002 < held_out < 1.05 * math.log(300)


@pytest.mark.parametrize("name", ["plain", "words"])
def test_sampled_training_learns_about_as_well_as_exact_training(name):
    tokens = zipf_text(8000)

    def loss(sampled):
        model, _ = make(name, tokens[:7000])
        model.initialize(0, "scaled")
        options = TrainOptions(steps=150, batch_size=16, lr=0.01, sampled=sampled)
        Trainer(model, tokens[:7000], options, seed=0).run()
        return token_losses(model, tokens, range(7000, 8000), VOCABULARY).mean()

    assert loss(30) < loss(0) + 0.05


@pytest.mark.parametrize("name", ["plain", "basic counts", "words"])
def test_threads_and_resuming_change_no_bit(name):
    """The weights decay at step 32, and an untied head is laid out anew for sampling."""
    options = TrainOptions(steps=35, batch_size=32, accumulate=2, dropout=0.1, sampled=20)

    def start(threads, model=None):
        return Trainer(model or make(name)[0], TOKENS[:CUT], options, seed=1, threads=threads)

    def outcome(trainer):
        trainer.run()
        loaded = Transformer(trainer.model.options, VOCABULARY)
        loaded.load(trainer.model.tensors())
        scored = TOKENS, range(CUT, len(TOKENS)), VOCABULARY
        losses = token_losses(trainer.model, *scored, threads=trainer.engine.threads)
        assert (losses == token_losses(loaded, *scored)).all()
        return loaded.parameters.flat.tobytes(), losses.tobytes()

    stopped = start(threads=2)
    while stopped.step < 3:
        stopped.advance()
    restored = Transformer(stopped.model.options, VOCABULARY)
    restored.load(stopped.model.tensors())
    resumed = start(3, restored)
    resumed.restore(stopped.state())
    assert outcome(start(1)) == outcome(resumed)


def test_another_kind_of_model_refuses_to_sample():
    model = TrigramMlp(TrigramOptions(seq_len=CONTEXT), VOCABULARY)
    with pytest.raises(InputError, match="no sampled softmax"):
        Trainer(model, TOKENS, TrainOptions(sampled=20), seed=0)
