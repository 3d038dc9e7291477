"""What the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agpt_core.base.paths import home_dir
from agpt_core.text.corpus import Corpus, load_corpus
from agpt_core.text.options import CorpusOptions

Row = tuple[str, str, str, str]
AGPT = [sys.executable, "-m", "agpt_tui"]


def turn(call: Callable[[], object], seconds: float) -> list[float]:
    """The time of each call that begins within so many seconds."""
    times = []
    ends = time.perf_counter() + seconds
    while (began := time.perf_counter()) < ends:
        call()
        times.append(time.perf_counter() - began)
    return times


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, seconds: float = 0.5
) -> dict[str, float]:
    """Each one's median time for a call. They take turns, so that noise falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name] += turn(call, seconds)
    return {name: statistics.median(taken) for name, taken in times.items()}


def shown(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1e3 * seconds:.3g} ms"


def whole(name: str) -> Corpus:
    return load_corpus(CorpusOptions(source=name, holdout=0))


def agpt_json(*arguments: object) -> Any:
    command = [*AGPT, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def timed_launch(preset: str, arm: str, settings: Iterable[str]) -> tuple[float, dict[str, Any]]:
    """The whole command's seconds and its metrics, with no process waiting and nothing cached."""
    home = home_dir()
    os.environ["AGPT_HOME"] = str(home / f"launch-{time.monotonic_ns()}")
    overrides = [word for setting in settings for word in ("--set", setting)]
    began = time.perf_counter()
    (run,) = agpt_json("run", preset, "--arm", arm, "--seeds", 42, *overrides)
    seconds = time.perf_counter() - began
    os.environ["AGPT_HOME"] = str(home)
    return seconds, run["metrics"]
