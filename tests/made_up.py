"""Runs with chosen results, put straight into a store."""

import math
from dataclasses import replace

from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Arm, Preset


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
):
    """`score(arm, point, seed)` gives a perplexity, or None for a run that failed."""
    arms = {
        arm: keys if isinstance(keys, Arm) else Arm(settings=keys) for arm, keys in arms.items()
    }
    preset = Preset(
        name=name, seeds=list(seeds), baseline=next(iter(arms)), arms=arms, settings=settings or {}
    )
    plan, rows = make_plan(preset, Overrides(sweep=sweep or {})), []
    for run in plan.runs:
        config = replace(
            run.config, corpus=run.config.corpus.model_copy(update={"sha256": "0" * 64})
        ).to_json()
        ppl = score(run.arm, run.point, config["seed"])
        scores = {
            "protocol": config["eval"]["protocol"],
            "scored_sha256": "a",
            "seen": "unseen",
            "tokenizer": "char",
            "positions": 100,
        }
        scores |= (
            {"ppl": ppl, "nll": math.log(ppl), "bpc": math.log2(ppl), "verbatim_share": 0.01}
            if ppl
            else {}
        )
        rows.append(
            {
                "arm": run.arm,
                "seed": config["seed"],
                "config": config,
                "point": run.point,
                "published": run.published and run.published.model_dump(exclude_none=True),
                "memory_estimate": 1,
                "state": "done" if ppl else "failed",
                "error": None if ppl else "The loss turned non-finite at step 7. Lower train.lr.",
                "attempt": 1,
                "metrics": (scores if ppl else {})
                | {"peak_rss_mb": 210, "working_rss_mb": 200}
                | (metrics or {}),
                "seconds": {"compile": 1.0, "train": 9.0},
                "sample": "To be, or not to be",
            }
        )
    details = {"command": "run", "preset": plan.preset.model_dump(mode="json"), "environment": {}}
    runs = store.runs(store.add_experiment(name, details, rows))
    for run in (run for run in runs if steps and run.state == "done"):
        train = [
            (step, run.metrics["nll"] + 20 / (step + 10), step / 10) for step in range(1, steps + 1)
        ]
        memory = [(0, 100, 0.5), (0, 150, 1), (2, 210, 3), (4, 200, 9), (5, 200, 10)]
        with store.writing():
            store.update(run.id, {"state": "running"})
            store.report(
                run.id, {}, {"train": train, "heldout": train[9::10], "memory": memory}, {}
            )
            store.update(run.id, {"state": "done"})
    return store.runs(runs[0].experiment)
