"""Splitting a corpus into its training part, validation slice and held-out part.

Documents are shuffled by a hash of their content, so a split depends on no random generator.
"""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from agpt_core.base.arrays import Bytes, Longs, UInt64s
from agpt_core.base.errors import InputError
from agpt_core.base.mapped import LARGE_BYTES, Spool, release
from agpt_core.base.workspace import Arrays, Workspace, digest, json_array, json_value
from agpt_core.text.folders import Role
from agpt_core.text.long_text import LongText
from agpt_core.text.options import CorpusOptions
from agpt_core.text.reading import RawCorpus, SourceFacts, read_corpus
from agpt_core.text.sources import short_name
from agpt_core.text.symbols import END
from agpt_core.text.tables import BLANK, NotATable

_BATCH = 4096
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_WHITESPACE = BLANK.encode()
_TERMINATORS = {"lines": b"\n", "files": END.encode(), "separator": END.encode()}
"""What follows each document, by `corpus.documents`. In the source, `END` always ends one too."""


class Documents:
    """The byte ranges and content hashes of a text's non-blank documents, in source order."""

    def __init__(self, utf8: Bytes, terminator: bytes, workspace: Workspace) -> None:
        self.utf8 = utf8
        self.terminator = terminator
        self.workspace = workspace
        starts = array("q")
        stops = array("q")
        hashes = bytearray()
        content = utf8.data
        start = 0
        for stop in self._breaks():
            if document := content[start:stop].tobytes().strip(_WHITESPACE):
                starts.append(start)
                stops.append(stop)
                letters = document.translate(None, _WHITESPACE)
                hashes += hashlib.sha256(letters).digest()[:8]
            start = stop + 1
        self.starts: Longs = np.frombuffer(starts, np.int64)
        self.stops: Longs = np.frombuffer(stops, np.int64)
        self.hashes: UInt64s = np.frombuffer(hashes, "<u8")
        """Duplicates have the same hash, whatever their white space."""

    def __len__(self) -> int:
        return len(self.hashes)

    def _breaks(self) -> Iterator[int]:
        step = LARGE_BYTES // 8
        for start in range(0, len(self.utf8), step):
            self.workspace.progress(start / len(self.utf8), "finding the documents")
            block = self.utf8[start : start + step]
            found = np.flatnonzero((block == ord(END)) | (block == ord(self.terminator)))
            yield from (found + start).tolist()
            release(self.utf8)
        yield len(self.utf8)

    def write(self, indices: Longs, spool: Spool) -> None:
        content = self.utf8.data
        for first in range(0, len(indices), _BATCH):
            self.workspace.progress(first / len(indices), "shuffling the documents")
            batch = indices[first : first + _BATCH]
            bounds = zip(self.starts[batch].tolist(), self.stops[batch].tolist(), strict=True)
            for start, stop in bounds:
                document = content[start:stop].tobytes().strip(_WHITESPACE)
                spool.append(document + self.terminator)
        release(self.utf8)


@dataclass(frozen=True)
class Shuffle:
    """Shuffled documents in groups of duplicates, which the split never divides."""

    indices: Longs
    group_starts: Longs
    """Where each group begins in `indices`, and then its length."""
    hashes: UInt64s

    @property
    def groups(self) -> int:
        return len(self.group_starts) - 1

    def documents_in(self, groups: range) -> Longs:
        """The documents of some groups. Copies are scattered, or a model would learn to echo."""
        starts = self.group_starts[groups.start : groups.stop + 1]
        indices = self.indices[starts[0] : starts[-1]]
        # A hash of each one's content and rank among its copies. In place, since they may be many.
        scattered = self.hashes[indices]
        scattered += np.arange(starts[0], starts[-1], dtype=np.uint64)
        scattered -= np.repeat(starts[:-1], np.diff(starts)).view(np.uint64)
        scattered *= _HASH_MULTIPLIER
        scattered ^= scattered >> np.uint64(32)
        scattered *= _HASH_MULTIPLIER
        return indices[np.argsort(scattered, kind="stable")]


def shuffle_by_content(documents: Documents, limit: int | None) -> Shuffle:
    """Sort by content hash: the order in the files has no effect, and duplicates form a group."""
    indices = np.argsort(documents.hashes, kind="stable")[:limit]
    hashes = documents.hashes[indices]
    changes = np.flatnonzero(hashes[1:] != hashes[:-1]) + 1
    return Shuffle(indices, np.concatenate(([0], changes, [len(indices)])), documents.hashes)


VALIDATION_SHARE = 0.05


@dataclass(frozen=True)
class Layout:
    text: LongText | None
    """The three parts in turn, or None if that is the text as it was read."""
    stops: list[int]
    """Where each part ends, in characters. The validation slice is there even if it is unused."""
    counts: list[int]
    """The documents in each part. Running text has none."""
    copies: int = 0
    """The documents that repeat another."""


def document_mode(raw: RawCorpus, options: CorpusOptions) -> str:
    """`corpus.documents`, with "auto" resolved."""
    if options.documents != "auto":
        return options.documents
    if raw.facts.has_separators:
        return "separator"
    return "lines" if raw.facts.is_list and options.format != "text" else "none"


