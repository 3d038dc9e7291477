"""Choosing a model for Generate or the lens: a finished run, a checkpoint or a pretrained one."""

from dataclasses import dataclass
from functools import partial
from itertools import islice

from rich.text import Text
from textual.message import Message
from textual.widgets import Select

from agpt_core.runs.store.records import Run
from agpt_tui.shell import Shell
from agpt_tui.text import one_line
from agpt_tui.widgets.fields import Choice
from agpt_tui.widgets.run_list import result_words

_MAX_RUNS = 100
_ANOTHER = "\0"
_ABOUT = (
    "A run's id or name, a checkpoint's path, or a pretrained model: hf:OWNER/NAME downloads it "
    "once from the Hugging Face Hub, and hf:FOLDER reads a saved one. Both need the hf extra."
)


def selected_pair(app: Shell) -> tuple[str | None, str | None]:
    """The selected run, or else its experiment's first, and its baseline. Both have a model."""
    run = app.selected_run
    run = (
        run if run and run.has_score else next(app.snapshot.runs_with_models(app.experiment), None)
    )
    if not run:
        return None, None
    baseline = app.snapshot.baseline_of(run)
    return run.id, baseline.id if baseline and baseline.has_score else None


class ModelPicker(Choice):
    app: Shell

    @dataclass
    class Picked(Message):
        picker: "ModelPicker"

    def __init__(self, prompt: str, id: str | None = None) -> None:
        super().__init__(prompt=prompt, id=id)
        self.model: str | None = None
        """A run's id, or what was typed for another model."""
        self.listed: dict[str, Text] = {}

    def show(self, model: str | None) -> None:
        runs = list(islice(self.app.snapshot.runs_with_models(self.app.experiment), _MAX_RUNS))
        if run := self.app.snapshot.runs.get(model or ""):
            runs.append(run)
        listed = {_ANOTHER: Text("hf:NAME, a checkpoint, or any run…", "italic")}
        listed |= {name: one_line(name) for name in self.app.outside_models}
        listed |= {run.id: _described(run, self.app.label_of(run)) for run in runs}
        self.model = model if model in listed else None
        if not self.expanded and (listed != self.listed or self.model != self.picked):
            self.listed = listed
            self.offer(listed, self.model)

    def on_select_changed(self, event: Select.Changed) -> None:
        event.stop()
        if self.picked == _ANOTHER:
            self.offer(self.listed, self.model)
            self._ask()
        elif self.picked != self.model:
            self.model = self.picked
            self.post_message(self.Picked(self))

    def _ask(self) -> None:
        from agpt_tui.screens.editing import Question, ask, suggest_inputs  # slow to import

        suggest = partial(suggest_inputs, self.app, "model.init")
        ask(self.app, Question("Another model", _ABOUT, suggest=suggest), self._take)

    def _take(self, name: str) -> None:
        if name:
            if name not in self.app.snapshot.runs:
                self.app.outside_models.append(name)
            self.show(name)
            self.post_message(self.Picked(self))

    def unfold(self) -> None:
        self.focus()
        self.action_show_overlay()


def _described(run: Run, label: str) -> Text:
    score = result_words(run, is_wide=False)[0]
    return one_line(f"{run.id} · {run.name or label} · {score}")
