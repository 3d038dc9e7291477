"""Whole flows against real workers, and what all screens share."""

import pytest
from textual.events import Key

from agpt_tui.app import AgptApp
from tests.support.made_up import add_experiment
from tests.support.pilot import (
    AWKWARD,
    SHOWN,
    at_rest,
    fill,
    screen_text,
    see,
    settle,
    write_preset,
)


@pytest.mark.slow
async def test_launch_watch_compare_export_and_generate(store, corpus, tmp_path):
    write_preset(tmp_path, corpus)
    app = AgptApp(store)
    async with app.run_test(size=(160, 45)) as pilot:
        await see(app, "agpt run quickstart")
        await pilot.click("#launch")
        await see(app, "quickstart-1", "4/4", "■ wrap", "peak", "Held-out perplexity")
        await pilot.press("g")
        await see(app, "Gradient norm", "■ wrap")
        await pilot.press("g")
        await see(app, "Learning rate", "■ wrap")
        await pilot.press("v", "m", "left", "left")
        await see(app, "[m] seeds", "Held-out loss · step 29")
        await pilot.press("x", "plus", "y", "X", "W")
        await see(app, "log tokens", "zoom 2×", "[y] log", "smooth 0.999")
        await pilot.press("escape", "down", "l")
        await see(app, "Log of quickstart-1.1", "done")
        await pilot.press("escape", "3")
        await see(app, "baseline", "95% interval", "ppl: perplexity")
        await pilot.press("e")
        await fill(pilot, "file", "out.csv")
        await pilot.press("enter")
        await settle(app, (tmp_path / "out.csv").exists)
        await pilot.press("5", "p", *"the", "enter")
        await settle(app, lambda: all(len(pane.text) == 603 for pane in app.screen.panes))
        first, second = (pane.text for pane in app.screen.panes)
        assert first[:3] == second[:3] == "the"
        assert first != second
        await fill(pilot, "prompt", "€")
        await pilot.press("enter")
        await see(app, "'€'")


async def test_awkward_names_and_errors_show_literally(store):
    runs = add_experiment(store, {AWKWARD: {}, "b": {"train.steps": 5}}, lambda *_: 7, steps=20)
    store.update(runs[0].id, {"sample": AWKWARD})
    app = AgptApp(store)
    async with app.run_test(size=(200, 50), notifications=True) as pilot:
        await pilot.press("2")
        await settle(app, lambda: screen_text(app).count(SHOWN) >= 5)
        for key in "35":
            await pilot.press(key)
            await see(app, SHOWN)
        store.update(runs[1].id, {"state": "failed", "error": f"¡{AWKWARD}"})
        await see(app, f"¡{SHOWN}")
        await pilot.press("2", "c")
        await see(app, "Design", SHOWN)
        assert "\x1b" not in screen_text(app)


async def test_keys_typed_behind_a_quit_do_nothing(store):
    app = AgptApp(store)
    async with app.run_test():
        await see(app, "agpt run quickstart")
        for key in "qble":
            app.post_message(Key(key, key))
        await settle(app, lambda: not app.is_running)
    assert app.return_code == 0
    assert not store.runs()


@pytest.mark.slow
async def test_the_attention_benchmark_opens_from_any_screen(store):
    async with AgptApp(store).run_test(size=(140, 50)) as pilot:
        await see(pilot.app, "quickstart")
        await pilot.press("b")
        await see(pilot.app, "exponent", "◆ geometric")


@pytest.mark.slow
async def test_the_palette_themes_and_resizing(store, study):
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.click("#tab-compare")
        await see(app, "verdict")
        await pilot.press("ctrl+p", *"light and dark")
        await see(app, "key: t")
        await pilot.press("enter")
        await settle(app, lambda: not app.current_theme.dark)
        for key in "12356":
            await pilot.press(key)
            for size in ((20, 6), (200, 50), (80, 24)):
                await pilot.resize_terminal(*size)
        await pilot.press("2")
        await see(app, "■ wrap depth=4")
        assert "could not be drawn" not in await at_rest(pilot)
    async with AgptApp(store).run_test() as pilot:
        assert not pilot.app.current_theme.dark
