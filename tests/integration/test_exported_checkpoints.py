"""Checkpoints and sidecars name no local folder, and lose nothing in the store that made them."""

import shutil

import pytest

from agpt_core.base.aliases import alias_of, resolve_aliases, with_aliases
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.from_files import training_settings
from agpt_core.experiment.outcome import SAMPLE_FILE
from agpt_core.models.checkpoint import CHECKPOINT_FILE, peek_checkpoint, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.extension import add_steps
from agpt_core.runs.reports.run_files import export_checkpoint, export_sample
from agpt_core.runs.store import Store
from agpt_core.text.records import record_path
from tests.support import prose, queue


@pytest.fixture
def private(tmp_path):
    corpus = tmp_path / "private" / 'é "notes".txt'
    corpus.parent.mkdir()
    corpus.write_text(prose(20_000), encoding="utf-8")
    return str(corpus)


def test_only_its_own_store_knows_a_checkpoints_paths(store, tiny, private, tmp_path, monkeypatch):
    (run,) = control.wait(store, queue(store, tiny | {"corpus.source": private}))
    own = run.folder / CHECKPOINT_FILE
    copies = [tmp_path / name for name in ("out.safetensors", "out.model", "out.copy")]
    for copy in copies[:2]:
        export_checkpoint(run, copy)
    shutil.copy(own, copies[2])
    assert not any(b"private" in file.read_bytes() for file in tmp_path.glob("out.*"))
    provenance = read_checkpoint(own).description.provenance
    assert all(read_checkpoint(copy).description.provenance == provenance for copy in copies)
    monkeypatch.setenv("AGPT_HOME", str(tmp_path / "other"))
    for read in (read_checkpoint, peek_checkpoint):
        assert read(own).description.config["corpus"]["source"] == private
    assert not peek_checkpoint(own).tensors.popitem()[1].size  # it needed no full read
    for copy in copies:
        (exposure,) = read_checkpoint(copy).description.provenance.exposures
        assert exposure.corpus.source == alias_of(private)
        assert exposure.sketch == provenance.exposures[0].sketch


def test_a_sample_finds_its_source_by_its_store_or_by_content(
    store, private, tmp_path, monkeypatch
):
    settings = {"until": "sample", "synth.method": "wrap", "synth.tokens": 2000}
    (run,) = control.wait(store, queue(store, settings | {"corpus.source": private}))
    out = tmp_path / "out.txt"
    export_sample(run, out)
    for sample in (out, run.folder / SAMPLE_FILE):
        assert b"private" not in record_path(sample).read_bytes()
    here = training_settings(str(out), None, {}, Workspace())
    assert here["corpus.source"] == private
    monkeypatch.setenv("AGPT_HOME", str(tmp_path / "other"))
    assert training_settings(str(out), private, {}, Workspace()) | {"eval.corpus": None} == here


def test_a_store_rebuilt_without_its_aliases_trains_further(store, home, tiny, private):
    (run,) = control.wait(store, queue(store, tiny | {"corpus.source": private}))
    shutil.rmtree(home / "aliases")
    for file in home.glob("store.sqlite*"):
        file.unlink()
    rebuilt = Store(home)
    (child,) = control.wait(rebuilt, add_steps(rebuilt, rebuilt.runs(run.experiment), 2))
    assert (child.state, child.metrics.steps) == ("done", run.metrics.steps + 2)
    assert (
        read_checkpoint(run.folder / CHECKPOINT_FILE).description.config["corpus"]["source"]
        == private
    )


def test_only_paths_get_aliases_and_a_damaged_one_is_written_again(home, private, tmp_path):
    others = {"tokenizer": {"symbols": "/012"}, "provenance": {"sketch": [{"hashes": "/a+b"}]}}
    stored = others | {"config": {"checksums": {private: "0"}, "plugins": [private], "cut": "/"}}
    stored["model"] = {"table": private, "pattern": "/no-such/folder"}
    aliased = with_aliases(stored)
    assert aliased["model"]["pattern"] == "/no-such/folder"
    assert aliased == aliased | others == with_aliases(aliased)
    assert "private" not in str(aliased)
    (kept,) = (home / "aliases").iterdir()
    kept.write_bytes(b"/another/a.txt")
    assert resolve_aliases(aliased, tmp_path) == aliased
    assert resolve_aliases(with_aliases(stored), tmp_path) == stored


def test_a_store_that_cannot_be_written_still_gives_an_alias(home, private):
    home.mkdir(parents=True, exist_ok=True)
    (home / "aliases").touch()
    assert with_aliases({"corpus": private}) == {"corpus": alias_of(private)}
