"""Reading minimal pairs, as people save them."""

import gzip
import json

import pytest

from agpt_core.base.errors import InputError
from agpt_core.text.pairs import read_pairs

PAIRS = [("the café is open .", "the café are open ."), ("we run .", "we runs .")]
ZORRO = "".join(f"{bad}\n{good}\n" for good, bad in PAIRS)
BLIMP = "".join(json.dumps({"sentence_good": g, "sentence_bad": b}) + "\n" for g, b in PAIRS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", ZORRO.encode()),
        ("a.jsonl", BLIMP.encode()),
        ("a.txt", BLIMP.encode()),
        ("a.TXT", ZORRO.replace("\n", " \r\n").encode("utf-8-sig")),
        ("a.txt", ZORRO.replace("\n", "\r").rstrip().encode("utf-16")),
        ("a.txt", ZORRO.replace("\n", "\n\n").encode()),
        ("a.txt", ZORRO.replace("\nwe runs", "\n\nwe runs").replace("é", "e\u0301").encode()),
        ("a.jsonl.gz", gzip.compress(BLIMP.replace("\n", "\n\n").encode())),
    ],
)
def test_every_way_of_saving_gives_the_same_pairs(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    pairs = read_pairs(tmp_path / name)
    assert pairs.sentences == [sentence for pair in PAIRS for sentence in pair]
    assert pairs.paradigms == {"a": 2}


def test_each_file_of_a_folder_is_a_paradigm(tmp_path):
    folder = tmp_path / "mine"
    (folder / "more").mkdir(parents=True)
    files = {
        "b.txt": ZORRO * 2,
        "more/a.jsonl": BLIMP,
        "README.txt": "Hi",
        ".b.txt": "",
        "c.py": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    pairs = read_pairs(folder)
    assert (pairs.name, pairs.paradigms) == ("mine", {"b": 4, "more/a": 2})


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.txt", ZORRO + "alone .\n", "Line 5 of .* has no partner"),
        ("a.txt", "a\nb\nc\n\ne\nf\ng\n", "Line 3 of .* has no partner"),
        ("a.txt", "bad\tgood\nbad\tgood\n", "Line 1 of .* has a tab"),
        ("a.jsonl", BLIMP + '\n{"sentence_good": "cut', "Line 4 of .* is not a JSON object"),
        ("a.jsonl", BLIMP + '{"sentence_good": "a"}', "Line 3 of .* no text in sentence_bad"),
        ("a.jsonl", '{"sentence_good": 1, "sentence_bad": "a"}', "Line 1 .* in sentence_good"),
        ("a.jsonl", r'{"sentence_good": "a\nb", "sentence_bad": "a"}', "Line 1 .* line break"),
        ("a.json", "[\n]\n", "Line 1 of .* is not a JSON object"),
        ("a.csv", "good,bad\na,b\n", "neither form"),
        ("a.txt", "\n", "has no pairs"),
    ],
)
def test_a_broken_file_is_refused_with_its_line(tmp_path, name, text, problem):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=problem):
        read_pairs(tmp_path / name)
