"""Small invented corpora, and the forms in which people save them."""

import csv
import io
import json
import random
import re
import shlex
from pathlib import Path

import pytest

from agpt_core.base.errors import InputError
from agpt_core.experiment.config import parse_value
from agpt_core.text.options import CorpusOptions
from agpt_core.text.split import read_split
from agpt_core.text.symbols import SEPARATOR
from tests.support import prose

WORDS = ["heron", "barge,", "weir", "mist", "rows", "drifts", "past", "slow", "grey", "one", "the"]
WORDS += ["lock", "naïve", '"ahoy"']


def sentences(seed, count=400):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=12)) + "." for _ in range(count)]


def names(seed=0, count=1500):
    draw = random.Random(seed)
    syllables = ["da", "fe", "gi", "ho", "ju", "la", "me", "ni", "po", "ru"]
    return list(dict.fromkeys("".join(draw.choices(syllables, k=4)) for _ in range(count)))


def lines(items):
    return "".join(f"{item}\n" for item in items)


def separated(documents):
    return f"\n{SEPARATOR}\n".join(documents) + "\n"


def as_jsonl(rows, key="text"):
    return lines(json.dumps({"id": number, key: row}) for number, row in enumerate(rows))


def as_csv(rows, header=("id", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *enumerate(rows)])
    return out.getvalue()


def save(name, content):
    """In the test's own folder."""
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def split_of(source, **options):
    return read_split(CorpusOptions(source=source, **options))


def parts_of(source, **options):
    """The training part, the validation slice and the held-out part, as strings."""
    split = split_of(source, **options)
    return tuple(split.text.read(part.characters) for part in split.parts())


def documents_of(split):
    """In the split's order, by the ends that the reader recorded."""
    stops = split.text.document_ends.tolist()
    return [split.text.read(range(a + 1, b)) for a, b in zip([-1, *stops], stops, strict=False)]


def advised(source, match=None, **options):
    """The corpus must be refused. Its split under each piece of advice, typed as it stands."""
    with pytest.raises(InputError, match=match) as refusal:
        split_of(source, **options)
    splits = []
    for advice in re.split(r", or (?=corpus\.)", refusal.value.hint):
        typed = re.findall(r"corpus\.(\w+)=('[^']*'|\S+)", advice)
        assert typed, advice
        values = {key: parse_value(f"corpus.{key}", *shlex.split(text)) for key, text in typed}
        splits.append(split_of(source, **options | values))
    return splits


def play(size, seed=0):
    """Speeches under a few names, with some lines and paragraphs too long for a context."""
    rng = random.Random(seed)
    text = ""
    while len(text) < size:
        speech = prose(rng.choice([15, 30, 60, 150]), rng.randrange(3))
        if rng.random() < 0.1:
            speech = speech.replace("\n", " ")
        text += rng.choice(["ANN:\n", "Tess:\n", "TESS:\n"]) + speech + "\n" * rng.randint(2, 3)
    return text[:size]
