import pytest

from agpt_core.base.errors import InputError
from agpt_core.runs.notes import RunFilter, annotate
from agpt_core.runs.store.lookup import select
from tests.support import agpt, agpt_json
from tests.support.made_up import add_experiment

ARMS = {"real": {}, "wrap": {"synth.method": "wrap", "train.lr": 0.001}}


@pytest.fixture
def study(store):
    return add_experiment(store, ARMS, lambda arm, _, seed: 7 + seed / 10, seeds=(1, 2))


def test_a_note_is_added_to_and_stays_text(study):
    agpt("note", "study-1.2", "[bold]first[/] '; DROP TABLE runs")
    agpt("note", "study-1.2", "second")
    agpt("note", "study-1", "for the paper", "--name", "cafe\u0301")
    (run,) = agpt_json("runs", "--filter", "SECOND")
    assert run["note"] == "[bold]first[/] '; DROP TABLE runs\nsecond"
    assert (run["id"], run["name"], run["experiment_note"]) == (
        "study-1.2",
        "café",
        "for the paper",
    )
    listed = agpt("runs", "café").stdout
    assert "for the paper [bold]first[/]" in listed
    assert listed.count("python-docs") == 4


def test_a_name_stands_for_the_latest_that_has_it(store, study):
    later = add_experiment(store, ARMS, lambda *_: 7, seeds=(1,))
    for experiment in store.experiments():
        annotate(store, experiment, name="trial run")
    annotate(store, study[0], name="best")
    assert [run.id for run in select(store, ["trial run"])] == [run.id for run in later]
    assert [run.id for run in select(store, ["best"])] == ["study-1.1"]
    with pytest.raises(InputError, match="no run or experiment"):
        select(store, [""])


@pytest.mark.parametrize(
    "changes", [{"name": "a\nb"}, {"name": "a" * 81}, {"remark": "a" * 10_001}]
)
def test_what_is_too_long_is_refused_and_nothing_is_lost(store, study, changes):
    annotate(store, study[0], name="kept", remark="kept")
    with pytest.raises(InputError, match="at most"):
        annotate(store, store.run("study-1.1"), **changes)
    assert (store.run("study-1.1").name, store.run("study-1.1").remark) == ("kept", "kept")


@pytest.mark.parametrize(
    ("words", "places"),
    [
        ("", [1, 2, 3, 4]),
        ("WRAP", [2, 4]),
        ("python-docs seed=2", [3, 4]),
        ("lr=1e-3", [2, 4]),
        ("train.lr=0.02 done", [1, 3]),
        ("method=wrap real", []),
        ("%", []),
    ],
)
def test_a_filter_matches_words_and_settings(study, words, places):
    assert [run.place for run in study if RunFilter(words).matches(run)] == places
