"""A real Dask scheduler and workers on loopback, each with a home of its own."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from distributed import Client

from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs import control
from agpt_core.runs.curves import Curves
from agpt_core.runs.store.records import Wait
from agpt_core.text.records import read_record
from tests.support import ROOT, agpt, agpt_json, losses, queue, run_here, sets, until, weights
from tests.support.pretend_gpus import ON_PRETEND_GPU, PRETEND_PLUGIN, pretend_gpus
from tests.support.processes import ENDLESS, Brake, training

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes, self.workers = folder, [], {}
        file = folder / "scheduler.json"
        self.scheduler = self.start("scheduler", "--port", "0", "--scheduler-file", file)
        until(lambda: file.exists() and file.read_bytes().endswith(b"}"))
        self.address = json.loads(file.read_bytes())["address"]

    def start(self, *arguments, home="", **environment):
        (self.folder / home).mkdir(exist_ok=True)
        listening = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-P", "-m", "dask", *map(str, arguments), *listening]
        environment |= {
            "AGPT_HOME": str(self.folder / home),
            "AGPT_DATA": str(self.folder / home / "data"),
        }
        self.processes.append(
            subprocess.Popen(
                command,
                env=os.environ | environment,
                cwd=self.folder / home,
                start_new_session=True,
            )
        )
        return self.processes[-1]

    def add_workers(self, *names, threads=1, **environment):
        for name in names:
            self.workers[name] = self.start(
                "worker",
                self.address,
                "--nthreads",
                threads,
                "--no-nanny",
                home=name,
                **environment,
            )
        with Client(self.address) as client:
            client.wait_for_workers(len(self.workers), timeout=90)


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    for process in cluster.processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.slow
def test_a_sweep_that_loses_a_worker_gives_the_local_results(
    cluster, store, tiny, corpus, tmp_path
):
    cluster.add_workers("one", "two")
    corpus.write_bytes(corpus.read_text(encoding="utf-8").replace("e", "é").encode("latin-1"))
    settings = tiny | {"corpus.encoding": "latin-1", "synth.method": "wrap", "synth.tokens": 50_000}
    brake = Brake(tmp_path)
    settings |= brake.settings | {"train.checkpoint_seconds": 0.2}
    preset = {"seeds": [1, 2], "sweep": {"train.lr": [0.01, 0.02]}, "plugins": brake.plugins}
    remote = queue(store, settings, scheduler=cluster.address, **preset)

    def midway():
        jobs = list(tmp_path.glob(f"one/jobs/*/{CHECKPOINT_FILE}"))
        return jobs and any((run.folder / CHECKPOINT_FILE).exists() for run in remote)

    until(midway)
    cluster.workers["one"].kill()
    brake.release()
    remote = control.wait(store, remote)
    local = control.wait(store, queue(store, settings, **preset))
    assert [run.error for run in remote] == [None] * 4
    assert sorted(run.attempt for run in remote) == [1, 1, 1, 2]
    for there, here in zip(remote, local, strict=True):
        assert there.metrics["ppl"] == here.metrics["ppl"]
        assert weights(there.folder) == weights(here.folder)
        assert losses(store, there.id) == losses(store, here.id)
        assert len(Curves(store, there.id).read()["memory"])
        assert "train" in there.log_tail()
    assert len(list(tmp_path.glob("two/cache/trie-*"))) == 1
    assert (
        sum(hit is False for run in remote for name, hit in run.cache.items() if "trie" in name)
        <= 2
    )
    assert not list(tmp_path.glob("two/jobs/*"))


@pytest.mark.slow
def test_stop_resume_samples_and_a_lost_scheduler(cluster, store, tiny):
    cluster.add_workers("one")
    sampling = tiny | {"until": "sample", "synth.method": "last-capital", "synth.tokens": 500}
    preset = f"plugins = ['{ROOT / 'docs/examples/last_capital.py'}']\n" + "".join(
        f"{key} = {value!r}\n" for key, value in sampling.items()
    )
    (cluster.folder / "p.toml").write_text(preset, encoding="utf-8")
    agpt("run", "p.toml", "--scheduler", cluster.address)
    assert len((store.runs()[0].folder / SAMPLE_FILE).read_bytes()) == 500
    assert read_record(store.runs()[0].folder / SAMPLE_FILE).corpus.source == tiny["corpus.source"]
    runs = queue(store, tiny | {"train.steps": 10**8}, scheduler=cluster.address, seeds=[1, 2])
    run = until(
        lambda: next((r for r in store.in_state("running") if r.metrics.get("steps")), None)
    )
    runs = control.wait(store, control.stop(store, runs))
    assert [one.state for one in runs] == ["stopped", "stopped"]
    stopped_at = store.run(run.id).metrics["steps"]
    control.resume(store, [store.run(run.id)])
    until(lambda: store.run(run.id).metrics.get("steps", 0) > stopped_at)
    steps = [step for step, _ in losses(store, run.id)["train"]]
    assert steps == list(range(1, len(steps) + 1))
    cluster.scheduler.kill()
    (run,) = control.wait(store, [store.run(run.id)])
    assert run.state == "interrupted"


def test_counts_travel_in_their_checkpoint(cluster, store, tiny, tmp_path):
    cluster.add_workers("one")
    counted = tiny | {"model.prior": 5, "model.recent": 500}
    here = run_here(counted, tmp_path / "here").metrics
    scoring = tiny | {"model.init": str(tmp_path / "here" / CHECKPOINT_FILE), "train.steps": 0}
    (scored,) = control.wait(store, queue(store, scoring, scheduler=cluster.address))
    (trained,) = control.wait(store, queue(store, counted, scheduler=cluster.address))
    assert scored.metrics.nll == trained.metrics.nll == here.nll
    assert weights(trained.folder) == weights(tmp_path / "here")


@pytest.mark.slow
def test_a_search_and_further_steps_give_the_local_results(cluster, store, tiny, tmp_path):
    cluster.add_workers("a", threads=2)
    (tmp_path / "a.toml").write_text("seeds = [1, 2]\n[search]\ntrain.lr = '1e-3..1:log'", "utf-8")
    scores = []
    for place in (["--scheduler", cluster.address], []):
        (first, *_) = agpt_json("tune", "a.toml", *sets(tiny), "--trials", 1, *place)
        runs = agpt_json("extend", first["experiment"] + ".2", "--steps", 5)
        scores.append([(run["point"], run["metrics"]["nll"]) for run in runs])
    assert scores[0] == scores[1]
    assert "through tcp://" in store.run("a-1.6").log_tail()


def test_a_worker_with_other_code_is_named(cluster, store, tmp_path):
    shutil.copytree(ROOT / "agpt_core", tmp_path / "other" / "agpt_core")
    with (tmp_path / "other/agpt_core/base/__init__.py").open("a", encoding="utf-8") as file:
        file.write('VERSION = "0.0.1"')
    cluster.add_workers("old", PYTHONPATH=str(tmp_path / "other"))
    assert (
        "has agpt 0.0.1"
        in agpt("run", "quickstart", "--scheduler", cluster.address, status=2).stderr
    )
    assert not store.runs()


@pytest.mark.parametrize(
    "form",
    ["tcp://127.0.0.1:{}", "nonsense://127.0.0.1:{}", "tcp://127.0.0.1", "tls://127.0.0.1:{}"],
)
def test_an_unreachable_scheduler_is_named(store, form):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = form.format(silent.getsockname()[1])
        assert (
            f"Cannot reach the scheduler at {address}"
            in agpt("run", "quickstart", "--scheduler", address, status=2).stderr
        )
    assert not store.runs()


@pytest.mark.slow
def test_a_run_goes_to_a_worker_with_its_gpu_and_waits_there_for_room(
    cluster, store, tiny, tmp_path
):
    pytest.importorskip("torch")
    cluster.add_workers("plain")
    # Dask's own charts would ask more of the driver than its stand-in can answer.
    with_gpu = pretend_gpus(tmp_path, [1500]) | {"DASK_DISTRIBUTED__DIAGNOSTICS__NVML": "False"}
    plugins = [str(PRETEND_PLUGIN)]
    settings = tiny | ON_PRETEND_GPU | ENDLESS
    runs = queue(store, settings, scheduler=cluster.address, seeds=[1, 2], plugins=plugins)
    until(lambda: {store.run(run.id).waiting_for for run in runs} == {Wait.DEVICE})

    cluster.add_workers("first", threads=2, **with_gpu)
    until(lambda: any(run.metrics.steps for run in store.runs()))
    waiting, running = sorted(store.runs(), key=lambda run: run.metrics.steps or 0)
    assert (waiting.note, waiting.metrics.steps) == ("waiting for device memory", None)
    assert "given GPU-0" in running.log_tail()
    control.wait(store, control.stop(store, [running]))
    training(store, waiting)

    cluster.workers.pop("first").kill()
    cluster.add_workers("second", **with_gpu)
    until(lambda: store.run(waiting.id).log_tail().count("given GPU-0") == 2)
    assert not (tmp_path / "plain" / "jobs").exists()
