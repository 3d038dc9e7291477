import pickle
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from agpt_core.base.errors import InputError, RunError
from agpt_core.base.workspace import Workspace
from agpt_core.models import checkpoint as checkpoint_module
from agpt_core.models.checkpoint import Checkpoint, Description, read_checkpoint
from agpt_core.models.kinds import MODELS, NgramOptions, TransformerOptions
from agpt_core.models.mgpt import format_mgpt
from agpt_core.text.records import record_path
from agpt_core.text.tokenizers import CharTokenizer
from tests.support import ROOT, encode, prose, random_windows
from tests.support.oracles.twins import randomize
from tests.support.scoring import logits_of, nll_of

TOKENS, TOKENIZER = encode(prose(2000))
SIZES = {
    "transformer": {"d_model": 16, "n_layers": 1},
    "ngram": {"order": 3},
    "trigram-mlp": {},
    "graph-attention": {"plasticity": True},
}


def trained(kind="transformer"):
    model = MODELS[kind].load()(MODELS[kind].options(**SIZES[kind]), TOKENIZER.size)
    model.build(TOKENS, Workspace())
    randomize(model) if MODELS[kind].neural else model.fit(TOKENS, Workspace())
    about = Description(
        model={"kind": kind, **SIZES[kind]},
        vocab_size=TOKENIZER.size,
        tokenizer=TOKENIZER.describe(),
    )
    return model, Checkpoint(about, model.tensors())


@pytest.mark.parametrize(
    ("kind", "name"), [*((kind, "a.safetensors") for kind in SIZES), ("transformer", "a.model")]
)
def test_a_checkpoint_gives_the_model_and_its_vocabulary_back(tmp_path, kind, name):
    (model, checkpoint), windows = trained(kind), random_windows(2, 9, TOKENIZER.size)
    checkpoint.save(tmp_path / name)
    read = read_checkpoint(tmp_path / name)
    np.testing.assert_array_equal(logits_of(read.model(), windows, 9), logits_of(model, windows, 9))
    assert read.tokenizer().symbols == TOKENIZER.symbols
    with pytest.raises(InputError, match="another vocabulary"):
        read.tokenizer(CharTokenizer(TOKENIZER.symbols[1:] + "§"))


def test_other_tools_read_our_checkpoints(tmp_path):
    model, checkpoint = trained()
    checkpoint.save(tmp_path / "a.safetensors")
    np.testing.assert_array_equal(
        load_file("a.safetensors")["head.weight"], model.tensors()["head.weight"]
    )


def test_a_bare_mgpt_file_needs_a_vocabulary_of_its_size(tmp_path):
    trained()[1].save(tmp_path / "a.model")
    record_path(tmp_path / "a.model").unlink()
    bare = read_checkpoint(tmp_path / "a.model")
    assert not bare.description.provenance.complete
    assert bare.tokenizer(TOKENIZER) is TOKENIZER
    for given_tokenizer in (None, CharTokenizer("abc")):
        with pytest.raises(InputError, match="--vocab"):
            bare.tokenizer(given_tokenizer)


damage = st.lists(
    st.tuples(st.integers(0, 60) | st.integers(0, 10**6), st.integers(1, 255)), max_size=3
)


@pytest.mark.parametrize("name", ["a.model", "a.safetensors"])
@given(flips=damage, cut=st.none() | st.integers(0, 4000))
def test_a_damaged_checkpoint_is_refused_or_is_sound(tmp_path, name, flips, cut):
    path, (model, checkpoint) = tmp_path / name, trained()
    checkpoint.save(path)
    content = bytearray(path.read_bytes())
    for at, bits in flips:
        content[at % len(content)] ^= bits
    path.write_bytes(content[:cut])
    try:
        read = read_checkpoint(path).model()
    except InputError as error:
        assert name in error.message
        return
    assert cut is None
    assert logits_of(read, random_windows(1, 1, TOKENIZER.size), 1).shape == (1, 1, TOKENIZER.size)
    if name == "a.safetensors":  # MGPT has no checksum, so a changed weight is just another weight
        assert read.parameters.flat.tobytes() == model.parameters.flat.tobytes()


def test_foreign_files_are_refused(tmp_path):
    save_file({"weight": np.zeros(3, np.float32)}, "theirs.safetensors")
    (tmp_path / "pickled.pt").write_bytes(pickle.dumps({"weight": 1}))
    (tmp_path / "empty").touch()
    for name in ("theirs.safetensors", "pickled.pt", "empty"):
        with pytest.raises(InputError, match="did not write it"):
            read_checkpoint(tmp_path / name)


@pytest.mark.parametrize(
    ("kind", "tensor"), [("ngram", "children"), ("graph-attention", "neighbours")]
)
def test_indices_that_point_outside_are_refused(kind, tensor):
    checkpoint = trained(kind)[1]
    with pytest.raises(InputError, match="outside"):
        replace(
            checkpoint, tensors={**checkpoint.tensors, tensor: checkpoint.tensors[tensor] + 10**6}
        ).model()


