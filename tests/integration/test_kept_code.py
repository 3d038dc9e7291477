"""A run goes on using the code that it was launched with, whatever becomes of the user's files."""

import os
import shutil
from pathlib import Path

import pytest

import agpt_core
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.experiment import kept_code
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.from_files import scoring_settings
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Arm, Preset, load_preset
from agpt_core.experiment.search import SearchOverrides, plan_search
from agpt_core.experiment.workspaces import CachingWorkspace
from agpt_core.interactive.messages import CloseUpRequest, GenerateRequest, LensRequest
from agpt_core.interactive.server import LensAnswers, ModelAnswers
from agpt_core.lens.subjects import TokenScorer, open_subject, scored_text
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.extension import add_seeds, add_steps
from agpt_core.runs.reports.diff import Change, diff
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.search import launch_search
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import model_of
from agpt_tui.app import AgptApp
from tests.support import ROOT, agpt, agpt_json, queue, run_here, write_files
from tests.support.pilot import screen_text, see, settle

# The unigram example, with logits that a file beside it scales.
PLUGIN = (
    (ROOT / "docs/examples/unigram.py").read_text("utf-8")
    + """
plain = Unigram.logits
def logits(*arguments):
    import layers
    return layers.scaled(plain(*arguments))
Unigram.logits = logits
"""
)
LAYERS = "def scaled(x):\n    return x * {}\n"


def launch_version(store, corpus, scale):
    write_files(Path(), {"mine.py": PLUGIN, "layers.py": LAYERS.format(scale)})
    settings = {"corpus.source": str(corpus), "model.kind": "unigram"}
    return queue(store, settings, plugins=[str(Path("mine.py").absolute())], jobs=1)


@pytest.fixture
def versions(store, corpus):
    """Two finished runs. The file that their plugin imports has since been edited again."""
    queued = launch_version(store, corpus, 1) + launch_version(store, corpus, 0.5)
    write_files(Path(), {"layers.py": LAYERS.format(0)})
    old, new = control.wait(store, queued)
    assert old.metrics.ppl < new.metrics.ppl < 0.9 * len(set(corpus.read_text()))
    return old, new


def test_an_edit_to_an_imported_file_makes_a_row_with_a_label_of_its_own(versions):
    labels = [group.label for group in compare(versions).groups]
    checksums = [run.config.checksums[run.config.plugins[0]] for run in versions]
    assert labels == [f"default plugins=mine.py@{checksum[:6]}" for checksum in checksums]


def test_two_versions_are_open_at_once_in_the_lens_and_in_load(store, versions, corpus):
    subjects = [open_subject(store, run.id) for run in versions]
    models = [agpt_core.load(run.id, plugins="mine.py") for run in versions]
    workspace = CachingWorkspace(Cache(store.home))
    for run, subject in zip(versions, subjects, strict=True):
        losses = TokenScorer(subject, scored_text(subject), workspace).losses()
        assert losses[losses == losses].mean() == pytest.approx(run.metrics.nll, rel=1e-4)
    old, new = (model.score(corpus.read_text()[:2000]).ppl for model in models)
    assert (old, new) == pytest.approx([run.metrics.ppl for run in versions], rel=0.05)


def test_the_tuis_generate_and_lens_take_turns_with_two_versions(store, versions):
    workspace = CachingWorkspace(Cache(store.home))
    models, lenses = ModelAnswers(workspace), LensAnswers(workspace)
    handlers = {GenerateRequest: models.generate, LensRequest: lenses.read}

    def ask(request):
        return list(handlers.get(type(request), lenses.close_up)(request))

    for run in (*versions, *versions):
        *_, written, _ = ask(GenerateRequest(run.id, "a", 60, 1.0, 1))
        assert written.text == agpt_core.load(run.id).generate("a", 60, temperature=1.0, seed=1)
    old, new = versions
    request = LensRequest(old.id, new.id, None)
    *_, answer, _ = ask(request)
    assert answer.losses.means() == pytest.approx([old.metrics.nll, new.metrics.nll], rel=1e-4)
    before = ask(CloseUpRequest(request, 9))
    ask(GenerateRequest(old.id, "a", 1, 1.0, 1))
    assert ask(CloseUpRequest(request, 9)) == before


