"""Whether a module starts from values that were loaded, and so may have learned any text.

A module that starts from scratch computes each of its tensors from sizes and random draws, by
PyTorch's own operations. Whatever is loaded, from a file of any format or from a global, enters
those operations without having come out of one. So it shows, even behind a fresh output layer.
So do values that change between two operations, in a tensor whose memory was lent to numpy.
"""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from agpt_core.models.base import MOST_CONSTANTS

_PIECE = 4096
_RUN = 16  # consecutive values, which no two random draws share
_MOST_RUNS = 4096  # that are sampled from one tensor


def loads_values(build_and_run: Callable[[int], object]) -> bool:
    """`build_and_run` takes a seed, makes the module, and calls it."""

    def outside_values(seed: int) -> _OutsideValues:
        with torch.no_grad(), _OutsideValues() as mode, _LentToNumpy(mode):
            build_and_run(seed)
        return mode

    first = outside_values(0)
    if sum(first.sizes.values()) <= MOST_CONSTANTS:
        return False
    # What changes with the seed was drawn, as by numpy.
    second = outside_values(1)
    whole = sum(first.sizes[key] for key in first.sizes.keys() & second.sizes.keys())
    return max(whole, _RUN * len(first.runs & second.runs)) > MOST_CONSTANTS


def from_formula(values: np.ndarray) -> Tensor:
    """A float32 table that numpy computed, as a tensor that `loads_values` does not count."""
    tensor = torch.empty(values.shape, dtype=torch.float32, device="cpu")
    with torch._C.DisableTorchFunction():
        tensor.numpy()[:] = values
    return tensor


class _OutsideValues(TorchDispatchMode):
    """Finds the values that an operation reads, but that none made."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        """The number of values in each piece, by its checksum. A mask or a constant has none."""
        self.runs: set[bytes] = set()
        """A sample of them. It shows loaded rows among drawn ones, as in a table of GloVe's."""
        self.lent: weakref.WeakKeyDictionary[Any, np.ndarray] = weakref.WeakKeyDictionary()
        """By storage that numpy can write to, its values as PyTorch left them."""
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = _dense_tensors((args, kwargs))
        for tensor in read:
            if (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add_runs(values := _all_values(tensor))
                if not self._add(values):  # it may be an array's memory, which is yet to be filled
                    self.lend(tensor)
            elif storage in self.lent:
                self._add_changes(self.lent[storage], _all_values(tensor))
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket is not torch.ops.aten.set_:  # which is how a file's bytes come in
            self._known.update(tensor.untyped_storage() for tensor in _dense_tensors(result))
        for tensor in read:
            if tensor.untyped_storage() in self.lent:
                self.lend(tensor)
        return result

    def lend(self, tensor: Tensor) -> None:
        self.lent[tensor.untyped_storage()] = _all_values(tensor).copy()

    def _add(self, values: np.ndarray) -> int:
        size = len(values) if len(np.unique(values)) > 2 else 0
        self.sizes[zlib.crc32(values.tobytes())] = size
        return size

    def _add_runs(self, values: np.ndarray) -> None:
        runs = values[: len(values) // _RUN * _RUN].reshape(-1, _RUN)
        runs = runs[:: 1 + len(runs) // _MOST_RUNS]
        ordered = np.sort(runs)
        is_varied = (ordered[:, 1:] > ordered[:, :-1]).sum(axis=1) > _RUN // 2
        self.runs.update(run.tobytes() for run in runs[is_varied])

    def _add_changes(self, before: np.ndarray, after: np.ndarray) -> None:
        """In pieces, since under one seed a loaded value may equal the draw that it replaces."""
        if len(before) != len(after):  # a view in another dtype is left out
            return
        if (is_new := before != after).any():
            self._add_runs(np.where(is_new, after, 0))
            for start in range(0, len(after), _PIECE):
                self._add(after[start : start + _PIECE][is_new[start : start + _PIECE]])


class _LentToNumpy(TorchFunctionMode):
    """Finds the tensors that share memory with an array, as in `weight.data.numpy()[:] = x`."""

    def __init__(self, outside: _OutsideValues) -> None:
        super().__init__()
        self._outside = outside

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
            self._outside.lend(args[0])
        return result


def _all_values(tensor: Tensor) -> np.ndarray:
    """Of its storage, since it may be one row of many."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        whole = tensor.new_empty(0).set_(tensor.untyped_storage())
        return whole.real.cpu().float().numpy()


def _dense_tensors(values: Any) -> list[Tensor]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [tensor for tensor in tensors if tensor.layout is torch.strided and not tensor.is_meta]
