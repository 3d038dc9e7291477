"""One thread's working memory for a forward and a backward pass."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from agpt_core.base.arrays import Floats, Ints, Matrix, Windows
from agpt_core.nn.batch import Batch
from agpt_core.nn.parameters import aligned_zeros

Variants = Mapping[Any, Callable[..., object]]
_Calls = list[tuple[Callable[..., object], tuple[Any, ...]]]
_MAX_RECORDINGS = 16


class _Recording(NamedTuple):
    windows: Windows
    """What its calls read."""
    gradients: dict[str, Matrix]
    """Where they write. Holding it keeps its id from being used again."""
    calls: _Calls


class Tape:
    """The weights, gradients, buffers and saved activations of one pass. It has no autograd.

    A model's `backward` calls its layers in reverse itself. Layers are stateless, so threads share
    them, and each thread has its own tape.

    Args:
        weights: The matrices of a `Parameters`, by name.

    Example:
        >>> tape = Tape({})
        >>> tape.saved["hidden"] = tape.zeros("hidden", 4, 8)  # kept for the backward pass
        >>> tape.buffer("hidden", 4, 8) is tape.saved["hidden"]
        True
    """

    def __init__(self, weights: dict[str, Matrix]) -> None:
        self.weights = weights
        self.gradients: dict[str, Matrix] = {}
        """Where the backward pass writes. It sets every gradient, and adds to none."""
        self.batch: Batch | None = None
        """This pass's windows, with their positions in their text."""
        self.saved: dict[str, Any] = {}
        """What each layer's forward pass leaves for its backward pass, under the layer's name."""
        self.dropout = 0.0
        self.dropout_seed = 0
        """Seeds this pass's dropout."""
        self.sample: Any = None
        """With a sampled softmax, this pass's `nn.sampled.Sample`."""
        self.variants: Variants = {}
        """Kernels that `run` calls in place of others: in mixed precision, bfloat16's."""
        self._storage: dict[str, Floats] = {}
        self._views: dict[tuple[str, tuple[int, ...]], Any] = {}
        self._recordings: dict[Hashable, _Recording] = {}
        self._calls: _Calls | None = None
        """Of the pass that is being recorded."""

    def run(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call `function(*arguments)`, and record the call if this pass is being recorded."""
        function = self.variants.get(function, function)
        calls = self._calls
        if calls is None:
            function(*arguments)
            return
        calls.append((function, arguments))
        self._calls = None  # what it runs in its turn is replayed as part of it
        function(*arguments)
        self._calls = calls

    def replay(self, run_pass: Callable[["Tape", Windows], None], windows: Windows) -> None:
        """As `run_pass(self, windows)`, which must do all its computing through `run`.

        After the first time only those calls are made. The Python between them would otherwise
        take a seventh of a small model's step.
        """
        sampled = self.sample and len(self.sample.shared)
        switches = bool(self.dropout), bool(self.variants), sampled
        key = run_pass, windows.shape, id(self.gradients), switches
        if recording := self._recordings.get(key):
            recording.windows[:] = windows
            for function, arguments in recording.calls:
                function(*arguments)
            return
        recording = _Recording(windows.copy(), self.gradients, [])
        self._calls = recording.calls
        try:
            run_pass(self, recording.windows)
        finally:
            self._calls = None
        if len(self._recordings) == _MAX_RECORDINGS:
            self._recordings.clear()
        self._recordings[key] = recording

    def buffer(self, name: str, *shape: int) -> Any:
        """Float32 storage that is reused from pass to pass, and is not cleared.

        One name is one piece of memory, so a layer prefixes each name with its own.
        """
        view = self._views.get((name, shape))
        if view is None:
            size = math.prod(shape)
            if name not in self._storage or len(self._storage[name]) < size:
                self._storage[name] = aligned_zeros(size)
                self._recordings.clear()  # they would keep the old storage alive
                self._views = {key: old for key, old in self._views.items() if key[0] != name}
            view = self._storage[name][:size].reshape(shape)
            self._views[name, shape] = view
        return view

    def zeros(self, name: str, *shape: int) -> Any:
        """A `buffer`, cleared."""
        view = self.buffer(name, *shape)
        self.run(view.fill, 0)
        return view

    def rows_at(self, name: str, table: Matrix, index: Any) -> Matrix:
        """`table[index]`, in the buffer `name`."""
        # With its default mode, `take` would write to a temporary first.
        out = self.buffer(name, len(index), table.shape[1])
        self.run(table.take, index, 0, out, "clip")
        return out

    def flat_tokens(self, name: str, windows: Windows) -> Ints:
        """[batch × length] int32 tokens, in the buffer `name`."""
        tokens = self.buffer(name, *windows.shape).view(np.int32)
        self.run(np.copyto, tokens, windows)
        return tokens.reshape(-1)
