"""How the supervisor starts workers: through a fork server, or else as new interpreters.

If a fork server dies, or either end refuses a message because the install was upgraded meanwhile,
the pipe closes and the runs fall back to `python -m agpt_core.runs.queue.worker RUN`.
"""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agpt_core.base.pipes import Pipe
from agpt_core.runs.queue.processes import start_logged
from agpt_core.runs.queue.scheduling import launcher_of
from agpt_core.runs.store.records import Run

_IDLE_SECONDS = 10


@dataclass(frozen=True)
class ForkWorker:
    """From the supervisor to a fork server."""

    run: str
    config: dict[str, Any]
    log: str
    environment: dict[str, str]


@dataclass(frozen=True)
class WorkerExit:
    """From a fork server to the supervisor."""

    run: str
    status: int
    """As `Popen.returncode`. With 0, a run that is still queued is started again."""
    is_outdated: bool = False
    """The package was edited after the fork server imported it, so no worker was forked."""


class _ForkClient:
    """The supervisor's end of one fork server."""

    def __init__(self, home: Path, first: Run) -> None:
        self.key = _server_key(first)
        self.process = start_logged(
            "agpt_core.runs.queue.forkserver",
            log=home / "supervisor.log",
            home=home,
            launcher=launcher_of(first),
            piped=True,
        )
        self.pipe = Pipe.to_child(self.process, [WorkerExit])
        self.pipe.preload()  # while the server imports its kernels
        self.runs: set[str] = set()
        self.is_outdated = False
        self.has_died = False
        self.used_at = time.monotonic()

    def start(self, run: Run, environment: Mapping[str, str]) -> None:
        run.folder.mkdir(parents=True, exist_ok=True)
        run.log.touch()
        self.runs.add(run.id)
        with contextlib.suppress(ConnectionError):  # `poll` will find that it has died
            self.pipe.send(
                ForkWorker(run.id, run.config.to_json(), str(run.log), dict(environment))
            )

    def poll(self) -> list[WorkerExit]:
        exits: list[WorkerExit] = []
        try:
            while select.select([self.pipe], [], [], 0)[0]:
                exits += self.pipe.read()
                self.runs -= {exited.run for exited in exits}
        except (EOFError, ConnectionError):
            # Its workers keep running, and their locks show whether they are alive.
            self.has_died = True
            exits += [WorkerExit(run_id, 0) for run_id in self.runs]
        if exits:
            self.used_at = time.monotonic()
        self.is_outdated |= any(exited.is_outdated for exited in exits)
        return exits

    @property
    def should_close(self) -> bool:
        is_idle = time.monotonic() - self.used_at > _IDLE_SECONDS
        return self.has_died or (not self.runs and (self.is_outdated or is_idle))


def _server_key(run: Run) -> Hashable:
    """One fork server for each engine, so only PyTorch runs pay for its memory."""
    return run.config.settings.get("train.engine") == "torch"


class WorkerPool:
    """The workers that one supervisor has started."""

    def __init__(self, home: Path) -> None:
        self.home = home
        # Windows cannot fork, and the system libraries of macOS do not survive it.
        self._may_fork = sys.platform == "linux" and os.environ.get("AGPT_WARM") != "0"
        self._servers: list[_ForkClient] = []
        self._unforkable: set[Hashable] = set()
        self._spawned: dict[str, subprocess.Popen[bytes]] = {}
        self._exiting: list[subprocess.Popen[bytes]] = []

    def start(self, run: Run, environment: Mapping[str, str]) -> None:
        if self._may_fork and _server_key(run) not in self._unforkable:
            self._server_for(run).start(run, environment)
            return
        self._spawned[run.id] = start_logged(
            "agpt_core.runs.queue.worker",
            run.id,
            log=run.log,
            home=self.home,
            launcher=launcher_of(run),
            environment=environment,
        )

    def _server_for(self, run: Run) -> _ForkClient:
        for server in self._servers:
            if server.key == _server_key(run) and not server.is_outdated:
                return server
        self._servers.append(_ForkClient(self.home, run))
        return self._servers[-1]

    def poll(self) -> list[WorkerExit]:
        """The workers that have exited since the last call."""
        exits = []
        for run_id, process in list(self._spawned.items()):
            if process.poll() is not None:
                exits.append(WorkerExit(run_id, self._spawned.pop(run_id).returncode))
        for server in list(self._servers):
            exits += server.poll()
            if server.has_died:
                self._unforkable.add(server.key)
            if server.should_close:
                self._close_server(server)
        self._exiting = [process for process in self._exiting if process.poll() is None]
        return exits

    def _close_server(self, server: _ForkClient) -> None:
        server.pipe.close()
        self._servers.remove(server)
        self._exiting.append(server.process)

    def sleep(self, seconds: float) -> None:
        """Returns early when a forked worker exits, so that the next starts at once."""
        if self._servers:
            select.select([server.pipe for server in self._servers], [], [], seconds)
        else:
            time.sleep(seconds)

    def close(self) -> None:
        for server in list(self._servers):
            self._close_server(server)
