"""What differs between two runs or experiments: code, settings, data, and the verdict."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any, Literal

from agpt_core.base.errors import AgptError, InputError
from agpt_core.base.fingerprint import code_fingerprint
from agpt_core.base.tables import Cell, Table
from agpt_core.experiment.kept_code import find_code
from agpt_core.experiment.settings import (
    CORPUS_KEYS,
    FILE_KEYS,
    INPUT_KEYS,
    Settings,
    deciding,
    format_value,
    split_pin,
)
from agpt_core.runs.comparison import compare
from agpt_core.runs.comparison.groups import Comparison, Group
from agpt_core.runs.comparison.labels import short_code, short_plugin
from agpt_core.runs.store.records import Run

_CHECKSUM_DIGITS = 12


@dataclass(frozen=True)
class FileChange:
    path: str
    """From the plugin's folder."""
    status: Literal["added", "removed", "changed"]
    patch: str
    """A unified diff, or one line for a binary file."""


@dataclass(frozen=True)
class Change:
    key: str
    a: list[Any]
    """The values that A's runs have: several if it was swept, and none if no run uses the key."""
    b: list[Any]
    arm: str | None = None
    """None if the change is that of every arm."""


@dataclass(frozen=True)
class Diff:
    """What `diff` returns."""

    a: str
    b: str
    code: list[FileChange]
    settings: list[Change]
    data: list[Change]
    """Inputs whose content differs, as the start of each checksum."""
    versions: list[Change]
    """Of plugins, agpt, Python and installed packages, and the CPU."""
    comparison: Comparison
    """With A's rows as the baselines."""
    notes: list[str]

    def tables(self) -> list[Table]:
        parts = {"Settings": self.settings, "Data": self.data, "Versions": self.versions}
        return [
            Table(title=title, columns=["", self.a, self.b], rows=list(map(_row, rows)), note="")
            for title, rows in parts.items()
            if rows
        ]

    def to_json(self) -> dict[str, Any]:
        parts = ("code", "settings", "data", "versions")
        return {
            "a": self.a,
            "b": self.b,
            **{part: list(map(asdict, getattr(self, part))) for part in parts},
            "comparison": self.comparison.to_json(),
            "notes": self.notes,
        }


def _row(change: Change) -> list[Cell]:
    sides = ([format_value(value) or "none" for value in side] for side in (change.a, change.b))
    key = f"{change.key} ({change.arm})" if change.arm else change.key
    return [key, *(", ".join(side) or "–" for side in sides)]


def diff(a: Sequence[Run], b: Sequence[Run], *, metric: str | None = None) -> Diff:
    """What changed from A to B, and whether it helped. No plugin runs.

    Args:
        a: A run, or some or all of an experiment's. A search's trials count only if given alone.
        b: Likewise. Arms are matched by name, unless each side has just one.
        metric: The score that the verdict is by, as in `compare`.

    Example:
        found = diff(store.runs("gru-1"), store.runs("gru-2"))
        print([file.path for file in found.code], found.comparison.groups[-1].verdict)
    """
    names = [runs[0].id if len(runs) == 1 else runs[0].experiment for runs in (a, b)]
    a, b = ([run for run in runs if not run.trial] or runs for runs in (a, b))
    notes = []
    try:
        code = code_changes(_plugins_of(a), _plugins_of(b))
    except InputError as error:
        code = []
        notes.append(f"The plugins differ, but cannot be shown. {error.message}")
    baseline = a[0].id if a[0].experiment == b[0].experiment else a[0].experiment
    comparison = compare(list({run.id: run for run in (*a, *b)}.values()), baseline, metric=metric)
    if not any(_holds(group, b) and _holds(group.against, a) for group in comparison.groups):
        notes.append(f"There is no verdict: {_why_no_verdict(comparison)}.")
    changes = [_changes(a, b, read) for read in (_settings, _data, _versions)]
    arms = [list(dict.fromkeys(run.arm for run in runs)) for runs in (a, b)]
    if set(arms[0]) != set(arms[1]):
        changes[0].insert(0, Change("arms", arms[0], arms[1]))
    return Diff(names[0], names[1], code, changes[0], changes[1], changes[2], comparison, notes)


def _holds(group: Group | None, runs: Sequence[Run]) -> bool:
    members = {run.id for run in (*group.runs, *group.repeats, *group.twins)} if group else set()
    return any(run.id in members for run in runs)


def _why_no_verdict(comparison: Comparison) -> str:
    if comparison.unfinished or not all(ranking.protocol for ranking in comparison.rankings):
        return "not every run has a score"
    if any(ranking.is_of_trials for ranking in comparison.rankings):
        return "trials are not tested"
    if len(comparison.rankings) > 1:
        return "they were not scored on the same text"
    return "they have the same settings and code"


def _plugins_of(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(plugin for run in runs for plugin in run.config.pinned_plugins))


def _settings(run: Run) -> Settings:
    own = deciding(run.config.settings)
    data = (*CORPUS_KEYS, *FILE_KEYS, "corpus.sha256")
    settings = {k: v for k, v in own.items() if k not in data}
    return settings | ({} if run.seed is None else {"seed": run.seed})


