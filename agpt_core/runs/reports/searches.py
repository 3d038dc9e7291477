"""A search in tables and words, the same in the CLI, the TUI and exports."""

from collections import Counter
from collections.abc import Sequence

from agpt_core.base.printable import counted, format_duration
from agpt_core.base.tables import Cell, Columns, Shown, Table, filled_table
from agpt_core.experiment.metrics import Metric
from agpt_core.experiment.search import START_ARM, WINNER_ARM
from agpt_core.runs.comparison.labels import short_setting, short_value
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.reports.runs import run_result, scored_on
from agpt_core.runs.store.records import Run

_CHOSEN_NOTE = (
    "Each trial has one seed, and the best of many is partly luck. Report the confirmation, which "
    "retests the winner."
)


def trial_table(findings: Findings) -> Table:
    """The best first, then those without a score."""
    metric = findings.metric
    scored = findings.ranked()
    unscored = [run for run in findings.trials if run.state != "done"]
    columns: Columns[Run] = {"trial": lambda run: run.trial}
    columns["arm"] = lambda _: findings.arm
    for key in findings.search.space:
        columns[key] = lambda run, key=key: _setting(run, key)  # type: ignore[misc]
    columns[metric.label] = lambda run: _score(run, metric)
    columns["time"] = _time
    columns["outcome"] = lambda run: _outcome(run, is_best=run in scored[:1])
    columns["run"] = lambda run: run.id
    title = f"Trials of {findings.arm}" if findings.arm else "Trials"
    if scored:
        title += f" on {scored_on(scored[0])}"
    return filled_table(title, columns, scored + unscored, [_CHOSEN_NOTE])


def _setting(run: Run, key: str) -> Cell:
    if key not in run.point:
        return None
    value = run.named_point[key]
    return Shown(short_value(value), value if type(value) in (int, float) else None)


def _score(run: Run, metric: Metric[float]) -> Cell:
    value = run.metrics.get(metric.name)
    return None if value is None else Shown(f"{value:.3f}", value)


def _time(run: Run) -> Cell:
    seconds = run.seconds.get("train")
    return None if seconds is None else Shown(format_duration(seconds), seconds)


def _outcome(run: Run, *, is_best: bool) -> Cell:
    if run.state == "done":
        return Shown("best", status="better") if is_best else None
    reason = run.error or run_result(run)
    text = f"{run.state}: {reason}" if reason else run.state
    return Shown(text, brief=run.state, status=run.state)


def search_progress(findings: Findings) -> str:
    """As in "12 of 20 trials ended, 3 pruned, 1 failed"."""
    states = Counter(run.state for run in findings.trials)
    ended = states["done"] + states["pruned"] + states["failed"]
    words = [f"{ended:,} of {counted(findings.search.trials, 'trial')} ended{_of_arm(findings)}"]
    words += [f"{states[state]:,} {state}" for state in ("pruned", "failed") if states[state]]
    return ", ".join(words)


def search_notes(searches: Sequence[Findings]) -> list[str]:
    """What a reader should know before using the winners."""
    return list(dict.fromkeys(note for findings in searches for note in _notes(findings)))


def _of_arm(findings: Findings) -> str:
    return f" for {findings.arm}" if findings.arm else ""


def _notes(findings: Findings) -> list[str]:
    experiment = findings.experiment
    notes = []
    tried = findings.search.tried or len(findings.trials)
    if findings.confirmation and tried < findings.search.trials:
        notes.append(f"The space has no more than these {tried:,} to try{_of_arm(findings)}.")
    winner = findings.winner or {}
    for key, edge in findings.edges().items():
        value = short_value(winner[key])
        notes.append(
            f"The best {key}{_of_arm(findings)}, {value}, lies at the {edge} edge of its range. "
            "A better one may lie beyond: widen the range."
        )
    if not findings.arm and {run.arm for run in findings.confirmation} == {START_ARM}:
        notes.append(f"The {WINNER_ARM} is the starting recipe, so there is nothing to compare.")
    resuming = f"To continue: agpt resume {experiment.id}"
    if experiment.search_state == "stopped":
        notes.append(f"The search is stopped: {search_progress(findings)}. {resuming}")
    elif experiment.search_state == "failed":
        notes.append(f"The search failed. {experiment.search_error} {resuming}")
    elif experiment.search_state == "running":
        notes.append(f"The search is running: {search_progress(findings)}.")
    return notes


def search_finding(findings: Findings) -> str:
    winner = findings.winner
    if winner is None:
        return f"No trial has a score yet: {search_progress(findings)}."
    settings = " ".join(short_setting(key, value) for key, value in winner.items())
    if findings.confirmation:
        sentence = f"The search chose {settings}{_of_arm(findings)}"
    else:
        sentence = f"The best so far is {settings} ({search_progress(findings)})"
    edges = [
        f"{key.rpartition('.')[2]} is at its {edge} edge" for key, edge in findings.edges().items()
    ]
    return f"{sentence}; {' and '.join(edges)}." if edges else f"{sentence}."
