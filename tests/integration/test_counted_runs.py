"""A transformer that reads counts, from a preset to its checkpoint and on from there."""

import shutil

import numpy as np
import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.counts import reader
from agpt_core.counts.recent import find_gaps
from agpt_core.evaluation.scoring import token_losses
from agpt_core.experiment.config import resolve
from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.experiment.pipeline import used_settings
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Preset, load_preset
from agpt_core.experiment.workspaces import RunWorkspace, Stopped
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.models.counted import CountedModel
from agpt_core.models.generation import generate
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.reports.comparisons import REACH_NOTE, score_tables
from agpt_core.text.corpus import load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from tests.support import prose, queue, run_here, weights

COUNTED = {"model.prior": 5, "model.recent": 500}
RICH = COUNTED | {"model.contexts": "rich"}
WORDS = {"model.contexts": "words", "train.sampled": 16}


def grams(folder):
    return len(read_checkpoint(folder / CHECKPOINT_FILE).tensors["counts.tables.counts"])


@pytest.mark.parametrize(("arm", "nll"), [("prior", 1.465), ("both", 1.337)])
def test_shakespeare_scores_as_an_independent_implementation_does(corpora, tmp_path, arm, nll):
    """That one is in PyTorch, with dense tables and other random draws."""
    preset = load_preset("counts")
    short = {"corpus.source": str(corpora / "tinyshakespeare.txt"), "train.steps": 150}
    settings = preset.settings | preset.arms[arm].settings | short
    assert run_here(settings, tmp_path).metrics.nll == pytest.approx(nll, abs=0.015)


@pytest.fixture(scope="module")
def on_shakespeare(corpora):
    """The corpus, and models half as wide as `fast`, with the prior alone and with `rich`."""
    options = CorpusOptions(source=str(corpora / "tinyshakespeare.txt"), validation=True)
    corpus = load_corpus(options)
    models = {}
    for name, keys in {"prior": {}, "rich": {"recent": 10**6, "contexts": "rich"}}.items():
        shape = TransformerOptions(d_model=32, n_layers=3, seq_len=64, prior=7, **keys)
        model = models[name] = Transformer(shape, corpus.tokenizer.size)
        model.set_token_bytes(corpus.tokenizer.pieces)
        model.build(corpus.train_tokens, Workspace())
        model.initialize(1, "scaled")
        recipe = TrainOptions(steps=300, batch_size=16, lr=0.01)
        Trainer(model, corpus.train_tokens, recipe, 1).run()
    return corpus, models


def assert_does_not_loop(model, corpus, seed):
    end = "".join(generate(model, corpus.tokenizer, tokens=4000, seed=seed))[-1000:]
    passages = [end[at : at + 20] for at in range(981)]
    assert len(set(passages)) >= 0.9 * len(passages), end


@pytest.mark.slow
def test_rich_does_not_loop(on_shakespeare):
    corpus, models = on_shakespeare
    for seed in range(6):
        assert_does_not_loop(models["rich"], corpus, seed)


@pytest.mark.slow
@pytest.mark.parametrize("length", [10, 60, 300, 3000])
def test_rich_is_no_worse_than_the_prior_alone_on_a_short_text(on_shakespeare, length):
    corpus, models = on_shakespeare
    starts = corpus.validation[: -length : 4 * max(length, 40)]
    pieces = [corpus.tokens[start : start + length + 1] for start in starts]
    scored = range(1, length + 1)
    prior, rich = (
        np.mean([token_losses(model, piece, scored, model.vocab_size) for piece in pieces])
        for model in models.values()
    )
    # A piece of 60 has next to nothing in its cache, and the two tie within their standard error.
    assert rich <= prior + (0.005 if length == 60 else 0)


@pytest.mark.slow
def test_the_word_model_does_not_loop(corpora):
    source = str(corpora / "tinyshakespeare.txt")
    corpus = load_corpus(CorpusOptions(source=source, tokenizer="bpe"))
    shape = TransformerOptions(d_model=32, n_layers=1, seq_len=64, contexts="words")
    model = Transformer(shape, corpus.tokenizer.size)
    model.build(corpus.train_tokens, Workspace())
    model.initialize(1, "scaled")
    recipe = TrainOptions(steps=300, batch_size=16, lr=0.01, sampled=256)
    Trainer(model, corpus.train_tokens, recipe, 1).run()
    for seed in range(3):
        assert_does_not_loop(model, corpus, seed)


