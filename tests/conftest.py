import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from agpt_core.experiment import kept_code
from agpt_core.experiment.config import REGISTRIES
from agpt_core.experiment.plugins import use_plugins
from agpt_core.runs import control
from agpt_core.runs.store import Store
from tests.support import TINY, prose

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

# The tests start thousands of processes, each of which would compile the package's source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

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


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has its own folder and store, and no named corpus at hand."""
    monkeypatch.setenv("AGPT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AGPT_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("AGPT_CORES", "2")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def own_plugins(monkeypatch):
    """What a test's plugins register is gone for the next, whichever test that is."""
    for registry in REGISTRIES.values():
        monkeypatch.setattr(registry, "components", dict(registry.components))
    monkeypatch.setattr(kept_code, "_homes", {})
    yield
    use_plugins(())


@pytest.fixture
def corpus(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text(prose(20_000), encoding="utf-8")
    return path


@pytest.fixture
def tiny(corpus):
    """The settings of a run that trains in a few milliseconds."""
    return {"corpus.source": str(corpus), **TINY}


@pytest.fixture
def store(home):
    store = Store(home)
    yield store
    control.wait(store, control.stop(store, store.runs()))
    store.close()
