"""The Trie screen."""

import json

from agpt_core.interactive.messages import PreviewRequest
from agpt_core.synthesis.methods import METHODS
from agpt_tui.app import AgptApp
from tests.support import prose
from tests.support.made_up import add_experiment
from tests.support.pilot import AWKWARD, SHOWN, answer, screen_text, see, settle


async def open_corpus(pilot, path):
    await see(pilot.app, "[o] corpus")
    await pilot.press("o")
    await answer(pilot, path)


async def test_browsing_a_trie_shows_awkward_text_literally_and_survives_a_crash(store, tmp_path):
    (tmp_path / "a.txt").write_text(f"{prose(900)}{AWKWARD}\n" * 3, encoding="utf-8")
    app = AgptApp(store)
    async with app.run_test(size=(140, 40)) as pilot:
        await pilot.press("4")
        await open_corpus(pilot, "a.txt")
        await pilot.press("slash", "ctrl+u", "left_square_bracket", "enter")
        await see(app, "mass 9", SHOWN[1:].replace(" ", "␣"), "cap", "32.0 tokens between")
        await pilot.press("enter")
        await see(app, "mass 2, a cap")
        app.screen.numerics.child.kill()
        await see(app, "The numerics process ended")
        await pilot.press("m", "m", "m")
        await see(app, "cap's head", "routed", "transition")
        await settle(app, lambda: getattr(app.screen.replies[PreviewRequest], "density", 32) < 20)


async def test_an_edited_corpus_is_read_again_and_each_walk_has_its_own_caption(store, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("ab" * 200, encoding="utf-8")
    app = AgptApp(store)
    async with app.run_test(size=(140, 40)) as pilot:
        await pilot.press("4")
        await open_corpus(pilot, "a.txt")
        await see(app, "ababab")
        path.write_text("xy z" * 200, encoding="utf-8")
        await open_corpus(pilot, "a.txt")
        await see(app, "xy zxy z", "xy␣z")
        assert "ababab" not in screen_text(app)

        (space_cut,) = (v for v in METHODS["wrap"].variants if v.name == "space_cut")
        app.screen.query_one("#method").value = "wrap space_cut"
        await see(app, space_cut.summary)
        assert METHODS["wrap"].summary not in screen_text(app)


async def test_a_tables_column_is_chosen_from_a_list_and_goes_on_to_a_sample(store, tmp_path):
    rows = ({"title": f"qz{n}", "body": f"{n} {prose(200, n)}"} for n in range(40))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await pilot.press("4")
        await open_corpus(pilot, "a.j")
        await see(app, "title  qz0", f"body   0 {prose(20)}")
        await pilot.press("down", "enter")
        await see(app, "column: title", "qz1", "density")
        await pilot.press("s")
        await see(app, "Design: sample", "✓ 1 run")
        config = app.screen.current.plan.runs[0].config
    assert (config.until, config.corpus.field) == ("sample", "title")


async def test_it_opens_the_selected_runs_small_file_and_keeps_no_figure_of_it(store, corpus):
    (corpus.parent / "empty.txt").touch()
    add_experiment(store, {"a": {"corpus.source": str(corpus)}}, lambda *_: 7)
    app = AgptApp(store)
    async with app.run_test(size=(140, 40)) as pilot:
        await pilot.press("2")
        await see(app, "a #1")
        await pilot.press("4")
        await see(app, corpus.name, "caps", "density", "Branching")
        await open_corpus(pilot, "empty.txt")
        await see(app, "No trie")
        assert not any(word in screen_text(app) for word in ("caps", "density", "Branching"))
