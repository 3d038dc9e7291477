"""Finding the local files that a plugin imports or reads, by parsing it. Nothing is run."""

import ast
import functools
import glob
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_PLUGIN_BYTES

_NEVER_LOCAL = {*sys.stdlib_module_names, "agpt_core", "agpt_tui", "__main__"}
_SAME_PATH = {"str", "fspath", "abspath", "realpath", "normpath", "resolve", "absolute", "as_posix"}
_JOINS = {"Path", "PurePath", "join", "joinpath"}
_UNKNOWN = "?*"
"""In a glob pattern, a part of a path that only running the code would give."""


def _parse(source: bytes) -> list[ast.AST]:
    """Every node that an import runs. A syntax error is left for the import to report."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        module = ast.parse(source)
        for node in module.body:
            if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
                node.body = []
        return list(ast.walk(module))
    return []


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _imports(nodes: list[ast.AST]) -> Iterator[tuple[int, list[str]]]:
    """Each import's count of leading dots, and the parts of its name as glob patterns."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, [*module, alias.name]) for alias in node.names)
        elif _called(node) in ("import_module", "__import__") and isinstance(node, ast.Call):
            for name in (_PathPatterns(Path(), {}).of(argument) for argument in node.args[:1]):
                yield len(name) - len(name.lstrip(".")), name.lstrip(".").split(".")


def imported_names(source: bytes) -> set[str]:
    """The top-level modules that a file imports, other than agpt's and the standard library's."""
    names = {parts[0] for level, parts in _imports(_parse(source)) if not level}
    return set(filter(str.isidentifier, names)) - _NEVER_LOCAL


class _PathPatterns:
    """Evaluates expressions such as `Path(__file__).parent / f"{name}.txt"` to glob patterns."""

    def __init__(self, file: Path, variables: dict[str, str]) -> None:
        self.variables = variables | {"__file__": glob.escape(str(file))}

    def of(self, node: ast.AST) -> str:
        match node:
            case ast.Constant(str(text)):
                return glob.escape(text)
            case ast.JoinedStr(parts):
                return "".join(map(self.of, parts))
            case ast.FormattedValue(value):
                return self.of(value)
            case ast.BinOp(left, ast.Add(), right):
                return self.of(left) + self.of(right)
            case ast.BinOp(left, ast.Div(), right):
                return str(Path(self.of(left), self.of(right)))
            case ast.Attribute(value, "parent"):
                return str(Path(self.of(value)).parent)
            case ast.Subscript(ast.Attribute(value, "parents"), ast.Constant(int(index))):
                return os.path.normpath(Path(self.of(value), *[".."] * (index + 1)))
            case ast.Attribute(ast.Name("os"), "path"):
                pass
            case ast.Name(name) | ast.Attribute(_, name):
                return self.variables.get(name, _UNKNOWN)
            case ast.Call():
                return self._of_call(node)
        return _UNKNOWN

    def _of_call(self, call: ast.Call) -> str:
        name = _called(call)
        owner = self.of(call.func.value) if isinstance(call.func, ast.Attribute) else _UNKNOWN
        parts = [owner] * Path(owner).is_absolute() + [self.of(part) for part in call.args]
        match name, parts:
            case _, [path, *_] if name in _SAME_PATH:
                return path
            case _, [_, *_] if name in _JOINS:
                return str(Path(*parts))
            case "dirname", [path]:
                return str(Path(path).parent)
            case "with_name", [path, other]:
                return str(Path(path).parent / other)
            case "with_suffix", [path, suffix]:
                return path.removesuffix(Path(path).suffix) + suffix
            case "iterdir" | "listdir" | "scandir", [path]:
                return str(Path(path, "*"))
            case "walk", [path]:
                return str(Path(path, "**"))
            case "glob" | "rglob" | "iglob", [_, *_]:
                pattern = Path(*parts[:-1], "**" if name == "rglob" else "", parts[-1])
                return str(pattern).replace("[*]", "*").replace("[?]", "?")
        return _UNKNOWN


