"""The Generate screen."""

from textual.events import Key

from agpt_tui.app import AgptApp
from tests.support.pilot import see, settle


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
