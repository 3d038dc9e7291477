"""Searches, through real processes, and the sampler alone on known functions."""

import itertools
import math
import os
import random
import signal

import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.locks import is_held
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Arm, Preset, parse_preset, preset_toml
from agpt_core.experiment.search import Range, SearchOverrides, edge_of, parse_space, plan_search
from agpt_core.runs import control
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.reports.export import export_runs
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.search import launch_search
from agpt_core.runs.search.proposals import Observation, suggestions
from tests.support import agpt, agpt_json, sets, until
from tests.support.processes import kill, ours, start_in_terminal

RATES = {"train.lr": "1e-5..1:log"}


def start_search(store, settings, space=RATES, trials=8, **preset):
    wanted = SearchOverrides(space, trials)
    preset = Preset(name="test", seeds=[1, 2], settings=settings, **preset)
    return launch_search(store, plan_search(preset, Overrides(), wanted, workers=2))


def findings(store, runs):
    runs = control.wait(store, runs)
    return Findings.of(store.experiment(runs[0].experiment), runs)[0]


def story(found):
    return [(run.point, run.state, run.metrics.steps, run.metrics.nll) for run in found.trials]


@pytest.fixture
def poor_start(tiny):
    return tiny | {"train.lr": 1e-4, "train.steps": 100}


@pytest.mark.slow
def test_neither_the_held_out_text_nor_a_kill_changes_a_trial(store, poor_start, corpus, tmp_path):
    first = findings(store, start_search(store, poor_start))
    assert first.experiment.search_state == "done"
    assert {run.state for run in first.trials} == {"done", "pruned"}
    assert all(run.metrics.steps < 100 for run in first.trials if run.state == "pruned")
    assert {run.config.protocol for run in first.trials} == {"validation"}

    text = corpus.read_text(encoding="utf-8")
    garbled = text[:18_000] + "".join(random.Random(0).sample(text[18_000:], 2000))
    (tmp_path / "garbled.txt").write_text(garbled, encoding="utf-8")
    runs = start_search(store, poor_start | {"corpus.source": str(tmp_path / "garbled.txt")})
    until(lambda: len(store.runs("test-2")) >= 4)
    kill(ours(store.home))
    second = findings(store, runs)
    assert story(second) == story(first)
    assert second.best.point == first.best.point
    assert second.confirmation[0].metrics.nll > first.confirmation[0].metrics.nll

    export_runs(Selection(store, store.runs("test-1")), tmp_path / "a.svg", what="search")
    assert "best so far" in (tmp_path / "a.svg").read_text(encoding="utf-8")


@pytest.mark.slow
def test_tune_confirms_its_winner_on_fresh_seeds_and_prints_its_preset(poor_start, tmp_path):
    search = "[search]\ntrials = 3\ntrain.lr = '1e-4..3e-3:log'\n"
    (tmp_path / "a.toml").write_text(f"seeds = [0, 1]\n{search}", encoding="utf-8")
    printed = agpt("tune", "a.toml", *sets(poor_start), "--set", "train.lr=1e-5", status=2).stderr
    assert "nothing to search" in printed

    del poor_start["train.lr"]
    (tmp_path / "a.toml").write_text(f"seeds = [0, 1]\ntrain.lr = 1e-5\n{search}", "utf-8")
    printed = agpt("tune", "a.toml", *sets(poor_start)).stdout
    runs = agpt_json("runs")
    trials, confirmation = runs[:3], runs[3:]
    assert {run["seed"] for run in trials} == {2}
    assert [(run["arm"], run["seed"]) for run in confirmation] == [
        (arm, seed) for seed in (0, 1) for arm in ("start", "winner")
    ]
    for run in confirmation:  # as a fresh run would, they train on the validation slice too
        assert (run["metrics"]["protocol"], run["config"]["corpus"]["validation"]) == (
            "heldout",
            False,
        )
    assert "better" in printed
    assert "too few seeds" not in printed

    best = min(trials, key=lambda run: run["metrics"]["nll"])["point"]["train.lr"]
    winner = agpt("export", "--what", "winner").stdout
    assert winner in printed
    (planned, _) = make_plan(parse_preset(winner, "tuned", tmp_path)).runs
    assert planned.config.train.lr == best == confirmation[1]["config"]["train"]["lr"]
    assert "[search]" in agpt("presets", "a-1").stdout


