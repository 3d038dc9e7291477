import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.text import long_text, overlap, spans
from agpt_core.text.long_text import LongText
from agpt_core.text.overlap import LINE, PASSAGE, TextRange
from agpt_core.text.symbols import END, SEPARATOR
from tests.support import prose
from tests.support.texts import (
    advised,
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


def test_running_text_is_cut_from_the_end():
    text = prose(1000)
    assert parts_of(save("a.txt", text)) == (text[:900], "", text[900:])
    assert parts_of("a.txt", validation=True) == (text[:855], text[855:900], text[900:])


def test_documents_are_shuffled_and_never_cut():
    documents = [f"story {n}" for n in range(40)]
    train, _, heldout = parts_of(save("a.txt", separated([*documents, ""])))
    assert sorted((train + heldout).split(END)[:-1]) == sorted(documents)
    assert heldout.count(END) == 4
    assert set(heldout.split(END)[:-1]) != set(documents[-4:])
    assert "".join(parts_of("a.txt", max_documents=10)).count(END) == 10
    shorter, validation, same = parts_of("a.txt", validation=True)
    assert (shorter + validation, same) == (train, heldout)


def test_the_split_is_the_same_in_every_release():
    save("a.txt", separated(f"story {n}" for n in range(40)))
    assert parts_of("a.txt")[2] == "".join(f"story {n}{END}" for n in (18, 5, 29, 12))


def test_copies_of_a_document_stay_on_one_side_and_apart():
    rows = sentences(0, 60)
    copies = rows * 5 + [row.replace(" ", "  ", 1) for row in rows]
    parts = parts_of(save("a.txt", separated(copies)), validation=True)
    sides = [part.replace("  ", " ").split(END)[:-1] for part in parts]
    assert [len(set(side)) for side in sides] == [51, 3, 6]
    assert [len(side) for side in sides] == [306, 18, 36]
    assert sum(map(str.__eq__, sides[0], sides[0][1:])) < 20
    assert split_of("a.txt").copies == 300
    with pytest.raises(InputError, match="too few documents"):
        split_of(save("b.txt", separated(rows[:1] * 9)))


@pytest.mark.parametrize(
    "saved",
    [
        lines(sorted(names())),
        lines(names()).replace("\n", " \r\n") + "  \r\n\r\n",
        "\ufeff" + lines(names()).rstrip(),
    ],
    ids=["sorted", "padded", "unfinished"],
)
def test_a_list_is_split_alike_however_it_was_saved(saved):
    clean = parts_of(save("names.txt", lines(names())))
    assert sorted("".join(clean).splitlines()) == sorted(names())
    assert parts_of(save("saved.txt", saved)) == clean


VERSE = lines(f"{row[:24].rstrip()}," if n % 5 else "" for n, row in enumerate(sentences(0)))
CHINESE = lines("".join(random.Random(n).choices("山水火木金土日月", k=34)) for n in range(99))


@pytest.mark.parametrize(
    ("text", "mode"),
    [
        (lines(f"C{'(=O)N' * (9 + n % 7)}{n}" for n in range(200)), "lines"),
        (lines(f"[2031-05-06 {n:04}] Ada: {row}" for n, row in enumerate(sentences(0))), "none"),
        (lines(f"INFO {n:04} started" for n in range(400)), "none"),
        (
            lines(f"{name} rows on" + "\n" * (n % 16 == 15) for n, name in enumerate(names())),
            "none",
        ),
        (">weir\n" + lines(name.upper() * 3 for name in names()), "none"),
        (lines(name.upper() * 8 for name in names()), "none"),
        (lines(sorted(sentences(0))), "lines"),
        (lines(sorted(sentences(0), reverse=True)), "lines"),
        (lines(names(count=100_000) * 9), "lines"),
        (lines(sentences(0)), "none"),
        (prose(20_000), "none"),
        (VERSE, "none"),
        (CHINESE, "none"),
        (separated(names()), "separator"),
    ],
    ids=range(14),
)
def test_auto_takes_lines_for_a_list_alone(text, mode):
    assert split_of(save("a.txt", text)).options.documents == mode


def test_short_lines_are_neither_shuffled_nor_kept_in_order_unasked():
    text = lines(f"{name.title()} upon Weir" for name in names())
    shuffled, in_order = advised(save("titles.txt", text))
    assert (shuffled.documents, str(in_order.text)) == (len(names()), text)
    assert str(split_of("titles.txt", holdout=0).text) == text


def test_a_large_text_is_shuffled_in_passes_to_the_same_result(monkeypatch):
    at_once = parts_of(save("a.jsonl", as_jsonl(sentences(0))))
    for name, value in {"LARGE_BYTES": 8000, "PIECE": 500, "_BATCH": 7}.items():
        monkeypatch.setattr(f"agpt_core.text.split.{name}", value)
    assert parts_of("a.jsonl") == at_once


def test_near_copies_stay_on_one_side():
    draw = random.Random(0)
    posts = [" ".join(draw.choices(names(count=40), k=draw.randint(8, 10))) for _ in range(300)]
    rows = [f"RT @u{number}: {post}" for number, post in enumerate(posts * 3)]
    parts = parts_of(save("a.jsonl", as_jsonl(rows)), validation=True)
    sides = [{row.partition(": ")[2] for row in part.split(END)[:-1]} for part in parts]
    assert list(map(len, sides)) == [256, 14, 30]
    assert split_of("a.jsonl").near_copies == 600
    assert parts_of(save("b.jsonl", as_jsonl(rows[::-1])), validation=True) == parts


@pytest.mark.parametrize("space", [" ", ""], ids=["words", "ideographs"])
def test_a_long_document_stays_with_its_edited_copy(space):
    draw = random.Random(0)
    words = names() if space else [chr(0x4E00 + number) for number in range(500)]
    originals = [draw.choices(words, k=300) for _ in range(100)]
    edited = [[draw.choice(words) if draw.random() < 0.02 else w for w in o] for o in originals]
    split = split_of(save("a.jsonl", as_jsonl(map(space.join, originals + edited))))
    assert (split.copies + split.near_copies, split.heldout.documents) == (100, 20)


def test_a_shared_template_makes_no_near_copies():
    opening = " ".join(names(count=60))
    rows = [f"{opening} {' '.join(names(seed, 12))}" for seed in range(1, 300)]
    assert split_of(save("a.jsonl", as_jsonl(rows))).near_copies == 0


@given(st.lists(st.sampled_from([1, 1, 3, 10, 100, 400]), min_size=2, max_size=30))
def test_the_held_out_share_is_near_what_was_asked_or_is_refused(sizes):
    rows = [prose(40 * size, seed).strip() for seed, size in enumerate(sizes)]
    source = save("a.jsonl", as_jsonl(rows))
    try:
        split = split_of(source)
        assert sorted(documents_of(split)) == sorted(rows)
    except InputError:
        (split,) = advised(source)
    assert 0.066 < len(split.heldout.characters) / len(split.text) <= 0.15


def test_one_large_document_is_trained_on_wherever_it_falls():
    for seed in range(25):
        split = split_of(save("a.jsonl", as_jsonl([prose(9000, seed), *sentences(0, 30)])))
        assert len(split.heldout.characters) / len(split.text) == pytest.approx(0.1, abs=0.04)


def test_documents_may_be_chosen():
    rows = sentences(0, 30)
    for number, row in enumerate(rows):
        save(f"pages/{number}.txt", row + "\n")
    as_documents = parts_of(save("a.txt", separated(rows)))
    assert parts_of("pages", documents="files") == as_documents
    as_lines = parts_of(save("b.txt", lines(rows)), documents="lines")
    assert [part.replace("\n", END) for part in as_lines] == list(as_documents)
    in_order = "".join(parts_of("a.txt", documents="none"))
    assert in_order == separated(rows).replace(SEPARATOR, END)


def repeats_by_definition(text, start):
    """For each character from `start`, whether it lies in a repeat. White space does not count."""
    places = [place for place, symbol in enumerate(text) if symbol not in f" \n{END}"]
    letters = "".join(text[place] for place in places)
    passages = [
        (letters[first : first + PASSAGE], places[first], places[first + PASSAGE - 1] + 1)
        for first in range(len(letters) - PASSAGE + 1)
    ]
    for pattern, fewest in ((f"[^\n{END}]+", LINE), (f"[^{END}]+", 1)):
        for unit in re.finditer(pattern, text):
            inside = [place for place in range(*unit.span()) if text[place] not in " \n"]
            if len(inside) >= fewest:
                passages.append((("unit", *(text[p] for p in inside)), inside[0], inside[-1] + 1))
    first_places = {}
    repeated = np.zeros(len(text), bool)
    for content, first, stop in sorted(passages, key=lambda passage: passage[1]):
        if first_places.setdefault(content, first) < first and first >= start:
            repeated[first:stop] = True
    return [place for place in places if repeated[place]], places


@given(st.randoms(use_true_random=False).map(lambda draw: draw.getrandbits(32)))
def test_repeats_are_found_exactly(monkeypatch, seed):
    monkeypatch.setattr(long_text, "PIECE", 700)
    monkeypatch.setattr(overlap, "_WINDOWS_PER_BATCH", 200)
    draw = random.Random(seed)
    text = prose(2000, seed).replace("o", "ö").replace("e.\n", f"e.{END}")
    for _ in range(6):
        at = draw.randrange(len(text))
        copy = text[at : at + draw.choice([60, 115, 125, 400])]
        text += draw.choice(
            [copy, copy.replace(" ", "\n "), f"\n{draw.choice(text.split(END))}{END}"]
        )
        text += prose(draw.randrange(200), draw.random())
    region = TextRange(LongText.from_string(text), range(1500, len(text)))
    found = spans.as_mask(overlap.find_repeats(region, Workspace(2)), range(len(text)))
    expected, places = repeats_by_definition(text, text.index(text[1500:].lstrip(), 1500))
    first_line = text.index("\n", 1500)
    assert [p for p in places if found[p] and p > first_line] == [
        p for p in expected if p > first_line
    ]


def test_rules_and_borders_are_no_repeats():
    text = "".join(f"{row}\n+{'-' * 60}+{'-' * 60}+\n" for row in sentences(0))
    assert not len(overlap.repeated_spans(split_of(save("a.txt", text)), Workspace()))


@pytest.mark.parametrize("name", ["shakespeare", "gutenberg-5m"])
def test_the_named_corpora_hold_no_repeats(corpora, monkeypatch, name):
    monkeypatch.setenv("AGPT_DATA", str(corpora))
    split = split_of(name, validation=True)
    assert split.options.documents == "none"
    assert not len(overlap.repeated_spans(split, Workspace()))
