"""Helpers that several test modules use."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from agpt_core.experiment.cache import Cache
from agpt_core.experiment.pipeline import run_pipeline, store_config
from agpt_core.experiment.plan import make_plan
from agpt_core.experiment.preflight import check_runs
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.curves import Curves
from agpt_core.text.tokenizers import CharTokenizer

ROOT = Path(__file__).parents[2]
AGPT = [sys.executable, "-m", "agpt_tui"]
TINY = {
    "model.d_model": 16,
    "model.n_layers": 1,
    "model.seq_len": 16,
    "train.steps": 30,
    "train.batch_size": 4,
}


def prose(size, seed=0):
    """Made-up sentences, with enough repetition to give a trie some shape."""
    rng = random.Random(seed)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(1, 7))) for _ in range(300)]
    weights = [1 / rank for rank in range(1, 301)]
    lines = (
        " ".join(rng.choices(words, weights, k=8)).capitalize() + ".\n"
        for _ in range(size // 20 + 1)
    )
    return "".join(lines)[:size]


def encode(text):
    tokenizer = CharTokenizer(text)
    return tokenizer.encode(text), tokenizer


def random_windows(batch, length, vocab_size, seed=0):
    return np.random.default_rng(seed).integers(vocab_size, size=(batch, length), dtype=np.uint16)


def agpt(*arguments, status=0, environment=None):
    """The command, in a process of its own."""
    done = subprocess.run(
        [*AGPT, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        timeout=240,
        stdin=subprocess.DEVNULL,
        env=os.environ | (environment or {}),
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def agpt_json(*arguments, **options):
    return json.loads(agpt(*arguments, "--json", **options).stdout)


def sets(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def run_here(settings, folder, threads=1, plugins=()):
    """The pipeline in this process. Returns its workspace."""
    plan = make_plan(Preset(name="test", settings=settings, plugins=plugins))
    (checked,) = check_runs([run.config for run in plan.runs])
    folder.mkdir(parents=True, exist_ok=True)
    workspace = RunWorkspace(folder, Cache(folder), lambda _: None)
    workspace.threads = threads
    run_pipeline(store_config(checked.config), workspace)
    return workspace


def queue(store, settings, *, jobs=None, scheduler=None, **preset):
    plan = make_plan(Preset(name="test", settings=settings, **preset))
    return control.launch(store, plan, jobs=jobs, scheduler=scheduler)


def until(condition, timeout=120, pause=0.01):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def weights(folder):
    return {
        name: tensor.tobytes()
        for name, tensor in read_checkpoint(folder / CHECKPOINT_FILE).tensors.items()
    }


def losses(store, run_id):
    curves = Curves(store, run_id).read()
    return {
        name: curves[name][["step", "value"]].tolist()
        for name in ("train", "lr", "gradient_norm", "heldout")
        if name in curves
    }


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
