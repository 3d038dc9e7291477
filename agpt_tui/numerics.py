"""The TUI's end of the line to the numerics process, which a kernel's crash cannot cross."""

import contextlib
import json
import subprocess
import threading
from dataclasses import dataclass
from typing import Any

from textual.message import Message
from textual.message_pump import MessagePump

from agpt_core.base.paths import home_dir
from agpt_core.runs.processes import start_module


@dataclass
class Answer(Message, bubble=False):
    kind: str
    reply: dict[str, Any]


class Numerics:
    """Starts its process when first asked. Only the latest request of each kind is answered."""

    def __init__(self, listener: MessagePump) -> None:
        self.listener = listener
        self.child: subprocess.Popen[bytes] | None = None
        self.latest: dict[str, int] = {}

    def ask(self, kind: str, **arguments: Any) -> None:
        self.latest[kind] = self.latest.get(kind, 0) + 1
        request = {"kind": kind, "number": self.latest[kind], "arguments": arguments}
        try:
            child = self.child if self.child and self.child.poll() is None else self._start()
            assert child.stdin
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
        except OSError as error:
            self.listener.post_message(
                Answer(kind, {"error": f"The numerics process is out of reach: {error}."})
            )

    def _start(self) -> "subprocess.Popen[bytes]":
        with (home_dir() / "numerics.log").open("ab") as log:
            pipes: dict[str, Any] = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": log,
            }
            self.child = start_module("agpt_core.runs.numerics", **pipes)
        threading.Thread(target=self._listen, args=[self.child], daemon=True).start()
        return self.child

    def _listen(self, child: "subprocess.Popen[bytes]") -> None:
        # Leaving the block closes the pipes, which fails if a request is stuck in one.
        with contextlib.suppress(BrokenPipeError), child:
            for line in child.stdout or ():
                reply = json.loads(line)
                if self.latest.get(reply["kind"]) == reply["number"]:
                    self.listener.post_message(Answer(reply["kind"], reply))
        error = f"The numerics process ended. Try again, or read {home_dir() / 'numerics.log'}."
        for kind in list(self.latest) if child is self.child else ():
            self.listener.post_message(Answer(kind, {"error": error}))

    def close(self) -> None:
        child, self.child, self.latest = self.child, None, {}
        if child:
            child.kill()
