"""The research loop: try today's version of a preset, and confirm the best of them.

Only `confirm_best` scores the held-out text. Each step is in the store before the next begins, so
a command that is killed and run again takes up the same runs and reaches the same decision.
"""

import hashlib
import itertools
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from agpt_core.base import PACKAGE_DIR
from agpt_core.base.errors import AgptError, InputError, RunError
from agpt_core.base.limits import DEFAULT_TRY_SEEDS, MAX_TRY_SEEDS
from agpt_core.base.locks import is_held, process_lock
from agpt_core.experiment.config import RunConfig, schema
from agpt_core.experiment.kept_code import pinned
from agpt_core.experiment.outcome import Outcome
from agpt_core.experiment.pipeline import fingerprint_of, restore_config, store_config
from agpt_core.experiment.plan import (
    Overrides,
    Plan,
    PlannedRun,
    make_plan,
    without_recipe_defaults,
)
from agpt_core.experiment.plugins import reuse_plugins, use_plugins
from agpt_core.experiment.preflight import CheckedRun, check_runs
from agpt_core.experiment.presets import Preset, find_preset, load_preset
from agpt_core.experiment.search import TRIAL_SETTINGS, check_tuning_metric
from agpt_core.experiment.settings import merge
from agpt_core.runs import control
from agpt_core.runs.comparison.history import (
    BEST_ARM,
    CONFIRMING_SEEDS,
    FIRST_ARM,
    FIRST_SEEDS,
    Confirmation,
    Decision,
    History,
    Try,
    decide,
    failure_of,
    preset_of,
    series_of,
)
from agpt_core.runs.comparison.labels import identity, identity_key
from agpt_core.runs.launching import checked_runs, workspace_of
from agpt_core.runs.notes import appended, checked_remark
from agpt_core.runs.queue.processes import check_queue, queueing
from agpt_core.runs.reports.history import changes_between, confirmation_finding
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import located_config
from agpt_core.runs.store.lookup import select_experiment
from agpt_core.runs.store.records import Experiment, NewExperiment, NewRun, Run

_FIRST_CONFIRMING_SEED = 1001


@dataclass(frozen=True)
class Progress:
    """How a front end follows the work. By default, nothing is shown."""

    say: Callable[[str], None] = lambda _: None
    check: Callable[[Store, list[RunConfig]], list[CheckedRun]] = lambda store, configs: check_runs(
        configs, workspace_of(store)
    )
    wait: Callable[[Store, Sequence[Run]], list[Run]] = control.wait


def history_key(preset: str) -> str:
    """A history belongs to a file. A built-in preset goes by name, as its file moves with agpt."""
    path = find_preset(preset).resolve()
    is_built_in = path.parent in (PACKAGE_DIR / "presets", PACKAGE_DIR.parent / "presets")
    return path.stem if is_built_in else str(path)


def read_history(store: Store, name: str) -> History:
    """The history of a preset, or the one that an experiment belongs to.

    Args:
        store: Where the tries were recorded.
        name: A preset's name or path, or the id of one of its versions.

    Raises:
        InputError: It has never been tried.

    Example:
        print(read_history(Store(), "gru.toml").best())
    """
    experiments = store.experiments()
    try:
        key: str | None = history_key(name)
    except InputError as no_preset:
        try:
            key = preset_of(select_experiment(store, name))
        except InputError:
            key = str(Path(name).resolve())  # the file may be gone
            if key not in map(preset_of, experiments):
                raise no_preset from None
    history = History(key or name, experiments if key else [], store.runs())
    if not history.tries:
        others = {preset_of(one): one.id for one in experiments if preset_of(one)}
        alike = [id_ for other, id_ in others.items() if Path(str(other)).stem == Path(name).stem]
        hint = f"A file of that name elsewhere has been: agpt history {alike[-1]}" if alike else ""
        raise InputError(f"{name} has not been tried.", hint or "Begin with `agpt try PRESET`.")
    return history


