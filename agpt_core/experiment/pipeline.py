"""Runs a config's stages in order, and sums their settings, memory and code over them."""

import bdb
import errno
import importlib.metadata
import json
import pkgutil
import platform
import sqlite3
import traceback
from dataclasses import replace

from agpt_core.base import VERSION
from agpt_core.base.errors import InputError, explained, user_line, with_user_paths
from agpt_core.base.fingerprint import code_fingerprint, imports_of
from agpt_core.base.machine import cpu_name
from agpt_core.experiment.config import RunConfig, resolve
from agpt_core.experiment.kept_code import find_code
from agpt_core.experiment.plugins import installed_versions, plugin_keys, reuse_plugins, use_plugins
from agpt_core.experiment.settings import (
    SECTIONS,
    Settings,
    StoredConfig,
    current_format,
    deciding,
    split_pin,
)
from agpt_core.experiment.stages.base import Job, Products, Sizes, Stage
from agpt_core.experiment.stages.build import BuildStage
from agpt_core.experiment.stages.corpus import CorpusStage
from agpt_core.experiment.stages.evaluate import EvalStage
from agpt_core.experiment.stages.sample import SampleStage
from agpt_core.experiment.stages.train import TrainStage
from agpt_core.experiment.workspaces import RunWorkspace, log
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.models.kinds import HF_KIND
from agpt_core.text.hub import require
from agpt_core.training.engine import engine_bytes

STAGES: tuple[Stage, ...] = (CorpusStage(), BuildStage(), SampleStage(), TrainStage(), EvalStage())

_INTERPRETER_BYTES = 220_000_000  # Python, numpy and numba


def run_pipeline(
    stored: StoredConfig, workspace: RunWorkspace, as_queued: StoredConfig | None = None
) -> None:
    """Give `as_queued` if `stored` has been pointed at copies of the run's inputs."""
    try:
        _run_stages(stored, workspace, as_queued or stored)
    except Exception as error:
        if any(isinstance(each, bdb.BdbQuit) for each in (error, error.__cause__)):
            raise bdb.BdbQuit from None  # `quit` in the debugger is no failure of the user's code
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if is_full or isinstance(error, sqlite3.Error) or not (place := user_line(error)):
            raise
        log(with_user_paths(traceback.format_exc()))
        raise explained(error, place) from error


def _run_stages(stored: StoredConfig, workspace: RunWorkspace, as_queued: StoredConfig) -> None:
    with workspace.stage("compile"):
        config = restore_config(stored)
        _load_code(config, workspace)
    job = Job(config, as_queued, workspace)
    products = Products()
    for stage in stages_of(config):
        with workspace.stage(stage.name):
            products = stage.run(job, products)


def stages_of(config: RunConfig) -> list[Stage]:
    return [stage for stage in STAGES if stage.is_needed(config)]


def is_random(config: RunConfig) -> bool:
    return any(stage.is_random(config) for stage in stages_of(config))


def estimate_memory(config: RunConfig, sizes: Sizes) -> int:
    """The run's peak, in bytes."""
    stages = sum(stage.memory(config, sizes) for stage in stages_of(config))
    return _INTERPRETER_BYTES + engine_bytes(config.train) + sizes.table_bytes + stages


def estimate_device_memory(config: RunConfig, sizes: Sizes) -> int:
    """The run's peak on its GPU, in bytes. It is 0 on the CPU."""
    if config.train.device == "cpu":
        return 0
    return sum(stage.device_memory(config, sizes) for stage in stages_of(config))


def used_settings(config: RunConfig) -> Settings:
    """The keys that the run uses, section by section."""
    used: Settings = {}
    for stage in stages_of(config):
        used |= stage.settings(config)
    used["train.threads"] = config.train.threads
    in_order = sorted(used, key=lambda key: SECTIONS.index(key.partition(".")[0]))
    return {"until": config.until} | {key: used[key] for key in in_order}


