"""Comparing today's output with what an earlier release printed."""

_MIGRATED = {"format", "rules"}
"""Keys of a stored config that its migration rewrites."""


def holds(now, before):
    """Whether all that was there is still there, whatever has been added."""
    if isinstance(before, dict):
        kept = before.keys() - _MIGRATED
        return all(key in now and holds(now[key], before[key]) for key in kept)
    if isinstance(before, list) and isinstance(now, list):
        return len(now) == len(before) and all(map(holds, now, before))
    return now == before


_TESTED = ("interval", "p_holm", "verdict", "needs", "seeds_needed")


def row_holds(now, before):
    """For a comparison's row. Its test allows for repeated looks, and so is no bolder."""
    if not holds(now, {k: v for k, v in before.items() if not k.startswith(_TESTED)}):
        return False
    if isinstance(old := before.get("interval"), list):
        low, high = now["interval"]
        if low > old[0] or high < old[1]:
            return False
    return now["verdict"] in (before["verdict"], "no detectable difference")
