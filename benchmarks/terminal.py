"""The TUI in a real terminal of 200×50."""

import fcntl
import os
import pty
import select
import statistics
import struct
import subprocess
import termios
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

from benchmarks.timing import AGPT, shown

DOWN = "\x1b[B"
UP = "\x1b[A"
END = "\x1b[F"


@dataclass(frozen=True)
class Terminal:
    descriptor: int
    app: psutil.Popen

    def press(self, keys: str) -> None:
        os.write(self.descriptor, keys.encode())

    def _read(self, seconds: float) -> Iterator[bytes]:
        deadline = time.perf_counter() + seconds
        while time.perf_counter() < deadline:
            if select.select([self.descriptor], [], [], 0.05)[0]:
                yield os.read(self.descriptor, 1 << 16)

    def idle(self, seconds: float) -> None:
        for _ in self._read(seconds):
            pass

    def seconds_until(self, words: str) -> float:
        began = time.perf_counter()
        seen = b""
        for output in self._read(40):
            seen += output
            if words.encode() in seen:
                return time.perf_counter() - began
        raise TimeoutError(f"The TUI never showed {words!r}.")

    def seconds_until_still(self) -> float:
        """Until the last output before the app and its children go idle."""
        began = drawn = time.perf_counter()
        while True:
            used = self._cpu_seconds()
            for _ in self._read(0.3):
                drawn = time.perf_counter()
            if self._cpu_seconds() - used < 0.035:
                return drawn - began

    def _cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:4]) for each in (self.app, *self.app.children()))

    def key_delays(self, keys_and_answers: Iterable[tuple[str, str]]) -> str:
        delays = []
        for key, answer in keys_and_answers:
            self.idle(0.3)
            self.press(key)
            delays.append(self.seconds_until(answer))
        return f"{shown(statistics.median(delays))}, at worst {shown(max(delays))}"


@contextmanager
def opened_tui(variables: Mapping[str, str] | None = None) -> Iterator[Terminal]:
    descriptor, far_end = pty.openpty()
    fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
    size = {"TERM": "xterm-256color", "COLUMNS": "200", "LINES": "50", **(variables or {})}
    app = psutil.Popen(
        AGPT, stdin=far_end, stdout=far_end, stderr=subprocess.STDOUT, env=os.environ | size
    )
    try:
        yield Terminal(descriptor, app)
    finally:
        app.kill()
        app.wait()
        os.close(descriptor)
        os.close(far_end)
