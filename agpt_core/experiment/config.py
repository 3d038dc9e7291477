"""One run's settings: the keys that exist, checked and with defaults filled in."""

import difflib
import tomllib
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NoReturn, TypeVar

from pydantic import ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from agpt_core.base.errors import InputError
from agpt_core.base.options import Options, Registry
from agpt_core.evaluation.options import EvalOptions
from agpt_core.experiment.settings import Settings, Until, format_value
from agpt_core.models.kinds import (
    HF_KIND,
    MODELS,
    ModelKind,
    ModelOptions,
    TransformerOptions,
    words_need_numba,
)
from agpt_core.synthesis.methods import FROM_FILE, METHODS, NO_METHOD, Method, WalkOptions
from agpt_core.text.options import CorpusOptions
from agpt_core.training.engine import with_engine_for
from agpt_core.training.options import (
    OPTIMIZERS,
    RECIPES,
    SCHEDULES,
    TrainOptions,
    device_defaults,
    options_with,
)
from agpt_core.trie.options import TrieOptions

_LARGE_VOCABULARY = 2000


@dataclass(frozen=True)
class RealText:
    """The corpus's training part."""


class FileText(Options):
    path: str = Field(min_length=1, description="The text to train on, in place of the corpus.")


@dataclass(frozen=True)
class WalkedText:
    method: Method
    options: WalkOptions


TrainingText = RealText | FileText | WalkedText


REGISTRIES: dict[str, Registry[Any]] = {
    registry.key: registry for registry in (METHODS, MODELS, OPTIMIZERS, SCHEDULES)
}
"""By the key that picks from each. Plugins add to them."""


class RunChoice(Options):
    until: Until = Field("eval", description="The last stage to run.")


class SynthChoice(Options):
    method: str = Field(
        NO_METHOD,
        description="Train on the corpus (none), on a file, or on text sampled from the corpus's "
        "trie.",
    )


class ModelChoice(Options):
    kind: str = Field("transformer", description="The model.")
    init: str | None = Field(
        None, description="A run, a checkpoint or hf:NAME to start from. It fixes the architecture."
    )


@dataclass(frozen=True)
class Key:
    name: str
    field: FieldInfo
    users: tuple[str, ...] = ()
    """The methods, models, optimizers or schedules that have this key. Empty if all do."""

    @property
    def types(self) -> tuple[Any, ...]:
        kind = self.field.annotation
        is_union = typing.get_origin(kind) in (types.UnionType, typing.Union)
        return typing.get_args(kind) if is_union else (kind,)

    @property
    def choices(self) -> list[Any]:
        if self.name in REGISTRIES:
            return REGISTRIES[self.name].names
        if typing.get_origin(self.types[0]) is Literal:
            return list(typing.get_args(self.types[0]))
        return [True, False] if self.field.annotation is bool else []

    @property
    def default(self) -> Any:
        return None if self.field.is_required() else self.field.default


def schema() -> dict[str, Key]:
    """Every key, with those of the components that are registered by now."""
    groups: list[tuple[str, type[Options], tuple[str, ...]]] = [
        ("", RunChoice, ()),
        ("corpus.", CorpusOptions, ()),
        ("trie.", TrieOptions, ()),
        ("synth.", SynthChoice, ()),
        ("synth.", FileText, (FROM_FILE,)),
        *(("synth.", method.options, (method.name,)) for method in METHODS),
        ("model.", ModelChoice, ()),
        *(("model.", kind.options, (kind.name,)) for kind in MODELS),
        ("train.", TrainOptions, ()),
        *(("train.", part.options, (part.name,)) for part in (*OPTIMIZERS, *SCHEDULES)),
        ("eval.", EvalOptions, ()),
    ]
    keys: dict[str, Key] = {}
    for prefix, options, users in groups:
        for name, info in options.model_fields.items():
            key = keys.get(prefix + name, Key(prefix + name, info))
            keys[key.name] = Key(key.name, key.field, key.users + users)
    return keys


