"""What `agpt try` adds to the time of its runs, with 100 versions in its history."""

import subprocess
import time
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path

from agpt_core.runs.comparison.history import Decision, Try
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import NewExperiment, NewRun, RunChanges
from benchmarks.timing import AGPT, Row, shown

_VERSIONS = 100
_PRESET = 'corpus.source = "python-docs"\nmodel.seq_len = 32\ntrain.steps = 50\ntrain.lr = 0.02\n'


def _seconds(*arguments: object) -> float:
    began = time.perf_counter()
    done = subprocess.run([*AGPT, *map(str, arguments)], capture_output=True, check=False)
    assert done.returncode in (0, 3, 4), done.stderr
    return time.perf_counter() - began


def _add_undecided_versions(store: Store) -> None:
    """Copies of the first version under other learning rates, with eight seeds each."""
    (first,) = store.experiments()
    run = store.runs(first.id)[0]
    template = NewRun(**{field.name: getattr(run, field.name) for field in fields(NewRun)})
    (tried,) = Try.all_of(first)
    results = RunChanges(state="done", metrics=run.metrics, seconds=run.seconds, code=run.code)
    with store.writing():
        for number in range(2, _VERSIONS + 1):
            config = replace(run.config, settings=run.config.settings | {"train.lr": number})
            runs = [replace(template, config=replace(config, seed=seed)) for seed in range(1, 9)]
            added = store.add_experiment(NewExperiment(command="try", preset=first.preset), [])
            ids = store.add_runs(added, runs)
            for run_id in ids:
                store.update(run_id, results)
            own = replace(tried, experiment=added, number=number, runs=ids, against=first.id)
            tries = [replace(own, decision=Decision.UNDECIDED).to_json()]
            store.update_experiment(added, {"loop": (first.loop or {}) | {"tries": tries}})


def measure() -> Iterator[Row]:
    store = Store()
    preset = Path(store.home, "bench.toml")
    preset.write_text(_PRESET, encoding="utf-8")
    _seconds("try", preset)
    _add_undecided_versions(store)
    for work, lr in (("a clear loss", 0.001), ("a tie", 0.02001)):
        before = store.count()
        tried = _seconds("try", preset, "--set", f"train.lr={lr}")
        count = store.count() - before
        seeds = ",".join(map(str, range(count)))
        changes = "--set", f"train.lr={lr}", "--set", "eval.protocol=validation"
        plain = _seconds("run", preset, "--seeds", seeds, *changes)
        peer = f"`agpt run` of its {count} runs, {shown(plain)}"
        yield (
            f"`agpt try` after 100 versions, {work}",
            shown(tried),
            peer,
            f"{tried - plain:+.1f} s",
        )
