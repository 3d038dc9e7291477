"""Whether a module starts from values that were loaded, and so may have learned any text.

A module that starts from scratch computes each of its tensors from sizes and random draws, by
PyTorch's own operations. Whatever is loaded, from a file of any format or from a global, enters
those operations without having come out of one. So it shows, even behind a fresh output layer.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agpt_core.models.base import MOST_CONSTANTS


def loads_values(build_and_run: Callable[[int], object]) -> bool:
    """`build_and_run` takes a seed, makes the module, and calls it."""

    def outside_values(seed: int) -> dict[int, int]:
        with torch.no_grad(), _OutsideValues() as mode:
            build_and_run(seed)
        return mode.sizes

    first = outside_values(0)
    if sum(first.values()) <= MOST_CONSTANTS:
        return False
    # What changes with the seed was drawn, as by numpy.
    return sum(first[key] for key in first.keys() & outside_values(1).keys()) > MOST_CONSTANTS


class _OutsideValues(TorchDispatchMode):
    """Finds the tensors that an operation reads, but that none made."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        """The number of values in each, by their checksum. A mask or a constant has none."""
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in _dense_tensors((args, kwargs)):
            if (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                whole = tensor.new_empty(0).set_(storage)  # the tensor may be one row of many
                values = whole.real.cpu().float().numpy()
                self.sizes[zlib.crc32(values.tobytes())] = (
                    len(values) if len(np.unique(values)) > 2 else 0
                )
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is not torch.ops.aten.set_:  # which is how a file's bytes come in
            self._known.update(tensor.untyped_storage() for tensor in _dense_tensors(result))
        return result


def _dense_tensors(values: Any) -> list[Tensor]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_meta]
