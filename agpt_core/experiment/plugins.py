"""Running plugins: files that register a model, a method, an optimizer, a schedule or a score.

Each version is imported into a package of its own, so several can be open at once. The registries
hold the components of one set of plugins at a time: those last given to `use_plugins`.
"""

import _imp
import builtins
import hashlib
import importlib
import importlib.metadata
import os
import shutil
import sys
import tempfile
import time
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from typing import Any

from agpt_core.base.errors import USER_PATHS, InputError, explained, user_line
from agpt_core.base.paths import kernel_dir
from agpt_core.evaluation.evaluators import Evaluator, evaluators_in
from agpt_core.experiment.config import REGISTRIES
from agpt_core.experiment.kept_code import Code, find_code, pinned
from agpt_core.experiment.plugin_files import imported_names
from agpt_core.experiment.plugin_guard import guard_plugins, refuse_if_local
from agpt_core.experiment.presets import absolute_plugin
from agpt_core.experiment.settings import Settings, pin, split_pin
from agpt_core.models.kinds import MODELS, torch_is_missing

_BUILT_IN = {key: registry.names for key, registry in REGISTRIES.items()}
_UNUSED_SECONDS = 30 * 86_400

Choice = tuple[str, str]
"""A registry's key, and a name in it."""

_versions: dict[str, "_Version"] = {}
_have_run: set[str] = set()
_in_use: dict[Choice, Any] = {}


def plugin_keys(settings: Settings) -> list[str]:
    """The keys whose values name something that only a plugin can bring."""
    return [key for key, names in _BUILT_IN.items() if settings.get(key, names[0]) not in names]


def use_plugins(plugins: Iterable[str]) -> tuple[str, ...]:
    """Make these the only plugins in the registries. Each version runs once in a process.

    Args:
        plugins: Each is `PATH` for today's files, or `PATH@sha256:VERSION` for a kept version.

    Returns:
        The plugins, each pinned to the version that ran.

    Example:
        use_plugins(run.config.pinned_plugins)
    """
    _unregister()
    opened = {plugin: _open(plugin) for plugin in plugins}
    owners: dict[Choice, str] = {}
    for plugin, version in opened.items():
        for (key, name), component in version.components.items():
            owner = version.owners[key, name]
            if (key, name) not in owners and name not in REGISTRIES[key]:
                _in_use[key, name] = REGISTRIES[key].register(component)
                owners[key, name] = owner
            elif owners.get((key, name)) != owner:  # two plugins may import one file
                taken = f"{split_pin(plugin)[0]}: {key} {name!r} exists already."
                raise InputError(taken, "Pick another name.")
    versions = [pin(plugin, version.code.version) for plugin, version in opened.items()]
    _have_run.update(versions, (plugin for plugin in opened if split_pin(plugin)[1]))
    return tuple(dict.fromkeys(versions))


def reuse_plugins(plugins: Sequence[str]) -> None:
    """Return to a config's plugins, after another plan or model. This runs no code."""
    if plugins and _have_run.issuperset(plugins):
        use_plugins(plugins)


def with_own_plugins(named: Sequence[str], own: Sequence[str]) -> list[str]:
    """The plugins for a run's model: its own, and those that the user names besides.

    A named file replaces the run's version of it, unless that has a model: weights mean nothing
    under other code.
    """
    named = [pinned(absolute_plugin(plugin, Path.cwd())) for plugin in named]
    by_path = {split_pin(plugin)[0]: plugin for plugin in (*own, *named)}
    by_path |= {split_pin(plugin)[0]: plugin for plugin in own if named and has_model(plugin)}
    return list(by_path.values())


def has_model(plugin: str) -> bool:
    return any(key == MODELS.key for key, _ in _open(plugin).components)


def plugin_evaluators(plugins: Iterable[str]) -> list[Evaluator]:
    """Those that the files define. Unlike a model, an evaluator needs no key to pick it."""
    modules = dict.fromkeys(_open(plugin).module for plugin in plugins)
    return [found for module in modules for found in evaluators_in(module)]


