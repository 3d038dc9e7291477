"""A transformer that says which GPU it was given, and then trains on the CPU."""

import os
import sys
from dataclasses import replace

from agpt_core.models.kinds import MODELS

MODELS.register(replace(MODELS["transformer"], name="pretend"))

if any(word.startswith("agpt_core.runs.queue.") for word in sys.orig_argv):
    import torch

    from agpt_core.models.pytorch import model
    from agpt_core.training.pytorch.engine import TorchEngine

    print("given", os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True)
    model.open_device = lambda _: torch.device("cpu")
    TorchEngine.device_memory_mb = lambda _: 123.0
