"""Tables as corpora: CSV, TSV, JSON and Parquet, with a document in each row.

The header decides the delimiter, and every row must then fit the header. A sniffer that judges by
the rows alone takes one broken row for another dialect, and drops or misreads the rest in silence.
"""

import csv
import glob
import json
import re
import tempfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, get_args

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_ROW_CHARACTERS
from agpt_core.base.printable import counted
from agpt_core.text.files import COMPRESSIONS, TextFile, composed
from agpt_core.text.lists import is_short_item
from agpt_core.text.options import Format

SAMPLED_ROWS = 1000
"""The rows that show which columns there are, and what they hold."""
PLAIN_TEXT_HINT = 'corpus.format = "text" models the file as it stands.'


class NotATable(InputError):
    """A file with a table's suffix that has no text column, such as a folder's metadata."""


class Cell(NamedTuple):
    column: str
    place: int
    """The line on which its row begins or, in a file without lines, the row's number."""
    value: Any


def is_named(column: str, name: str) -> bool:
    return composed(column).strip().casefold() == composed(name).strip().casefold()


def choose_column(
    path: Path, columns: Sequence[str], string_columns: Sequence[str], field: str | None
) -> str:
    if field in columns:
        return str(field)
    matches = [column for column in columns if is_named(column, field or "text")]
    if not matches and not field:
        matches = list(string_columns)
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(repr(column[:40]) for column in columns[:30]) or "none"
    if field and not matches:
        problem = f"has no column {field!r}"
    elif matches:
        problem = "has several columns that may be the text"
    else:
        problem = "has no column of text"
    error = InputError if matches else NotATable
    raise error(
        f"{path} {problem}. Its columns are {listed}.",
        f"Name one, as in --set corpus.field=NAME. {PLAIN_TEXT_HINT}",
    )


def broken_row(path: Path, line: int, problem: str, unit: str = "Line") -> InputError:
    return InputError(
        f"{unit} {line:,} of {path} {problem}.", f"Fix or remove it. {PLAIN_TEXT_HINT}"
    )


_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_NAMES_DELIMITER = re.compile(r'"?sep=."?\n')  # Excel's optional first line
_COMMENTS = ("# ", "```")
_NOT_TEXT = re.compile(r"[-+\d\s.,:/%$€£]*(\d[eT][-+\d:.]+Z?)?|true|false|nan|n/?a|null", re.I)

Row = list[str]


@dataclass(frozen=True)
class _CsvLayout:
    delimiter: str
    quoted: bool
    header_row: int
    header: Row
    below: list[Row]
    """The first rows below the header."""

    @property
    def body(self) -> list[Row]:
        return [row for row in self.below if _filled_width(row)]

    def rank(self, wanted: str) -> tuple[bool, bool, int, float]:
        fitting = [len(row) == len(self.header) for row in self.body]
        names_text = any(is_named(name, wanted) for name in self.header)
        return names_text, len(self.header) > 1, -self.header_row, fmean(fitting or [0])

    def string_columns(self) -> list[str]:
        def has_strings(place: int) -> bool:
            cells = (row[place] for row in self.body if place < len(row))
            return not all(_NOT_TEXT.fullmatch(cell) for cell in cells)

        return [name for place, name in enumerate(self.header) if has_strings(place)]


def csv_cells(file: TextFile, field: str | None, usual_delimiter: str) -> Iterator[Cell]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    layout = _find_layout(file, field or "text", usual_delimiter)
    if layout is None:
        return
    column = choose_column(file.path, layout.header, layout.string_columns(), field)
    if not is_named(column, field or "text"):
        _check_is_header(file, layout, column)
    place = layout.header.index(column)
    width = len(layout.header)
    rows = _numbered_rows(file, layout)
    for line, row in islice(rows, layout.header_row + 1, None):
        filled = _filled_width(row)
        if filled and (filled > width or len(row) < _filled_width(layout.header)):
            raise broken_row(
                file.path, line, f"has {counted(len(row), 'field')}, and the header {width}"
            )
        yield Cell(column.strip(), line, row[place] if place < len(row) else None)


def _check_is_header(file: TextFile, layout: _CsvLayout, column: str) -> None:
    """A row that is wrongly taken for the header would be lost, or a title trained on."""
    hint = "Put a header above the rows, or name the column: --set corpus.field=NAME."
    if column.startswith(_COMMENTS) or (column.strip() and not is_short_item(column)):
        message = f"{file.path} seems to have no header: {column[:60]!r} is not like a name."
        raise InputError(message, hint)
    rows = layout.below[:_MAX_TITLE_ROWS]
    is_double_spaced = not any(map(_filled_width, rows[::2])) and len(rows) > 4
    if _filled_width(layout.header) > 1 or is_double_spaced:
        return
    # In a single column, no width tells a title from a header.
    for above, row in pairwise(rows):
        if row and not _filled_width(above) and is_short_item(row[0]):
            raise InputError(f"The header of {file.path} may be {column!r} or {row[0]!r}.", hint)


