"""Formatting for display: users' text made safe, table cells, durations and counts."""

import re

from agpt_core.base.tables import Cell, Shown

# Control characters, bidi overrides, lone surrogates, and the transition marker U+E000.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ue000]")


def _visible_form(match: re.Match[str]) -> str:
    point = ord(match[0])
    if point < 0x20:
        return chr(0x2400 + point)
    return "◆" if point == 0xE000 else match[0].encode("unicode_escape").decode()


def printable(text: str, *, one_line: bool = False) -> str:
    """Replace control codes with visible symbols, so that a terminal does not interpret them."""
    text = _HIDDEN.sub(_visible_form, text)
    return text.replace("\n", "↵").replace("\t", "→") if one_line else text


def format_cell(cell: Cell, *, brief: bool = False) -> str:
    match cell:
        case Shown():
            return cell.brief if brief and cell.brief else cell.text
        case float() if abs(cell) >= 1000:
            return f"{cell:,.0f}"
        case float() if abs(cell) >= 100:
            return f"{cell:.1f}"
        case float():
            return f"{cell:.3f}"
        case int():
            return f"{cell:,}"
        case _:
            return cell or ""


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f} s"
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 60:
        return f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m {seconds:02}s"
    return f"{minutes // 60}h {minutes % 60:02}m"


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 run", "2 runs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
