"""Ids that never come back, inputs that outlive their runs, names, and removal."""

import os
import shutil
import signal
import threading
import time
import tomllib
from pathlib import Path

import pytest

from agpt_core.base.errors import InputError
from agpt_core.experiment.outcome import Outcome
from agpt_core.experiment.plan import Overrides, make_plan
from agpt_core.experiment.presets import Arm, Preset, load_preset, parse_preset
from agpt_core.experiment.search import SearchOverrides, plan_search
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs import control, extension
from agpt_core.runs.comparison import compare
from agpt_core.runs.extension import add_seeds, add_steps
from agpt_core.runs.notes import annotate
from agpt_core.runs.queue.processes import open_store
from agpt_core.runs.reports.bundles import PathRedactor, import_bundle, write_bundle
from agpt_core.runs.reports.export import export_runs
from agpt_core.runs.reports.pinned import winning_preset
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.search import launch_search
from agpt_core.runs.store import Store, removal
from agpt_core.runs.store.lookup import model_of
from tests.support import ROOT, queue
from tests.support.in_process import drive, execute, start_no_process, tune, work
from tests.support.made_up import add_experiment


@pytest.fixture(autouse=True)
def _in_process(monkeypatch):
    start_no_process(monkeypatch)


@pytest.fixture
def tiny(tiny):
    return tiny | {"train.steps": 5}


def finished(store, runs):
    work(store)
    runs = [store.run(run.id) for run in runs]
    assert [run.error for run in runs if run.state != "done"] == []
    return runs


def again(store, name):
    return finished(
        store, control.launch(store, make_plan(control.preset_or_experiment(store, name)))
    )


def lose(store):
    store.path.unlink()
    store.reopen()


def size_of(folder, pattern="**/*"):
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def findings(store, search):
    return Selection(store, store.runs(search)).only_search()[0]


def story(store, search):
    return [(run.arm, run.point, run.state, run.metrics.nll) for run in store.runs(search)]


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_removed_id_never_comes_back(store, tiny, is_lost):
    first, second = finished(store, queue(store, tiny, seeds=[1, 2]))
    weights = (second.folder / CHECKPOINT_FILE).read_bytes()
    (scored,) = finished(store, queue(store, tiny | {"model.init": second.id, "train.steps": 0}))
    control.remove(store, [second, *finished(store, queue(store, tiny))])
    if is_lost:
        lose(store)
    (further,) = finished(store, add_steps(store, [first], 20))
    assert further.id == "test-1.3"
    assert queue(store, tiny)[0].id == "test-4.1"
    control.remove(store, [further])
    assert model_of(store.run(scored.id)).path.read_bytes() == weights


def test_a_preset_and_a_paused_search_keep_their_start_until_they_go(store, tiny):
    parents = finished(store, queue(store, tiny, seeds=[1, 2]))
    ids = [run.id for run in parents]
    children = finished(store, queue(store, tiny, sweep={"model.init": ids}))
    space = {"model.init": ids, "train.lr": "1e-3..1e-1:log"}
    unbroken = tune(store, tiny | {"model.init": ids[0]}, space)
    work(store)
    paused = tune(store, tiny | {"model.init": ids[0]}, space)
    control.stop(store, store.runs(paused))
    control.remove(store, [*parents, children[1]])
    lose(store)
    control.resume(store, store.runs(paused))
    work(store)
    assert story(store, paused) == story(store, unbroken)
    scores = [run.metrics.nll for run in children]
    assert [run.metrics.nll for run in again(store, "test-2")] == scores
    for text in (
        Selection(store, children[:1]).preset(),
        winning_preset([findings(store, paused)]),
    ):
        assert make_plan(parse_preset(text, "printed", Path.cwd())).runs
    control.remove(store, store.runs())
    assert not list(store.home.glob("kept/*"))


