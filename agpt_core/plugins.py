"""What a plugin file imports to bring a PyTorch module."""

from collections.abc import Callable
from typing import TypeVar

from agpt_core.models.kinds import MODELS

Module = TypeVar("Module", bound=type)


def torch_model(name: str) -> Callable[[Module], Module]:
    """Register a subclass of `nn.Module` as a model.

    It is made as `Class(vocab_size=…, **keys)`, and each of its other arguments becomes a key of
    `[model]`. Its `forward` takes [batch, length] tokens to [batch, length, vocab_size] logits.

    Args:
        name: Its value of `model.kind`.

    Example:
        >>> from torch import nn
        >>> @torch_model("bigram")
        ... class Bigram(nn.Sequential):
        ...     def __init__(self, vocab_size: int, rank: int = 16):
        ...         super().__init__(nn.Embedding(vocab_size, rank), nn.Linear(rank, vocab_size))
        >>> MODELS["bigram"].options().rank
        16
    """
    if not isinstance(name, str):
        raise TypeError('torch_model takes the model\'s name, as in @torch_model("gru")')

    def register(module_class: Module) -> Module:
        from agpt_core.models.pytorch.plugin import module_kind

        MODELS.register(module_kind(name, module_class))
        return module_class

    return register
