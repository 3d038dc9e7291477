"""Comparing runs: seeds form groups, and each group is tested against its baseline."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from agpt_core.base.arrays import Doubles
from agpt_core.base.errors import InputError, suggest
from agpt_core.experiment.config import parse_value, schema
from agpt_core.experiment.metrics import (
    ItemMetric,
    Metrics,
    ScoreMetric,
    default_score,
    named_score,
)
from agpt_core.experiment.settings import Settings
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
    identities,
    identity_key,
    label_groups,
    precision_of,
    run_label,
)
from agpt_core.runs.comparison.statistics import (
    ALPHA,
    ENDLESS_SEEDS,
    SEED_COUNTS,
    Evidence,
    block_noise,
    holm,
    seed_noise,
    seed_share_of_block_noise,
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


def searched_metric(experiments: Sequence[Experiment]) -> str | None:
    """The score that all of these experiments optimized, if they are searches that name one."""
    # A search that failed may have named a score that no trial has.
    failed = any(one.search_state == "failed" for one in experiments)
    names = {(one.search or {}).get("metric") for one in experiments}
    return names.pop() if len(names) == 1 and not failed else None


class Baseline:
    """The baseline as the user named it: an arm, an id, a name or KEY=VALUE."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        key, equals, text = (name or "").partition("=")
        self.key = key if equals else None
        self.value = parse_value(key, text) if equals else None

    def matches(self, run: Run) -> bool:
        settings = run.config.settings
        if self.key in settings and settings[self.key] == self.value:
            return True
        names = (run.arm, run.id, run.experiment, run.name, run.experiment_name)
        return bool(self.name) and self.name in names

    def matches_any(self, runs: Iterable[Run]) -> bool:
        return any(map(self.matches, runs))

    def check_is_among(self, runs: Sequence[Run]) -> None:
        if self.name and not self.matches_any(runs):
            hint = suggest(self.name, {run.arm for run in runs})
            raise InputError(f"The baseline {self.name} is not among these runs.", hint)


def choose_baselines(ranking: Ranking, baseline: Baseline, unfinished: Sequence[Run]) -> None:
    """Mark the baselines, and set every other group `against` one, where one fits."""
    groups = ranking.groups
    chosen = [
        group
        for group in groups
        if baseline.matches_any([*group.runs, *group.repeats, *group.twins])
    ]
    if not chosen and baseline.matches_any(unfinished):
        return  # the baseline has no result yet
    chosen = chosen or [group for group in groups if group.arm == groups[0].arm]
    if len(chosen) == len(groups):  # one arm, swept: its first point is the baseline
        chosen = chosen[:1]
    for group in chosen:
        group.verdict = Verdict.BASELINE
    index = _BaselineIndex(chosen, baseline.key, ranking)
    for group in groups:
        if not group.is_baseline:
            group.against = index.best_for(group)


Keys = tuple[str, ...]
Values = tuple[str, ...]


class _BaselineIndex:
    """Finds the baseline at a group's own sweep point, by look-up, as both may be thousands."""

    def __init__(self, baselines: list[Group], varied: str | None, ranking: Ranking) -> None:
        self.baselines = baselines
        self.ranking = ranking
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
            conflicts += ["precision"] * (precision_of(group.first) != precision_of(baseline.first))
            is_from_elsewhere = baseline.first.experiment != group.first.experiment
            return len(conflicts), is_from_elsewhere, self.ranking.sort_key(baseline)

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
    """Set each group's Δ, interval and verdict, where it has a baseline."""
    tested: dict[Group, tuple[Evidence, ScoreMetric]] = {}
    for ranking in rankings:
        for group in ranking.groups:
            if not (baseline := group.against):
                continue
            if ranking.is_by_loss and group.published and baseline.published:
                group.published_delta = 100 * (group.published.ppl / baseline.published.ppl - 1)
            if evidence := _measure_difference(group, baseline, ranking.metric):
                tested[group] = evidence, ranking.metric
    adjusted = holm([group.p_value or 0 for group in tested])
    undetected = sum(p_value >= ALPHA for p_value in adjusted)
    for (group, (evidence, metric)), p_value in zip(tested.items(), adjusted, strict=True):
        group.p_value = p_value
        if p_value < ALPHA:
            is_better = metric.as_loss(evidence.difference) < 0
            group.verdict = Verdict.BETTER if is_better else Verdict.WORSE
        else:
            group.verdict = Verdict.UNDETECTED
            _set_seeds_needed(group, evidence, ALPHA / undetected)


