"""Launching, stopping, resuming and removing runs."""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.machine import total_memory, usable_cores
from agpt_core.base.paths import data_dir, kernel_dir
from agpt_core.experiment.cache import Cache, Entry
from agpt_core.experiment.pipeline import restore_config
from agpt_core.experiment.plan import Plan, following_recipe
from agpt_core.experiment.preflight import check_runs
from agpt_core.experiment.presets import Preset, load_preset, preset_files
from agpt_core.models.checkpoint import CHECKPOINT_FILE, MGPT_SUFFIXES
from agpt_core.runs.processes import tend, wake_supervisor
from agpt_core.runs.records import Run
from agpt_core.runs.store import Store
from agpt_core.text.sources import absolute_path


def preset_or_experiment(store: Store, name: str) -> Preset:
    """An experiment's id stands for its settings, so that it can be run again with changes."""
    experiment = None if name in preset_files() else store.experiment(name)
    return Preset.model_validate(experiment.preset) if experiment else load_preset(name)


def launch(
    store: Store,
    plan: Plan,
    *,
    command: str = "run",
    jobs: int | None = None,
    scheduler: str | None = None,
) -> list[Run]:
    """Check the inputs, queue the runs, and make sure that a supervisor serves them."""
    checked = check_runs([run.config for run in plan.runs])
    environment = {"AGPT_DATA": str(data_dir()), "AGPT_KERNELS": str(kernel_dir())}
    if scheduler:
        from agpt_core.runs.cluster.connection import check_cluster

        check_cluster(scheduler)
        environment |= {
            name: value
            for name, value in os.environ.items()
            if name.startswith("DASK_DISTRIBUTED__COMM__")
        }
    elif (most := max(run.memory for run in checked)) > total_memory():
        raise InputError(
            f"A run would need about {most / 1e9:,.1f} GB of memory, "
            f"and there is {total_memory() / 1e9:,.1f} GB.",
            "Use a smaller model, batch or corpus.",
        )
    usable_cores()  # a bad AGPT_CORES must fail here, not in the supervisor
    rows = [
        {
            "arm": planned.arm,
            "seed": run.config.seed if run.config.is_random else None,
            "config": run.config.to_json(),
            "point": planned.point,
            "published": planned.published and planned.published.model_dump(exclude_none=True),
            "memory_estimate": run.memory,
        }
        for planned, run in zip(plan.runs, checked, strict=True)
    ]
    details = {
        "command": command,
        "preset": following_recipe(plan.preset).model_dump(mode="json"),
        "jobs": jobs,
        "scheduler": scheduler,
        "environment": environment,
    }
    experiment = store.add_experiment(plan.preset.name, details, rows)
    wake_supervisor(store)
    return store.runs(experiment)


def wait(
    store: Store, runs: Sequence[Run], watch: Callable[[list[Run]], None] = lambda _: None
) -> list[Run]:
    """Block until none of `runs` is queued or running. `watch` sees them ten times a second."""
    latest, revision = {run.id: run for run in runs}, min((run.revision for run in runs), default=0)
    while True:
        tend(store)
        seen, revision = revision, store.revision()
        latest |= {run.id: run for run in store.runs(after_revision=seen) if run.id in latest}
        latest = {run_id: latest[run_id] for run_id in store.ids() if run_id in latest}
        watch(list(latest.values()))
        if not any(run.is_active for run in latest.values()):
            return list(latest.values())
        time.sleep(0.1)


def stop(store: Store, runs: Sequence[Run]) -> list[Run]:
    """Ask the active ones to stop, and return them. Training saves a checkpoint first."""
    with store.writing():
        return [
            run
            for run in runs
            if store.update(run.id, {"state": "stopped", "note": ""}, if_state=["queued"])
            or store.update(run.id, {"stop_wanted": True}, if_state=["running"])
        ]


def resume(store: Store, runs: Sequence[Run]) -> list[Run]:
    """Queue again whatever ended unfinished, unless one of its inputs has changed."""
    unfinished = [run for run in runs if run.state in ("stopped", "interrupted", "failed")]
    check_runs([restore_config(run.config) for run in unfinished])
    changes = {
        "state": "queued",
        "error": None,
        "bad_input": False,
        "stop_wanted": False,
        "note": "",
    }
    with store.writing():
        for run in unfinished:
            store.update(run.id, changes, if_state=[run.state])
    if unfinished:
        wake_supervisor(store)
    return store.select([run.id for run in runs])


def remove(store: Store, runs: Sequence[Run]) -> None:
    """Delete runs and their folders: all of them or, if one is active, none."""
    folders = {run.folder.resolve(): run for run in runs}
    with store.writing():
        for reader in store.in_state("queued") + store.in_state("running"):
            for read in {Path(path).parent for path in reader.config["checksums"]} & folders.keys():
                raise InputError(
                    f"{reader.id} still needs a file of {folders[read].id}.",
                    "Wait for it, or stop it.",
                )
        for run in runs:
            if not store.delete(run.id) and store.run(run.id):
                raise InputError(f"{run.id} is still active.", f"Stop it first: agpt stop {run.id}")
    for run in runs:
        shutil.rmtree(run.folder, ignore_errors=True)
        (store.home / "locks" / f"run-{run.id}").unlink(missing_ok=True)


def clear_cache(store: Store) -> list[Entry]:
    in_use = {name for run in store.in_state("running") for name in run.cache}
    return Cache(store.home).clear(in_use)


def find_model(store: Store, name: str) -> tuple[Path, list[str]]:
    """The checkpoint that a path or a run's id names, and the plugins of that run."""
    path = Path(absolute_path(name, Path.cwd()))
    if path.is_file():
        return path, []
    if path.name != name or path.suffix in (".safetensors", *MGPT_SUFFIXES):
        raise InputError(
            f"There is no checkpoint at {path}.", "Check the path, or give a run's id."
        )
    run = store.select_one(name)
    own, given = run.folder / CHECKPOINT_FILE, run.config.get("model", {}).get("init")
    if not own.is_file() and not (given and run.state == "done"):
        raise InputError(f"{run.id} has no checkpoint.", "Name a run that has trained a model.")
    return own if own.is_file() else Path(given), run.config["plugins"]
