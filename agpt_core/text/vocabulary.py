"""Learning a vocabulary from a corpus, and growing one for new text."""

from collections.abc import Callable, Iterator

from agpt_core.base.workspace import Arrays, Workspace, json_array, json_value
from agpt_core.text.hub import tokenizer_file
from agpt_core.text.long_text import PIECE, LongText
from agpt_core.text.split import SplitText
from agpt_core.text.tokenizers import (
    BpeTokenizer,
    ByteTokenizer,
    CharTokenizer,
    HfTokenizer,
    Tokenizer,
    WordTokenizer,
    last_word_end,
    read_tokenizer_json,
    restore_tokenizer,
    symbols_of,
)

BPE_SAMPLE = 8_000_000
"""The most characters that BPE learns from. They are spread evenly over the training part."""
_BPE_EXCERPTS = 1000


def whole_pieces(text: LongText, characters: range, cut: Callable[[str], int]) -> Iterator[str]:
    """A range of a text in pieces, each of which ends where `cut` says."""
    while characters:
        piece = text.read(characters[:PIECE])
        if len(piece) < len(characters):
            piece = piece[: cut(piece)]
        yield piece
        characters = characters[len(piece) :]


def symbols_in(text: LongText, checksum: str, characters: range, workspace: Workspace) -> str:
    """`checksum` is that of the whole text."""

    def collect() -> Arrays:
        pieces = _with_progress(text.pieces(characters), len(characters), workspace)
        return {"symbols": json_array(symbols_of(pieces))}

    inputs = {"text": checksum, "range": [characters.start, characters.stop]}
    return json_value(workspace.cached("symbols", inputs, collect)["symbols"])


def all_symbols(split: SplitText, workspace: Workspace) -> str:
    return symbols_in(split.text, split.checksum, range(len(split.text)), workspace)


def vocabulary_symbols(split: SplitText, workspace: Workspace) -> str:
    """All but those that only a ready-made validation part has: it must not sway a test score."""
    if not split.is_ready_made("valid"):
        return all_symbols(split, workspace)
    parts = split.train.characters, split.heldout.characters
    return "".join(symbols_in(split.text, split.checksum, part, workspace) for part in parts)


def learn_tokenizer(split: SplitText, workspace: Workspace) -> Tokenizer:
    """A character vocabulary lists the symbols. Pieces and words come from the training part."""
    options = split.options
    if options.tokenizer == "char":
        return CharTokenizer(vocabulary_symbols(split, workspace))
    if options.tokenizer == "byte":
        return ByteTokenizer()
    if options.has_outside_tokenizer:
        return HfTokenizer(read_tokenizer_json(tokenizer_file(options.tokenizer)))

    def learn() -> Arrays:
        learned = _learn_bpe if options.tokenizer == "bpe" else _learn_words
        return {"tokenizer": json_array(learned(split, workspace).describe())}

    inputs = {
        "split": split.key,
        **options.model_dump(include={"tokenizer", "vocab_size"}),
    }
    return restore_tokenizer(json_value(workspace.cached("tokenizer", inputs, learn)["tokenizer"]))


def grow_words(
    tokenizer: WordTokenizer, text: LongText, checksum: str, trained: range, workspace: Workspace
) -> Tokenizer:
    """With the new words of the range of a text that is trained on."""

    def grow() -> Arrays:
        grown = tokenizer.grown(_word_pieces(text, trained, workspace))
        return {"tokenizer": json_array(grown.describe())}

    inputs = {"text": checksum, "stop": trained.stop, "grown_from": tokenizer.checksum}
    return restore_tokenizer(json_value(workspace.cached("tokenizer", inputs, grow)["tokenizer"]))


def _learn_bpe(split: SplitText, workspace: Workspace) -> Tokenizer:
    workspace.progress(0, "learning the vocabulary")
    trained = split.train.characters
    excerpts = split.text.excerpts(trained, _BPE_EXCERPTS, BPE_SAMPLE // _BPE_EXCERPTS)
    return BpeTokenizer.learn("\n".join(excerpts), split.options.vocab_size)


def _learn_words(split: SplitText, workspace: Workspace) -> Tokenizer:
    pieces = _word_pieces(split.text, split.train.characters, workspace)
    return WordTokenizer.learn(pieces, split.options.vocab_size)


def _word_pieces(text: LongText, characters: range, workspace: Workspace) -> Iterator[str]:
    return _with_progress(whole_pieces(text, characters, last_word_end), len(characters), workspace)


def _with_progress(pieces: Iterator[str], length: int, workspace: Workspace) -> Iterator[str]:
    done = 0
    for piece in pieces:
        workspace.progress(done / length, "learning the vocabulary")
        yield piece
        done += len(piece)
