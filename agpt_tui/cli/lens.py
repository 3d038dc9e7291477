"""`agpt lens`: each token's loss, and where two models differ."""

import math
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from agpt_tui.cli.parameters import Encoding, Model, Plugins, Vocab

if TYPE_CHECKING:
    from agpt_core.lens.comparison import Lens
    from agpt_core.lens.findings import Breakdown, Losses, TokenizedText


def lens(
    model: Model,
    other: Annotated[str | None, Argument(help="A second model, to compare it with.")] = None,
    text: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="The text to score, in full. [default: the text that MODEL was scored on]",
        ),
    ] = None,
    passages: Annotated[
        int, Option(min=0, max=100, help="How many of the best and of the worst passages to print.")
    ] = 3,
    encoding: Encoding = None,
    vocab: Vocab = None,
    plugins: Plugins = None,
    as_json: Annotated[bool, Option("--json", help="List each scored token's loss.")] = False,
) -> None:
    """Show per-token loss over a text, or where two models differ."""
    from agpt_core.base.errors import InputError
    from agpt_core.lens.comparison import Lens
    from agpt_core.lens.subjects import open_subject, scored_text, whole_text
    from agpt_core.runs.store import Store
    from agpt_tui.cli.launching import read_settings
    from agpt_tui.cli.output import print_json, say
    from agpt_tui.cli.progress import preparing

    reading = read_settings(None, {"corpus.encoding": encoding, "corpus.vocab": vocab})
    if reading and not text:
        raise InputError("--encoding and --vocab say how to read a text.", "Name it: --text FILE.")
    store = Store()
    first = open_subject(store, model, tuple(plugins or ()))
    second = open_subject(store, other, tuple(plugins or ())) if other else None
    choice = whole_text(first, text, reading) if text else scored_text(first, second)
    with preparing() as workspace:
        opened = Lens(first, second, choice, workspace)
        losses = opened.losses()
        breakdown = None if as_json else opened.breakdown(losses)
    for note in opened.text.notes:
        say(f"Note: {note}", "yellow")
    if breakdown:
        _print_findings(opened, losses, breakdown, passages)
    else:
        print_json(_records(opened.text, losses))


def _records(text: "TokenizedText", losses: "Losses") -> list[dict[str, Any]]:
    from agpt_core.text.symbols import END, SEPARATOR

    bounds = [*text.starts.tolist(), len(text.text)]
    others = [None] * len(text) if losses.other_nll is None else losses.other_nll.tolist()
    rows = zip(pairwise(bounds), losses.nll.tolist(), others, strict=True)
    return [
        {"token": text.text[start:stop].replace(END, SEPARATOR), "nll": nll, "other_nll": other}
        for (start, stop), nll, other in rows
        if not math.isnan(nll)
    ]


def _print_findings(opened: "Lens", losses: "Losses", breakdown: "Breakdown", most: int) -> None:
    from agpt_core.base.printable import printable
    from agpt_core.lens.comparison import extremes
    from agpt_core.lens.findings import breakdown_table, passage_words, summary
    from agpt_tui.charts.shading import Scale, character_bands, shaded
    from agpt_tui.cli.output import console, print_line, print_tables, say

    text = opened.text
    names = [scorer.subject.name for scorer in (opened.first, opened.other) if scorer]
    for note in opened.training_notes():
        say(f"Note: {note}", "yellow")
    print_line(f"{text.title}: {len(text):,} tokens", "bold")
    print_line(summary(names, losses) + "\n")
    print_tables([breakdown_table(breakdown)])
    out = console()
    # The terminal's background is unknown, so the shading is by weight and underlining.
    scale = Scale(is_gap=len(names) > 1, dark=True, in_colour=False)
    bands = character_bands(text, losses.gap, scale)
    found = extremes(text, losses)
    for is_gain, ranked in ((True, found.gains), (False, found.losses)):
        for passage in ranked[:most]:
            characters = text.characters(passage.tokens)
            part = slice(characters.start, characters.stop)
            words = passage_words(names, passage, is_gain=is_gain)
            print_line(f"At token {passage.start + 1:,}, {words}:")
            out.print("   ", shaded(text.text[part], bands[part], scale), soft_wrap=True)
    if most and out.is_terminal:
        out.print(scale.key(*map(printable, (names[0], names[-1]))))
