"""Versions of plugins, which a store keeps by content.

Under `kept/`, `SHA256/source` is a file, stored once however many versions have it, and
`VERSION/plugin.json` lists a version's files. A plugin of one file has its sha256 as its version.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath

from agpt_core.base.aliases import ELSEWHERE
from agpt_core.base.errors import AgptWarning, InputError
from agpt_core.base.files import write_atomically
from agpt_core.base.kept import kept_folder
from agpt_core.base.paths import home_dir
from agpt_core.experiment.settings import pin, split_pin

_SOURCE = "source"
_MANIFEST = "plugin.json"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Code:
    """One version of a plugin, with the local files that it imports or reads.

    Example:
        for plugin in run.config.pinned_plugins:
            print(list(find_code(plugin).files))
    """

    entry: str
    """Which of `files` is the plugin."""
    files: dict[str, bytes]
    """By path, from the folder that holds them all."""
    modules: dict[str, str] = field(default_factory=dict)
    """For each local top-level module, its path without `.py`."""
    origins: dict[str, str] = field(default_factory=dict)
    """Where each file was, from the plugin's folder. This is no part of the version."""

    @cached_property
    def _manifest(self) -> dict[str, object]:
        checksums = {name: _sha256(content) for name, content in self.files.items()}
        return {"entry": self.entry, "files": checksums, "modules": self.modules}

    @cached_property
    def version(self) -> str:
        if len(self.files) == 1:
            return _sha256(self.files[self.entry])
        return _sha256(json.dumps(self._manifest, sort_keys=True).encode())

    def matches(self, version: str) -> bool:
        """Release 0.2.0 recorded the checksum of the plugin's own file alone."""
        return version in (self.version, _sha256(self.files[self.entry]))

    def sources(self) -> list[bytes]:
        return [text for name, text in self.files.items() if self.is_module(name)]

    def is_module(self, name: str) -> bool:
        return name == self.entry or name.endswith(".py")

    def user_path(self, name: str, plugin: str) -> str:
        """The path by which the user knows one of the files, if the plugin is at `plugin`."""
        if name == self.entry:
            return plugin
        return os.path.normpath(Path(os.path.realpath(plugin)).parent / self.origins[name])

    def stored_files(self, version: str) -> dict[str, bytes]:
        """The files of `kept/` that hold it. The manifest is last, to be written last."""
        manifest = json.dumps(self._manifest | {"origins": self.origins}).encode()
        blobs = {f"{_sha256(content)}/{_SOURCE}": content for content in self.files.values()}
        return blobs | {f"{version}/{_MANIFEST}": manifest}

    def write_to(self, folder: Path) -> None:
        _write_changed(folder, self.files)


_read: dict[str, Code] = {}
"""What this process has read, by version. A launch keeps these bytes, whatever is edited later."""
_homes: dict[Path, None] = {}


def look_for_code_in(home: Path) -> None:
    """Let `find_code` read a store other than `AGPT_HOME`."""
    _homes[home] = None


def read_code(path: str) -> Code:
    """The plugin as its files are today."""
    from agpt_core.experiment.plugin_files import PluginFiles

    plugin = Path(os.path.realpath(path))
    try:
        found = PluginFiles(plugin)
    except OSError as error:
        raise InputError(
            f"Cannot read the plugin {error.filename or path}: {error.strerror}.", "Check the path."
        ) from None
    root = found.root if len(found.contents) > 1 else plugin.parent
    names = {place: place.relative_to(root).as_posix() for place in sorted(found.contents)}
    modules = found.modules if len(names) > 1 else {}
    return Code(
        entry=names[plugin],
        files={name: found.contents[place] for place, name in names.items()},
        modules={name: place.relative_to(root).as_posix() for name, place in modules.items()},
        origins={name: _relative(found.origins[p], plugin.parent) for p, name in names.items()},
    )


def _relative(path: Path, folder: Path) -> str:
    return os.path.relpath(path, folder) if path.anchor == folder.anchor else str(path)


def find_code(plugin: str) -> Code:
    """The files of `PATH` as they are today, or of `PATH@sha256:VERSION` as they were kept.

    Raises:
        InputError: That version is neither kept nor at the path. No other stands in for it.
    """
    path, version = split_pin(plugin)
    if path.startswith(ELSEWHERE):  # a bundle must not choose code, even among the kept versions
        raise InputError(
            f"The plugin {PurePath(path).name} is on another machine.",
            "Print the preset with `agpt presets`, and give it the path of your copy.",
        )
    if not version:
        code = read_code(path)
    else:
        kept = (_read_kept(home, version) for home in (home_dir(), *_homes))
        code = _read.get(version) or next(filter(None, kept), None) or _unchanged(path, version)
    if len(code.files) == 1 and code.entry != (name := PurePath(path).name):
        code = replace(code, entry=name, files={name: code.files[code.entry]}, origins={})
    _read[code.version] = code
    return code


def _read_kept(home: Path, version: str) -> Code | None:
    """None if it is missing or damaged."""
    folder = kept_folder(home)
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / version / _MANIFEST).read_bytes())
        files = {n: (folder / sha / _SOURCE).read_bytes() for n, sha in manifest["files"].items()}
        code = Code(**manifest | {"files": files})
        return code if code.matches(version) else None
    return None


def _unchanged(path: str, version: str) -> Code:
    if Path(path).is_file() and (code := read_code(path)).matches(version):
        if code.version != version:
            others = ", ".join(name for name in code.files if name != code.entry)
            said = (
                f"This run recorded {path} alone, so these files are used in their current state: "
                f"{others}."
            )
            warnings.warn(said, AgptWarning, stacklevel=1)
        return code
    state = "has changed since" if Path(path).exists() else "is missing"
    raise InputError(
        f"The run's code is gone: this store has no copy of it, and {path} {state}.",
        "Put the old file back. Or start a new run with the current code: `agpt run "
        "--current-code`.",
    )


def pinned(plugin: str) -> str:
    """A plain path is pinned to its files as they are today."""
    return plugin if split_pin(plugin)[1] else pin(plugin, find_code(plugin).version)


def has_changed(plugin: str) -> bool:
    """Whether the files at a pinned plugin's path differ from its version."""
    path, version = split_pin(plugin)
    with suppress(InputError):
        return bool(version) and not read_code(path).matches(version)
    return bool(version)


def keep_code(home: Path, plugins: Iterable[str]) -> None:
    """Store those of the pinned plugins that this process has read, and repair a damaged one."""
    for version in {split_pin(plugin)[1] for plugin in plugins} & _read.keys():
        if not _read_kept(home, version):
            _write_changed(kept_folder(home), _read[version].stored_files(version))


def with_their_files(home: Path, digests: Collection[str]) -> set[str]:
    """`digests`, and those of the files of each version among them."""
    needed = set(digests)
    for digest in digests:
        with suppress(FileNotFoundError, ValueError, KeyError):
            manifest = json.loads((kept_folder(home) / digest / _MANIFEST).read_bytes())
            needed.update(manifest["files"].values())
    return needed


def _write_changed(folder: Path, files: dict[str, bytes]) -> None:
    """An equal file is left alone, since numba's cache goes by its time of change."""
    for name, content in files.items():
        path = folder / name
        if not (path.is_file() and path.read_bytes() == content):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, content)
