"""The launch form. It holds changes to a preset, as `agpt run` and `agpt tune` take them."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual import events, on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Button, Input, OptionList, Select, SelectionList, Static

from agpt_core.base.errors import InputError
from agpt_core.base.printable import counted
from agpt_core.experiment.catalogue import about, estimated_seconds
from agpt_core.experiment.pipeline import used_settings
from agpt_core.experiment.plan import Plan, check_paths, make_plan
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.search import SearchOverrides, plan_search, written_space
from agpt_core.experiment.settings import format_value
from agpt_core.runs.notes import checked_name
from agpt_tui.background import Background
from agpt_tui.dialogs import PickFile
from agpt_tui.launcher import LaunchOptions, whole_number
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.screens.launching import launch, save_as_preset
from agpt_tui.text import error_words, literal, one_line
from agpt_tui.widgets.chart import set_title
from agpt_tui.widgets.form import (
    FIRST_PAGE,
    PAGES,
    PREVIEW_PAGE,
    REQUEST_FIELDS,
    CorpusPreview,
    FormPages,
    KeyChoice,
    arm_label,
    field_help,
    request_placeholders,
)


@dataclass(frozen=True)
class Validation:
    request: LaunchOptions
    message: str
    """A summary of the launch, or the error."""
    plan: Plan | None = None
    """None if the options are invalid. For a search, the plan of its starting recipe."""
    values: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    """Each key's resolved values across the runs."""


def check(preset: Preset, request: LaunchOptions) -> Validation:
    try:
        checked_name(request.name)
        plan, message = (_plan_search if request.search else _plan_runs)(preset, request)
        check_paths(plan)
    except InputError as error:
        return Validation(request, str(error))
    values: dict[str, set[str]] = {}
    for run in plan.runs:
        if run.config.seed == plan.runs[0].config.seed:
            for key, value in used_settings(run.config).items():
                values.setdefault(key, set()).add(format_value(value))
    return Validation(request, message, plan, values)


def _plan_runs(preset: Preset, request: LaunchOptions) -> tuple[Plan, str]:
    if request.trials:
        raise InputError("Trials need a search.", "Give a search space, or clear trials.")
    plan = make_plan(preset, request.overrides(), run_plugins=False)
    size = counted(len(plan.runs), "run") + _time(request, estimated_seconds(plan))
    return plan, " ".join([f"{size}.", *plan.notes])


def _plan_search(preset: Preset, request: LaunchOptions) -> tuple[Plan, str]:
    space = written_space(request.search_space(), Path.cwd())
    wanted = SearchOverrides(space, whole_number("trials", request.trials))
    search = plan_search(preset, request.overrides(), wanted, workers=1, run_plugins=False)
    start = make_plan(search.preset, run_plugins=False)
    trials = search.search.trials
    seconds = estimated_seconds(start)
    seeds = len(search.preset.seeds)
    each = " for each arm" if search.search.keys_by_arm else ""
    # As if no trial were pruned. The confirmation has each winner, or the start and the winner.
    max_seconds = seconds and seconds * ((1 if each else 2) + trials / seeds)
    size = f"{counted(trials, 'trial')}{each}, then {seeds} seeds to confirm the best"
    return start, " ".join([f"{size}{_time(request, max_seconds)}.", *search.notes])


def _time(request: LaunchOptions, seconds: float | None) -> str:
    return f", in about {about(seconds)}" if seconds and not request.scheduler else ""


_NO_ARM = "No arm is ticked. Tick one or more."


