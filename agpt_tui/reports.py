"""The tables and sentences that Compare shows. A thread builds them, as it can take seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agpt_core.base.errors import InputError
from agpt_core.base.tables import Table
from agpt_core.runs.comparison import compare, searched_metric
from agpt_core.runs.comparison.frontier import budget_key, frontier
from agpt_core.runs.comparison.groups import Group, Ranking
from agpt_core.runs.comparison.trials import Findings
from agpt_core.runs.reports import comparisons
from agpt_core.runs.reports.plots import Label, Plot, frontier_plot, label_of_group
from agpt_core.runs.reports.searches import search_finding, search_notes, trial_table
from agpt_core.runs.store.records import Experiment, Run

_COSTS = ("time", "peak MB", "parameters", "FLOPs", "tables MB", "peak device MB")


@dataclass(frozen=True)
class Row:
    run: Run
    """The group's first run, or a trial."""
    against: Run | None
    """Its baseline's run, on the same seed if there is one."""
    group: Group | None = None

    @property
    def runs(self) -> list[Run]:
        return self.group.runs if self.group else [self.run]

    @property
    def label(self) -> str:
        return self.group.label if self.group else f"trial {self.run.trial}"


@dataclass(frozen=True)
class Report:
    name: str
    """For the key that turns to it."""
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
    paradigms: Table | None
    frontier: Plot | None


@dataclass(frozen=True)
class SearchReport(Report):
    findings: Findings


def reports_of(
    experiments: Sequence[Experiment],
    runs: Sequence[Run],
    baseline: str | None,
    pool_code: bool,
    metric: str | None = None,
) -> list[Report]:
    """One for each text that was scored and for its frontier, then one for each search's trials."""
    studied = [run for run in runs if not run.trial]
    metric = metric or searched_metric(experiments)
    comparison = compare(studied, baseline if studied else None, pool_code=pool_code, metric=metric)
    searches = [one for each in experiments if each.search for one in Findings.of(each, runs)]
    ended = [run for run in comparison.unfinished if not run.is_active]
    notes = comparisons.comparison_notes(replace(comparison, unfinished=ended))
    notes += search_notes(searches)
    studies = [
        report
        for ranking in comparison.rankings
        for report in _with_frontier(_study_report(ranking, notes, searches))
    ]
    return [*studies, *(_search_report(findings) for findings in searches if findings.trials)]


def _study_report(ranking: Ranking, notes: list[str], searches: list[Findings]) -> StudyReport:
    cost = comparisons.cost_table(ranking)
    results = _verdicts_first(comparisons.score_table(ranking)) if ranking.protocol else cost
    best = ranking.best if len(ranking.groups) > 1 else None
    sentences = [comparisons.finding(ranking), *(search_finding(findings) for findings in searches)]
    return StudyReport(
        name=comparisons.ranked_on(ranking) if ranking.protocol else "unscored runs",
        finding=" ".join(sentences),
        results=results,
        score=ranking.metric.label,
        rows=list(map(_group_row, ranking.groups)),
        best=ranking.groups.index(best) if best else None,
        notes=[note for note in [*notes, results["note"]] if note],
        labels=list(map(label_of_group, ranking.groups)),
        ranking=ranking,
        cost=_with_columns_first(cost, ["arm", *_COSTS]),
        settings=comparisons.settings_table(ranking.groups),
        paradigms=next(comparisons.paradigm_tables([ranking]), None),
        frontier=None,
    )


def _with_frontier(study: StudyReport) -> list[StudyReport]:
    """If its rows have budgets, a second report has the best size of each arm at each."""
    if not budget_key(study.ranking):
        return [study]
    try:
        found = frontier(study.ranking)
    except InputError as error:
        return [replace(study, frontier=Plot(title="Frontier", empty=str(error)))]
    plot = replace(frontier_plot(found), x_label="")
    table = _verdicts_first(comparisons.frontier_table(found))
    chosen = replace(
        _study_report(found.ranking, [], []),
        name="frontier",
        finding=f"Each arm's best size at each budget of {found.unit}, "
        "against the baseline's best size at that budget.",
        results=table,
        best=None,
        notes=[table["note"]],
        labels=[],
        frontier=plot,
    )
    return [replace(study, frontier=plot), chosen]


def _verdicts_first(table: Table) -> Table:
    """So that they are in view on a narrow terminal."""
    columns = table["columns"]
    upto = columns.index("verdict") + 1 if "verdict" in columns else 0
    details = ("range", "best size", "of those tried")
    first = [name for name in columns[:upto] if name not in details]
    return _with_columns_first(table, [*first, "to settle"])


def _with_columns_first(table: Table, first: Sequence[str]) -> Table:
    columns = table["columns"]
    order = list(dict.fromkeys([*(name for name in first if name in columns), *columns]))
    places = [columns.index(name) for name in order]
    return table | {"columns": order, "rows": [[row[n] for n in places] for row in table["rows"]]}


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
        name=f"trials of {findings.arm}" if findings.arm else "trials",
        finding=search_finding(findings),
        results=table,
        score=findings.metric.label,
        rows=[Row(trial, None if trial is best else best) for trial in trials],
        best=trials.index(best) if best else None,
        notes=[*search_notes([findings]), table["note"]],
        labels=[],
        findings=findings,
    )
