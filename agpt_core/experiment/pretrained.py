"""`hf:NAME` as a checkpoint: a model of `transformers` is converted once, into the cache.

From there on it is a file like any other, which a run keeps by content and a cluster is sent.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.kept import file_digest
from agpt_core.base.paths import home_dir
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.settings import Settings, StoredConfig, pin, split_pin
from agpt_core.models.checkpoint import Checkpoint
from agpt_core.text.hub import (
    CONFIG_FILE,
    HF,
    TOKENIZER_FILE,
    Repository,
    local_folder,
    no_tokenizer,
    require,
)

_CONVERSION = 1
"""Part of the cache's key. Raise it when the same files would give another checkpoint."""
_WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_ADAPTER_FILE = "adapter_config.json"

_Files = Callable[[str], Path | None]
"""A model's file of that name, if it has one."""


def pretrained_checkpoint(name: str) -> Path:
    """The checkpoint of `hf:NAME`, `hf:NAME@REVISION` or `hf:FOLDER`."""
    for package in ("torch", "transformers"):
        require(package, "hf", name)
    folder = local_folder(name, Path.cwd())
    origin, files = _in_folder(name, folder) if folder else _on_hub(name)

    def convert(path: Path) -> None:
        from agpt_core.models.pytorch.hf import check_architecture, to_checkpoint

        config = _config_file(name, files)
        architecture = check_architecture(name, config)  # before the weights are downloaded
        _weight_files(name, files)
        if not files(TOKENIZER_FILE):
            raise no_tokenizer(name)
        converted = to_checkpoint(name, origin, config.parent, architecture)
        settings = StoredConfig({"corpus.tokenizer": HF + origin}).to_json()
        described = converted.description.model_copy(update={"config": settings})
        Checkpoint(described, converted.tensors).save(path)

    entry = Cache.name("pretrained", {"origin": origin, "conversion": _CONVERSION})
    return Cache(home_dir()).file(entry, _file_name(origin), convert)


def _file_name(origin: str) -> str:
    """As in `distilgpt2@2290a62.safetensors`. A kept copy and a bundle keep the name."""
    name, _, version = origin.rpartition("@")
    return f"{name.rpartition('/')[2]}@{version.removeprefix('sha256:')[:7]}.safetensors"


def starts_from_original(settings: Settings) -> bool:
    """Whether a run's `model.init` is a pretrained model that no run of agpt has fine-tuned."""
    origin = settings.get("model.pretrained")
    return bool(origin) and Path(settings.get("model.init", "")).name == _file_name(str(origin))


def with_hub_name(settings: Settings) -> Settings:
    """A run's settings with `hf:NAME@COMMIT` in place of that model's path, for other machines."""
    if not starts_from_original(settings) or split_pin(settings["model.pretrained"])[1]:
        return settings
    return settings | {"model.init": HF + settings["model.pretrained"]}


def _on_hub(name: str) -> tuple[str, _Files]:
    """`NAME@COMMIT`, and that commit's files."""
    repository = Repository.named(name)
    commit = _config_file(name, repository.file).parent.name
    return f"{repository.name}@{commit}", Repository(repository.name, commit).file


def _in_folder(name: str, folder: Path) -> tuple[str, _Files]:
    """`FOLDER@sha256:CHECKSUM`, which holds no path, and its files."""

    def files(file: str) -> Path | None:
        return folder / file if (folder / file).is_file() else None

    read = [_config_file(name, files), files(TOKENIZER_FILE), *_weight_files(name, files)]
    digests = " ".join(map(file_digest, filter(None, read)))
    return pin(folder.name, hashlib.sha256(digests.encode()).hexdigest()), files


def _config_file(name: str, files: _Files) -> Path:
    if config := files(CONFIG_FILE):
        return config
    _check_no_adapter(name, files)
    raise InputError(f"{name} has no {CONFIG_FILE}.", "Name a model of transformers.")


def _check_no_adapter(name: str, files: _Files) -> None:
    """transformers would apply one, or ignore it, by whether peft is installed."""
    try:
        adapter = files(_ADAPTER_FILE)
    except InputError:  # a model that was downloaded before needs no network
        return
    if adapter:
        raise InputError(
            f"{name} has a peft adapter, in {_ADAPTER_FILE}.",
            "Merge it with peft's merge_and_unload(), and save that model to a new folder.",
        )


def _weight_files(name: str, files: _Files) -> list[Path]:
    _check_no_adapter(name, files)
    if whole := files(_WEIGHTS_FILE):
        return [whole]
    shards = []
    if index := files(_INDEX_FILE):
        try:
            shards = sorted(map(str, set(json.loads(index.read_bytes())["weight_map"].values())))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"The {_INDEX_FILE} of {name} is damaged.", "Save it again.") from None
    if not shards or not all(shard.endswith(".safetensors") for shard in shards):
        raise InputError(
            f"{name} has no weights as safetensors, and loading a pickle could run its code.",
            "If you trust it, load it in transformers, and save it with save_pretrained(FOLDER).",
        )
    found = {shard: files(shard) for shard in shards}
    for shard in (shard for shard, path in found.items() if not path):
        raise InputError(f"{name} lacks its file {shard}.", "Copy or save it again.")
    return list(filter(None, found.values()))
