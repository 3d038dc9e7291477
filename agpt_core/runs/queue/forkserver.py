"""A fork server: it imports the kernels once, and forks a worker for each run that it is sent.

A fork takes milliseconds, where a new interpreter takes over a second. The server runs no plugin,
opens no store and compiles nothing, so a run's side effects stay in its own process. It exits once
the supervisor has closed the pipe and its workers have exited.
"""

import contextlib
import gc
import multiprocessing
import os
import pkgutil
import sys
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import psutil
from pydantic import BaseModel

from agpt_core.base.errors import AgptError
from agpt_core.base.fingerprint import code_fingerprint, sources_stamp
from agpt_core.base.pipes import Pipe
from agpt_core.experiment.pipeline import built_in_code
from agpt_core.experiment.settings import StoredConfig
from agpt_core.kernels.jit import NotCompiledError, without_compiling
from agpt_core.runs.queue import worker
from agpt_core.runs.queue.starting import ForkWorker, WorkerExit

_WORKERS_SCHEMAS = ("agpt_core.text.", "agpt_core.models.checkpoint")


class ForkServer:
    def __init__(self, supervisor: Pipe[ForkWorker]) -> None:
        self.supervisor = supervisor
        self.stamp = sources_stamp()
        _build_schemas()
        self.workers: dict[str, BaseProcess] = {}

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                sentinels = [process.sentinel for process in self.workers.values()]
                ready = wait([self.supervisor.fileno(), *sentinels])
                for run_id, process in list(self.workers.items()):
                    if process.sentinel in ready:
                        self._report(run_id)
                if self.supervisor.fileno() in ready:
                    for request in self.supervisor.read():
                        self._start(request)

    def _report(self, run_id: str) -> None:
        process = self.workers.pop(run_id)
        process.join()
        self.supervisor.send(WorkerExit(run_id, process.exitcode or 0))
        process.close()

    def _start(self, request: ForkWorker) -> None:
        if sources_stamp() != self.stamp:
            self.supervisor.send(WorkerExit(request.run, 0, is_outdated=True))
            return
        _load_code(StoredConfig.from_json(request.config))
        if psutil.Process().num_threads() > 1:
            sys.exit("A library has started a thread, so it is not safe to fork.")
        gc.freeze()  # or a worker's GC would touch, and so copy, every page
        process = multiprocessing.get_context("fork").Process(target=self._work, args=[request])
        process.start()
        self.workers[request.run] = process

    def _work(self, request: ForkWorker) -> None:
        """In the child: set up the state that a newly started worker would have, and run."""
        self.supervisor.close()
        os.setsid()
        with Path(request.log).open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        os.environ.update(request.environment)
        np.random.seed()  # unlike `random`, numpy does not reseed after a fork
        worker.main(request.run)


def _load_code(config: StoredConfig) -> None:
    """Import the run's built-in code. Failures are left for the worker to compile or report."""
    with contextlib.suppress(AgptError, OSError), without_compiling():
        paths = built_in_code(config)
        for path in paths:
            with contextlib.suppress(NotCompiledError):
                pkgutil.resolve_name(path)
        code_fingerprint(built_in_code.__module__, *paths)  # caches the import graph


def _build_schemas(model: type[BaseModel] = BaseModel) -> None:
    """Build the pydantic schemas that are deferred for `--help`, once for all workers."""
    for subclass in model.__subclasses__():
        if subclass.__module__.startswith(_WORKERS_SCHEMAS):
            subclass.model_rebuild()
        _build_schemas(subclass)


if __name__ == "__main__":
    with contextlib.closing(Pipe.to_parent([ForkWorker])) as pipe:
        ForkServer(pipe).serve()
    for child in multiprocessing.active_children():
        child.join()
    os._exit(0)  # tearing LLVM down is slow
