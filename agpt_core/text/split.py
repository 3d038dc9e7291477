"""Splitting a corpus into its training part, validation slice and held-out part.

Documents are shuffled by a hash of their content, so a split depends on no random generator.
"""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from agpt_core.base.arrays import Longs, UInt64s
from agpt_core.base.errors import InputError
from agpt_core.base.mapped import LARGE_BYTES, Spool, release
from agpt_core.base.printable import counted
from agpt_core.base.workspace import Arrays, Workspace, digest, json_array, json_value
from agpt_core.text import near_copies
from agpt_core.text.folders import Role
from agpt_core.text.long_text import PIECE, LongText
from agpt_core.text.options import CorpusOptions, SettingNeeded
from agpt_core.text.reading import RawCorpus, SourceFacts, read_corpus
from agpt_core.text.sources import short_name
from agpt_core.text.symbols import END
from agpt_core.text.tables import BLANK, NotATable

_BATCH = 4096
_MAX_PASSES = 16
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_WHITESPACE = BLANK.encode()
_TERMINATORS = {"lines": b"\n", "files": END.encode(), "separator": END.encode()}
"""What follows each document, by `corpus.documents`."""
_LONGEST_SIGNED = 1 << 22
"""Of a longer document, only so many bytes are compared for near-copies."""


