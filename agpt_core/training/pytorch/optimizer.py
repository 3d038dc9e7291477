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
from torch import Tensor, nn

from agpt_core.base.arrays import Floats
from agpt_core.base.optimizer_constants import (
    ADAM_BETA1,
    ADAM_EPSILON,
    MUON_MOMENTUM,
    MUON_QUINTIC,
    MUON_ROUNDS,
    MUON_SIZE,
)
from agpt_core.models.pytorch.model import Treatment
from agpt_core.training.options import TrainOptions

_STREAMS = 4


class SideBySide:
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
    def __init__(
        self, groups: dict[Treatment, list[nn.Parameter]], options: TrainOptions, dtype: torch.dtype
    ) -> None:
        """`dtype` is that of Muon's products."""
        self.options = options
        self.dtype = dtype
        hidden = sorted(groups["hidden"], key=lambda weight: weight.shape)
        self.parameters = [*hidden, *groups["table"], *groups["vector"]]
        self._decaying: list[Tensor] = [*hidden, *groups["table"]] if options.decay else []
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
        for shape, alike in groupby(hidden if options.optimizer == "muon" else [], Tensor.size):
            size = len(list(alike)) * shape.numel()
            self._stacks.append(self._flat[self._muon_size :][:size].view(-1, *shape))
            self._muon_size += size
        self._side_by_side = SideBySide(self._flat.device)

    def scalars(self, number: int, rate: float) -> Floats:
        """What `step` needs to know of a step, counted from 1."""
        root = math.sqrt(1 - self.options.beta2**number)
        stride = rate * root / (1 - ADAM_BETA1**number)
        kept = 1 - rate * self.options.decay
        return np.array([rate, kept, stride, ADAM_EPSILON * root], np.float32)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], scalars: Tensor) -> Tensor:
        """Takes the gradients of `parameters`, and returns their norm before clipping."""
        rate, kept, stride, epsilon = scalars
        self._gather(gradients)
        norm = torch.linalg.vector_norm(self._flat)
        if self.options.clip:
            self._flat.mul_((self.options.clip / norm).clamp(max=1))
        if self._stacks:
            self._muon(rate)
        self._adam(stride, epsilon)
        if self._decaying:
            torch._foreach_mul_(self._decaying, kept)
        torch._foreach_sub_([*self.parameters], self._updates)
        return norm

    def _gather(self, gradients: Sequence[Tensor]) -> None:
        """One kernel copies all those of one dtype."""
        for dtype in {gradient.dtype for gradient in gradients}:
            places = [i for i, gradient in enumerate(gradients) if gradient.dtype == dtype]
            targets = [self._updates[place] for place in places]
            torch._foreach_copy_(targets, [gradients[place].to_dense() for place in places])

    def _adam(self, stride: Tensor, epsilon: Tensor) -> None:
        beta2 = self.options.beta2
        gradient = self._flat[self._muon_size :]
        first = self.first[self._muon_size :]
        second = self.second[self._muon_size :]
        first.lerp_(gradient, 1 - ADAM_BETA1)
        second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        torch.div(first, second.sqrt().add_(epsilon), out=gradient).mul_(stride)

    def _muon(self, rate: Tensor) -> None:
        gradient = self._flat[: self._muon_size]
        momentum = self.first[: self._muon_size]
        torch.add(gradient, momentum, alpha=MUON_MOMENTUM, out=momentum)
        gradient.add_(momentum, alpha=MUON_MOMENTUM)
        self._side_by_side([partial(self._orthogonalize, stack) for stack in self._stacks])
        gradient.mul_(rate)

    def _orthogonalize(self, stack: Tensor) -> None:
        norms = torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True)
        unit = (stack / (norms + 1e-12)).to(self.dtype)
        size = MUON_SIZE * math.sqrt(max(stack.shape[1:]))
        torch.mul(_newton_schulz(unit).float(), size, out=stack)


def _newton_schulz(x: Tensor) -> Tensor:
    """On [count, rows, columns], with every product at the size of the short side."""
    a, b, c = MUON_QUINTIC
    wide = x.shape[1] <= x.shape[2]
    for _ in range(MUON_ROUNDS):
        gram = x @ x.mT if wide else x.mT @ x
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, factor, x, beta=a) if wide else torch.baddbmm(x, x, factor, beta=a)
    return x
