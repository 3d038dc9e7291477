from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from agpt_core.base.errors import InputError
from agpt_core.evaluation.evaluators import Score
from agpt_core.experiment.metrics import Metrics
from agpt_core.runs.comparison import compare, group_runs
from agpt_core.runs.comparison.history import decide
from agpt_core.runs.reports.comparisons import comparison_notes, score_tables
from tests.support.made_up import add_experiment

ARMS = {"real": {}, "wrap": {"synth.method": "wrap"}, "v1": {"synth.method": "wormhole-v1"}}


def scores(**by_arm):
    return lambda arm, point, seed: by_arm[arm][(seed or 1) - 1]


def rows(runs, baseline="real"):
    return {group["label"]: group for group in compare(runs, baseline).to_json()}


def test_groups_intervals_and_verdicts(store):
    real, wrap = [7.0, 7.1, 6.9], [7.6, 7.7, 7.9]
    found = rows(add_experiment(store, ARMS, scores(real=real, wrap=wrap, v1=[6.9, 7.2, 7.0])))
    assert [(g["baseline"], g["n"], g["verdict"]) for g in found.values()] == [
        (True, 3, "baseline"),
        (False, 3, "worse"),
        (False, 3, "no detectable difference"),
    ]
    interval = stats.ttest_ind(wrap, real, equal_var=False).confidence_interval(
        0.96
    )  # 3 seeds' level
    assert found["wrap"]["interval"] == pytest.approx([100 * end / 7 for end in interval])
    assert found["wrap"]["delta_percent"] == pytest.approx(100 * (np.mean(wrap) / 7 - 1))
    assert found["wrap"]["settings"] == {"synth.method": "wrap"}


def test_a_verdict_allows_for_the_number_of_comparisons(store):
    runs = add_experiment(
        store, ARMS, scores(real=[7.0, 7.1, 6.9], wrap=[6.75, 6.85, 6.65], v1=[7.0, 7.1, 6.9])
    )
    assert rows([run for run in runs if run.arm != "v1"])["wrap"]["verdict"] == "better"
    assert rows(runs)["wrap"]["verdict"] == "no detectable difference"


def test_one_seed_is_too_few_but_an_arm_without_randomness_is_exact(store):
    arms = {**ARMS, "v1": {"model.kind": "ngram"}}
    found = rows(
        add_experiment(store, arms, scores(real=[7.0, 7.1, 6.9], wrap=[9, None, None], v1=[4.5]))
    )
    assert (found["wrap"]["verdict"], found["wrap"]["interval"]) == ("too few seeds", None)
    assert (found["v1"]["n"], found["v1"]["verdict"]) == (1, "better")


def test_two_checkpoints_are_one_draw_each(store):
    runs = add_experiment(
        store,
        {"a": {"model.kind": "ngram"}, "b": {"model.kind": "ngram", "model.order": 2}},
        scores(a=[7], b=[6]),
    )
    assert rows(runs, "a")["b"]["verdict"] == "not tested"
    for run in runs:
        run.config.settings["model.init"] = run.arm
    assert rows(runs, "a")["b"]["verdict"] == "too few seeds"


def test_repeats_count_once_and_unfinished_runs_are_named(store):
    first = add_experiment(
        store, ARMS, scores(real=[7, 7.1, None], wrap=[8, 8.1, None], v1=[9, 9.1, 9.2])
    )
    second = add_experiment(
        store,
        ARMS,
        scores(real=[7, 7.1, 7.2], wrap=[8, None, None], v1=[9, 9.1, 9.2]),
        settings={"train.threads": 2},
    )
    comparison = compare(first + second, "real")
    assert [len(group.runs) for group in comparison.groups] == [3, 2, 3]
    assert comparison_notes(comparison) == [
        "Left out as failed: study-1.8 (wrap 3), study-2.8 (wrap 3)."
    ]


