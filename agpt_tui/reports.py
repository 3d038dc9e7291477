"""The tables and sentences that Compare shows. A thread builds them, as it can take seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agpt_core.base.tables import Table
from agpt_core.runs.comparison import compare, searched_metric
from agpt_core.runs.comparison.groups import Group, Ranking
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.reports import comparisons
from agpt_core.runs.reports.plots import Label, label_of_group
from agpt_core.runs.reports.searches import search_finding, search_notes, trial_table
from agpt_core.runs.store.records import Experiment, Run


@dataclass(frozen=True)
class Row:
    run: Run
    """The group's first run, or a trial."""
    against: Run | None
    """Its baseline's run, on the same seed if there is one."""
    group: Group | None = None


@dataclass(frozen=True)
class Report:
    finding: str
    results: Table
    score: str
    """The heading of the column that the rows are ranked by."""
    rows: list[Row]
    best: int | None
    notes: list[str]
    labels: list[Label]


@dataclass(frozen=True)
class StudyReport(Report):
    ranking: Ranking
    cost: Table
    settings: Table


@dataclass(frozen=True)
class SearchReport(Report):
    findings: Findings


def reports_of(
    experiments: Sequence[Experiment], runs: Sequence[Run], baseline: str | None, pool_code: bool
) -> list[Report]:
    """One for each text that was scored, and then one for each search's trials."""
    studied = [run for run in runs if not run.trial]
    metric = searched_metric(experiments)
    comparison = compare(studied, baseline if studied else None, pool_code=pool_code, metric=metric)
    searches = [one for each in experiments if each.search for one in Findings.of(each, runs)]
    ended = [run for run in comparison.unfinished if not run.is_active]
    notes = comparisons.comparison_notes(replace(comparison, unfinished=ended))
    notes += search_notes(searches)
    studies = [_study_report(ranking, notes, searches) for ranking in comparison.rankings]
    return [*studies, *(_search_report(findings) for findings in searches if findings.trials)]


def _study_report(ranking: Ranking, notes: list[str], searches: list[Findings]) -> Report:
    cost = comparisons.cost_table(ranking)
    results = comparisons.score_table(ranking) if ranking.protocol else cost
    best = ranking.best if len(ranking.groups) > 1 else None
    sentences = [comparisons.finding(ranking), *(search_finding(findings) for findings in searches)]
    return StudyReport(
        finding=" ".join(sentences),
        results=results,
        score=ranking.metric.label,
        rows=list(map(_group_row, ranking.groups)),
        best=ranking.groups.index(best) if best else None,
        notes=[note for note in [*notes, results["note"]] if note],
        labels=list(map(label_of_group, ranking.groups)),
        ranking=ranking,
        cost=cost,
        settings=comparisons.settings_table(ranking.groups),
    )


def _group_row(group: Group) -> Row:
    others = group.against.runs if group.against else []
    against = min(others, key=lambda run: run.seed != group.first.seed, default=None)
    return Row(group.first, against, group)


def _search_report(findings: Findings) -> Report:
    table = trial_table(findings)
    by_number = {run.trial: run for run in findings.trials}
    trials = [by_number[number] for number, *_ in table["rows"] if isinstance(number, int)]
    best = findings.best
    return SearchReport(
        finding=search_finding(findings),
        results=table,
        score=findings.metric.label,
        rows=[Row(trial, None if trial is best else best) for trial in trials],
        best=trials.index(best) if best else None,
        notes=[*search_notes([findings]), table["note"]],
        labels=[],
        findings=findings,
    )
