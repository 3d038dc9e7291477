"""A comparison as tables and as one sentence, the same in the CLI, the TUI and Markdown."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from agpt_core.base.printable import format_duration
from agpt_core.base.tables import Cell, Shown, Table, filled_table
from agpt_core.evaluation.items import Items
from agpt_core.experiment.metrics import (
    ItemMetric,
    Metric,
    Metrics,
    Place,
    ScoreMetric,
    default_score,
    metrics_shown_in,
)
from agpt_core.experiment.settings import INPUT_KEYS, format_value, pointed
from agpt_core.runs.comparison.frontier import Frontier, FrontierPoint
from agpt_core.runs.comparison.groups import (
    Comparison,
    Group,
    Need,
    Ranking,
    Verdict,
    differing_score,
)
from agpt_core.runs.comparison.labels import (
    differing_keys,
    run_label,
    short_code,
    short_plugin,
    short_setting,
    short_value,
)
from agpt_core.runs.comparison.statistics import SEED_COUNTS
from agpt_core.runs.reports.runs import (
    REPEATED,
    SEEN_MEANINGS,
    VERBATIM,
    left_out,
    missed_budget,
    scored_on,
)
from agpt_core.runs.store.records import Run

INTERVAL_NOTE = "Intervals are 95%, over both seeds and text. Verdicts are Holm-corrected."
SEED_NOTE = "Intervals are 95%, over seeds only. Verdicts are Holm-corrected."
REACH_NOTE = "The arms differ in reach, their effective context length in tokens."
_MAX_LISTED = 12

Column = Callable[[Group], Cell]


def _metric_column(metric: Metric[Any]) -> Column:
    def cell(group: Group) -> Cell:
        value = group.mean(metric.name)
        return Shown(metric.text(value), value if isinstance(value, int | float) else None)

    return cell


def ranked_on(ranking: Ranking) -> str:
    """The data that its score is of."""
    return ranking.items.source if ranking.items else scored_on(ranking.first)


def score_table(ranking: Ranking, *, with_sd: bool = False) -> Table:
    metric = ranking.metric
    columns: dict[str, Column] = {
        "arm": lambda group: group.label,
        "n": seeds_cell,
        **score_columns(metric, with_sd),
        f"Δ {metric.delta_unit}": _delta,
        "95% interval": _interval,
        "verdict": _verdict,
        "to settle": what_it_needs,
    }
    if len({group.against for group in ranking.groups if group.against}) > 1:
        columns["against"] = lambda group: group.against.label if group.against else None
    if len({group.first.metrics.seen for group in ranking.groups}) > 1 and not ranking.items:
        columns[Metrics.seen.label] = _metric_column(Metrics.seen)
    if _differ_in_reach(ranking.groups):
        columns[Metrics.reach.label] = _metric_column(Metrics.reach)
    if ranking.is_by_loss:
        columns["published"] = _published
    return filled_table(ranked_on(ranking), columns, ranking.groups, _score_notes(ranking))


def _differ_in_reach(groups: Sequence[Group]) -> bool:
    return len({reach for group in groups for reach in group.values(Metrics.reach.name)}) > 1


def score_columns(metric: ScoreMetric, with_sd: bool = False) -> dict[str, Column]:
    if with_sd:
        return {f"{metric.label} ± sd": lambda group: _mean_and_sd(group, metric)}
    return {metric.label: _metric_column(metric), "range": lambda group: _range(group, metric)}


def _mean_and_sd(group: Group, metric: ScoreMetric) -> Cell:
    mean = group.mean(metric.name)
    sd = group.sd(metric.name)
    digits = metric.sd_format
    return Shown(f"{mean:{digits}}" + ("" if sd is None else f" ± {sd:{digits}}"), mean)


def what_it_needs(group: Group) -> str:
    """What it would take to detect the difference, as in "8 seeds"."""
    if group.need is not Need.SEEDS:
        return group.need or ""
    return f"{group.seeds_needed} seeds" if group.seeds_needed else f"over {SEED_COUNTS[-1]} seeds"


def signed(value: float) -> str:
    """With the digits that it takes to show which side of 0 it is on."""
    digits = next((digits for digits in (1, 2, 3) if round(value, digits)), 1 if not value else 4)
    return f"{value:+.{digits}f}"


def seeds_cell(group: Group) -> Cell:
    return Shown("exact" if group.is_exact else str(len(group.runs)), len(group.runs))


def _range(group: Group, metric: ScoreMetric) -> Cell:
    values = group.values(metric.name)
    if len(values) < 2:
        return None
    return Shown(f"{metric.text(min(values))}–{metric.text(max(values))}", min(values))


def _delta(group: Group) -> Cell:
    if group.delta is None:
        return Shown("", 0)  # the baseline sorts between better and worse
    return Shown(signed(group.delta), group.delta)


def _interval(group: Group) -> Cell:
    if not group.interval:
        return Shown("", 0)
    low, high = group.interval
    return Shown(f"{signed(low)} to {signed(high)}", low)


def _verdict(group: Group) -> Cell:
    if not group.verdict:
        return None
    brief = "not detected" if group.verdict is Verdict.UNDETECTED else None
    if group.is_withheld_by_holm:
        brief = "not after Holm"
    return Shown(group.verdict_text, brief=brief, status=group.verdict)


def _published(group: Group) -> Cell:
    published = group.published
    if not published:
        return None
    figure = f"{published.ppl:.2f}"
    if published.low is None or published.high is None:
        return Shown(figure, published.ppl)
    return Shown(f"{figure} ({published.low:.2f}–{published.high:.2f})", published.ppl, figure)


def scale_notes(ranking: Ranking) -> list[str]:
    """What its score is of, and how to read it."""
    notes = _item_notes(ranking.items) if ranking.items else _text_notes(ranking)
    if not ranking.is_by_loss:
        notes.append(f"For {ranking.metric.label}, {ranking.metric.direction}.")
    return notes


def _score_notes(ranking: Ranking) -> list[str]:
    groups = ranking.groups
    notes = scale_notes(ranking)
    if _differ_in_reach(groups):
        notes.append(REACH_NOTE)
    return notes + _interval_notes(ranking) + _run_notes(groups) + _code_notes(groups)


def _item_notes(items: Items) -> list[str]:
    if not items.left_out:
        return []
    return [
        f"Left out of every score: {items.left_out:,} of {len(items.values):,} items, "
        "which have a character or word that a model lacks."
    ]


def _text_notes(ranking: Ranking) -> list[str]:
    groups = ranking.groups
    labels = {group.first.metrics.seen for group in groups}
    meanings = (meaning for label, meaning in SEEN_MEANINGS.items() if label in labels)
    notes = [f"Scored text {meaning.format('it')}." for meaning in meanings]
    if share := max(group.mean(Metrics.verbatim_share.name) or 0 for group in groups):
        notes.append(f"Up to {share:.1%} of it {VERBATIM}.")
    if share := ranking.first.metrics.repeated_share:
        notes.append(f"{share:.1%} of it {REPEATED}.")
    if ranking.first.metrics.left_out:
        notes.append(f"Not scored: {left_out(ranking.first.metrics)}.")
    if any(group.verdict is Verdict.NOT_COMPARABLE for group in groups):
        notes.append("A seen score gets no verdict against an unseen or unknown one.")
    if Metrics.ppl is not ranking.metric is default_score(group.first.metrics for group in groups):
        unit = "byte" if ranking.metric is Metrics.bpb else "character"
        notes.append(f"The tokenizers differ, so these are bits per {unit}.")
    return notes


def _interval_notes(ranking: Ranking) -> list[str]:
    groups = ranking.groups
    notes = []
    if any(group.interval for group in groups):
        notes.append(INTERVAL_NOTE if any(group.covers_text for group in groups) else SEED_NOTE)
    tested = [group for group in groups if group.interval or group.verdict is Verdict.UNTESTED]
    if without := [group.label for group in tested if not group.covers_text]:
        cause = "Runs of agpt 0.1.0 stored no per-block losses"
        if not ranking.is_by_loss:
            cause = "This score has no blocks that both arms share"
        notes.append(
            f"{cause}, so the intervals omit the text's sampling noise for {_listed(without)}."
        )
    if any(group.is_withheld_by_holm for group in groups):
        notes.append(
            "After Holm: the interval excludes 0, but is not significant after correcting for the "
            "number of rows."
        )
    needs = {group.need for group in groups}
    if Need.SEEDS in needs:
        notes.append("To settle: the seeds that each arm needs for 80% power (`agpt extend`).")
    if Need.TEXT in needs:
        notes.append(
            "More text: the scored text is too short to detect so small a difference, with any "
            "number of seeds."
        )
    if with_twins := [group.label for group in groups if group.twins]:
        notes.append(f"Seeds that gave identical results count as one, in {_listed(with_twins)}.")
    return notes


def _run_notes(groups: Sequence[Group]) -> list[str]:
    """Warnings of repeats that disagree, and of time budgets that were not kept alike."""
    notes = []
    repeats = [pair for group in groups for pair in group.disagreements]
    alike = [(a, b) for a, b in repeats if a.metrics.budgeted_steps == b.metrics.budgeted_steps]
    if len(alike) < len(repeats):
        notes.append("train.seconds gave repeats of a seed different steps, so each has its row.")
    if pairs := [_both_scores(*pair) for pair in alike]:
        notes.append(f"Warning: the same settings and seed gave two scores: {_listed(pairs)}.")
    if any(group.verdict is Verdict.UNEVEN_TIMING for group in groups):
        notes.append(
            "Timed unevenly: the better row was timed on a faster or less busy machine, or one "
            "timing served all seeds. Run both again in one experiment, or add seeds to both."
        )
    runs = (run for group in groups for run in group.runs)
    if missed := [f"{run.id} {words}" for run in runs if (words := missed_budget(run))]:
        notes.append(f"Missed train.seconds: {_listed(missed)}.")
    return notes


def _both_scores(first: Run, repeat: Run) -> str:
    metric = differing_score(first, repeat)
    assert metric
    one, other = (f"{run.metrics[metric.name]:.7g} in {run.id}" for run in (first, repeat))
    return f"{metric.label} {one} and {other}"


def _code_notes(groups: Sequence[Group]) -> list[str]:
    notes = []
    if any(group.has_other_code for group in groups):
        notes.append(
            "Rows marked code= ran the same settings on different code. "
            "--pool-code, or p in the TUI, pools their seeds."
        )
    if pooled := [group for group in groups if len(group.codes) > 1]:
        named = [f"{g.label} ({', '.join(map(short_code, g.codes))})" for g in pooled]
        notes.append(f"Seeds from different code are pooled in {_listed(named)}.")
    return notes


def paradigm_table(name: str, columns: Mapping[str, Sequence[Items]]) -> Table:
    """A score by stratum. Each column is the mean of its seeds, which all scored the same items."""
    first = next(iter(columns.values()))[0]
    counts = [len(values) for values in first.by_stratum().values()]
    rows: list[list[Cell]] = [[*row] for row in zip(first.strata, counts, strict=True)]
    rows.append(["mean", sum(counts)])
    for seeds in columns.values():
        by_seed = [
            [values.mean() for values in one.by_stratum().values() if len(values)] for one in seeds
        ]
        means = np.mean(by_seed, axis=0)
        shown = (Shown(f"{value:.3f}", float(value)) for value in (*means, means.mean()))
        for row in rows:
            row.append(next(shown) if row[1] else None)
    title = f"{first.source}: {name} by paradigm"
    note = " ".join(_item_notes(first))
    return Table(title=title, columns=["paradigm", "items", *columns], rows=rows, note=note)


def paradigm_tables(rankings: Sequence[Ranking]) -> Iterator[Table]:
    """One for each ranking whose score has items."""
    for ranking in rankings:
        if isinstance(metric := ranking.metric, ItemMetric):
            columns = {
                g.label: [metric.items(run.metrics) for run in g.runs] for g in ranking.groups
            }
            yield paradigm_table(metric.name, columns)


def frontier_table(frontier: Frontier, *, with_sd: bool = False) -> Table:
    """Each arm's best size at each budget."""
    ranking = frontier.ranking
    points = {point.group: point for point in frontier.points}

    def budget(group: Group) -> Cell:
        value = points[group].budget
        return Shown(format_value(value), value)

    columns: dict[str, Column] = {
        "arm": lambda group: group.arm,
        frontier.unit: budget,
        "best size": lambda group: " ".join(starmap(short_setting, points[group].size.items())),
        "of those tried": lambda group: _place_among_sizes(points[group]),
        "n": seeds_cell,
        **score_columns(ranking.metric, with_sd),
        f"Δ {ranking.metric.delta_unit}": _delta,
        "95% interval": _interval,
        "verdict": _verdict,
    }
    notes = ["Each size is the one with the lowest loss on the validation slice."]
    if ranking.protocol == "validation":
        notes = [
            f"Each size is the best by {ranking.metric.label} on {ranked_on(ranking)}.",
            "These are the scores that chose them, so they get no verdict.",
        ]
    if any(point.edges for point in frontier.points):
        notes.append(
            "Edge: the best size is the smallest or largest tried, so a better one may lie beyond."
        )
    if frontier.left_out:
        labels = _listed([group.label for group in frontier.left_out])
        notes.append(f"Left out, as they did not train to a budget of {frontier.unit}: {labels}.")
    title = f"Frontier: {ranked_on(ranking)}"
    return filled_table(title, columns, ranking.groups, notes + _score_notes(ranking))