class PluginFiles:
    """A plugin's files, each at the place that it has beside the plugin.

    A module from elsewhere on `sys.path` gets a place in the plugin's folder, so that the files
    import each other wherever they are copied.
    """

    def __init__(self, plugin: Path) -> None:
        self.plugin = plugin
        self.contents: dict[Path, bytes] = {}
        self.origins: dict[Path, Path] = {}
        self.modules: dict[str, Path] = {}
        """The place of each local top-level module, without `.py`."""
        self._folders = {plugin.parent}
        self._added_to_path: list[Path] = []
        self._variables: dict[str, str] = {}
        self._parsed: dict[Path, list[ast.AST]] = {}
        self._add_module(plugin, plugin)
        self._add_data()

    @property
    def root(self) -> Path:
        return Path(os.path.commonpath([*self._folders, *(p.parent for p in self.contents)]))

    def _add(self, place: Path, origin: Path) -> None:
        if origin.stat().st_size + sum(map(len, self.contents.values())) > MAX_PLUGIN_BYTES:
            raise InputError(
                f"With {origin}, the files of the plugin {self.plugin.name} are too large for a "
                f"run to keep: over {MAX_PLUGIN_BYTES // 10**6} MB.",
                "Open large files by an absolute path or a config key, not through __file__.",
            )
        self.contents[place] = origin.read_bytes()
        self.origins[place] = origin

    def _add_module(self, place: Path, origin: Path) -> None:
        if place in self._parsed:
            return
        self._add(place, origin)
        nodes = self._parsed[place] = _parse(self.contents[place])
        patterns = self._patterns_in(place)
        for node in nodes:
            match node:
                case ast.Call(ast.Attribute(ast.Attribute(ast.Name("sys"), "path")), [*_, last]):
                    if _UNKNOWN not in (folder := patterns.of(last)):
                        self._added_to_path += _matches(folder)
        for level, parts in _imports(nodes):
            if 0 < level <= min(len(place.parents), len(origin.parents)):
                package = place.parents[level - 1], origin.parents[level - 1]
                self._folders.add(package[0])
                self._add_package(*package, parts)
            elif not level and (found := self._find(parts[0], origin)):
                is_near = self.plugin.is_relative_to(found) or found.parent == self.plugin.parent
                top = self.modules.setdefault(
                    parts[0], found if is_near else self.plugin.parent / parts[0]
                )
                self._folders.add(top.parent)
                self._add_named(top, found, parts[1:])

    def _add_named(self, place: Path, origin: Path, parts: list[str]) -> None:
        """Add the module or package at a path without `.py`, and its submodule `parts`."""
        module = origin.with_name(f"{origin.name}.py")
        if module.is_file() and not (origin / "__init__.py").is_file():
            self._add_module(place.with_name(module.name), module)
        elif origin.is_dir():
            self._add_package(place, origin, parts)

    def _add_package(self, place: Path, origin: Path, parts: list[str]) -> None:
        if (origin / "__init__.py").is_file():
            self._add_module(place / "__init__.py", origin / "__init__.py")
        if parts and parts[0]:
            found = [*origin.glob(parts[0]), *origin.glob(f"{parts[0]}.py")]
            for name in sorted({path.name.removesuffix(".py") for path in found}):
                if name.isidentifier():
                    self._add_named(place / name, origin / name, parts[1:])

    def _find(self, name: str, importer: Path) -> Path | None:
        """A top-level module's path without `.py`, in Python's order. None if it is not local."""
        if name in _NEVER_LOCAL or not name.isidentifier():
            return None
        near = [folder / name for folder in (*self._added_to_path, self.plugin.parent)]
        near += [folder for folder in self.plugin.parents if folder.name == name]
        for path in near:
            module = path.with_name(f"{name}.py")
            if (path / "__init__.py").is_file() or (module.is_file() and module != importer):
                return path if path.parent == self.plugin.parent or _is_local(path) else None
        with suppress(ImportError, ValueError):
            if spec := importlib.util.find_spec(name):
                if spec.origin:
                    file = Path(spec.origin)
                    path = file.parent if file.stem == "__init__" else file.with_suffix("")
                    return path if file.suffix == ".py" and _is_local(path) else None
                portions = list(map(Path, spec.submodule_search_locations or ()))
                if not all(map(_is_local, portions)):
                    return None
                near += portions
        return next(filter(Path.is_dir, near), None)  # a package without __init__.py

    def _patterns_in(self, place: Path) -> _PathPatterns:
        """Variables that hold paths are shared by name, as one file may import another's."""
        patterns = _PathPatterns(self.origins[place], self._variables)
        for node in self._parsed[place]:
            match node:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    name = getattr(target, "id", None) or getattr(target, "attr", "")
                    if _is_from_file(pattern := patterns.of(value), value, patterns):
                        patterns.variables[name] = self._variables[name] = pattern
        return patterns

    def _add_data(self) -> None:
        """Add the files that the modules reach through `__file__`."""
        nodes = [node for parsed in self._parsed.values() for node in parsed]
        strings = (getattr(node, "value", None) for node in nodes)
        named = {Path(string).name for string in strings if isinstance(string, str)}
        for place, parsed in self._parsed.items():
            patterns = self._patterns_in(place)
            for node in parsed:
                is_path = isinstance(node, ast.Call | ast.BinOp | ast.JoinedStr)
                if not (is_path and _is_from_file(pattern := patterns.of(node), node, patterns)):
                    continue
                for file in filter(Path.is_file, _matches(pattern)):
                    if Path(pattern).name == _UNKNOWN and file.name not in named:
                        continue
                    relative = os.path.relpath(file, self.origins[place].parent)
                    beside = Path(os.path.normpath(place.parent / relative))
                    if beside not in self.contents:
                        self._add(beside, file)


def _is_from_file(pattern: str, node: ast.AST, patterns: _PathPatterns) -> bool:
    names = (getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node))
    return Path(pattern).is_absolute() and any(name in patterns.variables for name in names)


def _matches(pattern: str) -> list[Path]:
    found = glob.glob(os.path.abspath(pattern), recursive=True)  # noqa: PTH100, PTH207 (resolves "..")
    return [Path(path) for path in sorted(found) if "__pycache__" not in path]


@functools.cache
def is_local_source(file: str) -> bool:
    """Whether a module's file is of the kind that a run keeps."""
    path = Path(file)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    if is_standard or path.suffix != ".py" or not path.is_file():
        return False
    packages = [folder for folder in path.parents if (folder / "__init__.py").is_file()]
    top = packages[-1] if packages else path.with_suffix("")
    is_installed = any(map(_holds_installs, path.parents))
    return not is_installed and top.name not in ("agpt_core", "agpt_tui") and _is_local(top)


def _holds_installs(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or any(folder.glob("*.dist-info"))


def _is_local(module: Path) -> bool:
    """Whether it is the user's source, as with an editable install, and not an installed copy."""
    if _holds_installs(module.parent):
        return False
    return not any(module.rglob(f"*{importlib.machinery.EXTENSION_SUFFIXES[0]}"))
