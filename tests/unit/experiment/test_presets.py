import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.base.errors import InputError
from agpt_core.experiment.catalogue import key_tables, list_preset
from agpt_core.experiment.config import parse_value, resolve, schema
from agpt_core.experiment.pipeline import store_config, used_settings
from agpt_core.experiment.plan import (
    Overrides,
    make_plan,
    parse_sweep,
    without_recipe_defaults,
)
from agpt_core.experiment.presets import load_preset, parse_preset, preset_files, preset_toml
from agpt_core.runs.reports.text_formats import markdown
from tests.support import ROOT

STUDY = """
title = "Été"
seeds = [1, 2]
baseline = "real"
[corpus]
source = "textes/été.txt"
[train]
recipe = "published"
steps = 5
lr = 0.1
[arms.real]
published = { ppl = 7.0 }
[arms."à côté"]
synth = { method = "wormhole-v1", tunnel = "skip" }
train.lr = 0.2
[arms.counts]
model.kind = "ngram"
[sweep]
"trie.depth" = [4, 8]
"""


def plan_of(tmp_path, text=STUDY, **overrides):
    return make_plan(
        parse_preset(text, "study", tmp_path), Overrides(**overrides), run_plugins=False
    )


def outline(plan):
    return [(run.arm, run.point, store_config(run.config).to_json()) for run in plan.runs]


def test_unused_keys_are_dropped_before_duplicates(tmp_path):
    runs = [
        (arm, point.get("trie.depth"), config["seed"])
        for arm, point, config in outline(plan_of(tmp_path))
    ]
    first = [("real", None, 1), ("à côté", 4, 1), ("à côté", 8, 1), ("counts", None, None)]
    assert runs == [*first, ("real", None, 2), ("à côté", 4, 2), ("à côté", 8, 2)]


def test_later_layers_win(tmp_path):
    def rates(**overrides):
        return [run.config.train.lr for run in plan_of(tmp_path, seeds=(1,), **overrides).runs[:2]]

    train = plan_of(tmp_path).runs[0].config.train
    assert (train.optimizer, train.steps, train.checkpoint_seconds) == ("adam", 5, 30)
    assert rates() == [0.1, 0.2]
    assert rates(sweep={"train.lr": [0.3]}) == [0.3, 0.3]
    assert len(plan_of(tmp_path, settings={"trie.depth": 9}, seeds=(1,)).runs) == 3
    assert (
        make_plan(load_preset("geometric-attention"), Overrides({"train.steps": 9}))
        .runs[0]
        .config.train.epochs
        is None
    )


def test_the_published_figure_goes_when_the_experiment_changes(tmp_path):
    assert (
        plan_of(tmp_path, seeds=(9,), settings={"train.threads": 2, "trie.depth": 3})
        .runs[0]
        .published.ppl
        == 7
    )
    assert plan_of(tmp_path, settings={"train.steps": 6}).runs[0].published is None


def test_every_arm_trains_on_the_same_text_when_some_stop_early():
    assert {
        run.config.corpus.validation for run in make_plan(load_preset("geometric-attention")).runs
    } == {True}


def test_a_sweep_over_patience_trains_on_one_text():
    overrides = Overrides(sweep={"train.patience": [None, 2]})
    plan = make_plan(load_preset("quickstart"), overrides)
    assert {run.config.corpus.validation for run in plan.runs} == {True}
    assert outline(make_plan(plan.preset)) == outline(plan)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"eval.protocol": "validation"}, {"eval.protocol": "heldout"}),
        ({"eval.protocol": "published"}, {"eval.protocol": "heldout"}),
        ({"train.patience": 2}, {"train.patience": None}),
    ],
)
def test_running_an_experiment_again_with_a_change_equals_a_fresh_run(first, then):
    preset = load_preset("quickstart")
    stored = make_plan(preset, Overrides(first)).preset
    assert outline(make_plan(stored, Overrides(then))) == outline(make_plan(preset))


def test_one_arm_of_an_experiment_run_again_keeps_its_text():
    stored = make_plan(load_preset("geometric-attention")).preset
    counting = next(name for name, arm in stored.arms.items() if "model.order" in arm.settings)
    assert make_plan(stored, Overrides(arms=(counting,))).runs[0].config.corpus.validation


@pytest.mark.parametrize("save", [
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.replace("\n", "\r\n").encode(),
    lambda text: text.replace("\n", "\r").encode(),
    lambda text: unicodedata.normalize("NFD", text).encode(),
])  # fmt: skip
def test_a_preset_as_people_save_it(tmp_path, save):
    folder = tmp_path / "мои файлы"
    folder.mkdir()
    (folder / "study.toml").write_bytes(save(STUDY))
    preset = load_preset("мои файлы/study.toml")
    assert preset == parse_preset(STUDY, "study", folder)
    assert preset.settings["corpus.source"] == str(folder / "textes" / "été.txt")


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("presets/*.toml"))])
def test_a_built_in_preset_saves_and_gives_the_same_runs(tmp_path, name):
    plan = make_plan(load_preset(name))
    again = plan_of(tmp_path, preset_toml(plan.preset))
    assert outline(again) == outline(plan)
    assert [run.published for run in again.runs] == [run.published for run in plan.runs]
    assert not plan.notes


