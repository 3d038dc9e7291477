"""Comparing runs: seeds form groups, and groups that scored the same text face a baseline."""

import math
from collections.abc import Callable, Iterable, Sequence

from agpt_core.base.errors import InputError, suggest
from agpt_core.experiment.config import parse_value, schema
from agpt_core.experiment.metrics import Metric, Metrics
from agpt_core.experiment.settings import Settings
from agpt_core.runs.comparison.groups import Comparison, Group, Need, Ranking, Verdict
from agpt_core.runs.comparison.labels import differing_keys, identities, identity_key, label_groups
from agpt_core.runs.comparison.statistics import (
    LEVEL,
    SEED_COUNTS,
    Evidence,
    holm,
    interval_of,
    weigh,
)
from agpt_core.runs.store.records import Experiment, Run


def preset_baseline(find: Callable[[str], Experiment | None], runs: Sequence[Run]) -> str | None:
    """The first baseline that the runs' experiments name, of those that have a run here."""
    arms = {run.arm for run in runs}
    for name in dict.fromkeys(run.experiment for run in runs):
        experiment = find(name)
        if experiment and experiment.baseline in arms:
            return experiment.baseline
    return None


class Baseline:
    """As it was asked for: an arm, a run's or an experiment's id, KEY=VALUE, or nothing."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        key, equals, text = (name or "").partition("=")
        self.key = key if equals else None
        self.value = parse_value(key, text) if equals else None

    def names(self, run: Run) -> bool:
        settings = run.config.settings
        if self.key in settings and settings[self.key] == self.value:
            return True
        return self.name in (run.arm, run.id, run.experiment)

    def names_any(self, runs: Iterable[Run]) -> bool:
        return any(map(self.names, runs))

    def check_is_among(self, runs: Sequence[Run]) -> None:
        if self.name and not self.names_any(runs):
            hint = suggest(self.name, {run.arm for run in runs})
            raise InputError(f"The baseline {self.name} is not among these runs.", hint)


def choose_baselines(ranking: Ranking, baseline: Baseline, unfinished: Sequence[Run]) -> None:
    """Mark the baselines, and set every other group `against` one, where one fits."""
    groups = ranking.groups
    chosen = [
        group for group in groups if baseline.names_any([*group.runs, *group.repeats, *group.twins])
    ]
    if not chosen and baseline.names_any(unfinished):
        return  # it is still to come
    chosen = chosen or [group for group in groups if group.arm == groups[0].arm]
    if len(chosen) == len(groups):  # one arm, swept: its first point is the baseline
        chosen = chosen[:1]
    for group in chosen:
        group.verdict = Verdict.BASELINE
    counterparts = _Counterparts(chosen, baseline.key, ranking.metric.name)
    for group in groups:
        if not group.is_baseline:
            group.against = counterparts.best_for(group)


Keys = tuple[str, ...]
Values = tuple[str, ...]


class _Counterparts:
    """Finds the baseline at a group's own sweep point, by look-up, as both may be thousands."""

    def __init__(self, baselines: list[Group], varied: str | None, metric: str) -> None:
        self.baselines = baselines
        self.metric = metric
        self.by_swept_keys: dict[Keys, list[Group]] = {}
        for baseline in baselines:
            # The key that the baseline was chosen by need not match.
            swept = tuple(key for key in baseline.first.point if key != varied)
            self.by_swept_keys.setdefault(swept, []).append(baseline)
        self.indexes: dict[tuple[Keys, Keys], dict[Values, list[Group]]] = {}

    def best_for(self, group: Group) -> Group | None:
        """Of several that fit, the most alike, then one launched with it, then the strongest."""
        if len(self.baselines) == 1 and self.baselines[0].arm == group.arm:
            return self.baselines[0]

        def distance(baseline: Group) -> tuple[int, bool, float]:
            conflicts = differing_keys([group.identity, baseline.identity])
            is_from_elsewhere = baseline.first.experiment != group.first.experiment
            return len(conflicts), is_from_elsewhere, baseline.mean(self.metric)

        fitting = [found for swept in self.by_swept_keys for found in self._at_point(group, swept)]
        return min(fitting, key=distance, default=None)

    def _at_point(self, group: Group, swept: Keys) -> list[Group]:
        shared = tuple(key for key in swept if key in group.first.point)
        if (swept, shared) not in self.indexes:
            index = self.indexes[swept, shared] = {}
            for baseline in self.by_swept_keys[swept]:
                index.setdefault(_values(baseline, shared), []).append(baseline)
        return self.indexes[swept, shared].get(_values(group, shared), [])


def _values(group: Group, keys: Keys) -> Values:
    return tuple(repr(group.identity.get(key)) for key in keys)


def give_verdicts(rankings: Sequence[Ranking]) -> None:
    """Set each group's Δ, interval and verdict, where it faces a baseline."""
    evidence: dict[Group, Evidence] = {}
    for ranking in rankings:
        for group in ranking.groups:
            if group.against and (
                found := _measure_difference(group, group.against, ranking.metric)
            ):
                evidence[group] = found
    adjusted = holm([group.p_value or 0 for group in evidence])
    undetected = sum(p_value >= LEVEL for p_value in adjusted)
    for (group, found), p_value in zip(evidence.items(), adjusted, strict=True):
        group.p_value = p_value
        if p_value < LEVEL:
            group.verdict = Verdict.BETTER if found.difference < 0 else Verdict.WORSE
        else:
            group.verdict = Verdict.UNDETECTED
            _say_what_would_settle_it(group, found, LEVEL / undetected)


