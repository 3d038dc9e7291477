"""The lens, against the runs' own scores and against searching the training text by hand."""

import math
import random
from collections import Counter

import numpy as np
import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.lens import comparison
from agpt_core.lens.comparison import Lens
from agpt_core.lens.findings import Losses, TokenizedText, summary
from agpt_core.lens.subjects import open_subject, scored_text, whole_text
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs import control
from tests.support import TINY, agpt, agpt_json, prose, queue, run_here

NGRAM = {"model.kind": "ngram", "model.order": 4}


@pytest.fixture
def mixed(tmp_path):
    """Two scripts, and a passage that the held-out part repeats."""
    rng = random.Random(0)
    lines = [
        f"{line} {''.join(rng.choices('三国演义', k=3))}\n" for line in prose(12_000).split("\n")
    ]
    path = tmp_path / "mixed.txt"
    path.write_text("".join([*lines, *lines[5:12], *prose(300, seed=1)]), encoding="utf-8")
    return path


@pytest.fixture
def trained(store, mixed, tmp_path):
    """Trains a model, and gives it with its run's metrics."""

    def train(settings):
        folder = tmp_path / f"run{len(list(tmp_path.glob('run*')))}"
        metrics = run_here({"corpus.source": str(mixed)} | settings, folder).metrics
        return open_subject(store, str(folder / CHECKPOINT_FILE)), metrics

    return train


def lens_of(subject, other=None):
    return Lens(subject, other, scored_text(subject), Workspace())


@pytest.mark.parametrize(
    "settings",
    [
        NGRAM,
        TINY | {"corpus.tokenizer": "bpe", "corpus.vocab_size": 400},
        TINY | {"corpus.tokenizer": "byte", "eval.protocol": "validation"},
        TINY | {"corpus.tokenizer": "word"},
        TINY | {"eval.protocol": "published"},
        TINY | {"model.prior": 3, "model.recent": 64},
        TINY | {"train.engine": "torch"},
    ],
    ids=["ngram", "bpe", "byte", "word", "published", "counted", "torch"],
)
def test_losses_average_to_the_score_and_agree_with_the_predictions(trained, settings):
    if "train.engine" in settings:
        pytest.importorskip("torch")
    subject, metrics = trained(settings)
    lens = lens_of(subject)
    losses = lens.losses()
    scored = np.flatnonzero(~np.isnan(losses.nll))
    assert len(scored) == metrics.positions
    assert losses.means()[0] == pytest.approx(metrics.nll, rel=1e-5)
    for position in scored[[0, 1, 17, 40, -1]].tolist():
        (right,) = (
            prediction
            for prediction in lens.close_up(position).predictions[0]
            if prediction.is_target
        )
        assert -math.log(right.probability) == pytest.approx(losses.nll[position], abs=1e-3)
    breakdown = lens.breakdown(losses)
    for shares in (breakdown.by_kind, breakdown.by_match):
        total = sum(share.tokens * share.nll for share in shares)
        assert total / metrics.positions == pytest.approx(metrics.nll, rel=1e-5)


def test_models_with_other_tokens_keep_their_total_loss(trained):
    settings = NGRAM | {"eval.protocol": "whole"}  # it skips no repeats, which tokens may straddle
    characters, by_characters = trained(settings)
    pieces, by_pieces = trained(settings | {"corpus.tokenizer": "bpe", "corpus.vocab_size": 300})
    for first, other, metrics in [
        (characters, pieces, by_pieces),
        (pieces, characters, by_characters),
    ]:
        lens = lens_of(first, other)
        assert lens.losses().other_nll.sum() == pytest.approx(metrics.nll * metrics.positions, 1e-4)
        assert "The tokens differ" in lens.text.notes[0]
        assert len(lens.close_up(9).predictions) == 2


@pytest.mark.parametrize("tokenizer", ["byte", "bpe"])
def test_what_either_model_lacks_is_left_out_for_both(trained, tmp_path, tokenizer):
    characters, _ = trained(NGRAM)
    other, _ = trained(NGRAM | {"corpus.tokenizer": tokenizer})
    text = prose(2000, seed=2).replace("e ", "é ")
    (tmp_path / "french.txt").write_text(text, encoding="utf-8")
    found = []
    for pair in [(other, characters), (characters, other)]:
        lens = Lens(*pair, whole_text(pair[0], "french.txt"), Workspace())
        losses = lens.losses()
        found.append((losses.difference.first, losses.difference.other))
        bits = [np.nansum(nll) / math.log(2) for nll in (losses.nll, losses.other_nll)]
        assert found[-1] == pytest.approx(np.divide(bits, len(text.replace("é", ""))), rel=1e-4)
        assert f"{text.count('é')} characters that {characters.name} lacks" in lens.text.notes[0]
    assert found[0] == found[1][::-1]


def test_the_winner_is_by_the_score_and_the_rules_of_a_comparison(trained, mixed):
    characters, own = trained(NGRAM)
    pieces, theirs = trained(NGRAM | {"corpus.tokenizer": "bpe", "model.order": 1})
    lens = lens_of(characters, pieces)
    losses = lens.losses()
    scores = f"bits per character {own.bpc:.4f} against {theirs.bpc:.4f}"
    assert summary("ab", losses) == f"a is better than b here: {scores}."
    breakdown = lens.breakdown(losses)
    assert ([row.kind for row in breakdown.by_kind], breakdown.by_match) == (["all"], [])
    assert summary("ab", lens_of(characters, characters).losses()).startswith("No detectable")
    saw_it, _ = trained(NGRAM | {"eval.protocol": "published"})
    assert "not comparable" in summary("ab", lens_of(characters, saw_it).losses())
    words, _ = trained(NGRAM | {"corpus.tokenizer": "word"})
    with pytest.raises(InputError, match="not comparable"):
        lens_of(words, characters)


