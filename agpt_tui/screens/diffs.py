"""What differs between two runs, in a dialog: code, settings, data and versions."""

from functools import partial

from rich.text import Text

from agpt_core.runs.reports.diff import diff
from agpt_core.runs.store.records import Run
from agpt_tui.dialogs import TextView
from agpt_tui.shell import Shell
from agpt_tui.text import literal, patch_text


def show_diff(app: Shell, title: str, old: Run, new: Run) -> None:
    task = partial(_diff_text, old, new)
    app.attempt(
        "No diff", task, lambda text: app.push_screen(TextView(title, text).add_class("-diff"))
    )


def _diff_text(old: Run, new: Run) -> Text:
    """Without a verdict, which one seed of each cannot give."""
    found = diff([old], [new])
    lines = []
    for file in found.code:
        lines += [patch_text(file.patch), Text()]
    for table in found.tables():
        if rows := [row for row in table["rows"] if row[0] not in ("seed", "arms")]:
            lines.append(Text(table["title"], "bold"))
            lines += [literal(f"  {key}: {a} → {b}") for key, a, b in rows]
    lines += [literal(note, "yellow") for note in found.notes if "plugins" in note]
    return Text("\n").join(lines) or Text("They have the same code, settings and data.")
