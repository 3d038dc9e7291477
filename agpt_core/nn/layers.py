"""Layers, each with its forward and backward pass side by side. Activations are [rows, width].

A layer lists its `parameters`, and finds their values and gradients on the `Tape`. Its `name` must
be unique in the model. Its output is a buffer of its own, valid until the layer runs again. To
reuse memory and stay in cache, pass a buffer as `out`.

Example:
    >>> from agpt_core.nn.parameters import Parameters
    >>> layer = Linear("proj", 8, 3)
    >>> parameters = Parameters(layer.parameters)
    >>> tape = Tape(parameters.weights)
    >>> tape.gradients = parameters.views(np.zeros_like(parameters.flat))
    >>> y = layer.forward(tape, np.ones((5, 8), np.float32))
    >>> layer.backward(tape, np.ones_like(y)).shape
    (5, 8)
    >>> tape.gradients["proj.bias"].tolist()
    [[5.0, 5.0, 5.0]]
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
from agpt_core.kernels.rows import (
    add_rows_at,
    add_with_dropout,
    normalize,
    normalize_backward,
    rotate,
)
from agpt_core.nn.parameters import Parameter, Role
from agpt_core.nn.tape import Tape


class Embedding:
    """A look-up table: [rows] int32 tokens → [rows, width].

    Args:
        name: The name of its table.
        vocab_size: The table's rows.
        width: Its columns.
        std: The standard deviation of its initial values. Unset, the scheme decides.

    Example:
        >>> Embedding("embedding", 65, 16).parameters[0].shape
        (65, 16)
    """

    def __init__(self, name: str, vocab_size: int, width: int, *, std: float | None = None) -> None:
        self.name = name
        self.parameters = [Parameter(name, (vocab_size, width), "embedding", std=std)]

    def forward(self, tape: Tape, tokens: Ints) -> Matrix:
        tape.saved[self.name] = tokens
        return tape.rows_at(self.name, tape.weights[self.name], tokens)

    def backward(self, tape: Tape, d_out: Matrix, *, add: bool = False) -> None:
        """With `add`, another layer shares the table and has set its gradient."""
        if not add:
            tape.run(tape.gradients[self.name].fill, 0)
        tape.run(add_rows_at, d_out, tape.saved[self.name], tape.gradients[self.name])


class Linear:
    """x @ weight + bias: [rows, fan_in] → [rows, fan_out].

    Args:
        name: The prefix of its parameters' names.
        fan_in: The input's width.
        fan_out: The output's width.
        role: `hidden`, or `output` for the layer that makes the logits.
        bias: Whether it has a bias.

    Example:
        >>> [parameter.name for parameter in Linear("head", 16, 65, "output").parameters]
        ['head.weight', 'head.bias']
    """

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
        """The forward pass into `out`, with the flags of `kernels.matmul.product`."""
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
        """Set the parameters' gradients, and return the input's.

        With `through_relu`, the input came from a ReLU, and the result is for that ReLU's input.
        """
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


class TransposedLinear(Linear):
    """A `Linear` whose weights are laid out as [fan_out, fan_in]: see `Parameters.transpose`."""

    def write(self, tape: Tape, x: Matrix, out: Matrix, flags: int = 0) -> None:
        super().write(tape, x, out, flags | TRANSPOSE_B)

    def _weight_backward(
        self, tape: Tape, x: Matrix, d_out: Matrix, d_x: Matrix, flags: int
    ) -> None:
        tape.run(product, d_out, x, tape.gradients[self.weight], TRANSPOSE_A, x)
        tape.run(product, d_out, tape.weights[self.weight], d_x, flags, x)


class TiedOutput(TransposedLinear):
    """An output layer that shares an embedding's table (Press and Wolf, 2017).

    Args:
        name: The prefix of its bias's name.
        embedding: The layer whose table it uses. Call that one's `backward` with `add=True`.
        bias: Whether it has a bias.

    Example:
        >>> TiedOutput("head", Embedding("embedding", 65, 16)).weight
        'embedding'
    """

    def __init__(self, name: str, embedding: Embedding, *, bias: bool = True) -> None:
        vocab_size, width = embedding.parameters[0].shape
        super().__init__(name, width, vocab_size, "output", bias=bias)
        self.parameters = [p for p in self.parameters if p.name != self.weight]
        self.weight = embedding.name


class Residual(Linear):
    """A `Linear` whose `add_to` adds its output, after dropout, to the residual stream.

    It takes `Linear`'s arguments but for the role. Both passes accept `branch`, a scratch buffer of
    the stream's shape, for dropout.

    Example:
        >>> Residual("block0.down", 64, 16).parameters[0].role
        'residual'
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
    """Dropout, a hidden layer with a ReLU, and the output layer: [rows, width] → logits.

    Args:
        width: The input's width.
        hidden: The hidden layer's width.
        vocab_size: The number of logits.

    Example:
        >>> [parameter.shape for parameter in Mlp(16, 32, 65).parameters]
        [(16, 32), (1, 32), (32, 65), (1, 65)]
    """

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
    """Inverted dropout at the rate `tape.dropout`, which is 0 outside training.

    Args:
        name: Hashed with `tape.dropout_seed` to give the mask, so that no pass stores it.

    Example:
        >>> x = np.ones((2, 4), np.float32)
        >>> Dropout("embedding").apply(Tape({}), x, "forward") is x
        True
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def add_to(self, tape: Tape, x: Matrix, out: Matrix) -> None:
        tape.run(self._add_to, tape, x, out)  # whole, since each step has a new seed

    def _add_to(self, tape: Tape, x: Matrix, out: Matrix) -> None:
        key = zlib.crc32(self.name.encode(), tape.dropout_seed)
        add_with_dropout(x, tape.dropout, np.uint32(key), out)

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
    """Layer normalization (Ba et al., 2016) of each row of [rows, width].

    Args:
        name: The prefix of its parameters' names.
        width: The width of a row.
        bias: Whether it has a bias beside its gain.

    Example:
        >>> [parameter.name for parameter in LayerNorm("norm", 16).parameters]
        ['norm.gain', 'norm.bias']
    """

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
        x_hat = tape.buffer(f"{self.name}.unit", *x.shape)
        rstd = tape.buffer(f"{self.name}.scales", len(x))
        out = tape.buffer(self.name, *x.shape)
        bias = tape.weights[self.bias] if self.bias else self._no_bias
        tape.run(normalize, x, self.centred, tape.weights[self.gain], bias, x_hat, rstd, out)
        tape.saved[self.name] = x_hat, rstd
        return out

    def backward(self, tape: Tape, d_out: Matrix, d_stream: Matrix) -> None:
        """Adds to `d_stream`."""
        x_hat, rstd = tape.saved[self.name]
        gain = tape.weights[self.gain]
        d_gain = tape.gradients[self.gain]
        if self.bias:
            d_bias = tape.gradients[self.bias]
        else:
            d_bias = tape.buffer(f"{self.name}.d_bias", *gain.shape)
        tape.run(
            normalize_backward, d_out, self.centred, gain, x_hat, rstd, d_gain, d_bias, d_stream
        )


class RmsNorm(LayerNorm):
    """RMSNorm (Zhang and Sennrich, 2019): a `LayerNorm` with no centring and no bias.

    Example:
        >>> [parameter.name for parameter in RmsNorm("norm", 16).parameters]
        ['norm.gain']
    """

    centred = False

    def __init__(self, name: str, width: int) -> None:
        super().__init__(name, width, bias=False)


class Rope:
    """Rotary position embedding (Su et al., 2021), in place on the pairs (2i, 2i + 1) of q and k.

    Args:
        context: The longest window.
        head_size: A head's width. If it is odd, the last feature is not rotated.
        heads: The number of heads.

    Example:
        >>> qkv = np.ones((2, 6), np.float32)  # [positions, 3 × head_size]
        >>> Rope(context=8, head_size=2, heads=1).forward(qkv, 0, 2)
        >>> [round(value, 2) for value in qkv[1].tolist()]
        [-0.3, 1.38, -0.3, 1.38, 1.0, 1.0]
    """

    def __init__(self, context: int, head_size: int, heads: int) -> None:
        self.heads = heads
        features = np.arange(head_size)
        inv_freq = 10_000.0 ** (-(features // 2 * 2) / head_size)
        inv_freq[head_size // 2 * 2 :] = 0
        angles = np.outer(np.arange(context), inv_freq)
        self.cos = np.cos(angles).astype(np.float32)
        self.sin = (np.sin(angles) * np.where(features % 2, 1, -1)).astype(np.float32)
        self.sin_back = -self.sin

    def forward(self, x: Matrix, start: int, stop: int, parts: int = 2) -> None:
        """`x` holds the positions from `start` to `stop` of each window, with q and k in front."""
        rotate(x, parts * self.heads, self.cos[start:stop], self.sin[start:stop])

    def backward(self, d_qkv: Matrix, length: int) -> None:
        rotate(d_qkv, 2 * self.heads, self.cos[:length], self.sin_back[:length])
