"""The torch engine through the pipeline, the queue and the commands."""

import os
import shutil
import signal
import sys
import tomllib

import numpy as np
import pytest
import tomli_w

from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs import control
from agpt_core.runs.queue.processes import check_queue
from agpt_tui.app import AgptApp
from tests.support import ROOT, agpt, agpt_json, losses, queue, run_here, sets, until, weights
from tests.support.pilot import see
from tests.support.pytorch import DEVICES, needs_cuda

EXAMPLES = ROOT / "docs" / "examples"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("counts", [{}, {"model.prior": 3, "model.recent": 200}], ids=str)
def test_a_run_scores_the_same_on_either_engine(tiny, tmp_path, counts, device):
    settings = tiny | counts | {"train.lr": 0.003, "train.patience": 20}
    on_torch = {"train.engine": "torch", "train.device": device}
    ours = run_here(settings, tmp_path / "numba").metrics
    theirs = run_here(settings | on_torch, tmp_path / "torch").metrics
    assert theirs.nll == pytest.approx(ours.nll, abs=1e-3 if device == "cpu" else 0.02)
    assert (ours.device, ours.precision) == ("cpu", "float32")
    assert (theirs.device == "cpu") == (device == "cpu")
    assert theirs.precision == ("bfloat16" if device == "cuda" else "float32")

    def scored(trained_by, engine):
        checkpoint = tmp_path / trained_by / CHECKPOINT_FILE
        scoring = settings | engine | {"model.init": str(checkpoint), "train.steps": 0}
        return run_here(scoring, tmp_path / f"scored-{trained_by}").metrics

    assert scored("torch", {}).nll == pytest.approx(theirs.nll, abs=1e-5)
    assert scored("numba", on_torch).nll == pytest.approx(ours.nll, abs=1e-5)
    assert scored("numba", on_torch).device == theirs.device


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_the_lstm_runs_beside_the_transformer_and_resumes_to_the_same_bits(store, corpus):
    small = {
        "model.d_model": 16,
        "model.seq_len": 16,
        "train.steps": 400,
        "train.batch_size": 4,
        "train.checkpoint_seconds": 0.02,
    }
    launch = ["run", EXAMPLES / "lstm.toml", "--corpus", corpus, "--seeds", "1", *sets(small)]
    agpt(*launch, "--arm", "lstm", "--detach")
    (killed,) = store.runs()
    until((killed.folder / CHECKPOINT_FILE).exists, pause=0.002)
    os.kill(store.run(killed.id).pid, signal.SIGKILL)
    until(lambda: check_queue(store) or store.run(killed.id).state == "interrupted")
    assert store.run(killed.id).metrics.steps < 400
    control.resume(store, [store.run(killed.id)])
    agpt(*launch)
    killed, transformer, lstm = control.wait(store, store.runs())
    assert [run.state for run in (killed, transformer, lstm)] == ["done"] * 3
    assert weights(killed.folder) == weights(lstm.folder)
    assert losses(store, killed.id) == losses(store, lstm.id)
    groups = agpt_json("compare", lstm.experiment)
    assert {group["arm"] for group in groups} == {"transformer", "lstm"}
    assert "PyTorch on cpu, float32" in agpt("show", lstm.id).stdout
    assert "torch" in lstm.machine
    assert "torch" not in transformer.machine


def test_a_missing_device_fails_the_run_as_bad_input(store, tiny):
    (run,) = control.wait(store, queue(store, tiny | {"train.device": "mps"}))
    if "mps" in DEVICES:
        assert run.state == "done"
    else:
        assert run.bad_input
        assert "set train.device = cpu" in run.error


@needs_cuda
def test_a_run_on_a_gpu_is_recorded_and_resumes(store, tiny):
    settings = tiny | {"train.device": "cuda", "train.steps": 8000}
    (run,) = queue(store, settings)
    until(lambda: (store.run(run.id).metrics.steps or 0) > 100)
    (run,) = control.wait(store, control.stop(store, [store.run(run.id)]))
    assert run.state == "stopped"
    control.resume(store, [run])
    (run,) = control.wait(store, [run])
    assert (run.state, run.metrics.step_mode) == ("done", "CUDA graph")
    assert run.metrics.peak_device_mb > 0
    steps = np.array(losses(store, run.id)["train"])[:, 0]
    np.testing.assert_array_equal(steps, np.arange(1, 8001))


@pytest.mark.slow
async def test_the_lstm_example_launches_from_the_tui(store, corpus, tmp_path):
    presets = shutil.copytree(EXAMPLES, tmp_path / "presets")
    preset = tomllib.loads((presets / "lstm.toml").read_text(encoding="utf-8"))
    preset |= {"seeds": [1], "corpus": {"source": str(corpus)}, "train": {"steps": 10}}
    (presets / "quickstart.toml").write_text(tomli_w.dumps(preset), encoding="utf-8")
    async with AgptApp(store).run_test(size=(160, 40)) as pilot:
        await see(pilot.app, "runs code in", "agpt run quickstart")
        await pilot.press("l")
        await see(pilot.app, "Run this code?")
        await pilot.press("y")
        await see(pilot.app, "2/2", "transformer", "lstm")
    runs = control.wait(store, store.runs())
    assert [(run.arm, run.state) for run in runs] == [("transformer", "done"), ("lstm", "done")]
