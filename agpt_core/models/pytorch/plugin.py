"""A user's `nn.Module` as a model kind.

`module_kind` turns its constructor's arguments into keys of `[model]`, and `ModuleModel` runs it.
`_ModuleCheck` tests it first: a module that is not causal scores a perplexity near 1, and nothing
later would say why.
"""

import contextlib
import functools
import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, create_model
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from agpt_core.base.errors import AgptError, InputError, RunError, explained, user_line
from agpt_core.base.options import argument_field, is_a_key
from agpt_core.models.kinds import ModelKind, ModelOptions
from agpt_core.models.pytorch.devices import disable_tf32
from agpt_core.models.pytorch.model import ParamGroup, TorchModel, split_output
from agpt_core.models.pytorch.pretrained import loads_values

_RESERVED = {"kind", "init"}


_WINDOWS = 3
_TOLERANCE = 1e-4  # of the logits' std, which allows for sums in another order
_NOISE_STD = 0.05
_CONFIRMATIONS = 10
_Part = tuple[slice, slice]


def module_kind(name: str, module_class: type[nn.Module]) -> ModelKind:
    """The kind that `torch_model` registers."""
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise InputError(f"The model {name!r} is not a class of nn.Module.", "Make it one.")
    summary = inspect.cleandoc(module_class.__doc__ or "A PyTorch module.").partition("\n")[0]
    return ModelKind(
        name=name,
        summary=summary,
        options=_options_class(module_class),
        code=ModuleModel,
        engine="torch",
        # The module's own code initializes its weights, and says where any dropout goes.
        unused_train_keys=("dropout", "initialization"),
    )


class ModuleOptions(ModelOptions):
    """The base of the options that are generated from a module's constructor."""

    module_class: ClassVar[type[nn.Module]]
    takes_seq_len: ClassVar[bool]

    def make_module(self, vocab_size: int) -> nn.Module:
        keys = self.model_dump(exclude=set() if self.takes_seq_len else {"seq_len"})
        return self.module_class(vocab_size=vocab_size, **keys)

    def fixed(self) -> dict[str, object]:
        return self.model_dump() if self.takes_seq_len else super().fixed()

    def weight_count(self, vocab_size: int) -> int:
        return sum(shape.numel() for shape in self._shapes(vocab_size))

    def working_bytes(self, vocab_size: int, rows: int, tokens: int) -> int:
        """A position's activations are about as wide as the matrices."""
        widths = sum(shape[0] + shape[1] for shape in self._shapes(vocab_size) if len(shape) > 1)
        return 4 * rows * (widths + vocab_size)

    def _shapes(self, vocab_size: int) -> list[torch.Size]:
        return _parameter_shapes(type(self), self.model_dump_json(), vocab_size)


class _SkipNormalInit(TorchFunctionMode):
    """On the meta device `normal_` fills nothing, but takes a second to import the compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.normal_, Tensor.normal_):
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        return func(*args, **kwargs or {})


@functools.lru_cache(maxsize=256)
def _parameter_shapes(options: type[ModuleOptions], keys: str, vocab_size: int) -> list[torch.Size]:
    """Found on the meta device. A module that fails there reports its error when it is run."""
    with contextlib.suppress(Exception), torch.device("meta"), _SkipNormalInit():
        module = options.model_validate_json(keys).make_module(vocab_size)
        return [parameter.shape for parameter in module.parameters()]
    return []


def _options_class(module_class: type[nn.Module]) -> type[ModuleOptions]:
    name = module_class.__name__
    arguments = dict(inspect.signature(module_class.__init__, eval_str=True).parameters)
    del arguments[next(iter(arguments))]  # self
    if arguments.pop("vocab_size", None) is None:
        raise InputError(f"{name} takes no vocab_size.", "Add that argument to its __init__.")
    fields: dict[str, Any] = {}
    for key, argument in arguments.items():
        if key == "seq_len":
            fields |= _seq_len_field(argument)
        elif is_a_key(argument):
            _check_name(name, key)
            fields[key] = argument_field(name, argument)
    options = create_model(f"{name}Options", __base__=ModuleOptions, **fields)
    options.module_class = module_class
    options.takes_seq_len = "seq_len" in arguments
    return options


def _check_name(module: str, key: str) -> None:
    if key in _RESERVED or key.startswith("_") or key in {*dir(ModuleOptions), "module_class"}:
        raise InputError(f"{module}'s argument {key} cannot be a key of [model].", "Rename it.")


def _seq_len_field(argument: inspect.Parameter) -> dict[str, Any]:
    """The standard `seq_len` key and its limits, with the module's default if it has one."""
    if not isinstance(argument.default, int):
        return {}
    standard = ModelOptions.model_fields["seq_len"]
    field = Field(argument.default, description=standard.description)
    return {"seq_len": (standard.rebuild_annotation(), field)}


