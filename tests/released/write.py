"""Write the folder of the release that is on the path, from 0.2.0 on: `python write.py EXAMPLES`.

EXAMPLES is that release's docs/examples. The store records the paths of its inputs under `LAB`,
which must not exist. The corpus is five made-up books under the names of gutenberg-5m's files.
One thing is edited afterwards: each run's launcher, which names the machine.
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

from agpt_core import __version__

LAB = Path("/srv/lab")
HERE = Path(__file__).absolute().parent / __version__
HAS_TRIES = __version__ != "0.2.0"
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
NEWER = f"""seeds = [1]
plugins = ["step_decay.py", "word_order.py"]{COMMON}
[arms.words]
corpus.tokenizer = "word"
model = {{ prior = 2, recent = 64, contexts = "words" }}
train.sampled = 8
[arms.scheduled]
train = {{ schedule = "steps", drop = 0.5, precision = "mixed", accumulate = 2 }}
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
    shutil.copy(Path(sys.argv[1], "unigram.py"), LAB)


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


def make_newer_runs():
    """What 0.3.0 added to the store: other scores, kept inputs, and a history of tries."""
    for name in ("step_decay.py", "word_order.py"):
        shutil.copy(Path(sys.argv[1], name), LAB)
    pairs = [{"sentence_good": s.strip(), "sentence_bad": s.strip()[::-1]} for s in sentences(3, 9)]
    files = {"newer.toml": NEWER, "tried.toml": COMMON}
    for name, text in (files | {"pairs.jsonl": "\n".join(map(json.dumps, pairs))}).items():
        (LAB / name).write_text(text, encoding="utf-8")
    agpt("run newer.toml")
    agpt("eval newer-8.2 --pairs pairs.jsonl")
    agpt("train other.txt --init study-1.1 --steps 5")
    agpt("try tried.toml -m start --set train.lr=1e-4")
    agpt("try tried.toml -m faster --set train.lr=0.03")
    agpt("confirm tried.toml --seeds 21,22")


def keep():
    runs = json.loads(agpt("runs --json"))
    models = [run["id"] for run in runs if run["experiment"] in ("kinds-2", "newer-8")]
    models.append("study-4.2")
    expected = {
        "runs": [{name: run[name] for name in run if name != "folder"} for run in runs],
        "comparisons": {n: json.loads(agpt(f"compare {n} --json")) for n in ("study-1", "study-5")},
        "table": agpt("export study-1 --format csv"),
        "generated": {run: agpt(f"generate {run} --tokens 20 --temperature 0") for run in models},
    }
    if HAS_TRIES:
        expected["history"] = json.loads(agpt("history tried.toml --json"))
    time.sleep(1)  # for the supervisor to leave
    sqlite3.connect(LAB / "home" / "store.sqlite").execute("PRAGMA wal_checkpoint(TRUNCATE)")
    passing = ("cache", "locks", "*.lock", "*.log", "*-wal", "*-shm", "__pycache__")
    shutil.copytree(LAB, HERE, ignore=shutil.ignore_patterns(*passing), dirs_exist_ok=True)
    scores = {run: json.loads(agpt(f"eval {run} other.txt --json"))["metrics"] for run in models}
    expected["other_text"] = scores
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


def hide_the_machine():
    store = sqlite3.connect(HERE / "home" / "store.sqlite", isolation_level=None)
    launcher = json.loads(store.execute("SELECT launcher FROM runs").fetchone()[0])
    neutral = [str(LAB / "python"), {"AGPT_DATA": str(LAB / "data")}, "lab"]
    launcher = json.dumps(launcher | dict(zip(launcher, neutral, strict=False)))
    store.execute("UPDATE runs SET launcher = ?", (launcher,))
    store.execute("VACUUM")
    store.close()
    for path in HERE.glob("home/runs/*/run.json"):
        record = json.loads(path.read_bytes())
        record["run"]["launcher"] = launcher
        path.write_text(json.dumps(record), encoding="utf-8")


write_inputs()
make_runs()
if HAS_TRIES:
    make_newer_runs()
keep()
hide_the_machine()
