"""Intervals over seeds and text, against scipy and against simulations whose truth is known."""

import math
import shutil
import sqlite3
from contextlib import closing
from dataclasses import fields, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.options import EvalOptions
from agpt_core.evaluation.protocols import score
from agpt_core.evaluation.scoring import token_losses
from agpt_core.experiment.metrics import Metrics
from agpt_core.models.kinds import NgramOptions
from agpt_core.models.ngram import Ngram
from agpt_core.runs.comparison import compare, give_verdicts
from agpt_core.runs.comparison.groups import Group, Need, Ranking, Verdict
from agpt_core.runs.comparison.statistics import (
    SEED_COUNTS,
    Evidence,
    Look,
    Noise,
    block_noise,
    holm,
    seed_noise,
)
from agpt_core.runs.reports.bundles import import_bundle, write_bundle
from agpt_core.runs.reports.comparisons import score_tables
from agpt_core.runs.store import Store
from agpt_core.runs.store.migrations import MIGRATIONS
from agpt_core.runs.store.records import NewRun
from agpt_core.runs.store.removal import remove_runs
from agpt_core.text.corpus import load_corpus
from agpt_core.text.options import CorpusOptions
from tests.support import agpt, agpt_json, prose, run_here, sets
from tests.support.made_up import add_experiment

samples = st.lists(
    st.integers(100, 999).map(lambda n: n / 100), min_size=2, max_size=6, unique=True
)
LENGTHS = np.random.default_rng(0).integers(700, 1300, 30)


@given(samples, samples)
def test_seeds_alone_give_welchs_interval_at_the_level_of_their_look(a, b):
    test = stats.ttest_ind(a, b, equal_var=False)
    look = Look.at([seed_noise(a), seed_noise(b)], None, [len(a), len(b)])
    assert look.level == pytest.approx(0.04)
    assert look.dof == pytest.approx(min(test.df, 2 * min(len(a), len(b)) - 2))
    look = look._replace(dof=test.df)
    expected = (*test.confidence_interval(1 - look.level), min(1, test.pvalue * 0.05 / look.level))
    assert tuple(look.test(np.mean(a) - np.mean(b))) == pytest.approx(expected, rel=1e-6, abs=1e-9)


@given(samples)
def test_equal_blocks_alone_give_a_paired_t_interval(gaps):
    test = stats.ttest_1samp(gaps, 0)
    ours = Look.at([], block_noise(np.array(gaps), np.ones(len(gaps))), []).test(np.mean(gaps))
    assert tuple(ours) == pytest.approx((*test.confidence_interval(), test.pvalue), abs=1e-9)


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def looks(random, planned, text_sd=0, gap=0.0, most=100):
    """The evidence at any count of seeds, whose sd is 1. A lone arm meets an exact one."""
    arms = random.normal(size=(len(planned), most)).tolist()
    text = Noise(text_sd**2 * random.chisquare(29) / 29, 29) if text_sd else None
    offset = gap + random.normal(0, text_sd)

    def evidence(n):
        own = [
            arm[: max(n, plan) if plan > min(planned) else n]
            for arm, plan in zip(arms, planned, strict=True)
        ]
        first, *others = (sum(values) / len(values) for values in own)
        seeds = [seed_noise(values) for values in own]
        return Evidence(offset + first - sum(others), seeds, text, [0.0] * len(own), planned)

    return evidence


def has_verdict(evidence):
    return abs(evidence.difference) > evidence.look.margin()


def as_advised(at, n):
    while n and not has_verdict(evidence := at(n)):
        n = next((m for m in SEED_COUNTS if m > n and evidence.is_detectable(m, 0.05)), None)
    return bool(n)


@pytest.mark.parametrize(
    ("planned", "text_sd"),
    [([n, n], 0) for n in (2, 3, 4, 6, 10)]
    + [([2, 2], 0.3), ([3, 3], 1), ([3], 0), ([6], 0.3), ([2, 10], 0), ([3, 10], 0)],
    ids=str,
)
def test_equal_arms_seldom_get_a_verdict_however_often_seeds_are_added(planned, text_sd):
    random = np.random.default_rng(4)
    studies = [looks(random, planned, text_sd) for _ in range(2000)]
    assert np.mean([any(has_verdict(at(n)) for n in range(2, 13)) for at in studies]) < 0.065
    assert np.mean([as_advised(at, min(planned)) for at in studies[:1000]]) < 0.065


