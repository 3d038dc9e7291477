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

# By run state, verdict or decision.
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
    "keep": "green",
    "discard": "red",
    "crashed": "red",
    "diverged": "red",
    "undecided": "yellow",
    "unfinished": "cyan",
}

# By the first character of a line of a unified diff.
PATCH_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def bar(fraction: float, width: int) -> str:
    filled = round(width * min(max(fraction, 0), 1))
    return "━" * filled + "┄" * (width - filled)