def unknown_key(name: str, known: Iterable[str]) -> InputError:
    keys = list(known)
    leaf = name.rpartition(".")[2]
    in_other_sections = [key for key in keys if key.rpartition(".")[2] == leaf]
    nearest = in_other_sections or difflib.get_close_matches(name, keys, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else "`agpt presets --keys` lists them."
    return InputError(f"Unknown key {name}.", hint)


def parse_value(name: str, text: str) -> Any:
    """A value as typed on a command line or in a form: TOML, with no need for quotes."""
    key = schema().get(name)
    allowed = key.types if key else ()
    text = text.strip()
    means_unset = not text or (text == "none" and str not in allowed)
    if means_unset and type(None) in allowed:
        return None
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text
    return text if str in allowed and not isinstance(value, str) else value


def split_assignment(text: str, option: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise InputError(
            f"{option} {text} is not KEY=VALUE.", f"Write it as in {option} trie.depth=16."
        )
    return name.strip(), value


Section = TypeVar("Section", bound=Options)


class Task(Enum):
    """What a run is for. From this and its training text, each stage knows whether it is needed."""

    BUILD = auto()
    SAMPLE = auto()
    TRAIN = auto()
    """Train a model, then score it."""
    SCORE = auto()
    """Score a checkpoint as it is."""


@dataclass(frozen=True)
class RunConfig:
    task: Task
    corpus: CorpusOptions
    trie: TrieOptions
    text: TrainingText
    """`RealText` if the task uses no training text."""
    kind: ModelKind
    """With the code for `train.engine`."""
    model: ModelOptions
    init: str | None
    """The checkpoint to start from, in a run that trains or scores."""
    train: TrainOptions
    eval: EvalOptions
    seed: int = 0
    plugins: tuple[str, ...] = ()
    """Each is pinned to its version, once the plugins have run."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of each input beside the corpus, by its path or name, as it was when the run was queued."""

    @property
    def until(self) -> Until:
        match self.task:
            case Task.BUILD:
                return "build"
            case Task.SAMPLE:
                return "sample"
            case _:
                return "eval"

    @property
    def aligned_to(self) -> int | None:
        if isinstance(self.text, WalkedText) and self.text.options.layout == "aligned":
            return self.model.seq_len
        return None


class _UnloadedMethod(WalkOptions):
    model_config = ConfigDict(extra="allow")


class _UnloadedModel(ModelOptions):
    model_config = ConfigDict(extra="allow")


class _UnloadedTraining(TrainOptions):
    model_config = ConfigDict(extra="allow")


def resolve(settings: Settings, *, unloaded_plugins: bool = False) -> RunConfig:
    """Validate `settings`. With `unloaded_plugins`, accept keys that a plugin may define."""
    sections = _Sections(settings, unloaded_plugins)
    until = sections.read("", RunChoice).until
    choice = sections.read("model.", ModelChoice)
    text = sections.training_text()
    kind = sections.model_kind(choice.kind)
    model = sections.read("model.", kind.options)
    if kind.name == HF_KIND and not choice.init:
        hint = "Name one, as in model.init = hf:distilbert/distilgpt2."
        raise InputError(f"model.kind = {HF_KIND} needs a pretrained model.", hint)
    recipe = kind.train_defaults | RECIPES.get(str(settings.get("train.recipe")), {})
    recipe = recipe | {"sampled": model.default_sampled() or 0}
    recipe |= device_defaults(kind.name, settings.get("train.device"))
    train = sections.read("train.", sections.train_options(recipe), recipe)
    train = with_engine_for(kind, train, runs_model=until == "eval")
    corpus = sections.read("corpus.", CorpusOptions)
    is_own_text = settings.get("eval.corpus") in (None, corpus.source)
    scoring = sections.read("eval.", EvalOptions, {} if is_own_text else {"protocol": "whole"})
    task = _task(until, kind, train, choice.init)
    config = RunConfig(
        task=task,
        corpus=_with_implied_split(corpus, train, scoring, task),
        trie=sections.read("trie.", TrieOptions),
        text=text if _uses(task, text) else RealText(),
        kind=kind.on(train.engine),
        model=model,
        init=choice.init if until == "eval" else None,
        train=train,
        eval=scoring,
    )
    if not unloaded_plugins:
        _check_sampling(config)
    _check_together(config)
    return config


class _Sections:
    """Reads dotted keys into the classes that check them."""

    def __init__(self, settings: Settings, unloaded_plugins: bool) -> None:
        self.settings = settings
        self.unloaded_plugins = unloaded_plugins
        self.known = schema()
        for name, value in settings.items():
            self._check_key(name, value)

    def _check_key(self, name: str, value: object) -> None:
        key = self.known.get(name)
        may_be_plugin_key = self.unloaded_plugins and name.startswith(
            ("synth.", "model.", "train.")
        )
        if not key and not may_be_plugin_key:
            raise unknown_key(name, self.known)
        if key and isinstance(value, bool) and bool not in key.types:  # pydantic would take it as 1
            hint = key.field.description or ""
            raise InputError(f"{name} = {format_value(value)} is impossible.", hint)

    def read(self, prefix: str, options: type[Section], base: Settings | None = None) -> Section:
        takes_unknown_keys = options.model_config.get("extra") == "allow"
        values = dict(base or {})
        for key, value in self.settings.items():
            name = key.removeprefix(prefix)
            is_own = name in options.model_fields or (takes_unknown_keys and key not in self.known)
            if key.startswith(prefix) and is_own:
                values[name] = value
        return _validate(prefix, options, values)

    def training_text(self) -> TrainingText:
        name = self.read("synth.", SynthChoice).method
        if name == NO_METHOD:
            return RealText()
        if name == FROM_FILE:
            return self.read("synth.", FileText)
        if self.unloaded_plugins and name not in METHODS:
            method = Method(name=name, summary="", options=_UnloadedMethod, code="")
        else:
            method = METHODS[name]
        return WalkedText(method, self.read("synth.", method.options))

    def train_options(self, recipe: Settings) -> type[TrainOptions]:
        """The class that has the keys of the chosen optimizer and schedule."""
        chosen = self.read("train.", TrainOptions, recipe)
        is_known = chosen.optimizer in OPTIMIZERS and chosen.schedule in SCHEDULES
        if self.unloaded_plugins and not is_known:
            return _UnloadedTraining
        optimizer = OPTIMIZERS[chosen.optimizer]
        return options_with(optimizer.options, SCHEDULES[chosen.schedule].options)

    def model_kind(self, name: str) -> ModelKind:
        if self.unloaded_plugins and name not in MODELS:
            return ModelKind(name=name, summary="", options=_UnloadedModel, code="", torch_code="")
        return MODELS[name]


def _validate(prefix: str, options: type[Section], values: Settings) -> Section:
    try:
        return options.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:
        raise InputError(f"In [{prefix[:-1]}], {reason}.", "Change one of them.")
    name = str(problem["loc"][0])
    hint = options.model_fields[name].description or ""
    if problem["type"] == "missing":
        raise InputError(f"{prefix}{name} must be set.", hint)
    shown = format_value(problem["input"])[:80]
    raise InputError(f"{prefix}{name} = {shown} is impossible: {reason}.", hint)


def _task(until: Until, kind: ModelKind, train: TrainOptions, init: str | None) -> Task:
    if until == "build":
        return Task.BUILD
    if until == "sample":
        return Task.SAMPLE
    takes_steps = kind.neural and bool(train.steps or train.epochs or train.budget)
    return Task.SCORE if init and not takes_steps else Task.TRAIN


def _uses(task: Task, text: TrainingText) -> bool:
    if isinstance(text, WalkedText):
        return task is not Task.SCORE
    return task is Task.TRAIN


def _with_implied_split(
    corpus: CorpusOptions, train: TrainOptions, scoring: EvalOptions, task: Task
) -> CorpusOptions:
    """The protocol and early stopping can change how the corpus is split."""
    scores = task in (Task.TRAIN, Task.SCORE)
    if scoring.protocol == "published" or (scoring.protocol == "whole" and task is Task.SCORE):
        corpus = corpus.model_copy(update={"holdout": 0.0})
    elif scoring.protocol == "heldout" and scores and not (corpus.holdout or corpus.test):
        raise InputError("corpus.holdout = 0 leaves nothing held out to score.", "Raise it.")
    if scoring.protocol == "validation" or train.patience is not None:
        corpus = corpus.model_copy(update={"validation": True})
    return corpus


def refuse_cross_fitting(what: str) -> NoReturn:
    raise InputError(
        f"model.prior cannot be cross-fitted on {what}. Synthetic text copies each passage into "
        "many folds, so the other folds' counts would tell the model its answers.",
        "Train on a real text, given as the corpus. Or set model.prior = 0.",
    )


def _check_sampling(config: RunConfig) -> None:
    train = config.train
    reads_words = isinstance(config.model, TransformerOptions) and config.model.reads_words
    if train.engine == "torch" and reads_words:
        raise words_need_numba()
    if not (train.sampled and config.task is Task.TRAIN and config.kind.neural):
        return
    if train.engine == "torch":
        unable = "the torch engine"
    elif config.model.default_sampled() is None:
        unable = f"model.kind = {config.kind.name}"
    elif OPTIMIZERS[train.optimizer].code != OPTIMIZERS["adamw"].code:
        unable = f"train.optimizer = {train.optimizer}"
    else:
        return
    raise InputError(
        f"train.sampled does not work with {unable}.",
        "Set train.sampled = 0, or use the transformer and a built-in optimizer on numba.",
    )


def large_vocabulary_note(config: RunConfig, vocab_size: int) -> str | None:
    """For a run that could train several times faster."""
    model = config.model
    is_slow = config.task is Task.TRAIN and vocab_size >= _LARGE_VOCABULARY
    if not is_slow or config.train.sampled or config.train.engine != "numba":
        return None
    if not isinstance(model, TransformerOptions) or model.reads_words:
        return None
    return (
        "With a large vocabulary, train.sampled = 256 makes a step several times faster, and "
        'model.contexts = "words" adds counts that suit it.'
    )


def _check_together(config: RunConfig) -> None:
    if config.task is Task.TRAIN and config.kind.neural and config.train.optimizer in OPTIMIZERS:
        OPTIMIZERS[config.train.optimizer].on(config.train.engine)
    if config.task is Task.TRAIN and config.model.cross_fits:
        if isinstance(config.text, WalkedText):
            refuse_cross_fitting(f"the text of synth.method = {config.text.method.name}")
        if isinstance(config.text, FileText):
            refuse_cross_fitting("the text of synth.path")
    if not isinstance(config.text, WalkedText):
        return
    if config.trie.reverse:
        raise InputError("No synthesis method walks a reversed trie.", "Turn trie.reverse off.")
    if config.task is Task.TRAIN and config.text.options.tokens <= config.model.seq_len:
        raise InputError(
            "synth.tokens is too few to fill one window.", "Raise it above model.seq_len."
        )