def _measure_difference(group: Group, baseline: Group, metric: ScoreMetric) -> Evidence | None:
    """Set the Δ, the interval and the raw p-value. Where no test can be made, set the verdict."""
    is_as_seen = group.first.metrics.is_as_seen_as(baseline.first.metrics)
    if not (is_as_seen or isinstance(metric, ItemMetric)):
        group.verdict = Verdict.NOT_COMPARABLE
        return None
    evidence = _evidence(group, baseline, metric)
    reference = baseline.mean(metric.name)
    to_delta = 100 if metric.is_fraction else 100 / (abs(reference) or 1)
    group.delta = evidence.difference * to_delta
    if any(len(side.runs) < 2 and not side.is_exact for side in (group, baseline)):
        group.verdict = Verdict.TOO_FEW_SEEDS
        return None
    better, worse = (group, baseline)[:: 1 if metric.as_loss(evidence.difference) < 0 else -1]
    if _timing_favours(better, worse):
        group.verdict = Verdict.UNEVEN_TIMING
        return None
    if not (evidence.seeds or evidence.text):
        group.verdict = Verdict.UNTESTED
        return None
    low, high, group.p_value = evidence.look.test(evidence.difference)
    is_positive = reference > 0 and group.delta >= -100
    group.interval = max(low * to_delta, -100 if is_positive else -math.inf), high * to_delta
    group.covers_text = evidence.text is not None
    return evidence


_SPEED_TOLERANCE = 1.05


def _timing_favours(better: Group, worse: Group) -> bool:
    """Whether `train.seconds` may have given one group more steps, unseen in its seeds' spread."""
    steps = [side.values(Metrics.budgeted_steps.name) for side in (better, worse)]
    if not all(steps) or len({*steps[0], *steps[1]}) == 1:
        return False
    if not all(side.values(Metrics.budget_used.name) for side in (better, worse)):
        return True  # in agpt 0.2.0, one timing served all of a group's seeds
    fast, slow = (side.values(Metrics.machine_gflops.name) for side in (better, worse))
    return bool(fast and slow) and min(fast) > _SPEED_TOLERANCE * max(slow)


def _evidence(group: Group, baseline: Group, metric: ScoreMetric) -> Evidence:
    scores = {side: side.values(metric.name) for side in (group, baseline)}
    difference = fmean(scores[group]) - fmean(scores[baseline])
    random = [side for side in (group, baseline) if len(side.runs) > 1]
    seeds = [seed_noise(scores[side]) for side in random]
    planned = [side.planned_seeds(baseline if side is group else group) for side in random]
    weights = _shared_block_weights([*group.runs, *baseline.runs], metric)
    if weights is None:
        return Evidence(difference, seeds, None, [0.0] * len(seeds), planned)
    slope = metric.slope(group.mean, weights.sum())
    blocks = {  # [seeds, blocks]
        side: slope * np.array([metric.block_totals(run.metrics) for run in side.runs]) / weights
        for side in (group, baseline)
    }
    text = block_noise(blocks[group].mean(axis=0) - blocks[baseline].mean(axis=0), weights)
    in_text = [seed_share_of_block_noise(blocks[side], weights) for side in random]
    return Evidence(difference, seeds, text, in_text, planned)


def _shared_block_weights(runs: Sequence[Run], metric: ScoreMetric) -> Doubles | None:
    """None unless all the runs have the same blocks, which a paired test needs."""
    first, *others = (metric.block_weights(run.metrics) for run in runs)
    if not first or len(first) < 2 or any(other != first for other in others):
        return None
    return np.array(first, np.float64)


