"""`agpt_core.load`, beside the commands that do the same."""

import re
import subprocess
import sys

import numpy as np
import pytest

import agpt_core
from agpt_core.base.errors import InputError
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.runs import control
from tests.support import ROOT, agpt, agpt_json, prose, queue, run_here


@pytest.fixture
def trained(tiny, tmp_path):
    """Trains a model in this process, and returns its checkpoint."""

    def trained(**settings):
        run_here(tiny | settings, tmp_path / "run")
        return tmp_path / "run" / CHECKPOINT_FILE

    return trained


def test_importing_the_package_loads_no_numerics():
    code = "import sys, agpt_core; print({'numpy', 'numba', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_run_scores_and_generates_as_the_commands_do(store, tiny, tmp_path):
    (run,) = control.wait(store, queue(store, tiny))
    text = prose(3000, seed=1).replace("a", "ß", 2)
    (tmp_path / "other.txt").write_text(text, encoding="utf-8")
    expected = agpt_json("eval", run.id, "other.txt")["metrics"]
    model = agpt_core.load(run.id)
    scores = model.score(text)
    assert (len(scores), scores.left_out) == (expected["positions"], 2)
    assert (scores.ppl, scores.bpc) == pytest.approx((expected["ppl"], expected["bpc"]))
    assert "".join(token for token, _ in scores) == text.replace("ß", "")
    printed = agpt("generate", run.id, "--prompt", "the", "--tokens", 40, "--top-k", 5).stdout
    assert printed == "the" + model.generate("the", 40, top_k=5) + "\n"


def test_a_file_needs_no_store_and_any_spelling_of_a_text_scores_alike(trained, home):
    model = agpt_core.load(trained(**{"corpus.tokenizer": "byte"}))
    scores = model.score("é三\n<|endoftext|>")
    assert scores.tokens == ["", "é", "", "", "三", "\n", *"<|endoftext|>"]  # it has no documents
    assert list(model.score("\ufeffe\u0301三\r\n<|endoftext|>")) == list(scores)
    assert model.score("t").nll.tolist() == model.score("te").nll[:1].tolist()
    assert not (home / "store.sqlite").exists()
    with pytest.raises(InputError, match="no token"):
        model.score("")
    with pytest.raises(InputError, match="no checkpoint at"):
        agpt_core.load("missing.safetensors")


def test_the_torch_module_gives_the_same_losses(trained):
    torch = pytest.importorskip("torch")
    model = agpt_core.load(trained())
    text = prose(16)
    tokens = torch.tensor(model.encode(text))
    assert model.decode(tokens) == text
    logits = model.to_torch()(tokens[None])[0, :-1]
    losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
    np.testing.assert_allclose(losses.detach(), model.score(text).nll[1:], atol=1e-4)


def test_a_plugins_file_opens_only_with_its_plugin_named(corpus, tmp_path):
    plugin = ROOT / "docs" / "examples" / "unigram.py"
    agpt(
        "train", corpus, "--plugin", plugin, "--set", "model.kind=unigram", "--out", "u.safetensors"
    )
    code = f"""
import agpt_core, pytest
with pytest.raises(Exception, match="Name its plugin"):
    agpt_core.load("u.safetensors")
print(*agpt_core.load("u.safetensors", plugins={str(plugin)!r}).score("eee").nll)
"""
    losses = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert (len(losses), len(set(losses))) == (3, 1)


def test_the_page_works_as_printed(tmp_path):
    pytest.importorskip("transformers")
    page = (ROOT / "docs" / "models-elsewhere.md").read_text(encoding="utf-8")
    train, export = re.findall(r"^agpt (.*)", page.partition("## In transformers")[2], re.MULTILINE)
    agpt(*train.split(), "--steps", 5)
    agpt(*export.split())
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(code, {})
    agpt_core.load("train-1.1").export_hf("again")
    for path in (tmp_path / "my-model").iterdir():
        assert path.read_bytes() == (tmp_path / "again" / path.name).read_bytes()
