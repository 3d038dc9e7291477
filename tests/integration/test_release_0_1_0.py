"""What release 0.1.0 wrote opens whole. `released/0.1.0/write.py` says how it was made."""

import json
import shutil
import sqlite3

import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.locks import process_lock
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.models.generation import generate
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.curves import Curves
from agpt_core.runs.reports.export import Selection, export_runs
from agpt_core.runs.store import Store
from agpt_tui.draft import draft_of
from tests.support import ROOT, TINY, agpt, agpt_json, losses, sets
from tests.support.released import holds, row_holds

RELEASED = ROOT / "tests" / "released" / "0.1.0"
EXPECTED = json.loads((RELEASED / "expected.json").read_bytes())
RUNS = {run["id"]: run for run in EXPECTED["runs"]}


@pytest.fixture
def home(home, tmp_path):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    return home


def test_every_run_is_listed_as_it_was(store):
    listed = agpt_json("runs")
    assert [run["id"] for run in listed] == list(RUNS)
    assert {run["state"] for run in listed} == {"done", "failed", "stopped"}
    for run in listed:
        assert holds(run, RUNS[run["id"]]), run["id"]
    assert len(Curves(store, "study-1.1").read()["train"]) == 40
    assert "perplexity 4.1859" in agpt("show", "study-1.1").stdout


def test_its_comparison_is_the_same():
    for now, before in zip(agpt_json("compare", "study-1"), EXPECTED["comparison"], strict=True):
        assert row_holds(now, before)


def test_it_exports(store, tmp_path):
    study = Selection(store, store.runs("study-1"))
    assert "| ngram | exact | 2.02 |" in export_runs(study, None)
    assert export_runs(study, None, what="curves", format_="csv").count(",train,") == 4 * 40
    export_runs(Selection(store, store.runs("sample-4")), tmp_path / "again.txt")
    assert (tmp_path / "again.txt").read_bytes() == (RELEASED / "sample.txt").read_bytes()
    vocab_size = RUNS["study-1.1"]["metrics"]["vocab_size"]
    for name in ("a.model", "a.safetensors"):
        export_runs(Selection(store, [store.run("study-1.1")]), tmp_path / name)
        assert read_checkpoint(tmp_path / name).tokenizer().size == vocab_size


@pytest.mark.parametrize("run_id", EXPECTED["generated"])
def test_its_checkpoints_write_the_same_text(home, run_id):
    checkpoint = read_checkpoint(home / "runs" / run_id / CHECKPOINT_FILE)
    text = generate(checkpoint.model(), checkpoint.tokenizer(), tokens=20, temperature=0)
    assert "".join(text) + "\n" == EXPECTED["generated"][run_id]


def test_a_stopped_run_resumes_to_where_its_unbroken_twin_ended(store):
    before = losses(store, "study-7.1")["train"]
    (run,) = agpt_json("resume", "study-7.1")
    twin = RUNS["study-6.1"]["metrics"]
    assert run["metrics"]["ppl"] == pytest.approx(twin["ppl"], rel=1e-3)  # another CPU rounds
    assert run["metrics"]["scored_sha256"] == twin["scored_sha256"]
    after = losses(store, "study-7.1")["train"]
    assert after[: len(before)] == before
    assert [step for step, _ in after] == list(range(1, 6001))
    assert run["code"].startswith("0.1.0+")


def test_its_sample_still_brings_its_source():
    run = agpt_json("train", "sample.txt", *sets(TINY))
    assert (run["config"]["corpus"]["source"], run["metrics"]["seen"]) == ("gutenberg-5m", "unseen")


def test_later_seeds_stand_apart_until_they_are_pooled(store):
    plan = make_plan(store.experiment("study-1").load_preset(), Overrides({}, {}, ("real",), (3,)))
    runs = store.runs("study-1") + control.wait(store, control.launch(store, plan))
    apart = [len(group.runs) for group in compare(runs).groups if group.arm == "real"]
    assert apart == [2, 1]
    assert len(compare(runs, pool_code=True).groups[0].runs) == 3
    table = agpt("compare", "study-1", runs[-1].id, "--pool-code").stdout
    assert "Seeds from different code are pooled in real (0.1.0, " in table


def test_it_is_not_upgraded_under_its_own_supervisor(home):
    with process_lock(home, "supervisor"), pytest.raises(InputError, match="older agpt"):
        Store()
    assert Store().count() == len(RUNS)


def test_its_experiments_forget_the_split_that_their_protocol_implied(home):
    with sqlite3.connect(home / "store.sqlite") as connection:
        sql = "UPDATE experiments SET preset = replace(preset, ?, ?) WHERE id = 'study-2'"
        connection.execute(sql, ('"heldout"', '"validation"'))
        connection.execute(sql, ('"corpus.validation": false', '"corpus.validation": true'))
    preset = Store().experiment("study-2").load_preset()
    assert make_plan(preset).runs[0].config.corpus.validation
    (heldout,) = make_plan(preset, Overrides({"eval.protocol": "heldout"})).runs
    assert not heldout.config.corpus.validation


def test_its_experiment_and_its_runs_are_cloned_to_read_plain_text(store):
    for run in (None, store.run("study-1.1")):
        draft = draft_of(store, store.experiment("study-1"), run)
        assert draft.settings("real")["corpus.format"] == "text"
