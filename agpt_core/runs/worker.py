"""The process of one local run."""

import os
import sys

from filelock import Timeout

from agpt_core.base.files import PARTIAL_SUFFIX
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.reporting import RunWorkspace, Update
from agpt_core.runs.execution import Outcome, execute
from agpt_core.runs.processes import process_lock, tend
from agpt_core.runs.store import Store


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

    def send(update: Update) -> None:
        now = store.run(run_id)
        workspace.stop_wanted |= not now or now.stop_wanted or not store.path.exists()
        workspace.threads = now.threads if now else 1
        store.report(run_id, update.fields, update.points, update.rewind)

    def finish(outcome: Outcome) -> None:
        workspace.flush()
        store.update(run_id, {**outcome, "pid": None, "note": ""}, if_state=["running"])
        if store.path.exists():
            tend(store)

    workspace = RunWorkspace(run.folder, Cache(store.home), send, run.seconds)
    workspace.threads = run.threads
    execute(run.config, workspace, finish)


if __name__ == "__main__":
    main(sys.argv[1])