def _set_seeds_needed(group: Group, evidence: Evidence, alpha: float) -> None:
    if not evidence.difference:
        return
    present = min(noise.dof + 1 for noise in evidence.seeds) if evidence.seeds else math.inf
    planned = max(evidence.planned, default=0)  # that look has the highest level
    if not any(evidence.is_detectable(count, alpha) for count in (ENDLESS_SEEDS, planned)):
        group.need = Need.TEXT
        return
    more = (count for count in sorted({*SEED_COUNTS, planned}) if count > present)
    group.seeds_needed = next((n for n in more if evidence.is_detectable(n, alpha)), None)
    group.need = Need.SEEDS


def compare(
    runs: Sequence[Run],
    baseline: str | None = None,
    *,
    pool_code: bool = False,
    metric: str | None = None,
) -> Comparison:
    """Group finished runs by their settings, and test each group against its baseline.

    Args:
        runs: From `control.wait` or `Store.runs`. Unfinished ones are set aside.
        baseline: An arm, a run's or experiment's id, or KEY=VALUE. By default, the first arm.
        pool_code: Pool seeds that ran the same settings on different code.
        metric: The score to rank and test by. By default `ppl`, or `bpc` across tokenizers.

    Example:
        for group in compare(runs, baseline="real", metric="bpc").groups:
            print(group.label, group.mean("bpc"), group.interval, group.verdict)
    """
    wanted = Baseline(baseline)
    wanted.check_is_among(runs)
    lacking = _lacking_score(runs, metric)
    if metric and lacking and len(lacking) == sum(run.state == "done" for run in runs):
        named_score(metric, [run.metrics for run in lacking.values()])  # which raises
    groups: list[Group] = []
    unfinished: list[Run] = []
    for settings, alike in _by_settings([run for run in runs if run.id not in lacking]):
        groups += _groups_of(settings, alike, pool_code, metric)
        unfinished += _never_finished(alike)
    label_groups(groups)
    rankings = _rank(groups, metric)
    for ranking in rankings:
        if ranking.protocol and not ranking.is_of_trials:
            choose_baselines(ranking, wanted, [*unfinished, *lacking.values()])
    give_verdicts(rankings)
    unfinished.sort(key=lambda run: run.number)
    return Comparison(rankings, unfinished, list(lacking.values()))


def group_runs(
    runs: Sequence[Run],
    baseline: str | None = None,
    *,
    pool_code: bool = False,
    metric: str | None = None,
) -> list[Group]:
    """The groups, labels and baselines of `compare`, for runs in any state, as curves need them.

    The arguments are those of `compare`. Each group has its `runs` (one for each seed, finished
    ones first), `label`, `is_baseline` and `against`, and no Δ or verdict.
    """
    wanted = Baseline(baseline)
    wanted.check_is_among(runs)
    groups = [
        group
        for settings, alike in _by_settings(runs)
        for group in _live_groups_of(settings, alike, pool_code)
    ]
    label_groups(groups)
    lacking = _lacking_score(runs, metric)
    ranked = [group for group in groups if group.first.id not in lacking]
    scored = {g: _ranking_key(g, metric) for g in ranked if g.first.metrics.protocol}
    # Until a group is scored, it goes with those that were to score the same text.
    texts = {_planned_text(group): key for group, key in scored.items()}
    by_text: dict[Hashable, list[Group]] = {}
    for group in sorted(ranked, key=_has_ended_unfinished):  # the first is the default baseline
        planned = _planned_text(group)
        by_text.setdefault(scored.get(group) or texts.get(planned, planned), []).append(group)
    for together in by_text.values():
        done = [group.first.metrics for group in together if group.first.metrics.protocol]
        known = {name: found for one in done for name, found in one.score_metrics().items()}
        ranking = Ranking(together, known.get(metric or "") or default_score(done))
        if ranking.first.config.protocol and not ranking.is_of_trials:
            choose_baselines(ranking, wanted, list(lacking.values()))
    return groups


