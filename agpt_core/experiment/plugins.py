"""Python files that register a synthesis method or a model."""

import hashlib
import sys
import traceback
import types
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.experiment.config import RunConfig, WalkedText
from agpt_core.models.kinds import MODELS, torch_is_missing
from agpt_core.synthesis.methods import METHODS

_BUILT_IN_METHODS = METHODS.names
_BUILT_IN_MODELS = MODELS.names


def uses_plugins(config: RunConfig) -> bool:
    if isinstance(config.text, WalkedText) and config.text.method.name not in _BUILT_IN_METHODS:
        return True
    return config.kind.name not in _BUILT_IN_MODELS


def load_plugin(path: str) -> None:
    """Run the file, once in a process."""
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the plugin {path}: {error.strerror}.", "Check the path."
        ) from None
    name = f"agpt_plugin_{hashlib.sha256(source).hexdigest()[:16]}"
    if name in sys.modules:
        return
    # Not an import, whose bytecode cache can miss an edit made within the same second.
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    try:
        exec(compile(source, path, "exec"), module.__dict__)
    except Exception as error:  # a plugin may raise anything
        del sys.modules[name]
        raise _failure(path, error) from error


def _failure(path: str, error: Exception) -> InputError:
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return torch_is_missing(f"The plugin {path}")
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    where = f" at line {lines[-1]}" if lines else ""
    failed = f"The plugin {path} failed{where}."
    if isinstance(error, InputError):
        return InputError(f"{failed} {error.message}", error.hint)
    return InputError(f"{failed} {type(error).__name__}: {error}", "Mend it.")
