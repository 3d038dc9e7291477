import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

SHARED = Path(__file__).parents[2] / "shared"


def _shared_folder(name):
    if not (SHARED / name).is_dir():
        pytest.skip(f"needs the {name} folder of ../shared")
    return SHARED / name


@pytest.fixture(scope="session")
def corpora():
    """The folder of real texts."""
    return _shared_folder("corpora")


@pytest.fixture(scope="session")
def reference():
    """The folder of checkpoints and losses from the original trainer."""
    return _shared_folder("reference")


@pytest.fixture(scope="session")
def shakespeare(corpora):
    return (corpora / "tinyshakespeare.txt").read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has a store of its own and an empty folder of named corpora."""
    monkeypatch.setenv("AGPT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AGPT_DATA", str(tmp_path / "data"))
    return tmp_path / "home"
