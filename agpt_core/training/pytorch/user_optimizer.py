"""A user's `torch.optim.Optimizer` in the torch engine, with its state in the checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agpt_core.base.arrays import Floats
from agpt_core.base.errors import AgptError, InputError, RunError, explained, user_line
from agpt_core.base.workspace import Arrays, json_array, json_value
from agpt_core.models.pytorch.devices import is_out_of_memory
from agpt_core.models.pytorch.model import TorchModel

_LAYOUT = "optimizer"


class UserOptimizer:
    """Steps as a plain PyTorch loop would: `clip_grad_norm_`, a scaled lr, then `step()`.

    `_make` is the function that `@optimizer` marks, and `keys` its keyword arguments.
    """

    is_capturable = False

    def __init__(
        self,
        model: TorchModel,
        lr: float,
        dtype: torch.dtype,
        /,
        *,
        _make: Callable[..., Any],
        clip: float,
        **keys: Any,
    ) -> None:
        self.parameters = [p for p in model.module.parameters() if p.requires_grad]
        self.clip = clip
        self.name = _make.__name__
        self.optimizer = _make(list(self.parameters), lr, **keys)
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            raise InputError(
                f"The optimizer {self.name} returns a {type(self.optimizer).__name__}.",
                "Return a torch.optim.Optimizer.",
            )
        groups = self.optimizer.param_groups
        self._lr_ratios = [float(group.get("lr", lr)) / lr if lr else 1.0 for group in groups]

    def scalars(self, step: int, lr: float) -> Floats:
        """Sets each group's learning rate, in the ratio to `train.lr` that it was made with."""
        for group, ratio in zip(self.optimizer.param_groups, self._lr_ratios, strict=True):
            group["lr"] = ratio * lr
        return np.empty(0, np.float32)

    def step(self, gradients: Sequence[Tensor | None], scalars: Tensor) -> Tensor:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = None
            if gradient is not None:  # copied, as autograd may give two parameters one tensor
                parameter.grad = torch.empty_like(parameter).copy_(gradient.to_dense())
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        if self.clip:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip, norm)
        try:
            self.optimizer.step()
        except Exception as error:  # if no line of the user's is in it, the model would be blamed
            if user_line(error) or isinstance(error, AgptError) or is_out_of_memory(error):
                raise
            raise explained(error, f"The optimizer {self.name} failed") from error
        return norm

    def state(self) -> Arrays:
        """Its `state_dict`, and the numbers and tensors among its own attributes."""
        attributes = {
            name: value
            for name, value in vars(self.optimizer).items()
            if isinstance(value, int | float | Tensor)
        }
        arrays: dict[str, Any] = {}
        layout = _encode([self.optimizer.state_dict(), attributes], arrays)
        return arrays | {_LAYOUT: json_array(layout)}

    def restore(self, state: Arrays) -> None:
        saved, attributes = _decode(json_value(state[_LAYOUT]), state, self.parameters[0].device)
        self.optimizer.load_state_dict(saved)
        vars(self.optimizer).update(attributes)
        # load_state_dict casts state to its parameter's dtype, and copies a string to nonsense.
        in_order = [p for group in self.optimizer.param_groups for p in group["params"]]
        for index, values in saved.get("state", {}).items():
            if isinstance(index, int):
                self.optimizer.state[in_order[index]] = values


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """As JSON, with each tensor moved to `arrays`. Nothing is pickled."""
    if isinstance(value, Tensor):
        name = f"{_LAYOUT}.{len(arrays)}"
        # As bytes, since numpy has no bfloat16 and a checkpoint refuses an infinity.
        arrays[name] = value.detach().flatten().cpu().clone().view(torch.uint8).numpy()
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": [name, dtype, list(value.shape), value.is_cpu]}
    if isinstance(value, dict):
        return {"dict": [_encode(list(item), arrays) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, int | float | str | None):
        return value
    raise RunError(
        f"The optimizer's state holds a {type(value).__name__}, which no checkpoint can.",
        "Keep tensors, numbers and strings, or lists, tuples and dicts of them.",
    )


def _decode(layout: Any, arrays: Arrays, device: torch.device) -> Any:
    match layout:
        case {"tensor": [name, dtype, shape, is_cpu]}:
            tensor = torch.tensor(arrays[name]).view(getattr(torch, dtype)).reshape(shape)
            return tensor if is_cpu else tensor.to(device)
        case {"dict": items}:
            return dict(_decode(items, arrays, device))
        case {"tuple": items}:
            return tuple(_decode(items, arrays, device))
        case list():
            return [_decode(item, arrays, device) for item in layout]
    return layout
