"""Comparing runs: seeds form groups, and groups that scored the same text face a baseline."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from statistics import fmean
from typing import Any

from agpt_core.base.errors import InputError, suggest
from agpt_core.experiment.config import stored_settings
from agpt_core.experiment.keys import RESOURCE_KEYS, Settings, format_value, parse_value
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs.records import Experiment, Run
from agpt_core.runs.statistics import LEVEL, holm, welch
from agpt_core.runs.store import Store

_AVERAGED = (
    *("nll", "bpc", "density", "routed_share", "ms_per_step", "consumed_share", "verbatim_share"),
    *(
        "real_2grams",
        "real_4grams",
        "real_8grams",
        "copied_length",
        "radix_count",
        "total_edge_chars",
    ),
)


def identity(run: Run) -> Settings:
    """What decides a run's result, but for its seed. Inputs count by content, not by path."""
    settings, checksums = stored_settings(run.config), run.config["checksums"]
    settings["corpus.source"] = settings.pop("corpus.sha256")
    settings["plugins"] = [checksums[plugin] for plugin in run.config["plugins"]]
    ignored = {*RESOURCE_KEYS, "corpus.encoding", "eval.analyse", "train.recipe"}
    return {
        key: checksums.get(value, value) if isinstance(value, str) else value
        for key, value in settings.items()
        if key not in ignored
    }


@dataclass
class Group:
    """Finished runs that differ only by seed."""

    runs: list[Run]
    identity: Settings
    settings: Settings = field(default_factory=dict)
    """Those that differ among the groups."""
    label: str = ""
    is_baseline: bool = False
    against: "Group | None" = None
    delta_percent: float | None = None
    interval: tuple[float, float] | None = None
    p_value: float | None = None
    """Adjusted for the number of comparisons."""
    verdict: str | None = None

    @property
    def arm(self) -> str:
        return self.runs[0].arm

    @property
    def is_exact(self) -> bool:
        """A checkpoint or a file has no seed here, but is still one draw of whatever made it."""
        given = self.identity.get("model.init") or self.identity.get("synth.path")
        return self.runs[0].seed is None and not given

    @property
    def published(self) -> dict[str, float] | None:
        return next((run.published for run in self.runs if run.published), None)

    @property
    def published_delta(self) -> float | None:
        """The published figures' own difference from the baseline, in percent."""
        theirs = self.against.published if self.against else None
        return (
            100 * (self.published["ppl"] / theirs["ppl"] - 1) if self.published and theirs else None
        )

    @property
    def seen(self) -> str | None:
        return self.runs[0].metrics.get("seen")

    def values(self, metric: str) -> list[float]:
        return [run.metrics[metric] for run in self.runs if run.metrics.get(metric) is not None]

    def mean(self, metric: str) -> float | None:
        return fmean(values) if (values := self.values(metric)) else None

    def costs(self) -> tuple[float | None, float | None]:
        """Seconds and peak megabytes, on a footing that cache hits do not change.

        That leaves the build out. Where the build is all there is, runs that hit the cache are out.
        """
        if self.identity["until"] == "build":
            fresh = [run for run in self.runs if not any(run.cache.values())]
            stages, peak = ["build"], "peak_rss_mb"
        else:
            fresh, stages, peak = self.runs, ["sample", "train", "eval"], "working_rss_mb"
        if not fresh:
            return None, None
        seconds = fmean(sum(run.seconds.get(stage, 0) for stage in stages) for run in fresh)
        return seconds, max(run.metrics.get(peak, 0) for run in fresh)


@dataclass
class Ranking:
    """Groups that were scored on one text by one protocol, or not scored at all."""

    groups: list[Group]

    @property
    def first(self) -> Run:
        return self.groups[0].runs[0]

    @property
    def protocol(self) -> str | None:
        return self.first.metrics.get("protocol")

    @property
    def metric(self) -> str:
        """Perplexity is per token, so it compares only within one tokenization."""
        metrics = [group.runs[0].metrics for group in self.groups]
        return (
            "bpc" if len({(m.get("tokenizer"), m.get("positions")) for m in metrics}) > 1 else "ppl"
        )


