import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.base.errors import InputError, RunError
from agpt_core.base.parallel import parallel_map
from agpt_core.evaluation.scoring import Probe, token_losses
from agpt_core.experiment.config import resolve
from agpt_core.models.base import LanguageModel
from agpt_core.models.kinds import ModelOptions, TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.nn.batch import Text
from agpt_core.runs import control
from agpt_core.training.options import RECIPES, TrainOptions
from agpt_core.training.trainer import Batches, Callback, Trainer
from tests.support import encode, losses, prose, queue

TOKENS, TOKENIZER = encode(prose(20_000))
HAS_BFLOAT16 = "agpt_core.training.numba_engine.HAS_BFLOAT16"


def trainer(threads=1, validate=None, **options):
    model = Transformer(TransformerOptions(d_model=24, n_layers=1, seq_len=64), TOKENIZER.size)
    model.parameters.initialize(np.random.default_rng(0), "scaled")
    settings = TrainOptions(**({"steps": 20, "batch_size": 13, "dropout": 0.1} | options))
    return Trainer(model, TOKENS, settings, 7, threads=threads, validate=validate)


@pytest.fixture(params=["float32", "mixed"])
def precision(request, monkeypatch):
    monkeypatch.setattr(HAS_BFLOAT16, True)  # a CPU without the instructions emulates them
    return request.param


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "adam"])
def test_any_thread_count_gives_the_same_bits(optimizer, precision):
    trainers = [trainer(threads, optimizer=optimizer, precision=precision) for threads in (1, 2, 5)]
    curves = [one.run() for one in trainers]
    assert len(trainers[0].engine.optimizer.gradients) == 4
    assert curves[0] == curves[1] == curves[2]
    assert len({one.model.parameters.flat.tobytes() for one in trainers}) == 1
    assert curves[0][-1] < curves[0][0] - 0.5


def test_a_restored_trainer_ends_on_the_same_bits(precision):
    whole, first, second = (trainer(precision=precision) for _ in range(3))
    begun = [first.advance()[0].loss for _ in range(8)]
    second.model.load(first.model.tensors())
    second.restore(first.state())
    assert begun + second.run() == whole.run()
    assert second.model.parameters.flat.tobytes() == whole.model.parameters.flat.tobytes()


@pytest.mark.parametrize("sampled", [0, 8])
def test_mixed_precision_follows_float32_and_scores_in_it(monkeypatch, sampled):
    monkeypatch.setattr(HAS_BFLOAT16, True)
    exact, mixed = trainer(sampled=sampled), trainer(sampled=sampled, precision="mixed")
    assert (exact.engine.precision, mixed.engine.precision) == ("float32", "bfloat16")
    expected, found = exact.run(), mixed.run()
    assert found[0] != expected[0]
    np.testing.assert_allclose(found, expected, rtol=3e-3)
    exact.model.load(mixed.model.tensors())
    scores = [token_losses(t.model, TOKENS, range(1, 300), TOKENIZER.size) for t in (exact, mixed)]
    np.testing.assert_array_equal(*scores)


def test_mixed_precision_is_float32_on_a_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr(HAS_BFLOAT16, False)
    mixed = trainer(precision="mixed")
    assert mixed.engine.precision == "float32"
    assert mixed.run() == trainer().run()


def test_early_stopping_keeps_the_best_epoch():
    scores, kept = iter([3.0, 2.0, 2.5, 2.1, 0.1]), []

    def validate():
        kept.append(stopping.model.parameters.flat.copy())
        return next(scores)

    stopping = trainer(validate=validate, epochs=9, patience=2)
    stopping.run()
    assert (stopping.step, stopping.early_stopping.best_step) == (
        4 * stopping.early_stopping.every,
        2 * stopping.early_stopping.every,
    )
    np.testing.assert_array_equal(stopping.model.parameters.flat, kept[1])


def test_a_non_finite_loss_is_an_error():
    with pytest.raises(RunError, match="non-finite at step"):
        trainer(lr=1e30).run()


def test_a_non_finite_loss_is_an_error_under_patience_too():
    def validate():
        return token_losses(diverging.model, TOKENS, range(1, 200), TOKENIZER.size).mean()

    diverging = trainer(validate=validate, lr=1e30, steps=10, patience=1)
    with pytest.raises(RunError, match="non-finite at step 1"):
        diverging.run()


@pytest.mark.parametrize("checked_at_once", [10**6, 10])
def test_a_token_outside_the_vocabulary_is_refused(monkeypatch, checked_at_once):
    monkeypatch.setattr("agpt_core.training.trainer._CHECKED_AT_ONCE", checked_at_once)
    model = trainer().model
    before = model.parameters.flat.copy()
    tokens = TOKENS.copy()
    tokens[20] = TOKENIZER.size
    with pytest.raises(InputError, match="outside the model's vocabulary"):
        Trainer(model, tokens, TrainOptions(order="sequential"), 0).advance()
    np.testing.assert_array_equal(model.parameters.flat, before)


