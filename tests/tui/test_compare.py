"""The Compare screen."""

import json
import threading
from pathlib import Path

import pytest

from agpt_core.evaluation.evaluators import Score
from agpt_core.experiment.metrics import Place, metrics_shown_in
from agpt_core.experiment.presets import Arm
from agpt_core.runs.comparison import compare
from agpt_core.runs.reports.comparisons import finding
from agpt_core.runs.rescoring import add_score
from agpt_tui.app import AgptApp
from agpt_tui.glossary import meaning_of
from agpt_tui.reports import reports_of
from tests.support import queue
from tests.support.in_process import start_no_process, work
from tests.support.made_up import add_experiment, add_scaling_study
from tests.support.pilot import answer, at_rest, screen_text, see, settle


async def test_a_sweep_over_a_flag_can_be_a_baseline_and_be_cloned(store):
    add_experiment(
        store,
        {"wrap": {"synth.method": "wrap"}},
        lambda *_: 7,
        sweep={"synth.marker": [True, False]},
    )
    app = AgptApp(store)
    async with app.run_test(size=(160, 40)) as pilot:
        await pilot.press("3")
        await see(app, "baseline", "marker=false")
        app.screen.query_one("#baseline").value = "synth.marker=false"
        await settle(app, lambda: app.screen.report.ranking.groups[1].is_baseline)
        await pilot.press("2")
        await see(app, "marker=true #1")
        await pilot.press("down", "c")
        await see(app, "Design", "synth.marker", "✓")
        assert app.screen.draft.settings("wrap")["synth.marker"] is True


def first_column(table):
    return [table.table["rows"][row][0] for row in table.order]


async def test_times_sort_by_value(store):
    runs = add_experiment(
        store, {"a": {}}, lambda *_: 7, seeds=[1], sweep={"train.steps": [1, 2, 3]}
    )
    for run, seconds in zip(runs, (65, 9, 45), strict=True):
        store.update(run.id, {"seconds": {"train": seconds}})
    app = AgptApp(store)
    async with app.run_test(size=(160, 45)) as pilot:
        await pilot.press("3")
        await see(app, "1m 05s")
        table = app.screen.beside.cost
        table.focus()
        while table.heading != "time":
            await pilot.press("right")
        await pilot.press("o")
        text = await at_rest(pilot)
        assert text.index("9.0 s") < text.index("45 s") < text.index("1m 05s")
        assert "time: a run's mean time" in text
        await pilot.press("o")
        assert first_column(table) == ["a steps=1", "a steps=3", "a steps=2"]


async def test_the_best_row_stays_in_view_and_a_heading_sorts(store):
    sweep = {"train.steps": list(range(1, 31))}
    add_experiment(
        store, {"a": {}}, lambda _, p, seed: 9 - p["train.steps"] / 10, seeds=[1], sweep=sweep
    )
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "steps=30 leads", "★ steps=30")
        await at_rest(pilot)
        assert app.screen.results.row_at(app.screen.results.page) == app.screen.results.cursor
        await pilot.press("home")
        await see(app, "steps=2 ", "★ steps=30")
        table = app.screen.results
        heading = screen_text(app).splitlines()[table.content_region.y]
        await pilot.click("#results", offset=(heading.index("ppl"), 1))
        assert first_column(table)[0] == "a steps=30"


async def test_a_slow_comparison_shows_progress_and_does_not_hold_up_a_quit(
    store, study, monkeypatch
):
    released = threading.Event()
    monkeypatch.setattr("agpt_tui.reports.compare", lambda *_, **__: released.wait(60))
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "Comparing 15 runs… 1 s")
        await pilot.press("q")
    # Python waits for every other kind of thread before it exits.
    waiting = [t for t in threading.enumerate() if "_work" in t.name]
    assert waiting
    assert all(thread.daemon for thread in waiting)
    released.set()