@dataclass
class Comparison:
    rankings: list[Ranking]
    unfinished: list[Run]

    @property
    def groups(self) -> list[Group]:
        return [group for ranking in self.rankings for group in ranking.groups]

    def to_json(self) -> list[dict[str, Any]]:
        return [
            _group_json(group, ranking, number)
            for number, ranking in enumerate(self.rankings)
            for group in ranking.groups
        ]


def _group_json(group: Group, ranking: Ranking, number: int) -> dict[str, Any]:
    perplexities, (seconds, memory) = group.values("ppl"), group.costs()
    return {
        "arm": group.arm,
        "label": group.label,
        "settings": group.settings,
        "baseline": group.is_baseline,
        "compared_with": group.against and group.against.label,
        "n": len(group.runs),
        "ppl_mean": group.mean("ppl"),
        "ppl_min": min(perplexities, default=None),
        "ppl_max": max(perplexities, default=None),
        "metric": ranking.metric,
        "delta_percent": group.delta_percent,
        "interval": group.interval and list(group.interval),
        "p_holm": group.p_value,
        "verdict": group.verdict,
        "published": group.published,
        "ranking": number,
        "protocol": ranking.protocol,
        "seen": group.seen,
        **{
            f"{name}_mean" if name in ("nll", "bpc") else name: group.mean(name)
            for name in _AVERAGED
        },
        "seconds": seconds,
        "peak_rss_mb": memory,
        "runs": [run.id for run in group.runs],
    }


def latest_runs(store: Store) -> list[Run]:
    """Those of the latest `agpt run`, or else of whatever came last."""
    experiments = store.experiments()
    if not experiments:
        raise InputError("There are no runs yet.", "Start with: agpt run quickstart")
    return store.runs(([e for e in experiments if e.command == "run"] or experiments)[-1].id)


def preset_baseline(find: Callable[[str], Experiment | None], runs: Sequence[Run]) -> str | None:
    """The first baseline that the runs' experiments name, of those that have a run here."""
    experiments = map(find, dict.fromkeys(run.experiment for run in runs))
    named = (experiment.preset["baseline"] for experiment in experiments if experiment)
    return next((arm for arm in named if any(run.arm == arm for run in runs)), None)


def compare(runs: Sequence[Run], baseline: str | None = None) -> Comparison:
    """`baseline` is an arm, a run or experiment's id, or KEY=VALUE. Unset, the first arm."""
    if baseline and not any(_is_named(run, baseline) for run in runs):
        raise InputError(
            f"The baseline {baseline} is not among these runs.",
            suggest(baseline, {r.arm for r in runs}),
        )
    by_identity: dict[str, dict[int | None, list[Run]]] = {}
    for run in runs:
        by_identity.setdefault(json.dumps(identity(run), sort_keys=True), {}).setdefault(
            run.seed, []
        ).append(run)
    rankings: dict[tuple[Any, Any], Ranking] = {}
    unfinished, chosen = [], set()
    for by_seed in by_identity.values():
        done = []
        for repeats in by_seed.values():
            finished = [run for run in repeats if run.state == "done"]
            done += finished[:1]
            unfinished += [] if finished else repeats
        if done:
            group = Group(done, identity(done[0]))
            scale = done[0].metrics.get("protocol"), done[0].metrics.get("scored_sha256")
            rankings.setdefault(scale, Ranking([])).groups.append(group)
            if baseline and any(
                _is_named(run, baseline) for repeats in by_seed.values() for run in repeats
            ):
                chosen.add(id(group))
    comparison = Comparison(list(rankings.values()), sorted(unfinished, key=lambda run: run.number))
    _describe(comparison.groups)
    awaited = any(baseline and _is_named(run, baseline) for run in unfinished)
    for ranking in (ranking for ranking in comparison.rankings if ranking.protocol):
        candidates = [group for group in ranking.groups if id(group) in chosen]
        if candidates or not awaited:
            _face_baseline(ranking, candidates, (baseline or "").partition("=")[0])
    tested = [group for group in comparison.groups if group.p_value is not None]
    noisy = [group for group in tested if group.interval]
    for group, adjusted in zip(noisy, holm([group.p_value or 0 for group in noisy]), strict=True):
        group.p_value = adjusted
    for group in tested:
        direction = "better" if (group.delta_percent or 0) < 0 else "worse"
        group.verdict = direction if (group.p_value or 0) < LEVEL else "no detectable difference"
    return comparison


