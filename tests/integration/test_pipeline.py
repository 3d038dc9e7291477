import math
import random

import pytest

from agpt_core.base.errors import InputError, RunError
from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs import control
from agpt_core.text.records import record_path
from tests.support import losses, prose, queue, run_here, weights

OF_THE_WHOLE_TEXT = {"text", "split", "symbols", "tokens", "repeats", "selection"}
SYNTH = {"synth.tokens": 5000, "trie.depth": 6}


@pytest.mark.parametrize(
    "arm",
    [
        {"train.epochs": 2, "train.patience": 1},
        {"synth.method": "wormhole-v2", **SYNTH},
        {
            "synth.method": "attention-bridge",
            "synth.bridge_steps": 5,
            "synth.marker": True,
            **SYNTH,
        },
        {
            "model.kind": "graph-attention",
            "corpus.tokenizer": "bpe",
            "corpus.vocab_size": 320,
            "model.curvature": True,
        },
        {"model.kind": "ngram", "synth.method": "suffix-link", **SYNTH},
        {"model.prior": 7, "model.recent": 4096, "model.contexts": "rich"},
    ],
)
def test_shuffling_the_held_out_text_changes_nothing_that_is_built(tiny, corpus, tmp_path, arm):
    text, results = corpus.read_text(encoding="utf-8"), []
    for name, heldout in (
        ("plain", text[18_000:]),
        ("shuffled", random.Random(0).sample(text[18_000:], 2000)),
    ):
        corpus.write_text(text[:18_000] + "".join(heldout), encoding="utf-8")
        folder = tmp_path / name
        workspace = run_here(tiny | arm, folder)
        built = {
            (p.parent.name.partition("-")[0], p.read_bytes())
            for p in folder.glob("cache/*/*.npy")
            if p.parent.name.partition("-")[0] not in OF_THE_WHOLE_TEXT
        }
        if "synth.method" in arm:
            run_here(tiny | arm | {"until": "sample"}, folder)
            built.add(("sample", (folder / SAMPLE_FILE).read_bytes()))
        results.append((weights(folder), built, workspace.metrics))
    assert results[0][:2] == results[1][:2]
    assert results[0][2]["ppl"] < results[1][2]["ppl"]
    assert results[0][2]["seen"] == "unseen"


@pytest.mark.parametrize(
    "text",
    [
        prose(20_000),
        "\ufeff\ufeff" + "".join(f"e q\u0301 \u0301x<|endoftext|>y{n}" for n in range(900)),
    ],
    ids=["prose", "awkward"],
)
def test_training_on_a_sampled_file_equals_training_on_the_walk(tiny, corpus, tmp_path, text):
    corpus.write_text(text, encoding="utf-8")
    walk = (
        tiny
        | SYNTH
        | {
            "synth.method": "wormhole-v1",
            "synth.tunnel": "skip",
            "synth.marker": True,
            "synth.layout": "aligned",
        }
    )
    run_here(walk, tmp_path / "direct")
    run_here(walk | {"until": "sample"}, tmp_path / "sampled")
    from_file = run_here(
        tiny | {"synth.method": "file", "synth.path": str(tmp_path / "sampled" / SAMPLE_FILE)},
        tmp_path / "file",
    )
    assert weights(tmp_path / "file") == weights(tmp_path / "direct")
    assert from_file.metrics["seen"] == "unseen"


def test_a_file_is_seen_by_its_record_and_unknown_without_one(tiny, tmp_path):
    run_here(
        tiny | SYNTH | {"synth.method": "wrap", "until": "sample", "corpus.holdout": 0}, tmp_path
    )
    settings = tiny | {"synth.method": "file", "synth.path": str(tmp_path / SAMPLE_FILE)}
    assert run_here(settings, tmp_path / "a").metrics["seen"] == "seen"
    record_path(tmp_path / SAMPLE_FILE).unlink()
    assert run_here(settings, tmp_path / "b").metrics["seen"] == "unknown"


def test_a_checkpoint_scores_as_its_run_did_and_remembers_what_it_saw(tiny, tmp_path):
    trained = run_here(tiny, tmp_path / "a").metrics
    scoring = {
        "corpus.source": tiny["corpus.source"],
        "model.init": str(tmp_path / "a" / CHECKPOINT_FILE),
        "train.steps": 0,
    }
    again = run_here(scoring, tmp_path / "b")
    assert (again.metrics["ppl"], again.metrics["seen"]) == (trained["ppl"], "unseen")
    assert list(again.seconds) == ["compile", "corpus", "eval"]
    assert (
        run_here(scoring | {"eval.protocol": "validation"}, tmp_path / "c").metrics["seen"]
        == "seen"
    )
    with pytest.raises(InputError, match="d_model = 16, not 32"):
        run_here(scoring | {"model.d_model": 32}, tmp_path / "d")


@pytest.mark.parametrize(
    ("kind", "key", "other"),
    [("ngram", "model.smoothing", "laplace"), ("graph-attention", "model.substrate", "random")],
)
def test_a_key_that_a_checkpoint_fixes_cannot_be_changed(tiny, tmp_path, kind, key, other):
    run_here(tiny | {"model.kind": kind}, tmp_path)
    starting = {
        "corpus.source": tiny["corpus.source"],
        "model.init": str(tmp_path / CHECKPOINT_FILE),
    }
    with pytest.raises(InputError, match=f"{key} = .*, not {other}.*fixes"):
        run_here(starting | {key: other}, tmp_path / "again")


def test_early_stopping_does_not_hide_a_loss_that_is_not_finite(tiny, tmp_path):
    with pytest.raises(RunError, match="non-finite"):
        run_here(tiny | {"train.steps": 10, "train.lr": 1e30, "train.patience": 1}, tmp_path)


def test_scoring_on_another_corpus_takes_in_its_symbols(tiny, tmp_path):
    (tmp_path / "other.txt").write_text(prose(3000, seed=5) + "¿qué?", encoding="utf-8")
    metrics = run_here(tiny | {"eval.corpus": str(tmp_path / "other.txt")}, tmp_path).metrics
    assert (metrics["positions"], metrics["seen"]) == (3005, "unseen")


def test_a_sample_is_never_unseen_on_its_source(tiny, corpus, tmp_path):
    sampling = tiny | SYNTH | {"synth.method": "wrap", "until": "sample", "corpus.holdout": 0}
    first, second = (tmp_path / name / SAMPLE_FILE for name in ("first", "second"))
    run_here(sampling, first.parent)
    run_here(sampling | {"corpus.source": str(first)}, second.parent)
    scoring = tiny | {"corpus.source": str(second), "eval.corpus": str(corpus)}
    assert run_here(scoring, tmp_path / "a").metrics["seen"] == "seen"
    record_path(second).unlink()
    assert run_here(scoring, tmp_path / "b").metrics["seen"] == "unknown"


def test_a_diverging_run_stores_no_point_that_a_chart_cannot_draw(tiny, store):
    (run,) = control.wait(store, queue(store, tiny | {"train.steps": 1, "train.lr": 1e38}))
    assert run.state == "failed"
    curves = losses(store, run.id)
    assert "heldout" not in curves
    assert all(math.isfinite(value) for curve in curves.values() for _, value in curve)
    assert len(curves["train"]) == 1