def test_a_loss_is_shared_out_over_its_characters():
    # "ab三c" as the bytes a, b, 三₁, 三₂, 三₃, c, and as the pieces a, b三, c.
    by_bytes, by_pieces = np.array([0, 1, 2, 3, 3, 3]), np.array([0, 1, 3])
    onto_pieces = comparison.realign_losses(np.arange(1.0, 7), by_bytes, by_pieces, 4)
    assert onto_pieces.tolist() == [1, 2 + 3 + 4 + 5, 6]
    onto_bytes = comparison.realign_losses(np.array([1.0, 8, 3]), by_pieces, by_bytes, 4)
    assert onto_bytes.tolist() == [1, 4, 4, 0, 0, 3]


def test_matches_and_next_tokens_are_those_of_a_plain_search(trained):
    lens = lens_of(trained(NGRAM)[0])
    corpus = lens.first.corpus
    text = str(corpus.split.text)
    training = text[: corpus.train.stop]
    lengths = lens.training.context_lengths(corpus.tokens, corpus.heldout)
    assert lengths.max() == 32
    for position in range(1, len(corpus.heldout), 13):
        at = corpus.heldout[position]
        length = max(n for n in range(33) if text[at - n : at] in training)
        assert lengths[position] == length
        context = text[at - length : at]
        places = [p for p in range(length, len(training)) if training.endswith(context, 0, p)]
        if not places:  # it stands only at the very end
            continue
        next_tokens = Counter(training[place] for place in places)
        context_match = lens.close_up(position).context_match
        assert (context_match.length, context_match.count) == (length, len(places))
        for prediction in context_match.next_tokens:
            assert prediction.probability == pytest.approx(
                next_tokens[prediction.token] / len(places)
            )
        example = context_match.example
        assert example.found == context
        assert training.startswith(context + example.after, example.place)


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_copies_are_found_whole_with_their_source(trained, mixed, tokenizer):
    lens = lens_of(trained(NGRAM | {"corpus.tokenizer": tokenizer})[0])
    source = mixed.read_text(encoding="utf-8")
    long, short = source[2000:2150], source[5000:5010]
    text = f"{' ' * 40}..{long}..{short}.."
    (copy,) = lens.training.copies_in(text)
    assert long in text[copy.start : copy.stop]
    assert copy.stop - copy.start <= len(long) + 2
    assert copy.source.found == text[copy.start : copy.stop]
    assert source.startswith(copy.source.found, copy.source.place)


def test_tokens_are_sorted_into_kinds():
    pieces = ["The", " ca", "t", ", ", "é", "", "?"]
    starts = np.cumsum([0, *map(len, pieces[:-1])])
    text = TokenizedText("", "".join(pieces), starts, [])
    kinds = comparison.token_kinds(text, np.arange(7) == 6)
    assert [comparison.KINDS[kind].split()[0] for kind in kinds] == (
        ["first", "first", "inside", "between", "first", "first", "never"]
    )


def test_the_passages_are_where_the_gap_is():
    other = np.ones(2000, np.float32)
    own = other.copy()
    own[300:360] = 0.5
    own[1000:1060] = 0
    own[1500] = 9
    text = TokenizedText("", "x" * 2000, np.arange(2000), [])
    found = comparison.extremes(text, Losses(own, other))
    assert [(passage.start, passage.gap) for passage in found.gains] == [(1000, -60), (300, -30)]
    assert [(passage.peak, passage.gap) for passage in found.losses] == [(1500, 8)]


def test_another_text_is_scored_whole_even_when_the_corpus_has_changed(trained, mixed, tmp_path):
    subject, _ = trained(NGRAM)
    mixed.write_text(prose(9000), encoding="utf-8")
    with pytest.raises(InputError, match="scored text has changed"):
        lens_of(subject)
    (tmp_path / "other.txt").write_text("the €nd", encoding="utf-8")
    lens = Lens(subject, None, whole_text(subject, "other.txt"), Workspace())
    assert (lens.text.text, len(lens.text)) == ("the €nd", 6)
    assert np.isfinite(lens.losses().nll).all()
    assert lens.close_up(0).context_match is None
    assert "not available" in lens.training_notes()[0]


def test_the_command_lists_each_token_and_prints_the_passages(store, corpus):
    arms = {"low": {"settings": {"model.order": 2}}, "high": {"settings": {"model.order": 5}}}
    settings = {"corpus.source": str(corpus), "model.kind": "ngram"}
    low, high = control.wait(store, queue(store, settings, arms=arms))
    records = agpt_json("lens", high.id, low.id)
    assert corpus.read_text(encoding="utf-8").endswith("".join(r["token"] for r in records))
    assert np.mean([r["nll"] for r in records]) == pytest.approx(high.metrics.nll)
    assert np.mean([r["other_nll"] for r in records]) == pytest.approx(low.metrics.nll)
    printed = agpt("lens", high.id, low.id, "--text", corpus, "--passages", 1).stdout
    assert "20,000 tokens" in printed
    assert "first of a word" in printed
    assert printed.count(f", {high.id} gains") == 1
