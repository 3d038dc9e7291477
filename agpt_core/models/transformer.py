"""A pre-norm decoder-only transformer (Vaswani et al., 2017) with RoPE, on the numba engine.

The file goes from the layers to the model, and then to its KV cache. Q, K and V are one matrix, and
so are SwiGLU's gate and value. The residual stream, [batch × length, width], is updated in place.
In `forward` and `backward` all computation goes through `tape.run`, since a training step is
recorded and replayed. With `prior` or `recent`, counts enter in `embed` and in `output`.
"""

import math
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from agpt_core.base.arrays import Doubles, Floats, Ints, Longs, Matrix, Tokens, Windows
from agpt_core.kernels import activations
from agpt_core.kernels.attention import attend, attend_backward, scratch_size
from agpt_core.kernels.matmul import BIAS, product
from agpt_core.models.base import Decoder
from agpt_core.models.counted import CountedModel
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.neural import NeuralModel, final_rows, flat_tokens
from agpt_core.nn.batch import Batch
from agpt_core.nn.layers import (
    Dropout,
    Embedding,
    LayerNorm,
    Linear,
    Residual,
    RmsNorm,
    Rope,
    TiedOutput,
    TransposedLinear,
)
from agpt_core.nn.tape import Tape, Variants

if TYPE_CHECKING:
    from agpt_core.counts.layers import CountLayers
    from agpt_core.counts.words import WordLayers
    from agpt_core.nn.sampled import Sample, SampledOutput

# Forward and backward. ReLU has no entry, as it is fused into the matrix products.
_ACTIVATIONS = {
    "relu2": (activations.relu2, activations.relu2_backward),
    "gelu": (activations.gelu, activations.gelu_backward),
    "swiglu": (activations.swiglu, activations.swiglu_backward),
}


# A tied table also makes the logits, which an embedding's usual std would make far too large.
_TIED_STD = 0.05
_WORDS_STD = 0.1
# A larger batch of sentences shares more prefixes, and pays as far as its logits stay small.
_TREE_POSITIONS = (1024, 8192)
_TREE_LOGITS = 1 << 23


class _Scratch(NamedTuple):
    """Buffers that all blocks share, which keeps them in cache."""

    attention: Floats
    branch: Matrix
    """[rows, width], for dropout."""

    @classmethod
    def of(cls, tape: Tape, options: TransformerOptions, rows: int, length: int) -> "_Scratch":
        attention = tape.buffer("scratch.attention", scratch_size(length, options.head_size))
        return cls(attention, tape.buffer("scratch.branch", rows, options.d_model))


class _BackwardScratch(NamedTuple):
    """As `_Scratch`, for the gradients inside a block."""

    d_input: Matrix
    """[rows, width]"""
    d_hidden: Matrix
    """[rows, hidden]"""
    d_up: Matrix
    """[rows, up's width]. It is `d_hidden` itself, unless the MLP is gated."""
    d_qkv: Matrix
    """[rows, 3 × width]. It overlaps `d_up`, which the MLP is done with by then."""

    @classmethod
    def of(cls, tape: Tape, options: TransformerOptions, rows: int) -> "_BackwardScratch":
        width = options.d_model
        wide = tape.buffer("scratch.wide", rows * max(options.up_width, 3 * width))
        d_up = wide[: rows * options.up_width].reshape(rows, -1)
        d_qkv = wide[: rows * 3 * width].reshape(rows, -1)
        d_hidden = d_up
        if options.up_width != options.hidden:
            d_hidden = tape.buffer("scratch.d_hidden", rows, options.hidden)
        return cls(tape.buffer("scratch.d_input", rows, width), d_hidden, d_up, d_qkv)


def _make_norm(name: str, options: TransformerOptions) -> LayerNorm:
    if options.norm == "rms":
        return RmsNorm(name, options.d_model)
    return LayerNorm(name, options.d_model, bias=options.bias)