def _is_named(run: Run, name: str) -> bool:
    key, equals, text = name.partition("=")
    has_setting = bool(equals) and stored_settings(run.config).get(key, ...) == parse_value(
        key, text
    )
    return has_setting or name in (run.arm, run.id, run.experiment)


def _differing(settings: Sequence[Settings]) -> list[str]:
    """A key that only some have is implied by another, unless those that have it disagree."""
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if len({repr(one[key]) for one in settings if key in one}) > 1]


def _describe(groups: Sequence[Group]) -> None:
    differing = _differing([group.identity for group in groups])
    within_arm = {
        arm: _differing([group.identity for group in groups if group.arm == arm])
        for arm in {group.arm for group in groups}
    }
    for group in groups:
        run = group.runs[0]
        shown = {**group.identity, **stored_settings(run.config), "plugins": run.config["plugins"]}
        group.settings = {key: shown[key] for key in differing if key in group.identity}
        telling = [
            key for key in dict.fromkeys([*run.point, *within_arm[group.arm]]) if key in shown
        ]
        group.label = " ".join([group.arm, *(short_setting(key, shown[key]) for key in telling)])
    labels = [group.label for group in groups]
    for group in groups:
        if labels.count(group.label) > 1:  # as when a file was edited between two runs
            group.label += f" ({group.runs[0].experiment})"


def short_setting(key: str, value: Any) -> str:
    text = format_value(value) or "none"
    if (path := PurePath(text)).is_absolute():  # a run's checkpoint goes by the run's id
        text = path.parent.name if path.name == CHECKPOINT_FILE else path.name
    return f"{key.rpartition('.')[2]}={text}"


def _face_baseline(ranking: Ranking, candidates: list[Group], varied: str) -> None:
    """`varied` is the key that the baseline was chosen by, which need not match."""
    groups, metric = ranking.groups, ranking.metric
    candidates = candidates or [group for group in groups if group.arm == groups[0].arm]
    if len(candidates) == len(groups):  # one arm, swept: its first point is the baseline
        candidates = candidates[:1]
    for group in groups:
        if any(group is candidate for candidate in candidates):
            group.is_baseline, group.verdict = True, "baseline"
            continue
        group.against = _counterpart(group, candidates, metric, varied)
        if group.against is None:
            continue
        ours, theirs = group.values(metric), group.against.values(metric)
        percent = 100 / (fmean(theirs) or 1)
        group.delta_percent = (fmean(ours) - fmean(theirs)) * percent
        if any(len(side.runs) < 2 and not side.is_exact for side in (group, group.against)):
            group.verdict = "too few seeds"
            continue
        low, high, group.p_value = welch(ours, theirs)
        if not (group.is_exact and group.against.is_exact):
            group.interval = low * percent, high * percent


def _counterpart(group: Group, candidates: list[Group], metric: str, varied: str) -> Group | None:
    """The baseline at the group's own sweep point. Of several that fit alike, the strongest."""

    def conflicts(candidate: Group) -> list[str]:
        return _differing([group.identity, candidate.identity])

    def fits(candidate: Group) -> bool:
        swept = group.runs[0].point.keys() & candidate.runs[0].point.keys() - {varied}
        lone = len(candidates) == 1 and candidate.arm == group.arm
        return lone or not swept & set(conflicts(candidate))

    fitting = [c for c in candidates if fits(c)]
    return min(fitting, key=lambda c: (len(conflicts(c)), c.mean(metric)), default=None)
