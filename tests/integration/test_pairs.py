"""Minimal pairs: each sentence is scored alone, and arms are compared on what all can read."""

import json
import random

import numpy as np
import pytest
from scipy import special, stats

import agpt_core
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.evaluators import Score
from agpt_core.evaluation.evaluators.pairs import sentence_losses
from agpt_core.evaluation.items import Items
from agpt_core.evaluation.scoring import token_losses
from agpt_core.experiment.inputs import read_sources
from agpt_core.experiment.pipeline import restore_config
from agpt_core.experiment.plan import Overrides
from agpt_core.experiment.presets import Arm, Preset
from agpt_core.experiment.search import SearchOverrides, plan_search
from agpt_core.runs.comparison import compare
from agpt_core.runs.queue.cluster.messages import input_specs, pack, unpack
from agpt_core.runs.reports.bundles import import_bundle
from agpt_core.runs.reports.export import export_runs
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.rescoring import add_score
from agpt_core.runs.store import Store
from tests.support import agpt, agpt_json, prose, queue, run_here
from tests.support.in_process import start_no_process, work
from tests.support.made_up import add_experiment

METRIC = "pairs_accuracy"
MODELS = {
    "plain": {"model.n_layers": 2},
    "bpe": {"corpus.tokenizer": "bpe", "corpus.vocab_size": 400, "model.seq_len": 8},
    "counted": {"model.prior": 5, "model.recent": 256},
    "prior": {"model.prior": 4, "corpus.tokenizer": "byte"},
    "rich": {"model.prior": 3, "model.recent": 256, "model.contexts": "rich"},
    "words": {"corpus.tokenizer": "word", "model.contexts": "words"},
    "word prior": {"corpus.tokenizer": "word", "model.contexts": "words", "model.recent": 0},
    "ngram": {"model.kind": "ngram"},
    "laplace": {"model.kind": "ngram", "model.smoothing": "laplace", "model.order": 3},
    "trigram": {"model.kind": "trigram-mlp"},
    "graph": {"model.kind": "graph-attention", "model.attention": "mixed"},
    "torch": {"train.engine": "torch", "model.prior": 3, "model.recent": 64},
}


def some_sentences():
    """With shared beginnings, repeats, one inside another, and some longer than a context."""
    rng = random.Random(0)
    lines = [line.split() for line in prose(20_000).splitlines()[:12]]
    cut = (rng.choice(lines)[: rng.randint(1, 8)] for _ in range(120))
    return [" ".join(words + rng.choice(lines)[1 : rng.randint(1, 2)]) for words in cut]


def alone(trained, sentence):
    tokenizer = trained.tokenizer
    tokens = np.concatenate((tokenizer.opening(), tokenizer.encode(sentence)))
    if len(tokens) > trained.model.context + 1:
        return token_losses(trained.model, tokens, range(1, len(tokens)), tokenizer.size).sum()
    decoder = trained.model.decoder()
    steps = zip(tokens[:-1, None], tokens[1:], strict=True)
    return -sum(special.log_softmax(np.float64(decoder.feed(a)))[b] for a, b in steps)


def trained_model(settings, folder):
    run_here(settings, folder)
    return agpt_core.load(folder / "model.safetensors")


@pytest.mark.parametrize("kind", MODELS)
def test_no_sentences_score_depends_on_anothers(tiny, tmp_path, kind):
    if kind == "torch":
        pytest.importorskip("torch")
    if "model.kind" in MODELS[kind]:
        tiny = {"corpus.source": tiny["corpus.source"]} | (
            {} if MODELS[kind]["model.kind"] == "ngram" else {"train.steps": 5}
        )
    trained = trained_model(tiny | {"model.seq_len": 24} | MODELS[kind], tmp_path)
    sentences = some_sentences()
    together = sentence_losses(trained.model, trained.tokenizer, sentences, threads=2)
    expected = {sentence: alone(trained, sentence) for sentence in set(sentences)}
    np.testing.assert_allclose(together, [expected[one] for one in sentences], rtol=2e-5)


def write_pairs(folder, paradigms):
    folder.mkdir(exist_ok=True)
    for name, pairs in paradigms.items():
        lines = "".join(f"{bad}\n{good}\n" for good, bad in pairs)
        (folder / f"{name}.txt").write_text(lines, encoding="utf-8")
    return folder


def test_ties_count_a_half_unreadable_pairs_are_left_out_and_paradigms_weigh_the_same(tmp_path):
    (tmp_path / "text.txt").write_text("a a a b c a a b a\n" * 200)
    settings = {"corpus.source": str(tmp_path / "text.txt"), "corpus.tokenizer": "word"}
    settings |= {"model.kind": "ngram", "model.order": 1, "eval.repeats": "score"}
    paradigms = {
        "one": [("a", "b"), ("a", "c"), ("c", "a"), ("a b c", "c b a"), ("a", "zebra")],
        "three": [("zebra", "a")],
        "two": [("b", "a")],
    }
    pairs = write_pairs(tmp_path / "mine", paradigms)
    metrics = run_here(settings | {"eval.pairs": str(pairs)}, tmp_path / "run").metrics
    assert metrics[METRIC] == (2.5 / 4 + 0) / 2
    assert metrics.scores[METRIC]["means"] == {"one": 2.5 / 4, "two": 0}
    assert metrics.scores[METRIC]["left_out"] == 2
    with pytest.raises(InputError, match="Every pair of three has a character or word"):
        run_here(settings | {"eval.pairs": str(pairs / "three.txt")}, tmp_path / "none")