class Attention:
    """x += out(causal multi-head attention(norm(x)))"""

    def __init__(self, block: str, options: TransformerOptions, rope: Rope) -> None:
        width = options.d_model
        self.name = f"{block}.attention"
        self.heads = options.heads
        self.rope = rope
        self.norm = _make_norm(f"{block}.norm1", options)
        self.qkv = Linear(f"{block}.qkv", width, 3 * width, bias=options.bias)
        self.out = Residual(f"{block}.out", width, width, bias=options.bias)
        self.parameters = self.norm.parameters + self.qkv.parameters + self.out.parameters

    def forward(self, tape: Tape, x: Matrix, rows: Ints, length: int, scratch: _Scratch) -> None:
        qkv = self.project(tape, x)  # [rows, 3 × width]
        tape.run(self.rope.forward, qkv, 0, length)
        self.attend_into(tape, x, qkv, qkv, rows, length, scratch)

    def project(self, tape: Tape, x: Matrix) -> Matrix:
        """Q, K and V, before RoPE."""
        return self.qkv.forward(tape, self.norm.forward(tape, x))

    def attend_into(
        self,
        tape: Tape,
        x: Matrix,
        q: Matrix,
        kv: Matrix,
        rows: Ints,
        length: int,
        scratch: _Scratch,
    ) -> None:
        """Add the attention's output to `x`. `x` and `q` hold these `rows` of `kv`'s windows."""
        mixed = tape.buffer(self.name, *x.shape)
        logsumexp = tape.buffer(f"{self.name}.log_sums", self.heads, len(x))
        tape.run(attend, q, kv, rows, length, length, mixed, logsumexp, scratch.attention)
        tape.saved[self.name] = kv, rows, length, mixed, logsumexp
        self.out.add_to(tape, mixed, x, scratch.branch)

    def backward(
        self, tape: Tape, d_x: Matrix, scratch: _Scratch, d_scratch: _BackwardScratch
    ) -> None:
        qkv, rows, length, mixed, logsumexp = tape.saved[self.name]
        d_mixed = self.out.backward(tape, d_x, out=d_scratch.d_input, branch=scratch.branch)
        d_qkv = d_scratch.d_qkv
        tape.run(d_qkv.fill, 0)
        forward = qkv, qkv, rows, length, length, mixed, logsumexp
        tape.run(attend_backward, *forward, d_mixed, d_qkv, d_qkv, scratch.attention)
        tape.run(self.rope.backward, d_qkv, length)
        d_normed = self.qkv.backward(tape, d_qkv, out=d_scratch.d_input)
        self.norm.backward(tape, d_normed, d_x)


class FeedForward:
    """x += down(activation(up(norm(x))))"""

    def __init__(self, block: str, options: TransformerOptions) -> None:
        width = options.d_model
        self.name = f"{block}.mlp"
        self.activation = _ACTIVATIONS.get(options.mlp)
        self.norm = _make_norm(f"{block}.norm2", options)
        self.up = Linear(f"{block}.up", width, options.up_width, bias=options.bias)
        self.down = Residual(f"{block}.down", options.hidden, width, bias=options.bias)
        self.parameters = self.norm.parameters + self.up.parameters + self.down.parameters

    def forward(self, tape: Tape, x: Matrix, scratch: _Scratch) -> None:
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

    def backward(
        self, tape: Tape, d_x: Matrix, scratch: _Scratch, d_scratch: _BackwardScratch
    ) -> None:
        self.down.backward(
            tape,
            d_x,
            through_relu=not self.activation,
            out=d_scratch.d_hidden,
            branch=scratch.branch,
        )
        if self.activation:
            _, activate_backward = self.activation
            tape.run(activate_backward, tape.saved[self.name], d_scratch.d_hidden, d_scratch.d_up)
        d_normed = self.up.backward(tape, d_scratch.d_up, out=d_scratch.d_input)
        self.norm.backward(tape, d_normed, d_x)


class Block:
    def __init__(self, name: str, options: TransformerOptions, rope: Rope) -> None:
        self.attention = Attention(name, options, rope)
        self.mlp = FeedForward(name, options)
        self.parameters = self.attention.parameters + self.mlp.parameters

    def forward(self, tape: Tape, x: Matrix, rows: Ints, length: int, scratch: _Scratch) -> None:
        self.attention.forward(tape, x, rows, length, scratch)
        self.mlp.forward(tape, x, scratch)

    def backward(
        self, tape: Tape, d_x: Matrix, scratch: _Scratch, d_scratch: _BackwardScratch
    ) -> None:
        """Adds to `d_x`."""
        self.mlp.backward(tape, d_x, scratch, d_scratch)
        self.attention.backward(tape, d_x, scratch, d_scratch)