@pytest.mark.slow
async def test_launching_again_in_the_tui_offers_the_edit(store, versions):
    app = AgptApp(store)
    async with app.run_test(size=(160, 40)) as pilot:
        await pilot.press("2")
        await see(app, "test-2")
        await pilot.press("c")
        await see(app, "Today's code, with your edits to mine.py", "The code that test-")
        await pilot.press("enter")
        await see(app, "Design", "✓ 1 run")
        await pilot.press("ctrl+r")
        await see(app, "Run this code?")
        assert "as it was" not in screen_text(app)
        await pilot.press("y")
        await settle(app, lambda: len(store.runs()) == 3)
    assert store.runs()[-1].config.pinned_plugins == (
        kept_code.pinned(str(Path("mine.py").absolute())),
    )


def test_running_an_experiment_from_python_says_that_its_code_is_old(versions):
    with pytest.warns(UserWarning, match="as it was at launch"):
        agpt_core.run(versions[0].experiment, wait=False, progress=False)


def test_a_checkpoint_file_takes_no_kept_code_and_tells_of_another_version(versions):
    path = model_of(versions[0]).path
    agpt_core.load(versions[0].id)
    with pytest.raises(InputError, match="Name its plugin"):
        agpt_core.load(path)
    with pytest.warns(UserWarning, match="not trained with this version"):
        agpt_core.load(path, plugins="mine.py")


@pytest.mark.slow
def test_commands_use_the_kept_code_even_in_a_rebuilt_store(store, versions, corpus):
    old = versions[0]
    as_it_was = pytest.approx(old.metrics.ppl)
    assert agpt_json("eval", old.id, corpus, "--plugin", "mine.py")["metrics"]["ppl"] == as_it_was
    Path("old.toml").write_text(agpt("presets", old.experiment).stdout, encoding="utf-8")
    assert agpt_json("run", "old.toml")[0]["metrics"]["ppl"] == as_it_was
    (today,) = agpt_json("run", old.experiment, "--current-code")
    assert today["metrics"]["ppl"] == pytest.approx(len(set(corpus.read_text())), rel=1e-3)
    Path("mine.py").unlink()
    shutil.copytree(store.home, "rebuilt", ignore=shutil.ignore_patterns("store.*", "locks", ".*"))
    rebuilt = {"AGPT_HOME": str(Path("rebuilt").absolute())}
    assert agpt_json("run", old.experiment, environment=rebuilt)[0]["metrics"]["ppl"] == as_it_was


def test_diff_and_checkout(versions):
    old, new = versions
    found = agpt_json("diff", old.id, new.experiment)
    (file,) = found["code"]
    assert (file["path"], file["status"]) == ("layers.py", "changed")
    assert file["patch"].endswith("-    return x * 1\n+    return x * 0.5\n")
    assert found["settings"] == found["data"] == []
    assert [group["verdict"] for group in found["comparison"]] == ["baseline", "worse"]
    agpt("checkout", old.id, "--out", "old")
    assert Path("old/layers.py").read_text(encoding="utf-8") == LAYERS.format(1)
    assert load_preset("old/test.toml").plugins == [str(Path("old/mine.py").absolute())]
    assert "layers.py exists" in agpt("checkout", new.id, "--out", ".", status=2).stderr
    assert not Path("test.toml").exists()


def test_a_diff_matches_arms_by_name_and_data_by_content(store, corpus):
    shutil.copy(corpus, "copy.txt")
    Path("half.txt").write_text(corpus.read_text()[:9000], encoding="utf-8")

    def runs(text, order):
        arms = {"a": Arm(), "b": Arm(settings={"model.order": order})}
        settings = {"corpus.source": str(Path(text).absolute()), "model.kind": "ngram"}
        return control.wait(store, queue(store, settings, arms=arms))

    first = runs(corpus, 2)
    moved = diff(first, runs("copy.txt", 3))
    assert (moved.settings, moved.data) == ([Change("model.order", [2], [3], "b")], [])
    cut = diff(first, runs("half.txt", 2))
    assert [change.key for change in cut.data] == ["corpus.source", "scored text"]
    assert cut.notes == ["There is no verdict: they were not scored on the same text."]


def test_code_is_freed_with_its_last_run(store, versions, monkeypatch):
    old, new = versions
    control.remove(store, [old])
    monkeypatch.setattr(kept_code, "_read", {})
    assert agpt_core.load(new.id).generate(tokens=5)
    with pytest.raises(InputError, match="code is gone"):
        kept_code.find_code(old.config.pinned_plugins[0])
    control.remove(store, [new])
    assert not list((store.home / "kept").iterdir())


def test_a_failure_leads_with_the_users_own_file_and_line(store, corpus, tmp_path):
    (run,) = control.wait(store, launch_version(store, corpus, "open('nowhere')"))
    assert run.error.startswith(f"{tmp_path / 'layers.py'}, line 2: FileNotFoundError")
    assert f'File "{tmp_path / "layers.py"}", line 2' in run.log_tail()
    assert "return x * open" in run.log_tail()


