"""How this folder was written: `python write.py AGPT LAB`, with AGPT the command of release 0.1.0.

LAB is an empty folder whose path the store will hold. The corpus is five made-up books under the
names of gutenberg-5m's files, so that its runs name no path and can resume anywhere.
"""

import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

COMMAND = sys.argv[1]
LAB = Path(sys.argv[2])
HERE = Path(__file__).parent
WORDS = ["the", "a", "heron", "ferry", "lantern", "waits", "crosses", "by", "slow", "old", "reed"]
PRESET = """
seeds = [1, 2]
baseline = "real"
corpus.source = "gutenberg-5m"
model = { d_model = 16, n_layers = 1, seq_len = 16 }
train = { steps = 40, batch_size = 4 }
trie.depth = 6
synth.tokens = 4000

[arms.real]
[arms.wrap]
synth.method = "wrap"
[arms.ngram]
model = { kind = "ngram", order = 3 }
"""


def agpt(line):
    variables = {f"AGPT_{name.upper()}": str(LAB / name) for name in ("home", "data", "kernels")}
    done = subprocess.run(
        [COMMAND, *line.split()], cwd=LAB, env=os.environ | variables, capture_output=True
    )
    return done.stdout.decode()


def write_inputs():
    (LAB / "data").mkdir()
    for number in (1342, 2701, 98, 1400, 2600):
        draw = random.Random(number)
        lines = [" ".join(draw.choices(WORDS, k=7)).capitalize() + ".\n" for _ in range(20)]
        book = f"*** START OF THE BOOK\n{''.join(lines)}*** END OF THE BOOK\n"
        (LAB / "data" / f"{number}-0.txt").write_text(book, encoding="utf-8")
    (LAB / "study.toml").write_text(PRESET, encoding="utf-8")


def make_runs():
    real = "run study.toml --arm real --seeds 1"
    agpt("run study.toml")
    agpt(f"{real} --set corpus.tokenizer=bpe --set corpus.vocab_size=300")
    agpt(f"{real} --set model.kind=graph-attention --set model.hidden=16")
    agpt("sample gutenberg-5m --depth 6 --tokens 2000 --holdout --out sample.txt")
    agpt(f"{real} --set train.lr=1e38")
    long = f"{real} --set train.steps=6000 --set train.lr=0.002 --set train.patience=10"
    agpt(long)
    agpt(f"{long} --detach")
    while "steps" not in json.loads(agpt("show study-7.1 --json"))["metrics"]:
        time.sleep(0.01)
    agpt("stop study-7.1")


def keep():
    runs = json.loads(agpt("runs --json"))
    trained = [run["id"] for run in runs if run["state"] == "done" and "train" in run["seconds"]]
    expected = {
        "runs": [{name: run[name] for name in run if name != "folder"} for run in runs],
        "comparison": json.loads(agpt("compare study-1 --json")),
        "generated": {run: agpt(f"generate {run} --tokens 20 --temperature 0") for run in trained},
    }
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")
    time.sleep(1)  # for the supervisor to leave
    sqlite3.connect(LAB / "home" / "store.sqlite").execute("PRAGMA wal_checkpoint(TRUNCATE)")
    passing = shutil.ignore_patterns("cache", "locks", "*.lock", "*.log", "*-wal", "*-shm")
    for name in ("home", "data"):
        shutil.copytree(LAB / name, HERE / name, ignore=passing)
    for name in ("study.toml", "sample.txt", "sample.txt.agpt.json"):
        shutil.copy(LAB / name, HERE)


write_inputs()
make_runs()
keep()
