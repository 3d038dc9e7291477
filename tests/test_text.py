import gzip
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_CORPUS_BYTES
from agpt_core.evaluation.exposure import training_provenance, was_seen
from agpt_core.text.corpus import load_corpus
from agpt_core.text.files import read_file
from agpt_core.text.options import CorpusOptions
from agpt_core.text.passages import verbatim_share
from agpt_core.text.records import Provenance
from agpt_core.text.sources import locate, read_source
from agpt_core.text.split import END, SEPARATOR, split_text
from agpt_core.text.tokenizers import BpeTokenizer, CharTokenizer, restore_tokenizer
from tests.support import prose

CLEAN = "  Café  olé \n\n\t三国 😀 \n"
BPE = BpeTokenizer.learn(prose(20_000), 400)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("bom.txt", CLEAN.encode("utf-8-sig"), "utf-8"),
        ("crlf.txt", CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
        ("cr.txt", CLEAN.replace("\n", "\r").encode(), "utf-8"),
        ("nfd.txt", unicodedata.normalize("NFD", CLEAN).encode(), "utf-8"),
        (
            "мой файл.txt.gz",
            gzip.compress(CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
            "utf-8",
        ),
        ("wide.txt", CLEAN.encode("utf-16"), "utf-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, name, content, encoding):
    (tmp_path / name).write_bytes(content)
    assert read_source(locate(name, tmp_path), encoding) == CLEAN


def test_a_path_is_found_however_its_accents_are_composed(tmp_path):
    (tmp_path / unicodedata.normalize("NFD", "été.txt")).write_bytes(b"summer")
    assert read_source(locate("été.txt", tmp_path)) == "summer"


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_other_encodings_are_named_not_guessed(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("café au lait".encode(encoding))
    with pytest.raises(InputError, match=r"--encoding.*corpus\.encoding"):
        read_source("a.txt")
    assert read_source("a.txt", encoding) == "café au lait"


def test_a_folder_is_its_visible_files_in_order(tmp_path):
    for name, content in {
        "b.txt": b"two\r\n",
        "a.txt": b"\xef\xbb\xbfone",
        "c/d.gz": gzip.compress(b"three"),
        ".DS_Store": b"\0\xff",
        ".git/x": b"no",
    }.items():
        (tmp_path / "books" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "books" / name).write_bytes(content)
    assert read_source("books") == "one\ntwo\nthree\n"


def test_oversized_and_cut_files_are_refused(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(MAX_CORPUS_BYTES + 1)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"a" * 3_000_000))
    (tmp_path / "cut.gz").write_bytes(gzip.compress(prose(5000).encode())[:-30])
    with pytest.raises(InputError, match="past the limit"):
        read_source("huge.txt")
    with pytest.raises(InputError, match="past the limit"):
        read_file(tmp_path / "bomb.gz", limit=2_000_000)
    with pytest.raises(InputError, match="not a whole gzip"):
        read_source("cut.gz")


def test_python_docs_holds_each_paragraph_once():
    paragraphs = read_source("python-docs").split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000


def test_the_split_cuts_from_the_end():
    text = prose(1000)
    assert split_text(text, CorpusOptions()).parts() == (text[:900], "", text[900:])
    assert split_text(text, CorpusOptions(validation=True)).parts() == (
        text[:855],
        text[855:900],
        text[900:],
    )


def test_documents_are_shuffled_and_never_cut():
    documents = [f" story {n} " for n in range(40)]
    train, _, heldout = split_text(
        f"\n{SEPARATOR}\n".join(documents) + f"\n{SEPARATOR}\n", CorpusOptions()
    ).parts()
    train, heldout = train.split(END)[:-1], heldout.split(END)[:-1]
    assert sorted(train + heldout) == sorted(documents)
    assert len(heldout) == 4
    assert heldout != documents[-4:]
    assert (
        split_text(SEPARATOR.join(documents), CorpusOptions(max_documents=10)).text.count(END) == 10
    )


@given(
    st.lists(
        st.text(max_size=5)
        | st.sampled_from([" ", "  the ", "\n", "▁", "<unk>", "<0x41>", END, "\t", "\ufeff"])
    ).map("".join)
)
def test_tokenizers_lose_nothing(text):
    for tokenizer in (BPE, CharTokenizer(text + "a")):
        tokens = restore_tokenizer(tokenizer.describe()).encode(text)
        assert tokenizer.decode(tokens) == text.replace(END, SEPARATOR)
        assert tokenizer.lengths[tokens].sum() == len(text)


def test_bpe_is_learned_on_the_training_part_alone(tmp_path):
    (tmp_path / "a.txt").write_text(prose(18_000) + "zzyzx " * 333, encoding="utf-8")
    corpus = load_corpus(CorpusOptions(source="a.txt", tokenizer="bpe", vocab_size=400))
    assert len(corpus.train) < 0.5 * 18_000
    assert not any(b"zz" in piece for piece in corpus.tokenizer.pieces)
    assert corpus.characters(corpus.heldout) == range(
        corpus.split.validation_stop, len(corpus.split.text)
    )


def test_verbatim_share_counts_long_shared_passages():
    training = prose(600_000)
    text = "x" * 300_000 + training[262_100:262_300] + "y" * 51 + training[:49] + "z" * 99_700
    assert verbatim_share(text, training) == 200 / 400_000


def test_seen_unseen_and_unknown():
    text = prose(100_000)
    split, edited, other = (
        split_text(t, CorpusOptions()) for t in (text, "Preface.\n" + text, prose(100_000, seed=1))
    )
    provenance = training_provenance(split)
    assert was_seen(provenance, split, range(90_000, 100_000)) == "unseen"
    assert was_seen(provenance, split, range(89_999, 100_000)) == "seen"
    assert was_seen(provenance, edited, range(100, 4000)) == "seen"
    assert was_seen(provenance, edited, range(90_009, 100_000)) == "unseen"
    assert was_seen(provenance, other, range(100, 4000)) == "unseen"
    assert "unseen" not in {
        was_seen(provenance, edited, range(at, at + 60)) for at in range(0, 9000, 90)
    }
    assert (
        was_seen(provenance.joined(Provenance(complete=False)), other, range(100, 4000))
        == "unknown"
    )
