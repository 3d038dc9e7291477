"""An optimizer of your own: Lion (Chen and others, 2023). `decay` becomes `train.decay`."""

from typing import Any

import torch

from agpt_core.plugins import optimizer


class Lion(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                weight.mul_(1 - group["lr"] * group["decay"])
                weight.sub_(momentum.lerp(weight.grad, 0.1).sign(), alpha=group["lr"])
                momentum.lerp_(weight.grad, 0.01)


@optimizer("lion")
def lion(parameters: list[torch.nn.Parameter], lr: float, decay: float = 0.1) -> Lion:
    """Steps by the sign of the momentum."""
    return Lion(parameters, {"lr": lr, "decay": decay})
