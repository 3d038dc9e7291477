"""Presets, and the launch form."""

import itertools
import shlex

import pytest
from textual.widgets import Select

from agpt_core.experiment.catalogue import estimated_seconds, list_presets
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import load_preset
from agpt_tui.app import AgptApp
from agpt_tui.launcher import LaunchOptions
from agpt_tui.screens.form import FormScreen
from tests.support import agpt, agpt_json, prose
from tests.support.pilot import at_rest, fill, screen_text, see, settle, turn_to, write_preset
from tests.support.texts import as_jsonl, save


@pytest.mark.slow
async def test_the_form_validates_saves_and_launches_the_command_that_it_shows(
    store, corpus, tmp_path
):
    write_preset(tmp_path, corpus)
    app = AgptApp(store)
    async with app.run_test(size=(120, 36)) as pilot:
        await see(app, "agpt run quickstart")
        await pilot.press("e")
        await see(app, "✓ 4 runs")
        await fill(pilot, "corpus.source", "absent.txt")
        await see(app, "✗ There is no corpus")
        await pilot.press("ctrl+o")
        await see(app, "corpus.txt")
        await pilot.press("end", "enter")
        await see(app, "✓ 4 runs", "20,000 characters", prose(20))
        await fill(pilot, "seeds", "7")
        await fill(pilot, "sweep", "trie.depth=4,8")
        app.screen.query_one("SelectionList").deselect("real")
        await see(app, "real (left out)")
        await turn_to(pilot, "train")
        await fill(pilot, "train.lr", "-1")
        await see(app, "✗ train.lr = -1 is impossible", "The peak learning rate")
        await fill(pilot, "train.lr", "0.005")
        next(s for s in app.screen.query(Select) if s.name == "train.optimizer").value = "adamw"
        await see(app, "✓ 2 runs", "optimizer=adamw")
        command = app.screen.request.command()
        await pilot.press("ctrl+s", "enter")
        await settle(app, (tmp_path / "presets" / "my-quickstart.toml").exists)
        await pilot.press("ctrl+r")
        await see(app, "2/2")
    assert load_preset("my-quickstart").settings["train.beta2"] == 0.99
    assert load_preset("my-quickstart").settings["corpus.sha256"]
    launched = [
        (run.arm, run.seed, run.point, run.config.to_json()["train"]) for run in store.runs()
    ]
    assert launched[0][3]["lr"] == 0.005
    for arguments in (shlex.split(command)[1:], ["run", "my-quickstart"]):
        assert [
            (r["arm"], r["seed"], r["point"], r["config"]["train"])
            for r in agpt_json(*arguments, "--dry-run")
        ] == launched


async def test_a_preset_with_plugins_asks_first(store, corpus, tmp_path):
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets" / "p.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')", encoding="utf-8"
    )
    write_preset(tmp_path, corpus, plugins=["p.py"])
    async with AgptApp(store).run_test(size=(160, 30)) as pilot:
        await see(pilot.app, "runs code in")
        await pilot.press("l")
        await see(pilot.app, "Run this code?")
        await pilot.press("n", "e")
        await see(pilot.app, "✓ 4 runs")
    assert not ((tmp_path / "ran").exists() or store.runs())


async def test_the_form_previews_the_corpus_and_says_what_a_launch_would_refuse(
    store, corpus, tmp_path
):
    write_preset(tmp_path, corpus)
    app = AgptApp(store)
    async with app.run_test(size=(120, 36)) as pilot:
        await see(app, "agpt run quickstart")
        await pilot.press("e")
        await fill(pilot, "corpus.source", save("bad.jsonl", '{"text": "cut'))
        await see(app, "✗ Line 1 of")
        rows = [f"[/b] row {number}" for number in range(100)]
        await fill(pilot, "corpus.source", save("rows.jsonl", as_jsonl(rows)))
        await see(app, "✓ 4 runs", "jsonl, column text, 100 documents")
        await turn_to(pilot, "preview")
        await see(app, "100, one in each row", "held-out", "10 documents", "[/b] row ")


async def open_form(pilot):
    pilot.app.push_screen(FormScreen(load_preset("quickstart"), LaunchOptions("quickstart")))
    await see(pilot.app, "✓ 4 runs")


async def test_a_long_entry_scrolls_and_a_dropdown_lists_each_value_once(store, corpus, tmp_path):
    write_preset(tmp_path, corpus)
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await open_form(pilot)
        sweep = "train.lr=" + ",".join(f"0.00{n}1" for n in range(1, 10)) + "; trie.depth=4,8"
        await fill(pilot, "sweep", sweep)
        await pilot.press("end")
        line = app.focused.region.y
        assert "0.0091; trie.depth=4,8" in (await at_rest(pilot)).splitlines()[line]

        await turn_to(pilot, "train")
        await see(app, "muon")
        next(s for s in app.screen.query(Select) if s.name == "train.optimizer").focus()
        await pilot.press("enter")
        listed = [str(option.prompt) for option in app.focused.options]
        assert listed == ["muon", "adamw", "adam"]
        await pilot.press("home", "down", "enter")
        await see(app, "train.optimizer=adamw")
        await at_rest(pilot)
        await pilot.press("enter")
        assert [str(option.prompt) for option in app.focused.options] == listed


async def test_a_folder_that_the_cli_refuses_gets_the_same_message(store, corpus, tmp_path):
    write_preset(tmp_path, corpus)
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures" / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    refusal = agpt("run", "quickstart", "--corpus", "pictures", status=2).stderr
    message = refusal.splitlines()[0].partition(": ")[2]
    app = AgptApp(store)
    async with app.run_test(size=(240, 30)) as pilot:
        await open_form(pilot)
        await fill(pilot, "corpus.source", "pictures")
        await see(app, "--corpus pictures")
        assert "✓ 4 runs" not in screen_text(app)
        await see(app, f"✗ {message}")
        assert app.screen.query_one("#launch").disabled


def test_presets_come_by_topic_and_their_times_follow_their_work(tmp_path):
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets" / "mine.toml").write_text(
        "corpus.source = 'python-docs'", encoding="utf-8"
    )
    listings = list_presets()
    assert (listings[0].name, listings[0].topic) == ("quickstart", "Start here")
    topics = [topic for topic, _ in itertools.groupby(listing.topic for listing in listings)]
    assert topics[1] == "Yours"
    assert len(set(topics)) == len(topics)
    assert all(listing.seconds for listing in listings)

    def seconds(**settings):
        overrides = Overrides({f"train.{key}": value for key, value in settings.items()})
        return estimated_seconds(make_plan(load_preset("mine"), overrides))

    assert seconds(steps=200_000) / seconds(steps=100_000) == pytest.approx(2, rel=0.01)
    assert seconds(seconds=600) == pytest.approx(600, rel=0.02)
