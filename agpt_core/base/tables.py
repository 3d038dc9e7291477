"""A result in rows and columns, which every front end and export knows how to show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict, TypeVar


@dataclass(frozen=True)
class Shown:
    """A cell that is worded already, with the facts that a front end would else read off it."""

    text: str
    value: float | None = None
    """What it sorts by. A column of such cells is aligned to the right."""
    brief: str | None = None
    """For a narrow terminal."""
    status: str | None = None
    """A run's state or a verdict, which has a colour."""


Cell = str | int | float | Shown | None


class Table(TypedDict):
    """One that a run stores is plain JSON, so it has no `Shown` cells."""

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
    """Columns that would be empty are left out."""
    cells = {name: list(map(column, subjects)) for name, column in columns.items()}
    kept = {name: column for name, column in cells.items() if not all(map(_is_blank, column))}
    rows = [list(row) for row in zip(*kept.values(), strict=True)]
    return Table(title=title, columns=list(kept), rows=rows, note=" ".join(notes))
