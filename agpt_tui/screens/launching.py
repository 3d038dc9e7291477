"""Launching runs and saving presets, for the Presets screen and the form."""

import os
import shlex
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from agpt_core.base.files import write_atomically
from agpt_core.experiment.plan import Plan
from agpt_core.experiment.preflight import corpora_to_fetch
from agpt_core.experiment.presets import Preset, preset_toml
from agpt_core.experiment.settings import plugin_label
from agpt_tui.dialogs import AskSeveral, Confirm
from agpt_tui.draft import Draft
from agpt_tui.launcher import run_detached
from agpt_tui.shell import Shell
from agpt_tui.styles import bar


def fetch_corpora(app: Shell, plan: Plan, status: Callable[[str], None]) -> None:
    """Blocks, so it runs in a thread."""
    for corpus in corpora_to_fetch([run.config for run in plan.runs]):
        corpus.fetch(lambda done: app.call_from_thread(status, f"Fetching {bar(done, 20)}"))


def launch(app: Shell, plan: Plan, start: Callable[[], str], status: Callable[[str], None]) -> None:
    """`start` queues the plan's runs, in a thread, and returns their experiment.

    `status` gets a line to show while the launch is under way, and an empty one after.
    """

    def queue() -> str:
        try:
            fetch_corpora(app, plan, status)
            return start()
        finally:
            app.call_from_thread(status, "")

    async def watch(experiment: str) -> None:
        app.experiment = experiment
        with app.batch_update():  # or the screen below the form shows, as if nothing was launched
            while len(app.screen_stack) > 1:
                await app.pop_screen()
            await app.switch_mode("monitor")

    def go(agreed: bool | None) -> None:
        if agreed:
            status("Launching…")
            app.attempt("Nothing was launched", queue, watch)

    if plan.preset.plugins:
        files = "\n".join(map(plugin_label, plan.preset.plugins))
        app.push_screen(Confirm("Run this code?", f"This preset runs these files:\n{files}"), go)
    else:
        go(True)


def launch_draft(draft: Draft) -> str:
    """Queue its runs, from a file that holds what the form shows. Returns the experiment's id."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{Path(draft.preset.name).name}.toml")
        path.write_text(draft.toml(), encoding="utf-8")
        options = [f"--{name}={value}" for name, value in draft.options.items() if value]
        return run_detached([draft.command, str(path), *options])


def _preset_path(name: str) -> Path:
    return Path("presets") / f"{name.removesuffix('.toml')}.toml"


def save_as_preset(app: Shell, draft: Draft, then: Callable[[Preset], object]) -> None:
    """Ask for a name, a title and a question. `then` gets the preset that was saved."""
    preset = draft.preset
    # Another's title and question are about what it compared.
    is_own = _preset_path(preset.name).is_file()
    values = {
        "name": preset.name if is_own else f"my-{preset.name}",
        "title": preset.title if is_own else "",
        "question": preset.description if is_own else "",
    }

    def write(path: Path, saved: Preset) -> Preset:
        text = preset_toml(saved, with_topic=True)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, text.encode())
        command = shlex.join(["agpt", draft.command, saved.name])
        app.call_from_thread(app.tell, f"Saved {path}. To run it headless: {command}")
        return saved

    def named(entered: dict[str, str] | None) -> None:
        if not entered:
            return
        path = _preset_path(entered["name"])
        if path.parent != Path("presets") or path.name.startswith("."):
            return ask(entered, "✗ Give it a name, with no slash and no dot at the start.")
        changes = {"name": path.stem, "title": entered["title"], "description": entered["question"]}
        saved = preset.model_copy(update=changes | {"topic": preset.topic if is_own else ""})

        def save(agreed: bool | None) -> None:
            if agreed:
                app.attempt("Nothing was saved", partial(write, path, saved), then)
            else:
                ask(entered)

        if os.path.lexists(path):
            app.push_screen(Confirm("Overwrite?", f"{path} exists already."), save)
        else:
            save(True)

    def ask(given: dict[str, str], problem: str = "") -> None:
        about = "It goes in ./presets, and is listed with its title and the question that it asks."
        app.push_screen(
            AskSeveral("Save as a preset", problem or about, given, in_turn=True), named
        )

    ask(values)