@pytest.mark.parametrize(("seeds", "gap"), [(2, 6), (3, 3), (4, 3), (6, 2), (10, 1.5)])
def test_the_planned_look_keeps_most_of_the_power_of_a_single_test(seeds, gap):
    random = np.random.default_rng(5)
    firsts = [looks(random, [seeds] * 2, gap=gap, most=seeds)(seeds) for _ in range(1000)]
    single = sum(abs(f.difference) > f.look._replace(level=0.05).margin() for f in firsts)
    assert sum(map(has_verdict, firsts)) > 0.85 * single > 350


ARMS = {"real": {}, "wrap": {"synth.method": "wrap"}}


def launch(store, seeds, arms=ARMS, failing=None):
    def ppl(arm, _, seed):
        return None if seed == failing else 7 + math.sin(seed + ord(arm[0])) / 10

    return add_experiment(store, arms, ppl, seeds=seeds)


def plans(store):
    baseline, group = compare(store.runs()).groups
    return baseline.planned_seeds(group), group.planned_seeds(baseline)


@pytest.mark.parametrize(
    ("launches", "planned"),
    [
        ([range(6)], 6),
        ([range(3), range(3, 9)], 3),
        ([range(3), range(6)], 3),
        ([[0], range(4)], 4),
        ([[0], range(1, 4)], 4),
        ([[0], [1], [2]], 2),
    ],
    ids=str,
)
def test_the_earliest_launch_that_allows_a_test_is_the_plan(store, launches, planned):
    for seeds in launches:
        launch(store, seeds)
    assert plans(store) == (planned, planned)


def test_a_new_arm_is_first_looked_at_with_the_seeds_that_its_baseline_has_by_then(store):
    launch(store, range(3), {"real": {}})
    launch(store, range(3, 5), {"real": {}})
    launch(store, range(8), {"wrap": ARMS["wrap"]})
    launch(store, range(5, 8), {"real": {}})
    assert plans(store) == (5, 8)


def test_a_new_arm_launched_with_an_old_baseline_has_its_full_first_look(store):
    launch(store, range(3), {"real": {}})
    launch(store, range(6))
    assert plans(store) == (6, 6)


def test_the_plan_survives_failures_removal_a_bundle_and_a_lost_database(store, tmp_path):
    first = launch(store, range(6), failing=1)
    launch(store, range(6, 9))
    remove_runs(store, [run.id for run in first if run.seed == 0])
    assert plans(store) == (6, 6)
    write_bundle(store, store.runs()[::-1], tmp_path / "a.agpt", checkpoints=False)
    import_bundle(other := Store(tmp_path / "other"), tmp_path / "a.agpt")
    assert plans(other) == (6, 6)
    shutil.copytree(store.home, tmp_path / "lost", ignore=shutil.ignore_patterns("store.sqlite*"))
    assert plans(Store(tmp_path / "lost")) == (6, 6)


def test_an_older_store_tells_an_extension_by_the_experiment_launched_before_it(store):
    first = launch(store, range(4))
    launch(store, range(2), {"other": {"train.steps": 7}})
    late = {field.name: getattr(first[0], field.name) for field in fields(NewRun)}
    store.add_runs(first[0].experiment, [NewRun(**late)])
    remove_runs(store, [first[2].id])
    with closing(sqlite3.connect(store.home / "store.sqlite")) as old:
        old.execute("ALTER TABLE runs DROP COLUMN launched_seeds")
        for step in MIGRATIONS[6]:
            old.execute(step)
        inferred = [count for (count,) in old.execute("SELECT launched_seeds FROM runs")]
    assert inferred == [3, 4, 4, 3, 4, 3, 4, 2, 2, 1]


def test_a_row_that_lacks_a_planned_seed_is_advised_to_complete_its_plan(store):
    def ppl(arm, _, seed):
        return None if seed > 4 else 7 + 0.2 * (arm == "wrap") + seed / 18

    group = compare(add_experiment(store, ARMS, ppl, seeds=range(7))).groups[1]
    assert (group.verdict, group.seeds_needed) == (Verdict.UNDETECTED, 7)