def test_a_stopped_search_waits_and_resumes_and_a_diverged_trial_is_poor(store, tiny):
    runs = start_search(store, tiny, {"train.lr": [1e30, 1e-3, 1e-2]}, trials=9)
    control.wait(store, control.stop(store, runs))
    assert findings(store, runs).experiment.search_state == "stopped"
    assert not store.ids("queued")
    printed = agpt("resume", "test-1").stdout
    found = findings(store, runs)
    assert {run.point["train.lr"]: run.state for run in found.trials} == {
        1e30: "failed",
        1e-3: "done",
        1e-2: "done",
    }
    assert "no more than these 3" in printed
    assert found.best.point == {"train.lr": 1e-2}


@pytest.mark.skipif(os.name != "posix", reason="it needs a hang-up signal")
def test_a_search_goes_on_when_its_terminal_is_closed(store, tiny):
    space = ["--space", "train.lr=1e-3..1e-1:log", "--trials", "3", "--seeds", "1,2"]
    command = start_in_terminal("tune", "fast", *sets(tiny), *space)
    until(lambda: is_held(store.home, "search-fast-1"))
    os.killpg(command.pid, signal.SIGHUP)
    assert command.wait() == -signal.SIGHUP
    until(lambda: not store.searching(), pause=0.1)  # which wakes nothing
    assert store.experiment("fast-1").search_state == "done"
    assert len(store.runs()) == 3 + 4


def test_a_search_in_which_every_trial_diverges_fails_with_the_reason(store, tiny):
    found = findings(store, start_search(store, tiny, {"train.lr": "1e29..1e30"}, trials=1))
    assert found.experiment.search_state == "failed"
    assert "non-finite" in found.experiment.search_error


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"train.lr": "1..0.1"}, "must be the lower"),
        ({"train.lr": "0..1:log"}, "starts above 0"),
        ({"train.lr": "0..1"}, "train.lr = 0.0 is impossible"),
        ({"train.lr": "1e-3..1e-1:lin"}, "only :log"),
        ({"train.lr": "1e-300..1e300:log"}, "too wide"),
        ({"train.steps": "1..1e300"}, "too wide"),
        ({"train.steps": "5,9", "train.seconds": "1,2"}, "train.steps cannot be searched together"),
        ({"train.epochs": "1,2", "train.steps": "5,9"}, "train.steps cannot be searched together"),
        ({"train.lr": "a..b"}, "two numbers"),
        ({"train.lr": "0.1"}, "nothing to choose"),
        ({"train.rl": "1,2"}, "Did you mean train.lr"),
        ({"model.n_layers": "1.5..3"}, "whole numbers"),
        ({"model.norm": "layer,batch"}, "batch is impossible"),
        ({"corpus.holdout": "0.1,0.2"}, "one text"),
        ({"train.threads": "1,2"}, "changes no score"),
        ({"model.order": "2..9"}, "No trial would use model.order"),
        ({"corpus.tokenizer": "char,word"}, "vocabulary of words"),
    ],
)
def test_a_space_that_cannot_work_is_refused(space, message):
    with pytest.raises(InputError, match=message):
        plan_search(Preset(name="test"), Overrides(), SearchOverrides(space), workers=1)


