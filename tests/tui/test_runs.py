"""The selection that every screen follows, a run's page, and the table of all runs."""

import pytest

from agpt_core.base.locks import process_lock
from agpt_core.experiment.outcome import Outcome, Update
from agpt_core.runs.reports.run_files import export_checkpoint
from agpt_tui.app import AgptApp
from agpt_tui.numerics import Numerics
from agpt_tui.screens.form import FormScreen
from tests.support import queue
from tests.support.in_process import start_no_process, tune, work
from tests.support.made_up import add_experiment, add_three_experiments
from tests.support.pilot import AWKWARD, SHOWN, at_rest, screen_text, see, settle


def lines_with(app, words):
    return [line for line in screen_text(app).splitlines() if words in line]


async def test_the_best_of_three_experiments_opens_and_every_screen_follows(store):
    add_three_experiments(store)
    store.update("rates-2.2", {"name": AWKWARD})
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("7")
        await see(app, "★ rates-2.2", "4 rows, best ppl 5.02", "1 row, best ppl 4.02", SHOWN)
        await pilot.press("enter")
        await see(app, "Differs from high", "train.lr 0.1 → 0.003", "5.01", "better: ppl -44.3%")
        await see(app, "Held-out loss", SHOWN)
        await pilot.press("right")
        await see(app, "To be, or not to be")
        await pilot.press("right", "right", "right", "right")
        await see(app, "run.json")
        await pilot.press("right_square_bracket")
        await see(app, "rates-2.3", "It is not measured")
        assert "better" not in screen_text(app)
        await pilot.press("c")
        await settle(app, lambda: isinstance(app.screen, FormScreen))
        await pilot.press("escape", "escape")
        await settle(app, lambda: app.current_mode == "best" and app.screen.table.row == 3)
        await pilot.press("2")
        await settle(app, lambda: app.screen.list.current == "rates-2.3")
        await pilot.press("down", "enter")
        await see(app, "rates-2.4 · low · seed 2")
        await pilot.press("3")
        await settle(app, lambda: app.screen.row and app.screen.row.run.arm == "low")
        await pilot.press("up", "enter")
        await see(app, "rates-2.1 · high · seed 1")


async def test_rows_are_filtered_sorted_and_marked_to_compare_or_overlay(store):
    add_three_experiments(store)
    app = AgptApp(store)
    async with app.run_test(size=(120, 36)) as pilot:
        await pilot.press("7")
        await see(app, "★ rates-2.2")
        await pilot.press("space", "space", "c")
        await see(app, "verdict", "low is best", "16.6% below wide")
        assert not {"narrow", "high"} & set(screen_text(app).split())
        await pilot.press("escape")
        await see(app, "compare marked")
        await pilot.press("v")
        await settle(app, lambda: len(app.screen.query("#runs")) and len(app.screen.list.rows) == 8)
        await see(app, "rates-2 low", "Held-out loss")
        await pilot.press("escape")
        await see(app, "Scored texts")
        await pilot.press("u", "o")
        await see(app, "run↑")
        assert [line.split()[1] for line in lines_with(app, " rates-2.")] == [
            "rates-2.1",
            "rates-2.2",
        ]
        await pilot.press("slash", *"d_model=32", "enter")
        await see(app, "★ widths-1.2", "1 row, best ppl 6.02")
        await pilot.press("escape", "m", "end", "enter")
        await see(app, "4 rows, best bpc 2.328")
        await pilot.press("home", "space", "space", "c")
        await see(app, "verdict", "bits per character of 2.328")


async def test_a_search_lists_validation_and_held_out_scores_apart(store, tiny, monkeypatch):
    start_no_process(monkeypatch)
    tune(store, tiny | {"train.lr": 1e-5}, trials=2)
    work(store)
    trial, winner = store.runs()[0], store.runs()[-1]
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("2")
        await see(app, f"val ppl {trial.metrics.ppl:.2f}", f" ppl {winner.metrics.ppl:.2f}")
        assert not [line for line in lines_with(app, "✓ winner") if "val" in line[:32]]
        await pilot.resize_terminal(200, 40)
        await see(app, "validation ppl", f"held-out ppl {winner.metrics.ppl:.2f}")