def given(store, run, values, source="mine"):
    items = Items(source, {"one": 100, "two": len(values) - 100}, values)
    score = Score(METRIC, items, higher_is_better=True, is_fraction=True, data=source)
    return add_score(store, run.id, score)


def test_arms_are_paired_by_item_on_what_both_read_whatever_text_they_scored(store, tmp_path):
    rng = np.random.default_rng(0)
    a = (rng.random(300) < 0.6).astype(float)
    b = np.where(rng.random(300) < 0.2, 1, a)
    a[:20] = b[90:200] = np.nan  # which leaves 70 and 100
    ngram = {"model.kind": "ngram"}
    (first,) = add_experiment(store, {"a": ngram}, lambda *_: 7)
    other_text = {"scored_sha256": "b", "seen": "seen"}
    (second,) = add_experiment(
        store, {"b": ngram | {"model.order": 3}}, lambda *_: 8, metrics=other_text
    )
    runs = [given(store, first, a)[0], given(store, second, b)[0]]
    (ranking,) = compare(runs, metric=METRIC).rankings
    parts = [(b - a)[20:90], (b - a)[200:]]
    difference = np.mean([part.mean() for part in parts])
    terms = np.concatenate([(part - difference) / len(part) / 2 for part in parts])
    margin = stats.t.ppf(0.975, 169) * np.sqrt(terms @ terms * 170 / 169)
    baseline, tested = ranking.groups
    assert ranking.score(baseline) == pytest.approx((a[20:90].mean() + a[200:].mean()) / 2)
    assert tested.interval == pytest.approx(100 * (difference + np.array([-margin, margin])))
    assert (tested.verdict, ranking.best) == ("better", tested)
    page = export_runs(Selection(store, runs, metric=METRIC), None)
    assert "130 of 300 items" in page
    export_runs(Selection(store, runs), tmp_path / "runs.agpt")
    elsewhere = Store(tmp_path / "elsewhere")
    import_bundle(elsewhere, tmp_path / "runs.agpt")
    assert compare(elsewhere.runs(), metric=METRIC).groups[1].interval == tested.interval
    elsewhere.close()


def test_scores_on_other_pairs_are_kept_and_never_pooled(store):
    runs = add_experiment(store, {"a": {}}, lambda _, __, seed: 7 + seed)
    for run in runs:
        given(store, run, np.ones(200))
    changed, renamed = given(store, runs[0], np.zeros(200), "other")
    assert (changed.metrics[METRIC], renamed, changed.metrics[renamed]) == (0, f"{METRIC}_mine", 1)
    rankings = compare(store.runs(), metric=METRIC).rankings
    assert [[len(group.runs) for group in one.groups] for one in rankings] == [[1], [2]]


@pytest.fixture
def pairs(tmp_path):
    real = some_sentences()[:40]
    return write_pairs(tmp_path / "mine", {"reversed": [(line, line[::-1]) for line in real]})


def test_pairs_are_checksummed_and_shipped_like_any_input(
    store, tiny, pairs, tmp_path, monkeypatch
):
    start_no_process(monkeypatch)
    (run,) = queue(store, tiny | {"eval.pairs": str(pairs)})
    packed = {spec.source: pack(spec) for spec in input_specs(run.config)}
    write_pairs(pairs, {"added": [("a", "t")]})
    shipped = restore_config(unpack(run.config, packed, tmp_path / "worker"))
    assert read_sources(shipped, Workspace()).pairs.paradigms == {"reversed": 40}
    work(store)
    assert "has changed since the run was queued" in store.run(run.id).error


def test_pairs_cannot_be_tuned_on(tiny, pairs):
    preset = Preset(name="test", settings=tiny | {"eval.pairs": str(pairs)})
    wanted = SearchOverrides(space={"train.lr": "0.001..0.1"}, metric=METRIC)
    with pytest.raises(InputError, match="no validation part"):
        plan_search(preset, Overrides(), wanted, 1)


@pytest.mark.slow
def test_an_experiment_gains_the_score_and_a_file_is_scored_alike(store, tiny, pairs, monkeypatch):
    with monkeypatch.context() as patch:
        start_no_process(patch)
        arms = {"plain": Arm(), "counted": Arm(settings={"model.prior": 4})}
        runs = queue(store, tiny | {"train.steps": 2}, arms=arms, seeds=[1, 2], baseline="plain")
        work(store)
    printed = agpt("eval", runs[0].experiment, "--pairs", pairs).stdout
    assert "by paradigm" in printed
    plain, counted = compare(store.runs(), metric=METRIC).groups
    assert counted.mean(METRIC) > 0.9 > plain.mean(METRIC)
    assert (len(counted.runs), counted.covers_text) == (2, True)
    saved = json.loads((runs[0].folder / "run.json").read_text())
    assert METRIC in json.dumps(saved)
    file = agpt_json("eval", runs[0].folder / "model.safetensors", "--pairs", pairs)
    assert file["metrics"][METRIC] == plain.values(METRIC)[0]
