"""A laboratory for small language models, as a typed library."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from agpt_core.base import VERSION
from agpt_core.base.step_log import log as log

if TYPE_CHECKING:
    from agpt_core.studies import PresetLike, Study
    from agpt_core.trained import AnyPath, TrainedModel

__version__ = VERSION


def run(
    preset: "PresetLike",
    settings: Mapping[str, Any] | None = None,
    *,
    sweep: Mapping[str, Any] | None = None,
    arms: Sequence[str] = (),
    seeds: Sequence[int] = (),
    name: str = "",
    jobs: int | None = None,
    scheduler: str | None = None,
    foreground: bool = False,
    wait: bool = True,
    progress: bool = True,
) -> "Study":
    """Run a preset as `agpt run` does, wait for it, and return its results.

    An interrupt stops the runs, and each saves a checkpoint for `open_study(id).resume()`.

    Args:
        preset: A preset's name or path, an experiment's id, or a dict of a preset file's tables.
        settings: Values by key, for every arm.
        sweep: Lists of values by key.
        arms: Run only these.
        seeds: In place of the preset's.
        name: For the experiment, usable wherever its id is.
        jobs: The most runs at once.
        scheduler: A Dask scheduler's address, to run on a cluster.
        foreground: Run in this process, so that `breakpoint()` and profilers work.
        wait: If false, return at once. `Study.wait` waits later.
        progress: Show a bar on stderr, and how the text was read.

    Example:
        study = agpt_core.run({"train": {"steps": 200}, "sweep": {"train.lr": [0.01, 0.03]}})
        pandas.DataFrame(study.table())
    """
    from agpt_core.studies import run_study

    return run_study(
        preset,
        settings or {},
        sweep=sweep or {},
        arms=arms,
        seeds=seeds,
        wait=wait,
        progress=progress,
        name=name,
        jobs=jobs,
        scheduler=scheduler,
        foreground=foreground,
    )


def open_study(experiment: str) -> "Study":
    """The results of an earlier experiment, however it was launched.

    Args:
        experiment: Its id or name, or a preset's name for its latest experiment.

    Example:
        agpt_core.open_study("quickstart-1").resume().table()
    """
    from agpt_core.studies import Study

    return Study(experiment)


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
