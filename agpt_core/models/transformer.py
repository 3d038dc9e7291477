"""The transformer on the numba engine: its block, its passes and its inference.

Q, K and V are one matrix, and so are SwiGLU's gate and value. The stream is updated in place.
Whatever computes goes through `tape.run`, since a training step is replayed.

- The first block looks its projections up, where they depend on the token alone.
- At positions that are not wanted, the last block computes nothing but keys and values.
- As a text grows, the decoder keeps its keys and values.

This file is the model as it is trained. `inference` gives the same logits with less work. With
`prior` or `recent`, counts enter at its two ends, and `counted` keeps them.
"""

from typing import NamedTuple

import numpy as np

from agpt_core.base.arrays import Floats, Ints, Matrix, Tokens, Windows
from agpt_core.kernels import activations
from agpt_core.kernels.attention import attend, attend_backward, scratch_size
from agpt_core.kernels.matmul import BIAS, product
from agpt_core.models.base import Decoder
from agpt_core.models.counted import CountedDecoder, CountedModel
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.neural import final_rows, flat_tokens
from agpt_core.nn.layers import (
    Dropout,
    Embedding,
    LayerNorm,
    Linear,
    Residual,
    RmsNorm,
    Rope,
    TiedOutput,
)
from agpt_core.nn.tape import Tape

# Forward and backward. ReLU has no entry, as the products on either side of it apply it.
_ACTIVATIONS = {
    "relu2": (activations.relu2, activations.relu2_backward),
    "gelu": (activations.gelu, activations.gelu_backward),
    "swiglu": (activations.swiglu, activations.swiglu_backward),
}


class Scratch(NamedTuple):
    """Buffers that the model lends to each block in turn, which keeps them in cache."""

    attention: Floats
    branch: Matrix
    """[rows, width], for dropout."""

    @classmethod
    def of(cls, tape: Tape, options: TransformerOptions, rows: int, length: int) -> "Scratch":
        attention = tape.buffer("scratch.attention", scratch_size(length, options.head_size))
        return cls(attention, tape.buffer("scratch.branch", rows, options.d_model))


class BackwardScratch(NamedTuple):
    """As `Scratch`, for gradients on their way through a block."""

    d_input: Matrix
    """[rows, width]"""
    d_hidden: Matrix
    """[rows, hidden]"""
    d_up: Matrix
    """[rows, up's width]. It is `d_hidden` itself, unless the MLP is gated."""
    d_qkv: Matrix
    """[rows, 3 × width]. It overlaps `d_up`, which the MLP is done with by then."""

    @classmethod
    def of(cls, tape: Tape, options: TransformerOptions, rows: int) -> "BackwardScratch":
        width = options.d_model
        wide = tape.buffer("scratch.wide", rows * max(options.up_width, 3 * width))
        d_up = wide[: rows * options.up_width].reshape(rows, -1)
        d_qkv = wide[: rows * 3 * width].reshape(rows, -1)
        d_hidden = d_up
        if options.up_width != options.hidden:
            d_hidden = tape.buffer("scratch.d_hidden", rows, options.hidden)
        return cls(tape.buffer("scratch.d_input", rows, width), d_hidden, d_up, d_qkv)


def make_norm(name: str, options: TransformerOptions) -> LayerNorm:
    if options.norm == "rms":
        return RmsNorm(name, options.d_model)
    return LayerNorm(name, options.d_model, bias=options.bias)


