"""Exports, as `tokenizers` and `transformers` themselves read them."""

import importlib.util
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from agpt_core.base.errors import InputError
from agpt_core.models.checkpoint import CHECKPOINT_FILE, Checkpoint, Description, read_checkpoint
from agpt_core.models.huggingface import save_huggingface, tokenizer_json
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.text.files import composed
from agpt_core.text.symbols import END, SEPARATOR
from agpt_core.text.tokenizers import BpeTokenizer, ByteTokenizer, CharTokenizer, WordTokenizer
from tests.support import agpt, agpt_json, prose, sets
from tests.support.scoring import nll_of

LLAMA = {"norm": "rms", "mlp": "swiglu", "bias": False}
AWKWARD = [
    "  ",
    "    ",
    "\n",
    "\t",
    "é",
    "三國",
    "🙂",
    "▁",
    "<unk>",
    "<0x41>",
    "aaaaa",
    "\x1c",
    END,
]
TEXT = prose(20_000) + "".join(AWKWARD * 40) + "\n    indented  twice\n" * 40
TOKENIZERS = {
    "char": CharTokenizer(TEXT),
    "bpe": BpeTokenizer.learn(TEXT, 600),
    "bpe without a space": BpeTokenizer.learn(TEXT.replace(" ", ""), 400),
    "byte": ByteTokenizer(),
    "word": WordTokenizer.learn([TEXT], 200),
}
texts = st.lists(st.sampled_from([*AWKWARD, *TEXT[:400].split(), *"etao "])).map("".join)


def their_tokenizer(ours):
    tokenizers = pytest.importorskip("tokenizers")
    return tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(ours)))


def random_checkpoint(tokenizer, marker=False, **keys):
    """Its weights are large, so that any one out of place moves the loss."""
    options = TransformerOptions(**{"d_model": 24, "n_heads": 3, "seq_len": 40, **LLAMA, **keys})
    size = tokenizer.size + marker
    rng = np.random.default_rng(0)
    shapes = Transformer(options, size).weight_shapes()
    tensors = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    model = {"kind": "transformer", **options.model_dump(mode="json")}
    description = Description(model=model, vocab_size=size, tokenizer=tokenizer.describe())
    return Checkpoint(description, tensors)


def their_losses(folder, text):
    """The text's tokens, and the loss of each but the first."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    assert len(tokenizer) == model.config.vocab_size
    assert tokenizer.eos_token_id == model.generation_config.eos_token_id
    tokens = tokenizer(text, return_tensors="pt", truncation=True).input_ids[0]
    with torch.no_grad():
        logits = model(tokens[None]).logits[0]
    losses = torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="none")
    return tokens.numpy(), losses.numpy()


def assert_same_losses(checkpoint, folder, text):
    tokens, theirs = their_losses(folder, text.replace(END, SEPARATOR))
    model = checkpoint.model()
    tokenizer = checkpoint.tokenizer()
    window = tokenizer.encode(text)[: model.context]
    assert tokens.tolist() == window.tolist()
    ours = nll_of(model, window[None], len(window) - 1, tokenizer.size)[0]
    np.testing.assert_allclose(theirs, ours, atol=1e-3)


@pytest.mark.skipif(not importlib.util.find_spec("tokenizers"), reason="needs tokenizers")
@pytest.mark.parametrize("kind", TOKENIZERS)
@given(text=texts)
@example(text=TEXT)
def test_their_tokenizer_gives_our_tokens_and_our_text(kind, text):
    ours = TOKENIZERS[kind]
    theirs = their_tokenizer(ours)
    tokens = theirs.encode(text.replace(END, SEPARATOR)).ids
    assert tokens == ours.encode(text).tolist()
    assert theirs.decode(tokens, skip_special_tokens=False) == ours.decode(tokens)


@given(text=st.text(st.characters(min_codepoint=32, max_codepoint=0x36F)))
def test_bpe_spells_what_it_never_saw_as_we_do(text):
    ours = TOKENIZERS["bpe"]
    assert their_tokenizer(ours).encode(text).ids == ours.encode(composed(text)).tolist()


def test_their_tokenizer_reads_text_as_a_corpus_is_read_and_drops_nothing():
    ours = TOKENIZERS["char"]
    theirs = their_tokenizer(ours)
    assert theirs.encode("e\u0301\r\n").ids == ours.encode("é\n").tolist()
    with pytest.raises(Exception, match="<unk>"):
        theirs.encode("a ß")


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("keys", [{}, {"tied": True, "marker": True, "mlp_ratio": 2.7}])
def test_transformers_gives_our_loss_at_every_token(kind, keys, tmp_path):
    checkpoint = random_checkpoint(TOKENIZERS[kind], **keys)
    save_huggingface(checkpoint, tmp_path / "out")
    assert_same_losses(checkpoint, tmp_path / "out", f"三國 é{END}\n{TEXT[:400]}")


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"norm": "layer", "bias": True}, "--set model.norm=rms --set model.bias=false"),
        ({"mlp": "gelu"}, "--set model.mlp=swiglu"),
        ({"prior": 3}, "--set model.prior=0"),
        ({"d_model": 21}, "--set model.d_model=24 --set model.n_heads=3"),
    ],
)
def test_another_shape_is_told_which_keys_to_set(keys, hint, tmp_path):
    model = {"kind": "transformer", "d_model": 24, "n_heads": 3, **LLAMA, **keys}
    checkpoint = Checkpoint(Description(model=model, vocab_size=9), {"any": np.zeros(10**5)})
    with pytest.raises(InputError, match=f"train it with: {hint}$"):
        save_huggingface(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_run_trained_as_the_refusal_says_exports_and_spoils_no_file(
    tiny, corpus, store, tmp_path
):
    counted = agpt_json("train", corpus, "--set", "model.kind=ngram")
    refusal = agpt("export", counted["id"], "--format", "hf", "--out", "out", status=2).stderr
    advice = refusal.partition("train it with: ")[2].split()
    run = store.run(agpt_json("train", corpus, *sets(tiny), *advice)["id"])
    export = ["export", run.id, "--format", "hf", "--out"]
    agpt(*export, "out")
    (tmp_path / "out" / "README.md").write_text("Mine.", encoding="utf-8")
    assert "--force" in agpt(*export, "out", status=2).stderr
    agpt(*export, "out", "--force")
    assert (tmp_path / "out" / "README.md").read_text(encoding="utf-8") == "Mine."
    assert "overwrite the checkpoint" in agpt(*export, run.folder, "--force", status=2).stderr
    assert_same_losses(read_checkpoint(run.folder / CHECKPOINT_FILE), tmp_path / "out", prose(100))
