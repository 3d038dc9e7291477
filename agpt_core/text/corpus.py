"""A corpus as tokens: `load_corpus`, and the `Corpus` that it returns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from agpt_core.base.arrays import TOKEN, Longs, Tokens
from agpt_core.base.mapped import release
from agpt_core.base.parallel import parallel_stream
from agpt_core.base.workspace import Arrays, Workspace, json_array, json_value
from agpt_core.text.options import CorpusOptions
from agpt_core.text.overlap import repeated_spans
from agpt_core.text.spans import Spans
from agpt_core.text.split import SplitText, read_split
from agpt_core.text.tokenizers import Tokenizer
from agpt_core.text.vocabulary import learn_tokenizer, whole_pieces


class EncodedPiece(NamedTuple):
    characters: range
    tokens: range


@dataclass(frozen=True)
class Corpus:
    """A tokenized corpus. `train`, `validation` and `heldout` are ranges of `tokens`."""

    split: SplitText
    tokenizer: Tokenizer
    tokens: Tokens
    """Read-only, and perhaps memory-mapped. Characters that the tokenizer lacks are not in it."""
    train: range
    validation: range
    heldout: range
    pieces: Sequence[EncodedPiece]
    repeats: Spans
    """The characters after the training part that repeat earlier text."""

    @property
    def train_tokens(self) -> Tokens:
        return self.tokens[: self.train.stop]

    def token_starts(self, piece: EncodedPiece) -> Longs:
        """Where in the text each token of a piece begins."""
        tokens = self.tokens[piece.tokens.start : piece.tokens.stop]
        starts = self.tokenizer.starts(self.split.text.read(piece.characters), tokens)
        release(self.tokens)
        return starts + piece.characters.start

    def characters(self, tokens: range) -> range:
        """Where a range of tokens lies in the text."""
        return range(self._offset_of(tokens.start), self._offset_of(tokens.stop))

    def _offset_of(self, token: int) -> int:
        for piece in self.pieces:
            if token == piece.tokens.start:
                return piece.characters.start
            if token in piece.tokens:
                return int(self.token_starts(piece)[token - piece.tokens.start])
        return len(self.split.text)


def tokenize(split: SplitText, tokenizer: Tokenizer, workspace: Workspace) -> Corpus:
    """Each part is encoded alone, so no token straddles a cut."""

    def encode() -> Arrays:
        spool = workspace.spool(TOKEN)
        bounds = [(0, 0)]
        part_stops = []
        for part in split.parts():
            pieces = whole_pieces(split.text, part.characters, tokenizer.safe_cut)
            for piece, tokens in parallel_stream(tokenizer.encode_known, pieces, workspace.threads):
                done = bounds[-1][0] + len(piece)
                workspace.progress(done / len(split.text), "tokenizing")
                spool.append(tokens)
                bounds.append((done, len(spool)))
            part_stops.append(len(spool))
        layout = json_array({"bounds": bounds, "part_stops": part_stops})
        return {"tokens": spool.finish(), "layout": layout}

    inputs = {"split": split.key, "tokenizer": tokenizer.checksum}
    arrays = workspace.cached("tokens", inputs, encode)
    layout = json_value(arrays["layout"])
    train_stop, validation_stop, stop = layout["part_stops"]
    return Corpus(
        split,
        tokenizer,
        arrays["tokens"],
        range(train_stop),
        range(train_stop, validation_stop),
        range(validation_stop, stop),
        list(_pieces(layout["bounds"])),
        repeated_spans(split, workspace),
    )


def _pieces(bounds: list[list[int]]) -> Iterator[EncodedPiece]:
    for (character, token), (next_character, next_token) in pairwise(bounds):
        yield EncodedPiece(range(character, next_character), range(token, next_token))


def load_corpus(options: CorpusOptions, workspace: Workspace | None = None) -> Corpus:
    """Read, split and tokenize a corpus, with a vocabulary that is learned from it.

    Args:
        options: The source, and how to read, split and tokenize it.
        workspace: Gives threads, a cache and progress. The default caches nothing.

    Raises:
        InputError: The files cannot be read, or are too short to split.

    Example:
        >>> corpus = load_corpus(CorpusOptions(source="python-docs", tokenizer="byte"))
        >>> corpus.tokenizer.size, corpus.train_tokens.dtype.name
        (256, 'uint16')
    """
    workspace = workspace or Workspace()
    split = read_split(options, workspace)
    return tokenize(split, learn_tokenizer(split, workspace), workspace)
