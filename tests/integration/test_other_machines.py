"""Slurm jobs, network disks and Windows, as far as this machine can stand in for them."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from agpt_core.base import files, machine
from agpt_core.runs import control
from agpt_core.runs.queue import processes
from agpt_core.runs.store import Store
from tests.support import ROOT, queue
from tests.support.made_up import add_experiment
from tests.support.processes import ours

MB = 10**6
VERSION_2 = {
    "slurm/job/memory.max": 500 * MB,
    "slurm/job/memory.current": 300 * MB,
    "slurm/job/memory.stat": f"anon 7\nactive_file {40 * MB}\ninactive_file {60 * MB}",
    "slurm/job/cpu.max": "50000 100000",
    "slurm/job/step/memory.max": "max",
    "slurm/job/step/cpu.max": "max 100000",
}
VERSION_1 = {
    "memory/slurm/job/memory.limit_in_bytes": 500 * MB,
    "memory/slurm/job/memory.usage_in_bytes": 300 * MB,
    "memory/slurm/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {100 * MB}",
    "memory/slurm/job/step/memory.limit_in_bytes": 9223372036854771712,
    "cpu,cpuacct/cpu.cfs_quota_us": 50000,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "cpu,cpuacct/slurm/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/slurm/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize(
    ("memberships", "tree"),
    [
        ("0::/slurm/job/step", VERSION_2),
        ("4:memory:/slurm/job/step\n2:cpu,cpuacct:/slurm\n0::/", VERSION_1),
    ],
)
def test_a_job_keeps_to_the_limits_of_every_group_above_it(
    memberships, tree, tmp_path, monkeypatch
):
    for name, content in (tree | {"memberships": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n", encoding="utf-8")
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.delenv("AGPT_CORES")
    assert machine.usable_cores() == 1
    assert (machine.total_memory(), machine.free_memory()) == (500 * MB, 300 * MB)


def test_a_run_that_can_never_get_its_memory_fails_with_the_reason(store, tiny, monkeypatch):
    monkeypatch.setenv("AGPT_MEMORY_MB", str(10**9))
    monkeypatch.setenv("AGPT_WAIT_SECONDS", "1")
    (run,) = control.wait(
        store, queue(store, tiny | {"model.d_model": 8192, "model.n_layers": 128})
    )
    assert (run.state, run.attempt) == ("failed", 0)
    assert (
        f"needs about {run.memory_estimate / MB:,.0f} MB of memory, and other programs" in run.error
    )


def test_a_process_reports_its_own_peak_and_not_that_of_its_parent():
    held = np.ones(200 * MB, np.uint8)
    code = "from agpt_core.base.machine import peak_resident_mb; print(peak_resident_mb())"
    child_peak = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)
    assert 0 < float(child_peak) < held.nbytes / MB < machine.peak_resident_mb()


@pytest.fixture
def move_to_nfs(home, monkeypatch):
    mounts = [("/", "ext4"), (home.parent, "autofs"), (home.parent, "nfs4"), (f"{home}s", "xfs")]
    listed = [SimpleNamespace(mountpoint=str(place), fstype=kind) for place, kind in mounts]
    return lambda: monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)


def journal_of(home):
    with closing(sqlite3.connect(home / "store.sqlite")) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def test_a_store_on_a_network_disk_leaves_wal_and_still_runs(home, move_to_nfs, tiny):
    Store(home).close()
    assert journal_of(home) == "wal"
    move_to_nfs()
    store = Store(home)
    runs = control.wait(store, queue(store, tiny, seeds=[1, 2, 3]))
    assert ([run.state for run in runs], journal_of(home)) == (["done"] * 3, "delete")


@pytest.mark.slow
def test_on_a_network_disk_no_host_marks_or_starts_anothers_runs(home, move_to_nfs):
    move_to_nfs()
    store = Store(home)
    theirs, queued, own = add_experiment(store, {"a": {}}, lambda *_: 7)
    elsewhere = replace(processes.this_launcher(), host="another")
    store.update(theirs.id, {"state": "running", "launcher": elsewhere})
    store.update(queued.id, {"state": "queued", "launcher": elsewhere})
    store.update(own.id, {"state": "running", "launcher": processes.this_launcher()})
    processes.check_queue(store)
    assert [run.state for run in store.runs()] == ["running", "queued", "interrupted"]
    assert not ours(home)
    # If that host is gone for good, its runs can still be stopped from here.
    assert control.wait(store, control.stop(store, store.runs()))[0].error == processes.KILLED.error


def test_on_windows_a_save_waits_for_a_reader(tmp_path, monkeypatch):
    refusals = [PermissionError(13, "Database is denied")] * 3
    really_replace = Path.replace

    def replace_once_closed(source, target):
        if refusals:
            raise refusals.pop()
        return really_replace(source, target)

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(Path, "replace", replace_once_closed)
    files.write_atomically(tmp_path / "model", b"new")
    assert ((tmp_path / "model").read_bytes(), refusals) == (b"new", [])