async def test_it_reopens_on_the_experiment_that_trains(store, tiny, monkeypatch):
    start_no_process(monkeypatch)
    (training,) = queue(store, tiny)
    queue(store, tiny | {"train.lr": 0.5})
    curve = [(step, 3 - step / 100, step) for step in range(1, 30)]
    app = AgptApp(store)
    with process_lock(store.home, f"run-{training.id}"):
        store.claim(training.id, 0)
        store.report(training.id, Update({"stage": "train"}, {"train": curve}))
        try:
            async with app.run_test():
                await see(app, "Training loss", training.id)
                assert app.screen.list.experiment == training.experiment
        finally:
            for run in store.runs():
                store.end(run.id, Outcome("stopped"), if_state=["queued", "running"])


async def test_a_page_leaves_when_its_run_is_deleted(store):
    (run,) = add_experiment(store, {"a": {}}, lambda *_: None, seeds=[1])
    app = AgptApp(store)
    async with app.run_test(notifications=True) as pilot:
        await pilot.press("7")
        await see(app, "Not ranked", "failed")
        await pilot.press("enter")
        await see(app, "✗ failed", "non-finite")
        await pilot.press("g")
        await see(app, "That needs a model")
        store.delete([run.id])
        await see(app, "Every run of every experiment")


async def test_the_trie_screen_follows_a_run_that_built_one(store, corpus, monkeypatch):
    asked = []
    monkeypatch.setattr(Numerics, "ask", lambda _, request: asked.append(request))
    settings = {"corpus.source": str(corpus), "synth.method": "wrap", "trie.depth": 5}
    add_experiment(store, {"a": settings}, lambda *_: 7, seeds=[1], metrics={"radix_count": 9})
    add_experiment(store, {"b": {"trie.depth": 9}}, lambda *_: 8, seeds=[1])
    app = AgptApp(store)
    async with app.run_test() as pilot:
        for key in ("home", "end"):  # the second run built no trie
            await pilot.press("7")
            await see(app, "2 rows")
            await pilot.press(key, "4")
            await see(app, corpus.name, "depth: 5")
    assert {request.settings["corpus.source"] for request in asked} == {str(corpus)}


@pytest.mark.slow
async def test_generate_and_the_lens_take_the_selected_run_or_a_checkpoint(
    store, corpus, tmp_path, monkeypatch
):
    start_no_process(monkeypatch)
    arms = {"low": {"settings": {"model.order": 2}}, "high": {"settings": {"model.order": 6}}}
    queue(store, {"corpus.source": str(corpus), "model.kind": "ngram"}, arms=arms)
    work(store)
    low, high = store.runs()
    export_checkpoint(high, tmp_path / "kept.safetensors")
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("7")
        await see(app, f"★ {high.id}")
        await pilot.press("g")
        await settle(app, lambda: screen_text(app).count("copied from training") == 2)
        first, second = app.screen.panes
        assert (first.picker.model, second.picker.model) == (high.id, low.id)
        assert first.text != second.text
        await pilot.press("R", "home", "down", "enter")
        await see(app, "hf:OWNER/NAME")
        await pilot.press(*"kept.safetensors", "enter")
        await settle(app, lambda: first.text == second.text)
        await at_rest(pilot)
        await pilot.press("6")
        await see(app, f"{high.metrics.ppl:.4f} against {low.metrics.ppl:.4f}")
        await pilot.press("R", *"kept", "enter")
        await see(app, f"{high.metrics.ppl:.4f} against {high.metrics.ppl:.4f}")


@pytest.mark.slow
async def test_a_pretrained_model_generates_and_faces_a_run_in_the_lens(
    store, corpus, tmp_path, monkeypatch
):
    from tests.support.hf import save_model  # which skips this test without transformers

    start_no_process(monkeypatch)
    queue(store, {"corpus.source": str(corpus), "model.kind": "ngram"})
    work(store)
    save_model(tmp_path / "tiny")
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("5")
        await see(app, "Press Shift-R to pick")
        await pilot.press("R", "down", "enter")
        await see(app, "hf:OWNER/NAME")
        await pilot.press(*"hf:tiny", "enter")
        await settle(app, lambda: len(app.screen.panes[1].text.strip()) > 10)
        await pilot.press("6")
        await see(app, "mean loss")
        await pilot.press("R", *"hf:t", "enter", "s")
        await see(app, "hf:tiny is worse than", "bits per byte")


