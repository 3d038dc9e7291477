"""The `agpt` command. Commands import what they need as they run, so that `--help` is quick."""

import gc
import io
import os
import sqlite3
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from agpt_core.base import VERSION
from agpt_core.base.errors import AgptError, AgptWarning, InputError, explained, user_line
from agpt_core.base.printable import printable
from agpt_tui.cli import (
    exchange,
    experiments,
    housekeeping,
    lens,
    loop,
    results,
    stages,
    tools,
)

_PYTHONS_FORMAT = warnings.formatwarning
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # reading a store allocates many, and frees few

app = typer.Typer(
    help="Train and compare small language models. With no command, open the terminal UI.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "presets": experiments.presets,
    "run": experiments.run,
    "try": loop.try_,
    "history": loop.history,
    "confirm": loop.confirm,
    "tune": experiments.tune,
    "extend": experiments.extend,
    "inspect": tools.inspect,
    "build": stages.build,
    "sample": stages.sample,
    "train": stages.train,
    "eval": stages.evaluate,
    "generate": tools.generate,
    "lens": lens.lens,
    "runs": results.runs,
    "show": results.show,
    "compare": results.compare,
    "diff": results.diff,
    "checkout": exchange.checkout,
    "note": results.note,
    "export": exchange.export,
    "import": exchange.import_,
    "stop": housekeeping.stop,
    "resume": experiments.resume,
    "rm": housekeeping.remove,
    "data": housekeeping.data,
    "cache": housekeeping.cache,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)
app.add_typer(tools.bench, name="bench")


@app.callback(invoke_without_command=True)
def _open_tui(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"agpt {VERSION}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        if not sys.stderr.isatty():  # which Textual draws on
            raise InputError(
                "The TUI needs a terminal, and stderr is not one.",
                "`agpt --help` lists the commands.",
            )
        os.environ.setdefault("TEXTUAL_FPS", "120")  # input latency is up to one frame
        from agpt_tui.app import run_app

        run_app()


def _format_warning(message: Warning | str, *details: Any, **more: Any) -> str:
    if isinstance(message, AgptWarning):
        return f"Note: {printable(str(message))}\n"
    return _PYTHONS_FORMAT(message, *details, **more)


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":  # such a locale cannot encode other file names
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and slow the start
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # it was closed, as by `>&-`
            setattr(sys, name, Path(os.devnull).open(mode, encoding="utf-8"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    warnings.formatwarning = _format_warning  # type: ignore[assignment]
    try:
        app()
    except Exception as error:
        place = user_line(error)
        if not (place or isinstance(error, AgptError | OSError | sqlite3.Error)):
            raise
        from agpt_tui.cli.output import print_error

        print_error(explained(error, place) if place else error)
        sys.exit(2 if isinstance(error, InputError) else 1)
