"""Preset files that give an experiment's runs again, with its values, corpus and code pinned."""

import os
from collections.abc import Sequence
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.printable import printable
from agpt_core.experiment.kept_code import find_code
from agpt_core.experiment.plan import SPLIT_KEYS
from agpt_core.experiment.presets import Arm, Preset, preset_toml, with_current_code
from agpt_core.experiment.pretrained import with_hub_name
from agpt_core.experiment.search import START_ARM, with_winners
from agpt_core.experiment.settings import Settings, merge
from agpt_core.runs.comparison.labels import run_label, short_code
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.store.records import Experiment, Run
from agpt_core.training.options import device_defaults


def experiment_preset(experiment: Experiment, runs: Sequence[Run]) -> str:
    """The TOML of a preset that reproduces all of an experiment's runs."""
    preset = experiment.pinned_preset(runs)
    if not experiment.search:
        preset = (
            _as_planned(preset, runs) if _match_the_plan(preset, runs) else _by_row(preset, runs)
        )
    return _heading(experiment.id, runs) + preset_toml(preset)


def runs_preset(experiment: Experiment, runs: Sequence[Run]) -> str:
    """The TOML of a preset that reproduces only `runs`."""
    preset = _by_row(experiment.pinned_preset(runs), runs)
    return _heading(", ".join(run.id for run in runs), runs) + preset_toml(preset)


def write_checkout(experiment: Experiment, runs: Sequence[Run], folder: Path) -> list[Path]:
    """Write the code and a preset of `runs`, unless any of those files exists."""
    preset = _by_row(experiment.pinned_preset(runs), runs)
    files: dict[str, bytes] = {}
    entries = []
    for number, code in enumerate(map(find_code, preset.plugins), 1):
        clashes = any(files.get(name, content) != content for name, content in code.files.items())
        prefix = f"plugin-{number}/" if clashes else ""
        files |= {prefix + name: content for name, content in code.files.items()}
        entries.append(prefix + code.entry)
    heading = _heading(", ".join(run.id for run in runs), runs)
    text = heading + preset_toml(preset.model_copy(update={"plugins": entries}))
    name = f"{experiment.id.rpartition('-')[0]}.toml"
    files = {f"{experiment.id}.toml" if name in files else name: text.encode(), **files}
    targets = {folder / name: content for name, content in files.items()}
    for target in targets:
        for path in (target, *target.parents):
            if os.path.lexists(path) and (path == target or not path.is_dir()):
                raise InputError(f"{path} exists already.", "Name a new folder.")
    for target, content in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(content)
    return list(targets)


def winning_preset(searches: Sequence[Findings]) -> str:
    """The starting recipe as it was written, or each arm, with its winner's values."""
    experiment = searches[0].experiment
    winners = {}
    for findings in searches:
        if findings.winner is None:
            hint = "Wait for one, or resume the search."
            raise InputError(f"No trial of {findings.arm or experiment.id} has finished.", hint)
        winners[findings.arm or START_ARM] = findings.winner
    preset = with_current_code(experiment.load_preset())
    arms = with_winners(preset, winners)
    changes: dict[str, object] = {
        "title": f"{preset.title or preset.name}, tuned",
        "arms": arms,
        "search": {},
    }
    if not searches[0].arm:
        changes |= {"arms": {"tuned": arms[START_ARM]}, "baseline": None}
    return preset_toml(preset.model_copy(update=changes))


def _match_the_plan(preset: Preset, runs: Sequence[Run]) -> bool:
    """Whether arms × sweep can say all that the runs did."""
    corpora: dict[str, set[str]] = {}
    for run in runs:
        corpora.setdefault(run.arm, set()).add(run.config.settings["corpus.sha256"])
    has_one_corpus_an_arm = all(len(checksums) == 1 for checksums in corpora.values())
    are_planned = all(run.point.keys() <= preset.sweep.keys() for run in runs)
    are_timed = any(run.metrics.budgeted_steps for run in runs)
    return has_one_corpus_an_arm and are_planned and not are_timed


def _pinnable(run: Run) -> Settings:
    """Without the transformer's fast path, which another `model.kind` must not inherit."""
    settings = run.config.settings
    fast = device_defaults(settings.get("model.kind"), run.config.device)
    implied = [(f"train.{key}", value) for key, value in fast.items()]
    return dict(item for item in settings.items() if item not in implied)


def _as_planned(preset: Preset, runs: Sequence[Run]) -> Preset:
    arms = {}
    for name, arm in preset.arms.items():
        if own := [_pinnable(run) for run in runs if run.arm == name]:
            shared = {
                key: value
                for key, value in own[0].items()
                if all(other.get(key) == value for other in own)
                and key not in (*preset.sweep, *SPLIT_KEYS)
            }
            arms[name] = Arm(settings=arm.settings | shared, published=arm.published)
    return _with_arms(preset, arms, runs, preset.baseline)


def _by_row(preset: Preset, runs: Sequence[Run]) -> Preset:
    """An arm for each row of the comparison."""
    rows: dict[str, list[Run]] = {}
    for run in runs:
        rows.setdefault(run_label(run, seed=False), []).append(run)
    arms = {label: Arm(settings=_repeatable(row)) for label, row in rows.items()}
    baselines = (run_label(run, seed=False) for run in runs if run.arm == preset.baseline)
    without_plan = preset.model_copy(update={"sweep": {}, "search": {}})
    return _with_arms(without_plan, arms, runs, next(baselines, None))


def _repeatable(row: Sequence[Run]) -> Settings:
    """The settings of a row's seeds, with the steps that a time budget came to for each."""
    settings = _pinnable(row[0])
    steps = {run.seed: run.metrics.budgeted_steps for run in row if run.metrics.budgeted_steps}
    if not steps:
        return settings
    first, *others = set(steps.values())
    if not others:
        return merge(settings, {"train.steps": first})
    return settings | {"train.timed_steps": ",".join(f"{seed}:{n}" for seed, n in steps.items())}


def _with_arms(
    preset: Preset, arms: dict[str, Arm], runs: Sequence[Run], baseline: str | None
) -> Preset:
    seeds = list(dict.fromkeys(run.seed for run in runs if run.seed is not None))
    changes = {
        "arms": {
            name: Arm(settings=with_hub_name(arm.settings), published=arm.published)
            for name, arm in arms.items()
        },
        "seeds": seeds or preset.seeds,
        "baseline": baseline if baseline in arms else None,
    }
    return preset.model_copy(update=changes)


def _heading(subject: str, runs: Sequence[Run]) -> str:
    """Comments with what a preset has no key for: versions and the checksums of other inputs."""
    lines = [f"Reproduces {subject}."]
    versions = {run.machine["agpt"] for run in runs if "agpt" in run.machine}
    codes = dict.fromkeys(short_code(run.code) for run in runs if run.code)
    if versions:
        lines.append(f"It ran on agpt {', '.join(sorted(versions))}, code {', '.join(codes)}.")
    checksums = {path: sha256 for run in runs for path, sha256 in run.config.checksums.items()}
    for plugin in {plugin for run in runs for plugin in run.config.plugins}:
        checksums.pop(plugin, None)
    lines += [f"{path} had the sha256 {sha256}." for path, sha256 in checksums.items()]
    return "".join(f"# {printable(line, one_line=True)}\n" for line in lines)
