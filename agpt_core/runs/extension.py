"""Adding to an experiment: more seeds of its rows, or more steps of its finished runs."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

from agpt_core.base.aliases import ELSEWHERE
from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_RUNS_PER_EXPERIMENT
from agpt_core.experiment.config import Task
from agpt_core.experiment.outcome import MEMORY_CURVES
from agpt_core.experiment.pipeline import restore_config
from agpt_core.experiment.plan import PlannedRun
from agpt_core.experiment.presets import Published
from agpt_core.experiment.run_checkpoint import fork_checkpoint
from agpt_core.experiment.settings import Settings, StoredConfig, pointed
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.curves import Curves
from agpt_core.runs.launching import check_can_continue, checked_runs
from agpt_core.runs.queue.processes import queueing
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import located_config, run_copies
from agpt_core.runs.store.lookup import select_experiment
from agpt_core.runs.store.records import Experiment, NewRun, Run, RunChanges, launched_together

_FURTHER = "train.further"


def add_seeds(store: Store, runs: Sequence[Run], seeds: Sequence[int]) -> list[Run]:
    """Queue whichever of `seeds` the rows of these runs lack, and return the new runs."""
    experiment = _experiment_of(store, runs)
    rows = {run.row: run for run in _extendable(runs) if run.seed is not None}
    if not rows:
        raise InputError("No seed would change these runs: they have no randomness.")
    _check_run_limit(store, experiment, len(rows) * len(seeds))
    planned = [
        _planned(run, replace(located_config(run), seed=seed), run.point)
        for seed in dict.fromkeys(seeds)
        for run in rows.values()
    ]
    with _adding_to(store, experiment, list(rows.values()), planned) as (experiment, new_runs):
        added = store.add_runs(experiment.id, _missing(store, experiment, new_runs))
        all_seeds = list(dict.fromkeys([*experiment.preset["seeds"], *seeds]))
        store.update_experiment(experiment.id, {"preset": experiment.preset | {"seeds": all_seeds}})
    return _records(store, added)


def add_steps(store: Store, runs: Sequence[Run], steps: int) -> list[Run]:
    """Queue a continuation of each finished run, and return the new runs.

    Each has its parent's settings and one more entry in `train.further`, so it could be reproduced
    from scratch. To save that work, it starts from the parent's weights, curves and time.
    """
    experiment = _experiment_of(store, runs)
    parents = [run for run in _without_continued(_extendable(runs)) if _can_train_further(run)]
    if not parents:
        hint = "That needs a neural model that has finished training."
        raise InputError("None of these runs can be trained further.", hint)
    _check_run_limit(store, experiment, len(parents))
    check_can_continue(store, parents)
    planned = [_further(parent, steps) for parent in parents]
    added: list[str] = []
    # No worker may start before its checkpoint is there.
    with _adding_to(store, experiment, parents, planned) as (experiment, children):
        children = launched_together(children)
        missing = _missing(store, experiment, children)
        try:
            for parent, child in zip(parents, children, strict=True):
                if child in missing:
                    added += store.add_runs(experiment.id, [child])
                    _copy_progress(store, parent, added[-1])
        except BaseException:
            for child_run in filter(None, map(store.run, added)):
                shutil.rmtree(child_run.folder, ignore_errors=True)
            raise
    return _records(store, added)


@contextmanager
def _adding_to(
    store: Store, experiment: Experiment, templates: Sequence[Run], planned: Sequence[PlannedRun]
) -> Iterator[tuple[Experiment, list[NewRun]]]:
    """Check the planned runs, which is slow, then open a transaction for queueing them.

    It yields the experiment as it is by then, since another command may have changed it.
    """
    try:
        checked = checked_runs(store, planned, is_local=not experiment.scheduler)
    except InputError:
        _check_not_removed(store, templates)  # which takes their kept files too
        raise
    names: dict[str, str] = {}
    for run in templates:
        names |= run.input_names | pointed(run.input_names, run_copies(run))
    with queueing(store):
        _check_not_removed(store, templates)
        current = select_experiment(store, experiment.id)
        yield current, [replace(run, input_names=names) for run in checked]


def _check_not_removed(store: Store, runs: Sequence[Run]) -> None:
    present = set(store.ids())
    for run in runs:
        if run.id not in present:
            raise InputError(
                f"{run.id} has been removed.", "`agpt runs` lists those that are left."
            )


def _experiment_of(store: Store, runs: Sequence[Run]) -> Experiment:
    first, *others = dict.fromkeys(run.experiment for run in runs)
    if others:
        raise InputError(f"These runs span {len(others) + 1} experiments.", "Extend each alone.")
    _check_not_removed(store, runs)
    experiment = select_experiment(store, first)
    inputs = (path for run in runs for path in (run.config.corpus, *run.config.checksums))
    if any(path.startswith(ELSEWHERE) for path in inputs):
        hint = f"Run it on your copies, as in: agpt run {first} --corpus FILE --seeds 1,2"
        raise InputError(f"{first} was imported, and its files are on another machine.", hint)
    if experiment.search and experiment.search_state != "done":
        hint = f"Let it end first, or resume it: agpt resume {first}"
        raise InputError(f"The search {first} has not ended.", hint)
    return experiment


def _extendable(runs: Sequence[Run]) -> list[Run]:
    """The runs that are not trials. Of a search, that leaves its confirmation."""
    if all(run.trial for run in runs):
        hint = "Extend the search's confirmation, or run the trial's own preset: agpt presets RUN."
        raise InputError("A trial cannot be extended.", hint)
    return [run for run in runs if not run.trial]


def _check_run_limit(store: Store, experiment: Experiment, more: int) -> None:
    if len(store.runs(experiment.id)) + more > MAX_RUNS_PER_EXPERIMENT:
        limit = f"{MAX_RUNS_PER_EXPERIMENT:,} runs"
        raise InputError(f"An experiment has at most {limit}.", "Start another.")


def _missing(store: Store, experiment: Experiment, wanted: Sequence[NewRun]) -> list[NewRun]:
    present = {(run.row, run.seed) for run in store.runs(experiment.id)}
    return [run for run in wanted if (run.row, run.config.seed) not in present]


def _planned(template: Run, config: StoredConfig, point: Settings) -> PlannedRun:
    published = None
    if template.published and point == template.point:
        published = Published(**asdict(template.published))
    return PlannedRun(template.arm, restore_config(config), point, published)


def _without_continued(runs: Sequence[Run]) -> list[Run]:
    """Drop each run that another of `runs` continues."""

    def lineage(run: Run, further: list[int]) -> str:
        point = {key: value for key, value in run.point.items() if key != _FURTHER}
        return json.dumps([run.arm, point, run.seed, further], sort_keys=True)

    continued = {lineage(run, _extra_steps(run)[:-1]) for run in runs if _extra_steps(run)}
    return [run for run in runs if lineage(run, _extra_steps(run)) not in continued]


def _extra_steps(run: Run) -> list[int]:
    return list(run.config.settings.get(_FURTHER, ()))


def _can_train_further(run: Run) -> bool:
    if run.state != "done":
        return False
    config = restore_config(located_config(run))
    return config.task is Task.TRAIN and config.kind.neural


def _further(parent: Run, steps: int) -> PlannedRun:
    further = {_FURTHER: [*_extra_steps(parent), steps]}
    located = located_config(parent)
    config = replace(located, settings=located.settings | further)
    return _planned(parent, config, parent.point | further)


def _copy_progress(store: Store, parent: Run, child_id: str) -> None:
    child = store.run(child_id)
    assert child
    weights = parent.folder / CHECKPOINT_FILE
    if not weights.is_file():  # as after an import; the child then trains from scratch
        return
    fork_checkpoint(weights, child.folder / CHECKPOINT_FILE, child.config)
    seconds = {"train": parent.seconds.get("train", 0.0)}
    store.update(child_id, RunChanges(seconds=seconds, code=parent.code))
    for name, curve in Curves(store, parent.id).read().items():
        if name not in MEMORY_CURVES:
            store.add_curve(child_id, name, curve.tobytes())


def _records(store: Store, ids: Sequence[str]) -> list[Run]:
    return list(filter(None, map(store.run, ids)))
