"""Looking inside a trie, and at the text that each method makes of it."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual import on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import Input, Select, Static

from agpt_core.base.printable import printable
from agpt_core.base.tables import Cell, Shown, Table
from agpt_core.experiment.settings import Settings
from agpt_core.interactive.messages import (
    Answer,
    Branches,
    BrowseRequest,
    Failure,
    NumericsRequest,
    Preview,
    PreviewRequest,
    ProfileRequest,
    Progress,
    TrieNode,
    TrieProfile,
)
from agpt_core.runs.reports.plots import Plot, profile_plot
from agpt_core.synthesis.methods import METHODS
from agpt_tui.charts.palette import colour
from agpt_tui.draft import as_typed, check_value, corpus_of, in_form_words, with_typed
from agpt_tui.glossary import meaning_of
from agpt_tui.numerics import Numerics, Reply
from agpt_tui.screens.base import LabScreen, titled
from agpt_tui.screens.editing import Question, ask_value
from agpt_tui.screens.presets import open_start
from agpt_tui.styles import bar
from agpt_tui.text import literal, one_line, path_end
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.fields import Field
from agpt_tui.widgets.form import help_for
from agpt_tui.widgets.hints import Hint, hint_line
from agpt_tui.widgets.tables import ResultsTable

_PREVIEW_TOKENS = 2400
_MAX_FOLLOWED_BYTES = 2_000_000
_DEFAULTS: Settings = {"corpus.source": "python-docs", "trie.depth": 32}


class _Walk(NamedTuple):
    summary: str
    settings: Settings


def _walks() -> dict[str, _Walk]:
    """Each method, and each variant that it declares."""
    walks = {}
    for method in METHODS:
        plain: Settings = {"synth.method": method.name}
        walks[method.name] = _Walk(method.summary, plain)
        for variant in method.variants:
            changed = {f"synth.{name}": value for name, value in variant.options.items()}
            walks[f"{method.name} {variant.name}"] = _Walk(variant.summary, plain | changed)
    return walks


def _is_small_file(path: str) -> bool:
    return os.path.isfile(path) and Path(path).stat().st_size <= _MAX_FOLLOWED_BYTES  # noqa: PTH113


class TrieScreen(LabScreen):
    TAB = "trie"
    AUTO_FOCUS = "#children"
    HELP = (
        "The trie holds every substring of the whole text, to its depth. A run's trie leaves out "
        "the held-out part, and so is smaller. Near the root, paths branch. "
        "Deeper down, most occur only once: that last node is a cap, and its edge a tunnel. "
        "Entropy and forks are drawn as a share of their peak.\n\n"
        "A walk goes down a path, then makes a transition back to the top. wrap re-enters at the "
        "symbol that follows the tunnel. A wormhole jumps at the cap, to a symbol of its own path, "
        "and may skip the tunnel.\n\n"
        "Type \\n in the prefix for a newline. Enter on a child follows it."
    )
    TERMS = ("trie", "depth", "mass", "entropy", "edge", "cap", "tunnel", "D*", "density", "routed")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "prefix", "prefix", tooltip="Type a prefix"),
        Binding("backspace", "up", "up", tooltip="Go up one symbol"),
        Binding("m", "next_method", "method", tooltip="Preview the next method"),
        Binding(
            "s", "sample", "sample to a file", tooltip="Write a sample of this method to a file"
        ),
        Binding("n", "reseed", "another", tooltip="Preview another sample"),
        Binding("o", "ask('corpus.source')", show=False, tooltip="Open a corpus"),
        Binding("c", "ask('corpus.field')", show=False, tooltip="Choose a table's column"),
        Binding("d", "ask('trie.depth')", show=False, tooltip="Set the trie's depth"),
        Binding("e", "ask('corpus.encoding')", show=False, tooltip="Set the corpus's encoding"),
        Binding("escape", "focus_children", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.numerics = Numerics(self)
        self.walks = _walks()
        self.seed = 0
        self.settings = _DEFAULTS
        self.replies: dict[type[NumericsRequest], Answer] = {}
        self.drawn_in = ""
        """The theme."""
        self.followed = ""
        self.selection: str | None = None

    def compose_body(self) -> Iterable[Widget]:
        yield Static(id="trie-source")
        with Horizontal(id="inside"):
            yield titled(Chart("profile"), "Depth profile")
            with titled(Vertical(id="browser"), "Browse"):
                yield Field(placeholder="[/] type a prefix", id="prefix", select_on_focus=False)
                yield Static(id="node")
                yield ResultsTable("children")
        with titled(Vertical(id="walks"), "Synthetic text"):
            with Horizontal(classes="controls"):
                yield Select(
                    [(name, name) for name in self.walks],
                    allow_blank=False,
                    id="method",
                    compact=True,
                )
                markers = [("unmarked jumps", False), ("marked jumps", True)]
                yield Select(markers, allow_blank=False, id="marker", compact=True)
                yield Static(id="key")
            yield VerticalScroll(Static(id="walk"))

    def on_mount(self) -> None:
        self._follow_selection()
        self._open()

    def _follow_selection(self) -> bool:
        """To a run that built a trie, or read a small file. Another's corpus may be too large."""
        app = self.app
        if app.selection == self.selection:
            return False
        self.selection = app.selection
        runs = app.snapshot.by_experiment.get(app.experiment or "", [])
        run = app.selected_run or next(iter(runs), None)
        if not (run and (run.metrics.radix_count or _is_small_file(run.config.corpus))):
            return False
        before, own = self.settings, run.config.settings
        depth = own.get("trie.depth") or _DEFAULTS["trie.depth"]
        experiment = app.snapshot.experiments[run.experiment]
        self.settings = corpus_of(experiment, run) | {"trie.depth": depth}
        return self.settings != before

    def on_unmount(self) -> None:
        self.numerics.close()

    def on_resize(self) -> None:
        self._show_source()

    def _show_source(self) -> None:
        shown = {key: as_typed(key, value) for key, value in self.settings.items()}
        corpus = path_end(shown["corpus.source"], self.size.width // 3)
        hints = [
            Hint("o", f"corpus: {corpus}", "screen.ask('corpus.source')"),
            Hint("d", f"depth: {shown['trie.depth']}", "screen.ask('trie.depth')"),
            Hint("c", f"column: {shown.get('corpus.field', 'auto')}", "screen.ask('corpus.field')"),
            Hint("e", shown.get("corpus.encoding", "utf-8"), "screen.ask('corpus.encoding')"),
        ]
        hints = [hint._replace(words=printable(hint.words, one_line=True)) for hint in hints]
        self.query_one("#trie-source", Static).update(hint_line(hints, self.size.width or 80))

    def action_ask(self, key: str, problem: str = "") -> None:
        def typed(text: str) -> Settings:
            settings = _DEFAULTS | with_typed(self.settings, key, text)
            check_value(settings, key)
            return settings

        def answered(text: str) -> None:
            self.settings = typed(text)
            self._open()

        value = as_typed(key, self.settings[key]) if key in self.settings else ""
        question = Question(key, help_for(key), value, typed, problem=problem)
        ask_value(self.app, key, self.settings, question, answered)

    def _ask_what_is_unclear(self, message: str) -> None:
        """If the corpus needs a setting to be read, open that field."""
        if self.is_active and (needed := re.search(r"Set (corpus\.\w+)=", message)):
            self.action_ask(needed[1], "" if needed[1] == "corpus.field" else f"✗ {message}")

    def action_sample(self) -> None:
        open_start(self.app, "sample", self._walk_settings())

    def _open(self) -> None:
        self._show_source()
        self.replies = {}
        self.query_one(ResultsTable).clear()
        # One trie's figures must not stand under another's name.
        for name in ("#node", "#walk"):
            self.query_one(name, Static).update("")
        self.query_one("#walks").border_title = "Synthetic text"
        self._show_no_profile("Building the trie… The first time, this compiles too.")
        self.numerics.ask(ProfileRequest(self.settings))
        self._browse()
        self._preview()
        self.action_focus_children()

    def _show_no_profile(self, why: str) -> None:
        chart = self.query_one("#profile", Chart)
        chart.plot(Plot(title="Depth profile", empty=why))
        chart.border_subtitle = ""

    def _prefix(self) -> str:
        """A followed path is kept as it was, since the field only draws its control characters."""
        typed = self.query_one("#prefix", Input).value
        drawn = printable(self.followed, one_line=True)
        kept = self.followed if typed.startswith(drawn) else ""
        rest = typed.removeprefix(drawn)
        return kept + rest.replace("\\n", "\n").replace("↵", "\n")

    @on(Input.Changed, "#prefix")
    def _browse(self) -> None:
        self.numerics.ask(BrowseRequest(self.settings, self._prefix()))

    @property
    def _walk(self) -> _Walk:
        return self.walks[str(self.query_one("#method", Select).value)]

    def _walk_settings(self) -> Settings:
        marker = {"synth.marker": True} if self.query_one("#marker", Select).value else {}
        return self.settings | self._walk.settings | marker

    @on(Select.Changed)
    def _preview(self) -> None:
        self.query_one("#walks").border_subtitle = self._walk.summary
        self.numerics.ask(PreviewRequest(self._walk_settings(), _PREVIEW_TOKENS, self.seed))

    def on_reply(self, reply: Reply) -> None:
        if not isinstance(answer := reply.answer, Progress):
            self.replies[type(reply.request)] = answer
            self._draw(type(reply.request), answer)
            if isinstance(answer, Failure) and isinstance(reply.request, ProfileRequest):
                self._ask_what_is_unclear(answer.message)
        elif isinstance(reply.request, PreviewRequest):
            words = f"{answer.note or 'building'} {bar(answer.fraction, 20)}"
            self.query_one("#walk", Static).update(literal(words))

    def show_snapshot(self) -> None:
        if self._follow_selection():
            self._open()
        if self.drawn_in != self.app.theme:
            self.drawn_in = self.app.theme
            for asked, answer in self.replies.items():
                self._draw(asked, answer)

    def _styles(self) -> dict[str, str]:
        dark = self.app.current_theme.dark
        return {
            "branching": f"bold {colour(0, dark)}",
            "tunnel": f"italic {colour(1, dark)}",
            "transition": f"reverse {colour(3, dark)}",
        }

    def _draw(self, asked: type[NumericsRequest], answer: Answer) -> None:
        match answer:
            case TrieProfile():
                self._draw_profile(answer)
            case Branches():
                self._draw_branches(answer)
            case Preview():
                self._draw_preview(answer)
            case Failure() if asked is ProfileRequest:
                self._show_no_profile("No trie. Press o to open a corpus.")
            case Failure(message) if asked is BrowseRequest:
                has_trie = not isinstance(self.replies.get(ProfileRequest), Failure)
                self.query_one("#node", Static).update(literal(message if has_trie else "", "red"))
                self.query_one(ResultsTable).clear()
            case Failure(message):
                self.query_one("#walk", Static).update(literal(in_form_words(message), "red"))

    def _draw_profile(self, profile: TrieProfile) -> None:
        chart = self.query_one("#profile", Chart)
        branching = 100 * profile.branching
        chart.plot(profile_plot(profile.nodes, profile.entropy, branching, profile.d_star))
        chart.border_subtitle = f"{profile.radix_count:,} nodes, {profile.caps:,} caps"

    def _edge(self, node: TrieNode) -> Text:
        style = self._styles()["tunnel" if node.is_cap else "branching"]
        return one_line(node.edge.replace(" ", "␣"), style)

    def _about(self, node: TrieNode | None) -> Text:
        if not node:
            return Text("No path of the trie begins so.", "dim")
        kind = "a cap; tunnel" if node.is_cap else f"entropy {node.entropy:.2f}"
        if node.edge and not node.is_cap:
            kind += ", then"
        return Text.assemble(f"mass {node.mass:,}, {kind} ", self._edge(node))

    def _draw_branches(self, branches: Branches) -> None:
        self.query_one("#node", Static).update(self._about(branches.node))
        table = self.query_one(ResultsTable)
        rows = list(map(_child_row, branches.children))
        table.show(Table(title="", columns=["mass", "entropy", "edge"], rows=rows, note=""))
        table.move_to(0)
        table.go_to_column(table.column)

    def _draw_preview(self, preview: Preview) -> None:
        styles = self._styles()
        spans = [(printable(text, one_line=True), styles[part]) for part, text in preview.spans]
        self.query_one("#walk", Static).update(Text.assemble(*spans))
        key = Text(" ").join(Text(part, style) for part, style in styles.items())
        self.query_one("#key", Static).update(key)
        density = f"{preview.density:.1f} tokens between jumps (density)"
        title = f"Synthetic text: {density}, {preview.routed_share:.0%} routed"
        self.query_one("#walks").border_title = title

    def _go_to(self, path: str) -> None:
        self.followed = path
        field = self.query_one("#prefix", Input)
        field.value = printable(path, one_line=True)
        field.cursor_position = len(field.value)

    @on(ResultsTable.Chosen)
    def _follow(self, event: ResultsTable.Chosen) -> None:
        branches = self.replies.get(BrowseRequest)
        if isinstance(branches, Branches) and event.row < len(branches.children):
            self._go_to(branches.children[event.row].path)

    @on(ResultsTable.ColumnChanged)
    def _explain(self, event: ResultsTable.ColumnChanged) -> None:
        words = f"{event.heading}: {meaning_of(event.heading)}"
        self.query_one("#browser").border_subtitle = one_line(words)

    def action_up(self) -> None:
        self._go_to(self._prefix()[:-1])

    def action_prefix(self) -> None:
        self.query_one("#prefix").focus()

    @on(Input.Submitted, "#prefix")
    def action_focus_children(self) -> None:
        self.query_one(ResultsTable).focus()

    def action_next_method(self) -> None:
        select = self.query_one("#method", Select)
        names = list(self.walks)
        select.value = names[(names.index(str(select.value)) + 1) % len(names)]

    def action_reseed(self) -> None:
        self.seed += 1
        self._preview()


def _child_row(child: TrieNode) -> list[Cell]:
    entropy = Shown("cap" if child.is_cap else f"{child.entropy:.2f}", child.entropy)
    return [child.mass, entropy, child.edge.replace(" ", "␣")]
