"""Picking a preset."""

from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from rich.text import Text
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
from agpt_tui.widgets.hints import set_title

if TYPE_CHECKING:
    from agpt_core.experiment.catalogue import Listing
    from agpt_tui.shell import Shell


class _Start(NamedTuple):
    """A design that begins from nothing."""

    label: str
    about: str
    seeds: list[int]
    settings: dict[str, Any]


_STARTS = {
    "comparison": _Start(
        "Design a comparison",
        "Does your change help?\n\nPick a text of your own, add an arm for each variant, and "
        "launch. An arm may have another optimizer, size or budget, or be a pretrained model. "
        "Each gets a verdict against the baseline.\n\nTo start from a preset instead, move to it "
        "and press e.",
        [1, 2, 3],
        {"train.steps": 500},
    ),
    "trie": _Start(
        "Build a trie",
        "What does the trie of your text look like?\n\nIt is built and measured, and nothing is "
        "trained. To browse one, press 4.",
        [1],
        {"trie.depth": 32, "until": "build"},
    ),
    "sample": _Start(
        "Sample from a trie",
        "What text does a trie write?\n\nThe trie of your text is built and walked, and the "
        "sample is written to a file. Nothing is trained.",
        [1],
        {"trie.depth": 32, "synth.method": "wrap", "synth.tokens": 1_000_000, "until": "sample"},
    ),
}
_START = "/"
"""Begins the id of a start's option, as it cannot that of a preset."""


def open_start(app: "Shell", name: str, settings: dict[str, Any] | None = None) -> None:
    """Open the form on a new comparison, trie or sample, with `settings` or the selected text."""
    from agpt_core.experiment.presets import Arm, Preset
    from agpt_tui.draft import Draft, corpus_of
    from agpt_tui.screens.form import FormScreen

    start = _STARTS[name]
    runs = app.snapshot.by_experiment.get(app.experiment or "")
    if runs and not settings:
        run = app.selected_run or runs[0]
        settings = corpus_of(app.snapshot.experiments[run.experiment], run)
        if "trie.depth" in start.settings and run.metrics.radix_count:
            settings["trie.depth"] = run.config.settings["trie.depth"]
    given = start.settings | (settings or {})
    arms = {"default" if name == "comparison" else name: Arm()}
    app.push_screen(
        FormScreen(Draft(Preset(name=name, seeds=start.seeds, settings=given, arms=arms)))
    )


def _read_presets() -> "list[Listing]":
    """Runs in a thread, which also takes the slow imports off the first frame."""
    import agpt_tui.widgets.preset_card  # noqa: F401
    from agpt_core.experiment.catalogue import list_presets

    return list_presets()


class PresetsScreen(LabScreen):
    TAB = "presets"
    AUTO_FOCUS = "#presets"
    HELP = (
        "Launch quickstart first: it needs no download. To ask a question of your own, press n, or "
        "edit a preset. Times are estimates for this machine with all its cores "
        "free. The very first run also compiles for about ten seconds. Presets in ./presets are "
        "listed too."
    )
    TERMS = ("preset", "run", "arm", "seed", "baseline", "corpus", "held-out", "sweep", "search")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("l", "launch", "launch", tooltip="Launch the preset as it is"),
        Binding("n", "new", "new comparison", tooltip="Design a comparison from nothing"),
        Binding("e", "edit", "edit", tooltip="Change its corpus, settings or arms first"),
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

        chosen = self.options.highlighted_option
        width = self.options.size.width - 1  # for the scrollbar
        options = [Option(one_line("New", "bold"), disabled=True)]
        options += [Option(f" + {start.label}", _START + name) for name, start in _STARTS.items()]
        for topic, listings in groupby(self.listings.values(), lambda listing: listing.topic):
            options.append(Option(one_line(topic, "bold"), disabled=True))
            for listing in listings:
                line = preset_line(listing, width, with_question=self.has_class("-wide"))
                options.append(Option(line, id=listing.name))
        self.options.set_options(options)
        ids = [option.id for option in options]
        wanted = chosen.id if chosen and chosen.id in ids else next(iter(self.listings))
        self.options.highlighted = ids.index(wanted)
        self._describe()

    @property
    def listing(self) -> "Listing | None":
        option = self.options.highlighted_option
        return self.listings.get(option.id or "") if option else None

    @property
    def start(self) -> str | None:
        option = self.options.highlighted_option
        return option.id[1:] if option and option.id and option.id.startswith(_START) else None

    @on(OptionList.OptionHighlighted)
    def _describe(self) -> None:
        from agpt_core.experiment.preflight import corpora_to_fetch
        from agpt_tui.widgets.preset_card import preset_card

        for button in self.query("#fetch, #tune, #launch"):
            button.display = not self.start
        self.query_one("#edit", Button).label = "Start…" if self.start else "Edit…"
        if self.start:
            set_title(self.query_one("#preset"), _STARTS[self.start].label)
            question, _, rest = _STARTS[self.start].about.partition("\n")
            self.card.update(
                Text.assemble((question, "bold"), f"\n{rest}\n\nPress Enter to start.")
            )
            self.query_one("#edit").disabled = False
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
        if self.start:
            self.action_edit()
        else:
            self.query_one("#launch").focus()

    def _status(self, text: str) -> None:
        self.busy = bool(text)
        self.query_one("#status", Static).update(one_line(text))

    def action_launch(self) -> None:
        from agpt_tui.launcher import run_detached
        from agpt_tui.screens.launching import launch

        if self.start:
            self.action_edit()
        elif (listing := self.listing) and listing.plan and not self.busy:
            self.options.focus()
            start = partial(run_detached, ["run", listing.name])
            launch(self.app, listing.plan, start, self._status)

    def action_new(self) -> None:
        open_start(self.app, "comparison")

    def action_edit(self, tune: bool = False) -> None:
        from agpt_tui.draft import Draft
        from agpt_tui.screens.form import FormScreen

        if self.start:
            open_start(self.app, self.start)
        elif (listing := self.listing) and listing.preset:
            draft = Draft(listing.preset.model_copy(deep=True))
            if tune:
                draft.start_search()
            self.app.push_screen(FormScreen(draft))

    def action_tune(self) -> None:
        self.action_edit(tune=True)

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
