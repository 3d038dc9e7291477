"""Validated options, and the registries that pair a named component with its options and code."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from agpt_core.base.errors import InputError, suggest


class Options(BaseModel):
    """Settings whose field descriptions also feed the TUI's form and the reference page."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def unused(self) -> set[str]:
        """The fields that have no effect given the others. They are left out of a run's config."""
        return set()


_PRESET_TYPES = (bool, int, float, str, list, tuple, type(None))
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def is_a_key(argument: inspect.Parameter) -> bool:
    """An argument whose default no preset could hold, such as a class, keeps that default."""
    is_plain = argument.default is argument.empty or isinstance(argument.default, _PRESET_TYPES)
    return argument.kind in _NAMED and is_plain


def argument_field(owner: str, argument: inspect.Parameter) -> tuple[Any, Any]:
    """An argument of a user's class or function, as a field for pydantic's `create_model`."""
    description = f"An argument of {owner}."
    hint = argument.annotation
    if argument.default is argument.empty:
        return Any if hint is argument.empty else hint, Field(description=description)
    if argument.default is None:
        hint = Any if hint is argument.empty else hint | None
    elif hint is argument.empty:
        hint = type(argument.default)
    return hint, Field(argument.default, description=description)


@dataclass(frozen=True, kw_only=True)
class Component:
    """One choice for a preset key, such as a synthesis method or a model kind."""

    name: str
    summary: str
    options: type[Options] = Options
    code: str | Callable[..., Any]
    """The code itself, or a lazy `"package.module:name"` path to it."""

    @property
    def code_path(self) -> str:
        """The lazy path, or else the module that holds the code."""
        return self.code if isinstance(self.code, str) else self.code.__module__

    def load(self) -> Any:
        """Import the code, which compiles its kernels."""
        return pkgutil.resolve_name(self.code) if isinstance(self.code, str) else self.code


C = TypeVar("C", bound=Component)


class Registry(Generic[C]):
    """The components that a preset key can name. `reserved` names are valid but have none."""

    def __init__(self, key: str, reserved: tuple[str, ...] = ()) -> None:
        self.key = key
        self.reserved = reserved
        self.components: dict[str, C] = {}

    @property
    def names(self) -> list[str]:
        return [*self.reserved, *self.components]

    def register(self, component: C) -> C:
        if component.name in self.names:
            raise InputError(f"{self.key} {component.name!r} exists already.", "Pick another name.")
        self.components[component.name] = component
        return component

    def __getitem__(self, name: str) -> C:
        if name not in self.components:
            raise InputError(f"Unknown {self.key} {name!r}.", suggest(name, self.names))
        return self.components[name]

    def __contains__(self, name: object) -> bool:
        return name in self.components

    def __iter__(self) -> Iterator[C]:
        return iter(self.components.values())
