"""A table of results, which the CLI, the TUI and every export can render."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict, TypeVar


@dataclass(frozen=True)
class Shown:
    """A preformatted cell, with its sort value and status."""

    text: str
    value: float | None = None
    """The sort key. A column of cells that have one is right-aligned."""
    brief: str | None = None
    """A shorter text, for a narrow terminal."""
    status: str | None = None
    """A run's state or a verdict, which selects the cell's colour."""


Cell = str | int | float | Shown | None


class Table(TypedDict):
    """A table that a run stores is plain JSON, so it has no `Shown` cells."""

    title: str
    columns: list[str]
    rows: list[list[Cell]]
    note: str


def cell_value(cell: Cell) -> float | None:
    if isinstance(cell, Shown):
        return cell.value
    return cell if isinstance(cell, int | float) else None


def _is_blank(cell: Cell) -> bool:
    return (cell.text if isinstance(cell, Shown) else cell) in (None, "")


Subject = TypeVar("Subject")
Columns = dict[str, Callable[[Subject], Cell]]


def filled_table(
    title: str, columns: Columns[Subject], subjects: Sequence[Subject], notes: Sequence[str] = ()
) -> Table:
    """One row for each subject. Columns that would be empty are left out."""
    cells = {name: list(map(column, subjects)) for name, column in columns.items()}
    kept = {name: column for name, column in cells.items() if not all(map(_is_blank, column))}
    rows = [list(row) for row in zip(*kept.values(), strict=True)]
    return Table(title=title, columns=list(kept), rows=rows, note=" ".join(notes))