def test_after_a_change_of_code_each_arm_faces_the_baseline_that_ran_with_it(store):
    arms = {arm: ARMS[arm] for arm in ("real", "wrap")}
    old = add_experiment(store, arms, scores(real=[7, 7.1, 7.2], wrap=[8, 8.1, 8.2]), code="old")
    new = add_experiment(store, arms, scores(real=[5, 5.1, 5.2], wrap=[6, 6.1, 6.2]), code="new")
    assert {label: group["compared_with"] for label, group in rows(old + new).items()} == {
        "real code=old": None,
        "real code=new": None,
        "wrap code=old": "real code=old",
        "wrap code=new": "real code=new",
    }


def test_the_baseline_is_matched_at_each_sweep_point(store):
    def score(arm, point, seed):
        return point["train.steps"] * (1.1 if arm == "wrap" else 1) + seed / 1000

    sweep = {"train.steps": [5, 10], "trie.depth": [4, 8]}
    runs = add_experiment(store, {arm: ARMS[arm] for arm in ("real", "wrap")}, score, sweep=sweep)
    wraps = [group for group in rows(runs).values() if group["arm"] == "wrap"]
    assert [group["compared_with"] for group in wraps] == ["real steps=5"] * 2 + [
        "real steps=10"
    ] * 2
    assert [group["delta_percent"] for group in wraps] == pytest.approx([10] * 4, abs=0.01)
    assert (
        rows(runs, "trie.depth=4")["wrap steps=10 depth=8"]["compared_with"]
        == "wrap steps=10 depth=4"
    )
    lacking = [run for run in runs if not (run.arm == "real" and run.point["train.steps"] == 10)]
    assert rows(lacking)["wrap steps=10 depth=4"]["delta_percent"] is None


def test_one_swept_arm_faces_its_first_point(store):
    runs = add_experiment(
        store,
        {"wrap": ARMS["wrap"]},
        lambda _, p, seed: p["trie.depth"] + seed / 99,
        sweep={"trie.depth": [32, 48]},
    )
    assert [group["verdict"] for group in rows(runs, "wrap").values()] == ["baseline", "worse"]


@pytest.mark.parametrize(
    "other", [{"metrics": {"scored_sha256": "b"}}, {"settings": {"eval.protocol": "published"}}]
)
def test_other_texts_and_protocols_are_never_ranked_together(store, other):
    first = add_experiment(store, {"real": {}}, scores(real=[7, 7.1, 7.2]))
    second = add_experiment(store, {"wrap": ARMS["wrap"]}, scores(wrap=[3, 3.1, 3.2]), **other)
    found = rows(first + second)
    assert (found["wrap"]["delta_percent"], found["wrap"]["ranking"]) == (None, 1)


def test_a_seen_score_gets_no_verdict_against_an_unseen_one(store):
    honest = add_experiment(store, {"real": {}}, lambda arm, point, seed: 5 + seed / 100)
    arms = {"leaky": {"train.lr": 0.1}}
    leaky = add_experiment(store, arms, lambda *run: 2 + run[2] / 100, metrics={"seen": "seen"})
    comparison = compare(honest + leaky, "real")
    (group,) = (group for group in comparison.groups if group.arm == "leaky")
    assert (group.verdict, group.interval) == ("not comparable", None)
    assert "A seen score gets no verdict" in score_tables(comparison)[0]["note"]


def test_runs_are_grouped_by_the_split_that_their_settings_came_to(store):
    arms = {
        "first": {"corpus.format": "text", "corpus.documents": "none"},
        "later": {"corpus.documents": "none"},
        "shuffled": {"corpus.documents": "lines"},
    }
    runs = add_experiment(store, arms, lambda arm, point, seed: 5 + seed / 100)
    assert [len(group.repeats) for group in compare(runs).groups] == [3, 0]


