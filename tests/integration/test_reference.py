"""Against the original tools' figures. These need ../shared."""

import numpy as np
import pytest

from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import score
from agpt_core.models.checkpoint import read_checkpoint
from agpt_core.synthesis.methods import METHODS
from agpt_core.synthesis.source import Source
from agpt_core.text.corpus import load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.training.options import RECIPES, TrainOptions
from agpt_core.training.trainer import Trainer
from agpt_core.trie.profile import profile_trie
from agpt_core.trie.radix import build_trie
from tests.support import TINY, agpt_json, run_here


@pytest.fixture(autouse=True)
def named_corpora(home, corpora, monkeypatch):
    monkeypatch.setenv("AGPT_DATA", str(corpora))


def whole(name):
    return load_corpus(CorpusOptions(source=name, holdout=0))


def counts(trie):
    profile = profile_trie(trie)
    return profile.radix_count, profile.total_edge_chars


def test_shakespeare_tries():
    tokens = whole("shakespeare").tokens
    assert {depth: counts(build_trie(tokens, depth)) for depth in (1, 4, 8, 16, 32, 48)} == {
        1: (66, 65),
        4: (59_538, 63_736),
        8: (845_540, 1_545_081),
        16: (1_607_928, 9_313_896),
        32: (1_666_215, 27_046_236),
        48: (1_667_701, 44_883_217),
    }
    assert counts(build_trie(tokens, 32, reverse=True)) == (1_668_239, 27_046_323)
    assert profile_trie(build_trie(tokens, 32)).d_star == 22


@pytest.mark.slow
@pytest.mark.parametrize(
    ("builder", "depth", "expected"),
    [
        ("sort", 32, (7_539_820, 113_904_479)),
        ("compact", 32, (7_539_820, 113_904_479)),
        ("sort", 48, (7_545_617, 193_802_074)),
    ],
)
def test_gutenberg_tries(builder, depth, expected):
    corpus = whole("gutenberg-5m")
    assert (
        corpus.split.facts.checksum
        == "563117d2d9d00a43ba772b4f26f818e8148503249d4f9ac1035e7774f5645ecc"
    )
    assert counts(build_trie(corpus.tokens, depth, Workspace(2), builder=builder)) == expected


def test_densities_and_the_boundary_peak():
    corpus = whole("shakespeare")
    source = Source(build_trie(corpus.tokens, 32), corpus.tokenizer)

    def sample(source, name, **options):
        return METHODS[name].load()(source, METHODS[name].options(**options)).sample(2_000_000, 42)

    assert [sample(source, name).density for name in ("wrap", "wormhole-v1", "wormhole-v2")] == [
        32
    ] * 3
    assert sample(source, "wormhole-v1", tunnel="skip").density == pytest.approx(8.7, abs=0.05)
    assert sample(source, "wormhole-v2", tunnel="skip").density == pytest.approx(9.0, abs=0.05)
    tails = source.tail_lengths[(source.leaves.is_cap == 1) & (source.trie.shared < 32)].astype(int)
    assert profile_trie(source.trie).caps == 1_114_223
    assert ((tails > 0) & (tails < 32)).mean() == pytest.approx(0.9999, abs=1e-4)
    assert np.bincount(32 - tails + 1).argmax() == 26
    shallow = Source(build_trie(corpus.tokens, 4), corpus.tokenizer)
    assert sample(shallow, "wormhole-v1").routed_share == pytest.approx(0.14, abs=0.01)


def test_the_trained_checkpoint_scores_as_published(reference):
    run = agpt_json("eval", reference / "trained.model", "shakespeare", "--protocol", "published")
    assert run["metrics"]["ppl"] == pytest.approx(7.0568, abs=0.001)
    assert (run["metrics"]["positions"], run["metrics"]["seen"]) == (4096, "unknown")


def test_training_follows_the_original_trainer(reference):
    corpus, model = whole("shakespeare"), read_checkpoint(reference / "init.model").model()
    losses = Trainer(
        model, corpus.tokens, TrainOptions(**RECIPES["published"] | {"steps": 300}), 0
    ).run()
    np.testing.assert_allclose(losses, np.loadtxt(reference / "init-losses.txt"), rtol=0, atol=2e-3)
    assert score(model, corpus, EvalOptions(protocol="published")).ppl == pytest.approx(
        15.84, abs=0.02
    )


def test_an_mgpt_file_is_written_back_byte_for_byte(reference, tmp_path):
    read_checkpoint(reference / "trained.model").save(tmp_path / "copy.model")
    assert (tmp_path / "copy.model").read_bytes() == (reference / "trained.model").read_bytes()


@pytest.mark.parametrize(("order", "perplexity"), [(2, 11.98), (3, 7.68), (5, 4.76), (7, 4.56)])
def test_kneser_ney_baselines(tmp_path, order, perplexity):
    settings = {"corpus.source": "shakespeare", "model.kind": "ngram", "model.order": order}
    assert run_here(settings, tmp_path).metrics["ppl"] == pytest.approx(perplexity, rel=0.002)


@pytest.mark.parametrize(
    ("name", "encoding", "symbols"),
    [("23950-0.txt", "utf-8", 4181), ("14155-8.txt", "latin-1", 90)],
)
def test_books_in_other_scripts(corpora, tmp_path, name, encoding, symbols):
    settings = {
        "corpus.source": str(corpora / name),
        "corpus.encoding": encoding,
        "synth.method": "wormhole-v2",
    }
    metrics = run_here({**settings, **TINY, "synth.tokens": 50_000}, tmp_path).metrics
    assert metrics["vocab_size"] >= symbols
    assert metrics["ppl"] < metrics["vocab_size"] / 2