def _place_among_sizes(point: FrontierPoint) -> str:
    if point.tried == 1:
        return "the only one" if point.budget else ""
    edges = [f"{side} {key.rpartition('.')[2]}" for key, side in point.edges.items()]
    return f"edge: {', '.join(edges)}" if edges else f"one of {point.tried}"


def cost_table(ranking: Ranking) -> Table:
    places = Place.TABLE if ranking.protocol else Place.TABLE | Place.UNSCORED_TABLE
    metrics = [
        metric
        for metric in metrics_shown_in(places)
        if any(group.values(metric.name) for group in ranking.groups)
    ]
    columns: dict[str, Column] = {"arm": lambda group: group.label}
    columns |= {metric.label: _metric_column(metric) for metric in metrics}
    columns |= {"time": time_cell, "peak MB": _peak_memory}
    notes = [f"{m.label.capitalize()}: {m.meaning}." for m in metrics if m.meaning]
    if any(group.first.config.until != "build" for group in ranking.groups):
        notes.append(
            "Time and memory exclude compiling, and what all seeds share, such as a trie or counts."
        )
    elif any(group.cost is None for group in ranking.groups):
        notes.append("To time a build that is cached, set trie.cache = false.")
    if not ranking.protocol:  # no table of scores says it
        notes += _code_notes(ranking.groups)
    return filled_table("Text and cost", columns, ranking.groups, notes)


