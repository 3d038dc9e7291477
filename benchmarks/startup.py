"""From a command to its first result."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from agpt_core.base.paths import home_dir
from agpt_core.runs import control
from agpt_core.runs.store import Store
from benchmarks.timing import AGPT, Row, agpt_json, race, shown


def _until_training(store: Store) -> float:
    began, known = time.perf_counter(), len(store.ids())
    subprocess.run(
        [*AGPT, "run", "quickstart", "--arm", "real", "--seeds", "1", "--detach"],
        capture_output=True,
        check=True,
    )
    while store.run(store.ids()[known]).stage != "train":
        time.sleep(0.02)
    seconds = time.perf_counter() - began
    control.wait(store, control.stop(store, store.runs()))
    time.sleep(0.5)  # the supervisor leaves
    return seconds


def measure() -> Iterator[Row]:
    commands = {"ours": [*AGPT, "--help"], "python": [sys.executable, "-c", ""]}
    times = race(
        {
            name: lambda c=command: subprocess.run(c, capture_output=True)
            for name, command in commands.items()
        }
    )
    yield "`agpt --help`", shown(times["ours"]), f"Python alone, {shown(times['python'])}", ""
    store = Store()
    yield (
        "`agpt run` to its train stage, kernels cached",
        shown(statistics.median(_until_training(store) for _ in range(5))),
        "",
        "",
    )
    kernels, os.environ["AGPT_KERNELS"] = (
        os.environ.get("AGPT_KERNELS", ""),
        str(home_dir() / "kernels"),
    )
    began, runs = time.perf_counter(), agpt_json("run", "quickstart")
    os.environ["AGPT_KERNELS"] = kernels
    compiling, peak = (
        max(r["seconds"]["compile"] for r in runs),
        max(r["metrics"]["peak_rss_mb"] for r in runs),
    )
    yield (
        "`agpt run quickstart`, nothing cached",
        f"{time.perf_counter() - began:.0f} s, {compiling:.0f} s of it compiling, "
        f"{peak:.0f} MB a worker",
        "",
        "",
    )