@pytest.mark.parametrize("scoring", [{}, {"train.patience": 5}, {"eval.protocol": "validation"}])
def test_a_long_history_is_indexed_once_in_the_cache(tiny, scoring, tmp_path, monkeypatch):
    workspaces = []

    def noted(*arguments):
        workspaces.append(arguments[-1])
        return find_gaps(*arguments)

    monkeypatch.setattr(reader, "find_gaps", noted)
    settings = tiny | RICH | {"model.recent": 10**6} | scoring
    first = run_here(settings, tmp_path / "run")
    (tmp_path / "run" / CHECKPOINT_FILE).unlink()
    run_here(settings, tmp_path / "run")
    assert workspaces == [first], "the run's own workspace shows its progress"
    monkeypatch.setattr(CountedModel, "index", lambda *_: None)
    assert run_here(settings, tmp_path / "piecewise").metrics.nll == first.metrics.nll


@pytest.mark.parametrize("counts", [COUNTED, RICH, WORDS], ids=["basic", "rich", "words"])
def test_a_checkpoint_scores_and_writes_with_no_cache(tiny, corpus, tmp_path, counts):
    trained = run_here(tiny | counts, tmp_path / "a").metrics
    alone = shutil.move(tmp_path / "a" / CHECKPOINT_FILE, tmp_path / "alone.safetensors")
    shutil.rmtree(tmp_path / "a")
    scoring = {"corpus.source": str(corpus), "model.init": str(alone), "train.steps": 0}
    again = run_here(scoring, tmp_path / "b")
    assert (again.metrics.nll, again.metrics.reach) == (trained.nll, trained.reach)
    assert list(again.seconds) == ["compile", "corpus", "eval"]
    corpus.unlink()
    checkpoint = read_checkpoint(alone)
    assert len("".join(generate(checkpoint.model(), checkpoint.tokenizer(), tokens=50))) == 50


@pytest.mark.parametrize(
    "keys", [RICH, WORDS, {"train.sampled": 16}], ids=["rich", "words", "sampled"]
)
def test_a_stopped_run_resumes_to_the_same_bits_with_no_cache(tiny, keys, tmp_path, monkeypatch):
    settings = tiny | keys | {"train.batch_size": 32, "train.dropout": 0.1}
    unbroken = run_here(settings, tmp_path / "unbroken").metrics

    def stop_at_the_tenth_step(workspace, name, step, value):
        workspace.stop_wanted = step >= 10

    with monkeypatch.context() as patch:
        patch.setattr(RunWorkspace, "curve", stop_at_the_tenth_step)
        with pytest.raises(Stopped):
            run_here(settings, tmp_path / "broken")
    assert read_checkpoint(tmp_path / "broken" / CHECKPOINT_FILE).description.metrics["steps"] == 10
    shutil.rmtree(tmp_path / "broken" / "cache")
    assert run_here(settings, tmp_path / "broken", threads=2).metrics.nll == unbroken.nll
    assert weights(tmp_path / "broken") == weights(tmp_path / "unbroken")


@pytest.mark.parametrize("keys", [RICH, WORDS], ids=["rich", "words"])
def test_fine_tuning_counts_the_new_text_and_its_symbols_on_top_of_the_old(tiny, keys, tmp_path):
    run_here(tiny | keys, tmp_path / "first")
    other = tmp_path / "other.txt"
    other.write_text(prose(6000, seed=1).replace("e", "é"), encoding="utf-8")
    tuning = {
        "corpus.source": str(other),
        "model.init": str(tmp_path / "first" / CHECKPOINT_FILE),
        "train.steps": 10,
    }
    tuned = run_here(tuning, tmp_path / "tuned").metrics
    fresh = run_here(tiny | RICH | {"corpus.source": str(other)}, tmp_path / "fresh").metrics
    assert tuned.seen == "unseen"
    assert tuned.nll < 1.15 * fresh.nll
    first, alone, both = (grams(tmp_path / name) for name in ("first", "fresh", "tuned"))
    assert first < both < first + alone


