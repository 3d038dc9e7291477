"""The marks and colours that the CLI and the TUI share. A colour is never the only cue."""

BEST_MARK = "★"

STATE_MARKS = {
    "queued": "·",
    "running": "▶",
    "done": "✓",
    "failed": "✗",
    "stopped": "■",
    "interrupted": "!",
    "pruned": "↓",
}

# By run state or verdict.
STATUS_STYLES = {
    "done": "green",
    "running": "cyan",
    "queued": "dim",
    "failed": "red",
    "stopped": "yellow",
    "interrupted": "yellow",
    "pruned": "dim",
    "better": "green",
    "worse": "red",
    "baseline": "dim",
    "too few seeds": "yellow",
    "not comparable": "yellow",
    "timed unevenly": "yellow",
}


def bar(fraction: float, width: int) -> str:
    filled = round(width * min(max(fraction, 0), 1))
    return "━" * filled + "┄" * (width - filled)
