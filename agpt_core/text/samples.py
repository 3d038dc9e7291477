"""Sampled corpora as text files, each with its record beside it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from agpt_core.base.arrays import TOKEN, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.parallel import parallel_stream
from agpt_core.base.workspace import Arrays, Workspace, digest, json_array, json_value
from agpt_core.text.files import TextFile, checksum
from agpt_core.text.folders import stamps, unchanged
from agpt_core.text.long_text import LongText
from agpt_core.text.options import CorpusOptions
from agpt_core.text.reading import TextWriter, read_corpus, separated
from agpt_core.text.records import Provenance, Record, read_record, write_with_record
from agpt_core.text.symbols import MARKER, SEPARATOR
from agpt_core.text.tokenizers import Tokenizer
from agpt_core.text.vocabulary import whole_pieces


@dataclass(frozen=True)
class SampleFile:
    """A text that is trained on whole, with no split."""

    text: LongText
    checksum: str
    record: Record | None
    matches_record: bool

    @property
    def provenance(self) -> Provenance:
        """What it was sampled from. It is incomplete unless the record matches the file."""
        exposures = self.record.provenance.exposures if self.record else ()
        complete = bool(self.record and self.matches_record and self.record.provenance.complete)
        return Provenance(exposures=exposures, complete=complete)

    @property
    def has_marker(self) -> bool:
        return bool(self.record and self.record.marker)

    def tokens(self, tokenizer: Tokenizer, workspace: Workspace) -> Tokens:
        def encode() -> Arrays:
            spool = workspace.spool(TOKEN)
            encode_piece = tokenizer.encode_marked if self.has_marker else tokenizer.encode
            done = 0
            pieces = whole_pieces(self.text, range(len(self.text)), tokenizer.safe_cut)
            for piece, tokens in parallel_stream(encode_piece, pieces, workspace.threads):
                workspace.progress(done / len(self.text), "tokenizing")
                spool.append(tokens)
                done += len(piece)
            return {"tokens": spool.finish()}

        inputs = {"file": self.checksum, "tokenizer": tokenizer.checksum, "marker": self.has_marker}
        return workspace.cached("tokens", inputs, encode)["tokens"]


def write_sample(
    path: Path,
    tokens: Tokens,
    tokenizer: Tokenizer,
    *,
    corpus: CorpusOptions,
    provenance: Provenance,
    marker: bool,
    aligned_to: int | None,
) -> None:
    text = tokenizer.decode(tokens)
    if marker and text.count(MARKER) != np.count_nonzero(tokens == TOKEN(tokenizer.size)):
        raise InputError("The corpus itself holds U+E000, the marker.", "Sample without a marker.")
    # Reading drops one BOM, so a text that begins with that character needs another.
    content = text.encode("utf-8-sig" if text.startswith("\ufeff") else "utf-8")
    record = Record(
        sha256=checksum(text),
        tokenizer=tokenizer.describe(),
        provenance=provenance,
        corpus=corpus,
        marker=marker,
        aligned_to=aligned_to,
        mentions=_mentions(text, tokens, tokenizer),
    )
    write_with_record(path, content, record)


def _mentions(text: str, tokens: Tokens, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The number of each separator in the decoded text that no end-of-text token wrote."""
    if SEPARATOR not in text:
        return ()
    is_end = np.array([piece == SEPARATOR.encode() for piece in tokenizer.pieces])
    ends = np.flatnonzero(is_end[tokens])
    if len(ends) == text.count(SEPARATOR):
        return ()
    numbers: list[int] = []
    for closed, document in enumerate(np.split(tokens, ends + 1)):
        count = tokenizer.decode(document).count(SEPARATOR) - (closed < len(ends))
        numbers += range(closed + len(numbers), closed + len(numbers) + count)
    return tuple(numbers)


def read_sample(options: CorpusOptions, workspace: Workspace) -> SampleFile:
    """Read the file at `options.source`, and the record beside it if there is one."""
    record = read_record(Path(options.source))
    if record:
        # A seam can put an accent after a new letter, so composing could change the text.
        text, saved_checksum = _read_as_saved(options.source, record.mentions, workspace)
        if saved_checksum == record.sha256:
            return SampleFile(text, _digest(text, saved_checksum, workspace), record, True)
        options = options.model_copy(update={"encoding": "utf-8", "format": "text"})
    raw = read_corpus(options, workspace)
    text = raw.texts["train"]
    read_checksum = raw.facts.checksums["train"]
    matches_record = bool(record and record.sha256 == read_checksum)
    return SampleFile(text, _digest(text, read_checksum, workspace), record, matches_record)


def _read_as_saved(
    source: str, mentions: tuple[int, ...], workspace: Workspace
) -> tuple[LongText, str]:
    before = stamps([source])

    def read() -> Arrays:
        writer = TextWriter(source, workspace, compose=False)
        with unchanged([source], before):
            for block in separated(TextFile(Path(source)).blocks(), set(mentions)):
                writer.write(block)
        text, _, saved_checksum = writer.finish()
        return {**text.to_arrays("text"), "checksum": json_array(saved_checksum)}

    arrays = workspace.cached("text", {"sample": before, "mentions": mentions}, read)
    return LongText.from_arrays(arrays, "text"), json_value(arrays["checksum"])


def _digest(text: LongText, read_checksum: str, workspace: Workspace) -> str:
    """The SHA-256 of the text as it is in memory, where a separator is one character."""

    def compute() -> Arrays:
        return {"checksum": json_array(digest(text.utf8))}

    inputs = {"digest": read_checksum, "documents": len(text.document_ends)}
    return json_value(workspace.cached("text", inputs, compute)["checksum"])
