"""Carrying one run out in this process, with a thread beside it that reports and listens."""

import contextlib
import os
import signal
import sqlite3
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from agpt_core.base.errors import AgptError, InputError
from agpt_core.experiment.reporting import RunWorkspace, Stopped, log

Outcome = dict[str, Any]
"""The run's last `state`, `error` and `bad_input`."""

_HEARTBEAT = 0.2
_GRACE = 1.0


def execute(
    config: dict[str, Any], workspace: RunWorkspace, finish: Callable[[Outcome], None]
) -> None:
    """Run the pipeline, then call `finish` once and end the process."""
    ending = threading.Lock()

    def end(outcome: Outcome) -> None:
        with ending:
            log(f"{outcome['state']} {outcome.get('error') or ''}".strip())
            try:
                finish(outcome)
            except (OSError, sqlite3.Error) as error:
                log(f"{outcome.get('error') or ''} The store cannot be written: {error}.".strip())
                os._exit(1)
            os._exit(0)  # tearing LLVM down is slow, and another thread may be inside it

    def beat() -> None:
        asked_at, beats = None, 0
        while True:
            # Memory is sampled ever more rarely, so that a day's run has a few thousand points.
            beats += 1
            with contextlib.suppress(OSError, sqlite3.OperationalError):
                workspace.flush(with_memory=beats % (1 + beats // 1500) == 0)
            if workspace.stop_wanted:
                asked_at = asked_at or time.monotonic()
                # Only training has anything to save. Other stages need not reach a good moment.
                if time.monotonic() - asked_at > (
                    60 if workspace.stage_name == "train" else _GRACE
                ):
                    end({"state": "stopped"})
            time.sleep(_HEARTBEAT)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(workspace, "stop_wanted", True))
    threading.Thread(target=beat, daemon=True).start()
    end(_attempt(config, workspace))


def storage_failure(error: Exception) -> Outcome:
    hint = "Free some space or mend the folder's permissions, then resume."
    return {"state": "failed", "error": f"A file could not be written or read: {error}. {hint}"}


def _attempt(config: dict[str, Any], workspace: RunWorkspace) -> Outcome:
    try:
        with workspace.stage("compile"):
            from agpt_core.experiment.pipeline import run_pipeline
        run_pipeline(config, workspace)
    except Stopped:
        return {"state": "stopped"}
    except AgptError as error:
        return {"state": "failed", "error": str(error), "bad_input": isinstance(error, InputError)}
    except (OSError, sqlite3.Error) as error:
        return storage_failure(error)
    except Exception as error:  # noqa: BLE001 (a bug, ours or a plugin's, must be recorded too)
        log(traceback.format_exc())
        return {"state": "failed", "error": f"{type(error).__name__}: {error}"}
    return {"state": "done", "progress": 1.0}
