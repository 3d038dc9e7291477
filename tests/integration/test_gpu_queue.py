"""GPUs as resources of the queue."""

import json
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.base.gpus import VISIBLE_GPUS, Gpu, machine_gpus, visible_gpus
from agpt_core.runs import control
from agpt_core.runs.curves import Curves
from agpt_core.runs.queue.scheduling import Claim, GpuPlan, MemoryWait, Need
from agpt_core.runs.store.records import Wait
from tests.support import agpt, queue, until
from tests.support.pretend_gpus import ON_PRETEND_GPU, PRETEND_PLUGIN, pretend_gpus
from tests.support.pretend_gpus.driver import pynvml
from tests.support.processes import ENDLESS, training

GPUS = [Gpu("GPU-aa1", 100, 100), Gpu("GPU-ab2", 100, 90), Gpu("GPU-c3", 40, 40)]


def placed(plan, *needs):
    claims = [None if plan.shortage(need) else plan.place(need) for need in needs]
    return [claim and claim.gpu for claim in claims]


def on_any(*sizes):
    return [Need("cuda", size, None) for size in sizes]


@pytest.mark.parametrize(
    ("listed", "numbers"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("2, 0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("GPU-ab,GPU-c3", [1, 2]),
        ("GPU-a", []),
        ("MIG-aa1", []),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(listed, numbers):
    assert visible_gpus(GPUS, listed) == [GPUS[number] for number in numbers]


def test_runs_spread_over_the_gpus_and_then_share_them():
    expected = ["GPU-aa1", "GPU-ab2", "GPU-c3", "GPU-aa1", "GPU-ab2", None, "GPU-aa1"]
    assert placed(GpuPlan(GPUS, []), *on_any(30, 30, 30, 30, 50, 50, 40)) == expected


def test_a_number_counts_among_the_gpus_that_the_launch_could_see():
    need = Need("cuda:1", 10, "2,0")
    plan = GpuPlan(GPUS, [])
    assert placed(plan, need, Need("cuda", 10, "0")) == ["GPU-aa1", "GPU-aa1"]
    assert plan.environment(need, "GPU-aa1") == {VISIBLE_GPUS: "GPU-c3,GPU-aa1"}


def test_memory_that_a_run_has_taken_is_not_counted_twice():
    gpu = Gpu("GPU-a", 100, 60)
    assert placed(GpuPlan([gpu], [Claim("GPU-a", 50, 40)]), *on_any(51, 50)) == [None, "GPU-a"]
    assert placed(GpuPlan([gpu], [Claim("GPU-a", 10, 40)]), *on_any(61, 60)) == [None, "GPU-a"]


def test_a_run_that_seems_too_large_and_an_exclusive_gpu_take_one_run():
    assert placed(GpuPlan(GPUS[1:2], []), *on_any(500, 1)) == ["GPU-ab2", None]
    exclusive = replace(GPUS[0], is_shareable=False)
    assert placed(GpuPlan([exclusive], []), *on_any(1, 1)) == ["GPU-aa1", None]


def test_a_large_run_waits_for_the_large_gpu():
    gpus = [Gpu("GPU-24", 24, 24), Gpu("GPU-2", 2, 2)]
    assert placed(GpuPlan(gpus, []), *on_any(10, 10, 10, 1)) == ["GPU-24", "GPU-24", None, "GPU-2"]
    assert placed(GpuPlan(gpus, []), *on_any(30, 30)) == ["GPU-24", None]


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Gives `machine_gpus()` for GPUs with these traits."""

    def driver(*traits):
        gpus = [{"total": 100, "free": 100} | each for each in traits]
        (tmp_path / "gpus.json").write_text(json.dumps(gpus), encoding="utf-8")
        return machine_gpus()

    monkeypatch.setenv("PRETEND_GPUS", str(tmp_path / "gpus.json"))
    monkeypatch.setitem(sys.modules, "pynvml", pynvml)
    monkeypatch.setattr("agpt_core.base.gpus._has_driver", lambda: True)
    return driver


def test_the_seeds_of_a_mixed_arm_all_go_to_gpus_with_bfloat16(driver):
    gpus = driver({"capability": (7, 5)}, {})
    mixed = Need("cuda", 40, None, "mixed")
    assert placed(GpuPlan(gpus, []), *[mixed] * 3, *on_any(40)) == ["GPU-1", "GPU-1", None, "GPU-0"]
    assert placed(GpuPlan(gpus[:1], []), mixed) == ["GPU-0"]


def test_a_mixed_run_takes_the_gpu_that_holds_it_over_one_with_bfloat16():
    gpus = [Gpu("GPU-24", 24, 24, has_bfloat16=False), Gpu("GPU-2", 2, 2)]
    assert placed(GpuPlan(gpus, []), *[Need("cuda", 10, None, "mixed")] * 2) == ["GPU-24"] * 2


@pytest.mark.parametrize("trait", [{"mig": 1}, {"is_lost": True}], ids=str)
def test_a_gpu_that_cannot_be_planned_leaves_the_others_in_use(driver, trait):
    gpus = driver(trait, {"mig": 0}, {})
    assert placed(GpuPlan(gpus, []), *on_any(60, 60, 60)) == ["GPU-1", "GPU-2", None]
    assert [gpu.uuid for gpu in visible_gpus(gpus, "0,2")] == ["GPU-2"]
    assert GpuPlan(gpus, []).shortage(Need("cuda", 60, "0")) is None  # PyTorch then decides


@given(st.lists(st.integers(1, 120)))
def test_runs_that_share_a_gpu_always_fit_it(sizes):
    plan = GpuPlan(GPUS, [])
    placed(plan, *on_any(*sizes))
    for gpu in GPUS:
        shares = [claim.estimate for claim in plan.claims if claim.gpu == gpu.uuid]
        assert len(shares) < 2 or sum(shares) <= gpu.free_memory


def test_a_run_waits_for_our_runs_without_limit_and_for_other_programs_until_the_timeout():
    full = [Gpu("GPU-a", 100, 10), Gpu("GPU-b", 100, 10)]
    plan = GpuPlan(full, [Claim("GPU-a", 90, 90)])
    blocked = {device: plan.shortage(Need(device, 50, None)) for device in ("cuda:0", "cuda:1")}
    wait = MemoryWait()
    assert wait.timed_out(blocked) == set()
    wait.timeout = -1
    assert wait.timed_out(blocked) == set()  # the deadline was set when the wait began
    wait.timed_out({})
    assert wait.timed_out(blocked) == {"cuda:1"}


@pytest.fixture
def launch(store, tiny, monkeypatch, tmp_path):
    """Queues runs that need about 840 MB each, on GPUs with so much free."""
    pytest.importorskip("torch")

    def launch(free_mb, seeds):
        for name, value in pretend_gpus(tmp_path, free_mb).items():
            monkeypatch.setenv(name, value)
        settings = tiny | ON_PRETEND_GPU | ENDLESS
        return queue(store, settings, seeds=seeds, plugins=[str(PRETEND_PLUGIN)])

    monkeypatch.setenv("AGPT_CORES", "4")
    monkeypatch.delenv(VISIBLE_GPUS, raising=False)
    return launch


def test_the_queue_fills_the_gpus_holds_a_run_back_and_shows_their_memory(store, launch):
    *fitting, last = launch([1000, 1900], seeds=[1, 2, 3, 4])
    fitting = [training(store, run) for run in fitting]
    assert [run.gpu for run in fitting] == ["GPU-1", "GPU-0", "GPU-1"]
    assert all(f"given {run.gpu}\n" in run.log_tail() for run in fitting)
    assert store.run(last.id).waiting_for is Wait.DEVICE_MEMORY
    control.stop(store, fitting)
    training(store, last)
    control.stop(store, [last])
    shown = agpt("show", fitting[0].id).stdout
    assert "device memory  123 MB at the peak" in shown
    assert set(Curves(store, fitting[0].id).read()["device_memory"]["value"]) == {123}


def test_a_run_fails_if_other_programs_keep_its_gpu_full(store, launch, monkeypatch):
    monkeypatch.setenv("AGPT_WAIT_SECONDS", "1")
    (run,) = control.wait(store, launch([300], seeds=[1]))
    assert (run.state, run.attempt) == ("failed", 0)
    assert "other programs leave 300 MB free" in run.error


def test_a_gpu_that_is_not_there_is_refused_at_the_launch(corpus, tmp_path):
    pytest.importorskip("torch")
    environment = pretend_gpus(tmp_path, [1000, 1000]) | {VISIBLE_GPUS: "1"}
    done = agpt("train", corpus, "--set", "train.device=cuda:1", status=2, environment=environment)
    assert "no device cuda:1 here.\nChoose from: cuda, cuda:0." in done.stderr


def test_small_runs_share_a_real_gpu(store, tiny):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    runs = queue(store, tiny | ENDLESS | {"train.device": "cuda:0"}, seeds=[1, 2])
    runs = [training(store, run) for run in runs]
    until(lambda: len(store.in_state("running")) == 2)
    assert {run.gpu for run in runs} <= {gpu.uuid for gpu in machine_gpus()}
    assert all(0 < run.metrics.device_mb * 1e6 < run.device_memory_estimate for run in runs)