def test_tokenizers_are_compared_in_bits_per_character(store):
    first = add_experiment(store, {"real": {}}, scores(real=[3.999, 4, 4.001]))
    pieces = {"tokenizer": "bpe", "positions": 30, "bpc": 1.5}
    second = add_experiment(
        store, {"bpe": {"corpus.tokenizer": "bpe"}}, scores(bpe=[40, 41, 42]), metrics=pieces
    )
    assert rows(first + second)["bpe"]["delta_percent"] == pytest.approx(-25, abs=1e-3)
    assert "bpc" in score_tables(compare(first + second))[0]["columns"]


def with_accuracy(run, accuracy, **options):
    score = Score("accuracy", [accuracy], higher_is_better=True, is_fraction=True, **options)
    metrics = run.metrics.updated(scores={"accuracy": score.to_json()}, accuracy=accuracy)
    return replace(run, metrics=metrics)


def test_runs_that_lack_the_score_are_named_and_no_other_arm_becomes_the_baseline(store):
    runs = add_experiment(store, ARMS, lambda arm, _, seed: 7 + len(arm) + seed / 10)
    runs = [run if run.arm == "real" else with_accuracy(run, 0.5) for run in runs]
    comparison = compare(runs, "real", metric="accuracy")
    assert [(group.arm, group.verdict) for group in comparison.groups] == [
        ("wrap", None),
        ("v1", None),
    ]
    assert "lacking this score: study-1.1" in comparison_notes(comparison)[0]
    with pytest.raises(InputError, match=r"no score acuracy.*accuracy"):
        compare(runs, metric="acuracy")


def test_scores_of_different_data_or_tokens_are_never_ranked_together(store):
    runs = add_experiment(store, ARMS, lambda arm, _, seed: 7 + len(arm) + seed / 10)
    apart = [with_accuracy(run, 0.5, data=run.arm) for run in runs]
    assert len(compare(apart, metric="accuracy").rankings) == 3
    mixed = [replace(run, metrics=run.metrics.updated(tokenizer=run.arm)) for run in runs]
    with pytest.raises(InputError, match="per token"):
        compare(mixed, metric="ppl")


@pytest.mark.parametrize("finished", [0, 5, 12])
def test_runs_without_a_score_get_the_groups_and_baselines_of_the_final_table(store, finished):
    arms = {"real": {}, "wrap": {"synth.method": "wrap"}}
    runs = add_experiment(
        store, arms, lambda *key: 7 + key[2] / 10, sweep={"train.lr": [0.001, 0.01]}
    )
    queued = [replace(run, state="queued", metrics=Metrics(), code="") for run in runs]

    def pairing(groups):
        return {
            g.label: ({run.id for run in g.runs}, g.against and g.against.label) for g in groups
        }

    live = pairing(group_runs(runs[:finished] + queued[finished:], "real"))
    assert live == pairing(compare(runs, "real").groups)
    assert live["wrap lr=0.01"][1] == "real lr=0.01"


def test_timed_repeats_that_took_different_steps_raise_no_alarm(store):
    for steps, ppl in ((100, 5.0), (104, 4.9)):
        timed = {"budgeted_steps": steps}
        add_experiment(store, {"real": {}}, scores(real=[ppl, 5.1, 5.2]), metrics=timed)
    note = score_tables(compare(store.runs()))[0]["note"]
    assert "different steps" in note
    assert "Warning" not in note


def test_repeats_that_gave_different_scores_both_show_with_a_warning(store):
    first = add_experiment(store, {"real": {}}, scores(real=[5.0, 5.1, 5.2]))
    same = add_experiment(store, {"real": {}}, scores(real=[5.0, 5.1, 5.2 + 1e-12]))
    other = add_experiment(store, {"real": {}}, scores(real=[5.0, 5.1, 6.0]))
    assert "Warning" not in score_tables(compare(first + same))[0]["note"]
    runs = first + same + other
    comparison = compare(runs)
    for groups in (comparison.groups, group_runs(runs)):
        assert {g.label: g.runs for g in groups} == {
            "real (study-1)": first,
            "real (study-3)": other,
        }
    assert "ppl 5.2 in study-1.3 and 6 in study-3.3" in score_tables(comparison)[0]["note"]
    assert [group["disagrees_with"] for group in comparison.to_json()] == [[], ["study-1.3"]]


