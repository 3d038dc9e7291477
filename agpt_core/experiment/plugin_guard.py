"""Refusing what a plugin reaches at run time and its run does not keep.

Parsing misses a module whose name or folder is computed, and a file in the current folder. Either
would be read as it is today. This guards against mistakes, and is no sandbox.
"""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agpt_core.base.errors import KEEP_A_FILE, KEEP_A_MODULE, USER_PATHS, InputError
from agpt_core.experiment.plugin_files import is_local_source

_IMPORTER = "agpt_core.experiment.plugins"
_OPEN_THEIR_OWN_FILES = {"agpt_core", "importlib", "linecache", "pdb"}


def refuse_if_local(file: object) -> None:
    """Raise InputError if a module's file is the user's source, and not an installed copy."""
    if isinstance(file, str) and is_local_source(file):
        raise InputError(
            f"It loads {file}, which is not in the run's code snapshot.", KEEP_A_MODULE
        )


@functools.cache
def guard_plugins() -> None:
    """Watch the files that plugins run or open, for the rest of this process."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "exec":  # an import, runpy or spec_from_file_location
        file = getattr(arguments[0], "co_filename", "<")
        if file.startswith("<") or "agpt_plugin_" in file:
            return
        for module in _callers():  # an installed package may run the code that it generates
            if module is None:
                refuse_if_local(file)
            elif module != _IMPORTER and module.partition(".")[0] not in sys.stdlib_module_names:
                return
    elif event == "open" and "r" in (arguments[1] or "") and isinstance(arguments[0], str | Path):
        path = Path(arguments[0])
        if path.is_absolute() or not path.is_file():
            return
        for module in _callers():
            if module is None:
                said = (
                    f"It reads {path} from the current folder, which is not in the run's code "
                    "snapshot."
                )
                raise InputError(said, KEEP_A_FILE)
            if module.partition(".")[0] in _OPEN_THEIR_OWN_FILES:
                return


def _callers() -> Iterator[str | None]:
    """The modules on the stack, from the audited call out to a plugin's file, which is None."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_filename not in USER_PATHS:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back
    if frame:
        yield None