class Documents:
    """The byte ranges and content hashes of a text's non-blank documents, in source order."""

    def __init__(self, raw: RawCorpus, role: Role, terminator: bytes, workspace: Workspace) -> None:
        self.utf8 = raw.texts[role].utf8
        self.terminator = terminator
        self.workspace = workspace
        starts = array("q")
        stops = array("q")
        hashes = bytearray()
        content = self.utf8.data
        start = 0
        for stop in self._breaks(raw.byte_ends[role]):
            document = content[start:stop].tobytes()
            if letters := document.translate(None, _WHITESPACE):
                start += len(document) - len(document.lstrip(_WHITESPACE))
                starts.append(start)
                stops.append(start + len(document.strip(_WHITESPACE)))
                hashes += hashlib.sha256(letters).digest()[:8]
            start = stop + 1
        self.starts: Longs = np.frombuffer(starts, np.int64)
        self.stops: Longs = np.frombuffer(stops, np.int64)
        self.hashes: UInt64s = np.frombuffer(hashes, "<u8")
        """Duplicates have the same hash, whatever their white space."""

    def __len__(self) -> int:
        return len(self.hashes)

    def _breaks(self, ends: Longs) -> Iterator[int]:
        """The recorded ends and, in a list, those of the lines."""
        step = LARGE_BYTES // 8
        for start in range(0, len(self.utf8), step):
            self.workspace.progress(start / len(self.utf8), "finding the documents")
            found = ends[slice(*np.searchsorted(ends, (start, start + step)))]
            if self.terminator == b"\n":
                lines = np.flatnonzero(self.utf8[start : start + step] == ord("\n"))
                found = np.sort(np.concatenate((found, lines + start)))
            yield from found.tolist()
            release(self.utf8)
        yield len(self.utf8)

    def sizes(self, indices: Longs) -> Longs:
        """In bytes, with the terminator."""
        return self.stops[indices] - self.starts[indices] + 1

    def leaders(self, indices: Longs) -> Longs:
        """For each of some distinct documents, the place of the first of its near-copies."""
        places = np.full(len(self), -1, np.int32)
        places[indices] = np.arange(len(indices))
        signatures = self.workspace.spool(np.uint32)
        owners = []
        first = 0
        while first < len(self):
            self.workspace.progress(first / len(self), "looking for near-copies")
            start = self.starts[first]
            last = int(np.searchsorted(self.starts, start + PIECE))
            stop = min(self.stops[last - 1], self.starts[last - 1] + _LONGEST_SIGNED)
            found = near_copies.signatures(self.utf8[start:stop], self.starts[first:last] - start)
            kept = near_copies.can_be_near_copy(found) & (places[first:last] >= 0)
            signatures.append(found[kept])
            owners.append(places[first:last][kept])
            if start // LARGE_BYTES != stop // LARGE_BYTES:
                release(self.utf8)
            first = last
        release(self.utf8)
        signed = np.concatenate(owners)
        order = np.argsort(signed)  # by content, so that the order in the files has no effect
        rows = signatures.finish().reshape(-1, near_copies.BINS)
        leaders = np.arange(len(indices))
        leaders[signed[order]] = signed[order][near_copies.clusters(rows, order)]
        return leaders

    def write(self, indices: Longs, spool: Spool) -> None:
        """In a few passes, each in source order, so that little of the text is resident at once."""
        content = self.utf8.data
        passes = min(_MAX_PASSES, 1 + int(self.sizes(indices).sum()) // (LARGE_BYTES // 4))
        for done, chunk in enumerate(np.array_split(indices, passes)):
            self.workspace.progress(done / passes, "shuffling the documents")
            sizes = self.sizes(chunk)
            places = np.cumsum(sizes) - sizes
            written = np.full(sizes.sum(), ord(self.terminator), np.uint8)
            target = written.data
            for batch in np.array_split(np.argsort(chunk), 1 + len(chunk) // _BATCH):
                bounds = (places[batch], self.starts[chunk[batch]], self.stops[chunk[batch]])
                for place, start, stop in zip(*(column.tolist() for column in bounds), strict=True):
                    target[place : place + stop - start] = content[start:stop]
                release(self.utf8)
            spool.append(written)


@dataclass(frozen=True)
class Shuffle:
    """Shuffled documents in groups of copies and near-copies, which the split never divides."""

    indices: Longs
    group_starts: Longs
    """Where each group begins in `indices`, and then its length."""
    hashes: UInt64s
    distinct: int

    @property
    def groups(self) -> int:
        return len(self.group_starts) - 1

    def documents_in(self, is_chosen: np.ndarray) -> Longs:
        """The documents of some groups. Copies are scattered, or a model would learn to echo."""
        sizes = np.diff(self.group_starts)
        indices = self.indices[np.repeat(is_chosen, sizes)]
        sizes = sizes[is_chosen]
        # A hash of each one's content and rank in its group. In place, since they may be many.
        scattered = self.hashes[indices]
        scattered += np.arange(len(indices), dtype=np.uint64)
        scattered -= np.repeat(np.cumsum(sizes) - sizes, sizes).view(np.uint64)
        scattered *= _HASH_MULTIPLIER
        scattered ^= scattered >> np.uint64(32)
        scattered *= _HASH_MULTIPLIER
        return indices[np.argsort(scattered, kind="stable")]


def shuffle_by_content(documents: Documents, limit: int | None) -> Shuffle:
    """Sort by content hash, so that the order in the files has no effect, and form the groups."""
    indices = np.argsort(documents.hashes, kind="stable")[:limit]
    is_new = _is_new(documents.hashes[indices])
    distinct = int(np.count_nonzero(is_new))
    groups = documents.leaders(indices[is_new])[np.cumsum(is_new) - 1]
    indices = indices[np.argsort(groups, kind="stable")]
    groups.sort()
    starts = np.append(np.flatnonzero(_is_new(groups)), len(indices))
    return Shuffle(indices, starts, documents.hashes, distinct)


def _is_new(values: np.ndarray) -> np.ndarray:
    return np.concatenate(([True], values[1:] != values[:-1]))


VALIDATION_SHARE = 0.05
_TOLERANCE = 1.5
"""The factor by which a part of whole documents may miss its share of the text."""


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
    near_copies: int = 0
    """The others that are nearly the same as another."""


def document_mode(raw: RawCorpus, options: CorpusOptions) -> str:
    """`corpus.documents`, with "auto" resolved."""
    if options.documents != "auto":
        return options.documents
    if raw.facts.separates:
        return "separator"
    lines = raw.facts.lines if options.format != "text" else "running"
    if lines == "unclear" and any(_shares(raw, options)[: 1 + options.validation]):
        raise SettingNeeded(
            f"The short lines of {options.source} may be a list, or continuous text.",
            {
                "to shuffle them": {"documents": "lines"},
                "to keep their order": {"documents": "none"},
            },
        )
    return "lines" if lines == "list" else "none"


def build_layout(
    raw: RawCorpus, options: CorpusOptions, in_order: bool, workspace: Workspace
) -> Layout:
    terminator = _TERMINATORS.get(options.documents)
    source = raw.texts["train"]
    documents = Documents(raw, "train", terminator, workspace) if terminator else None
    if documents is not None and len(documents) >= 2:
        return _document_layout(documents, raw, options, in_order, workspace)
    cuts = _cuts(len(source), raw, options)
    if len(raw.texts) == 1:
        return Layout(None, cuts[1:], [0, 0, 0])
    spool = workspace.spool(np.uint8)
    stops = [0]
    ends = []
    for (start, stop), role in zip(pairwise(cuts), _ready_made(raw), strict=True):
        text = raw.texts[role or "train"]
        characters = range(len(text)) if role else range(start, stop)
        for piece in text.pieces(characters):
            spool.append(piece.encode())
        ends.append(text.ends_in(characters) - characters.start + stops[-1])
        stops.append(stops[-1] + len(characters))
    text = replace(LongText.from_utf8(spool.finish()), document_ends=np.concatenate(ends))
    return Layout(text, stops[1:], [0, 0, 0])


def _document_layout(
    documents: Documents,
    raw: RawCorpus,
    options: CorpusOptions,
    in_order: bool,
    workspace: Workspace,
) -> Layout:
    copies = [0, 0]
    if in_order:
        own = np.split(np.arange(len(documents))[: options.max_documents], [len(documents)] * 2)
    else:
        shuffle = shuffle_by_content(documents, options.max_documents)
        places = _assign_groups(shuffle, documents, raw, options)
        own = [shuffle.documents_in(places == place) for place in range(3)]
        copies = [len(shuffle.indices) - shuffle.distinct, shuffle.distinct - shuffle.groups]
        del shuffle
    spool = workspace.spool(np.uint8)
    byte_stops = []
    ends = []
    for indices, role in zip(own, _ready_made(raw), strict=True):
        part = Documents(raw, role, documents.terminator, workspace) if role else documents
        indices = np.arange(len(part)) if role else indices
        ends.append(np.cumsum(part.sizes(indices)) + (len(spool) - 1))
        part.write(indices, spool)
        byte_stops.append(len(spool))
    text = LongText.from_utf8(spool.finish(), np.concatenate(ends))
    stops = [text.characters_before(stop) for stop in byte_stops]
    return Layout(text, stops, list(map(len, ends)), *copies)


def _assign_groups(
    shuffle: Shuffle, documents: Documents, raw: RawCorpus, options: CorpusOptions
) -> np.ndarray:
    """The part of each group, from 0 for training to 2 for held-out.

    A part takes its share of the groups, from the end. If that is far from its share of the text,
    it takes the last groups that fit.
    """
    sizes = np.add.reduceat(documents.sizes(shuffle.indices), shuffle.group_starts[:-1])
    places = np.zeros(shuffle.groups, np.int8)
    for place, share in zip((2, 1), _shares(raw, options), strict=True):
        left = np.flatnonzero(places == 0)
        chosen = left[int(round(len(left) * (1 - share), 6)) :]
        wanted = share * sizes[left].sum()
        is_used = place == 2 or options.validation
        if is_used and not wanted / _TOLERANCE <= sizes[chosen].sum() <= wanted * _TOLERANCE:
            chosen = _fitting(left[::-1], sizes, wanted)
            if sizes[chosen].sum() < wanted / _TOLERANCE or len(chosen) == len(left):
                raise SettingNeeded(
                    f"{options.source} has too few documents, or too uneven, to set {share:.0%} of "
                    f"it aside: the largest, with its copies, is {sizes.max() / sizes.sum():.0%}.",
                    {"to split it in order, as running text": {"documents": "none"}},
                )
        places[chosen] = place
    return places


def _fitting(groups: Longs, sizes: Longs, wanted: float) -> Longs:
    """The first groups that come to about `wanted` bytes, passing over any that is too large."""
    chosen = []
    total = 0
    for group in groups:
        if total >= wanted:
            break
        # One that overshoots is taken only if that comes nearer, or if the part is far too small.
        most = wanted * _TOLERANCE if total < wanted / _TOLERANCE else 2 * wanted - total
        if total + sizes[group] <= most:
            chosen.append(group)
            total += sizes[group]
    return np.array(chosen, np.int64)


def _ready_made(raw: RawCorpus) -> list[Role | None]:
    roles: tuple[Role, ...] = ("valid", "test")
    return [None, *(role if role in raw.texts else None for role in roles)]


def _shares(raw: RawCorpus, options: CorpusOptions) -> tuple[float, float]:
    """What is held out of the source, and the validation slice's share of the rest."""
    holdout = 0 if "test" in raw.texts else options.holdout
    return holdout, 0 if "valid" in raw.texts else VALIDATION_SHARE


def _cuts(count: int, raw: RawCorpus, options: CorpusOptions) -> list[int]:
    """Where the source's own three parts begin and end. One that is ready-made gets nothing."""
    holdout, validation = _shares(raw, options)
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
    near_copies: int

    @property
    def name(self) -> str:
        return short_name(self.options.source)

    @property
    def documents(self) -> int:
        """Running text has none."""
        return sum(part.documents for part in self.parts())

    @property
    def key(self) -> list[str | int]:
        """The cache key for whatever is built from it."""
        return [self.checksum, self.train.characters.stop, self.validation.characters.stop]

    def is_ready_made(self, role: Role) -> bool:
        """Whether the validation slice or the held-out part came in files of its own."""
        return role in self.facts.checksums

    def parts(self) -> tuple[Part, Part, Part]:
        return self.train, self.validation, self.heldout

    def summary(self) -> str:
        """How it was read, in one line: the format, column, documents and share held out."""
        facts = self.facts
        clauses = [facts.format, *(f"column {field}" for field in facts.fields)]
        if (files := sum(map(len, facts.files.values()))) > 1:
            clauses.append(f"{files:,} files")
        if not self.documents:
            clauses = [clause for clause in clauses if clause != "text"]
            clauses += ["running text", counted(len(self.text), "character")]
        elif self.options.documents == "lines":
            clauses.append(f"a list of {counted(self.documents, 'line')}")
        else:
            clauses.append(counted(self.documents, "document"))
        share = len(self.heldout.characters) / len(self.text)
        clauses.append(f"{share:.1%} held out" if share else "nothing held out")
        return f"{self.name}: {', '.join(clauses)}"


def read_split(
    options: CorpusOptions, workspace: Workspace | None = None, *, in_order: bool = False
) -> SplitText:
    """Read a corpus and split it, without tokenizing. The arguments are `load_corpus`'s.

    With `in_order`, which is for a text that is scored whole, documents are not shuffled.
    """
    workspace = workspace or Workspace()
    raw = read_corpus(options, workspace)
    resolved = {"sha256": raw.facts.checksum, "documents": document_mode(raw, options)}
    options = options.model_copy(update=resolved)
    arrays = _cached_layout(raw, options, in_order, workspace)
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
            "Use a longer text.",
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
        layout["near_copies"],
    )


def read_secondary(
    options: CorpusOptions, source: str, workspace: Workspace, *, in_order: bool = False
) -> SplitText:
    """A second corpus, in the first one's encoding, and from the same column if it has that.

    It has no keys of its own, so the first one's settle what its files leave open.
    """
    other = options.for_other(source)
    try:
        return read_split(other, workspace, in_order=in_order)
    except NotATable:
        other = other.model_copy(update={"field": None, "header": None})
    except SettingNeeded as error:
        for choice in error.choices:
            if options.with_choice(choice) == options:
                return read_split(other.with_choice(choice), workspace, in_order=in_order)
    try:
        return read_split(other, workspace, in_order=in_order)
    except SettingNeeded as error:
        hint = (
            "The keys of [corpus] describe the first corpus. Save this one in UTF-8, as plain text "
            "or as JSONL with the key `text`."
        )
        raise InputError(error.message, hint) from None


def _cached_layout(
    raw: RawCorpus, options: CorpusOptions, in_order: bool, workspace: Workspace
) -> Arrays:
    def build() -> Arrays:
        layout = build_layout(raw, options, in_order, workspace)
        text = raw.texts["train"] if layout.text is None else layout.text
        facts = {name: value for name, value in vars(layout).items() if name != "text"}
        arrays = {"layout": json_array(facts | {"checksum": digest(text.utf8)})}
        return arrays if layout.text is None else {**arrays, **text.to_arrays("text")}

    inputs = options.model_dump(include={"sha256", "documents", "holdout", "max_documents"})
    inputs["validation"] = options.validation and options.documents != "none"
    # A separator and a mention of one have the same checksum.
    inputs["ends"] = [len(ends) for ends in raw.byte_ends.values()]
    return workspace.cached("split", inputs | {"in_order": in_order}, build)
