"""Data as people have it: each input is read rightly, or refused with advice that is tried here."""

import json
import struct
from pathlib import Path

import duckdb
import numpy as np
import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.config import resolve
from agpt_core.experiment.inputs import read_sources
from agpt_core.text.corpus import load_corpus
from agpt_core.text.inspection import reading_notes
from agpt_core.text.options import CorpusOptions
from agpt_core.text.records import Provenance
from agpt_core.text.samples import read_sample, write_sample
from agpt_core.text.split import read_secondary
from agpt_core.text.symbols import END, SEPARATOR
from tests.support import prose
from tests.support.texts import (
    advised,
    as_csv,
    as_jsonl,
    documents_of,
    lines,
    names,
    parts_of,
    save,
    sentences,
    separated,
    split_of,
)

ROWS = sentences(0, 100)
REPLIES = sentences(1, 100)
PAIRS = list(zip(ROWS, REPLIES, strict=True))


def holds(split, documents):
    return sorted(documents_of(split)) == sorted(documents)


def jsonl(name, records):
    return save(name, lines(map(json.dumps, records)))


def parquet(name, records, columns="*"):
    jsonl(".records", records)
    save(name, "")
    duckdb.sql(f"COPY (SELECT {columns} FROM read_json('.records')) TO '{name}' (FORMAT parquet)")
    return name


def code(number):
    return lines(f"row_{number}_{n} = {row!r}" for n, row in enumerate(sentences(number, 30)))


def turns(pair, role="role", content="content"):
    return [{role: "user", content: pair[0]}, {role: "bot", content: pair[1]}]


def in_parts(pair):
    call = {"role": "bot", "content": None, "tool_calls": []}
    return [*turns([[{"type": "image"}, {"type": "text", "text": text}] for text in pair]), call]


@pytest.mark.parametrize(
    ("write", "record"),
    [
        (jsonl, lambda pair: {"id": "a1", "source": "web", "messages": turns(pair)}),
        (jsonl, lambda pair: {"conversations": turns(pair, "from", "value")}),
        (jsonl, turns),
        (jsonl, in_parts),
        (lambda _, rows: save("a.json", json.dumps(rows, indent=1)), turns),
        (lambda _, rows: parquet("a.parquet", rows), lambda p: {"id": "a", "chat": turns(p)}),
    ],
    ids=["roles", "from-value", "arrays", "parts", "one-array", "parquet"],
)
def test_a_chat_is_a_line_for_each_turn(write, record):
    split = split_of(write("a.jsonl", list(map(record, PAIRS))))
    assert holds(split, [f"user: {question}\nbot: {reply}" for question, reply in PAIRS])


@pytest.mark.parametrize("field", ["ask,input,reply", "Ask, Reply", "1,3", ["ask", 3]])
def test_several_columns_are_joined_by_a_blank_line(field):
    records = [{"ask": ask, "input": "", "reply": reply} for ask, reply in PAIRS]
    rows = lines(f"{ask}\t\t{reply}" for ask, reply in PAIRS).replace('"', "")
    expected = ["\n\n".join(pair) for pair in PAIRS]
    for source in (save("a.json", json.dumps(records)), parquet("a.parquet", records)):
        assert holds(split_of(source, field=field), expected)
    tsv = split_of(save("a.tsv", "ask\tinput\treply\n" + rows), field=field)
    assert holds(tsv, [text.replace('"', "") for text in expected])


def test_parquet_may_nest_its_text_or_hold_it_as_bytes():
    records = [{"kind": "a", "meta": {"title": row}} for row in ROWS]
    assert holds(split_of(parquet("a.parquet", records), field="meta.title"), ROWS)
    columns = "now() AS saved, encode(meta.title) AS body"
    assert holds(split_of(parquet("b.parquet", records, columns)), ROWS)


def test_ids_are_never_taken_for_the_text():
    jsonl("a.jsonl", [{"id": f"n{n}", "lines": [row, row]} for n, row in enumerate(ROWS)])
    assert holds(*advised("a.jsonl"), [f"{row}\n{row}" for row in ROWS])
    jsonl("b.jsonl", [{"doc_id": f"n{n}", "tokens": [n]} for n in range(50)])
    advised("b.jsonl", "no column of text")


