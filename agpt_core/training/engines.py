"""Which engine runs a model, and making the model there. Nothing here imports an engine."""

from agpt_core.models.base import LanguageModel
from agpt_core.models.kinds import ModelKind, ModelOptions
from agpt_core.training.options import TrainOptions


def with_engine_for(kind: ModelKind, train: TrainOptions, *, runs_model: bool) -> TrainOptions:
    """The options as they apply to `kind`. Only a network that is run has a use for a device."""
    if not (kind.neural and runs_model):
        return train.model_copy(update={"engine": kind.engine, "device": "cpu"})
    if kind.engine == "torch":
        return train.model_copy(update={"engine": "torch"})
    return train


def make_model(
    kind: ModelKind, options: ModelOptions, vocab_size: int, train: TrainOptions
) -> LanguageModel:
    """`kind` is on the engine of `train`."""
    if kind.engine == "numba":
        return kind.load()(options, vocab_size)
    model = kind.load()(options, vocab_size, train.device)
    model.use_threads(train.threads)
    return model
