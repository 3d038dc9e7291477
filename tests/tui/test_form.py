"""Presets, and the form in which a comparison is designed."""

import itertools
import json
import os

import pytest

from agpt_core.experiment.catalogue import concise, estimated_seconds, list_presets
from agpt_core.experiment.pipeline import used_settings
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Arm, Preset, load_preset, parse_preset, preset_toml
from agpt_core.runs import control
from agpt_tui.app import AgptApp
from agpt_tui.draft import Draft, Place, Section, check, corpus_of, draft_of, with_typed
from agpt_tui.screens.editing import suggest_keys, suggest_paths, text_columns
from agpt_tui.screens.form import FormScreen
from agpt_tui.widgets.form import line_at
from tests.support import TINY, agpt_json, prose, queue
from tests.support.in_process import start_no_process
from tests.support.made_up import add_experiment
from tests.support.pilot import (
    answer,
    at_rest,
    go_to,
    screen_text,
    see,
    set_key,
    settle,
    write_preset,
)
from tests.support.texts import save


def save_table(name="rows.jsonl"):
    rows = ({"id": n, "title": f"[/b] {n}", "body": prose(300, n)} for n in range(60))
    return save(name, "\n".join(map(json.dumps, rows)))


def runs_of(preset):
    plan = make_plan(preset, run_plugins=False)
    return [(run.arm, run.config.seed, used_settings(run.config)) for run in plan.runs]


async def open_form(pilot, preset):
    await see(pilot.app, "agpt run quickstart")
    pilot.app.push_screen(FormScreen(Draft(preset)))
    await see(pilot.app, "✓")
    return pilot.app.screen


@pytest.mark.slow
async def test_two_optimizers_and_two_widths_from_nothing_launch_as_shown_and_as_saved(store):
    save_table()
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await see(app, "Design a comparison", "Build a trie", "Sample from a trie")
        await pilot.press("n")
        await see(app, "Design: comparison")
        await pilot.press("enter", "r", "o", "enter")
        await see(app, "corpus.field", "title  [/b] 0", prose(20))
        await pilot.press("enter")
        await go_to(pilot, "COMMON", "train.steps")
        await pilot.press("enter", "5", "enter", "a", "enter", "o", "p", "t", "enter")
        await pilot.press("down", "enter")
        await see(app, "default  ◆ baseline  optimizer muon", "6 runs (2 arms × 3 seeds), in about")
        await pilot.press("s")
        await answer(pilot, "width", "16,32")
        await go_to(pilot, "LAUNCH", "seeds")
        await pilot.press("enter", "7", "enter")
        await see(app, "✓ 4 runs", "One seed gives", "column body, 60 documents")
        await pilot.press("ctrl+s")
        await see(app, "Save as a preset")
        await pilot.press("enter", "T", "enter", "Q", "enter")
        await see(app, "Design: my-comparison", "corpus.sha256")
        await pilot.press("ctrl+r")
        await see(app, "my-comparison-1")
    launched = [(run.arm, run.seed, run.config.settings) for run in store.runs()]
    assert [(s["train.optimizer"], s["model.d_model"]) for *_, s in launched] == list(
        itertools.product(["muon", "adamw"], [16, 32])
    )
    assert {(s["corpus.field"], s["train.steps"]) for *_, s in launched} == {("body", 5)}
    agpt_json("run", "my-comparison", "--detach")
    assert [(r.arm, r.seed, r.config.settings) for r in store.runs("my-comparison-2")] == launched


async def test_arms_are_copied_renamed_removed_and_made_the_baseline(store, tiny):
    async with AgptApp(store).run_test(size=(120, 36)) as pilot:
        app, form = pilot.app, await open_form(pilot, Preset(name="p", settings=tiny, seeds=[1, 2]))
        await set_key(pilot, "train.optimizer", "adamw", "ARMS", "default")
        await pilot.press("c")
        await see(app, "adamw-2  will not run: set what differs", "✓ 2 runs")
        await go_to(pilot, "ARMS", "train.optimizer", "adamw-2")
        await pilot.press("enter")
        await answer(pilot, "adam")
        await pilot.press("b", "r")
        await answer(pilot, "adamw")
        await see(app, "a name of its own")
        await answer(pilot, "[/b] mine")
        await see(app, "[/b] mine  ◆ baseline", "✓ 4 runs")
        await pilot.press("d")
        await see(app, "adamw", "✓ 2 runs")
        assert (list(form.draft.preset.arms), form.draft.preset.baseline) == (["adamw"], "adamw")
        await pilot.press("z", "escape")
        await see(app, "will be lost")
        await pilot.press("n")
    assert form.draft.preset.baseline == "[/b] mine"
    assert form.draft.preset.arms["[/b] mine"].settings == {"train.optimizer": "adam"}


