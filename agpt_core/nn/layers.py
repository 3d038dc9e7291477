"""Layers, each with its forward and backward pass side by side. Activations are [rows, width]."""

import zlib

import numpy as np

from agpt_core.base.arrays import Ints, Matrix
from agpt_core.kernels.dense import TRANSPOSE_A, TRANSPOSE_B, product, sum_rows
from agpt_core.kernels.panel import ADD, BIAS, GATE, RELU
from agpt_core.kernels.rows import add_dropped, add_rows_at, normalize, normalize_backward, rotate
from agpt_core.nn.parameters import Parameter, Role
from agpt_core.nn.tape import Tape


class Embedding:
    def __init__(self, name: str, vocab_size: int, width: int) -> None:
        self.name = name
        self.parameters = [Parameter(name, (vocab_size, width), "embedding")]

    def forward(self, tape: Tape, tokens: Ints) -> Matrix:
        tape.saved[self.name] = tokens
        return tape.rows_at(self.name, tape.weights[self.name], tokens)

    def backward(self, tape: Tape, d_out: Matrix) -> None:
        tape.gradients[self.name].fill(0)
        add_rows_at(d_out, tape.saved[self.name], tape.gradients[self.name])


class Linear:
    def __init__(
        self, name: str, fan_in: int, fan_out: int, role: Role = "hidden", *, bias: bool = True
    ) -> None:
        self.name, self.fan_in, self.fan_out = name, fan_in, fan_out
        self.weight, self.bias = f"{name}.weight", f"{name}.bias" if bias else ""
        self.parameters = [Parameter(self.weight, (fan_in, fan_out), role)]
        if bias:
            self.parameters.append(Parameter(self.bias, (1, fan_out), "bias"))

    def forward(self, tape: Tape, x: Matrix, *, relu: bool = False) -> Matrix:
        out = tape.buffer(self.name, len(x), self.fan_out)
        self.write(tape, x, out, RELU if relu else 0)
        return out

    def write(self, tape: Tape, x: Matrix, out: Matrix, flags: int = 0) -> None:
        tape.saved[self.name] = x
        if self.bias:
            product(x, tape.weights[self.weight], out, flags | BIAS, tape.weights[self.bias])
        else:
            product(x, tape.weights[self.weight], out, flags, x)

    def backward(self, tape: Tape, d_out: Matrix, *, through_relu: bool = False) -> Matrix:
        """The gradient of the input, or of what a ReLU made the input from."""
        x = tape.saved[self.name]
        if self.bias:
            sum_rows(d_out, tape.gradients[self.bias])
        product(x, d_out, tape.gradients[self.weight], TRANSPOSE_A, x)
        # Sharing buffers between layers keeps them in cache. One that feeds the next must differ.
        d_x = tape.buffer("d_hidden" if through_relu else "d_input", len(x), self.fan_in)
        flags = TRANSPOSE_B | GATE if through_relu else TRANSPOSE_B
        product(d_out, tape.weights[self.weight], d_x, flags, x)
        return d_x


class Residual(Linear):
    """A linear layer whose output is added, after dropout, to the residual stream."""

    def __init__(self, name: str, fan_in: int, fan_out: int) -> None:
        super().__init__(name, fan_in, fan_out, "residual")
        self.dropout = Dropout(name)

    def add_to(self, tape: Tape, x: Matrix, stream: Matrix) -> None:
        if tape.dropout:
            branch = tape.buffer("branch", *stream.shape)
            self.write(tape, x, branch)
            self.dropout.add_to(tape, branch, stream)
        else:
            self.write(tape, x, stream, ADD)

    def backward(self, tape: Tape, d_out: Matrix, *, through_relu: bool = False) -> Matrix:
        d_branch = self.dropout.apply(tape, d_out, "branch")
        return super().backward(tape, d_branch, through_relu=through_relu)


class Mlp:
    """Two layers with a ReLU between, from a hidden state to the logits."""

    def __init__(self, width: int, hidden: int, vocab_size: int) -> None:
        self.dropout = Dropout("mlp")
        self.up = Linear("up", width, hidden)
        self.head = Linear("head", hidden, vocab_size, "output")
        self.parameters = self.up.parameters + self.head.parameters

    def forward(self, tape: Tape, x: Matrix) -> Matrix:
        x = self.dropout.apply(tape, x, "dropped")
        return self.head.forward(tape, self.up.forward(tape, x, relu=True))

    def backward(self, tape: Tape, d_logits: Matrix) -> Matrix:
        d_x = self.up.backward(tape, self.head.backward(tape, d_logits, through_relu=True))
        return self.dropout.apply(tape, d_x, "dropped")


class Dropout:
    """The mask is a hash of the layer's name and the tape's noise, so no pass has to store it."""

    def __init__(self, name: str) -> None:
        self.name = name.encode()

    def add_to(self, tape: Tape, x: Matrix, out: Matrix) -> None:
        add_dropped(x, tape.dropout, np.uint32(zlib.crc32(self.name, tape.noise)), out)

    def apply(self, tape: Tape, x: Matrix, buffer: str) -> Matrix:
        """Serves both passes."""
        if not tape.dropout:
            return x
        out = tape.zeros(buffer, *x.shape)
        self.add_to(tape, x, out)
        return out


class LayerNorm:
    def __init__(self, name: str, width: int) -> None:
        self.name, self.gain, self.bias = name, f"{name}.gain", f"{name}.bias"
        self.parameters = [
            Parameter(self.gain, (1, width), "gain"),
            Parameter(self.bias, (1, width), "bias"),
        ]

    def forward(self, tape: Tape, x: Matrix) -> Matrix:
        unit, scales = tape.buffer(self.gain, *x.shape), tape.buffer(self.bias, len(x))
        tape.saved[self.name] = unit, scales
        out = tape.buffer(self.name, *x.shape)
        normalize(x, tape.weights[self.gain], tape.weights[self.bias], unit, scales, out)
        return out

    def backward(self, tape: Tape, d_out: Matrix, d_stream: Matrix) -> None:
        """Adds to `d_stream`."""
        unit, scales = tape.saved[self.name]
        d_gain, d_bias = tape.gradients[self.gain], tape.gradients[self.bias]
        normalize_backward(d_out, tape.weights[self.gain], unit, scales, d_gain, d_bias, d_stream)


class Rope:
    """Turns the pairs (2i, 2i+1) of q and k. An odd head's last feature stays as it is."""

    def __init__(self, context: int, head_size: int, heads: int) -> None:
        self.heads = heads
        features = np.arange(head_size)
        speeds = 10_000.0 ** (-(features // 2 * 2) / head_size) * (features < head_size // 2 * 2)
        angles = np.outer(np.arange(context), speeds)
        self.cos = np.cos(angles).astype(np.float32)
        self.sin = (np.sin(angles) * np.where(features % 2, 1, -1)).astype(np.float32)
        self.sin_back = -self.sin

    def forward(self, x: Matrix, start: int, stop: int, parts: int = 2) -> None:
        """`x` holds the positions from `start` to `stop` of each window, with q and k in front."""
        rotate(x, parts * self.heads, self.cos[start:stop], self.sin[start:stop])

    def backward(self, d_qkv: Matrix, length: int) -> None:
        rotate(d_qkv, 2 * self.heads, self.cos[:length], self.sin_back[:length])
