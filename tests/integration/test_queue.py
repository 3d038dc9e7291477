"""The queue's real processes, killed, starved and crowded."""

import os
import subprocess
import sys

import pytest

from agpt_core.base.errors import InputError
from agpt_core.runs import control
from agpt_core.runs.store.records import Wait
from tests.support import AGPT, agpt_json, queue, sets, until
from tests.support.processes import ENDLESS, Brake, kill, ours, training

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def test_a_dead_queue_is_noticed_even_if_its_process_ids_are_reused(store, tiny):
    first, second = queue(store, tiny | ENDLESS, seeds=[1, 2], jobs=1)
    training(store, first)
    kill(ours(store.home, "supervisor") + ours(store.home))
    until(lambda: not ours(store.home))
    store.update(first.id, {"pid": os.getpid()})
    assert agpt_json("show", first.id)["state"] == "interrupted"
    assert training(store, second).pid != os.getpid()


def test_workers_outlive_the_supervisor_and_start_the_next(store, tiny, tmp_path):
    brake = Brake(tmp_path)
    first, second = queue(store, tiny | brake.settings, seeds=[1, 2], jobs=1, plugins=brake.plugins)
    training(store, first)
    for supervisor in ours(store.home, "supervisor"):
        supervisor.kill()
    brake.release()
    until(lambda: store.run(second.id).state == "done")
    assert (store.run(first.id).state, store.run(first.id).attempt) == ("done", 1)


@pytest.mark.slow
def test_eight_launches_at_once_keep_to_the_cores(home, tiny, tmp_path, request):
    brake = Brake(tmp_path)
    walk = {"synth.method": "wrap", "synth.tokens": 50_000}
    arguments = ["run", brake.preset, *sets(tiny | walk | brake.settings)]
    launches = [
        subprocess.Popen([*AGPT, *arguments, "--seeds", str(seed % 2)], stdout=subprocess.DEVNULL)
        for seed in range(8)
    ]
    until(home.joinpath("runs").exists)
    store = request.getfixturevalue("store")

    def running():
        count = len(store.ids("running"))
        assert count <= 2
        return count

    until(lambda: running() == 2 and store.count() == 8)
    brake.release()
    until(lambda: not running() and all(launch.poll() is not None for launch in launches), 300)
    assert [launch.returncode for launch in launches] == [0] * 8
    assert len({(run.seed, run.metrics["ppl"]) for run in store.runs()}) == 2
    assert (
        sum(not hit for run in store.runs() for name, hit in run.cache.items() if "trie" in name)
        == 1
    )


def test_a_lone_run_takes_the_free_cores_and_gives_them_back(store, tiny):
    (first,) = queue(store, tiny | ENDLESS)
    assert training(store, first).threads == 2
    (second,) = queue(store, tiny | ENDLESS)
    assert (training(store, second).threads, store.run(first.id).threads) == (1, 1)
    with pytest.raises(InputError, match="still active"):
        control.remove(store, [first])


def test_a_run_waits_for_memory(store, tiny, monkeypatch):
    monkeypatch.setenv("AGPT_MEMORY_MB", "300")
    first, second = queue(store, tiny | ENDLESS, seeds=[1, 2])
    training(store, first)
    assert store.run(second.id).state == "queued"
    assert store.run(second.id).waiting_for is Wait.MEMORY
    control.stop(store, [first])
    assert training(store, second).metrics["rss_mb"] * 1e6 < 1.2 * second.memory_estimate


def test_a_crash_in_native_code_fails_only_its_run(store, tiny, tmp_path):
    plugin = """import ctypes
from agpt_core.synthesis.methods import METHODS, Method
METHODS.register(Method(name="crash", summary="", code=lambda *_: ctypes.string_at(0)))"""
    (tmp_path / "crash.py").write_text(plugin, encoding="utf-8")
    run = agpt_json(
        "sample", tiny["corpus.source"], "--plugin", "crash.py", "--method", "crash", status=1
    )
    assert run["state"] in ("failed", "interrupted")
    assert "Segmentation fault" in until(
        lambda: (now := store.run(run["id"])).state == "failed" and now.error
    )