class ModuleModel(TorchModel):
    """A user's module, checked when it is made."""

    def __init__(self, options: ModuleOptions, vocab_size: int, device: str = "cpu") -> None:
        super().__init__(options, vocab_size, device)
        self.options = options
        self._label = f"The module {options.module_class.__name__}"
        self._checked = False
        self.initialize(0, "")
        with self.explaining_errors():
            _ModuleCheck(self, self._label).run()
        self._checked = True

    def seed(self, seed: int, *, host_only: bool = False) -> None:
        super().seed(seed, host_only=host_only)
        random.seed(seed)
        np.random.seed(seed % 2**32)

    def initialize(self, seed: int, scheme: str) -> None:
        self.seed(seed)
        with self.explaining_errors():
            self.module = self.options.make_module(self.vocab_size).to(self.device)
        # A mask of −inf is rebuilt with the module, since a checkpoint must be finite.
        buffers = self.module.named_buffers(remove_duplicate=False)
        self._masks = {name for name, buffer in buffers if not buffer.isfinite().all()}

    def is_pretrained(self) -> bool:
        def build_and_run(seed: int) -> None:
            self.seed(seed)
            module = self.options.make_module(self.vocab_size).to(self.device).eval()
            tokens = torch.zeros((1, min(2, self.context)), dtype=torch.long, device=self.device)
            module(tokens)
            # A teacher is read only in training, which may need longer windows, or gradients.
            with contextlib.suppress(Exception):
                module.train()(tokens)

        with self.explaining_errors():
            return loads_values(build_and_run)

    def weights(self) -> dict[str, Tensor]:
        stored = {}
        for name, tensor in self.module.state_dict().items():
            if isinstance(tensor, Tensor) and name not in self._masks:
                real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                stored[name] = torch.atleast_1d(real)
        return stored

    def param_groups(self) -> dict[ParamGroup, list[nn.Parameter]]:
        layers = list(self.module.modules())
        tables = [layer.weight for layer in layers if isinstance(layer, nn.Embedding)]
        linear = [layer.weight for layer in layers if isinstance(layer, nn.Linear)]
        tables += [weight for weight in linear if len(weight) == self.vocab_size][-1:]
        groups: dict[ParamGroup, list[nn.Parameter]] = {"hidden": [], "table": [], "vector": []}
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                groups[_param_group(parameter, tables)].append(parameter)
        return groups

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """An error names the module's own file and line."""
        try:
            with super().explaining_errors():
                yield
        except AgptError:
            raise
        except Exception as error:  # the module may raise anything
            failure = RunError if self._checked else InputError
            place = user_line(error, self.options.module_class.__module__)
            said = explained(error, place or f"{self._label} failed")
            raise failure(said.message, said.hint) from error


def _param_group(parameter: nn.Parameter, tables: list[Tensor]) -> ParamGroup:
    if parameter.squeeze().ndim < 2:
        return "vector"
    if parameter.ndim > 2 or any(parameter is table for table in tables):
        return "table"
    return "hidden"


