"""Tables as corpora: CSV, TSV, JSON and Parquet, with a document in each row.

The header decides the delimiter, and every row must then fit the header. A sniffer that judges by
the rows alone takes one broken row for another dialect, and drops or misreads the rest in silence.
"""

import csv
import glob
import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_ROW_CHARACTERS
from agpt_core.base.printable import counted
from agpt_core.text.files import COMPRESSIONS, TextFile, composed
from agpt_core.text.lists import is_short_item
from agpt_core.text.options import AS_TEXT, Choice, CorpusOptions, Format, SettingNeeded

SAMPLED_ROWS = 1000
"""The rows that show which columns there are, and what they hold."""
BLANK = " \t\n\r\v\f"
"""The white space that is stripped from both ends of a document."""

Record = dict[str, Any]
Cells = Generator[tuple[int, Sequence[Any]], None, None]
"""For each row, its line or number, and its values in the chosen columns."""


class NotATable(InputError):
    """A file with a table's suffix that lacks the text column, such as a folder's metadata."""


class _OtherColumns(SettingNeeded, NotATable):
    """It lacks the column that was named, and has others with text."""


class Table:
    """The text of a table's rows. Making one reads enough of the file to choose its columns."""

    def __init__(
        self, file: TextFile, format_: Format, options: CorpusOptions, scratch: Path | None
    ) -> None:
        self.file = file
        self.format = format_
        self.field = options.field
        self.columns: list[str] = []
        self.unit = "Row" if format_ == "parquet" else "Line"
        self.mended = 0
        """The rows so far with a number for text, or with a character that no text holds."""
        if format_ == "parquet":
            self._cells = _parquet_cells(self, scratch)
        elif format_ in ("json", "jsonl"):
            self._cells = _json_cells(self)
        else:
            self._cells = _csv_cells(self, options.header)
        self._first = list(islice(self._cells, 1))

    def close(self) -> None:
        self._cells.close()

    def rows(self) -> Iterator[str]:
        """Each row's text, which is empty where it has none. A blank line parts its columns."""
        for place, values in chain(self._first, self._cells):
            if len(values) == 1:
                yield self._text(place, values[0])
            else:
                texts = (self._text(place, value).strip(BLANK) for value in values)
                yield "\n\n".join(filter(None, texts))

    def _text(self, place: int, value: Any) -> str:
        text = value if type(value) is str else _as_text(value)
        if text is None:
            problem = f"holds {str(value)[:40]}, which is neither text nor a chat's turns"
            raise broken_row(self.file.path, place, problem, self.unit)
        if "\0" in text or not (text.isascii() or _is_unicode(text)):
            text = _NO_CHARACTER.sub("\ufffd", text)
            self.mended += 1
        elif text is not value and text and not isinstance(value, list | bytes):
            self.mended += 1
        return _LINE_END.sub("\n", text) if "\r" in text else text

    def choose(self, columns: Sequence[str], values: Sequence[list[Any]]) -> list[int]:
        """The places in `columns` of the text. `values` has the first cells of each column."""
        names = [self.field or "text"]
        if self.field and not _places(columns, self.field):
            names = self.field.split(",")
        found = [_places(columns, name) for name in names]
        if all(len(places) == 1 for places in found):
            chosen = [places[0] for places in found]
        else:
            lacking = [name for name, places in zip(names, found, strict=True) if not places]
            chosen = [self._only_text_column(columns, values, lacking)]
        self.columns = [columns[place].strip() or str(place + 1) for place in chosen]
        return chosen

    def _only_text_column(
        self, columns: Sequence[str], values: Sequence[list[Any]], lacking: list[str]
    ) -> int:
        wordy = [place for place, cells in enumerate(values) if any(map(_holds_strings, cells))]
        readable = [place for place in wordy if None not in map(_as_text, values[place])]
        chats = [place for place in wordy if any(map(_is_chat, values[place]))]
        if not self.field and lacking:
            texts = [place for place in wordy if not _is_key(columns[place], values[place])]
            if len(chats) == 1 and (texts == chats or any(map(_has_reply, values[chats[0]]))):
                return chats[0]
            if len(wordy) == 1 and texts:
                return wordy[0]
        listed = ", ".join(repr(column[:40]) for column in columns[:30]) or "none"
        if self.field and lacking:
            problem = f"has no column {lacking[0].strip()!r}"
        elif len(wordy) > 1:
            problem = "has several columns that may be the text"
        else:
            problem = "has no column of text"
        message = f"{self.file.path} {problem}. Its columns are {listed}."
        if not readable:
            raise NotATable(message, "Give a table with text in it.")
        longest = max(readable if self.field else wordy, key=lambda place: len(str(values[place])))
        if longest not in readable:
            message += f" The longest, {columns[longest]!r}, is neither text nor a chat's turns."
            raise InputError(message, "Save its texts as JSONL, with the key `text`.")
        choice = {"field": _field_for(columns, longest)}
        error = _OtherColumns if self.field and lacking else SettingNeeded
        raise error(message, {"for its longest, or name others, with commas between": choice})


