"""The form's parts: a draft as lines, their help, and previews of the runs and the corpus."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual.message import Message
from textual.widgets import Static

from agpt_core.base.printable import counted
from agpt_core.experiment.config import schema
from agpt_core.experiment.plan import Plan
from agpt_core.experiment.settings import INPUT_KEYS, SECTIONS, Settings, merge, split_pin
from agpt_core.interactive.messages import Failure, Inspected, InspectRequest, Progress
from agpt_core.text.inspection import Inspection
from agpt_core.text.options import CorpusOptions
from agpt_core.text.sources import is_available
from agpt_tui.draft import Checked, Draft, Place, Section, as_typed
from agpt_tui.numerics import Numerics, Reply
from agpt_tui.styles import bar
from agpt_tui.text import literal, one_line, path_end


class _Option(NamedTuple):
    unset: str
    help: str


_SEARCH_OPTIONS = {
    "trials": _Option("20", "How many settings the search tries. Poor ones are pruned."),
    "each_arm": _Option(
        "false",
        "true gives every arm the same search, and compares the winners: the fair way to compare "
        "optimizers. false tunes only the baseline.",
    ),
    "metric": _Option("the loss", "The score to optimize, such as bpc or a plugin's."),
    "parallel": _Option("the free cores", "How many trials run at once."),
}
_LAUNCH_OPTIONS = {
    "seeds": _Option(
        "",
        "Each arm runs once for each random seed, as in 1,2,3. It takes two or more to tell a "
        "gain from noise.",
    ),
    "plugins": _Option(
        "none",
        "Python files with your own model, optimizer, schedule, method or score. They run only at "
        "launch, so type the names and keys that they add.",
    ),
    "name": _Option("none", "A name for the experiment, to use in place of its id."),
    "jobs": _Option("the free cores", "The maximum number of parallel runs."),
    "scheduler": _Option("this machine", "A Dask scheduler's address, as in tcp://host:8786."),
}
_OPTIONS = _SEARCH_OPTIONS | _LAUNCH_OPTIONS
_KEY_HELP = {
    "corpus.source": "The text to learn from: a file (text, JSONL, CSV, Parquet), a folder, or a "
    "corpus by name.",
    "corpus.field": "The table's column that holds the text. Several are joined by a blank line.",
    "until": "The last stage: build makes only a trie, sample writes a text from it, and eval "
    "trains and scores a model.",
}
_MORE_HELP = {
    "corpus.sha256": "Saving sets it. Remove it to accept the text as it is today.",
    "model.init": "With train.steps = 0 it is scored as it is, and otherwise trained further.",
    "eval.pairs": "Each pair is a good sentence and a bad one, and the model should prefer the "
    "good.",
    "train.flops": "As in 2e11. Arms of any size then get equal compute.",
    "train.tokens": "As in 2e6. Arms then get equal data.",
}
_ADD_LINES = {
    Section.COMMON: _Option(
        "set a key",
        "A key is a setting: a size, a budget, a tokenizer, the precision, minimal pairs. One that "
        "is not shown has its default.",
    ),
    Section.ARMS: _Option(
        "add an arm",
        "An arm is one variant under comparison: another setting, n-gram counts, or a pretrained "
        "model. Each gets a verdict against the baseline.",
    ),
    Section.SWEEP: _Option(
        "run every arm at several values of a key",
        "A sweep is a grid, as with model.d_model at 32,64. At each point, an arm is measured "
        "against the baseline at the same point.",
    ),
    Section.SEARCH: _Option(
        "tune a key",
        "A search tries settings on the validation slice, then confirms the best on fresh seeds. "
        "It takes the sweep's place.",
    ),
}


def help_for(key: str) -> str:
    """The description of a preset's key, or of an option of the search or the launch."""
    if key in _OPTIONS:
        return _OPTIONS[key].help
    if not (known := schema().get(key)):
        return "Not a built-in key. A plugin's is checked at launch."
    users = f"For {', '.join(known.users)}." if 0 < len(known.users) < 3 else ""
    words = _KEY_HELP.get(key) or known.field.description, _MORE_HELP.get(key), users
    return " ".join(filter(None, words))