def test_six_planned_seeds_give_a_narrower_interval_than_three_and_three_more(store, tmp_path):
    in_parts = Store(tmp_path / "other")
    runs = launch(store, range(6)), launch(in_parts, range(3)) + launch(in_parts, range(3, 6))
    planned, extended = (compare(own).groups[1].interval for own in runs)
    assert extended[0] < planned[0] < planned[1] < extended[1]


def test_a_row_whose_interval_leaves_out_0_has_a_verdict_or_says_why_not(store):
    def ppl(_, point, seed):
        return 7 + seed / 100 + (point["train.steps"] - 1) / 200

    runs = add_experiment(store, {"real": {}}, ppl, sweep={"train.steps": list(range(1, 26))})
    comparison = compare(runs)
    (table,) = score_tables(comparison)
    shown = {(g.interval[0] > 0, g.verdict_text) for g in comparison.groups[1:]}
    assert shown == {
        (False, "no detectable difference"),
        (True, "not detected after Holm"),
        (True, "worse"),
    }
    assert "not detected after Holm" in str(table["rows"])
    assert "After Holm" in table["note"]


@pytest.fixture
def simulate(store):
    """Compares two arms whose true losses differ by `gap`, on a text drawn afresh."""
    (template,) = add_experiment(store, {"real": {}}, lambda *_: 7, seeds=(1,))

    def run_with(per_character, seed, count):
        totals = per_character * LENGTHS
        nll = totals.sum() / LENGTHS.sum()
        metrics = {"nll": nll, "ppl": math.exp(nll), "positions": LENGTHS.sum()}
        blocks = {"block_losses": totals.tolist(), "block_characters": LENGTHS.tolist()}
        config = replace(template.config, seed=seed)
        return replace(
            template, config=config, metrics=Metrics(metrics | blocks), launched_seeds=count
        )

    def comparison(random, *, seed_sd, text_sd, seeds, gap=0.0, launched=None):
        difficulty = random.normal(1.5, 0.2, len(LENGTHS))
        groups = []
        for mean in (0, gap):
            taste = random.normal(mean, text_sd * np.sqrt(1000 / LENGTHS))
            runs = []
            for seed in range(seeds) if seed_sd else [None]:
                luck = random.normal(0, seed_sd) + random.normal(0, seed_sd, len(LENGTHS))
                runs.append(run_with(difficulty + taste + luck, seed, launched or seeds))
            groups.append(Group(runs, {}))
        groups[1].against = groups[0]
        give_verdicts([Ranking(groups, Metrics.ppl)])
        return groups[1]

    return comparison


NOISES = {
    "seeds": {"seed_sd": 0.01, "text_sd": 0, "seeds": 3},
    "text": {"seed_sd": 0, "text_sd": 0.05, "seeds": 1},
    "both": {"seed_sd": 0.01, "text_sd": 0.05, "seeds": 3},
}


@pytest.mark.parametrize("noise", NOISES)
def test_equal_arms_seldom_get_a_verdict_and_intervals_cover_the_truth(simulate, noise):
    random = np.random.default_rng(1)
    equal = [simulate(random, **NOISES[noise]) for _ in range(600)]
    assert np.mean([group.verdict is not Verdict.UNDETECTED for group in equal]) < 0.065
    truth = 100 * math.expm1(-0.1)
    apart = [simulate(random, gap=-0.1, **NOISES[noise]).interval for _ in range(600)]
    assert 0.93 < np.mean([low < truth < high for low, high in apart]) < 0.995


def test_the_seeds_that_are_said_to_be_needed_do_settle_it(simulate):
    random = np.random.default_rng(2)
    noise = {"seed_sd": 0.01, "text_sd": 0.002}
    settled = []
    while len(settled) < 60:
        first = simulate(random, gap=0.012, seeds=4, **noise)
        if first.need is Need.SEEDS and first.seeds_needed and first.seeds_needed <= 30:
            gap = math.log1p(first.delta / 100)
            again = simulate(random, gap=gap, seeds=first.seeds_needed, launched=4, **noise)
            settled.append(again.verdict is not Verdict.UNDETECTED)
    assert np.mean(settled) > 0.7


