"""Each screen, as text."""

import pytest

from agpt_tui.app import AgptApp
from tests.support.pilot import answer, at_rest, see, settle

SCREENS = {
    "presets": ([], "agpt run quickstart"),
    "form": (["e"], "✓ 13 runs"),
    "monitor": (["2"], "▲ wrap"),
    "compare": (["3"], "+33"),
    "trie": (["4"], "density"),
    "generate": (["5"], "Press g"),
    "help": (["2", "question_mark"], "Stop, keeping"),
}


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    """What would differ from one machine to the next."""
    monkeypatch.setattr("agpt_core.experiment.catalogue._flops_a_second", lambda: 6e10)
    monkeypatch.setattr("agpt_core.experiment.catalogue.cpu_has_bfloat16", lambda: False)


@pytest.mark.parametrize("size", [(80, 24), (160, 45)], ids=["80x24", "160x45"])
@pytest.mark.parametrize("name", SCREENS)
async def test_snapshot(store, study, corpus, snapshot, name, size):
    app, (keys, last_to_come) = AgptApp(store), SCREENS[name]
    async with app.run_test(size=size) as pilot:
        await see(app, "agpt run quickstart")
        await pilot.press(*keys)
        if name == "form":  # python-docs differs from one Python to the next
            await see(app, "Design")
            await pilot.press("enter")
            await answer(pilot, corpus.name)
            await see(app, "20,000 characters")
        if name == "trie":
            await see(app, "[o] corpus")
            await pilot.press("o")
            await answer(pilot, corpus.name)
            await settle(app, lambda: len(app.screen.replies) == 3)
        await see(app, last_to_come)
        assert await at_rest(pilot) == snapshot