@pytest.mark.parametrize("options", [{}, {"clip": 0, "optimizer": "adam"}, {"clip": 0}])
def test_a_step_reports_its_rate_and_its_gradients_norm(options):
    one = trainer(batch_size=1, dropout=0, warmup=0.5, **options)
    flat = np.zeros_like(one.model.parameters.flat)
    one.model.gradient(one.batches[0], one.model.parameters.views(flat), 1 / 64)
    (step,) = one.advance()
    assert (step.number, step.lr) == (1, 0.002)
    assert step.gradient_norm == pytest.approx(np.linalg.norm(flat), rel=1e-4)


def test_every_thread_count_shares_one_pool():
    program = """
import threading, time
from agpt_core.base.parallel import parallel_map
for count in [*range(2, 17), 3]:
    together = threading.Barrier(count)
    parallel_map(lambda _: together.wait(60), range(count), count)
deadline = time.monotonic() + 20
while threading.active_count() > 16 and time.monotonic() < deadline:
    time.sleep(0.01)
print(threading.active_count())
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) == 16


def test_threads_may_start_threads():
    def row(n):
        return parallel_map(lambda m: n * m, range(40), 2)

    assert parallel_map(row, range(40), 40) == np.outer(range(40), range(40)).tolist()


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("steps", [1, 2, 3, 100])
def test_the_rate_warms_up_peaks_and_falls(schedule, steps):
    rates = list(map(trainer(schedule=schedule, warmup=0.5, lr=1, steps=steps).lr, range(steps)))
    peak = rates.index(1)
    assert min(rates) > 0
    assert rates[:peak] == sorted(rates[:peak])
    assert all(a >= b for a, b in pairwise(rates[peak:]))


def test_wsd_is_stable_and_then_decays():
    rates = list(map(trainer(schedule="wsd", warmup=0.1, lr=1, steps=22).lr, range(22)))
    assert rates == pytest.approx([0.5, *[1] * 18, 0.75, 0.5, 0.25])
    config = resolve({"train.schedule": "wsd", "train.cooldown": 0.5, "train.warmup": 0})
    halves = Trainer(trainer().model, TOKENS, config.train, 0)
    assert (halves.lr(500), halves.lr(750)) == (0.02, 0.01)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_accumulated_batches_train_as_one_large_batch(optimizer):
    options = {"dropout": 0, "optimizer": optimizer, "steps": 6, "lr": 0.005}
    large = trainer(batch_size=18, **options)
    one, two = (trainer(threads, batch_size=6, accumulate=3, **options) for threads in (1, 2))
    curve = one.run()
    assert curve == two.run()
    assert curve == pytest.approx(large.run(), rel=1e-4)
    assert one.tokens_per_step == large.tokens_per_step


def test_callbacks_see_every_step_and_get_their_turn_on_an_engine_that_runs_ahead():
    class Recorder(Callback):
        every = 7

        def after_steps(self, trainer, steps):
            calls.append([step.number for step in steps])

    calls = []
    ahead = trainer()
    ahead.engine.steps_per_sync = 5
    ahead.callbacks.append(Recorder())
    assert ahead.run() == trainer().run()
    assert [call[-1] for call in calls] == [5, 7, 12, 14, 19, 20]
    assert [number for call in calls for number in call] == list(range(1, 21))


SGD_AND_HALVES = """
from agpt_core.base.options import Component
from agpt_core.nn.optimizers import Optimizer
from agpt_core.training.options import OPTIMIZERS, SCHEDULES, OptimizerKind

class Sgd(Optimizer):
    def step(self, step, lr, threads=1):
        self.parameters.flat -= lr * self.gradients.sum(0)
        return 123.0