class TextColumns(Table):
    """A table's columns that hold text, for a list to choose from.

    `examples` has a cell of each under its `corpus.field`, the longest column first. `columns` is
    empty if the options leave the choice open.
    """

    def __init__(self, file: TextFile, format_: Format, options: CorpusOptions) -> None:
        self.examples: dict[str, str] = {}
        super().__init__(file, format_, options, None)
        self.close()

    def choose(self, columns: Sequence[str], values: Sequence[list[Any]]) -> list[int]:
        for place in sorted(range(len(columns)), key=lambda place: -len(str(values[place]))):
            texts = list(map(_as_text, values[place]))
            if None not in texts and any(map(_holds_strings, values[place])):
                self.examples[_field_for(columns, place)] = next(filter(None, texts), "")[:200]
        try:
            return super().choose(columns, values)
        except SettingNeeded:
            return [0]


def _field_for(columns: Sequence[str], place: int) -> str:
    """A column's name, or its number if the name does not tell it apart."""
    is_plain = _places(columns, columns[place]) == [place] and columns[place].strip()
    return columns[place].strip() if is_plain else str(place + 1)


_IDENTIFIER = re.compile(r"(?i:(^|[\W_])(u?u?id|url|path|file_?name|hash|key))$|[a-z]Id$")
_NO_CHARACTER = re.compile("[\0\ud800-\udfff]")
_LINE_END = re.compile(r"\r\n?")
_TURN_KEYS = (("role", "content"), ("from", "value"))


def is_named(column: str, name: str) -> bool:
    return composed(column).strip().casefold() == composed(name).strip().casefold()


def _places(columns: Sequence[str], name: str) -> list[int]:
    """The columns of that name, in that case if any is, or else the one of that number."""
    places = [place for place, column in enumerate(columns) if column == name]
    places = places or [place for place, column in enumerate(columns) if is_named(column, name)]
    if not places and name.strip().isdecimal() and 0 < int(name) <= len(columns):
        return [int(name) - 1]
    return places


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _holds_strings(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_holds_strings, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) or (isinstance(value, bytes) and _as_text(value) is not None)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _turn(value[0]) is not None


def _has_reply(value: Any) -> bool:
    """A chat that ends with the user's turn is a prompt, whose reply is in another column."""
    return _is_chat(value) and not (_turn(value[-1]) or "").lower().startswith(("user", "human"))


def _is_key(column: str, cells: list[Any]) -> bool:
    """Named as an id, or all numbers and dates."""
    filled = map(str, filter(None, cells))
    return bool(_IDENTIFIER.search(column)) or all(map(_NOT_TEXT.fullmatch, filled))


