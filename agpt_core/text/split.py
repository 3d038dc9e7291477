"""A corpus cut into its training part, validation slice and held-out part.

The order rests on no library's generator, so a split is the same in every release.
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
from agpt_core.text.long_text import LongText
from agpt_core.text.options import CorpusOptions
from agpt_core.text.reading import Facts, Reading, read_corpus
from agpt_core.text.sources import short_name
from agpt_core.text.symbols import END
from agpt_core.text.tables import BLANK, NotATable

_BATCH = 4096
_ODD = np.uint64(0x9E3779B97F4A7C15)
_WHITESPACE = BLANK.encode()
_TERMINATORS = {"lines": b"\n", "files": END.encode(), "separator": END.encode()}
"""What follows each document, by `corpus.documents`. In the source, `END` always ends one too."""


class Documents:
    """Those of a text that are not blank, by their number in it."""

    def __init__(self, utf8: Bytes, terminator: bytes, workspace: Workspace) -> None:
        self.utf8 = utf8
        self.terminator = terminator
        self.workspace = workspace
        starts = array("q")
        stops = array("q")
        keys = bytearray()
        content = utf8.data
        start = 0
        for stop in self._breaks():
            if document := content[start:stop].tobytes().strip(_WHITESPACE):
                starts.append(start)
                stops.append(stop)
                letters = document.translate(None, _WHITESPACE)
                keys += hashlib.sha256(letters).digest()[:8]
            start = stop + 1
        self.starts: Longs = np.frombuffer(starts, np.int64)
        self.stops: Longs = np.frombuffer(stops, np.int64)
        self.keys: UInt64s = np.frombuffer(keys, "<u8")
        """Copies have the same one, whatever their white space."""

    def __len__(self) -> int:
        return len(self.keys)

    def _breaks(self) -> Iterator[int]:
        step = LARGE_BYTES // 8
        for start in range(0, len(self.utf8), step):
            self.workspace.progress(start / len(self.utf8), "finding the documents")
            block = self.utf8[start : start + step]
            found = np.flatnonzero((block == ord(END)) | (block == ord(self.terminator)))
            yield from (found + start).tolist()
            release(self.utf8)
        yield len(self.utf8)

    def write(self, numbers: Longs, spool: Spool) -> None:
        content = self.utf8.data
        for first in range(0, len(numbers), _BATCH):
            self.workspace.progress(first / len(numbers), "shuffling the documents")
            batch = numbers[first : first + _BATCH]
            places = zip(self.starts[batch].tolist(), self.stops[batch].tolist(), strict=True)
            for start, stop in places:
                document = content[start:stop].tobytes().strip(_WHITESPACE)
                spool.append(document + self.terminator)
        release(self.utf8)


@dataclass(frozen=True)
class Shuffle:
    """Documents in groups, which no cut divides."""

    numbers: Longs
    group_starts: Longs
    """Places in `numbers`, and then its length."""
    keys: UInt64s

    @property
    def groups(self) -> int:
        return len(self.group_starts) - 1

    def deal(self, groups: range) -> Longs:
        """The documents of some groups. Copies are scattered, or a model would learn to echo."""
        starts = self.group_starts[groups.start : groups.stop + 1]
        numbers = self.numbers[starts[0] : starts[-1]]
        # A hash of each one's key and number among its copies. In place, since they may be many.
        scattered = self.keys[numbers]
        scattered += np.arange(starts[0], starts[-1], dtype=np.uint64)
        scattered -= np.repeat(starts[:-1], np.diff(starts)).view(np.uint64)
        scattered *= _ODD
        scattered ^= scattered >> np.uint64(32)
        scattered *= _ODD
        return numbers[np.argsort(scattered, kind="stable")]


def shuffle_by_content(documents: Documents, most: int | None) -> Shuffle:
    """So the order in which they were saved makes no difference, and copies form a group."""
    numbers = np.argsort(documents.keys, kind="stable")[:most]
    keys = documents.keys[numbers]
    changes = np.flatnonzero(keys[1:] != keys[:-1]) + 1
    return Shuffle(numbers, np.concatenate(([0], changes, [len(numbers)])), documents.keys)


VALIDATION_SHARE = 0.05


@dataclass(frozen=True)
class Layout:
    text: LongText | None
    """None where it is the text as it was read."""
    stops: list[int]
    """Of the three parts, in characters. The validation slice is there even if it is unused."""
    counts: list[int]
    """The documents in each part. Running text has none."""
    copies: int = 0
    """The documents that repeat another."""


def document_mode(reading: Reading, options: CorpusOptions) -> str:
    """What `corpus.documents` comes to."""
    if options.documents != "auto":
        return options.documents
    if reading.facts.has_separators:
        return "separator"
    return "lines" if reading.facts.is_list and options.format != "text" else "none"


def lay_out(reading: Reading, options: CorpusOptions, workspace: Workspace) -> Layout:
    terminator = _TERMINATORS.get(document_mode(reading, options))
    source = reading.texts["train"]
    documents = Documents(source.utf8, terminator, workspace) if terminator else None
    if documents is not None and len(documents) >= 2:
        return _lay_out_documents(documents, reading, options, workspace)
    cuts = _cuts(len(source), reading, options)
    if len(reading.texts) == 1:
        return Layout(None, cuts[1:], [0, 0, 0])
    spool = workspace.spool(np.uint8)
    stops = []
    length = 0
    for (start, stop), ready_made in zip(pairwise(cuts), _ready_made(reading), strict=True):
        pieces = source.pieces(range(start, stop)) if ready_made is None else ready_made.pieces()
        for piece in pieces:
            spool.append(piece.encode())
            length += len(piece)
        stops.append(length)
    return Layout(LongText.from_utf8(spool.finish()), stops, [0, 0, 0])


def _lay_out_documents(
    documents: Documents, reading: Reading, options: CorpusOptions, workspace: Workspace
) -> Layout:
    shuffle = shuffle_by_content(documents, options.max_documents)
    cuts = _cuts(shuffle.groups, reading, options)
    spool = workspace.spool(np.uint8)
    byte_stops = []
    counts = []
    for (start, stop), ready_made in zip(pairwise(cuts), _ready_made(reading), strict=True):
        if ready_made is None:
            part = documents
            numbers = shuffle.deal(range(start, stop))
        else:
            part = Documents(ready_made.utf8, documents.terminator, workspace)
            numbers = np.arange(len(part))
        part.write(numbers, spool)
        byte_stops.append(len(spool))
        counts.append(len(numbers))
    text = LongText.from_utf8(spool.finish())
    stops = [text.characters_before(stop) for stop in byte_stops]
    return Layout(text, stops, counts, len(shuffle.numbers) - shuffle.groups)


def _ready_made(reading: Reading) -> list[LongText | None]:
    return [None, reading.texts.get("valid"), reading.texts.get("test")]


def _cuts(count: int, reading: Reading, options: CorpusOptions) -> list[int]:
    """Where the source's own three parts begin and end. One that is ready-made gets nothing."""
    holdout = 0 if "test" in reading.texts else options.holdout
    validation = 0 if "valid" in reading.texts else VALIDATION_SHARE
    validation_stop = int(round(count * (1 - holdout), 6))
    train_stop = int(round(validation_stop * (1 - validation), 6))
    return [0, train_stop, validation_stop, count]


