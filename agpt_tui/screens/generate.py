"""The Generate screen: samples from two models, side by side."""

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
from agpt_tui.screens.model_picker import ModelPicker, selected_pair
from agpt_tui.text import literal
from agpt_tui.widgets.fields import Field

_CONTEXT_CHARACTERS = 30
_LONGEST_SHOWN = 60


class Pane(Vertical):
    def __init__(self, id: str) -> None:
        super().__init__(id=id, classes="panel")
        self.numerics = Numerics(self)
        self.picker = ModelPicker("pick a model")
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

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.step_through_copies(0))

    def on_unmount(self) -> None:
        self.numerics.close()

    def generate(self, prompt: str, tokens: int, temperature: float, seed: int) -> None:
        if model := self.picker.model:
            self.clear("")
            self.border_subtitle = "loading…"
            self.numerics.ask(GenerateRequest(model, prompt, tokens, temperature, seed))

    def clear(self, hint: str) -> None:
        """One model's text must not stand under another's name."""
        self.numerics.latest.clear()
        self.copies = []
        self.border_subtitle = ""
        self.source.display = False
        self.output.update(Text(hint, "dim"))

    def on_reply(self, reply: Reply) -> None:
        assert isinstance(reply.request, GenerateRequest)
        if reply.request.run != self.picker.model:
            return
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
                scroll = self.query_one(VerticalScroll)
                (scroll.scroll_home if is_complete else scroll.scroll_end)(animate=False)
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
_NO_MODELS = "Press {} to pick a model: a finished run, a checkpoint, or a pretrained hf:NAME."
_PICKING_KEYS = "r", "Shift-R"


class GenerateScreen(LabScreen):
    TAB = "generate"
    AUTO_FOCUS = ""
    HELP = (
        "Each side continues the same prompt with one model: at first the selected run, and its "
        "baseline. r and R pick others, such as a checkpoint or hf:NAME. Both use one seed, so "
        "they differ only where the models do. Underlined spans, of about five words or more, "
        "also occur in the training text, and the foot of each side shows where. Type \\n for a "
        "newline. Esc leaves a field, so that the number keys switch screens again."
    )
    TERMS = ("temperature", "seed", "token", "<|endoftext|>")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("g", "generate", "generate", tooltip="Continue the prompt"),
        Binding("p", "prompt", "prompt", tooltip="Edit the prompt"),
        Binding("n", "reseed", "next seed", tooltip="Generate with the next seed"),
        Binding("r", "pick(0)", "model", tooltip="Pick the left model: a run, a file or hf:NAME"),
        Binding("escape", "leave", "back", tooltip="Leave the field, or go back"),
        Binding("R", "pick(1)", show=False, tooltip="Pick the right model"),
        Binding("c", "copies(1)", "next copy", tooltip="Show where the next copy comes from"),
        Binding("C", "copies(-1)", show=False, tooltip="Show the copy before"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.panes = Pane("first"), Pane("second")
        self.followed: str | None = None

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
        is_new = self.app.selection != self.followed
        self.followed = self.app.selection
        models = [pane.picker.model for pane in self.panes]
        if is_new or not any(models):
            first, baseline = selected_pair(self.app)
            models = [first, baseline or self._rival_of(first)]
        for pane, model, key in zip(self.panes, models, _PICKING_KEYS, strict=True):
            before = pane.picker.model
            pane.picker.show(model)
            if pane.picker.model != before or not pane.numerics.latest:
                pane.clear(_READY if pane.picker.model else _NO_MODELS.format(key))
        if is_new and self.app.selected_run and models[0] == self.followed:
            self.action_generate()

    def _rival_of(self, run_id: str | None) -> str | None:
        """Another of its experiment's runs: of another row and the same seed, if there is one."""
        snapshot = self.app.snapshot
        if not (run := snapshot.runs.get(run_id or "")):
            return None
        others = [o for o in snapshot.by_experiment[run.experiment] if o.has_score and o is not run]
        others.sort(key=lambda o: (bool(o.trial), o.row == run.row, o.seed != run.seed))
        return others[0].id if others else None

    @on(ModelPicker.Picked)
    def _model_picked(self, event: ModelPicker.Picked) -> None:
        side = [pane.picker for pane in self.panes].index(event.picker)
        if side == 0 and event.picker.model in self.app.snapshot.runs:
            self.app.select(event.picker.model)
        self.followed = self.app.selection
        self.panes[side].clear(_NO_MODELS.format(_PICKING_KEYS[side]))
        self.action_generate()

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
        self.set_focus(None)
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

    def action_pick(self, side: int) -> None:
        self.panes[side].picker.unfold()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "leave" or bool(self.focused) or self.app.can_go_back

    def action_leave(self) -> None:
        if self.focused:
            self.set_focus(None)
        else:
            self.app.action_go_back()
