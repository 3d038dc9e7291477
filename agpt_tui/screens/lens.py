"""The Lens screen: per-token losses, and where two models differ."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import ClassVar

from rich.text import Text
from textual import on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Input, Label, Static

from agpt_core.interactive import messages
from agpt_core.interactive.messages import CloseUpRequest, LensRequest
from agpt_core.lens.findings import (
    CloseUp,
    Extremes,
    Losses,
    breakdown_table,
    passage_words,
    summary,
)
from agpt_tui.charts.shading import Scale
from agpt_tui.glossary import meaning_of
from agpt_tui.numerics import Reply
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.screens.model_picker import ModelPicker, selected_pair
from agpt_tui.styles import bar
from agpt_tui.text import literal, names_apart, one_line
from agpt_tui.widgets.fields import Field
from agpt_tui.widgets.hints import set_title
from agpt_tui.widgets.lens import LensText, close_up_lines, visible_token
from agpt_tui.widgets.tables import ResultsTable

_NO_MODELS = "The lens shades a text by a model's loss on each token. Press r to pick one."
_NAME_WIDTH = 18


class LensScreen(LabScreen):
    TAB = "lens"
    AUTO_FOCUS = "#lens-text"
    HELP = (
        "Each token of the scored text is shaded by its loss or, with two runs, by the gap between "
        "their losses. The arrow keys move the cursor. Below are each model's likeliest tokens at "
        "that place, with the true one underlined, and what the training text has after the "
        "longest context that it shares. It opens on the selected run, against its baseline. r "
        "and R pick other models, such as a checkpoint or hf:NAME. The text field takes any file."
    )
    TERMS = ("token", "loss", "nats", "gap", "match", "share", "adds", "never seen")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "g", "jump('gains', 1)", "gains", tooltip="Go to the next passage that it gains on"
        ),
        Binding("G", "jump('gains', -1)", show=False, tooltip="Go to the one before"),
        Binding("l", "jump('losses', 1)", "losses", tooltip="Go to the next that it loses on"),
        Binding("L", "jump('losses', -1)", show=False, tooltip="Go to the loss before"),
        Binding("v", "table", "table", tooltip="Show or hide where the gap lies"),
        Binding("m", "next_shading", "shading", tooltip="Shade by the gap, or by either loss"),
        Binding("s", "swap", "swap", tooltip="Swap the two runs"),
        Binding("o", "text", "text", tooltip="Look at another text"),
        Binding("r", "pick('first')", "model", tooltip="Pick the model: a run, a file or hf:NAME"),
        Binding("R", "pick('other')", show=False, tooltip="Pick the model to set against it"),
        Binding("escape", "leave", show=False, tooltip="Return to the text, or go back"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.numerics = self.app.lens_numerics
        self.numerics.listener = self
        self.first = ModelPicker("pick a model", "first")
        self.other = ModelPicker("no other", "other")
        self.source = Field(placeholder="its scored text", id="source")
        self.finding = Static(id="finding")
        self.text = LensText()
        self.table = ResultsTable("breakdown")
        self.notes = Static(id="lens-notes")
        self.close_up = Static(id="close-up")
        self.request: LensRequest | None = None
        self.followed: str | None = None
        self.names: list[str] = []
        self.losses: Losses | None = None
        self.extremes: Extremes | None = None
        self.token_detail: CloseUp | None = None
        self.ranks: dict[str, int] = {}
        """The rank of the last passage visited, among the gains and among the losses."""
        self.shading = 0

    def compose_body(self) -> Iterable[Widget]:
        yield Horizontal(
            self.first, Label("against"), self.other, Label("on"), self.source, classes="controls"
        )
        yield self.finding
        with Horizontal():
            yield titled(self.text, "Text")
            with titled(Vertical(id="shares"), "Where the loss lies"):
                yield self.table
                yield VerticalScroll(self.notes, can_focus=False)
        yield titled(self.close_up, "Token")

    def show_snapshot(self) -> None:
        pair: tuple[str | None, str | None] | None = self.app.take_lens_pair()
        if not pair and (self.app.selection != self.followed or not self.first.model):
            pair = selected_pair(self.app)
        self.followed = self.app.selection
        first, other = pair or (self.first.model, self.other.model)
        self.first.show(first)
        self.other.show(other)
        self._open(self.request.text if self.request else None)
        self._shade()

    @on(ModelPicker.Picked)
    def _model_picked(self) -> None:
        if self.first.model in self.app.snapshot.runs:
            self.app.select(self.first.model)
        self.followed = self.app.selection
        self._open(self.request.text if self.request else None)
        self.text.focus()

    @on(Input.Submitted)
    def _text_named(self) -> None:
        self.request = None  # the file may have changed
        self._open(self.source.value.strip() or None)
        self.text.focus()

    def _open(self, source: str | None) -> None:
        if not self.first.model:
            self.request = None
            self._fail(Text(_NO_MODELS, "dim"))
            return
        other = self.other.model if self.other.model != self.first.model else None
        request = LensRequest(self.first.model, other, source)
        if request == self.request:
            return
        self.request = request
        self.names = self._names([model for model in (request.run, other) if model])
        self._clear_results()
        self.finding.update(Text("Opening…", "dim"))
        self.numerics.ask(request)

    def _names(self, models: list[str]) -> list[str]:
        runs = self.app.snapshot.runs
        if all(model in runs for model in models):
            return names_apart([runs[model] for model in models], _NAME_WIDTH)
        names = [PurePath(model).name[-_NAME_WIDTH:] for model in models]
        return names if len(set(names)) == len(names) else ["the first", "the other"]

    def _clear_results(self) -> None:
        self.losses = None
        self.extremes = None
        self.token_detail = None
        self.ranks = {}
        self.shading = 0
        self.table.clear()
        self.notes.update("")
        self.close_up.update("")
        self.text.border_subtitle = ""

    def _fail(self, words: Text) -> None:
        self._clear_results()
        self.text.show(None)
        self.finding.update(words)

    def on_reply(self, reply: Reply) -> None:
        if self.request not in (reply.request, getattr(reply.request, "of", None)):
            return
        match reply.answer:
            case messages.Progress(fraction, note) if not self.extremes:
                self.finding.update(one_line(f"{note.capitalize()} {bar(fraction, 20)}", "dim"))
            case messages.Failure(message):
                self._fail(literal(message, "red"))
            case messages.LensText(text):
                self.text.show(text)
                set_title(self.text, text.title)
            case messages.LensLosses(losses, extremes):
                self._take_losses(losses, extremes)
            case messages.LensAnalysis() as analysis:
                self._take_analysis(analysis)
            case messages.CloseUpAnswer(close_up):
                self.token_detail = close_up
                self._show_close_up()

    def _take_losses(self, losses: Losses, extremes: Extremes | None) -> None:
        self.losses = losses
        self.extremes = extremes
        self._shade()
        self._request_close_up()
        if extremes:
            self.finding.update(literal(summary(self.names, losses), "bold"))

    def _take_analysis(self, analysis: messages.LensAnalysis) -> None:
        table = breakdown_table(analysis.breakdown)
        self.table.show(table)
        set_title(self.query_one("#shares"), table["title"])
        notes = [table["note"], *(self.text.text.notes if self.text.text else ()), *analysis.notes]
        self.notes.update(literal("\n".join(notes)))

    def _shade(self) -> None:
        if not (losses := self.losses):
            return
        choices = [(losses.nll, self.names[0])]
        if losses.other_nll is not None:
            choices = [(losses.gap, self.names[0]), *choices, (losses.other_nll, self.names[1])]
        turn = self.shading % len(choices)
        values, name = choices[turn]
        is_gap = turn == 0 and len(choices) > 1
        scale = Scale(is_gap, self.app.current_theme.dark, not self.app.no_color)
        self.text.shade(values, scale)
        self.text.border_subtitle = scale.key(name, self.names[-1])

    @on(LensText.Moved)
    def _request_close_up(self) -> None:
        if self.request and self.losses:
            self.numerics.ask(CloseUpRequest(self.request, self.text.position))
            self._show_close_up()

    def _show_close_up(self) -> None:
        text = self.text.text
        position = self.text.position
        if not (text and self.losses):
            return
        known = (
            self.token_detail
            if self.token_detail and self.token_detail.position == position
            else None
        )
        both = (self.losses.nll, self.losses.other_nll)
        losses = [float(nll[position]) for nll in both if nll is not None]
        lines = close_up_lines(self.names, losses, known, self.close_up.size.width)
        self.close_up.update(Text("\n").join(lines), layout=False)
        token = known.token if known else text.spelling(range(position, position + 1))
        set_title(self.close_up, f"Token {position + 1:,} of {len(text):,}: {visible_token(token)}")

    def on_resize(self) -> None:
        self.call_after_refresh(self._show_close_up)

    @on(ResultsTable.ColumnChanged)
    def _explain(self, event: ResultsTable.ColumnChanged) -> None:
        self.query_one("#shares").border_subtitle = one_line(meaning_of(event.heading))

    def action_jump(self, which: str, step: int) -> None:
        if not (self.extremes and self.losses):
            return
        passages = self.extremes.gains if which == "gains" else self.extremes.losses
        if not passages:
            self.app.tell(f"{self.names[0]} has no such passage.")
            return
        rank = (self.ranks.get(which, -1 if step > 0 else 0) + step) % len(passages)
        self.ranks[which] = rank
        passage = passages[rank]
        self.action_back_to_text()
        self.text.go_to(passage.peak, passage.tokens)
        words = passage_words(self.names, passage, is_gain=which == "gains")
        self.close_up.border_subtitle = one_line(f"{rank + 1} of {len(passages)}: {words}")

    def action_table(self) -> None:
        self.toggle_class("-table")
        if not self.has_class("-wide"):
            self.call_after_refresh((self.table if self.has_class("-table") else self.text).focus)

    def action_next_shading(self) -> None:
        self.shading += 1
        self._shade()

    def action_swap(self) -> None:
        first, other = self.first.model, self.other.model
        if first and other:
            self.first.show(other)
            self.other.show(first)
            self._model_picked()

    def action_pick(self, picker: str) -> None:
        self.query_one(f"#{picker}", ModelPicker).unfold()

    def action_leave(self) -> None:
        if self.text.has_focus:
            self.app.action_go_back()
        else:
            self.action_back_to_text()

    def action_text(self) -> None:
        self.source.focus()

    def action_back_to_text(self) -> None:
        if not self.has_class("-wide"):
            self.remove_class("-table")
        self.call_after_refresh(self.text.focus)
