"""Printing for commands: results to stdout, all else to stderr, and nothing read as markup."""

import json
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from agpt_core.base.errors import AgptError
from agpt_core.base.printable import format_cell, printable
from agpt_core.base.tables import Table, cell_value
from agpt_tui.text import cell_text, patch_text

if TYPE_CHECKING:
    from agpt_core.runs.reports.selection import Report

_NARROW = 100
_MAX_FITTED_ROWS = 150  # fitting a table to the terminal takes a millisecond for each row


def console(*, stderr: bool = False) -> Console:
    """A Rich console. Output to a file or a pipe is not wrapped to the terminal's width."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(message: str, style: str = "") -> None:
    """Print a message to stderr."""
    console(stderr=True).print(Text(printable(message), style), soft_wrap=True)


def print_line(message: str, style: str = "") -> None:
    console().print(Text(printable(message), style), soft_wrap=not sys.stdout.isatty())


def print_patch(patch: str) -> None:
    console().print(patch_text(patch), soft_wrap=True)
    print()


def print_error(error: Exception) -> None:
    if not isinstance(error, AgptError):
        error = AgptError(f"{error}.", "Check the disk's free space and permissions.")
    say(f"{error.title}: {error.message}", "bold red")
    if error.hint:
        say(error.hint)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    if not sys.stdout.isatty():
        for name, fact in facts.items():
            print_line(f"{name:{width}}  {fact}")
        return
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, fact in facts.items():
        grid.add_row(name, Text(printable(fact)))
    console().print(grid)


def print_tables(tables: Sequence[Table]) -> None:
    out = console()
    for table in tables:
        print_line(table["title"], "bold")
        is_long = len(table["rows"]) > _MAX_FITTED_ROWS
        lines = _aligned_lines(table) if is_long else _fitted_lines(table, out)
        print("\n".join(line.rstrip() for line in lines))
        if table["note"]:
            print_line(table["note"], "dim")
        print()


def print_report(report: "Report") -> None:
    print_tables(report.trials + report.details + report.scores)  # scores last, near the prompt
    for note in report.notes:
        print_line(note, "yellow")


def _aligned_lines(table: Table) -> list[str]:
    """A plain layout for long tables: no colours and no wrapping."""
    columns = []
    for name, *cells in zip(table["columns"], *table["rows"], strict=True):
        texts = [printable(format_cell(cell), one_line=True) for cell in (name, *cells)]
        width = max(map(cell_len, texts))
        texts.insert(1, "─" * width)
        gaps = [" " * (width - cell_len(text)) for text in texts]
        is_numeric = any(cell_value(cell) is not None for cell in cells)
        pairs = zip(gaps, texts, strict=True) if is_numeric else zip(texts, gaps, strict=True)
        columns.append(list(map("".join, pairs)))
    return ["  ".join(row) for row in zip(*columns, strict=True)]


def _fitted_lines(table: Table, out: Console) -> list[str]:
    with out.capture() as capture:
        out.print(_rich_table(table, brief=out.width < _NARROW))
    return capture.get().splitlines()


def _rich_table(table: Table, *, brief: bool) -> RichTable:
    rows = [[cell_text(cell, brief=brief) for cell in row] for row in table["rows"]]
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, name in enumerate(table["columns"]):
        is_numeric = any(cell_value(row[place]) is not None for row in table["rows"])
        widest = max((len(row[place]) for row in rows), default=0)
        shown.add_column(
            Text(printable(name)),
            justify="right" if is_numeric else "left",
            overflow="fold",
            min_width=min(widest, 16 if is_numeric or place == 0 else 10),
        )
    for row in rows:
        shown.add_row(*row)
    return shown
