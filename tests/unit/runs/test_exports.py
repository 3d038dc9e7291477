import csv
import io
import json
import shutil
import subprocess
import tomllib
import typing
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.axes import Axes

from agpt_core.base.errors import InputError
from agpt_core.runs.comparison import compare
from agpt_core.runs.comparison.axes import default_axes, find_axis, pareto_front
from agpt_core.runs.reports.export import SUBJECTS, ExportOptions, export_runs
from agpt_core.runs.reports.selection import Selection
from agpt_tui.cli import exchange
from tests.support.made_up import add_experiment

NAMES = ["=SUM(A1:A9)", '@x, "y"', "a|b *c* <script> [d](e) `f` $g$", "-三\n国\x1b[2J"]


@pytest.fixture
def awkward(store):
    arms = {name: {"train.steps": steps} for steps, name in enumerate(NAMES, 1)}
    return add_experiment(
        store, arms, lambda arm, _, seed: 9 - NAMES.index(arm) + seed / 10, steps=20
    )


def test_names_stay_text_in_a_spreadsheet(store, awkward):
    for what in ("comparison", "curves"):
        table = list(
            csv.DictReader(
                io.StringIO(export_runs(Selection(store, awkward), None, what=what, format_="csv"))
            )
        )
        assert list(dict.fromkeys(row["arm"] for row in table)) == [
            "'" + NAMES[0],
            "'" + NAMES[1],
            NAMES[2],
            "'-三↵国␛[2J",
        ]
    second = list(
        csv.DictReader(io.StringIO(export_runs(Selection(store, awkward), None, format_="csv")))
    )[1]
    assert float(second["interval.low"]) < float(second["delta_percent"]) < 0
    assert [
        group["arm"]
        for group in json.loads(export_runs(Selection(store, awkward), None, format_="json"))
    ] == NAMES


def test_names_stay_text_in_markdown(store, awkward):
    page = ElementTree.fromstring(
        "<p>"
        + MarkdownIt().enable("table").render(export_runs(Selection(store, awkward), None))
        + "</p>"
    )
    assert [row[0].text for row in page.find("table/tbody")] == [*NAMES[:3], "-三↵国␛[2J"]


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("what", ["comparison", "curves", "sweep", "memory"])
def test_pictures(store, awkward, tmp_path, what):
    for name in ("a.png", "a.svg", "a.pdf"):
        export_runs(Selection(store, awkward), tmp_path / name, what=what)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    assert NAMES[2] in "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    with pytest.raises(InputError, match="--force"):
        export_runs(Selection(store, awkward), tmp_path / "a.png", what=what)


def test_the_command_offers_every_subject_and_format():
    assert set(typing.get_args(exchange._What)) == set(SUBJECTS)
    formats = {name for subject in SUBJECTS.values() for name in subject.formats}
    assert set(typing.get_args(exchange._Format)) == formats


LATEX_NAMES = ["[a]_b^c", r"\input{x} 50% & #1", "*$x$ -- <y> ~|"]


@pytest.fixture
def latex_table(store):
    arms = {name: {"train.steps": steps} for steps, name in enumerate(LATEX_NAMES, 1)}
    runs = add_experiment(store, arms, lambda arm, _, seed: 9 - LATEX_NAMES.index(arm) + seed / 10)
    return export_runs(Selection(store, runs), None, format_="tex")


def test_latex_gives_the_mean_and_its_deviation(latex_table):
    row = r"\textbackslash{}input\{x\} 50\% \& \#1 & 3 & 8.200 $\pm$ 0.100 & $-$10.9 &"
    assert row in latex_table


@pytest.mark.skipif(
    not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="no LaTeX"
)
def test_names_stay_text_in_latex(latex_table, tmp_path):
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "a.tex").write_text(f"{preamble}\n{latex_table}\\end{{document}}", "utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], check=True, stdin=subprocess.DEVNULL)
    printed = subprocess.check_output(["pdftotext", "-layout", "a.pdf", "-"], encoding="utf-8")
    assert LATEX_NAMES[1] in printed
    assert "-- <y>" in printed


@pytest.fixture
def drawn(monkeypatch):
    """The x and y of every line that a picture draws."""
    lines = []
    plot = Axes.plot

    def recording(axes, x, y, *more, **style):
        lines.append((np.asarray(x), np.asarray(y)))
        return plot(axes, x, y, *more, **style)

    monkeypatch.setattr(Axes, "plot", recording)
    return lines


def test_a_short_curve_is_not_smoothed_into_lagging(store, tmp_path, drawn):
    runs = add_experiment(store, {"real": {}}, lambda *_: 7, seeds=(1,), steps=40)
    options = ExportOptions(y="train")
    export_runs(Selection(store, runs), tmp_path / "a.png", what="curves", options=options)
    ((steps, losses),) = drawn
    assert losses == pytest.approx(np.log(7) + 20 / (steps + 10), rel=1e-6)


def test_curves_of_the_validation_slice_are_not_called_held_out(store, tmp_path):
    settings = {"eval.protocol": "validation"}
    runs = add_experiment(store, {"real": {}}, lambda *_: 7, settings=settings, steps=20)
    table = export_runs(Selection(store, runs), None, what="curves", format_="csv")
    export_runs(Selection(store, runs), tmp_path / "a.svg", what="curves")
    for text in (table, (tmp_path / "a.svg").read_text("utf-8")):
        assert "validation" in text
        assert "held" not in text


@pytest.fixture
def sizes(store):
    """Width 48 is both larger and worse than 32."""
    perplexities = {16: 9, 32: 7, 48: 8, 256: 6}
    runs = add_experiment(
        store,
        {"real": {}},
        lambda _, point, seed: perplexities[point["model.d_model"]],
        seeds=(1,),
        sweep={"model.d_model": list(perplexities)},
    )
    for run in runs:
        store.update(
            run.id, {"metrics": run.metrics.updated(flops=run.point["model.d_model"] ** 2)}
        )
    return store.runs()


def test_the_pareto_front_is_what_nothing_beats_on_both_axes(sizes):
    (ranking,) = compare(sizes).rankings

    def best(x, y):
        found = pareto_front(ranking.groups, find_axis(ranking, x), find_axis(ranking, y))
        return [group.settings["model.d_model"] for group in found]

    assert [axis.name for axis in default_axes(ranking)] == ["model.d_model", "ppl"]
    assert best("flops", "ppl") == [16, 32, 256]
    assert best("model.d_model", "nll") == [256]
    with pytest.raises(InputError, match="Did you mean flops"):
        find_axis(ranking, "flop")


def test_any_metric_is_an_axis_of_the_exported_sweep(store, sizes, tmp_path, drawn):
    options = ExportOptions(x="flops", y="ppl", log="xy")
    export_runs(Selection(store, sizes), tmp_path / "a.pdf", what="sweep", options=options)
    assert [(x.tolist(), y.tolist()) for x, y in drawn] == [
        ([256, 1024, 2304, 65_536], [9, 7, 8, 6]),
        ([256], [9]),
        ([1024], [7]),
        ([65_536], [6]),
    ]


def test_the_default_install_has_matplotlib():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))
    assert any(name.startswith("matplotlib") for name in project["project"]["dependencies"])
