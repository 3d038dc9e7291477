"""A run has the environment, cores and limits of its launcher, and none of them is written down."""

import json
import os
import subprocess
import sys
import zipfile

import psutil
import pytest

from agpt_core.experiment.cache import Cache
from agpt_core.runs import control
from agpt_core.runs.extension import add_seeds
from tests.support import AGPT, agpt, agpt_json, prose, queue, sets, until
from tests.support.processes import ENDLESS, kill, ours, training

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")

SECRET = "hunter2-5f1c9e"
WITNESS = """
import json, os, resource, sys
from dataclasses import replace
from agpt_core.models.kinds import MODELS

MODELS.register(replace(MODELS["transformer"], name="witness"))
if any(word.startswith("agpt_core.runs.queue.") for word in sys.orig_argv):
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    seen = [os.environ.get("ALPHA"), sorted(os.sched_getaffinity(0)), files, os.nice(0)]
    print("seen", json.dumps(seen), flush=True)
"""


@pytest.fixture
def witness(tiny, tmp_path):
    """The options of `queue` for a run that logs what it has inherited."""
    (tmp_path / "witness.py").write_text(WITNESS, encoding="utf-8")
    return {"settings": tiny | {"model.kind": "witness"}, "plugins": [str(tmp_path / "witness.py")]}


def seen(run):
    return json.loads(run.log_tail().rpartition("seen ")[2].splitlines()[0])


def test_a_run_has_its_launchers_variables_cores_and_limits_while_another_queue_is_busy(
    store, tiny, witness
):
    import resource

    training(store, *queue(store, tiny | ENDLESS))
    core = max(os.sched_getaffinity(0))

    def restrict():
        os.sched_setaffinity(0, [core])
        resource.setrlimit(resource.RLIMIT_NOFILE, (321, 321))
        os.nice(1)

    command = ["train", tiny["corpus.source"], "--plugin", "witness.py", *sets(witness["settings"])]
    variables = os.environ | {"ALPHA": "5000"}
    subprocess.run([*AGPT, *command], env=variables, preexec_fn=restrict, check=True)
    assert seen(store.runs()[1]) == ["5000", [core], 321, min(19, os.nice(0) + 1)]
    assert not store.runs()[1].environment_lost


def test_two_jobs_share_no_process_and_one_outlives_the_other(store, tiny, monkeypatch):
    runs = {}
    for job in "AB":
        monkeypatch.setenv("SLURM_JOB_ID", job)
        runs[job] = training(store, *queue(store, tiny | ENDLESS))
    job_a = [process for process in ours(store.home) if process.environ()["SLURM_JOB_ID"] == "A"]
    worker = psutil.Process(runs["B"].pid)
    assert not {worker, *worker.parents()} & set(job_a)
    kill(job_a)
    (later,) = control.wait(store, queue(store, tiny))
    assert [run.state for run in store.runs()] == ["interrupted", "running", "done"]
    assert later.launcher == runs["B"].launcher


def test_launches_from_one_shell_share_a_supervisor(store, tiny):
    for _ in range(2):
        agpt("run", "quickstart", "--arm", "real", "--seeds", 1, *sets(tiny | ENDLESS), "--detach")
    first, second = store.runs()
    assert first.launcher == second.launcher
    assert psutil.Process(training(store, second).pid).parent().parent() in ours(store.home)


def test_a_run_says_so_if_it_starts_after_its_launchers_processes_died(store, witness, monkeypatch):
    with monkeypatch.context() as job:
        job.setenv("ALPHA", "1")
        witness["settings"] |= ENDLESS
        first, second, third = queue(store, **witness, seeds=[1, 2, 3], jobs=1)
    training(store, first)
    kill(ours(store.home, "supervisor"))
    control.wait(store, control.stop(store, [first]))
    second = training(store, second)  # the first's worker has kept the environment
    assert (seen(second)[0], second.environment_lost) == ("1", False)

    until(lambda: kill(ours(store.home)) or not ours(store.home))
    assert not agpt_json("show", third.id)["environment_lost"]
    third = training(store, third)
    assert (seen(third)[0], third.to_json()["environment_lost"]) == (None, True)
    assert "lost: its launcher's processes had died" in agpt("show", third.id).stdout


def test_an_extension_and_a_resume_have_the_environment_of_their_own_command(
    store, witness, monkeypatch
):
    monkeypatch.setenv("ALPHA", "launch")
    first, second = queue(store, **witness, seeds=[1, 2], jobs=1)
    control.stop(store, [second])
    monkeypatch.setenv("ALPHA", "extend")
    add_seeds(store, [first], [3])
    monkeypatch.setenv("ALPHA", "resume")
    control.resume(store, [store.run(second.id)])
    runs = control.wait(store, store.runs())
    assert [seen(run)[0] for run in runs] == ["launch", "resume", "extend"]


@pytest.mark.slow
def test_a_search_has_its_environment_and_no_secret_reaches_a_file(store, tiny, witness, tmp_path):
    training(store, *queue(store, tiny | ENDLESS))
    preset = 'plugins = ["witness.py"]\n'
    (tmp_path / "own.toml").write_text(preset, encoding="utf-8")
    names = ["API_KEY", "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY"]
    variables = dict.fromkeys(names, SECRET) | {"ALPHA": "7"}
    search = ["--space", "train.lr=1e-3..1e-2", "--trials", 2, "--seeds", 1]
    agpt("tune", "own.toml", *sets(witness["settings"]), *search, environment=variables)
    assert {seen(run)[0] for run in store.runs("own-2")} == {"7"}
    agpt("export", "own-2", "--out", "own.agpt", environment=variables)
    contents = [path.read_bytes() for path in store.home.rglob("*") if path.is_file()]
    with zipfile.ZipFile(tmp_path / "own.agpt") as bundle:
        contents += map(bundle.read, bundle.namelist())
    assert not any(SECRET.encode() in content for content in contents)


@pytest.mark.slow
def test_ten_edits_of_a_corpus_keep_the_cache_in_bounds_and_spare_a_live_run(
    store, tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("AGPT_CACHE_MB", "40")
    training(store, *queue(store, tiny | ENDLESS))
    cache = Cache(store.home)
    mapped = {
        part.path.split("/")[-2]
        for part in psutil.Process(store.runs()[0].pid).memory_maps()
        if part.path.startswith(str(cache.folder))
    }
    text, path = prose(3_400_000), tmp_path / "edited.txt"
    ever = {}
    for edit in range(10):
        path.write_text(f"{edit} {text}", encoding="utf-8")
        settings = {"corpus.source": str(path), "until": "build"}
        assert control.wait(store, queue(store, settings))[0].state == "done"
        sizes = {entry.name: entry.size for entry in cache.entries()}
        assert sum(sizes.values()) <= 40e6
        ever |= sizes
    assert sum(ever.values()) > 2 * 40e6
    assert mapped
    assert mapped <= sizes.keys()
    assert "of at most 40 MB" in " ".join(agpt("cache").stdout.split())
