"""The form in which a comparison is designed, launched and saved. It edits a preset."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from textual import on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Button, OptionList, Static

from agpt_core.base.errors import InputError
from agpt_core.experiment.config import schema, unknown_key
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.settings import Settings
from agpt_tui.background import Background
from agpt_tui.dialogs import Confirm, TextView
from agpt_tui.draft import Checked, Draft, Place, Problem, Section, check, in_form_words
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.screens.editing import (
    Question,
    Suggestion,
    ask,
    ask_value,
    matching,
    suggest_keys,
    suggest_paths,
)
from agpt_tui.screens.launching import launch, launch_draft, save_as_preset
from agpt_tui.text import error_words, literal, one_line
from agpt_tui.widgets.form import (
    CorpusPreview,
    gutter,
    help_at,
    help_for,
    line_at,
    places_of,
    render_runs,
    value_in_effect,
)
from agpt_tui.widgets.hints import Hint, set_hints, set_title

_CORPUS = Place(Section.COMMON, "corpus.source")
_COLUMN = Place(Section.COMMON, "corpus.field")
_OPEN_A_TABLE = ("corpus.source", "corpus.header", "corpus.format", "corpus.encoding")
_TWO_PANES = 110
"""The width from which the preview stands beside the form."""

Edit = Callable[[Draft], Place | None]
"""Changes a draft, and returns where the cursor goes."""


class _ArmKind(NamedTuple):
    about: str
    key: str = ""
    """The key whose value is asked for. If empty, the key is asked for too."""
    settings: Settings = {}  # noqa: RUF012
    suffix: str = ""


_ARM_KINDS = {
    "another setting": _ArmKind("Change any key: the optimizer, a size, the learning rate."),
    "n-gram counts": _ArmKind(
        "A Kneser-Ney n-gram model, which needs no training.",
        "model.order",
        {"model.kind": "ngram"},
    ),
    "a model as it is": _ArmKind(
        "A pretrained model (hf:NAME) or an earlier run, scored once with no training.",
        "model.init",
        {"train.steps": 0},
    ),
    "a model, fine-tuned": _ArmKind(
        "Start from a pretrained model (hf:NAME) or an earlier run, at a low learning rate.",
        "model.init",
        {"train.lr": 5e-5},
        "-tuned",
    ),
    "synthetic text": _ArmKind("Train on a text that is sampled from a trie.", "synth.method"),
}
_HOW_TO_TYPE = {
    Section.SWEEP: "Give its values, with commas between. Left empty, it is not swept.",
    Section.SEARCH: "Give a range, as in 1e-3..1e-1:log or 2..6, or a list, as in 32,64.",
}


class _Lines(OptionList):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
    ]


class FormScreen(LabScreen):
    AUTO_FOCUS = "#design"
    HELP = (
        "The form is a preset, and all of it is shown: a key that is not listed has its default. "
        "Enter changes a line, or on a line with + adds one. On an arm's name, it sets a key in "
        "that arm alone. The runs are arms × the sweep's points × seeds, and the last line counts "
        "them as you go. With a search, the launch tunes the baseline, or each arm."
    )
    TERMS = ("corpus", "arm", "baseline", "seed", "sweep", "search", "trial", "held-out")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+r", "launch", "launch", tooltip="Launch what is shown"),
        Binding("ctrl+s", "save", "save", tooltip="Save as a preset, with a title and a question"),
        Binding("a", "add_arm", "add arm", tooltip="Add an arm"),
        Binding("s", "sweep", "sweep", tooltip="Run every arm at several values of a key"),
        Binding("escape", "leave", "back", tooltip="Leave the form"),
        Binding("p", "preview", "preview", tooltip="Preview the runs, and how the corpus is read"),
        Binding("z", "undo", "undo", tooltip="Undo the last change"),
        Binding("v", "file", "its file", tooltip="Read it as a preset's file"),
        Binding("u", "tune", "tune", tooltip="Start or stop tuning, in place of the sweep"),
        Binding("c", "copy_arm", show=False, tooltip="Copy the arm"),
        Binding("r", "rename_arm", show=False, tooltip="Rename the arm"),
        Binding("b", "baseline", show=False, tooltip="Make the arm the baseline"),
        Binding("d,delete", "remove", show=False, tooltip="Remove the key or the arm"),
        Binding("q", "leave", show=False),
    ]

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self.draft = deepcopy(draft)
        self.stored = self.draft
        """As it was opened, or last saved."""
        self.undone_to: list[tuple[Draft, Place]] = []
        self.checked: Checked | None = None
        """The latest check, which may be of an earlier draft."""
        self.refusal: Problem | None = None
        """Why the launch of this draft failed."""
        self.places = [_CORPUS]
        self.edited_at: Place | None = _CORPUS
        """Where the last edit left the cursor. Only from there does an error take it away."""
        self.lines = _Lines(id="design")
        self.preview = CorpusPreview(id="inspection")
        self.background = Background(self, self._show_error)
        self.busy = ""

    def compose_body(self) -> Iterable[Widget]:
        with Horizontal():
            yield titled(self.lines, "")
            with Vertical(id="preview"):
                yield titled(VerticalScroll(Static(id="planned"), id="plan"), "What runs")
                yield titled(VerticalScroll(self.preview), "How the corpus is read")
        with Vertical(id="outcome"):
            yield Static(id="field-help")
            yield Static(id="reading")
            with Horizontal(id="verdict-row"):
                yield Static(id="verdict")
                yield Button("Save…", id="save", compact=True, action="screen.save")
                yield Button("Launch", "primary", id="launch", compact=True, action="screen.launch")

    def on_mount(self) -> None:
        self._show(self.draft, _CORPUS)

    def on_resize(self) -> None:
        self.set_class(self.size.width >= _TWO_PANES, "-two-panes")
        self.call_after_refresh(self._draw)

    @property
    def place(self) -> Place:
        return self.places[self.lines.highlighted or 0]

    @property
    def is_changed(self) -> bool:
        return self.draft != self.stored

    @property
    def current(self) -> Checked | None:
        """None while the last edit is being checked."""
        return self.checked if self.checked and self.checked.draft is self.draft else None

    @property
    def problem(self) -> Problem | None:
        if not (checked := self.current):
            return None
        if checked.plan and (words := self.preview.problem):
            first = checked.plan.runs[0].arm
            own = self.draft.preset.arms[first].settings
            place = self.draft.place_of(words, first if "corpus.source" in own else None)
            return Problem(in_form_words(words), place or _CORPUS)
        return checked.problem or self.refusal

    def _show(self, draft: Draft, place: Place | None) -> None:
        self.draft = draft
        self.refusal = None
        self._draw(place)
        self.edited_at = self.place
        self.background.run(partial(check, draft), self._show_check)

    def _show_error(self, error: Exception) -> None:
        self._show_check(Checked(self.draft, Problem(error_words(error))))

    def _show_check(self, checked: Checked) -> None:
        if checked.draft is not self.draft:
            return
        self.checked = checked
        plan = checked.plan
        self.query_one("#planned", Static).update(
            render_runs(plan) if plan else "Nothing, until the error below is fixed."
        )
        self.preview.show(
            plan.runs[0].config.corpus if plan else None, afresh=bool(self.preview.problem)
        )
        self._show_problem()

    @on(CorpusPreview.Changed)
    def _show_problem(self) -> None:
        problem = self.problem
        self._draw(problem.place if problem and self.place == self.edited_at else None)

    def _draw(self, cursor: Place | None = None) -> None:
        if not self.is_attached:  # it was left while a table was read, or a launch under way
            return
        cursor = cursor or self.place
        draft, problem, found = self.draft, self.problem, self.preview.inspection
        wrong = problem and problem.place
        unset = {_CORPUS: value_in_effect(self.checked, _CORPUS)}
        if found and found.field:
            unset[_COLUMN] = found.field
        if wrong:
            unset[wrong] = "press Enter to choose"
        row = self.lines.highlighted or 0
        self.places = list(places_of(draft, list(unset)))
        width = self.lines.size.width - 1
        scrolled = self.lines.scroll_y
        self.lines.set_options(
            gutter(place, above, is_wrong=place == wrong).append(
                line_at(
                    draft,
                    self.current,
                    place,
                    unset.get(place) or value_in_effect(None, place),
                    width,
                )
            )
            for above, place in zip([None, *self.places], self.places, strict=False)
        )
        self.lines.scroll_y = scrolled
        is_listed = cursor in self.places
        self.lines.highlighted = (
            self.places.index(cursor) if is_listed else min(row, len(self.places) - 1)
        )
        title = f"Design: {draft.preset.name}"
        set_title(self.lines, f"{title}, changed" if self.is_changed else title)
        self.query_one("#reading", Static).update(one_line(self.preview.status))
        verdict = self.query_one("#verdict", Static)
        if self.busy or self.current:
            summary = self.current.summary if self.current else ""
            verdict.update(
                literal(self.busy or (f"✗ {problem.message}" if problem else f"✓ {summary}"))
            )
            self.query_one("#outcome").set_class(bool(problem), "-wrong")
        self._explain()

    @on(OptionList.OptionHighlighted)
    def _explain(self) -> None:
        place = self.place
        self.query_one("#field-help", Static).update(literal(help_at(place)))
        enter = "change" if place.key else "add" if place.arm is None else "set a key"
        hints = [Hint("enter", enter, "screen.edit")]
        if self.draft.text(place) if place.key else place.arm is not None:
            hints.append(Hint("d", "remove", "screen.remove"))
        if place.arm is not None:
            hints += [
                Hint("c", "copy", "screen.copy_arm"),
                Hint("r", "rename", "screen.rename_arm"),
                Hint("b", "baseline", "screen.baseline"),
            ]
        set_hints(self.lines, hints)

    def _apply(self, edit: Edit) -> None:
        draft = deepcopy(self.draft)
        try:
            place = edit(draft)
        except InputError as error:
            return self.app.tell(str(error), error=True)
        if draft != self.draft:
            self.undone_to.append((self.draft, self.place))
        self._show(draft, place)

    def _question(
        self, heading: str, about: str, value: str, edit: Callable[[str], Edit]
    ) -> Question:
        """One whose answer is refused if its edit would be."""
        return Question(heading, about, value, lambda text: edit(text)(deepcopy(self.draft)))

    @on(OptionList.OptionSelected)
    def action_edit(self) -> None:
        self._edit(self.place)

    def action_sweep(self) -> None:
        self._edit(Place(Section.SEARCH if self.draft.is_search else Section.SWEEP))

    def _edit(self, place: Place) -> None:
        if place.key:
            self._ask_value(place)
        elif place == Place(Section.ARMS):
            self.action_add_arm()
        else:
            self._ask_key(_scope(place), lambda key: self._ask_value(place._replace(key=key)))

    def _ask_key(self, scope: str, then: Callable[[str], object]) -> None:
        def check_key(key: str) -> None:
            if key not in schema() and not ("." in key and self.draft.preset.plugins):
                raise InputError(in_form_words(str(unknown_key(key, schema()))))

        about = "Type part of its name, or words for what it does."
        suggest = partial(suggest_keys, has_plugins=bool(self.draft.preset.plugins))
        ask(self.app, Question(f"Which key, {scope}?", about, "", check_key, suggest), then)

    def _ask_value(
        self,
        place: Place,
        edit: Callable[[str], Edit] | None = None,
        *,
        only_if_unclear: bool = False,
    ) -> None:
        def enter(text: str) -> Edit:
            return lambda draft: draft.enter(place, text)

        def answered(text: str) -> None:
            self._apply((edit or enter)(text))
            if place.key in _OPEN_A_TABLE and place.section is not Section.SWEEP:
                self._ask_value(self.place._replace(key=_COLUMN.key), only_if_unclear=True)

        key = place.key
        is_key = "." in key or key == "until"
        about = [help_for(key), _HOW_TO_TYPE.get(place.section) if is_key else ""]
        value = self.draft.text(place)
        if not value and (in_effect := value_in_effect(self.checked, place)):
            about.append(f"Unset here, it is {in_effect}.")
        heading = f"{key}, {_scope(place)}" if is_key else key
        question = self._question(heading, " ".join(filter(None, about)), value, edit or enter)
        if (problem := self.problem) and problem.place == place:
            question = replace(question, problem=f"✗ {problem.message}")
        if key == "plugins":
            question = replace(question, suggest=partial(suggest_paths, suffix=".py"), fewest=1)
        elif key == "each_arm":
            flags = [Suggestion("true", "every arm"), Suggestion("false", "only the baseline")]
            question = replace(question, suggest=partial(matching, flags))
        if not is_key:
            return ask(self.app, question, answered)
        ask_value(
            self.app,
            key,
            self.draft.settings(place.arm),
            replace(question, fewest=2 if place.section in _HOW_TO_TYPE else 0),
            answered,
            has_plugins=bool(self.draft.preset.plugins),
            only_if_unclear=only_if_unclear,
        )

    def action_add_arm(self) -> None:
        def ask_for(kind: _ArmKind, key: str) -> None:
            def add(text: str, draft: Draft) -> Place:
                if not text:
                    raise InputError(f"Give a value for {key}.")
                name = Path(text).name + kind.suffix if kind.key == "model.init" else ""
                arm = draft.add_arm(kind.settings, name.removeprefix("hf:"))
                return draft.enter(Place(Section.ARMS, key, arm), text)._replace(key="")

            self._ask_value(Place(Section.ARMS, key), lambda text: partial(add, text))

        def picked(name: str) -> None:
            kind = _ARM_KINDS[name]
            if kind.key:
                ask_for(kind, kind.key)
            else:
                self._ask_key("in the new arm", partial(ask_for, kind))

        def check_kind(name: str) -> None:
            if name not in _ARM_KINDS:
                raise InputError(
                    "Pick one of the list. The arm is named for you, and r renames it."
                )

        kinds = [Suggestion(name, kind.about) for name, kind in _ARM_KINDS.items()]
        about = "It has the settings of every arm, except for what you choose here."
        ask(
            self.app,
            Question("Add an arm with…", about, "", check_kind, partial(matching, kinds)),
            picked,
        )

    def _on_arm(self) -> str | None:
        if self.place.arm is None:
            self.app.tell("Move to an arm first.")
        return self.place.arm

    def action_copy_arm(self) -> None:
        if (arm := self._on_arm()) is not None:
            settings = self.draft.preset.arms[arm].settings
            self._apply(lambda draft: Place(Section.ARMS, arm=draft.add_arm(settings, arm)))

    def action_rename_arm(self) -> None:
        if (arm := self._on_arm()) is None:
            return

        def rename(name: str) -> Edit:
            return lambda draft: Place(Section.ARMS, arm=draft.rename(arm, name))

        question = self._question(
            "Rename the arm", "Tables and charts show this name.", arm, rename
        )
        ask(self.app, question, lambda name: self._apply(rename(name)))

    def action_baseline(self) -> None:
        if (arm := self._on_arm()) is not None:
            self._apply(lambda draft: setattr(draft.preset, "baseline", arm))

    def action_remove(self) -> None:
        place = self.place
        if place.key:
            self._apply(lambda draft: draft.enter(place, ""))
        elif (arm := place.arm) is not None:
            self._apply(lambda draft: draft.remove_arm(arm))

    def action_tune(self) -> None:
        def toggle(draft: Draft) -> Place:
            if draft.is_search:
                draft.is_search = False
                return Place(Section.SEARCH)
            draft.start_search()
            return Place(Section.SEARCH, next(iter(draft.space)))

        self._apply(toggle)

    def action_undo(self) -> None:
        if self.undone_to:
            self._show(*self.undone_to.pop())

    def action_preview(self) -> None:
        self.toggle_class("-preview")
        self.preview.show(self.preview.options, afresh=self.has_class("-preview"))
        self.query("#plan" if self.has_class("-preview") else "#design").focus()

    def action_file(self) -> None:
        if (checked := self.current) and checked.plan:
            self.app.push_screen(TextView(f"agpt {self.draft.command} FILE", self.draft.toml()))

    def action_leave(self) -> None:
        if self.has_class("-preview"):
            self.action_preview()
        elif not self.is_changed:
            self.dismiss()
        else:
            question = Confirm("Leave?", "Your changes are not saved, and will be lost.")
            self.app.push_screen(question, self._leave_if)

    def _leave_if(self, agreed: bool | None) -> None:
        if agreed:
            self.dismiss()

    def _is_ready(self, retry: Callable[[], None]) -> bool:
        """If it is not, `retry` runs once it has been checked, or else the wrong field opens."""
        if not self.current:
            self.set_timer(0.05, retry)
        elif (problem := self.problem) and problem is not self.refusal:
            self._draw(problem.place)
            if problem.place and problem.place.key:
                self._ask_value(problem.place)
        else:
            return not self.busy
        return False

    def _status(self, text: str) -> None:
        self.busy = text
        self._draw()

    def action_launch(self) -> None:
        if not (self._is_ready(self.action_launch) and self.current and self.current.plan):
            return
        draft = deepcopy(self.draft)
        if draft.preset != self.stored.preset:  # they were about another comparison
            draft.preset.title = draft.preset.description = ""

        def start() -> str:
            try:
                return launch_draft(draft)
            except InputError as error:
                self.app.call_from_thread(self._refused, str(error))
                raise InputError(in_form_words(str(error))) from None

        launch(self.app, self.current.plan, start, self._status)

    def _refused(self, output: str) -> None:
        message = " ".join(output.rpartition(f"{InputError.title}: ")[2].split())
        self.refusal = Problem(in_form_words(message), self.draft.place_of(message))
        self._draw(self.refusal.place)

    def action_save(self) -> None:
        if not (self._is_ready(self.action_save) and self.current and self.current.plan):
            return
        if self.preview.is_reading:  # for its checksum
            self.set_timer(0.05, self.action_save)
            return
        draft = deepcopy(self.draft)
        if found := self.preview.inspection:
            draft.pin_corpus(self.current.plan.runs[0].arm, found.sha256)

        def saved(preset: Preset) -> None:
            self.stored = replace(draft, preset=preset)
            self._show(self.stored, None)

        save_as_preset(self.app, draft, saved)


def _scope(place: Place) -> str:
    if place.section is Section.ARMS:
        return "in the new arm" if place.arm is None else f"in the arm {place.arm}"
    return {Section.SWEEP: "to sweep", Section.SEARCH: "to tune"}.get(
        place.section, "for every arm"
    )
