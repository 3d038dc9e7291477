"""The rows of all experiments, ranked within each scored text, the same in the CLI and the TUI."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agpt_core.base.tables import Columns, Shown, Table, filled_table
from agpt_core.runs.comparison import rank_runs
from agpt_core.runs.comparison.groups import Comparison, Group, Ranking
from agpt_core.runs.comparison.labels import short_code
from agpt_core.runs.reports import comparisons
from agpt_core.runs.reports.runs import run_name
from agpt_core.runs.store.records import Run

_UNTESTED = "Rows are ranked by their mean, with no test: compare the close ones for a verdict."
_CHECKSUM_DIGITS = 6
_JSON_FIELDS_OF_TESTS = (
    *("baseline", "compared_with", "delta_percent", "delta_points", "interval", "p_holm"),
    *("covers_text", "verdict", "needs", "seeds_needed", "withheld_by_holm"),
)


@dataclass(frozen=True)
class Leaderboard:
    ranking: Ranking
    table: Table
    """A row for each of the ranking's groups, best first."""
    keys: dict[str, str]
    """The setting under each heading, which is its key without the section if that is clear."""


def leaderboards(runs: Sequence[Run], metric: str | None = None) -> list[Leaderboard]:
    """One for each ranking of `rank_runs`: the latest first, and validation slices last."""
    rankings = rank_runs(runs, metric)
    rankings.sort(key=lambda one: (one.protocol == "validation" and not one.items, -_latest(one)))
    titles = list(map(_title, rankings))
    uses = Counter(titles)
    return [
        _leaderboard(ranking, f"{title} ({_which_text(ranking)})" if uses[title] > 1 else title)
        for ranking, title in zip(rankings, titles, strict=True)
    ]


def _latest(ranking: Ranking) -> int:
    return max(run.number for group in ranking.groups for run in (*group.runs, *group.repeats))


def _title(ranking: Ranking) -> str:
    is_seen = ranking.first.metrics.seen == "seen" and not ranking.items
    return comparisons.ranked_on(ranking) + (", seen in training" if is_seen else "")


def _which_text(ranking: Ranking) -> str:
    """Tells apart the texts of one name, such as two versions of a file, or two tokenizations."""
    metrics = ranking.first.metrics
    checksum = (ranking.metric.data or metrics.scored_sha256 or "")[:_CHECKSUM_DIGITS]
    if not ranking.metric.is_per_token:
        return checksum
    return f"{checksum}, {metrics.positions:,} {metrics.tokenizer} tokens"


def _leaderboard(ranking: Ranking, title: str) -> Leaderboard:
    groups = ranking.groups
    places = {group: place for place, group in enumerate(groups, 1)}
    columns: Columns[Group] = {
        "run": lambda group: group.first.id,
        "#": lambda group: Shown(str(places[group]), places[group]),
        "name": lambda group: run_name(group.first),
        "arm": lambda group: group.arm,
        "n": comparisons.seeds_cell,
        **comparisons.score_columns(ranking.metric),
    }
    spread = columns.pop("range")
    settings = comparisons.setting_columns(groups)
    uses = Counter([*columns, "range", "time", "code", *(k.rpartition(".")[2] for k in settings)])
    keys = {short if uses[short := key.rpartition(".")[2]] == 1 else key: key for key in settings}
    columns |= {heading: settings[key] for heading, key in keys.items()}
    if any(group.has_other_code for group in groups):
        columns["code"] = lambda group: short_code(group.first.code)
    columns |= {"range": spread, "time": comparisons.time_cell}
    notes = [_UNTESTED] if len(groups) > 1 else []
    notes += comparisons.scale_notes(ranking)
    return Leaderboard(ranking, filled_table(title, columns, groups, notes), keys)


def leaderboard_json(boards: Sequence[Leaderboard]) -> list[dict[str, Any]]:
    """The rows of `agpt compare --json` without their tests, each with its text and its rank."""
    rows = Comparison([board.ranking for board in boards], []).to_json()
    places = (
        {"scored_on": board.table["title"], "rank": place, "score": board.ranking.score(group)}
        for board in boards
        for place, group in enumerate(board.ranking.groups, 1)
    )
    return [
        place | {name: value for name, value in row.items() if name not in _JSON_FIELDS_OF_TESTS}
        for place, row in zip(places, rows, strict=True)
    ]
