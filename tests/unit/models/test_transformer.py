import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.scoring import token_losses
from agpt_core.models.generation import generate
from agpt_core.models.kinds import TransformerOptions, TrigramOptions
from agpt_core.models.transformer import Transformer
from agpt_core.models.trigram import TrigramMlp
from agpt_core.nn.layers import Dropout
from agpt_core.text.tokenizers import MARKER, CharTokenizer
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from tests.support import encode, prose, random_windows
from tests.support.oracles import twins
from tests.support.scoring import logits_of, nll_of

SWITCHES = [
    {},
    {"norm": "rms"},
    {"mlp": "relu2"},
    {"mlp": "gelu", "mlp_ratio": 0.6},
    {"mlp": "swiglu", "mlp_ratio": 2.7},
    {"bias": False},
    {"tied": True},
    {"norm": "rms", "mlp": "swiglu", "mlp_ratio": 1, "bias": False, "tied": True},
]


def make(width=12, heads=2, layers=2, length=20, vocab=11, **switches):
    sizes = {"d_model": width, "n_heads": heads, "n_layers": layers, "seq_len": length}
    model = Transformer(TransformerOptions(**sizes, **switches), vocab)
    return model, twins.randomize(model)


def test_the_published_shape_has_its_parameter_count():
    assert Transformer(TransformerOptions(), 65).parameters.count == 108_481


@pytest.mark.parametrize(
    ("width", "heads", "layers", "batch", "length", "vocab"),
    [
        (32, 2, 2, 2, 32, 16),
        (15, 3, 2, 3, 19, 7),
        (37, 1, 1, 1, 41, 131),
        (6, 6, 1, 2, 1, 2),
        (22, 2, 3, 1, 5, 65),
    ],
)
def test_gradients_match_the_twin(width, heads, layers, batch, length, vocab):
    model, weights = make(width, heads, layers, length, vocab)
    twin = partial(twins.transformer, options=model.options)
    twins.assert_gradients_match(model, weights, random_windows(batch, length + 1, vocab), twin)


@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_each_switch_has_the_twins_gradients(switches):
    model, weights = make(width=22, **switches)
    twin = partial(twins.transformer, options=model.options)
    twins.assert_gradients_match(model, weights, random_windows(2, 21, 11), twin)
    matrices = [p for p in model.parameters.declared if p.role not in ("gain", "bias")]
    assert model.options.weight_count(11) == sum(np.prod(p.shape) for p in matrices)
    assert any(name.endswith("bias") for name in weights) == model.options.bias


@pytest.mark.parametrize("switches", [SWITCHES[0], SWITCHES[-1]], ids=str)
def test_gradients_match_the_twin_under_dropout(switches):
    model, weights = make(**switches)

    def mask(name):
        tape = model.tape()
        tape.dropout, tape.dropout_seed = 0.3, 5
        return (
            Dropout(name)
            .apply(tape, np.ones((40, 12), np.float32), "mask")
            .reshape(2, 20, 12)
            .copy()
        )

    twin = partial(twins.transformer, options=model.options, mask=mask)
    twins.assert_gradients_match(
        model, weights, random_windows(2, 21, 11), twin, dropout=0.3, dropout_seed=5
    )


def test_trigram_gradients_match_the_twin():
    model = TrigramMlp(TrigramOptions(d_model=7, hidden=13, seq_len=9), 11)
    twins.assert_gradients_match(
        model, twins.randomize(model), random_windows(3, 10, 11), twins.trigram
    )


@pytest.mark.parametrize("last", [1, 7, 20])
@pytest.mark.parametrize("switches", SWITCHES, ids=str)
def test_scoring_only_the_last_positions_changes_nothing(switches, last):
    model, weights = make(**switches)
    windows = random_windows(3, 20, 11)
    expected = twins.transformer(weights, windows, model.options)[:, -last:]
    np.testing.assert_allclose(logits_of(model, windows, last), expected, atol=3e-4)
    whole_pass = model.forward(model.tape(), windows, last)
    np.testing.assert_allclose(whole_pass, expected.reshape(-1, 11), atol=3e-4)


def test_no_position_sees_the_future():
    model, _ = make()
    windows = random_windows(1, 20, 11)
    before = logits_of(model, windows, 20).copy()
    windows[0, 13:] = (windows[0, 13:] + 1) % 11
    after = logits_of(model, windows, 20)
    assert (before[0, :13] == after[0, :13]).all()
    assert (before[0, 13] != after[0, 13]).any()


@pytest.mark.parametrize("switches", [SWITCHES[0], SWITCHES[-1]], ids=str)
def test_kept_keys_and_values_give_the_same_logits(switches):
    model, weights = make(**switches)
    tokens, decoder = random_windows(1, 70, 11)[0], model.decoder()
    for start, stop in [(0, 5), *((at, at + 1) for at in range(5, 45)), (45, 70)]:
        logits = decoder.feed(tokens[start:stop])
        assert min(stop, 11) <= decoder.length <= 20
        window = tokens[None, stop - decoder.length : stop]
        np.testing.assert_allclose(
            logits, twins.transformer(weights, window, model.options)[0, -1], atol=1e-4
        )


