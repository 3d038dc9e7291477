"""The inputs of `benchmarks.everything`: a text and a store, in two sizes."""

import json
import math
import shlex
import subprocess
import time
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import numpy as np

from agpt_core.experiment.outcome import Update
from agpt_core.runs.comparison.history import Decision, Try
from agpt_core.runs.curves import Curves
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import NewExperiment, NewRun, Run, RunChanges
from agpt_core.text.sources import NAMED
from benchmarks.timing import AGPT

_SEEDS = 4
_PRESET = """
seeds = [1, 2]
corpus.source = "book.txt"
model.seq_len = 32
train.steps = {steps}
"""


@dataclass(frozen=True)
class Size:
    """A command names these in braces."""

    characters: int
    excerpt: int
    """The characters that a pretrained model and the Python API score."""
    pairs: int
    steps: int
    tokens: int
    few: int
    """Of what is slow: trials, versions, and tens of a pretrained model's tokens."""
    runs: int
    context: int


SMALL = Size(100_000, 1_000, 100, steps=10, tokens=400, few=2, runs=20, context=64)
LARGE = Size(2_000_000, 10_000, 2_000, steps=200, tokens=8_000, few=20, runs=400, context=1024)


class Workload:
    """The current folder, with the end of War and Peace as text, JSONL and minimal pairs."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.text = NAMED["gutenberg-5m"].read()[-size.characters :]
        self.excerpt = self.text[: size.excerpt]
        lines = [line for line in self.text.split("\n") if len(line) > 40][: size.pairs]
        pairs = [
            {"sentence_good": line, "sentence_bad": " ".join(reversed(line.split()))}
            for line in lines
        ]
        paragraphs = [{"text": paragraph} for paragraph in self.text.split("\n\n")]
        for name, content in {
            "book.txt": self.text,
            "excerpt.txt": self.excerpt,
            "book.jsonl": "\n".join(map(json.dumps, paragraphs)),
            "pairs.jsonl": "\n".join(map(json.dumps, pairs)),
            "study.toml": _PRESET.format(steps=size.steps),
        }.items():
            Path(name).write_text(content, encoding="utf-8")

    def agpt(self, command: str) -> float:
        """The seconds from its start to its exit."""
        words = shlex.split(command.format(**asdict(self.size)))
        began = time.perf_counter()
        done = subprocess.run([*AGPT, *words], capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - began
        if done.returncode not in ((0, 3, 4) if words[0] == "try" else (0,)):
            raise SystemExit(f"agpt {shlex.join(words)} failed:\n{done.stderr}")
        return seconds

    def fill_store(self) -> None:
        """Adds `sweep` and a history of tries, made of copies of a real run with noisy scores."""
        self.agpt("try study.toml")
        store = Store()
        tries = store.experiments()[-1]
        real = store.runs(tries.id)[0]
        (tried,) = Try.all_of(tries)
        with store.writing():
            for number in range(2, self.size.few + 1):
                version = store.add_experiment(
                    NewExperiment(command="try", preset=tries.preset), []
                )
                ids = _add_copies(store, version, real, number / 1e4, is_swept=False)
                own = replace(tried, experiment=version, number=number, runs=ids, against=tries.id)
                record = [replace(own, decision=Decision.UNDECIDED).to_json()]
                store.update_experiment(version, {"loop": (tries.loop or {}) | {"tries": record}})
            preset = tries.preset | {"name": "sweep"}
            sweep = store.add_experiment(NewExperiment(command="run", preset=preset), [])
            for number in range(1, self.size.runs // _SEEDS + 1):
                _add_copies(store, sweep, real, number / 1e3, is_swept=True)


def _add_copies(store: Store, experiment: str, run: Run, lr: float, *, is_swept: bool) -> list[str]:
    template = NewRun(**{field.name: getattr(run, field.name) for field in fields(NewRun)})
    point = {"train.lr": lr}
    config = replace(run.config, settings=run.config.settings | point)
    copies = [
        replace(template, config=replace(config, seed=seed), point=point if is_swept else {})
        for seed in range(1, _SEEDS + 1)
    ]
    points = {name: curve.tolist() for name, curve in Curves(store, run.id).read().items()}
    ids = store.add_runs(experiment, copies)
    random = np.random.default_rng(store.count())
    for run_id in ids:
        losses = np.array(run.metrics["block_losses"])
        losses *= random.normal(1, 0.01, len(losses))
        nll = losses.sum() / run.metrics["positions"]
        metrics = run.metrics.updated(nll=nll, ppl=math.exp(nll), block_losses=losses.tolist())
        store.claim(run_id, 0)
        store.report(run_id, Update(points=points))
        results = RunChanges(state="done", metrics=metrics, seconds=run.seconds, code=run.code)
        store.update(run_id, results)
    return ids
