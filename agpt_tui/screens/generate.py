"""The Generate screen: samples from two finished runs, side by side."""

from collections.abc import Iterable
from itertools import pairwise
from typing import ClassVar

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Button, Input, Label, Static

from agpt_core.interactive.messages import Copied, Failure, Generated, GenerateRequest
from agpt_core.lens.findings import Copy
from agpt_core.text.files import composed
from agpt_tui.charts.palette import colour
from agpt_tui.charts.shading import display_character
from agpt_tui.numerics import Numerics, Reply
from agpt_tui.screens.base import LabScreen
from agpt_tui.text import literal
from agpt_tui.widgets.fields import Field, ModelPicker, runs_with_models

_CONTEXT_CHARACTERS = 30
_LONGEST_SHOWN = 60


class Pane(Vertical):
    def __init__(self, id: str) -> None:
        super().__init__(id=id, classes="panel")
        self.numerics = Numerics(self)
        self.picker = ModelPicker("pick a run")
        self.output = Static(classes="output")
        self.source = Static(classes="source")
        self.prompt = ""
        self.text = ""
        """The prompt, and its continuation so far."""
        self.copies: list[Copy] = []
        self.selected = 0

    def compose(self) -> ComposeResult:
        yield self.picker
        yield VerticalScroll(self.output, can_focus=False)
        yield self.source

    def on_unmount(self) -> None:
        self.numerics.close()

    def generate(self, prompt: str, tokens: int, temperature: float, seed: int) -> None:
        if run := self.picker.picked:
            self.border_subtitle = "loading…"
            self.numerics.ask(GenerateRequest(run, prompt, tokens, temperature, seed))

    def on_reply(self, reply: Reply) -> None:
        assert isinstance(reply.request, GenerateRequest)
        match reply.answer:
            case Failure(message):
                self.border_subtitle = ""
                self.copies = []
                self.source.display = False
                self.output.update(literal(message, "red"))
            case Generated(text, is_complete):
                self.border_subtitle = "looking for copies…" if is_complete else "generating…"
                self.prompt = reply.request.prompt
                self.text = self.prompt + text
                self.copies = []
                self._draw()
                self.query_one(VerticalScroll).scroll_end(animate=False)
            case Copied(None):
                self.border_subtitle = "its training text is unavailable"
            case Copied(list() as copies):
                self._take_copies([copy for copy in copies if copy.stop > len(self.prompt)])

    def _take_copies(self, copies: list[Copy]) -> None:
        self.copies = copies
        lengths = [copy.stop - max(copy.start, len(self.prompt)) for copy in copies]
        self.selected = lengths.index(max(lengths)) if copies else 0
        share = sum(lengths) / max(1, len(self.text) - len(self.prompt))
        self.border_subtitle = f"{share:.0%} copied from training"
        self.step_through_copies(0)

    def step_through_copies(self, step: int) -> None:
        if self.copies:
            self.selected = (self.selected + step) % len(self.copies)
            self._draw()
            above = literal(self.text[: self.copies[self.selected].start])
            line = len(above.wrap(self.app.console, max(1, self.output.size.width)))
            self.call_after_refresh(
                self.query_one(VerticalScroll).scroll_to, y=line - 3, animate=False
            )

    def _draw(self) -> None:
        ends = [end for copy in self.copies for end in (copy.start, copy.stop)]
        cuts = sorted({0, len(self.prompt), len(self.text), *ends})
        parts = [literal(self.text[a:b], self._style_at(a)) for a, b in pairwise(cuts)]
        self.output.update(Text.assemble(*parts))
        self.source.display = bool(self.copies)
        if self.copies:
            self.source.update(self._source_of(self.copies[self.selected]))

    def _style_at(self, place: int) -> str:
        """Neighbouring copies differ in colour, so that the boundary shows."""
        styles = ["bold"] if place < len(self.prompt) else []
        for number, copy in enumerate(self.copies):
            if copy.start <= place < copy.stop:
                styles.append(colour(number % 2, self.app.current_theme.dark))
                styles.append("reverse" if number == self.selected else "underline")
        return " ".join(styles)

    def _source_of(self, copy: Copy) -> Text:
        source = copy.source
        found = source.found
        if len(found) > _LONGEST_SHOWN:
            found = f"{found[: _LONGEST_SHOWN // 2]}…{found[-_LONGEST_SHOWN // 2 :]}"
        heading = (
            f"Copy {self.selected + 1} of {len(self.copies)}, from character {source.place:,}:"
        )
        before = f"…{source.before[-_CONTEXT_CHARACTERS:]}"
        after = f"{source.after[:_CONTEXT_CHARACTERS]}…"
        parts = [(before, "dim"), (found, "underline"), (after, "dim")]
        in_place = [("".join(map(display_character, text)), style) for text, style in parts]
        return Text.assemble((heading, "bold"), "\n", *in_place)


