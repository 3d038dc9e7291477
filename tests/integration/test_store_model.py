"""Random sequences of commands, against a record of what every id has ever meant."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from agpt_core.base.errors import InputError
from agpt_core.experiment.plan import make_plan
from agpt_core.runs import control
from agpt_core.runs.extension import add_seeds, add_steps
from agpt_core.runs.reports.bundles import import_bundle, write_bundle
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import located_config
from tests.support import queue
from tests.support.in_process import start_no_process, tune, work

EXAMPLES = int(os.environ.get("AGPT_TEST_EXAMPLES", "6"))
picks = st.integers(0, 99)


def one_of(items, pick):
    return items[pick % len(items) :][:1] if items else []


class Commands(RuleBasedStateMachine):
    def __init__(self, tiny, monkeypatch):
        super().__init__()
        self.tiny = tiny | {"train.steps": 2}
        self.folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
        monkeypatch.setenv("AGPT_HOME", str(self.folder / "home"))
        self.store = Store()
        self.uids = {}
        """Of every run and experiment that there has been, by id."""
        self.removed = set()
        self.scores = {}
        self.starts = {}
        """For each experiment that starts from a checkpoint, its bytes."""
        self.bundles = []

    def own(self, *states):
        runs = [run for run in self.store.runs() if run.launcher]
        return [run for run in runs if not states or run.state in states]

    def siblings(self, run):
        return self.store.runs(run.experiment)

    def launch_from(self, pick, launch):
        for parent in one_of(self.own("done"), pick):
            weights = (parent.folder / "model.safetensors").read_bytes()
            self.starts[launch(self.tiny | {"model.init": parent.id})] = weights

    @initialize()
    def begin(self):
        self.launch(2)
        self.init(0)
        self.advance(1)

    @rule(seeds=st.integers(1, 2))
    def launch(self, seeds):
        queue(self.store, self.tiny, seeds=list(range(seeds)))
        self.advance(1)

    @rule(pick=picks)
    def init(self, pick):
        self.launch_from(pick, lambda start: queue(self.store, start, seeds=[1, 2])[0].experiment)

    @rule(pick=picks)
    def search(self, pick):
        self.launch_from(pick, lambda start: tune(self.store, start, trials=2))

    @rule(pick=picks)
    def run_again(self, pick):
        for run in one_of([run for run in self.own() if run.experiment in self.starts], pick):
            plan = make_plan(control.preset_or_experiment(self.store, run.experiment))
            self.starts[control.launch(self.store, plan)[0].experiment] = self.starts[
                run.experiment
            ]

    @rule(pick=picks, seed=st.none() | st.integers(0, 4))
    def extend(self, pick, seed):
        runs = [r for r in self.own("done") if not self.store.experiment(r.experiment).search]
        for run in one_of(runs, pick):
            add_steps(self.store, [run], 2) if seed is None else add_seeds(
                self.store, [run], [seed]
            )

    @rule(turns=st.integers(1, 4))
    def advance(self, turns):
        work(self.store, turns)

    @rule(pick=picks)
    def stop(self, pick):
        control.stop(self.store, one_of(self.own("queued"), pick))

    @rule(pick=picks)
    def resume(self, pick):
        for run in one_of(self.own("stopped", "interrupted"), pick):
            control.resume(self.store, self.siblings(run))

    @rule(pick=picks, whole=st.booleans())
    def remove(self, pick, whole):
        for run in one_of(self.store.runs(), pick):
            runs = self.siblings(run) if whole else [run]
            control.stop(self.store, runs)
            control.remove(self.store, runs)
            self.removed.update(run.id for run in runs)
            if not self.siblings(run):
                self.removed.add(run.experiment)

    @rule(pick=picks, checkpoints=st.booleans())
    def export(self, pick, checkpoints):
        for run in one_of(self.store.runs(), pick):
            path = self.folder / f"{len(self.bundles)}.agpt"
            with suppress(InputError):  # none has ended
                write_bundle(self.store, self.siblings(run), path, checkpoints=checkpoints)
                self.bundles.append(path)

    @rule(pick=picks)
    def import_(self, pick):
        for path in one_of(self.bundles, pick):
            import_bundle(self.store, path)

    @rule()
    def lose_the_store(self):
        self.store.path.unlink()
        self.store.reopen()

    @invariant()
    def no_id_comes_back_and_none_is_lost(self):
        present = {record.id: record.uid for record in self.store.runs() + self.store.experiments()}
        for name, uid in present.items():
            assert self.uids.setdefault(name, uid) == uid
        assert present.keys() == self.uids.keys() - self.removed
        assert {path.name for path in self.store.home.glob("runs/*")} == set(self.store.ids())

    @invariant()
    def no_input_or_score_changes(self):
        assert not self.store.in_state("failed")
        assert not any(search.search_error for search in self.store.experiments())
        for run in self.store.in_state("done"):
            result = (run.config, run.metrics.nll)
            assert self.scores.setdefault(run.id, result) == result
        for run in self.own():
            if run.experiment in self.starts:
                assert Path(located_config(run).init).read_bytes() == self.starts[run.experiment]

    def teardown(self):
        control.stop(self.store, self.store.runs())
        control.remove(self.store, self.store.runs())
        self.store.close()
        assert not list(self.store.home.glob("kept/*"))
        shutil.rmtree(self.folder)


@pytest.mark.slow
def test_no_sequence_of_commands_reuses_an_id_or_changes_a_run(tiny, monkeypatch):
    """For a longer run, set AGPT_TEST_EXAMPLES."""
    start_no_process(monkeypatch)
    chosen = settings(max_examples=EXAMPLES, stateful_step_count=30)
    run_state_machine_as_test(lambda: Commands(tiny, monkeypatch), settings=chosen)
