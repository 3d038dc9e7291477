"""Small modal screens."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rich.table import Table
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Input, Label, OptionList, Static
from textual.widgets.option_list import Option

from agpt_tui.glossary import TERMS
from agpt_tui.text import literal, one_line
from agpt_tui.widgets.fields import Field
from agpt_tui.widgets.hints import Hint


class Dialog(ModalScreen[Any]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "close")]

    def __init__(self, heading: str) -> None:
        super().__init__()
        self.heading = heading

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as frame:
            frame.border_title = one_line(self.heading)
            frame.border_subtitle = Hint("esc", "close", "screen.dismiss").content
            yield from self.compose_content()

    def compose_content(self) -> ComposeResult:
        raise NotImplementedError


class Notice(Dialog):
    def __init__(self, heading: str, message: str) -> None:
        super().__init__(heading)
        self.message = message

    def compose_content(self) -> ComposeResult:
        yield Static(literal(self.message), id="message")
        yield Horizontal(Button("OK", compact=True, action="screen.dismiss"), classes="buttons")


class Confirm(Notice):
    """Dismisses with True on yes. Enter alone says no."""

    BINDINGS: ClassVar[list[BindingType]] = [("y", "dismiss(True)", "yes"), ("n", "dismiss", "no")]

    def compose_content(self) -> ComposeResult:
        yield Static(literal(self.message), id="message")
        with Horizontal(classes="buttons"):
            yield Button("No (n)", compact=True, action="screen.dismiss")
            yield Button("Yes (y)", "error", id="yes", compact=True, action="screen.dismiss(True)")


class Ask(Notice):
    """Dismisses with the text that was entered."""

    def __init__(self, heading: str, message: str, value: str) -> None:
        super().__init__(heading, message)
        self.value = value

    def compose_content(self) -> ComposeResult:
        yield Static(literal(self.message), id="message")
        yield Field(self.value)
        yield Horizontal(Button("OK", "primary", compact=True), classes="buttons")

    @on(Input.Submitted)
    @on(Button.Pressed)
    def _enter(self) -> None:
        self.dismiss(self.query_one(Input).value.strip())


class AskSeveral(Dialog):
    """Dismisses with what was entered under each label. `in_turn`, Enter goes to the next field."""

    def __init__(
        self, heading: str, message: str, values: dict[str, str], *, in_turn: bool = False
    ) -> None:
        super().__init__(heading)
        self.message = message
        self.in_turn = in_turn
        self.fields = {label: Field(value, name=label) for label, value in values.items()}

    def compose_content(self) -> ComposeResult:
        yield Static(literal(self.message), id="message")
        for label, field in self.fields.items():
            yield Horizontal(Label(label), field, classes="field")
        yield Horizontal(Button("OK", "primary", compact=True), classes="buttons")

    @on(Input.Submitted)
    @on(Button.Pressed)
    def _enter(self) -> None:
        if self.in_turn and self.focused in list(self.fields.values())[:-1]:
            self.focus_next()
        else:
            self.dismiss({label: field.value.strip() for label, field in self.fields.items()})


class Help(Dialog):
    def __init__(
        self, text: str, terms: Sequence[str], commands: list[tuple[Any, Binding]]
    ) -> None:
        super().__init__("Help")
        self.text = text
        self.terms = terms
        self.commands = commands

    def compose_content(self) -> ComposeResult:
        keys = _grid()
        for _, binding in self.commands:
            keys.add_row(Text(f"[{self.app.get_key_display(binding)}]"), binding.tooltip)
        keys.add_row(Text("[tab]"), "Move between fields and panels")
        keys.add_row(Text("[^p]"), "Search all commands")
        terms = _grid()
        for term in self.terms:
            terms.add_row(term, TERMS[term])
        with VerticalScroll():
            yield Static(literal(self.text))
            yield Static(keys, classes="section")
            yield Static(terms, classes="section")


def _grid() -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    return grid


class TextView(Dialog):
    def __init__(self, heading: str, text: str | Text) -> None:
        super().__init__(heading)
        self.text = literal(text) if isinstance(text, str) else text

    def compose_content(self) -> ComposeResult:
        yield VerticalScroll(Static(self.text))


class LogView(Dialog):
    def __init__(self, heading: str, read: Callable[[], str]) -> None:
        super().__init__(heading)
        self.read = read
        self.shown = ""

    def compose_content(self) -> ComposeResult:
        yield VerticalScroll(Static(id="log"))

    def on_mount(self) -> None:
        self._reload()
        self.set_interval(1, self._reload)

    def _reload(self) -> None:
        text = "\n".join(self.read().splitlines()[-300:]) or "Nothing is logged yet."
        if text != self.shown:
            self.shown = text
            self.query_one("#log", Static).update(literal(text))
            self.query_one(VerticalScroll).scroll_end(animate=False)


class Pick(Dialog):
    """Dismisses with the name of the option that was picked."""

    def __init__(self, heading: str, options: dict[str, Text], current: str) -> None:
        super().__init__(heading)
        self.options = OptionList(*(Option(words, name) for name, words in options.items()))
        self.options.highlighted = list(options).index(current)

    def compose_content(self) -> ComposeResult:
        yield self.options

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option.id)
