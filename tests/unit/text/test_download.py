import hashlib
import re
import socket
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.paths import data_dir
from agpt_core.runs.queue.cluster.messages import InputSpec, pack
from agpt_core.text.options import CorpusOptions
from agpt_core.text.reading import read_corpus
from agpt_core.text.sources import NAMED, NamedCorpus, RemoteFile
from agpt_tui.app import AgptApp
from tests.support import prose
from tests.support.pilot import screen_text, see, settle

TEXT = prose(200_000)
CHECKSUM = hashlib.sha256(TEXT.encode()).hexdigest()
PORTAL = "\n<!DOCTYPE html><html><body>Sign in to the network</body></html>"
REQUESTS = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        REQUESTS.append((time.monotonic(), self.headers["User-Agent"]))
        body = {"/other": TEXT.upper(), "/portal": PORTAL}.get(self.path, TEXT).encode()
        self.send_response({"/moved": 302, "/gone": 404}.get(self.path, 200))
        self.send_header("Location", "/whole")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000] if self.path == "/short" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def corpus_at(url, checksum=None):
    return NamedCorpus("book", "", (RemoteFile("book.txt", url, checksum),))


@pytest.mark.parametrize("path", ["/whole", "/moved"])
def test_a_download_arrives_whole_with_progress(server, path):
    corpus, seen = corpus_at(server + path, CHECKSUM), []
    corpus.fetch(seen.append)
    assert not corpus.missing()
    assert corpus.read() == TEXT
    assert 0 < seen[0] < seen[-1] == 1


@pytest.mark.parametrize(
    ("path", "checksum", "cause"),
    [
        ("/short", None, "cut short"),
        ("/gone", None, "404"),
        ("/other", CHECKSUM, "wrong checksum"),
        ("/portal", None, "a web page"),
    ],
)
def test_a_bad_download_leaves_nothing(server, path, checksum, cause):
    with pytest.raises(InputError, match=cause):
        corpus_at(server + path, checksum).read()
    assert not list(data_dir().iterdir())


def test_a_web_page_that_was_kept_as_a_corpus_is_refused():
    data_dir().mkdir()
    NAMED["tinystories"].paths()[0].write_text(PORTAL, encoding="utf-8")
    with pytest.raises(InputError, match="is a web page"):
        NAMED["tinystories"].read()


def test_tinystories_is_pinned_to_a_revision_and_a_checksum():
    (file,) = NAMED["tinystories"].files
    assert re.search("/resolve/[0-9a-f]{40}/", file.url)
    data_dir().mkdir()
    (data_dir() / file.name).write_text(TEXT, encoding="utf-8")
    with pytest.raises(InputError, match="checksum differs"):
        NAMED["tinystories"].read()


def test_books_are_fetched_by_a_named_agent_with_pauses(server):
    books = NAMED["gutenberg-5m"].files
    assert all(book.pause >= 2 for book in books)
    here = [replace(book, url=f"{server}/whole", pause=0.1) for book in books[:3]]
    REQUESTS.clear()
    NamedCorpus("books", "", tuple(here)).fetch()
    times, agents = zip(*REQUESTS, strict=True)
    assert [agent.partition("/")[0] for agent in agents] == ["agpt"] * 3
    assert all(later - earlier >= 0.1 for earlier, later in pairwise(times))


def test_without_a_connection_the_message_names_the_address_and_the_folder(server):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/book"
        with pytest.raises(InputError) as raised:
            corpus_at(url).read()
    assert all(part in str(raised.value) for part in (url, str(data_dir()), "book.txt"))


def test_gutenberg_is_assembled_from_either_edition():
    data_dir().mkdir()
    for word, file in zip(("THE", "THIS") * 3, NAMED["gutenberg-5m"].files, strict=False):
        book = (
            f"Header\r\n*** START OF {word} BOOK ***\r\n“It’s—so…”\u00a0é7\r\n*** END OF {word} "
            "BOOK ***\r\nFooter"
        )
        (data_dir() / file.name).write_bytes(book.encode("utf-8-sig"))
    assert NAMED["gutenberg-5m"].read() == "It's-so... \n" * 5


async def test_the_tui_fetches_a_corpus_or_says_why_not(server, store, tmp_path, monkeypatch):
    (tmp_path / "presets").mkdir()
    (tmp_path / "presets" / "quickstart.toml").write_text(
        "corpus.source = 'book'", encoding="utf-8"
    )
    monkeypatch.setitem(NAMED, "book", corpus_at(f"{server}/gone"))
    app = AgptApp(store)
    async with app.run_test() as pilot:
        await see(app, "book (not downloaded)")
        await pilot.click("#fetch")
        await see(app, "Nothing was fetched", "404")
        monkeypatch.setitem(NAMED, "book", corpus_at(f"{server}/whole"))
        await pilot.press("escape", "f")
        await settle(app, lambda: "not downloaded" not in screen_text(app))
    assert NAMED["book"].read() == TEXT


def test_a_corpus_with_ready_made_parts_is_fetched_into_its_folder_and_read_as_them(
    server, monkeypatch
):
    assert all(file.sha256 for file in NAMED["ptb"].files)
    paths = ("whole", "other", "other")
    files = tuple(
        replace(file, url=f"{server}/{path}", sha256=None)
        for file, path in zip(NAMED["ptb"].files, paths, strict=True)
    )
    monkeypatch.setitem(NAMED, "ptb", replace(NAMED["ptb"], files=files))
    NAMED["ptb"].fetch()
    for path in NAMED["ptb"].paths():
        path.write_bytes(path.read_bytes() + b"\n")
    named = read_corpus(CorpusOptions(source="ptb"))
    texts = {part: str(text)[:-1] for part, text in named.texts.items()}
    assert texts == {"train": TEXT, "valid": TEXT.upper(), "test": TEXT.upper()}
    packed = pack(InputSpec("ptb", (), "utf-8", False))
    for name, content in packed["files"].items():
        (data_dir() / name).parent.mkdir(parents=True, exist_ok=True)
        (data_dir() / name).write_bytes(content)
    on_a_cluster = read_corpus(CorpusOptions(source=str(data_dir() / packed["place"])))
    assert on_a_cluster.facts.checksum == named.facts.checksum
