"""A user's `torch.optim.Optimizer` in the torch engine, with its state in the checkpoint.

All that the optimizer holds is saved, or else refused. Nothing is skipped, and nothing is pickled.
"""

import enum
import functools
import inspect
import itertools
import random
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor, nn
from torch.optim import Optimizer

from agpt_core.base.arrays import Floats
from agpt_core.base.errors import AgptError, InputError, RunError, explained, user_line
from agpt_core.base.workspace import Arrays, json_array, json_value
from agpt_core.models.pytorch.devices import is_out_of_memory
from agpt_core.models.pytorch.model import TorchModel

_LAYOUT = "optimizer"
_HOOKS = re.compile(r"_optimizer_\w+_hooks$")  # the attributes that hold PyTorch's hooks
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names} - {"abc", "typing"}
_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, deque, dict, OrderedDict, Counter, defaultdict)
}
_IMMUTABLE: dict[str, Any] = {kind.__name__: kind for kind in (tuple, frozenset, torch.Size)}
_CONSTANTS = type, functools.partial, enum.Enum, np.dtype, torch.dtype, torch.device
_GENERATORS = torch.Generator, np.random.RandomState, np.random.Generator, random.Random


class UserOptimizer:
    """Steps as a plain PyTorch loop would: `clip_grad_norm_`, a scaled lr, then `step()`.

    `_make` is the function that `@optimizer` marks, and `keys` its keyword arguments.
    """

    is_capturable = False

    def __init__(
        self,
        model: TorchModel,
        lr: float,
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
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(
                f"The optimizer {self.name} returns a {type(self.optimizer).__name__}.",
                "Return a torch.optim.Optimizer.",
            )
        groups = self.optimizer.param_groups
        self._lr_ratios = [float(group.get("lr", lr)) / lr for group in groups]
        self._made: list[Any] = [*self.parameters, dict, list, set, int, float]  # as factories
        self._memory = list(map(_memory_layout, self.parameters))
        _Writer(self._made, collects=True).write(self.optimizer)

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
        moved = {
            place: parameter.data
            for place, parameter in enumerate(self.parameters)
            if _memory_layout(parameter) != self._memory[place]
        }
        writer = _Writer(self._made, moved)
        layout = writer.write((self.optimizer, moved))
        return writer.arrays | {_LAYOUT: json_array(layout)}

    def restore(self, state: Arrays) -> None:
        _, moved = _Reader(self._made, state).decode(json_value(state[_LAYOUT]))
        for place, data in moved.items():
            self.parameters[place].data = data


def _memory_layout(tensor: Tensor) -> tuple[object, ...]:
    """A step may change a parameter's, as `vector_to_parameters` does."""
    return tensor.untyped_storage().nbytes(), tensor.storage_offset(), tensor.stride()


def _is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS) or inspect.isroutine(value)


def _is_plain_object(value: object) -> bool:
    """Whether its state is its `__dict__`: an optimizer, or an object of a user's own classes."""
    bases = type(value).__mro__[:-1]
    return hasattr(value, "__dict__") and not any(
        vars(base).get("__slots__")
        or (base.__module__.partition(".")[0] in _LIBRARIES and not issubclass(base, Optimizer))
        for base in bases
    )


def _state_of(value: object) -> Any:
    match value:
        case torch.Generator() | np.random.RandomState():
            return value.get_state()
        case np.random.Generator():
            return value.bit_generator.state
        case random.Random():
            return value.getstate()
        case _ if _is_plain_object(value) or isinstance(value, nn.Parameter):
            return {name: item for name, item in vars(value).items() if not _HOOKS.match(name)}
    return None


def _reached_through(value: object) -> list[Any]:
    """The objects behind a bound method, a `partial` or an optimizer's hooks, which hold state."""
    found = [getattr(value, "__self__", None)] if inspect.isroutine(value) else []
    if isinstance(value, functools.partial):
        found = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, Optimizer):
        tables = (table for name, table in vars(value).items() if _HOOKS.match(name))
        found = [hook for table in tables for hook in table.values()]
    return list(filter(_can_be_made, found))


def _can_be_made(value: object) -> bool:
    return isinstance(value, _GENERATORS) or _is_constant(value) or _is_plain_object(value)


def _set_state(value: object, state: Any) -> None:
    match value:
        case torch.Generator() | np.random.RandomState():
            value.set_state(state)
        case np.random.Generator():
            value.bit_generator.state = state
        case random.Random():
            value.setstate(state)
        case _ if (fresh := _state_of(value)) is not None:
            # A step may add an attribute, but a file may not hide a method or set a hook with one.
            for name in state.keys() - fresh.keys():
                is_special = name.startswith("__") or _HOOKS.match(name)
                if is_special or callable(getattr(value, name, None)):
                    raise InputError(f"The checkpoint sets the optimizer's {name}, which is code.")
            for name in fresh:
                del vars(value)[name]
            vars(value).update(state)


