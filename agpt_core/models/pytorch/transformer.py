"""The built-in transformer in PyTorch, with every switch and its counts.

Its initial weights and its checkpoint's layout are the numba model's, so a seed starts the same on
both engines, and each opens the other's files.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from agpt_core.kernels.rows import NORM_EPS
from agpt_core.models.base import Decoder
from agpt_core.models.counted import CountedModel
from agpt_core.models.kinds import TransformerOptions, words_need_numba
from agpt_core.models.pytorch.model import ParamGroup, TorchModel, load_arrays, to_arrays
from agpt_core.models.pytorch.pretrained import from_formula
from agpt_core.models.transformer import Transformer
from agpt_core.nn import layers
from agpt_core.nn.batch import Batch
from agpt_core.nn.parameters import Role

if TYPE_CHECKING:
    from agpt_core.models.pytorch.counts import CountLayers

_COUNTED_ROWS = 8192  # a row's followers take far more memory than its activations


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return functional.silu(gate) * value


def _relu2(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive * positive


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "relu2": _relu2,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "swiglu": _swiglu,
}
_PARAM_GROUPS: dict[Role, ParamGroup] = {
    "hidden": "hidden",
    "residual": "hidden",
    "embedding": "table",
    "output": "table",
    "gain": "vector",
    "bias": "vector",
}


def _norm(options: TransformerOptions) -> nn.Module:
    if options.norm == "rms":
        return nn.RMSNorm(options.d_model, NORM_EPS)
    return nn.LayerNorm(options.d_model, NORM_EPS, bias=options.bias)


class Rope(nn.Module):
    """RoPE (Su et al., 2021): rotates the pairs (2i, 2i + 1) of q and k, as complex numbers.

    v is rotated by 0, since splitting it off would take more passes than it saves.

    Args:
        context: The longest window.
        head_size: A head's width.

    Example:
        >>> Rope(8, 16)(torch.ones(1, 5, 3, 4, 16)).shape  # [batch, length, qkv, heads, head_size]
        torch.Size([1, 5, 3, 4, 16])
    """

    rotations: Tensor

    def __init__(self, context: int, head_size: int) -> None:
        super().__init__()
        tables = layers.Rope(context, head_size, 1)
        cos, sin = from_formula(tables.cos[:, ::2]), from_formula(-tables.sin[:, ::2])
        rotation = torch.stack((cos, sin), -1)
        identity = torch.stack((torch.ones_like(cos), torch.zeros_like(sin)), -1)
        rotations = torch.stack((rotation, rotation, identity), 1).unsqueeze(
            2
        )  # [context, 3, 1, pairs, 2]
        self.register_buffer("rotations", rotations, persistent=False)

    def forward(self, qkv: Tensor) -> Tensor:  # [batch, length, 3, heads, head size]
        if qkv.shape[-1] % 2:
            return self.forward(functional.pad(qkv, (0, 1)))[..., :-1]
        pairs = qkv.float().unflatten(-1, (-1, 2))
        rotated = _complex_product(pairs, self.rotations[: qkv.shape[1]].float())
        return rotated.flatten(-2).to(qkv.dtype)


def _complex_product(a: Tensor, b: Tensor) -> Tensor:
    """Each is [..., 2]. torch.compile fuses real arithmetic only."""
    if torch.compiler.is_compiling():
        signs = 2 * torch.arange(2, device=a.device) - 1
        return a * b[..., :1] + a.flip(-1) * b[..., 1:] * signs
    return torch.view_as_real(torch.view_as_complex(a) * torch.view_as_complex(b))


class Block(nn.Module):
    """One pre-norm block. Override `attend` to change its attention.

    Args:
        options: The transformer's sizes and switches.

    Example:
        >>> options = TransformerOptions(d_model=32)
        >>> Block(options)(torch.ones(1, 5, 32), Rope(8, options.head_size)).shape
        torch.Size([1, 5, 32])
    """

    def __init__(self, options: TransformerOptions) -> None:
        super().__init__()
        width = options.d_model
        self.heads = options.heads
        self.norm1 = _norm(options)
        self.qkv = nn.Linear(width, 3 * width, options.bias)
        self.out = nn.Linear(width, width, options.bias)
        self.norm2 = _norm(options)
        self.up = nn.Linear(width, options.up_width, options.bias)
        self.activation = _ACTIVATIONS[options.mlp]
        self.down = nn.Linear(options.hidden, width, options.bias)
        self.dropout = nn.Dropout(0.0)

    def forward(self, x: Tensor, rope: Rope) -> Tensor:  # [batch, length, width]
        x = x + self.dropout(self.out(self.attend(self.norm1(x), rope)))
        return x + self.dropout(self.down(self.activation(self.up(self.norm2(x)))))

    def attend(self, x: Tensor, rope: Rope) -> Tensor:
        """Causal self-attention over the normed input, before the output projection."""
        qkv = rope(self.qkv(x).unflatten(-1, (3, self.heads, -1)))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).flatten(2)


class TransformerModule(nn.Module):
    """The transformer as an `nn.Module`. A subclass may replace its `blocks`.

    Args:
        options: Its sizes and switches.
        vocab_size: The number of tokens.

    Example:
        >>> module = TransformerModule(TransformerOptions(d_model=32), vocab_size=65)
        >>> module(torch.tensor([[3, 1, 4]])).shape
        torch.Size([1, 3, 65])
    """

    def __init__(self, options: TransformerOptions, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, options.d_model)
        self.dropout = nn.Dropout(0.0)
        self.rope = Rope(options.seq_len, options.head_size)
        self.blocks = nn.ModuleList(Block(options) for _ in range(options.n_layers))
        self.norm = _norm(options)
        self.head = nn.Linear(options.d_model, vocab_size, options.bias)
        if options.tied:
            self.head.weight = self.embedding.weight
        self.counts: CountLayers | None = None

    def forward(self, tokens: Tensor, *features: Tensor) -> Tensor:
        """[batch, length] → [batch, length, vocabulary]

        A model that reads counts looks up its own `features`, unless it is given them.
        """
        x = self.embedding(tokens)
        if self.counts:
            features = features or self.counts.look_up(tokens)
            x = self.counts.add_to_input(x, *features)
        h = self.norm(self.through_blocks(self.dropout(x)))
        logits = self.head(h)
        return self.counts.add_to_logits(logits, h, *features) if self.counts else logits

    def through_blocks(self, x: Tensor) -> Tensor:  # [batch, length, width]
        for block in self.blocks:
            x = block(x, self.rope)
        return x

    def stored_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters, by their names in a checkpoint."""
        named = {}
        for path, parameter in self.named_parameters():
            name = path.replace("blocks.", "block").replace("embedding.weight", "embedding")
            named[name.replace(".weight", ".gain") if parameter.ndim == 1 else name] = parameter
        return named