@pytest.mark.parametrize("start", ["start.safetensors", f"home/runs/test-1.1/{CHECKPOINT_FILE}"])
def test_a_checkpoint_file_that_is_overwritten_changes_no_run(store, tiny, start):
    first, second = finished(store, queue(store, tiny, seeds=[1, 2]))
    shutil.copy(first.folder / CHECKPOINT_FILE, "start.safetensors")
    queued = queue(store, tiny | {"model.init": start, "train.steps": 0})
    shutil.copy(second.folder / CHECKPOINT_FILE, start)
    scored = [*finished(store, queued), *again(store, "test-2")]
    assert [run.metrics.nll for run in scored] == [first.metrics.nll] * 2


def test_a_sample_outlives_its_run(store, tiny):
    sampling = {"until": "sample", "synth.method": "wrap", "synth.tokens": 2000}
    (sampled,) = finished(store, queue(store, tiny | sampling))
    from_file = tiny | {"synth.method": "file", "synth.path": sampled.id}
    (before,) = finished(store, queue(store, from_file))
    queued = queue(store, from_file)
    control.remove(store, [sampled])
    for run in (*finished(store, queued), *again(store, before.experiment)):
        assert (run.metrics.nll, run.metrics.seen) == (before.metrics.nll, "unseen")


@pytest.mark.parametrize("has_own_copy", [False, True])
def test_records_of_format_4_keep_their_inputs_too(store, tiny, has_own_copy):
    (parent,) = finished(store, queue(store, tiny))
    start = tiny | {"model.init": parent.id}
    first, second = finished(store, queue(store, start, seeds=[1, 2]))
    store.update_experiment(first.experiment, {"inputs": {}})
    shutil.rmtree(store.home / "kept")
    for run in (first, second):
        store.update(run.id, {"inputs": {}})
        if has_own_copy:
            shutil.copytree(parent.folder, run.folder / "inputs" / parent.id)
    if has_own_copy:
        shutil.rmtree(parent.folder)
    control.remove(store, [parent, first])
    assert again(store, first.experiment)[0].metrics.nll == first.metrics.nll
    control.remove(store, [second])
    assert finished(store, add_seeds(store, store.runs("test-3"), [3]))


def test_a_released_store_goes_on_counting_from_its_last_ids(tmp_path):
    shutil.copytree(ROOT / "tests/released/0.2.0/home", tmp_path / "old")
    store = Store(tmp_path / "old")
    last = int(store.experiments()[-1].id.rpartition("-")[2])
    control.remove(store, store.runs())
    lose(store)
    assert add_experiment(store, {"a": {}}, lambda *_: 7)[0].id == f"study-{last + 1}.1"


def test_a_name_serves_as_an_id_and_labels_rows(store, tiny, tmp_path):
    first, second = finished(store, queue(store, tiny, seeds=[1, 2]))
    annotate(store, first, name="base v1.5")
    runs = finished(store, queue(store, tiny, sweep={"model.init": ["base v1.5", second.id]}))
    labels = ["default init=base v1.5", "default init=test-1.2"]
    assert [run.config.init for run in runs] == [str(model_of(r).path) for r in (first, second)]
    assert sorted(group.label for group in compare(runs).groups) == labels
    (tmp_path / "named.toml").write_text('model.init = "base v1.5"', encoding="utf-8")
    assert make_plan(load_preset("named.toml")).runs[0].config.init == runs[0].config.init
    annotate(store, store.experiment("test-2"), name="tuned")
    control.remove(store, [first])
    assert [run.metrics.nll for run in again(store, "tuned")] == [r.metrics.nll for r in runs]
    more = finished(store, add_seeds(store, runs, [7]))
    assert sorted(group.label for group in compare(more).groups) == labels
    with pytest.raises(InputError, match="nothing is no file"):
        queue(store, tiny | {"model.init": "nothing"})