def _as_text(value: Any) -> str | None:
    """None if it cannot be read as text. A list becomes a line for each string or turn."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, bytes):
        text = value.decode("utf-8", "surrogateescape")
        return text if _is_unicode(text) else None
    if isinstance(value, list):
        lines = [item if isinstance(item, str) else _turn(item) for item in value]
        if None not in lines:
            return "\n".join(filter(None, lines))
    return None


def _turn(turn: Any) -> str | None:
    """`role: content`, or nothing for a turn without words, such as a tool call."""
    if not isinstance(turn, dict):
        return None
    for role, key in _TURN_KEYS:
        if isinstance(turn.get(role), str) and (key in turn or "tool_calls" in turn):
            content = turn.get(key)
            if isinstance(content, list):  # parts, of which some may be images
                content = [p.get("text") or "" if isinstance(p, dict) else p for p in content]
            words = _as_text(content)
            return words and f"{turn[role].strip()}: {words.strip(BLANK)}"
    return None


def broken_row(path: Path, line: int, problem: str, unit: str = "Line") -> InputError:
    return InputError(f"{unit} {line:,} of {path} {problem}.", "Fix or remove it.")


_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_MOST_ROWS = 0.9
_NAMES_DELIMITER = re.compile(r'"?sep=."?\n')  # Excel's optional first line
_COMMENTS = ("# ", "```")
_NOT_TEXT = re.compile(r"[-+\d\s.,:/%$€£]*(\d[eT][-+\d:.]+Z?)?|true|false|nan|n/?a|null", re.I)

Row = list[str]


@dataclass(frozen=True)
class _CsvLayout:
    delimiter: str
    quoted: bool
    rows: list[Row]
    """The file's first rows."""
    header_row: int
    is_named: bool
    """Whether that row names the column that is wanted."""

    @property
    def header(self) -> Row:
        return self.rows[self.header_row]

    @property
    def body(self) -> list[Row]:
        return [row for row in self.rows[self.header_row + 1 :] if _filled_width(row)]

    def fit(self) -> float:
        return fmean([len(row) == len(self.header) for row in self.body] or [0])

    def rank(self) -> tuple[bool, bool, int, float]:
        return self.is_named, len(self.header) > 1, -self.header_row, self.fit()

    def cells(self, place: int) -> list[str]:
        return [row[place] for row in self.body if place < len(row) and row[place].strip()]

    def holds_text(self, place: int) -> bool:
        return not all(map(_NOT_TEXT.fullmatch, self.cells(place)))


def _csv_cells(table: Table, has_header: bool | None) -> Cells:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    file = table.file
    layout = _find_layout(table, has_header)
    if layout is None:
        return
    width = len(layout.header)
    names = layout.header
    first_row = layout.header_row + 1
    if has_header is False:
        names = [str(place + 1) for place in range(width)]
        first_row = int(not layout.rows[0])  # below any `sep=`
    elif not layout.is_named:
        _check_header(file, layout, has_header)
    strings = [layout.cells(place) if layout.holds_text(place) else [] for place in range(width)]
    places = table.choose(names, strings)
    shortest = _filled_width(layout.header)
    for line, row in islice(_numbered_rows(file, layout), first_row, None):
        filled = _filled_width(row)
        if filled and (filled > width or len(row) < shortest):
            above = "most rows" if has_header is False else "the header"
            problem = f"has {counted(len(row), 'field')}, and {above} {width}"
            raise broken_row(file.path, line, problem)
        yield line, [row[place] if place < len(row) else None for place in places]