def _data(run: Run) -> Settings:
    settings, checksums = run.config.settings, run.config.checksums
    found = {key: checksums.get(settings.get(key) or "") for key in INPUT_KEYS}
    found |= {"corpus.source": settings["corpus.sha256"], "scored text": run.metrics.scored_sha256}
    return {key: checksum[:_CHECKSUM_DIGITS] for key, checksum in found.items() if checksum}


def _versions(run: Run) -> Settings:
    plugins = " ".join(map(short_plugin, run.config.pinned_plugins))
    found = {"plugins": plugins, "agpt's code": short_code(run.code), **run.machine}
    return {name: version for name, version in found.items() if version}


def ran_other_code(a: Run, b: Run) -> bool:
    """Whether agpt's code is known to have changed between them.

    A fingerprint covers only the modules that a run uses, so other settings can change it too.
    """
    if not (a.code and b.code) or a.code == b.code:
        return False
    if a.machine.get("agpt") != b.machine.get("agpt") or "+" in a.code + b.code:
        return True
    # These are slow to import, and seldom needed.
    from agpt_core.experiment.pipeline import built_in_code
    from agpt_core.experiment.plugins import plugin_keys

    old, new = a.config.settings, b.config.settings
    sections = tuple(key.partition(".")[0] + "." for key in plugin_keys(old) + plugin_keys(new))
    if any(old.get(key) != new.get(key) for key in old | new if key.startswith(sections)):
        return False  # which modules those keys select is unknown until the plugin runs
    try:
        today = {code_fingerprint(*built_in_code(run.config)) for run in (a, b)}
    except (AgptError, OSError):  # a plugin's snapshot is gone, or a newer agpt ran it
        return False
    return len(today) == 1


def _changes(a: Sequence[Run], b: Sequence[Run], read: Callable[[Run], Settings]) -> list[Change]:
    arms_a, arms_b = (dict.fromkeys(run.arm for run in runs) for runs in (a, b))
    shared = [arm for arm in arms_a if arm in arms_b]
    if not shared:
        return [Change(*change) for change in _differing(a, b, read)]
    by_arm = {
        arm: list(_differing([r for r in a if r.arm == arm], [r for r in b if r.arm == arm], read))
        for arm in shared
    }
    common = [one for one in by_arm[shared[0]] if all(one in own for own in by_arm.values())]
    return [Change(*one) for one in common] + [
        Change(*one, arm) for arm, own in by_arm.items() for one in own if one not in common
    ]


def _differing(
    a: Sequence[Run], b: Sequence[Run], read: Callable[[Run], Settings]
) -> Iterator[tuple[str, list[Any], list[Any]]]:
    values: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}
    for side, runs in enumerate((a, b)):
        for run in runs:
            for key, value in read(run).items():
                if value is not None:
                    values.setdefault(key, ({}, {}))[side][format_value(value)] = value
    for key, (old, new) in values.items():
        if old.keys() != new.keys():
            yield key, list(old.values()), list(new.values())


def code_changes(a: Sequence[str], b: Sequence[str]) -> list[FileChange]:
    """The files that differ between two lists of plugins, each pinned or as it is today.

    Raises:
        InputError: A version is gone, or on another machine.

    Example:
        since = code_changes(run.config.pinned_plugins, run.config.plugins)
    """
    same = {split_pin(plugin)[1] for plugin in a} & {split_pin(plugin)[1] for plugin in b} - {""}
    a, b = ([plugin for plugin in side if split_pin(plugin)[1] not in same] for side in (a, b))
    renamed_to = PurePath(split_pin(b[0])[0]).name if len(a) == len(b) == 1 else None
    old, new = _files(a, renamed_to), _files(b)
    return [
        _file_change(path, old.get(path), new.get(path))
        for path in sorted(old.keys() | new.keys())
        if old.get(path) != new.get(path)
    ]


def _files(plugins: Sequence[str], entry_name: str | None = None) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for plugin in plugins:
        code = find_code(plugin)
        own_name = PurePath(split_pin(plugin)[0]).name
        names = code.origins | {code.entry: entry_name or own_name}
        for name, content in code.files.items():
            is_taken = files.get(names[name], content) != content
            files[f"{names[name]} of {own_name}" if is_taken else names[name]] = content
    return files


def _file_change(path: str, old: bytes | None, new: bytes | None) -> FileChange:
    try:
        before, after = ((side or b"").decode().splitlines(keepends=True) for side in (old, new))
        lines = difflib.unified_diff(before, after, f"a/{path}", f"b/{path}")
        patch = "".join(line.rstrip("\r\n") + "\n" for line in lines)
    except UnicodeDecodeError:
        patch = ""
    patch = patch or f"Files a/{path} and b/{path} differ\n"
    if old is None or new is None:
        return FileChange(path, "added" if old is None else "removed", patch)
    return FileChange(path, "changed", patch)