def rank_runs(runs: Sequence[Run], metric: str | None = None) -> list[Ranking]:
    """The groups of `compare`, best first, for the runs of any experiments. Nothing is tested.

    Where `compare` would refuse a score or a verdict, the groups get separate rankings.

    Args:
        runs: Those that are unfinished, or lack the score, are left out.
        metric: As in `compare`.

    Example:
        for ranking in rank_runs(store.runs()):
            print(ranking.first.config.corpus, ranking.protocol, ranking.groups[0].label)
    """
    done = [run for run in runs if run.state == "done" and run.metrics.protocol]
    scored = [run for run in done if not metric or metric in run.metrics.score_metrics()]
    if metric and done and not scored:
        named_score(metric, [run.metrics for run in done])  # which raises
    comparable: dict[Hashable, list[Group]] = {}
    for settings, alike in _by_settings(scored):
        for group in _groups_of(settings, alike, False, metric):
            metrics = group.first.metrics
            score = metrics.score_metrics()[metric] if metric else None
            is_seen = metrics.seen == "seen" and not isinstance(score, ItemMetric)
            tokens = (metrics.tokenizer, metrics.positions) if score and score.is_per_token else ()
            comparable.setdefault((is_seen, tokens), []).append(group)
    rankings = [ranking for groups in comparable.values() for ranking in _rank(groups, metric)]
    for ranking in rankings:
        label_groups(ranking.groups)
        ranking.groups.sort(key=ranking.sort_key)
    return rankings


def _lacking_score(runs: Sequence[Run], metric: str | None) -> dict[str, Run]:
    """The finished runs without that score, by id."""
    done = [run for run in runs if metric and run.state == "done"]
    return {run.id: run for run in done if metric not in run.metrics.score_metrics()}


def _by_settings(runs: Sequence[Run]) -> list[tuple[Settings, list[Run]]]:
    defaults = {name: key.default for name, key in schema().items()}
    alike: dict[str, tuple[Settings, list[Run]]] = {}
    for run, settings in zip(runs, identities(runs), strict=True):
        _, members = alike.setdefault(identity_key(settings, defaults), (settings, []))
        members.append(run)
    return list(alike.values())


def _groups_of(
    settings: Settings, alike: list[Run], pool_code: bool, metric: str | None = None
) -> list[Group]:
    """One group for each code, precision and scored data. A repeated seed counts once.

    A repeat that gave another score starts a group of its own, with the runs launched with it.
    """
    by_code: dict[tuple[str, Hashable], list[Run]] = {}
    for run in alike:
        if run.state == "done":
            code = "" if pool_code else run.code
            data = run.metrics.scored_text, _meaning(run.metrics, metric), precision_of(run)
            by_code.setdefault((code, data), []).append(run)
    unfinished = [run for run in alike if run.state != "done"]
    groups = []
    has_other_code = len({code for code, _ in by_code}) > 1
    for finished in by_code.values():
        firsts: dict[int | None, Run] = {}
        disagreements = [
            (first, run)
            for run in finished
            if _disagree(first := firsts.setdefault(run.seed, run), run)
        ]
        for agreeing in _split_by_result(finished) if disagreements else [finished]:
            by_seed: dict[int | None, Run] = {}
            for run in agreeing:
                by_seed.setdefault(run.seed, run)
            counted, twins = _distinct_results(list(by_seed.values()))
            repeats = [run for run in agreeing if by_seed[run.seed] is not run] + unfinished
            group = Group(counted, settings, repeats, twins, has_other_code=has_other_code)
            group.disagreements = [pair for pair in disagreements if pair[1] in agreeing]
            groups.append(group)
    return groups


def _disagree(first: Run, repeat: Run) -> bool:
    return first is not repeat and differing_score(first, repeat) is not None


