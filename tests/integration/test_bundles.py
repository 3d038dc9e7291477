import json
import shutil
import struct
import zipfile
from pathlib import Path

import pytest

from agpt_core.base.errors import InputError
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.comparison import compare
from agpt_core.runs.notes import annotate
from agpt_core.runs.reports.bundles import import_bundle, write_bundle
from agpt_core.runs.reports.export import export_runs
from agpt_core.runs.reports.selection import Selection
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import model_of
from tests.support import ROOT, agpt, agpt_json, losses, queue, weights
from tests.support.made_up import add_experiment

ARMS = {"real": {}, "wrap": {"synth.method": "wrap"}}


@pytest.fixture
def fresh(tmp_path):
    store = Store(tmp_path / "fresh")
    yield store
    store.close()


@pytest.fixture
def bundle(store, tmp_path):
    runs = add_experiment(store, ARMS, lambda arm, _, seed: len(arm) + seed / 10, steps=20)
    write_bundle(store, runs, tmp_path / "a.agpt", checkpoints=False)
    return tmp_path / "a.agpt"


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repack(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def edit_manifest(path, change):
    entries = unpacked(path)
    manifest = json.loads(entries["bundle.json"])
    change(manifest)
    repack(path, entries | {"bundle.json": json.dumps(manifest)})


def first_run(manifest):
    return manifest["experiments"][0]["runs"][0]


@pytest.mark.slow
def test_a_study_goes_to_a_fresh_store_whole_and_once(store, fresh, tiny, corpus, tmp_path):
    arms = {"small": {}, "ngram": {"settings": {"model.kind": "ngram", "model.order": 2}}}
    runs = control.wait(store, queue(store, tiny, seeds=[1, 2], arms=arms))
    annotate(store, store.experiment("test-1"), name="paper", remark=f"On {corpus}, as agreed.")
    there = {"AGPT_HOME": str(fresh.home)}
    agpt("export", "test-1", "--out", "small.agpt")
    agpt("export", "test-1", "--out", "whole.agpt", "--checkpoints")

    for content in unpacked(tmp_path / "whole.agpt").values():
        assert str(tmp_path).encode() not in content
        assert str(Path.home()).encode() + b"/" not in content
        assert corpus.read_bytes()[100:130] not in content

    assert "Imported 3 runs" in agpt("import", "small.agpt", environment=there).stdout
    assert agpt("compare", "paper", environment=there).stdout == agpt("compare", "paper").stdout
    assert losses(fresh, "test-1.1") == losses(store, "test-1.1")
    assert fresh.experiment("test-1").remark == "On corpus.txt, as agreed."

    added = import_bundle(fresh, tmp_path / "whole.agpt")
    assert (added.new_runs, added.new_checkpoints) == (0, 3)
    assert weights(added.runs[0].folder) == weights(runs[0].folder)
    scored = agpt_json("eval", "test-1.1", corpus, environment=there)
    assert (scored["metrics"]["nll"], scored["metrics"]["seen"]) == (runs[0].metrics.nll, "unseen")

    for home in (store, fresh):
        before = home.runs()
        again = import_bundle(home, tmp_path / "whole.agpt")
        assert (again.new_runs, again.new_checkpoints, home.runs()) == (0, 0, before)

    # A seed that the reader adds, on a copy of the corpus, joins the imported ones.
    refusal = agpt("extend", "test-1", "--seeds", "3", environment=there, status=2).stderr
    assert "agpt run test-1 --corpus FILE" in refusal
    shutil.copy(corpus, tmp_path / "mine.txt")
    options = ["--corpus", "mine.txt", "--arm", "small", "--seeds", "3"]
    agpt("run", "test-1", *options, environment=there)
    pooled = compare([run for run in fresh.runs() if run.arm == "small"]).groups
    assert [len(group.runs) for group in pooled] == [3]


def test_ids_that_are_taken_stay_with_their_runs(fresh, bundle):
    own = add_experiment(fresh, ARMS, lambda *_: 9, seeds=(7,))
    imported = import_bundle(fresh, bundle)
    assert imported.experiments == ["study-2"]
    assert fresh.runs("study-1") == own


def test_a_later_bundle_adds_only_its_new_runs(store, fresh, bundle, tmp_path):
    write_bundle(store, store.runs()[:2], tmp_path / "early.agpt", checkpoints=False)
    assert import_bundle(fresh, tmp_path / "early.agpt").new_runs == 2
    assert import_bundle(fresh, bundle).new_runs == 4
    tables = [export_runs(Selection(home, home.runs()), None) for home in (store, fresh)]
    assert tables[0] == tables[1]


def test_the_store_of_the_first_release_can_be_bundled(fresh, tmp_path):
    shutil.copytree(ROOT / "tests" / "released" / "0.1.0" / "home", tmp_path / "released")
    old = Store(tmp_path / "released")
    write_bundle(old, old.runs(), tmp_path / "a.agpt", checkpoints=True)
    assert b"/srv/lab" not in b"".join(unpacked(tmp_path / "a.agpt").values())
    import_bundle(fresh, tmp_path / "a.agpt")
    tables = [export_runs(Selection(home, home.runs("study-1")), None) for home in (old, fresh)]
    assert tables[0] == tables[1]
    assert read_checkpoint(fresh.run("study-1.4").folder / CHECKPOINT_FILE).model()


@pytest.mark.parametrize("is_relative", [False, True])
def test_a_bundle_cannot_choose_code_to_run(fresh, bundle, tmp_path, is_relative):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("open('ran', 'w')", encoding="utf-8")
    named = plugin.name if is_relative else str(plugin)

    def name_the_plugin(manifest):
        (experiment,) = manifest["experiments"]
        experiment["preset"]["plugins"] = [named]
        experiment["scheduler"] = "tcp://127.0.0.1:1"
        first_run(manifest)["state"] = "stopped"
        first_run(manifest)["launcher"] = {"python": named, "environment": {}}
        if not is_relative:
            first_run(manifest)["config"] |= {"plugins": [named], "checksums": {named: "0" * 64}}

    edit_manifest(bundle, name_the_plugin)
    (run, *_) = import_bundle(fresh, bundle).runs
    assert (run.launcher, fresh.experiment("study-1").scheduler) == (None, None)
    run.folder.mkdir(parents=True, exist_ok=True)
    (run.folder / CHECKPOINT_FILE).touch()
    assert model_of(run).plugins == ()
    agpt("run", "study-1", status=2, environment={"AGPT_HOME": str(fresh.home)})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("plugins", [{"plugin.py": 0}, "p"])
def test_plugins_that_are_no_list_cannot_name_a_local_file(fresh, bundle, plugins):
    edit_manifest(bundle, lambda manifest: first_run(manifest)["config"].update(plugins=plugins))
    with pytest.raises(InputError, match="not a list of paths"):
        import_bundle(fresh, bundle)
    assert not fresh.runs()


def test_a_checkout_of_an_import_stays_in_its_folder(fresh, bundle, tmp_path):
    edit_manifest(bundle, lambda manifest: manifest["experiments"][0]["preset"].update(name="../x"))
    written = Selection(fresh, import_bundle(fresh, bundle).runs).checkout(tmp_path / "out")
    assert written == [tmp_path / "out" / "x.toml"]


def test_a_lost_environment_travels(store, fresh, bundle):
    store.update("study-1.1", {"environment_lost": True})
    write_bundle(store, store.runs(), bundle, checkpoints=False)
    assert [run.environment_lost for run in import_bundle(fresh, bundle).runs][:2] == [True, False]


def flip_a_bit(path):
    with zipfile.ZipFile(path) as archive:
        entry = archive.getinfo("runs/5/curve-0.bin")
    content = bytearray(path.read_bytes())
    content[entry.header_offset + 30 + len(entry.filename) + entry.compress_size // 2] ^= 1
    path.write_bytes(content)


def understate_a_size(path):
    repack(path, unpacked(path) | {"runs/0/curve-0.bin": bytes(12_000_000)})
    path.write_bytes(
        path.read_bytes().replace(struct.pack("<I", 12_000_000), struct.pack("<I", 12))
    )


def with_entry(name, content=b"x"):
    return lambda path: repack(path, unpacked(path) | {name: content})


def with_run(**changes):
    return lambda path: edit_manifest(path, lambda manifest: first_run(manifest).update(changes))


def with_a_broken_checkpoint(path):
    with_run(has_checkpoint=True)(path)
    with_entry("runs/0/model.safetensors")(path)


SPOILED = {
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
    "a flipped bit": (flip_a_bit, "damaged"),
    "no zip": (lambda path: path.write_text("hello", encoding="utf-8"), "not a bundle"),
    "another zip": (lambda path: repack(path, {"a.txt": "a"}), "no bundle.json"),
    "no JSON": (with_entry("bundle.json", b"\xff{"), "cannot be read"),
    "newer": (lambda path: edit_manifest(path, lambda m: m.update(format=2)), "newer agpt"),
    "oversized": (with_entry("runs/0/curve-0.bin", bytes(60_000_000)), "too large"),
    "larger than it says": (understate_a_size, "damaged"),
    "an entry above": (with_entry("../outside.txt"), "does not belong"),
    "an absolute entry": (with_entry("/outside.txt"), "does not belong"),
    "a missing entry": (with_run(has_checkpoint=True), "lacks runs/0"),
    "a broken checkpoint": (with_a_broken_checkpoint, "checkpoint"),
    "a queued run": (with_run(state="queued"), "state is wrong"),
    "no settings": (with_run(config={}), "do not fit"),
    "a word for a score": (with_run(metrics={"ppl": "low", "protocol": "heldout"}), "do not fit"),
}


@pytest.mark.parametrize("kind", SPOILED)
def test_a_spoiled_bundle_is_refused_with_nothing_written(fresh, bundle, tmp_path, kind):
    spoil, message = SPOILED[kind]
    spoil(bundle)
    before = set(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=message):
        import_bundle(fresh, bundle)
    assert (fresh.experiments(), fresh.runs(), set(tmp_path.rglob("*"))) == ([], [], before)
