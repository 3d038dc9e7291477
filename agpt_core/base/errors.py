"""One family of errors that people read: what went wrong, and what to do about it."""

import difflib
import unicodedata
from collections.abc import Iterable


class AgptError(Exception):
    """A failure that the front ends show as a message, with no traceback."""

    title = "Error"

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}".strip()


class InputError(AgptError):
    """The user gave something that cannot work. Commands exit with status 2."""

    title = "Bad input"


class RunError(AgptError):
    """Sound input that failed on the way, such as a loss that turned non-finite."""

    title = "Run failed"


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint that names the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(unicodedata.normalize("NFKC", word).lower(), choices, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
