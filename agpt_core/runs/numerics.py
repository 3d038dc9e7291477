"""The child process that browses tries, previews, generates and benchmarks for the TUI.

Requests and replies are lines of JSON. A new request of one kind ends the one before it.
"""

import contextlib
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agpt_core.base.errors import AgptError
from agpt_core.base.paths import home_dir
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.config import resolve
from agpt_core.experiment.reporting import Stopped
from agpt_core.experiment.shortcuts import open_model
from agpt_core.models.generation import generate
from agpt_core.text.corpus import load_corpus
from agpt_core.text.files import composed
from agpt_core.text.options import CorpusOptions
from agpt_core.text.split import END, SEPARATOR

if TYPE_CHECKING:
    from agpt_core.synthesis.source import Source

Reply = dict[str, Any]
_MOST_CHILDREN = 200


class Server(Workspace):
    def __init__(self) -> None:
        super().__init__()
        self.cache = Cache(home_dir())
        self.waiting: dict[str, dict[str, Any]] = {}
        self.arrived = threading.Condition()
        self.request: dict[str, Any] = {}
        self.reported = 0.0
        self.source = functools.lru_cache(maxsize=1)(self._source)
        self.model = functools.lru_cache(maxsize=1)(
            lambda path, _, plugins: open_model(Path(path), plugins)
        )
        # A plugin's print must not land among the replies.
        self.replies, sys.stdout = sys.stdout, sys.stderr

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            with self.arrived:
                self.arrived.wait_for(lambda: self.waiting)
                self.request = self.waiting.pop(next(iter(self.waiting)))
            try:
                for reply in getattr(self, f"answer_{self.request['kind']}")(
                    **self.request["arguments"]
                ):
                    self._send(reply)
            except Stopped:
                continue
            except (AgptError, OSError) as error:
                with contextlib.suppress(Stopped):
                    self._send({"error": str(error)})

    def _listen(self) -> None:
        for line in sys.stdin:
            request = json.loads(line)
            with self.arrived:
                self.waiting[request["kind"]] = request
                self.arrived.notify()
        os._exit(0)  # the TUI is gone

    def _send(self, reply: Reply) -> None:
        if self.request["kind"] in self.waiting:
            raise Stopped
        address = {"kind": self.request["kind"], "number": self.request["number"]}
        print(json.dumps(address | reply), file=self.replies, flush=True)

    def progress(self, fraction: float, note: str = "") -> None:
        if time.monotonic() - self.reported > 0.2:
            self.reported = time.monotonic()
            self._send({"progress": fraction, "note": note})

    def cached(self, kind: str, inputs: Mapping[str, Any], build: Callable[[], Arrays]) -> Arrays:
        return self.cache.get(self.cache.name(kind, inputs), build)[0]

    def _source(self, corpus: CorpusOptions, depth: int) -> "Source":
        from agpt_core.synthesis.source import Source
        from agpt_core.trie.radix import build_trie

        loaded = load_corpus(corpus, self)
        return Source(build_trie(loaded.tokens, depth, self), loaded.tokenizer, self)

    def _source_of(self, settings: dict[str, Any]) -> "Source":
        config = resolve({**settings, "until": "sample", "corpus.holdout": 0})
        return self.source(config.corpus, config.trie.depth)

    def answer_profile(self, settings: dict[str, Any]) -> Iterator[Reply]:
        from agpt_core.trie.profile import profile_trie

        profile = profile_trie(self._source_of(settings).trie, self)
        counts = {
            "radix_count": profile.radix_count,
            "caps": profile.caps,
            "d_star": profile.d_star,
        }
        yield {"rows": profile.table()["rows"], **counts}

    def answer_browse(self, settings: dict[str, Any], prefix: str) -> Iterator[Reply]:
        from agpt_core.trie.browse import Node, children, find

        source = self._source_of(settings)
        typed = source.tokenizer.encode(composed(prefix).replace(SEPARATOR, END))
        node = find(source.trie, typed)

        def describe(node: Node, start: int) -> Reply:
            edge, path = (source.tokenizer.decode(part) for part in (node.path[start:], node.path))
            facts = {"mass": len(node.ranks), "entropy": node.entropy}
            return {"edge": edge, "path": path, "cap": node.is_cap, **facts}

        below = (
            [
                describe(child, len(node.path))
                for child in children(source.trie, node, _MOST_CHILDREN)
            ]
            if node
            else []
        )
        yield {"node": node and describe(node, len(typed)), "children": below}

    def answer_preview(self, settings: dict[str, Any], tokens: int, seed: int) -> Iterator[Reply]:
        from agpt_core.synthesis.preview import preview

        config, source = resolve({**settings, "until": "sample"}), self._source_of(settings)
        router = config.method.load()(source, config.synth)
        spans = preview(source, router, tokens, seed, marker=getattr(config.synth, "marker", False))
        sample = router.sample(200_000, seed)
        yield {"spans": spans, "density": sample.density, "routed_share": sample.routed_share}

    def answer_generate(
        self, run: str, prompt: str, tokens: int, temperature: float, seed: int
    ) -> Iterator[Reply]:
        from agpt_core.runs.control import find_model
        from agpt_core.runs.store import Store

        path, plugins = find_model(Store(), run)
        model, tokenizer = self.model(str(path), path.stat().st_mtime_ns, tuple(plugins))
        text, sent = "", 0.0
        for piece in generate(model, tokenizer, prompt, tokens, temperature=temperature, seed=seed):
            text += piece
            if time.monotonic() - sent > 0.04:
                sent = time.monotonic()
                yield {"text": text, "done": False}
        yield {"text": text, "done": True}

    def answer_bench(self) -> Iterator[Reply]:
        from agpt_core.evaluation.attention_timing import time_attention

        timings = time_attention(progress=self.progress)
        yield {"table": timings.table(), "lengths": timings.lengths, "seconds": timings.seconds}


if __name__ == "__main__":
    Server().serve()