def test_a_saved_sweep_over_methods_keeps_each_methods_keys(tmp_path):
    plan = plan_of(
        tmp_path,
        sweep={"synth.method": ["wrap", "wormhole-v2"], "train.recipe": ["modern", "published"]},
    )
    assert outline(plan_of(tmp_path, preset_toml(plan.preset))) == outline(plan)


def test_another_recipe_takes_effect_on_a_clone_and_a_saved_preset_says_why_not():
    resolved, change = (
        make_plan(load_preset("quickstart")).preset,
        Overrides({"train.recipe": "published"}),
    )
    train = make_plan(without_recipe_defaults(resolved), change).runs[0].config.train
    assert (train.optimizer, train.lr, train.steps) == ("adam", 3e-4, 500)
    assert "train.lr" in make_plan(resolved, change).notes[0]


def test_local_presets_come_first(tmp_path):
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets" / "quickstart.toml").write_text('title = "Mine"', encoding="utf-8")
    assert load_preset("quickstart").title == "Mine"
    assert "wormhole" in preset_files()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nstep = 5", "Did you mean train.steps"),
        ("steps = 5", "Did you mean train.steps"),
        ("seed = 5", "Did you mean seeds"),
        ("[arms.a]\nsynth.method = 'warp'", "Did you mean wrap"),
        ("[train]\nlr = -1", "train.lr = -1 is impossible"),
        ("[train]\nlr = nan", "train.lr = nan is impossible"),
        ("[train]\nsteps = true", "train.steps = true is impossible"),
        ("[model]\nn_heads = 5", "must divide"),
        ("[model]\nseq_len = 99999", "less than or equal to 16384"),
        ("[trie]\ndepth = 251", "less than or equal to 250"),
        ("[corpus]\nholdout = 0", "nothing held out"),
        ("[corpus]\nencoding = 'rot13'", "no such text encoding"),
        ("[synth]\nmethod = 'file'", "synth.path must be set"),
        ("baseline = 'x'", "is not an arm"),
        ("seeds\u00a0= [1]", r"line 1.*seeds\\xa0"),
        ("[synth]\nmethod = 'WRAP'", "Did you mean wrap"),
        ("seeds = [-1]", "seeds"),
        ("title = “curly”", "line 1.*straight quotes"),
        ("[sweep]\n'trie.depth' = 4", "valid list"),
        (
            "[sweep]\n"
            + "".join(
                f"train.{key} = {list(range(1, 99))}\n"
                for key in ("steps", "lr", "clip", "batch_size")
            ),
            "past the limit",
        ),
    ],
)
def test_a_bad_preset_says_what_to_do(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        plan_of(tmp_path, text)


values = st.sampled_from(
    [
        "0",
        "-1",
        "3",
        "1e400",
        "0.5",
        "true",
        "''",
        "'x'",
        '"\\u0000"',
        "[]",
        "[1, 'a']",
        "[[1]]",
        "{}",
        "{a = 1}",
        "1979-05-27",
        "'~nobody-here'",
    ]
)
keys = st.sampled_from(
    [
        *schema(),
        "arms",
        "sweep",
        "seeds",
        "plugins",
        "baseline",
        "title",
        "corpus",
        "published",
        "name",
    ]
)


@given(
    st.lists(st.tuples(st.sampled_from(["", "arms.a.", "sweep."]), keys, values), max_size=3),
    st.integers(0, len(STUDY)),
    st.integers(0, 9),
    st.text(max_size=3),
)
def test_a_damaged_preset_is_a_plan_or_an_input_error(tmp_path, lines, at, cut, junk):
    for text in (
        "\n".join(f"{place}{key} = {value}" for place, key, value in lines),
        STUDY[:at] + junk + STUDY[at + cut :],
    ):
        try:
            assert plan_of(tmp_path, text).runs
        except InputError as error:
            assert error.message


def test_every_key_refuses_or_takes_every_kind_of_value():
    for name, key in schema().items():
        choice = "synth.method" if name.startswith("synth") else "model.kind"
        users = {choice: key.users[0]} if key.users else {}
        for value in (0, -1, 1e99, "", "x", [], {"a": 1}, None, True):
            try:
                assert store_config(resolve(users | {name: value}))
            except InputError as error:
                assert error.hint


def test_typed_values(tmp_path):
    typed = {
        "train.lr": "3e-4",
        "synth.tokens": "1_000",
        "corpus.source": "1984",
        "synth.method": "none",
        "train.epochs": "none",
        "model.rope": "false",
    }
    assert [parse_value(*item) for item in typed.items()] == [
        3e-4,
        1000,
        "1984",
        "none",
        None,
        False,
    ]
    assert parse_sweep(["trie.depth=16, 32,", "corpus.source=shakespeare,a.txt"], tmp_path) == {
        "trie.depth": [16, 32],
        "corpus.source": ["shakespeare", str(tmp_path / "a.txt")],
    }


def test_listing_a_preset_runs_no_plugin(tmp_path):
    (tmp_path / "plugin.py").write_text("open('ran', 'w')", encoding="utf-8")
    (tmp_path / "p.toml").write_text(
        "plugins = ['plugin.py']\n[synth]\nmethod = 'mine'\nreach = 3", encoding="utf-8"
    )
    assert used_settings(list_preset("p.toml").plan.runs[0].config)["synth.reach"] == 3
    assert not (tmp_path / "ran").exists()


def test_the_reference_page_lists_the_schema():
    assert markdown(key_tables()) in (ROOT / "docs" / "presets.md").read_text(encoding="utf-8")
