"""The runs that the monitor's charts show, gathered into arms."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from agpt_core.runs.store.records import Run
from agpt_tui.charts.curve_cache import runs_on_show
from agpt_tui.charts.palette import GroupKey, Look, group_key, looks
from agpt_tui.text import Label, label_of_run


@dataclass(frozen=True, eq=False)
class Arm:
    """The seeds of one arm, at one point of a sweep."""

    runs: list[Run]
    label: Label
    look: Look
    is_chosen: bool

    @property
    def first(self) -> Run:
        return self.runs[0]


@dataclass(frozen=True)
class Scene:
    everything: Sequence[Run]
    """An experiment's runs, then those that are pinned."""
    matching: Sequence[Run]
    """Those that the filter lets through."""
    chosen: Run | None
    baseline: str | None
    """An arm's name. Unset, the first one."""
    dark: bool

    @cached_property
    def runs(self) -> list[Run]:
        return runs_on_show(self.matching, self.chosen)

    @cached_property
    def arms(self) -> list[Arm]:
        by_key: dict[GroupKey, list[Run]] = {}
        for run in self.runs:
            by_key.setdefault(group_key(run), []).append(run)
        known_looks = looks(self.everything, self.dark)
        chosen_key = self.chosen and group_key(self.chosen)
        return [
            Arm(runs, self._label(runs[0]), known_looks[key], key == chosen_key)
            for key, runs in by_key.items()
        ]

    def _label(self, run: Run) -> Label:
        label = label_of_run(run)
        if run.experiment == self.everything[0].experiment:
            return label
        return label._replace(arm=f"{run.experiment} {run.arm}")

    def baseline_of(self, arm: Arm) -> list[Run]:
        """The baseline's runs at the same point of the sweep. In a lone arm, its first point."""
        first = self.everything[0]
        own = [run for run in self.everything if run.experiment == first.experiment]
        named = [run for run in own if run.arm == (self.baseline or first.arm)]
        point = arm.first.point
        if len(named) < len(own):
            named = [
                run
                for run in named
                if all(point.get(key, value) == value for key, value in run.point.items())
            ]
        return [run for run in named if group_key(run) == group_key(named[0]) and run.attempt]