def test_a_space_reads_the_same_as_typed_and_as_toml():
    typed = parse_space({"train.lr": " 1e-3 .. 0.1 : LOG", "model.d_model": "[32, 64, 32]"})
    assert typed == {"train.lr": Range(low=1e-3, high=0.1, log=True), "model.d_model": [32, 64]}
    assert parse_space({"model.d_model": [32, 64]})["model.d_model"] == [32, 64]


@pytest.mark.parametrize(
    ("written", "value", "edge"),
    [
        ("1e-5..1:log", 2e-5, "low"),
        ("1e-5..1:log", 0.01, None),
        ("1e-5..1:log", 0.5, "high"),
        ("0.1,0.3,0.2", 0.3, "high"),
        ("0.1,0.3,0.2", 0.2, None),
        ("0..0.5", 0.01, None),
    ],
)
def test_a_winner_at_the_edge_of_its_range_is_noticed(written, value, edge):
    (dimension,) = parse_space({"train.weight_decay": written}).values()
    assert edge_of(dimension, value) == edge


def test_the_sampler_closes_in_on_a_narrow_optimum():
    space = parse_space(RATES)
    misses = []
    for seed in range(10):
        observed = []
        for _ in range(12):
            (point,) = itertools.islice(suggestions(space, observed, seed), 1)
            miss = abs(math.log10(point["train.lr"] / 0.02))
            observed.append(Observation(point, miss if point["train.lr"] < 0.3 else None))
        misses.append(min(seen.objective for seen in observed if seen.objective is not None))
    assert sorted(misses)[-2] < 0.15  # decades. Twelve points at random miss by 0.2 on average.


@pytest.mark.slow
def test_each_arm_gets_the_same_search_and_the_winners_share_a_table(store, tiny, tmp_path):
    arms = {
        "untuned": Arm(settings={"train.lr": 1e-5}),
        "idea": Arm(settings={"train.lr": 0.02, "model.mlp": "gelu"}),
        "counts": Arm(settings={"model.kind": "ngram", "model.order": 2}),
    }
    preset = Preset(name="arms", settings=tiny, arms=arms, baseline="untuned", seeds=[1, 2])
    (tmp_path / "arms.toml").write_text(preset_toml(preset), encoding="utf-8")
    done = agpt(
        "tune", "arms.toml", "--each-arm", "--space", "train.lr=1e-4..3e-2:log", "--trials", 3
    )
    assert "The arm counts uses no searched key" in done.stderr
    trials = {arm: [r for r in store.runs() if r.trial and r.arm == arm] for arm in arms}
    assert [run.point for run in trials["untuned"]] == [run.point for run in trials["idea"]]
    assert [len(trials[arm]) for arm in arms] == [3, 3, 0]
    assert {run.config.protocol for run in trials["idea"]} == {"validation"}
    tuned = parse_preset(agpt("export", "--what", "winner").stdout, "tuned", tmp_path)
    planned = {run.arm: run.config.train.lr for run in make_plan(tuned).runs}
    for arm in ("untuned", "idea"):
        best = min((r for r in trials[arm] if r.state == "done"), key=lambda r: r.metrics.nll)
        confirmed = [run for run in store.runs() if run.arm == arm and not run.trial]
        found = [(run.seed, run.config.settings["train.lr"]) for run in confirmed]
        assert found == [(1, best.point["train.lr"]), (2, best.point["train.lr"])]
        assert planned[arm] == best.point["train.lr"]
        assert f"Trials of {arm}" in done.stdout
    rows = {row["arm"]: row for row in agpt_json("compare") if row["protocol"] == "heldout"}
    assert (
        rows["idea"]["compared_with"] == rows["counts"]["compared_with"] == rows["untuned"]["label"]
    )
    assert abs(rows["idea"]["delta_percent"]) < 10
    assert "protocol" not in rows["idea"]["label"]
    agpt("export", "--what", "search", "--out", "search.png")
    agpt("export", "--out", "arms.agpt")
    agpt("import", "arms.agpt", environment={"AGPT_HOME": str(tmp_path / "other")})
