"""What the releases from 0.2.0 on wrote opens whole. `released/write.py` says how it was made.

Every expected value is one that the release itself printed.
"""

import csv
import itertools
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agpt_core.base.workspace import Workspace
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.from_files import scoring_settings, training_settings
from agpt_core.experiment.pipeline import run_pipeline
from agpt_core.experiment.plugins import use_plugins
from agpt_core.experiment.presets import load_preset
from agpt_core.experiment.settings import merge
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.models.generation import generate
from agpt_core.runs import control
from agpt_core.runs.reports.diff import ran_other_code
from agpt_core.runs.store.inputs import located_config
from tests.support import ROOT, TINY, agpt, agpt_json, losses, run_here, weights
from tests.support.released import holds, row_holds

RELEASED = ROOT / "tests" / "released"
LAB = "/srv/lab"
EXPECTED = {
    file.parent.name: json.loads(file.read_bytes())
    for file in sorted(RELEASED.glob("*/expected.json"))
    if file.parent.name != "0.1.0"
}
ROUNDING = 1e-3  # another CPU rounds otherwise


def only(release):
    return pytest.mark.parametrize("release", [release])


each_model = pytest.mark.parametrize(
    ("release", "run_id"),
    [(release, run_id) for release in EXPECTED for run_id in EXPECTED[release]["generated"]],
)


@pytest.fixture(params=EXPECTED)
def release(request):
    return request.param


@pytest.fixture(autouse=True)
def home(home, tmp_path, release):
    shutil.copytree(RELEASED / release, tmp_path, dirs_exist_ok=True)
    return home


@pytest.fixture
def expected(release):
    return EXPECTED[release]


@pytest.fixture
def runs(expected):
    return {run["id"]: run for run in expected["runs"]}


@pytest.fixture
def models(runs, expected):
    return {runs[run_id]["arm"]: run_id for run_id in expected["generated"]}


@pytest.fixture
def plugins(tmp_path):
    files = [str(file) for file in sorted(tmp_path.glob("*.py"))]
    use_plugins(files)
    return files


def assert_same_score(now, before):
    if now.get("oov_words") and "oov_words" not in before:
        # 0.2.0 scored those, so its figure is of another text.
        assert now["positions"] + now["oov_words"] == before["positions"]
        assert now["scored_sha256"] != before["scored_sha256"]
        return
    assert now["nll"] == pytest.approx(before["nll"], rel=ROUNDING)
    for name in ("positions", "scored_sha256", "seen"):
        assert now[name] == before[name], name


def test_every_run_is_listed_as_it_was(release, runs):
    listed = agpt_json("runs")
    assert [run["id"] for run in listed] == list(runs)
    if release == "0.2.0":
        (rich,) = (run["config"]["model"] for run in listed if run["arm"] == "rich")
        assert rich["contexts"] == "rich-v1"  # the same model, under today's name for it
        rich["contexts"] = "rich"
    for run in listed:
        assert holds(run, runs[run["id"]]), run["id"]


@pytest.mark.parametrize("experiment", ["study-1", "study-5"], ids=["study", "search"])
def test_its_comparisons_are_the_same(experiment, expected):
    groups = zip(agpt_json("compare", experiment), expected["comparisons"][experiment], strict=True)
    for now, before in groups:
        assert row_holds(now, before)


def test_the_seeds_of_its_launches_are_known(store):
    runs = store.runs("study-1")
    rows = [run.row for run in runs]
    assert [run.launched_seeds for run in runs] == [rows.count(row) for row in rows]
    assert max(run.launched_seeds for run in runs) > 1


def test_it_exports(tmp_path, expected, runs):
    table = agpt("export", "study-1", "--format", "csv").stdout
    now, before = (csv.DictReader(text.splitlines()) for text in (table, expected["table"]))
    for row, old_row in zip(now, before, strict=True):
        assert row_holds(row, old_row)
    agpt("export", "study-5", "--what", "winner", "--out", "tuned.toml")
    tuned = load_preset("tuned.toml")
    winner = runs["study-5.4"]["config"]["train"]["lr"]
    assert merge(tuned.settings, tuned.arms["tuned"].settings)["train.lr"] == winner
    agpt("export", "sample-3.1", "--out", "again.txt")
    assert (tmp_path / "again.txt").read_bytes() == (tmp_path / "sample.txt").read_bytes()


@each_model
def test_its_checkpoints_write_the_same_text(home, run_id, plugins, expected):
    checkpoint = read_checkpoint(home / "runs" / run_id / CHECKPOINT_FILE)
    text = generate(checkpoint.model(), checkpoint.tokenizer(), tokens=20, temperature=0)
    assert "".join(text) + "\n" == expected["generated"][run_id]


@each_model
def test_its_checkpoints_score_their_own_text_and_another_as_they_did(
    home, tmp_path, run_id, expected, runs, plugins
):
    own = runs[run_id]["config"]["corpus"]["source"].replace(LAB, str(tmp_path))
    texts = {
        own: runs[run_id]["metrics"],
        str(tmp_path / "other.txt"): expected["other_text"][run_id],
    }
    for source, before in texts.items():
        given = {"corpus.source": source}
        implied = scoring_settings(home / "runs" / run_id / CHECKPOINT_FILE, given, Workspace())
        scored = run_here(implied | given, tmp_path / "eval", plugins=plugins)
        assert_same_score(scored.metrics, before)


