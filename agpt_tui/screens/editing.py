"""Asking for a key or a value, with completion: of keys, choices, paths, runs and columns."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

from rich.cells import cell_len
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, OptionList, Static

from agpt_core.base.errors import InputError
from agpt_core.experiment.config import REGISTRIES, schema
from agpt_core.experiment.settings import CORPUS_KEYS, INPUT_KEYS, Settings, format_value, nest
from agpt_core.runs.comparison.labels import run_label
from agpt_core.runs.reports.runs import run_result
from agpt_core.text.files import TextFile
from agpt_core.text.hub import HF
from agpt_core.text.options import CorpusOptions
from agpt_core.text.sources import NAMED, is_available
from agpt_core.text.tables import TextColumns, format_of
from agpt_tui.dialogs import Dialog
from agpt_tui.shell import Shell
from agpt_tui.text import literal, one_line
from agpt_tui.widgets.fields import Field
from agpt_tui.widgets.form import help_for
from agpt_tui.widgets.hints import Hint, hint_line

_MAX_SUGGESTIONS = 200
_WIDEST_VALUE = 34
_FIRST_KEYS = (
    "train.optimizer",
    "train.lr",
    "model.d_model",
    "model.n_layers",
    "train.steps",
    "train.flops",
    "train.tokens",
    "train.seconds",
    "corpus.tokenizer",
    "model.init",
    "model.prior",
    "synth.method",
    "train.precision",
    "train.sampled",
    "eval.pairs",
    "until",
)
_ENCODINGS = ("utf-8", "latin-1", "cp1252", "utf-16", "gb18030", "shift_jis")
_MEANINGS = {
    ("until", "build"): "Build the trie, and stop.",
    ("until", "sample"): "Write a text sampled from the trie, and stop.",
    ("until", "eval"): "Train a model, and score it.",
    ("synth.method", "none"): "The real text.",
    ("synth.method", "file"): "The text of synth.path.",
}


class Suggestion(NamedTuple):
    value: str
    about: str = ""
    is_prefix: bool = False
    """Picking it goes on typing, as a folder does."""
    is_guess: bool = True
    """Whether Enter takes it in place of what was typed, if it is the first."""


Suggest = Callable[[str], Iterable[Suggestion]]


@dataclass(frozen=True)
class Question:
    heading: str
    about: str
    value: str = ""
    check: Callable[[str], object] = str
    """Raises `InputError` to refuse an answer, which keeps the cursor in the field."""
    suggest: Suggest = lambda _: ()
    fewest: int = 0
    """If not 0, the answer is a list with commas, and Enter picks until it has this many."""
    problem: str = ""


class Complete(Dialog):
    """A field above a list of its completions. Dismisses with the answer."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down", "move(1)"),
        Binding("up", "move(-1)"),
        Binding("tab", "complete", priority=True),
    ]

    def __init__(self, question: Question) -> None:
        super().__init__(question.heading)
        self.add_class("-completing")
        self.question = question
        self.field = Field(question.value, id="answer", placeholder="type here")
        self.options = OptionList(id="suggestions")
        self.options.can_focus = False
        self.suggestions: list[Suggestion] = []
        self.listed_for: str | None = None
        self.head = ""
        """The values before the one that is being typed."""

    def compose_content(self) -> ComposeResult:
        yield Static(literal(self.question.about), id="message")
        yield self.field
        yield Static(literal(self.question.problem), id="problem")
        yield self.options
        yield Static(id="suggestion")

    def on_mount(self) -> None:
        self._list()
        self.query_one("#problem").display = bool(self.question.problem)
        hints = [Hint("enter", "take it", "screen.take")]
        if self.suggestions:
            tab = "add it, and pick more" if self.question.fewest else "complete"
            hints += [Hint("↑↓", "pick", "screen.move(1)"), Hint("tab", tab, "screen.complete")]
        back = Hint("esc", "back", "screen.dismiss")
        self.query_one(".dialog").border_subtitle = hint_line(hints, 70, [back])

    @on(Input.Changed)
    def _list(self) -> None:
        text = self.field.value
        if text == self.listed_for:
            return
        is_untouched = self.listed_for is None
        self.query_one("#problem").display = False
        self.listed_for = text
        word = "" if is_untouched else text
        head, comma, word = word.rpartition(",") if self.question.fewest else ("", "", word)
        self.head = head + comma
        offered = (s for s in self.question.suggest(word.strip()) if s.value not in head.split(","))
        self.suggestions = list(itertools.islice(offered, _MAX_SUGGESTIONS))
        width = min(_WIDEST_VALUE, max((cell_len(s.value) for s in self.suggestions), default=0))
        self.options.set_options(_line(suggestion, width) for suggestion in self.suggestions)
        self.options.display = self.query_one("#suggestion").display = bool(self.suggestions)
        values = [suggestion.value for suggestion in self.suggestions]
        typed = text if is_untouched else word.strip()
        if typed in values:
            self.options.highlighted = values.index(typed)
        elif values and self.suggestions[0].is_guess and (word or not text):
            self.options.highlighted = 0
        self._explain()

    @on(OptionList.OptionHighlighted)
    def _explain(self) -> None:
        place = self.options.highlighted
        about = "" if place is None else self.suggestions[place].about
        self.query_one("#suggestion", Static).update(literal(" ".join(about.split())))

    def action_move(self, rows: int) -> None:
        self._list()
        if rows > 0:
            self.options.action_cursor_down()
        else:
            self.options.action_cursor_up()

    def action_complete(self) -> None:
        self._list()
        if self.suggestions:
            picked = self.suggestions[self.options.highlighted or 0]
            comma = "," if self.question.fewest and not picked.is_prefix else ""
            self.field.value = self.head + picked.value + comma
            self.field.cursor_position = len(self.field.value)
            self._list()

    @on(Input.Submitted)
    @on(OptionList.OptionSelected)
    def action_take(self) -> None:
        self._list()
        answer = self.field.value
        if (place := self.options.highlighted) is not None:
            picked = self.suggestions[place]
            answer = self.head + picked.value
            if picked.is_prefix or answer.count(",") + 1 < self.question.fewest:
                return self.action_complete()
        answer = answer.strip(", " if self.question.fewest else None)
        try:
            self.question.check(answer)
        except InputError as error:
            problem = self.query_one("#problem", Static)
            problem.update(literal(f"✗ {error}"))
            problem.display = True
        else:
            self.dismiss(answer)