def test_where_the_text_is_the_limit_no_seeds_are_suggested(simulate):
    random = np.random.default_rng(3)
    groups = [simulate(random, seed_sd=1e-4, text_sd=0.05, seeds=3) for _ in range(20)]
    needs = [group.need for group in groups if group.verdict is Verdict.UNDETECTED]
    assert set(needs) == {Need.TEXT}


def fitted(path, **options):
    corpus = load_corpus(CorpusOptions(source=str(path), **options))
    model = Ngram(NgramOptions(order=3), corpus.tokenizer.size)
    model.fit(corpus.train_tokens, Workspace())
    return model, corpus


def test_blocks_hold_the_losses_of_their_own_characters(corpus):
    model, text = fitted(corpus)
    result = score(model, text)
    losses = token_losses(model, text.tokens, text.heldout, text.tokenizer.size)
    assert result.block_characters == [100] * 20
    assert result.block_losses == pytest.approx(losses.reshape(20, 100).sum(axis=1))


def test_blocks_are_the_same_for_every_tokenizer_and_fall_between_documents(tmp_path):
    documents = [prose(60 + 7 * (seed % 9), seed) for seed in range(700)]
    (tmp_path / "a.txt").write_text("<|endoftext|>".join(documents), encoding="utf-8")
    results = {}
    for tokenizer in ("char", "byte", "bpe"):
        model, text = fitted(tmp_path / "a.txt", tokenizer=tokenizer, vocab_size=400)
        results[tokenizer] = result = score(model, text, EvalOptions())
        assert sum(result.block_losses) == pytest.approx(result.nll * result.positions)
    (lengths,) = {tuple(result.block_characters) for result in results.values()}
    heldout = text.split.text.read(text.split.heldout.characters)
    assert len(lengths) == 30
    assert {heldout[stop - 1] for stop in np.cumsum(lengths)} == {"\0"}


def test_repeats_are_in_no_block(tmp_path):
    fresh = prose(40_000)
    (tmp_path / "a.txt").write_text(fresh[:-1500] + fresh[:900] + fresh[-1500:], encoding="utf-8")
    result = score(*fitted(tmp_path / "a.txt"))
    assert result.left_out >= 900
    assert sum(result.block_characters) == result.positions
    assert max(result.block_characters) - min(result.block_characters) <= 1
    assert min(result.block_losses) > 0


def test_two_orders_that_hardly_differ_get_an_interval_over_the_text(corpus, tmp_path):
    (tmp_path / "orders.toml").write_text(
        f"[corpus]\nsource = '{corpus}'\n[model]\nkind = 'ngram'\n[sweep]\nmodel.order = [12, 13]",
        encoding="utf-8",
    )
    printed = agpt("run", "orders.toml").stdout
    _, group = agpt_json("compare")
    low, high = group["interval"]
    assert low < 0 < high
    assert (group["verdict"], group["needs"]) == ("no detectable difference", "more text")
    assert "too short" in printed


def test_seeds_that_give_identical_weights_count_as_one(store, tiny, tmp_path):
    run_here(tiny, tmp_path / "start")
    recipe = {"model.init": tmp_path / "start" / "model.safetensors", "train.recipe": "published"}
    options = [*sets(recipe), "--sweep", "train.steps=5,6", "--seeds", "1,2"]
    (tmp_path / "a.toml").write_text(f"corpus.source = '{tiny['corpus.source']}'", "utf-8")
    assert "identical results count as one" in agpt("run", "a.toml", *options).stdout
    _, group = agpt_json("compare")
    assert (group["n"], group["verdict"], group["interval"]) == (1, "too few seeds", None)


def test_runs_without_blocks_say_that_only_seeds_are_covered(store):
    arms = {"real": {}, "wrap": {"synth.method": "wrap"}}
    runs = add_experiment(store, arms, lambda arm, _, seed: 7 + len(arm) * seed / 100 + (arm > "s"))
    (table,) = score_tables(compare(runs))
    assert "over seeds only" in table["note"]
    assert "0.1.0 stored no per-block losses" in table["note"]