def time_cell(group: Group) -> Cell:
    cost = group.cost
    return Shown(format_duration(cost.seconds), cost.seconds) if cost else Shown("cached", 0)


def _peak_memory(group: Group) -> Cell:
    cost = group.cost
    return Shown(f"{cost.peak_mb:,.0f}", cost.peak_mb) if cost else None


def setting_columns(groups: Sequence[Group]) -> dict[str, Column]:
    """One for each setting that differs among them."""

    def column(key: str) -> Column:
        cells: dict[str, Shown] = {}  # by content, as thousands of rows share a few values
        by_group = {}
        for group in groups:
            if key in group.settings:
                by_group[group] = content = repr(group.identity[key])
                cells[content] = cells.get(content) or _setting_cell(group, key)
        uses = Counter(cell.text for cell in cells.values())
        for content, cell in cells.items():
            if uses[cell.text] > 1 and key in (*INPUT_KEYS, "corpus.source"):  # an edited file
                cells[content] = Shown(f"{cell.text}@{short_code(content[1:])}")
        return lambda group: cells.get(by_group.get(group, ""))

    return {key: column(key) for key in differing_keys(group.identity for group in groups)}


def _setting_cell(group: Group, key: str) -> Shown:
    value = group.settings[key]
    if key == "plugins":
        value = list(map(short_plugin, group.first.config.pinned_plugins))
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return Shown(short_value(pointed(value, group.first.input_names)), value if is_number else None)


