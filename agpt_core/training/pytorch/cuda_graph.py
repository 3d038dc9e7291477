"""A training step as a CUDA graph, since a small model otherwise waits on its kernels' launches.

A graph replays the kernels of one step and none of its Python, so only `train.cuda_graph` turns it
on. A step that cannot be captured, such as one that reads a value back, goes on eagerly.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from agpt_core.models.pytorch.devices import as_tensor, is_out_of_memory

StepFunction = Callable[..., Tensor]

_STEPS_BEFORE_CAPTURE = 3
_HEADROOM = 1.25


class EagerStep:
    """Calls a function with arrays from the host, as tensors on the device.

    The function is never kept. It is a method of the engine, which a reference cycle would keep on
    the device after its last step.
    """

    mode = "eager"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __call__(self, function: StepFunction, arrays: list[NDArray[Any]]) -> Tensor:
        return function(*(as_tensor(array).to(self.device) for array in arrays))


class GraphedStep(EagerStep):
    def __init__(self, device: torch.device, module: nn.Module) -> None:
        super().__init__(device)
        self._module = module
        self._stream = torch.cuda.Stream(device)
        self._inputs: list[Tensor] = []
        self._graph: torch.cuda.CUDAGraph | None = None
        self._output = torch.empty(0)
        self._held: list[object] = []
        self._calls = 0

    def __call__(self, function: StepFunction, arrays: list[NDArray[Any]]) -> Tensor:
        self._copy_inputs(arrays)
        self._calls += 1
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            with self._on_own_stream():
                return function(*self._inputs)
        if self._calls == _STEPS_BEFORE_CAPTURE + 1:
            self._capture(function)
        if self._graph:
            self._graph.replay()
            return self._output.clone()
        return function(*self._inputs)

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

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self.device)

    def _capture(self, function: StepFunction) -> None:
        """Capturing runs nothing, so a failure costs the weights nothing."""
        # A graph reads by address. So it holds the module's tensors, such as a cached RoPE table,
        # which a sample at another length would replace and free.
        self._held = tree_leaves([vars(layer) for layer in self._module.modules()])
        graph = torch.cuda.CUDAGraph()
        try:
            with self._on_own_stream(), self._capturing(graph):
                self._output = function(*self._inputs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # A failed capture leaves the random generator waiting for one to end.
            with self._on_own_stream(), self._capturing(torch.cuda.CUDAGraph()):
                torch.zeros(1, device=self.device)
            self.mode = EagerStep.mode
        else:
            self._graph = graph
            self.mode = "CUDA graph"

    def _capturing(self, graph: torch.cuda.CUDAGraph) -> torch.cuda.graph:
        return torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