_MAX_TOKENS = 20_000
_READY = "Press g to generate, or p to write a prompt."
_NO_MODELS = "No run has finished training. Press 1 to launch a preset."


class GenerateScreen(LabScreen):
    TAB = "generate"
    AUTO_FOCUS = ""
    HELP = (
        "Each side continues the same prompt with one finished run. Both use the same seed, so "
        "they differ only where the models do. Underlined spans, of about five words or more, "
        "also occur in the training text, and the foot of each side shows where. Type \\n for a "
        "newline. Esc leaves a field, so that the number keys switch screens again."
    )
    TERMS = ("temperature", "seed", "token")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("g", "generate", "generate", tooltip="Continue the prompt"),
        Binding("p", "prompt", "prompt", tooltip="Edit the prompt"),
        Binding("n", "reseed", "next seed", tooltip="Generate with the next seed"),
        Binding("c", "copies(1)", "next copy", tooltip="Show where the next copy comes from"),
        Binding("C", "copies(-1)", show=False, tooltip="Show the copy before"),
        Binding("escape", "leave_field", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.panes = Pane("first"), Pane("second")

    def compose_body(self) -> Iterable[Widget]:
        with Horizontal(classes="controls"):
            yield Label("prompt")
            yield Field(placeholder="press p, type, and press Enter", id="prompt")
        with Horizontal(classes="controls"):
            for name, value in (("temperature", "0.8"), ("seed", "42"), ("tokens", "600")):
                yield Label(name)
                yield Field(value, type="number", id=name, classes="short")
            yield Button("Generate", "primary", compact=True, action="screen.generate")
        yield Horizontal(*self.panes)

    def show_snapshot(self) -> None:
        runs = runs_with_models(self.app.snapshot, self.app.experiment)
        ids = [run.id for run in runs]
        siblings = [run.id for run in runs if run.experiment == runs[0].experiment]
        for pane, default in zip(self.panes, [*siblings, None, None], strict=False):
            pane.picker.show(runs, pane.picker.picked if pane.picker.picked in ids else default)
            if not pane.numerics.latest:
                pane.output.update(Text(_READY if runs else _NO_MODELS, "dim"))

    def _typed(self, name: str) -> str:
        return self.query_one(f"#{name}", Input).value

    @on(Input.Submitted)
    def action_generate(self) -> None:
        try:
            temperature = float(self._typed("temperature"))
            seed = int(self._typed("seed"))
            tokens = int(self._typed("tokens"))
        except ValueError:
            self.app.tell("Temperature, seed and tokens must be numbers.", error=True)
            return
        if seed < 0 or not 1 <= tokens <= _MAX_TOKENS:
            limits = f"The seed must be 0 or more, and tokens from 1 to {_MAX_TOKENS:,}."
            self.app.tell(limits, error=True)
            return
        self.action_leave_field()
        prompt = composed(self._typed("prompt").replace("\\n", "\n"))
        for pane in self.panes:
            pane.generate(prompt, temperature=temperature, seed=seed, tokens=tokens)

    def action_copies(self, step: int) -> None:
        for pane in self.panes:
            pane.step_through_copies(step)

    def action_prompt(self) -> None:
        self.query_one("#prompt").focus()

    def action_reseed(self) -> None:
        field = self.query_one("#seed", Input)
        field.value = str(int(field.value) + 1 if field.value.isdecimal() else 0)
        self.action_generate()

    def action_leave_field(self) -> None:
        self.set_focus(None)