@contextmanager
def _turn(store: Store, key: str, progress: Progress) -> Iterator[None]:
    """Serialize changes to a history, so that each try is compared with the current best."""
    name = f"loop-{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}"
    if is_held(store.home, name):
        progress.say("Waiting for another try of this preset to end.")
    with process_lock(store.home, name):
        check_queue(store)  # so that the runs of a try that was killed are known to need resuming
        yield


def try_version(
    store: Store,
    preset: str,
    overrides: Overrides | None = None,
    *,
    note: str = "",
    metric: str | None = None,
    max_seeds: int = DEFAULT_TRY_SEEDS,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Try:
    """Run today's version of a preset on the validation slice, against its best so far.

    It waits for the decision. A version that crashes or diverges is discarded, and raises nothing.

    Args:
        store: Where the history is kept.
        preset: A preset's name or path.
        overrides: Settings, which are part of the version, and the arm if there are several.
        note: What the change is meant to do.
        metric: The score to decide by. By default that of the last try, or else the loss.
        max_seeds: Seeds are added up to this count, while no difference shows.
        jobs: The most runs of this version at once.
        progress: Callbacks that show the work.

    Example:
        tried = try_version(Store(), "gru.toml", Overrides({"train.lr": 0.01}), note="higher lr")
        print(tried.decision, tried.reason)
    """
    if not FIRST_SEEDS <= max_seeds <= MAX_TRY_SEEDS:
        raise InputError(f"A try takes from {FIRST_SEEDS} to {MAX_TRY_SEEDS} seeds.")
    progress = progress or Progress()
    key, note = history_key(preset), checked_remark(note)
    plan, import_error = _plan_version(load_preset(preset), overrides or Overrides(), progress)
    config = plan.runs[0].config
    if import_error:
        stored = store_config(replace(config, plugins=tuple(plan.preset.plugins)))
        arm = plan.runs[0].arm
        runs = [
            NewRun(
                arm=arm, config=stored, point={}, published=None, memory_estimate=0, launcher=None
            )
        ]
    else:
        checked = progress.check(store, [run.config for run in plan.runs])
        config = checked[0].config
        runs = checked_runs(store, plan.runs, checked, is_local=True)
    new = NewExperiment(
        command="try",
        preset=without_recipe_defaults(plan.preset).model_dump(mode="json"),
        jobs=jobs,
        loop={"preset": key, "tries": []},
    )
    with _turn(store, key, progress):
        history = History(key, store.experiments(), [])
        metric = _metric_for(history, metric, None if import_error else plan.preset.plugins)
        with queueing(store):
            version = _find_version(store, history, runs[0])
            if not version:
                version = store.add_experiment(new, runs)
                _record(store, history, Try(experiment=version))
            if import_error:
                failed = Outcome("failed", import_error)
                store.end(store.runs(version)[0].id, failed, if_state=["queued", "failed"])
            _add_note(store, version, note)
        history = History(key, store.experiments(), [])
        seeds = _Seeds(store, version, None if import_error else config)
        tried = _test(seeds, history, metric, max_seeds, progress)
        return _record(store, history, tried)


def _plan_version(preset: Preset, overrides: Overrides, progress: Progress) -> tuple[Plan, str]:
    """The first seeds' runs, and the error of a plugin that does not import."""
    preset = preset.model_copy(update={"plugins": list(map(pinned, preset.plugins))})
    error = ""
    try:
        use_plugins(preset.plugins)
    except AgptError as failure:
        error = str(failure)
    for key in overrides.settings.keys() & TRIAL_SETTINGS.keys():
        raise InputError(f"A try scores the validation slice, so {key} cannot be set.")
    seeds = tuple(range(1, FIRST_SEEDS + 1))
    asked = replace(overrides, settings=overrides.settings | TRIAL_SETTINGS, seeds=seeds)
    plan = make_plan(preset, asked, run_plugins=not error)
    if len(arms := dict.fromkeys(run.arm for run in plan.runs)) > 1:
        hint = f"Name one with --arm: {', '.join(arms)}."
        raise InputError(f"A try runs one version, and {preset.name} has {len(arms)} arms.", hint)
    for key in (key for run in plan.runs for key in run.point):
        hint = f"Give it one value, as in --set {key}={plan.runs[0].point[key]}, or use agpt tune."
        raise InputError(f"A try runs one version, and {preset.name} sweeps {key}.", hint)
    if plan.runs[0].config.until != "eval":
        raise InputError("A try needs a score, and this preset stops before it.", "Unset until.")
    if merge(preset.settings, preset.arms[plan.runs[0].arm].settings).get("eval.corpus"):
        progress.say("Note: try and confirm score the corpus itself, and not eval.corpus.")
    for note in plan.notes:
        if not error and note != "No run uses eval.corpus.":
            progress.say(f"Note: {note}")
    return plan, error


def _metric_for(history: History, asked: str | None, plugins: Sequence[str] | None) -> str | None:
    try:
        check_tuning_metric(asked or history.metric, plugins)
    except InputError as error:
        if asked:
            raise
        hint = "The last try was decided by it. Restore its evaluator, or give --metric ppl."
        raise InputError(error.message, hint) from None
    return asked or history.metric


def _find_version(store: Store, history: History, run: NewRun) -> str | None:
    """The experiment with the same settings, data and plugins."""
    defaults = {name: key.default for name, key in schema().items()}
    wanted = identity_key(identity(run), defaults)
    for experiment in dict.fromkeys(tried.experiment for tried in history.tries):
        if identity_key(identity(store.runs(experiment)[0]), defaults) == wanted:
            return experiment
    return None


def _experiment(store: Store, name: str) -> Experiment:
    if not (experiment := store.experiment(name)):
        raise RunError(f"{name} was removed meanwhile.", "Run the command again.")
    return experiment


def _add_note(store: Store, version: str, note: str) -> None:
    remark = _experiment(store, version).remark
    if note and f"\n{note}\n" not in f"\n{remark}\n":
        store.update_experiment(version, {"remark": checked_remark(appended(remark, note))})


def _record(store: Store, history: History, tried: Try) -> Try:
    """A version that meets the same best again has one try, with the later outcome."""

    def is_same(old: Try) -> bool:
        is_alike = old.series == tried.series or not (old.series and tried.series)
        return old.experiment == tried.experiment and old.against == tried.against and is_alike

    for old in history.tries:
        met = tried.against_runs if old.against_runs else []  # 0.3.0 did not record them
        repeated = replace(tried, number=old.number, against_runs=met)
        if old == repeated and old.series in (history.series, ""):
            return old
    others = [
        old
        for old in history.tries
        if old.experiment != tried.experiment
        or (old.decision and (old.became_best or not is_same(old)))
    ]
    tried = replace(tried, number=max((old.number for old in others), default=0) + 1)
    own = [one.to_json() for one in (*others, tried) if one.experiment == tried.experiment]
    store.update_experiment(tried.experiment, {"loop": {"preset": history.preset, "tries": own}})
    return tried


class _Seeds:
    """The runs of one version under today's agpt, which are queued as they are needed.

    Without a `config`, it cannot run any more, and has only the seeds that it last ran.
    """

    def __init__(self, store: Store, experiment: str, config: RunConfig | None) -> None:
        self.store = store
        self.experiment = experiment
        self.config = config
        self.code = fingerprint_of(config) if config else None
        self.started: set[str] = set()

    def _all(self) -> list[Run]:
        _experiment(self.store, self.experiment)
        return [run for run in self.store.runs(self.experiment) if not run.point]

    def first(self, count: int) -> list[Run]:
        runs = self._all()
        code = self.code or next((run.code for run in reversed(runs) if run.state == "done"), "")
        found = {1 if r.seed is None else r.seed: r for r in runs if r.code in (code, "")}
        return [found[seed] for seed in range(1, count + 1) if seed in found]

    def queue(self, count: int) -> list[Run]:
        """Start whichever of the first seeds are not done, and return those.

        A failure may have had an outside cause, such as a full disk, so each try repeats it once.
        """
        if not (config := self.config):
            return []
        present = self.first(count)
        ended = [run for run in present if run.state != "done" and not run.is_active]
        if unfinished := [run for run in ended if run.id not in self.started]:
            control.resume(self.store, unfinished)
        template = self.store.runs(self.experiment)[0]
        seeds = range(1, 2 if template.seed is None else count + 1)
        if missing := sorted(set(seeds) - {run.seed or 1 for run in present}):
            reuse_plugins(config.plugins)
            planned = [PlannedRun(template.arm, replace(config, seed=s), {}, None) for s in missing]
            runs = checked_runs(self.store, planned, is_local=True)
            with queueing(self.store):
                self.store.add_runs(self.experiment, runs)
                preset = _experiment(self.store, self.experiment).preset
                all_seeds = sorted({*preset["seeds"], *missing})
                self.store.update_experiment(
                    self.experiment, {"preset": preset | {"seeds": all_seeds}}
                )
        present = self.first(count)
        self.started.update(run.id for run in present)
        return [run for run in present if run.is_active]


def _finish(store: Store, runs: Sequence[Run], progress: Progress) -> None:
    """Wait for the runs. Only a failure is the version's own doing."""
    ended = progress.wait(store, runs) if runs else []
    hint = "Run the command again to continue."
    if len(ended) < len(runs):
        raise RunError("A run was removed meanwhile.", hint)
    for run in ended:
        if run.state not in ("done", "failed"):
            raise RunError(f"{run.id} was {run.state}. {run.error or ''}".strip(), hint)


def _test(
    own: _Seeds, history: History, metric: str | None, max_seeds: int, progress: Progress
) -> Try:
    store = own.store

    def ended(seeds: _Seeds, count: int, awaited: Sequence[Run]) -> list[Run]:
        runs = seeds.first(count)
        mine = {run.id for run in awaited if run.experiment == seeds.experiment}
        if not runs or not mine <= {run.id for run in runs}:
            raise RunError("agpt's own code changed during the try.", "Run the command again.")
        return runs

    def against(best: Try | None, tried: Try) -> Try:
        if not best:
            return replace(tried, metric=metric)
        changes = changes_between(*(store.runs(one.experiment)[0] for one in (best, tried)))
        return replace(tried, against=best.experiment, changes=changes, metric=metric)

    active = own.queue(FIRST_SEEDS)
    if active:
        progress.say(f"Trying {own.experiment} on the validation slice.")
    _finish(store, active, progress)
    runs = ended(own, FIRST_SEEDS, active)
    if failed := failure_of(own.experiment, runs):
        return against(history.best(), failed)
    series = series_of(runs[0], metric)
    best = history.best(series)
    if not best:
        reason = "It is the best so far."
        if history.series:
            reason = (
                "No earlier best has this score on this text, so there was no version to compare "
                "with."
            )
        first = Try(experiment=own.experiment, decision=Decision.FIRST, reason=reason)
        first = replace(first, runs=[run.id for run in runs], series=series)
        return replace(against(history.best(), first), against=None)
    if best.experiment == own.experiment:
        progress.say(f"Nothing differs from {best.experiment}, which is the best so far.")
        return best
    rival = _Seeds(store, best.experiment, None)
    with suppress(AgptError):  # its plugin may need a package that is gone
        config = restore_config(located_config(store.runs(best.experiment)[0]))
        rival = _Seeds(store, best.experiment, config)

    def runs_at(count: int) -> tuple[list[Run], list[Run]]:
        nonlocal rival
        active = own.queue(count)
        try:
            active += rival.queue(count)
        except InputError as error:
            progress.say(f"Note: {best.experiment} can have no more seeds. {error.message}")
            rival = _Seeds(store, best.experiment, None)
        if active and count > FIRST_SEEDS:
            progress.say(
                f"No significant difference yet. Going to {count} seeds, of at most {max_seeds}."
            )
        elif active:
            progress.say(
                f"Running {best.experiment} again, as it has no runs from this version of agpt."
            )
        _finish(store, active, progress)
        done = [run for run in ended(rival, count, active) if run.state == "done"]
        if not done:
            hint = f"See why with `agpt show`. To drop that version: agpt rm {best.experiment}"
            raise RunError(f"The best version, {best.experiment}, fails to run.", hint)
        return ended(own, count, active), done

    return against(best, replace(decide(runs_at, max_seeds, metric), series=series))


def confirm_best(
    store: Store,
    preset: str,
    *,
    seeds: Sequence[int] = (),
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Confirmation:
    """Run the best version and the first on the held-out text, and wait for them.

    Args:
        store: Where the history is kept.
        preset: A preset's name or path, or the id of one of its versions.
        seeds: By default, five that no try or confirmation has had.
        jobs: The most runs of each version at once.
        progress: Callbacks that show the work.

    Example:
        best = confirm_best(Store(), "gru.toml").tested()
        print(best and (best.verdict, best.delta, best.interval))
    """
    progress = progress or Progress()
    with _turn(store, read_history(store, preset).preset, progress):
        history = read_history(store, preset)
        if not (kept := history.kept()):
            raise InputError(f"No version of {history.name} has a score.", "Try one that runs.")
        versions = list(dict.fromkeys([kept[0].experiment, kept[-1].experiment]))
        last = next(reversed(history.confirmations()), None)
        states = {run.state for run in last.runs} if last and last.versions == versions else set()
        if last and states - {"done", "failed"} and not seeds:
            experiments = last.experiments
            runs = control.resume(store, last.runs)
        else:
            fresh = _fresh_seeds(history, seeds)
            for earlier in history.confirmations():
                progress.say(
                    f"Note: this is not the first confirmation. {confirmation_finding(earlier)}"
                )
            experiments = _launch_confirmation(store, history, versions, fresh, jobs, progress)
            runs = [run for one in experiments for run in store.runs(one.id)]
        pairs = zip(experiments, versions, strict=True)
        named = " and ".join(f"{version} as {one.id}" for one, version in pairs)
        progress.say(f"Running {named}, on the held-out text.")
        _finish(store, runs, progress)
        return Confirmation(experiments, [r for one in experiments for r in store.runs(one.id)])


def _fresh_seeds(history: History, asked: Sequence[int]) -> list[int]:
    used = {run.seed for run in history.runs_of(history.experiments.values())}
    for seed in used.intersection(asked):
        hint = "Leave --seeds out, or give others."
        raise InputError(f"The seed {seed} is not new: {history.name} has used it.", hint)
    unused = (seed for seed in itertools.count(_FIRST_CONFIRMING_SEED) if seed not in used)
    return list(dict.fromkeys(asked)) or list(itertools.islice(unused, CONFIRMING_SEEDS))


def _launch_confirmation(
    store: Store,
    history: History,
    versions: Sequence[str],
    seeds: list[int],
    jobs: int | None,
    progress: Progress,
) -> list[Experiment]:
    """An experiment holds one version of each plugin, so each side has its own."""
    presets = [history.experiments[version].preset for version in versions]
    arms = [next(iter(preset["arms"].values())) for preset in presets]
    asked = [arm["settings"] for arm in arms]
    sets_slice_aside = any(one["corpus.validation"] or one.get("train.patience") for one in asked)
    changes = {"eval.protocol": "heldout", "corpus.validation": sets_slice_aside}
    pair = secrets.token_hex(8)
    launches = []
    for name, version, preset, arm in zip((FIRST_ARM, BEST_ARM), versions, presets, arms):  # noqa: B905
        stored = located_config(store.runs(version)[0])
        config = restore_config(replace(stored, settings=stored.settings | changes))
        own_seeds = seeds[:1] if stored.seed is None else seeds
        planned = [PlannedRun(name, replace(config, seed=seed), {}, None) for seed in own_seeds]
        checked = progress.check(store, [run.config for run in planned])
        own_arms = {name: arm | {"settings": arm["settings"] | changes}}
        baseline = name if name == FIRST_ARM else None
        loop = {"preset": history.preset, "confirms": version, "pair": pair}
        experiment = NewExperiment(
            command="confirm",
            preset=preset | {"arms": own_arms, "seeds": seeds, "baseline": baseline},
            jobs=jobs,
            remark=f"{version} on the held-out text",
            loop=loop | {"metric": history.metric},
        )
        launches.append((experiment, checked_runs(store, planned, checked, is_local=True)))
    with queueing(store):
        added = [store.add_experiment(*launch) for launch in launches]
    return [_experiment(store, name) for name in added]
