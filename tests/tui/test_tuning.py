"""From a file to a tuned and confirmed model, and handing it on, by the keyboard."""

import json

from agpt_core.experiment.plan import Overrides
from agpt_core.experiment.presets import Arm, Preset
from agpt_core.experiment.search import SearchOverrides, plan_search
from agpt_core.runs.search import launch_search
from agpt_core.runs.store import Store
from agpt_tui.app import AgptApp
from tests.support import prose
from tests.support.in_process import start_no_process, work
from tests.support.pilot import fill, go_to, see, settle, write_preset


async def test_tune_confirm_extend_look_and_hand_over(store, corpus, tmp_path, monkeypatch):
    rows = [
        json.dumps({"id": seed, "text": prose(3000)[seed * 7 :][:200] + prose(200, seed)})
        for seed in range(60)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows), encoding="utf-8")
    write_preset(tmp_path, corpus, **{"train.lr": 1e-4})
    app = AgptApp(store)
    async with app.run_test(size=(100, 30), notifications=True) as pilot:
        await see(app, "agpt run quickstart")
        await pilot.press("u")
        await see(app, "20 trials")
        await pilot.press("enter", *"rows", "enter")
        await go_to(pilot, "SEARCH", "trials")
        await pilot.press("enter", "3", "enter")
        await see(app, "column text", "✓ 3 trials")
        await pilot.press("ctrl+r")
        await see(app, "2 Monitor", "▾ quickstart-1")
        await pilot.press("3")
        await see(app, "winner", "chose lr=")
        await settle(app, lambda: store.experiment("quickstart-1").search_state == "done")
        await settle(app, lambda: [len(r.group.runs) for r in app.screen.report.rows] == [2, 2])

        await pilot.press("c")
        await settle(app, lambda: [len(r.group.runs) for r in app.screen.report.rows] == [4, 4])
        await pilot.press("n")
        await see(app, "Trials on", "Validation ppl by trial", "★")
        await see(app, "by setting", "train.lr")
        await pilot.press("n", "l")
        await see(app, "winner is better than start")

        await pilot.press("2")
        await see(app, "Held-out perplexity")
        await pilot.press("end", "e")
        await fill(pilot, "steps", "5")
        await pilot.press("enter")
        await settle(app, lambda: any(run.metrics.steps == 35 for run in store.runs()))
        await settle(app, lambda: all(not run.is_active for run in store.runs()))

        await pilot.press("3")
        await see(app, "verdict")
        await pilot.press("e")
        await see(app, "quickstart-1.md")
        await pilot.press(
            *["down"] * app.screen.names.index("bundle"), "enter", "down", "enter", "enter"
        )
        await see(app, "Wrote quickstart-1.agpt")

    monkeypatch.setenv("AGPT_HOME", str(tmp_path / "theirs"))
    theirs = Store()
    async with AgptApp(theirs).run_test(size=(100, 30)) as pilot:
        await see(pilot.app, "agpt run quickstart")
        await pilot.press("i")
        await see(pilot.app, "quickstart-1.agpt")
        await pilot.press("enter")
        await see(pilot.app, "winner", "verdict")
    assert len(theirs.runs()) == len(store.runs())
    assert (theirs.runs()[-1].folder / "model.safetensors").is_file()
    theirs.close()


async def test_a_search_of_each_arm_is_counted_compared_and_cloned(store, tiny, monkeypatch):
    start_no_process(monkeypatch)
    arms = {"a": Arm(), "b": Arm(settings={"corpus.tokenizer": "byte"})}
    preset = Preset(name="arms", seeds=[1, 2], settings=tiny | {"train.steps": 5}, arms=arms)
    wanted = SearchOverrides({"train.lr": "1e-3..1e-1:log"}, 2, each_arm=True)
    launch_search(store, plan_search(preset, Overrides(), wanted, workers=1))
    app = AgptApp(store)
    async with app.run_test(size=(100, 30)) as pilot:
        await pilot.press("2")
        await see(app, "trial 1/4")
    work(store)
    app = AgptApp(store)
    async with app.run_test(size=(100, 30)) as pilot:
        await pilot.press("3")
        await see(app, "verdict", "chose lr=")
        await pilot.press("n")
        await see(app, "Trials of a")
        await pilot.press("n")
        await see(app, "Trials of b")
        await pilot.press("2")
        await see(app, "4/4")
        await pilot.press("end", "c")
        tuned = store.runs()[-1].config.settings["train.lr"]
        await see(app, "train.lr", str(tuned))
        await pilot.press("escape", "home", "c")
        await see(app, "2 trials for each arm")
