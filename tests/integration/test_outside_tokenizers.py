"""`corpus.tokenizer` as a `tokenizer.json`, or as `hf:NAME`."""

import json
import math
import shutil

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import agpt_core
from agpt_core.base.errors import InputError
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.pipeline import run_pipeline, store_config
from agpt_core.experiment.plan import make_plan
from agpt_core.experiment.preflight import check_runs
from agpt_core.experiment.presets import Preset
from agpt_core.experiment.workspaces import RunWorkspace
from agpt_core.models.checkpoint import CHECKPOINT_FILE
from agpt_core.models.huggingface import tokenizer_json
from agpt_core.runs.queue.cluster.messages import input_specs, pack, unpack
from agpt_core.text.symbols import END, SEPARATOR
from agpt_core.text.tokenizers import HfTokenizer, restore_tokenizer
from tests.support import prose, run_here
from tests.support.hf import byte_level

tokenizers = pytest.importorskip("tokenizers")


def sentencepiece_like():
    """As Llama's: a sign for the space, one of them in front, and bytes for what it lacks."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += ["▁", "a", "b", "▁a", "ab"]
    vocabulary = {name: token for token, name in enumerate(names)}
    merges = [("▁", "a"), ("a", "b")]
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(names[:3])
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.enable_truncation(4)
    return tokenizer


def uncased():
    """As BERT's, which drops case and white space."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=100, special_tokens=["[UNK]", "[SEP]"], show_progress=False
    )
    tokenizer.train_from_iterator([prose(5000)], trainer)
    return tokenizer


LOSSLESS = [HfTokenizer(made().to_str()) for made in (byte_level, sentencepiece_like)]


@pytest.mark.parametrize("tokenizer", LOSSLESS, ids=["byte-level", "sentencepiece"])
@given(text=st.text(f"ab e\n\t{END}é三國囚🦩<>/s", max_size=40))
@example(text=f"{END} a</s><s>{END}{END}三國三囚")
def test_a_lossless_one_spells_the_text_and_nothing_else(tokenizer, text):
    tokens = tokenizer.encode(text)
    assert tokenizer.is_lossless
    assert tokenizer.decode(tokens) == text.replace(END, SEPARATOR)
    assert tokens.tolist().count(tokenizer.end) == text.count(END)
    for token, start, stop in zip(tokens, *tokenizer.bounds(text, tokens), strict=True):
        assert tokenizer.pieces[token] in text[start:stop].replace(END, SEPARATOR).encode()


def test_its_tokens_are_the_librarys_and_survive_a_checkpoint_and_an_export():
    text = prose(2000, seed=1)
    restored = restore_tokenizer(LOSSLESS[0].describe())
    exported = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(restored)))
    assert restored.encode(text).tolist() == byte_level().encode(text).ids
    assert exported.encode(text).ids == byte_level().encode(text).ids


def test_text_that_a_lossless_one_would_change_is_refused():
    with pytest.raises(InputError, match="changes the text at '▁b'"):
        LOSSLESS[1].encode("a▁b")


def test_the_checkpoint_carries_it_and_scores_the_text_that_characters_do(tiny, corpus, tmp_path):
    corpus.write_bytes(prose(20_000).replace("e", "é").replace("u", "三").encode())
    (tmp_path / "mine").mkdir()
    byte_level().save("mine/tokenizer.json")
    by_file = run_here(tiny | {"corpus.tokenizer": "mine/tokenizer.json"}, tmp_path / "a").metrics
    by_name = run_here(tiny | {"corpus.tokenizer": "hf:mine"}, tmp_path / "b").metrics
    by_char = run_here(tiny, tmp_path / "c").metrics
    assert by_file.nll == by_name.nll
    assert (by_file.scored_sha256, by_file.seen) == (by_char.scored_sha256, "unseen")
    scored_bytes = [m.nll * m.positions / math.log(2) / m.bpb for m in (by_file, by_char)]
    assert scored_bytes[0] == pytest.approx(scored_bytes[1])
    shutil.rmtree(tmp_path / "mine")
    checkpoint = str(tmp_path / "a" / CHECKPOINT_FILE)
    assert agpt_core.load(checkpoint).encode("the 三") == byte_level().encode("the 三").ids
    further = run_here(tiny | {"model.init": checkpoint}, tmp_path / "d").metrics
    assert further.positions == by_file.positions


def test_a_lossy_one_is_not_compared_with_others(tiny, corpus, tmp_path):
    corpus.write_bytes((prose(20_000) + " 三 at").encode())
    uncased().save("uncased.json")
    lossy = run_here(tiny | {"corpus.tokenizer": "uncased.json"}, tmp_path / "a").metrics
    assert lossy.scored_sha256 != run_here(tiny, tmp_path / "b").metrics.scored_sha256
    assert lossy.oov_words == 1
    tokenizer = HfTokenizer(uncased().to_str())
    text = f"A  T{END}{END} 三"
    starts, stops = tokenizer.bounds(text, tokenizer.encode(text))
    assert [text[a:b] for a, b in zip(starts, stops, strict=True)] == ["A", "T", END, END, "三"]


def test_a_lossy_one_keeps_the_signs_that_start_its_words():
    """As T5's, which splits at white space first."""
    scores = [(name, -1.0) for name in ("<unk>", "▁a", "a", "▁", "b")]
    theirs = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, unk_id=0))
    steps = [tokenizers.pre_tokenizers.WhitespaceSplit(), tokenizers.pre_tokenizers.Metaspace()]
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    theirs.decoder = tokenizers.decoders.Metaspace()
    ours = HfTokenizer(theirs.to_str())
    assert ours.encode("ab  a").tolist() == theirs.encode("ab  a").ids
    assert (ours.is_lossless, ours.decode(ours.encode("ab  a"))) == (False, " ab a")


def test_a_run_pins_it_and_a_cluster_is_sent_it(tiny, tmp_path):
    byte_level().save("mine.json")
    plan = make_plan(Preset(name="test", settings=tiny | {"corpus.tokenizer": "mine.json"}))
    stored = store_config(check_runs([plan.runs[0].config])[0].config)
    sent = {spec.source: pack(spec) for spec in input_specs(stored)}
    uncased().save("mine.json")
    workspace = RunWorkspace(tmp_path, Cache(tmp_path), lambda _: None)
    with pytest.raises(InputError, match=r"mine\.json has changed since the run was queued"):
        run_pipeline(stored, workspace)
    run_pipeline(unpack(stored, sent, tmp_path / "node"), workspace, stored)
    assert workspace.metrics.vocab_size == 400


@pytest.mark.parametrize(
    ("value", "content", "message"),
    [
        ("missing.json", None, "Cannot read .*missing.json"),
        ("bad.json", "{}", "is not a tokenizer.json"),
        ("bad.json", "not JSON", "is not a tokenizer.json"),
        ("chars", None, "it should be 'char', 'byte', 'bpe' or 'word'.*hf:NAME"),
    ],
)
def test_a_bad_one_is_refused(tiny, tmp_path, value, content, message):
    if content:
        (tmp_path / value).write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        run_here(tiny | {"corpus.tokenizer": value}, tmp_path / "run")
