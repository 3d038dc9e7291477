"""Layers, each with its forward and backward pass side by side. Activations are [rows, width].

What a layer returns lies in a buffer of its own, which stays as it is until that layer runs again.
A caller that would rather reuse memory, to stay in cache, passes the buffer as `out`.
"""

import zlib

import numpy as np

from agpt_core.base.arrays import Ints, Matrix
from agpt_core.kernels.matmul import (
    ADD,
    BIAS,
    GATE,
    RELU,
    TRANSPOSE_A,
    TRANSPOSE_B,
    product,
    sum_rows,
)
from agpt_core.kernels.rows import add_dropped, add_rows_at, normalize, normalize_backward, rotate
from agpt_core.nn.parameters import Parameter, Role
from agpt_core.nn.tape import Tape


class Embedding:
    def __init__(
        self, name: str, vocab_size: int, width: int, *, spread: float | None = None
    ) -> None:
        self.name = name
        self.parameters = [Parameter(name, (vocab_size, width), "embedding", spread=spread)]

    def forward(self, tape: Tape, tokens: Ints) -> Matrix:
        tape.saved[self.name] = tokens
        return tape.rows_at(self.name, tape.weights[self.name], tokens)

    def backward(self, tape: Tape, d_out: Matrix, *, add: bool = False) -> None:
        """With `add`, another layer shares the table and has set its gradient."""
        if not add:
            tape.run(tape.gradients[self.name].fill, 0)
        tape.run(add_rows_at, d_out, tape.saved[self.name], tape.gradients[self.name])


class Linear:
    def __init__(
        self, name: str, fan_in: int, fan_out: int, role: Role = "hidden", *, bias: bool = True
    ) -> None:
        self.name = name
        self.fan_in = fan_in
        self.fan_out = fan_out
        self.weight = f"{name}.weight"
        self.bias = f"{name}.bias" if bias else ""
        self.parameters = [Parameter(self.weight, (fan_in, fan_out), role)]
        if bias:
            self.parameters.append(Parameter(self.bias, (1, fan_out), "bias"))

    def forward(self, tape: Tape, x: Matrix, *, relu: bool = False) -> Matrix:
        out = tape.buffer(self.name, len(x), self.fan_out)
        self.write(tape, x, out, RELU if relu else 0)
        return out

    def write(self, tape: Tape, x: Matrix, out: Matrix, flags: int = 0) -> None:
        """The forward pass into `out`, as the flags of `kernels.dense.product` amend it."""
        tape.saved[self.name] = x
        if self.bias:
            tape.run(
                product, x, tape.weights[self.weight], out, flags | BIAS, tape.weights[self.bias]
            )
        else:
            tape.run(product, x, tape.weights[self.weight], out, flags, x)

    def backward(
        self, tape: Tape, d_out: Matrix, *, through_relu: bool = False, out: Matrix | None = None
    ) -> Matrix:
        """The gradient of the input, or of what a ReLU made the input from."""
        x = tape.saved[self.name]
        if out is None:
            out = tape.buffer(f"{self.name}.d_input", len(x), self.fan_in)
        if self.bias:
            tape.run(sum_rows, d_out, tape.gradients[self.bias])
        self._weight_backward(tape, x, d_out, out, GATE if through_relu else 0)
        return out

    def _weight_backward(
        self, tape: Tape, x: Matrix, d_out: Matrix, d_x: Matrix, flags: int
    ) -> None:
        tape.run(product, x, d_out, tape.gradients[self.weight], TRANSPOSE_A, x)
        tape.run(product, d_out, tape.weights[self.weight], d_x, flags | TRANSPOSE_B, x)


class TiedOutput(Linear):
    """An output layer whose weight is an embedding's table, transposed."""

    def __init__(self, name: str, embedding: Embedding, *, bias: bool = True) -> None:
        vocab_size, width = embedding.parameters[0].shape
        super().__init__(name, width, vocab_size, "output", bias=bias)
        self.parameters = [p for p in self.parameters if p.name != self.weight]
        self.weight = embedding.name

    def write(self, tape: Tape, x: Matrix, out: Matrix, flags: int = 0) -> None:
        super().write(tape, x, out, flags | TRANSPOSE_B)

    def _weight_backward(
        self, tape: Tape, x: Matrix, d_out: Matrix, d_x: Matrix, flags: int
    ) -> None:
        tape.run(product, d_out, x, tape.gradients[self.weight], TRANSPOSE_A, x)
        tape.run(product, d_out, tape.weights[self.weight], d_x, flags, x)