async def test_pretrained_arms_pairs_budgets_and_a_search_of_each_arm_are_reached(
    store, tiny, monkeypatch
):
    monkeypatch.setattr("agpt_core.experiment.plan.pretrained_checkpoint", pytest.fail)  # no fetch
    save("pairs.jsonl", '{"sentence_good": "a b", "sentence_bad": "b a"}')
    async with AgptApp(store).run_test(size=(80, 24)) as pilot:
        app, form = pilot.app, await open_form(pilot, Preset(name="p", settings=tiny))
        await set_key(pilot, "flops", "2e9")
        await set_key(pilot, "minimal pairs", "pai")
        await see(app, "eval.pairs", "pairs.jsonl", "30  unused")
        for kind in ("a model as", "a model, f"):
            await pilot.press("a")
            await answer(pilot, kind, "hf:owner/small")
        await see(app, "small-tuned", "✓ 3 runs")
        tasks = [(run.arm, run.config.task.name) for run in form.current.plan.runs]
        assert tasks == [("default", "TRAIN"), ("small", "SCORE"), ("small-tuned", "TRAIN")]
        await pilot.press("u")
        await see(app, "will not run: see each_arm", "✓ 20 trials, then")
        await go_to(pilot, "SEARCH", "each_arm")
        await pilot.press("enter", "t", "enter")
        await see(app, "20 trials for each arm")
    assert "each_arm = true" in form.draft.toml()


@pytest.mark.slow
async def test_saving_a_changed_preset_asks_for_its_own_title_and_question(store, corpus):
    async with AgptApp(store).run_test(size=(100, 30)) as pilot:
        app = pilot.app
        await open_form(pilot, load_preset("fast"))
        await pilot.press("enter")
        await answer(pilot, corpus.name)
        await set_key(pilot, "train.lr", "0.01,0.02", "SWEEP")
        await see(app, "unused: the sweep replaces it", "✓ 2 runs")
        await pilot.press("ctrl+s")
        await see(app, "Save as a preset", "title", "question")
        await pilot.press("enter", *"Rates", "enter", *"Which?", "enter")
        await see(app, "Design: my-fast")
        await pilot.press("escape")
        await see(app, "Yours", "my-fast")
        await pilot.press("down", "down")
        await see(app, "Rates", "Which?", "agpt run my-fast")
        assert "Shakespeare" not in screen_text(app)


async def test_a_presets_own_sweep_is_shown_and_can_be_replaced_or_dropped(store, tiny):
    preset = Preset(name="p", settings=tiny, sweep={"model.n_layers": [1, 2, 3]})
    async with AgptApp(store).run_test(size=(80, 24)) as pilot:
        app, form = pilot.app, await open_form(pilot, preset)
        await set_key(pilot, "train.lr", "0.01,0.02", "SWEEP")
        await see(app, "1,2,3", "0.01,0.02", "✓ 6 runs")
        await go_to(pilot, "SWEEP", "model.n_layers")
        await pilot.press("enter")
        await answer(pilot, "none")
        await see(app, "✓ 2 runs")
    assert parse_preset(form.draft.toml(), "p", store.home).sweep == {"train.lr": [0.01, 0.02]}