def _check_header(file: TextFile, layout: _CsvLayout, has_header: bool | None) -> None:
    """A row that is wrongly taken for the header would be lost, or a title trained on."""
    header = layout.header
    wordy = [place for place in range(len(header)) if layout.holds_text(place)]
    numeric = [place for place in range(len(header)) if place not in wordy and layout.cells(place)]
    is_data = any(header[p].strip() and _NOT_TEXT.fullmatch(header[p]) for p in numeric)
    is_data |= any(not _is_name(header[p]) or header[p] in layout.cells(p) for p in wordy)
    if numeric and not is_data:
        return
    choices: dict[str, Choice] = {}
    if rival := _rival_header(layout):
        names = [rival, *(header[p] for p in wordy[:1] if header[p] not in layout.cells(p))]
        choices = {f"if {n[:40]!r} names the text": {"field": n.strip()} for n in names}
        raise SettingNeeded(f"It is unclear which row is the header of {file.path}.", choices)
    is_unlike_rows = any(fmean(map(_is_name, layout.cells(place))) < 0.5 for place in wordy)
    if has_header or (not is_data and (is_unlike_rows or not wordy)):
        return
    longest = max(wordy, key=lambda place: len(str(layout.cells(place))), default=0)
    column = {"field": str(longest + 1)}
    choices["if that row is data"] = {"header": False} | (column if len(header) > 1 else {})
    choices["if it is the header"] = {"header": True} | (column if len(wordy) > 1 else {})
    first = layout.delimiter.join(header)[:60]
    raise SettingNeeded(f"{file.path} may have no header: it begins with {first!r}.", choices)


def _rival_header(layout: _CsvLayout) -> str | None:
    """The name of a single column, just above the header or below an empty row after it."""
    rows = layout.rows[:_MAX_TITLE_ROWS]
    filled = [number for number, row in enumerate(rows) if _filled_width(row)]
    rivals = [layout.header_row - 1] if layout.header_row - 1 in filled else []
    if _filled_width(layout.header) == 1 and len(filled) > (len(rows) + 1) / 2:  # not double-spaced
        rivals += [n for n in filled if n > layout.header_row and n - 1 not in filled]
    names = (rows[n][0] for n in rivals if _filled_width(rows[n]) == 1)
    return next(filter(_is_name, names), None)


def _is_name(cell: str) -> bool:
    return not cell.strip() or (is_short_item(cell) and not cell.startswith(_COMMENTS))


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


def _find_layout(table: Table, has_header: bool | None) -> _CsvLayout | None:
    """None if the file has no rows."""
    head = list(islice(table.file.lines(), SAMPLED_ROWS))
    field = table.field or "text"
    wanted = [n for n in (field, *field.split(",")) if not n.strip().isdecimal()]
    wanted = [] if has_header is False else wanted
    usual = "\t" if table.format == "tsv" else ","

    def layout(delimiter: str, quoted: bool) -> _CsvLayout | None:
        try:
            rows = list(_reader(head, delimiter, quoted, strict=False))
        except csv.Error:
            return None
        if rows and _NAMES_DELIMITER.fullmatch(head[0]):
            rows[0] = []
        if has_header is not False:
            comments = list(takewhile(lambda line: line.startswith("# "), head))
            rows[: len(comments)] = [[] for _ in comments]
        if not any(map(_filled_width, rows)):
            return None
        return _CsvLayout(delimiter, quoted, rows, *_header_row(rows, wanted))

    layouts = list(filter(None, (layout(d, True) for d in dict.fromkeys(usual + _DELIMITERS))))
    if has_header is False:  # with no header to fit, a delimiter must fit nearly every row
        layouts = [found for found in layouts if found.fit() >= _MOST_ROWS] or layouts[:1]
    best = max(layouts, key=_CsvLayout.rank, default=None)
    if best and best.delimiter == "\t" and not _quotes_are_regular(table.file):
        return layout("\t", False)
    return best


def _quotes_are_regular(file: TextFile) -> bool:
    """Spreadsheets quote a TSV's fields. Most other programs write a quote as it comes.

    Two stray quotes can pass for a pair, but the lines between them are whole rows.
    """
    try:
        for row in _reader(file.lines(), "\t", True, strict=True):
            for place, cell in enumerate(row):
                if "\n" in cell and "\t" in cell and _hides_rows(row, place):
                    return False
    except csv.Error:
        return False
    return True


