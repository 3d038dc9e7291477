import hashlib

import numpy as np
import psutil
import pytest

from agpt_core.base import mapped
from agpt_core.base.workspace import Workspace, digest
from agpt_core.experiment import cache
from agpt_core.experiment.cache import Cache

LARGE = np.arange(3 * mapped.LARGE_BYTES // 8 + 5)


@pytest.mark.parametrize("whole", [LARGE[:0], LARGE[:1000], LARGE], ids=len)
def test_a_spool_gives_back_what_was_appended_and_leaves_no_file(tmp_path, whole):
    workspace = Workspace()
    workspace.scratch = tmp_path / "scratch"
    spool = workspace.spool(np.int64)
    for piece in np.array_split(whole, 7):
        spool.append(piece)
    assert len(spool) == len(whole)
    array = spool.finish()
    assert np.array_equal(array, whole)
    assert digest(array) == hashlib.sha256(whole).hexdigest()
    assert not list(workspace.scratch.iterdir())


def test_releasing_a_map_frees_its_memory_and_keeps_its_content(tmp_path):
    arrays, _ = Cache(tmp_path).get("numbers", lambda: {"all": LARGE})
    total = arrays["all"].sum()
    before = psutil.Process().memory_info().rss
    mapped.release(arrays["all"][5:])
    assert before - psutil.Process().memory_info().rss > 0.9 * LARGE.nbytes
    assert arrays["all"].sum() == total == LARGE.sum()


def test_a_large_entry_is_checked_only_once_it_was_written_to(tmp_path, monkeypatch):
    store = Cache(tmp_path)
    store.get("numbers", lambda: {"all": LARGE, "none": LARGE[:0]})
    checked = []
    checksum = cache._checksum
    monkeypatch.setattr(cache, "_checksum", lambda a: checked.append(len(a)) or checksum(a))
    assert store.get("numbers", dict)[1]
    assert checked == [0]

    with (store.folder / "numbers" / "0.npy").open("r+b") as file:
        file.seek(5000)
        file.write(b"damage")
    arrays, hit = store.get("numbers", lambda: {"all": LARGE})
    assert not hit
    assert np.array_equal(arrays["all"], LARGE)
