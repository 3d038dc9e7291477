"""Reading minimal pairs: BLiMP's JSONL, and Zorro's lines of a bad sentence, then its good one."""

import json
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.text.files import COMPRESSIONS, TextFile, checksum, composed, read_file
from agpt_core.text.folders import files_of
from agpt_core.text.symbols import END

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (".txt", *_JSON_SUFFIXES)
_NOT_PAIRS = ("readme", "license", "licence")
_FIELDS = ("sentence_good", "sentence_bad")
_FORMS = (
    "Give .jsonl with sentence_good and sentence_bad, "
    "or .txt with each bad sentence on a line, and its good one on the next."
)

Lines = list[tuple[int, str]]
"""The lines that are not blank, each with its number."""


@dataclass(frozen=True)
class MinimalPairs:
    name: str
    paradigms: dict[str, int]
    """By name, how many pairs in a row each has."""
    sentences: list[str]
    """Each pair's good sentence, then its bad one."""

    @property
    def checksum(self) -> str:
        """Of the pairs themselves, however their files were named and saved."""
        return checksum("\n".join([str(list(self.paradigms.values())), *self.sentences]))


def read_pairs(source: str | Path) -> MinimalPairs:
    """Read a file, which is one paradigm, or a folder of them.

    Example:
        print(read_pairs("zorro").paradigms)
    """
    path = Path(source)
    if not path.exists():
        raise InputError(f"There are no pairs at {path}.", "Check the path.")
    files = files_of(str(path))
    if path.is_dir():
        files = [file for file in files if _is_paradigm(file)]
    if not files:
        raise InputError(f"{path} has no file of pairs.", _FORMS)
    paradigms: dict[str, int] = {}
    sentences: list[str] = []
    for file in files:
        inside = _uncompressed(file.relative_to(path if path.is_dir() else path.parent))
        name = composed(inside.with_suffix("").as_posix())
        if name in paradigms:
            raise InputError(f"{path} has two files for the paradigm {name}.", "Keep one.")
        own = _read_paradigm(file)
        paradigms[name] = len(own) // 2
        sentences += own
    return MinimalPairs(path.name if path.is_dir() else name, paradigms, sentences)


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def _is_paradigm(path: Path) -> bool:
    name = _uncompressed(path).name.lower()
    return name.endswith(_SUFFIXES) and not any(word in name for word in _NOT_PAIRS)


def _read_paradigm(path: Path) -> list[str]:
    suffix = _uncompressed(path).suffix.lower()
    if suffix not in (*_SUFFIXES, "") or TextFile(path).binary_kind():
        raise InputError(f"{path} is in neither form of minimal pairs.", _FORMS)
    stripped = (line.strip(" \t\ufeff").strip() for line in read_file(path).split("\n"))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    if not lines:
        raise InputError(f"{path} has no pairs.", _FORMS)
    if suffix in _JSON_SUFFIXES or lines[0][1].startswith("{"):
        return [sentence for line in lines for sentence in _json_pair(path, *line)]
    return _alternating(path, lines)


def _refusal(path: Path, number: int, problem: str) -> InputError:
    return InputError(f"Line {number} of {path} {problem}.", _FORMS)


def _json_pair(path: Path, number: int, line: str) -> list[str]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise _refusal(path, number, "is not a JSON object")
    for field in _FIELDS:
        sentence = row.get(field)
        if not (isinstance(sentence, str) and sentence.strip()):
            raise _refusal(path, number, f"has no text in {field}")
        if any(char in f"\n\r{END}" or "\ud800" <= char <= "\udfff" for char in sentence):
            raise _refusal(path, number, f"has a line break or a broken character in {field}")
    return [composed(row[field].strip()) for field in _FIELDS]


def _alternating(path: Path, lines: Lines) -> list[str]:
    """A lost line would turn every later pair around, so blank lines must not part a pair."""
    for number, line in lines:
        if "\t" in line:
            raise _refusal(path, number, "has a tab, as a table would")
    runs = groupby(enumerate(lines), lambda placed: placed[1][0] - placed[0])
    blocks = [[number for _, (number, _) in run] for _, run in runs]
    if len(blocks) == len(lines):  # every line is followed by a blank one
        blocks = [[number for number, _ in lines]]
    for block in blocks:
        if len(block) % 2:
            raise _refusal(path, block[-1], "has no partner: a sentence is missing there or above")
    texts = [composed(line) for _, line in lines]
    return [text for bad, good in zip(texts[::2], texts[1::2], strict=True) for text in (good, bad)]
