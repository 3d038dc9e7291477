"""This machine's NVIDIA GPUs, through NVML. A query allocates no GPU memory."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    uuid: str
    total_memory: int
    free_memory: int
    is_shareable: bool = True
    """False in exclusive compute mode, which allows one process at a time."""


@functools.cache
def _has_driver() -> bool:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def machine_gpus() -> list[Gpu]:
    """In the order of `nvidia-smi`. Empty if there is no driver, or any query fails."""
    import pynvml

    try:
        return list(map(_gpu, range(pynvml.nvmlDeviceGetCount()))) if _has_driver() else []
    except pynvml.NVMLError:
        return []


def _gpu(number: int) -> Gpu:
    import pynvml

    handle = pynvml.nvmlDeviceGetHandleByIndex(number)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    is_shareable = pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_DEFAULT
    return Gpu(pynvml.nvmlDeviceGetUUID(handle), memory.total, memory.free, is_shareable)


def visible_gpus(gpus: Sequence[Gpu], listed: str | None) -> list[Gpu]:
    """`listed` is a value of CUDA_VISIBLE_DEVICES. CUDA reads it up to the first bad entry."""
    if listed is None:
        return list(gpus)
    visible = []
    for entry in map(str.strip, listed.split(",")):
        named = [
            gpu
            for number, gpu in enumerate(gpus)
            if entry == str(number) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))
        ]
        if len(named) != 1:
            break
        visible += named
    return visible
