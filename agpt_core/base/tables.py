"""A result in rows and columns, which every front end and export knows how to show."""

from typing import TypedDict

Cell = str | int | float | None


class Table(TypedDict):
    title: str
    columns: list[str]
    rows: list[list[Cell]]
    note: str
