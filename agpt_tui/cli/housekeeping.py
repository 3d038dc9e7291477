"""Commands that manage runs, corpora and the cache: stop, rm, data and cache."""

from typing import Annotated, Literal

from typer import Argument, Option

from agpt_tui.cli.parameters import Json, Targets


def stop(targets: Targets) -> None:
    """Stop runs. One that is training saves a checkpoint first."""
    from agpt_core.runs import control
    from agpt_core.runs.queue.processes import SILENT_SECONDS, open_store
    from agpt_core.runs.store.lookup import select
    from agpt_tui.cli.output import print_line, say

    store = open_store()
    stopping = control.stop(store, select(store, targets))
    if any(run.state == "running" for run in stopping):
        say(
            f"Waiting for them to save. A run that does not respond for {SILENT_SECONDS} s is "
            "killed."
        )
    stopped = control.wait(store, stopping)
    for run in stopped:
        if run.error:
            say(f"{run.id}: {run.error}", "yellow")
    if stopped:
        print_line(f"Stopped {len(stopped)}. To continue: agpt resume {' '.join(targets)}")
    else:
        print_line("None of these is queued or running.")


def remove(
    targets: Targets,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")] = False,
) -> None:
    """Delete runs that have ended, with their checkpoints and logs."""
    import sys

    import typer

    from agpt_core.runs import control
    from agpt_core.runs.queue.processes import open_store
    from agpt_core.runs.store.lookup import select
    from agpt_tui.cli.output import print_line

    store = open_store()
    runs = select(store, targets)
    experiments = ", ".join(dict.fromkeys(run.experiment for run in runs))
    if sys.stdin.isatty() and not yes:
        typer.confirm(f"Delete {len(runs)} of the runs of {experiments}?", abort=True, err=True)
    control.remove(store, runs)
    print_line(f"Deleted {len(runs)} of the runs of {experiments}.")


def data(
    names: Annotated[list[str] | None, Argument(help="Fetch these.", show_default=False)] = None,
    as_json: Json = False,
) -> None:
    """List the named corpora, or download some."""
    from agpt_core.base.errors import InputError, suggest
    from agpt_core.base.paths import data_dir
    from agpt_core.base.tables import Cell, Table
    from agpt_core.text.sources import NAMED
    from agpt_tui.cli.output import print_json, print_tables
    from agpt_tui.cli.progress import progress_line

    for name in names or ():
        if name not in NAMED:
            raise InputError(f"No corpus is named {name}.", suggest(name, NAMED))
        if NAMED[name].missing():
            with progress_line(f"Fetching {name}") as progress:
                NAMED[name].fetch(progress)
    listed = [NAMED[name] for name in names or NAMED]
    if as_json:
        return print_json(
            [{"name": c.name, "summary": c.summary, "at_hand": not c.missing()} for c in listed]
        )
    rows: list[list[Cell]] = [
        [c.name, "not fetched" if c.missing() else "available", c.summary] for c in listed
    ]
    note = f"Kept in {data_dir()} (AGPT_DATA). Fetch one with: agpt data NAME"
    print_tables(
        [Table(title="Corpora", columns=["name", "state", "content"], rows=rows, note=note)]
    )


def cache(
    action: Annotated[
        Literal["show", "clear"], Argument(help="clear deletes every entry that is not in use.")
    ] = "show",
    as_json: Json = False,
) -> None:
    """Show or clear the cache of tries, tables, tokenizers and graphs."""
    from agpt_core.base.machine import cache_limit
    from agpt_core.base.tables import Cell, Shown, Table
    from agpt_core.experiment.cache import Cache
    from agpt_core.runs.control import clear_cache
    from agpt_core.runs.queue.processes import open_store
    from agpt_tui.cli.output import print_json, print_line, print_tables

    store = open_store()
    entries = clear_cache(store) if action == "clear" else Cache(store.home).entries()
    total = f"{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:,.1f} MB"
    if as_json:
        return print_json([{"name": e.name, "kind": e.kind, "bytes": e.size} for e in entries])
    if action == "clear":
        return print_line(f"Removed {total}.")
    sizes: dict[str, list[int]] = {}
    for entry in entries:
        sizes.setdefault(entry.kind, []).append(entry.size)
    rows: list[list[Cell]] = []
    for kind, each in sizes.items():
        megabytes = sum(each) / 1e6
        rows.append([kind, len(each), Shown(f"{megabytes:,.1f}", megabytes)])
    note = (
        f"{total} of at most {cache_limit() / 1e6:,.0f} MB (AGPT_CACHE_MB), "
        f"in {Cache(store.home).folder}. Free it with: agpt cache clear"
    )
    print_tables([Table(title="Cache", columns=["kind", "entries", "MB"], rows=rows, note=note)])