def settings_table(groups: Sequence[Group]) -> Table:
    columns: dict[str, Column] = {"arm": lambda group: group.label, **setting_columns(groups)}
    return filled_table("Settings that differ", columns, groups)


def score_tables(comparison: Comparison, *, with_sd: bool = False) -> list[Table]:
    scored = [ranking for ranking in comparison.studies if ranking.protocol]
    return [score_table(ranking, with_sd=with_sd) for ranking in scored]


def detail_tables(comparison: Comparison) -> list[Table]:
    tables = [*paradigm_tables(comparison.studies), *map(cost_table, comparison.studies)]
    groups = [group for ranking in comparison.studies for group in ranking.groups]
    settings = settings_table(groups)
    return [*tables, settings] if len(settings["columns"]) > 1 else tables


def comparison_notes(comparison: Comparison) -> list[str]:
    notes = []
    if sum(ranking.protocol is not None for ranking in comparison.studies) > 1:
        notes.append(
            "These runs scored different texts or used different protocols, "
            "so each table stands alone."
        )
    by_state: dict[str, list[Run]] = {}
    for run in comparison.unfinished:
        by_state.setdefault(run.state, []).append(run)
    if comparison.lacking_score:
        by_state["lacking this score"] = comparison.lacking_score
    for state, runs in by_state.items():
        named = [f"{run.id} ({run_label(run)})" for run in runs]
        notes.append(f"Left out as {state}: {_listed(named)}.")
    return notes


