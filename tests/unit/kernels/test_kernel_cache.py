"""The cache of compiled kernels."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

KERNEL = """
from agpt_core.kernels.jit import kernel

@kernel
def double(x: float) -> float:
    return 2 * x

print(double(21.0), sum(double.stats.cache_hits.values()))
"""


@pytest.mark.slow
def test_damaged_kernels_are_compiled_again_and_unused_ones_removed(tmp_path):
    (tmp_path / "one.py").write_text(KERNEL, encoding="utf-8")
    kernels = tmp_path / "kernels"
    others = [kernels / f"{name}-{'0' * 16}" for name in ("old", "recent")]
    for folder in others:
        (folder / "a").mkdir(parents=True)
        (folder / "a" / "a.nbi").touch()
    os.utime(others[0], (0, 0))

    def run(folder=kernels):
        environment = os.environ | {"AGPT_KERNELS": str(folder), "PYTHONPATH": str(ROOT)}
        return subprocess.check_output([sys.executable, "one.py"], env=environment, text=True)

    assert run() == "42.0 0\n"
    assert [folder.exists() for folder in others] == [False, True]
    (compiled,) = kernels.rglob("*.nbc")
    os.truncate(compiled, 100)
    assert (run(), run()) == ("42.0 0\n", "42.0 1\n")
    assert run(tmp_path / "one.py" / "not a folder") == "42.0 0\n"
