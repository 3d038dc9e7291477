"""Settings as dotted keys, and a run's config as it is stored. This loads no schema."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, Literal

from agpt_core.base.errors import InputError

Settings = dict[str, Any]
"""Values by dotted key."""

Until = Literal["build", "sample", "eval"]

SECTIONS = ("corpus", "trie", "synth", "model", "train", "eval")
CORPUS_KEYS = ("corpus.source", "corpus.valid", "corpus.test", "corpus.vocab", "eval.corpus")
"""Each holds a corpus's name or path."""
FILE_KEYS = ("synth.path", "model.init", "eval.pairs")
INPUT_KEYS = (*CORPUS_KEYS, *FILE_KEYS, "corpus.tokenizer")
"""Each may name something that a run has the checksum of."""
_FILE_SUFFIXES = (".safetensors", ".model", ".mgpt", ".txt")
RESOURCE_KEYS = ("trie.cache", "train.threads", "train.checkpoint_seconds")
"""They change how a run is carried out, and never its result."""
BUDGET_KEYS = ("train.seconds", "train.flops", "train.tokens")
LENGTH_KEYS = ("train.steps", "train.epochs", *BUDGET_KEYS)
"""Each says how long a run trains."""

# Setting the first undoes an earlier value of the second.
_OUTDATES = (
    ("train.steps", "train.epochs"),
    *((key, budget) for key in LENGTH_KEYS for budget in BUDGET_KEYS if key != budget),
    ("train.seconds", "train.timed_steps"),
    ("corpus.source", "corpus.sha256"),
    ("corpus.valid", "corpus.sha256"),
    ("corpus.test", "corpus.sha256"),
)


def deciding(settings: Settings) -> Settings:
    """Those that have a say in a result. Threads do if they decide how far its seconds go."""
    kept = ("train.threads",) if settings.get("train.seconds") else ()
    return {k: v for k, v in settings.items() if k not in RESOURCE_KEYS or k in kept}


def merge(*layers: Settings) -> Settings:
    """Later layers win."""
    merged: Settings = {}
    for layer in layers:
        for key, outdated in _OUTDATES:
            if key in layer:
                merged.pop(outdated, None)
        merged |= layer
    return merged


def split_pin(plugin: str) -> tuple[str, str]:
    """The path and the version in `PATH@sha256:VERSION`. A plain path's version is empty."""
    pinned = re.fullmatch(r"(.+)@sha256:([0-9a-f]{64})", plugin, re.DOTALL)
    return (pinned[1], pinned[2]) if pinned else (plugin, "")


def pin(plugin: str, version: str) -> str:
    return f"{split_pin(plugin)[0]}@sha256:{version}"


def plugin_label(plugin: str) -> str:
    path, version = split_pin(plugin)
    return f"{path}, as it was at launch" if version else path


def pinned_by(plugins: Iterable[str], checksums: Mapping[str, str]) -> list[str]:
    """The plugins, with each plain path pinned to its checksum if it has one."""
    return [pin(path, checksums[path]) if path in checksums else path for path in plugins]


def flatten(table: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    _add_flattened(flat, table, prefix)
    return flat


def _add_flattened(flat: Settings, table: Mapping[str, Any], prefix: str) -> None:
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict):
            _add_flattened(flat, value, f"{key}.")
        elif key in flat:
            raise InputError(f"{key} is set twice.", "Keep one.")
        else:
            flat[key] = value


def nest(settings: Settings) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if name:
            nested.setdefault(section, {})[name] = value
        else:
            nested[key] = value
    return nested


def format_value(value: Any) -> str:
    """What `config.parse_value` reads back."""
    if value is None:
        return ""
    if isinstance(value, list | tuple):
        return ",".join(map(format_value, value))
    if isinstance(value, float) and value >= 1e6 and float(short := f"{value:g}") == value:
        return short.replace("e+0", "e").replace("e+", "e")
    return str(value).lower() if isinstance(value, bool) else str(value)


def looks_like_a_file(word: str) -> bool:
    """Whether a word that could name a run or a file is taken for a file, even if there is none."""
    return PurePath(word).name != word or word.endswith(_FILE_SUFFIXES)


def pointed(value: Any, copies: Mapping[str, str]) -> Any:
    """Plain JSON, with each path that `copies` has replaced by that of its copy."""
    if isinstance(value, dict):
        return {copies.get(key, key): pointed(item, copies) for key, item in value.items()}
    if isinstance(value, list):
        return [pointed(item, copies) for item in value]
    return copies.get(value, value) if isinstance(value, str) else value


