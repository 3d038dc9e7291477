"""Actions on runs that several screens offer, such as stop, delete, clone and generate."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from rich.text import Text

from agpt_core.base.printable import counted
from agpt_core.experiment.settings import split_pin
from agpt_core.runs.notes import annotate
from agpt_core.runs.store.records import Experiment, Run
from agpt_tui.dialogs import AskSeveral, Confirm, Pick
from agpt_tui.glossary import score_meaning
from agpt_tui.launcher import run_command, run_detached
from agpt_tui.shell import Shell
from agpt_tui.text import one_line, option_text

_NEWLINE = "↵"
_DEFAULT_METRIC = "(default)"  # no score can have this name


def stop(app: Shell, runs: list[Run]) -> None:
    from agpt_core.runs import control  # it imports every stage: too slow for the first frame

    def tell(stopped: list[Run]) -> None:
        if stopped:
            app.tell(f"Stopping {len(stopped)}. Press r to resume.")
        else:
            app.tell("Nothing here is active.")

    app.attempt("Nothing was stopped", lambda: control.stop(app.store, runs), tell)


def resume(app: Shell, runs: list[Run]) -> None:
    ids = [run.id for run in runs if run.state in ("stopped", "interrupted", "failed")]
    experiment = app.snapshot.experiments.get(runs[0].experiment) if runs else None
    if experiment and experiment.search_state in ("stopped", "failed"):
        ids = [experiment.id]
    if ids:
        app.attempt("Nothing was resumed", lambda: run_detached(["resume", *ids]))
    else:
        app.tell("Nothing here is left unfinished.")


def delete(app: Shell, runs: list[Run]) -> None:
    from agpt_core.runs import control

    def delete_if(agreed: bool | None) -> None:
        if agreed:
            app.attempt("Nothing was deleted", lambda: control.remove(app.store, runs))

    what = runs[0].id if len(runs) == 1 else f"{len(runs)} runs of {runs[0].experiment}"
    question = f"Delete {what}, with checkpoints and logs? This cannot be undone."
    app.push_screen(Confirm("Delete?", question), delete_if)


def clone(app: Shell, experiment: Experiment, run: Run | None, *, tune: bool = False) -> None:
    """Open the form on the experiment or, if one is given, on just that run of it."""
    from agpt_core.experiment.kept_code import has_changed
    from agpt_core.experiment.presets import with_current_code
    from agpt_tui.draft import Draft, draft_of
    from agpt_tui.screens.form import FormScreen

    def read() -> tuple[Draft, list[str]]:
        draft = draft_of(app.store, experiment, run)
        paths = [split_pin(plugin)[0] for plugin in draft.preset.plugins if has_changed(plugin)]
        return draft, [Path(path).name for path in paths if Path(path).is_file()]

    def open_form(draft: Draft, code: str | None) -> None:
        if code == "current":
            draft.preset = with_current_code(draft.preset)
        if tune:
            draft.start_search()
        if code:
            app.push_screen(FormScreen(draft))

    def ask(found: tuple[Draft, list[str]]) -> None:
        draft, edited = found
        if edited:
            options = {
                "current": one_line(f"Today's code, with your edits to {', '.join(edited)}"),
                "kept": one_line(f"The code that {experiment.id} ran"),
            }
            app.push_screen(Pick("Which code?", options, "current"), partial(open_form, draft))
        else:
            open_form(draft, "kept")

    app.attempt("It cannot be launched again", read, ask)


def try_model(app: Shell, screen: str) -> None:
    """Take the selected run to Generate or the lens."""
    if app.selected_run and app.selected_run.has_score:
        app.visit(screen)
    else:
        app.tell("That needs a model, and this run has not finished one.")


def pick_metric(
    app: Shell,
    runs: Iterable[Run],
    current: str | None,
    then: Callable[[str | None], object],
    more: dict[str, Text] | None = None,
) -> None:
    """`then` gets the name of one of the runs' scores or of `more`, or None for the default."""
    kinds = {
        (run.metrics.bpb is None, *(run.metrics.scores or ())): run for run in runs if run.has_score
    }
    scores = {k: v for run in kinds.values() for k, v in run.metrics.score_metrics().items()}
    options = {_DEFAULT_METRIC: option_text("the default", "ppl, or bits where tokenizers differ")}
    options |= {name: option_text(name, score_meaning(score)) for name, score in scores.items()}

    def picked(name: str | None) -> None:
        if name:
            then(None if name == _DEFAULT_METRIC else name)

    shown = current if current and current in scores else _DEFAULT_METRIC
    app.push_screen(Pick("Rank by", options | (more or {}), shown), picked)


def import_bundle(app: Shell) -> None:
    from agpt_tui.screens.editing import Question, ask_path

    def show(printed: bytes) -> None:
        runs = json.loads(printed)
        app.tell(f"This store has the bundle's {counted(len(runs), 'run')}.")
        if runs:
            app.experiment = runs[0]["experiment"]
            app.switch_mode("compare")

    def picked(path: str) -> None:
        importing = partial(run_command, ["import", "--json", "--", path])
        app.attempt("Nothing was imported", importing, show)

    ask_path(app, Question("Import a bundle", "The path of an .agpt file."), picked, ".agpt")


def name_and_note(app: Shell, target_id: str) -> None:
    from agpt_core.runs.store.lookup import find_target

    found = partial(find_target, app.store, target_id)
    app.attempt("It cannot be named", found, partial(_ask_name_and_note, app))


def _ask_name_and_note(app: Shell, target: Run | Experiment) -> None:
    def save(entered: dict[str, str] | None) -> None:
        if entered:
            remark = entered["note"].replace(_NEWLINE, "\n")
            change = partial(annotate, app.store, target, name=entered["name"], remark=remark)
            app.attempt("Nothing was changed", change)

    values = {"name": target.name, "note": target.remark.replace("\n", _NEWLINE)}
    about = "A name works wherever its id does. The filter searches both fields."
    app.push_screen(AskSeveral(f"Name and note of {target.id}", about, values), save)
