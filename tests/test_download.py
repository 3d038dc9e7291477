import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from agpt_core.base.errors import InputError
from agpt_core.base.paths import data_dir
from agpt_core.text.download import RemoteFile
from agpt_core.text.named import NAMED, NamedCorpus
from agpt_tui.app import AgptApp
from tests.pilot import screen_text, see, settle
from tests.support import prose

TEXT = prose(200_000)
CHECKSUM = hashlib.sha256(TEXT.encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response({"/moved": 302, "/gone": 404}.get(self.path, 200))
        self.send_header("Location", "/whole")
        self.send_header("Content-Length", str(len(TEXT)))
        self.end_headers()
        self.wfile.write(
            {"/short": TEXT[:1000], "/other": TEXT.upper()}.get(self.path, TEXT).encode()
        )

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
    [("/short", None, "cut short"), ("/gone", None, "404"), ("/other", CHECKSUM, "wrong checksum")],
)
def test_a_bad_download_leaves_nothing(server, path, checksum, cause):
    with pytest.raises(InputError, match=cause):
        corpus_at(server + path, checksum).read()
    assert not list(data_dir().iterdir())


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
        await see(app, "book (not at hand)")
        await pilot.click("#fetch")
        await see(app, "Nothing was fetched", "404")
        monkeypatch.setitem(NAMED, "book", corpus_at(f"{server}/whole"))
        await pilot.press("escape", "f")
        await settle(app, lambda: "not at hand" not in screen_text(app))
    assert NAMED["book"].read() == TEXT
