"""Looking things up in the text that a model learned from."""

import re
from bisect import bisect_left, bisect_right

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import Longs, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.inputs import own_corpus
from agpt_core.lens.findings import ContextMatch, Copy, Excerpt
from agpt_core.lens.subjects import top_predictions
from agpt_core.models.checkpoint import Checkpoint
from agpt_core.text.corpus import Corpus, tokenize
from agpt_core.text.sources import is_available
from agpt_core.text.split import read_split
from agpt_core.text.symbols import END, SEPARATOR
from agpt_core.text.tokenizers import Tokenizer
from agpt_core.trie.matching import longest_match, match_lengths
from agpt_core.trie.radix import build_trie

LONGEST_CONTEXT = 32
MAX_INDEXED = 50_000_000
SHORTEST_COPY = 24
"""In bytes of UTF-8, which is about five words in any script."""
_REPEATS = re.compile(r"(.)\1+", re.DOTALL)
"""An indent or a rule counts as one character."""
_AROUND = 60


class TrainingText:
    """The training part of a checkpoint's corpus. For a walk, that is the text that was walked."""

    def __init__(self, corpus: Corpus, workspace: Workspace) -> None:
        self.corpus = corpus
        self.is_truncated = len(corpus.train) > MAX_INDEXED
        self.trie = build_trie(corpus.train_tokens[:MAX_INDEXED], LONGEST_CONTEXT, workspace)

    def lacks(self, tokens: Tokens) -> NDArray[np.bool_]:
        counts = np.zeros(self.corpus.tokenizer.size, np.int64)
        counts[: len(self.trie.roots) - 1] = np.diff(self.trie.roots)
        return counts[tokens] == 0

    def context_lengths(self, tokens: Tokens, positions: range) -> Longs:
        """For each position, the length of its context's longest suffix in the training text."""
        first = max(0, positions.start - LONGEST_CONTEXT)
        lengths = match_lengths(self.trie, tokens[first : positions.stop])
        # A match that starts later never ends sooner, so the ends are in order.
        ends = np.arange(len(lengths)) + np.minimum(lengths, LONGEST_CONTEXT)
        wanted = np.arange(positions.start - first, positions.stop - first)
        return wanted - ends.searchsorted(wanted)

    def context_match(self, tokens: Tokens, position: int) -> ContextMatch:
        length = int(self.context_lengths(tokens, range(position, position + 1))[0])
        while not len(starts := self._occurrences(tokens[position - length : position])):
            length -= 1  # it occurs only at the very end
        tokenizer = self.corpus.tokenizer
        next_tokens = self.trie.tokens[starts + length]
        counts = np.bincount(next_tokens, minlength=tokenizer.size)
        true_token = int(tokens[position])
        shown = true_token if counts[true_token] else counts.argmax()
        start = int(starts[np.argmax(next_tokens == shown)])
        example = self._excerpt(range(start, start + length))
        return ContextMatch(
            length, len(starts), top_predictions(tokenizer, counts, true_token), example
        )

    def _occurrences(self, context: Tokens) -> Longs:
        """The start of each occurrence that has a token after it."""
        trie = self.trie

        def path(start: int) -> list[int]:
            return trie.tokens[start : start + len(context)].tolist()

        low = bisect_left(trie.starts, context.tolist(), key=path)
        high = bisect_right(trie.starts, context.tolist(), key=path)
        starts = trie.starts[low:high].astype(np.int64)
        return starts[starts + len(context) < len(trie.tokens)]

    def _excerpt(self, tokens: range) -> Excerpt:
        characters = self.corpus.characters(tokens)
        read = self.corpus.split.text.read
        stop = min(characters.stop + _AROUND, self.corpus.split.train.characters.stop)
        return Excerpt(
            before=read(range(characters.start - _AROUND, characters.start)),
            found=read(characters),
            after=read(range(characters.stop, stop)),
            place=characters.start,
        )

    def copies_in(self, text: str) -> list[Copy]:
        """Verbatim spans of the training text, by greedy longest match from the left."""
        tokenizer = self.corpus.tokenizer
        readable = text.replace(SEPARATOR, END) if tokenizer.reads_separator else text
        tokens = tokenizer.encode_known(readable)
        bounds = np.append(tokenizer.starts(readable, tokens), len(readable)).tolist()
        copies = []
        position = 0
        while position < len(tokens):
            source = longest_match(self.trie, tokens, position)
            start = bounds[position]
            stop = bounds[position + len(source)]
            if len(_REPEATS.sub(r"\1", readable[start:stop]).encode()) >= SHORTEST_COPY:
                places = _with_separators(readable, start), _with_separators(readable, stop)
                copies.append(Copy(*places, self._excerpt(source)))
                position += len(source)
            else:
                position += 1
        return copies


def _with_separators(text: str, place: int) -> int:
    """The same place, once each document's end is spelled out again."""
    return place + text.count(END, 0, place) * (len(SEPARATOR) - 1)


def training_text(
    checkpoint: Checkpoint, tokenizer: Tokenizer, workspace: Workspace
) -> TrainingText | None:
    """None if its corpus is unknown, gone, changed, or split differently today."""
    options = own_corpus(checkpoint)
    if not options or not all(map(is_available, options.sources())):
        return None
    try:
        corpus = tokenize(read_split(options, workspace), tokenizer, workspace)
    except InputError:
        return None
    exposures = checkpoint.description.provenance.exposures
    learned = {exposure.checksum for exposure in exposures if exposure.name == corpus.split.name}
    if learned and corpus.split.checksum not in learned:
        return None
    return TrainingText(corpus, workspace) if corpus.train else None