@pytest.mark.parametrize(
    ("value", "read", "note"),
    [
        ("cut \ud83d", ["cut \ufffd"], "1 cell"),
        ("a\0b", ["a\ufffdb"], "1 cell"),
        (1984, ["1984"], "1 cell"),
        (float("nan"), [], "1 row without text"),
    ],
    ids=["surrogate", "nul", "number", "nan"],
)
def test_one_odd_cell_stops_nothing_and_is_noted(value, read, note):
    split = split_of(save("a.jsonl", as_jsonl([*ROWS, value])))
    assert holds(split, ROWS + read)
    assert note in reading_notes(split)[0]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("names.csv", lines(names(count=99)), names(count=99)),
        ("labels.tsv", lines(f"{n % 2}\t{row}" for n, row in enumerate(ROWS)), ROWS),
        ("sms.tsv", lines(f"ham\t{row}" for row in ["See you", *ROWS]), ["See you", *ROWS]),
        ("rows.csv", as_csv(ROWS).partition("\n")[2], ROWS),
        ("jokes.csv", "joke\n" + lines(f"an eel, {n}" for n in range(99)), None),
        ("wiki_00", as_jsonl(ROWS), ROWS),
        ("quoted.txt", f" {SEPARATOR} ".join(ROWS), ROWS),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_the_first_advice_reads_an_unclear_file_rightly(name, content, expected):
    first, *_ = advised(save(name, content))
    assert holds(first, expected or content.splitlines()[1:])


def test_a_cell_that_says_text_makes_no_header():
    rows = (f"{n}\timage\t" if n % 7 == 2 else f"{n}\ttext\t{row}" for n, row in enumerate(ROWS))
    (split,) = advised(
        save("a.tsv", "id\ttype\tmessage\n" + lines(rows)), "'id', 'type', 'message'"
    )
    assert holds(split, [row for n, row in enumerate(ROWS) if n % 7 != 2])


@pytest.mark.parametrize("closed", [21, 80])
def test_two_stray_quotes_swallow_no_rows(closed):
    rows = [row.replace('"', "") for row in ROWS]
    rows[20] = '"' + rows[20]
    rows[closed] += '"'
    save("a.tsv", "id\ttext\n" + lines(f"{n}\t{row}" for n, row in enumerate(rows)))
    assert holds(split_of("a.tsv"), rows)


MENTION = f"A story ends with {SEPARATOR} and stops."


def test_a_mention_of_the_separator_ends_no_document():
    assert holds(split_of(save("a.jsonl", as_jsonl([*ROWS, MENTION]))), [*ROWS, MENTION])
    files = [code(n) + f'STOP = "{SEPARATOR}"\nEND{SEPARATOR}\n' * (n == 2) for n in range(10)]
    for number, content in enumerate(files):
        save(f"tree/{number}.py", content)
    text = "".join(files)
    cut = len(text) * 9 // 10
    assert parts_of("tree") == (text[:cut], "", text[cut:])
    assert holds(split_of("tree", documents="files"), [content.strip() for content in files])
    book = prose(3000) + MENTION * 3 + prose(3000, 1)
    assert "".join(parts_of(save("book.txt", book))) == book


@pytest.mark.parametrize("tokenizer", ["char", "word"])
def test_a_sample_keeps_mentions_and_separators_apart(tokenizer):
    source = save("a.jsonl", as_jsonl([*ROWS, MENTION, MENTION * 2]))
    options = CorpusOptions(source=source, tokenizer=tokenizer, holdout=0)
    corpus = load_corpus(options)
    facts = {"corpus": options, "provenance": Provenance(), "marker": False, "aligned_to": None}
    write_sample(Path("sample.txt"), corpus.tokens, corpus.tokenizer, **facts)
    sample = read_sample(options.for_other("sample.txt"), Workspace())
    assert np.array_equal(sample.tokens(corpus.tokenizer, Workspace()), corpus.tokens)


def test_rows_without_documents_are_running_text():
    rows = [line for row in ROWS for line in ("", f" {row} \n", row)]
    source = parquet("wiki.parquet", [{"text": row} for row in rows])
    text = "".join(parts_of(source, documents="none"))
    assert text == "".join(f"\n {row} \n{row}\n" for row in ROWS)


@pytest.mark.parametrize("key", ["corpus.source", "eval.corpus"])
def test_a_text_that_is_scored_whole_keeps_its_order(key):
    settings = {"corpus.source": "python-docs", "eval.protocol": "whole"}
    for source, text in [
        (save("a.jsonl", as_jsonl(ROWS)), END.join([*ROWS, ""])),
        (save("names.txt", lines(names())), lines(names())),
    ]:
        assert str(read_sources(resolve(settings | {key: source}), Workspace()).scored.text) == text


def test_the_first_corpus_settles_what_a_second_leaves_open():
    titles = save("titles.txt", lines(f"{name} upon Weir" for name in names()))
    with pytest.raises(InputError, match="describe the first corpus"):
        read_secondary(CorpusOptions(), titles, Workspace())
    assert read_secondary(CorpusOptions(documents="lines"), titles, Workspace()).documents


