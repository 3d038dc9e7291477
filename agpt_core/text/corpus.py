"""A split text as tokens."""

from dataclasses import dataclass

import numpy as np

from agpt_core.base.arrays import Tokens
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.text.files import checksum
from agpt_core.text.options import CorpusOptions
from agpt_core.text.split import SplitText, read_split
from agpt_core.text.tokenizers import BpeTokenizer, CharTokenizer, Tokenizer


@dataclass(frozen=True)
class Corpus:
    split: SplitText
    tokenizer: Tokenizer
    tokens: Tokens
    train: range
    validation: range
    heldout: range

    @property
    def train_tokens(self) -> Tokens:
        return self.tokens[: self.train.stop]

    def characters(self, tokens: range) -> range:
        """Where a range of tokens lies in the text."""
        lengths = self.tokenizer.lengths[self.tokens[: tokens.stop]]
        return range(int(lengths[: tokens.start].sum()), int(lengths.sum()))


def learn_tokenizer(
    split: SplitText, options: CorpusOptions, workspace: Workspace, more_symbols: str = ""
) -> Tokenizer:
    """A character vocabulary lists every symbol. BPE sees the training part alone."""
    if options.tokenizer == "char":
        return CharTokenizer(set(split.text) | set(more_symbols))
    text = split.parts()[0]

    def learn() -> Arrays:
        workspace.progress(0, "learning the tokenizer")
        return {
            "model": np.frombuffer(BpeTokenizer.learn(text, options.vocab_size).model, np.uint8)
        }

    inputs = {"text": checksum(text), "size": options.vocab_size, "layout": 1}
    return BpeTokenizer(workspace.cached("tokenizer", inputs, learn)["model"].tobytes())


def tokenize(split: SplitText, tokenizer: Tokenizer, workspace: Workspace) -> Corpus:
    """Each part is encoded alone, so no token straddles a cut."""

    def encode() -> Arrays:
        parts = [tokenizer.encode(part) for part in split.parts()]
        return {"tokens": np.concatenate(parts), "stops": np.cumsum([len(p) for p in parts])}

    if isinstance(tokenizer, CharTokenizer):  # quicker than a cache
        arrays = encode()
    else:
        cuts = [split.train_stop, split.validation_stop]
        inputs = {"text": split.checksum, "cuts": cuts, "layout": 1}
        inputs["tokenizer"] = checksum(str(tokenizer.describe()))
        arrays = workspace.cached("tokens", inputs, encode)
    first, second, third = arrays["stops"].tolist()
    ranges = range(first), range(first, second), range(second, third)
    return Corpus(split, tokenizer, arrays["tokens"], *ranges)


def load_corpus(options: CorpusOptions, workspace: Workspace | None = None) -> Corpus:
    """Read, split and tokenize a corpus in a vocabulary of its own."""
    split, workspace = read_split(options), workspace or Workspace()
    return tokenize(split, learn_tokenizer(split, options, workspace), workspace)
