"""Comparing today's output with what an earlier release printed."""

_MIGRATED = {"format", "rules"}
"""Keys of a stored config that its migration rewrites."""


def holds(now, before):
    """Whether all that was there is still there, whatever has been added."""
    if isinstance(before, dict):
        kept = before.keys() - _MIGRATED
        return all(key in now and holds(now[key], before[key]) for key in kept)
    return now == before
