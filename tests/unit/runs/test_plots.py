"""Plots have the comparison's groups, baselines and labels, whatever renders them."""

import math

import pytest
from matplotlib.figure import Figure

from agpt_core.base.errors import InputError
from agpt_core.evaluation.evaluators import Score
from agpt_core.runs.comparison.axes import Axis, find_axis
from agpt_core.runs.reports.export import ExportOptions, export_runs
from agpt_core.runs.reports.plots import Shape, SweepView, sweep_plot
from agpt_core.runs.reports.selection import Selection
from agpt_tui.app import AgptApp
from tests.support.made_up import add_experiment
from tests.support.pilot import see


@pytest.fixture
def export(store, tmp_path, monkeypatch):
    """Exports a picture, and gives its matplotlib figure."""
    figures = []
    save = Figure.savefig

    def recording(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", recording)

    def export(runs, what="curves", **options):
        path, options = tmp_path / "a.svg", ExportOptions(**options)
        export_runs(Selection(store, runs), path, what=what, options=options, force=True)
        return figures[-1]

    return export


def last_values(figure):
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    lines = figure.axes[0].lines[: len(labels)]
    return {label: line.get_ydata()[-1] for label, line in zip(labels, lines, strict=True)}


def set_state(store, runs, state):
    """As if they had no score yet."""
    unscored = dict.fromkeys(["ppl", "nll", "bpc", "protocol", "scored_sha256", "tokenizer"])
    for run in runs:
        kept = type(run.metrics)({k: v for k, v in run.metrics.items() if k not in unscored})
        store.update(run.id, {"state": state, "metrics": kept})


@pytest.fixture
def sweep(store):
    """At each width `wrap` is worse than `real`, but the wide `wrap` beats the narrow `real`."""
    ppl = {("real", 16): 12, ("wrap", 16): 13.2, ("real", 64): 6, ("wrap", 64): 7.8}
    return add_experiment(
        store,
        {"real": {}, "wrap": {"synth.method": "wrap"}},
        lambda arm, point, seed: ppl[arm, point["model.d_model"]] * (1 + seed / 100),
        sweep={"model.d_model": [16, 64]},
        steps=40,
    )


GAPS = {
    "real d_model=16": 0,
    "real d_model=64": 0,
    "wrap d_model=16": math.log(1.1),
    "wrap d_model=64": math.log(1.3),
}


async def test_the_table_the_chart_and_the_picture_use_the_same_baseline(store, sweep, export):
    table = Selection(store, sweep).comparison().to_json()
    in_table = {row["label"]: math.log(1 + (row["delta_percent"] or 0) / 100) for row in table}
    assert in_table == pytest.approx(GAPS)
    assert last_values(export(sweep, y="difference")) == pytest.approx(GAPS, abs=1e-6)
    async with AgptApp(store).run_test(size=(160, 45)) as pilot:
        await pilot.press("2", "a")
        await see(pilot.app, *(f"{label} {gap:+.3f}" for label, gap in GAPS.items()))


def test_runs_with_no_score_yet_use_their_own_baselines(store, sweep, export):
    set_state(store, sweep[1:], "stopped")
    assert last_values(export(store.runs(), y="difference")) == pytest.approx(GAPS, abs=1e-6)


def test_a_failed_seed_is_left_out_of_the_mean_as_in_the_table(store, export):
    runs = add_experiment(store, {"a": {}}, lambda _, __, seed: 7 if seed == 1 else 70, steps=40)
    set_state(store, runs[1:], "failed")
    expected = {"a": math.log(7) + 20 / 50}
    assert last_values(export(store.runs(), y="heldout")) == pytest.approx(expected)


@pytest.mark.parametrize("is_finished", [True, False])
def test_losses_under_different_tokenizers_are_not_subtracted(store, export, is_finished):
    arms = {"chars": {}, "bpe": {"corpus.tokenizer": "bpe"}}
    runs = add_experiment(store, arms, lambda arm, *_: {"chars": 7, "bpe": 90}[arm], steps=20)
    for run in (run for run in runs if run.arm == "bpe"):
        store.update(run.id, {"metrics": run.metrics.updated(tokenizer="bpe", positions=40)})
    if not is_finished:
        set_state(store, runs, "stopped")
    assert last_values(export(store.runs(), y="difference")) == {"chars": 0}


@pytest.mark.parametrize("what", ["curves", "memory", "sweep"])
@pytest.mark.parametrize("other", [{"settings": {"train.lr": 0.5}}, {"code": "ba9876543210"}])
def test_arms_of_one_name_in_two_experiments_are_two_lines(store, export, what, other):
    runs = add_experiment(store, {"real": {}}, lambda *_: 7, steps=20)
    runs += add_experiment(store, {"real": {}}, lambda *_: 9, steps=20, **other)
    figure = export(runs, what, x="seconds")
    drawn = [text.get_text() for text in figure.legends[0].get_texts() if "real" in text.get_text()]
    assert drawn == [group.label for group in Selection(store, runs).comparison().groups]
    assert len(set(drawn)) == 2


def test_an_unfinished_run_of_other_code_is_not_hidden_by_a_finished_one(store, export):
    add_experiment(store, {"real": {}}, lambda *_: 7, steps=40)
    edited = add_experiment(store, {"real": {}}, lambda *_: 9, steps=40, code="ba9876543210")
    set_state(store, edited, "stopped")
    expected = {"real code=012345": math.log(7) + 0.4, "real code=ba9876": math.log(9) + 0.4}
    assert last_values(export(store.runs(), y="heldout")) == pytest.approx(expected)


@pytest.mark.parametrize("what", ["curves", "memory", "sweep"])
def test_each_of_24_rows_has_its_own_style_and_legend_entry(store, export, what):
    arms = {f"arm{n}": {"train.steps": n} for n in range(1, 25)}
    runs = add_experiment(store, arms, lambda arm, *_: 7 + int(arm[3:]), seeds=[1], steps=20)
    figure = export(runs, what)

    def style(line):
        return line.get_color(), line.get_marker()

    (legend,) = figure.legends
    labels = [text.get_text() for text in legend.get_texts()]
    styles = dict(zip(labels, map(style, legend.legend_handles), strict=True))
    assert len({styles[arm] for arm in arms}) == 24
    assert {styles[arm] for arm in arms} <= set(map(style, figure.axes[0].lines))


def test_a_curve_that_no_run_has_is_refused(store, export):
    runs = add_experiment(store, {"real": {}}, lambda *_: 7, steps=20)
    with pytest.raises(InputError, match="Did you mean heldout"):
        export(runs, y="held-out")


@pytest.mark.parametrize(("higher_is_better", "best"), [(True, 64), (False, 16)])
def test_the_best_point_follows_the_direction_of_the_score(store, higher_is_better, best):
    sweep = {"model.d_model": [16, 32, 64]}
    runs = add_experiment(store, {"a": {}}, lambda *_: 7, seeds=[1], sweep=sweep)
    (ranking,) = Selection(store, runs).comparison().rankings
    width = find_axis(ranking, "model.d_model")
    score = Axis("score", "score", width.value, sign=-1 if higher_is_better else 1)
    plot = sweep_plot(ranking, SweepView(width, score, False, False), max_lines=20)
    assert [one.x.tolist() for one in plot.series if one.shape is Shape.BEST] == [[best]]


def record(store, runs, **metrics):
    for run in runs:
        store.update(run.id, {"metrics": type(run.metrics)({**run.metrics, **metrics})})


def accuracy(value, data=""):
    score = Score("accuracy", [value] * 2, higher_is_better=True, is_fraction=True, data=data)
    return {"accuracy": value, "scores": {"accuracy": score.to_json()}}


@pytest.fixture
def widths(store):
    """One run at each width, and the widest has the lowest perplexity."""
    sweep = {"model.d_model": [16, 32, 64]}

    def ppl(arm, point, seed):
        return 640 / point["model.d_model"]

    return add_experiment(store, {"a": {}}, ppl, seeds=[1], sweep=sweep, steps=20)


def ringed(store, y):
    (ranking,) = Selection(store, store.runs()).comparison().rankings
    view = SweepView(find_axis(ranking, "model.d_model"), find_axis(ranking, y), False, False)
    plot = sweep_plot(ranking, view, max_lines=20)
    return [one.x[0] for one in plot.series if one.shape is Shape.BEST]


def test_a_model_that_saw_the_text_is_neither_ringed_nor_subtracted(store, widths, export):
    assert ringed(store, "ppl") == [64]
    record(store, widths[2:], seen="seen")
    assert ringed(store, "ppl") == [32]
    drawn = last_values(export(store.runs(), y="difference"))
    assert list(drawn) == ["a d_model=16", "a d_model=32"]


def test_scores_that_the_table_will_not_rank_have_no_ring(store, widths):
    for run, data in zip(widths, "aab", strict=True):
        record(store, [run], **accuracy(0.5, data), tokenizer=data)
    assert (ringed(store, "ppl"), ringed(store, "accuracy"), ringed(store, "bpc")) == ([], [], [64])


@pytest.mark.parametrize("first", [{}, accuracy(0.5, "other data")])
def test_curves_have_the_baselines_of_the_table_for_another_score(store, widths, first):
    record(store, widths[:1], **first)
    record(store, widths[1:], **accuracy(0.7))
    selection = Selection(store, store.runs(), metric="accuracy")

    def pairs(groups):
        return [(group.first.id, group.against.first.id) for group in groups if group.against]

    expected = [(widths[2].id, widths[1].id)]
    assert pairs(selection.groups()) == pairs(selection.comparison().groups) == expected


def test_curves_of_pooled_seeds_keep_other_scored_texts_apart(store):
    add_experiment(store, {"a": {}}, lambda *_: 7, seeds=[1], steps=40)
    other = {"metrics": {"scored_sha256": "b"}, "code": "ba9876543210"}
    add_experiment(store, {"a": {}}, lambda *_: 9, seeds=[2], steps=40, **other)
    groups = Selection(store, store.runs(), pool_code=True).groups()
    assert [[run.seed for run in group.runs] for group in groups] == [[1], [2]]
