"""A transformer that reads counts: its arithmetic, and every way in which it could cheat."""

import math
from functools import partial

import numpy as np
import pytest

from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.scoring import token_losses
from agpt_core.models.kinds import NgramOptions, TransformerOptions
from agpt_core.models.ngram import Ngram
from agpt_core.models.transformer import Transformer
from agpt_core.nn.batch import Batch
from agpt_core.nn.layers import Dropout
from agpt_core.text.tokenizers import CharTokenizer
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from tests.support import prose
from tests.support.oracles import counts as oracle
from tests.support.oracles import twins
from tests.support.texts import play

TEXT = play(2600)
TOKENIZER = CharTokenizer(TEXT)
TOKENS = TOKENIZER.encode(TEXT)
CUT = 1500
CONTEXT = 12
READERS = {
    "prior": {"prior": 5},
    "recent": {"recent": 200},
    "both": {"prior": 3, "recent": 200},
    "rich": {"prior": 3, "recent": 300, "contexts": "rich"},
    "words": {"prior": 4, "recent": 150, "contexts": "words"},
    "static words": {"prior": 4, "recent": 0, "contexts": "words"},
}
every_reader = pytest.mark.parametrize("reader", READERS)


def make(reader, tokens=TOKENS[:CUT], tokenizer=TOKENIZER, **keys):
    sizes = {"d_model": 18, "n_heads": 2, "n_layers": 2, "seq_len": CONTEXT}
    model = Transformer(TransformerOptions(**sizes | READERS[reader] | keys), tokenizer.size)
    model.set_token_bytes(tokenizer.pieces)
    model.build(tokens, Workspace())
    return model, twins.randomize(model)


def predictions(model, tokens, start, length=CONTEXT):
    batch = Batch(model.read(tokens), np.array([start]), length)
    return model.batch_logits(batch, length)[0].copy()


@pytest.mark.parametrize("reader", ["prior", "recent", "both", "rich"])
def test_logits_and_gradients_match_the_twin(reader):
    model, weights = make(reader, TOKENS[:500], tied=reader == "both")
    batch = Batch(model.read(TOKENS[:600]), np.array([0, 245, 495, 587]), CONTEXT)
    counts = oracle.features(TEXT[:600], 500, model.options, TOKENIZER.symbols)
    twin = partial(twins.transformer, options=model.options, counts=counts.at(batch.positions()))
    twins.assert_gradients_match(model, weights, batch.windows(), twin, batch)
    for last in (1, 5, CONTEXT):
        expected = twin(weights, batch.inputs())[:, -last:]
        np.testing.assert_allclose(model.batch_logits(batch, last), expected, atol=1e-3)

    def mask(name):
        tape = model.tape()
        tape.dropout = 0.3
        tape.dropout_seed = 5
        ones = np.ones((4 * CONTEXT, 18), np.float32)
        return Dropout(name).apply(tape, ones, "mask").reshape(4, CONTEXT, 18).copy()

    dropped = partial(twin, mask=mask)
    twins.assert_gradients_match(
        model, weights, batch.windows(), dropped, batch, dropout=0.3, dropout_seed=5
    )


def test_an_untrained_model_with_a_prior_is_close_to_kneser_ney():
    model, _ = make("prior")
    model.initialize(0, "scaled")
    model.parameters.weights["head.weight"][:] = 0
    ngram = Ngram(NgramOptions(order=5), TOKENIZER.size)
    ngram.fit(TOKENS[:CUT], Workspace())
    scored = TOKENS, range(CUT, len(TOKENS)), TOKENIZER.size
    np.testing.assert_allclose(
        token_losses(model, *scored), token_losses(ngram, *scored), atol=1e-5
    )


@every_reader
def test_changing_a_token_or_any_after_it_changes_no_prediction_of_it(reader):
    model, _ = make(reader)
    rng = np.random.default_rng(0)
    for start in (CUT - 3, 2000):
        before = predictions(model, TOKENS, start)
        for row in range(2, CONTEXT - 1):
            target = start + row + 1
            garbled = TOKENS.copy()
            shifts = rng.integers(1, TOKENIZER.size, len(TOKENS) - target)
            garbled[target:] = (garbled[target:] + shifts) % TOKENIZER.size
            after = predictions(model, garbled, start)
            assert (after[: row + 1] == before[: row + 1]).all()
            assert (after[row + 1] != before[row + 1]).any()