def test_seeds_share_their_counts_and_a_comparison_names_the_reach(tiny, store):
    arms = {
        "plain": {},
        "counted": {"settings": COUNTED},
        "ngram": {"settings": {"model.kind": "ngram", "model.order": 5}},
    }
    runs = control.wait(store, queue(store, tiny, arms=arms, seeds=[1, 2]))
    counted = [run for run in runs if run.arm == "counted"]
    for kind in ("prior", "followers"):
        uses = [use for run in counted for use in run.cache.items() if use[0].startswith(kind)]
        assert len({name for name, _ in uses}) == 1
        assert sorted(hit for _, hit in uses) == [False, True]
    # The window's first position looks 500 back, at a place whose context is 10 tokens long.
    reaches = {"plain": 16, "counted": 15 + 500 + 10, "ngram": 4}
    assert {run.arm: run.metrics.reach for run in runs} == reaches
    (table,) = score_tables(compare(runs))
    assert "reach" in table["columns"]
    assert REACH_NOTE in table["note"]
    (alike,) = score_tables(compare(counted))
    assert REACH_NOTE not in alike["note"]


@pytest.mark.parametrize("text", [{"synth.method": "wrap"}, {"synth.method": "file"}], ids=str)
def test_a_prior_over_synthetic_text_is_refused(tiny, corpus, text):
    settings = tiny | COUNTED | text | {"synth.path": str(corpus)}
    with pytest.raises(InputError, match=r"cannot be cross-fitted.*many folds"):
        make_plan(Preset(name="test", settings=settings))


def test_a_prior_over_a_sampled_corpus_is_refused(tiny, tmp_path):
    run_here(tiny | {"synth.method": "wrap", "synth.tokens": 5000, "until": "sample"}, tmp_path)
    sampled = tiny | COUNTED | {"corpus.source": str(tmp_path / SAMPLE_FILE)}
    with pytest.raises(InputError, match=f"cannot be cross-fitted on {SAMPLE_FILE}"):
        run_here(sampled, tmp_path / "counted")


def test_recent_followers_alone_may_train_on_synthetic_text(tiny, tmp_path):
    walk = {"synth.method": "wrap", "synth.tokens": 5000, "synth.marker": True}
    plain = run_here(tiny | walk, tmp_path / "plain").metrics
    reading = run_here(tiny | walk | {"model.recent": 2000}, tmp_path / "reading").metrics
    assert reading.nll < plain.nll


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.sampled": 64, "train.engine": "torch"}, "does not work with the torch engine"),
        ({"train.sampled": 64, "model.kind": "trigram-mlp"}, "model.kind = trigram-mlp"),
        (WORDS | {"train.device": "cuda"}, "numba engine only"),
        (WORDS | {"model.prior": 0}, "needs a prior"),
        (WORDS | {"model.recent": 1_000_000}, "at most 100,000"),
    ],
)
def test_what_cannot_sample_or_read_words_is_refused_before_it_runs(settings, message):
    with pytest.raises(InputError, match=message):
        resolve(settings)


def test_words_bring_their_counts_and_sampling_unless_told_otherwise():
    def keys(settings):
        config = resolve(used_settings(resolve(settings)))
        return config.model.prior, config.model.recent, config.train.sampled

    assert keys({"model.contexts": "words"}) == (5, 2000, 256)
    assert keys({"model.contexts": "words", "model.recent": 0, "train.sampled": 0}) == (5, 0, 0)
    assert keys({}) == (0, 0, 0)


def test_a_large_vocabulary_is_led_to_sampling():
    def notes(**settings):
        preset = load_preset("fast")
        return " ".join(make_plan(preset, Overrides(settings)).notes)

    bpe = {"corpus.tokenizer": "bpe"}
    assert "train.sampled = 256" in notes(**bpe)
    assert notes() == notes(**bpe | {"train.sampled": 256}) == notes(**bpe | WORDS) == ""


def test_sampling_counts_only_the_flops_that_it_does(tiny, tmp_path):
    whole = run_here(tiny, tmp_path / "whole").metrics
    sampled = run_here(tiny | {"train.sampled": 8}, tmp_path / "sampled").metrics
    about = read_checkpoint(tmp_path / "whole" / CHECKPOINT_FILE).description
    saved = 6 * about.model["d_model"] * (about.vocab_size - 9) * whole.tokens_consumed
    assert whole.flops - sampled.flops == saved
