"""The launch form's widgets: pages made from the schema, and a preview of the corpus."""

from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.containers import Horizontal
from textual.message import Message
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import Button, Label, SelectionList, Static

from agpt_core.experiment.config import REGISTRIES, Key, schema
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.settings import SECTIONS, format_value
from agpt_core.interactive.messages import Failure, Inspected, InspectRequest, Progress
from agpt_core.text.inspection import Inspection
from agpt_core.text.options import CorpusOptions
from agpt_core.text.sources import NAMED, is_available
from agpt_tui.launcher import LaunchOptions
from agpt_tui.numerics import Numerics, Reply
from agpt_tui.styles import bar
from agpt_tui.text import literal, one_line
from agpt_tui.widgets.fields import Choice, Field

FIRST_PAGE = "basics"
PREVIEW_PAGE = "preview"
PAGES = (FIRST_PAGE, PREVIEW_PAGE, *SECTIONS, "launch")

REQUEST_FIELDS = {
    "seeds": "Each arm runs once for each random seed, as in 42,44,46. "
    "It takes two or more to tell a gain from noise.",
    "sweep": "Run every point of a grid, as in: model.d_model=32,64; train.lr=0.01,0.02",
    "search": "Tune these, then confirm the best on fresh seeds. "
    "As in: train.lr=1e-3..1e-1:log; model.d_model=32,64",
    "trials": "How many settings the search tries. Poor ones are pruned.",
    "name": "A name for the experiment, to use in place of its id.",
    "jobs": "The maximum number of parallel runs. Unset, the free cores decide.",
    "scheduler": "A Dask scheduler's address, as in tcp://host:8786. Unset, it runs here.",
}
"""The fields that are not preset keys, with their help."""
_OTHER_HELP = {
    "arms": "The variants to compare. Space ticks one.",
    "corpus.source": "The text to learn from: a file (text, JSONL, CSV, Parquet), a folder, "
    f"or one of {', '.join(NAMED)}.",
    "train.steps": "How many times the weights are updated, each from one batch of text.",
}


def field_help(name: str) -> str:
    if words := REQUEST_FIELDS.get(name) or _OTHER_HELP.get(name):
        return words
    key = schema().get(name)
    return f"{name}: {key.field.description}" if key else ""


def request_placeholders(preset: Preset) -> dict[str, str]:
    sweeps = [f"{k}={','.join(map(format_value, values))}" for k, values in preset.sweep.items()]
    return {
        "seeds": ",".join(map(str, preset.seeds)),
        "sweep": "; ".join(sweeps) or "none",
        "search": "none",
        "trials": f"{preset.search.get('trials', 20)}, if there is a search",
        "name": "none",
        "jobs": "the free cores",
        "scheduler": "this machine",
    }


class KeyChoice(Choice):
    """Its blank entry stands for the preset's value, which is therefore not listed again."""

    def __init__(self, key: Key, typed: str) -> None:
        self.choices = [format_value(choice) for choice in key.choices]
        options = [(choice, choice) for choice in self.choices]
        super().__init__(options, value=typed or Choice.NULL, name=key.name)

    def show_preset_value(self, words: str) -> None:
        prompt = words.replace("[", "(")  # a prompt is always read as markup
        if prompt != self.prompt:
            others = [choice for choice in self.choices if choice != words or choice == self.picked]
            self.offer({choice: Text(choice) for choice in others}, self.picked)
            self.prompt = prompt


def arm_label(arm: str, ticked: bool) -> Text:
    """Says so in words if it is unticked, since the checkbox differs only by colour."""
    return one_line(arm if ticked else f"{arm} (left out)")


