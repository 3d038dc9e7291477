"""Writes that fail under a run."""

import sqlite3
import sys

import psutil
import pytest

from agpt_core.base.files import PARTIAL_SUFFIX
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.store import Store
from tests.support import agpt, losses, queue, until
from tests.support.processes import ENDLESS, small_disk, training

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_write_that_fails_midway_leaves_the_store_and_the_last_checkpoint_whole(store, tiny):
    (run,) = queue(
        store,
        tiny
        | ENDLESS
        | {"model.d_model": 256, "train.optimizer": "adam", "train.checkpoint_seconds": 0.1},
    )
    until((run.folder / CHECKPOINT_FILE).exists)
    psutil.Process(store.run(run.id).pid).rlimit(psutil.RLIMIT_FSIZE, (8_000_000, 8_000_000))
    (run,) = control.wait(store, [run])
    assert run.state == "failed"
    assert "File too large" in run.error
    assert not list(run.folder.glob(f"*{PARTIAL_SUFFIX}"))
    assert sqlite3.connect(store.path).execute("PRAGMA integrity_check").fetchone() == ("ok",)
    saved = read_checkpoint(run.folder / CHECKPOINT_FILE).description.metrics["steps"]
    control.resume(store, [run])
    training(store, run, steps=run.metrics["steps"] + saved + 1)
    steps = [step for step, _ in losses(store, run.id)["train"]]
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.slow
def test_a_disk_too_full_even_for_the_store_fails_the_run_with_the_cause(tiny, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        store = Store(disk)
        (run,) = queue(store, tiny | ENDLESS | {"train.checkpoint_seconds": 2})
        until((run.folder / CHECKPOINT_FILE).exists)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(8 << 20))
        until(lambda: store.run(run.id).state == "failed", timeout=30)
        assert "Free some space" in store.run(run.id).error
        assert read_checkpoint(run.folder / CHECKPOINT_FILE).is_unfinished
        store.close()


def test_an_unwritable_folder_fails_the_run_or_its_launch_with_the_cause(store, tiny, corpus):
    (store.home / "cache").touch()  # permissions would not stop root
    assert str(store.home / "cache") in agpt("build", corpus, status=1).stderr
    (store.home / "cache").rename(store.home / "runs")
    (run,) = control.wait(store, queue(store, tiny | {"until": "build"}))
    assert run.state == "failed"
    assert str(store.home / "runs") in run.error
