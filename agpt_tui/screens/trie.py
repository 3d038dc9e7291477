"""Looking inside a trie, and at the text that each method makes of it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from rich.text import Text
from textual import on
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.widget import Widget
from textual.widgets import DataTable, Input, Label, Select, Static

from agpt_core.base.errors import InputError
from agpt_core.base.printable import printable
from agpt_core.base.tables import Table
from agpt_core.experiment.keys import parse_value
from agpt_core.synthesis.methods import METHODS
from agpt_core.text.sources import locate
from agpt_tui.numerics import Answer, Numerics
from agpt_tui.screens.base import LabScreen, literal, one_line, titled
from agpt_tui.styles import bar
from agpt_tui.widgets.canvas import Plot, Series
from agpt_tui.widgets.chart import Chart
from agpt_tui.widgets.palette import look
from agpt_tui.widgets.tables import ResultsTable


def _variants() -> dict[str, dict[str, Any]]:
    variants: dict[str, dict[str, Any]] = {}
    for method in (method for method in METHODS if method.walks):
        plain = {"synth.method": method.name}
        variants[method.name] = plain
        if "tunnel" in method.options.model_fields:
            variants[f"{method.name} skip"] = {**plain, "synth.tunnel": "skip"}
        if "space_cut" in method.options.model_fields:
            variants[f"{method.name} space_cut"] = {**plain, "synth.space_cut": True}
    return variants


class TrieScreen(LabScreen):
    TAB = "trie"
    AUTO_FOCUS = "#children"
    HELP = (
        "The trie holds every stretch of the text, to its depth. Near the root, paths branch. "
        "Deeper "
        "down, most occur only once: that last node is a cap, and its edge a tunnel. D* is where "
        "branching has all but ended. Entropy and forks are drawn as a share of their peak.\n\nA "
        "walk goes down a path, then makes a transition back to the "
        "top. wrap re-enters at the symbol that follows the tunnel. A wormhole jumps at the cap, "
        "to a "
        "symbol of its own path, and may skip the tunnel.\n\nType \\n in the prefix for a newline. "
        "Enter on a child follows it."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "prefix", "prefix", tooltip="Type a prefix"),
        Binding("backspace", "up", "up", tooltip="Go up one symbol"),
        Binding("m", "next_method", "method", tooltip="Preview the next method"),
        Binding("n", "reseed", "new sample", tooltip="Preview another sample"),
        Binding("escape", "focus_children", show=False),
    ]

    def __init__(self) -> None:
        super().__init__()
        self.numerics, self.variants, self.seed = Numerics(self), _variants(), 0
        self.settings: dict[str, Any] = {}
        self.answers: dict[str, dict[str, Any]] = {}
        self.drawn_in = self.followed = ""

    def compose_body(self) -> Iterable[Widget]:
        with Horizontal(classes="controls"):
            yield Label("corpus")
            yield Input("python-docs", id="corpus", classes="source", compact=True)
            yield Label("encoding")
            yield Input("utf-8", id="encoding", classes="source short", compact=True)
            yield Label("depth")
            yield Input("32", type="integer", id="depth", classes="source short", compact=True)
        with Horizontal(id="inside"):
            yield titled(Chart("profile"), "Depth profile")
            with titled(Vertical(id="browser"), "Browse"):
                yield Input(
                    placeholder="/ type a prefix", id="prefix", compact=True, select_on_focus=False
                )
                yield Static(id="node")
                yield ResultsTable("children")
        with titled(Vertical(id="walks"), "Synthetic text"):
            with Horizontal(classes="controls"):
                yield Select(
                    [(name, name) for name in self.variants],
                    allow_blank=False,
                    id="method",
                    compact=True,
                )
                markers = [("no marker", False), ("marker", True)]
                yield Select(markers, allow_blank=False, id="marker", compact=True)
                yield Static(id="key")
            yield VerticalScroll(Static(id="preview"))

    def on_mount(self) -> None:
        self._open()

    def on_unmount(self) -> None:
        self.numerics.close()

    @on(Input.Submitted, ".source")
    def _open(self) -> None:
        corpus, encoding, depth = (
            self.query_one(f"#{name}", Input).value.strip()
            for name in ("corpus", "encoding", "depth")
        )
        try:
            source = locate(corpus or "python-docs", Path.cwd())
        except InputError as error:
            return self.app.tell(str(error), error=True)
        self.settings = {
            "corpus.source": source,
            "corpus.encoding": encoding,
            "trie.depth": parse_value("trie.depth", depth),
        }
        self.answers = {}
        self.query_one(ResultsTable).clear()
        self.query_one("#profile", Chart).plot(
            Plot(empty="Building the trie… The first time, this compiles too.")
        )
        self.numerics.ask("profile", settings=self.settings)
        self._browse()
        self._preview()
        self.action_focus_children()

    def _prefix(self) -> str:
        """A followed path is kept as it was, since the field only draws its control characters."""
        typed, drawn = (
            self.query_one("#prefix", Input).value,
            printable(self.followed, one_line=True),
        )
        kept, rest = (
            (self.followed, typed[len(drawn) :]) if typed.startswith(drawn) else ("", typed)
        )
        return kept + rest.replace("\\n", "\n").replace("↵", "\n")

    @on(Input.Changed, "#prefix")
    def _browse(self) -> None:
        self.numerics.ask("browse", settings=self.settings, prefix=self._prefix())

    @on(Select.Changed)
    def _preview(self) -> None:
        variant = self.variants[str(self.query_one("#method", Select).value)]
        settings = {
            **self.settings,
            **variant,
            "synth.marker": self.query_one("#marker", Select).value,
        }
        self.query_one("#walks").border_subtitle = METHODS[variant["synth.method"]].summary
        self.numerics.ask("preview", settings=settings, tokens=2400, seed=self.seed)

    def on_answer(self, answer: Answer) -> None:
        reply = answer.reply
        if "progress" in reply and answer.kind == "preview":
            self.query_one("#preview", Static).update(
                literal(f"{reply['note'] or 'building'} {bar(reply['progress'], 20)}")
            )
        elif "progress" not in reply:
            self.answers[answer.kind] = reply
            self._draw(answer.kind)

    def show_snapshot(self) -> None:
        if self.drawn_in != self.app.theme:
            self.drawn_in = self.app.theme
            for kind in self.answers:
                self._draw(kind)

    def _styles(self) -> dict[str, str]:
        dark = self.app.current_theme.dark
        return {
            "branching": f"bold {look(0, dark).colour}",
            "tunnel": f"italic {look(1, dark).colour}",
            "transition": f"reverse {look(3, dark).colour}",
        }

    def _draw(self, kind: str) -> None:
        reply = self.answers[kind]
        if "error" not in reply:
            {
                "profile": self._draw_profile,
                "browse": self._draw_node,
                "preview": self._draw_preview,
            }[kind](reply)
        elif kind == "profile":
            self.query_one("#profile", Chart).plot(
                Plot(empty="No trie. Change the corpus above, and press Enter.")
            )
        else:
            self.query_one("#node" if kind == "browse" else "#preview", Static).update(
                literal(reply["error"], "red")
            )
            if kind == "browse":
                self.query_one(ResultsTable).clear()

    def _draw_profile(self, reply: dict[str, Any]) -> None:
        depth, nodes, _, entropy, branching = np.array(reply["rows"], float).T
        nodes[-1] = 0  # the leaves would dwarf the rest
        curves = {"branching %": branching, "entropy": entropy, "forks": nodes}
        series, legend = [], []
        for slot, (name, values) in enumerate(curves.items()):
            (colour, mark), scaled = (
                look(slot, self.app.current_theme.dark),
                values * (100 / (values.max() or 1) if slot else 1),
            )
            marked = slice(2 * slot + 2, None, 8)
            series += [
                Series(depth, scaled, colour),
                Series(depth[marked], scaled[marked], colour, mark),
            ]
            legend.append((mark, name, colour))
        chart = self.query_one("#profile", Chart)
        chart.plot(Plot(series[::-1], legend, (1, depth[-1]), (0, 100), rule=reply["d_star"]))
        chart.border_title = f"Depth profile: D* {reply['d_star'] or f'beyond {depth[-1]:.0f}'}"
        chart.border_subtitle = f"{reply['radix_count']:,} nodes, {reply['caps']:,} caps"

    def _draw_node(self, reply: dict[str, Any]) -> None:
        node, styles = reply["node"], self._styles()
        about = Text("No path of the trie begins so.", "dim")
        if node:
            kind = (
                "a cap; tunnel"
                if node["cap"]
                else f"entropy {node['entropy']:.2f}" + ", then" * bool(node["edge"])
            )
            rest = one_line(
                node["edge"].replace(" ", "␣"), styles["tunnel" if node["cap"] else "branching"]
            )
            about = Text.assemble(f"mass {node['mass']:,}, {kind} ", rest)
        self.query_one("#node", Static).update(about)
        table = self.query_one(ResultsTable)
        table.show(Table(title="", columns=["mass", "entropy", "edge"], rows=[], note=""))
        table.fixed_columns = 0
        for child in reply["children"]:
            edge = one_line(
                child["edge"].replace(" ", "␣"), styles["tunnel" if child["cap"] else "branching"]
            )
            entropy = (
                Text("cap", styles["tunnel"]) if child["cap"] else Text(f"{child['entropy']:.2f}")
            )
            table.add_row(Text(f"{child['mass']:,}", justify="right"), entropy, edge)

    def _draw_preview(self, reply: dict[str, Any]) -> None:
        styles = self._styles()
        spans = [(printable(text, one_line=True), styles[part]) for part, text in reply["spans"]]
        self.query_one("#preview", Static).update(Text.assemble(*spans))
        self.query_one("#key", Static).update(
            Text(" ").join(Text(*pair) for pair in styles.items())
        )
        self.query_one(
            "#walks"
        ).border_title = (
            f"Synthetic text: density {reply['density']:.1f}, {reply['routed_share']:.0%} routed"
        )

    def _go_to(self, path: str) -> None:
        self.followed, field = path, self.query_one("#prefix", Input)
        field.value = printable(path, one_line=True)
        field.cursor_position = len(field.value)

    @on(DataTable.RowSelected)
    def _follow(self, event: DataTable.RowSelected) -> None:
        for child in self.answers.get("browse", {}).get("children", [])[event.cursor_row :][:1]:
            self._go_to(child["path"])

    def action_up(self) -> None:
        self._go_to(self._prefix()[:-1])

    def action_prefix(self) -> None:
        self.query_one("#prefix").focus()

    @on(Input.Submitted, "#prefix")
    def action_focus_children(self) -> None:
        self.query_one(ResultsTable).focus()

    def action_next_method(self) -> None:
        select, names = self.query_one("#method", Select), list(self.variants)
        select.value = names[(names.index(str(select.value)) + 1) % len(names)]

    def action_reseed(self) -> None:
        self.seed += 1
        self._preview()
