"""Runs that are stopped or killed, and resumed."""

import os
import signal
import subprocess
import sys

import pytest

from agpt_core.base.files import PARTIAL_SUFFIX
from agpt_core.experiment.outcome import STAGE_NAMES
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from tests.support import ROOT, agpt, agpt_json, losses, prose, queue, sets, until, weights
from tests.support.processes import ENDLESS, Brake, ours, start_in_terminal, training

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

KILLED_AT = [
    "compile end 1",
    "corpus end 1",
    "build write 1",
    "build end 1",
    "sample end 1",
    "train write 1",
    "train point 100",
    "train write 5",
    "train end 1",
    "eval end 1",
]


@pytest.mark.slow
def test_a_run_killed_in_every_stage_resumes_to_the_same_bits(store, tiny):
    settings = tiny | {
        "synth.method": "trapped",
        "synth.tunnel": "skip",
        "synth.tokens": 20_000,
        "train.steps": 100,
        "train.dropout": 0.1,
        "train.checkpoint_seconds": 1e-9,
    }
    plugins = [str(ROOT / "tests" / "support" / "trap.py")]
    (bystander,) = queue(store, tiny | ENDLESS)  # which keeps the queue warm
    (store.home / "trap").write_text(KILLED_AT[0], encoding="utf-8")
    (run,) = queue(store, settings, plugins=plugins)
    for moment, following in zip(KILLED_AT, [*KILLED_AT[1:], ""], strict=True):
        (run,) = control.wait(store, [run])
        assert (run.state, run.stage) == ("interrupted", moment.split()[0]), moment
        (store.home / "trap").write_text(following, encoding="utf-8")
        (run,) = control.resume(store, [run])
    run, unbroken = control.wait(store, [run, *queue(store, settings, plugins=plugins)])
    assert {moment.split()[0] for moment in KILLED_AT} == set(STAGE_NAMES)
    assert (run.state, run.metrics.ppl, run.metrics.steps) == ("done", unbroken.metrics.ppl, 100)
    assert weights(run.folder) == weights(unbroken.folder)
    assert losses(store, run.id) == losses(store, unbroken.id)
    assert not list(run.folder.glob(f"*{PARTIAL_SUFFIX}"))
    assert store.run(bystander.id).attempt == 1


@pytest.mark.slow
def test_ctrl_c_stops_cleanly_and_resume_finishes_the_experiment(store, tiny, tmp_path):
    brake = Brake(tmp_path)
    arguments = ["run", brake.preset, "--seeds", "1,2", "--jobs", "1", *sets(tiny | brake.settings)]
    with start_in_terminal(*arguments, stderr=subprocess.PIPE, text=True) as cli:
        first, _ = until(store.runs)
        training(store, first)
        os.killpg(cli.pid, signal.SIGINT)
        assert "agpt resume braked-1" in cli.communicate(timeout=60)[1]
    assert cli.returncode == 130
    assert [run.state for run in store.runs()] == ["stopped", "stopped"]
    until(lambda: not ours(store.home), timeout=10)
    saved = read_checkpoint(first.folder / CHECKPOINT_FILE).description.metrics["steps"]
    assert losses(store, first.id)["train"][-1][0] == saved < 2000
    brake.release()
    assert [run["state"] for run in agpt_json("resume", "braked-1")] == ["done", "done"]
    assert [step for step, _ in losses(store, first.id)["train"]] == list(range(1, 2001))


def test_resume_refuses_a_changed_corpus(store, tiny, corpus):
    (run,) = queue(store, tiny | ENDLESS)
    training(store, run)
    agpt("stop", run.id)
    corpus.write_text(prose(20_000, seed=1), encoding="utf-8")
    assert "has not finished training" in agpt("generate", run.id, "--tokens", 1).stderr
    assert "has finished" in agpt("export", run.id, status=2).stderr
    assert "has changed" in agpt("resume", run.id, status=2).stderr
    assert store.run(run.id).state == "stopped"