class Residual(Linear):
    """A linear layer whose output is added, after dropout, to the residual stream.

    Under dropout, both passes need `branch`, a spare buffer of the stream's shape.
    """

    def __init__(self, name: str, fan_in: int, fan_out: int, *, bias: bool = True) -> None:
        super().__init__(name, fan_in, fan_out, "residual", bias=bias)
        self.dropout = Dropout(name)

    def add_to(self, tape: Tape, x: Matrix, stream: Matrix, branch: Matrix | None = None) -> None:
        if not tape.dropout:
            self.write(tape, x, stream, ADD)
            return
        if branch is None:
            branch = tape.buffer(self.name, *stream.shape)
        self.write(tape, x, branch)
        self.dropout.add_to(tape, branch, stream)

    def backward(
        self,
        tape: Tape,
        d_out: Matrix,
        *,
        through_relu: bool = False,
        out: Matrix | None = None,
        branch: Matrix | None = None,
    ) -> Matrix:
        d_branch = self.dropout.apply(tape, d_out, "backward", out=branch)
        return super().backward(tape, d_branch, through_relu=through_relu, out=out)


class Mlp:
    """Two layers with a ReLU between, from a hidden state to the logits."""

    def __init__(self, width: int, hidden: int, vocab_size: int) -> None:
        self.dropout = Dropout("mlp")
        self.up = Linear("up", width, hidden)
        self.head = Linear("head", hidden, vocab_size, "output")
        self.parameters = self.up.parameters + self.head.parameters

    def forward(self, tape: Tape, x: Matrix) -> Matrix:
        x = self.dropout.apply(tape, x, "forward")
        return self.head.forward(tape, self.up.forward(tape, x, relu=True))

    def backward(self, tape: Tape, d_logits: Matrix) -> Matrix:
        d_hidden = self.head.backward(tape, d_logits, through_relu=True)
        return self.dropout.apply(tape, self.up.backward(tape, d_hidden), "backward")


class Dropout:
    """The mask is a hash of the layer's name and the tape's noise, so no pass has to store it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def add_to(self, tape: Tape, x: Matrix, out: Matrix) -> None:
        tape.run(self._add_to, tape, x, out)  # whole, since each step has new noise

    def _add_to(self, tape: Tape, x: Matrix, out: Matrix) -> None:
        key = zlib.crc32(self.name.encode(), tape.noise)
        add_dropped(x, tape.dropout, np.uint32(key), out)

    def apply(self, tape: Tape, x: Matrix, use: str, *, out: Matrix | None = None) -> Matrix:
        """Serves both passes. Each `use` has a buffer of its own. Without dropout, it gives `x`."""
        if not tape.dropout:
            return x
        if out is None:
            out = tape.buffer(f"{self.name}.dropout.{use}", *x.shape)
        tape.run(out.fill, 0)
        self.add_to(tape, x, out)
        return out


class LayerNorm:
    centred = True

    def __init__(self, name: str, width: int, *, bias: bool = True) -> None:
        self.name = name
        self.gain = f"{name}.gain"
        self.bias = f"{name}.bias" if bias else ""
        self.parameters = [Parameter(self.gain, (1, width), "gain")]
        if bias:
            self.parameters.append(Parameter(self.bias, (1, width), "bias"))
        self._no_bias = np.zeros((1, width), np.float32)

    def forward(self, tape: Tape, x: Matrix) -> Matrix:
        unit = tape.buffer(f"{self.name}.unit", *x.shape)
        scales = tape.buffer(f"{self.name}.scales", len(x))
        out = tape.buffer(self.name, *x.shape)
        bias = tape.weights[self.bias] if self.bias else self._no_bias
        tape.run(normalize, x, self.centred, tape.weights[self.gain], bias, unit, scales, out)
        tape.saved[self.name] = unit, scales
        return out

    def backward(self, tape: Tape, d_out: Matrix, d_stream: Matrix) -> None:
        """Adds to `d_stream`."""
        unit, scales = tape.saved[self.name]
        gain = tape.weights[self.gain]
        d_gain = tape.gradients[self.gain]
        if self.bias:
            d_bias = tape.gradients[self.bias]
        else:
            d_bias = tape.buffer(f"{self.name}.d_bias", *gain.shape)
        tape.run(
            normalize_backward, d_out, self.centred, gain, unit, scales, d_gain, d_bias, d_stream
        )


class RmsNorm(LayerNorm):
    """Divides by the root mean square. It takes no mean away, and has no bias."""

    centred = False

    def __init__(self, name: str, width: int) -> None:
        super().__init__(name, width, bias=False)


class Rope:
    """Turns the pairs (2i, 2i+1) of q and k. An odd head's last feature stays as it is."""

    def __init__(self, context: int, head_size: int, heads: int) -> None:
        self.heads = heads
        features = np.arange(head_size)
        speeds = 10_000.0 ** (-(features // 2 * 2) / head_size)
        speeds[head_size // 2 * 2 :] = 0
        angles = np.outer(np.arange(context), speeds)
        self.cos = np.cos(angles).astype(np.float32)
        self.sin = (np.sin(angles) * np.where(features % 2, 1, -1)).astype(np.float32)
        self.sin_back = -self.sin

    def forward(self, x: Matrix, start: int, stop: int, parts: int = 2) -> None:
        """`x` holds the positions from `start` to `stop` of each window, with q and k in front."""
        rotate(x, parts * self.heads, self.cos[start:stop], self.sin[start:stop])

    def backward(self, d_qkv: Matrix, length: int) -> None:
        rotate(d_qkv, 2 * self.heads, self.cos[:length], self.sin_back[:length])
