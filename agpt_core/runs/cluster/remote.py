"""The process of one run on a cluster's machine.

It reads its job from the first line of stdin, and writes updates to stdout, as lines of JSON. A
further line asks it to stop. It ends at once if stdin closes, as when its Dask worker dies.
"""

import json
import os
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agpt_core.base.paths import home_dir
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.reporting import RunWorkspace
from agpt_core.runs.execution import Outcome, execute


def main() -> None:
    job = json.loads(sys.stdin.readline())
    # Whatever a plugin or a library prints goes to the log.
    messages = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)

    def send(**message: Any) -> None:
        messages.write(json.dumps(message) + "\n")
        messages.flush()

    def finish(outcome: Outcome) -> None:
        workspace.flush()
        send(outcome=outcome)

    def listen() -> None:
        for _ in sys.stdin:
            workspace.stop_wanted = True
        os._exit(1)

    workspace = RunWorkspace(
        Path(job["folder"]), Cache(home_dir()), lambda u: send(update=asdict(u)), job["seconds"]
    )
    workspace.threads = job["config"]["train"]["threads"] or 1
    threading.Thread(target=listen, daemon=True).start()
    execute(job["config"], workspace, finish)


if __name__ == "__main__":
    main()
