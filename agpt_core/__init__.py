"""A laboratory for small language models, as a typed library."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agpt_core.base import VERSION

if TYPE_CHECKING:
    from agpt_core.trained import AnyPath, TrainedModel

__version__ = VERSION


def load(
    run_or_path: "AnyPath", *, plugins: "Sequence[AnyPath]" = (), vocab: "AnyPath | None" = None
) -> "TrainedModel":
    """Open a trained model, to score text or generate.

    Args:
        run_or_path: A run's id or name, or the path of a checkpoint file.
        plugins: Python files that define the model. A run loads its own, but a file needs them.
        vocab: The corpus that an MGPT file from another tool was trained on.

    Example:
        model = agpt_core.load("quickstart-1.1")
        print(model.generate("ROMEO:"))
    """
    from agpt_core.trained import TrainedModel  # imports numpy and numba

    return TrainedModel.open(run_or_path, plugins, vocab)
