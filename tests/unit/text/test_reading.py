import bz2
import gzip
import io
import lzma
import os
import tarfile
import unicodedata
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_CORPUS_BYTES
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.workspaces import CachingWorkspace
from agpt_core.text import files, reading
from agpt_core.text.corpus import load_corpus
from agpt_core.text.files import checksum, composed, read_file
from agpt_core.text.long_text import LongText
from agpt_core.text.options import CorpusOptions
from agpt_core.text.reading import read_corpus
from agpt_core.text.sources import locate
from agpt_core.text.symbols import END, SEPARATOR
from tests.support import prose
from tests.support.texts import advised, as_jsonl, lines, parts_of, save, sentences, split_of

CLEAN = "  Café  olé \n\n\t三国 😀 \n"
PDF = b"%PDF-1.7\n%\xb5\xed\xae\xfb\n3 0 obj\n"


def read_source(source, encoding="utf-8"):
    return str(read_corpus(CorpusOptions(source=source, encoding=encoding)).texts["train"])


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("bom.txt", CLEAN.encode("utf-8-sig"), "utf-8"),
        ("crlf.txt", CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
        ("cr.txt", CLEAN.replace("\n", "\r").encode(), "utf-8"),
        ("nfd.txt", unicodedata.normalize("NFD", CLEAN).encode(), "utf-8"),
        ("мой [1].txt.gz", gzip.compress(CLEAN.replace("\n", "\r\n").encode("utf-8-sig")), "utf-8"),
        ("a.txt.bz2", bz2.compress(CLEAN.encode()), "utf-8"),
        ("A.TXT.XZ", lzma.compress(CLEAN.encode()), "utf-8"),
        ("wide.txt", CLEAN.encode("utf-16"), "utf-8"),
        ("wider.txt", CLEAN.encode("utf-32"), "latin-1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, name, content, encoding):
    save(name, content)
    assert read_source(locate(name, tmp_path), encoding) == CLEAN


@pytest.mark.parametrize("suffix", files.COMPRESSIONS)
def test_a_compressed_file_is_read_whole_or_refused(suffix):
    name = f"book.txt{suffix}"
    with xopen(name, "wb", threads=0) as file:
        file.write(prose(50_000).encode())
    assert read_source(name) == prose(50_000)
    save(name, Path(name).read_bytes()[:-30])
    with pytest.raises(InputError, match="damaged or cut short"):
        read_source(name)


def test_a_path_is_found_however_its_accents_are_composed(tmp_path):
    save(unicodedata.normalize("NFD", "été.txt"), "summer")
    assert read_source(locate("été.txt", tmp_path)) == "summer"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("text", ["“café” au lait", "plain words – 5 €"])
def test_other_encodings_are_named_not_guessed(encoding, text):
    (split,) = advised(save("a.txt", text.encode(encoding)))
    assert str(split.text) == text


def test_an_archive_is_called_one_and_a_nul_is_named_by_its_line():
    with zipfile.ZipFile("books.zip", "w") as archive:
        archive.writestr("a.txt", "text")
    for name, mode in (("books.tar", "w"), ("books.tar.gz", "w:gz")):
        with tarfile.open(name, mode) as archive:
            archive.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    for name in ("books.zip", "books.tar", "books.tar.gz"):
        with pytest.raises(InputError, match="is an archive"):
            read_source(name, "latin-1")
    with pytest.raises(InputError, match="is not text"):
        read_source(save("scan.pdf", PDF), "latin-1")
    for before in (2, 40_000):
        with pytest.raises(InputError, match=f"Line {before + 1:,} of .* NUL"):
            read_source(save("nul.txt", "a line of some thirty letters\n" * before + "a\0b\n"))


def test_oversized_files_are_refused():
    with Path("huge.txt").open("wb") as sparse:
        sparse.truncate(MAX_CORPUS_BYTES + 1)
    with pytest.raises(InputError, match="past the limit"):
        read_source("huge.txt")
    with pytest.raises(InputError, match="past the limit"):
        read_file(Path(save("bomb.gz", gzip.compress(b"a" * 3_000_000))), limit=2_000_000)


def test_a_folder_is_its_visible_files_in_order():
    save("books/b.txt", b"two\r\n")
    save("books/a.txt", b"\xef\xbb\xbfone")
    save("books/c/d.gz", gzip.compress(b"three"))
    save("books/.DS_Store", b"\0\xff")
    save("books/.git/x", b"no")
    assert read_source("books") == "one\ntwo\nthree\n"


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_folders_files_that_are_not_text_are_skipped_and_named(encoding):
    save("mixed/notes.txt", "plain words\n")
    save("mixed/scan.pdf", PDF)
    save("mixed/build/module.pyc", b"\xcb\r\r\n\0\0\0\0\x91\x02\0\0")
    save("mixed/package.json", '{"name": "site", "private": true}')
    reading = read_corpus(CorpusOptions(source="mixed", encoding=encoding))
    assert str(reading.texts["train"]) == "plain words\n"
    assert set(reading.facts.skipped) == {"scan.pdf", "build/module.pyc", "package.json"}


def test_a_folders_text_in_another_encoding_is_not_dropped():
    save("books/a.txt", "plain")
    for encoding in ("latin-1", "utf-16-le"):
        save("books/b.txt", "café au lait".encode(encoding))
        with pytest.raises(InputError, match=r"b\.txt is not utf-8"):
            read_source("books")


@pytest.mark.parametrize(
    ("include", "read"),
    [
        ("*.md", "ac"),
        ("**/*.md", "ac"),
        ("docs/*", "cd"),
        ("docs/", "cde"),
        (["*.MD", "docs/**/*.txt"], "acde"),
        ("a.md, b.txt", "ab"),
    ],
)
def test_include_picks_a_folders_files(include, read):
    for name in ("a.md", "b.txt", "docs/c.md", "docs/d.txt", "docs/more/e.txt"):
        save(f"site/{name}", Path(name).stem)
    assert str(read_corpus(CorpusOptions(source="site", include=include)).texts["train"]) == lines(
        read
    )
    with pytest.raises(InputError, match=r"corpus\.include"):
        read_corpus(CorpusOptions(source="site", include="*.rst"))


@pytest.mark.parametrize(
    "pattern",
    ["weir.{}.txt", "{}.txt", "data/{}-00000-of-00001.txt.gz", "{}/part.txt", "WeirSet_{}2.txt"],
)
@pytest.mark.parametrize("valid", ["valid", "validation", "dev"])
def test_a_folder_of_splits_sets_them_by_itself(pattern, valid):
    texts = [lines(sentences(seed, 30)) for seed in range(3)]
    for role, text in zip(("train", valid, "test"), texts, strict=True):
        save(f"set/{pattern.format(role)}", gzip.compress(text.encode()))
    save("set/README.md", "About this set.")
    assert list(parts_of("set")) == texts
    assert split_of("set").facts.skipped == {"README.md": "about the data"}


def test_a_project_with_a_train_script_is_not_a_folder_of_splits():
    for name in ("train.py", "tests/test_model.py"):
        save(f"project/{name}", "pass\n")
    save("project/model.py", prose(2000))
    assert list(split_of("project").facts.files) == ["train"]


def test_ready_made_splits_are_used_whole_and_in_order():
    train, valid, test = (sentences(seed, 40) for seed in range(3))
    save("set/a.jsonl", as_jsonl(train))
    options = {
        "valid": save("b.jsonl", as_jsonl(valid)),
        "test": save("set/c.jsonl", as_jsonl(test)),
    }
    parts = [part.split(END)[:-1] for part in parts_of("set", **options)]
    assert sorted(parts[0]) == sorted(train)
    assert parts[1:] == [valid, test]

    text = prose(1000)
    parts = parts_of(save("a.txt", text), test=save("b.txt", "the test"), validation=True)
    assert parts == (text[:950], text[950:], "the test")
    assert parts_of("a.txt", valid="b.txt") == (text[:900], "the test", text[900:])


def test_python_docs_holds_each_paragraph_once():
    paragraphs = read_source("python-docs").split("\n\n")
    assert len(paragraphs) == len(set(paragraphs)) > 1000


AWKWARD = st.sampled_from([SEPARATOR, "<|end", "e", "\u0301", "\u0323", "\u1100", "\u1161", "\n"])


@given(st.lists(st.lists(AWKWARD, max_size=30).map("".join), max_size=40))
def test_a_text_is_the_same_wherever_its_blocks_end(monkeypatch, blocks):
    monkeypatch.setattr(reading, "PIECE", 300)
    blocks = [f"a{block}" for block in blocks]
    collector = reading.TextWriter("text", Workspace())
    whole = "".join(blocks)
    for block in reading.separated(whole[at : at + 7] for at in range(0, len(whole), 7)):
        collector.write(block)
    text, _, found = collector.finish()
    assert str(text) == composed(whole).replace(SEPARATOR, END)
    assert text.document_ends.tolist() == [at for at, c in enumerate(str(text)) if c == END]
    assert found == checksum(composed(whole))


@given(st.integers(0, 60_000), st.integers(0, 60_000))
def test_a_long_text_is_addressed_by_character(start, stop):
    text = "aé三😀\n" * 10_000
    assert LongText.from_string(text).read(range(start, stop)) == text[start:stop]


def test_a_second_reading_opens_no_file_and_a_changed_file_is_noticed(home, monkeypatch):
    workspace = CachingWorkspace(Cache(home))
    options = CorpusOptions(source=save("rows.jsonl", as_jsonl(sentences(0))), tokenizer="word")
    first = load_corpus(options, workspace)
    with monkeypatch.context() as patch:
        patch.setattr(files.TextFile, "_open", None)
        patch.setattr(LongText, "read", None)
        assert load_corpus(options, workspace).tokens.tolist() == first.tokens.tolist()

    before = Path(options.source).stat()
    save("rows.jsonl", as_jsonl(sentences(0)).replace("heron", "egret"))
    os.utime(options.source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Path(options.source).stat().st_size == before.st_size
    assert b" egret" in load_corpus(options, workspace).tokenizer.pieces
    with pytest.raises(InputError, match="has changed since its checksum"):
        load_corpus(first.split.options, workspace)


def test_a_file_that_changes_while_it_is_read_is_refused():
    class Meddler(Workspace):
        def progress(self, fraction, note=""):
            save("books/b.txt", "a latecomer")

    save("books/a.txt", "text")
    with pytest.raises(InputError, match=r"b\.txt changed while"):
        read_corpus(CorpusOptions(source="books"), Meddler())