@pytest.mark.slow
async def test_an_error_leaves_the_cursor_in_its_field_and_names_no_flag(store, tiny, tmp_path):
    arms = {"a": Arm(), "b": Arm(settings={"model.n_heads": 4})}
    async with AgptApp(store).run_test(size=(100, 30)) as pilot:
        app, form = pilot.app, await open_form(pilot, Preset(name="p", settings=tiny, arms=arms))
        await set_key(pilot, "train.lr", "-1")
        await see(app, "✗ train.lr = -1 is impossible", "The peak learning rate")
        assert app.focused.value == "-1"
        await pilot.press("escape")
        await set_key(pilot, "nosuchkey", "nosuchkey")
        await see(app, "Unknown key")
        assert "--" not in screen_text(app)
        await pilot.press("escape")

        await set_key(pilot, "model.d_model", "18")
        await settle(app, lambda: form.problem)
        assert form.problem.place == form.place
        assert form.place.key in ("model.d_model", "model.n_heads")
        await pilot.press("home", "ctrl+r")
        await see(app, "[enter] take it")
        assert app.focused.value in ("18", "4")
        await pilot.press("escape", "z")

        (tmp_path / "old.txt").write_bytes(("café " + prose(5000)).encode("latin-1"))
        await set_key(pilot, "corpus.source", "old.txt")
        await settle(app, lambda: form.place == Place(Section.COMMON, "corpus.encoding"))
        await pilot.press("enter", "l", "enter")
        await see(app, "old.txt: running text", "✓")
    assert not store.runs()


async def test_a_preset_with_plugins_asks_first_and_its_card_has_their_whole_paths(
    store, corpus, tmp_path
):
    plugin = tmp_path / ("long" * 20) / "my_optimizer.py"
    plugin.parent.mkdir()
    plugin.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')", encoding="utf-8")
    write_preset(tmp_path, corpus, plugins=[str(plugin)])
    async with AgptApp(store).run_test(size=(80, 24)) as pilot:
        await see(pilot.app, "runs code in")
        card = "".join(line[31:-2].strip() for line in screen_text(pilot.app).splitlines())
        assert f"{'long' * 20}/my_optimizer.py" in card
        await pilot.press("l")
        await see(pilot.app, "Run this code?")
        await pilot.press("n", "e")
        await see(pilot.app, "✓ 4 runs")
        await set_key(pilot, "train.drop", "0.5")
        await pilot.press("end")
        await see(pilot.app, "long/my_optimizer.py", "20,000 characters")
        await pilot.press("ctrl+s")
        await see(pilot.app, "Save as a preset")
        await pilot.press("2", "enter", "enter", "enter")
        await see(pilot.app, "Design: 2")
    assert load_preset("2").settings["train.drop"] == 0.5
    assert not ((tmp_path / "ran").exists() or store.runs())


async def test_a_trie_is_sampled_from_the_first_screen_with_no_training(store, corpus):
    async with AgptApp(store).run_test(size=(80, 24)) as pilot:
        await see(pilot.app, "agpt run quickstart")
        await pilot.press("up")
        await see(pilot.app, "written to a file")
        await pilot.press("enter")
        await see(pilot.app, "✓ 1 run")
        assert pilot.app.screen.current.plan.runs[0].config.until == "sample"
        await pilot.press("enter")
        await answer(pilot, "corp")
        await pilot.press("p")
        await see(pilot.app, "What runs", "held-out", prose(20))
        assert "could not" not in await at_rest(pilot)


@pytest.mark.slow
async def test_a_launch_that_is_refused_keeps_the_design_and_marks_its_field(store, tiny):
    preset = Preset(name="p", settings=tiny | {"model.seq_len": 4000, "corpus.holdout": 0.9})
    async with AgptApp(store).run_test(size=(100, 30)) as pilot:
        form = await open_form(pilot, preset)
        await pilot.press("ctrl+r")
        await see(pilot.app, "Nothing was launched")
        await pilot.press("escape")
        await see(pilot.app, "✗ The text is too short", "✗ model.seq_len")
        assert form.place == Place(Section.COMMON, "model.seq_len")
    assert not store.runs()


@pytest.mark.slow
def test_an_experiment_and_one_of_its_runs_open_as_they_ran(store, tiny, monkeypatch):
    start_no_process(monkeypatch)
    arms = {"a": Arm(), "b": Arm(settings={"train.optimizer": "adam"})}
    sweep = {"model.d_model": [16, 32]}
    preset = Preset(name="p", seeds=[1, 2], settings=tiny, arms=arms, sweep=sweep)
    last = control.launch(store, make_plan(preset))[-1]
    experiment = store.experiment(last.experiment)
    whole, one = (draft_of(store, experiment, run).preset for run in (None, last))
    assert runs_of(whole) == runs_of(preset)
    assert runs_of(one) == runs_of(preset)[-1:]
    assert whole.settings.keys() == tiny.keys() - sweep.keys()
    assert whole.arms == arms


