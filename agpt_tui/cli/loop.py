"""Commands for the research loop: try, history and confirm."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from agpt_core.base.limits import DEFAULT_TRY_SEEDS
from agpt_tui.cli.parameters import Encoding, Force, Jobs, Json, OtherCorpus, Sets

if TYPE_CHECKING:
    from agpt_core.runs.loop import Progress

_Tried = Annotated[str, Argument(help="A preset's name or path, or the id of one of its versions.")]
_EXIT_STATUS = {"first": 0, "keep": 0, "discard": 3, "undecided": 4}


def _progress() -> "Progress":
    from functools import partial

    from agpt_core.runs.loop import Progress
    from agpt_tui.cli.launching import follow, prepare
    from agpt_tui.cli.output import say

    wait = partial(follow, to_continue="run the same command again.")
    return Progress(lambda line: say(line, "yellow" if "Note:" in line else "bold"), prepare, wait)


def try_(
    preset: Annotated[str, Argument(help="A preset's name or path.")],
    note: Annotated[str, Option("--message", "-m", metavar="NOTE", help="What you changed.")] = "",
    sets: Sets = None,
    arm: Annotated[str | None, Option(metavar="NAME", help="The arm, if it has several.")] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="The score to decide by. [default: the last try's, or ppl]"),
    ] = None,
    max_seeds: Annotated[
        int,
        Option(
            help="Start with 3 seeds, and add more, up to this total, until there is a verdict."
        ),
    ] = DEFAULT_TRY_SEEDS,
    corpus: OtherCorpus = None,
    encoding: Encoding = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Test a change against the best version so far, on the validation slice.

    The exit status is 0 for first or keep, 3 for discard, 4 for undecided, and 1 if it crashed or
    diverged. Your files are not changed.
    """
    from agpt_core.experiment.presets import load_preset
    from agpt_core.runs.loop import read_history, try_version
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports.history import try_facts, try_records
    from agpt_tui.cli.launching import announce_plugins, read_overrides
    from agpt_tui.cli.output import print_facts, print_json, say

    overrides = read_overrides(sets, None, [arm] if arm else None, None, corpus, encoding)
    announce_plugins(load_preset(preset).plugins)
    store = open_store()
    tried = try_version(
        store,
        preset,
        overrides,
        note=note,
        metric=metric,
        max_seeds=max_seeds,
        jobs=jobs,
        progress=_progress(),
    )
    past = read_history(store, preset)
    if as_json:
        print_json(next(one for one in try_records(past) if one["number"] == tried.number))
    else:
        print_facts(try_facts(past, tried))
        if tried.decision == "keep" and sets:
            say(
                "--set applies to this try only. To keep those values, write them into the preset.",
                "dim",
            )
        elif tried.against and not (tried.became_best or sets):
            say(f"To see the change: agpt diff {tried.against} {tried.experiment}", "dim")
    raise typer.Exit(1 if tried.failure else _EXIT_STATUS[str(tried.decision)])


def history(
    preset: _Tried,
    out: Annotated[
        Path | None,
        Option(help="A table (.md, .tex, .csv, .json), or the best so far (.png, .svg, .pdf)."),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """List every version that was tried, with its change, score, cost and decision."""
    from agpt_core.runs.loop import read_history
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports import history as reports
    from agpt_tui.cli.output import print_json, print_line, print_tables, say

    past = read_history(open_store(), preset)
    if out:
        reports.export_history(past, out.expanduser(), force=force)
        say(f"Wrote {out}.")
    if as_json:
        print_json(reports.history_json(past))
    elif not out:
        print_tables([reports.history_table(past)])
        for note in reports.history_notes(past):
            print_line(note)


def confirm(
    preset: _Tried,
    seeds: Annotated[
        str | None, Option(metavar="42,44", help="The seeds to run. [default: five unused ones]")
    ] = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Test the best version against the first, on held-out text and new seeds."""
    from agpt_core.experiment.plan import parse_seeds
    from agpt_core.runs.loop import confirm_best, read_history
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.reports.history import confirmation_finding, heldout_note
    from agpt_core.runs.reports.selection import Selection
    from agpt_tui.cli.launching import exit_status
    from agpt_tui.cli.output import print_json, print_line, print_report

    store = open_store()
    asked = () if seeds is None else parse_seeds(seeds)
    found = confirm_best(store, preset, seeds=asked, jobs=jobs, progress=_progress())
    if as_json:
        print_json([run.to_json() for run in found.runs])
    else:
        print_report(Selection(store, found.runs, metric=found.metric).report())
        print_line(heldout_note(read_history(store, preset)), "dim")
        print_line(confirmation_finding(found), "bold")
    raise typer.Exit(exit_status(found.runs, len(found.runs)))
