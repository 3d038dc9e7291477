"""Whether a score is labelled seen, unseen or unknown, through the whole pipeline."""

import json
import random
import shutil
from pathlib import Path

import pytest

from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.text.records import record_path
from agpt_core.text.symbols import SEPARATOR
from tests.support import prose, run_here
from tests.support.texts import as_jsonl, lines, names, save, sentences, separated
from tests.support.trained import NGRAM, Trained

ROWS = sentences(0)
PLAIN = lines(ROWS)
OTHER = lines(sentences(1))


def sample_of(corpus, name, **settings):
    walk = {"synth.method": "wrap", "synth.tokens": 100_000, "until": "sample", "corpus.holdout": 0}
    run_here({"corpus.source": corpus} | walk | settings, Path(name))
    return str(Path(name, SAMPLE_FILE).absolute())


@pytest.mark.parametrize("is_available", [True, False])
def test_a_copy_is_seen_whatever_its_white_space_or_order(is_available):
    run = Trained(save("plain.txt", PLAIN))
    if not is_available:
        Path("plain.txt").unlink()
    copies = {
        "padded.txt": (lines(row + " " for row in ROWS), 0.9),
        "rewrapped.txt": (PLAIN.replace("\n", " ").replace("e ", "e\n"), 0.9),
        "rows.jsonl": (as_jsonl(ROWS[::-1]), 0.9),
        "head.txt": (PLAIN[:3000], 1),
        "half.txt": (PLAIN[:10_000] + OTHER[:10_000], 0.5),
    }
    for name, (content, share) in copies.items():
        metrics = run.scored_on(save(name, content))
        assert (metrics.seen, metrics.verbatim_share) == ("seen", pytest.approx(share, abs=0.06))
    assert run.scored_on(save("tail.txt", lines(ROWS[-35:]))).seen == "unseen"
    assert run.scored_on(save("short.txt", "the grey heron")).seen == "unknown"


def test_a_list_is_seen_by_its_items():
    run = Trained(save("a.txt", lines(names()[:800])))
    assert run.scored_on(save("b.txt", lines(names()[800:]))).seen == "unseen"
    assert run.scored_on(save("c.txt", lines(names()[600:]))).seen == "seen"


def test_training_on_the_corpus_as_a_file_is_seen():
    plain = save("plain.txt", PLAIN)
    metrics = Trained(plain, NGRAM | {"synth.method": "file", "synth.path": plain}).metrics
    assert (metrics.seen, metrics.verbatim_share) == ("seen", 1)
    other = {"synth.method": "file", "synth.path": save("other.txt", OTHER)}
    assert Trained(plain, NGRAM | other).metrics.seen == "unknown"


# A shallow walk is more varied than any real text of its kind, so any of them may be its source.
@pytest.mark.parametrize(("walk", "on_fresh"), [({}, "unseen"), ({"trie.depth": 4}, "unknown")])
def test_a_sample_that_lost_its_record_is_not_unseen_on_its_source(walk, on_fresh):
    source = save("source.txt", prose(40_000))
    sample = sample_of(source, "sampled", **walk)
    Path("folder").mkdir()
    for path in (Path(sample), record_path(Path(sample))):
        shutil.copy(path, "folder")
    assert Trained("folder").scored_on(source).seen == "seen"
    record_path(Path(sample)).unlink()
    run = Trained(sample)
    assert run.scored_on(source).seen == Trained(sample, NGRAM, source).metrics.seen == "unknown"
    for repeats in ("score", "skip"):
        given = {"corpus.test": source, "eval.repeats": repeats}
        assert Trained(sample, NGRAM | given).metrics.seen == "unknown"
    Path(sample).unlink()
    assert run.scored_on(source).seen == "unknown"
    assert run.scored_on(save("fresh.txt", prose(80_000)[40_000:])).seen == on_fresh


@pytest.mark.slow
def test_an_honest_split_of_formulaic_stories_is_not_accused(corpora):
    stories = (corpora / "tinystories-9k.txt").read_text(encoding="utf-8").split(SEPARATOR)
    random.Random(0).shuffle(stories)
    train = save("a.txt", separated(stories[:2500]))
    metrics = Trained(
        train, NGRAM | {"model.order": 2}, save("b.txt", separated(stories[-300:]))
    ).metrics
    assert metrics.seen == "unseen"
    assert metrics.verbatim_share < 0.01


def test_a_record_of_format_1_reads_its_source_as_plain_text():
    source = save("a.jsonl", as_jsonl(ROWS))
    sample = sample_of(source, "sampled", **{"corpus.format": "text", "corpus.holdout": 0.1})
    record = json.loads(record_path(Path(sample)).read_bytes())
    del record["corpus"]["format"]
    del record["provenance"]["exposures"][0]["sketch"]
    del record["provenance"]["exposures"][0]["corpus"]
    save(record_path(Path(sample)), json.dumps(record | {"format": 1}))
    assert Trained(sample).metrics.seen == "unseen"
    as_table = {"corpus.source": source, "synth.method": "file", "synth.path": sample}
    assert run_here(NGRAM | as_table, Path("table")).metrics.seen == "unknown"