def _hides_rows(row: Row, place: int) -> bool:
    lines = [line.split("\t") for line in "\t".join(row).split("\n") if line]
    if any(len(line) != len(row) for line in lines):
        return False
    return len(lines) > 2 or (place > 0 and lines[0][0].isdecimal() and lines[-1][0].isdecimal())


def _header_row(rows: list[Row], wanted: list[str]) -> tuple[int, bool]:
    """The first row of the usual width, unless titles stand above one that names the column.

    Titles have fewer cells than the header, or end with an empty row. A name that stands
    again further down its column is a value.
    """
    widest_above = 0
    for number, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        cells = sum(bool(cell.strip()) for cell in row)
        for place, name in enumerate(row if widest_above < cells else ()):
            if any(is_named(name, other) for other in wanted):
                column = (other[place] for other in rows if place < len(other))
                if sum(cell == name for cell in column) == 1:
                    return number, True
        widest_above = max(widest_above, cells) if cells else 0
    widths = [_filled_width(row) for row in rows]
    ((usual_width, _),) = Counter(filter(None, widths)).most_common(1)
    return next(number for number, width in enumerate(widths) if width >= usual_width), False


def _filled_width(row: Row) -> int:
    """Without the empty fields at its end."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


_DECODER = json.JSONDecoder()
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_ARRAY_ON_EACH_LINE = re.compile(r"\[[^\n]*\][ \t]*\n\s*\[")
_LONGEST_TOKEN = 16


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

    def is_one_array(self) -> bool:
        return self.peek() == "[" and not _ARRAY_ON_EACH_LINE.match(self._text, self._place)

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
    in_array = values.is_one_array()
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


def _lookup(record: Any, column: str) -> Any:
    if isinstance(record, dict) and column in record:
        return record[column]
    return _flatten(record).get(column)


def _unwrapped(file: TextFile, record: Any, field: str | None) -> list[Any]:
    """The records of a file that holds a single value, such as `{"data": [...]}`."""
    if rows := _from_pandas(record):
        return rows
    flat = _flatten(record)
    wanted = [field, *field.split(",")] if field else ["text"]
    named = [value for key, value in flat.items() if any(is_named(key, name) for name in wanted)]
    if any(map(_is_chat, named or flat.values())):
        return [record]
    if named:
        return named[0] if isinstance(named[0], list) and not field else [record]
    arrays = [value for value in flat.values() if isinstance(value, list) and value]
    tables = [array for array in arrays if isinstance(array[0], dict)]
    if len(tables) == 1:
        return tables[0]
    keys = ", ".join(map(repr, list(flat)[:30]))
    raise _OtherColumns(f"{file.path} holds one object, with the keys {keys}.", AS_TEXT)


def _from_pandas(frame: Any) -> list[Record]:
    """The rows of what `DataFrame.to_json` writes by column, by index or split."""

    def is_by_row(value: Any) -> bool:
        return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))

    if not isinstance(frame, dict) or not frame:
        return []
    if all(map(is_by_row, frame.values())):
        numbers = dict.fromkeys(chain.from_iterable(frame.values()))
        return [{name: column.get(number) for name, column in frame.items()} for number in numbers]
    if is_by_row(frame):
        return list(frame.values())
    names, rows = frame.get("columns"), frame.get("data")
    if isinstance(rows, list) and all(isinstance(row, list) for row in [names, *rows]):
        return [dict(zip(map(str, frame["columns"]), row, strict=False)) for row in rows]
    return []


def _json_cells(table: Table) -> Cells:
    records = _records(table.file)
    head = list(islice(records, SAMPLED_ROWS))
    if len(head) == 1:
        table.unit = "Record"
        head = list(enumerate(_unwrapped(table.file, head[0][1], table.field), start=1))
    elif head and head[0][0] == head[-1][0]:  # an array on one line
        table.unit = "Record"
        records = enumerate((record for _, record in records), start=len(head) + 1)
        head = list(enumerate((record for _, record in head), start=1))
    if not head:
        return
    values: dict[str, list[Any]] = {}
    for _, record in head[:SAMPLED_ROWS]:
        for key, value in _flatten(record).items():
            values.setdefault(key, []).append(value)
    columns = list(values)
    chosen = [columns[place] for place in table.choose(columns, list(values.values()))]
    for line, record in chain(head, records):
        yield line, [_lookup(record, column) for column in chosen]


_ROWS_PER_FETCH = 2048
_SAMPLED_PARQUET_ROWS = 100  # a cell may be an image
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "threads": 1,
}


def _parquet_cells(table: Table, scratch: Path | None) -> Cells:
    import duckdb

    file = table.file
    if scratch:
        scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = file.path.absolute()
        if path.suffix.lower() in COMPRESSIONS:  # DuckDB must seek
            path = Path(folder, "table.parquet")
            with path.open("wb") as unpacked:
                unpacked.writelines(file.byte_blocks())
        try:
            with duckdb.connect(config={**_SETTINGS, "temp_directory": folder}) as connection:
                yield from _query_cells(table, connection, glob.escape(str(path)))
        except duckdb.Error as error:
            reason = str(error).replace(str(path), file.path.name).splitlines()[0]
            message = f"{file.path} is not a whole Parquet file ({reason})."
            raise InputError(message, "Copy or write it again.") from None


def _query_cells(table: Table, connection: Any, pattern: str) -> Cells:
    def select(columns: Iterable[str], limit: str = "ALL") -> Any:
        source = "read_parquet(?, hive_partitioning = false)"
        query = f"SELECT {', '.join(columns)} FROM {source} LIMIT {limit}"
        return connection.execute(query, [pattern])

    relation = connection.read_parquet(pattern, hive_partitioning=False)
    leaves = list(_leaves(zip(relation.columns, relation.types, strict=True)))
    expressions = [".".join('"' + key.replace('"', '""') + '"' for key in k) for k, _ in leaves]
    # Python has no use for the other types, and cannot take a time zone without pytz.
    wordy = [re.search("VARCHAR|BLOB|JSON", t) and "TIME ZONE" not in t for _, t in leaves]
    sampled = [e if is_wordy else "NULL" for e, is_wordy in zip(expressions, wordy, strict=True)]
    sample = select(sampled, str(_SAMPLED_PARQUET_ROWS)).fetchall()
    values = [[row[place] for row in sample] for place in range(len(leaves))]
    places = table.choose([".".join(keys) for keys, _ in leaves], values)
    result = select(expressions[place] for place in places)
    batches = iter(lambda: result.fetchmany(_ROWS_PER_FETCH), [])
    yield from enumerate(chain.from_iterable(batches), start=1)


def _leaves(fields: Iterable[tuple[str, Any]]) -> Iterator[tuple[list[str], str]]:
    """The keys that lead to each column, through any structs, and its type."""
    for name, kind in fields:
        if kind.id == "struct":
            yield from (([name, *keys], leaf) for keys, leaf in _leaves(kind.children))
        else:
            yield [name], str(kind)


_BY_SUFFIX: dict[str, Format] = {f".{name}": name for name in get_args(Format)}
_BY_SUFFIX[".ndjson"] = "jsonl"


def suffix_of(path: Path) -> str:
    """In lower case, and from under any compression's."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()


def format_of(path: Path) -> Format:
    return _BY_SUFFIX.get(suffix_of(path), "text")


def holds_json_lines(file: TextFile) -> bool:
    """Whether a file that is not named as a table begins with two records, each on its line."""
    if not file.head().lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
        return False
    try:
        lines = islice(filter(str.strip, file.lines()), 2)
        return [type(json.loads(line)) for line in lines] == [dict, dict]
    except (ValueError, RecursionError):
        return False
