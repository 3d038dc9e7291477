"""A score where higher is better, defined in one file with no change outside it."""

import functools
import shutil
import sys

import numpy as np
import pytest
from scipy import stats

from agpt_core.base.errors import InputError, RunError
from agpt_core.evaluation import evaluators
from agpt_core.evaluation.evaluators import Score
from agpt_core.experiment.plan import Overrides
from agpt_core.experiment.presets import Arm, Preset
from agpt_core.experiment.search import SearchOverrides, plan_search
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.reports.bundles import import_bundle
from agpt_core.runs.reports.comparisons import finding
from agpt_core.runs.reports.export import export_runs
from agpt_core.runs.reports.plots import interval_plot, progress_plot
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.search import launch_search
from agpt_core.runs.search.proposals import _observation
from agpt_core.runs.store import Store
from tests.support import ROOT, agpt, agpt_json, queue, run_here

EXAMPLE = ROOT / "docs/examples/word_order.py"
# It rises with the loss, so whatever ranks by the loss, or takes lower for better, gets it wrong.
SURPRISE = """
import numpy as np
from agpt_core.evaluation.evaluators import Score, evaluator

@evaluator
def surprise(evaluation):
    sizes = evaluation.likelihood.block_characters
    nats = np.divide(evaluation.likelihood.block_losses, sizes)
    return Score("surprise", nats, sizes, higher_is_better=True)
"""


@pytest.fixture
def ngram(corpus):
    return {"corpus.source": str(corpus), "model.kind": "ngram"}


def test_an_accuracy_gets_its_verdict_in_points_and_travels_without_its_code(
    store, ngram, tmp_path
):
    plugin = shutil.copy(EXAMPLE, tmp_path)
    arms = {f"order{order}": Arm(settings={"model.order": order}) for order in (2, 5)}
    runs = control.wait(store, queue(store, ngram, arms=arms, plugins=[plugin]))
    low, high = (run.metrics["scores"]["order_accuracy"]["block_totals"] for run in runs)
    oracle = stats.ttest_rel(high, low)

    (ranking,) = compare(runs, metric="order_accuracy").rankings
    _, group = ranking.groups
    assert (group.verdict, ranking.best) == ("better", group)
    assert group.delta == pytest.approx(100 * (np.mean(high) - np.mean(low)))
    assert group.interval == pytest.approx(100 * np.array(oracle.confidence_interval()))
    assert "points above order2" in finding(ranking)
    assert compare(runs, "order5", metric="order_accuracy").groups[0].verdict == "worse"

    plot = interval_plot(ranking)
    assert [(row.rank, row.delta) for row in plot.rows] == [(1, 0), (0, group.delta)]
    picture = tmp_path / "a.svg"
    export_runs(Selection(store, runs, metric="order_accuracy"), picture)
    assert "order_accuracy (points), higher is better" in picture.read_text(encoding="utf-8")

    export_runs(Selection(store, runs), tmp_path / "a.agpt")
    (tmp_path / EXAMPLE.name).unlink()
    _, row = agpt_json("compare", "--metric", "order_accuracy")
    assert (row["delta_points"], row["delta_percent"]) == (group.delta, None)
    assert row["order_accuracy_mean"] == pytest.approx(np.mean(high))
    assert "Δ points" in agpt("compare", "--metric", "order_accuracy").stdout
    elsewhere = Store(tmp_path / "elsewhere")
    import_bundle(elsewhere, tmp_path / "a.agpt")
    assert compare(elsewhere.runs(), metric="order_accuracy").groups[1].interval == group.interval


def search(store, settings, tmp_path, metric):
    (tmp_path / "surprise.py").write_text(SURPRISE, encoding="utf-8")
    plugins = [str(tmp_path / "surprise.py")]
    preset = Preset(name="test", settings=settings | {"model.order": 4}, plugins=plugins)
    wanted = SearchOverrides({"model.order": [1, 2, 3]}, 3, metric)
    plan = plan_search(preset, Overrides(), wanted, workers=2)
    return Selection(store, control.wait(store, launch_search(store, plan)))


