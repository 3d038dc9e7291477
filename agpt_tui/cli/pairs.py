"""`agpt eval MODEL --pairs PATH` without a corpus, which scores in this process."""

from collections.abc import Sequence
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.machine import usable_cores
from agpt_core.evaluation.evaluators import Score
from agpt_core.evaluation.evaluators.pairs import score_pairs
from agpt_core.evaluation.items import Items
from agpt_core.evaluation.options import PAIRS_ACCURACY
from agpt_core.experiment.from_files import open_checkpoint, restore_model
from agpt_core.experiment.metrics import Metrics
from agpt_core.runs.queue.processes import open_store
from agpt_core.runs.reports.comparisons import paradigm_table
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.rescoring import add_score, runs_to_score
from agpt_core.runs.store.lookup import FoundModel, model_of
from agpt_core.runs.store.records import Run
from agpt_core.text.pairs import read_pairs
from agpt_tui.cli.launching import find_trained_model
from agpt_tui.cli.output import print_json, print_report, print_tables, say
from agpt_tui.cli.progress import progress_line


def evaluate_pairs(
    model: str,
    path: Path | None,
    plugins: Sequence[str],
    vocab: str | None,
    has_corpus_options: bool,
    as_json: bool,
) -> None:
    if not path:
        raise InputError("There is nothing to score on.", "Name a CORPUS, or give --pairs.")
    if has_corpus_options:
        hint = "Name a CORPUS too, or give only --pairs, --plugin and --vocab."
        raise InputError("Those options are for a run on a corpus.", hint)
    pairs = read_pairs(path.expanduser().absolute())

    def score_of(name: str, found: FoundModel) -> Score:
        restored = restore_model(open_checkpoint(found.path, found.plugins, plugins), vocab)
        with progress_line(f"Scoring {name} on {pairs.name}") as progress:
            return score_pairs(*restored, pairs, usable_cores(), progress)

    store = open_store()
    runs, skipped = runs_to_score(store, model)
    if not runs:
        return _print_alone(model, score_of(model, find_trained_model(model)), as_json)
    if plugins:
        hint = "Name its checkpoint file, to score that under other code."
        raise InputError(
            "A run is scored with its code snapshot, so --plugin does not apply.", hint
        )
    for run in skipped:
        say(f"Note: {run.id} is left out, as it has no finished model.", "yellow")
    scored: list[Run] = []
    for run in runs:
        try:
            score = score_of(run.id, model_of(run))
        except InputError as error:
            if len(runs) == 1 or (not scored and run is runs[-1]):
                raise
            say(f"Note: {run.id} is left out. {error.message}", "yellow")
            continue
        updated, renamed = add_score(store, run.id, score)
        scored.append(updated)
        if renamed:
            say(f"Note: {run.id} keeps its score on other pairs as {renamed}.", "yellow")
    if as_json:
        print_json(scored[0].to_json() if len(runs) == 1 else [run.to_json() for run in scored])
    elif len(runs) == 1:
        _print_alone(runs[0].id, score, as_json)
    else:
        print_report(Selection(store, scored, metric=PAIRS_ACCURACY).report())


def _print_alone(name: str, score: Score, as_json: bool) -> None:
    assert isinstance(score.values, Items)
    if as_json:
        print_json(
            {"metrics": dict(Metrics().with_score(score.name, score.value, score.to_json()))}
        )
    else:
        print_tables([paradigm_table(score.name, {Path(name).name: [score.values]})])
