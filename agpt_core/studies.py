"""Running a preset from a notebook or a script, and its results as flat records."""

import html
import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from agpt_core.base.errors import AgptWarning, InputError, RunError
from agpt_core.base.printable import counted, format_cell, printable
from agpt_core.base.tables import Table
from agpt_core.experiment.kept_code import has_changed
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.preflight import check_runs, corpora_to_fetch
from agpt_core.experiment.presets import Preset, preset_from_table
from agpt_core.experiment.settings import flatten, format_value, plugin_label
from agpt_core.runs import control
from agpt_core.runs.launching import workspace_of
from agpt_core.runs.queue.processes import open_store
from agpt_core.runs.reports.export import curve_records, flat_group
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.reports.text_formats import markdown
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import select_experiment
from agpt_core.runs.store.records import Run

PresetLike = str | os.PathLike[str] | Mapping[str, Any]


class Study:
    """One experiment. Its records are read from the store at each call, so they are current.

    In Jupyter it shows as the tables of `agpt compare`, and `print` gives them as Markdown.

    Args:
        experiment: An experiment's id or name, or a preset's name for its latest.

    Example:
        study = Study("quickstart-1")
        pandas.DataFrame(study.table()).set_index("label").ppl_mean
    """

    def __init__(self, experiment: str, store: Store | None = None) -> None:
        self._store = store or open_store()
        self.id = select_experiment(self._store, experiment).id

    def table(self, baseline: str | None = None, metric: str | None = None) -> list[dict[str, Any]]:
        """A record for each row of the comparison, with the columns of its CSV export.

        Args:
            baseline: An arm, a run's id or KEY=VALUE. By default, the preset's.
            metric: The score to rank and test by. By default, the loss.
        """
        comparison = Selection(self._store, self._runs(), baseline, metric=metric).comparison()
        return [_with_lists_joined(flat_group(group)) for group in comparison.to_json()]

    def runs(self) -> list[dict[str, Any]]:
        """A record for each run: its id, arm, seed and state, its settings and its metrics."""
        return list(map(_flat_run, self._runs()))

    def curves(self) -> list[dict[str, Any]]:
        """A record for each point: `run`, `arm`, `seed`, `curve`, `step`, `seconds` and `value`."""
        return curve_records(self._store, self._runs())

    def wait(self, *, progress: bool = True) -> Self:
        """Block until the runs have ended. An interrupt stops them, and each saves a checkpoint.

        Raises:
            RunError: No run finished. If only some failed, there is a warning for each.
        """
        with self._stopping_on_interrupt(), _ProgressBar(self.id, progress) as bar:
            runs = control.wait(self._store, self._runs(), bar.show)
        failed = [run for run in runs if run.state != "done" and not run.trial]
        messages = [f"{run.id} {run.state}. {run.error or ''}".rstrip() for run in failed]
        if failed and len(failed) == len(runs):
            raise RunError(messages[0], f"Its log is in {failed[0].folder}.")
        for message in messages:
            warnings.warn(printable(message), stacklevel=2)
        return self

    def resume(self, *, progress: bool = True) -> Self:
        """Continue the runs that were stopped, interrupted or failed, and wait for them."""
        with self._stopping_on_interrupt():
            control.resume(self._store, self._runs())
        return self.wait(progress=progress)

    @contextmanager
    def _stopping_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            control.stop(self._store, self._runs())
            advice = f"To continue: agpt_core.open_study({self.id!r}).resume()"
            print(f"Stopping. {advice}", file=sys.stderr)
            control.wait(self._store, self._runs())
            raise

    def _runs(self) -> list[Run]:
        return self._store.runs(self.id)

    def _report(self) -> tuple[list[Table], list[str]]:
        report = Selection(self._store, self._runs()).report()
        return [*report.scores, *report.details, *report.trials], report.notes

    def __repr__(self) -> str:
        return f"Study({self.id!r})"

    def __str__(self) -> str:
        return markdown(*self._report())

    def _repr_html_(self) -> str:
        tables, notes = self._report()
        parts = [_tag("h4", self.id), *map(_html_table, tables), *(_tag("p", n) for n in notes)]
        # These classes keep MathJax from reading a name with dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def run_study(
    preset: PresetLike,
    settings: Mapping[str, Any],
    *,
    sweep: Mapping[str, Any],
    arms: Sequence[str],
    seeds: Sequence[int],
    wait: bool,
    progress: bool,
    **launch_options: Any,
) -> Study:
    """See `agpt_core.run`."""
    store = open_store()
    # The preset's own checks cover the overrides' form and paths too.
    changes = preset_from_table(
        _plain({**settings, "sweep": sweep, "seeds": list(seeds) or [0]}), "overrides", Path.cwd()
    )
    overrides = Overrides(
        changes.settings,
        changes.sweep,
        (arms,) if isinstance(arms, str) else tuple(arms),
        tuple(changes.seeds) if len(seeds) else (),
    )
    plan = make_plan(_read_preset(store, preset), overrides)
    for plugin in filter(has_changed, plan.preset.plugins):
        message = f"Running the plugin {plugin_label(plugin)}. Its files have changed since."
        warnings.warn(printable(message), AgptWarning, stacklevel=3)
    configs = [run.config for run in plan.runs]
    for corpus in corpora_to_fetch(configs):
        corpus.fetch()
    checked = check_runs(configs, workspace_of(store))
    if progress:
        said = [line for run in checked for line in (*run.readings, *run.notes)]
        for line in dict.fromkeys([*plan.notes, *said]):
            print(printable(line), file=sys.stderr)
    (first, *_) = control.launch(store, plan, checked=checked, **launch_options)
    study = Study(first.experiment, store)
    return study.wait(progress=progress) if wait else study


