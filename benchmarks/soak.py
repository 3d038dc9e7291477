"""Kill the queue's processes at random, resume, and compare with unbroken runs.

python -m benchmarks.soak [KILLS [WORD...]]

Words select the scenarios that have one in their name.
"""

import contextlib
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from agpt_core.experiment.outcome import PROBE_CURVE, STAGE_NAMES, TRAINING_CURVE
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.search import SearchOverrides, plan_search
from agpt_core.experiment.settings import Settings
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.curves import Curves
from agpt_core.runs.loop import read_history
from agpt_core.runs.queue.processes import check_queue
from agpt_core.runs.search import launch_search
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Run
from benchmarks.timing import AGPT, whole

_SMALL = {
    "model.d_model": 32,
    "model.n_layers": 1,
    "model.seq_len": 32,
    "train.steps": 150,
    "train.dropout": 0.1,
    "train.checkpoint_seconds": 0.02,
    "train.threads": 1,
    "eval.max_positions": 5000,
}
_EMULATING = """
from agpt_core.plugins import schedule
from agpt_core.training import numba_engine

numba_engine.HAS_BFLOAT16 = True

@schedule("emulating")
def emulating(progress):
    return 1 - progress
"""
"""Has any CPU train in bfloat16. Only a run that uses its schedule loads it."""
_SPARED_ATTEMPTS = 0.15  # or no run would ever end
_KILLS_OF_OTHERS = 0.06  # which then take a second to come back
_OTHERS = ("queue.supervisor", "queue.forkserver", "search.driver")
_KILLS_WITHOUT_FORKS = 3
"""Then the supervisor is killed too: without its fork server, each attempt takes a second more."""
_TRIED_RATES = 0.002, 0.02, 1e-5
"""The first version, a better one and a worse one."""
_Tally = tuple[Counter[str], list[list[object]]]
"""The kills by their victims, and the results, of which the first is unbroken."""


@dataclass(frozen=True)
class Scenario:
    name: str
    launch: Callable[[Store], list[Run]]
    at_once: int = 2

    def __call__(self, store: Store, kills: int) -> _Tally:
        return _soak_runs(self, store, kills)


def _running(settings: Settings, *plugins: str) -> Callable[[Store], list[Run]]:
    plan = make_plan(Preset(name="soak", settings=_SMALL | settings, plugins=list(plugins)))
    return lambda store: control.launch(store, plan)


def _searching(store: Store) -> list[Run]:
    preset = Preset(name="soak", seeds=[1, 2], settings=_SMALL | {"train.steps": 100})
    wanted = SearchOverrides({"train.lr": "1e-5..1:log"}, trials=8)
    return launch_search(store, plan_search(preset, Overrides(), wanted, workers=2))


def _table_of_paragraphs(path: Path) -> str:
    paragraphs = str(whole("python-docs").split.text).split("\n\n")
    rows = [json.dumps({"text": paragraph}) for paragraph in paragraphs]
    path.write_text("\n".join(rows), encoding="utf-8")
    return str(path)


def _scenarios(folder: Path) -> Iterator[Scenario]:
    walk = {"synth.method": "wormhole-v2", "synth.tunnel": "skip", "synth.tokens": 2_000_000}
    yield Scenario("a walk of the trie, trained further", _running(walk | {"train.further": 100}))
    yield Scenario("a counted model", _running({"model.prior": 5, "model.recent": 1024}))
    words = {"corpus.tokenizer": "word", "model.contexts": "words", "train.sampled": 64}
    yield Scenario("a word model with a sampled softmax", _running(words | {"train.steps": 80}))
    emulating = folder / "emulating.py"
    emulating.write_text(_EMULATING, encoding="utf-8")
    mixed = {"train.precision": "mixed", "train.schedule": "emulating"}
    yield Scenario("mixed precision", _running(mixed, str(emulating)))
    yield Scenario("the PyTorch engine", _running({"train.engine": "torch", "train.steps": 50}))
    yield Scenario("a search", _searching, at_once=1)
    table = _table_of_paragraphs(folder / "paragraphs.jsonl")
    pieces = {"corpus.tokenizer": "bpe", "corpus.vocab_size": 400, "train.steps": 40}
    yield Scenario("preparing JSONL in BPE", _running({"corpus.source": table} | pieces))


