"""A run's one checkpoint file. Until training ends, it also holds the trainer's state."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from agpt_core.base.aliases import with_aliases
from agpt_core.base.errors import InputError, RunError
from agpt_core.base.workspace import Arrays
from agpt_core.experiment.settings import StoredConfig
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.models.base import LanguageModel
from agpt_core.models.checkpoint import (
    CHECKPOINT_FILE,
    TRAINER_PREFIX,
    Checkpoint,
    Description,
    read_checkpoint,
)

_START_OVER = "Remove that file, and resume to start over."
_PHASE = "leg"  # its name in stored checkpoints


class Phase(NamedTuple):
    """A run trains for `train.steps`, and then for each entry of `train.further`."""

    number: int = 0
    steps_before: int = 0


class RunCheckpoint:
    def __init__(
        self, model: LanguageModel, description: Description, workspace: RunWorkspace
    ) -> None:
        self.model = model
        self.description = description
        self.workspace = workspace
        self.path = workspace.folder / CHECKPOINT_FILE
        self.phase = Phase()
        """The one in progress."""

    def save(self, trainer_state: Arrays | None = None) -> None:
        tensors = dict(self.model.tensors())
        for name, tensor in (trainer_state or {}).items():
            tensors[TRAINER_PREFIX + name] = tensor
        if trainer_state:
            tensors[TRAINER_PREFIX + _PHASE] = np.array(self.phase, np.int64)
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise RunError("The weights turned non-finite.", "Lower train.lr.")
        self.workspace.flush()  # so that the curves reach as far as the checkpoint does
        metrics = self.workspace.metrics.of_training()
        description = self.description.model_copy(update={"metrics": metrics})
        Checkpoint(description, tensors).save(self.path)

    def restore(self) -> tuple[bool, Arrays]:
        """Load the weights and the metrics that an earlier attempt saved, if one did.

        Returns whether its training had finished, and the trainer's state, which is empty at the
        start of a phase.
        """
        if not self.path.exists():
            return False, {}
        try:
            saved = read_checkpoint(self.path)
        except InputError as error:
            raise InputError(error.message, _START_OVER) from None
        if _config_of(saved.description) != _config_of(self.description):
            raise InputError(f"{self.path} is another run's.", _START_OVER)
        saved.load_into(self.model)
        self.workspace.record(**saved.description.metrics)
        state = {
            name.removeprefix(TRAINER_PREFIX): tensor
            for name, tensor in saved.tensors.items()
            if name.startswith(TRAINER_PREFIX)
        }
        if _PHASE in state:
            self.phase = Phase(*state.pop(_PHASE).tolist())
        return not saved.is_unfinished, state


def _config_of(description: Description) -> StoredConfig:
    """With aliases, since a cluster's worker or a restored store may be unable to resolve them."""
    return StoredConfig.from_json(with_aliases({"config": description.config})["config"])


def fork_checkpoint(finished: Path, target: Path, config: StoredConfig) -> None:
    """From a finished run's checkpoint, write one at the start of `config`'s last phase."""
    parent = read_checkpoint(finished)
    steps = int(parent.description.metrics.get("steps", 0))
    phase = Phase(len(config.settings["train.further"]), steps)
    tensors = {**parent.tensors, TRAINER_PREFIX + _PHASE: np.array(phase, np.int64)}
    description = parent.description.model_copy(update={"config": config.to_json()})
    target.parent.mkdir(parents=True, exist_ok=True)
    Checkpoint(description, tensors).save(target)