class FormScreen(LabScreen):
    AUTO_FOCUS = "#fields Input"
    HELP = (
        "An empty field keeps the preset's value, shown dimmed. Whatever you enter applies to "
        "every arm. Tab moves between the fields, and Shift-Tab goes back to the pages. The lines "
        "below the form explain the field, give the same launch as a command, and check it as you "
        "type. With something to search, the launch tunes one arm."
    )
    TERMS = ("corpus", "step", "seed", "arm", "sweep", "search", "trial", "held-out", "validation")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+r", "launch", "launch", tooltip="Launch with these changes"),
        Binding("ctrl+o", "browse", "pick a file", tooltip="Pick a corpus file"),
        Binding("ctrl+s", "save", "save", tooltip="Save as a preset, with every value resolved"),
        Binding("tab", "next_field", "next field"),
        Binding("escape", "dismiss", "back", tooltip="Leave the form"),
    ]

    def __init__(self, preset: Preset, request: LaunchOptions) -> None:
        super().__init__()
        self.preset = preset
        self.request = request
        self.ticked = request.arms or tuple(preset.arms)
        self.checked: Validation | None = None
        self.preset_values: dict[str, set[str]] = {}
        """The resolved values of the keys that the form does not override."""
        self.page = FIRST_PAGE
        self.add_class("-first")
        self.fields = VerticalScroll(*self._rows(), id="fields", can_focus=False)
        self.preview = CorpusPreview(id="inspection")
        self.corpus_preview = CorpusPreview.Changed()
        """The preview's latest result."""
        self.background = Background(self, self._show_error)
        self.busy = False

    def compose_body(self) -> Iterable[Widget]:
        with Horizontal():
            yield titled(OptionList(*PAGES, id="pages"), "Pages")
            yield titled(self.fields, "")
            yield titled(VerticalScroll(self.preview, id="preview"), "How the corpus is read")
        with Vertical(id="outcome"):
            yield Static(id="field-help")
            yield Static(id="command")
            with Horizontal(id="verdict-row"):
                yield Static(id="verdict")
                yield Button("Save…", id="save", compact=True, action="screen.save")
                yield Button("Launch", "primary", id="launch", compact=True, action="screen.launch")

    def _rows(self) -> list[Widget]:
        return FormPages(self.preset, self.request, self.ticked).rows(self.page)

    def on_mount(self) -> None:
        set_title(self.fields, self.request.preset)
        self._check()

    @on(OptionList.OptionHighlighted, "#pages")
    async def _turn_page(self, event: OptionList.OptionHighlighted) -> None:
        page = PAGES[event.option_index]
        if page == self.page:
            return
        self.page = page
        self.set_class(page == FIRST_PAGE, "-first")
        self.set_class(page == PREVIEW_PAGE, "-preview")
        if page == PREVIEW_PAGE:
            self._read_corpus(afresh=True)
            return
        async with self.fields.batch():
            await self.fields.remove_children()
            await self.fields.mount_all(self._rows())
        self._show_preset_values()
        self._show_verdict()

    @on(OptionList.OptionSelected, "#pages")
    @on(Input.Submitted)
    def action_next_field(self) -> None:
        self.focus_next()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        name = next((node.name for node in event.widget.ancestors_with_self if node.name), "")
        self.query_one("#field-help", Static).update(literal(field_help(name)))

    @on(Input.Changed)
    @on(Select.Changed)
    def _field_changed(self, event: Input.Changed | Select.Changed) -> None:
        text = event.value.strip() if isinstance(event.value, str) else ""
        self._enter(event.control.name or "", text)

    def _enter(self, name: str, text: str) -> None:
        if name in REQUEST_FIELDS:
            changes: dict[str, Any] = {name: text}
        else:
            settings = self.request.settings | {name: text}
            changes = {"settings": {key: typed for key, typed in settings.items() if typed}}
        if (request := replace(self.request, **changes)) != self.request:
            self.request = request
            self._check()

    @on(SelectionList.SelectedChanged)
    def _arms_changed(self, event: SelectionList.SelectedChanged[str]) -> None:
        arms = event.selection_list
        self.ticked = tuple(arm for arm in self.preset.arms if arm in arms.selected)
        for place, arm in enumerate(self.preset.arms):
            arms.replace_option_prompt_at_index(place, arm_label(arm, arm in self.ticked))
        is_all = len(self.ticked) == len(self.preset.arms)
        self.request = replace(self.request, arms=() if is_all else self.ticked)
        self._check()

    def _check(self) -> None:
        self.checked = None
        if self.ticked:
            self.background.run(partial(check, self.preset, self.request), self._show_validation)
        else:
            self._show_validation(Validation(self.request, _NO_ARM))

    def _show_error(self, error: Exception) -> None:
        self._show_validation(Validation(self.request, error_words(error)))

    def _show_validation(self, checked: Validation) -> None:
        if checked.request != self.request or (checked.plan and not self.ticked):
            return
        self.checked = checked
        if checked.plan:
            typed = self.request.settings
            kept = {key: value for key, value in self.preset_values.items() if key in typed}
            self.preset_values = {k: v for k, v in checked.values.items() if k not in typed} | kept
        self.query_one("#command", Static).update(literal(f"$ {self.request.command()}"))
        self._read_corpus()
        self._show_verdict()
        self._show_preset_values()

    def _read_corpus(self, *, afresh: bool = False) -> None:
        if self.checked and (plan := self.checked.plan):
            self.preview.show(plan.runs[0].config.corpus, afresh=afresh)
        elif self.checked:
            self.preview.show(None)

    @on(CorpusPreview.Changed)
    def _corpus_was_read(self, event: CorpusPreview.Changed) -> None:
        self.corpus_preview = event
        self._show_verdict()

    def _show_verdict(self) -> None:
        for lines in self.query("#reading").results(Static):
            opening = one_line(self.corpus_preview.opening, "italic")
            lines.update(Text("\n").join([one_line(self.corpus_preview.summary), opening]))
        if not (checked := self.checked):
            return
        problem = self.corpus_preview.problem if checked.plan else checked.message
        words = f"✗ {problem}" if problem else f"✓ {checked.message}"
        if self.preview.is_pending and not problem:
            words = "Reading the corpus…"
        verdict = self.query_one("#verdict", Static)
        verdict.update(literal(words))
        verdict.set_class(bool(problem), "-wrong")
        for button in self.query("#launch, #save"):
            button.disabled = bool(problem)

    def _show_preset_values(self) -> None:
        placeholders = request_placeholders(self.preset)
        for field in self.fields.query("Input, KeyChoice"):
            name = field.name or ""
            values = ", ".join(sorted(v or "unset" for v in self.preset_values.get(name, ())))
            unknown = "the preset's" if name in self.request.settings else "no arm uses it"
            words = one_line(placeholders.get(name) or values or unknown).plain
            if isinstance(field, Input):
                field.placeholder = words
            elif isinstance(field, KeyChoice):
                field.show_preset_value(words)

    def _status(self, text: str) -> None:
        self.busy = bool(text)
        if self.is_attached:
            self.query_one("#field-help", Static).update(one_line(text))

    def action_launch(self) -> None:
        if not self.checked:  # the last key is still being checked
            self.set_timer(0.05, self.action_launch)
        elif self.checked.plan and not self.busy:
            launch(self.app, self.request, self.checked.plan, self._status)

    def action_save(self) -> None:
        if self.checked and self.checked.plan:
            save_as_preset(self.app, self.checked.plan)

    def action_browse(self) -> None:
        def use(path: str | None) -> None:
            if not path:
                return
            self._enter("corpus.source", path)
            for field in self.query(Input):
                if field.name == "corpus.source":
                    field.value = path

        self.app.push_screen(PickFile("Pick a corpus"), use)
