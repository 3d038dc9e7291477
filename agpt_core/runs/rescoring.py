"""Giving finished runs another score, so that their arms and seeds compare by it."""

import re
from dataclasses import replace
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.evaluation.evaluators import Score
from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.settings import looks_like_a_file
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import select
from agpt_core.runs.store.records import Run


def runs_to_score(store: Store, name: str) -> tuple[list[Run], list[Run]]:
    """The finished, scored runs that `name` stands for, and its others. A file has neither.

    A search's trials count only if one is named alone.
    """
    if Path(name).expanduser().is_file():
        return [], []
    try:
        named = select(store, [name])
    except InputError:
        if looks_like_a_file(name) or name.startswith("hf:"):
            return [], []
        raise
    named = [run for run in named if not run.trial] or named
    ready = [run for run in named if run.state == "done" and run.metrics.protocol]
    if not ready:
        raise InputError(f"{name} has no finished model.", "Name a run that has trained one.")
    return ready, [run for run in named if run not in ready]


def add_score(store: Store, run_id: str, score: Score) -> tuple[Run, str | None]:
    """Returns the run, and the new name of an earlier score of that name on other items."""
    with store.writing():
        run = store.run(run_id)
        if not run:
            raise InputError(f"{run_id} has been removed.", "Name another run.")
        metrics, renamed = run.metrics, None
        earlier = (metrics.scores or {}).get(score.name)
        if earlier and earlier["data"] != score.data:
            renamed = _free_name(metrics, score.name, earlier)
            metrics = metrics.with_score(renamed, metrics[score.name], earlier)
        metrics = metrics.with_score(score.name, score.value, score.to_json())
        store.update(run_id, {"metrics": metrics, "state": run.state})  # which saves run.json
    return replace(run, metrics=metrics), renamed


def _free_name(metrics: Metrics, name: str, stored: dict[str, str]) -> str:
    """As in `pairs_accuracy_zorro`, with the data's checksum if other data has that name."""
    named = f"{name}_{re.sub('[^a-z0-9]+', '_', stored.get('source', '').lower())}"
    holder = (metrics.scores or {}).get(named, stored)
    return named if holder["data"] == stored["data"] else f"{named}_{stored['data'][:6]}"