def settings_identity(config: RunConfig) -> str:
    """The same for configs that give the same result from one seed."""
    return json.dumps(deciding(used_settings(config)), sort_keys=True)


def store_config(config: RunConfig) -> StoredConfig:
    seed = config.seed if is_random(config) else None
    reuse_plugins(config.plugins)
    versions = dict(map(split_pin, config.plugins))
    checksums = {path: version for path, version in versions.items() if version} | config.checksums
    return StoredConfig(used_settings(config), seed, tuple(versions), checksums)


def restore_config(stored: StoredConfig) -> RunConfig:
    """The config of a stored run. The versions of its plugins that it keeps are put in use."""
    if stored.format > current_format():
        raise InputError("A newer agpt queued this run.", "Upgrade agpt.")
    use_plugins(stored.pinned_plugins)
    config = resolve(stored.settings)
    inputs = {path: sha for path, sha in stored.checksums.items() if path not in stored.plugins}
    return replace(config, seed=stored.seed or 0, plugins=stored.pinned_plugins, checksums=inputs)


def built_in_code(stored: StoredConfig) -> list[str]:
    """Lazy paths to the code of ours that a run loads, found without running its plugins."""
    settings = stored.settings
    for key in plugin_keys(settings):  # defaults stand in for it, and for the keys that it brings
        section = key.partition(".")[0] + "."
        kept = {"train.engine", "train.steps"}
        settings = {k: v for k, v in settings.items() if not k.startswith(section) or k in kept}
    return _all_code(resolve(settings), stored.pinned_plugins)


def _all_code(config: RunConfig, plugins: tuple[str, ...]) -> list[str]:
    stages = (stage.__module__ for stage in stages_of(config))
    return [*stages, *_code_paths(config), *_plugin_imports(plugins)]


def _code_paths(config: RunConfig) -> list[str]:
    return list(dict.fromkeys(path for stage in stages_of(config) for path in stage.code(config)))


def fingerprint_of(config: RunConfig) -> str:
    """The `code` that a run of this config would record today."""
    reuse_plugins(config.plugins)
    return code_fingerprint(*_all_code(config, config.plugins))


def _load_code(config: RunConfig, workspace: RunWorkspace) -> None:
    """Kernels compile when their module is imported, which no later stage's time should include."""
    paths = _code_paths(config)
    workspace.show(code=_with_earlier_code(fingerprint_of(config), workspace))
    if config.plugins:
        plugin_imports = _plugin_imports(config.plugins)
        checksums = [find_code(plugin).version for plugin in config.plugins]
        workspace.plugin_fingerprint = " ".join([*checksums, code_fingerprint(*plugin_imports)])
    with workspace.compiling():
        for done, path in enumerate(paths):
            workspace.progress(done / len(paths))
            pkgutil.resolve_name(path)
    workspace.show(machine=_machine(config))


def _plugin_imports(plugins: tuple[str, ...]) -> list[str]:
    sources = [source for plugin in plugins for source in find_code(plugin).sources()]
    return imports_of(b"\n".join(sources).decode(errors="replace"))


def _with_earlier_code(code: str, workspace: RunWorkspace) -> str:
    """A resumed run's fingerprint includes that of the code which wrote its checkpoint."""
    if not (workspace.earlier.code and (workspace.folder / CHECKPOINT_FILE).exists()):
        return code
    return "+".join(dict.fromkeys([*workspace.earlier.code.split("+"), code]))


def _machine(config: RunConfig) -> dict[str, str]:
    machine = {"agpt": VERSION, "python": platform.python_version()}
    for library in dict.fromkeys(["numpy", "numba", config.kind.engine]):
        machine[library] = str(importlib.import_module(library).__version__)
    if config.kind.name == HF_KIND:
        require("transformers", "hf", "A pretrained model")
        machine["transformers"] = importlib.metadata.version("transformers")
    imported = installed_versions(config.plugins)
    machine |= {name: version for name, version in imported.items() if name not in machine}
    return machine | {"cpu": cpu_name()}
