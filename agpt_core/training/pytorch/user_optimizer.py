"""A user's `torch.optim.Optimizer` in the torch engine, with its state in the checkpoint."""

import random
import sys
from collections import defaultdict, deque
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
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}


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
        self._lr_ratios = [float(group.get("lr", lr)) / lr for group in groups]
        self._made: list[Any] = [*self.parameters, dict, list, int, float]  # as default factories
        _Writer(self._made, collects=True).encode(self.optimizer)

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
        """All its attributes. A `state_dict` misses a wrapped optimizer, or a list of copies."""
        writer = _Writer(self._made)
        layout = writer.encode(self.optimizer)
        return writer.arrays | {_LAYOUT: json_array(layout)}

    def restore(self, state: Arrays) -> None:
        _Reader(self._made, state).decode(json_value(state[_LAYOUT]))


def _state_of(value: object) -> Any:
    match value:
        case torch.Generator() | np.random.RandomState():
            return value.get_state()
        case np.random.Generator():
            return value.bit_generator.state
        case random.Random():
            return value.getstate()
    return _attributes(value)


def _set_state(value: object, state: Any) -> None:
    match value:
        case torch.Generator() | np.random.RandomState():
            value.set_state(state)
        case np.random.Generator():
            value.bit_generator.state = state
        case random.Random():
            value.setstate(state)
        case _ if state:
            vars(value).update(state)


def _attributes(value: object) -> dict[str, Any]:
    """Those that may change. The rest are code, or the hooks that PyTorch gives an optimizer."""
    is_library_object = type(value).__module__.partition(".")[0] in _LIBRARIES
    if callable(value) or (is_library_object and not isinstance(value, torch.optim.Optimizer)):
        return {}
    attributes = getattr(value, "__dict__", {}).items()
    return {k: v for k, v in attributes if not (callable(v) or k.startswith("_optimizer_"))}


def _storage_key(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


class _Writer:
    """Turns nested values into JSON and arrays. Nothing is pickled.

    What is one object, or one tensor's memory, stays one, as when an optimizer shares its
    `param_groups` with one that it wraps. Strides are kept, since they decide a product's rounding.

    Args:
        made: What every attempt of the run makes for itself: the parameters, the optimizer, and
            the other objects that it was made with. Each is written as its place in this list.
        collects: Add any other object to `made`, and write no array.
    """

    def __init__(self, made: list[Any], *, collects: bool = False) -> None:
        self.made = made
        self.collects = collects
        self.arrays: dict[str, Any] = {}
        self._places = {id(value): place for place, value in enumerate(made)}
        self._storages: dict[object, int | str] = {
            _storage_key(value): place
            for place, value in enumerate(made)
            if isinstance(value, Tensor)
        }
        self._seen: dict[int, tuple[int, Any]] = {}

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return {"scalar": [value.dtype.name, value.item()]}
        if isinstance(value, int | float | str | None):
            return value
        if type(value) in (tuple, torch.Size):
            return {"tuple": list(map(self.encode, value))}
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        number = len(self._seen)
        self._seen[id(value)] = number, value  # held, so that its id is not reused
        return {"number": number, **self._contents(value)}

    def _contents(self, value: Any) -> dict[str, Any]:
        if id(value) not in self._places:
            match value:
                case Tensor():
                    return {"tensor": self._tensor(value)}
                case np.ndarray():
                    return {"array": self.encode(torch.from_numpy(value.copy()))}
                case dict():
                    factory = self.encode(getattr(value, "default_factory", None))
                    return {"dict": [factory, list(map(self.encode, value.items()))]}
                case list():
                    return {"list": list(map(self.encode, value))}
                case deque():
                    return {"deque": [value.maxlen, list(map(self.encode, value))]}
            if not self.collects:
                raise RunError(
                    f"The optimizer holds a {type(value).__name__}, which no checkpoint can.",
                    "Make it with the optimizer. Or keep tensors, numbers and strings, or lists, "
                    "tuples and dicts of them.",
                )
            self._places[id(value)] = len(self.made)
            self.made.append(value)
        return {"made": [self._places[id(value)], self.encode(_state_of(value))]}

    def _tensor(self, tensor: Tensor) -> list[Any]:
        key = _storage_key(tensor)
        if key not in self._storages and not self.collects:
            self._storages[key] = name = f"{_LAYOUT}.{len(self.arrays)}"
            # As bytes, since numpy has no bfloat16 and a checkpoint refuses an infinity.
            memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            self.arrays[name] = memory.cpu().numpy().copy()
        dtype = str(tensor.dtype).removeprefix("torch.")
        view = [tensor.storage_offset(), tensor.shape, tensor.stride()]
        return [self._storages.get(key), tensor.is_cpu, dtype, view, tensor.requires_grad]


class _Reader:
    """Undoes `_Writer`. The objects in `made` take their attributes back in place."""

    def __init__(self, made: list[Any], arrays: Arrays) -> None:
        self.made = made
        self.arrays = arrays
        self._storages: dict[str, Tensor] = {}
        self._seen: dict[int, Any] = {}

    def decode(self, layout: Any) -> Any:
        def begun(value: Any) -> Any:
            """Before its items, which may refer to it."""
            return self._seen.setdefault(layout["number"], value)

        match layout:
            case {"scalar": [dtype, number]}:
                return np.dtype(dtype).type(number)
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case {"same": number}:
                return self._seen[number]
            case {"tensor": fields}:
                begun(self._tensor(*fields))
            case {"array": tensor}:
                begun(self.decode(tensor).numpy())
            case {"dict": [factory, items]}:
                empty: dict[Any, Any] = defaultdict(self.decode(factory)) if factory else {}
                begun(empty).update(map(self.decode, items))
            case {"list": items}:
                begun([]).extend(map(self.decode, items))
            case {"deque": [maxlen, items]}:
                begun(deque(maxlen=maxlen)).extend(map(self.decode, items))
            case {"made": [place, state]}:
                _set_state(begun(self.made[place]), self.decode(state))
            case _:
                return layout
        return self._seen[layout["number"]]

    def _tensor(
        self, storage: int | str, is_cpu: bool, dtype: str, view: list[Any], requires_grad: bool
    ) -> Tensor:
        if isinstance(storage, str) and storage not in self._storages:
            device = "cpu" if is_cpu else self.made[0].device
            self._storages[storage] = torch.tensor(self.arrays[storage], device=device)
        memory = self._storages[storage] if isinstance(storage, str) else self.made[storage]
        empty = torch.empty(0, dtype=getattr(torch, dtype), device=memory.device)
        return empty.set_(memory.untyped_storage(), *view).requires_grad_(requires_grad)
