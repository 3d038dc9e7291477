"""A PyTorch module as a language model. It is scored in float32, on its own device."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from agpt_core.base.arrays import Windows
from agpt_core.base.workspace import Arrays
from agpt_core.models.base import GradientModel
from agpt_core.models.checkpoint import Checkpoint
from agpt_core.models.kinds import ModelOptions
from agpt_core.models.pytorch.devices import (
    as_tensor,
    device_name,
    disable_tf32,
    has_bfloat16,
    is_out_of_memory,
    open_device,
    out_of_memory,
    seed_device,
)
from agpt_core.nn.batch import Batch
from agpt_core.nn.parameters import checked_tensor

ParamGroup = Literal["hidden", "table", "vector"]
"""Muon updates the hidden matrices, and Adam the rest. Vectors get no weight decay."""

_CPU_ROWS = 2048
_GPU_ROWS = 65_536
_MAX_LOGITS = 2**26  # in one call


class TorchModel(GradientModel):
    """`module` takes [batch, length] tokens, and any `extras`, to [batch, length, vocabulary]."""

    engine = "torch"
    thread_safe = False
    module: nn.Module

    def __init__(self, options: ModelOptions, vocab_size: int, device: str) -> None:
        super().__init__(options, vocab_size)
        self.device = open_device(device)
        self.device_name = device_name(self.device)
        rows = _CPU_ROWS if self.device.type == "cpu" else _GPU_ROWS
        self.rows_per_call = min(rows, _MAX_LOGITS // vocab_size)

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """Views of the module's own tensors, named and shaped as a checkpoint holds them."""

    @abstractmethod
    def param_groups(self) -> dict[ParamGroup, list[nn.Parameter]]:
        """Every trained parameter, by how the optimizer updates it."""

    def seed(self, seed: int, *, host_only: bool = False) -> None:
        """Seed every random number generator that the module may use."""
        seed_device(torch.device("cpu") if host_only else self.device, seed)

    def set_dropout(self, rate: float) -> None:
        """Apply `train.dropout`, if the module supports it."""

    def extras(self, batch: Batch) -> list[NDArray[Any]]:
        """The module's inputs beside the batch's tokens.

        An array's length may vary from batch to batch, if added rows of zeros change nothing.
        """
        return []

    def has_bfloat16(self) -> bool:
        """Not with cuDNN's recurrent layers: autocast runs those in float16, which underflows."""
        is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in self.module.modules())
        return has_bfloat16(self.device) and not (is_recurrent and self.device.type == "cuda")

    def rounded_weights(self) -> dict[str, nn.Parameter]:
        """The parameters that a bfloat16 step reads only in bfloat16, by path, where known."""
        return {}

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Wraps every call of the module, to turn its errors into ones that a user can act on."""
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise out_of_memory(self.device) from error
            raise

    def use_threads(self, threads: int | None) -> None:
        """PyTorch's rounding depends on the thread count, so that stays fixed for a run."""
        torch.set_num_threads(threads or 1)

    def set_training(self, training: bool) -> None:
        """Call it before each pass. It also turns TF32 off."""
        disable_tf32()
        if self.module.training != training:
            self.module.train(training)

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(weight.shape) for name, weight in self.weights().items()}

    def tensors(self) -> Arrays:
        return to_arrays(self.weights())

    def load(self, tensors: Arrays) -> None:
        load_arrays(self.weights(), tensors)

    def batch_logits(self, batch: Batch, last: int) -> NDArray[np.float32]:
        inputs = batch.inputs()
        self.check_windows(inputs, batch.length, last)
        with self.explaining_errors(), torch.no_grad():
            return self._forward(batch, inputs, last).cpu().numpy()

    def batch_nll(self, batch: Batch, last: int, symbols: int) -> NDArray[np.float64]:
        """Computed on the device, so that the logits never cross to the host."""
        windows = batch.windows()
        self.check_windows(windows, batch.length, last)
        with self.explaining_errors(), torch.no_grad():
            logits = self._forward(batch, windows[:, :-1], last)[..., :symbols]
            targets = self._tokens(windows[:, -last:])
            losses = functional.cross_entropy(
                logits.flatten(0, 1), targets.flatten(), reduction="none"
            )
            return losses.cpu().numpy().astype(np.float64).reshape(-1, last)

    def _forward(self, batch: Batch, inputs: Windows, last: int) -> Tensor:
        self.set_training(False)
        extras = [as_tensor(array).to(self.device) for array in self.extras(batch)]
        logits, _ = split_output(self.module(self._tokens(inputs), *extras))
        return logits[:, -last:].float()

    def _tokens(self, windows: Windows) -> Tensor:
        return torch.from_numpy(windows.astype(np.int64)).to(self.device)


def split_output(output: Any) -> tuple[Tensor, dict[str, Any]]:
    """A module returns its logits, or those and a dict of extra losses."""
    match output:
        case (logits, dict() as extra_losses):
            return logits, extra_losses
    return output, {}


def to_arrays(tensors: dict[str, Tensor]) -> dict[str, NDArray[Any]]:
    """Copy the tensors to the host."""
    return {name: _storable(tensor).cpu().numpy().copy() for name, tensor in tensors.items()}


def load_arrays(tensors: dict[str, Tensor], arrays: Arrays) -> None:
    """Fill the tensors in place, from what `to_arrays` gave."""
    for name, tensor in tensors.items():
        dtype = _storable(torch.empty(0, dtype=tensor.dtype)).numpy().dtype.type
        array = checked_tensor(arrays, name, tuple(tensor.shape), dtype)
        tensor.detach().copy_(as_tensor(np.ascontiguousarray(array)))


def _storable(tensor: Tensor) -> Tensor:
    """numpy has no bfloat16."""
    return tensor.detach().float() if tensor.dtype == torch.bfloat16 else tensor.detach()


def to_module(checkpoint: Checkpoint) -> nn.Module:
    """On the CPU and in eval mode. It takes [batch, length] tokens, and gives their logits."""
    options = checkpoint.options()
    kind = checkpoint.kind.on("torch")
    model: TorchModel = kind.load()(options, checkpoint.description.vocab_size)
    checkpoint.load_into(model)
    return model.module.eval()