@pytest.mark.parametrize(
    ("speeds", "verdict"),
    [
        ((100, 101), "better"),
        ((100, 70), "better"),
        ((70, 100), "timed unevenly"),
        ((None, None), "timed unevenly"),  # as 0.2.0 stored them
    ],
)
def test_a_lead_that_may_come_from_timing_gets_no_verdict(store, speeds, verdict):
    runs = []
    for clip, ppl, steps, speed in zip((1, 2), (9, 8), (54, 94), speeds, strict=True):
        timing = {"machine_gflops": speed, "budget_used": 1.0} if speed else {}
        runs += add_experiment(
            store,
            {f"clip{clip}": {"train.seconds": 0.6, "train.clip": clip}},
            lambda _, __, seed, ppl=ppl: ppl + seed / 100,
            metrics={"budgeted_steps": steps, **timing},
        )
    assert compare(runs).groups[1].verdict == verdict


@pytest.mark.parametrize(
    ("used", "steps", "words"),
    [(1.1, 50, None), (2, 50, "took 1.20 s of 0.6 s"), (0.5, 50, "took 0.30 s"), (0.5, 25, None)],
)
def test_a_run_that_misses_its_budget_says_so(store, used, steps, words):
    metrics = {"budgeted_steps": 50, "steps": steps, "budget_used": used}
    arms = {"real": {"train.seconds": 0.6}}
    runs = add_experiment(store, arms, lambda *_: 7, seeds=[1], metrics=metrics)
    note = score_tables(compare(runs))[0]["note"]
    assert f"study-1.1 {words}" in note if words else "Missed" not in note


def test_seeds_that_had_different_precisions_are_not_pooled(store):
    arms = {"real": {}, "wide": {"model.d_model": 128}}
    results = scores(real=[7, 7.1, 7.2, 7.3], wide=[6, 6.1, 6.2, 6.3])
    mixed = {"train.precision": "mixed"}
    runs = add_experiment(store, arms, results, seeds=(1, 2, 3, 4), settings=mixed)

    def having(precision):
        return [replace(r, metrics=r.metrics.updated(precision=precision(r))) for r in runs]

    assert list(rows(having(lambda _: "bfloat16"))) == ["real", "wide"]
    by_seed = having(lambda run: "float32" if run.seed > 2 else "bfloat16")
    assert {label: group["compared_with"] for label, group in rows(by_seed).items()} == {
        "real in bfloat16": None,
        "real in float32": None,
        "wide in bfloat16": "real in bfloat16",
        "wide in float32": "real in float32",
    }
    assert [len(group.runs) for group in group_runs(by_seed)] == [2] * 4
    running = [replace(run, state="running") for run in by_seed]
    seeds = {group.label: [run.seed for run in group.runs] for group in group_runs(running)}
    assert (seeds["real in bfloat16"], seeds["real in float32"]) == ([1, 2], [3, 4])
    versions = tuple([run for run in by_seed if run.arm == arm] for arm in ("wide", "real"))
    assert "others in float32" in decide(lambda _: versions, 4).reason
    by_arm = having(lambda run: "float32" if run.arm == "real" else "bfloat16")
    assert list(rows(by_arm)) == ["real in float32", "wide in bfloat16"]


def test_a_run_from_before_the_precision_key_is_told_from_a_mixed_one(store):
    def launch(precision):
        results = scores(real=[7, 7.1])
        settings = {"train.precision": precision}
        return add_experiment(store, {"real": {}}, results, seeds=(1, 2), settings=settings)

    old = launch("float32")
    for run in old:
        del run.config.settings["train.precision"]
    assert list(rows(old + launch("float32"))) == ["real"]
    assert list(rows(old + launch("mixed"))) == ["real", "real precision=mixed"]
