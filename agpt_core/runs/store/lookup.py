"""Resolving ids and names to runs, experiments and checkpoints."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from agpt_core.base.aliases import ELSEWHERE
from agpt_core.base.errors import InputError, suggest
from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.experiment.pretrained import pretrained_checkpoint
from agpt_core.experiment.settings import looks_like_a_file
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import located_config
from agpt_core.runs.store.records import Experiment, Run
from agpt_core.text.files import composed
from agpt_core.text.hub import is_hf
from agpt_core.text.sources import absolute_path

_SUGGESTED_EXPERIMENTS = 8


class FoundModel(NamedTuple):
    path: Path
    plugins: tuple[str, ...] = ()
    """The kept plugins of the run that trained it. A checkpoint file never names any."""


def select(store: Store, targets: Sequence[str]) -> list[Run]:
    """The runs that these ids or names refer to. An experiment expands to all its runs."""
    found: dict[str, Run] = {}
    for target in targets:
        named = find_target(store, target)
        runs = [named] if isinstance(named, Run) else store.runs(named.id)
        found |= {run.id: run for run in runs}
    return list(found.values())


def find_target(store: Store, target: str) -> Run | Experiment:
    """Look up by id, then by name, then by preset name. Of several matches, the latest wins."""
    if found := store.run(target) or store.experiment(target):
        return found
    name = composed(target).strip()
    experiments = store.experiments()
    if experiment := experiment_named(store, name):
        return experiment
    given: list[Run | Experiment] = list(store.runs_named(name))
    given = given or [e for e in experiments if e.preset_name == name]
    if given:
        return given[-1]
    hint = "`agpt runs` lists them."
    if latest := [experiment.id for experiment in experiments[-_SUGGESTED_EXPERIMENTS:]]:
        hint = f"{suggest(target, latest)} {hint}"
    raise InputError(f"There is no run or experiment {target}.", hint)


def experiment_named(store: Store, name: str) -> Experiment | None:
    """The latest experiment that was given this name."""
    name = composed(name).strip()
    return next((e for e in reversed(store.experiments()) if name and e.name == name), None)


def select_experiment(store: Store, target: str) -> Experiment:
    """The experiment that `target` names, or that its run belongs to."""
    found = find_target(store, target)
    if isinstance(found, Experiment):
        return found
    return select_experiment(store, found.experiment)


def select_one(store: Store, target: str) -> Run:
    runs = select(store, [target])
    if len(runs) > 1:
        raise InputError(
            f"{target} has {len(runs)} runs.", f"Name one of them, such as {runs[0].id}."
        )
    return runs[0]


def latest_runs(store: Store) -> list[Run]:
    """The runs of the latest `agpt run` or `agpt tune`, or else of the latest experiment."""
    experiments = store.experiments()
    if not experiments:
        raise InputError("There are no runs yet.", "Start with: agpt run quickstart")
    studies = [experiment for experiment in experiments if experiment.command in ("run", "tune")]
    return store.runs((studies or experiments)[-1].id)


def find_model(store: Store, name: str) -> FoundModel:
    """The checkpoint at a path, that of the run with this id or name, or that of `hf:NAME`."""
    if is_hf(name):
        return FoundModel(pretrained_checkpoint(name))
    path = Path(absolute_path(name, Path.cwd()))
    if path.is_file():
        return FoundModel(path)
    if looks_like_a_file(name) and not (store.runs_named(name) or experiment_named(store, name)):
        hint = "Check the path, or give a run's id or name."
        raise InputError(f"There is no checkpoint at {path}.", hint)
    return model_of(select_one(store, name))


def locate_model(name: str) -> FoundModel:
    """`find_model` in the default store, which is not opened if `name` is a file."""
    path = Path(absolute_path(name, Path.cwd()))
    if path.is_file():
        return FoundModel(path)
    with closing(Store()) as store:
        return find_model(store, name)


def locate_run_file(key: str, name: str) -> str:
    """The file of a run in the default store that `model.init` or `synth.path` stands for."""
    with closing(Store()) as store:
        try:
            run = select_one(store, name)
        except InputError as error:
            raise InputError(f"{key} = {name} is no file. {error.message}", error.hint) from None
    if key == "model.init":
        return absolute_path(str(model_of(run).path), Path.cwd())
    return absolute_path(str(sample_of(run)), Path.cwd())


def sample_of(run: Run) -> Path:
    sample = run.folder / SAMPLE_FILE
    if run.state != "done" or not sample.is_file():
        raise InputError(f"{run.id} wrote no sample.", "Name a finished run of `agpt sample`.")
    return sample


def model_of(run: Run) -> FoundModel:
    own = run.folder / CHECKPOINT_FILE
    plugins = tuple(path for path in run.config.pinned_plugins if not path.startswith(ELSEWHERE))
    if own.is_file():
        return FoundModel(own, plugins)
    init = located_config(run).init
    if init and run.state == "done":  # an `eval` run: its model is the one that it scored
        return FoundModel(Path(init), plugins)
    raise InputError(f"{run.id} has no checkpoint.", "Name a run that has trained a model.")
