"""A copy of the package is edited, and run beside this one on one store."""

import shutil

import pytest

from agpt_core.base.fingerprint import code_fingerprint
from tests.support import ROOT, agpt, agpt_json, queue, sets, until


class Install:
    def __init__(self, folder):
        self.folder = folder
        for name in ("agpt_core", "agpt_tui", "presets"):
            shutil.copytree(ROOT / name, folder / name)

    def edit(self, path, old="", new="# edited\n"):
        source = (self.folder / path).read_text(encoding="utf-8")
        assert old in source
        edited = source.replace(old, new) if old else source + new
        (self.folder / path).write_text(edited, encoding="utf-8")

    def run(self, *arguments):
        return agpt_json(*arguments, environment={"PYTHONPATH": str(self.folder)})


@pytest.fixture
def other(tmp_path):
    return Install(tmp_path / "other")


@pytest.mark.slow
def test_an_edit_counts_only_for_the_runs_whose_result_it_can_change(other, tiny):
    study = ["run", "quickstart", "--arm", "real", "--arm", "wormhole", "--seeds", "1"]
    study += sets(tiny | {"synth.tokens": 5000})
    first = agpt_json(*study)
    for path in ("agpt_tui/app.py", "agpt_core/runs/reports/comparisons.py"):
        other.edit(path)
    other.edit("agpt_core/experiment/metrics.py", '"routed"', '"re-routed"')
    other.edit("agpt_core/synthesis/wormholes.py")
    real, wormhole = other.run(*study)
    assert real["code"] == first[0]["code"]
    assert wormhole["code"] != first[1]["code"]
    rebuilt = [name.rpartition("-")[0] for name, hit in wormhole["cache"].items() if not hit]
    assert rebuilt == ["wormhole-table"]
    both = ["compare", "quickstart-1", "quickstart-2"]
    assert [group["label"] for group in agpt_json(*both)] == [
        "real",
        f"wormhole code={first[1]['code'][:6]}",
        f"wormhole code={wormhole['code'][:6]}",
    ]
    assert "same settings on different code" in agpt(*both).stdout


@pytest.mark.slow
def test_a_run_is_carried_out_by_the_install_that_launched_it(other, store, tiny):
    (busy,) = queue(store, tiny | {"train.steps": 10**8})
    until(lambda: store.run(busy.id).metrics.steps)
    with (other.folder / "agpt_core" / "base" / "__init__.py").open("a", encoding="utf-8") as file:
        file.write('VERSION = "9.9"\n')
    assert other.run("build", tiny["corpus.source"])["machine"]["agpt"] == "9.9"
    assert store.run(busy.id).state == "running"


@pytest.mark.slow
def test_a_new_metric_takes_its_declaration_and_the_line_that_records_it(other, tiny):
    other.edit(
        "agpt_core/experiment/metrics.py",
        "    # Training.\n",
        '    luck = Metric[float]("luck", ".2f")\n',
    )
    other.edit(
        "agpt_core/experiment/stages/train.py",
        "        checkpoint.save()\n",
        "        checkpoint.save()\n        job.workspace.record(luck=job.config.seed / 8)\n",
    )
    other.run("run", "quickstart", "--arm", "real", "--seeds", "1,2", *sets(tiny))
    assert other.run("compare")[0]["luck"] == 3 / 16
    environment = {"PYTHONPATH": str(other.folder)}
    for command in (["compare"], ["export"], ["export", "--format", "csv"]):
        assert "luck" in agpt(*command, environment=environment).stdout


def test_a_fingerprint_follows_imports():
    router = code_fingerprint("agpt_core.synthesis.wrap:wrap")
    assert router == code_fingerprint("agpt_core.synthesis.wrap", "agpt_core.trie.radix")
    assert router != code_fingerprint("agpt_core.synthesis.wrap", "agpt_core.synthesis.wormholes")
