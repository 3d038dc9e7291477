"""Named components whose settings load without their code."""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from agpt_core.base.errors import InputError, suggest
from agpt_core.base.options import Options


@dataclass(frozen=True, kw_only=True)
class Component:
    name: str
    summary: str
    options: type[Options]
    code: str | Callable[..., Any]
    """The code itself, or a lazy `"package.module:name"` path to it."""

    def load(self) -> Any:
        """Import the code, which compiles its kernels."""
        return pkgutil.resolve_name(self.code) if isinstance(self.code, str) else self.code


C = TypeVar("C", bound=Component)


class Registry(Generic[C]):
    def __init__(self, key: str) -> None:
        self.key = key
        self.components: dict[str, C] = {}

    def register(self, component: C) -> C:
        if component.name in self.components:
            raise InputError(f"{self.key} {component.name!r} exists already.", "Pick another name.")
        self.components[component.name] = component
        return component

    def __getitem__(self, name: str) -> C:
        if name not in self.components:
            raise InputError(f"Unknown {self.key} {name!r}.", suggest(name, self.components))
        return self.components[name]

    def __contains__(self, name: object) -> bool:
        return name in self.components

    def __iter__(self) -> Iterator[C]:
        return iter(self.components.values())
