"""The TUI's client of the numerics process, which keeps a kernel's crash out of the app."""

import contextlib
import itertools
import subprocess
import threading
from dataclasses import dataclass, replace
from pathlib import Path

from textual.message import Message
from textual.message_pump import MessagePump

from agpt_core.base.paths import home_dir
from agpt_core.base.pipes import Pipe, ProtocolError
from agpt_core.interactive.messages import Answer, Failure, NumericsRequest
from agpt_core.runs.queue.processes import start_module


@dataclass
class Reply(Message, bubble=False):
    request: NumericsRequest
    answer: Answer


def _log_path() -> Path:
    return home_dir() / "numerics.log"


class Numerics:
    """Starts the process on first use. Only the latest request of each type is answered."""

    def __init__(self, listener: MessagePump) -> None:
        self.listener = listener
        self.child: subprocess.Popen[bytes] | None = None
        self.latest: dict[type[NumericsRequest], NumericsRequest] = {}
        self._pipe: Pipe[Answer] | None = None
        self._ids = itertools.count(1)

    def ask(self, request: NumericsRequest) -> None:
        request = replace(request, request_id=next(self._ids))
        self.latest[type(request)] = request
        try:
            is_alive = self.child and self.child.poll() is None
            pipe = self._pipe if self._pipe and is_alive else self._start()
            pipe.send(request)
        except OSError as error:
            failure = Failure(f"Cannot reach the numerics process: {error}.")
            self.listener.post_message(Reply(request, failure))

    def _start(self) -> Pipe[Answer]:
        with _log_path().open("ab") as log:
            self.child = start_module(
                "agpt_core.interactive.server",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self._pipe = Pipe.to_child(self.child, Answer.__subclasses__())
        threading.Thread(target=self._listen, args=[self.child, self._pipe], daemon=True).start()
        return self._pipe

    def _listen(self, child: "subprocess.Popen[bytes]", pipe: Pipe[Answer]) -> None:
        cause = f"Try again, or read {_log_path()}."
        # Leaving the block closes the pipes, which fails if a request is still buffered.
        with contextlib.suppress(BrokenPipeError), child:
            try:
                for answer in pipe:
                    for request in list(self.latest.values()):
                        if request.request_id == answer.request_id:
                            self.listener.post_message(Reply(request, answer))
            except ProtocolError as error:
                cause = f"If agpt was upgraded, restart it. {error}"
        if child is self.child:
            failure = Failure(f"The numerics process ended. {cause}")
            for request in list(self.latest.values()):
                self.listener.post_message(Reply(request, failure))

    def close(self) -> None:
        child = self.child
        self.child = None
        self.latest = {}
        if child:
            child.kill()
