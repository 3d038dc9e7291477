"""User-facing errors: what went wrong, and what to do about it."""

import difflib
import traceback
import unicodedata
from collections.abc import Iterable
from pathlib import PurePath


class AgptError(Exception):
    """A failure that the CLI and the TUI show as a message, without a traceback.

    Args:
        message: What went wrong, as a sentence.
        hint: What the user can do about it.

    Example:
        raise AgptError("The table has no rows.", "Check corpus.field.")
    """

    title = "Error"

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()


class InputError(AgptError):
    """Invalid input from the user. Commands exit with status 2."""

    title = "Bad input"


class RunError(AgptError):
    """A run with valid input failed, for example on a non-finite loss."""

    title = "Run failed"


class AgptWarning(UserWarning):
    """Something that the user asked for, but may not have meant. Commands print it as a note."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint with the closest known word, or else a list of all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(unicodedata.normalize("NFKC", word).lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."


USER_PATHS: dict[str, str] = {}
"""For the working copy of each plugin file in this process, the path that its author knows."""
KEEP_A_FILE = (
    "A run's code snapshot includes a file that the code names, as in Path(__file__).parent / "
    '"words.txt".'
)
KEEP_A_MODULE = (
    "A run's code snapshot includes a module of yours that an import statement names, if it is "
    "beside the plugin or on PYTHONPATH."
)


def with_user_paths(text: str) -> str:
    for copy in sorted(USER_PATHS, key=len, reverse=True):
        text = text.replace(copy, USER_PATHS[copy])
    return text


def user_line(error: BaseException | None, module: str | None = None) -> str | None:
    """`FILE, line N` for the last line of a plugin, or of `module`, that an error came through."""
    if error is None:
        return None
    lines = [
        (frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename in USER_PATHS or frame.f_globals.get("__name__", "") == module
    ]
    if isinstance(error, SyntaxError) and error.filename in USER_PATHS:
        lines.append((error.filename, error.lineno or 1))
    if not lines:
        return user_line(error.__cause__, module)
    file, number = lines[-1]
    return f"{USER_PATHS.get(file, file)}, line {number}"


def explained(error: BaseException, place: str) -> AgptError:
    """An error in a user's code, as a message that leads with its `place`."""
    if isinstance(error, AgptError):
        kind = InputError if isinstance(error, InputError) else RunError
        return kind(f"{place}: {error.message.removeprefix(f'{place}: ')}", error.hint)
    hint = "Fix the error above."
    if isinstance(error, FileNotFoundError) and (file := str(error.filename or "")):
        hint = KEEP_A_FILE if "agpt_plugin_" in file or not PurePath(file).is_absolute() else hint
    elif isinstance(error, ModuleNotFoundError):
        hint = f"Install it, if it is a package. {KEEP_A_MODULE}"
    said = error.msg if isinstance(error, SyntaxError) else str(error)
    cause = with_user_paths(f"{type(error).__name__}: {said}").rstrip(". :")
    return RunError(f"{place}: {cause}.", hint)