def _result(store: Store, experiment: str) -> list[object]:
    """All that must not depend on a kill."""
    results: list[object] = []
    for run in store.runs(experiment):
        curves = Curves(store, run.id).read()
        losses = [
            curves[name][["step", "value"]].tolist() for name in (TRAINING_CURVE, PROBE_CURVE)
        ]
        weights = {}
        if run.state == "done":
            tensors = read_checkpoint(run.folder / CHECKPOINT_FILE).tensors
            weights = {name: tensor.tobytes() for name, tensor in tensors.items()}
        results.append((run.state, run.point, run.metrics.nll, losses, weights))
    return results


@dataclass
class _Aim:
    stage: int
    delay: float
    reached_at: float | None = None


class _Killer:
    """Aims at each attempt of a run: a stage, and a moment in the time that it usually takes."""

    def __init__(self, store: Store, usual_seconds: dict[str, float]) -> None:
        self.store = store
        self.usual_seconds = usual_seconds
        self.random = random.Random(0)
        self.aims: dict[tuple[str, int], _Aim | None] = {}
        self.killed: Counter[str] = Counter()
        self.supervisor_due: float = math.inf

    def watch(self, kills: int) -> None:
        """For a moment. Finding what to resume costs more than this, so it is done less often."""
        for _ in range(5):
            if self.killed.total() < kills:
                for run in self.store.in_state("running"):
                    self._consider(run)
            time.sleep(0.01)

    def _consider(self, run: Run) -> None:
        attempt = run.id, run.attempt
        if attempt not in self.aims:
            self.aims[attempt] = self._take_aim()
        aim = self.aims[attempt]
        if not aim or STAGE_NAMES.index(run.stage or "compile") < aim.stage:
            return
        aim.reached_at = aim.reached_at or time.monotonic()
        if time.monotonic() - aim.reached_at >= aim.delay:
            self.aims[attempt] = None
            self._kill(run)

    def _take_aim(self) -> _Aim | None:
        if self.random.random() < _SPARED_ATTEMPTS:
            return None
        stage = self.random.choice([*self.usual_seconds, "train"])
        return _Aim(STAGE_NAMES.index(stage), self.random.random() * self.usual_seconds[stage] / 2)

    def _kill(self, run: Run) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(run.pid).kill()
            self.killed[run.stage or ""] += 1
        if self.killed.total() >= self.supervisor_due:
            self.supervisor_due = math.inf
            self._kill_one("queue.supervisor")
        elif self.random.random() < _KILLS_OF_OTHERS:
            self._kill_one(module := self.random.choice(_OTHERS))
            if module == "queue.forkserver":
                self.supervisor_due = self.killed.total() + _KILLS_WITHOUT_FORKS

    def _kill_one(self, module: str) -> None:
        """A forked worker has its fork server's command line, so the oldest is taken."""
        for process in sorted(psutil.process_iter(), key=lambda process: process.pid):
            with contextlib.suppress(psutil.Error):
                is_wanted = f"agpt_core.runs.{module}" in process.cmdline()
                if is_wanted and process.environ().get("AGPT_HOME") == str(self.store.home):
                    process.kill()
                    self.killed[module.partition(".")[2]] += 1
                    return


def _unfinished(store: Store) -> set[str]:
    """Resumes what was cut off, and returns the experiments that go on."""
    check_queue(store)
    gave_up = [e for e in store.experiments() if e.search_state == "failed"]
    cut_off = store.in_state("interrupted") + [store.runs(e.id)[0] for e in gave_up]
    if cut_off:
        control.resume(store, cut_off)
    with store.writing():  # so that no run slips from one list to another
        ids = [*store.ids("queued"), *store.ids("running"), *store.ids("interrupted")]
        failed = [e.id for e in store.experiments() if e.search_state == "failed"]
        return {run_id.rpartition(".")[0] for run_id in ids} | {*store.searching(), *failed}


