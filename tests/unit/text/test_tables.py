import csv
import gzip
import json
import lzma
import unicodedata
from pathlib import Path

import duckdb
import pytest

from agpt_core.base.errors import InputError
from agpt_core.text import files
from agpt_core.text.symbols import SEPARATOR
from tests.support.texts import (
    as_csv,
    as_jsonl,
    lines,
    parts_of,
    save,
    sentences,
    separated,
    split_of,
)

ROWS = [*sentences(0, 60), "Two lines;\nand a\ttab | bar", "'tis 12", "# no comment"]
CSV = as_csv(ROWS)
JSONL = as_jsonl(ROWS)
RECORDS = [{"id": number, "text": row} for number, row in enumerate(ROWS)]
COLUMN = lines('"' + row.replace('"', '""') + '"' for row in ROWS)
TURNS = [[{"role": "user", "content": "Ahoy"}], [{"content": "Ahoy"}]]
HEADER, BODY = CSV.split("\r\n", 1)


def with_line(text, number, line):
    rows = text.splitlines(keepends=True)
    return "".join([*rows[: number - 1], line + "\n", *rows[number - 1 :]])


FORMS = {
    "rows.jsonl": JSONL,
    "ROWS.NDJSON": JSONL,
    "rows.jsonl.gz": gzip.compress(JSONL.encode()),
    "windows.jsonl": (JSONL.replace("\n", "\r\n") + " \r\n").encode("utf-8-sig"),
    "crlf-inside.jsonl": as_jsonl(row.replace("\n", "\r\n") for row in ROWS),
    "reversed.jsonl": as_jsonl(reversed(ROWS)),
    "only-string.jsonl": as_jsonl(ROWS, "story"),
    "capitals.jsonl": lines(json.dumps({"url": "a", "TEXT": row}) for row in ROWS),
    "nested.jsonl": lines(json.dumps({"n": 1, "page": {"body": row}}) for row in ROWS),
    "empty-rows.jsonl": as_jsonl([None, "", " ", *ROWS]) + '{"id": 99}',
    "array.jsonl": json.dumps(RECORDS),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "lines.json": JSONL,
    "strings.json": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": "1", "data": RECORDS}),
    "pandas.json": json.dumps({"n": dict.fromkeys(range(63), 1), "text": dict(enumerate(ROWS))}),
    "pandas-index.json": json.dumps(dict(enumerate(RECORDS))),
    "pandas-split.json": json.dumps({"columns": ["n", "text"], "data": list(enumerate(ROWS))}),
    "closed.jsonl": as_jsonl(row + SEPARATOR for row in ROWS),
    "excel-unicode.csv": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "rows.csv": CSV,
    "rows.csv.xz": lzma.compress(CSV.encode()),
    "bom.csv": CSV.encode("utf-8-sig"),
    "nfd.csv": unicodedata.normalize("NFD", CSV),
    "mac.csv": CSV.replace("\r\n", "\r"),
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "semicolons-only-string.csv": as_csv(ROWS, ("nr", "review"), delimiter=";"),
    "tabs.csv": as_csv(ROWS, delimiter="\t"),
    "rows.tsv": as_csv(ROWS, delimiter="\t"),
    "quoted.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "padded.csv": as_csv([f" {row} " for row in ROWS], (" ID ", " Text ")),
    "index.csv": as_csv(ROWS, ("", "review")),
    "title.csv": "River log,\r\n,\r\n" + CSV,
    "title-only-string.csv": "River log\r\n\r\n" + as_csv(ROWS, ("nr", "review")),
    "details.csv": "Exported,2031-05-06\r\nBy,Ada\r\n\r\n" + CSV,
    "sep.csv": "sep=;\r\n" + as_csv(ROWS, delimiter=";"),
    "empty-rows.csv": f"{HEADER}\r\n\r\n,\r\n   \r\n7,\r\n{BODY},\r\n,\r\n",
    "trailing-separator.csv": as_csv(ROWS, lineterminator=",\r\n"),
    "groups.csv": ",Observed\r\n" + CSV,
    "comment.csv": "# Exported today\nreview\n" + COLUMN,
    "groups-only-string.csv": "Observed\r\n" + as_csv(ROWS, ("nr", "review")),
    "one-column.csv": "text\n" + COLUMN,
    "one-column-sep.csv": "sep=,\nreview\n" + COLUMN,
    "one-column-title.csv": "River log\n\ntext\n" + COLUMN,
    "one-column-empty-row.csv": "review\n\n" + COLUMN,
}


@pytest.fixture
def clean():
    return parts_of(save("documents.txt", separated(ROWS)))


@pytest.mark.parametrize("name", FORMS)
def test_the_same_documents_give_the_same_split_in_every_form(name, clean):
    assert parts_of(save(name, FORMS[name])) == clean


@pytest.mark.parametrize("name", ["array.json", "windows.jsonl", "bom.csv", "mac.csv"])
def test_a_row_may_lie_across_the_blocks_that_are_read(name, clean, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 7)
    assert parts_of(save(name, FORMS[name])) == clean


