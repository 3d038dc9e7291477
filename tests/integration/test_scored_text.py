"""Which text a score covers, through the whole pipeline."""

import math
import random
from pathlib import Path

import numpy as np
import pytest

import agpt_core
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation import protocols
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.scoring import Probe, token_losses
from agpt_core.lens.training_text import training_text
from agpt_core.models.checkpoint import read_checkpoint
from agpt_core.text.corpus import load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.text.symbols import END, SEPARATOR
from tests.support import TINY, prose, run_here
from tests.support.texts import as_csv, as_jsonl, lines, names, save, sentences, separated
from tests.support.trained import NGRAM, Trained

WORD_BIGRAM = {"corpus.tokenizer": "word", "model.order": 2}
ROWS = sentences(0)
PLAIN = lines(ROWS)
OTHER = lines(sentences(1))


def test_a_table_scores_exactly_as_its_documents_do():
    forms = {"a.txt": separated(ROWS), "a.jsonl": as_jsonl(ROWS), "a.csv": as_csv(ROWS)}
    scores = [Trained(save(name, content)).metrics for name, content in forms.items()]
    assert len({(score.ppl, score.scored_sha256, score.seen) for score in scores}) == 1
    assert Trained("a.jsonl", NGRAM | {"corpus.format": "text"}).metrics.ppl != scores[0].ppl


def test_a_sorted_list_scores_as_the_shuffled_one_does():
    shuffled = Trained(save("names.txt", lines(names()))).metrics
    assert Trained(save("sorted.txt", lines(sorted(names())))).metrics.ppl == shuffled.ppl
    in_order = Trained("sorted.txt", NGRAM | {"corpus.documents": "none"}).metrics
    assert in_order.ppl > 1.2 * shuffled.ppl


def test_a_folder_of_splits_trains_on_train_and_scores_all_of_test():
    valid = lines(sentences(2, 50))
    for part, text in (("train", PLAIN), ("valid", valid), ("test", OTHER)):
        save(f"set/weir.{part}.txt", text)
    run = Trained("set")
    assert (run.metrics.positions, run.metrics.seen) == (len(OTHER), "unseen")
    alone = Trained("set/weir.train.txt", NGRAM | {"corpus.holdout": 0}, "set/weir.test.txt")
    assert run.metrics.nll == pytest.approx(alone.metrics.nll, rel=1e-3)  # but for the first tokens
    assert run.scored_on(str(Path("set").absolute())).ppl == run.metrics.ppl
    assert Trained("set", NGRAM | {"eval.protocol": "validation"}).metrics.positions == len(valid)


def test_a_ready_made_part_is_scored_whole_and_a_cut_one_without_its_repeats():
    test = OTHER + lines(ROWS[:8])
    given = NGRAM | {"corpus.test": save("test.txt", test)}
    whole = Trained(save("plain.txt", PLAIN), given).metrics
    skipping = Trained("plain.txt", given | {"eval.repeats": "skip"}).metrics
    repeated = len(lines(ROWS[:8]))
    assert (whole.positions, whole.left_out, whole.seen) == (len(test), 0, "unseen")
    assert whole.repeated_share == pytest.approx(repeated / len(test), rel=0.02)
    assert (skipping.left_out, skipping.repeated_share) == (pytest.approx(repeated, abs=9), 0)
    assert skipping.scored_sha256 != whole.scored_sha256
    twice = Trained(save("twice.txt", PLAIN * 2), NGRAM | {"eval.repeats": "score"}).metrics
    assert (twice.left_out, twice.repeated_share, twice.seen) == (0, 1, "seen")
    with pytest.raises(InputError, match="skips no repeats"):
        Trained("plain.txt", NGRAM | {"eval.repeats": "skip"}, "test.txt")


def test_kneser_ney_on_penn_treebank_gives_the_published_figure(corpora):
    settings = NGRAM | {"model.order": 5, "corpus.tokenizer": "word"}
    metrics = Trained(str(corpora / "ptb"), settings).metrics
    assert (round(metrics.ppl, 2), metrics.positions, metrics.seen) == (141.06, 82_430, "unseen")
    assert 0.005 < metrics.repeated_share < 0.02


@pytest.mark.parametrize("settings", [NGRAM, TINY], ids=["ngram", "transformer"])
def test_another_text_is_scored_whole_and_alike_by_either_route(settings):
    other = save("other.txt", OTHER)
    at_once = Trained(save("plain.txt", PLAIN), settings, other).metrics
    later = Trained("plain.txt", settings).scored_on(other)
    for metrics in (at_once, later):
        assert (metrics.protocol, metrics.positions, metrics.left_out) == ("whole", len(OTHER), 0)
        assert (metrics.seen, metrics.verbatim_share) == ("unseen", 0)
    assert (at_once.ppl, at_once.scored_sha256) == (later.ppl, later.scored_sha256)


