"""GPUs for a machine that has none: a stand-in for the driver, and a model that ignores them."""

import json
import os
from pathlib import Path

PRETEND_PLUGIN = Path(__file__).with_name("plugin.py")
ON_PRETEND_GPU = {"model.kind": "pretend", "train.device": "cuda"}


def pretend_gpus(folder, free_mb, total_mb=2000):
    """The environment in which processes see one GPU for each entry. A later call changes them."""
    listed = folder / "gpus.json"
    gpus = [{"total": total_mb * 10**6, "free": free * 10**6} for free in free_mb]
    listed.write_text(json.dumps(gpus), encoding="utf-8")
    paths = [str(Path(__file__).with_name("driver")), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PRETEND_GPUS": str(listed)}
