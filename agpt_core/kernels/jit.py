"""How kernels are compiled and cached.

A kernel compiles when its module is imported, to the one signature that its annotations give.
So a run pays for compilation in one stage, and a wrong dtype is an error, not a second compile.
numba's own cache misses a change to a callee in another file; ours is keyed on the source of the
kernel's module and of everything in the package that it imports.
"""

import functools
import hashlib
import inspect
import os
import shutil
import time
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from filelock import FileLock, Timeout
from numba.core import event
from numba.core.errors import NumbaError

from agpt_core.base.arrays import Layout
from agpt_core.base.fingerprint import code_fingerprint, imports_of
from agpt_core.base.paths import kernel_dir

F = TypeVar("F", bound=Callable[..., Any])
Signature = tuple[Any, ...]

# Not fastmath=True, which would reorder sums and assume that no value is NaN or infinite.
_FLAGS = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
_INTERNAL = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_LOAD_SECONDS = 0.5
"""A process that holds a module's lock for longer is compiling, and not just loading."""
_UNUSED_SECONDS = 30 * 86_400

_may_compile = ContextVar("may_compile", default=True)


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the GIL and checks no bounds."""
    return _kernel(function, Path(function.__code__.co_filename))


def variant(original: F, module: str, **replacements: object) -> F:
    """Compile a kernel's source again, with some of the global names that it uses replaced.

    `module` is the file that defines the replacements, whose source then keys the cache.
    """
    source = inspect.unwrap(original)
    function = FunctionType(source.__code__, source.__globals__ | replacements)
    function.__qualname__ = f"{Path(module).stem}.{source.__name__}"
    function.__annotations__ = source.__annotations__
    return cast(F, _kernel(function, Path(module)))


def _kernel(function: F, module: Path) -> F:
    hints = typing.get_type_hints(function, include_extras=True)
    signature = tuple(_numba_type(hints[name]) for name in inspect.signature(function).parameters)
    try:
        dispatcher = _through_cache(function, signature, _cache_folder(module))
    except OSError:  # with a full or read-only disk, every process compiles for itself
        dispatcher = _compiled(function, signature, cache=False)
    return cast(F, dispatcher)


def _through_cache(function: Callable[..., Any], signature: Signature, folder: Path) -> Any:
    with _locked(folder), _cache_in(folder):
        try:
            return _compiled(function, signature, cache=True)
        except (NotCompiledError, NumbaError, OSError):
            raise
        except Exception:  # noqa: BLE001 (unpickling a damaged file may raise anything)
            for damaged in folder.glob(f"*/*.{function.__name__}-*"):
                damaged.unlink()
            return _compiled(function, signature, cache=True)


def _compiled(function: Callable[..., Any], signature: Signature, *, cache: bool) -> Any:
    dispatcher = numba.njit(cache=cache, no_cfunc_wrapper=True, **_FLAGS)(function)
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One process compiles, and the others wait to load what it made."""
    try:
        with FileLock(folder / "lock").acquire(timeout=-1 if _may_compile.get() else _LOAD_SECONDS):
            yield
    except Timeout:
        raise NotCompiledError from None


@contextmanager
def _cache_in(folder: Path) -> Iterator[None]:
    previous = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = previous


class NotCompiledError(Exception):
    """Inside `without_compiling`, a kernel is not in the cache yet."""


class _CompileGuard(event.Listener):
    def on_start(self, _: event.Event) -> None:
        raise NotCompiledError

    def on_end(self, _: event.Event) -> None:
        """Nothing starts, so nothing ends."""


@contextmanager
def without_compiling() -> Iterator[None]:
    """Inside this, a module whose kernels are not all in the cache fails to import."""
    token = _may_compile.set(False)
    try:
        with event.install_listener("numba:compile", _CompileGuard()):
            yield
    finally:
        _may_compile.reset(token)


def routine(function: F) -> F:
    """A function that only kernels call. LLVM inlines it, which is quicker than numba's way.

    It counts no references to its arrays, which would cost two atomic steps each, so it may
    neither allocate nor return one.
    """
    return cast(F, numba.njit(forceinline=True, _nrt=False, **_INTERNAL, **_FLAGS)(function))


def _numba_type(hint: Any) -> Any:
    if typing.get_origin(hint) is typing.Annotated:
        layout: Layout = hint.__metadata__[0]
        element = numba.from_dtype(np.dtype(layout.dtype))
        return numba.types.Array(
            element, layout.dimensions, layout.order, readonly=not layout.writable
        )
    return numba.from_dtype(np.dtype(hint))


@functools.cache
def _cache_folder(module: Path) -> Path:
    source = module.read_text(encoding="utf-8")
    code = source + code_fingerprint(*imports_of(source)) + numba.__version__
    key = hashlib.sha256(code.encode()).hexdigest()[:16]
    folder = kernel_dir() / f"{module.stem}-{key}"
    if not folder.exists():
        _remove_unused()
        folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)
    return folder


def _remove_unused() -> None:
    """Every edit and upgrade leaves kernels behind. Another install may still use recent ones."""
    for folder in kernel_dir().glob("*-" + "[0-9a-f]" * 16):
        with suppress(OSError):
            is_old = time.time() - folder.stat().st_mtime > _UNUSED_SECONDS
            if is_old and any(folder.glob("*/*.nbi")):
                shutil.rmtree(folder)