def installed_versions(plugins: Iterable[str]) -> dict[str, str]:
    """The versions of the installed packages that the plugins import."""
    versions = {}
    for code in map(find_code, plugins):
        for name in sorted(set().union(*map(imported_names, code.sources())) - set(code.modules)):
            try:
                versions[name] = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:  # as yaml is of PyYAML
                for package in importlib.metadata.packages_distributions().get(name, ()):
                    versions[package] = importlib.metadata.version(package)
    return versions


@contextmanager
def at_user_paths(plugins: Iterable[str]) -> Iterator[None]:
    """Let a debugger's breakpoints in the user's own files fire, where those are unchanged."""
    versions = {_open(plugin): split_pin(plugin)[0] for plugin in plugins}
    try:
        for version, path in versions.items():
            own = {name: version.code.user_path(name, path) for name in version.code.files}
            same = {n: file for n, file in own.items() if _holds(file, version.code.files[n])}
            USER_PATHS.update({file: file for file in same.values()})
            version.show_as(same)
        yield
    finally:
        for version in versions:
            for file in version.shown_as.values():
                USER_PATHS.pop(file, None)
            version.show_as({})


def _holds(file: str, content: bytes) -> bool:
    with suppress(OSError):
        return Path(file).read_bytes() == content
    return False


def _registered() -> dict[Choice, Any]:
    return {(key, found.name): found for key, listed in REGISTRIES.items() for found in listed}


def _remove(components: dict[Choice, Any]) -> None:
    for (key, name), component in components.items():
        if REGISTRIES[key].components.get(name) is component:
            del REGISTRIES[key].components[name]


def _unregister() -> None:
    _remove(_in_use)
    _in_use.clear()


def _open(plugin: str) -> "_Version":
    code = find_code(plugin)
    path = split_pin(plugin)[0]
    identity = hashlib.sha256(os.fsencode(code.version + code.entry)).hexdigest()[:16]
    version = _versions.get(identity) or _Version(code, identity)
    if not version.folder.exists():  # AGPT_KERNELS is safe to delete
        code.write_to(version.folder)
    for name in code.files:
        USER_PATHS[str(version.folder / name)] = code.user_path(name, path)
    if identity not in _versions:
        _unregister()
        version.run(path)
        _versions[identity] = version
    return version


