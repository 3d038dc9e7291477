"""Telling a list, with one item on a line, from running text."""

import re
import unicodedata
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

from agpt_core.text.long_text import LongText

LineKind = Literal["list", "running", "unclear"]

_MIN_ITEMS = 20
_MIN_INITIALS = 5
_MAX_WORDS = 5
_MAX_COLUMNS = 48
_MIN_WRAP = 40
_STANZAS, _DOUBLE_SPACED = 0.02, 0.4
"""The shares of blank lines that show each."""
_NUMBER_OR_TIME = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?|\W?\d+([-/:.]\d+){2}.*")
_ENDS_CLAUSE = tuple(".,;:!?{}。，；：！？、")


def line_kind(text: LongText) -> LineKind:
    """A list has one word on a line, or is in alphabetical order.

    Lines of a few words may be titles, which must be shuffled, or verse, which must not.
    Numbers may be a time series.
    """
    excerpts = text.excerpts(range(len(text)), count=16, length=8192)
    if len(excerpts) == 1:
        lines = excerpts[0].strip().split("\n")
    else:
        lines = [line for excerpt in excerpts for line in excerpt.split("\n")[1:-1]]
    items = [line.strip() for line in lines if line.strip()]
    if len(set(items)) < _MIN_ITEMS or _is_wrapped(items):
        return "running"

    def most(test: Callable[[str], object]) -> bool:
        return sum(map(bool, map(test, items))) >= 0.9 * len(items)

    is_sorted = _is_sorted(items)
    # A log is sorted too, by the time or the label with which each line begins.
    initials = {item[0].casefold() for item in items if item[0].isalpha()}
    if is_sorted and len(initials) >= _MIN_INITIALS:
        return "list"
    blank = 1 - len(items) / len(lines)
    if most(_is_word):
        # A text with a token on each line repeats its words, or parts its sentences.
        runs_on = len(set(items)) < len(items) / 2 or _STANZAS <= blank < _DOUBLE_SPACED
        return "unclear" if runs_on or most(_NUMBER_OR_TIME.fullmatch) else "list"
    return "unclear" if not is_sorted and blank < _STANZAS and most(is_short_item) else "running"


def is_short_item(line: str) -> bool:
    item = line.strip()
    if not 0 < len(item.split()) <= _MAX_WORDS or item.endswith(_ENDS_CLAUSE):
        return False
    wide = sum(unicodedata.east_asian_width(character) == "W" for character in item)
    return len(item) + wide <= _MAX_COLUMNS


def _is_word(item: str) -> bool:
    """A long line without spaces is a formula in ASCII, but prose in Chinese."""
    if len(item.split()) > 1 or item.endswith(_ENDS_CLAUSE):
        return False
    return item.isascii() or is_short_item(item)


def _is_wrapped(items: list[str]) -> bool:
    """One sequence that is broken into lines, as in FASTA or base64."""
    widths = [len(item) for item in items if not item.startswith(">")]
    if items[0].startswith(">") and len(widths) >= len(items) / 2:
        return True
    widest = max(widths, default=0)
    return widest >= _MIN_WRAP and widths.count(widest) >= 0.9 * len(widths)


def _is_sorted(items: list[str]) -> bool:
    """Up or down, by code point or as a dictionary does it, with room for a few strays."""
    for keys in (items, [_dictionary_key(item) for item in items]):
        steps = [first < second for first, second in pairwise(keys) if first != second]
        in_one_direction = max(steps.count(True), steps.count(False))
        if len(steps) >= _MIN_ITEMS - 1 and in_one_direction >= 0.95 * len(steps):
            return True
    return False


def _dictionary_key(item: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFD", item.casefold())))
