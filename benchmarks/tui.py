"""The TUI in a real terminal of 200×50, beside two training runs.

The store holds 10,000 more runs, and the experiment on show has a growing curve of a million steps.
To time another version's first frame in turn with this one's, set AGPT_PEER to its checkout.
"""

import os
import sqlite3
import statistics
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from agpt_core.base.locks import process_lock
from agpt_core.experiment.outcome import Update
from agpt_core.runs import control
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import NewExperiment, NewRun, Run, RunChanges
from benchmarks.terminal import DOWN, END, UP, Terminal, opened_tui
from benchmarks.timing import Row, agpt_json, shown

_WATCHED_SECONDS = 10
_EXPERIMENTS, _RUNS_EACH = 500, 20
_ROUNDS = 5
_REAL = ["run", "quickstart", "--arm=real"]
_HOME, _RIGHT, _LEFT, _ESCAPE = "\x1b[H", "\x1b[C", "\x1b[D", "\x1b[27u"


def _copies(store: Store, name: str, run: Run, count: int) -> list[Run]:
    """Rows of two seeds, each with settings of its own and a worse score than those before."""
    experiment = NewExperiment(command="run", preset=store.experiments()[0].preset | {"name": name})
    copies = []
    for number in range(store.count(), store.count() + count):
        row, seed = divmod(number - 1, 2)
        point = {"train.lr": (1 + row % 10) / 1000}
        others = {"train.steps": 100 + row // 10, "model.n_layers": 1 + row // 10 % 6}
        config = replace(run.config, settings=run.config.settings | point | others, seed=seed)
        kept = {"published": None, "memory_estimate": run.memory_estimate, "launcher": None}
        copies.append(NewRun(arm=run.arm, config=config, point=point, **kept))
    with store.writing():
        added = store.add_experiment(experiment, copies)
        for copy in store.runs(added):
            nll = 1.5 + copy.number / 1e4
            metrics = run.metrics.updated(nll=nll, ppl=float(np.exp(nll)))
            results = RunChanges(state="done", attempt=1, metrics=metrics, seconds=run.seconds)
            store.update(copy.id, results | {"sample": run.sample})
    return store.runs(added)


def _fill() -> None:
    with closing(Store()) as store:
        if not store.count():
            agpt_json(*_REAL, "--seeds=1", "--set=train.steps=20")
            (model,) = store.runs()
            for _ in range(_EXPERIMENTS):
                _copies(store, "old", model, _RUNS_EACH)


def _extend(store: Store, run: Run, start: int, stop: int) -> None:
    steps = np.arange(start, stop)
    losses = 1.5 + 300 / (steps + 200) + np.random.default_rng(start).normal(0, 0.1, len(steps))
    points = list(zip(steps.tolist(), losses.tolist(), (steps / 700).tolist(), strict=True))
    store.report(run.id, Update({"progress": 0.5, "stage": "train"}, {"train": points}))


def _first_frames(when: str, peer: Mapping[str, str]) -> Row:
    times: list[list[float]] = [[], []]
    for _ in range(_ROUNDS):
        for taken, variables in zip(times, [{}, peer] if peer else [{}], strict=False):
            with opened_tui(variables) as terminal:
                taken.append(terminal.seconds_until("2 Monitor"))
    own, *other = map(statistics.median, filter(None, times))
    beside = (f"AGPT_PEER: {shown(other[0])}", f"{other[0] / own:.2f}×") if other else ("", "")
    return f"TUI, first frame, {when}", shown(own), *beside


def measure() -> Iterator[Row]:
    os.environ["AGPT_CORES"] = "3"  # the made-up run takes a place, but no core
    _fill()
    store = Store()
    peer = {}
    if checkout := os.environ.get("AGPT_PEER"):
        peer = {
            "PYTHONPATH": checkout,
            "AGPT_HOME": str(store.home / "peer"),
            "PYTHONSAFEPATH": "1",
        }
        subprocess.run([sys.executable, __file__], env=os.environ | peer, check=True)
    yield _first_frames("idle machine", peer)
    long = _copies(store, "long", store.runs("quickstart-1")[0], 2)[0]
    leaving = threading.Event()

    def keep_growing() -> None:
        step = 1_000_001
        while not leaving.wait(0.2):
            _extend(store, long, step, step + 140)
            step += 140

    with ExitStack() as stack:
        stack.enter_context(process_lock(store.home, f"run-{long.id}"))
        store.update(long.id, {"state": "running"})
        for start in range(1, 1_000_001, 200):
            _extend(store, long, start, start + 200)
        if peer:  # so that it too opens on Monitor
            stack.enter_context(process_lock(Path(peer["AGPT_HOME"]), "run-quickstart-1.1"))
            with closing(sqlite3.connect(Path(peer["AGPT_HOME"], store.path.name))) as db, db:
                db.execute("UPDATE runs SET state = 'running' WHERE id = 'quickstart-1.1'")
        endless = ["--seeds=1,2", "--set=train.steps=999999", "--set=train.threads=1"]
        agpt_json(*_REAL, *endless, "--detach")
        threading.Thread(target=keep_growing).start()
        try:
            yield _first_frames("both cores training", peer)
            with opened_tui() as terminal:
                yield from _drive_monitor(terminal, long.experiment)
                yield from _drive_best(terminal)
        finally:
            leaving.set()
            store.update(long.id, {"state": "done"})
            control.wait(store, control.stop(store, store.in_state("running")))
            del os.environ["AGPT_CORES"]


def _drive_monitor(terminal: Terminal, experiment: str) -> Iterator[Row]:
    yield "TUI, until Monitor lists the runs", shown(terminal.seconds_until(experiment)), "", ""
    terminal.idle(4)
    used = sum(terminal.app.cpu_times()[:2])
    terminal.idle(_WATCHED_SECONDS)
    share = (sum(terminal.app.cpu_times()[:2]) - used) / _WATCHED_SECONDS
    yield "TUI, watching", f"{share:.1%} of a core", "", ""
    keys = [
        (DOWN, f"{experiment}.2"),
        (UP, f"{experiment}.1"),
        ("m", "seeds"),
        ("m", "means"),
        ("y", " log"),
        ("y", " linear"),
    ]
    terminal.press(DOWN)
    yield "Monitor, a key to its answer", terminal.key_delays(keys * 4), "", ""


def _drive_best(terminal: Terminal) -> Iterator[Row]:
    terminal.press("7")
    yield "Best, ranking all runs", shown(terminal.seconds_until("best ppl")), "", ""
    terminal.press(_HOME)
    moves = [
        (DOWN, "old-2.3"),
        (END, "quickstart-1.1"),
        (_HOME, "old-2.1"),
        (_RIGHT, "rank on this text"),
        (_LEFT, "first seed"),
        (" ", "compare marked"),
        ("u", "column"),
        (UP, "old-2.1"),
    ]
    yield "Best, a key to its answer", terminal.key_delays(moves * 3), "", ""
    for keys in ("/", "done", "\r"):  # a filter that every run passes
        terminal.idle(0.15)
        terminal.press(keys)
    yield "Best, a key while it ranks again", terminal.key_delays(moves[3:5] * 2), "", ""
    terminal.idle(3)
    sorts = [("o", "run↑"), ("o", "run↓"), ("o", "old-2.1")]
    yield "Best, sorting", terminal.key_delays(sorts * 3), "", ""
    pages = [("\r", "Cost"), (_ESCAPE, "Scored texts")]
    yield "Best, to a run's page and back", terminal.key_delays(pages * 5), "", ""


if __name__ == "__main__":  # under the peer's code, which has its own store format
    _fill()
