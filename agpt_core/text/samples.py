"""Sampled corpora as text files, each with its record beside it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from agpt_core.base.arrays import TOKEN, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.files import write_atomically
from agpt_core.text.files import checksum, composed, read_file
from agpt_core.text.options import CorpusOptions
from agpt_core.text.records import Provenance, Record, read_record, write_record
from agpt_core.text.sources import read_source
from agpt_core.text.split import END, SEPARATOR
from agpt_core.text.tokenizers import MARKER, Tokenizer


@dataclass(frozen=True)
class SampleFile:
    text: str
    record: Record | None
    provenance: Provenance

    def tokens(self, tokenizer: Tokenizer) -> Tokens:
        if not (self.record and self.record.marker):
            return tokenizer.encode(self.text)
        return tokenizer.encode_marked(self.text)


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
    write_atomically(path, text.encode("utf-8-sig" if text.startswith("\ufeff") else "utf-8"))
    record = Record(
        sha256=checksum(text),
        tokenizer=tokenizer.describe(),
        provenance=provenance,
        corpus=corpus,
        marker=marker,
        aligned_to=aligned_to,
    )
    write_record(path, record)


def read_sample(path: Path, encoding: str) -> SampleFile:
    """A text to train on. Without a record that fits it, nobody knows what it was made from."""
    record, provenance = read_record(path), Provenance(complete=False)
    # A seam can put an accent after a letter that it never followed, so composing could change it.
    text = read_file(path) if record else read_source(str(path), encoding)
    if record:
        text = text if checksum(text) == record.sha256 else composed(text)
        unedited = checksum(text) == record.sha256
        provenance = record.provenance if unedited else record.provenance.joined(provenance)
    return SampleFile(text.replace(SEPARATOR, END), record, provenance)
