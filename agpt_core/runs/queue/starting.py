"""How the supervisor starts workers: by asking a warm process for a fork, or else afresh."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Hashable, Mapping
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, TypeVar

from agpt_core.runs.queue.processes import start_logged
from agpt_core.runs.store.records import Run

_IDLE_SECONDS = 10


@dataclass(frozen=True)
class Request:
    run: str
    config: dict[str, Any]
    log: str
    environment: dict[str, str]


@dataclass(frozen=True)
class Ended:
    run: str
    status: int
    """As a `returncode`. With 0, a run that is still queued is started again."""
    is_outdated: bool = False
    """The package was edited after the warm process had read it, so no worker was forked."""


Message = TypeVar("Message", Request, Ended)


def send(connection: Connection, message: Request | Ended) -> None:
    connection.send_bytes(json.dumps(asdict(message)).encode())


def receive(connection: Connection, kind: type[Message]) -> Message:
    return kind(**json.loads(connection.recv_bytes()))


class _Warm:
    """The supervisor's end of one warm process."""

    def __init__(self, home: Path, first: Run) -> None:
        self.kind = _kind_of(first)
        self.connection, theirs = Pipe()
        with theirs:
            self.process = start_logged(
                "agpt_core.runs.queue.forkserver",
                log=home / "supervisor.log",
                home=home,
                launcher=first.launcher,
                stdin=theirs.fileno(),
            )
        self.runs: set[str] = set()
        self.is_outdated = False
        self.has_died = False
        self.used_at = time.monotonic()

    def start(self, run: Run, environment: Mapping[str, str]) -> None:
        run.folder.mkdir(parents=True, exist_ok=True)
        run.log.touch()
        self.runs.add(run.id)
        request = Request(run.id, run.config.to_json(), str(run.log), dict(environment))
        with contextlib.suppress(ConnectionError):  # `ended` will find that it has died
            send(self.connection, request)

    def ended(self) -> list[Ended]:
        news = []
        try:
            while self.connection.poll():
                news.append(receive(self.connection, Ended))
                self.runs.remove(news[-1].run)
        except (EOFError, ConnectionError):
            # Its workers go on, and their locks tell whether they live.
            self.has_died = True
            news += [Ended(run_id, 0) for run_id in self.runs]
        if news:
            self.used_at = time.monotonic()
        self.is_outdated |= any(ended.is_outdated for ended in news)
        return news

    @property
    def is_spent(self) -> bool:
        is_idle = time.monotonic() - self.used_at > _IDLE_SECONDS
        return self.has_died or (not self.runs and (self.is_outdated or is_idle))


def _kind_of(run: Run) -> Hashable:
    """Runs of one kind share a warm process. Only those that use PyTorch bear its memory."""
    return repr(run.launcher), run.config.settings.get("train.engine") == "torch"


class Starter:
    def __init__(self, home: Path) -> None:
        self.home = home
        # Windows cannot fork, and the system libraries of macOS do not survive it.
        self._may_fork = sys.platform == "linux" and os.environ.get("AGPT_WARM") != "0"
        self._warm: list[_Warm] = []
        self._unforkable: set[Hashable] = set()
        self._fresh: dict[str, subprocess.Popen[bytes]] = {}
        self._leaving: list[subprocess.Popen[bytes]] = []

    def start(self, run: Run, environment: Mapping[str, str]) -> None:
        if self._may_fork and _kind_of(run) not in self._unforkable:
            self._warm_for(run).start(run, environment)
            return
        self._fresh[run.id] = start_logged(
            "agpt_core.runs.queue.worker",
            run.id,
            log=run.log,
            home=self.home,
            launcher=run.launcher,
            environment=environment,
        )

    def _warm_for(self, run: Run) -> _Warm:
        for warm in self._warm:
            if warm.kind == _kind_of(run) and not warm.is_outdated:
                return warm
        self._warm.append(_Warm(self.home, run))
        return self._warm[-1]

    def ended(self) -> list[Ended]:
        """The workers that have ended since the last call."""
        news = []
        for run_id, process in list(self._fresh.items()):
            if process.poll() is not None:
                news.append(Ended(run_id, self._fresh.pop(run_id).returncode))
        for warm in list(self._warm):
            news += warm.ended()
            if warm.has_died:
                self._unforkable.add(warm.kind)
            if warm.is_spent:
                self._dismiss(warm)
        self._leaving = [process for process in self._leaving if process.poll() is None]
        return news

    def _dismiss(self, warm: _Warm) -> None:
        warm.connection.close()
        self._warm.remove(warm)
        self._leaving.append(warm.process)

    def pause(self, seconds: float) -> None:
        """It is cut short when a forked worker ends, so that the next starts at once."""
        if self._warm:
            wait([warm.connection for warm in self._warm], seconds)
        else:
            time.sleep(seconds)

    def close(self) -> None:
        for warm in list(self._warm):
            self._dismiss(warm)