@pytest.mark.slow
def test_resumes_extensions_and_searches_use_the_kept_code(store, tiny, tmp_path, monkeypatch):
    source = "from agpt_core.plugins import schedule\nfrom rate import X\n"
    write_files(tmp_path, {"p.py": source + "schedule('mine')(lambda _: X)", "rate.py": "X = 1"})
    settings = tiny | {"train.schedule": "mine", "train.steps": 3}
    preset = Preset(name="test", settings=settings, plugins=[str(tmp_path / "p.py")], seeds=[1, 2])
    search = plan_search(preset, Overrides(), SearchOverrides({"train.lr": [0.01, 0.02]}, 2), 1)
    plan = make_plan(preset, Overrides(seeds=(1,)))
    write_files(tmp_path, {"rate.py": "1 / 0"})
    runs = control.launch(store, plan)
    control.wait(store, control.stop(store, runs))
    launch_search(store, search)
    monkeypatch.setattr(kept_code, "_read", {})
    runs = control.wait(store, control.resume(store, store.runs(runs[0].experiment)))
    add_seeds(store, runs, [2])
    add_steps(store, runs, 2)
    ended = control.wait(store, store.runs())
    assert len(ended) >= 7
    assert {run.state for run in ended} <= {"done", "pruned"}
    assert len({run.config.pinned_plugins for run in ended}) == 1
    (file,) = diff(runs[:1], queue_with_edit(store, settings, tmp_path)).code
    assert file.path == "rate.py"


def queue_with_edit(store, settings, folder):
    write_files(folder, {"rate.py": "X = 2"})
    return control.wait(store, queue(store, settings, plugins=[str(folder / "p.py")]))


MODULE = """from torch import nn
from agpt_core.plugins import torch_model
import layers

@torch_model("mine")
class Mine(nn.Embedding):
    def __init__(self, vocab_size: int):
        super().__init__(vocab_size, vocab_size)

    def forward(self, tokens):
        return layers.scaled(super().forward(tokens)) / {}
"""


@pytest.mark.slow
def test_ten_edits_of_a_module_and_its_import_launched_without_waiting(store, corpus, tmp_path):
    pytest.importorskip("torch")
    settings = {"corpus.source": str(corpus), "model.kind": "mine", "train.steps": 2}
    queued = []
    for edit in range(10):  # each edits one of the two files
        write_files(tmp_path, {"mine.py": MODULE.format(1 + (edit + 1) // 2)})
        write_files(tmp_path, {"layers.py": LAYERS.format(7 + 10 * (edit // 2))})
        queued += queue(store, settings, plugins=[str(tmp_path / "mine.py")])
    write_files(tmp_path, {"mine.py": "1 / 0", "layers.py": "1 / 0"})
    runs = control.wait(store, queued)
    assert len({group.label for group in compare(runs).groups}) == 10
    assert len({run.metrics.nll for run in runs}) == 10
    models = [agpt_core.load(run.id) for run in runs]
    for edit, run in enumerate(runs):
        found = model_of(run)
        scoring = scoring_settings(found.path, {"corpus.source": str(corpus)}, Workspace())
        scoring["corpus.source"] = str(corpus)
        scored = run_here(scoring, tmp_path / f"eval-{edit}", plugins=found.plugins)
        assert scored.metrics["nll"] == pytest.approx(run.metrics.nll)
        if edit:
            (file,) = diff([runs[edit - 1]], [run]).code
            line = f"/ {1 + (edit + 1) // 2}\n" if edit % 2 else f"* {7 + 5 * edit}\n"
            assert (file.path, file.patch[-len(line) :]) == (
                ("layers.py", "mine.py")[edit % 2],
                line,
            )
        Selection(store, [run]).checkout(tmp_path / f"out-{edit}")
    with pytest.MonkeyPatch.context() as fresh:
        fresh.setitem(os.environ, "AGPT_HOME", str(tmp_path / "fresh"))
        fresh.setattr(kept_code, "_read", {})
        fresh.setattr(kept_code, "_homes", {})
        other = Store()
        for edit in range(10):
            control.launch(other, make_plan(load_preset(f"out-{edit}/test.toml")))
        again = control.wait(other, other.runs())
        assert [run.metrics.nll for run in again] == [run.metrics.nll for run in runs]
        written = [agpt_core.load(run.id).generate(tokens=20, seed=1) for run in again]
        other.close()
    assert [model.generate(tokens=20, seed=1) for model in models] == written
