"""The frontier picks sizes on the validation slice, and tests the picks on held-out text."""

import json

import numpy as np
import pytest

from agpt_core.base.errors import InputError
from agpt_core.evaluation.evaluators import Score
from agpt_core.evaluation.items import Items
from agpt_core.runs.comparison import compare
from agpt_core.runs.comparison.frontier import frontier
from agpt_core.runs.reports.export import export_runs
from agpt_core.runs.reports.plots import Shape, frontier_plot
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.rescoring import add_score
from tests.support.made_up import add_experiment, add_scaling_study


def test_sizes_are_chosen_on_validation_and_tested_against_the_baselines_own_choice(store):
    ranking = compare(add_scaling_study(store), "plain").rankings[0]
    before = [(group.delta, group.verdict) for group in ranking.groups]
    found = frontier(ranking)
    rows = [(p.group.arm, p.budget, p.size, p.edges, p.group.verdict) for p in found.points]
    assert rows == [
        ("plain", 1e9, {"model.d_model": 32}, {}, "baseline"),
        ("plain", 1e11, {"model.d_model": 64}, {"model.d_model": "largest"}, "baseline"),
        ("counted", 1e9, {"model.d_model": 16}, {"model.d_model": "smallest"}, "better"),
        ("counted", 1e11, {"model.d_model": 32}, {}, "no detectable difference"),
        ("ngram", None, {}, {}, None),
    ]
    assert found.points[2].group.delta == pytest.approx(100 * (6.02 / 9.02 - 1))
    assert [(group.delta, group.verdict) for group in ranking.groups] == before
    plain, at_edge, *_, level = frontier_plot(found).series
    assert (plain.x.tolist(), plain.y.tolist()) == ([1e9, 1e11], pytest.approx([9.02, 5.02]))
    assert (at_edge.shape, at_edge.x.tolist()) == (Shape.BEST, [1e11])
    assert (level.shape, level.y.tolist()) == (Shape.LEVEL, [7, 7])


def test_it_exports_as_a_table_as_records_and_as_a_picture(store, tmp_path):
    selection = Selection(store, add_scaling_study(store))
    assert "edge: largest d" in export_runs(selection, None, what="frontier")
    records = json.loads(export_runs(selection, None, what="frontier", format_="json"))
    assert [(row["budget"], row["at_edge"]) for row in records[:2]] == [(1e9, False), (1e11, True)]
    export_runs(selection, tmp_path / "frontier.svg", what="frontier")
    assert "size at the edge of those tried" in (tmp_path / "frontier.svg").read_text()


@pytest.mark.parametrize(
    ("settings", "problem"),
    [({"train.flops": 1e9}, "no validation scores"), ({}, "None of these runs has a budget")],
)
def test_held_out_scores_never_choose_a_size(store, settings, problem):
    sweep = {"model.d_model": [16, 32]}
    runs = add_experiment(store, {"a": settings}, lambda *_: 7, sweep=sweep)
    with pytest.raises(InputError, match=problem):
        export_runs(Selection(store, runs), None, what="frontier")


def test_validation_scores_that_chose_a_size_get_no_verdict(store):
    runs = add_experiment(
        store,
        {"a": {}, "b": {"model.prior": 3}},
        lambda arm, point, seed: point["model.d_model"] / (1 + (arm == "b")) + seed / 100,
        settings={"train.tokens": 10**6, "eval.protocol": "validation"},
        sweep={"model.d_model": [16, 32]},
    )
    points = frontier(compare(runs).rankings[0]).points
    assert [(p.size["model.d_model"], p.group.verdict) for p in points] == [(16, None)] * 2


def test_the_note_names_the_data_that_chose_each_size(store):
    settings = {"train.tokens": 10**6, "eval.protocol": "validation"}
    sweep = {"model.d_model": [16, 32]}
    runs = add_experiment(store, {"a": {}}, lambda *a: 7 + a[2], settings=settings, sweep=sweep)
    for run in runs:
        items = Items("blimp", {"tense": 2}, np.array([1.0, run.point["model.d_model"] > 16]))
        score = Score("pairs_accuracy", items, higher_is_better=True, is_fraction=True, data="x")
        add_score(store, run.id, score)
    text = export_runs(Selection(store, store.runs(), metric=score.name), None, what="frontier")
    assert "on blimp." in text
    assert "validation" not in text