def test_a_models_own_corpus_keeps_its_split_under_any_name():
    settings = NGRAM | {"corpus.holdout": 0.3, "corpus.field": "body"}
    run = Trained(save("rows.jsonl", as_jsonl(ROWS, "body")), settings)
    for copy in (save("copy.csv", as_csv(ROWS, ("id", "body"))), save("a.txt", separated(ROWS))):
        again = run.scored_on(copy)
        assert (again.protocol, again.ppl, again.seen) == ("heldout", run.metrics.ppl, "unseen")
    whole = run.scored_on(copy, {"eval.protocol": "whole"})
    assert (whole.positions, whole.seen) == (len(PLAIN), "seen")
    assert whole.verbatim_share == pytest.approx(0.7, abs=0.02)


def test_characters_that_a_model_lacks_are_left_out_and_counted():
    run = Trained(save("plain.txt", PLAIN))
    known = run.scored_on(save("known.txt", OTHER + "the lock  .\n"))
    lacking = run.scored_on(save("new.txt", OTHER + "the lock 3 €.\n"))
    assert (lacking.left_out, lacking.positions, lacking.ppl) == (2, known.positions, known.ppl)
    in_full = Trained("plain.txt", NGRAM, "new.txt").metrics
    assert in_full.left_out == 0
    assert in_full.scored_sha256 != lacking.scored_sha256  # so they are never ranked together
    with pytest.raises(InputError, match="lacks its characters"):
        run.scored_on(save("foreign.txt", "三国"))


@pytest.mark.parametrize("tokenizer", ["char", "word"])
def test_fine_tuning_grows_the_vocabulary(tokenizer):
    base = Trained(save("plain.txt", PLAIN), TINY | {"corpus.tokenizer": tokenizer})
    new = save("new.txt", OTHER.replace("mist", "€ 3"))
    tuned = Trained(new, {"model.init": str(base.checkpoint), "train.steps": 30})
    before, after = (read_checkpoint(run.checkpoint).tokenizer() for run in (base, tuned))
    assert after.pieces[: before.size] == before.pieces[: before.size]
    assert after.decode(after.encode("€ 3 weir")) == "€ 3 weir"
    assert (tuned.metrics.lacking, tuned.metrics.seen) == (0, "unseen")
    assert tuned.metrics.oov_words <= 1  # the word that the split cuts through
    assert tuned.metrics.ppl < after.size


def test_training_on_text_that_a_given_vocabulary_lacks_is_refused():
    with pytest.raises(InputError, match=r"lacks 1 .*'€'.*--vocab"):
        Trained(save("new.txt", "€" + OTHER), NGRAM | {"corpus.vocab": save("plain.txt", PLAIN)})


def test_too_little_to_score_is_refused():
    with pytest.raises(InputError, match="too little to score"):
        Trained(save("plain.txt", PLAIN), NGRAM | {"corpus.holdout": 0.00005})


def test_a_corpus_that_is_there_twice_has_nothing_honest_to_score():
    with pytest.raises(InputError, match=r"repeat earlier text.*corpus\.documents"):
        Trained(save("twice.txt", PLAIN * 2))
    by_lines = Trained("twice.txt", NGRAM | {"corpus.documents": "lines"}).metrics
    assert by_lines.ppl >= Trained(save("plain.txt", PLAIN)).metrics.ppl * 0.98


def test_repeated_documents_are_scored_once_and_never_against_their_copies():
    once = Trained(save("once.txt", separated(ROWS[:60]))).metrics
    often = Trained(save("often.txt", separated(ROWS[:60] * 10))).metrics
    assert (often.positions, often.left_out) == (once.positions, 9 * once.positions)
    assert often.ppl == pytest.approx(once.ppl, rel=0.05)
    assert (often.seen, often.verbatim_share) == ("unseen", 0)


def test_repeats_are_left_out_alike_for_every_arm():
    text = prose(30_000)
    rewrapped = text[:1000].replace("\n", " ").replace("e ", "e\n")
    save("a.txt", f"{text[:29_000]}#{rewrapped}#{text[29_000:]}")
    arms = [
        NGRAM,
        TINY | {"train.patience": 1},
        NGRAM | {"corpus.tokenizer": "byte"},
        NGRAM | {"corpus.tokenizer": "bpe", "corpus.vocab_size": 320},
    ]
    scores = [Trained("a.txt", arm).metrics for arm in arms]
    assert len({score.scored_sha256 for score in scores}) == 1
    assert [score.left_out for score in scores[:3]] == [1000] * 3
    assert scores[0].positions == 3101 - 1000
    assert scores[0].bpc == pytest.approx(scores[0].nll / math.log(2))


