"""The device that a run asks for: whether it works, its precision and its memory."""

import warnings
from typing import Any

import torch
from numpy.typing import NDArray

from agpt_core.base.errors import InputError, RunError
from agpt_core.base.gpus import BFLOAT16_MAJOR

_USE_THE_CPU = "set train.device = cpu"


def open_device(name: str) -> torch.device:
    """`name` is a value of `train.device`."""
    kind, _, number = name.partition(":")
    if kind == "cuda":
        return _open_cuda(name, int(number or 0))
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError(
            "train.device = mps, but PyTorch finds no Apple GPU here.",
            f"Run on a Mac with Apple silicon, or {_USE_THE_CPU}.",
        )
    return torch.device(kind)


def _open_cuda(name: str, index: int) -> torch.device:
    if not torch.backends.cuda.is_built():
        raise InputError(
            f"train.device = {name}, but PyTorch {torch.__version__} was built without CUDA.",
            f"Install a CUDA build of it, or {_USE_THE_CPU}.",
        )
    build = f"PyTorch {torch.__version__}, built for CUDA {torch.version.cuda},"
    try:
        torch.cuda.init()  # `is_available` would not say why not
    except RuntimeError as error:
        reason = str(error).partition(". ")[0].rstrip(".")
        raise InputError(
            f"train.device = {name}, but {build} cannot start CUDA: {reason}.",
            "Check CUDA_VISIBLE_DEVICES. If nvidia-smi shows an older CUDA version, install a "
            f"PyTorch that is built for it. Or {_USE_THE_CPU}.",
        ) from None
    count = torch.cuda.device_count()
    if index >= count:
        present = ", ".join(f"cuda:{each}" for each in range(count))
        raise InputError(f"There is no device {name} here.", f"Choose from: {present}.")
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device=device)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise out_of_memory(device) from error
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise InputError(
            f"{build} has no kernels for the {device_name(device)}, "
            f"of compute capability {major}.{minor}.",
            f"Install a PyTorch that is built for sm_{major}{minor}, or {_USE_THE_CPU}.",
        ) from None
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware."""
    if device.type == "cpu":
        from llvmlite.binding import get_host_cpu_features

        return bool(get_host_cpu_features().get("avx512bf16"))
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= BFLOAT16_MAJOR


def disable_tf32() -> None:
    """Make float32 mean float32. cuDNN uses TF32 by default, and any import may turn on more."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    # From PyTorch 2.9, cuDNN's and oneDNN's operations then inherit these.
    for backend in (torch.backends, torch.backends.cudnn):
        backend.fp32_precision = "ieee"  # type: ignore[attr-defined]


def memory_in_use_mb() -> float | None:
    """The GPU memory that this process has reserved, or None if it uses none."""
    if torch.cuda.is_initialized():
        return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))) / 1e6
    if torch.backends.mps.is_available():
        return torch.mps.current_allocated_memory() / 1e6 or None
    return None


def seed_device(device: torch.device, seed: int) -> None:
    """Seed one device. `torch.manual_seed` seeds all, and takes longer than a small step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    """A tensor over the array's own memory, which is only ever read."""
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has an exception of its own for it."""
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    by_message = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return by_message or isinstance(error, torch.OutOfMemoryError)


def out_of_memory(device: torch.device) -> RunError:
    return RunError(
        f"The run is out of memory on {device}.",
        "Lower train.batch_size, model.seq_len or the model's size, or run fewer at once: --jobs.",
    )
