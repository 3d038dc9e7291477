"""One flat buffer of weights, with named views."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from agpt_core.base.arrays import Floats, Matrix
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays

Role = Literal["hidden", "residual", "embedding", "output", "gain", "bias"]
"""A `residual` matrix is a hidden one that writes to the residual stream."""

# The buffer keeps the roles in this order, so that an optimizer treats each as one span.
_ORDER: tuple[Role, ...] = ("hidden", "residual", "embedding", "output", "gain", "bias")
_CACHE_LINE = 16  # floats in a cache line


def aligned_zeros(size: int) -> Floats:
    """Storage that starts on a cache line."""
    raw = np.zeros(size + _CACHE_LINE, np.float32)
    return raw[-raw.ctypes.data % (4 * _CACHE_LINE) // 4 :][:size]


@dataclass(frozen=True)
class Parameter:
    """The declaration of one weight matrix. Its role selects its initialization and optimizer.

    Example:
        >>> Parameter("gate.weight", (64, 1), "hidden", std=0.02).shape
        (64, 1)
    """

    name: str
    shape: tuple[int, int]
    """[in, out] for a matrix, and [1, n] for a vector."""
    role: Role
    std: float | None = None
    """The standard deviation of its initial values. Unset, it follows from the role."""
    fill: float | tuple[float, ...] | None = None
    """Or a constant initial value: one, or one for each column."""


class Parameters:
    """A model's weights: one flat buffer, `flat`, with a named view of each in `weights`.

    Args:
        declared: The parameters of all its layers.

    Example:
        >>> parameters = Parameters([Parameter("w", (3, 2), "hidden")])
        >>> parameters.initialize(np.random.default_rng(0), "scaled")
        >>> parameters.count, parameters.weights["w"].shape
        (6, (3, 2))
    """

    def __init__(self, declared: list[Parameter]) -> None:
        repeated = [name for name, n in Counter(p.name for p in declared).items() if n > 1]
        if repeated:
            raise InputError(
                f"Two of the model's parameters are named {repeated[0]!r}.",
                "Give each layer a name of its own.",
            )
        self.declared = declared
        self.starts: dict[str, int] = {}
        self.spans: dict[Role, range] = {}
        size = 0
        for role in _ORDER:
            first = size
            for parameter in (p for p in declared if p.role == role):
                self.starts[parameter.name] = size
                size += math.ceil(math.prod(parameter.shape) / _CACHE_LINE) * _CACHE_LINE
            self.spans[role] = range(first, size)
        self.flat = aligned_zeros(size)
        self._transposed: set[str] = set()
        self.weights = self.views(self.flat)
        self.version = 0
        """Goes up whenever the weights change."""
        self._derived: dict[str, tuple[int, Matrix]] = {}

    def derived(self, name: str, make: Callable[[], Matrix]) -> Matrix:
        """A copy of what `make` gives, kept until the weights change."""
        version, cached = self._derived.get(name, (-1, None))
        if cached is None or version != self.version:
            made = make()
            cached = aligned_zeros(made.size).reshape(made.shape)
            cached[:] = made
            self._derived[name] = self.version, cached
        return cached

    @property
    def count(self) -> int:
        return sum(weight.size for weight in self.weights.values())

    def views(self, flat: Floats) -> dict[str, Matrix]:
        """Name the parts of a buffer that is laid out as the weights are."""
        views = {}
        for p in self.declared:
            shape = p.shape[::-1] if p.name in self._transposed else p.shape
            views[p.name] = flat[self.starts[p.name] :][: math.prod(shape)].reshape(shape)
        return views

    def transpose(self, name: str) -> None:
        """Lay a matrix out transposed in `flat` and `weights`. `tensors` keeps its shape."""
        if name not in self._transposed:
            values = self.weights[name].T.copy()
            self._transposed.add(name)
            self.weights[name] = self.views(self.flat)[name]
            self.weights[name][:] = values

    def tensors(self) -> dict[str, Matrix]:
        """Views of the weights in their declared shapes."""
        return {name: w.T if name in self._transposed else w for name, w in self.weights.items()}

    def initialize(self, rng: np.random.Generator, scheme: str) -> None:
        """Draw the initial weights. `scheme` is a value of `train.initialization`."""
        tensors = self.tensors()
        for parameter in self.declared:
            tensors[parameter.name][:] = _initial_values(parameter, rng, scheme)
        self.version += 1

    def load(self, tensors: Arrays) -> None:
        for name, weight in self.tensors().items():
            weight[:] = checked_tensor(tensors, name, weight.shape, np.float32)
        self.version += 1


def _initial_values(parameter: Parameter, rng: np.random.Generator, scheme: str) -> ArrayLike:
    if parameter.fill is not None:
        return parameter.fill
    if std := _init_std(parameter, scheme):
        return rng.normal(0, std, parameter.shape)
    return 1 if parameter.role == "gain" else 0


def _init_std(parameter: Parameter, scheme: str) -> float:
    fan_in, fan_out = parameter.shape
    if parameter.std is not None:
        return parameter.std
    if parameter.role in ("gain", "bias"):
        return 0
    if scheme == "published":
        return fan_out**-0.5 if parameter.role == "embedding" else math.sqrt(2 / fan_in)
    # Blocks start near the identity, and predictions near uniform.
    scales = {"hidden": 1.0, "residual": 0.2, "output": 0.2}
    return 0.5 if parameter.role == "embedding" else scales[parameter.role] / math.sqrt(fan_in)


def checked_tensor(tensors: Arrays, name: str, shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """A checkpoint's tensor, once it is safe for a kernel to read.

    Args:
        tensors: What a model's `load` was given.
        name: The tensor to take.
        shape: The shape that it must have. A size of -1 matches any.
        dtype: The type that it must have.

    Raises:
        InputError: If it is missing or not finite, or has another shape or dtype.

    Example:
        >>> checked_tensor({"w": np.ones((2, 3), np.float32)}, "w", (-1, 3), np.float32).shape
        (2, 3)
    """
    tensor = tensors.get(name)
    fits = (
        tensor is not None
        and tensor.dtype == dtype
        and tensor.ndim == len(shape)
        and all(wanted in (-1, size) for wanted, size in zip(shape, tensor.shape, strict=True))
    )
    if tensor is None or not fits or not np.isfinite(tensor).all():
        raise InputError(
            f"Its tensor {name!r} is missing or not finite, or has the wrong shape or dtype."
        )
    return tensor
