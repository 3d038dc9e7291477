"""Telling a list, with one item on a line, from running text."""

import unicodedata
from itertools import pairwise

from agpt_core.text.long_text import LongText

_MIN_ITEMS = 20
_MAX_WORDS = 5
_MAX_COLUMNS = 48
_ENDS_CLAUSE = tuple(".,;:!?{}。，；：！？、")


def is_list(text: LongText) -> bool:
    """Its lines are sorted, or nearly all of them are one short item."""
    excerpts = text.excerpts(range(len(text)), count=16, length=8192)
    if len(excerpts) == 1:
        lines = excerpts[0].strip().split("\n")
    else:
        lines = [line for excerpt in excerpts for line in excerpt.split("\n")[1:-1]]
    items = [line.strip() for line in lines if line.strip()]
    if len(set(items)) < _MIN_ITEMS:
        return False
    # Blank lines count against it, since they set verse and code apart.
    return _is_sorted(items) or sum(map(is_short_item, lines)) >= 0.9 * len(lines)


def is_short_item(line: str) -> bool:
    item = line.strip()
    if not 0 < len(item.split()) <= _MAX_WORDS or item.endswith(_ENDS_CLAUSE):
        return False
    wide = sum(unicodedata.east_asian_width(character) == "W" for character in item)
    return len(item) + wide <= _MAX_COLUMNS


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