def build_layout(raw: RawCorpus, options: CorpusOptions, workspace: Workspace) -> Layout:
    terminator = _TERMINATORS.get(document_mode(raw, options))
    source = raw.texts["train"]
    documents = Documents(source.utf8, terminator, workspace) if terminator else None
    if documents is not None and len(documents) >= 2:
        return _document_layout(documents, raw, options, workspace)
    cuts = _cuts(len(source), raw, options)
    if len(raw.texts) == 1:
        return Layout(None, cuts[1:], [0, 0, 0])
    spool = workspace.spool(np.uint8)
    stops = []
    length = 0
    for (start, stop), ready_made in zip(pairwise(cuts), _ready_made(raw), strict=True):
        pieces = source.pieces(range(start, stop)) if ready_made is None else ready_made.pieces()
        for piece in pieces:
            spool.append(piece.encode())
            length += len(piece)
        stops.append(length)
    return Layout(LongText.from_utf8(spool.finish()), stops, [0, 0, 0])


def _document_layout(
    documents: Documents, raw: RawCorpus, options: CorpusOptions, workspace: Workspace
) -> Layout:
    shuffle = shuffle_by_content(documents, options.max_documents)
    cuts = _cuts(shuffle.groups, raw, options)
    spool = workspace.spool(np.uint8)
    byte_stops = []
    counts = []
    for (start, stop), ready_made in zip(pairwise(cuts), _ready_made(raw), strict=True):
        if ready_made is None:
            part = documents
            indices = shuffle.documents_in(range(start, stop))
        else:
            part = Documents(ready_made.utf8, documents.terminator, workspace)
            indices = np.arange(len(part))
        part.write(indices, spool)
        byte_stops.append(len(spool))
        counts.append(len(indices))
    text = LongText.from_utf8(spool.finish())
    stops = [text.characters_before(stop) for stop in byte_stops]
    return Layout(text, stops, counts, len(shuffle.indices) - shuffle.groups)


def _ready_made(raw: RawCorpus) -> list[LongText | None]:
    return [None, raw.texts.get("valid"), raw.texts.get("test")]


def _cuts(count: int, raw: RawCorpus, options: CorpusOptions) -> list[int]:
    """Where the source's own three parts begin and end. One that is ready-made gets nothing."""
    holdout = 0 if "test" in raw.texts else options.holdout
    validation = 0 if "valid" in raw.texts else VALIDATION_SHARE
    validation_stop = int(round(count * (1 - holdout), 6))
    train_stop = int(round(validation_stop * (1 - validation), 6))
    return [0, train_stop, validation_stop, count]


@dataclass(frozen=True)
class Part:
    characters: range
    documents: int


@dataclass(frozen=True)
class SplitText:
    """A corpus as characters, cut into its three parts."""

    options: CorpusOptions
    """With the source's checksum, and with `documents = "auto"` resolved."""
    facts: SourceFacts
    text: LongText
    """The three parts in turn. Documents are shuffled, and each is closed by `END` or a newline."""
    checksum: str
    """The SHA-256 of `text`."""
    train: Part
    validation: Part
    heldout: Part
    copies: int
    """The documents that repeat another."""

    @property
    def name(self) -> str:
        return short_name(self.options.source)

    @property
    def is_list(self) -> bool:
        return self.options.documents == "lines"

    @property
    def key(self) -> list[str | int]:
        """The cache key for whatever is built from it."""
        return [self.checksum, self.train.characters.stop, self.validation.characters.stop]

    def is_ready_made(self, role: Role) -> bool:
        """Whether the validation slice or the held-out part came in files of its own."""
        return role in self.facts.checksums

    def parts(self) -> tuple[Part, Part, Part]:
        return self.train, self.validation, self.heldout


def read_split(options: CorpusOptions, workspace: Workspace | None = None) -> SplitText:
    """Read a corpus and split it, without tokenizing. The arguments are `load_corpus`'s."""
    workspace = workspace or Workspace()
    raw = read_corpus(options, workspace)
    resolved = {"sha256": raw.facts.checksum, "documents": document_mode(raw, options)}
    options = options.model_copy(update=resolved)
    arrays = _cached_layout(raw, options, workspace)
    text = LongText.from_arrays(arrays, "text") if "text" in arrays else raw.texts["train"]
    layout = json_value(arrays["layout"])
    train_stop, validation_stop, _ = layout["stops"]
    in_train, in_validation, in_heldout = layout["counts"]
    if not options.validation and "valid" not in raw.texts:
        train_stop = validation_stop
        in_train += in_validation
        in_validation = 0
    if train_stop == 0:
        raise InputError(
            f"{options.source} is too short to split: nothing is left to train on.",
            'Use a longer text, or cut through its documents: corpus.documents = "none".',
        )
    return SplitText(
        options,
        raw.facts,
        text,
        layout["checksum"],
        Part(range(train_stop), in_train),
        Part(range(train_stop, validation_stop), in_validation),
        Part(range(validation_stop, len(text)), in_heldout),
        layout["copies"],
    )


def read_secondary(options: CorpusOptions, source: str, workspace: Workspace) -> SplitText:
    """A second corpus, in the first one's encoding, and from the same column if it has that."""
    other = options.for_other(source)
    try:
        return read_split(other, workspace)
    except NotATable:
        return read_split(other.model_copy(update={"field": None}), workspace)


def _cached_layout(raw: RawCorpus, options: CorpusOptions, workspace: Workspace) -> Arrays:
    def build() -> Arrays:
        layout = build_layout(raw, options, workspace)
        text = raw.texts["train"] if layout.text is None else layout.text
        facts = {"stops": layout.stops, "counts": layout.counts, "copies": layout.copies}
        arrays = {"layout": json_array(facts | {"checksum": digest(text.utf8)})}
        return arrays if layout.text is None else {**arrays, **text.to_arrays("text")}

    keys = {"sha256", "documents", "holdout", "max_documents"}
    return workspace.cached("split", options.model_dump(include=keys), build)