def _read_preset(store: Store, preset: PresetLike) -> Preset:
    if isinstance(preset, Mapping):
        return preset_from_table(_plain(preset), "study", Path.cwd())
    return control.preset_or_experiment(store, os.fspath(preset))


def _plain(table: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with only what TOML could hold, so that paths, ranges and numpy's values serve."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping | range):
            return dict(value) if isinstance(value, Mapping) else list(value)
        raise InputError(f"A preset cannot hold {value!r:.80}.", "Give numbers, strings and lists.")

    return json.loads(json.dumps(table, default=convert))


def _flat_run(run: Run) -> dict[str, Any]:
    record = run.to_json()
    heading = ("id", "name", "arm", "seed", "trial", "state", "error")
    metrics = {k: v for k, v in run.metrics.items() if not isinstance(v, list | dict)}
    seconds = flatten({"seconds": run.seconds})
    settings = _with_lists_joined(run.config.settings)
    return {key: record[key] for key in heading} | settings | metrics | seconds


def _with_lists_joined(record: Mapping[str, Any]) -> dict[str, Any]:
    """pandas cannot group or sort by a column of lists."""
    return {k: format_value(v) if isinstance(v, list | tuple) else v for k, v in record.items()}


class _ProgressBar(tqdm):
    def __init__(self, experiment: str, is_shown: bool) -> None:
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        super().__init__(
            desc=experiment,
            total=1,
            miniters=0,
            mininterval=0.5,
            bar_format=layout,
            disable=not is_shown,
        )

    def show(self, runs: Sequence[Run]) -> None:
        ended = sum(not run.is_active for run in runs)
        training = sum(run.progress for run in runs if run.is_active and run.stage == "train")
        self.set_postfix_str(f"{ended} of {counted(len(runs), 'run')} ended", refresh=False)
        self.update((ended + training) / max(1, len(runs)) - self.n)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(printable(text, one_line=True))}</{name}>"


def _html_table(table: Table) -> str:
    rows = ["".join(_tag("th", column) for column in table["columns"])]
    rows += ["".join(_tag("td", format_cell(cell)) for cell in row) for row in table["rows"]]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f"<table>{_tag('caption', table['title'])}{body}</table>{_tag('p', table['note'])}"
