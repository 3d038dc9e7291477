"""Cutting a text into its training part, validation slice and held-out part."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from agpt_core.base.errors import InputError
from agpt_core.text.files import checksum
from agpt_core.text.options import CorpusOptions
from agpt_core.text.sources import read_source, short_name

SEPARATOR = "<|endoftext|>"
END = "\0"
"""Stands for the separator in memory, as one character. No corpus may hold it."""
VALIDATION_SHARE = 0.05


@dataclass(frozen=True)
class SplitText:
    name: str
    source_checksum: str
    """Of the text as it was read."""
    text: str
    """With its documents shuffled, each closed by `END`."""
    train_stop: int
    validation_stop: int

    @cached_property
    def checksum(self) -> str:
        return checksum(self.text)

    def parts(self) -> tuple[str, str, str]:
        text, first, second = self.text, self.train_stop, self.validation_stop
        return text[:first], text[first:second], text[second:]


def read_split(options: CorpusOptions) -> SplitText:
    return split_text(read_source(options.source, options.encoding), options)


def split_text(text: str, options: CorpusOptions) -> SplitText:
    name, source_checksum = short_name(options.source), checksum(text)
    if options.sha256 not in (None, source_checksum):
        raise InputError(
            f"{options.source} has changed since its checksum was recorded, "
            f"from {str(options.sha256)[:12]} to {source_checksum[:12]}.",
            "Put the old text back, or start afresh from the new one. "
            "A preset pins it in corpus.sha256.",
        )
    documents = [part.strip("\n") for part in text.split(SEPARATOR) if part.strip("\n")]
    if len(documents) < 2:
        text = text.replace(SEPARATOR, END)
        return SplitText(name, source_checksum, text, *_cuts(len(text), options, "characters"))
    # The order rests on no library's generator, so a split is the same in every release.
    order = sorted(range(len(documents)), key=lambda n: hashlib.sha256(b"%d" % n).digest())
    documents = [documents[n] + END for n in order[: options.max_documents]]
    cuts = (sum(map(len, documents[:cut])) for cut in _cuts(len(documents), options, "documents"))
    return SplitText(name, source_checksum, "".join(documents), *cuts)


def _cuts(count: int, options: CorpusOptions, unit: str) -> tuple[int, int]:
    validation_stop = int(round(count * (1 - options.holdout), 6))
    train_stop = int(round(validation_stop * (1 - VALIDATION_SHARE * options.validation), 6))
    if train_stop == 0:
        raise InputError(
            f"{options.source} is too short to split ({unit}: {count}).", "Use a longer text."
        )
    return train_stop, validation_stop
