"""The names and notes that people give to runs and experiments, and finding runs by them."""

from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_NAME_CHARACTERS, MAX_NOTE_CHARACTERS
from agpt_core.experiment.settings import format_value
from agpt_core.runs.store import Store
from agpt_core.runs.store.records import Experiment, ExperimentChanges, Run, RunChanges
from agpt_core.text.files import composed
from agpt_core.text.sources import short_name


def checked_name(name: str) -> str:
    name = composed(name).strip()
    if len(name) > MAX_NAME_CHARACTERS or "\n" in name:
        raise InputError(
            f"A name is one line of at most {MAX_NAME_CHARACTERS} characters.",
            "Put the rest in a note: agpt note ID TEXT.",
        )
    return name


def checked_remark(remark: str) -> str:
    if len(remark) > MAX_NOTE_CHARACTERS:
        raise InputError(f"A note has at most {MAX_NOTE_CHARACTERS:,} characters.", "Shorten it.")
    return composed(remark).strip()


def appended(remark: str, more: str) -> str:
    return f"{remark}\n{more}".strip()


def annotate(
    store: Store, target: Run | Experiment, *, name: str | None = None, remark: str | None = None
) -> None:
    """Replace the name, the note or both. An empty one removes it."""
    name = target.name if name is None else checked_name(name)
    remark = target.remark if remark is None else checked_remark(remark)
    if isinstance(target, Run):
        store.update(target.id, RunChanges(name=name, remark=remark))
    else:
        store.update_experiment(target.id, ExperimentChanges(name=name, remark=remark))


class RunFilter:
    """Matches runs that contain every word, ignoring case, as in `shakespeare wrap lr=0.01`."""

    def __init__(self, text: str) -> None:
        self.words = composed(text).casefold().split()

    def matches(self, run: Run) -> bool:
        if not self.words:
            return True
        names = [run.id, run.name, run.experiment_name, run.arm, short_name(run.config.corpus)]
        searchable = "\n".join([*names, run.state, run.remark, run.experiment_remark])
        searchable = composed(searchable).casefold()
        return all(word in searchable or _has_setting(run, word) for word in self.words)


def _has_setting(run: Run, word: str) -> bool:
    """Whether `word` is `key=value` for one of the run's settings. The section is optional."""
    wanted_key, equals, wanted = word.partition("=")
    if not equals:
        return False
    settings = run.config.settings | {"seed": run.seed}
    return any(
        wanted_key in (key, key.partition(".")[2]) and _is_written_as(value, wanted)
        for key, value in settings.items()
    )


def _is_written_as(value: Any, text: str) -> bool:
    if (format_value(value) or "none").casefold() == text:
        return True
    try:
        return float(text) == value
    except ValueError:
        return False
