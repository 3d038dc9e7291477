"""Python files that register a model, a synthesis method, an optimizer, a schedule or a score."""

import hashlib
import sys
import traceback
import types
from collections.abc import Iterable
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.evaluation.evaluators import Evaluator, evaluators_in
from agpt_core.experiment.config import REGISTRIES
from agpt_core.experiment.settings import Settings
from agpt_core.models.kinds import torch_is_missing

_BUILT_IN = {key: registry.names for key, registry in REGISTRIES.items()}


def plugin_keys(settings: Settings) -> list[str]:
    """The keys whose values name something that only a plugin can bring."""
    return [key for key, names in _BUILT_IN.items() if settings.get(key, names[0]) not in names]


def plugin_evaluators(paths: Iterable[str]) -> list[Evaluator]:
    """Those that the files define. Unlike a model, an evaluator needs no key to pick it."""
    modules = dict.fromkeys(map(load_plugin, paths))
    return [found for module in modules for found in evaluators_in(module)]


def load_plugin(path: str) -> types.ModuleType:
    """Run the file, once in a process."""
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the plugin {path}: {error.strerror}.", "Check the path."
        ) from None
    name = f"agpt_plugin_{hashlib.sha256(source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    # Not an import, whose bytecode cache can miss an edit made within the same second.
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    try:
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:  # a plugin may raise anything
        del sys.modules[name]
        raise _failure(path, error) from error
    return module


def _failure(path: str, error: Exception) -> InputError:
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return torch_is_missing(f"The plugin {path}")
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    where = f" at line {lines[-1]}" if lines else ""
    failed = f"The plugin {path} failed{where}."
    if isinstance(error, InputError):
        return InputError(f"{failed} {error.message}", error.hint)
    return InputError(f"{failed} {type(error).__name__}: {error}", "Fix the error above.")
