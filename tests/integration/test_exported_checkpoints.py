"""An exported checkpoint names no local folder, and loses nothing in the store that made it."""

import re

import pytest

from agpt_core.base.aliases import alias_of, keep_alias
from agpt_core.models.checkpoint import CHECKPOINT_FILE, read_checkpoint
from agpt_core.runs import control
from agpt_core.runs.reports.run_files import export_checkpoint
from tests.support import prose, queue


@pytest.mark.parametrize("name", ["out.safetensors", "out.model"])
def test_only_its_own_store_knows_its_paths(store, tiny, tmp_path, monkeypatch, name):
    corpus = tmp_path / "private" / 'é "notes".txt'
    corpus.parent.mkdir()
    corpus.write_text(prose(20_000), encoding="utf-8")
    (run,) = control.wait(store, queue(store, tiny | {"corpus.source": str(corpus)}))
    export_checkpoint(run, tmp_path / name)
    for file in tmp_path.glob("out.*"):
        assert b"private" not in file.read_bytes()
    own = read_checkpoint(run.folder / CHECKPOINT_FILE).description
    here = read_checkpoint(tmp_path / name).description
    assert here.provenance == own.provenance
    assert here == own or name == "out.model"
    monkeypatch.setenv("AGPT_HOME", str(tmp_path / "other"))
    (exposure,) = read_checkpoint(tmp_path / name).description.provenance.exposures
    assert exposure.corpus.source == alias_of(str(corpus))
    assert exposure.sketch == own.provenance.exposures[0].sketch


def test_a_store_that_cannot_be_written_still_gives_an_alias(home):
    home.mkdir(parents=True, exist_ok=True)
    (home / "aliases").touch()
    assert re.fullmatch(r"/elsewhere/\w+/a\.txt", keep_alias("/private/a.txt"))
