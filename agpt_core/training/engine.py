"""What a training engine is, which one runs a model, and its memory. This imports no engine."""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from agpt_core.base.workspace import Arrays
from agpt_core.models.base import GradientModel, LanguageModel
from agpt_core.models.kinds import ModelKind, ModelOptions
from agpt_core.nn.batch import Batch, Text
from agpt_core.training.options import OPTIMIZERS, TrainOptions

Model = TypeVar("Model", bound=GradientModel)

ENGINES = {
    "numba": "agpt_core.training.numba_engine:NumbaEngine",
    "torch": "agpt_core.training.pytorch.engine:TorchEngine",
}


class StepResult(NamedTuple):
    loss: float
    """The mean cross-entropy, without any extra losses."""
    gradient_norm: float
    """Before clipping."""
    curves: dict[str, float]
    """A module's extra losses, and what was given to `agpt_core.log`."""


class Engine(ABC, Generic[Model]):
    """The forward pass, backward pass and optimizer update of a step. `Trainer` drives it.

    Args:
        model: It is trained in place.
        text: The text that every batch is cut from.
        options: The keys of `[train]`.
        seed: With `steps_taken`, it decides a step's dropout.
        total_steps: The most that it will be asked to take.
    """

    precision = "float32"
    """Of the products in a step. Weights and optimizer state are always float32."""

    def __init__(
        self, model: Model, text: Text, options: TrainOptions, seed: int, total_steps: int
    ) -> None:
        self.model = model
        self.options = options
        self.seed = seed
        self.steps_taken = 0
        self.threads = 1
        """The cores that it may use. This can change between steps."""
        self.steps_per_sync = 1
        """How many steps to start before `sync`. A GPU runs ahead, so it wants many."""

    @abstractmethod
    def step(self, batch: Batch, lr: float) -> None:
        """Start one optimizer step, and count it in `steps_taken`.

        `batch` has `options.windows_per_step` windows, which `micro_batches` cuts up.
        """

    def micro_batches(self, batch: Batch) -> list[Batch]:
        size = self.options.batch_size
        return [batch.part(slice(first, first + size)) for first in range(0, len(batch), size)]

    @abstractmethod
    def sync(self) -> list[StepResult]:
        """Wait for the steps since the last call, and return their results."""

    @abstractmethod
    def save_best(self) -> None:
        """Keep a copy of the weights, for early stopping."""

    @abstractmethod
    def load_best(self) -> None:
        """Put that copy back."""

    @abstractmethod
    def state(self) -> Arrays:
        """The optimizer's state and the best weights."""

    @abstractmethod
    def restore(self, state: Arrays) -> None:
        """Take `state()` back."""

    @property
    @abstractmethod
    def step_mode(self) -> str:
        """How a step is run, in a few words, for the run's record."""

    def device_memory_mb(self) -> float | None:
        """What it holds of a GPU's memory, if it uses one."""
        return None


def with_engine_for(kind: ModelKind, train: TrainOptions, *, runs_model: bool) -> TrainOptions:
    """The options as they apply to `kind`. Only a network that is run has a use for a device."""
    if not (kind.neural and runs_model):
        return train.model_copy(update={"engine": kind.engine, "device": "cpu"})
    optimizer = OPTIMIZERS.components.get(train.optimizer)
    if kind.engine == "torch" or (optimizer and optimizer.engine == "torch"):
        return train.model_copy(update={"engine": "torch"})
    return train


def make_model(
    kind: ModelKind, options: ModelOptions, vocab_size: int, train: TrainOptions
) -> LanguageModel:
    """`kind` is on the engine of `train`."""
    if kind.engine == "numba":
        return kind.load()(options, vocab_size)
    model = kind.load()(options, vocab_size, train.device)
    model.use_threads(train.threads)
    return model


_TORCH_BYTES = 250_000_000
_GPU_LIBRARY_BYTES = 1_500_000_000  # on the host
_GPU_CONTEXT_BYTES = 800_000_000  # on the device, before any tensor
_TRAINING_COPIES = 7  # of the weights: gradients, the optimizer's averages and the best ones
_SCORED_ROWS = 16_384


def engine_bytes(train: TrainOptions) -> int:
    """What the engine's own libraries take of the host's memory."""
    if train.engine == "numba":
        return 0
    return _TORCH_BYTES if train.device == "cpu" else _TORCH_BYTES + _GPU_LIBRARY_BYTES


def autograd_bytes(model: ModelOptions, train: TrainOptions, vocab_size: int) -> int:
    """What a step on the host takes beyond numba's, which reuses its buffers."""
    if train.engine == "numba" or train.device != "cpu":
        return 0
    rows = train.batch_size * model.seq_len
    return model.working_bytes(vocab_size, rows, 0) + 4 * rows * vocab_size


def scoring_device_bytes(model: ModelOptions, vocab_size: int) -> int:
    """What any run holds of its GPU, since every run scores."""
    weights = 4 * model.weight_count(vocab_size)
    return _GPU_CONTEXT_BYTES + weights + model.working_bytes(vocab_size, _SCORED_ROWS, 0)


def training_device_bytes(
    model: ModelOptions, train: TrainOptions, vocab_size: int, tokens: int
) -> int:
    """What training on a text of `tokens` adds. A captured step keeps memory of its own."""
    weights = 4 * model.weight_count(vocab_size)
    rows = train.batch_size * model.seq_len
    step = model.working_bytes(vocab_size, rows, 0) + 12 * rows * vocab_size
    return _TRAINING_COPIES * weights + 2 * step + 2 * tokens