async def test_opening_a_run_keeps_a_changed_design_that_was_left_open(store):
    add_three_experiments(store)
    app = AgptApp(store)
    async with app.run_test(notifications=True) as pilot:
        await pilot.press("7")
        await see(app, "★ rates-2.2")
        await pilot.press("enter")
        await see(app, "Differs from high")
        await pilot.press("c")
        await see(app, "Design: rates")
        await pilot.press("u", "7")
        await see(app, "Scored texts")
        await pilot.press("enter")
        await see(app, "Design: rates, changed", "still open")


async def test_every_score_is_offered_though_the_latest_run_lacks_it(store):
    add_experiment(store, {"a": {}}, lambda *_: 7, seeds=[1], metrics={"bpb": 2.5})
    add_experiment(store, {"b": {"train.lr": 0.5}}, lambda *_: 6, seeds=[1])
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("7")
        await see(app, "2 rows")
        await pilot.press("m", "end", "enter")
        await see(app, "1 row, best bpb 2.500")


async def test_a_page_says_why_a_seen_score_has_no_difference(store):
    _, seen = add_experiment(store, {"a": {}, "b": {"train.lr": 0.5}}, lambda *_: 7, seeds=[1])
    store.update(seen.id, {"metrics": seen.metrics.updated(seen="seen")})
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await settle(app, lambda: app.snapshot.runs)
        app.open_run(seen.id)
        await see(app, "not comparable: only one saw the text")
        await pilot.pause()


async def test_a_page_names_its_baseline_as_compare_does(store):
    arms, mixed = {"a": {}, "b": {"train.lr": 0.5}}, {"train.precision": "mixed"}
    runs = add_experiment(store, arms, lambda *_: 7, seeds=[1, 2], settings=mixed)
    for run in runs:
        precision = "bfloat16" if run.seed == 1 else "float32"
        store.update(run.id, {"metrics": run.metrics.updated(precision=precision)})
    app = AgptApp(store)
    async with app.run_test(size=(140, 40)) as pilot:
        await settle(app, lambda: app.snapshot.runs)
        app.open_run(next(run.id for run in runs if (run.arm, run.seed) == ("b", 1)))
        await see(app, "against a in bfloat16")
        await pilot.pause()


@pytest.mark.parametrize(
    ("keys", "release", "code", "is_said"),
    [
        ({"model.prior": 3}, "0.2.0", "b", False),
        ({"synth.method": "wrap"}, "0.2.0", "b", False),
        ({"model.prior": 3}, "0.3.0", "b", True),
        ({"model.prior": 3}, "0.2.0", "b+c", True),
        ({"train.lr": 0.5}, "0.2.0", "b", True),
        ({"train.lr": 0.5}, "0.3.0", "a", False),
    ],
)
async def test_other_modules_are_not_another_version_of_agpt(store, keys, release, code, is_said):
    baseline, run = add_experiment(store, {"a": {}, "b": keys}, lambda *_: 7, seeds=[1], code="a")
    store.update(baseline.id, {"machine": {"agpt": "0.2.0"}})
    store.update(run.id, {"machine": {"agpt": release}, "code": code})
    app = AgptApp(store)
    async with app.run_test(size=(140, 40)) as pilot:
        await settle(app, lambda: app.snapshot.runs)
        app.open_run(run.id)
        await see(app, "Differs from a")
        differences = str(app.screen.panels["differences"].content)
        assert all(key in differences for key in keys)
        assert ("another version" in differences) == is_said
        await pilot.pause()


async def test_a_chart_takes_on_a_new_theme(store, study):
    def background():
        return {segment.style.bgcolor for strip in app.screen.loss.strips for segment in strip}

    app = AgptApp(store)
    async with app.run_test() as pilot:
        await settle(app, lambda: app.snapshot.runs)
        app.open_run(study[0].id)
        await see(app, "Curves")
        await pilot.press("y")
        await at_rest(pilot)
        dark = background()
        await pilot.press("t")
        await settle(app, lambda: background() == {app.screen.loss.rich_style.bgcolor} != dark, 10)
