"""The TUI launches through `agpt` itself, so that a run is the same from either."""

import json
import tempfile
from collections.abc import Collection
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.runs.queue.processes import start_module

_ERROR_LINES = 12


def whole_number(name: str, typed: str, maximum: int = 10**9) -> int | None:
    """None if nothing was typed."""
    if typed and not (typed.isdecimal() and 1 <= float(typed) <= maximum):
        hint = f"Give a whole number from 1 to {maximum:,}."
        raise InputError(f"{name} = {typed} is impossible.", hint)
    return int(typed) if typed else None


def split_parts(typed: str) -> list[str]:
    return [part.strip() for part in typed.split(";") if part.strip()]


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
