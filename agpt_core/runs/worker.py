"""The process of one local run."""

import contextlib
import os
import sqlite3
import sys

from filelock import Timeout

from agpt_core.base.files import PARTIAL_SUFFIX
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.reporting import RunWorkspace, Update
from agpt_core.runs.execution import Outcome, execute, storage_failure
from agpt_core.runs.processes import process_lock, tend
from agpt_core.runs.store import Store

_RESERVE_BYTES = 256_000


def main(run_id: str) -> None:
    store = Store()
    lock = process_lock(store.home, f"run-{run_id}")
    try:
        lock.acquire(timeout=2)
    except Timeout:
        return  # a supervisor that has since died had started one already
    run = store.claim(run_id, os.getpid())
    if not run:
        return
    for leftover in run.folder.glob(f".*{PARTIAL_SUFFIX}"):
        leftover.unlink()
    # On a full disk, giving this up leaves the store room to record why the run failed.
    reserve = run.folder / f".reserve{PARTIAL_SUFFIX}"
    with contextlib.suppress(OSError):
        reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def send(update: Update) -> None:
        now = store.run(run_id)
        workspace.stop_wanted |= not now or now.stop_wanted or not store.path.exists()
        workspace.threads = now.threads if now else 1
        store.report(run_id, update.fields, update.points, update.rewind)

    def finish(outcome: Outcome) -> None:
        try:
            workspace.flush()
        except sqlite3.OperationalError as error:
            outcome = outcome if outcome["state"] == "failed" else storage_failure(error)
        with workspace.silenced():  # or the next heartbeat would take the room
            reserve.unlink(missing_ok=True)
            store.update(run_id, {**outcome, "pid": None, "note": ""}, if_state=["running"])
        if store.path.exists():
            tend(store)

    workspace = RunWorkspace(run.folder, Cache(store.home), send, run.seconds)
    workspace.threads = run.threads
    execute(run.config, workspace, finish)


if __name__ == "__main__":
    main(sys.argv[1])
