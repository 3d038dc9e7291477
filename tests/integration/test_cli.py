"""The commands, each in a real process with real workers."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, TINY, agpt, agpt_json, prose, sets

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_help_and_the_tui_never_import_numba():
    screens = "; ".join(
        f"import agpt_tui.screens.{path.stem}" for path in ROOT.glob("agpt_tui/screens/*.py")
    )
    code = (
        "import sys, agpt_tui.cli.main, agpt_tui.app, agpt_tui.screens.presets; "
        f"assert not {{'numpy', 'pydantic'}} & sys.modules.keys(); {screens}; "
        "print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"False"
    assert "compare" in agpt("--help").stdout


@pytest.mark.slow
def test_quickstart_runs_compares_exports_and_goes(tmp_path):
    assert "quickstart" in agpt("presets").stdout
    (tmp_path / "mine.toml").write_text(agpt("presets", "quickstart").stdout, encoding="utf-8")
    arguments = ["run", "mine.toml", "--seeds", "1,2", *sets(TINY)]
    assert len(agpt_json(*arguments, "--sweep", "trie.depth=4,8", "--dry-run")) == 13
    assert agpt_json("runs") == []
    done = agpt(*arguments)
    assert all(
        word in done.stdout
        for word in ("kneser-ney", "95% interval", "both seeds and text", "FLOPs")
    )
    runs, groups = agpt_json("runs"), agpt_json("compare")
    assert [(g["arm"], g["n"], g["baseline"]) for g in groups] == [
        ("real", 2, True),
        ("wrap", 2, False),
        ("wormhole", 2, False),
        ("kneser-ney", 1, False),
        ("counted", 2, False),
    ]
    assert groups[3]["delta_percent"] < -20
    wrap = agpt_json("show", runs[1]["id"])
    assert (wrap["arm"], wrap["seed"], wrap["state"], wrap["error"], wrap["pid"]) == (
        "wrap",
        1,
        "done",
        None,
        None,
    )
    assert {
        "radix_count",
        "total_edge_chars",
        "density",
        "ms_per_step",
        "nll",
        "bpc",
        "positions",
        "peak_rss_mb",
    } <= wrap["metrics"].keys()
    assert list(wrap["seconds"]) == ["compile", "corpus", "build", "sample", "train", "eval"]
    assert {"agpt", "numba", "cpu"} <= wrap["machine"].keys()
    trie_hits = [
        hit for run in runs for name, hit in run["cache"].items() if name.startswith("trie")
    ]
    assert sorted(trie_hits) == [False, True, True, True]
    agpt("export", "--out", "table.json")
    assert json.loads((tmp_path / "table.json").read_bytes()) == groups
    assert (
        agpt_json("run", "mine-1", "--arm", "wrap", "--seeds", "1")[0]["metrics"]["ppl"]
        == wrap["metrics"]["ppl"]
    )
    agpt("rm", "mine-1", "mine-2")
    assert agpt_json("runs") == []
    assert agpt_json("cache", "clear")
    assert agpt_json("cache") == []


@pytest.mark.slow
def test_the_published_route_by_hand(corpus, tmp_path):
    built = agpt("build", corpus, "--depth", 6, "--reverse", "--builder", "compact").stdout
    assert "Depth profile" in built
    assert "D* beyond 6" in built
    sampling = [
        "sample",
        corpus,
        "--depth",
        6,
        "--method",
        "wormhole-v2",
        "--tunnel",
        "skip",
        "--tokens",
        9000,
        "--out",
        "made.txt",
    ]
    agpt(*sampling, "--holdout")
    sample = (tmp_path / "made.txt").read_text(encoding="utf-8")
    assert len(sample) == 9000
    assert "--force" in agpt(*sampling, status=2).stderr
    assert (tmp_path / "made.txt").read_text(encoding="utf-8") == sample
    agpt("train", corpus, "--steps", 0, "--d-model", 16, "--seq-len", 16, "--out", "start.model")
    trained = agpt_json(
        "train", "made.txt", "--init", "start.model", "--steps", 40, "--out", "end.safetensors"
    )
    assert trained["metrics"]["seen"] == "unseen"
    assert agpt_json("eval", trained["id"], corpus)["metrics"]["ppl"] == trained["metrics"]["ppl"]
    published = agpt(
        "eval", "end.safetensors", corpus, "--protocol", "published", "--max-positions", 50
    ).stdout
    assert all(
        words in published
        for words in ("50 tokens", "a training-set score", "seen: the training data included")
    )
    agpt("export", trained["id"], "--out", "end.model")
    (tmp_path / "end.model.agpt.json").unlink()
    prompting = ["--prompt", sample[:5], "--tokens", 30, "--temperature", 0]
    text = agpt("generate", trained["id"], *prompting).stdout
    assert len(text) == 36
    assert agpt("generate", "end.model", "--vocab", corpus, *prompting).stdout == text
    assert "'€'" in agpt("generate", trained["id"], "--prompt", "€", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train", "absent.txt"], "There is no corpus"),
        (["train", "empty.txt"], "is empty"),
        (["train", "short.txt"], "lower model.seq_len"),
        (["sample", "short.txt"], "lower trie.depth"),
        (["build", "latin.txt"], "corpus.encoding=cp1252"),
        (["run", "quikstart"], "Did you mean quickstart?"),
        (["run", "quickstart", "--set", "train.step=5"], "Did you mean train.steps?"),
        (["run", "quickstart", "--sweep", "trie.depth=8,0"], "trie.depth = 0 is impossible"),
        (["run", "quickstart", "--arm", "warp"], "Did you mean wrap?"),
        (["run", "quickstart", "--seeds", "a"], "whole numbers"),
        (["train", "python-docs", "--d-model", "8192", "--n-layers", "128"], "GB of memory"),
        (["eval", "latin.txt", "python-docs"], "did not write it"),
        (["run", "quickstart", "--corpus", "absent.txt", "--dry-run"], "There is no corpus"),
        (["sample", "short.txt", "--out", "short.txt", "--force"], "would change the corpus"),
        (["sample", ".", "--out", "new.txt"], "would change the corpus"),
        (
            ["train", "python-docs", "--set", "model.kind=ngram", "--out", "a.model"],
            "transformers only",
        ),
        (["show", "nothing"], "agpt runs"),
    ],
)
def test_bad_input_gets_one_message_and_queues_nothing(store, tmp_path, arguments, words):
    for name, content in {
        "empty.txt": b"",
        "short.txt": b"too short",
        "latin.txt": b"caf\xe9" * 99,
    }.items():
        (tmp_path / name).write_bytes(content)
    done = agpt(*arguments, status=2)
    assert words in done.stderr
    assert len([line for line in done.stderr.splitlines() if not line.endswith("held out")]) == 2
    assert not (done.stdout or store.runs())


def test_a_run_that_fails_says_why_and_the_others_go_on(corpus):
    arguments = [
        "run",
        "quickstart",
        "--corpus",
        corpus,
        "--arm",
        "real",
        "--seeds",
        "1",
        *sets(TINY),
    ]
    failed, done = agpt_json(*arguments, "--sweep", "train.lr=1e30,0.01", status=1)
    assert (failed["state"], done["state"]) == ("failed", "done")
    assert "non-finite" in failed["error"]


def test_awkward_names_and_text_show_literally_in_an_ascii_locale(tmp_path):
    folder, arm = tmp_path / "мои [b]файлы", "[/b] [Enter KING] 三国"
    folder.mkdir()
    text = "".join(f"\x1b[31m[/b]三\n{number}" for number in range(300))
    (folder / "текст.txt").write_text(text, encoding="utf-8")
    preset = f'[corpus]\nsource = "текст.txt"\n[arms."{arm}\\u001b[2J"]\nmodel.kind = "ngram"'
    (folder / "опыт.toml").write_text(preset, encoding="utf-8")
    commands = [["run", folder / "опыт.toml"], ["runs"], ["show", "опыт-1.1"]]
    for done in (agpt(*command, environment=ASCII_LOCALE) for command in commands):
        assert f"{arm}␛[2J" in done.stdout
        assert "\x1b" not in done.stdout + done.stderr
    generating = ["generate", "опыт-1.1", "--prompt", "\x1b[", "--temperature", 0]
    assert "\x1b[31m[/b]三" in agpt(*generating, environment=ASCII_LOCALE).stdout


def test_the_docs_router_runs_as_an_arm_beside_wrap(corpus):
    example = ROOT / "docs" / "examples"
    assert len((example / "last_capital.py").read_text(encoding="utf-8").splitlines()) <= 32
    done = agpt(
        "run",
        example / "last-capital.toml",
        "--corpus",
        corpus,
        "--seeds",
        "1",
        *sets(TINY),
        "--json",
    )
    wrap, mine = json.loads(done.stdout)
    assert str(example / "last_capital.py") in done.stderr
    assert (wrap["config"]["plugins"], mine["config"]["synth"]["reach"]) == ([], 24)
    assert mine["metrics"]["density"] < wrap["metrics"]["density"] == 32


def test_a_plugins_model_trains_and_its_checkpoint_runs_no_code_unasked(corpus, tmp_path):
    plugin = ROOT / "docs" / "examples" / "unigram.py"
    run = agpt_json(
        "train", corpus, "--plugin", plugin, "--set", "model.kind=unigram", "--out", "u.safetensors"
    )
    assert 5 < run["metrics"]["ppl"] < run["metrics"]["vocab_size"]
    assert "--plugin" in agpt("generate", "u.safetensors", status=2).stderr
    assert len(agpt("generate", "u.safetensors", "--plugin", plugin, "--tokens", 9).stdout) == 10


def test_a_stray_module_in_the_current_folder_is_not_imported_by_workers(tmp_path, home):
    home.mkdir()
    (home / "numpy.py").write_text("raise SystemExit(9)", encoding="utf-8")
    (tmp_path / "a.txt").write_text(prose(500), encoding="utf-8")
    assert agpt_json("build", "a.txt")["state"] == "done"


def test_data_lists_what_is_at_hand():
    assert {c["name"]: c["at_hand"] for c in agpt_json("data")} == {
        "python-docs": True,
        "shakespeare": False,
        "gutenberg-5m": False,
        "tinystories": False,
        "ptb": False,
    }
    assert os.environ["AGPT_DATA"] in agpt("data").stdout


def test_bench_attention_gives_a_table_and_a_plot(tmp_path):
    shown = agpt("bench", "attention", "--max-length", 16, "--out", "times.svg").stdout
    assert "vocabulary layer at the last only" in shown
    assert "geometric" in (tmp_path / "times.svg").read_text(encoding="utf-8")
