"""Watching the queue's real processes."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from agpt_core.runs.queue.processes import check_queue
from tests.support import AGPT, until

ENDLESS = {"train.steps": 10**8}
_BRAKED = """
import os, time
from agpt_core.plugins import schedule

@schedule("braked")
def braked(progress):
    if os.path.exists({brake!r}):
        time.sleep(0.05)
    return 1 - progress
"""


class Brake:
    """Holds runs to 20 steps a second, so that none ends before a slow test has seen it."""

    def __init__(self, folder):
        self._file, plugin = folder / "brake", folder / "braked.py"
        self.settings = {"train.schedule": "braked", "train.steps": 2000}
        self.plugins = [str(plugin)]
        self.preset = folder / "braked.toml"
        self._file.touch()
        self.preset.write_text("plugins = ['braked.py']", encoding="utf-8")
        plugin.write_text(_BRAKED.format(brake=str(self._file)), encoding="utf-8")

    def release(self):
        self._file.unlink()


def ours(home, module=""):
    """The live processes that serve a store."""
    wanted = f"agpt_core.runs.queue.{module}" if module else "agpt_core.runs."
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            runs_module = wanted in " ".join(process.cmdline())
            if runs_module and process.environ().get("AGPT_HOME") == str(home):
                found.append(process)
    return found


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def start_in_terminal(*arguments, **options):
    """`agpt` in a session of its own. `nohup` or `&` may have left pytest ignoring signals."""

    def reset_signals():
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)

    command = [*AGPT, *map(str, arguments)]
    return subprocess.Popen(command, start_new_session=True, preexec_fn=reset_signals, **options)


def state_of(store, run):
    check_queue(store)
    return store.run(run.id).state


def training(store, run, steps=20):
    """Waits until the run has trained that far, and returns it."""

    def has_got_there():
        now = store.run(run.id)
        assert now.is_active, now.error
        return now.state == "running" and (now.metrics.steps or 0) >= steps and now

    return until(has_got_there)


@contextmanager
def small_disk(folder):
    """A disk of 8 MB, mounted at `folder`."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small tmpfs")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
