"""The AdamW and Muon of `nn.optimizers`, in a few large operations.

All gradients are joined in one buffer, and matrices of one shape are orthogonalized together, so
the number of kernels does not grow with the layers. Nothing here reads a value back to the host,
and what changes from step to step comes in a tensor, so a CUDA graph can replay it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, groupby

import numpy as np
import torch
from torch import Tensor

from agpt_core.base.arrays import Floats
from agpt_core.base.optimizer_constants import (
    ADAM_EPSILON,
    MUON_MOMENTUM,
    MUON_RMS_SCALE,
    NEWTON_SCHULZ_COEFFICIENTS,
    NEWTON_SCHULZ_STEPS,
)
from agpt_core.base.workspace import Arrays
from agpt_core.models.pytorch.model import TorchModel, load_arrays, to_arrays

_STREAMS = 4


class ParallelStreams:
    """Runs jobs that share no temporary tensor. Any device but CUDA's takes them in turn."""

    def __init__(self, device: torch.device) -> None:
        count = _STREAMS if device.type == "cuda" else 0
        self._streams = [torch.cuda.Stream(device) for _ in range(count)]

    def __call__(self, jobs: Sequence[Callable[[], None]]) -> None:
        if not self._streams:
            for job in jobs:
                job()
            return
        main = torch.cuda.current_stream()
        for stream in self._streams:
            stream.wait_stream(main)
        for job, stream in zip(jobs, cycle(self._streams)):
            with torch.cuda.stream(stream):
                job()
        for stream in self._streams:
            main.wait_stream(stream)


class TorchOptimizer:
    is_capturable = True

    def __init__(
        self,
        model: TorchModel,
        lr: float,
        *,
        muon: bool,
        beta1: float,
        beta2: float,
        clip: float,
        weight_decay: float = 0.0,
    ) -> None:
        groups = model.param_groups()
        self.beta1 = beta1
        self.beta2 = beta2
        self.weight_decay = weight_decay
        self.clip = clip
        hidden = sorted(groups["hidden"], key=lambda weight: weight.shape)
        self.parameters = [*hidden, *groups["table"], *groups["vector"]]
        self._decaying: list[Tensor] = [*hidden, *groups["table"]] if weight_decay else []
        sizes = [parameter.numel() for parameter in self.parameters]
        self._flat = torch.zeros(sum(sizes), device=self.parameters[0].device)
        """The gradient, which each step turns into its update."""
        self._updates = [
            part.view_as(parameter)
            for part, parameter in zip(self._flat.split(sizes), self.parameters, strict=True)
        ]
        self.first = torch.zeros_like(self._flat)
        self.second = torch.zeros_like(self._flat)
        self._stacks: list[Tensor] = []
        self._muon_size = 0
        for shape, same_shape in groupby(hidden if muon else [], Tensor.size):
            size = len(list(same_shape)) * shape.numel()
            self._stacks.append(self._flat[self._muon_size :][:size].view(-1, *shape))
            self._muon_size += size
        self._streams = ParallelStreams(self._flat.device)

    def state(self) -> Arrays:
        """Adam's first and second moments. Muon's momentum is in the first."""
        return to_arrays({"first": self.first, "second": self.second})

    def restore(self, state: Arrays) -> None:
        load_arrays({"first": self.first, "second": self.second}, state)

    def scalars(self, step: int, lr: float) -> Floats:
        """What changes from step to step, with Adam's bias correction. Steps count from 1."""
        sqrt_correction = math.sqrt(1 - self.beta2**step)
        step_size = lr * sqrt_correction / (1 - self.beta1**step)
        decay_factor = 1 - lr * self.weight_decay
        return np.array([lr, decay_factor, step_size, ADAM_EPSILON * sqrt_correction], np.float32)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None], scalars: Tensor) -> Tensor:
        """Takes the gradients of `parameters`, and returns their norm before clipping."""
        lr, decay_factor, step_size, eps = scalars
        pairs = zip(gradients, self.parameters, strict=True)
        self._gather(
            [torch.zeros_like(p) if gradient is None else gradient for gradient, p in pairs]
        )
        norm = torch.linalg.vector_norm(self._flat)
        if self.clip:
            self._flat.mul_((self.clip / norm).clamp(max=1))
        if self._stacks:
            self._muon(lr)
        self._adam(step_size, eps)
        if self._decaying:
            torch._foreach_mul_(self._decaying, decay_factor)
        torch._foreach_sub_([*self.parameters], self._updates)
        return norm

    def _gather(self, gradients: Sequence[Tensor]) -> None:
        """One kernel copies all those of one dtype."""
        for dtype in {gradient.dtype for gradient in gradients}:
            places = [i for i, gradient in enumerate(gradients) if gradient.dtype == dtype]
            targets = [self._updates[place] for place in places]
            torch._foreach_copy_(targets, [gradients[place].to_dense() for place in places])

    def _adam(self, step_size: Tensor, eps: Tensor) -> None:
        beta2 = self.beta2
        gradient = self._flat[self._muon_size :]
        first = self.first[self._muon_size :]
        second = self.second[self._muon_size :]
        first.lerp_(gradient, 1 - self.beta1)
        second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        torch.div(first, second.sqrt().add_(eps), out=gradient).mul_(step_size)

    def _muon(self, lr: Tensor) -> None:
        gradient = self._flat[: self._muon_size]
        momentum = self.first[: self._muon_size]
        torch.add(gradient, momentum, alpha=MUON_MOMENTUM, out=momentum)
        gradient.add_(momentum, alpha=MUON_MOMENTUM)
        self._streams([partial(self._orthogonalize, stack) for stack in self._stacks])
        gradient.mul_(lr)

    def _orthogonalize(self, stack: Tensor) -> None:
        norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True)
        unit = stack / (norms + 1e-12)
        scale = MUON_RMS_SCALE * math.sqrt(max(stack.shape[1:]))
        torch.mul(_newton_schulz(unit), scale, out=stack)


def _newton_schulz(x: Tensor) -> Tensor:
    """On [count, rows, columns], with every product at the size of the short side."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    wide = x.shape[1] <= x.shape[2]
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT if wide else x.mT @ x
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, factor, x, beta=a) if wide else torch.baddbmm(x, x, factor, beta=a)
    return x