def _reader(lines: Iterable[str], delimiter: str, quoted: bool, *, strict: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict
    )


def _numbered_rows(file: TextFile, layout: _CsvLayout) -> Iterator[tuple[int, Row]]:
    reader = _reader(file.lines(), layout.delimiter, layout.quoted, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        problem = f"begins a row with a quote that is not closed or not doubled ({error})"
        raise broken_row(file.path, line, problem) from None


def _find_layout(file: TextFile, wanted: str, usual_delimiter: str) -> _CsvLayout | None:
    """None if the file has no rows."""
    head = list(islice(file.lines(), SAMPLED_ROWS))
    delimiters = dict.fromkeys(usual_delimiter + _DELIMITERS)
    found = (_layout(head, delimiter, True, wanted) for delimiter in delimiters)
    layouts = [layout for layout in found if layout]
    if not layouts:
        return None
    best = max(layouts, key=lambda layout: layout.rank(wanted))
    if best.delimiter == "\t" and not _quotes_are_regular(file):
        return _layout(head, "\t", False, wanted)
    return best


def _quotes_are_regular(file: TextFile) -> bool:
    """Spreadsheets quote a TSV's fields. Most other programs write a quote as it comes."""
    try:
        deque(_reader(file.lines(), "\t", True, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _layout(head: list[str], delimiter: str, quoted: bool, wanted: str) -> _CsvLayout | None:
    try:
        rows = list(_reader(head, delimiter, quoted, strict=False))
    except csv.Error:
        return None
    if rows and _NAMES_DELIMITER.fullmatch(head[0]):
        rows[0] = []
    if not any(map(_filled_width, rows)):
        return None
    header_row = _header_row(rows, wanted)
    return _CsvLayout(delimiter, quoted, header_row, rows[header_row], rows[header_row + 1 :])


def _header_row(rows: list[Row], wanted: str) -> int:
    """Above a header there may be titles: rows with fewer cells, or any before an empty one."""
    cells_above = 0
    for number, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        cells = sum(bool(cell.strip()) for cell in row)
        if cells_above < cells and any(is_named(name, wanted) for name in row):
            return number
        cells_above = cells
    widths = [_filled_width(row) for row in rows]
    ((usual_width, _),) = Counter(filter(None, widths)).most_common(1)
    return next(number for number, width in enumerate(widths) if width >= usual_width)


def _filled_width(row: Row) -> int:
    """Without the empty fields at its end."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


_DECODER = json.JSONDecoder()
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_LONGEST_TOKEN = 16

Record = dict[str, Any]


class _JsonStream:
    """A file's JSON values, one after another. Only the one being read is held in memory."""

    def __init__(self, file: TextFile) -> None:
        self.path = file.path
        self.line = 1
        self._blocks = file.blocks()
        self._text = ""
        self._place = 0

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end of the file."""
        while True:
            gap = _BETWEEN_VALUES.match(self._text, self._place)
            self._advance(gap.end() if gap else self._place)
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def skip(self) -> None:
        self._place += 1

    def take(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                if _may_be_cut_off(error) and self._read_more():
                    continue
                raise self._broken(error) from None
            except (RecursionError, ValueError):
                raise broken_row(self.path, self.line, "is too deep or too long to read") from None
            self._advance(end)
            return value

    def _advance(self, place: int) -> None:
        self.line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        """As much again as is held, so that a long value is not parsed many times over."""
        rest = self._text[self._place :]
        if len(rest) > MAX_ROW_CHARACTERS:
            problem = f"begins a value of more than {MAX_ROW_CHARACTERS:,} characters"
            raise broken_row(self.path, self.line, problem)
        more = ""
        for block in self._blocks:
            more += block
            if len(more) > len(rest):
                break
        if more:
            self._text = rest + more
            self._place = 0
        return bool(more)

    def _broken(self, error: json.JSONDecodeError) -> Exception:
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        line = self.line + self._text.count("\n", self._place, error.pos)
        if line == self.line:
            return broken_row(self.path, line, f"is not valid JSON ({reason})")
        problem = f"begins a record that is not valid JSON ({reason}, on line {line:,})"
        return broken_row(self.path, self.line, problem)


def _may_be_cut_off(error: json.JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - _LONGEST_TOKEN


def _records(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it begins."""
    values = _JsonStream(file)
    in_array = values.peek() == "["
    if in_array:
        values.skip()
    while (ahead := values.peek()) and not (in_array and ahead == "]"):
        yield values.line, values.take()
    if in_array and not ahead:
        raise broken_row(file.path, values.line, "ends the file before its array is closed")
    if in_array:
        values.skip()
        if values.peek():
            raise broken_row(file.path, values.line, "follows the end of the array of records")


def _flatten(record: Any, prefix: str = "") -> Record:
    """A nested key is named as in `meta.title`. A bare value is a record's text."""
    if not isinstance(record, dict):
        return {"text": record}
    flat: Record = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _unwrapped(file: TextFile, record: Any, field: str | None) -> list[Any]:
    """The records of a file that holds a single value, such as `{"data": [...]}`."""
    flat = _flatten(record)
    named = [value for key, value in flat.items() if is_named(key, field or "text")]
    if named:
        return named[0] if isinstance(named[0], list) and not field else [record]
    arrays = [value for value in flat.values() if isinstance(value, list) and value]
    tables = [array for array in arrays if isinstance(array[0], dict)]
    if len(tables) == 1:
        return tables[0]
    raise NotATable(
        f"{file.path} holds one object, with the keys {', '.join(map(repr, list(flat)[:30]))}.",
        f"Give an array of records, or a record on each line. {PLAIN_TEXT_HINT}",
    )


def json_cells(file: TextFile, field: str | None) -> Iterator[Cell]:
    records = _records(file)
    head = list(islice(records, SAMPLED_ROWS))
    if len(head) == 1:
        line, only = head[0]
        head = [(line, record) for record in _unwrapped(file, only, field)]
    if not head:
        return
    sample = [_flatten(record) for _, record in head[:SAMPLED_ROWS]]
    columns = list(dict.fromkeys(key for record in sample for key in record))
    string_columns = [key for key in columns if any(isinstance(r.get(key), str) for r in sample)]
    column = choose_column(file.path, columns, string_columns, field)
    for line, record in chain(head, records):
        yield Cell(column, line, _flatten(record).get(column))


_ROWS_PER_FETCH = 2048
_TABLE = "read_parquet(?, hive_partitioning = false)"
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
}


def parquet_cells(file: TextFile, field: str | None, scratch: Path | None) -> Iterator[Cell]:
    import duckdb

    if scratch:
        scratch.mkdir(parents=True, exist_ok=True)
    # DuckDB must seek, so it gets an unpacked copy.
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        copy = Path(folder, "table.parquet")
        with copy.open("wb") as unpacked:
            unpacked.writelines(file.byte_blocks())
        try:
            with duckdb.connect(config={**_SETTINGS, "temp_directory": folder}) as connection:
                yield from _query_cells(connection, copy, file.path, field)
        except duckdb.Error as error:
            reason = str(error).replace(str(copy), file.path.name).splitlines()[0]
            message = f"{file.path} is not a whole Parquet file ({reason})."
            raise InputError(message, "Copy or write it again.") from None


def _query_cells(connection: Any, copy: Path, original: Path, field: str | None) -> Iterator[Cell]:
    pattern = [glob.escape(str(copy))]
    described = connection.execute(f"DESCRIBE SELECT * FROM {_TABLE}", pattern).fetchall()
    columns = [name for name, *_ in described]
    string_columns = [name for name, kind, *_ in described if kind == "VARCHAR"]
    column = choose_column(original, columns, string_columns, field)
    result = connection.execute(f"SELECT #{columns.index(column) + 1} FROM {_TABLE}", pattern)
    batches = iter(lambda: result.fetchmany(_ROWS_PER_FETCH), [])
    for number, (value,) in enumerate(chain.from_iterable(batches), start=1):
        yield Cell(column, number, value)


_BY_SUFFIX: dict[str, Format] = {f".{name}": name for name in get_args(Format)}
_BY_SUFFIX[".ndjson"] = "jsonl"
_LINE_END = re.compile(r"\r\n?")
BLANK = " \t\n\r\v\f"
"""The white space that is stripped from both ends of a document."""


def format_of(path: Path) -> Format:
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return _BY_SUFFIX.get(path.suffix.lower(), "text")


def table_rows(
    file: TextFile, format_: Format, field: str | None, scratch: Path | None
) -> Iterator[tuple[str, str]]:
    """The text column's name and each row's text, which is empty where the row has none."""
    if format_ == "parquet":
        cells = parquet_cells(file, field, scratch)
    elif format_ in ("json", "jsonl"):
        cells = json_cells(file, field)
    else:
        cells = csv_cells(file, field, "\t" if format_ == "tsv" else ",")
    unit = "Row" if format_ == "parquet" else "Line"
    for cell in cells:
        if problem := _problem(cell):
            raise broken_row(file.path, cell.place, f"holds {problem} in {cell.column!r}", unit)
        text = cell.value or ""
        if "\r" in text:
            text = _LINE_END.sub("\n", text)
        yield cell.column, text.strip(BLANK)


def _problem(cell: Cell) -> str | None:
    if cell.value is None:
        return None
    if not isinstance(cell.value, str):
        return f"{str(cell.value)[:40]}, which is not a string,"
    if "\0" in cell.value:
        return "a NUL"
    try:
        cell.value.encode()
    except UnicodeEncodeError:
        return "half of a surrogate pair"
    return None
