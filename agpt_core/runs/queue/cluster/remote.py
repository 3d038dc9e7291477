"""The worker process of one run on a cluster's machine.

It has no store: it takes its job from its Dask task, and reports to it, over a pipe. It exits at
once if the pipe closes, as when the Dask worker dies.
"""

import os
import threading
from pathlib import Path

from agpt_core.base.paths import home_dir
from agpt_core.base.pipes import Pipe
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.kept_code import look_for_code_in
from agpt_core.experiment.outcome import Outcome, Update
from agpt_core.experiment.settings import StoredConfig
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.runs.queue.cluster.messages import INPUTS_FOLDER, Control, RemoteJob, RemoteUpdate
from agpt_core.runs.queue.worker import Execution


def main() -> None:
    task: Pipe[RemoteJob | Control] = Pipe.to_parent([RemoteJob, Control])
    job = next(iter(task))
    assert isinstance(job, RemoteJob)

    def report(update: Update) -> None:
        task.send(RemoteUpdate.of(update))

    def finish(outcome: Outcome) -> None:
        workspace.flush()
        task.send(outcome)

    def listen_for_stop() -> None:
        for _ in task:
            workspace.stop_wanted = True
        os._exit(1)

    config = StoredConfig.from_json(job.config)
    look_for_code_in(Path(job.folder) / INPUTS_FOLDER)
    workspace = RunWorkspace(Path(job.folder), Cache(home_dir()), report, job.earlier)
    workspace.inputs_are_copies = True
    workspace.threads = config.threads or 1
    threading.Thread(target=listen_for_stop, daemon=True).start()
    Execution(workspace, finish).run(config, StoredConfig.from_json(job.as_queued))


if __name__ == "__main__":
    main()
