"""A plain PyTorch training loop, over the torch engine's own transformer."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from agpt_core.models.pytorch.transformer import TorchTransformer
from agpt_core.models.transformer import Transformer
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Batches


def twin_of(model: Transformer, device: str = "cpu") -> TorchTransformer:
    """It starts from the weights of `model`, so the two can be checked against each other."""
    twin = TorchTransformer(model.options, model.vocab_size, device)
    twin.load(model.tensors())
    return twin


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