class Attention:
    def __init__(self, block: str, options: TransformerOptions, rope: Rope) -> None:
        width = options.d_model
        self.name = f"{block}.attention"
        self.heads = options.heads
        self.rope = rope
        self.norm = make_norm(f"{block}.norm1", options)
        self.qkv = Linear(f"{block}.qkv", width, 3 * width, bias=options.bias)
        self.out = Residual(f"{block}.out", width, width, bias=options.bias)
        self.parameters = self.norm.parameters + self.qkv.parameters + self.out.parameters

    def forward(self, tape: Tape, x: Matrix, rows: Ints, length: int, scratch: Scratch) -> None:
        qkv = self.project(tape, x)  # [rows, 3 × width]
        tape.run(self.rope.forward, qkv, 0, length)
        self.mix(tape, x, qkv, qkv, rows, length, scratch)

    def project(self, tape: Tape, x: Matrix) -> Matrix:
        """Q, K and V, before RoPE."""
        return self.qkv.forward(tape, self.norm.forward(tape, x))

    def mix(
        self,
        tape: Tape,
        x: Matrix,
        q: Matrix,
        kv: Matrix,
        rows: Ints,
        length: int,
        scratch: Scratch,
    ) -> None:
        """Add attention to `x`. It and `q` hold these `rows` of `kv`'s windows."""
        mixed = tape.buffer(self.name, *x.shape)
        log_sums = tape.buffer(f"{self.name}.log_sums", self.heads, len(x))
        tape.run(attend, q, kv, rows, length, length, mixed, log_sums, scratch.attention)
        tape.saved[self.name] = kv, rows, length, mixed, log_sums
        self.out.add_to(tape, mixed, x, scratch.branch)

    def backward(self, tape: Tape, d_x: Matrix, scratch: Scratch, spare: BackwardScratch) -> None:
        qkv, rows, length, mixed, log_sums = tape.saved[self.name]
        d_mixed = self.out.backward(tape, d_x, out=spare.d_input, branch=scratch.branch)
        d_qkv = spare.d_qkv
        tape.run(d_qkv.fill, 0)
        forward = qkv, qkv, rows, length, length, mixed, log_sums
        tape.run(attend_backward, *forward, d_mixed, d_qkv, d_qkv, scratch.attention)
        tape.run(self.rope.backward, d_qkv, length)
        d_normed = self.qkv.backward(tape, d_qkv, out=spare.d_input)
        self.norm.backward(tape, d_normed, d_x)


class FeedForward:
    def __init__(self, block: str, options: TransformerOptions) -> None:
        width = options.d_model
        self.name = f"{block}.mlp"
        self.activation = _ACTIVATIONS.get(options.mlp)
        self.norm = make_norm(f"{block}.norm2", options)
        self.up = Linear(f"{block}.up", width, options.up_width, bias=options.bias)
        self.down = Residual(f"{block}.down", options.hidden, width, bias=options.bias)
        self.parameters = self.norm.parameters + self.up.parameters + self.down.parameters

    def forward(self, tape: Tape, x: Matrix, scratch: Scratch) -> None:
        normed = self.norm.forward(tape, x)
        if self.activation:
            activate, _ = self.activation
            up = self.up.forward(tape, normed)
            hidden = tape.buffer(self.name, len(x), self.down.fan_in)
            tape.run(activate, up, hidden)
            tape.saved[self.name] = up
        else:
            hidden = self.up.forward(tape, normed, relu=True)
        self.down.add_to(tape, hidden, x, scratch.branch)

    def backward(self, tape: Tape, d_x: Matrix, scratch: Scratch, spare: BackwardScratch) -> None:
        self.down.backward(
            tape, d_x, through_relu=not self.activation, out=spare.d_hidden, branch=scratch.branch
        )
        if self.activation:
            _, activate_backward = self.activation
            tape.run(activate_backward, tape.saved[self.name], spare.d_hidden, spare.d_up)
        d_normed = self.up.backward(tape, spare.d_up, out=spare.d_input)
        self.norm.backward(tape, d_normed, d_x)


class Block:
    def __init__(self, name: str, options: TransformerOptions, rope: Rope) -> None:
        self.attention = Attention(name, options, rope)
        self.mlp = FeedForward(name, options)
        self.parameters = self.attention.parameters + self.mlp.parameters

    def forward(self, tape: Tape, x: Matrix, rows: Ints, length: int, scratch: Scratch) -> None:
        self.attention.forward(tape, x, rows, length, scratch)
        self.mlp.forward(tape, x, scratch)

    def backward(self, tape: Tape, d_x: Matrix, scratch: Scratch, spare: BackwardScratch) -> None:
        """Adds to `d_x`."""
        self.mlp.backward(tape, d_x, scratch, spare)
        self.attention.backward(tape, d_x, scratch, spare)