def test_a_search_maximizes_it_and_confirms_by_it(store, ngram, tmp_path):
    selection = search(store, ngram, tmp_path, "surprise")
    (findings,) = selection.only_search()
    assert findings.ranked() == sorted(findings.trials, key=lambda run: -run.metrics.nll)
    assert [run.point["model.order"] for run in findings.ranked()] == [1, 2, 3]
    minimized = [_observation(run, findings.metric).objective for run in findings.ranked()]
    assert minimized == sorted(minimized)
    best_so_far, *_ = progress_plot(findings, drop_outliers=False).series
    assert best_so_far.y.tolist() == sorted(best_so_far.y)
    assert best_so_far.y[-1] == pytest.approx(max(run.metrics.nll for run in findings.trials))
    (ranking,) = selection.comparison().studies
    _, winner = ranking.groups
    assert (winner.settings["model.order"], winner.verdict) == (1, "better")
    assert compare(findings.confirmation).groups[1].verdict == "worse"


def test_a_search_for_an_unknown_score_fails_at_its_first_trial(store, ngram, tmp_path):
    selection = search(store, ngram, tmp_path, "surprize")
    assert len(selection.runs) == 1
    assert "no score surprize" in selection.report().notes[-1]


def test_without_an_evaluator_a_search_for_an_unknown_score_is_refused(ngram):
    wanted = SearchOverrides({"model.order": [1, 2, 3]}, 3, "surprise")
    with pytest.raises(InputError, match="no score surprise"):
        plan_search(Preset(name="test", settings=ngram), Overrides(), wanted, workers=2)


@pytest.fixture
def built_in(tmp_path, monkeypatch):
    """Puts a file in the package of built-in evaluators."""
    (tmp_path / "package").mkdir()
    monkeypatch.setattr(evaluators, "__path__", [str(tmp_path / "package")])
    yield lambda source: (tmp_path / "package/new.py").write_text(source, encoding="utf-8")
    del sys.modules[f"{evaluators.__name__}.new"]


def test_a_new_file_in_the_package_scores_every_run(built_in, ngram, tmp_path):
    built_in(SURPRISE)
    metrics = run_here(ngram, tmp_path / "run").metrics
    assert metrics["surprise"] == pytest.approx(metrics.nll)


def test_a_score_cannot_replace_another_metric(built_in, ngram, tmp_path):
    built_in(SURPRISE.replace('"surprise"', '"ppl"'))
    with pytest.raises(RunError, match="ppl exists already"):
        run_here(ngram, tmp_path / "run")


@pytest.mark.parametrize(
    "arguments",
    [
        ("A b", [1]),
        ("a", []),
        ("a", 1),
        ("a", [np.nan]),
        ("a", [1], [0]),
        ("a", [1], [1, 1]),
        ("a", [2]),
    ],
)
def test_a_malformed_score_is_refused(arguments):
    with pytest.raises(RunError, match="Fix its evaluator"):
        Score(*arguments, higher_is_better=True, is_fraction=True)


def test_scores_from_before_an_evaluator_was_edited_are_ranked_apart(store, ngram, tmp_path):
    plugin = tmp_path / "surprise.py"
    runs = []
    for source in (
        SURPRISE,
        SURPRISE + "    # a comment",
        SURPRISE.replace('", nats', '", 2 * nats'),
    ):
        plugin.write_text(source, encoding="utf-8")
        runs += queue(store, ngram, plugins=[str(plugin)])
    rankings = compare(control.wait(store, runs), metric="surprise").rankings
    assert sorted(len(ranking.groups) for ranking in rankings) == [1, 2]


def test_an_evaluator_may_be_a_partial_whose_data_is_no_string():
    def scaled(_, factor):
        return Score("scaled", [factor], higher_is_better=True, data=7)

    (score,) = evaluators.evaluator(functools.partial(scaled, factor=2))(None)
    assert (score.value, score.data[:2]) == (2, "7 ")


def test_a_partials_arguments_are_part_of_its_definition():
    def top(_, k, helper):
        return Score("top", [k], higher_is_better=True)

    first, again, edited = (
        evaluators.evaluator(functools.partial(top, k=k, helper=object()))(None)[0].data
        for k in (1, 1, 5)
    )
    assert first == again != edited