async def test_the_export_chooser_names_the_file_and_asks_before_overwriting(
    store, study, tmp_path
):
    target = tmp_path / "study-1-curves.csv"
    target.write_text("mine", encoding="utf-8")
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "verdict")
        await pilot.press("e")
        await see(app, "study-1.md")
        await pilot.press("down", "enter", "down", "down", "enter")
        await see(app, target.name)
        await pilot.press("enter")
        await see(app, "Overwrite?")
        assert target.read_text(encoding="utf-8") == "mine"
        await pilot.press("y")
        await settle(app, lambda: "run,arm,seed,curve" in target.read_text(encoding="utf-8"))


def test_every_column_is_explained(store, study):
    (report,) = reports_of([], study, None, pool_code=False)
    headings = {h for t in (report.results, report.cost, report.settings) for h in t["columns"]}
    headings |= {metric.label for metric in metrics_shown_in(Place.TABLE | Place.UNSCORED_TABLE)}
    assert [heading for heading in headings if not meaning_of(heading)] == []


@pytest.mark.parametrize(
    ("scores", "seeds", "expected"),
    [
        ({"a": 7}, 3, "a has a perplexity of 7.00, with nothing yet to compare it with."),
        (
            {"a": 8, "b": 6},
            3,
            "b is best: its perplexity of 6.00 is 25.0% below a, by more than chance.",
        ),
        (
            {"a": 8, "b": 6},
            1,
            "b leads, 25.0% below a, but it takes more seeds to rule out chance.",
        ),
        ({"a": 8, "b": 7.99}, 3, "b leads, 0.1% below a, but chance could explain that."),
        (
            {"a": 6, "b": 8},
            3,
            "Nothing beats the baseline, a: every other row is worse, by more than chance.",
        ),
        ({"a": 6, "b": 6.01, "c": 8}, 3, "Nothing beats the baseline, a, but b may be as good."),
    ],
)
def test_the_finding_says_no_more_than_the_verdicts(store, scores, seeds, expected):
    arms = {arm: {"train.steps": steps} for steps, arm in enumerate(scores, 1)}
    noise = [0, -0.1, 0.1]
    runs = add_experiment(
        store, arms, lambda arm, _, seed: scores[arm] + noise[seed], seeds=range(seeds)
    )
    assert finding(compare(runs).rankings[0]) == expected


async def test_any_metric_is_an_axis_and_the_pareto_front_is_marked(store):
    scores = {1: 9, 2: 7, 3: 8}
    sweep = {"train.steps": list(scores)}
    runs = add_experiment(
        store, {"a": {}}, lambda _, p, s: scores[p["train.steps"]], seeds=[1], sweep=sweep
    )
    for run, seconds in zip(runs, (1, 10, 100), strict=True):
        store.update(run.id, {"seconds": {"train": seconds}})
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "verdict")
        await pilot.press("v")
        await see(app, "ppl against train.steps", "★ best")
        await pilot.press("x", "down", "down", "enter")
        await see(app, "ppl against seconds (log)", "★ Pareto front")
        chart = app.screen.views.sweep
        plotted = "".join(strip.text for strip in chart.strips[1:])
        assert (plotted.count("★"), plotted.count("●")) == (2, 3)
        await pilot.press("X")
        await see(app, "ppl against seconds ─")
        assert chart.export_options() == ["--x=seconds", "--y=ppl", "--log=none"]


async def test_runs_with_budgets_have_a_frontier(store):
    add_scaling_study(store)
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("3")
        await see(app, "[n] frontier")
        await pilot.press("v")
        await see(app, "Frontier: ppl at the best size", "1e11", "edge of those tried")
        await pilot.press("n")
        await see(app, "Frontier: python-docs", "-33.3", "d_model=32")


async def test_eight_verdicts_and_intervals_fit_80_by_24_and_curves_and_cost_join_them(store):
    arms = {f"a-rather-long-name-of-an-arm-{n}": {"train.steps": n} for n in range(1, 9)}
    runs = add_experiment(store, arms, lambda arm, _, s: 100 + int(arm[-1]) ** 2 / 3 + s, steps=30)
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("3")
        await see(app, "Nothing beats the baseline", "verdict")
        lines = (await at_rest(pilot)).splitlines()
        for group in compare(runs).groups[1:]:
            (line,) = (line for line in lines if f"to {group.interval[1]:+.1f} " in line)
            assert ("worse" if group.verdict == "worse" else "not ") in line
        await pilot.resize_terminal(120, 36)
        await see(app, "Held-out loss", "Cost of a run", "9.0 s", "verdict")
        table, beside = app.screen.results.region, app.screen.beside.region
        assert (beside.x, beside.y) == (table.right, table.y)


