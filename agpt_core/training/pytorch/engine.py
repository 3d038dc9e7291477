"""The torch engine: the steps of the numba one, on any device.

On a GPU the text lives on the device, and losses are read back many steps at a time, so the host
never holds the device up. A step is eager and in float32, unless the options ask for more.
"""

import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from agpt_core.base.arrays import TOKEN
from agpt_core.base.errors import InputError, RunError
from agpt_core.base.step_log import collecting_logs
from agpt_core.base.workspace import Arrays
from agpt_core.models.pytorch.devices import as_tensor, is_out_of_memory, memory_in_use_mb
from agpt_core.models.pytorch.model import TorchModel, load_arrays, split_output, to_arrays
from agpt_core.nn.batch import Batch, Text, check_tokens
from agpt_core.training.engine import Engine, StepResult
from agpt_core.training.options import OPTIMIZERS, TrainOptions
from agpt_core.training.pytorch.cuda_graph import EagerStep, GraphedStep
from agpt_core.training.pytorch.optimizer import TorchOptimizer
from agpt_core.training.pytorch.user_optimizer import UserOptimizer

_SECONDS_BETWEEN_SYNCS = 0.2
_BEST = "best."


class TorchEngine(Engine[TorchModel]):
    flops_worth_compiling = 3e15
    """In a whole run. A shorter one would end before compiling had paid for itself."""

    def __init__(
        self, model: TorchModel, text: Text, options: TrainOptions, seed: int, total_steps: int
    ) -> None:
        if options.sampled:
            raise InputError("train.sampled does not work with the torch engine.", "Set it to 0.")
        super().__init__(model, text, options, seed, total_steps)
        self.device = model.device
        model.use_threads(options.threads)
        model.set_dropout(options.dropout)
        kind = OPTIMIZERS[options.optimizer].on("torch")
        with model.explaining_errors():
            is_mixed = options.precision == "mixed" and model.has_bfloat16()
            dtype = torch.bfloat16 if is_mixed else torch.float32
            self.optimizer: TorchOptimizer | UserOptimizer = kind.load()(
                model, options.lr, **kind.arguments(options)
            )
            self._gradient = Gradient(model, self.optimizer.parameters, dtype)
            # PyTorch can index no unsigned 16-bit tensor, so they travel as signed ones.
            tokens = np.ascontiguousarray(text.tokens, TOKEN).view(np.int16)
            self._text = as_tensor(tokens).to(self.device)
            kept = model.weights() if options.patience else {}
            self._best = {name: weight.clone() for name, weight in kept.items()}
        self.precision = str(dtype).removeprefix("torch.")
        self._offsets = torch.arange(model.context + 1, device=self.device)
        self._runner = EagerStep(self.device)
        if self.device.type == "cuda" and options.cuda_graph:
            if self.optimizer.is_capturable:
                self._runner = GraphedStep(self.device, model.module)
            tokens_in_all = options.windows_per_step * model.context * total_steps
            if 6 * model.parameter_count * tokens_in_all >= self.flops_worth_compiling:
                self._gradient.compile()
        self._curve_names: list[str] = []
        """Of the latest step that ran its Python, which a replayed one repeats."""
        self._pending: list[tuple[Tensor, list[str]]] = []
        self._pending_since = 0.0
        self._is_cuda_seeded = False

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
        check_tokens(batch.windows(), model.vocab_size)
        model.set_training(True)
        with model.explaining_errors():
            # Dropout follows from the step, so a resumed run draws what an unbroken one would.
            # But CUDA is seeded once, since each seeding rebuilds cuDNN's dropout state for RNNs.
            seed = zlib.crc32(f"{self.seed} {self.steps_taken}".encode())
            model.seed(seed, host_only=self._is_cuda_seeded)
            self._is_cuda_seeded = model.device.type == "cuda"
            scalars = self.optimizer.scalars(self.steps_taken + 1, lr)
            arrays = [scalars]
            for micro_batch in self.micro_batches(batch):
                arrays += [micro_batch.starts, *model.extras(micro_batch)]
            self._pending.append((self._runner(self._step_on_device, arrays), self._curve_names))
        self.steps_taken += 1

    def _step_on_device(self, scalars: Tensor, *inputs: Tensor) -> Tensor:
        """`inputs` has each micro-batch's starts and extras. Returns the loss, norm and curves."""
        count = self.options.accumulate
        size = len(inputs) // count
        losses = []
        extra_losses: dict[str, Tensor] = {}
        total: Sequence[Tensor | None] = ()
        with collecting_logs() as logged:
            for first in range(0, len(inputs), size):
                starts, *extras = inputs[first : first + size]
                windows = self._text[starts[:, None] + self._offsets].long() & 0xFFFF
                loss, own_losses, gradients = self._gradient(1 / count, windows, *extras)
                losses.append(loss)
                for name, value in own_losses.items():
                    extra_losses[name] = extra_losses.get(name, 0) + value.detach() / count
                total = list(map(_add, total, gradients)) if total else gradients
            norm = self.optimizer.step(total, scalars)
        for name in logged.keys() & extra_losses.keys():
            raise RunError(f"{name!r} names both an extra loss and a curve.", "Rename one.")
        curves = extra_losses | {name: self._mean(values) for name, values in logged.items()}
        self._curve_names = list(curves)
        return torch.stack((self._mean(losses), norm, *curves.values()))

    def _mean(self, values: Sequence[Any]) -> Tensor:
        means = [torch.as_tensor(v, dtype=torch.float32, device=self.device).mean() for v in values]
        return torch.stack(means).mean()

    def sync(self) -> list[StepResult]:
        with self.model.explaining_errors():
            values = iter(torch.cat([tensor for tensor, _ in self._pending]).tolist())
        results = [
            StepResult(next(values), next(values), {name: next(values) for name in names})
            for _, names in self._pending
        ]
        self._pending = []
        if self.device.type != "cpu":
            seconds_each = (time.perf_counter() - self._pending_since) / len(results)
            self.steps_per_sync = max(1, int(_SECONDS_BETWEEN_SYNCS / seconds_each))
        return results

    def save_best(self) -> None:
        for name, weight in self.model.weights().items():
            self._best[name].copy_(weight)

    def load_best(self) -> None:
        for name, weight in self.model.weights().items():
            weight.copy_(self._best[name])

    def _best_tensors(self) -> dict[str, Tensor]:
        return {_BEST + name: weight for name, weight in self._best.items()}

    def state(self) -> Arrays:
        return {**self.optimizer.state(), **to_arrays(self._best_tensors())}

    def restore(self, state: Arrays) -> None:
        self.optimizer.restore(state)
        load_arrays(self._best_tensors(), state)