def logits(model: "Transformer", tape: Tape, windows: Windows, last: int) -> Matrix:
    batch, length = windows.shape
    tokens = flat_tokens(windows)
    x = model.embed(tape, tokens)
    rows = final_rows(batch, length, length)
    for block in model.blocks:
        attention = block.attention
        if block is model.blocks[-1] and last < length:
            kv = _keys_and_values(model, attention, tape, x, length)
            rows = final_rows(batch, length, last)
            x = tape.rows_at("wanted", x, rows)
            q = attention.project(tape, x)
            model.rope.forward(q, length - last, length)
        else:
            if block is model.blocks[0] and model.embeds_tokens_alone:
                q = _looked_up(model, attention, tape, tokens)
            else:
                q = attention.project(tape, x)
            model.rope.forward(q, 0, length)
            kv = q
        scratch = Scratch.of(tape, model.options, len(x), length)
        attention.mix(tape, x, q, kv, rows, length, scratch)
        block.mlp.forward(tape, x, scratch)
    return model.predict(tape, x, rows)


def _looked_up(model: "Transformer", attention: Attention, tape: Tape, tokens: Ints) -> Matrix:
    def project_vocabulary() -> Matrix:
        return attention.project(tape, tape.weights[model.embedding.name])

    table = model.parameters.derived("projected vocabulary", project_vocabulary)
    return tape.rows_at("looked_up", table, tokens)


def _keys_and_values(
    model: "Transformer", attention: Attention, tape: Tape, x: Matrix, length: int
) -> Matrix:
    width = x.shape[1]

    def without_queries(name: str) -> Matrix:
        return model.parameters.derived(name, lambda: tape.weights[name][:, width:])

    normed = attention.norm.forward(tape, x)
    weight = without_queries(attention.qkv.weight)
    kv = tape.buffer("keys_and_values", len(x), 2 * width)
    if attention.qkv.bias:
        product(normed, weight, kv, BIAS, without_queries(attention.qkv.bias))
    else:
        product(normed, weight, kv, 0, normed)
    model.rope.forward(kv, 0, length, parts=1)
    return kv


