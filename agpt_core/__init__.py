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
    """A trained model, by its run's id or name, or from a checkpoint file.

    A run brings its own plugins, but a file needs them named. `vocab` is the corpus of an MGPT
    file that came from elsewhere.
    """
    from agpt_core.trained import TrainedModel  # which brings numpy and numba

    return TrainedModel.open(run_or_path, plugins, vocab)