async def test_another_experiment_clears_with_but_a_row_of_it_does_not(store):
    for name, steps in (("one", 1), ("two", 2), ("three", 3)):
        add_experiment(store, {name: {"train.steps": steps}}, lambda *a: 7 + a[2], name=name)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "three has a perplexity")
        picker = app.screen.picker
        picker.other.value = "two-2"
        await settle(app, lambda: app.screen.results.count == 2)
        await pilot.press("end")
        app.screen.sync()
        assert (app.selection, picker.experiments) == ("two-2.1", ["three-3", "two-2"])
        picker.against.value = "three"
        await at_rest(pilot)
        assert picker.experiments == ["three-3", "two-2"]
        picker.experiment.value = "one-1"
        await see(app, "one has a perplexity", "no other")
        assert picker.experiments == ["one-1"]


async def test_m_ranks_by_a_plugins_score_and_exports_follow(store, monkeypatch):
    arms = {"a": {}, "b": {"train.steps": 1}}
    for run in add_experiment(store, arms, lambda arm, _, seed: 7 + (arm == "b") + seed / 100):
        value = 1 + (run.arm == "b") + run.seed / 100
        add_score(store, run.id, Score("rhymes", [value], higher_is_better=True))
    commands = []
    monkeypatch.setattr("agpt_tui.screens.exporting.run_command", commands.append)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "Nothing beats the baseline")
        await pilot.press("m")
        await see(app, "an evaluator's score; higher is better")
        await pilot.press("end", "up", "enter")
        await see(app, "b is best: its rhymes of 2.020", "rhymes: an evaluator's score")
        await pilot.press("e", "enter", "enter", "enter")
        await settle(app, lambda: commands)
    assert "--metric=rhymes" in commands[0]


async def test_d_shows_what_differs_between_two_rows_and_versions_are_explained(store):
    for code in ("aaaaaaaa", "bbbbbbbb"):
        arms = {"a": {}, "b": {"train.lr": 0.5}}
        add_experiment(store, arms, lambda arm, _, seed: 7 + seed, code=code)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "verdict")
        await pilot.press("end", "d")
        await see(app, "From a to b", "train.lr: 0.02 → 0.5")
        await pilot.press("escape")
        app.screen.picker.other.value = "study-1"
        await see(app, "code=: the same settings on other code")
        await pilot.press("home", "d", "end", "enter")
        await see(app, "agpt's code: aaaaaa → bbbbbb")


@pytest.mark.slow
async def test_s_scores_minimal_pairs_and_shows_them_by_paradigm(store, tiny, monkeypatch):
    pair = {"sentence_good": "un ilat", "sentence_bad": "un tali"}
    Path("empty.jsonl").touch()
    Path("order.jsonl").write_text(json.dumps(pair), encoding="utf-8")
    with monkeypatch.context() as patch:
        start_no_process(patch)
        queue(store, tiny, arms={"a": Arm(), "b": Arm(settings={"train.lr": 0.001})})
        work(store)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "verdict")
        await pilot.press("s", *"gone", "enter")
        await see(app, "There is no file or folder gone")
        await answer(pilot, "empty")
        await see(app, "Scoring on pairs failed", "Give .jsonl")
        await pilot.press("escape", "s")
        await see(app, "A minimal pair is")
        await pilot.press(*"ord", "enter")
        await see(app, "pairs_accuracy: share of minimal pairs", "by paradigm", "items")
        await pilot.press("f", "enter")
        assert app.focused is app.screen.views.paradigms
        shown = [row[2].value for row in app.screen.report.results["rows"]]
    assert shown == [run.metrics["pairs_accuracy"] for run in store.runs()]


