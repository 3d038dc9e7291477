"""The few calls that agpt makes of NVIDIA's library, answered from a file."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

NVML_COMPUTEMODE_DEFAULT = 0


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
    return SimpleNamespace(**_gpus()[number])


def nvmlDeviceGetComputeMode(_):
    return NVML_COMPUTEMODE_DEFAULT
