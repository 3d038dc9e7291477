"""This machine's NVIDIA GPUs, through NVML. A query allocates no GPU memory."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
BFLOAT16_MAJOR = 8
"""The compute capability from which a GPU multiplies bfloat16 in hardware."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    total_memory: int
    free_memory: int
    is_shareable: bool = True
    """False in exclusive compute mode, which allows one process at a time."""
    has_bfloat16: bool = True


_UNUSABLE = Gpu("", 0, 0)
"""Keeps the number of a GPU that is in MIG mode, or that answers no query."""


@functools.cache
def _has_driver() -> bool:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def machine_gpus() -> list[Gpu]:
    """In the order of `nvidia-smi`. Empty if there is no driver."""
    import pynvml

    try:
        return list(map(_gpu, range(pynvml.nvmlDeviceGetCount()))) if _has_driver() else []
    except pynvml.NVMLError:
        return []


def _gpu(number: int) -> Gpu:
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(number)
        with contextlib.suppress(pynvml.NVMLError):  # most GPUs have no such mode
            if pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
                return _UNUSABLE
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        return Gpu(
            pynvml.nvmlDeviceGetUUID(handle),
            memory.total,
            memory.free,
            pynvml.nvmlDeviceGetComputeMode(handle) == pynvml.NVML_COMPUTEMODE_DEFAULT,
            pynvml.nvmlDeviceGetCudaComputeCapability(handle)[0] >= BFLOAT16_MAJOR,
        )
    except pynvml.NVMLError:
        return _UNUSABLE


def visible_gpus(gpus: Sequence[Gpu], listed: str | None) -> list[Gpu]:
    """`listed` is a value of CUDA_VISIBLE_DEVICES. CUDA reads it up to the first bad entry."""
    if listed is None:
        return [gpu for gpu in gpus if gpu != _UNUSABLE]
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
    return visible_gpus(visible, None)
