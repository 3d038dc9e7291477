"""The built-in transformer and Adam in JAX, as one compiled step that donates its buffers."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax
from jax import Array
from jax import numpy as jnp

from agpt_core.kernels.rows import NORM_EPS
from agpt_core.models.transformer import Transformer
from agpt_core.nn.layers import Rope
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Batches

Weights = dict[str, Array]
_QUERY_BLOCK = 128
"""A block of queries reads only the keys up to its end, which halves a long window's attention."""
_XLA_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "gelu": jax.nn.gelu,
    "swiglu": lambda x: jax.nn.silu(x[:, : x.shape[1] // 2]) * x[:, x.shape[1] // 2 :],
}


def _product(dtype: str) -> Callable[[Array, Array], Array]:
    """a @ b with float32 sums. Its operands are `dtype` in the backward pass too."""
    if dtype == "float32":
        return jnp.matmul
    times = partial(jnp.matmul, preferred_element_type=jnp.float32)

    def forward(a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
        operands = a.astype(dtype), b.astype(dtype)
        return times(*operands), operands

    def backward(operands: tuple[Array, Array], d_y: Array) -> tuple[Array, Array]:
        a, b = operands
        return times(d_y.astype(dtype), b.mT), times(a.mT, d_y.astype(dtype))

    product = jax.custom_vjp(lambda a, b: forward(a, b)[0])
    product.defvjp(forward, backward)
    return product


def _mean_loss(model: Transformer, dtype: str, weights: Weights, windows: Array) -> Array:
    options = model.options
    batch, length = len(windows), options.seq_len
    rope = Rope(length, options.head_size, 1)
    product = _product(dtype)

    def linear(name: str, x: Array) -> Array:
        weight = weights.get(f"{name}.weight", weights["embedding"].T)  # a tied head has none
        return product(x, weight) + weights.get(f"{name}.bias", 0)

    def norm(name: str, x: Array) -> Array:
        if options.norm == "layer":
            x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + NORM_EPS)
        return x * weights[f"{name}.gain"] + weights.get(f"{name}.bias", 0)

    def rotated(x: Array) -> Array:
        swapped = x.reshape(*x.shape[:-1], -1, 2)[..., ::-1].reshape(x.shape)
        return x * rope.cos + swapped * rope.sin

    def attention(qkv: Array) -> Array:
        by_head = qkv.reshape(batch, length, 3, options.heads, -1).transpose(2, 0, 3, 1, 4)
        q, k, v = jnp.unstack(by_head)  # each [batch, heads, length, head size]
        q, k = rotated(q) * options.head_size**-0.5, rotated(k)
        blocks = []
        for start in range(0, length, _QUERY_BLOCK):
            stop = min(start + _QUERY_BLOCK, length)
            scores = q[:, :, start:stop] @ k[:, :, :stop].mT
            causal = jnp.tri(stop - start, stop, start, dtype=bool)
            blocks.append(jax.nn.softmax(jnp.where(causal, scores, -1e30)) @ v[:, :, :stop])
        return jnp.concatenate(blocks, 2).transpose(0, 2, 1, 3).reshape(batch * length, -1)

    x = weights["embedding"][windows[:, :-1].ravel()]  # [batch × length, width]
    for block in (f"block{number}" for number in range(options.n_layers)):
        x = x + linear(f"{block}.out", attention(linear(f"{block}.qkv", norm(f"{block}.norm1", x))))
        hidden = _ACTIVATIONS[options.mlp](linear(f"{block}.up", norm(f"{block}.norm2", x)))
        x = x + linear(f"{block}.down", hidden)
    logits = linear("head", norm("norm", x))
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:].ravel()).mean()


def stepper(
    model: Transformer, batches: Batches, options: TrainOptions, dtype: str
) -> Callable[[], float]:
    """Each call takes a step of Adam from `model`'s weights on, with dense layers in `dtype`."""
    adam = optax.adam(options.lr, options.beta1, options.beta2)
    weights = {name: jnp.array(weight) for name, weight in model.parameters.weights.items()}
    state = weights, adam.init(weights)
    numbers = itertools.count()

    @partial(jax.jit, donate_argnums=0, compiler_options=_XLA_OPTIONS)
    def update(state: Any, windows: Array) -> tuple[Any, Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(partial(_mean_loss, model, dtype))(weights, windows)
        updates, moments = adam.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    def step() -> float:
        nonlocal state
        state, loss = update(state, batches[next(numbers)].windows().astype("int32"))
        return float(loss)

    return step