def test_parquet_is_read_whatever_its_name(clean):
    save("rows.jsonl", as_jsonl([*ROWS, None], 'a "body"'))
    duckdb.sql("COPY (FROM 'rows.jsonl') TO 'plain.parquet'")
    content = Path("plain.parquet").read_bytes()
    save("rows1.parquet", b"another file, which the pattern would fit")
    assert parts_of(save("rows[1].parquet", content)) == clean
    assert parts_of(save("rows.parquet.gz", gzip.compress(content))) == clean
    with pytest.raises(InputError, match="not a whole Parquet file"):
        split_of(save("cut.parquet", content[:-20]))


def test_format_overrides_the_suffix(clean):
    assert parts_of(save("dump.txt", JSONL), format="jsonl") == clean
    assert (
        parts_of(
            save("wide.txt", FORMS["rows.tsv"].encode("utf-16")), format="tsv", encoding="utf-16"
        )
        == clean
    )
    assert "".join(parts_of(save("rows.jsonl", JSONL), format="text")) == JSONL


def test_a_title_above_a_single_column_is_not_guessed_at(clean):
    save("a.csv", "River log\n\nreview\n" + COLUMN)
    with pytest.raises(
        InputError, match=r"which row is the header.*corpus\.field=review.*'River log'"
    ):
        split_of("a.csv")
    assert parts_of("a.csv", field="review") == clean
    double_spaced = save("b.csv", "name\r\r\n" + "".join(f"n{n}\r\r\n" for n in range(30)))
    assert sum(part.documents for part in split_of(double_spaced, header=True).parts()) == 30


def test_a_tsv_may_hold_quotes_as_they_come():
    rows = ['"Ahoy," he said', '"never closed', *sentences(0, 30)]
    save("raw.tsv", lines(["id\ttext", *(f"{n}\t{row}" for n, row in enumerate(rows))]))
    assert parts_of("raw.tsv") == parts_of(save("documents.txt", separated(rows)))


def test_the_text_column_is_named_where_it_is_not_plain(clean):
    save("two.jsonl", lines(json.dumps({"kind": "text", "Body": row}) for row in ROWS))
    save("two.csv", "kind,Body\n" + lines(f"text,This is row {n}." for n in range(30)))
    for name in ("two.jsonl", "two.csv"):
        with pytest.raises(InputError, match=r"several columns.*'kind', 'Body'.*corpus\.field"):
            split_of(name)
        with pytest.raises(InputError, match=r"no column 'title'.*'kind', 'Body'"):
            split_of(name, field="title")
    assert parts_of("two.jsonl", field="body") == clean
    with pytest.raises(InputError, match="no column of text"):
        split_of(save("numbers.csv", "a,b\n1,2.5\n3,2031-05-06\n"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", with_line(CSV, 2, "1,a,b"), "Line 2 .* 3 fields"),
        ("a.csv", with_line(CSV, 12, "11"), "Line 12 .* 1 field"),
        ("a.csv", CSV + "9,a,b\n", "Line 66 .* 3 fields"),
        ("a.csv", with_line(CSV, 12, '11,"never closed'), "Line 12 .* quote"),
        ("a.csv", CSV + '9,"cut sh', "Line 66 .* quote"),
        ("a.csv", HEADER, "is empty"),
        ("a.csv", as_csv([""] * 9), "No row .* has text in 'text'"),
        ("a.csv", BODY, "no header"),
        ("a.csv", COLUMN, "no header"),
        ("a.jsonl", lines([json.dumps({"id": "a", "m": t}) for t in TURNS]), "Line 2 .* turns"),
        ("a.jsonl", with_line(JSONL, 12, '{"text": "cut'), "Line 12 .* not valid JSON"),
        ("a.jsonl", with_line(JSONL, 12, '{"text": "a"'), "Line 12 .* not valid JSON"),
        ("a.jsonl", JSONL + '{"text": "cut', "Line 64 .* not valid JSON"),
        ("a.jsonl", with_line(JSONL, 5, '{"text": {"a": "b"}}'), "Line 5 .* neither text"),
        ("a.json", json.dumps({"data": [*RECORDS, {"text": ["a", {}]}]}, indent=1), "Record 64 "),
        ("a.json", json.dumps([*RECORDS, {"text": [1]}]), "Record 64 "),
        ("a.jsonl", with_line(JSONL, 5, "[" * 100_000), "Line 5 .* too deep"),
        ("a.jsonl", "", "is empty"),
        ("a.json", json.dumps(RECORDS, indent=1)[:-1], "before its array is closed"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_broken_row_is_named_by_its_line(name, content, cause):
    with pytest.raises(InputError, match=cause):
        split_of(save(name, content))


def test_a_title_above_rows_without_a_header_is_a_broken_row():
    with pytest.raises(InputError, match=r"Line 1 .* 1 field, and most rows 2"):
        split_of(save("a.csv", "River log\n" + BODY), header=False)


def test_a_folder_of_tables_is_all_their_rows(clean):
    save("shards/a.jsonl", as_jsonl(ROWS[:20]))
    save("shards/b.csv", as_csv(ROWS[20:-1]))
    save("shards/a-note.txt", ROWS[-1])
    assert parts_of("shards", include="*") == clean
    assert split_of("shards").facts.skipped == {"a-note.txt": "not a table"}