def _split_by_result(finished: list[Run]) -> list[list[Run]]:
    """Parts in which the repeats of one code agree. A launched row's seeds stay together."""
    launched: dict[Hashable, list[Run]] = {}
    for run in finished:
        launched.setdefault((run.experiment, run_label(run, seed=False)), []).append(run)
    parts: list[list[Run]] = []
    for runs in launched.values():
        for part in parts:
            pairs = ((a, b) for a in part for b in runs if (a.seed, a.code) == (b.seed, b.code))
            if not any(_disagree(*pair) for pair in pairs):
                part += runs
                break
        else:
            parts.append(runs)
    return parts


def _live_groups_of(settings: Settings, alike: list[Run], pool_code: bool) -> list[Group]:
    """As `_groups_of`, but unfinished seeds count too. A queued one goes with the latest."""
    latest = next((run.code for run in reversed(alike) if run.code), "")
    by_code: dict[tuple[str, str], list[Run]] = {}
    trained = [run for run in alike if run.metrics.precision]
    for run in alike:
        like = run if run.metrics.precision or run.state == "done" else (trained or [run])[-1]
        key = "" if pool_code else run.code or latest, precision_of(like)
        by_code.setdefault(key, []).append(run)
    groups = []
    for runs in by_code.values():
        *earlier, group = _groups_of(settings, runs, pool_code) or [Group([], settings, runs)]
        seeds = {run.seed for run in runs if run.state == "done"}
        for run in sorted(runs, key=lambda run: not run.is_active):
            if run.seed not in seeds:
                seeds.add(run.seed)
                group.runs.append(run)
        counted = {run.id for run in group.runs}
        group.repeats = [run for run in group.repeats if run.id not in counted]
        for each in (*earlier, group):
            each.has_other_code = len({code for code, _ in by_code}) > 1
            groups.append(each)
    return groups


def _has_ended_unfinished(group: Group) -> bool:
    return not any(run.state == "done" or run.is_active for run in group.runs)


def _distinct_results(runs: list[Run]) -> tuple[list[Run], list[Run]]:
    """The runs that count, and their duplicates. Bit-equal losses come from equal weights."""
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


_TEXT_KEYS = (
    "corpus.source",
    "corpus.holdout",
    "eval.corpus",
    "eval.protocol",
    "eval.repeats",
    "eval.max_positions",
)


def _planned_text(group: Group) -> Hashable:
    return tuple(group.identity.get(key) for key in _TEXT_KEYS)


def _meaning(metrics: Metrics, metric: str | None) -> Hashable:
    own = metrics.score_metrics().get(metric) if metric else None
    return own and (own.data, own.higher_is_better, own.is_fraction)


def _ranking_key(group: Group, metric: str | None) -> Hashable:
    metrics = group.first.metrics
    has_own_data = isinstance(metrics.score_metrics().get(metric or ""), ItemMetric)
    return None if has_own_data else metrics.scored_text, _meaning(metrics, metric)


def _keep_shared_items(groups: Sequence[Group], metric: ItemMetric) -> None:
    """Score every run on the items that all of them read. The store's records stay as they are."""
    found = {run.id: metric.items(run.metrics) for group in groups for run in group.runs}
    is_shared = np.all([items.is_scored for items in found.values()], axis=0)
    if not is_shared.any():
        raise InputError("These models have no item that all can read.", "Compare fewer of them.")

    def narrowed(run: Run) -> Run:
        items = replace(found[run.id], values=np.where(is_shared, found[run.id].values, np.nan))
        return replace(run, metrics=metric.with_items(run.metrics, items))

    for group in groups:
        group.runs = list(map(narrowed, group.runs))


def _rank(groups: Sequence[Group], metric: str | None) -> list[Ranking]:
    """One ranking for each scored text, and for each meaning that the score's name has there."""
    by_data: dict[Hashable, list[Group]] = {}
    for group in groups:
        by_data.setdefault(_ranking_key(group, metric), []).append(group)
    rankings = []
    for together in by_data.values():
        scored = [group.first.metrics for group in together]
        score = named_score(metric, scored) if metric else default_score(scored)
        if isinstance(score, ItemMetric):
            _keep_shared_items(together, score)
        rankings.append(Ranking(together, score))
    return rankings
