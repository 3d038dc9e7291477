"""What a stage is, and the values that pass from one to the next."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from agpt_core.base.arrays import Tokens
from agpt_core.base.options import Options
from agpt_core.experiment.config import RunConfig
from agpt_core.experiment.inputs import Inputs
from agpt_core.experiment.settings import Settings, StoredConfig, nest
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.models.base import LanguageModel
from agpt_core.text.options import CorpusOptions
from agpt_core.text.records import Provenance
from agpt_core.training.engine import make_model

if TYPE_CHECKING:
    from agpt_core.synthesis.walk import Router


@dataclass(frozen=True)
class Job:
    config: RunConfig
    as_queued: StoredConfig
    """What the run's files record. On a cluster, `config` names copies of the inputs instead."""
    workspace: RunWorkspace

    @property
    def queued_corpus(self) -> CorpusOptions:
        return CorpusOptions(**nest(self.as_queued.settings)["corpus"])


@dataclass(frozen=True)
class Products:
    """The outputs of the stages so far."""

    prepared: Inputs | None = None
    router: "Router | None" = None
    tokens: Tokens | None = None
    """The text to train on."""
    model: LanguageModel | None = None

    @property
    def inputs(self) -> Inputs:
        assert self.prepared, "the corpus stage comes first"
        return self.prepared


@dataclass(frozen=True)
class Sizes:
    """Of a run's inputs, as far as they are known before it starts."""

    characters: int
    corpus_tokens: int
    file_tokens: int
    vocab_size: int
    table_bytes: int = 0
    """The peak size of its model's n-gram tables."""


class Stage(ABC):
    """Only `run` may import kernels: the other methods serve `--dry-run` and the TUI too."""

    name: ClassVar[str]
    """One of `outcome.STAGE_NAMES`."""

    @abstractmethod
    def is_needed(self, config: RunConfig) -> bool: ...

    @abstractmethod
    def settings(self, config: RunConfig) -> Settings:
        """The keys that it uses. Only those are stored, and distinguish runs."""

    def is_random(self, config: RunConfig) -> bool:
        """Whether its output depends on the seed."""
        return False

    @abstractmethod
    def memory(self, config: RunConfig, sizes: Sizes) -> int:
        """The bytes that it adds to the run's peak."""

    def device_memory(self, config: RunConfig, sizes: Sizes) -> int:
        """The bytes that it adds to the run's peak on a GPU."""
        return 0

    @abstractmethod
    def code(self, config: RunConfig) -> list[str]:
        """Lazy paths to the code that it loads, which is compiled before any stage is timed."""

    @abstractmethod
    def run(self, job: Job, products: Products) -> Products: ...


def section_settings(section: str, options: Options, *left_out: str) -> Settings:
    values = options.model_dump(mode="json", exclude={*options.unused(), *left_out})
    return {f"{section}.{name}": value for name, value in values.items()}


def model_settings(config: RunConfig) -> Settings:
    choice = {"model.kind": config.kind.name, "model.init": config.init}
    return choice | section_settings("model", config.model)


def model_code(config: RunConfig) -> list[str]:
    return [config.kind.code_path, *config.model.more_code]


def with_model_origin(products: Products, model: LanguageModel) -> Products:
    """What a pretrained model has seen is not known, so its provenance is incomplete."""
    if not model.is_pretrained():
        return products
    provenance = products.inputs.provenance.joined(Provenance(complete=False))
    return replace(products, prepared=replace(products.inputs, provenance=provenance))


def current_model(job: Job, products: Products) -> LanguageModel:
    """The one that an earlier stage made, or else a new one, with the weights of `model.init`."""
    if products.model:
        return products.model
    inputs = products.inputs
    config = job.config
    model = make_model(config.kind, config.model, inputs.vocab_size, config.train)
    job.workspace.record(device=model.device_name)
    if inputs.init:
        inputs.init.load_into(model)
    model.set_token_bytes(inputs.corpus.tokenizer.pieces)
    return model