def _measure_difference(group: Group, baseline: Group, metric: Metric[float]) -> Evidence | None:
    """Set the Δ, the interval and the raw p-value. Where no test can be made, set the verdict."""
    if (group.first.metrics.seen == "seen") != (baseline.first.metrics.seen == "seen"):
        group.verdict = Verdict.NOT_COMPARABLE
        return None
    evidence = weigh(group, baseline, metric)
    to_percent = 100 / (baseline.mean(metric.name) or 1)
    group.delta_percent = evidence.difference * to_percent
    if any(len(side.runs) < 2 and not side.is_exact for side in (group, baseline)):
        group.verdict = Verdict.TOO_FEW_SEEDS
        return None
    if not evidence.noises:
        group.verdict = Verdict.UNTESTED
        return None
    low, high, group.p_value = interval_of(evidence.difference, evidence.noises)
    group.interval = max(low * to_percent, -100), high * to_percent
    group.covers_text = evidence.text is not None
    return evidence


def _say_what_would_settle_it(group: Group, evidence: Evidence, level: float) -> None:
    if not evidence.difference:
        return
    if not evidence.is_detectable(math.inf, level):
        group.need = Need.TEXT
        return
    present = min(noise.freedom + 1 for noise in evidence.seeds) if evidence.seeds else math.inf
    more = (count for count in SEED_COUNTS if count > present)
    group.need = Need.SEEDS
    group.seeds_needed = next((n for n in more if evidence.is_detectable(n, level)), None)


def compare(
    runs: Sequence[Run], baseline: str | None = None, *, pool_code: bool = False
) -> Comparison:
    """`baseline` is an arm, a run or experiment's id, or KEY=VALUE. Unset, the first arm.

    Runs of the same settings on different code stand apart, unless `pool_code` is set.
    """
    wanted = Baseline(baseline)
    wanted.check_is_among(runs)
    groups: list[Group] = []
    unfinished: list[Run] = []
    for settings, alike in _by_settings(runs):
        groups += _groups_of(settings, alike, pool_code)
        unfinished += _never_finished(alike)
    label_groups(groups)
    rankings = _rank(groups)
    for ranking in rankings:
        if ranking.protocol and not ranking.is_of_trials:
            choose_baselines(ranking, wanted, unfinished)
    give_verdicts(rankings)
    return Comparison(rankings, sorted(unfinished, key=lambda run: run.number))


def _by_settings(runs: Sequence[Run]) -> list[tuple[Settings, list[Run]]]:
    defaults = {name: key.default for name, key in schema().items()}
    alike: dict[str, tuple[Settings, list[Run]]] = {}
    for run, settings in zip(runs, identities(runs), strict=True):
        _, members = alike.setdefault(identity_key(settings, defaults), (settings, []))
        members.append(run)
    return list(alike.values())


def _groups_of(settings: Settings, alike: list[Run], pool_code: bool) -> list[Group]:
    """One group for each version of the code. A seed that was run twice counts once."""
    by_code: dict[str, list[Run]] = {}
    for run in alike:
        if run.state == "done":
            by_code.setdefault("" if pool_code else run.code, []).append(run)
    unfinished = [run for run in alike if run.state != "done"]
    groups = []
    for finished in by_code.values():
        by_seed: dict[int | None, Run] = {}
        for run in finished:
            by_seed.setdefault(run.seed, run)
        counted, twins = _distinct_results(list(by_seed.values()))
        repeats = [run for run in finished if by_seed[run.seed] is not run] + unfinished
        has_other_code = len(by_code) > 1
        groups.append(Group(counted, settings, repeats, twins, has_other_code=has_other_code))
    return groups


def _distinct_results(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    """Those that count, and the rest. Equal scores to the last bit come from equal weights."""
    by_score: dict[object, Run] = {}
    twins = []
    for run in runs:
        if by_score.setdefault(run.metrics.nll or run.id, run) is not run:
            twins.append(run)
    return list(by_score.values()), twins


def _never_finished(alike: list[Run]) -> list[Run]:
    finished_seeds = {run.seed for run in alike if run.state == "done"}
    unfinished = [run for run in alike if run.seed not in finished_seeds]
    return [run for run in unfinished if not run.trial]  # its search lists those


def _rank(groups: Sequence[Group]) -> list[Ranking]:
    by_text: dict[tuple[str | None, str | None], list[Group]] = {}
    for group in groups:
        metrics = group.first.metrics
        by_text.setdefault((metrics.protocol, metrics.scored_sha256), []).append(group)
    return [Ranking(together, _measure(together)) for together in by_text.values()]


def _measure(groups: Sequence[Group]) -> Metric[float]:
    """Perplexity is per token, so it compares only within one tokenization."""
    tokenizations = {(g.first.metrics.tokenizer, g.first.metrics.positions) for g in groups}
    return Metrics.ppl if len(tokenizations) == 1 else Metrics.bpc