def as_stored(name: str, tensor: Tensor) -> Tensor:
    """A view in a checkpoint's layout: [in, out] for a layer's weight, and [1, n] for a vector."""
    return tensor.T if name.endswith(".weight") else torch.atleast_2d(tensor)


class TorchTransformer(CountedModel, TorchModel):
    """`model.kind = "transformer"` on the torch engine."""

    module: TransformerModule

    def __init__(self, options: TransformerOptions, vocab_size: int, device: str = "cpu") -> None:
        super().__init__(options, vocab_size, device)
        self.options = options
        if options.reads_words:
            raise words_need_numba()
        self._numba_model = Transformer(options, vocab_size)
        self.counts = self._numba_model.counts
        self.module = TransformerModule(options, vocab_size)
        if self.counts:
            # Imported here, so that a plain model never compiles their kernels.
            from agpt_core.models.pytorch.counts import CountLayers

            self.module.counts = CountLayers(self.counts, options.d_model)
            self.rows_per_call = min(self.rows_per_call, _COUNTED_ROWS)
        with self.explaining_errors():
            self.module.to(self.device)

    def weights(self) -> dict[str, Tensor]:
        named = self.module.stored_parameters()
        return {name: as_stored(name, weight.detach()) for name, weight in named.items()}

    def param_groups(self) -> dict[ParamGroup, list[nn.Parameter]]:
        named = self.module.stored_parameters()
        groups: dict[ParamGroup, list[nn.Parameter]] = {"hidden": [], "table": [], "vector": []}
        for declared in self._numba_model.parameters.declared:
            groups[_PARAM_GROUPS[declared.role]].append(named[declared.name])
        return groups

    def rounded_weights(self) -> dict[str, nn.Parameter]:
        rounded: dict[str, nn.Parameter] = {}
        for path, layer in self.module.blocks.named_modules(prefix="blocks"):
            if isinstance(layer, nn.Linear):
                rounded |= dict(layer.named_parameters(path))
        return rounded

    def set_dropout(self, rate: float) -> None:
        for layer in self.module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = rate

    def extras(self, batch: Batch) -> list[NDArray[Any]]:
        return self.module.counts.arrays(batch) if self.module.counts else []

    def initialize(self, seed: int, scheme: str) -> None:
        self._numba_model.initialize(seed, scheme)
        load_arrays(self.weights(), self._numba_model.parameters.weights)

    def decoder(self) -> Decoder:
        """The one that a checkpoint of this model generates with, on a copy of the weights.

        One token at a time, PyTorch's dispatch would cost many times the arithmetic.
        """
        parameters = self._numba_model.parameters
        for name, weight in to_arrays(self.weights()).items():
            parameters.weights[name][:] = weight
        parameters.version += 1
        return self._numba_model.decoder()