def test_an_experiment_s_name_tells_its_row_apart_and_names_the_baseline(store):
    runs = []
    for name, init in (("before", "a"), ("after", "b")):
        added = add_experiment(store, {"a": {}}, lambda *_: 7)
        annotate(store, store.experiment(added[0].experiment), name=name)
        for run in store.runs(added[0].experiment):  # one path, whose file was replaced
            run.config.settings["model.init"] = "/start.model"
            run.config.checksums["/start.model"] = init
            runs.append(run)
    groups = compare(runs, "after").groups
    assert {group.label.split()[-1]: group.is_baseline for group in groups} == {
        "(before)": False,
        "(after)": True,
    }


def test_a_relative_path_starts_at_the_caller_s_folder(store, tiny, corpus, monkeypatch):
    plan = make_plan(Preset(name="test", settings=tiny), Overrides({"corpus.source": corpus.name}))
    runs = control.launch(store, plan)
    monkeypatch.chdir(store.home)
    assert finished(store, runs)[0].config.corpus == str(corpus)


def test_the_exported_winner_is_the_confirmed_one(store, tiny):
    search = tune(store, tiny)
    work(store)
    confirmed = store.runs(search)[-1].config.settings["train.lr"]
    control.remove(store, [findings(store, search).best])
    exported = tomllib.loads(winning_preset([findings(store, search)]))
    assert exported["train"]["lr"] == confirmed != findings(store, search).best.point["train.lr"]


@pytest.mark.parametrize("moment", ["trial", "proposal", "trial, restored at once"])
def test_a_corpus_that_changes_for_a_while_changes_no_trial(store, tiny, corpus, moment):
    unbroken = tune(store, tiny)
    work(store)
    search = tune(store, tiny)
    work(store, turns=1)
    text = corpus.read_bytes()
    if moment == "proposal":
        execute(store, store.runs(search)[-1])
    corpus.write_bytes(text + b"More.")
    if moment != "proposal":
        assert execute(store, store.runs(search)[-1]).state == "failed"
    if moment != "trial, restored at once":
        drive(store, search)
        assert store.experiment(search).search_state == "failed"
    corpus.write_bytes(text)
    control.resume(store, store.runs(search))
    work(store)
    assert story(store, search) == story(store, unbroken)


def test_a_bundle_of_the_finished_search_finishes_the_imported_one(store, tiny, tmp_path):
    other = Store(tmp_path / "other")
    search = tune(store, tiny)
    work(store, turns=1)
    control.stop(store, store.runs(search))
    write_bundle(store, store.runs(search), Path("stopped.agpt"), checkpoints=False)
    control.resume(store, store.runs(search))
    work(store)
    annotate(store, store.experiment(search), remark="Theirs.")
    write_bundle(store, store.runs(search), Path("done.agpt"), checkpoints=False)
    import_bundle(other, Path("stopped.agpt"))
    annotate(other, other.experiment(search), remark="Mine.")
    for bundle in ("done.agpt", "stopped.agpt", "done.agpt"):
        import_bundle(other, Path(bundle))
        assert story(other, search) == story(store, search)
        imported = other.experiment(search)
        assert (imported.search_state, imported.remark) == ("done", "Mine.\nTheirs.")
    assert findings(other, search).search.winner == findings(store, search).winner


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("Cannot read /home/a b/x.txt: gone.", "Cannot read …/x.txt: gone."),
        ("See /Users/Mary Ann Lee/My Texts/x and /srv/y", "See …/x and …/y"),
        (r"In C:\Program Files (x86)\a b\x.txt", "In …/x.txt"),
        (r"In \\server\share\x.txt or file:///srv/a/y", "In …/x.txt or …/y"),
        ("No such file: '/srv/one two three/x'", "No such file: '…/x'"),
        ("/srv/a.txt has train/test", "…/a.txt has train/test"),
        ("/srv/x and/or 3/4 of it", "…/x and/or 3/4 of it"),
        (r"$\alpha\beta$, \frac{a}{b}/c/d and a\\b\c", None),
        ("https://example.org/a/b, /tmp and 1 / 2 / 3", None),
    ],
)
def test_a_bundle_hides_folders_and_keeps_other_text(text, redacted):
    assert PathRedactor().prose(text) == (redacted or text)


