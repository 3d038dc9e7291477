"""What a plugin file imports to bring a PyTorch module, an optimizer or a schedule."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import create_model

from agpt_core.base.errors import InputError
from agpt_core.base.options import Component, Options, argument_field, is_a_key
from agpt_core.models.kinds import MODELS
from agpt_core.training.options import (
    OPTIMIZER_KEYS,
    OPTIMIZERS,
    SCHEDULES,
    OptimizerKind,
    TrainOptions,
    standard_field,
)

Module = TypeVar("Module", bound=type)
Function = TypeVar("Function", bound=Callable[..., Any])


def torch_model(name: str) -> Callable[[Module], Module]:
    """Register a subclass of `nn.Module` as a model.

    It is made as `Class(vocab_size=…, **keys)`, and each of its other arguments becomes a key of
    `[model]`. Its `forward` takes [batch, length] tokens to [batch, length, vocab_size] logits.
    It may return `logits, {"name": loss}`, whose extra losses are trained on and never scored.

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
    _check_name(name, "torch_model")

    def register(module_class: Module) -> Module:
        from agpt_core.models.pytorch.plugin import module_kind

        MODELS.register(module_kind(name, module_class))
        return module_class

    return register


def optimizer(name: str) -> Callable[[Function], Function]:
    """Register a function that makes a `torch.optim.Optimizer`. Its runs use the torch engine.

    It is called as `function(parameters, lr, **keys)`, and each further argument becomes a key of
    `[train]`. The engine clips the gradients, and scales each group's `lr` by the schedule.

    Args:
        name: Its value of `train.optimizer`.

    Example:
        >>> @optimizer("sgd")
        ... def sgd(parameters, lr, momentum: float = 0.9):
        ...     return torch.optim.SGD(parameters, lr, momentum=momentum)
        >>> OPTIMIZERS["sgd"].options().momentum
        0.9
    """
    _check_name(name, "optimizer")

    def register(function: Function) -> Function:
        kind = OptimizerKind(
            name=name,
            summary=_summary(function),
            options=_train_keys(function, ("parameters", "lr"), OPTIMIZER_KEYS),
            code="agpt_core.training.pytorch.user_optimizer:UserOptimizer",
            engine="torch",
            fixed={"_make": function},
        )
        OPTIMIZERS.register(kind)
        return function

    return register


def schedule(name: str) -> Callable[[Function], Function]:
    """Register a learning-rate schedule, for either engine.

    It is called as `function(progress, **keys)`, and returns a factor for `train.lr`. `progress`
    runs from 0 to 1 after the warm-up. Each further argument becomes a key of `[train]`.

    Args:
        name: Its value of `train.schedule`.

    Example:
        >>> @schedule("steps")
        ... def steps(progress, drop: float = 0.1):
        ...     return 1 if progress < 0.8 else drop
        >>> SCHEDULES["steps"].options().drop
        0.1
    """
    _check_name(name, "schedule")

    def register(function: Function) -> Function:
        options = _train_keys(function, ("progress",), ())
        SCHEDULES.register(
            Component(name=name, summary=_summary(function), options=options, code=function)
        )
        return function

    return register


def _check_name(name: object, decorator: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f'{decorator} takes a name, as in @{decorator}("mine")')


def _summary(function: Callable[..., Any]) -> str:
    return (inspect.getdoc(function) or "").partition("\n")[0]


def _train_keys(
    function: Callable[..., Any], leading: tuple[str, ...], standard: Collection[str]
) -> type[Options]:
    """Its arguments after the `leading` ones. Of the built-in keys it may take the `standard`."""
    name = function.__name__
    arguments = list(inspect.signature(function, eval_str=True).parameters.values())
    if len(arguments) < len(leading):
        raise InputError(f"{name} takes too few arguments.", f"Begin with {', '.join(leading)}.")
    taken = {*TrainOptions.model_fields, *dir(TrainOptions)}
    fields: dict[str, Any] = {}
    for argument in filter(is_a_key, arguments[len(leading) :]):
        key = argument.name
        if key in standard:
            default = None if argument.default is argument.empty else argument.default
            fields[key] = standard_field(key, default)
        elif key in taken or key.startswith("_"):
            raise InputError(f"{name}'s argument {key} cannot be a key of [train].", "Rename it.")
        else:
            fields[key] = argument_field(name, argument)
    return create_model(f"{name}Options", __base__=Options, **fields)
