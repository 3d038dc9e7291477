"""User-facing errors: what went wrong, and what to do about it."""

import difflib
import unicodedata
from collections.abc import Iterable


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


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint with the closest known word, or else a list of all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(unicodedata.normalize("NFKC", word).lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