def test_a_bundle_hides_any_folder_that_exists(tmp_path):
    (tmp_path / "my secret old texts").mkdir()
    assert PathRedactor().prose(f"In {tmp_path}/my secret old texts/x, a/b") == "In …/x, a/b"


def meanwhile(monkeypatch, action):
    """Have `action` happen while the next `extend` checks its inputs."""
    checked_runs = extension.checked_runs

    def interrupted(*arguments, **options):
        monkeypatch.setattr(extension, "checked_runs", checked_runs)
        action()
        return checked_runs(*arguments, **options)

    monkeypatch.setattr(extension, "checked_runs", interrupted)


def test_extensions_at_once_lose_no_seed(store, tiny, monkeypatch):
    runs = queue(store, tiny, seeds=[1])
    meanwhile(monkeypatch, lambda: add_seeds(Store(), runs, [2, 3]))
    add_seeds(store, runs, [3, 4])
    assert [run.seed for run in store.runs()] == store.experiments()[0].preset["seeds"]
    assert [run.seed for run in store.runs()] == [1, 2, 3, 4]


@pytest.mark.parametrize(("extend", "more"), [(add_seeds, [2]), (add_steps, 5)])
def test_extending_what_is_removed_meanwhile_says_so(store, tiny, monkeypatch, extend, more):
    runs = finished(store, queue(store, tiny))
    meanwhile(monkeypatch, lambda: control.remove(Store(), runs))
    with pytest.raises(InputError, match=r"test-1\.1 has been removed"):
        extend(store, runs, more)
    assert not store.runs()


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_interrupted_removal_is_finished_by_the_next_command(store, monkeypatch, is_lost):
    empty = size_of(store.home, "store.sqlite*")
    runs = add_experiment(store, {"a": {}}, lambda *_: 7, seeds=range(30), steps=2000)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(removal.shutil, "rmtree", interrupt)
        with pytest.raises(KeyboardInterrupt):
            control.remove(store, runs[1:])
    assert size_of(store.home, "store.sqlite*") > empty + 700_000
    if is_lost:
        lose(store)
    assert open_store().ids() == [path.name for path in store.home.glob("runs/*")] == ["study-1.1"]
    assert size_of(store.home, "store.sqlite*") < empty + 300_000


def test_an_experiment_s_missing_record_is_written_with_a_run_s(store):
    runs = add_experiment(store, {"a": {}}, lambda *_: 7)
    shutil.rmtree(store.home / "experiments")
    annotate(store, runs[0], name="mine")
    lose(store)
    assert store.ids() == [run.id for run in runs]


def test_a_run_s_record_does_not_grow_with_its_experiment(store):
    few, many = (add_experiment(store, {"a": {}}, lambda *_: 7, seeds=range(n)) for n in (1, 100))
    assert size_of(many[0].folder) == pytest.approx(size_of(few[0].folder), abs=10)


@pytest.mark.parametrize("cause", ["opened before a rebuild", "a damaged record"])
def test_a_store_that_lacks_a_run_leaves_its_kept_files(store, tiny, cause):
    (parent,) = finished(store, queue(store, tiny))
    if cause == "opened before a rebuild":
        store.path.unlink()
    current = Store()
    (child,) = queue(current, tiny | {"model.init": parent.id})
    if cause == "a damaged record":
        (store.home / "experiments" / "test-2.json").write_bytes(b"")
        lose(store)
    control.remove(store, [parent])
    assert len(list(store.home.glob(f"kept/{child.inputs[child.config.init]}/*/*"))) == 1
    assert not Store().run(parent.id)