def test_memory_grows_linearly_with_context():
    def peak(length):
        model, _ = make(length=length)
        gradients = model.parameters.views(model.parameters.flat.copy())
        tracemalloc.start()
        model.gradient(twins.batch_of(random_windows(1, length + 1, 11)), gradients, 1.0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(2048) < 4.5 * peak(512)


def test_generation_follows_temperature_seed_and_top_k():
    (model, weights), tokenizer = make(), CharTokenizer("abcdefghijk")

    def text(**options):
        return "".join(generate(model, tokenizer, "abc", 12, **options))

    greedy = "abc"
    for _ in range(12):
        greedy += tokenizer.decode(
            [
                twins.transformer(weights, tokenizer.encode(greedy)[None], model.options)[
                    0, -1
                ].argmax()
            ]
        )
    assert text(temperature=0) == text(top_k=1, temperature=5) == greedy[3:]
    assert text(seed=1, temperature=3) == text(seed=1, temperature=3) != text(seed=2, temperature=3)
    with pytest.raises(InputError, match="'é'"):
        generate(model, tokenizer, "abé")
    with pytest.raises(InputError, match="top-k of -1"):
        generate(model, tokenizer, top_k=-1)


@pytest.mark.parametrize("top_k", [None, 3, 50])
def test_generation_draws_numpys_gumbel_noise_and_top_k_keeps_the_first_of_a_tie(top_k):
    logits, letters = np.float32([1, 2, 1, 0, 1, 1]), "abcdef"
    model = SimpleNamespace(decoder=lambda: SimpleNamespace(feed=lambda _: logits))
    allowed = np.where(np.arange(6) < (top_k or 6), logits, -np.inf)
    noise = np.random.default_rng(7).gumbel(size=(300, 6))
    expected = [letters[token] for token in (allowed + 2 * noise).argmax(1)]
    drawn = generate(model, CharTokenizer(letters), "a", 300, temperature=2, top_k=top_k, seed=7)
    assert list(drawn) == expected


def test_the_marker_takes_no_probability_from_real_text():
    model, _ = make(vocab=4)
    windows = np.array([[0, 1, 2, last] for last in range(3)], np.uint16)
    before = nll_of(model, windows, 1, 3)
    model.parameters.weights["head.bias"][0, 3] += 20
    np.testing.assert_array_equal(nll_of(model, windows, 1, 3), before)
    assert np.exp(-before).sum() == pytest.approx(1)
    assert MARKER not in "".join(generate(model, CharTokenizer("abc"), "a", 50))


def test_windows_that_would_give_a_wrong_loss_are_refused():
    model, _ = make(length=20)
    assert nll_of(model, random_windows(1, 21, 11), 20, 11).shape == (1, 20)
    with pytest.raises(InputError, match="longer than the context of 20"):
        nll_of(model, random_windows(1, 22, 11), 1, 11)
    with pytest.raises(InputError, match="longer than the context of 20"):
        logits_of(model, random_windows(1, 21, 11), 1)
    with pytest.raises(InputError, match="no last 6"):
        logits_of(model, random_windows(1, 5, 11), 6)
    with pytest.raises(InputError, match="Token 11 lies outside"):
        nll_of(model, np.array([[0, 11]], np.uint16), 1, 11)


class NeverReplayed(Transformer):
    pass


@pytest.mark.parametrize("dropout", [0, 0.2])
@pytest.mark.parametrize("switches", [*SWITCHES, {"prior": 3, "recent": 200}], ids=str)
def test_a_replayed_step_has_the_bits_of_the_step_itself(switches, dropout):
    tokens, tokenizer = encode(prose(5000))
    options = TransformerOptions(d_model=12, seq_len=64, **switches)
    recipe = TrainOptions(steps=6, batch_size=7, dropout=dropout)  # in two unequal shards
    results = []
    for model in (Transformer(options, tokenizer.size), NeverReplayed(options, tokenizer.size)):
        model.build(tokens, Workspace())
        model.initialize(0, "scaled")
        trainer = Trainer(model, tokens, recipe, 0)
        steps = []
        for windows in (1, 1, 2, 9, 1, 1):  # scoring shares the buffers, and outgrows them
            steps += trainer.advance()
            token_losses(model, tokens, range(100, 100 + 32 * windows), tokenizer.size)
        results.append((model.is_replayable, steps, model.parameters.flat.tobytes()))
    replayed, plain = results
    assert (replayed[0], plain[0]) == (True, False)
    assert replayed[1:] == plain[1:]


@pytest.mark.parametrize(("width", "heads"), [(32, 2), (15, 3), (37, 1)])
def test_no_bit_of_a_sentences_loss_depends_on_the_rest_of_its_prefix_tree(width, heads):
    model, _ = make(width, heads, length=40)
    rng = np.random.default_rng(0)
    windows = rng.choice(np.uint16([0, 3, 9]), (60, 41), p=[0.9, 0.05, 0.05])
    windows = windows[np.lexsort(windows.T[::-1])]
    lengths = rng.integers(2, 41, len(windows))
    together = model.sentence_nll(windows, lengths, 10)
    for window, length, loss in zip(windows, lengths, together, strict=True):
        own = window[: length + 1]
        assert loss == model.sentence_nll(own[None], np.array([length]), 10)[0]
        assert loss == pytest.approx(token_losses(model, own, range(1, len(own)), 10).sum(), 1e-6)
