"""The keys of `[train]`, their recipes, and the registries of optimizers and schedules."""

import functools
import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import Field, create_model, field_validator, model_validator

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_VOCABULARY
from agpt_core.base.options import Component, Options, Registry
from agpt_core.models.kinds import EngineComponent, EngineName, ModelOptions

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

FAST_PATH = {"precision": "mixed", "cuda_graph": True}


def device_defaults(kind: object, device: object) -> dict[str, Any]:
    """The built-in transformer's fast path. No test can tell whether it is safe for other code."""
    is_fast = kind == "transformer" and str(device).startswith("cuda")
    return dict(FAST_PATH) if is_fast else {}


BUDGETS = ("seconds", "flops", "tokens")
"""The keys that a run turns into steps, once it has its model."""


class TrainOptions(Options):
    """The keys of `[train]`. Each field's description says what it does.

    Example:
        TrainOptions(steps=2000, optimizer="adamw", lr=3e-3, schedule="cosine")
    """

    recipe: Literal["modern", "published"] = Field(
        "modern", description="A named set of defaults for the keys below."
    )
    steps: int = Field(1000, ge=0, le=10**9, description="Optimizer steps.")
    epochs: int | None = Field(
        None, ge=1, le=100_000, description="Passes over the training text, in place of steps."
    )
    seconds: float | None = Field(
        None,
        gt=0,
        le=10**7,
        description="A time budget, in place of steps. The run measures its step time to fix its "
        "number of steps. Unless train.threads is set, it uses one thread.",
    )
    flops: float | None = Field(
        None,
        ge=1,
        le=1e24,
        description="A budget of training FLOPs, in place of steps. It includes counting n-grams.",
    )
    tokens: int | None = Field(
        None,
        ge=1,
        le=10**15,
        description="A budget of training tokens, in place of steps. Counting n-grams costs one "
        "pass.",
    )
    timed_steps: str | None = Field(
        None,
        pattern=r"^\d{1,20}:[1-9]\d{0,8}(,\d{1,20}:[1-9]\d{0,8})*$",
        description="Each seed's number of steps under a time budget, as in 1:540,2:528. A seed "
        "that is listed is not timed. Pinned presets set it.",
    )
    further: tuple[Annotated[int, Field(ge=1, le=10**9)], ...] = Field(
        (),
        description="Extra training phases, in steps. Each restarts the schedule and the "
        "optimizer. `agpt extend --steps` adds one.",
    )
    patience: int | None = Field(
        None,
        ge=1,
        description="Early stopping: stop after this many validation checks without improvement, "
        "and keep the best weights. It checks every epoch, or else every tenth of the steps.",
    )
    batch_size: int = Field(8, ge=1, le=65_536, description="Sequences per batch.")
    accumulate: int = Field(
        1,
        ge=1,
        le=4096,
        description="Gradient accumulation: a step averages the gradients of this many batches.",
    )
    lr: float = Field(0.02, gt=0, description="The peak learning rate.")
    optimizer: str = Field(
        "muon",
        description="muon trains the hidden matrices, with AdamW for the rest. adam has no weight "
        "decay.",
    )
    beta1: float = Field(
        0.9, ge=0, lt=1, description="Adam's β₁, the decay rate of the first moment."
    )
    beta2: float = Field(
        0.99, gt=0, lt=1, description="Adam's β₂, the decay rate of the second moment."
    )
    schedule: str = Field(
        "linear",
        description="The learning rate schedule after the warm-up. wsd is warm-up, stable, decay.",
    )
    warmup: float = Field(
        0.02, ge=0, le=0.5, description="The fraction of the steps that warm up the learning rate."
    )
    clip: float = Field(1.0, ge=0, description="Clip the gradient to this norm. 0 is off.")
    weight_decay: float = Field(
        0.1, ge=0, description="Decoupled weight decay, applied to matrices only."
    )
    dropout: float = Field(
        0.0, ge=0, lt=1, description="Dropout on embeddings and residual branches."
    )
    sampled: int = Field(
        0,
        ge=0,
        le=MAX_VOCABULARY + 1,
        description="Train with a sampled softmax over this many tokens, such as 256. 0 is the "
        "full softmax, which scoring and generation always use.",
    )
    order: Literal["random", "sequential"] = Field(
        "random", description="Shuffle the training sequences every epoch, or take them in order."
    )
    initialization: Literal["scaled", "published"] = Field(
        "scaled",
        description="The weight initialization. scaled starts each block near the identity. "
        "published is N(0, 2/fan_in).",
    )
    engine: EngineName = Field(
        "numba",
        description="The training backend. numba is faster on a CPU. torch needs the torch extra.",
    )
    device: str = Field(
        "cpu", description="cpu, cuda, cuda:N or mps. Any but cpu implies the torch engine."
    )
    precision: Literal["float32", "mixed"] = Field(
        "float32",
        description="mixed runs training's matrix products in bfloat16, where the device has it. "
        "Weights, the optimizer and scoring stay in float32. It is the default for the built-in "
        "transformer on CUDA.",
    )
    cuda_graph: bool = Field(
        False,
        description="On CUDA, replay the step as a CUDA graph, which runs none of a module's "
        "Python, and torch.compile a long run. It is the default for the built-in transformer.",
    )
    threads: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Threads per run. On numba, the default is a share of the free cores, and "
        "results do not depend on it. On torch, the default is 1, and it changes the rounding.",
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

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        given = [name for name in BUDGETS if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} are both budgets, and a run has one")
        return self

    @property
    def budget(self) -> str | None:
        """Which of `BUDGETS` is set."""
        return next((name for name in BUDGETS if getattr(self, name)), None)

    def unused(self) -> set[str]:
        unused = {name for name in BUDGETS if name != self.budget}
        if self.budget:
            unused |= {"steps", "epochs"}
        if self.epochs:
            unused.add("steps")
        if not (self.seconds and self.timed_steps):
            unused.add("timed_steps")
        if not self.further:
            unused.add("further")
        if not self.device.startswith("cuda"):
            unused.add("cuda_graph")
        if self.optimizer in OPTIMIZERS:  # a plugin's may not be loaded
            unused.update(OPTIMIZER_KEYS - OPTIMIZERS[self.optimizer].options.model_fields.keys())
        return unused

    @property
    def windows_per_step(self) -> int:
        return self.accumulate * self.batch_size

    def flops_per_token(self, model: ModelOptions, parameters: int, vocab_size: int) -> int:
        """The model's, less what a sampled softmax saves."""
        flops = model.flops_per_token(parameters, vocab_size)
        return flops - model.flops_saved(vocab_size, self.sampled)

    def left_of_budget(self, model: ModelOptions, counted_tokens: int) -> float:
        """What `flops` or `tokens` leaves for the steps, once the model has counted its text."""
        unit, budget, spent = "tokens", float(self.tokens or 0), counted_tokens
        if self.flops:
            unit, budget, spent = "FLOPs", self.flops, model.counting_flops(counted_tokens)
        if spent >= budget:
            raise InputError(
                f"Counting the training text takes {spent:,} {unit}, "
                f"which leaves nothing of train.{self.budget} = {budget:,.0f}.",
                "Raise the budget, or set train.steps in its place.",
            )
        return budget - spent

    def keys_of(self, component: Component) -> dict[str, Any]:
        """The keyword arguments of its optimizer or its schedule."""
        values = self.model_dump(include=set(component.options.model_fields))
        return dict(component.options(**values))

    def steps_of_seed(self, seed: int) -> int | None:
        """Its entry in `timed_steps`, if it has one."""
        entries = (entry.split(":") for entry in (self.timed_steps or "").split(",") if entry)
        return next((int(steps) for listed, steps in entries if int(listed) == seed), None)

    def for_steps(self, steps: int) -> "TrainOptions":
        return self.model_copy(update={"steps": steps, "epochs": None} | dict.fromkeys(BUDGETS))


