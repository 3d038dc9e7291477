"""A training step as a CUDA graph, since a small model otherwise waits on its kernels' launches.

A graph replays the kernels of one step and none of its Python. So the first steps run as they are,
and are watched. A step that reads a value back, or whose Python keeps state or draws random
numbers, goes on running as it is.
"""

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from agpt_core.models.pytorch.devices import as_tensor, is_out_of_memory

StepFunction = Callable[..., Tensor]

_STEPS_BEFORE_CAPTURE = 3
_HEADROOM = 1.25


class EagerStep:
    """Calls `function` with arrays from the host, as tensors on the device."""

    mode = "eager"

    def __init__(self, function: StepFunction, device: torch.device) -> None:
        self.function = function
        self.device = device

    def __call__(self, arrays: list[NDArray[Any]]) -> Tensor:
        return self.function(*(as_tensor(array).to(self.device) for array in arrays))


class GraphedStep(EagerStep):
    def __init__(self, function: StepFunction, device: torch.device, module: nn.Module) -> None:
        super().__init__(function, device)
        self._module = module
        self._stream = torch.cuda.Stream(device)
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output = torch.empty(0)
        self._calls = 0
        self._capturable = True

    def __call__(self, arrays: list[NDArray[Any]]) -> Tensor:
        self._copy_inputs(arrays)
        self._calls += 1
        if self._capturable and self._calls == _STEPS_BEFORE_CAPTURE + 1:
            self._capture()
        if self._graph:
            self._graph.replay()
            return self._output.clone()
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            return self._warm_up()
        return self.function(*self._inputs)

    def _copy_inputs(self, arrays: list[NDArray[Any]]) -> None:
        """Into the tensors that the graph reads. From pinned memory, the host need not wait."""
        sources = [as_tensor(array) for array in arrays]
        if not self._inputs:
            self._inputs = [torch.empty_like(source, device=self.device) for source in sources]
        for place, source in enumerate(sources):
            if len(source) > len(self._inputs[place]):
                self._grow_input(place, len(source))
            target = self._inputs[place]
            if len(source) < len(target):
                target[len(source) :].zero_()
            if len(source):
                target[: len(source)].copy_(source.pin_memory(), non_blocking=True)

    def _grow_input(self, place: int, length: int) -> None:
        """A graph's shapes are fixed, so a longer input means another graph."""
        torch.cuda.synchronize(self.device)
        old = self._inputs[place]
        self._inputs[place] = old.new_zeros((int(_HEADROOM * length), *old.shape[1:]))
        self._graph = None
        self._calls = 0

    def _warm_up(self) -> Tensor:
        """A real step. The first is not watched, as it may fill caches."""
        watching = self._watched() if self._calls > 1 else contextlib.nullcontext()
        with self._on_own_stream(), watching:
            return self.function(*self._inputs)

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self.device)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        before = host_state(self._module)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        if waited or host_state(self._module) != before:
            self._capturable = False

    def _capture(self) -> None:
        """Capturing runs nothing, so a failure costs the weights nothing."""
        graph = torch.cuda.CUDAGraph()
        try:
            with self._on_own_stream(), self._capturing(graph):
                self._output = self.function(*self._inputs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # A failed capture leaves the random generator waiting for one to end.
            with self._on_own_stream(), self._capturing(torch.cuda.CUDAGraph()):
                torch.zeros(1, device=self.device)
        else:
            self._graph = graph
            self.mode = "CUDA graph"

    def _capturing(self, graph: torch.cuda.CUDAGraph) -> torch.cuda.graph:
        return torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")


def host_state(module: nn.Module) -> list[object]:
    """What a step's Python may change, and a replay would leave as it was."""
    state: list[object] = [
        random.getstate(),
        repr(np.random.get_state()),
        torch.get_rng_state().numpy().tobytes(),
    ]
    for layer in module.modules():
        attributes = [*vars(layer).values(), *layer.buffers(recurse=False)]
        state += [value for value in attributes if isinstance(value, int | float)]
        state += [len(value) for value in attributes if isinstance(value, list | dict)]
        state += [value.data_ptr() for value in attributes if isinstance(value, Tensor)]
    return state