@every_reader
def test_nothing_beyond_its_reach_changes_a_prediction(reader):
    model, _ = make(reader)
    text = np.concatenate((TOKENS[::-1], TOKENS))
    start = len(text) - CONTEXT
    first_read = len(text) - model.reach
    before = predictions(model, text, start)
    assert (predictions(model, text[first_read:], start - first_read) == before).all()


@pytest.mark.parametrize("reader", ["prior", "recent"])
def test_the_token_at_its_reach_changes_a_prediction(reader):
    tokenizer = CharTokenizer("ab")
    text = np.zeros(400, np.uint16)
    keys = {"recent": 3} if reader == "recent" else {}
    model, _ = make(reader, text[:50], tokenizer, **keys)
    before = predictions(model, text, len(text) - CONTEXT)[-1]
    text[-model.reach] = 1
    assert (predictions(model, text, len(text) - CONTEXT)[-1] != before).any()


@every_reader
def test_every_distribution_sums_to_one(reader):
    """Each symbol is scored as the text's last, so a model that peeked would sum to more."""
    model, _ = make(reader)
    for at in (1, 7, CUT, 2345):
        total = 0
        for symbol in range(TOKENIZER.size):
            text = np.append(TOKENS[:at], np.uint16(symbol))
            total += math.exp(-token_losses(model, text, range(at, at + 1), TOKENIZER.size)[0])
        assert total == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("reader", ["both", "rich"])
def test_random_symbols_score_no_better_than_chance(reader):
    """Not in training either, where a prior that had counted its own target would score near 0."""
    tokenizer = CharTokenizer("abcdEF \n")
    tokens = np.random.default_rng(0).integers(8, size=40_000, dtype=np.uint16)
    model, _ = make(reader, tokens[:30_000], tokenizer, prior=7, recent=4096)
    model.initialize(0, "scaled")
    options = TrainOptions(steps=100, batch_size=16, lr=0.01)
    losses = Trainer(model, tokens[:30_000], options, seed=0).run()
    assert np.mean(losses[-30:]) > math.log(8) - 0.005
    for scored in (range(10_000, 20_000), range(30_000, 40_000)):
        assert (
            math.log(8) - 0.002 < token_losses(model, tokens, scored, 8).mean() < 1.1 * math.log(8)
        )


@every_reader
@pytest.mark.parametrize("prompt", [1, 5, 1700])
def test_generation_uses_the_probabilities_that_scoring_does(reader, prompt):
    model, _ = make(reader)
    text = TOKENS[100:]
    decoder = model.decoder()
    fed = 0
    for stop in range(prompt, prompt + (300 if prompt == 1 else 20)):
        log_probs = twins.log_softmax(decoder.feed(text[fed:stop]).astype(np.float64))
        fed = stop
        read = model.read(text, range(stop - decoder.length, stop + 1))
        batch = Batch(read, np.array([stop - decoder.length]), decoder.length)
        loss = model.batch_nll(batch, 1, TOKENIZER.size)[0, 0]
        assert -log_probs[text[stop]] == pytest.approx(loss, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize("reader", ["both", "rich", "words"])
def test_threads_and_resuming_change_no_bit(reader):
    text = prose(8000)
    tokenizer = CharTokenizer(text)
    tokens = tokenizer.encode(text)
    options = TrainOptions(steps=8, batch_size=64, dropout=0.1)

    def start(threads):
        model, _ = make(reader, tokens[:7000], tokenizer)
        return Trainer(model, tokens[:7000], options, seed=1, threads=threads)

    def outcome(trainer, threads):
        trainer.run()
        scored = tokens, range(7000, 8000), tokenizer.size
        losses = token_losses(trainer.model, *scored, threads=threads)
        return trainer.model.parameters.flat.tobytes(), losses.tobytes()

    stopped = start(threads=2)
    while stopped.step < 3:
        stopped.advance()
    restored = Transformer(stopped.model.options, tokenizer.size)
    restored.load(stopped.model.tensors())
    resumed = Trainer(restored, tokens[:7000], options, seed=1, threads=3)
    resumed.restore(stopped.state())
    assert outcome(start(1), 1) == outcome(start(2), 2) == outcome(resumed, 3)
