"""The TUI launches through `agpt run`, so the command that it shows is the one that it runs."""

import json
import shlex
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_RUNS_PER_EXPERIMENT
from agpt_core.experiment.config import parse_value
from agpt_core.experiment.plan import Overrides, parse_seeds, parse_sweep
from agpt_core.experiment.presets import Preset, anchored
from agpt_core.experiment.settings import format_value
from agpt_core.runs.queue.processes import start_module

_DEFAULT_SEARCH = "train.lr=1e-3..1e-1:log"
_ERROR_LINES = 12


def whole_number(name: str, typed: str, maximum: int = 10**9) -> int | None:
    """None if nothing was typed."""
    if typed and not (typed.isdecimal() and 1 <= float(typed) <= maximum):
        hint = f"Give a whole number from 1 to {maximum:,}."
        raise InputError(f"{name} = {typed} is impossible.", hint)
    return int(typed) if typed else None


def split_parts(typed: str) -> list[str]:
    return [part.strip() for part in typed.split(";") if part.strip()]


@dataclass(frozen=True)
class LaunchOptions:
    """The arguments of `agpt run` or `agpt tune`, as typed in the form."""

    preset: str
    settings: dict[str, str] = field(default_factory=dict)
    arms: tuple[str, ...] = ()
    seeds: str = ""
    sweep: str = ""
    search: str = ""
    """The search space. If it is set, the command is `agpt tune`."""
    trials: str = ""
    name: str = ""
    jobs: str = ""
    scheduler: str = ""
    current_code: bool = False

    def search_space(self) -> list[str]:
        return split_parts(self.search)

    def as_search(self, preset: Preset) -> "LaunchOptions":
        """A search over the preset's space or sweep, or else the learning rate."""
        space = {key: values for key, values in preset.search.items() if "." in key}
        written = [
            f"{key}={values if isinstance(values, str) else ','.join(map(format_value, values))}"
            for key, values in (space or preset.sweep).items()
            if key not in self.settings
        ]
        arms = self.arms
        if not arms and len(preset.arms) > 1 and not preset.search.get("each_arm"):
            arms = (preset.baseline or next(iter(preset.arms)),)
        return replace(self, arms=arms, seeds="", search="; ".join(written) or _DEFAULT_SEARCH)

    def overrides(self) -> Overrides:
        whole_number("jobs", self.jobs, MAX_RUNS_PER_EXPERIMENT)
        settings = {key: parse_value(key, text) for key, text in self.settings.items()}
        return Overrides(
            anchored(settings, Path.cwd()),
            parse_sweep(split_parts(self.sweep), Path.cwd()),
            self.arms,
            parse_seeds(self.seeds) if self.seeds else (),
        )

    def arguments(self) -> list[str]:
        options = [("--arm", arm) for arm in self.arms]
        options.append(("--seeds", self.seeds))
        for key, text in self.settings.items():
            is_corpus = key == "corpus.source"
            options.append(("--corpus", text) if is_corpus else ("--set", f"{key}={text}"))
        options += [("--sweep", sweep) for sweep in split_parts(self.sweep)]
        options += [("--space", dimension) for dimension in self.search_space()]
        options += [("--trials", self.trials), ("--name", self.name)]
        options += [("--jobs", self.jobs), ("--scheduler", self.scheduler)]
        words = [word for option in options if option[1] for word in option]
        words += ["--current-code"] if self.current_code else []
        return ["tune" if self.search else "run", self.preset, *words]

    def command(self) -> str:
        return shlex.join(["agpt", *self.arguments()])


def run_command(arguments: list[str], answers: Collection[int] = (0,)) -> bytes:
    """Run `agpt` and return its stdout, if it has any with a status among `answers`.

    A subprocess keeps plugins and corpora out of the app. It writes to files, since a pipe would
    end it when the app quits.
    """
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        options: dict[str, Any] = {"stdout": out, "stderr": errors}
        status = start_module(
            "agpt_tui", *arguments, environment={"NO_COLOR": "1"}, **options
        ).wait()
        if status not in answers or (status and not out.tell()):
            errors.seek(0)
            lines = errors.read().decode(errors="replace").strip().splitlines()
            raise InputError("\n".join(lines[-_ERROR_LINES:]))
        out.seek(0)
        return out.read()


def run_detached(arguments: list[str]) -> str:
    """Queue runs without waiting, and return the experiment's id."""
    return json.loads(run_command([*arguments, "--detach", "--json"]))[0]["experiment"]
