"""A store that is lost, damaged or unwritable."""

import json
import os
import shutil
import sqlite3
import subprocess

import psutil
import pytest

from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.queue.processes import check_queue
from agpt_core.runs.store import Store
from agpt_core.runs.store.folders import RECORD_FILE
from tests.support import ROOT, agpt, agpt_json, losses, queue, until
from tests.support.made_up import add_experiment, contents, made_up_study
from tests.support.processes import ENDLESS, ours, small_disk, training


def overwrite(path, start, stop):
    content = bytearray(path.read_bytes())
    content[start:stop] = b"\x5a" * len(content[start:stop])
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: os.truncate(path, 20_000),
        lambda path: overwrite(path, 0, 100),
        lambda path: overwrite(path, -60_000, None),
    ],
    ids=["deleted", "emptied", "cut short", "header", "late pages"],
)
def test_a_lost_or_damaged_store_is_rebuilt_whole(home, damage, caplog):
    before = made_up_study(home)
    damage(home / "store.sqlite")
    left = [path.read_bytes() for path in home.glob("store.sqlite") if path.stat().st_size]
    store = Store(home)
    contents(store)  # which comes upon the damage, wherever it lies
    assert contents(store) == before
    assert "rebuilt from the folders of its runs (5)" in caplog.text
    assert [path.read_bytes() for path in home.glob("damaged-*.sqlite")] == left


def test_the_released_store_is_rebuilt_once_it_has_been_opened(tmp_path):
    shutil.copytree(ROOT / "tests" / "released" / "0.1.0" / "home", tmp_path / "old")
    store = Store(tmp_path / "old")
    before = contents(store)
    store.close()
    store.path.unlink()
    assert contents(Store(store.home)) == before


def test_a_record_of_an_older_format_is_migrated(home):
    old = sqlite3.connect(
        f"{(ROOT / 'tests/released/0.1.0/home/store.sqlite').as_uri()}?immutable=1", uri=True
    )
    old.row_factory = sqlite3.Row
    record = {
        "format": 1,
        "experiment": dict(old.execute("SELECT * FROM experiments").fetchone()),
        "run": dict(old.execute("SELECT * FROM runs").fetchone()),
    }
    for name in ("study-1.1", "a copy of study-1.1"):
        (home / "runs" / name).mkdir(parents=True)
        (home / "runs" / name / RECORD_FILE).write_text(json.dumps(record), encoding="utf-8")
    assert [(run.id, run.code) for run in Store(home).runs()] == [("study-1.1", "0.1.0")]


def test_a_new_run_never_takes_the_folder_of_one_that_the_store_forgot(home):
    made_up_study(home)
    (home / "store.sqlite").unlink()
    (home / "runs" / "study-1.6" / RECORD_FILE).write_bytes(b'{"format": ')
    (home / "runs" / "study-7.1").mkdir()  # as 0.1.0 left them, with no record
    store = Store(home)
    assert store.ids() == ["study-1.1", "study-1.3", "study-1.4", "study-1.5"]
    assert add_experiment(store, {"a": {}}, lambda *_: 7)[0].id == "study-8.1"


def test_a_run_whose_store_is_deleted_saves_and_can_be_resumed(store, tiny):
    first, second = queue(store, tiny | ENDLESS, seeds=[1, 2], jobs=1)
    worker = psutil.Process(training(store, first).pid)
    store.path.unlink()
    check_queue(store)
    until(lambda: not ours(store.home))
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
    assert [run.state for run in store.runs()] == ["stopped", "interrupted"]
    saved = read_checkpoint(first.folder / CHECKPOINT_FILE).description.metrics["steps"]
    control.resume(store, store.runs())
    training(store, first, steps=saved + 1)
    steps = [step for step, _ in losses(store, first.id)["train"]]
    assert steps == list(range(1, len(steps) + 1))
    assert store.run(second.id).state == "queued"


@pytest.fixture
def released_on_a_disk(tmp_path, monkeypatch):
    with small_disk(tmp_path / "disk") as disk:
        shutil.copytree(ROOT / "tests" / "released" / "0.1.0" / "home", disk, dirs_exist_ok=True)
        monkeypatch.setenv("AGPT_HOME", str(disk))
        yield disk


def fill(disk):
    with pytest.raises(OSError, match="No space"), (disk / "filler").open("ab") as filler:
        filler.write(bytes(9 << 20))


def test_a_read_only_home_can_be_read_and_says_why_it_cannot_change(released_on_a_disk):
    subprocess.run(["mount", "-o", "remount,ro", released_on_a_disk], check=True)
    assert len(agpt_json("runs")) == 11
    agpt("export", "study-1.1", "--out", "kept.safetensors")
    assert "Read-only file system" in agpt("rm", "study-1", status=1).stderr
    assert len(agpt("generate", "study-1.1", "--tokens", 9).stdout) == 10


def test_a_full_home_can_be_read_and_emptied(released_on_a_disk, corpus):
    disk = released_on_a_disk
    agpt("build", corpus)
    until(lambda: not ours(disk))
    fill(disk)
    assert "No space left on device" in agpt("note", "study-1.1", "Hm", status=1).stderr
    assert "| ngram | exact | 2.02 |" in agpt("export", "study-1").stdout
    agpt("rm", "study-1")
    fill(disk)
    assert [run["id"] for run in agpt_json("runs")][:1] == ["study-2.1"]
    assert agpt_json("cache", "clear")
    assert not list(disk.glob("cache/trie-*"))
