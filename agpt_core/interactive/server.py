"""The numerics process: it answers the TUI's requests about tries, models and the lens.

It handles one request at a time, and cancels one when a newer request of its type arrives. Handlers
import their kernels lazily, so each screen waits only for its own.
"""

import contextlib
import functools
import importlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from agpt_core.base.errors import AgptError, explained, user_line
from agpt_core.base.machine import usable_cores
from agpt_core.base.paths import home_dir
from agpt_core.base.pipes import Pipe, ProtocolError
from agpt_core.base.printable import printable
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.attention_timing import time_attention
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.config import RunConfig, WalkedText, resolve
from agpt_core.experiment.from_files import open_checkpoint, restore_model
from agpt_core.experiment.settings import Settings
from agpt_core.experiment.workspaces import CachingWorkspace, Stopped
from agpt_core.interactive.messages import (
    Answer,
    AttentionTimes,
    Branches,
    BrowseRequest,
    CloseUpAnswer,
    CloseUpRequest,
    Copied,
    Failure,
    Generated,
    GenerateRequest,
    Inspected,
    InspectRequest,
    LensAnalysis,
    LensLosses,
    LensRequest,
    LensText,
    NumericsRequest,
    Preview,
    PreviewRequest,
    ProfileRequest,
    Progress,
    TimingRequest,
    TrieNode,
    TrieProfile,
    WarmUpRequest,
)
from agpt_core.models.base import LanguageModel
from agpt_core.models.checkpoint import read_checkpoint
from agpt_core.models.generation import generate
from agpt_core.runs.store import Store
from agpt_core.runs.store.lookup import FoundModel, find_model
from agpt_core.text.corpus import load_corpus
from agpt_core.text.inspection import inspect_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.text.tokenizers import Tokenizer

if TYPE_CHECKING:
    from agpt_core.lens.comparison import Lens
    from agpt_core.lens.training_text import TrainingText
    from agpt_core.synthesis.source import Source


_MAX_CHILDREN = 200
_MEASURED_TOKENS = 200_000
_FRAME_SECONDS = 0.04
_OPENING_TOKENS = 4096
"""These are scored first, so that the first page is shaded at once."""
_LENS_MODULES = (
    "agpt_core.lens.comparison",
    "agpt_core.lens.training_text",
    "agpt_core.models.transformer",
    "agpt_core.models.ngram",
)
_PROGRESS_SECONDS = 0.2


def _config(settings: Settings) -> RunConfig:
    return resolve({**settings, "until": "sample", "corpus.holdout": 0})


class TrieAnswers:
    """Handlers for the trie screen. The latest trie is kept between requests."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._latest_source = functools.lru_cache(maxsize=1)(self._build)

    def _build(self, options: CorpusOptions, depth: int) -> "Source":
        from agpt_core.synthesis.source import Source
        from agpt_core.trie.radix import build_trie

        corpus = load_corpus(options, self.workspace)
        trie = build_trie(corpus.tokens, depth, self.workspace)
        corpus.tokenizer.reads_separator = corpus.split.text.has_separators
        return Source(trie, corpus.tokenizer, self.workspace)

    def _source(self, settings: Settings) -> "Source":
        config = _config(settings)
        return self._latest_source(config.corpus, config.trie.depth)

    def profile(self, request: ProfileRequest) -> Iterator[TrieProfile]:
        from agpt_core.trie.profile import profile_trie

        self._latest_source.cache_clear()  # a corpus is being opened, and may have been edited
        found = profile_trie(self._source(request.settings).trie, self.workspace)
        yield TrieProfile(
            found.nodes, found.entropy, found.branching, found.radix_count, found.caps, found.d_star
        )

    def browse(self, request: BrowseRequest) -> Iterator[Branches]:
        from agpt_core.trie.radix import Node, children, find

        source = self._source(request.settings)
        decode = source.tokenizer.decode

        def describe(node: Node, known: int) -> TrieNode:
            edge = decode(node.path[known:])
            return TrieNode(decode(node.path), edge, len(node.ranks), node.entropy, node.is_cap)

        prefix = source.tokenizer.encode(source.tokenizer.normalize(request.prefix))
        node = find(source.trie, prefix)
        if not node:
            yield Branches(None, [])
            return
        below = children(source.trie, node, _MAX_CHILDREN)
        yield Branches(describe(node, len(prefix)), [describe(c, len(node.path)) for c in below])

    def preview(self, request: PreviewRequest) -> Iterator[Preview]:
        from agpt_core.synthesis.preview import preview

        text = _config(request.settings).text
        assert isinstance(text, WalkedText)
        source = self._source(request.settings)
        router = text.method.load()(source, text.options)
        spans = preview(source, router, request.tokens, request.seed, marker=text.options.marker)
        sample = router.sample(_MEASURED_TOKENS, request.seed)
        yield Preview(spans, sample.density, sample.routed_share)


@functools.lru_cache(maxsize=1)
def _load_model(found: FoundModel, _changed_at: int) -> tuple[LanguageModel, Tokenizer]:
    return restore_model(open_checkpoint(found.path, found.plugins))


class ModelAnswers:
    """Handlers for generation and the attention benchmark."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._training_text = functools.lru_cache(maxsize=1)(self._index)

    def generate(self, request: GenerateRequest) -> Iterator[Generated | Copied]:
        found = find_model(Store(), request.run)
        changed_at = found.path.stat().st_mtime_ns
        model, tokenizer = _load_model(found, changed_at)
        pieces = generate(
            model,
            tokenizer,
            request.prompt,
            request.tokens,
            temperature=request.temperature,
            seed=request.seed,
        )
        text = ""
        sent_at = 0.0
        for piece in pieces:
            text += piece
            if time.monotonic() - sent_at > _FRAME_SECONDS:
                sent_at = time.monotonic()
                yield Generated(text, is_complete=False)
        yield Generated(text, is_complete=True)
        training = self._training_text(found, changed_at)
        yield Copied(training.copies_in(request.prompt + text) if training else None)

    def _index(self, found: FoundModel, changed_at: int) -> "TrainingText | None":
        from agpt_core.lens.training_text import training_text

        _, tokenizer = _load_model(found, changed_at)
        return training_text(read_checkpoint(found.path), tokenizer, self.workspace)

    def time_attention(self, _: TimingRequest) -> Iterator[AttentionTimes]:
        timings = time_attention(progress=self.workspace.progress)
        yield AttentionTimes(timings.lengths, timings.seconds)


