"""The import graph: no cycles, and no heavy library in a light process."""

import graphlib
import subprocess
import sys

import grimp
import pytest

from agpt_core.base import fingerprint

HEAVY = {"numba", "scipy", "optuna", "matplotlib", "torch", "duckdb"}


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("agpt_core", "agpt_tui", cache_dir=None)


def test_no_module_imports_itself_even_lazily_or_for_typing(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises on a cycle
    assert order.index("agpt_core.base") < order.index("agpt_core")


def test_the_modules_left_out_of_fingerprints_exist(graph):
    assert graph.modules >= fingerprint._EXCLUDED


@pytest.mark.parametrize(
    ("module", "also_unwanted"),
    [
        ("agpt_tui.cli.main", {"numpy", "pydantic", "textual"}),
        ("agpt_core.runs.queue.supervisor", {"numpy", "pydantic"}),
        ("agpt_core.runs.queue.worker", set()),
        ("agpt_tui.cli.launching", {"textual"}),
        ("agpt_tui.app", {"numpy", "pydantic"}),
    ],
)
def test_a_process_starts_without_heavy_libraries(module, also_unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not (HEAVY | also_unwanted).intersection(loaded)
