"""Files, locks and streams that go missing under a run, and workers that do not answer."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from agpt_core.base.locks import is_held, keep_held, process_lock
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.extension import add_steps
from agpt_core.runs.queue.processes import KILLED, has_supervisor
from agpt_core.runs.store import Store
from tests.support import AGPT, agpt, queue, until, weights
from tests.support.made_up import made_up_study
from tests.support.processes import ENDLESS, Brake, ours, state_of, training


def test_a_run_outlives_the_one_that_it_started_from(store, tiny, tmp_path):
    (parent,) = control.wait(store, queue(store, tiny))
    start = {
        "corpus.source": tiny["corpus.source"],
        "model.init": str(parent.folder / CHECKPOINT_FILE),
    }
    brake = Brake(tmp_path)
    settings = start | brake.settings | {"train.batch_size": 4}
    (scored,) = queue(store, start | {"train.steps": 0})
    (child,) = queue(store, settings, plugins=brake.plugins)
    training(store, child)
    (child,) = control.wait(store, control.stop(store, [child]))
    assert child.state == "stopped"
    brake.release()
    _, unbroken = control.wait(store, [scored, *queue(store, settings, plugins=brake.plugins)])
    control.remove(store, [parent])
    assert not parent.folder.exists()
    (child,) = control.wait(store, control.resume(store, [child]))
    assert (child.state, child.config) == ("done", unbroken.config)
    assert weights(child.folder) == weights(unbroken.folder)
    (further,) = control.wait(store, add_steps(store, [child], 10))
    assert further.metrics.steps == 2010
    assert len(agpt("generate", scored.id, "--tokens", 9).stdout) == 10


@pytest.mark.skipif(sys.platform == "win32", reason="a held file cannot be deleted there")
def test_a_deleted_lock_is_taken_again_even_after_someone_has_looked_at_it(home):
    lock = process_lock(home, "a")
    with lock:
        assert keep_held(lock)
        shutil.rmtree(home / "locks")
        assert not is_held(home, "a")
        assert keep_held(lock)
        assert is_held(home, "a")


def test_deleted_locks_and_cache_stop_no_run_and_a_deleted_folder_is_named(store, tiny):
    settings = tiny | ENDLESS | {"train.checkpoint_seconds": 0.1}
    first, second = queue(store, settings, seeds=[1, 2], jobs=1)
    training(store, first)
    (store.home / "locks").rename(store.home / "gone")
    shutil.rmtree(store.home / "cache")
    assert state_of(store, first) == "running"
    until(lambda: has_supervisor(store, first.launcher))
    training(store, first, steps=store.run(first.id).metrics.steps + 1)
    first.folder.rename(store.home / "gone too")
    (first,) = control.wait(store, [first])
    assert (first.state, first.error.split(". ")[0]) == ("failed", f"{first.folder} is missing")
    assert training(store, second).attempt == 1


HANGS = """
import ctypes
from agpt_core.synthesis.methods import METHODS, Method
METHODS.register(Method(name="hang", summary="", code=lambda *_: ctypes.PyDLL(None).sleep(600)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_stop_wakes_a_suspended_worker_and_kills_one_that_never_answers(store, tiny, tmp_path):
    (tmp_path / "hang.py").write_text(HANGS, encoding="utf-8")
    plugins = [str(tmp_path / "hang.py")]
    (hung,) = queue(store, tiny | {"synth.method": "hang"}, plugins=plugins)
    (suspended,) = queue(store, tiny | ENDLESS)
    until(lambda: store.run(hung.id).stage == "build")
    os.kill(training(store, suspended).pid, signal.SIGSTOP)
    for supervisor in ours(store.home, "supervisor"):
        supervisor.kill()
    said = agpt("stop", hung.id, suspended.id).stderr
    assert "Waiting for them to save" in said
    assert f"{hung.id}: {KILLED.error}" in said
    assert [(run.state, run.error) for run in store.runs()] == [
        ("stopped", KILLED.error),
        ("stopped", None),
    ]
    assert read_checkpoint(suspended.folder / CHECKPOINT_FILE).is_unfinished
    until(lambda: not ours(store.home), timeout=20)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_closed_streams_are_no_error(home):
    made_up_study(home)
    command = ["sh", "-c", '"$@" runs >&- && "$@" rm study-1 <&- 2>&-', "sh", *AGPT]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not Store(home).runs()
