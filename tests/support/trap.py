"""A plugin that kills its own worker at a named moment, such as `train write 3`.

The moment stands in the file `trap` of the store's folder: a stage, an event, and which of that
stage's events of the kind. `write` comes when a file is written but not yet renamed, `point` when a
curve gets one, and `end` when the stage's work is done.
"""

import os
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

from agpt_core.base.paths import home_dir
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.synthesis.methods import METHODS

# Only a run that uses a plugin loads it.
METHODS.register(replace(METHODS["wormhole-v2"], name="trapped"))


class Trap:
    def __init__(self, moment):
        self.moment = moment
        self.stage = "compile"
        self.counts = Counter()

    def note(self, event):
        name = f"{self.stage} {event}"
        self.counts[name] += 1
        if f"{name} {self.counts[name]}" == self.moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def before(self, function, event):
        def noted(*arguments, **options):
            self.note(event)
            return function(*arguments, **options)

        return noted

    def around(self, stage):
        @contextmanager
        def noted(workspace, name):
            with stage(workspace, name):
                self.stage = name
                yield
                self.note("end")

        return noted

    def set(self):
        os.fsync = self.before(os.fsync, "write")
        RunWorkspace.curve = self.before(RunWorkspace.curve, "point")
        RunWorkspace.stage = self.around(RunWorkspace.stage)
        self.note("end")


_is_worker = any(word.startswith("agpt_core.runs.queue.") for word in sys.orig_argv)
if _is_worker and (home_dir() / "trap").exists():
    Trap((home_dir() / "trap").read_text(encoding="utf-8")).set()
