"""Text fields and dropdowns, as every screen has them."""

from collections.abc import Iterable
from typing import Any

from rich.text import Text
from textual import events
from textual.widgets import Input, Select

# Persian, the Indic scripts and emoji need these, but Python does not count them as printable.
_JOINERS = ("\u200c", "\u200d")


class Field(Input):
    def __init__(self, value: str = "", **options: Any) -> None:
        super().__init__(value, compact=True, **options)

    def on_key(self, event: events.Key) -> None:
        if event.character in _JOINERS:
            self.replace(event.character, *self.selection)
            event.stop()


class Choice(Select[str]):
    def __init__(self, options: Iterable[tuple[Text | str, str]] = (), **others: Any) -> None:
        super().__init__(options, compact=True, **others)

    @property
    def picked(self) -> str | None:
        return self.value if isinstance(self.value, str) else None

    def offer(self, options: dict[str, Text], picked: str | None) -> None:
        """Replace the options, without posting `Select.Changed`."""
        with self.prevent(Select.Changed):
            self.set_options((words, value) for value, words in options.items())
            self.value = picked if picked in options else Select.NULL