def test_sizes_past_the_weights_allocate_nothing():
    checkpoint = trained()[1]
    huge = checkpoint.description.model_copy(
        update={"model": {"kind": "transformer", "d_model": 8192, "n_layers": 128}}
    )
    with pytest.raises(InputError, match="fewer weights"):
        replace(checkpoint, description=huge).model()


def test_an_older_format_is_migrated_and_a_newer_one_refused(tmp_path, monkeypatch):
    checkpoint = trained()[1]
    checkpoint.save(tmp_path / "old")
    with monkeypatch.context() as later:
        doubled = [lambda header, tensors: (header, {name: 2 * t for name, t in tensors.items()})]
        later.setattr(checkpoint_module, "MIGRATIONS", checkpoint_module.MIGRATIONS + doubled)
        checkpoint.save(tmp_path / "new")
        old, new = (
            read_checkpoint(tmp_path / name).tensors["embedding"] for name in ("old", "new")
        )
    np.testing.assert_array_equal(old, 2 * new)
    with pytest.raises(InputError, match="newer agpt"):
        read_checkpoint(tmp_path / "new")


def test_nothing_is_unpickled():
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("agpt_*/**/*.py")]
    assert len(sources) > 50
    unpickles = re.compile(r"(import|from) [\w, ]*pickle\b|pickle\.load|allow_pickle|torch\.load\(")
    assert [found[0] for source in sources if (found := unpickles.search(source))] == []


def test_a_path_may_be_a_string(tmp_path):
    trained()[1].save(tmp_path / "a.model")
    assert read_checkpoint("a.model").description.vocab_size == TOKENIZER.size


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (TransformerOptions(n_heads=2), "are 32 wide"),
        (TransformerOptions(d_model=40), "are 20 wide"),
        (TransformerOptions(mlp="gelu", tied=True), "model.mlp, model.tied"),
        (NgramOptions(), "transformers only"),
    ],
)
def test_mgpt_refuses_what_the_original_would_misread(options, reason):
    with pytest.raises(InputError, match=reason):
        format_mgpt(options, 5, {})


def test_a_checkpoint_fixes_all_that_its_tensors_depend_on():
    assert TransformerOptions(seq_len=9).fixed() == TransformerOptions(n_heads=4).fixed()
    assert NgramOptions().fixed() != NgramOptions(smoothing="laplace").fixed()
    graph = MODELS["graph-attention"].options
    assert graph().fixed() == graph(attention="windowed", window=2).fixed()
    assert graph().fixed() != graph(substrate="random").fixed()


@pytest.mark.parametrize("marker", [0, 1])
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("transformer", {"d_model": TOKENIZER.size}),
        ("transformer", {"tied": True}),
        ("trigram-mlp", {}),
        ("graph-attention", {"plasticity": True, "curvature": True}),
    ],
)
def test_a_grown_vocabulary_keeps_every_old_tokens_meaning(kind, keys, marker):
    size = TOKENIZER.size
    make = partial(MODELS[kind].load(), MODELS[kind].options(**keys))
    old = make(size + marker)
    old.build(np.append(TOKENS, np.uint16([size] * marker)), Workspace())
    randomize(old)
    about = Description(
        model={"kind": kind, **keys}, vocab_size=old.vocab_size, tokenizer=TOKENIZER.describe()
    )
    new = make(size + 3 + marker)
    Checkpoint(about, old.tensors()).load_into(new)
    moved = np.array([*range(size), size + 3][: old.vocab_size], np.uint16)
    windows = random_windows(8, 20, old.vocab_size)
    np.testing.assert_allclose(
        logits_of(new, moved[windows], 20)[..., moved], logits_of(old, windows, 20), atol=1e-4
    )
    assert np.isfinite(nll_of(new, np.uint16([[size, size + 1, size + 2]]), 2, size + 3)).all()


def test_a_peek_gives_what_a_full_read_describes_and_explains_a_file_that_is_none(tmp_path):
    path = tmp_path / "model.safetensors"
    about = Description(model={"kind": "ngram"}, vocab_size=3, metrics={"steps": 5})
    Checkpoint(about, {"trainer.step": np.ones(4, np.float32)}).save(path)
    peeked = checkpoint_module.peek_checkpoint(path)
    assert peeked.description == read_checkpoint(path).description == about
    assert peeked.is_unfinished
    path.write_bytes(b"not a checkpoint")
    with pytest.raises(InputError, match="damaged"):
        checkpoint_module.peek_checkpoint(path)


def test_whatever_is_saved_can_be_read_and_the_rest_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.safetensors"
    about = Description(model={"kind": "ngram"}, vocab_size=3)
    tensors = {code: np.arange(6).astype(code).reshape(2, 3).T for code in "?bBhHiIlLqQefdF"}
    tensors |= {"scalar": np.array(0.5, np.float32), "empty": np.zeros((0, 3))}
    Checkpoint(about, tensors).save(path)
    for dtype in ("U1", "complex128", ">f4"):
        with pytest.raises(RunError, match=r"tensor odd is of .* no checkpoint can hold"):
            Checkpoint(about, {"odd": np.ones(2, dtype)}).save(path)
    read = read_checkpoint(path).tensors
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(read[name], tensor, strict=True)
