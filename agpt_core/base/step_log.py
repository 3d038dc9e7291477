"""`agpt_core.log`: a user's own curves, collected while a training step runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_LOGGED: ContextVar[dict[str, list[Any]] | None] = ContextVar("logged", default=None)


def log(name: str, value: Any) -> None:
    """Add a point to a curve of your own, from a PyTorch module's `forward` or an optimizer.

    It does nothing outside a training step, so scoring and generation log nothing.

    Args:
        name: The curve's name, in the Monitor and in exports.
        value: A number or a tensor. The point is the mean of all that a step logs under the name.

    Example:
        agpt_core.log("attention_entropy", -(weights * weights.log()).sum(-1))
    """
    if (logged := _LOGGED.get()) is not None:
        # Reduced at once, as the caller may go on to change a tensor in place.
        is_tensor = hasattr(value, "detach")
        logged.setdefault(name, []).append(value.detach().float().mean() if is_tensor else value)


@contextmanager
def collecting_logs() -> Iterator[dict[str, list[Any]]]:
    """Gives the values that `log` is called with inside this, by name."""
    logged: dict[str, list[Any]] = {}
    token = _LOGGED.set(logged)
    try:
        yield logged
    finally:
        _LOGGED.reset(token)