def contrast(style):
    def luminance(colour):
        rgb = (channel / 255 for channel in colour.get_truecolor())
        r, g, b = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in rgb)
        return 0.2126 * r + 0.7152 * g + 0.0722 * b

    low, high = sorted(map(luminance, (style.color, style.bgcolor)))
    return (high + 0.05) / (low + 0.05)


@pytest.mark.parametrize("theme", ["textual-light", "textual-dark"])
async def test_coloured_words_can_be_read(store, study, theme):
    app = AgptApp(store)
    async with app.run_test(size=(120, 36)) as pilot:
        await see(app, "agpt run quickstart")
        app.theme = theme
        for key, word in (("3", "did not finish"), ("2", "failed")):
            await pilot.press(key)
            await see(app, word)
            await at_rest(pilot)
            strips = app.screen._compositor.render_strips()
            words = [s for strip in strips for s in strip if any(map(str.isalpha, s.text))]
            coloured = [s for s in words if len(set(s.style.color.get_truecolor())) > 1]
            assert coloured
            assert [s.text for s in coloured if contrast(s.style) < 4.5] == []


@pytest.mark.parametrize("table", ["cost", "settings", "cost-beside"])
async def test_enter_opens_the_row_under_the_cursor_of_any_table(store, table):
    arms = {name: {"train.steps": n} for n, name in enumerate(("a", "b", "c"), 1)}
    add_experiment(store, arms, lambda arm, _, seed: ord(arm) + seed / 100)
    app = AgptApp(store)
    async with app.run_test(size=(130, 36)) as pilot:
        await pilot.press("3")
        await see(app, "verdict")
        panel = app.screen.query_one(f"#{table}")
        app.screen.views.show_panel(panel)
        await pilot.pause()
        panel.focus()
        await pilot.press("o", "o", "down", "up", "enter")  # sorted by arm, in reverse
        await see(app, "study-1.3 · c")


async def test_the_cursor_keeps_its_row_when_one_above_it_goes(store):
    arms = {name: {"train.steps": n} for n, name in enumerate(("a", "b", "c", "d"), 1)}
    runs = add_experiment(store, arms, lambda arm, _, seed: ord(arm) + seed / 100)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "verdict")
        await pilot.press("down", "down")
        store.delete([run.id for run in runs if run.arm == "b"])
        app.poll_now.set()
        await settle(app, lambda: app.screen.results.count == 3)
        assert app.screen.row.run.id == app.selection == "study-1.3"


async def test_a_sweeps_verdict_is_whole_and_explained_at_80_columns(store):
    def ppl(_, point, seed):
        return (5 if point["model.d_model"] == 16 else 4.2) + 0.2 * seed

    sweep = {"train.optimizer": ["muon", "adamw"], "model.d_model": [16, 32]}
    add_experiment(store, {"default": {}}, ppl, seeds=[1, 2], sweep=sweep)
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("3")
        await see(app, "d_model=32 leads", "to settle", "could be chance. c adds seeds")
        assert "default" not in screen_text(app)


async def test_a_row_is_not_said_to_match_a_baseline_that_it_was_not_tested_against(store):
    scores = {("default", 32): 12, ("default", 64): 8, ("adamw", 32): 12.01, ("adamw", 64): 11}

    def ppl(arm, point, seed):
        return scores[arm, point["model.d_model"]] + (seed - 2) / (10 if arm == "adamw" else -10)

    arms = {"default": {}, "adamw": {"train.optimizer": "adamw"}}
    add_experiment(store, arms, ppl, sweep={"model.d_model": [32, 64]})
    app = AgptApp(store)
    async with app.run_test(size=(140, 24)) as pilot:
        await pilot.press("3")
        await see(app, "default: the arm with d_model=64 optimizer=muon")
        assert app.screen.report.finding == (
            "default d_model=64 has the lowest perplexity, 8.00. "
            "Against the baseline at the same point: 1 undecided, 1 worse."
        )


async def test_an_experiment_with_no_result_yet_counts_the_runs_to_come(store, tiny, monkeypatch):
    start_no_process(monkeypatch)
    queue(store, tiny)
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "No run has finished.", "to come")