def _add(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """Gradients, in float32. None is that of a parameter which the loss does not depend on."""
    if a is None or b is None:
        return b if a is None else a
    return a.to_dense().float() + b


_Losses = tuple[Tensor, dict[str, Tensor]]


class Gradient:
    """The mean loss of [batch, length + 1] windows, any extra losses, and their sum's gradient.

    With `dtype` bfloat16, the forward pass runs under autocast.
    """

    def __init__(
        self, model: TorchModel, parameters: Sequence[nn.Parameter], dtype: torch.dtype
    ) -> None:
        self.module = model.module
        self.device = model.device
        self.parameters = parameters
        self.dtype = dtype
        self._compiled: Callable[..., _Losses] | None = None
        # Autocast rounds each weight, and widens each gradient, with a kernel of its own.
        originals = {} if dtype == torch.float32 else model.rounded_weights()
        copies = {
            weight: weight.detach().to(dtype).requires_grad_() for weight in originals.values()
        }
        self._originals: list[Tensor] = list(originals.values())
        self._copies = {name: copies[weight] for name, weight in originals.items()}
        self._leaves = [copies.get(parameter, parameter) for parameter in parameters]

    def compile(self) -> None:
        self._compiled = torch.compile(Gradient._loss, dynamic=False)  # unbound: no reference cycle

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def __call__(
        self, scale: float, windows: Tensor, *extras: Tensor
    ) -> tuple[Tensor, dict[str, Tensor], Sequence[Tensor | None]]:
        """The gradient is multiplied by `scale`."""
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_(list(self._copies.values()), self._originals)
        if self._compiled:
            try:
                return self._differentiate(scale, *self._compiled(self, windows, *extras))
            except RuntimeError as error:  # the compiler's. The module's own will come again.
                if is_out_of_memory(error):
                    raise
                self._compiled = None
        return self._differentiate(scale, *self._loss(windows, *extras))

    def _differentiate(
        self, scale: float, loss: Tensor, extra_losses: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor], Sequence[Tensor | None]]:
        total = scale * sum(extra_losses.values(), loss)
        gradients = torch.autograd.grad(total, self._leaves, allow_unused=True)
        return loss.detach(), extra_losses, gradients

    def _loss(self, windows: Tensor, *extras: Tensor) -> _Losses:
        logits, extra_losses = split_output(self._forward(windows[:, :-1].contiguous(), *extras))
        for name, value in extra_losses.items():
            if not (isinstance(value, Tensor) and value.numel() == 1):
                hint = "Return a tensor with one value, such as a mean. For a curve: agpt_core.log."
                raise RunError(f"The extra loss {name!r} is no scalar tensor.", hint)
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())
        return loss, {name: value.float().reshape(()) for name, value in extra_losses.items()}

    def _forward(self, *inputs: Tensor) -> Any:
        if self.dtype == torch.float32:
            return self.module(*inputs)
        with torch.autocast(self.device.type, self.dtype, cache_enabled=False):
            if self._copies:
                return functional_call(self.module, self._copies, inputs, tie_weights=False)
            return self.module(*inputs)
