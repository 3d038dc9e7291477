"""Ranking the rows of all experiments, and `agpt runs`."""

import json

import pytest

from agpt_core.base.errors import InputError
from agpt_core.runs.comparison import compare
from agpt_core.runs.reports.leaderboard import leaderboards
from agpt_core.runs.reports.runs import run_table
from agpt_tui.cli.results import runs as runs_command
from tests.support.made_up import add_experiment, add_three_experiments


def one_row(store, ppl, lr, **options):
    return add_experiment(
        store, {"a": {"train.lr": lr}}, lambda _, __, seed: ppl + seed / 100, **options
    )


def column(table, heading):
    place = table["columns"].index(heading)
    return [getattr(row[place], "text", row[place]) for row in table["rows"]]


def ranked_ids(store, metric=None):
    boards = leaderboards(store.runs(), metric)
    return {board.table["title"]: column(board.table, "run") for board in boards}


def test_rows_of_all_experiments_are_ranked_with_the_settings_that_differ(store):
    add_three_experiments(store)
    held_out, validation = (board.table for board in leaderboards(store.runs()))
    assert column(held_out, "run") == ["rates-2.2", "widths-1.2", "widths-1.1", "rates-2.1"]
    assert column(held_out, "ppl") == ["5.02", "6.02", "7.02", "9.02"]
    assert held_out["columns"][4:-2] == ["ppl", "d_model", "lr"]
    assert column(held_out, "lr")[0] == "0.003"
    assert column(validation, "ppl") == ["4.02"]  # lower than all, and in a table of its own
    assert "validation slice" in validation["title"]


def test_seeds_pool_across_experiments_and_a_repeated_one_counts_once(store):
    one_row(store, 7, 0.1, seeds=(1, 2))
    one_row(store, 7, 0.1, seeds=(2, 3))
    one_row(store, 6, 0.1, seeds=(1,), code="fedcba987654")
    (board,) = leaderboards(store.runs())
    assert column(board.table, "n") == ["1", "3"]
    assert column(board.table, "code") == ["fedcba", "012345"]


def test_scores_that_compare_refuses_are_never_in_one_ranking(store):
    one_row(store, 7, 0.1)
    one_row(store, 2, 0.2, metrics={"seen": "seen"})
    one_row(store, 3, 0.3, metrics={"scored_sha256": "b"})
    one_row(store, 40, 0.4, metrics={"tokenizer": "bpe", "positions": 30, "bpc": 1.5})
    assert sorted(ranked_ids(store).values()) == [
        ["study-2.1"],
        ["study-3.1"],
        ["study-4.1", "study-1.1"],  # by bits per character
    ]
    by_ppl = ranked_ids(store, "ppl")
    assert sorted(by_ppl.values()) == [[f"study-{n}.1"] for n in (1, 2, 3, 4)]
    assert sum("seen in training" in title for title in by_ppl) == 1


def test_another_score_ranks_in_its_own_direction_and_on_its_own_data(store):
    for lr, value, data in ((0.1, 0.6, "x"), (0.2, 0.9, "x"), (0.3, 0.99, "y")):
        stored = {"higher_is_better": True, "is_fraction": True, "data": data}
        one_row(store, 10 * value, lr, metrics={"scores": {"exam": stored}, "exam": value})
    one_row(store, 1, 0.4)
    assert list(ranked_ids(store, "exam").values()) == [["study-3.1"], ["study-2.1", "study-1.1"]]
    with pytest.raises(InputError, match="no score exan"):
        leaderboards(store.runs(), "exan")


def test_the_command_ranks_what_its_filter_lets_through(store, capsys):
    add_three_experiments(store)
    runs_command(filter_=["rates"], best=True, as_json=True)
    first, second = json.loads(capsys.readouterr().out)
    assert (first["rank"], first["score"]) == (1, pytest.approx(5.02))
    assert first["runs"] == ["rates-2.2", "rates-2.4", "rates-2.6"]
    assert (second["rank"], second["settings"]) == (2, {"train.lr": 0.1})
    runs_command(best=True)
    printed = capsys.readouterr().out
    assert printed.index("rates-2.2") < printed.index("widths-1.2") < printed.index("validation")


def test_a_list_of_runs_gives_validation_scores_a_column_of_their_own(store):
    add_three_experiments(store)
    table = run_table([store.run("rates-2.2"), store.run("tuned-3.1")])
    assert column(table, "result") == ["ppl 5.01 unseen", ""]
    assert column(table, "on validation") == ["", "ppl 4.01"]


def test_an_outside_model_is_ranked_by_a_score_that_older_runs_have_too(store):
    one_row(store, 7, 0.1)
    one_row(store, 9, 0.2, metrics={"tokenizer": "hf", "positions": 30, "bpb": 3.0})
    assert list(ranked_ids(store).values()) == [["study-1.1", "study-2.1"]]
    assert compare(store.runs()).groups[1].verdict == "worse"
