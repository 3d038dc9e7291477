"""Removing runs so that an interruption leaves nothing behind.

Their ids are first written to a file in `removing/`. From then on they count as removed: a rebuilt
store leaves them out, and whichever command comes next finishes the job.
"""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.files import why_unwritable, write_atomically
from agpt_core.base.kept import drop_unused
from agpt_core.base.locks import lock_path
from agpt_core.experiment.settings import Settings
from agpt_core.runs.store import Store
from agpt_core.runs.store.database import StoreError
from agpt_core.runs.store.folders import pending_removals, removals_folder, runs_folder
from agpt_core.runs.store.inputs import (
    experiment_copies,
    keep_input,
    run_copies,
    settings_of,
    sources_to_keep,
)


def remove_runs(store: Store, ids: Sequence[str]) -> None:
    """Delete runs, and the kept files that nothing else needs. Active ones are refused."""
    if store.is_lost:  # it knows nothing of what was launched or resumed since
        store.reopen()
    try:
        _begin(store, ids)
    except (StoreError, OSError):
        if not _disk_is_full(store):
            raise
        # The store needs space to record the deletion, so free the folders first.
        _check_removable(store, set(ids))
        if not _unkept_inputs(store, set(ids)):
            _delete_folders(store, ids)
        store.reopen()
        _begin(store, ids)
    finish_removals(store)


def _disk_is_full(store: Store) -> bool:
    return why_unwritable(store.home) in (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


def _begin(store: Store, ids: Sequence[str]) -> None:
    with store.writing():
        _check_removable(store, set(ids))
        _keep_older_inputs(store, set(ids))
    with store.writing():
        _check_removable(store, set(ids))
        removals_folder(store.home).mkdir(exist_ok=True)
        listed = removals_folder(store.home) / f"{secrets.token_hex(6)}.json"
        write_atomically(listed, json.dumps(list(ids)).encode())
        store.delete(ids)


def _check_removable(store: Store, ids: set[str]) -> None:
    for search in {run_id.rpartition(".")[0] for run_id in ids}.intersection(store.searching()):
        hint = f"Stop it first: agpt stop {search}"
        raise InputError(f"The search {search} is still running.", hint)
    for run_id in (*store.ids("running"), *store.ids("queued")):
        if run_id in ids:
            raise InputError(f"{run_id} is still active.", f"Stop it first: agpt stop {run_id}")


def _unkept_inputs(store: Store, removed: set[str]) -> dict[str, dict[str, Path]]:
    """Records from before format 5 kept nothing at launch.

    For each that survives, by its id: the inputs that it reads from a removed run's folder.
    """
    folder = runs_folder(store.home).resolve()

    def at_risk(tables: Sequence[Settings], copies: Mapping[str, str]) -> dict[str, Path]:
        sources = set(sources_to_keep(store.home, tables))
        paths = {source: Path(copies.get(source, source)).resolve() for source in sources}
        return {
            source: path
            for source, path in paths.items()
            if path.is_relative_to(folder)
            and path.relative_to(folder).parts[0] in removed
            and path.is_file()
        }

    found = {}
    for experiment in store.experiments():
        runs = store.runs(experiment.id)
        if survivors := [run for run in runs if run.id not in removed]:
            copies = experiment_copies(store.home, experiment, runs)
            found[experiment.id] = at_risk(settings_of(experiment), copies)
            found |= {run.id: at_risk([run.config.settings], run_copies(run)) for run in survivors}
    return {owner: paths for owner, paths in found.items() if paths}


def _keep_older_inputs(store: Store, removed: set[str]) -> None:
    for owner, paths in _unkept_inputs(store, removed).items():
        kept = {source: keep_input(store.home, source, path) for source, path in paths.items()}
        if run := store.run(owner):
            store.update(owner, {"inputs": run.inputs | kept})
        elif experiment := store.experiment(owner):
            store.update_experiment(owner, {"inputs": experiment.inputs | kept})


def finish_removals(store: Store) -> None:
    """Free the space of the runs that any `remove_runs` has listed. It is safe to repeat."""
    for listed, ids in pending_removals(store.home).items():
        with store.writing():
            store.delete(ids)
            drop_unused(store.home, store.digests())
            gone = set(ids).difference(store.ids())
        _delete_folders(store, sorted(gone))
        store.shrink()
        listed.unlink(missing_ok=True)


def _delete_folders(store: Store, ids: Sequence[str]) -> None:
    for run_id in ids:
        shutil.rmtree(runs_folder(store.home) / run_id, ignore_errors=True)
        with suppress(OSError):
            lock_path(store.home, f"run-{run_id}").unlink()