@pytest.mark.parametrize("data", ["data/train-0-of-1.parquet", "rows.txt"])
def test_a_data_sets_readme_and_licence_are_not_its_text(data):
    if data.endswith("txt"):
        save(f"set/{data}", separated(ROWS))
    else:
        parquet(f"set/{data}", [{"text": row} for row in ROWS])
    about = {"README.md": prose(90_000), "LICENSE": prose(900), "dataset_info.json": "{}"}
    for name, content in about.items():
        save(f"set/{name}", content)
    split = split_of("set")
    assert holds(split, ROWS)
    assert split.facts.skipped.keys() == about.keys()


def test_two_data_sets_in_a_folder_are_not_merged_unasked():
    for config in ("raw", "small"):
        save(f"hub/{config}/train-0.jsonl", as_jsonl(ROWS))
        save(f"hub/{config}/test-0.jsonl", as_jsonl(REPLIES))
    first, merged = advised("hub", "more than one data set")
    assert (first.train.documents, first.heldout.documents, merged.documents) == (100, 100, 400)

    save("shards/a.jsonl", as_jsonl(ROWS))
    for key in ("id", "label"):
        save("shards/labels.jsonl", as_jsonl(names(count=50), key))
        assert holds(*advised("shards", r"labels\.jsonl does not"), ROWS)


def test_tables_beside_as_much_text_are_not_guessed_at():
    save("both/a.jsonl", as_jsonl(ROWS))
    for number, reply in enumerate(REPLIES):
        save(f"both/{number}.txt", reply)
    tables, text, both = advised("both")
    assert holds(tables, ROWS) and holds(both, ROWS + REPLIES)
    assert sorted(str(text.text).splitlines()) == sorted(REPLIES)


@pytest.mark.parametrize("name", ["eval.jsonl", "test_set.jsonl", "hidden-test.jsonl"])
def test_a_users_evaluation_rows_are_held_out(name):
    save("set/train.jsonl", as_jsonl(ROWS))
    save(f"set/{name}", as_jsonl(REPLIES[:40]))
    assert parts_of("set")[2].split(END)[:-1] == REPLIES[:40]


def test_splits_are_found_in_a_folder_that_is_named_for_them():
    save("set/train_test_split/train.jsonl", as_jsonl(ROWS))
    save("set/train_test_split/test.jsonl", as_jsonl(REPLIES))
    assert parts_of("set")[2].split(END)[:-1] == REPLIES


def test_data_that_is_only_named_like_a_licence_is_read():
    save("set/license_plates.jsonl", as_jsonl(ROWS))
    save("set/notice-board.jsonl", as_jsonl(REPLIES))
    save("set/LICENSE-MIT", prose(900))
    assert holds(split_of("set"), ROWS + REPLIES)


def test_a_file_beside_splits_is_neither_dropped_nor_mixed_in_unasked():
    for seed, name in enumerate(("train", "test", "more")):
        save(f"set/{name}.txt", prose(2000, seed))
    splits, everything = advised("set", r"more\.txt")
    assert splits.text.read(splits.heldout.characters).strip() == prose(2000, 1).strip()
    assert list(map(len, everything.facts.files.values())) == [3]


@pytest.mark.parametrize(
    "files",
    [
        "the-night-train.txt the-driving-test.txt winter.txt",
        "train.py tests/test_model.py tests/test_data.py model.py README.md",
        "train.py test.py model.py",
        "train.py test.py",
        "scripts/train.sh scripts/eval.sh model.py README.md",
    ],
)
def test_a_train_in_a_name_makes_no_split(files):
    for number, name in enumerate(files.split()):
        save(f"folder/{name}", code(number))
    facts = split_of("folder").facts
    assert {role: len(read) for role, read in facts.files.items()} == {"train": len(files.split())}


def test_small_tables_do_not_stop_a_folder_of_code():
    for number in range(3):
        save(f"app/src/{number}.ts", code(number))
    save("app/tsconfig.json", '{\n  // a comment\n  "strict": true\n}\n')
    save("app/src/people.csv", "name,town\nAda,Weir\n")
    assert "".join(parts_of("app")) == "".join(map(code, range(3)))


def test_a_linked_folder_is_read_once():
    save("set/a.jsonl", as_jsonl(ROWS))
    save("elsewhere/b.jsonl", as_jsonl(REPLIES))
    try:
        for link, target in [("more", "../elsewhere"), ("twice", "../elsewhere"), ("up", "..")]:
            Path("set", link).symlink_to(target, target_is_directory=True)
    except OSError:
        pytest.skip("needs symbolic links")
    assert holds(split_of("set"), ROWS + REPLIES)


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