class _Version:
    """Imports one version's files as submodules of its own package, and is their importer."""

    def __init__(self, code: Code, identity: str) -> None:
        self.code = code
        self.package = f"agpt_plugin_{identity}"
        self.folder = _unpacked(code, self.package)
        self.components: dict[Choice, Any] = {}
        self.owners: dict[Choice, str] = {}
        """The checksum of the file that registered each. Empty if an installed package did."""
        self.shown_as: dict[str, str] = {}
        self._compiled: dict[str, types.CodeType] = {}
        self._is_running = False
        self._builtins = vars(builtins) | {"__import__": self._import}
        self._importlib = types.ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=lambda name: getattr(importlib, name)
        )
        self._files: dict[str, str | None] = {}
        """By module. A package without `__init__.py` has no file."""
        for name in filter(code.is_module, code.files):
            path = PurePosixPath(name)
            for folder in path.parents:
                self._files.setdefault(self._module_at(folder), None)
            is_package = path.name == "__init__.py"
            self._files[self._module_at(path.parent if is_package else path.with_suffix(""))] = name

    def _module_at(self, path: PurePosixPath) -> str:
        return ".".join([self.package, *(part.replace(".", "_") for part in path.parts)])

    def run(self, path: str) -> None:
        """Import the plugin, and take what it registers out of the registries."""
        (entry,) = (module for module, name in self._files.items() if name == self.code.entry)
        guard_plugins()
        sys.meta_path.insert(0, self)
        self._is_running = True
        imported_before = set(sys.modules)
        try:
            self.module = importlib.import_module(entry)
        except (Exception, SystemExit) as error:  # a plugin may raise anything
            self.forget()
            if isinstance(error, ModuleNotFoundError) and error.name == "torch":
                raise torch_is_missing(f"The plugin {path}") from error
            failure = explained(error, user_line(error) or path)
            raise InputError(failure.message, failure.hint) from error
        except KeyboardInterrupt:
            self.forget()
            raise
        finally:
            self._is_running = False
            self.components = {k: v for k, v in _registered().items() if self.owners.get(k)}
            _remove(self.components)
            # A plugin that puts its folder there must not lend its files to a later version.
            sys.path[:] = [p for p in sys.path if not Path(p).is_relative_to(self.folder.parent)]
            for name in sys.modules.keys() - imported_before - self._files.keys():
                if self._has_file_of(sys.modules[name]):
                    del sys.modules[name]

    def _has_file_of(self, module: object) -> bool:
        file = getattr(module, "__dict__", {}).get("__file__")
        return isinstance(file, str) and self.package in file

    def show_as(self, paths: dict[str, str]) -> None:
        """Rename files in frames, and only once they have run: numba caches by the first name."""
        self.shown_as = paths
        for name, compiled in self._compiled.items():
            path = paths.get(name, str(self.folder / name))
            _imp._fix_co_filename(compiled, path)  # type: ignore[attr-defined]

    def forget(self) -> None:
        sys.meta_path.remove(self)
        for name in self._files:
            sys.modules.pop(name, None)

    @contextmanager
    def _registering_for(self, owner: str) -> Iterator[None]:
        before = _registered().keys() if self._is_running else None
        try:
            yield
        finally:
            for choice in _registered().keys() - before if before else ():
                self.owners.setdefault(choice, owner)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._files:
            return None
        file = self._files[name]
        is_package = not file or PurePosixPath(file).name == "__init__.py"
        origin = str(self.folder / file) if file else None
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=origin, is_package=is_package)
        spec.has_location = bool(file)
        return spec

    def create_module(self, _: ModuleSpec) -> None:
        """The default one serves."""

    def exec_module(self, module: types.ModuleType) -> None:
        if file := self._files[module.__name__]:
            source = self.code.files[file]
            vars(module)["__builtins__"] = self._builtins
            compiled = compile(source, self.folder / file, "exec")
            with self._registering_for(hashlib.sha256(source).hexdigest()):
                exec(compiled, vars(module))
            self._compiled[file] = compiled
            self.show_as(self.shown_as)

    def _own_name(self, name: str) -> str | None:
        top, dot, rest = name.partition(".")
        place = self.code.modules.get(top)
        return self._module_at(PurePosixPath(place)) + dot + rest if place else None

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """The `import` statement, also inside a function that runs long after the plugin did."""
        if not level and (own := self._own_name(name)):
            __import__(own, fromlist=fromlist)
            return self._import_module(name if fromlist else name.partition(".")[0])
        if level:
            return __import__(name, globals, locals, fromlist, level)
        with self._registering_for(""):
            module = __import__(name, globals, locals, fromlist)
        self._check_is_kept(sys.modules.get(name))
        return self._importlib if module is importlib else module

    def _import_module(self, name: str, package: str | None = None) -> types.ModuleType:
        own_package = self._own_name(package or "") or package
        module = importlib.import_module(self._own_name(name) or name, own_package)
        self._check_is_kept(module)
        return module

    def _check_is_kept(self, module: object) -> None:
        """The guard sees a module run. This sees one that the process had imported already."""
        if not self._has_file_of(module):
            refuse_if_local(getattr(module, "__file__", None))


def _unpacked(code: Code, name: str) -> Path:
    """A working copy, for `__file__`, numba and debuggers. Writing to it harms no kept file."""
    folder = kernel_dir() / "plugins" / name
    try:
        if not folder.exists():
            _remove_unused(folder.parent)
        code.write_to(folder)
        os.utime(folder)
    except OSError:  # a full or read-only disk
        folder = Path(tempfile.mkdtemp(prefix="agpt-")) / name
        code.write_to(folder)
    return folder


def _remove_unused(copies: Path) -> None:
    for folder in copies.glob("agpt_plugin_*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder)
