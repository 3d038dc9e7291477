"""The process of one run on a cluster's machine.

It reads its job from the first line of stdin, and writes updates to stdout, a line each. A further
line asks it to stop. It ends at once if stdin closes, as when its Dask worker dies.
"""

import os
import sys
import threading
from pathlib import Path

from agpt_core.base.paths import home_dir
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.outcome import Outcome, Update
from agpt_core.experiment.settings import StoredConfig
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.runs.queue.cluster.messages import ProcessLine, RemoteJob, SentUpdate
from agpt_core.runs.queue.worker import Execution


class RemoteWorker:
    def __init__(self, job: RemoteJob) -> None:
        self.job = job
        self.workspace = RunWorkspace(Path(job.folder), Cache(home_dir()), self._send, job.earlier)
        self.workspace.inputs_are_copies = True
        # Whatever a plugin or a library prints goes to the log.
        self.to_task = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)

    def work(self) -> None:
        config = StoredConfig.from_json(self.job.config)
        self.workspace.threads = config.threads or 1
        threading.Thread(target=self._listen, daemon=True).start()
        as_queued = StoredConfig.from_json(self.job.as_queued)
        Execution(self.workspace, self._finish).run(config, as_queued)

    def _write(self, line: ProcessLine) -> None:
        self.to_task.write(line.encoded() + b"\n")
        self.to_task.flush()

    def _send(self, update: Update) -> None:
        self._write(ProcessLine(update=SentUpdate.of(update)))

    def _finish(self, outcome: Outcome) -> None:
        self.workspace.flush()
        self._write(ProcessLine(outcome=outcome))

    def _listen(self) -> None:
        for _ in sys.stdin:
            self.workspace.stop_wanted = True
        os._exit(1)


if __name__ == "__main__":
    RemoteWorker(RemoteJob.model_validate_json(sys.stdin.readline())).work()
