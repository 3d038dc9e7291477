"""Launching runs and saving presets, for the Presets screen and the form."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from agpt_core.base.files import write_atomically
from agpt_core.experiment.plan import Plan
from agpt_core.experiment.preflight import corpora_to_fetch, pinned_preset
from agpt_core.experiment.presets import preset_toml
from agpt_core.experiment.settings import plugin_label
from agpt_tui.dialogs import Ask, Confirm
from agpt_tui.launcher import LaunchOptions, run_detached
from agpt_tui.shell import Shell
from agpt_tui.styles import bar


def fetch_corpora(app: Shell, plan: Plan, status: Callable[[str], None]) -> None:
    """Blocks, so it runs in a thread."""
    for corpus in corpora_to_fetch([run.config for run in plan.runs]):
        corpus.fetch(lambda done: app.call_from_thread(status, f"Fetching {bar(done, 20)}"))


def launch(app: Shell, request: LaunchOptions, plan: Plan, status: Callable[[str], None]) -> None:
    """`status` gets a line to show while the launch is under way, and an empty one after."""

    def queue() -> str:
        try:
            fetch_corpora(app, plan, status)
            return run_detached(request.arguments())
        finally:
            app.call_from_thread(status, "")

    async def watch(experiment: str) -> None:
        app.experiment = experiment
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


def save_as_preset(app: Shell, plan: Plan) -> None:
    def write(path: Path) -> None:
        text = preset_toml(pinned_preset(plan))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())

    def save(path: Path) -> None:
        app.attempt("Nothing was saved", partial(write, path), lambda _: app.tell(f"Saved {path}"))

    def named(name: str | None) -> None:
        if not name:
            return
        path = Path("presets") / f"{name.removesuffix('.toml')}.toml"
        if os.path.lexists(path):
            question = Confirm("Overwrite?", f"{path} exists already.")
            app.push_screen(question, lambda yes: save(path) if yes else None)
        else:
            save(path)

    suggested = f"my-{plan.preset.name}"
    app.push_screen(Ask("Save as a preset", "Its name, in ./presets:", suggested), named)