class CachingDecoder(CountedDecoder):
    """Keeps keys and values. A full context starts again from its later half, as scoring does."""

    model: "Transformer"

    def __init__(self, model: "Transformer") -> None:
        super().__init__(model)
        self.length = 0
        """Of the window whose keys and values are kept."""
        shape = len(model.blocks), model.context, 3 * model.options.d_model
        self._cache = np.zeros(shape, np.float32)

    def feed(self, tokens: Tokens) -> Floats:
        context = self.model.context
        self.append(tokens)
        start = self.length
        self.length += len(tokens)
        if self.length > context:
            start = 0
            self.length = min(context, context // 2 + len(tokens))
        return self._read(start, self.length)

    def _read(self, start: int, stop: int) -> Floats:
        """Run the window's positions from `start` to `stop`, which are the text's last."""
        model = self.model
        count = stop - start
        tape = model.tape(self.final_batch(count))
        scratch = Scratch.of(tape, model.options, count, model.context)
        places = np.arange(start, stop, dtype=np.int32)
        x = model.embed(tape, self.tokens[-count:].astype(np.int32))
        for block, kv in zip(model.blocks, self._cache, strict=True):
            q = block.attention.project(tape, x)
            model.rope.forward(q, start, stop)
            kv[start:stop] = q
            block.attention.mix(tape, x, q, kv, places, model.context, scratch)
            block.mlp.forward(tape, x, scratch)
        return model.predict(tape, x[-1:], final_rows(1, count, 1))[0]


# A tied table also makes the logits, which an embedding's usual spread would start far too wide.
_TIED_SPREAD = 0.05


class Transformer(CountedModel):
    def __init__(self, options: TransformerOptions, vocab_size: int) -> None:
        width = options.d_model
        self.options = options
        self.rope = Rope(options.seq_len, options.head_size, options.heads)
        spread = _TIED_SPREAD if options.tied else None
        self.embedding = Embedding("embedding", vocab_size, width, spread=spread)
        self.dropout = Dropout("embedding")
        self.blocks = [Block(f"block{n}", options, self.rope) for n in range(options.n_layers)]
        self.norm = make_norm("norm", options)
        self.head: Linear
        if options.tied:
            self.head = TiedOutput("head", self.embedding, bias=options.bias)
        else:
            self.head = Linear("head", width, vocab_size, "output", bias=options.bias)
        declared = list(self.embedding.parameters)
        for block in self.blocks:
            declared += block.parameters
        declared += self.norm.parameters + self.head.parameters
        super().__init__(options, vocab_size, declared)

    @property
    def embeds_tokens_alone(self) -> bool:
        """Whether what `embed` gives a position depends on nothing but its token."""
        return self.counts is None

    @property
    def is_replayable(self) -> bool:
        return type(self) is Transformer  # a subclass may compute in any way

    def forward(self, tape: Tape, windows: Windows, last: int) -> Matrix:
        batch, length = windows.shape
        rows = final_rows(batch, length, length)
        scratch = Scratch.of(tape, self.options, len(rows), length)
        tape.saved["scratch"] = scratch
        x = self.embed(tape, tape.flat_tokens("tokens", windows))  # [batch × length, width]
        for block in self.blocks:
            block.forward(tape, x, rows, length, scratch)
        if last < length:
            rows = final_rows(batch, length, last)
            x = x[rows]
        return self.predict(tape, x, rows)  # [batch × last, vocabulary]

    def backward(self, tape: Tape, d_logits: Matrix) -> None:
        scratch = tape.saved["scratch"]
        spare = BackwardScratch.of(tape, self.options, len(d_logits))
        d_x = self.predict_backward(tape, d_logits, spare)
        for block in reversed(self.blocks):
            block.backward(tape, d_x, scratch, spare)
        self.embed_backward(tape, d_x, scratch)

    def embed(self, tape: Tape, tokens: Ints) -> Matrix:
        """The residual stream, as it enters the first block."""
        x = self.embedding.forward(tape, tokens)
        if self.count_layers:
            tape.run(self.count_layers.add_to_input, tape, x)
        return self.dropout.apply(tape, x, "forward")

    def embed_backward(self, tape: Tape, d_x: Matrix, scratch: Scratch) -> None:
        d_x = self.dropout.apply(tape, d_x, "backward", out=scratch.branch)
        self.embedding.backward(tape, d_x, add=self.options.tied)
        if self.count_layers:
            tape.run(self.count_layers.input_backward, tape, d_x)

    def predict(self, tape: Tape, x: Matrix, rows: Ints) -> Matrix:
        """The logits from the stream `x`, which holds these `rows` of what `embed` gave."""
        normed = self.norm.forward(tape, x)
        logits = self.head.forward(tape, normed)
        if self.count_layers:
            tape.run(self.count_layers.add_to_logits, tape, normed, rows, logits)
        return logits

    def predict_backward(self, tape: Tape, d_logits: Matrix, spare: BackwardScratch) -> Matrix:
        d_normed = self.head.backward(tape, d_logits, out=spare.d_input)
        if self.count_layers:
            tape.run(self.count_layers.logits_backward, tape, d_logits, d_normed)
        d_x = tape.zeros("d_stream", *d_normed.shape)
        self.norm.backward(tape, d_normed, d_x)
        return d_x

    def infer(self, tape: Tape, windows: Windows, last: int) -> Matrix:
        return logits(self, tape, windows, last)

    def decoder(self) -> Decoder:
        return CachingDecoder(self)
