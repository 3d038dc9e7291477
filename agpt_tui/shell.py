"""The app's base class, with what screens use: the store, the selection and workers.

The app imports the screens, so they import this to avoid a cycle.
"""

import sqlite3
import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from textual import work
from textual.app import App
from textual.widget import AwaitMount

from agpt_core.base.errors import AgptError
from agpt_core.base.printable import printable
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Run
from agpt_tui.dialogs import Notice
from agpt_tui.feed import Snapshot

if TYPE_CHECKING:
    from agpt_tui.numerics import Numerics

ROOMY = 100


class Shell(App[None]):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        self.snapshot = Snapshot()
        self.experiment: str | None = None
        """The selected experiment: the one last launched or looked at. Every screen follows it."""
        self._run_id: str | None = None
        self.marked: set[str] = set()
        """The ids of the runs that are marked, to be compared or overlaid."""
        self.ranked_by: str | None = None
        """The score that Best ranks by, and so the one that marked runs are first compared by."""
        self.only_marked = False
        """Whether Monitor and Compare show the marked runs, in place of an experiment's."""
        self.outside_models: list[str] = []
        """What has been typed in place of a run, such as `hf:NAME`. Every picker offers them."""
        self.poll_now = threading.Event()
        """Set it to poll the store immediately."""
        self._lens_pair: tuple[str, str | None] | None = None
        self._trail: list[tuple[str, bool]] = []
        """The screens that Esc goes back through, each with its `only_marked`."""

    @property
    def selected_run(self) -> Run | None:
        """None if the selection is a whole experiment."""
        run = self.snapshot.runs.get(self._run_id or "")
        return run if run and run.experiment == self.experiment else None

    @property
    def selection(self) -> str | None:
        """The id of the selected run, or else of the selected experiment."""
        return self.selected_run.id if self.selected_run else self.experiment

    @property
    def marked_runs(self) -> list[Run]:
        """In launch order."""
        found = filter(None, map(self.snapshot.runs.get, self.marked))
        return sorted(found, key=lambda run: run.number)

    def label_of(self, run: Run) -> str:
        """For a panel's title or a picker, where a narrow terminal would cut the values off."""
        return self.snapshot.label_of(run, brief=self.size.width < ROOMY)

    def select(self, target: str | None) -> None:
        """Select a run or an experiment, by its id. A screen goes to it when it is next shown."""
        run = self.snapshot.runs.get(target or "")
        self.experiment = run.experiment if run else target
        self._run_id = run.id if run else None

    def switch_mode(self, mode: str) -> AwaitMount:
        self._trail.clear()
        self.only_marked = False
        return super().switch_mode(mode)

    def visit(self, name: str, *, only_marked: bool = False) -> None:
        """Show a screen, from which Esc comes back to this one."""
        self._trail.append((self.current_mode, self.only_marked))
        self.only_marked = self.only_marked or only_marked
        super().switch_mode(name)

    def open_run(self, run_id: str) -> None:
        """Select a run, and show its page."""
        self.select(run_id)
        if self.current_mode != "run":
            self.visit("run")
        while len(self.screen_stack) > 1:  # what was open over another run's page
            if getattr(self.screen, "is_changed", False):
                return self.tell("This design is still open. Leave it with Esc to see the run.")
            self.pop_screen()

    @property
    def can_go_back(self) -> bool:
        return bool(self._trail)

    def action_go_back(self) -> None:
        if self._trail:
            name, self.only_marked = self._trail.pop()
            super().switch_mode(name)

    @cached_property
    def lens_numerics(self) -> "Numerics":
        """Compare starts it, so that the lens need not wait for it."""
        from agpt_tui.numerics import Numerics  # slow to import

        return Numerics(self)

    def open_lens(self, run: str, other: str | None) -> None:
        self.select(run)
        self._lens_pair = run, other
        self.visit("lens")

    def take_lens_pair(self) -> tuple[str, str | None] | None:
        """Pop the pair of runs that is waiting to be opened in the lens."""
        pair = self._lens_pair
        self._lens_pair = None
        return pair

    def tell(self, message: str, *, error: bool = False) -> None:
        if error:
            self.notify(printable(message), severity="error", timeout=12, markup=False)
        else:
            self.notify(printable(message), timeout=4, markup=False)

    @work(thread=True)
    def attempt(
        self, title: str, task: Callable[[], Any], then: Callable[[Any], object] | None = None
    ) -> None:
        """Run `task` in a thread, then `then` on its result. An error shows under `title`."""
        try:
            result = task()
        except (AgptError, OSError, sqlite3.Error) as error:
            self.call_from_thread(self.push_screen, Notice(title, str(error)))
            return
        self.poll_now.set()
        if then:
            self.call_from_thread(then, result)