def test_a_run_opens_with_the_split_that_another_arms_early_stopping_gave_it(store):
    arms = {"plain": {}, "early": {"train.patience": 3}}
    plain, _ = add_experiment(store, arms, lambda *_: 7, seeds=[1])
    (again,) = check(draft_of(store, store.experiment(plain.experiment), plain)).plan.runs
    assert again.config.corpus.validation is plain.config.settings["corpus.validation"] is True


def test_paths_keys_and_columns_complete(tmp_path):
    (tmp_path / "data").mkdir()
    save("data/Rows.csv", "id,title,body\n1,a title,a much longer body\n2,other,more of it\n")
    save("data/.hidden", "")
    assert [one.value for one in suggest_paths("da")] == [f"data{os.sep}"]
    assert [one.value for one in suggest_paths("data/")] == ["data/Rows.csv"]
    assert [one.value for one in suggest_paths("data/r")] == ["data/Rows.csv"]
    assert (
        suggest_paths("absent/") == suggest_paths("~nobody-at-all/") == suggest_paths("\0/") == []
    )
    assert [suggest_keys(word)[0].value for word in ("lr", "bfloat16", "sampled")] == [
        "train.lr",
        "train.precision",
        "train.sampled",
    ]
    table = text_columns({"corpus.source": str(tmp_path / "data")})
    assert (table.examples, table.columns) == (
        {"body": "a much longer body", "title": "a title"},
        [],
    )


def test_a_sweep_may_leave_a_key_unset(tiny, tmp_path):
    draft = Draft(Preset(name="p", settings=tiny))
    draft.enter(Place(Section.SWEEP, "train.patience"), "none,3")
    draft.enter(Place(Section.SWEEP, "synth.method"), "none,wrap")
    sweep = {"train.patience": [None, 3], "synth.method": ["none", "wrap"]}
    assert parse_preset(draft.toml(), "p", tmp_path).sweep == sweep
    assert runs_of(check(draft).plan.preset) == runs_of(
        Preset(name="p", settings=tiny, sweep=sweep)
    )


def test_a_sweep_may_have_spaces_between_any_numbers(tiny):
    draft = Draft(Preset(name="p", settings=tiny))
    draft.enter(Place(Section.SWEEP, "train.lr"), "1E-3 2e-3 +0.5")
    draft.enter(Place(Section.SWEEP, "train.steps"), "1_000 20")
    assert draft.preset.sweep == {"train.lr": [0.001, 0.002, 0.5], "train.steps": [1000, 20]}


@pytest.mark.parametrize("plugins", [[], ["/mine.py"]])
def test_a_shared_key_names_the_arms_that_replace_it(tiny, plugins):
    arms = {"a": {"train.lr": 0.1}, "b": {"train.lr": 0.2, "train.steps": 5}}
    arms = {name: Arm(settings=settings) for name, settings in arms.items()}
    settings = tiny | {"train.lr": 0.3, "train.flops": 1e9}
    draft = Draft(Preset(name="p", settings=settings, arms=arms, plugins=plugins))
    rate, budget = (
        line_at(draft, check(draft), Place(Section.COMMON, key), "", 80).plain
        for key in ("train.lr", "train.flops")
    )
    assert rate.endswith("0.3  unused: every arm replaces it")
    assert budget.endswith("1e9  replaced in b")


def test_saving_pins_the_corpus_of_each_arm_that_reads_it():
    def pinned(arms, **others):
        arms = {name: Arm(settings=settings) for name, settings in arms.items()}
        draft = Draft(Preset(name="p", settings={"corpus.source": "/a.csv"}, arms=arms, **others))
        draft.pin_corpus("a", "0" * 64)
        return [name for name in arms if "corpus.sha256" in draft.settings(name)]

    same = {"a": {}, "b": {"corpus.tokenizer": "bpe"}, "c": {"corpus.source": "/a.csv"}}
    assert pinned(same) == pinned(same | {"d": {"corpus.field": "title"}}) == ["a", "b", "c"]
    assert pinned(same, sweep={"corpus.field": ["title", "body"]}) == []


def test_an_edit_drops_what_it_makes_untrue():
    draft = Draft(load_preset("wormhole"))
    published = [name for name, arm in draft.preset.arms.items() if arm.published]
    draft.preset.settings["corpus.sha256"] = "0" * 64
    draft.enter(Place(Section.ARMS, "train.lr", published[0]), "0.001")
    assert [name for name, arm in draft.preset.arms.items() if arm.published] == published[1:]
    draft.enter(Place(Section.COMMON, "corpus.source"), "python-docs")
    assert "sha256" not in draft.toml()
    assert not any(run.published for run in check(draft).plan.runs)


