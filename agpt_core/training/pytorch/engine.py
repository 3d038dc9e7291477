"""The torch engine: the steps of the numba one, on any device.

On a GPU the text lives on the device, a step is replayed as a CUDA graph, and losses are read back
many steps at a time, so the host never holds the device up.
"""

import time
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from agpt_core.base.arrays import TOKEN
from agpt_core.base.workspace import Arrays
from agpt_core.models.pytorch.devices import as_tensor, is_out_of_memory, memory_in_use_mb
from agpt_core.models.pytorch.model import TorchModel, load_arrays, to_arrays
from agpt_core.nn.batch import Batch, Text, check_tokens
from agpt_core.training.engine import Engine
from agpt_core.training.options import OPTIMIZERS, TrainOptions
from agpt_core.training.pytorch.cuda_graph import EagerStep, GraphedStep
from agpt_core.training.pytorch.optimizer import TorchOptimizer

_SECONDS_BETWEEN_SYNCS = 0.2
_BEST = "best."


class TorchEngine(Engine[TorchModel]):
    flops_worth_compiling = 3e15
    """In a whole run. A shorter one would end before compiling had paid for itself."""

    def __init__(
        self, model: TorchModel, text: Text, options: TrainOptions, seed: int, total_steps: int
    ) -> None:
        super().__init__(model, text, options, seed, total_steps)
        self.device = model.device
        model.use_threads(options.threads)
        model.set_dropout(options.dropout)
        kind = OPTIMIZERS[options.optimizer].on("torch")
        with model.explaining_errors():
            dtype = torch.bfloat16 if model.suits_bfloat16() else torch.float32
            self.optimizer: TorchOptimizer = kind.load()(
                model.param_groups(), dtype, **kind.arguments(options)
            )
            self._gradient = Gradient(model, self.optimizer.parameters, dtype)
            # PyTorch can index no unsigned 16-bit tensor, so they travel as signed ones.
            tokens = np.ascontiguousarray(text.tokens, TOKEN).view(np.int16)
            self._text = as_tensor(tokens).to(self.device)
            kept = model.weights() if options.patience else {}
            self._best = {name: weight.clone() for name, weight in kept.items()}
        self.precision = str(dtype).removeprefix("torch.")
        self._offsets = torch.arange(model.context + 1, device=self.device)
        self._runner = EagerStep(self._step_on_device, self.device)
        if self.device.type == "cuda":
            self._runner = GraphedStep(self._step_on_device, self.device, model.module)
            tokens_in_all = options.batch_size * model.context * total_steps
            if 6 * model.parameter_count * tokens_in_all >= self.flops_worth_compiling:
                self._gradient.compile()
        self._pending: list[Tensor] = []
        self._pending_since = 0.0

    @property
    def step_mode(self) -> str:
        mode = self._runner.mode
        return f"{mode}, compiled" if self._gradient.is_compiled else mode

    def device_memory_mb(self) -> float | None:
        return None if self.device.type == "cpu" else memory_in_use_mb()

    def step(self, batch: Batch, lr: float) -> None:
        if not self._pending:
            self._pending_since = time.perf_counter()
        model = self.model
        windows = batch.windows()
        check_tokens(windows, model.vocab_size)
        model.set_training(True)
        with model.explaining_errors():
            # Dropout follows from the step, so a resumed run draws what an unbroken one would.
            model.seed(zlib.crc32(f"{self.seed} {self.steps_taken}".encode()))
            scalars = self.optimizer.scalars(self.steps_taken + 1, lr)
            extras = model.extras(batch)
            self._pending.append(self._runner([scalars, batch.starts, *extras]))
        self.steps_taken += 1

    def _step_on_device(self, scalars: Tensor, starts: Tensor, *extras: Tensor) -> Tensor:
        windows = self._text[starts[:, None] + self._offsets].long() & 0xFFFF
        loss, gradients = self._gradient(windows, *extras)
        norm = self.optimizer.step(gradients, scalars)
        return torch.stack((loss, norm))

    def sync(self) -> list[tuple[float, float]]:
        with self.model.explaining_errors():
            results = torch.stack(self._pending).tolist()
        self._pending = []
        if self.device.type != "cpu":
            seconds_each = (time.perf_counter() - self._pending_since) / len(results)
            self.steps_per_sync = max(1, int(_SECONDS_BETWEEN_SYNCS / seconds_each))
        return [(loss, norm) for loss, norm in results]

    def save_best(self) -> None:
        for name, weight in self.model.weights().items():
            self._best[name].copy_(weight)

    def load_best(self) -> None:
        for name, weight in self.model.weights().items():
            weight.copy_(self._best[name])

    def _state_tensors(self) -> dict[str, Tensor]:
        best = {_BEST + name: weight for name, weight in self._best.items()}
        return self.optimizer.state() | best

    def state(self) -> Arrays:
        return to_arrays(self._state_tensors())

    def restore(self, state: Arrays) -> None:
        load_arrays(self._state_tensors(), state)


class Gradient:
    """The mean loss of [batch, length + 1] windows, and its gradient for `parameters`.

    It is computed in float32, in bfloat16, or in bfloat16 and compiled.
    """

    def __init__(
        self, model: TorchModel, parameters: Sequence[nn.Parameter], dtype: torch.dtype
    ) -> None:
        self.module = model.module
        self.device = model.device
        self.parameters = parameters
        self.dtype = dtype
        self._compiled: Callable[..., Tensor] | None = None
        # Autocast rounds each weight, and widens each gradient, with a kernel of its own.
        originals = {} if dtype == torch.float32 else model.rounded_weights()
        copies = {
            weight: weight.detach().to(dtype).requires_grad_() for weight in originals.values()
        }
        self._originals: list[Tensor] = list(originals.values())
        self._copies = {name: copies[weight] for name, weight in originals.items()}
        self._leaves = [copies.get(parameter, parameter) for parameter in parameters]

    def compile(self) -> None:
        self._compiled = torch.compile(self._loss, dynamic=False)

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def __call__(self, windows: Tensor, *extras: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_(list(self._copies.values()), self._originals)
        if self._compiled:
            try:
                return self._differentiate(self._compiled(windows, *extras))
            except RuntimeError as error:  # the compiler's. The module's own will come again.
                if is_out_of_memory(error):
                    raise
                self._compiled = None
        return self._differentiate(self._loss(windows, *extras))

    def _differentiate(self, loss: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        return loss.detach(), torch.autograd.grad(loss, self._leaves, materialize_grads=True)

    def _loss(self, windows: Tensor, *extras: Tensor) -> Tensor:
        logits = self._logits(windows[:, :-1].contiguous(), *extras)
        return functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())

    def _logits(self, *inputs: Tensor) -> Tensor:
        if self.dtype == torch.float32:
            return self.module(*inputs)
        with torch.autocast(self.device.type, self.dtype, cache_enabled=False):
            if self._copies:
                return functional_call(self.module, self._copies, inputs, tie_weights=False)
            return self.module(*inputs)
