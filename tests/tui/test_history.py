import pytest

from agpt_core.runs.comparison.history import Decision, Try
from agpt_tui.app import AgptApp
from agpt_tui.screens.history import HistoryDialog
from tests.support.made_up import add_experiment
from tests.support.pilot import AWKWARD, SHOWN, fill, see, settle, write_preset


async def test_a_row_opens_a_run_of_its_own_try(store):
    earlier, later = add_experiment(store, {"a": {}}, lambda *_: 7, seeds=[1, 2])
    tries = [
        Try(experiment=run.experiment, number=number, decision=Decision.FIRST, runs=[run.id])
        for number, run in enumerate((earlier, later), 1)
    ]
    loop = {"preset": "study", "tries": [tried.to_json() for tried in tries]}
    store.update_experiment(later.experiment, {"loop": loop})
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await settle(app, lambda: app.snapshot.runs)
        await app.push_screen(dialog := HistoryDialog("study"))
        await settle(app, lambda: dialog.tried == tries[1])
        await pilot.press("enter")
        await settle(app, lambda: app.screen is not dialog)
        await see(app, later.id)
        await pilot.pause()


@pytest.mark.slow
async def test_try_a_preset_twice_and_read_its_history(store, corpus, tmp_path):
    write_preset(tmp_path, corpus)
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await see(app, "agpt run quickstart")
        await pilot.press("y")
        await see(app, "Tries of quickstart.toml", "keep: better beyond the noise", "[t] try")
        for lr, decision in ((1e-4, "first ★"), (0.02, "keep ★")):
            await pilot.press("t")
            await fill(pilot, "note", AWKWARD)
            await fill(pilot, "set", f"train.lr={lr}")
            await pilot.press("enter")
            await see(app, decision)
        app.clear_notifications()
        await see(app, "train.lr 0.0001→0.02", SHOWN, "No run has scored the held-out text.")
        await pilot.press("v")
        await see(app, "best so far")
        await pilot.press("v", "e")
        await see(app, "quickstart-history.png")
        app.screen.query_one("Input").value = "tries.md"
        await pilot.press("enter")
        await settle(app, (tmp_path / "tries.md").exists)
        await pilot.press("enter")
        await see(app, "Since quickstart-1", "train.lr 0.0001 → 0.02", "keep. ")
        await pilot.press("escape")
        await see(app, "keep ★")
        await pilot.press("d")
        await see(app, "train.lr: 0.0001 → 0.02")
        await pilot.press("escape", "c")
        await see(app, "Confirm the best?")
        await pilot.press("y")
        await see(app, "On held-out text, quickstart-2 against", "by 1 confirmation.")
        await pilot.press("p")
        await see(app, "another file")
        await pilot.press("enter")
        await see(app, "keep ★", "by 1 confirmation.")
        assert len(app.screen_stack) == 2