def help_at(place: Place) -> str:
    if place.key:
        return help_for(place.key)
    if place.arm is None:
        return _ADD_LINES[place.section].help
    return (
        "An arm has the settings of every arm, except for the keys below its name. The baseline "
        "is the arm that the others are measured against."
    )


def value_in_effect(checked: Checked | None, place: Place) -> str:
    """What the runs have for a key, whether it is set or not. Empty if none uses it."""
    if place.key in _OPTIONS:
        return _OPTIONS[place.key].unset
    arms = checked.values if checked else {}
    runs = (run for arm, runs in arms.items() if place.arm in (None, arm) for run in runs)
    values = (as_typed(place.key, run[place.key]) for run in runs if run.get(place.key) is not None)
    return ",".join(dict.fromkeys(values))


def places_of(draft: Draft, unset: list[Place]) -> Iterator[Place]:
    """The form's lines: all that is set, and the fields in `unset`, which ask to be."""

    def keys(scope: Place) -> list[Place]:
        asked = [place.key for place in unset if place._replace(key="") == scope and place.key]
        return [scope._replace(key=key) for key in dict.fromkeys([*draft.table(scope), *asked])]

    def order(place: Place) -> tuple[bool, int]:
        section = place.key.partition(".")[0]
        return place.key != "corpus.source", SECTIONS.index(section) if section in SECTIONS else 9

    yield from sorted(keys(Place(Section.COMMON)), key=order)
    yield Place(Section.COMMON)
    for arm in draft.preset.arms:
        yield Place(Section.ARMS, arm=arm)
        yield from keys(Place(Section.ARMS, arm=arm))
    yield Place(Section.ARMS)
    if draft.is_search:
        yield from (Place(Section.SEARCH, key) for key in (*draft.space, "", *_SEARCH_OPTIONS))
    else:
        yield from (Place(Section.SWEEP, key) for key in (*draft.preset.sweep, ""))
        yield Place(Section.SEARCH)
    yield from (Place(Section.LAUNCH, key) for key in _LAUNCH_OPTIONS)


def _replaces(later: Settings, key: str) -> bool:
    """By the same key, or by one that undoes it, as steps do a budget."""
    return key in later or key not in merge({key: None}, later)


def _remark(draft: Draft, checked: Checked | None, place: Place) -> str:
    """Why a line does not do what it seems to."""
    if place.key == "plugins" and any(split_pin(plugin)[1] for plugin in draft.preset.plugins):
        return "as at its launch"
    if not (checked and checked.plan) or place.section not in (Section.COMMON, Section.ARMS):
        return ""
    if place.arm is not None and place.arm not in checked.values:
        if place.key:
            return ""
        is_repeat = place.arm in draft.arms_that_run
        return "will not run: set what differs" if is_repeat else "will not run: see each_arm"
    if place.key not in draft.table(place):
        return ""
    varied = draft.space if draft.is_search else draft.preset.sweep
    if _replaces(varied, place.key):
        return "the search starts from it" if draft.is_search else "unused: the sweep replaces it"
    arms = {arm: draft.preset.arms[arm].settings for arm in checked.values}
    others = [arm for arm in arms if place.arm is None and _replaces(arms[arm], place.key)]
    takers = [arm for arm in arms if place.arm in (None, arm) and arm not in others]
    if not takers:
        return "unused: every arm replaces it"
    is_known = place.key in schema() and not draft.preset.plugins and place.key != "train.patience"
    if is_known and not any(place.key in run for arm in takers for run in checked.values[arm]):
        return "unused"
    return f"replaced in {', '.join(others)}" if others else ""


def _as_it_is(draft: Draft, checked: Checked | None, place: Place) -> str:
    """For an arm with no keys of its own, its values of those that the others set."""
    keys = dict.fromkeys(key for arm in draft.preset.arms.values() for key in arm.settings)
    values = {key: value_in_effect(checked, place._replace(key=key)) for key in keys}
    words = [f"{key.rpartition('.')[2]} {value}" for key, value in values.items() if value]
    return ", ".join(words) or "just the settings above"


_GUTTER = 12
_KEY_WIDTH = 21


