"""The Monitor screen."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.runs.comparison import compare
from agpt_core.runs.curves import CurveCache
from agpt_tui.app import AgptApp
from agpt_tui.charts.losses import View, loss_plot
from agpt_tui.screens.form import FormScreen
from agpt_tui.widgets.monitor import SceneBuilder
from tests.support import queue
from tests.support.in_process import start_no_process, work
from tests.support.made_up import add_experiment
from tests.support.pilot import at_rest, fill, screen_text, see, set_key, settle


@pytest.mark.slow
async def test_runs_from_elsewhere_appear_outlive_the_app_and_can_be_managed(store, tiny):
    async with AgptApp(store).run_test() as pilot:
        await pilot.press("2")
        await see(pilot.app, "No runs yet")
        (run,) = queue(store, tiny | {"train.steps": 10**8})
        await see(pilot.app, "ms/step", "● default")
        await pilot.press("q")
    assert store.run(run.id).state == "running"
    app = AgptApp(store)
    async with app.run_test(notifications=True) as pilot:
        await see(app, "ms/step")
        await pilot.press("d", "y")
        await see(app, "still active")
        await pilot.press("escape", "s")
        await settle(app, lambda: app.snapshot.runs[run.id].state == "stopped")
        await pilot.press("r")
        await settle(app, lambda: store.run(run.id).attempt == 2)
        os.kill(store.run(run.id).pid, 9)
        await see(app, "interrupted")
        await pilot.press("down", "c")
        await settle(app, lambda: isinstance(app.screen, FormScreen))
        await set_key(pilot, "train.lr", "1e30")
        await pilot.press("ctrl+r")
        await see(app, "test-2", "non-finite")
        await pilot.press("slash", *"interr", "enter")
        await settle(app, lambda: app.screen.list.rows == ["test-1", "test-1.1"])
        await pilot.press("d", "enter")
        assert store.run(run.id)
        await pilot.press("d", "y")
        await settle(app, lambda: store.ids() == ["test-2.1"])


async def test_a_bridge_shows_its_own_live_loss(store, tiny):
    queue(store, tiny | {"synth.method": "attention-bridge", "synth.bridge_steps": 10**6})
    async with AgptApp(store).run_test(size=(140, 40)) as pilot:
        await see(pilot.app, "The bridge's loss", "training the bridge")


async def test_the_monitor_opens_at_the_experiment_picked_in_compare(store):
    add_experiment(store, {"a": {}}, lambda *_: 7, name="older")
    add_experiment(store, {"a": {}}, lambda *_: 7, seeds=range(40))
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "study-2", "baseline")
        app.screen.query_one("#experiment").value = "older-1"
        await settle(app, lambda: app.experiment == "older-1")
        await pilot.press("2")
        await settle(app, lambda: "▾ older-1" in screen_text(app), timeout=15)


async def test_a_chart_that_fails_shows_its_error_and_recovers(store, study, monkeypatch):
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("2")
        await see(app, "■ wrap depth=4")
        with monkeypatch.context() as patch:
            patch.setattr("agpt_tui.widgets.monitor.loss_plot", lambda *_: 1 / 0)
            await pilot.press("m")
            await see(app, "could not be drawn", "ZeroDivisionError")
        await pilot.press("m")
        await see(app, "step")
        assert "ZeroDivisionError" not in await at_rest(pilot)


async def test_one_finished_run_shows_its_score_and_no_scale(store):
    add_experiment(store, {"alone": {}}, lambda *_: 7.25, seeds=[1], steps=20)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("2")
        await see(app, "Held-out perplexity")
        assert [s.text.split() for s in app.screen.scores.strips if s.text.strip()] == [
            ["●", "alone", "7.25"]
        ]


async def test_a_sweeps_rows_stay_apart_and_its_best_shows_at_80_columns(store):
    sweep = {"train.lr": [0.001, 0.003, 0.01], "model.d_model": [16, 32, 64]}

    def score(arm, point, seed):
        return 9 - 100 * point["train.lr"] - point["model.d_model"] / 100

    add_experiment(store, {"a-long-name-of-an-arm": {}}, score, seeds=[1], sweep=sweep, steps=20)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("2")
        await see(app, "7.36★")
        for lr in sweep["train.lr"]:
            for width in sweep["model.d_model"]:
                assert f"✓ lr={lr} d_model={width}" in screen_text(app)


async def test_a_name_and_a_note_are_kept_shown_and_found(store, study):
    add_experiment(store, {"a": {}}, lambda *_: 7, name="other")
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("2")
        await see(app, "▾ other-2")
        await pilot.press("n")
        await fill(pilot, "name", "my idea")
        await fill(pilot, "note", "try warmup")
        await pilot.press("enter")
        await see(app, "▾ my idea", "note: try warmup")
        await pilot.press("slash", *"warmup", "enter")
        await settle(app, lambda: list(app.screen.list.matching) == ["other-2"])
    assert store.experiment("other-2").remark == "try warmup"


async def test_a_finished_build_and_sample_show_their_output_and_its_path(store, tiny, monkeypatch):
    start_no_process(monkeypatch)
    (build,) = queue(store, tiny | {"until": "build"})
    wrap = {"synth.method": "wrap", "synth.tokens": 900}
    (sample,) = queue(store, tiny | wrap | {"until": "sample"})
    work(store)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("2")
        path = sample.folder / "sample.txt"
        await see(app, "Sampled from corpus.txt", "✓ sample", "900 tokens", "Memory: peak")
        text = await at_rest(pilot)
        assert path.read_text(encoding="utf-8").split()[1] in text
        assert str(path) in text.replace("\n", "")
        assert "Loss curves" not in text
        assert "model's sample" not in text
        await pilot.press("o")
        assert app.clipboard == str(path)
        await see(app, "Copied.")
        await pilot.press("1")
        app.select(build.id)
        await pilot.press("2")
        await see(app, "Branching ends (D*)", "branching %", "Press 4", "reuse the trie")
        await pilot.press("o")
        assert list(Path(app.clipboard).glob("*.npy"))
        shutil.rmtree(app.clipboard)
        await pilot.press("up")
        await see(app, "The cache holds no trie")


def test_a_walk_is_shown_as_it_grows_but_never_as_a_models_text(store, tiny, monkeypatch):
    start_no_process(monkeypatch)
    monkeypatch.setattr("agpt_core.synthesis.walk._CHUNK", 300)
    shown = []
    show = RunWorkspace.show

    def watch(workspace, **status):
        if "sample" in status:
            shown.append((workspace.stage_name, len(status["sample"])))
        show(workspace, **status)

    monkeypatch.setattr(RunWorkspace, "show", watch)
    wrap = tiny | {"synth.method": "wrap", "synth.tokens": 1000}
    queue(store, wrap | {"until": "sample"})
    work(store)
    *growing, _ = (length for _, length in shown)
    assert growing == sorted(set(growing))
    assert (len(growing), growing[-1]) == (4, 1000)
    shown.clear()
    queue(store, wrap)
    work(store)
    assert shown
    assert "sample" not in dict(shown)


async def test_further_steps_are_labelled_so(store):
    sweep = {"model.n_layers": [1, 2]}
    runs = add_experiment(store, {"a": {}}, lambda *_: 7, seeds=[1], sweep=sweep, steps=20)
    more = sweep | {"train.further": [[50]]}
    runs += add_experiment(store, {"a": {}}, lambda *_: 6, seeds=[1], sweep=more, steps=20)
    labels = [group.label for group in compare(runs).groups]
    assert labels[1::2] == ["a n_layers=2", "a n_layers=2 +50 steps"]
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("2")
        await see(app, "✓ n_layers=2 +50 steps", "2 +50 steps 2.")


def test_a_run_before_its_first_evaluation_has_a_line_and_tokenizers_are_told(store):
    arms = {"char": {}, "bpe": {"corpus.tokenizer": "bpe"}, "slow": {"train.steps": 9999}}
    _, bpe, slow = add_experiment(store, arms, lambda *_: 7, seeds=[1], steps=20)
    store.update(bpe.id, {"metrics": bpe.metrics.updated(tokenizer="bpe")})
    runs = [*store.runs()[:2], replace(slow, state="running", metrics=Metrics())]
    cache = CurveCache(store)
    real = cache.curves
    cache.curves = lambda run: {"train": real(run)["train"]} if run.arm == "slow" else real(run)
    scene = SceneBuilder().build(runs, runs, None, None, None)
    plot = loss_plot(cache, scene, View(), 80, 20)
    assert [entry.label.arm for entry in plot.legend] == list(arms)
    assert plot.title.endswith("tokenizers differ")
    runs[1] = replace(runs[1], metrics=runs[0].metrics.updated(protocol="validation"))
    scene = SceneBuilder().build(runs, runs, None, None, None)
    assert loss_plot(cache, scene, View(), 80, 20).title.endswith("scored texts differ")
