import re
import subprocess
import sys

import pytest

from agpt_core.experiment.plan import make_plan
from agpt_core.experiment.presets import parse_preset
from tests.support import ROOT


def blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "printed"),
    [
        (0, r"^muon [\d.]+ baseline\nadamw "),
        (1, r"^\d\.\d+\n."),
        (2, r"real [\d.]+ None baseline\nwrap "),
    ],
)
def test_the_python_examples_run(example, printed):
    code = blocks("docs/python.md", "python")[example]
    assert re.search(
        printed, subprocess.check_output([sys.executable, "-c", code], encoding="utf-8"), re.DOTALL
    )


def test_the_example_preset_gives_the_runs_that_its_page_says(tmp_path):
    plan = make_plan(parse_preset(blocks("docs/presets.md", "toml")[0], "example", tmp_path))
    assert [run.arm for run in plan.runs] == ["real", "skip", "skip"] * 3


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
