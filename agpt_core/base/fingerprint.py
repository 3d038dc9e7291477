"""Fingerprints of the code that decides a result, for cache keys and for telling runs apart.

A fingerprint covers some modules and all that they import from this package. It follows import
statements only, so code that a registry loads by name counts only where it is named. Nothing is
imported to compute one.
"""

import functools
import hashlib
import re
from collections.abc import Iterable

from agpt_core.base import PACKAGE_DIR

_IMPORT = re.compile(r"^ *from (agpt_core[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)

# These format, transport or store a result, and cannot change it.
_EXCLUDED = {
    "agpt_core",
    "agpt_core.base",
    "agpt_core.base.errors",
    "agpt_core.base.files",
    "agpt_core.base.fingerprint",
    "agpt_core.base.limits",
    "agpt_core.base.machine",
    "agpt_core.base.paths",
    "agpt_core.base.printable",
    "agpt_core.base.tables",
    "agpt_core.experiment.cache",
    "agpt_core.experiment.kept_code",
    "agpt_core.experiment.metrics",
    "agpt_core.experiment.outcome",
    "agpt_core.experiment.plugin_files",
    "agpt_core.experiment.presets",
    "agpt_core.experiment.workspaces",
}


@functools.cache
def _sources() -> dict[str, str]:
    """Source text by module. It is read once, so a later edit is not taken for the loaded code."""
    sources = {}
    for path in PACKAGE_DIR.rglob("*.py"):
        parts = path.relative_to(PACKAGE_DIR.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        sources[module] = path.read_text(encoding="utf-8")
    return sources


@functools.cache
def _imported_by(source: str) -> list[str]:
    imported = []
    for module, names in _IMPORT.findall(source):
        imported.append(module)
        imported += [f"{module}.{name}" for name in re.findall(r"\w+", names)]  # may be submodules
    return imported


def _with_imports(modules: Iterable[str]) -> set[str]:
    found: set[str] = set()
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module in _sources() and module not in found and module not in _EXCLUDED:
            found.add(module)
            pending += _imported_by(_sources()[module])
    return found


def _checksum(modules: Iterable[str]) -> str:
    hasher = hashlib.sha256()
    for module in sorted(modules):
        hasher.update(f"{module}\0{_sources()[module]}\0".encode())
    return hasher.hexdigest()[:12]


@functools.cache
def code_fingerprint(*paths: str) -> str:
    """Each path is `package.module` or `package.module:name`. Other packages are ignored."""
    modules = [path.partition(":")[0] for path in paths]
    return _checksum(_with_imports(modules))


def imports_of(source: str) -> list[str]:
    """The modules of this package that an external file, such as a plugin, imports."""
    return sorted({module for module in _imported_by(source) if module in _sources()})


def package_fingerprint() -> str:
    """A checksum of every module, whether or not it affects a result."""
    return _checksum(_sources())


def sources_stamp() -> list[tuple[str, int]]:
    """Each source file's change time: a cheap way to detect an edit to the package."""
    return [(path.name, path.stat().st_ctime_ns) for path in PACKAGE_DIR.rglob("*.py")]