def _listed(names: Sequence[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED])
    more = len(names) - _MAX_LISTED
    return f"{listed} and {more:,} more" if more > 0 else listed


def row_name(group: Group, ranking: Ranking) -> str:
    """Its label. In a sweep of one arm, the arm's name says nothing."""
    is_one_arm = all(one.arm == group.arm and one.first.point for one in ranking.groups)
    return group.label.removeprefix(f"{group.arm} ") if is_one_arm else group.label


def finding(ranking: Ranking) -> str:
    """The ranking's result in one sentence."""
    best = ranking.best
    if not best:
        return "These runs stop before scoring, so the table shows what they made and its cost."
    name, metric = row_name(best, ranking), ranking.metric
    is_in_bits = metric in (Metrics.bpc, Metrics.bpb)
    measure = f"cost in {metric.long_label}" if is_in_bits else metric.long_label
    score = metric.text(ranking.score(best))
    extreme, side = ("highest", "above") if metric.higher_is_better else ("lowest", "below")
    if len(ranking.groups) == 1:
        return f"{name} has a {measure} of {score}, with nothing yet to compare it with."
    if best.is_baseline:
        return _baseline_is_best(best, ranking)
    if not (best.against and best.verdict and best.delta is not None):
        return f"{name} has the {extreme} {measure}, {score}, but has no baseline."
    unit = " points" if metric.is_fraction else "%"
    gap = f"{abs(best.delta):.1f}{unit} {side} {row_name(best.against, ranking)}"
    if best.verdict is Verdict.BETTER:
        return f"{name} is best: its {measure} of {score} is {gap}, by more than chance."
    if best.verdict is Verdict.TOO_FEW_SEEDS:
        return f"{name} leads, {gap}, but it takes more seeds to rule out chance."
    if best.verdict is Verdict.UNDETECTED:
        return f"{name} leads, {gap}, but chance could explain that."
    return f"{name} leads, {gap}, but that could not be tested."


def _one_of_the_baselines_is_best(best: Group, ranking: Ranking) -> str:
    """Each point of a sweep has its own baseline, so most rows were not tested against the best."""
    metric = ranking.metric
    extreme = "highest" if metric.higher_is_better else "lowest"
    score = metric.text(ranking.score(best))
    opening = f"{row_name(best, ranking)} has the {extreme} {metric.long_label}, {score}."
    decided = Verdict.BETTER, Verdict.WORSE
    tested = (group.verdict for group in ranking.groups if group.against)
    counts = Counter(verdict if verdict in decided else "undecided" for verdict in tested)
    tally = ", ".join(f"{count} {word}" for word, count in counts.most_common())
    return f"{opening} Against the baseline at the same point: {tally}." if tally else opening


def _baseline_is_best(baseline: Group, ranking: Ranking) -> str:
    if sum(group.is_baseline for group in ranking.groups) > 1:
        return _one_of_the_baselines_is_best(baseline, ranking)
    opening = f"Nothing beats the baseline, {row_name(baseline, ranking)}"
    others = [group for group in ranking.groups if not group.is_baseline]
    if all(group.verdict is Verdict.WORSE for group in others):
        return f"{opening}: every other row is worse, by more than chance."
    tied = [group for group in others if group.verdict is Verdict.UNDETECTED]
    if len(tied) == 1:
        return f"{opening}, but {row_name(tied[0], ranking)} may be as good."
    if tied:
        return f"{opening}, but {len(tied)} other rows may be as good."
    if any(group.verdict is Verdict.TOO_FEW_SEEDS for group in others):
        return f"{opening}, but it takes more seeds to rule out chance."
    return f"{opening}."
