"""The Lens screen, and how it lays a text out."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.style import Style

from agpt_core.lens.findings import TokenizedText
from agpt_core.runs import control
from agpt_tui.app import AgptApp
from agpt_tui.charts.shading import Scale, character_bands, display_character, line_starts, shaded
from tests.support import prose, queue
from tests.support.pilot import AWKWARD, SHOWN, fill, screen_text, see, settle


async def test_a_row_opens_the_lens_and_generate_marks_copies(store, corpus, tmp_path):
    arms = {"low": {"settings": {"model.order": 2}}, "high": {"settings": {"model.order": 30}}}
    settings = {"corpus.source": str(corpus), "corpus.tokenizer": "byte", "model.kind": "ngram"}
    low, high = control.wait(store, queue(store, settings, arms=arms))
    (tmp_path / "other.txt").write_text(f"三国\t{AWKWARD}\n{prose(9000, 1)}", encoding="utf-8")
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("3")
        await see(app, "verdict")
        await pilot.press("end", "l")
        await see(app, f"{high.metrics.ppl:.4f} against {low.metrics.ppl:.4f}", "after a match of")
        await pilot.press("g")
        await see(app, "▌", "high gains", "1 of ")
        assert app.screen.text.position == app.screen.extremes.gains[0].peak
        await pilot.press("v")
        await see(app, "inside a word", "match 3 to 4")
        await pilot.press("v", "s")
        await see(app, f"{low.metrics.ppl:.4f} against {high.metrics.ppl:.4f}")

        await fill(pilot, "source", "other.txt")
        await pilot.press("enter")
        await see(app, f"三国→{SHOWN}↵", "Token 1 of 9,034: \\xe4")
        await pilot.press("right", "right", "right")
        await see(app, "Token 4 of 9,034: \\xe5")
        await pilot.press("down")
        await see(app, "Token 37 of")  # two cells in, as before
        await pilot.press("end")
        await see(app, "Token 9,034 of", prose(9000, 1)[-10:].replace("\n", "↵").split("↵")[-1])
        await fill(pilot, "source", "absent.txt")
        await pilot.press("enter")
        await see(app, "There is no corpus")

        await pilot.press("5")
        await fill(pilot, "temperature", "0")
        await pilot.press("enter")
        pane = app.screen.panes[1]
        await settle(app, lambda: pane.copies)
        await see(app, "copied from training", "from character")
        copy = pane.copies[pane.selected]
        text = corpus.read_text(encoding="utf-8")
        assert text.startswith(pane.text[copy.start : copy.stop], copy.source.place)
        assert f"character {copy.source.place:,}" in screen_text(app)


@given(st.text("ab 三\n\t\x1b\0\u0301", min_size=1, max_size=200), st.integers(13, 40))
def test_lines_fit_and_cover_the_text(text, width):
    lines = [text[start:stop] for start, stop in pairwise(line_starts(text, width))]
    assert "".join(lines) == text
    for line in lines:
        assert line
        assert "\n" not in line[:-1]
        assert cell_len("".join(map(display_character, line))) <= width


@pytest.mark.parametrize("is_gap", [False, True])
@pytest.mark.parametrize("in_colour", [False, True])
def test_a_character_is_shaded_by_all_its_tokens_with_or_without_colour(is_gap, in_colour):
    text = TokenizedText("", "a三bc", np.array([0, 1, 2, 2, 2, 3]), [])
    values = np.array([0.1, 0.4, 0.4, 0.4, -4 if is_gap else 6, np.nan], np.float32)
    scale = Scale(is_gap, dark=True, in_colour=in_colour)
    bands = character_bands(text, values, scale)
    assert bands[1] == scale.bands(np.array([1.2]))[0]
    styles = [Style.parse(scale.styles[band] or "none") for band in bands]
    assert len(set(styles)) == 4
    assert any(style.bgcolor for style in styles) == in_colour
    assert shaded(text.text, bands, scale).plain == text.text