def _soak_runs(scenario: Scenario, store: Store, kills: int) -> _Tally:
    unbroken = control.wait(store, scenario.launch(store))
    if unbroken[0].config.precision == "mixed" and unbroken[0].metrics.precision != "bfloat16":
        raise SystemExit(f"{scenario.name} did not train in bfloat16.")
    killer = _Killer(store, unbroken[0].seconds | {"compile": 0.1})
    while (going_on := _unfinished(store)) or killer.killed.total() < kills:
        if killer.killed.total() < kills and len(going_on) < scenario.at_once:
            scenario.launch(store)
            control.clear_cache(store)  # so that workers build, and are killed while they do
        killer.watch(kills)
    return killer.killed, [_result(store, experiment.id) for experiment in store.experiments()]


class _Tries:
    """Someone who tries three versions of a preset, and repeats a command that was cut off."""

    def __init__(self, preset: Path) -> None:
        self.preset = preset
        settings = _SMALL | {"train.steps": 60}
        preset.write_text("".join(f"{k} = {v}\n" for k, v in settings.items()), encoding="utf-8")
        self.rates = list(_TRIED_RATES)
        self.command = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        command = [*AGPT, "try", self.preset, "--set", f"train.lr={self.rates[0]}"]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)

    def go_on(self) -> bool:
        """Whether there is more to do."""
        if self.rates and (status := self.command.poll()) is not None:
            said = self.command.communicate()[1].decode()
            if status in (0, 3, 4):
                del self.rates[0]
            elif status > 0 and "Run the command again" not in said:
                raise SystemExit(said)
            if self.rates:
                self.command = self._start()
        return bool(self.rates)

    def result(self, store: Store) -> list[object]:
        tries = read_history(store, str(self.preset)).tries
        return [(tried.decision, _result(store, tried.experiment)) for tried in tries]


def _soak_tries(store: Store, kills: int) -> _Tally:
    """The command itself is killed too."""
    histories = [_Tries(store.home / "unbroken.toml")]
    while histories[0].go_on():
        time.sleep(0.05)
    killer = _Killer(store, store.runs()[0].seconds | {"compile": 0.1})
    while (
        going_on := [each for each in histories if each.go_on()]
    ) or killer.killed.total() < kills:
        if killer.killed.total() < kills:
            if len(going_on) < 2:
                histories.append(_Tries(store.home / f"tried-{len(histories)}.toml"))
            elif killer.random.random() < 0.05:  # about once a second
                killer.random.choice(going_on).command.kill()
                killer.killed["command"] += 1
        killer.watch(kills)
    return killer.killed, [history.result(store) for history in histories]


def main(kills: int, words: list[str]) -> bool:
    print("| Work | Kills, by stage or process | Ended as unbroken |\n|---|---|---:|")
    all_same = True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        soaks = {each.name: each for each in _scenarios(Path(folder))} | {"`agpt try`": _soak_tries}
        names = [name for name in soaks if not words or any(word in name for word in words)]
        for number, name in enumerate(names):
            os.environ["AGPT_HOME"] = str(Path(folder) / str(number))
            store = Store()
            killed, (expected, *results) = soaks[name](store, -(-kills // len(names)))
            same = sum(result == expected for result in results)
            victims = ", ".join(f"{victim} {count}" for victim, count in killed.most_common())
            print(
                f"| {name} | {killed.total()}: {victims} | {same} of {len(results)} |", flush=True
            )
            for run in store.in_state("failed"):
                print(run.id, run.error)
            all_same &= same == len(results)
    return all_same


if __name__ == "__main__":
    sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 1000, sys.argv[2:]))
