"""Listings of the presets and of the keys that they may set. They run no plugin."""

from dataclasses import dataclass
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.tables import Cell, Table
from agpt_core.experiment.keys import SECTIONS, format_value, schema
from agpt_core.experiment.plan import Plan, make_plan
from agpt_core.experiment.presets import Preset, find_preset, load_preset, preset_files, preset_text
from agpt_core.text.sources import is_at_hand, short_name


@dataclass(frozen=True)
class Listing:
    name: str
    preset: Preset | None
    plan: Plan | None
    text: str
    problem: str = ""


def list_preset(name: str) -> Listing:
    preset, text = None, ""
    try:
        text = preset_text(find_preset(name))
        preset = load_preset(name)
        return Listing(name, preset, make_plan(preset, run_plugins=False), text)
    except InputError as error:
        return Listing(name, preset, None, text, str(error))


def corpus_status(plan: Plan) -> str:
    sources = dict.fromkeys(run.config.corpus.source for run in plan.runs)
    return ", ".join(
        short_name(source) + ("" if is_at_hand(source) else " (not at hand)") for source in sources
    )


def preset_table() -> Table:
    rows: list[list[Cell]] = []
    for listing in map(list_preset, preset_files()):
        if listing.plan:
            plan, about = listing.plan, listing.plan.preset.description or listing.plan.preset.title
            rows.append([listing.name, len(plan.runs), corpus_status(plan), about])
        else:
            rows.append([listing.name, None, None, listing.problem])
    note = "Run one with `agpt run NAME`. Copy one with `agpt presets NAME > mine.toml`."
    return Table(
        title="Presets", columns=["name", "runs", "corpus", "question"], rows=rows, note=note
    )


def key_tables() -> list[Table]:
    tables = []
    for section in SECTIONS:
        rows: list[list[Cell]] = []
        for key in (key for key in schema().values() if key.name.startswith(f"{section}.")):
            choices = (
                f" One of: {', '.join(key.choices)}."
                if key.choices and bool not in key.types
                else ""
            )
            users = f" For {', '.join(key.users)}." if 0 < len(key.users) < 4 else ""
            about = f"{key.field.description or ''}{choices}{users}"
            rows.append([key.name.partition(".")[2], format_value(key.default), about])
        tables.append(
            Table(title=f"[{section}]", columns=["key", "default", "meaning"], rows=rows, note="")
        )
    return tables


def distinctions(preset: Preset) -> dict[str, str]:
    """For each arm, the keys that it sets, in a few words."""
    spelled = {("synth.method", "none"): "the real text", ("model.kind", "ngram"): "n-grams"}

    def words(key: str, value: Any) -> str:
        name = "" if key in ("synth.method", "model.kind") else f"{key.rpartition('.')[2]} "
        return spelled.get((key, str(value))) or name + format_value(value)

    return {
        name: ", ".join(words(*item) for item in arm.settings.items())
        for name, arm in preset.arms.items()
    }