def _line(suggestion: Suggestion, width: int) -> Text:
    line = one_line(suggestion.value)
    line.pad_right(max(0, width - line.cell_len) + 2)
    return line.append(one_line(suggestion.about, "dim"))


def ask(app: Shell, question: Question, then: Callable[[str], object]) -> None:
    """`then` gets the answer, unless the dialog is left without one."""

    def answered(text: str | None) -> None:
        if text is not None:
            then(text)

    app.push_screen(Complete(question), answered)


def matching(suggestions: Iterable[Suggestion], word: str) -> list[Suggestion]:
    word = word.casefold()
    return [one for one in suggestions if one.value.casefold().startswith(word)]


def suggest_keys(word: str, *, has_plugins: bool = False) -> list[Suggestion]:
    """By name, and then by the words of their descriptions. The most used come first."""
    keys = schema()
    names = dict.fromkeys([*filter(keys.__contains__, _FIRST_KEYS), *keys])
    # A plugin's train.drop must not be completed to train.dropout.
    as_typed = [word] if has_plugins and word.partition(".")[2] else []
    word = word.casefold()
    ranked = [
        *as_typed,
        *(name for name in names if word in (name, name.rpartition(".")[2])),
        *(name for name in names if word in name),
        *(name for name in names if all(w in help_for(name).casefold() for w in word.split())),
    ]
    return [Suggestion(name, help_for(name)) for name in dict.fromkeys(ranked)]


def suggest_paths(word: str, suffix: str = "", *, takes_folder: bool = False) -> list[Suggestion]:
    folder, start = os.path.split(word)
    typed = word.removesuffix(start)
    found = []
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        for entry in list(os.scandir(Path(folder).expanduser())):
            is_hidden = entry.name.startswith((".", "__pycache__")) and not start.startswith(".")
            if is_hidden or not entry.name.casefold().startswith(start.casefold()):
                continue
            if entry.is_dir():
                found.append(Suggestion(f"{typed}{entry.name}{os.sep}", is_prefix=True))
            elif entry.name.endswith(suffix):
                found.append(Suggestion(typed + entry.name))
        found.sort(key=lambda one: (one.is_prefix, one.value.casefold()))
        if takes_folder and folder and not start:
            found.insert(0, Suggestion(word, "this whole folder"))
    return found


