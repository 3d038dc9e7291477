"""The keys of `[train]`, and the recipes that name sets of them."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from agpt_core.base.options import Options
from agpt_core.models.kinds import Engine

# A released recipe never changes. A better one gets a new name.
RECIPES: dict[str, dict[str, Any]] = {
    "modern": {},
    "published": {
        "steps": 10_000,
        "batch_size": 1,
        "lr": 3e-4,
        "optimizer": "adam",
        "beta2": 0.999,
        "schedule": "constant",
        "warmup": 0.0,
        "clip": 0.0,
        "weight_decay": 0.0,
        "dropout": 0.0,
        "order": "sequential",
        "initialization": "published",
    },
}

_LEARNERS = {
    "numba": "agpt_core.training.trainer:Trainer",
    "torch": "agpt_core.training.pytorch.learner:TorchLearner",
}


class TrainOptions(Options):
    recipe: Literal["modern", "published"] = Field(
        "modern", description="A named set of the keys below, which they override."
    )
    steps: int = Field(1000, ge=0, le=10**9, description="Optimizer steps.")
    epochs: int | None = Field(
        None, ge=1, le=100_000, description="Passes over the training text, in place of steps."
    )
    seconds: float | None = Field(
        None,
        gt=0,
        le=10**7,
        description="A time budget, in place of steps. The run times its step, and records how "
        "many it then takes. Unless train.threads is set, it uses one thread.",
    )
    further: tuple[Annotated[int, Field(ge=1, le=10**9)], ...] = Field(
        (),
        description="Then train for each of these many steps more, with the schedule and the "
        "optimizer begun afresh. `agpt extend --steps` adds one.",
    )
    patience: int | None = Field(
        None,
        ge=1,
        description="Stop after this many checks with no gain on the validation slice, and keep "
        "the best weights. Checks come each epoch, or else each tenth of the steps.",
    )
    batch_size: int = Field(8, ge=1, le=65_536, description="Windows in a step.")
    lr: float = Field(0.02, gt=0, description="The peak learning rate.")
    optimizer: Literal["muon", "adamw", "adam"] = Field(
        "muon",
        description="muon trains the hidden matrices, with AdamW for the rest. adam has no decay.",
    )
    beta2: float = Field(0.99, gt=0, lt=1, description="Adam's decay of the squared gradient.")
    schedule: Literal["linear", "cosine", "constant"] = Field(
        "linear", description="How the rate falls to 0 after the warm-up."
    )
    warmup: float = Field(0.02, ge=0, le=0.5, description="The share of steps that warm up.")
    clip: float = Field(1.0, ge=0, description="The largest gradient norm, or 0 for no clipping.")
    weight_decay: float = Field(0.1, ge=0, description="Decoupled decay of the matrices.")
    dropout: float = Field(
        0.0, ge=0, lt=1, description="Dropout on embeddings and residual branches."
    )
    order: Literal["random", "sequential"] = Field(
        "random", description="Shuffle the windows anew each epoch, or take them in order."
    )
    initialization: Literal["scaled", "published"] = Field(
        "scaled", description="scaled starts blocks near the identity. published is N(0, 2/fan_in)."
    )
    engine: Engine = Field(
        "numba", description="numba is the faster on a CPU. torch needs the torch extra."
    )
    device: str = Field(
        "cpu", description="cpu, cuda, cuda:N or mps. Any but cpu implies the torch engine."
    )
    threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Threads for a run. On numba they never change its result and, unset, runs "
        "share the free cores. On torch they change its rounding and, unset, it takes one.",
    )
    checkpoint_seconds: float = Field(30, gt=0, description="The time between checkpoints.")

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        if not re.fullmatch(r"cpu|mps|cuda(:(0|[1-9][0-9]{0,2}))?", device):
            raise ValueError("it should be cpu, cuda, cuda:N or mps")
        return device

    @model_validator(mode="before")
    @classmethod
    def _a_gpu_implies_torch(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("device", "cpu") != "cpu":
            return values | {"engine": "torch"}
        return values

    @model_validator(mode="before")
    @classmethod
    def _seconds_fix_the_threads(cls, values: Any) -> Any:
        """Spare cores come and go, and would give one arm more steps than another."""
        if isinstance(values, dict) and values.get("seconds") and not values.get("threads"):
            return values | {"threads": 1}
        return values

    @field_validator("further", mode="before")
    @classmethod
    def _one_number_is_a_list(cls, steps: Any) -> Any:
        return [steps] if type(steps) is int else steps or ()

    @property
    def decay(self) -> float:
        """The weight decay in effect."""
        return 0.0 if self.optimizer == "adam" else self.weight_decay

    @property
    def learner_code(self) -> str:
        """The `Learner` that trains under these options, as a lazy `"package.module:Name"` path."""
        return _LEARNERS[self.engine]

    def unused(self) -> set[str]:
        unused = {"steps", "epochs"} if self.seconds else {"seconds"}
        if self.epochs:
            unused.add("steps")
        if not self.further:
            unused.add("further")
        if self.optimizer == "adam":
            unused.add("weight_decay")
        return unused

    def for_steps(self, steps: int) -> "TrainOptions":
        return self.model_copy(update={"steps": steps, "epochs": None, "seconds": None})


def shard_count(batch_size: int, seq_len: int) -> int:
    """How many pieces a batch's gradient is summed from. No thread count has a say in it."""
    most = min(batch_size, batch_size * seq_len // 192, 8)
    return 1 << max(most.bit_length() - 1, 0)