@pytest.mark.parametrize("most", [None, 700])
def test_a_score_is_the_mean_loss_of_the_tokens_that_are_left(monkeypatch, most):
    text = prose(30_000)
    save("a.txt", f"{text[:28_400]}#{text[:1000].strip()}#{text[28_400:]}")
    model = read_checkpoint(Trained("a.txt").checkpoint).model()
    corpus = load_corpus(CorpusOptions(source="a.txt"))
    losses = token_losses(model, corpus.tokens, corpus.heldout, corpus.tokenizer.size)
    first, last = np.flatnonzero(
        corpus.tokens[corpus.heldout.start :] == corpus.tokenizer.encode("#")
    )
    kept = np.delete(losses, range(first + 1, last))[:most]
    monkeypatch.setattr(protocols, "_TOKENS_AT_ONCE", 256)
    result = protocols.score(model, corpus, EvalOptions(max_positions=most))
    assert (result.positions, result.nll) == (len(kept), pytest.approx(kept.mean()))

    skipped = np.array([[first + 1, last]]) + corpus.heldout.start
    flattered, honest = (
        Probe(corpus.tokens, corpus.heldout, model.context, 10**6, spans).loss(
            model, model.vocab_size
        )
        for spans in (skipped[:0], skipped)
    )
    assert honest > flattered


def test_words_that_the_vocabulary_lacks_are_left_out_but_a_literal_unk_is_a_word():
    run = Trained(save("plain.txt", PLAIN + "the <unk>\n" + OTHER), NGRAM | WORD_BIGRAM)
    text = "otter weir <unk> mist otter <unk>s lock\n"
    metrics = run.scored_on(save("new.txt", text))
    assert (metrics.positions, metrics.oov_words, metrics.left_out) == (5, 3, 3)
    model = agpt_core.load(run.checkpoint)
    literal = model.score("<unk> weir <unk> mist <unk> <unk> lock\n")
    assert metrics.nll == pytest.approx(literal.nll[[1, 2, 3, 6, 7]].mean())
    scores = model.score(text)
    assert (scores.ppl, scores.bpc, scores.left_out) == pytest.approx((metrics.ppl, metrics.bpc, 3))
    assert scores.characters == len(" weir <unk> mist lock\n")
    with pytest.raises(InputError, match="lacks its words"):
        run.scored_on(save("foreign.txt", "otter vole"))


def test_bits_per_byte_are_the_whole_loss_over_the_utf8_of_the_text():
    other = save("other.txt", OTHER)
    for tokenizer in ("char", "byte", "bpe"):
        settings = NGRAM | {"corpus.tokenizer": tokenizer}
        metrics = Trained(save("plain.txt", PLAIN), settings, other).metrics
        bits = metrics.nll * metrics.positions / math.log(2)
        assert metrics.bpc > metrics.bpb == pytest.approx(bits / len(OTHER.encode()))
        assert "bpb" in metrics.score_metrics()


@pytest.mark.parametrize(
    "settings",
    [NGRAM, TINY | {"model.recent": 1_000_000}, NGRAM | {"corpus.test": None}],
    ids=["window", "cache", "cut"],
)
def test_a_heldout_score_does_not_depend_on_the_validation_file(settings):
    given = {"corpus.test": save("test.txt", OTHER)} | settings
    results = []
    for valid in (OTHER + PLAIN[-2000:], "€ " + lines(sentences(2, 50)) + "the gr"):
        run = Trained(save("plain.txt", PLAIN), given | {"corpus.valid": save("valid.txt", valid)})
        results.append((run.metrics.nll, run.metrics.repeated_share, run.metrics.scored_sha256))
    assert results[0] == results[1]
    assert results[0][0] == Trained("plain.txt", given).metrics.nll


def test_a_word_score_is_ranked_only_beside_the_same_words():
    save("a.txt", " ".join(f"w{random.Random(n).randrange(500)}" for n in range(20_000)))
    arms = [
        {},
        {"corpus.tokenizer": "word"},
        {"corpus.tokenizer": "word", "corpus.vocab_size": 300},
    ]
    assert len({Trained("a.txt", NGRAM | arm).metrics.scored_sha256 for arm in arms}) == 3


@pytest.mark.parametrize("tokenizer", ["char", "byte", "word"])
@pytest.mark.parametrize("ends_documents", [True, False])
def test_a_typed_separator_is_what_the_model_learned_it_as(tmp_path, tokenizer, ends_documents):
    mark = f"\n{SEPARATOR}\n" if ends_documents else f" {SEPARATOR} zebra "
    text = mark.join(prose(500, seed) for seed in range(15))
    settings = {"corpus.source": save("a.txt", text), "corpus.tokenizer": tokenizer}
    run_here(settings | {"model.kind": "ngram", "model.order": 4}, tmp_path / "run")
    model = agpt_core.load(tmp_path / "run" / "model.safetensors")
    as_learned = END if ends_documents else SEPARATOR
    assert model.encode(SEPARATOR) == model.tokenizer.encode(as_learned).tolist()
    assert model.score(SEPARATOR).left_out == 0
    if not ends_documents:
        assert model.generate(SEPARATOR, 6, temperature=0).startswith(" zebra")
        training = training_text(model.checkpoint, model.tokenizer, Workspace())
        passage = text[text.index(SEPARATOR) - 60 :][:140].split(" ", 1)[1].rsplit(" ", 1)[0]
        assert [(c.start, c.stop) for c in training.copies_in(passage)] == [(0, len(passage))]