class _ModuleCheck:
    """Tests causality and determinism. Afterwards the weights must be initialized or loaded."""

    def __init__(self, model: TorchModel, label: str) -> None:
        self.model = model
        self.label = label
        self.vocab_size = model.vocab_size
        self.context = model.context
        self.device = model.device
        self.rng = torch.Generator().manual_seed(0)
        shape = _WINDOWS, self.context
        self.tokens = torch.randint(self.vocab_size, shape, generator=self.rng).to(self.device)

    @property
    def module(self) -> nn.Module:
        return self.model.module

    @torch.no_grad()
    def run(self) -> None:
        self._check_parameters()
        self._perturb_weights()
        for training in (False, True):
            self.module.train(training)
            self._logits(self.tokens[:, : max(1, self.context // 2)])
            logits = self._logits(self.tokens)
            self._check_finite(logits)
            if self._is_deterministic(logits):
                self._check_windows_independent(logits, training)
                self._check_causal(logits, training)
        self.module.eval()
        self._logits(self.tokens[:1, :1])  # as generation starts
        self._check_state_dict()

    def _check_parameters(self) -> None:
        trained = {n: p for n, p in self.module.named_parameters() if p.requires_grad}
        if not trained:
            raise InputError(
                f"{self.label} has no parameters to train.",
                "Keep a list of layers in an nn.ModuleList.",
            )
        for name, parameter in trained.items():
            if parameter.dtype != torch.float32:
                raise InputError(
                    f"{self.label} holds {name} as {parameter.dtype}.",
                    "Keep parameters in float32. For bfloat16, set train.precision = mixed.",
                )

    def _perturb_weights(self) -> None:
        """A zero-initialized layer would hide a leak through it."""
        for parameter in self.module.parameters():
            if parameter.requires_grad:
                noise = _NOISE_STD * torch.randn(parameter.shape, generator=self.rng)
                parameter.add_(noise.to(self.device))

    def _logits(self, tokens: Tensor) -> Tensor:
        disable_tf32()
        self.model.seed(0)  # the same dropout each time
        logits, _ = split_output(self.module(tokens.clone()))
        wanted = [*tokens.shape, self.vocab_size]
        if isinstance(logits, Tensor) and list(logits.shape) == wanted:
            return logits.float()
        found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise InputError(
            f"{self.label} returns {found} for tokens of shape {list(tokens.shape)}.",
            f"Return one tensor of logits, [batch, length, vocab_size]: here {wanted}. "
            'With extra losses, return logits, {"name": loss}.',
        )

    def _leaks(self, logits: Tensor, changed: _Part, watched: _Part) -> bool:
        """Whether replacing the tokens in `changed` moves the logits in `watched`.

        It must do so every time, and the first tokens never, since a module with a random generator
        of its own, as for LayerDrop, gives other logits now and then whatever it reads.
        """
        tokens = self.tokens.clone()
        steps = torch.randint(1, max(2, self.vocab_size), tokens[changed].shape, generator=self.rng)
        tokens[changed] = (tokens[changed] + steps.to(self.device)) % self.vocab_size
        return all(
            _differ(logits[watched], self._logits(tokens)[watched])
            and self._is_deterministic(logits)
            for _ in range(_CONFIRMATIONS)
        )

    def _check_finite(self, logits: Tensor) -> None:
        if not logits.isfinite().all():
            raise InputError(
                f"{self.label} returns logits that are not finite.",
                "Look for a mask that hides a whole row, or a division by 0.",
            )

    def _is_deterministic(self, logits: Tensor) -> bool:
        """Evaluation must be. Training need not be, as with a schedule inside the module."""
        is_same = not _differ(logits, self._logits(self.tokens))
        if not is_same and not self.module.training:
            raise InputError(
                f"{self.label} gives other logits when it reads the same tokens again.",
                "Keep no state from call to call: windows come in any order.",
            )
        return is_same

    def _check_windows_independent(self, logits: Tensor, training: bool) -> None:
        if self._leaks(logits, np.s_[::2, :], np.s_[1:2, :]):
            raise InputError(
                f"{self.label} lets one window of a batch see another{_mode(training)}.",
                "Give recurrent and attention layers batch_first=True, and use no BatchNorm.",
            )

    def _check_causal(self, logits: Tensor, training: bool) -> None:
        # Neighbouring cuts catch a leak within blocks of any size.
        middle = self.context // 2
        cuts = {1, 2, 3, middle, middle + 1, self.context - 1}
        for cut in sorted(cut for cut in cuts if 0 < cut < self.context):
            if self._leaks(logits, np.s_[:, cut:], np.s_[:, :cut]):
                raise InputError(
                    f"{self.label} sees the future{_mode(training)}: the tokens from position "
                    f"{cut} on change its logits before that position.",
                    "Mask attention (is_causal=True), pad convolutions on the left only, and use "
                    "no bidirectional layer.",
                )

    def _check_state_dict(self) -> None:
        """The `state_dict` must restore the module, or a checkpoint would silently differ."""
        logits = self._logits(self.tokens)
        tensors = self.model.tensors()
        self.model.initialize(1, "")
        self.model.load(tensors)
        self.module.eval()
        if _differ(logits, self._logits(self.tokens)):
            raise InputError(
                f"{self.label} depends on values that its state_dict lacks, so no checkpoint "
                "could hold it.",
                "Keep random tensors with register_buffer, and layers in an nn.ModuleList.",
            )


def _differ(a: Tensor, b: Tensor) -> bool:
    return bool((a - b).abs().max() > _TOLERANCE * a.std(correction=0).clamp(min=1e-3))


def _mode(training: bool) -> str:
    return " in training" if training else ""
