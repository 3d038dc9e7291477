"""What the charts draw, with no app round them."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from agpt_core.experiment.outcome import DEVICE_MEMORY_CURVE
from agpt_core.runs.comparison import group_runs
from agpt_core.runs.curves import POINTS, CurveCache
from agpt_core.runs.reports.plots import (
    Interval,
    IntervalPlot,
    Label,
    Layer,
    Scene,
    Series,
    Shape,
    plot_rows,
)
from agpt_tui.charts.canvas import Area, Axis, axis_for_rows, draw
from agpt_tui.charts.intervals import draw_intervals
from agpt_tui.charts.losses import Losses, View, loss_plot
from agpt_tui.charts.memory import draw_memory
from agpt_tui.charts.palette import colour
from agpt_tui.text import fit_labels
from tests.support.made_up import add_experiment

SCORES = {"real": 7, "wrap": 7.2, "counts": 6.9}


@pytest.fixture
def scene(store):
    """Two arms with curves, whose seeds differ, and an exact one."""
    arms = {"real": {}, "wrap": {"synth.method": "wrap"}, "counts": {"model.kind": "ngram"}}
    runs = add_experiment(
        store, arms, lambda arm, _, seed: SCORES[arm] + (seed or 0) / 10, steps=200
    )
    return scene_of(runs, "real")


def scene_of(runs, baseline=None):
    return Scene(runs, plot_rows(group_runs(runs, baseline)), runs)


def plot_of(store, scene, **view):
    return loss_plot(CurveCache(store), scene, View(**view), 100, 30)


def mean_nll(arm):
    return np.mean([math.log(SCORES[arm] + seed / 10) for seed in (1, 2, 3)])


def test_seeds_fold_into_held_out_lines_and_an_exact_arm_is_level(store, scene):
    plot = plot_of(store, scene)
    real, wrap, counts = plot.series
    assert [series.shape for series in plot.series] == [Shape.LINE, Shape.LINE, Shape.LEVEL]
    assert real.y == pytest.approx(mean_nll("real") + 20 / np.arange(20, 211, 10))
    assert wrap.y[-1] == pytest.approx(mean_nll("wrap") + 20 / 210)
    assert counts.y == pytest.approx([math.log(6.9)] * 2)
    assert plot.y_range[0] <= counts.y[0]
    assert plot.y_range[1] < real.y[2], "early losses run off the top"
    assert len(plot_of(store, scene, means=False).series) == 7
    assert len(plot_of(store, scene, losses=Losses.BOTH).series) == 5


def test_the_difference_is_from_the_baseline_even_if_that_is_filtered_out(store, scene):
    others = replace(scene, shown=[run for run in scene.shown if run.arm != "real"])
    wrap, counts = plot_of(store, others, difference=True).series
    assert wrap.y == pytest.approx(mean_nll("wrap") - mean_nll("real"), abs=1e-6)
    assert counts.y[-1] == pytest.approx(math.log(6.9) - mean_nll("real") - 20 / 210, abs=1e-6)


def test_the_selected_arm_is_on_top(store, scene):
    plot = plot_of(store, replace(scene, selected=scene.runs[0]))
    assert [series.layer for series in plot.series] == [Layer.TOP, Layer.MIDDLE, Layer.MIDDLE]


def test_curves_of_the_validation_slice_are_called_so(store):
    settings = {"eval.protocol": "validation"}
    runs = add_experiment(store, {"a": {}}, lambda *_: 7, settings=settings, steps=20)
    assert plot_of(store, scene_of(runs)).title == "Validation loss"


@pytest.mark.parametrize("view", [{"log_x": True}, {"difference": True}, {"cursor": 0.5}])
@pytest.mark.parametrize("arms", [["counts"], ["real", "counts"]])
def test_any_view_of_any_arms_fits_its_area(store, scene, arms, view):
    some = replace(scene, shown=[run for run in scene.shown if run.arm in arms])
    for width, height in [(12, 3), (46, 12), (120, 30)]:
        plot = loss_plot(CurveCache(store), some, View(**view), width, height)
        assert len(draw(plot, True, width, height).lines) <= height


def test_lines_in_the_same_cells_alternate_unless_one_is_on_top():
    def colours(layer):
        area = Area(12, 1, Axis((0, 1)), Axis((0, 1)), True)
        x = np.array([0.0, 1.0])
        first = Series(x, np.full(2, 0.4), 0, layer=layer)
        area.draw_lines([first, Series(x, np.full(2, 0.6), 1)])
        return area.styles[0].tolist()

    first, second = colour(0, True), colour(1, True)
    assert colours(Layer.MIDDLE) == [first, first, second, second] * 3
    assert colours(Layer.TOP) == [first] * 12


@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e4), st.integers(2, 50))
def test_a_y_axis_holds_its_values_and_has_its_ticks_mid_row(low, span, rows):
    axis, ticks = axis_for_rows((low, low + span), False, rows)
    assert axis.low <= low + 1e-9
    assert axis.high >= low + span - 1e-9
    assert ticks
    for tick in ticks:
        assert float(1 - axis.fraction(tick)) * (4 * rows - 1) % 4 == pytest.approx(1.5, abs=0.01)


@pytest.mark.parametrize(("budget", "top"), [(16_000, "200"), (400, "400")])
def test_memory_has_an_axis_its_stages_and_the_budget(store, study, budget, top):
    scene = scene_of(study)
    picture = draw_memory(CurveCache(store), scene, study[0], budget, True, 60, 11)
    lines = [line.plain for line in picture.lines]
    assert picture.title.startswith("Memory: peak 210 MB of " + ("400 MB", "16 GB")[budget > 400])
    assert f"{top}┤" in "".join(lines[:3])
    assert lines[-1].index("build") < lines[-1].index("train") < lines[-1].index("eval")


@pytest.mark.parametrize(
    ("labels", "width", "expected"),
    [
        ([("a", "lr=0.1", "0.1"), ("a", "lr=0.2", "0.2")], 20, ["lr=0.1", "lr=0.2"]),
        ([("a", "lr=0.1", "0.1"), ("b", "lr=0.1", "0.1")], 20, ["a lr=0.1", "b lr=0.1"]),
        ([("a", "lr=0.1", "0.1"), ("b", "lr=0.1", "0.1")], 6, ["a 0.1", "b 0.1"]),
        ([("wormhole", "n=1", "1"), ("wrap", "n=2", "2")], 7, ["worm… 1", "wrap 2"]),
        ([("wormhole-skip", "", ""), ("wormhole-walk", "", "")], 9, ["worm…skip", "worm…walk"]),
    ],
)
def test_labels_keep_the_part_that_differs(labels, width, expected):
    assert fit_labels([Label(*label) for label in labels], width) == expected


@given(st.lists(st.tuples(*[st.text("ab三 ", max_size=12)] * 3), min_size=1), st.integers(4, 20))
def test_labels_never_overflow(labels, width):
    assert max(map(cell_len, fit_labels([Label(*label) for label in labels], width))) <= width


def test_a_gpus_memory_is_drawn_beside_the_hosts(store):
    (run,) = add_experiment(
        store, {"a": {}}, lambda *_: 7, seeds=[1], steps=20, metrics={"peak_device_mb": 3000}
    )
    store.add_curve(
        run.id, DEVICE_MEMORY_CURVE, np.array([(4, 3000, 1), (4, 3000, 9)], POINTS).tobytes()
    )
    picture = draw_memory(CurveCache(store), scene_of([run]), run, 16_000, True, 60, 11)
    assert picture.title.endswith("GPU ⠂⠂ 3 GB")
    (line,) = (line.plain for line in picture.lines if "3k┤" in line.plain)
    assert len(line.partition("┤")[2].strip()) > 30


@pytest.mark.parametrize("bounds", [(-0.4, 20), (-20, 0.4), (-10, 10), (5, 20), (-20, -5)])
def test_the_label_under_the_baseline_is_zero(bounds):
    rows = [
        Interval(Label("a"), 0, "7.00", 0, 0, None, None, "", True, False),
        Interval(Label("b"), 1, "7.50", 1, sum(bounds) / 2, bounds, None, "", False, False),
    ]
    plot = IntervalPlot(rows, title="", subtitle="", x_label="", unit="%")
    baseline, _, scale = (line.plain for line in draw_intervals(plot, True, 60, 5).lines)
    column = baseline.rindex("●")
    assert scale[column - 1 : column + 2].strip() == "0"
