"""How this folder was written: `python write.py UNIGRAM`, with release 0.2.0 on the path.

UNIGRAM is that release's docs/examples/unigram.py. The store records the paths of its inputs under
`LAB`, which must not exist. The corpus is five made-up books under the names of gutenberg-5m's
files. One thing is edited afterwards: each run's launcher, which names the machine.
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

LAB = Path("/srv/lab")
HERE = Path(__file__).absolute().parent
WORDS = ["the", "a", "heron", "ferry", "lantern", "waits", "crosses", "by", "slow", "old", "reed"]
BOOK = "*** START OF THE BOOK\n{}*** END OF THE BOOK\n"
COMMON = """
corpus.source = "gutenberg-5m"
train = { steps = 20, batch_size = 4 }
model = { d_model = 8, n_layers = 1, seq_len = 16 }
"""
STUDY = f"""seeds = [1, 2]
baseline = "plain"{COMMON}
[arms.plain]
[arms.ngram]
model = {{ kind = "ngram", order = 3 }}
"""
KINDS = f"""seeds = [1]
plugins = ["unigram.py"]{COMMON}
[arms.basic]
model = {{ prior = 3, recent = 64 }}
[arms.rich]
model = {{ prior = 3, recent = 64, contexts = "rich" }}
[arms.bpe]
model = {{ prior = 2, recent = 64 }}
corpus = {{ tokenizer = "bpe", vocab_size = 300 }}
[arms.word]
corpus.tokenizer = "word"
[arms.jsonl]
corpus.source = "rows.jsonl"
[arms.plugin]
model.kind = "unigram"
"""


def agpt(line):
    variables = {f"AGPT_{name.upper()}": str(LAB / name) for name in ("home", "data")}
    command = [sys.executable, "-m", "agpt_tui", *line.split()]
    done = subprocess.run(command, cwd=LAB, env=os.environ | variables, stdout=subprocess.PIPE)
    done.check_returncode()
    return done.stdout.decode()


def sentences(seed, count):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=7)).capitalize() + ".\n" for _ in range(count)]


def write_inputs():
    (LAB / "data").mkdir(parents=True)
    files = {
        f"data/{n}-0.txt": BOOK.format("".join(sentences(n, 24)))
        for n in (1342, 2701, 98, 1400, 2600)
    }
    rows = [json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(sentences(1, 80))]
    files |= {"rows.jsonl": "".join(rows), "other.txt": "".join(sentences(2, 30))}
    files |= {"study.toml": STUDY, "kinds.toml": KINDS}
    for name, text in files.items():
        (LAB / name).write_text(text, encoding="utf-8")
    shutil.copy(sys.argv[1], LAB / "unigram.py")


def make_runs():
    agpt("run study.toml")
    (LAB / "pinned.toml").write_text(agpt("presets study-1"), encoding="utf-8")
    agpt("export study-1 --out study.agpt --checkpoints")
    agpt("run kinds.toml")
    agpt("sample gutenberg-5m --depth 6 --tokens 1000 --holdout --out sample.txt")
    plain = "run study.toml --arm plain --seeds 1"
    agpt(f"{plain} --set train.lr=0.01")
    agpt("extend study-4 --steps 10")
    agpt("tune study.toml --space train.lr=1e-3..1e-1:log --trials 2 --seeds 1,2")
    long = f"{plain} --set train.steps=2500 --set train.lr=0.002"
    agpt(long)
    agpt(f"{long} --detach")
    store = sqlite3.connect(LAB / "home" / "store.sqlite")
    sql = "SELECT 1 FROM runs WHERE id = 'study-7.1' AND stage = 'train'"
    while not store.execute(sql).fetchall():
        time.sleep(0.005)
    with store:  # what `agpt stop` does, which would take longer to start than the run to end
        store.execute("UPDATE runs SET stop_wanted = 1 WHERE id = 'study-7.1'")
    while json.loads(agpt("show study-7.1 --json"))["state"] != "stopped":
        time.sleep(0.1)


def keep():
    runs = json.loads(agpt("runs --json"))
    models = [run["id"] for run in runs if run["experiment"] == "kinds-2"] + ["study-4.2"]
    expected = {
        "runs": [{name: run[name] for name in run if name != "folder"} for run in runs],
        "comparisons": {n: json.loads(agpt(f"compare {n} --json")) for n in ("study-1", "study-5")},
        "table": agpt("export study-1 --format csv"),
        "generated": {run: agpt(f"generate {run} --tokens 20 --temperature 0") for run in models},
    }
    time.sleep(1)  # for the supervisor to leave
    sqlite3.connect(LAB / "home" / "store.sqlite").execute("PRAGMA wal_checkpoint(TRUNCATE)")
    passing = ("cache", "locks", "*.lock", "*.log", "*-wal", "*-shm")
    shutil.copytree(LAB, HERE, ignore=shutil.ignore_patterns(*passing), dirs_exist_ok=True)
    scores = {run: json.loads(agpt(f"eval {run} other.txt --json"))["metrics"] for run in models}
    expected["other_text"] = scores
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


def hide_the_machine():
    store = sqlite3.connect(HERE / "home" / "store.sqlite", isolation_level=None)
    launcher = json.loads(store.execute("SELECT launcher FROM runs").fetchone()[0])
    neutral = [str(LAB / "python"), {"AGPT_DATA": str(LAB / "data")}, "lab"]
    launcher = json.dumps(dict(zip(launcher, neutral, strict=True)))
    store.execute("UPDATE runs SET launcher = ?", (launcher,))
    store.execute("VACUUM")
    store.close()
    for path in HERE.glob("home/runs/*/run.json"):
        record = json.loads(path.read_bytes())
        record["run"]["launcher"] = launcher
        path.write_text(json.dumps(record), encoding="utf-8")


write_inputs()
make_runs()
keep()
hide_the_machine()
