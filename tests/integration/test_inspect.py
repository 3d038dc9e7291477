"""What the commands say of a corpus, and the files that they write of one."""

import base64
import random
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

from agpt_core.runs import control
from agpt_core.runs.reports.run_files import export_sample
from agpt_core.text.records import read_record, record_path
from tests.support import AGPT, TINY, agpt, agpt_json, prose, queue
from tests.support.texts import as_jsonl, lines, save, sentences

ROWS = sentences(0, 100)
NGRAM = ["--set", "model.kind=ngram"]


@pytest.fixture
def folder():
    save("mixed/rows.jsonl", as_jsonl([*ROWS, *ROWS[:10], None]))
    save("mixed/[b]scan.pdf", b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n")
    return "mixed"


def test_inspect_says_how_a_corpus_is_read_and_trains_nothing(folder, store):
    found = agpt_json("inspect", folder, "--set", "corpus.holdout=0.5")
    assert (found["format"], found["field"]) == ("jsonl", "text")
    assert (found["documents"], found["copies"], found["empty_rows"]) == (110, 10, 1)
    assert found["characters"] == len(lines([*ROWS, *ROWS[:10]]))
    assert found["skipped"] == ["[b]scan.pdf"]
    train, heldout = found["parts"]
    assert (train["name"], heldout["name"]) == ("train", "held-out")
    assert train["documents"] + heldout["documents"] == 110
    assert 0 < heldout["repeated"] < heldout["characters"]
    assert heldout["opening"].partition("<|endoftext|>")[0] in ROWS
    shown = agpt("inspect", folder).stdout
    assert "1 row without text, [b]scan.pdf (not text)" in shown
    assert not store.runs()


def test_a_launch_says_how_it_reads_and_what_it_skips(folder):
    done = agpt("train", folder, *NGRAM)
    found = agpt_json("inspect", folder)
    share = found["parts"][1]["characters"] / found["characters"]
    assert found["summary"] == f"mixed: jsonl, column text, 110 documents, {share:.1%} held out"
    assert found["summary"] in done.stderr.splitlines()
    assert "Skipped in mixed: 1 row without text, [b]scan.pdf (not text)." in done.stderr


def test_generate_writes_exact_text_to_a_pipe():
    odd = lines(ROWS).replace("heron", "\ue000").replace("weir", "\f").replace("mist", "a\u200cb")
    run = agpt_json("train", save("odd.txt", odd), *NGRAM)
    written = subprocess.check_output([*AGPT, "generate", run["id"], "--tokens", "2000"]).decode()
    assert {"\ue000", "\f", "\u200c"} <= set(written) <= set(odd)


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs Linux")
def test_a_disk_that_fills_leaves_a_sample_and_its_record_both_old(store, corpus):
    sampling = {"until": "sample", "synth.method": "wrap", "synth.tokens": 500_000}
    (run,) = control.wait(store, queue(store, {"corpus.source": str(corpus)} | sampling))
    text = Path(save("a.txt", "old text"))
    record = Path(save(record_path(text), "old record"))
    limits = psutil.Process().rlimit(psutil.RLIMIT_FSIZE)
    psutil.Process().rlimit(psutil.RLIMIT_FSIZE, (400_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            export_sample(run, text)
    finally:
        psutil.Process().rlimit(psutil.RLIMIT_FSIZE, limits)
    assert (text.read_bytes(), record.read_bytes()) == (b"old text", b"old record")
    export_sample(run, text)
    assert len(text.read_bytes()) == 500_000
    assert read_record(text).corpus.source == str(corpus)


@pytest.mark.parametrize("case", ["bpe", "bridge", "ids", "words"])
def test_the_memory_estimate_lies_between_the_peak_and_twice_that(store, case):
    if case == "bpe":
        one_line = "".join(prose(400_000).split()) * 8
        settings = TINY | {"corpus.tokenizer": "bpe", "eval.protocol": "published"}
        settings["corpus.source"] = save("a.txt", one_line)
    elif case == "ids":  # nearly all of their n-grams are distinct
        draw = random.Random(0)
        ids = (base64.b64encode(draw.randbytes(33)).decode() for _ in range(30_000))
        source = save("a.log", lines(f"GET /{one} 200" for one in ids))
        settings = TINY | {"model.prior": 7, "corpus.source": source, "eval.max_positions": 1000}
    elif case == "words":
        drawn = np.random.default_rng(0).zipf(1.1, 1_000_000) % 20_000
        source = save("a.txt", " ".join(f"w{number}" for number in drawn))
        settings = TINY | {"model.contexts": "words", "eval.max_positions": 1000}
        settings |= {"corpus.source": source, "corpus.tokenizer": "word"}
    else:
        symbols = "".join(map(chr, range(0x20000, 0x20000 + 20_000)))
        settings = {"until": "sample", "synth.method": "attention-bridge", "synth.tokens": 100}
        settings |= {"synth.bridge_steps": 2, "corpus.source": save("a.txt", symbols * 2)}
        settings |= {"corpus.holdout": 0}
    (run,) = control.wait(store, queue(store, settings))
    assert 1 <= run.memory_estimate / (run.metrics.peak_rss_mb * 1e6) <= 2
