"""The detached process of one search. It queues each run when its turn has come."""

import contextlib
import sqlite3
import sys
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from filelock import BaseFileLock, Timeout

from agpt_core.base.errors import AgptError, RunError
from agpt_core.base.locks import keep_held, process_lock
from agpt_core.experiment.metrics import named_score
from agpt_core.experiment.search import Search, SearchPlan
from agpt_core.experiment.settings import Settings
from agpt_core.runs.comparison.trials import ranked, trial_metric, trials_of
from agpt_core.runs.launching import check_inputs, checked_runs, requeue
from agpt_core.runs.queue.processes import check_queue, searches_of, this_launcher
from agpt_core.runs.search.proposals import Proposer
from agpt_core.runs.store import Store
from agpt_core.runs.store.inputs import experiment_copies
from agpt_core.runs.store.records import Experiment, ExperimentChanges, NewRun, Run

_TICK_SECONDS = 0.05
_MAX_RESTARTS = 5
_INTERRUPTED = ("stopped", "interrupted")


class Driver:
    def __init__(self, store: Store, experiment: Experiment) -> None:
        self.store = store
        self.experiment = experiment.id
        self.is_local = not experiment.scheduler
        search = Search.model_validate(experiment.search)
        copies = experiment_copies(store.home, experiment, self._runs())
        self.plan = SearchPlan(experiment.pinned_preset(self._runs()), search, copies=copies)
        self.proposers = [Proposer(store, p, is_local=self.is_local) for p in self.plan.by_arm()]
        self.restarts: Counter[str] = Counter()
        self.retried: set[str] = set()

    def serve(self, lock: BaseFileLock) -> None:
        was_active = None
        while not self.store.is_lost and keep_held(lock) and self._is_running():
            with contextlib.suppress(sqlite3.OperationalError):  # a full disk may clear
                check_queue(self.store)
                active = {*self.store.ids("queued"), *self.store.ids("running")}
                if active != was_active or not active:
                    self._advance()
                was_active = active
            time.sleep(_TICK_SECONDS)

    def _is_running(self) -> bool:
        return _is_ours(self.store, self.experiment)

    def _advance(self) -> None:
        self._restart_interrupted()
        while self._queue_next():
            check_queue(self.store)

    def _restart_interrupted(self) -> None:
        """`agpt stop` stops the search too, so any other interruption was an accident."""
        interrupted = [run for run in self._runs() if run.state in _INTERRUPTED]
        for run in interrupted:
            self.restarts[run.id] += 1
            if self.restarts[run.id] > _MAX_RESTARTS:
                raise RunError(f"{run.id} keeps being interrupted.", run.error or "")
            with self.store.writing():
                if self._is_running():
                    requeue(self.store, [run])

    def _retry_bad_input(self, trials: Sequence[Run]) -> bool:
        """Requeue each trial that failed on an input, once. True if there was one.

        A file that was changed for a while must not decide the winner. If it is still changed, the
        search fails, and can be resumed.
        """
        failed = [run for run in trials if run.state == "failed" and run.bad_input]
        check_inputs(self.store, failed[-1:])
        untried = [run for run in failed if run.id not in self.retried]
        if untried:
            with self.store.writing():
                if self._is_running():
                    requeue(self.store, untried)
            self.retried.update(run.id for run in untried)
        return bool(untried)

    @property
    def _has_winners(self) -> bool:
        return self.plan.search.winner is not None or bool(self.plan.search.winners)

    def _runs(self) -> list[Run]:
        return self.store.runs(self.experiment)

    def _queue_next(self) -> bool:
        """False if nothing is due yet, or the search has ended."""
        runs = self._runs()
        trials = [run for run in runs if run.trial]
        confirming = [run for run in runs if not run.trial]
        for proposer in self.proposers:
            self._check_metric(trials_of(proposer.plan.arm, trials))
        is_choosing = not confirming and not self._has_winners
        if is_choosing and self._retry_bad_input(trials):
            return self._is_running()
        for proposer in self.proposers if is_choosing else ():
            own = trials_of(proposer.plan.arm, trials)
            is_due = len(own) < self.plan.search.trials and _have_ended(proposer.known(own))
            if is_due and (trial := proposer.next_trial(own)):
                return self._queue([trial])
        if not _have_ended(runs):
            return False
        if confirming:
            self._finish(confirming)
            return False
        return self._confirm(trials)

    def _check_metric(self, trials: Sequence[Run]) -> None:
        """Only a finished trial shows which scores the evaluators give."""
        scored = [run.metrics for run in trials if run.state == "done"]
        if not (name := self.plan.search.metric) or not scored:
            return
        named_score(name, scored)
        found = (metrics.score_metrics().get(name) for metrics in scored)
        if len({metric and metric.data for metric in found}) > 1:
            hint = "Search only keys that leave its data as it is."
            raise RunError(f"The trials' {name} is not measured on the same data.", hint)

    def _queue(self, runs: Sequence[NewRun]) -> bool:
        with self.store.writing():
            return self._is_running() and bool(self.store.add_runs(self.experiment, runs))

    def _confirm(self, trials: Sequence[Run]) -> bool:
        search = self.plan.search
        if not self._has_winners:
            best = {arm: _best_point(own, arm, trials) for arm, own in search.by_arm().items()}
            one = {"winner": best.get(None), "tried": len(trials)}
            search = search.model_copy(update={"winners": best} if search.keys_by_arm else one)
        planned = replace(self.plan, search=search).confirmation()
        runs = checked_runs(self.store, planned, is_local=self.is_local)
        with self.store.writing():
            if is_queued := self._queue(runs):
                changes = ExperimentChanges(search=search.model_dump(mode="json"))
                self.store.update_experiment(self.experiment, changes)
        return is_queued

    def _finish(self, confirming: Sequence[Run]) -> None:
        unfinished = [run for run in confirming if run.state != "done"]
        if unfinished:
            first = unfinished[0]
            raise RunError(f"The confirmation's run {first.id} {first.state}.", first.error or "")
        _end(self.store, self.experiment, ExperimentChanges(search_state="done"))