@only("0.2.0")
def test_its_plugin_runs_only_while_its_file_is_unchanged(home, tmp_path, expected, runs, models):
    with closing(sqlite3.connect(home / "store.sqlite")) as connection, connection:
        connection.execute("UPDATE runs SET config = replace(config, ?, ?)", (LAB, str(tmp_path)))
        sql = "UPDATE experiments SET preset = replace(preset, ?, ?)"
        connection.execute(sql, (LAB, str(tmp_path)))
    written = agpt("generate", models["plugin"], "--tokens", 20, "--temperature", 0).stdout
    assert written == expected["generated"][models["plugin"]]
    with (tmp_path / "unigram.py").open("a", encoding="utf-8") as plugin:
        plugin.write("open('ran', 'w')")
    experiment = runs[models["plugin"]]["experiment"]
    for command in (("generate", models["plugin"]), ("run", experiment)):
        assert "code is gone" in agpt(*command, status=2).stderr
    assert not (tmp_path / "ran").exists()


@only("0.3.0")
def test_its_plugin_runs_from_the_snapshot(tmp_path, expected, models):
    (tmp_path / "unigram.py").unlink()
    written = agpt("generate", models["plugin"], "--tokens", 20, "--temperature", 0).stdout
    assert written == expected["generated"][models["plugin"]]
    agpt("checkout", models["plugin"], "--out", "back")
    original = RELEASED / "0.3.0" / "unigram.py"
    assert (tmp_path / "back" / "unigram.py").read_bytes() == original.read_bytes()


@only("0.3.0")
def test_its_history_is_the_same(expected):
    assert holds(agpt_json("history", "tried-10"), expected["history"])


@only("0.3.0")
def test_its_run_keeps_the_checkpoint_that_it_started_from(store):
    parent = weights(store.run("study-1.1").folder)
    control.remove(store, store.runs("study-1"))
    start = Path(located_config(store.run("train-9.1")).settings["model.init"])
    assert weights(start.parent) == parent


def test_its_sample_still_brings_its_source(tmp_path):
    settings = training_settings("sample.txt", None, TINY, Workspace())
    assert settings["corpus.source"] == "gutenberg-5m"
    assert run_here(settings | TINY, tmp_path / "run").metrics.seen == "unseen"


def test_its_bundle_imports_into_a_new_store(tmp_path, monkeypatch, expected, runs):
    monkeypatch.setenv("AGPT_HOME", str(tmp_path / "new"))
    for run in agpt_json("import", "study.agpt"):
        assert holds(run["metrics"], runs[run["id"]]["metrics"])
        imported = read_checkpoint(tmp_path / "new" / "runs" / run["id"] / CHECKPOINT_FILE)
        assert imported.tokenizer().size == run["metrics"]["vocab_size"]
    groups = zip(agpt_json("compare", "study-1"), expected["comparisons"]["study-1"], strict=True)
    for now, before in groups:
        assert row_holds(now, before)


@pytest.mark.parametrize("preset", ["pinned.toml", "study-1"])
def test_its_pinned_preset_and_its_stored_one_give_the_same_scores(preset, runs):
    before = [run for run in runs.values() if run["experiment"] == "study-1"]
    for now, old in zip(agpt_json("run", preset), before, strict=True):
        assert_same_score(now["metrics"], old["metrics"])


@pytest.mark.parametrize(("release", "rich"), [("0.2.0", "rich-v1"), ("0.3.0", "rich")])
def test_its_rich_experiment_is_launched_again_with_the_same_model(store, rich):
    arms = store.experiment("kinds-2").pinned_preset(store.runs("kinds-2")).arms
    contexts = {name: arms[name].settings["model.contexts"] for name in ("basic", "rich")}
    assert contexts == {"basic": "basic", "rich": rich}


def test_a_run_is_extended_as_it_was(runs):
    agpt("rm", "study-4.2")
    *_, run = agpt_json("extend", "study-4", "--steps", 10)
    assert_same_score(run["metrics"], runs["study-4.2"]["metrics"])


def test_its_bpe_model_trains_on_with_the_same_vocabulary(runs, models):
    parent = runs[models["bpe"]]["metrics"]
    *_, run = agpt_json("extend", models["bpe"], "--steps", 5)
    assert (run["metrics"]["steps"], run["metrics"]["positions"]) == (25, parent["positions"])


def test_its_rich_run_trains_as_it_did(store, tmp_path, runs, models):
    run = store.run(models["rich"])
    workspace = RunWorkspace(tmp_path, Cache(tmp_path), lambda _: None)
    run_pipeline(run.config, workspace)
    assert_same_score(workspace.metrics, runs[run.id]["metrics"])


def test_a_stopped_run_resumes_to_where_its_unbroken_twin_ended(store, runs):
    before = losses(store, "study-7.1")["train"]
    assert before
    (run,) = agpt_json("resume", "study-7.1")
    assert_same_score(run["metrics"], runs["study-6.1"]["metrics"])
    after = losses(store, "study-7.1")["train"]
    assert after[: len(before)] == before
    assert [step for step, _ in after] == list(range(1, 2501))


def test_no_two_runs_of_one_release_are_said_to_have_run_other_code(store):
    runs = store.runs()
    assert len({run.code for run in runs}) > 2
    assert not [(a.id, b.id) for a, b in itertools.combinations(runs, 2) if ran_other_code(a, b)]