@dataclass(frozen=True)
class _Opened:
    request: LensRequest
    lens: "Lens"


class LensAnswers:
    """Handlers for the lens. The latest lens is kept for close-ups."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.opened: _Opened | None = None

    def warm_up(self, _: WarmUpRequest) -> Iterator[Answer]:
        for module in _LENS_MODULES:
            importlib.import_module(module)
        yield from ()

    def _open(self, request: LensRequest) -> "Lens":
        from agpt_core.lens.comparison import Lens
        from agpt_core.lens.subjects import open_subject, scored_text, whole_text

        store = Store()
        subject = open_subject(store, request.run)
        other = open_subject(store, request.other) if request.other else None
        text = whole_text(subject, request.text) if request.text else scored_text(subject, other)
        self.opened = _Opened(request, Lens(subject, other, text, self.workspace))
        return self.opened.lens

    def read(self, request: LensRequest) -> Iterator[Answer]:
        from agpt_core.lens.comparison import extremes

        lens = self._open(request)
        yield LensText(lens.text)
        if len(lens.text) > 2 * _OPENING_TOKENS:
            yield LensLosses(lens.losses(_OPENING_TOKENS), extremes=None)
        losses = lens.losses()
        yield LensLosses(losses, extremes(lens.text, losses))
        yield LensAnalysis(lens.breakdown(losses), lens.training_notes())

    def close_up(self, request: CloseUpRequest) -> Iterator[CloseUpAnswer]:
        is_open = self.opened and self.opened.request == request.of
        lens = self.opened.lens if self.opened and is_open else self._open(request.of)
        yield CloseUpAnswer(lens.close_up(min(request.position, len(lens.text) - 1)))


class Server(CachingWorkspace):
    """Dispatches requests. It is also the handlers' workspace, and forwards their progress."""

    def __init__(self) -> None:
        super().__init__(Cache(home_dir()), usable_cores())
        tries = TrieAnswers(self)
        models = ModelAnswers(self)
        lenses = LensAnswers(self)
        self.handlers: dict[type[NumericsRequest], Callable[[Any], Iterator[Answer]]] = {
            InspectRequest: self._inspect,
            ProfileRequest: tries.profile,
            BrowseRequest: tries.browse,
            PreviewRequest: tries.preview,
            GenerateRequest: models.generate,
            WarmUpRequest: lenses.warm_up,
            LensRequest: lenses.read,
            CloseUpRequest: lenses.close_up,
            TimingRequest: models.time_attention,
        }
        self.pending: dict[type[NumericsRequest], NumericsRequest] = {}
        self.arrived = threading.Condition()
        self.current: NumericsRequest | None = None
        self.reported_at = 0.0
        self.tui = Pipe.to_parent(NumericsRequest.__subclasses__())

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            with self.arrived:
                self.arrived.wait_for(lambda: self.pending)
                self.current = self.pending.pop(next(iter(self.pending)))
            with contextlib.suppress(Stopped):
                self._answer(self.current)

    def _inspect(self, request: InspectRequest) -> Iterator[Inspected]:
        yield Inspected(inspect_corpus(request.options, self))

    def _listen(self) -> None:
        try:
            for request in self.tui:
                with self.arrived:
                    self.pending[type(request)] = request
                    self.arrived.notify()
        except ProtocolError as error:  # agpt was upgraded while the TUI was open
            print(error, flush=True)
        os._exit(0)

    def _answer(self, request: NumericsRequest) -> None:
        try:
            for answer in self.handlers[type(request)](request):
                self._send(answer)
        except Exception as error:
            place = user_line(error)
            if not (place or isinstance(error, AgptError | OSError)):
                raise
            self._send(Failure(printable(str(explained(error, place) if place else error))))

    def _send(self, answer: Answer) -> None:
        assert self.current
        if type(self.current) in self.pending:
            raise Stopped
        self.tui.send(replace(answer, request_id=self.current.request_id))

    def progress(self, fraction: float, note: str = "") -> None:
        if time.monotonic() - self.reported_at > _PROGRESS_SECONDS:
            self.reported_at = time.monotonic()
            self._send(Progress(fraction, note))


if __name__ == "__main__":
    Server().serve()