OPTIMIZERS.register(OptimizerKind(name="sgd", summary="", code=Sgd))
SCHEDULES.register(Component(name="halves", summary="", code=lambda p: 1 if p < 0.5 else 0.5))
"""


def test_a_registered_optimizer_and_schedule_train_a_run(store, tiny, tmp_path):
    plugin = tmp_path / "parts.py"
    plugin.write_text(SGD_AND_HALVES, encoding="utf-8")
    keys = {"optimizer": "sgd", "schedule": "halves", "warmup": 0, "lr": 0.5, "steps": 4}
    settings = tiny | {f"train.{key}": value for key, value in keys.items()}
    with pytest.raises(InputError, match=r"Unknown train\.optimizer 'sgd'"):
        queue(store, settings)
    (run,) = control.wait(store, queue(store, settings, plugins=[str(plugin)]))
    curves = losses(store, run.id)
    assert curves["lr"] == [(1, 0.5), (2, 0.5), (3, 0.25), (4, 0.25)]
    assert {norm for _, norm in curves["gradient_norm"]} == {123}
    assert "train.beta2" not in run.config.settings
    with pytest.raises(InputError, match="optimizer 'sgd' runs on the numba engine only"):
        queue(store, settings | {"train.engine": "torch"}, plugins=[str(plugin)])


def test_a_score_is_of_the_weights_that_any_optimizer_left():
    one, fresh = trainer(steps=3), trainer().model
    optimizer = one.engine.optimizer

    def sgd(step, lr, threads):
        optimizer.parameters.flat -= 10 * lr * optimizer.gradients.sum(0)
        return 1.0

    def scores(model):
        return token_losses(model, TOKENS, range(1, 2000), TOKENIZER.size).tolist()

    optimizer.step = sgd
    before = scores(one.model)
    one.run()
    fresh.load(one.model.tensors())
    assert scores(one.model) == scores(fresh) != before


def test_released_recipes_never_change():
    values = TrainOptions(**RECIPES["modern"]).model_dump(include=set(RECIPES["published"]))
    assert list(values.values()) == [
        1000,
        8,
        0.02,
        "muon",
        0.99,
        "linear",
        0.02,
        1,
        0.1,
        0,
        "random",
        "scaled",
    ]
    assert list(RECIPES["published"].values()) == [
        10_000,
        1,
        3e-4,
        "adam",
        0.999,
        "constant",
        0,
        0,
        0,
        0,
        "sequential",
        "published",
    ]


def starts(count, size=1, length=10, tokens=105, **options):
    batches = Batches(Text(np.arange(tokens, dtype=np.uint16)), length, size, 0, **options)
    return np.concatenate([batches[step].windows()[:, 0] for step in range(count)]).tolist()


def test_windows_in_order_wrap_to_the_start():
    assert starts(4, size=3, shuffled=False, aligned=False) == [*range(0, 100, 10), 0, 10]


def test_shuffled_windows_cover_the_text_once_an_epoch():
    drawn = starts(180, shuffled=True, aligned=False)
    assert np.diff(sorted(drawn[:9])).tolist() == [10] * 8
    assert drawn[:9] != sorted(drawn[:9])
    assert len({start % 10 for start in drawn}) > 5
    assert set(starts(50, shuffled=True, aligned=True)) == set(range(0, 100, 10))


def test_a_text_one_token_longer_than_the_context_trains():
    assert starts(3, size=2, tokens=11, shuffled=True, aligned=False) == [0] * 6


class Spy(LanguageModel):
    """Its loss tells which token was scored, and from how much context."""

    batch_logits = tensors = load = None

    def batch_nll(self, batch, last, symbols):
        windows = batch.windows()
        assert windows.shape[1] <= self.context + 1
        assert (np.diff(windows) == 1).all()
        return windows[:, -last:] * 1000.0 + np.arange(windows.shape[1])[-last:]


@given(st.integers(1, 700), st.integers(1, 900), st.integers(1, 900), st.sampled_from([None, 1]))
def test_every_token_is_scored_once_with_enough_context(context, start, count, stride):
    tokens, scored = np.arange(start + count + 3, dtype=np.uint16), range(start, start + count)
    losses = token_losses(
        Spy(ModelOptions(seq_len=context), 1), tokens, scored, 1, stride=stride, threads=2
    )
    assert (losses // 1000).tolist() == list(scored)
    assert (losses % 1000 >= np.minimum(scored, context if stride else context // 2 + 1)).all()


class FarReader(LanguageModel):
    """It predicts the token that stood 50 places back, which no window of its holds."""

    logits = tensors = load = None
    reach = 50

    def batch_logits(self, batch, last):
        far = batch.text.tokens[np.maximum(batch.positions()[:, -last:] - 50, 0)]
        return np.eye(self.vocab_size, dtype=np.float32)[far]

    def batch_nll(self, batch, last, symbols):
        return 1.0 * (self.batch_logits(batch, last).argmax(-1) != batch.windows()[:, -last:])


def test_scoring_probes_and_decoding_let_a_model_read_beyond_its_window():
    model = FarReader(ModelOptions(seq_len=8), 50)
    tokens = (np.arange(1000) % 50).astype(np.uint16)
    assert not token_losses(model, tokens, range(50, 997), 50).any()
    assert Probe(tokens, range(100, 1000), 8, 200).loss(model, 50) == 0
    decoder = model.decoder()
    decoder.feed(tokens[:70])
    assert decoder.feed(tokens[70:71]).argmax() == tokens[71]


def test_only_training_batches_say_that_their_positions_are_trained_on():
    one = trainer()
    assert one.batches[0].text.trained == len(TOKENS)
    assert one.model.read(TOKENS).trained == 0
