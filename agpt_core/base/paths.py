"""The folders that agpt uses, each set by an environment variable."""

import os
from pathlib import Path

import platformdirs


def _from_environment(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def home_dir() -> Path:
    """The store, the runs' folders and the artifact cache."""
    return _from_environment("AGPT_HOME", platformdirs.user_data_path("agpt"))


def data_dir() -> Path:
    """The named corpora."""
    return _from_environment("AGPT_DATA", platformdirs.user_cache_path("agpt") / "corpora")


def kernel_dir() -> Path:
    """Compiled kernels, shared by every store."""
    return _from_environment("AGPT_KERNELS", platformdirs.user_cache_path("agpt") / "kernels")
