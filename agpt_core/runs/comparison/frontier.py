"""The compute frontier: each arm's best size at each budget, and its verdict against the baseline.

An arm's sizes are its rows at one budget, whatever they differ in. The validation slice picks one,
so the held-out score that is shown had no say in the choice.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from agpt_core.base.errors import InputError
from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.settings import BUDGET_KEYS, Settings
from agpt_core.runs.comparison import give_verdicts
from agpt_core.runs.comparison.groups import Group, Ranking, Verdict
from agpt_core.runs.comparison.labels import differing_keys

_UNITS = {"train.flops": "FLOPs", "train.tokens": "tokens", "train.seconds": "seconds"}


@dataclass(frozen=True)
class FrontierPoint:
    group: Group
    """The chosen row. Its Δ and verdict are against the baseline's choice at the same budget."""
    budget: float | None
    """None for an arm that takes no steps, such as an n-gram model."""
    size: Settings
    """Its values of the settings that differ among the arm's rows."""
    tried: int
    edges: dict[str, str]
    """The settings in which it is the "smallest" or "largest" of those tried."""


@dataclass(frozen=True)
class Frontier:
    ranking: Ranking
    """Of the chosen rows."""
    unit: str
    points: list[FrontierPoint]
    left_out: list[Group]
    """Rows that trained for some other length than this kind of budget."""


def budget_key(ranking: Ranking) -> str | None:
    """The kind of budget that most of its scored rows have, if any has one."""
    keys = Counter(key for g in ranking.groups for key in BUDGET_KEYS if _budget(g, key))
    return keys.most_common(1)[0][0] if keys and ranking.protocol else None


def _budget(group: Group, key: str) -> float | None:
    return None if group.identity.get("train.further") else group.identity.get(key)


def frontier(ranking: Ranking) -> Frontier:
    """Choose each arm's size at each budget, and test it against the baseline arm's.

    Args:
        ranking: From `compare`, of runs with `train.flops`, `train.tokens` or `train.seconds`.

    Example:
        for point in frontier(compare(runs, baseline="plain").rankings[0]).points:
            print(point.group.arm, point.budget, point.size, point.group.verdict)
    """
    key = budget_key(ranking)
    if not key:
        hint = "Sweep train.flops, train.tokens or train.seconds, as the preset scaling does."
        raise InputError("None of these runs has a budget and a score.", hint)
    arms: dict[str, dict[float | None, list[Group]]] = {}
    left_out = []
    for group in ranking.groups:
        if _budget(group, key) or group.is_exact:
            arms.setdefault(group.arm, {}).setdefault(_budget(group, key), []).append(group)
        else:
            left_out.append(group)
    points = []
    for budgets in arms.values():
        varied = differing_keys(group.identity for rows in budgets.values() for group in rows)
        sizes = [name for name in varied if name != key]
        for budget in sorted(budgets, key=lambda budget: budget or 0):
            points.append(_best_point(budgets[budget], budget, sizes, ranking))
    chosen = Ranking([point.group for point in points], ranking.metric)
    if ranking.protocol != "validation":  # or else the winners' scores are those that chose them
        baseline = next((group.arm for group in ranking.groups if group.is_baseline), None)
        _pair_with_baselines(points, baseline)
        give_verdicts([chosen])
    return Frontier(chosen, _UNITS[key], points, left_out)


def _best_point(
    rows: Sequence[Group], budget: float | None, sizes: Sequence[str], ranking: Ranking
) -> FrontierPoint:
    name = Metrics.validation_bpc.name
    if ranking.protocol == "validation" or len(rows) == 1:
        best = min(rows, key=ranking.sort_key)
    elif all(len(row.values(name)) == len(row.runs) for row in rows):
        best = min(rows, key=lambda row: row.mean(name))
    else:
        raise InputError(
            f"{rows[0].arm} has no validation scores to choose its size by, and choosing by the "
            "scored text would bias its score.",
            "Run it on held-out text with corpus.validation = true.",
        )
    size = {key: best.settings[key] for key in sizes if key in best.settings}
    edges = {}
    for key, value in size.items():
        tried = {row.settings.get(key) for row in rows} if type(value) in (int, float) else set()
        numbers = sorted(number for number in tried if number is not None)
        if len(numbers) > 1 and value in (numbers[0], numbers[-1]):
            edges[key] = "smallest" if value == numbers[0] else "largest"
    untested = Group(best.runs, best.identity, best.repeats, best.twins, label=best.label)
    return FrontierPoint(untested, budget, size, len(rows), edges)


def _pair_with_baselines(points: Sequence[FrontierPoint], arm: str | None) -> None:
    baselines = {point.budget: point.group for point in points if point.group.arm == arm}
    for point in points:
        if point.group.arm == arm:
            point.group.verdict = Verdict.BASELINE
        else:
            point.group.against = baselines.get(point.budget) or baselines.get(None)
