"""Text fields and dropdowns, as every screen has them."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.text import Text
from textual import events
from textual.widgets import Input, Select

from agpt_core.runs.store.records import Run
from agpt_tui.feed import Snapshot
from agpt_tui.text import one_line

# Persian, the Indic scripts and emoji need these, but Python does not count them as printable.
_JOINERS = ("\u200c", "\u200d")


class Field(Input):
    def __init__(self, value: str = "", **options: Any) -> None:
        super().__init__(value, compact=True, **options)

    def on_key(self, event: events.Key) -> None:
        if event.character in _JOINERS:
            self.replace(event.character, *self.selection)
            event.stop()


class Choice(Select[str]):
    def __init__(self, options: Iterable[tuple[Text | str, str]] = (), **others: Any) -> None:
        super().__init__(options, compact=True, **others)

    @property
    def picked(self) -> str | None:
        return self.value if isinstance(self.value, str) else None

    def offer(self, options: dict[str, Text], picked: str | None) -> None:
        """Replace the options, without posting `Select.Changed`."""
        with self.prevent(Select.Changed):
            self.set_options((words, value) for value, words in options.items())
            self.value = picked if picked in options else Select.NULL


_MAX_RUNS = 300


def runs_with_models(snapshot: Snapshot, experiment: str | None) -> list[Run]:
    """Those of `experiment` first, then the others from the newest on. Trials come last."""
    names = list(reversed(snapshot.by_experiment))
    names.sort(key=lambda name: name != experiment)
    runs = []
    for name in names:
        runs += sorted(snapshot.by_experiment[name], key=lambda run: bool(run.trial))
    return [run for run in runs if run.state == "done" and run.metrics.ppl is not None]


class ModelPicker(Choice):
    def __init__(self, prompt: str, id: str | None = None) -> None:
        super().__init__(prompt=prompt, id=id)
        self.listed: dict[str, Text] = {}

    def show(self, runs: Sequence[Run], picked: str | None) -> None:
        offered = [*runs[:_MAX_RUNS], *(run for run in runs[_MAX_RUNS:] if run.id == picked)]
        listed = {run.id: _described(run) for run in offered}
        if listed != self.listed or picked != self.picked:
            self.listed = listed
            self.offer(listed, picked)


def _described(run: Run) -> Text:
    from agpt_core.runs.comparison.labels import run_label  # too slow for the first frame

    return one_line(
        f"{run.name or run_label(run, seed=not run.trial)} · {run.metrics.ppl:.2f} · {run.id}"
    )
