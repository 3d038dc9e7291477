"""The few calls that agpt makes of NVIDIA's library, answered from a file."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

NVML_COMPUTEMODE_DEFAULT = 0
NVML_DEVICE_MIG_ENABLE = 1


class NVMLError(Exception):
    pass


def _gpus():
    return json.loads(Path(os.environ["PRETEND_GPUS"]).read_bytes())


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetHandleByIndex(number):
    return number


def nvmlDeviceGetUUID(number):
    return f"GPU-{number}"


def nvmlDeviceGetMemoryInfo(number):
    if _gpus()[number].get("is_lost"):
        raise NVMLError
    return SimpleNamespace(**_gpus()[number])


def nvmlDeviceGetMigMode(number):
    if "mig" not in _gpus()[number]:
        raise NVMLError  # not supported
    return [_gpus()[number]["mig"]] * 2


def nvmlDeviceGetCudaComputeCapability(number):
    return _gpus()[number].get("capability", (8, 0))


def nvmlDeviceGetComputeMode(_):
    return NVML_COMPUTEMODE_DEFAULT
