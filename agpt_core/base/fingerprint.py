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

# These word, carry or keep a result, and have no say in it.
_BYSTANDERS = {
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
    "agpt_core.experiment.metrics",
    "agpt_core.experiment.outcome",
    "agpt_core.experiment.workspaces",
}


@functools.cache
def _sources() -> dict[str, str]:
    """By module. They are read once, so that a later edit is not taken for the code that runs."""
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
        imported += [f"{module}.{name}" for name in re.findall(r"\w+", names)]  # modules, maybe
    return imported


def _with_imports(modules: Iterable[str]) -> set[str]:
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module in _sources() and module not in found and module not in _BYSTANDERS:
            found.add(module)
            waiting += _imported_by(_sources()[module])
    return found


def _checksum(modules: Iterable[str]) -> str:
    running = hashlib.sha256()
    for module in sorted(modules):
        running.update(f"{module}\0{_sources()[module]}\0".encode())
    return running.hexdigest()[:12]


@functools.cache
def code_fingerprint(*paths: str) -> str:
    """Each path is a `package.module` or a `package.module:name`. Outside ones count nothing."""
    modules = [path.partition(":")[0] for path in paths]
    return _checksum(_with_imports(modules))


def imports_of(source: str) -> list[str]:
    """The modules of this package that an outside file, such as a plugin, imports."""
    return sorted({module for module in _imported_by(source) if module in _sources()})


def package_fingerprint() -> str:
    """Of every module, whether or not it decides a result."""
    return _checksum(_sources())


def sources_stamp() -> list[tuple[str, int]]:
    """It changes when the package is edited, and takes no file's reading."""
    return [(path.name, path.stat().st_ctime_ns) for path in PACKAGE_DIR.rglob("*.py")]
