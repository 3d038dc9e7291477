"""What the torch engine will cost in memory, known without importing it."""

from agpt_core.models.kinds import ModelOptions
from agpt_core.training.options import TrainOptions

_TORCH_BYTES = 250_000_000
_GPU_LIBRARY_BYTES = 1_500_000_000  # on the host
_GPU_CONTEXT_BYTES = 800_000_000  # on the device, before any tensor
_TRAINING_COPIES = 7  # of the weights: gradients, the optimizer's averages and the best ones
_SCORED_ROWS = 16_384


def engine_bytes(train: TrainOptions) -> int:
    """What the engine's own libraries take of the host's memory."""
    if train.engine == "numba":
        return 0
    return _TORCH_BYTES if train.device == "cpu" else _TORCH_BYTES + _GPU_LIBRARY_BYTES


def autograd_bytes(model: ModelOptions, train: TrainOptions, vocab_size: int) -> int:
    """What a step on the host takes beyond numba's, which reuses its buffers."""
    if train.engine == "numba" or train.device != "cpu":
        return 0
    rows = train.batch_size * model.seq_len
    return model.working_bytes(vocab_size, rows, 0) + 4 * rows * vocab_size


def scoring_device_bytes(model: ModelOptions, vocab_size: int) -> int:
    """What any run holds of its GPU, since every run scores."""
    weights = 4 * model.weight_count(vocab_size)
    return _GPU_CONTEXT_BYTES + weights + model.working_bytes(vocab_size, _SCORED_ROWS, 0)


def training_device_bytes(
    model: ModelOptions, train: TrainOptions, vocab_size: int, tokens: int
) -> int:
    """What training on a text of `tokens` adds. A captured step keeps memory of its own."""
    weights = 4 * model.weight_count(vocab_size)
    rows = train.batch_size * model.seq_len
    step = model.working_bytes(vocab_size, rows, 0) + 12 * rows * vocab_size
    return _TRAINING_COPIES * weights + 2 * step + 2 * tokens