def _best_point(search: Search, arm: str | None, trials: Sequence[Run]) -> Settings:
    own = trials_of(arm, trials)
    finished = ranked(own, trial_metric(search, own))
    if not finished:
        cause = next((run.error for run in reversed(own) if run.error), "")
        raise RunError(f"No trial{f' of {arm}' if arm else ''} got as far as a score.", cause)
    return finished[0].point


def _is_ours(store: Store, experiment: str) -> bool:
    """False once it has ended or stopped, even if another launcher has since resumed it."""
    return experiment in searches_of(store, this_launcher())


def _have_ended(runs: Sequence[Run]) -> bool:
    return not any(run.is_active or run.state in _INTERRUPTED for run in runs)


def _end(store: Store, experiment: str, changes: ExperimentChanges) -> None:
    with store.writing():
        if _is_ours(store, experiment):  # or else someone stopped it meanwhile
            store.update_experiment(experiment, changes)


def _drive(store: Store, experiment: Experiment, lock: BaseFileLock) -> None:
    try:
        Driver(store, experiment).serve(lock)
        return
    except AgptError as error:
        cause = str(error)
    except Exception as error:  # noqa: BLE001 (or it would be started again for ever)
        traceback.print_exc()
        cause = f"{type(error).__name__}: {error}"
    _end(store, experiment.id, ExperimentChanges(search_state="failed", search_error=cause))


def main(name: str) -> None:
    store = Store()
    lock = process_lock(store.home, f"search-{name}")
    # Whoever resumed it while we were leaving saw the lock held, and started no other.
    while not store.is_lost and _is_ours(store, name):
        try:
            with lock.acquire(timeout=0.5):
                if experiment := store.experiment(name):
                    _drive(store, experiment, lock)
        except Timeout:
            return


if __name__ == "__main__":
    main(sys.argv[1])