class Transformer(CountedModel, NeuralModel):
    """The built-in transformer. Its weights are zero until `initialize` or `load`.

    With `prior` or `recent`, call `set_token_bytes` and then `build` with the training text first.

    Args:
        options: Its sizes and switches.
        vocab_size: The number of tokens.

    Example:
        >>> model = Transformer(TransformerOptions(d_model=32, n_layers=1), vocab_size=65)
        >>> model.initialize(seed=0, scheme="scaled")
        >>> text = model.read(np.uint16([3, 1, 4, 1, 5]))
        >>> model.batch_logits(Batch(text, np.array([0]), length=5), last=2).shape
        (1, 2, 65)
    """

    def __init__(self, options: TransformerOptions, vocab_size: int) -> None:
        width = options.d_model
        self.options = options
        self.rope = Rope(options.seq_len, options.head_size, options.heads)
        std = _WORDS_STD if options.reads_words else _TIED_STD if options.tied else None
        self.embedding = Embedding("embedding", vocab_size, width, std=std)
        self.dropout = Dropout("embedding")
        self.blocks = [Block(f"block{n}", options, self.rope) for n in range(options.n_layers)]
        self.norm = _make_norm("norm", options)
        self.output_dropout = Dropout("output")
        self.head: Linear
        if options.has_one_table:
            self.head = TiedOutput("head", self.embedding, bias=options.bias)
        else:
            self.head = Linear("head", width, vocab_size, "output", bias=options.bias)
        declared = list(self.embedding.parameters)
        for block in self.blocks:
            declared += block.parameters
        declared += self.norm.parameters + self.head.parameters
        self.projection: Linear | None = None
        """Between the final norm and a table that the input and the counts read too."""
        self.count_layers: CountLayers | WordLayers | None = None
        self.sampled_head: SampledOutput | None = None
        # The counts are imported here, so that a plain model never compiles their kernels.
        if options.reads_words:
            from agpt_core.counts import words

            self.counts = words.WordCounts(options.prior, options.recent, vocab_size)
            self.count_layers = words.WordLayers("counts", self.counts, self.embedding.name, width)
            self.projection = Linear("projection", width, width, "output", bias=options.bias)
            weight, *bias = self.projection.parameters
            declared += [replace(weight, std=0.1 / math.sqrt(width)), *bias]
        elif options.prior or options.recent:
            from agpt_core.counts import layers, reader

            self.counts = reader.Counts(
                options.prior, options.recent, options.cache_spec, vocab_size
            )
            self.count_layers = layers.CountLayers("counts", self.counts, width)
        if self.count_layers:
            declared += self.count_layers.parameters
        super().__init__(options, vocab_size, declared)

    def prepare_sampling(self) -> list[str]:
        from agpt_core.nn.sampled import SampledOutput

        head = self.head
        if not isinstance(head, TransposedLinear):  # a token's weights must lie together
            self.parameters.transpose(head.weight)
            self.head = TransposedLinear("head", head.fan_in, head.fan_out, bias=bool(head.bias))
            self._threads = threading.local()  # recorded passes hold the old layout
        self.sampled_head = SampledOutput(head.weight, head.bias, self.embedding.name)
        return self.sampled_head.tables

    def gradient(
        self,
        batch: Batch,
        gradients: dict[str, Matrix],
        weight: float,
        dropout: float = 0.0,
        dropout_seed: int = 0,
        sample: "Sample | None" = None,
        variants: Variants | None = None,
    ) -> float:
        if self.options.reads_words and not sample:  # its one backward pass is the sampled one
            from agpt_core.nn.sampled import Sample

            self.prepare_sampling()
            sample = Sample(self.vocab_size)
        return super().gradient(batch, gradients, weight, dropout, dropout_seed, sample, variants)

    @property
    def is_replayable(self) -> bool:
        return type(self) is Transformer  # a subclass may compute in any way

    def forward(self, tape: Tape, windows: Windows, last: int) -> Matrix:
        batch, length = windows.shape
        rows = final_rows(batch, length, length)
        scratch = _Scratch.of(tape, self.options, len(rows), length)
        tape.saved["scratch"] = scratch
        x = self.embed(tape, tape.flat_tokens("tokens", windows))  # [batch × length, width]
        for block in self.blocks:
            block.forward(tape, x, rows, length, scratch)
        if last < length:
            rows = final_rows(batch, length, last)
            x = x[rows]
        return self.output(tape, x, rows)  # [batch × last, vocabulary]

    def backward(self, tape: Tape, d_logits: Matrix) -> None:
        scratch = tape.saved["scratch"]
        d_scratch = _BackwardScratch.of(tape, self.options, len(d_logits))
        d_x = self.output_backward(tape, d_logits, d_scratch)
        for block in reversed(self.blocks):
            block.backward(tape, d_x, scratch, d_scratch)
        self.embed_backward(tape, d_x, scratch)

    def embed(self, tape: Tape, tokens: Ints) -> Matrix:
        """The residual stream, as it enters the first block."""
        x = self.embedding.forward(tape, tokens)
        if self.count_layers:
            tape.run(self.count_layers.add_to_input, tape, x)
        return self.dropout.apply(tape, x, "forward")

    def embed_backward(self, tape: Tape, d_x: Matrix, scratch: _Scratch) -> None:
        d_x = self.dropout.apply(tape, d_x, "backward", out=scratch.branch)
        if self.count_layers:
            tape.run(self.count_layers.input_backward, tape, d_x)
        if sampled := self._sampled(tape):
            tape.run(sampled.inputs_backward, tape, tape.saved[self.embedding.name], d_x)
        else:
            self.embedding.backward(tape, d_x, add=self.options.tied)

    def output(self, tape: Tape, x: Matrix, rows: Ints) -> Matrix:
        """The logits from the stream `x`, which holds these `rows` of what `embed` gave."""
        normed = self.norm.forward(tape, x)
        h = normed
        if self.projection:
            h = self.projection.forward(tape, self.output_dropout.apply(tape, normed, "forward"))
        if sampled := self._sampled(tape):
            columns = len(tape.sample.shared) + self.options.shortlist(self.vocab_size) + 1
            logits = tape.buffer(sampled.name, len(x), columns)
            tokens = tape.saved[self.embedding.name], tape.saved["loss.targets"]
            tape.run(sampled.forward, tape, h, *tokens, logits)
        else:
            logits = self.head.forward(tape, h)
        if self.count_layers:
            tape.run(self.count_layers.add_to_logits, tape, normed, rows, logits)
        return logits

    def output_backward(self, tape: Tape, d_logits: Matrix, d_scratch: _BackwardScratch) -> Matrix:
        d_normed = d_scratch.d_input
        if sampled := self._sampled(tape):
            tape.run(sampled.backward, tape, d_logits, d_normed)
        else:
            self.head.backward(tape, d_logits, out=d_normed)
        if self.projection:
            d_dropped = self.projection.backward(tape, d_normed)
            d_normed = self.output_dropout.apply(tape, d_dropped, "backward", out=d_normed)
        if self.count_layers:
            tape.run(self.count_layers.logits_backward, tape, d_logits, d_normed)
        d_x = tape.zeros("d_stream", *d_normed.shape)
        self.norm.backward(tape, d_normed, d_x)
        return d_x

    def _sampled(self, tape: Tape) -> "SampledOutput | None":
        assert self.sampled_head or not tape.sample, "call prepare_sampling first"
        return self.sampled_head if tape.sample else None

    def infer(self, tape: Tape, windows: Windows, last: int) -> Matrix:
        """The logits of `forward`, with less work.

        Without counts, the first block's Q, K and V depend on the token alone, and are looked up.
        Before the `last` positions, the last block computes only keys and values.
        """
        batch, length = windows.shape
        tokens = flat_tokens(windows)
        x = self.embed(tape, tokens)
        rows = final_rows(batch, length, length)
        for block in self.blocks:
            attention = block.attention
            if block is self.blocks[-1] and last < length:
                kv = self._keys_and_values(attention, tape, x, length)
                rows = final_rows(batch, length, last)
                x = tape.rows_at("final_rows", x, rows)
                q = attention.project(tape, x)
                self.rope.forward(q, length - last, length)
            else:
                if block is self.blocks[0] and not self.counts:
                    table = self._projected_vocabulary(attention, tape)
                    q = tape.rows_at("looked_up", table, tokens)
                else:
                    q = attention.project(tape, x)
                self.rope.forward(q, 0, length)
                kv = q
            scratch = _Scratch.of(tape, self.options, len(x), length)
            attention.attend_into(tape, x, q, kv, rows, length, scratch)
            block.mlp.forward(tape, x, scratch)
        return self.output(tape, x, rows)

    @property
    def prefix_tree_positions(self) -> int:
        # The cache of words is updated along a window, and cannot follow a branch.
        if type(self) is not Transformer or (self.options.reads_words and self.options.recent):
            return 0
        return int(np.clip(_TREE_LOGITS // self.vocab_size, *_TREE_POSITIONS))

    def sentence_nll(self, windows: Windows, lengths: Longs, symbols: int) -> Doubles:
        """The rows form a prefix tree, and only its nodes go through the layers."""
        if not self.prefix_tree_positions:
            return super().sentence_nll(windows, lengths, symbols)
        from agpt_core.kernels import prefix_tree  # here, so that training never compiles it

        length = windows.shape[1] - 1
        self.check_windows(windows, length, length)
        positions = prefix_tree.find_nodes(windows, lengths)
        depths = positions % (length + 1)
        text = self.read_apart(windows)
        assert text is not None
        tape = self.tape(Batch(text, positions, 1, histories=depths))
        tokens = flat_tokens(windows.take(positions))
        x = self.embed(tape, tokens)  # [nodes, width]
        rows = np.arange(len(x), dtype=np.int32)
        scratch = _Scratch(
            tape.buffer("scratch.attention", prefix_tree.tree_scratch_size(length, x.shape[1])),
            tape.buffer("scratch.branch", *x.shape),
        )
        for block in self.blocks:
            attention = block.attention
            if block is self.blocks[0] and not self.counts:
                qkv = self._projected_vocabulary(attention, tape), tokens
            else:
                qkv = attention.project(tape, x), rows
            mixed = scratch.branch
            rope = self.rope.cos, self.rope.sin
            prefix_tree.attend_to_ancestors(*qkv, depths, *rope, mixed, scratch.attention)
            attention.out.add_to(tape, mixed, x)
            block.mlp.forward(tape, x, scratch)
        logits = self.output(tape, x, rows)
        return prefix_tree.sum_losses(logits, min(symbols, self.vocab_size), windows, lengths)

    def _projected_vocabulary(self, attention: Attention, tape: Tape) -> Matrix:
        def project() -> Matrix:
            return attention.project(tape, tape.weights[self.embedding.name])

        return self.parameters.derived("projected vocabulary", project)

    def _keys_and_values(self, attention: Attention, tape: Tape, x: Matrix, length: int) -> Matrix:
        width = x.shape[1]

        def without_queries(name: str) -> Matrix:
            return self.parameters.derived(name, lambda: tape.weights[name][:, width:])

        normed = attention.norm.forward(tape, x)
        weight = without_queries(attention.qkv.weight)
        kv = tape.buffer("keys_and_values", len(x), 2 * width)
        if attention.qkv.bias:
            product(normed, weight, kv, BIAS, without_queries(attention.qkv.bias))
        else:
            product(normed, weight, kv, 0, normed)
        self.rope.forward(kv, 0, length, parts=1)
        return kv

    def decoder(self) -> Decoder:
        return _KVCacheDecoder(self)


class _KVCacheDecoder(Decoder):
    """Caches keys and values. A full context restarts from its later half, as scoring does."""

    model: Transformer

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        self.length = 0
        """How many positions the cache holds."""
        shape = len(model.blocks), model.context, 3 * model.options.d_model
        self._cache = np.zeros(shape, np.float32)
        # The n-gram cache's index grows with the text, so a token costs the same at any reach.
        self._text = model.counts.generated_text(model.context) if model.counts else None

    def append(self, tokens: Tokens) -> None:
        super().append(tokens)
        if self._text:
            self._text.extend(tokens)

    def final_batch(self, length: int) -> Batch:
        return self._text.final_batch(length) if self._text else super().final_batch(length)

    def feed(self, tokens: Tokens) -> Floats:
        context = self.model.context
        self.append(tokens)
        start = self.length
        self.length += len(tokens)
        if self.length > context:
            start = 0
            self.length = min(context, context // 2 + len(tokens))
        return self._forward(start, self.length)

    def _forward(self, start: int, stop: int) -> Floats:
        """Run the window's positions from `start` to `stop`, which are the text's last."""
        model = self.model
        count = stop - start
        tape = model.tape(self.final_batch(count))
        scratch = _Scratch.of(tape, model.options, count, model.context)
        positions = np.arange(start, stop, dtype=np.int32)
        x = model.embed(tape, self.tokens[-count:].astype(np.int32))
        for block, kv in zip(model.blocks, self._cache, strict=True):
            q = block.attention.project(tape, x)
            model.rope.forward(q, start, stop)
            kv[start:stop] = q
            block.attention.attend_into(tape, x, q, kv, positions, model.context, scratch)
            block.mlp.forward(tape, x, scratch)
        return model.output(tape, x[-1:], final_rows(1, count, 1))[0]
