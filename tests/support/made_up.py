"""Runs with chosen results, put straight into a store."""

import math
from dataclasses import replace

from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.outcome import Outcome, Update
from agpt_core.experiment.pipeline import store_config
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Arm, Preset
from agpt_core.runs import control
from agpt_core.runs.curves import Curves
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import NewExperiment, NewRun, PublishedScore

MEMORY = [(0, 100, 0.5), (0, 150, 1), (2, 210, 3), (4, 200, 9), (5, 200, 10)]
DIVERGED = Outcome("failed", "The loss turned non-finite at step 7. Lower train.lr.")


def add_experiment(
    store,
    arms,
    score,
    *,
    seeds=(1, 2, 3),
    name="study",
    settings=None,
    sweep=None,
    metrics=None,
    steps=0,
    code="0123456789ab",
):
    """`score(arm, point, seed)` gives a perplexity, or None for a run that failed."""
    arms = {
        arm: keys if isinstance(keys, Arm) else Arm(settings=keys) for arm, keys in arms.items()
    }
    preset = Preset(
        name=name, seeds=list(seeds), baseline=next(iter(arms)), arms=arms, settings=settings or {}
    )
    plan = make_plan(preset, Overrides(sweep=sweep or {}))
    experiment = NewExperiment(command="run", preset=plan.preset.model_dump(mode="json"))
    with store.writing():  # so that nobody sees them queued
        added = store.add_experiment(experiment, [_new_run(run) for run in plan.runs])
        for run in store.runs(added):
            ppl = score(run.arm, run.point, run.seed)
            store.claim(run.id, 0)
            store.report(run.id, _results(run, ppl, metrics or {}, steps, code))
            store.end(run.id, Outcome("done") if ppl else DIVERGED, if_state=["running"])
    return store.runs(added)


def add_three_experiments(store):
    """The best held-out row is `low` of rates-2. The lowest score is on the validation slice."""
    ppl = {"narrow": 7, "wide": 6, "high": 9, "low": 5, "trial": 4}
    for name, arms in {
        "widths": {"narrow": {"model.d_model": 16}, "wide": {"model.d_model": 32}},
        "rates": {"high": {"train.lr": 0.1}, "low": {"train.lr": 0.003}},
        "tuned": {"trial": {"eval.protocol": "validation"}},
    }.items():
        add_experiment(store, arms, lambda arm, _, seed: ppl[arm] + seed / 100, name=name, steps=40)


def add_scaling_study(store):
    """Two budgets and three widths. Held-out text favours the widths that validation does not."""
    best = {("plain", 1e9): (32, 9), ("plain", 1e11): (64, 5)}
    best |= {("counted", 1e9): (16, 6), ("counted", 1e11): (32, 5.001)}

    def is_best(arm, point):
        return point["model.d_model"] == best[arm, point["train.flops"]][0]

    def score(arm, point, seed):
        if arm == "ngram":
            return 7
        return best[arm, point["train.flops"]][1] + seed / 100 - (not is_best(arm, point))

    arms = {"plain": {}, "counted": {"model.prior": 3}, "ngram": {"model.kind": "ngram"}}
    sweep = {"train.flops": [1e9, 1e11], "model.d_model": [16, 32, 64]}
    runs = add_experiment(store, arms, score, sweep=sweep)
    for run in runs:
        if run.point:
            validation = 2 - is_best(run.arm, run.point)
            store.update(run.id, {"metrics": run.metrics.updated(validation_bpc=validation)})
    return store.runs(runs[0].experiment)


def _new_run(planned):
    corpus = planned.config.corpus.model_copy(update={"sha256": "0" * 64})
    return NewRun(
        arm=planned.arm,
        config=store_config(replace(planned.config, corpus=corpus)),
        point=planned.point,
        published=planned.published and PublishedScore(**planned.published.model_dump()),
        memory_estimate=1,
        launcher=None,
    )


def _results(run, ppl, more_metrics, steps, code):
    metrics = {"peak_rss_mb": 210, "working_rss_mb": 200}
    points = {}
    if ppl:
        metrics |= {"ppl": ppl, "nll": math.log(ppl), "bpc": math.log2(ppl), "positions": 100}
        metrics |= {"protocol": run.config.protocol, "scored_sha256": "a", "tokenizer": "char"}
        metrics |= {"seen": "unseen", "verbatim_share": 0.01}
    if ppl and steps and run.seed is not None:
        train = [(n, math.log(ppl) + 20 / (n + 10), n / 10) for n in range(1, steps + 1)]
        points = {"train": train, "heldout": train[9::10], "memory": MEMORY}
    status = {
        "metrics": Metrics(metrics | more_metrics),
        "seconds": {"compile": 1.0, "train": 9.0},
        "sample": "To be, or not to be",
        "code": code,
    }
    return Update(status, points)


def contents(store):
    runs = [replace(run, revision=0) for run in store.runs()]
    curves = [{n: c.tolist() for n, c in Curves(store, run.id).read().items()} for run in runs]
    return store.experiments(), runs, curves


def made_up_study(home):
    store = Store(home)
    runs = add_experiment(
        store, {"a": {}, "b": {"train.lr": 0.5}}, lambda arm, *_: arm == "a" and 7, steps=2000
    )
    store.update(runs[0].id, {"name": "mine", "remark": "Ünïcode'; --"})
    store.update_experiment(runs[0].experiment, {"name": "the study"})
    control.remove(store, runs[1:2])
    before = contents(store)
    store.close()
    return before