class FormPages:
    def __init__(self, preset: Preset, request: LaunchOptions, ticked: tuple[str, ...]) -> None:
        self.preset = preset
        self.request = request
        self.ticked = ticked
        self.keys = schema()

    def rows(self, page: str) -> list[Widget]:
        if page == FIRST_PAGE:
            return [
                self._key_row("corpus.source", "corpus"),
                Static(id="reading"),
                self._key_row("train.steps", "steps"),
                *map(self._request_row, ("seeds", "sweep", "search", "trials", "name")),
                *([self._arms_row()] if len(self.preset.arms) > 1 else []),
            ]
        if page in SECTIONS:
            names = [name for name in self.keys if name.startswith(f"{page}.")]
            return [self._key_row(name, name.partition(".")[2]) for name in names]
        return [
            self._key_row("until", "stop after"),
            *map(self._request_row, ("jobs", "scheduler")),
        ]

    def _request_row(self, name: str) -> Widget:
        return _row(name, Field(getattr(self.request, name), name=name))

    def _arms_row(self) -> Widget:
        ticks = {arm: arm in self.ticked for arm in self.preset.arms}
        arms = [(arm_label(arm, ticked), arm, ticked) for arm, ticked in ticks.items()]
        return _row("arms", SelectionList(*arms, name="arms", compact=True))

    def _key_row(self, name: str, label: str) -> Widget:
        key = self.keys[name]
        typed = self.request.settings.get(name, "")
        plugins_may_add_choices = self.preset.plugins and name in REGISTRIES
        if key.choices and not plugins_may_add_choices:
            return _row(label, KeyChoice(key, typed))
        field = Field(typed, name=name)
        if name != "corpus.source":
            return _row(label, field)
        browse = Button("File…", compact=True, action="screen.browse")
        browse.can_focus = False  # it has a key of its own
        return _row(label, field, browse)


def _row(label: str, *fields: Widget) -> Widget:
    return Horizontal(Label(label), *fields, classes="field")


_DEBOUNCE_SECONDS = 0.5  # so that a path is not read at each folder on the way to typing it


class CorpusPreview(Static):
    @dataclass
    class Changed(Message):
        summary: str = ""
        opening: str = ""
        problem: str = ""

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.numerics = Numerics(self)
        self.options: CorpusOptions | None = None
        self.is_reading = False
        self.is_pending = False
        """Whether it is waiting for a result."""
        self.debounce: Timer | None = None

    def on_unmount(self) -> None:
        self.numerics.close()

    def show(self, options: CorpusOptions | None, *, afresh: bool = False) -> None:
        """With None, there is no corpus to read. `afresh` notices a file that has changed."""
        if options == self.options and (self.is_reading or not afresh):
            return
        self.options = options
        if self.debounce:
            self.debounce.stop()
        if self.is_reading:  # it may be deep in a folder that was only half typed
            self.numerics.close()
        self.is_reading = False
        self.is_pending = False
        if options is None:
            self._show_status("Fix the settings first.")
        elif not all(map(is_available, options.sources())):
            self._show_status("The corpus is not downloaded yet. A launch fetches it.")
        else:
            self.is_pending = True
            self._show_status("Reading…")
            self.debounce = self.set_timer(_DEBOUNCE_SECONDS, lambda: self._ask(options))

    def _show_status(self, words: str) -> None:
        self.update(literal(words, "dim"))
        self.post_message(self.Changed(summary=words))

    def _ask(self, options: CorpusOptions) -> None:
        self.is_reading = True
        self.numerics.ask(InspectRequest(options))

    def on_reply(self, reply: Reply) -> None:
        if not self.options or reply.request != InspectRequest(self.options):
            return
        answer = reply.answer
        self.is_reading = isinstance(answer, Progress)
        self.is_pending = self.is_reading
        if isinstance(answer, Progress):
            self._show_status(f"{answer.note.capitalize()} {bar(answer.fraction, 20)}")
        elif isinstance(answer, Failure):
            self.update(literal(answer.message))
            self.post_message(self.Changed(problem=answer.message))
        elif isinstance(answer, Inspected):
            found = answer.inspection
            self.update(_render_inspection(found))
            self.post_message(self.Changed(found.summary, found.parts[0].opening))


def _render_inspection(inspection: Inspection) -> RenderableType:
    facts = Table.grid(padding=(0, 1))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for name, fact in inspection.facts().items():
        facts.add_row(name, literal(fact))
    lines: list[RenderableType] = [facts]
    for part in inspection.parts:
        heading = Text.assemble("\n", (f"{part.name} ", "bold"), literal(part.summary()))
        lines += [heading, one_line(part.opening, "italic")]
    return Group(*lines)
