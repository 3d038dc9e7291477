"""The examples in the docstrings of models, layers, tries and synthesis methods run as shown."""

import doctest
import importlib
from pathlib import Path

import pytest

from agpt_core.models.checkpoint import Checkpoint, Description
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.text.tokenizers import CharTokenizer
from tests.support import ROOT

PATTERNS = ["models/**/*", "nn/*", "synthesis/*", "trie/*", "evaluation/scoring"]
PATTERNS += ["__init__", "plugins", "trained"]
FILES = [
    path.relative_to(ROOT)
    for pattern in PATTERNS
    for path in sorted(ROOT.glob(f"agpt_core/{pattern}.py"))
    if ">>>" in path.read_text(encoding="utf-8")
]


@pytest.fixture
def checkpoint():
    """The `model.safetensors` that examples open: a transformer of Llama's shape."""
    tokenizer = CharTokenizer("The cat sat.\n")
    options = TransformerOptions(d_model=16, norm="rms", mlp="swiglu", bias=False)
    model = Transformer(options, tokenizer.size)
    model.initialize(0, "scaled")
    description = Description(
        model={"kind": "transformer", **options.model_dump()},
        vocab_size=tokenizer.size,
        tokenizer=tokenizer.describe(),
    )
    Checkpoint(description, model.tensors()).save(Path("model.safetensors"))


@pytest.mark.parametrize("path", FILES, ids=str)
def test_examples_run(path, checkpoint):
    if "pytorch" in path.parts or path.stem == "plugins":
        pytest.importorskip("torch")
    module = importlib.import_module(".".join(path.with_suffix("").parts).removesuffix(".__init__"))
    failed, attempted = doctest.testmod(module, verbose=False)
    assert attempted
    assert not failed