def line_at(draft: Draft, checked: Checked | None, place: Place, unset: str, width: int) -> Text:
    """What follows the section's name. `unset` is shown for a field that is not set."""
    remark = _remark(draft, checked, place)
    if place.key:
        indent = "" if place.arm is None else "  "
        line = one_line(f"{indent}{place.key} ".ljust(_KEY_WIDTH))
        value = draft.text(place)
        if place.key in (*INPUT_KEYS, "plugins"):
            value = path_end(value, width - _GUTTER - line.cell_len - len(remark) - 2)
        line.append(one_line(value, "bold") if value else one_line(unset, "dim italic"))
    elif place.arm is None:
        line = one_line(f"+ {_ADD_LINES[place.section].unset}", "italic")
    else:
        line = Text().append(one_line(place.arm, "bold underline"))
        if place.arm == draft.baseline and len(draft.preset.arms) > 1:
            line.append("  ◆ baseline")
        if not draft.table(place):
            remark = remark or _as_it_is(draft, checked, place)
    return line.append(one_line(f"  {remark}", "dim italic")) if remark else line


def gutter(place: Place, above: Place | None, *, is_wrong: bool) -> Text:
    name = "" if above and above.section is place.section else place.section.value
    return Text.assemble((name.ljust(_GUTTER - 2) + ("✗ " if is_wrong else "  "), "bold"))


_MAX_ROWS = 40


def render_runs(plan: Plan) -> RenderableType:
    """A line for each row that the comparison will have."""
    rows = Counter(
        (
            run.arm,
            " ".join(f"{k.rpartition('.')[2]}={as_typed(k, v)}" for k, v in run.point.items()),
        )
        for run in plan.runs
    )
    grid = Table.grid(padding=(0, 2))
    for (arm, point), count in list(rows.items())[:_MAX_ROWS]:
        grid.add_row(one_line(arm, "bold"), literal(point), one_line(counted(count, "run"), "dim"))
    return Group(grid, f"and {len(rows) - _MAX_ROWS:,} more") if len(rows) > _MAX_ROWS else grid


class CorpusPreview(Static):
    @dataclass
    class Changed(Message):
        pass

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.numerics = Numerics(self)
        self.options: CorpusOptions | None = None
        self.is_reading = False
        self.status = ""
        self.problem = ""
        self.inspection: Inspection | None = None

    def on_unmount(self) -> None:
        self.numerics.close()

    def show(self, options: CorpusOptions | None, *, afresh: bool = False) -> None:
        """With None, there is no corpus to read. `afresh` notices a file that has changed."""
        if options == self.options and (self.is_reading or not afresh):
            return
        if self.is_reading:  # it may be deep in a large folder
            self.numerics.close()
        self.options = options
        self.is_reading = False
        self.problem = ""
        self.inspection = None
        if options is None:
            self._show_status("")
        elif not all(map(is_available, options.sources())):
            self._show_status("The corpus is not downloaded yet. A launch fetches it.")
        else:
            self.is_reading = True
            self._show_status("Reading the corpus…")
            self.numerics.ask(InspectRequest(options))

    def _show_status(self, words: str) -> None:
        self.status = words
        found = self.inspection
        self.update(_render_inspection(found) if found else literal(words or self.problem, "dim"))
        self.post_message(self.Changed())

    def on_reply(self, reply: Reply) -> None:
        if not self.options or reply.request != InspectRequest(self.options):
            return
        answer = reply.answer
        self.is_reading = isinstance(answer, Progress)
        if isinstance(answer, Progress):
            self._show_status(f"{answer.note.capitalize()} {bar(answer.fraction, 20)}")
        elif isinstance(answer, Failure):
            self.problem = answer.message
            self._show_status("")
        elif isinstance(answer, Inspected):
            self.inspection = answer.inspection
            self._show_status(answer.inspection.summary)


def _render_inspection(inspection: Inspection) -> RenderableType:
    facts = Table.grid(padding=(0, 1))
    facts.add_column(style="dim", no_wrap=True)
    facts.add_column(overflow="fold")
    for name, fact in inspection.facts().items():
        facts.add_row(name, literal(fact))
    lines: list[RenderableType] = [facts]
    for part in inspection.parts:
        heading = Text.assemble("\n", (f"{part.name} ", "bold"), literal(part.summary()))
        lines += [heading, one_line(part.opening, "italic")]
    return Group(*lines)
