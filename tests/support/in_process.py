"""A queue that moves only when a test says so, with its runs and searches in this process."""

import sys

from agpt_core.base.errors import AgptError, InputError
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.outcome import Outcome
from agpt_core.experiment.pipeline import run_pipeline
from agpt_core.experiment.plan import Overrides
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.search import SearchOverrides, plan_search
from agpt_core.experiment.workspaces import Pruned, RunWorkspace
from agpt_core.runs.search import launch_search
from agpt_core.runs.search.driver import Driver
from agpt_core.runs.store.inputs import located_config


def start_no_process(monkeypatch):
    for name, module in list(sys.modules.items()):
        for function in ("_start_supervisor", "check_queue"):
            if name.startswith(("agpt_core.runs", "agpt_tui")) and hasattr(module, function):
                monkeypatch.setattr(module, function, lambda *_, **__: None)


def execute(store, run):
    store.claim(run.id, 0)
    workspace = RunWorkspace(run.folder, Cache(store.home), lambda u: store.report(run.id, u))
    outcome = Outcome("done")
    try:
        run_pipeline(located_config(run), workspace, run.config)
    except Pruned:
        outcome = Outcome("pruned")
    except InputError as error:
        outcome = Outcome("failed", str(error), bad_input=True)
    workspace.flush()
    store.end(run.id, outcome, if_state=["running"])
    return store.run(run.id)


def drive(store, search):
    """One turn of a search's driver."""
    try:
        Driver(store, store.experiment(search))._advance()
    except AgptError as error:
        store.update_experiment(search, {"search_state": "failed", "search_error": str(error)})


def work(store, turns=100):
    """Execute what is queued, then let each search queue more, until nothing is left."""
    for _ in range(turns):
        for run in store.in_state("queued"):
            execute(store, run)
        if not store.searching():
            return
        for search in store.searching():
            drive(store, search)


def tune(store, settings, space=None, trials=3):
    """Returns the search's id."""
    preset = Preset(name="search", seeds=[1, 2], settings=settings)
    wanted = SearchOverrides(space or {"train.lr": "1e-3..1e-1:log"}, trials)
    return launch_search(store, plan_search(preset, Overrides(), wanted, workers=1))[0].experiment
