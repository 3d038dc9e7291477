"""Picking a preset."""

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, ClassVar

from textual import on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Button, OptionList, Static
from textual.widgets.option_list import Option

from agpt_tui.background import Background
from agpt_tui.dialogs import TextView
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.text import error_words, literal, one_line
from agpt_tui.widgets.chart import set_title

if TYPE_CHECKING:
    from agpt_core.experiment.catalogue import Listing


def _read_presets() -> "list[Listing]":
    """Runs in a thread, which also takes the slow imports off the first frame."""
    import agpt_tui.widgets.preset_card  # noqa: F401
    from agpt_core.experiment.catalogue import list_presets

    return list_presets()


class PresetsScreen(LabScreen):
    TAB = "presets"
    AUTO_FOCUS = "#presets"
    HELP = (
        "Launch quickstart first: it needs no download. To use your own text, pick a preset such "
        "as fast, and edit it or tune it. Times are estimates for this machine with all its cores "
        "free. The very first run also compiles for about ten seconds. Presets in ./presets are "
        "listed too."
    )
    TERMS = ("preset", "run", "arm", "seed", "baseline", "corpus", "held-out", "sweep", "search")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("l", "launch", "launch", tooltip="Launch the preset as it is"),
        Binding(
            "e", "edit", "edit, or use your text", tooltip="Change its corpus or settings first"
        ),
        Binding("u", "tune", "tune", tooltip="Search for better settings, and confirm them"),
        Binding("y", "try", "try", tooltip="Test each edit of it against its best so far"),
        Binding("v", "file", "its file", tooltip="Read its file"),
        Binding("f", "fetch", "fetch", show=False, tooltip="Download its corpus"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.options = OptionList(id="presets")
        self.card = Static(id="about")
        self.listings: dict[str, Listing] = {}
        self.background = Background(self, self._show_error)
        self.busy = False

    def compose_body(self) -> Iterable[Widget]:
        with Horizontal():
            yield titled(self.options, "Presets")
            with titled(Vertical(id="preset"), "Loading…"):
                yield VerticalScroll(self.card)
                with Horizontal(classes="buttons"):
                    yield Static(id="status")
                    yield Button("Fetch corpus", id="fetch", compact=True, action="screen.fetch")
                    yield Button("Tune…", id="tune", compact=True, action="screen.tune")
                    yield Button("Edit…", id="edit", compact=True, action="screen.edit")
                    yield Button(
                        "Launch", "primary", id="launch", compact=True, action="screen.launch"
                    )

    def on_screen_resume(self) -> None:
        self.call_after_refresh(self.background.run, _read_presets, self._set_listings)

    def on_resize(self) -> None:
        self.call_after_refresh(self._list)

    def _show_error(self, error: Exception) -> None:
        self.card.update(literal(error_words(error), "red"))

    def _set_listings(self, listings: "list[Listing]") -> None:
        self.listings = {listing.name: listing for listing in listings}
        self._list()

    def _list(self) -> None:
        if not self.listings:
            return
        from agpt_tui.widgets.preset_card import preset_line

        chosen = self.listing
        width = self.options.size.width - 1  # for the scrollbar
        options = []
        for topic, listings in groupby(self.listings.values(), lambda listing: listing.topic):
            options.append(Option(one_line(topic, "bold"), disabled=True))
            for listing in listings:
                line = preset_line(listing, width, with_question=self.has_class("-wide"))
                options.append(Option(line, id=listing.name))
        self.options.set_options(options)
        self.options.highlighted = self.options.get_option_index(chosen.name) if chosen else 1
        self._describe()

    @property
    def listing(self) -> "Listing | None":
        option = self.options.highlighted_option
        return self.listings.get(option.id or "") if option else None

    @on(OptionList.OptionHighlighted)
    def _describe(self) -> None:
        from agpt_core.experiment.preflight import corpora_to_fetch
        from agpt_tui.widgets.preset_card import preset_card

        if not (listing := self.listing):
            return
        plan = listing.plan
        title = listing.preset.title if listing.preset else ""
        set_title(self.query_one("#preset"), title or listing.name)
        self.card.update(preset_card(listing))
        self.query_one("#fetch").display = bool(plan and corpora_to_fetch([plan.runs[0].config]))
        self.query_one("#launch").disabled = not plan
        self.query_one("#tune").disabled = not listing.preset
        self.query_one("#edit").disabled = not listing.preset

    def on_option_list_option_selected(self) -> None:
        self.query_one("#launch").focus()

    def _status(self, text: str) -> None:
        self.busy = bool(text)
        self.query_one("#status", Static).update(one_line(text))

    def action_launch(self) -> None:
        from agpt_tui.launcher import LaunchOptions
        from agpt_tui.screens.launching import launch

        if (listing := self.listing) and listing.plan and not self.busy:
            self.options.focus()
            launch(self.app, LaunchOptions(listing.name), listing.plan, self._status)

    def action_edit(self) -> None:
        from agpt_tui.launcher import LaunchOptions
        from agpt_tui.screens.form import FormScreen

        if (listing := self.listing) and listing.preset:
            self.app.push_screen(FormScreen(listing.preset, LaunchOptions(listing.name)))

    def action_tune(self) -> None:
        from agpt_tui.launcher import LaunchOptions
        from agpt_tui.screens.form import FormScreen

        if (listing := self.listing) and listing.preset:
            request = LaunchOptions(listing.name).as_search(listing.preset)
            self.app.push_screen(FormScreen(listing.preset, request))

    def action_try(self) -> None:
        from agpt_tui.screens.history import open_history

        if listing := self.listing:
            open_history(self.app, listing.name)

    def action_file(self) -> None:
        if listing := self.listing:
            self.app.push_screen(TextView(f"{listing.name}.toml", listing.text))

    def action_fetch(self) -> None:
        from agpt_tui.screens.launching import fetch_corpora

        plan = self.listing.plan if self.listing else None
        if not plan or self.busy:
            return

        def fetch() -> None:
            try:
                fetch_corpora(self.app, plan, self._status)
            finally:
                self.app.call_from_thread(self._status, "")

        failure = "Nothing was fetched. Press e to pick another corpus"
        self.app.attempt(failure, fetch, lambda _: self._describe())
