"""The Textual app: screens over one store."""

import contextlib
import gc
import pkgutil
import sqlite3
import sys
import threading
from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import ModalScreen, Screen

from agpt_core.runs.store import Store
from agpt_tui.dialogs import Help
from agpt_tui.feed import Snapshot, read_snapshot
from agpt_tui.screens.base import SCREEN_NAMES, LabScreen
from agpt_tui.shell import Shell
from agpt_tui.themes import raise_contrast

_POLL_SECONDS = 1.0
_SWITCH_SECONDS = 0.001
"""A key press waits this long for a busy thread's GIL, several times over. The default is 5 ms."""


def _screen(name: str) -> Screen[Any]:
    """Imported on first use, so that the first frame waits for no other screen."""
    screen: Screen[Any] = pkgutil.resolve_name(f"agpt_tui.screens.{name}:{name.title()}Screen")()
    return screen


class StoreChanged(Message):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot


class AgptApp(Shell):
    TITLE = "agpt"
    CSS_PATH = "app.tcss"
    MODES: ClassVar = {name: partial(_screen, name) for name in (*SCREEN_NAMES, "run")}
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (130, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(
                str(number), f"open('{name}')", name.title(), show=False, tooltip=f"Go to {name}"
            )
            for number, name in enumerate(SCREEN_NAMES, 1)
        ),
        Binding("question_mark", "help", "help", tooltip="Explain this screen and its keys"),
        Binding("t", "toggle_theme", "theme", show=False, tooltip="Switch between light and dark"),
        Binding("h", "history", "tries", show=False, tooltip="Try a change, and see past tries"),
        Binding("i", "import", "import", show=False, tooltip="Import a bundle of runs"),
        Binding("b", "bench", "bench", show=False, tooltip="Time the attention modes"),
        Binding("q", "quit", "quit", tooltip="Leave. Runs keep going"),
    ]

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        raise_contrast(self)
        self._theme_file = store.home / "theme"
        self._is_quitting = False

    def on_mount(self) -> None:
        with contextlib.suppress(OSError):
            saved = self._theme_file.read_text(encoding="utf-8")
            self.theme = saved if saved in self.available_themes else self.theme
        self.theme_changed_signal.subscribe(self, self._theme_changed)
        active = self.store.ids("running") or self.store.ids("queued")
        self.experiment = active[0].rpartition(".")[0] if active else None
        self.switch_mode("monitor" if active else "presets")
        # Reading a large store would take the GIL from the first frame.
        self.call_after_refresh(threading.Thread(target=self._poll, daemon=True).start)

    def on_unmount(self) -> None:
        self._is_quitting = True
        if "lens_numerics" in vars(self):  # only if it was ever used
            self.lens_numerics.close()

    def _theme_changed(self, _: object) -> None:
        with contextlib.suppress(OSError):
            self._theme_file.write_text(self.theme, encoding="utf-8")
        self._refresh_screen()

    def _poll(self) -> None:
        snapshot = self.snapshot
        while not self._is_quitting:
            with contextlib.suppress(sqlite3.Error):  # retried at the next poll
                latest = read_snapshot(self.store, snapshot)
                if latest is not snapshot:
                    self.post_message(StoreChanged(latest))
                snapshot = latest
            if not gc.isenabled():
                gc.freeze()  # a full collection over the history would delay key presses
                gc.enable()
            self.poll_now.wait(_POLL_SECONDS)
            self.poll_now.clear()

    def on_store_changed(self, message: StoreChanged) -> None:
        before = self.snapshot
        self.snapshot = message.snapshot
        if before.revision >= 0 and (failed := self.snapshot.failed_since(before)):
            more = f"\n(and {len(failed) - 1} more)" if len(failed) > 1 else ""
            self.tell(f"{failed[0].id} {failed[0].state}: {failed[0].error}{more}", error=True)
        self._refresh_screen()

    def _refresh_screen(self) -> None:
        if self.screen_stack and isinstance(self.screen, LabScreen):
            self.screen.sync()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        opens_screen = action in ("open", "bench", "import", "history")
        return not (opens_screen and isinstance(self.screen, ModalScreen))

    async def action_quit(self) -> None:
        self._is_quitting = True
        await super().action_quit()

    async def run_action(self, *args: Any, **options: Any) -> bool:
        """Ignore keys that were typed after a quit."""
        return self._is_quitting or await super().run_action(*args, **options)

    def action_open(self, name: str) -> None:
        self.switch_mode(name)

    def action_help(self) -> None:
        if isinstance(screen := self.screen, LabScreen):
            self.push_screen(Help(screen.HELP or "", screen.TERMS, self._commands(screen)))

    def action_toggle_theme(self) -> None:
        self.theme = "textual-light" if self.current_theme.dark else "textual-dark"

    def action_bench(self) -> None:
        from agpt_tui.screens.bench import Bench

        self.push_screen(Bench())

    def action_history(self) -> None:
        from agpt_tui.screens.history import open_history

        open_history(self)

    def action_import(self) -> None:
        from agpt_tui.screens.run_actions import import_bundle

        import_bundle(self)

    def _commands(self, screen: Screen[Any]) -> list[tuple[Any, Binding]]:
        owned = [
            (node, binding)
            for node in (screen, self)
            for binding in Binding.make_bindings(node.BINDINGS)
        ]
        return [(node, binding) for node, binding in owned if binding.tooltip]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for node, binding in self._commands(screen):
            action = partial(self.call_later, self.run_action, binding.action, node)
            yield SystemCommand(binding.tooltip, f"key: {self.get_key_display(binding)}", action)
        yield SystemCommand("Choose a theme", "Any of the built-in ones", self.action_change_theme)


def run_app() -> None:
    gc.disable()  # until the store is read: all that is made by then stays
    sys.setswitchinterval(_SWITCH_SECONDS)
    store = Store()
    app = AgptApp(store)
    app.run()
    if active := len(store.ids("running")) + len(store.ids("queued")):
        runs = "1 run keeps" if active == 1 else f"{active} runs keep"
        print(f"{runs} going. Open `agpt` to watch, or use `agpt runs` and `agpt stop`.")
    raise SystemExit(app.return_code)