def _storage_key(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


class _Writer:
    """Turns nested values into JSON and arrays.

    What is one object, or one tensor's memory, stays one, as when an optimizer shares its
    `param_groups` with one that it wraps. Strides are kept, since they decide a product's rounding.

    Args:
        made: What every attempt of the run makes for itself: the parameters, the optimizer, and
            the other objects that it was made with. Each is written as its place in this list.
        moved: The places of parameters whose memory a new attempt would lay out otherwise.
        collects: Add any other object to `made`, and write no array.
    """

    def __init__(
        self, made: list[Any], moved: Container[int] = (), *, collects: bool = False
    ) -> None:
        self.made = made
        self.collects = collects
        self.arrays: dict[str, Any] = {}
        self._places = {id(value): place for place, value in enumerate(made)}
        self._storages: dict[object, int | str] = {
            _storage_key(value): place
            for place, value in enumerate(made)
            if isinstance(value, Tensor) and place not in moved
        }
        self._seen: dict[int, tuple[int, Any]] = {}

    def write(self, value: Any) -> Any:
        """As `encode`. But numpy's views would come back as copies, so they are refused."""
        layout = self.encode(value)
        held = [item for _, item in self._seen.values()]
        storages = (item.untyped_storage() for item in held if isinstance(item, Tensor))
        on_host = (storage for storage in storages if storage.device.type == "cpu")
        spans = [*{(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in on_host}]
        spans += [byte_bounds(item) for item in held if isinstance(item, np.ndarray)]
        in_order = sorted(span for span in spans if span[0] < span[1])
        if any(before[1] > after[0] for before, after in itertools.pairwise(in_order)):
            raise (InputError if self.collects else RunError)(
                "The optimizer holds a numpy view of its other state or of a parameter, "
                "which no checkpoint can.",
                "Keep a tensor, and take the view in each step.",
            )
        return layout

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return {"scalar": [value.dtype.name, value.item()]}
        if type(value) is int and value in self._places:  # as in `state[id(parameter)]`
            return {"id": self._places[value]}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in _IMMUTABLE.values():
            return {"immutable": [type(value).__name__, list(map(self.encode, value))]}
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        number = len(self._seen)
        self._seen[id(value)] = number, value  # held, so that its id is not reused
        return {"number": number, **self._contents(value)}

    def _contents(self, value: Any) -> dict[str, Any]:
        kind = type(value)
        if id(value) not in self._places:
            if kind in (Tensor, nn.Parameter) and value.layout == torch.strided:
                return {"tensor": self._tensor(value)}
            if kind is np.ndarray and value.dtype.kind in "biufc":
                return {"array": self.encode(torch.from_numpy(value.copy()))}
            if kind in _CONTAINERS.values():
                argument = getattr(value, "maxlen" if kind is deque else "default_factory", None)
                items = value.items() if isinstance(value, dict) else value
                return {"container": [kind.__name__, *map(self.encode, (argument, *items))]}
            if not (self.collects and _can_be_made(value)):
                raise (InputError if self.collects else RunError)(
                    f"The optimizer holds a {kind.__name__}, which no checkpoint can.",
                    "Keep tensors, numbers and strings, and containers of them. Make a generator, "
                    "a function or an object of your own with the optimizer, and not in a step. "
                    "For a learning rate scheduler, write a @schedule.",
                )
            self._places[id(value)] = len(self.made)
            self.made.append(value)
        parts = _state_of(value), *_reached_through(value)
        return {"made": [self._places[id(value)], *map(self.encode, parts)]}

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


def _fill(container: Any, items: Iterable[Any]) -> None:
    if isinstance(container, dict):
        for key, item in items:  # a Counter's `update` would count the pairs
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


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
            case {"id": place}:
                return id(self.made[place])
            case {"immutable": [kind, items]}:
                return _IMMUTABLE[kind](list(map(self.decode, items)))
            case {"same": number}:
                return self._seen[number]
            case {"tensor": fields}:
                begun(self._tensor(*fields))
            case {"array": tensor}:
                begun(self.decode(tensor).numpy())
            case {"container": [kind, argument, *items]}:
                arguments = {"deque": [(), argument], "defaultdict": [self.decode(argument)]}
                _fill(begun(_CONTAINERS[kind](*arguments.get(kind, ()))), map(self.decode, items))
            case {"made": [place, *parts]}:
                value = begun(self.made[place])
                state, *_ = map(self.decode, parts)
                _set_state(value, state)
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
        empty = torch.empty(0, dtype=vars(torch)[dtype], device=memory.device)
        return empty.set_(memory.untyped_storage(), *view).requires_grad_(requires_grad)
