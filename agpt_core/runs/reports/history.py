"""A preset's history as a table, words, JSON and a plot: the same in the CLI, TUI and exports."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from agpt_core.base.errors import InputError
from agpt_core.base.printable import counted, format_duration
from agpt_core.base.tables import Cell, Columns, Shown, Table, filled_table
from agpt_core.experiment.config import REGISTRIES
from agpt_core.experiment.metrics import Metrics, ScoreMetric
from agpt_core.runs.comparison.history import Confirmation, History, Try
from agpt_core.runs.comparison.labels import short_value
from agpt_core.runs.reports.comparisons import signed
from agpt_core.runs.reports.diff import diff
from agpt_core.runs.reports.figures import IMAGE_FORMATS, save_plots
from agpt_core.runs.reports.plots import Label, Layer, LegendEntry, Plot, Series, Shape
from agpt_core.runs.reports.run_files import check_target
from agpt_core.runs.reports.runs import scored_on
from agpt_core.runs.reports.text_formats import (
    PAGE_FORMATS,
    TEXT_FORMATS,
    page_text,
    records_text,
    write_text,
)
from agpt_core.runs.store.records import Run


def changes_between(old: Run, new: Run) -> list[str]:
    """As in `gru.py +3 -1` and `train.lr 0.003→0.01`."""
    found = diff([old], [new])
    changes = []
    for file in found.code:
        signs = [line[:1] for line in file.patch.splitlines()[2:]]
        changes.append(f"{file.path} +{signs.count('+')} -{signs.count('-')}")
    if not new.config.settings.get("corpus.sha256"):  # it did not import, so its keys are unknown
        return changes
    # Another model or optimizer brings and drops keys by the dozen.
    has_other_keys = any(change.key in REGISTRIES for change in found.settings)
    for change in found.settings:
        if change.key not in ("seed", "arms") and (not has_other_keys or (change.a and change.b)):
            changes.append(f"{change.key} {short_value(change.a)}→{short_value(change.b)}")
    return changes + [f"other {one.key}" for one in found.data if one.key != "scored text"]


def _difference(delta: float | None, interval: Any, unit: str) -> str:
    """As in "-2.1% (-3.0 to -1.2)"."""
    if delta is None:
        return ""
    bounds = f" ({signed(interval[0])} to {signed(interval[1])})" if interval else ""
    return f"{signed(delta)}{unit if unit == '%' else f' {unit}'}{bounds}"


def _in_score(tried: Try, shown: ScoreMetric) -> str:
    """Names the score of its Δ, if the history shows another."""
    return "" if tried.delta_metric in (None, shown.name) else f" in {tried.delta_metric}"


def _outcome(tried: Try) -> str:
    return tried.failure or tried.decision or "unfinished"


def try_facts(history: History, tried: Try) -> dict[str, str]:
    """One try in full, with its decision last."""
    group, metric = history.group(tried), history.score_metric(tried.series)
    difference = _difference(tried.delta, tried.interval, metric.delta_unit) + _in_score(
        tried, metric
    )
    facts = {
        "version": tried.experiment,
        "note": history.experiments[tried.experiment].remark,
        "changed": ", ".join(tried.changes),
    }
    if group:
        score = metric.text(group.mean(metric.name))
        facts[metric.label] = f"{score} on {scored_on(group.first)}"
        if group.first.metrics.seen == "seen":
            facts[metric.label] += ", which it has trained on"
    facts["against"] = ": ".join(filter(None, [tried.against, difference]))
    unfinished = "unfinished. If it is not running, try this version again."
    facts["decision"] = f"{tried.decision}. {tried.reason}" if tried.decision else unfinished
    return {name: fact for name, fact in facts.items() if fact}


def try_records(history: History) -> list[dict[str, Any]]:
    """A flat record of each try, as JSON and CSV have them."""
    metrics = {series: history.score_metric(series) for series in {t.series for t in history.tries}}
    records = []
    for tried in history.tries:
        group, metric = history.group(tried), metrics[tried.series]
        cost = group.cost if group else None
        best = history.best(tried.series)
        measured = {
            "note": history.experiments[tried.experiment].remark,
            "best": best.experiment if best else None,
            "metric": metric.name,
            "score": group.mean(metric.name) if group else None,
            "score_sd": group.sd(metric.name) if group else None,
            "seeds": len(tried.runs),
            "seconds": cost.seconds if cost else None,
            "parameters": group.mean(Metrics.parameters.name) if group else None,
            "flops": group.mean(Metrics.flops.name) if group else None,
        }
        records.append(tried.to_json() | measured)
    return records


def history_table(history: History) -> Table:
    """A row for each of `history.tries`."""
    records = {record["number"]: record for record in try_records(history)}
    metrics = {series: history.score_metric(series) for series in {t.series for t in history.tries}}
    latest, best = history.score_metric(), history.best()

    def score(tried: Try) -> Cell:
        metric, value = metrics[tried.series], records[tried.number]["score"]
        unit = "" if metric.name == latest.name else f" {metric.label}"
        return None if value is None else Shown(metric.text(value) + unit, value)

    def delta(tried: Try) -> Cell:
        if tried.delta is None:
            return None
        unit, named = metrics[tried.series].delta_unit, _in_score(tried, metrics[tried.series])
        brief = _difference(tried.delta, None, unit) + named
        return Shown(_difference(tried.delta, tried.interval, unit) + named, tried.delta, brief)

    def time(tried: Try) -> Cell:
        seconds = records[tried.number]["seconds"]
        return None if seconds is None else Shown(format_duration(seconds), seconds)

    def change(tried: Try) -> Cell:
        note = " ".join(records[tried.number]["note"].split())
        changes = ", ".join(tried.changes)
        text = f"{note} ({changes})" if note and changes else note or changes
        return Shown(text, brief=note or changes)

    columns: Columns[Try] = {
        "#": lambda tried: tried.number,
        "version": lambda tried: tried.experiment,
        "decision": lambda t: Shown(_outcome(t) + (" ★" if t == best else ""), status=_outcome(t)),
        latest.label: score,
        "Δ": delta,
        "n": lambda tried: len(tried.runs) or None,
        "time": time,
        "change": change,
    }
    note = (
        "★ is the best so far. Δ is against the best at the time, on n seeds. Time is one seed's."
    )
    return filled_table(f"{history.name} on the validation slice", columns, history.tries, [note])


def confirmation_finding(confirmation: Confirmation) -> str:
    """Its result in a sentence."""
    ids = " ".join(experiment.id for experiment in confirmation.experiments)
    if any(run.state != "done" for run in confirmation.runs):
        return f"The confirmation ({ids}) has runs that have not finished."
    first, best = confirmation.versions[0], confirmation.versions[-1]
    ranking = confirmation.comparison().rankings[0]
    metric = ranking.metric
    if first == best:
        score = f"{metric.label} {metric.text(ranking.score(ranking.groups[0]))}"
        return f"On held-out text, {best} has {score} ({ids}). No change to it had been kept."
    group = confirmation.tested()
    if not (group and group.against):
        return f"{best} and {first} have different held-out texts, so there is no verdict ({ids})."
    before, after = (metric.text(ranking.score(side)) for side in (group.against, group))
    difference = _difference(group.delta, group.interval, metric.delta_unit)
    return (
        f"On held-out text, {best} against {first}: {group.verdict}. "
        f"{metric.label} {before} → {after}, {difference}."
    )


def history_notes(history: History) -> list[str]:
    """The confirmations, and how often the held-out text has been scored."""
    confirmations = history.confirmations()
    notes = list(map(confirmation_finding, confirmations))
    if len({tried.series for tried in history.tries if tried.series}) > 1:
        notes.insert(
            0,
            "Each `first` has a new text or score, so it is not comparable with earlier versions.",
        )
    best = history.best()
    if best and best.against and all(one.versions[-1] != best.experiment for one in confirmations):
        notes.append("The best of many tries is partly luck. Report the result of `agpt confirm`.")
    return [*notes, heldout_note(history)]


def heldout_note(history: History) -> str:
    if not (runs := history.heldout_runs()):
        return "No run has scored the held-out text."
    others = sum(run.experiment not in history.experiments for run in runs)
    parts = [(len(history.confirmations()), "confirmation"), (others, "other run")]
    by = " and ".join(counted(*part) for part in parts if part[0])
    return f"The held-out text has been scored {counted(len(runs), 'time')}, by {by}."


def history_json(history: History) -> dict[str, Any]:
    """What `agpt history --json` prints."""
    best = history.best()
    return {
        "preset": history.preset,
        "best": best.experiment if best else None,
        "heldout_scorings": len(history.heldout_runs()),
        "tries": try_records(history),
        "confirmations": list(map(_confirmation_json, history.confirmations())),
    }


def _confirmation_json(confirmation: Confirmation) -> dict[str, Any]:
    group = confirmation.tested()
    return {
        "versions": confirmation.versions,
        "experiments": [experiment.id for experiment in confirmation.experiments],
        "verdict": group.verdict if group else None,
        "delta": group.delta if group else None,
        "interval": group.interval if group else None,
    }


def history_plot(history: History) -> Plot:
    """Each try of the latest series, and the best so far. A failure is drawn at the worse edge."""
    metric = history.score_metric()
    plot = Plot(
        title=f"Validation {metric.label} by try",
        subtitle=history.name,
        x_label="try",
        y_label=f"validation {metric.label}",
        empty="No version has a score yet.",
    )
    groups = {t.number: history.group(t) for t in history.tries if t.series == history.series}
    scores = {number: group.mean(metric.name) for number, group in groups.items() if group}
    kept = {t.number: scores[t.number] for t in history.kept() if t.number in scores}
    if not kept:
        return plot
    start, last = min(scores), history.tries[-1].number
    # One very poor version must not flatten the rest.
    low, high = min(kept.values()), max(kept.values())
    limit = max(map(metric.as_loss, kept.values())) + max(high - low, 0.1 * abs(high))
    rest = {n: s for n, s in scores.items() if n not in kept and metric.as_loss(s) <= limit}
    shown = [*kept.values(), *rest.values()]
    margin = 0.15 * (np.ptp(shown) or 0.05 * abs(high) or 1)
    edge = min(shown) - margin if metric.higher_is_better else max(shown) + margin
    failed = [tried.number for tried in history.tries if tried.failure and tried.number > start]
    poor = dict.fromkeys([*failed, *(scores.keys() - kept.keys() - rest.keys())], edge)

    x = np.repeat(np.array([*kept, last], float), 2)[1:-1]
    series = [Series(x, np.repeat(np.array(list(kept.values())), 2), None)]
    legend = [LegendEntry(Label(f"best so far {metric.text([*kept.values()][-1])}"), None)]
    for label, points, style, shape in (
        ("kept", kept, 0, Shape.MARKERS),
        ("not kept", rest, 1, Shape.MARKERS),
        ("failed or poor", poor, None, Shape.POOR),
    ):
        if points:
            numbers, values = np.array(list(points.items()), float).T
            series.append(Series(numbers, values, style, shape, Layer.TOP))
            legend.append(LegendEntry(Label(label), style, shape))
    every = -(-(last - start + 1) // 10)
    ticks = dict.fromkeys(map(float, range(start, last + 1, every)), "")
    x_range = start, max(last, start + 1)
    return replace(plot, series=series, legend=legend, x_range=x_range, x_ticks=ticks)


def export_history(history: History, out: Path, *, force: bool = False) -> None:
    """Write the table, or the picture of the best so far, as the suffix of `out` says.

    Example:
        export_history(read_history(store, "gru.toml"), Path("progress.png"))
    """
    format_ = out.suffix.lower().removeprefix(".")
    if format_ not in (formats := TEXT_FORMATS + IMAGE_FORMATS):
        raise InputError(
            f"A history cannot be written as {out.name}.", f"Use {', '.join(formats)}."
        )
    check_target(out, force=force)
    if format_ in IMAGE_FORMATS:
        if not (plot := history_plot(history)).series:
            raise InputError(plot.empty, "Try one that runs.")
        save_plots([plot], out, format_)
    elif format_ in PAGE_FORMATS:
        write_text(out, page_text([history_table(history)], format_, history_notes(history)))
    elif format_ == "csv":
        write_text(out, records_text(try_records(history), format_))
    else:
        write_text(out, json.dumps(history_json(history), indent=1) + "\n")
