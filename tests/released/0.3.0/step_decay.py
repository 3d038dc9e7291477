"""A schedule of your own, for either engine. `drop` and `at` become keys of [train]."""

from agpt_core.plugins import schedule


@schedule("steps")
def steps(progress: float, drop: float = 0.1, at: float = 0.8) -> float:
    """The full learning rate, then one drop."""
    return 1 if progress < at else drop