def test_a_name_never_stands_for_a_run_of_another_store(store, tiny, tmp_path):
    other = Store(tmp_path / "other")
    finished(store, queue(store, tiny))
    (own,) = finished(other, queue(other, tiny, seeds=[5]))
    with pytest.raises(InputError, match="names a run of the store at"):
        queue(other, tiny | {"model.init": own.id})
    assert queue(other, tiny | {"model.init": str(own.folder / CHECKPOINT_FILE)})


@pytest.mark.skipif(os.name == "nt", reason="It sends a signal.")
def test_an_interrupt_while_waiting_for_the_store_leaves_no_open_transaction(store):
    (run,) = add_experiment(store, {"a": {}}, lambda *_: 7, seeds=[1])
    is_locked = threading.Event()

    def interrupt_while_writing():
        with Store().writing():
            is_locked.set()
            time.sleep(0.3)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def wait_to_write():
        is_locked.wait()
        annotate(store, run, name="lost")
        time.sleep(60)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    (thread := threading.Thread(target=interrupt_while_writing)).start()
    with pytest.raises(KeyboardInterrupt):
        wait_to_write()
    thread.join()
    signal.signal(signal.SIGINT, before)
    annotate(store, run, name="kept")
    assert Store().run(run.id).name == "kept"


def test_a_bundle_hides_the_folders_of_inputs_that_are_gone():
    redactor = PathRedactor()
    redactor.path("/srv/my secret old texts/models/net.py")
    text = "/srv/my secret old texts/lib/layers.py:3 and /mnt/srv/my secret old texts/models/net.py"
    assert redactor.prose(text) == "…/layers.py:3 and …/net.py"


def tune_each_arm(store, tiny, metric=None, **other):
    arms = {"a": Arm(), "b": Arm(settings=other)}
    preset = Preset(name="arms", seeds=[1, 2], settings=tiny, arms=arms)
    wanted = SearchOverrides({"train.lr": "1e-3..1e-1:log"}, 2, metric, each_arm=True)
    return launch_search(store, plan_search(preset, Overrides(), wanted, workers=1))[0].experiment


@pytest.mark.parametrize("metric", [None, "ppl", "bpc"])
def test_arms_with_different_tokenizers_are_searched_through_a_stop(store, tiny, metric):
    search = tune_each_arm(store, tiny, metric, **{"corpus.tokenizer": "byte"})
    work(store, turns=2)
    control.stop(store, store.runs(search))
    control.resume(store, store.runs(search))
    work(store)
    assert store.experiment(search).search_error is None
    assert [run.arm for run in store.runs(search) if run.state == "done"] == list("aabbabab")


def test_the_legend_of_several_arms_trials_gives_no_one_arm_s_score(store, tiny):
    search = tune_each_arm(store, tiny, **{"model.mlp": "gelu"})
    work(store)
    export_runs(Selection(store, store.runs(search)), Path("trials.svg"), what="search")
    assert ">best<" in Path("trials.svg").read_text(encoding="utf-8")


def test_an_arm_whose_trials_all_failed_is_tried_again_on_resuming(store, tiny):
    search = tune_each_arm(store, tiny, **{"model.mlp": "gelu"})
    while store.searching():
        for run in store.in_state("queued"):
            if run.arm == "a":
                execute(store, run)
            store.end(run.id, Outcome("failed", "Out of memory."), if_state=["queued"])
        drive(store, search)
    assert "No trial of b" in store.experiment(search).search_error
    control.resume(store, store.runs(search))
    work(store)
    assert store.experiment(search).search_state == "done"


def test_a_removed_arm_does_not_take_the_format_of_those_that_are_left(store):
    arms = {"table": {}, "raw": {"corpus.format": "text"}}
    _, raw = add_experiment(store, arms, lambda *_: 7, seeds=[1])
    plan = make_plan(store.experiment("study-1").pinned_preset([raw]))
    formats = {run.arm: run.config.corpus.format for run in plan.runs}
    assert formats == {"table": None, "raw": "text"}
