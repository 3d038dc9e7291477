"""Workers that are forked from a fork server, beside those that start afresh."""

import shutil
import sys

import pytest

from agpt_core.base.locks import is_held
from agpt_core.runs import control
from tests.support import ROOT, agpt, losses, queue, sets, until, weights
from tests.support.processes import ENDLESS, ours, training

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

# Its seed decides what a run does to its process.
UNRULY = """
import ctypes, os, sys
import numpy as np
from agpt_core.models.kinds import MODELS, TrigramOptions
from agpt_core.models.kinds import ModelKind
from agpt_core.models.trigram import TrigramMlp

class Unruly(TrigramMlp):
    def initialize(self, seed, scheme):
        if seed > 10:  # and not a check for pretrained weights
            sys.seeds = [*getattr(sys, "seeds", []), seed]
            print("found", sys.seeds, os.getppid(), np.random.random(), flush=True)
        if seed == 11:
            np.ones(40_000_000)
        if seed == 12:
            ctypes.string_at(0)
        super().initialize(seed, scheme)

MODELS.register(ModelKind(name="unruly", summary="", options=TrigramOptions, code=Unruly))
"""


def test_forked_runs_end_on_the_bits_of_fresh_ones_and_leave_nothing_running(
    store, tiny, monkeypatch
):
    settings = tiny | {"synth.method": "wrap", "synth.tokens": 5000, "train.dropout": 0.1}
    forked = control.wait(store, queue(store, settings, seeds=[1, 2], jobs=1))
    until(lambda: not ours(store.home), timeout=20)
    monkeypatch.setenv("AGPT_WARM", "0")
    fresh = queue(store, settings, seeds=[1, 2], jobs=1)
    until(lambda: ours(store.home, "worker"))
    for one, other in zip(forked, control.wait(store, fresh), strict=True):
        assert (one.metrics.ppl, one.code) == (other.metrics.ppl, other.code)
        assert weights(one.folder) == weights(other.folder)
        assert losses(store, one.id) == losses(store, other.id)


def test_a_peak_a_crash_and_a_plugins_state_belong_to_one_run(store, tiny, tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY, encoding="utf-8")
    settings = {"corpus.source": tiny["corpus.source"], "model.kind": "unruly", "train.steps": 1}
    plugins = [str(tmp_path / "unruly.py")]
    runs = control.wait(store, queue(store, settings, seeds=[11, 12, 13], jobs=1, plugins=plugins))
    greedy, crashed, modest = (store.run(run.id) for run in runs)
    assert (greedy.state, crashed.state, modest.state) == ("done", "failed", "done")
    assert "Segmentation fault" in crashed.error
    assert greedy.metrics.peak_rss_mb > 320 > modest.metrics.peak_rss_mb
    found = [run.log_tail().partition("found ")[2].split()[:3] for run in runs]
    seeds, parents, draws = zip(*found, strict=True)
    assert seeds == ("[11]", "[12]", "[13]")
    assert (len(set(parents)), len(set(draws))) == (1, 3)


@pytest.mark.slow
def test_an_edit_reaches_the_next_run_and_a_dead_fork_server_stops_none(store, tiny, tmp_path):
    for package in ("agpt_core", "agpt_tui", "presets"):
        shutil.copytree(ROOT / package, tmp_path / "install" / package)
    install = {"PYTHONPATH": str(tmp_path / "install")}
    launch = ["run", "quickstart", "--arm", "real", "--seeds", 1]
    agpt(*launch, *sets(tiny | ENDLESS), "--detach", environment=install)
    first = training(store, store.runs()[0])
    stage = tmp_path / "install" / "agpt_core" / "experiment" / "stages" / "evaluate.py"
    stage.write_bytes(stage.read_bytes() + b"\nEDITED = True\n")
    agpt(*launch, *sets(tiny), environment=install)
    assert store.runs()[1].code != first.code

    for process in ours(store.home, "forkserver"):
        if process.pid != first.pid:
            process.kill()
    agpt(*launch, *sets(tiny), environment=install)
    assert store.runs()[2].code == store.runs()[1].code
    assert is_held(store.home, f"run-{first.id}")
    assert (store.run(first.id).state, store.run(first.id).attempt) == ("running", 1)


def test_a_local_worker_takes_its_text_through_the_cache(store, tiny):
    (run,) = control.wait(store, queue(store, tiny | {"until": "build"}))
    control.clear_cache(store)
    store.update(run.id, {"state": "queued"})
    control.wait(store, [store.run(run.id)])
    assert len(list(store.home.glob("cache/text-*"))) == 2  # the choice of files, and their text


@pytest.mark.slow
def test_two_installs_share_a_store_and_each_runs_its_own_code(store, tiny, tmp_path):
    for package in ("agpt_core", "agpt_tui", "presets"):
        shutil.copytree(ROOT / package, tmp_path / "install" / package)
    (tmp_path / "install" / "agpt_core" / "runs" / "queue" / "forkserver.py").unlink()
    (busy,) = queue(store, tiny | ENDLESS)
    training(store, busy)
    agpt("build", tiny["corpus.source"], environment={"PYTHONPATH": str(tmp_path / "install")})
    assert [run.state for run in store.runs()] == ["running", "done"]
    assert "No module named" in (store.home / "supervisor.log").read_text(encoding="utf-8")
