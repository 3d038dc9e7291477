"""`--foreground`: runs in the process that launched them."""

import bdb
import os
import pstats
import signal
import subprocess
import sys
import threading
import time

import pytest

from agpt_core.experiment.plan import make_plan
from agpt_core.experiment.presets import Preset
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from tests.support import agpt, losses, queue, sets, until, weights
from tests.support.processes import ENDLESS, ours, start_in_terminal, state_of, training

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

PLUGIN = """
import time
from agpt_core.models.kinds import MODELS, ModelKind, TrigramOptions
from agpt_core.models.trigram import TrigramMlp

class Slow(TrigramMlp):
    def initialize(self, seed, scheme):
        print("reached", flush=True)
        {}
        super().initialize(seed, scheme)

MODELS.register(ModelKind(name="slow", summary="", options=TrigramOptions, code=Slow))
"""


def start_with(statement, corpus, store):
    corpus.with_name("slow.py").write_text(PLUGIN.format(statement), encoding="utf-8")
    options = ["--plugin", "slow.py", "--set", "model.kind=slow", "--steps", 5, "--foreground"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = start_in_terminal("train", corpus, *options, **pipes)
    assert command.stdout.readline() == "reached\n"
    return command, store.runs()[-1]


def test_they_end_on_the_bits_of_queued_runs_and_leave_nothing_behind(store, tiny):
    handler = signal.getsignal(signal.SIGINT)
    plan = make_plan(Preset(name="test", settings=tiny, seeds=[1, 2]))
    here = control.launch(store, plan, foreground=True)
    assert not ours(store.home)
    assert signal.getsignal(signal.SIGINT) == handler
    assert not any("heartbeat" in thread.name for thread in threading.enumerate())
    for one, other in zip(here, control.wait(store, queue(store, tiny, seeds=[1, 2])), strict=True):
        assert (one.state, one.metrics.ppl, one.code) == ("done", other.metrics.ppl, other.code)
        assert weights(one.folder) == weights(other.folder)
        assert losses(store, one.id) == losses(store, other.id)


def test_a_profiler_sees_the_training_loop(corpus, tiny):
    profiler = [sys.executable, "-m", "cProfile", "-o", "profile", "-m", "agpt_tui"]
    subprocess.run([*profiler, "train", corpus, *sets(tiny), "--foreground"], check=True)
    assert any(file.endswith("trainer.py") for file, _, _ in pstats.Stats("profile").stats)


@posix
def test_stop_ends_one_run_and_ctrl_c_ends_all_and_both_save(store, tiny):
    options = ["--arm", "real", "--seeds", "1,2,3", *sets(tiny | ENDLESS), "--foreground"]
    command = start_in_terminal("run", "quickstart", *options, stderr=subprocess.PIPE, text=True)
    first, second, _ = until(store.runs)
    assert training(store, first).pid == command.pid
    assert store.run(second.id).state == "queued"
    agpt("stop", first.id)
    training(store, second)
    os.killpg(command.pid, signal.SIGINT)
    assert "agpt resume quickstart-1" in command.communicate()[1]
    assert command.returncode == 130
    assert [(run.state, run.error) for run in store.runs()] == [("stopped", None)] * 3
    for run in (first, second):
        assert read_checkpoint(run.folder / CHECKPOINT_FILE).is_unfinished


@posix
def test_a_run_at_a_debuggers_prompt_is_alive_and_is_not_interrupted_by_a_stop(store, corpus):
    command, run = start_with("breakpoint()", corpus, store)
    control.stop(store, [run])
    revision = store.run(run.id).revision
    time.sleep(1.5)  # longer than a run that has nothing to save is given to stop
    assert state_of(store, run) == "running"
    assert store.run(run.id).revision > revision
    assert "42\n" in command.communicate("p 6 * 7\nquit\n")[0]
    assert (command.returncode, store.run(run.id).state) == (130, "stopped")


@posix
def test_stop_interrupts_code_that_never_checks_for_it(store, corpus):
    command, run = start_with("while True: time.sleep(0.01)", corpus, store)
    (run,) = control.wait(store, control.stop(store, [run]))
    command.communicate()
    assert (command.returncode, run.state, run.error) == (1, "stopped", None)


def test_a_breakpoint_in_the_users_own_file_fires_unless_it_was_edited(store, corpus, tmp_path):
    plugin = tmp_path / "slow.py"
    plugin.write_text(PLUGIN.format("pass"), encoding="utf-8")
    settings = {"corpus.source": str(corpus), "model.kind": "slow", "train.steps": 1}
    plan = make_plan(Preset(name="test", settings=settings, plugins=[str(plugin)]))
    stops = []

    class Debugger(bdb.Bdb):
        def stop_here(self, _):
            return False

        def user_line(self, frame):
            stops.append(frame.f_lineno)

    debugger = Debugger()
    debugger.set_break(str(plugin), 8)
    try:
        for expected in ({8}, set()):
            stops.clear()
            (run,) = debugger.runcall(control.launch, store, plan, foreground=True)
            assert (run.state, set(stops)) == ("done", expected)
            plugin.write_text(PLUGIN.format("pass  # edited"), encoding="utf-8")
    finally:
        debugger.clear_all_breaks()
