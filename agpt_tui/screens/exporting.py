"""Choosing what to export, and in which format. `agpt export` writes it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Button, Input, Label, OptionList, Static

from agpt_core.runs.reports.export import SUBJECTS
from agpt_core.runs.store.records import Experiment, Run
from agpt_tui.dialogs import Confirm, Dialog
from agpt_tui.launcher import run_command
from agpt_tui.shell import Shell
from agpt_tui.widgets.fields import Field

_OF_ONE_RUN = ("tables", "checkpoint", "sample")
_NAMED_BY_SUFFIX = ("comparison", "checkpoint", "bundle", "preset")
_SUFFIXES = {"mgpt": ".model", "hf": "-hf"}
_WITH_MODELS = " + models"


@dataclass(frozen=True)
class Exportable:
    experiments: Sequence[Experiment]
    run: Run | None
    """The first run of the row under the cursor."""
    options: Sequence[str]
    """The options of `agpt export` that choose the baseline and pooling."""
    plot_options: Sequence[str]
    has_budgets: bool = False
    only: Sequence[str] = ()
    """The ids of the runs, if they are not all of the experiments'."""

    def subjects(self) -> list[str]:
        """The subjects that apply to these runs."""
        run = self.run
        is_one = len(self.experiments) == 1
        is_search = is_one and self.experiments[0].search
        possible = {
            "tables": run and run.tables,
            "checkpoint": run and "train" in run.seconds,
            "sample": run and run.config.until == "sample",
            "frontier": self.has_budgets,
            "preset": is_one,
            "search": is_search,
            "winner": is_search,
        }
        return [subject for subject in SUBJECTS if possible.get(subject, True)]

    def targets(self, subject: str) -> list[str]:
        if self.run and subject in _OF_ONE_RUN:
            return [self.run.id]
        return list(self.only) or [experiment.id for experiment in self.experiments]


@dataclass(frozen=True)
class _Choice:
    subject: str
    format: str
    path: Path
    with_checkpoints: bool


class ExportChooser(Dialog):
    def __init__(self, exportable: Exportable) -> None:
        super().__init__("Export")
        self.exportable = exportable
        self.names = exportable.subjects()
        self.subjects = OptionList(*self.names, id="subjects")
        self.summary = Static(id="summary")
        self.formats = OptionList(id="formats")
        self.file = Field(name="file", select_on_focus=False)

    def compose_content(self) -> ComposeResult:
        yield Static("Pick what to write, then its format. Enter moves on.")
        yield Horizontal(self.subjects, self.formats, self.summary, id="export-lists")
        yield Horizontal(Label("file"), self.file, classes="field")
        yield Horizontal(Button("Export", "primary", compact=True), classes="buttons")

    @property
    def subject(self) -> str:
        return self.names[self.subjects.highlighted or 0]

    @property
    def format(self) -> str:
        return self._format_words.removesuffix(_WITH_MODELS)

    @property
    def _format_words(self) -> str:
        return _formats(self.subject)[
            min(self.formats.highlighted or 0, len(_formats(self.subject)) - 1)
        ]

    @on(OptionList.OptionHighlighted, "#subjects")
    def _list_formats(self) -> None:
        self.summary.update(Text(SUBJECTS[self.subject].summary))
        self.formats.set_options(_formats(self.subject))
        self.formats.highlighted = 0
        self._suggest_name()

    @on(OptionList.OptionHighlighted, "#formats")
    def _suggest_name(self) -> None:
        stem = self.exportable.targets(self.subject)[0]
        if self.subject not in _NAMED_BY_SUFFIX:
            stem += f"-{self.subject}"
        self.file.value = stem + _SUFFIXES.get(self.format, f".{self.format}")
        self.file.cursor_position = len(self.file.value)

    @on(OptionList.OptionSelected)
    def _move_on(self) -> None:
        self.focus_next()

    @on(Input.Submitted)
    @on(Button.Pressed)
    def _enter(self) -> None:
        if name := self.file.value.strip():
            path = Path.home() / name[2:] if name.startswith("~/") else Path(name)
            typed = path.suffix.lower().removeprefix(".")
            format_ = typed if typed in SUBJECTS[self.subject].formats else self.format
            with_checkpoints = self._format_words.endswith(_WITH_MODELS)
            self.dismiss(_Choice(self.subject, format_, path, with_checkpoints))


def _formats(subject: str) -> list[str]:
    formats = list(SUBJECTS[subject].formats)
    return [*formats, formats[0] + _WITH_MODELS] if subject == "bundle" else formats


def export(app: Shell, exportable: Exportable) -> None:
    def write(choice: _Choice, *more: str) -> None:
        arguments = [
            "export",
            *exportable.targets(choice.subject),
            f"--what={choice.subject}",
            f"--format={choice.format}",
            f"--out={choice.path}",
            *exportable.options,
            *more,
        ]
        if choice.subject == "sweep":
            arguments += exportable.plot_options
        if choice.with_checkpoints:
            arguments.append("--checkpoints")
        app.attempt(
            "Nothing was exported",
            partial(run_command, arguments),
            lambda _: app.tell(f"Wrote {choice.path}"),
        )

    def chosen(choice: _Choice | None) -> None:
        if choice and os.path.lexists(choice.path):
            question = Confirm("Overwrite?", f"{choice.path} exists already.")
            app.push_screen(question, lambda yes: write(choice, "--force") if yes else None)
        elif choice:
            write(choice)

    app.push_screen(ExportChooser(exportable), chosen)
