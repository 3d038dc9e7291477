"""A run's one checkpoint file. Until training ends, it also holds the learner's state."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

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
_LEG = "leg"


class Leg(NamedTuple):
    """A run trains for `train.steps`, and then for each entry of `train.further`."""

    number: int = 0
    steps_before: int = 0


class Restored(NamedTuple):
    is_finished: bool
    leg: Leg
    learner_state: Arrays
    """Empty at the start of a leg."""


class RunCheckpoint:
    def __init__(
        self, model: LanguageModel, description: Description, workspace: RunWorkspace
    ) -> None:
        self.model = model
        self.description = description
        self.workspace = workspace
        self.path = workspace.folder / CHECKPOINT_FILE
        self.leg = Leg()
        """The one that a learner's state is of."""

    def save(self, learner_state: Arrays | None = None) -> None:
        tensors = dict(self.model.tensors())
        for name, tensor in (learner_state or {}).items():
            tensors[TRAINER_PREFIX + name] = tensor
        if learner_state:
            tensors[TRAINER_PREFIX + _LEG] = np.array(self.leg, np.int64)
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise RunError("The weights turned non-finite.", "Lower train.lr.")
        self.workspace.flush()  # so that the curves reach as far as the checkpoint does
        metrics = self.workspace.metrics.of_training()
        description = self.description.model_copy(update={"metrics": metrics})
        Checkpoint(description, tensors).save(self.path)

    def restore(self) -> Restored | None:
        """Load the weights and the metrics that an earlier attempt saved, if one did."""
        if not self.path.exists():
            return None
        try:
            saved = read_checkpoint(self.path)
        except InputError as error:
            raise InputError(error.message, _START_OVER) from None
        ours = StoredConfig.from_json(self.description.config)
        if StoredConfig.from_json(saved.description.config) != ours:
            raise InputError(f"{self.path} is another run's.", _START_OVER)
        saved.load_into(self.model)
        self.workspace.record(**saved.description.metrics)
        state = {
            name.removeprefix(TRAINER_PREFIX): tensor
            for name, tensor in saved.tensors.items()
            if name.startswith(TRAINER_PREFIX)
        }
        leg = Leg(*state.pop(_LEG).tolist()) if _LEG in state else Leg()
        return Restored(not saved.is_unfinished, leg, state)


def hand_on(finished: Path, target: Path, config: StoredConfig) -> None:
    """From a finished run's checkpoint, write one at the start of `config`'s last leg."""
    parent = read_checkpoint(finished)
    steps = int(parent.description.metrics.get("steps", 0))
    leg = Leg(len(config.settings["train.further"]), steps)
    tensors = {**parent.tensors, TRAINER_PREFIX + _LEG: np.array(leg, np.int64)}
    description = parent.description.model_copy(update={"config": config.to_json()})
    target.parent.mkdir(parents=True, exist_ok=True)
    Checkpoint(description, tensors).save(target)