OPTIMIZER_KEYS = {"beta1", "beta2", "weight_decay"}
"""The standard keys that an optimizer may take. They have no effect on one that does not."""


def _standard_keys(*names: str) -> type[Options]:
    fields: dict[str, Any] = {name: standard_field(name) for name in names}
    return create_model("AdamOptions", __base__=Options, **fields)


def standard_field(name: str, default: Any = None) -> tuple[Any, Any]:
    """A key of `TrainOptions` with its limits, for `create_model`, perhaps with another default."""
    info = TrainOptions.model_fields[name]
    default = info.default if default is None else default
    return info.rebuild_annotation(), Field(default, description=info.description)


@dataclass(frozen=True, kw_only=True)
class OptimizerKind(EngineComponent):
    """A value of `train.optimizer`. The fields of its `options` are keys of `[train]`.

    For PyTorch, `@optimizer` in `agpt_core.plugins` registers one. For the numba engine, `code` has
    the interface of `nn.optimizers.Optimizer`. It is made with its keys, `clip` and `fixed`.

    Example:
        OPTIMIZERS.register(OptimizerKind(name="sgd", summary="Plain SGD.", code=Sgd))
    """

    role = "optimizer"
    fixed: dict[str, Any] = field(default_factory=dict)
    """Keywords that it is always made with."""

    def arguments(self, options: TrainOptions) -> dict[str, Any]:
        return options.keys_of(self) | {"clip": options.clip} | self.fixed