@pytest.mark.parametrize(
    ("name", "content", "source", "cause"),
    [
        ("set/data-0.arrow", b"\xff" * 4 + struct.pack("<I", 200) + bytes(99), "set", "Arrow"),
        ("train.bin", struct.pack("<65H", *range(65)) * 9, "train.bin", "token ids, not text"),
        ("a.txt", POINTER, "a.txt", "git lfs pull"),
        ("set/a.parquet", POINTER, "set", "git lfs pull"),
    ],
    ids=["arrow", "ids", "pointer", "pointer-in-folder"],
)
def test_what_is_not_text_is_named_for_what_it_is(name, content, source, cause):
    save("set/state.json", json.dumps({"files": [{"filename": "data-0.arrow"}]}))
    save(name, content)
    with pytest.raises(InputError, match=cause):
        split_of(source)


def test_a_pinned_checksum_checks_a_reading_and_never_chooses_one():
    save("names.csv", lines(["name", *names()]))
    save("set/a.txt", prose(2000))
    save("set/README.md", prose(200, 1))
    for source, setting, cause in [
        ("names.csv", {"header": True}, "may have no header"),
        ("set", {"include": "*"}, "reads it differently"),
    ]:
        meant = split_of(source, **setting)
        assert split_of(source, sha256=meant.options.sha256, **setting).checksum == meant.checksum
        with pytest.raises(InputError, match=cause):
            split_of(source, sha256=meant.options.sha256)


def test_a_prompt_in_turns_is_not_taken_without_its_reply():
    jsonl("a.jsonl", [{"prompt": turns(pair)[:1], "completion": pair[1]} for pair in PAIRS])
    advised("a.jsonl", "several columns")
    expected = [f"user: {question}\n\n{reply}" for question, reply in PAIRS]
    assert holds(split_of("a.jsonl", field="prompt,completion"), expected)


def test_dates_and_titles_do_not_stand_in_for_a_text_that_cannot_be_read():
    jsonl("a.jsonl", [{"day": f"2024-01-01 10:{n:02}", "tokens": [n]} for n in range(50)])
    advised("a.jsonl", "no column of text")
    jsonl("b.jsonl", [{"title": "Weir", "parts": [{"context": row}]} for row in ROWS])
    with pytest.raises(InputError, match="'parts', is neither text"):
        split_of("b.jsonl")


def test_the_advice_for_one_object_or_a_missing_column_works():
    content = json.dumps({"first": ROWS[0], "second": ROWS[1]})
    (split,) = advised(save("a.json", content), "one object")
    assert str(split.text) == content
    for source in (save("a.jsonl", as_jsonl(ROWS, "body")), save("a.csv", as_csv(ROWS))):
        assert holds(*advised(source, "no column 'title'", field="title"), ROWS)


def test_the_advice_for_a_wrong_encoding_or_an_empty_column_works():
    (split,) = advised(save("a.txt", lines(ROWS)), "not ascii", encoding="ascii")
    assert str(split.text) == lines(ROWS)
    jsonl("a.jsonl", [{"text": "", "body": row} for row in ROWS])
    with pytest.raises(InputError, match=r"No row.*corpus\.field"):
        split_of("a.jsonl")
    assert holds(split_of("a.jsonl", field="body"), ROWS)


@pytest.mark.parametrize("mention", [f"({SEPARATOR})", f"**{SEPARATOR}**", f"eos={SEPARATOR},"])
def test_a_mention_in_brackets_or_markup_ends_no_document(mention):
    book = "".join(f"{prose(900, seed)}See {mention} here.\n" for seed in range(15))
    assert "".join(parts_of(save("book.md", book))) == book


@pytest.mark.parametrize(
    "text",
    [
        lines(f"2024-03-01T10:{n // 60:02}:{n % 60:02},{n % 7},ok" for n in range(200)),
        lines(round(np.sin(n) + n / 50, 3) for n in range(200)),
        lines(name + "\n" * (n % 4 == 3) for n, name in enumerate(names(count=200))),
    ],
    ids=["log", "series", "stanzas"],
)
def test_lines_without_spaces_that_may_run_on_are_not_shuffled_unasked(text):
    _, in_order = advised(save("a.txt", text), "may be a list")
    assert str(in_order.text) == text


def test_a_test_file_is_not_trained_on_for_lack_of_one_named_train():
    for seed, name in enumerate(("data", "dev", "test")):
        save(f"set/{name}.jsonl", as_jsonl(sentences(seed, 100 - 30 * seed)))
    held, merged = advised("set", "named for training")
    assert [part.documents for part in held.parts()] == [100, 70, 40]
    assert merged.documents == 210 and list(merged.facts.files) == ["train"]


@pytest.mark.parametrize("files", ["trainset.txt testset.txt", "train/a.py test/b.py"])
def test_other_usual_names_make_splits(files):
    for number, name in enumerate(files.split()):
        save(f"folder/{name}", code(number))
    assert parts_of("folder") == (code(0), "", code(1))
