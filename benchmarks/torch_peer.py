"""A plain PyTorch training loop, over the torch engine's own transformer."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from agpt_core.models.pytorch.transformer import Block, Rope, TorchTransformer
from agpt_core.models.transformer import Transformer
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Batches


def twin_of(model: Transformer, device: str = "cpu") -> TorchTransformer:
    """It starts from the weights of `model`, so the two can be checked against each other."""
    twin = TorchTransformer(model.options, model.vocab_size, device)
    twin.load(model.tensors())
    return twin


class _Relu(torch.autograd.Function):
    """Inductor would store a mask of booleans, which takes as long as all the products."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = x.relu()
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, d_y: Tensor) -> Tensor:
        return d_y * context.saved_tensors[0].sign()


_COMPILED_ACTIVATIONS = {
    "relu": lambda x: _Relu.apply(x),
    "relu2": lambda x: _Relu.apply(x).square(),
}


def _attend(block: Block, halves: bool, x: Tensor, rope: Rope) -> Tensor:
    qkv = block.qkv(x).unflatten(-1, (3, block.heads, -1)).float()
    with torch.autocast("cpu", enabled=False):
        if halves:
            cos, sin = (part.contiguous() for part in rope.rotations[:, 0].unbind(-1))
            q, k, v = qkv.unbind(2)
            q, k = (
                torch.cat((a * cos - b * sin, a * sin + b * cos), -1)
                for a, b in (q.chunk(2, -1), k.chunk(2, -1))
            )
        else:
            q, k, v = rope(qkv).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


def tune_for_cpu(model: TorchTransformer, *, compiled: bool) -> None:
    """The same function, in the form that is quickest on a CPU.

    Fused attention stays in float32, since its backward pass is seven times slower in bfloat16.
    For the compiler, RoPE's pairs move to the two halves of each head, so that it can vectorize.
    """
    for block in model.module.blocks:
        block.attend = partial(_attend, block, compiled)
        if not compiled:
            continue
        block.activation = _COMPILED_ACTIVATIONS.get(model.options.mlp, block.activation)
        for parameter in block.qkv.parameters():
            q_and_k = parameter.detach()[: len(parameter) * 2 // 3]
            pairs = q_and_k.unflatten(0, (2 * block.heads, -1, 2))
            q_and_k.copy_(pairs.transpose(1, 2).flatten(0, 2))


def optimizers_for(model: TorchTransformer, options: TrainOptions) -> list[torch.optim.Optimizer]:
    """PyTorch's own, fused where it offers that."""
    groups = model.param_groups()
    decay = 0.0 if options.optimizer == "adam" else options.weight_decay
    decaying = groups["table"]
    optimizers: list[torch.optim.Optimizer] = []
    if options.optimizer == "muon":
        scaled = {"weight_decay": decay, "adjust_lr_fn": "match_rms_adamw"}
        optimizers.append(torch.optim.Muon(groups["hidden"], options.lr, **scaled))
    else:
        decaying = decaying + groups["hidden"]
    adam_groups = [
        {"params": decaying, "weight_decay": decay},
        {"params": groups["vector"], "weight_decay": 0.0},
    ]
    betas = options.beta1, options.beta2
    return [*optimizers, torch.optim.AdamW(adam_groups, options.lr, betas, fused=True)]


def stepper(
    model: TorchTransformer,
    batches: Batches,
    options: TrainOptions,
    threads: int = 1,
    *,
    compiled: bool = False,
    autocast: bool = False,
) -> Callable[[], float]:
    """Each call takes a step at a constant rate, and reads its loss. A GPU always autocasts."""
    device = model.device
    if device.type == "cpu":
        tune_for_cpu(model, compiled=compiled)
    optimizers = optimizers_for(model, options)
    parameters = list(model.module.parameters())
    numbers = itertools.count()
    model.set_dropout(options.dropout)

    def mean_loss(windows: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast or device.type == "cuda"):
            logits = model.module(windows[:, :-1])
            return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    loss_of = torch.compile(mean_loss, dynamic=False) if compiled else mean_loss

    def step() -> float:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        windows = batches[next(numbers)].windows()
        loss = loss_of(torch.from_numpy(windows.astype("int64")).to(device))
        loss.backward()
        if options.clip:
            torch.nn.utils.clip_grad_norm_(parameters, options.clip)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return step
