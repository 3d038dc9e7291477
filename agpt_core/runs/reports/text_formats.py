"""Tables and records as Markdown, LaTeX, CSV and JSON. Names and text stay text in each."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agpt_core.base.files import write_atomically
from agpt_core.base.printable import format_cell, printable
from agpt_core.base.tables import Cell, Shown, Table, cell_value

_REPLACEMENTS = str.maketrans(
    {
        **{special: "\\" + special for special in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After the \\ that ends a row, a bare [ or * would be read as its argument.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "-": "-{}",  # or two would make a dash
        "Δ": r"$\Delta$",
        "±": r"$\pm$",
        "×": r"$\times$",
        "–": "--",
        "↵": " ",
        "→": " ",
    }
)
_SIGN = re.compile(r"(?<![\w.])-\{\}(?=\d)")


def latex_text(text: str) -> str:
    escaped = printable(text, one_line=True).translate(_REPLACEMENTS)
    return re.sub(r"-\{\}(?=[^-\d])", "-", escaped)


def latex(tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    blocks = [r"% Needs \usepackage{booktabs}.", *map(_table, tables)]
    blocks += [f"% {printable(note, one_line=True)}" for note in notes]
    return "\n\n".join(blocks) + "\n"


def _table(table: Table) -> str:
    columns = zip(*table["rows"], strict=True)
    are_numeric = [any(cell_value(cell) is not None for cell in column) for column in columns]
    alignment = "".join("r" if is_numeric else "l" for is_numeric in are_numeric)
    caption = latex_text(f"{table['title']}. {table['note']}".strip())
    lines = [
        r"\begin{table}[ht]",
        r"\centering\small",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{alignment or 'l' * len(table['columns'])}}}",
        r"\toprule",
        _row(table["columns"]),
        r"\midrule",
        *map(_row, table["rows"]),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _row(cells: Sequence[Cell]) -> str:
    return " & ".join(map(_cell, cells)) + r" \\"


def _cell(cell: Cell) -> str:
    text = latex_text(format_cell(cell))
    return text if cell_value(cell) is None else _SIGN.sub("$-$", text).replace("-{}", "-")


PAGE_FORMATS = ("md", "tex")
"""These are for people to read, and so have titles and notes."""
TEXT_FORMATS = (*PAGE_FORMATS, "csv", "json")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$#!]")
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def markdown_text(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", printable(text, one_line=True))


def page_text(tables: Sequence[Table], format_: str, notes: Sequence[str] = ()) -> str:
    return latex(tables, notes) if format_ == "tex" else markdown(tables, notes)


def markdown(tables: Sequence[Table], notes: Sequence[str] = ()) -> str:
    blocks = []
    for table in tables:
        rule = ["---"] * len(table["columns"])
        rows: list[Sequence[Cell]] = [table["columns"], rule, *table["rows"]]
        blocks.append(f"**{markdown_text(table['title'])}**")
        blocks.append("\n".join(map(_markdown_row, rows)))
        blocks.append(markdown_text(table["note"]))
    blocks += map(markdown_text, notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _markdown_row(row: Sequence[Cell]) -> str:
    return "| " + " | ".join(markdown_text(format_cell(cell)) for cell in row) + " |"


def records_text(records: Sequence[Mapping[str, Any]], format_: str, title: str = "") -> str:
    if format_ == "json":
        return json.dumps(records, indent=1) + "\n"
    columns = list(dict.fromkeys(key for record in records for key in record))
    rows = [[record.get(column) for column in columns] for record in records]
    if format_ in PAGE_FORMATS:
        return page_text([Table(title=title, columns=columns, rows=rows, note="")], format_)
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(map(_spreadsheet_cell, columns))
    writer.writerows(map(_spreadsheet_cell, row) for row in rows)
    return out.getvalue()


def _spreadsheet_cell(value: Any) -> Any:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe leads."""
    if isinstance(value, list):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value, one_line=True)
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def tables_text(tables: Sequence[Table], format_: str, notes: Sequence[str] = ()) -> str:
    if format_ in PAGE_FORMATS:
        return page_text(tables, format_, notes)
    records = [
        dict(zip(table["columns"], map(_plain, row), strict=True))
        for table in tables
        for row in table["rows"]
    ]
    return records_text(records, format_)


def _plain(cell: Cell) -> str | float | None:
    if isinstance(cell, Shown):
        return cell.text if cell.value is None else cell.value
    return cell


def write_text(path: Path, text: str) -> None:
    # Excel reads a CSV as UTF-8 only after a BOM, which plain ASCII can do without.
    needs_bom = path.suffix == ".csv" and not text.isascii()
    write_atomically(path, text.encode("utf-8-sig" if needs_bom else "utf-8"))
