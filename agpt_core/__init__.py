"""A laboratory for small language models, as a typed library."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from agpt_core.base import VERSION
from agpt_core.base.step_log import log as log

if TYPE_CHECKING:
    from agpt_core.trained import AnyPath, TrainedModel

__version__ = VERSION


def load(
    run_or_path: "AnyPath", *, plugins: "Sequence[AnyPath]" = (), vocab: "AnyPath | None" = None
) -> "TrainedModel":
    """Open a trained model, to score, generate or export with it.

    Args:
        run_or_path: A run's id or name, or a checkpoint file.
        plugins: The plugin files that a checkpoint file needs. A run brings its own.
        vocab: The corpus of an MGPT file from elsewhere, which holds no vocabulary.

    Example:
        >>> model = load("model.safetensors")
        >>> model.score("The cat sat.").ppl > 1
        True
    """
    from agpt_core.trained import TrainedModel  # imports numpy and numba

    return TrainedModel.open(run_or_path, plugins, vocab)