OPTIMIZERS: Registry[OptimizerKind] = Registry("train.optimizer")
_ADAM = _standard_keys("beta1", "beta2")
_ADAMW = _standard_keys("beta1", "beta2", "weight_decay")
for _name, _summary, _options in (
    ("muon", "Muon for the hidden matrices, and AdamW for the rest.", _ADAMW),
    ("adamw", "Adam with decoupled weight decay.", _ADAMW),
    ("adam", "Adam with no weight decay.", _ADAM),
):
    OPTIMIZERS.register(
        OptimizerKind(
            name=_name,
            summary=_summary,
            options=_options,
            code="agpt_core.nn.optimizers:Optimizer",
            torch_code="agpt_core.training.pytorch.optimizer:TorchOptimizer",
            fixed={"muon": _name == "muon"},
        )
    )


class WsdOptions(Options):
    cooldown: float = Field(
        0.2,
        gt=0,
        le=1,
        description="The fraction of the steps after the warm-up in which the learning rate "
        "decays to 0.",
    )


SCHEDULES: Registry[Component] = Registry("train.schedule")
"""Each one's code takes the progress after the warm-up, from 0 to 1, to a factor for `train.lr`."""
for _name, _summary, _factor in (
    ("linear", "Linear decay to 0.", lambda progress: 1 - progress),
    ("cosine", "Cosine decay to 0.", lambda progress: (1 + math.cos(math.pi * progress)) / 2),
    ("constant", "No decay.", lambda _: 1),
):
    SCHEDULES.register(Component(name=_name, summary=_summary, code=_factor))
SCHEDULES.register(
    Component(
        name="wsd",
        summary="Warm-up, stable, then linear decay to 0.",
        options=WsdOptions,
        code=lambda progress, cooldown: min(1, (1 - progress) / cooldown),
    )
)


@functools.lru_cache(maxsize=64)
def options_with(optimizer: type[Options], schedule: type[Options]) -> type[TrainOptions]:
    """`TrainOptions` with the keys, and the defaults, of an optimizer and a schedule.

    Example:
        options_with(OPTIMIZERS["adamw"].options, WsdOptions)(schedule="wsd", cooldown=0.1)
    """
    for name in optimizer.model_fields.keys() & schedule.model_fields.keys():
        hint = "Rename it in one of them."
        raise InputError(f"The optimizer and the schedule both take train.{name}.", hint)
    if optimizer in (_ADAM, _ADAMW) and not schedule.model_fields:
        return TrainOptions
    infos = optimizer.model_fields | schedule.model_fields
    fields: dict[str, Any] = {name: (info.annotation, info) for name, info in infos.items()}
    return create_model("TrainOptions", __base__=TrainOptions, **fields)


def shard_count(batch_size: int, seq_len: int) -> int:
    """How many pieces a batch's gradient is summed from. The thread count never changes it."""
    most = min(batch_size, batch_size * seq_len // 192, 8)
    return 1 << max(most.bit_length() - 1, 0)