@pytest.mark.parametrize("name", ["quickstart", "trie-builders"])
def test_a_resolved_preset_is_made_concise_with_the_same_runs(name, tmp_path):
    written = load_preset(name)
    short = concise(make_plan(written).preset)

    def size(preset):
        return len(preset.settings) + sum(len(arm.settings) for arm in preset.arms.values())

    assert runs_of(parse_preset(preset_toml(short), name, tmp_path)) == runs_of(written)
    assert size(short) <= size(written) + 2


def test_a_concise_preset_keeps_the_values_that_a_plugin_may_default_otherwise():
    settings = {"train.optimizer": "mine", "train.lr": 0.02, "trie.depth": 32}
    preset = Preset(name="p", plugins=["/mine.py"], arms={"a": Arm(settings=settings)})
    assert concise(preset).settings == {"train.optimizer": "mine", "train.lr": 0.02}


def test_a_written_preset_keeps_a_budget_beside_an_arms_own_steps(tmp_path):
    arms = {
        name: Arm(settings=TINY | {"train.steps": steps, "train.flops": 1e9, "train.lr": lr})
        for name, steps, lr in (("a", 1, 0.01), ("b", 2, 0.02))
    }
    preset = Preset(name="p", arms=arms)
    assert runs_of(parse_preset(preset_toml(preset), "p", tmp_path)) == runs_of(preset)


def test_presets_come_by_topic_and_their_times_follow_their_work(tmp_path, monkeypatch):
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
    for has_it, share in ((False, 1), (True, 0.72)):
        monkeypatch.setattr("agpt_core.experiment.catalogue.cpu_has_bfloat16", has_it.__bool__)
        mixed = seconds(steps=100_000, precision="mixed")
        assert mixed / seconds(steps=100_000) == pytest.approx(share, abs=0.02)


def test_a_runs_corpus_is_taken_with_the_keys_that_read_it(store):
    text = {"corpus.source": str(save_table()), "corpus.format": "text"}
    text |= {"corpus.encoding": "latin-1", "corpus.documents": "lines", "corpus.max_documents": 9}
    (run,) = add_experiment(store, {"a": {}}, lambda *_: 7, seeds=[1], settings=text | TINY)
    assert corpus_of(store.experiment(run.experiment), run) == text
    another = with_typed(text, "corpus.source", "python-docs")
    assert another == {"corpus.source": "python-docs", "corpus.encoding": "latin-1"}


def test_a_runs_corpus_is_taken_without_what_was_detected_in_it(store, tiny, monkeypatch):
    start_no_process(monkeypatch)
    detected, asked = queue(store, tiny, sweep={"corpus.documents": ["auto", "lines"]})
    assert detected.config.settings["corpus.documents"] == "none"
    experiment, source = store.experiment("test-1"), {"corpus.source": tiny["corpus.source"]}
    assert corpus_of(experiment, detected) == source
    assert corpus_of(experiment, asked) == source | {"corpus.documents": "lines"}


async def test_a_new_design_begins_on_the_selected_experiments_text(store):
    text = {"corpus.source": str(save_table()), "corpus.field": "title"}
    (run,) = add_experiment(store, {"a": {}}, lambda *_: 7, seeds=[1], settings=text | TINY)
    app = AgptApp(store)
    async with app.run_test(size=(80, 24)) as pilot:
        await settle(app, lambda: run.id in app.snapshot.runs)
        app.select(run.id)
        await pilot.press("n")
        await see(app, "rows.jsonl", "✓ 3 runs")
        assert list(app.screen.draft.preset.settings) == ["train.steps", *text]
        assert app.screen.current.plan.runs[0].config.corpus.field == "title"


def test_numbers_in_a_list_may_have_spaces_between_them():
    draft = Draft(Preset(name="p"))
    draft.enter(Place(Section.SWEEP, "train.lr"), "0.01 3e-3")
    draft.enter(Place(Section.LAUNCH, "seeds"), "4 5")
    assert (draft.preset.sweep, draft.preset.seeds) == ({"train.lr": [0.01, 0.003]}, [4, 5])
