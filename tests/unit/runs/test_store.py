import os
import sqlite3
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.base.errors import InputError
from agpt_core.experiment import settings as settings_module
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.outcome import Update
from agpt_core.experiment.settings import StoredConfig
from agpt_core.runs import control
from agpt_core.runs.curves import Curves, smooth, thin
from agpt_core.runs.queue.scheduling import Capacity, choose, share_threads
from agpt_core.runs.store import Store, database
from agpt_core.runs.store.records import Launcher
from tests.support.made_up import add_experiment


@pytest.fixture
def runs(store):
    return add_experiment(
        store, {"a'; DROP TABLE runs; --": {}}, lambda *_: 7, seeds=range(6), steps=20
    )


def test_an_older_store_is_migrated_whole_and_a_newer_one_refused(store, runs, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(
            database, "MIGRATIONS", [*database.MIGRATIONS, ["ALTER TABLE runs ADD COLUMN tag TEXT"]]
        )
        assert Store().runs() == runs
        assert len(Curves(Store(), runs[0].id).read()["train"]) == 20
    with pytest.raises(InputError, match="newer agpt"):
        Store()


def test_a_migration_that_fails_changes_nothing(store, runs, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(
            database, "MIGRATIONS", [*database.MIGRATIONS, ["DELETE FROM runs", "not SQL"]]
        )
        with pytest.raises(InputError, match="Cannot open"):
            Store()
    assert Store().runs() == runs
    assert sqlite3.connect(store.path).execute("PRAGMA journal_mode").fetchone() == ("wal",)


def test_an_older_config_is_migrated_as_it_is_read(store, runs, monkeypatch):
    later = [*settings_module.MIGRATIONS, lambda settings: settings | {"train.lr": 0.5}]
    monkeypatch.setattr(settings_module, "MIGRATIONS", later)
    config = store.run(runs[0].id).config
    assert (config.format, config.settings["train.lr"]) == (len(later) + 1, 0.5)
    assert StoredConfig.from_json(config.to_json()) == config


def test_a_reader_follows_added_and_rewound_points(store, runs):
    run_id = runs[0].id
    curves = Curves(store, run_id)
    store.update(run_id, {"state": "running"})
    store.report(run_id, Update(points={"train": [(21, 1.0, 0), (22, 1.0, 0)]}))
    assert curves.read()["train"]["step"][-1] == 22
    store.report(run_id, Update(points={"train": [(21, 2.0, 0)]}, rewind={"train": 20}))
    assert curves.read()["train"]["step"].tolist() == list(range(1, 22))


def test_removing_takes_all_or_none_and_ids_are_never_reused(store, runs):
    store.update(runs[1].id, {"state": "running"})
    with pytest.raises(InputError, match="still active"):
        control.remove(store, runs)
    assert len(store.runs()) == 6
    assert runs[0].folder.exists()
    store.update(runs[1].id, {"state": "done"})
    control.remove(store, runs)
    assert not (
        store.runs()
        or store.experiments()
        or store.curve_chunks(runs[0].id)
        or runs[0].folder.exists()
    )
    assert add_experiment(store, {"a": {}}, lambda *_: 7)[0].id == "study-2.1"


@pytest.mark.parametrize(
    "damage", [lambda b: b[:200], lambda b: b[:20], lambda b: b"", lambda b: b[:-1] + b"\x07"]
)
def test_a_damaged_cache_entry_is_rebuilt(home, damage):
    cache, name = Cache(home), Cache.name("trie", {"depth": 3})

    def build():
        return {"a": np.arange(999), "empty": np.empty((4, 0), np.float32)}

    assert [cache.get(name, build)[1] for _ in range(2)] == [False, True]
    file = cache.folder / name / "0.npy"
    file.write_bytes(damage(file.read_bytes()))
    arrays, hit = cache.get(name, build)
    assert not hit
    assert arrays["a"].tolist() == list(range(999))
    assert isinstance(arrays["a"].base, np.memmap)


def test_clearing_the_cache_spares_mapped_entries_and_foreign_files(store):
    cache = Cache(store.home)
    used, idle = (cache.name(kind, {}) for kind in ("used", "idle"))
    mapped = cache.get(used, lambda: {"a": np.arange(3)})[0]["a"][1:]
    cache.get(idle, lambda: {"a": np.arange(3)})
    (cache.folder / "my notes").mkdir()
    (store.home / ".abandoned.partial").mkdir()
    os.utime(store.home / ".abandoned.partial", (0, 0))
    (store.home / ".in-use.partial").mkdir()
    assert [entry.name for entry in control.clear_cache(store)] == [idle]
    assert {path.name for path in cache.folder.iterdir()} == {used, "my notes", "locks"}
    assert [path.name for path in store.home.glob(".*")] == [".in-use.partial"]
    del mapped
    assert [entry.name for entry in cache.clear()] == [used]


def test_a_full_cache_drops_what_was_used_longest_ago(home, monkeypatch):
    monkeypatch.setenv("AGPT_CACHE_MB", "1")
    cache = Cache(home)
    for kind in "abcad":
        for entry in cache.entries():  # a file system's clock may be coarse
            os.utime(cache.folder / entry.name, (entry.used - 10, entry.used - 10))
        cache.get(cache.name(kind, {}), lambda: {"a": np.zeros(300_000, np.uint8)})
    assert [entry.kind for entry in cache.entries()] == ["a", "c", "d"]


def launched(runs, name, cpus=0b1111, **limits):
    limits = {"cores": cpus.bit_count(), "memory": 100} | limits
    launcher = Launcher("", {}, id=name, cpus=cpus, **limits)
    return [replace(run, launcher=launcher, memory_estimate=1) for run in runs]


def chosen(queued, running, jobs=None, free=100):
    """The numbers of the runs that start, and of those that wait for memory."""
    capacity = Capacity(queued[0].launcher, free, free)
    choice = choose(queued, running, {"study-1": jobs, "late": None}, capacity)
    return [[run.number for run in choice.starting], [each.run.number for each in choice.blocked]]


def test_scheduling_keeps_to_cores_jobs_and_memory(runs):
    runs = launched(runs, "a")
    assert chosen(runs[1:], runs[:1]) == [[2, 3, 4], []]
    assert chosen(runs[1:], runs[:1], jobs=2) == [[2], []]
    assert chosen([*runs[3:5], replace(runs[5], experiment="late")], runs[:3]) == [[6], []]
    big = [replace(run, memory_estimate=60) for run in runs[:2]]
    assert chosen([big[1], runs[2]], big[:1]) == [[3], [2]]
    assert chosen(big, [], free=50) == [[], [1, 2]]
    wide = replace(runs[1], config=StoredConfig({"train.threads": 9}))
    assert chosen([wide, runs[2]], runs[:1]) == [[], []]
    assert chosen([wide, runs[2]], []) == [[2], []]
    shares = [list(share_threads(runs[:n]).values()) for n in (1, 3, 4)]
    assert shares == [[4], [2, 1, 1], [1] * 4]


@pytest.mark.parametrize(
    ("first", "second", "starting"),
    [
        ({"cpus": 0b0011}, {"cpus": 0b0011}, []),
        ({"cpus": 0b0011}, {"cpus": 0b1100}, [3, 4]),
        ({"cpus": 0b0011}, {"cpus": 0b0110}, [3]),
        ({"cpus": 0b0111}, {"cpus": 0b0001}, [3]),
        ({"cores": 2}, {"cores": 2}, []),
        ({"cores": 2, "cgroups": "1"}, {"cores": 2, "cgroups": "2"}, [3, 4]),
        ({"memory": 3}, {"memory": 3}, [3]),
        ({"memory": 2, "cgroups": "1"}, {"memory": 2, "cgroups": "2"}, [3, 4]),
    ],
)
def test_two_launchers_wait_only_for_what_they_share(runs, first, second, starting):
    running, queued = launched(runs[:2], "a", **first), launched(runs[2:], "b", **second)
    assert chosen(queued, running)[0] == starting


def test_spare_cores_stay_within_each_launchers_affinity(runs):
    running = launched(runs[:1], "a", 0b0001) + launched(runs[1:2], "b", 0b1110)
    assert list(share_threads(running).values()) == [1, 3]


@given(st.integers(1, 3000), st.sampled_from([0.01, 0.6, 0.9, 0.999]))
def test_smoothing_is_a_debiased_moving_average(count, weight):
    values, running, expected = np.random.default_rng(0).random(count) + 1, 0, []
    for step, value in enumerate(values, 1):
        running = weight * running + (1 - weight) * value
        expected.append(running / (1 - weight**step))
    np.testing.assert_allclose(smooth(values, weight), expected, rtol=1e-9)


def test_thinning_keeps_extremes_and_ends():
    y = np.zeros(100_000)
    y[[777, 54_321]] = 9, -9
    x, thinned = thin(np.arange(100_000), y, 50)
    assert len(x) <= 102
    assert {0, 777, 54_321, 99_999} <= set(x)
    assert (thinned.min(), thinned.max()) == (-9, 9)
