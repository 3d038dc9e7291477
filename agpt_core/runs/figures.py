"""Pictures of curves, comparisons and timings. They need the `plot` extra."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agpt_core.base.errors import InputError
from agpt_core.base.files import atomic_path
from agpt_core.base.printable import printable
from agpt_core.runs.comparison import Comparison
from agpt_core.runs.curves import Curves, smooth, thin
from agpt_core.runs.records import Run
from agpt_core.runs.reports import run_label, score_table
from agpt_core.runs.store import Store


@contextmanager
def _figure(path: Path, format_: str, height: float = 4.5) -> Iterator[Any]:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError(
            "Pictures need matplotlib.", 'In agpt\'s folder: pip install ".[plot]"'
        ) from None
    style = {
        "text.parse_math": False,
        "svg.fonttype": "none",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure((8, height), dpi=150, layout="constrained")
        yield figure
        with atomic_path(path) as partial:
            figure.savefig(partial, format=format_)


def draw_curves(store: Store, runs: Sequence[Run], path: Path, format_: str) -> None:
    with _figure(path, format_) as figure:
        axes = figure.subplots()
        lines: dict[str, Any] = {}
        for run in runs:
            curves, label = (
                Curves(store, run.id).read(),
                printable(run_label(run, seed=False), one_line=True),
            )
            if "train" not in curves:
                continue
            colour, train = (
                lines[label].get_color() if label in lines else f"C{len(lines)}",
                curves["train"],
            )
            points = thin(train["step"], smooth(train["value"], 0.97), 1000)
            lines[label] = axes.plot(*points, color=colour, linewidth=1)[0]
            if "heldout" in curves:
                axes.plot(
                    curves["heldout"]["step"],
                    curves["heldout"]["value"],
                    "o",
                    color=colour,
                    markersize=3,
                )
        if not lines:
            raise InputError("None of these runs has a loss curve.", "Name runs that trained.")
        axes.set(
            xlabel="step",
            ylabel="loss (nats)",
            title="Training loss, smoothed (lines), and held-out loss (dots)",
        )
        axes.legend(list(lines.values()), list(lines), frameon=False)


def draw_comparison(comparison: Comparison, path: Path, format_: str) -> None:
    rankings = [ranking for ranking in comparison.rankings if ranking.protocol]
    if not rankings:
        raise InputError("None of these runs has a score.", "Name runs that have finished.")
    heights = [1.4 + 0.32 * len(ranking.groups) for ranking in rankings]
    with _figure(path, format_, sum(heights)) as figure:
        panels = figure.subplots(len(rankings), squeeze=False, height_ratios=heights)[:, 0]
        for axes, ranking in zip(panels, rankings, strict=True):
            for row, group in enumerate(ranking.groups):
                if group.interval:
                    axes.plot(group.interval, (row, row), color="C0", marker="|")
                if group.is_baseline or group.delta_percent is not None:
                    axes.plot(
                        group.delta_percent or 0,
                        row,
                        "o",
                        color="black" if group.is_baseline else "C0",
                    )
                if group.published_delta is not None:
                    axes.plot(group.published_delta, row, "D", color="C1", fillstyle="none")
            labels = [
                printable(f"{g.label} ({g.verdict or 'no baseline'})", one_line=True)
                for g in ranking.groups
            ]
            axes.set_yticks(range(len(labels)), labels)
            axes.axvline(0, color="grey", linewidth=0.8)
            marked = "; ◇ published" * any(
                group.published_delta is not None for group in ranking.groups
            )
            axes.set(
                title=printable(score_table(ranking)["title"], one_line=True),
                xlabel=f"% change in {ranking.metric} (95% interval, seed noise only{marked})",
                ylim=(len(labels) - 0.5, -0.5),
            )


def draw_timings(
    lengths: Sequence[int], seconds: dict[str, list[float]], path: Path, format_: str
) -> None:
    with _figure(path, format_) as figure:
        axes = figure.subplots()
        for (mode, times), marker in zip(seconds.items(), "os^D", strict=False):
            axes.loglog(lengths, [1e6 * time for time in times], marker=marker, label=mode)
        axes.set_xticks(lengths, map(str, lengths))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        axes.set(xlabel="context length", ylabel="forward time (µs)", title="Attention modes")
        axes.legend(frameon=False)
