"""Background threads, for a widget's slow work.

Textual's own thread workers are waited for on exit, so a long one would hold a quit up.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from textual.message_pump import MessagePump


class _Job(NamedTuple):
    task: Callable[[], Any]
    then: Callable[[Any], object]


class Background:
    """Runs one job at a time. A new job replaces any that is still waiting."""

    busy: ClassVar[set["Background"]] = set()

    def __init__(self, owner: MessagePump, on_error: Callable[[Exception], object]) -> None:
        self.owner = owner
        self.on_error = on_error
        self._waiting: _Job | None = None
        self._lock = threading.Lock()

    def run(self, task: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """`then` gets the task's result, on the event loop."""
        with self._lock:
            self._waiting = _Job(task, then)
            if self not in self.busy:
                self.busy.add(self)
                threading.Thread(target=self._work, daemon=True).start()

    def _take(self) -> _Job | None:
        with self._lock:
            job = self._waiting
            self._waiting = None
            if not job:
                self.busy.remove(self)
            return job

    def _work(self) -> None:
        while job := self._take():
            try:
                self._deliver(job.then, job.task())
            except Exception as error:  # noqa: BLE001 (shown to the user; the app must not crash)
                self._deliver(self.on_error, error)

    def _deliver(self, receiver: Callable[[Any], object], result: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self.owner.call_later(receiver, result)