def ask_path(
    app: Shell,
    question: Question,
    then: Callable[[str], object],
    suffix: str = "",
    *,
    takes_folder: bool = False,
) -> None:
    """`then` gets the path of something that exists. Files without `suffix` are not suggested."""

    def check(typed: str) -> None:
        if not typed:
            raise InputError("Type a path, or press Esc to go back.")
        if not os.path.exists(os.path.expanduser(typed)):  # noqa: PTH110, PTH111 (they never raise)
            raise InputError(f"There is no file or folder {typed}.", "Check the path.")

    suggest = partial(suggest_paths, suffix=suffix, takes_folder=takes_folder)
    question = replace(question, check=check, suggest=suggest)
    ask(app, question, lambda typed: then(str(Path(typed).expanduser())))


def suggest_inputs(app: Shell, key: str, word: str) -> list[Suggestion]:
    if key in CORPUS_KEYS:
        names = [
            Suggestion(name, f"{'' if is_available(name) else 'To download. '}{corpus.summary}")
            for name, corpus in NAMED.items()
        ]
        paths = suggest_paths(word, takes_folder=True)
        own = [one._replace(value=f"./{one.value}") if one.value in NAMED else one for one in paths]
        return own + matching(names, word)
    if key not in ("model.init", "corpus.tokenizer"):
        return suggest_paths(word, takes_folder=key == "eval.pairs")
    if word.startswith(HF):  # a name on the Hub is taken as typed
        folders = suggest_paths(word.removeprefix(HF), "\0")
        return [Suggestion(HF + one.value, "a folder", is_guess=False) for one in folders]
    hub = Suggestion(HF, "then a name on the Hugging Face Hub, or a folder", is_prefix=True)
    if key == "corpus.tokenizer":
        return matching([hub], word) + (suggest_paths(word, ".json") if word else [])
    runs = app.snapshot.runs_with_models(app.experiment)
    models = [
        Suggestion(run.id, f"{run.name or run_label(run)}, {run_result(run, brief=True)}")
        for run in runs
    ]
    return matching([hub, *models], word) + suggest_paths(word)


def _suggest_values(app: Shell, name: str, has_plugins: bool, word: str) -> list[Suggestion]:
    key = schema().get(name)
    choices = [True, False] if key and bool in key.types else key.choices if key else []
    parts = REGISTRIES[name].components if name in REGISTRIES else {}
    listed = [
        Suggestion(
            value,
            parts[value].summary if value in parts else _MEANINGS.get((name, value), ""),
            is_guess=not (has_plugins and parts),
        )
        for value in (_ENCODINGS if name == "corpus.encoding" else map(format_value, choices))
    ]
    return matching(listed, word) + (suggest_inputs(app, name, word) if name in INPUT_KEYS else [])


def text_columns(settings: Settings) -> TextColumns | None:
    """Of the corpus, or of the first table in its folder. None if it has no table to read."""
    with contextlib.suppress(InputError, OSError, ValueError):
        options = CorpusOptions(**nest(settings).get("corpus", {}))
        source = Path(options.source)
        files = itertools.chain([source], source.glob("*"), source.glob("*/*"))
        for path in itertools.islice(files if source.is_absolute() else (), _MAX_SUGGESTIONS):
            if (format_ := options.format or format_of(path)) != "text" and path.is_file():
                return TextColumns(TextFile(path, options.encoding), format_, options)
    return None


def ask_value(
    app: Shell,
    key: str,
    settings: Settings,
    question: Question,
    then: Callable[[str], object],
    *,
    has_plugins: bool = False,
    only_if_unclear: bool = False,
) -> None:
    """Ask `question`, with the completions of `key` in a run that has `settings`.

    With `only_if_unclear`, `corpus.field` is asked for only of a table that cannot do without it.
    """

    def ask_column(table: TextColumns | None) -> None:
        if only_if_unclear and not (table and table.examples and not table.columns):
            return
        listed = [Suggestion(*column) for column in (table.examples.items() if table else ())]
        ask(
            app,
            replace(question, suggest=partial(matching, listed), fewest=question.fewest or 1),
            then,
        )

    if key == "corpus.field":
        app.attempt("The table cannot be read", partial(text_columns, settings), ask_column)
    else:
        ask(app, replace(question, suggest=partial(_suggest_values, app, key, has_plugins)), then)
