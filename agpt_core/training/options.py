"""The keys of `[train]`, their recipes, and the registries of optimizers and schedules."""

import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from agpt_core.base.options import Component, Options, Registry
from agpt_core.models.kinds import EngineComponent, EngineName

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


class TrainOptions(Options):
    """The keys of `[train]`. Each field's description says what it does.

    Example:
        TrainOptions(steps=2000, optimizer="adamw", lr=3e-3, schedule="cosine")
    """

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
    optimizer: str = Field(
        "muon",
        description="muon trains the hidden matrices, with AdamW for the rest. adam has no decay.",
    )
    beta2: float = Field(0.99, gt=0, lt=1, description="Adam's decay of the squared gradient.")
    schedule: str = Field("linear", description="How the learning rate changes after the warm-up.")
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
    engine: EngineName = Field(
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

    def unused(self) -> set[str]:
        unused = {"steps", "epochs"} if self.seconds else {"seconds"}
        if self.epochs:
            unused.add("steps")
        if not self.further:
            unused.add("further")
        if self.optimizer in OPTIMIZERS:  # a plugin's may not be loaded
            unused.update(OPTIMIZERS[self.optimizer].fixed)
        return unused

    def for_steps(self, steps: int) -> "TrainOptions":
        return self.model_copy(update={"steps": steps, "epochs": None, "seconds": None})


@dataclass(frozen=True, kw_only=True)
class OptimizerKind(EngineComponent):
    """A value of `train.optimizer`.

    `code` has the interface of `nn.optimizers.Optimizer`, and `torch_code` that of
    `training.pytorch.optimizer.TorchOptimizer`. Each is made with the keywords of `arguments`.

    Example:
        OPTIMIZERS.register(OptimizerKind(name="sgd", summary="Plain SGD.", code=Sgd))
    """

    role = "optimizer"
    fixed: dict[str, Any] = field(default_factory=dict)
    """Keywords that it is always made with. A key of `[train]` of the same name has no effect."""

    def arguments(self, options: TrainOptions) -> dict[str, Any]:
        return options.model_dump(include={"beta2", "weight_decay", "clip"}) | self.fixed


OPTIMIZERS: Registry[OptimizerKind] = Registry("train.optimizer")
for _name, _summary, _fixed in (
    ("muon", "Muon for the hidden matrices, and AdamW for the rest.", {"muon": True}),
    ("adamw", "Adam with decoupled weight decay.", {"muon": False}),
    ("adam", "Adam with no weight decay.", {"muon": False, "weight_decay": 0.0}),
):
    OPTIMIZERS.register(
        OptimizerKind(
            name=_name,
            summary=_summary,
            code="agpt_core.nn.optimizers:Optimizer",
            torch_code="agpt_core.training.pytorch.optimizer:TorchOptimizer",
            fixed=_fixed,
        )
    )

SCHEDULES: Registry[Component] = Registry("train.schedule")
"""Each one's code takes the progress after the warm-up, from 0 to 1, to a factor for `train.lr`."""
for _name, _summary, _factor in (
    ("linear", "Linear decay to 0.", lambda progress: 1 - progress),
    ("cosine", "Cosine decay to 0.", lambda progress: (1 + math.cos(math.pi * progress)) / 2),
    ("constant", "No decay.", lambda _: 1),
):
    SCHEDULES.register(Component(name=_name, summary=_summary, code=_factor))


def shard_count(batch_size: int, seq_len: int) -> int:
    """How many pieces a batch's gradient is summed from. The thread count never changes it."""
    most = min(batch_size, batch_size * seq_len // 192, 8)
    return 1 << max(most.bit_length() - 1, 0)