@dataclass(frozen=True)
class Part:
    characters: range
    documents: int


@dataclass(frozen=True)
class SplitText:
    options: CorpusOptions
    """With the source's checksum, and what `documents = "auto"` came to."""
    facts: Facts
    text: LongText
    """The three parts in turn. Documents are shuffled, and each is closed by `END` or a newline."""
    checksum: str
    """Of `text`."""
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
        """All that anything built from it depends on."""
        return [self.checksum, self.train.characters.stop, self.validation.characters.stop]

    def parts(self) -> tuple[Part, Part, Part]:
        return self.train, self.validation, self.heldout


def read_split(options: CorpusOptions, workspace: Workspace | None = None) -> SplitText:
    workspace = workspace or Workspace()
    reading = read_corpus(options, workspace)
    settled = {"sha256": reading.facts.checksum, "documents": document_mode(reading, options)}
    options = options.model_copy(update=settled)
    arrays = _laid_out(reading, options, workspace)
    text = LongText.from_arrays(arrays, "text") if "text" in arrays else reading.texts["train"]
    layout = json_value(arrays["layout"])
    train_stop, validation_stop, _ = layout["stops"]
    in_train, in_validation, in_heldout = layout["counts"]
    if not options.validation and "valid" not in reading.texts:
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
        reading.facts,
        text,
        layout["checksum"],
        Part(range(train_stop), in_train),
        Part(range(train_stop, validation_stop), in_validation),
        Part(range(validation_stop, len(text)), in_heldout),
        layout["copies"],
    )


def read_beside(options: CorpusOptions, source: str, workspace: Workspace) -> SplitText:
    """A second corpus, in the first one's encoding, and from the same column if it has that."""
    other = options.for_other(source)
    try:
        return read_split(other, workspace)
    except NotATable:
        return read_split(other.model_copy(update={"field": None}), workspace)


def _laid_out(reading: Reading, options: CorpusOptions, workspace: Workspace) -> Arrays:
    def build() -> Arrays:
        layout = lay_out(reading, options, workspace)
        text = reading.texts["train"] if layout.text is None else layout.text
        facts = {"stops": layout.stops, "counts": layout.counts, "copies": layout.copies}
        arrays = {"layout": json_array(facts | {"checksum": digest(text.utf8)})}
        return arrays if layout.text is None else {**arrays, **text.to_arrays("text")}

    keys = {"sha256", "documents", "holdout", "max_documents"}
    return workspace.cached("split", options.model_dump(include=keys), build)
