"""Listings of the presets and of the keys that they may set. They run no plugin."""

from dataclasses import dataclass

from agpt_core.base.errors import InputError
from agpt_core.base.tables import Cell, Table
from agpt_core.experiment.keys import SECTIONS, format_value, schema
from agpt_core.experiment.plan import Plan, make_plan
from agpt_core.experiment.presets import Preset, load_preset, preset_files
from agpt_core.text.sources import is_at_hand, short_name


@dataclass(frozen=True)
class Listing:
    name: str
    preset: Preset | None
    plan: Plan | None
    problem: str = ""


def list_preset(name: str) -> Listing:
    preset = None
    try:
        preset = load_preset(name)
        return Listing(name, preset, make_plan(preset, run_plugins=False))
    except InputError as error:
        return Listing(name, preset, None, str(error))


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


def distinctions(plan: Plan) -> dict[str, str]:
    """For each arm, a few words on what sets it apart."""
    arms = {name: arm.settings for name, arm in plan.preset.arms.items()}
    words = {}
    for name, settings in arms.items():
        telling = [
            f"{key.rpartition('.')[2]} {format_value(value)}"
            for key, value in settings.items()
            if key not in ("synth.method", "model.kind")
            and any(other.get(key, value) != value for other in arms.values())
        ]
        method, kind = settings.get("synth.method"), settings.get("model.kind")
        text = [f"{'real' if method == 'none' else method} text"] if method else []
        words[name] = ", ".join(
            [*([kind] if kind not in (None, "transformer") else text), *telling]
        )
    return words