def _keep_first_corpus_rules(settings: Settings) -> Settings:
    """Format 1 read every file as text, shuffled documents by number, and scored repeats."""
    return settings | {"corpus.rules": 1}


def without_rules(settings: Settings) -> Settings:
    """Format 2 had `corpus.rules`. Of rules 1, only reading every file as text has a key today."""
    kept = {key: value for key, value in settings.items() if key != "corpus.rules"}
    return kept | {"corpus.format": "text"} if settings.get("corpus.rules") == 1 else kept


def _keep_first_rich(settings: Settings) -> Settings:
    """Until format 3, `rich` counted copies, and was trained on whole histories only."""
    is_rich = settings.get("model.contexts") == "rich"
    return settings | {"model.contexts": "rich-v1"} if is_rich else settings


def _keep_cuda_fast_path(settings: Settings) -> Settings:
    """Until format 5, no key chose how the transformer trained on CUDA."""
    is_on_cuda = "train.batch_size" in settings and "cuda" in settings.get("train.device", "")
    if is_on_cuda and settings.get("model.kind") == "transformer":
        return {"train.precision": "mixed", "train.cuda_graph": True} | settings
    return settings


MIGRATIONS: list[Callable[[Settings], Settings]] = [
    _keep_first_corpus_rules,
    without_rules,
    _keep_first_rich,
    _keep_cuda_fast_path,
]
"""Entry n turns format n + 1 into format n + 2. Append to this, and never edit a released entry.

A key that a stored run lacks takes its default. So a new key needs an entry only if its default
is not what earlier runs did.
"""


def current_format() -> int:
    return len(MIGRATIONS) + 1


@dataclass(frozen=True)
class StoredConfig:
    settings: Settings
    """Every key that the run uses."""
    seed: int | None = None
    """None for a run without randomness."""
    plugins: tuple[str, ...] = ()
    checksums: dict[str, str] = field(default_factory=dict)
    """Of each input beside the corpus, by its path or name, as it was when the run was queued."""
    format: int = field(default_factory=current_format)
    prune_thresholds: tuple[tuple[float, float], ...] = ()
    """A search's trial is pruned if, at one of these shares of its steps, its loss is higher."""

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "StoredConfig":
        """An older format is brought up to date. A newer one can be listed, but not run."""
        settings = flatten({name: stored[name] for name in ("until", *SECTIONS) if name in stored})
        written_as = stored.get("format", 1)
        for migrate in MIGRATIONS[written_as - 1 :]:
            settings = migrate(settings)
        return cls(
            settings,
            stored.get("seed"),
            tuple(stored.get("plugins", ())),
            stored.get("checksums", {}),
            max(written_as, current_format()),
            tuple((share, loss) for share, loss in stored.get("bar", ())),
        )

    def to_json(self) -> dict[str, Any]:
        thresholds = [list(point) for point in self.prune_thresholds]
        as_trial = {"bar": thresholds} if thresholds else {}  # the key that stores hold
        return {
            **nest(self.settings),
            "seed": self.seed,
            "plugins": list(self.plugins),
            "checksums": self.checksums,
            "format": self.format,
            **as_trial,
        }

    def pointed_at(self, copies: Mapping[str, str]) -> "StoredConfig":
        """The same run, reading some of its inputs from elsewhere."""
        named = {key: self.settings.get(key, "") for key in INPUT_KEYS}
        moved = {key: copies[source] for key, source in named.items() if source in copies}
        copies = {source: copy for source, copy in copies.items() if source not in self.plugins}
        return replace(
            self,
            settings=self.settings | moved,
            checksums={copies.get(source, source): sum_ for source, sum_ in self.checksums.items()},
        )

    @property
    def pinned_plugins(self) -> tuple[str, ...]:
        """Each plugin as `PATH@sha256:VERSION`, which names the code that the run keeps."""
        return tuple(pinned_by(self.plugins, self.checksums))

    @property
    def until(self) -> Until:
        return self.settings["until"]

    @property
    def corpus(self) -> str:
        return self.settings["corpus.source"]

    @property
    def scored_corpus(self) -> str:
        return self.settings.get("eval.corpus") or self.corpus

    @property
    def protocol(self) -> str | None:
        return self.settings.get("eval.protocol")

    @property
    def init(self) -> str | None:
        return self.settings.get("model.init")

    @property
    def threads(self) -> int | None:
        """None if it takes whatever cores are free, which PyTorch's rounding would follow."""
        on_torch = self.settings.get("train.engine") == "torch"
        return self.settings.get("train.threads") or (1 if on_torch else None)

    @property
    def device(self) -> str:
        return self.settings.get("train.device", "cpu")

    @property
    def precision(self) -> str:
        return self.settings.get("train.precision", "float32")
