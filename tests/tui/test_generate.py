"""The Generate screen."""

from textual.events import Key

from agpt_core.runs import control
from agpt_tui.app import AgptApp
from tests.support import queue
from tests.support.pilot import fill, see, settle


async def test_a_typed_prompt_keeps_its_joiners(store):
    typed = "می\u200cروم 👩\u200d🔬"
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await pilot.press("5")
        await see(app, "prompt")
        await pilot.press("p")
        for character in typed:
            app.post_message(Key(character, character))
        await settle(app, lambda: app.screen.query_one("#prompt").value == typed, timeout=10)


async def test_a_finished_text_shows_its_prompt_under_the_name_of_its_sweeps_point(store, corpus):
    settings = {"corpus.source": str(corpus), "model.kind": "ngram"}
    sweep = {"model.order": [1, 2], "corpus.tokenizer": ["byte"]}
    control.wait(store, queue(store, settings, sweep=sweep))
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("5")
        await see(app, ".1 · 1 byte · ppl")
        await fill(pilot, "tokens", "2000")
        await fill(pilot, "prompt", "the the the")
        await pilot.press("enter")
        await see(app, "copied from training", "│the the the")
