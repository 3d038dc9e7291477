"""Tokenizers. Those for characters, bytes and byte-pair pieces lose nothing."""

import base64
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import TOKEN, Longs, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_VOCABULARY
from agpt_core.text.files import checksum, composed
from agpt_core.text.long_text import PIECE, begins_character
from agpt_core.text.symbols import (
    CODE_POINTS,
    END,
    MARKER,
    SEPARATOR,
    code_points,
    from_code_points,
)

if TYPE_CHECKING:
    from agpt_core.text.bpe_encoder import Merges


_LAST_WORD_END = re.compile(r".*\S(?=[ \n\0])", re.DOTALL)


class Tokenizer(ABC):
    """Turns text into tokens and back. A corpus and a checkpoint each bring their own.

    Args:
        pieces: The UTF-8 bytes of each token, by id.

    Example:
        >>> tokenizer = CharTokenizer("hello")
        >>> tokenizer.size, tokenizer.decode(tokenizer.encode("hole"))
        (4, 'hole')
    """

    kind: str
    is_learned = False
    """Whether its tokens rest on the training part's statistics, and not only on its symbols."""
    is_lossless = True
    reads_separator = True
    """Whether a typed `<|endoftext|>` ends a document. Not for a model that saw none end."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.size = len(pieces)
        self.lengths = np.array([sum(b & 0xC0 != 0x80 for b in p) for p in pieces], np.int32)
        """The characters that begin in each token."""
        self.pieces = [
            *(piece.replace(END.encode(), SEPARATOR.encode()) for piece in pieces),
            MARKER.encode(),
        ]

    @abstractmethod
    def encode_known(self, text: str) -> Tokens:
        """The tokens of `text` without the characters that it `lacks`. Threads may share this."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Plain JSON, for `restore_tokenizer`."""

    @cached_property
    def checksum(self) -> str:
        return checksum(json.dumps(self.describe(), sort_keys=True))

    def normalize(self, typed: str) -> str:
        """A prompt as a corpus is read: composed accents, no BOM, and plain newlines."""
        text = composed(typed).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        return text.replace(SEPARATOR, END) if self.reads_separator else text

    def lacks(self, text: str) -> NDArray[np.bool_]:
        """For each character, whether no token stands for it."""
        return np.zeros(len(text), np.bool_)

    def encode(self, text: str) -> Tokens:
        """The uint16 tokens of `text`. A character without a token is an `InputError`."""
        lacking = self.lacks(text)
        if lacking.any():
            raise unknown_symbols_error({text[index] for index in np.flatnonzero(lacking)})
        return self.encode_known(text)

    def starts(self, text: str, tokens: Tokens) -> Longs:
        """The character offset in `text` of each of its `tokens`."""
        lengths = self.lengths[tokens]
        return np.cumsum(lengths, dtype=np.int64) - lengths

    def bounds(self, text: str, tokens: Tokens) -> tuple[Longs, Longs]:
        """Where in `text` each token's characters start and stop. Bytes share their character."""
        starts = self.starts(text, tokens)
        lengths = self.lengths[tokens]
        return starts - (lengths == 0), starts + lengths

    def extents(self, text: str, starts: Longs, stops: Longs) -> tuple[Longs, Longs]:
        """For tokens with these `bounds`, the characters that must all repeat to skip each."""
        return starts, stops

    def is_oov(self, text: str, tokens: Tokens, starts: Longs, stops: Longs) -> NDArray[np.bool_]:
        """For tokens with these `bounds`, whether each stands in for an out-of-vocabulary word."""
        return np.zeros(len(tokens), np.bool_)

    def safe_cut(self, text: str) -> int:
        """The length of a prefix of `text` whose tokens do not depend on what follows it."""
        return len(text)

    def opening(self) -> Tokens:
        """The context of an empty prompt: a newline, if there is a token for one."""
        known = (self.pieces.index(piece) for piece in (b"\n", b" ") if piece in self.pieces)
        return np.array([next(known, 0)], TOKEN)

    def encode_marked(self, text: str) -> Tokens:
        """Reads `MARKER` as the marker's token."""
        marker = np.array([self.size], TOKEN)
        parts = [tokens for part in text.split(MARKER) for tokens in (marker, self.encode(part))]
        return np.concatenate(parts[1:])

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of `tokens`. Byte tokens that form half a character show as U+FFFD."""
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")


def last_word_end(text: str) -> int:
    """The last place where white space follows a word, or else the text's end."""
    found = _LAST_WORD_END.match(text)
    return found.end() if found else len(text)


def unknown_symbols_error(symbols: Iterable[str]) -> InputError:
    lacking = sorted(symbols)
    shown = ", ".join(repr(symbol.replace(END, SEPARATOR)) for symbol in lacking[:8])
    return InputError(
        f"The vocabulary lacks {len(lacking)} of this text's characters: {shown}.",
        'Keep to its symbols, or train with corpus.tokenizer = "byte", which lacks none.',
    )


def symbols_of(pieces: Iterable[str]) -> str:
    """The distinct characters, in code-point order."""
    present = np.zeros(CODE_POINTS, np.bool_)
    for piece in pieces:
        present[code_points(piece)] = True
    return from_code_points(np.flatnonzero(present).astype(np.uint32))


def symbol_table(tokens: Mapping[str, int], missing: int) -> Tokens:
    """By code point. Its last entry is `missing`, and stands for all higher ones."""
    points = code_points("".join(tokens))
    table = np.full(int(points.max(initial=0)) + 2, missing, TOKEN)
    table[points] = list(tokens.values())
    return table


class CharTokenizer(Tokenizer):
    """One token for each character.

    Args:
        symbols: A text, whose distinct characters are the vocabulary.
        in_order: Number them as they first appear, not by code point.

    Example:
        >>> CharTokenizer("abc").encode("cab").tolist()
        [2, 0, 1]
    """

    kind = "char"

    def __init__(self, symbols: Iterable[str], *, in_order: bool = False) -> None:
        self.symbols = "".join(dict.fromkeys(symbols) if in_order else sorted(set(symbols)))
        if len(self.symbols) > MAX_VOCABULARY:
            raise InputError(
                f"The text has {len(self.symbols):,} symbols, "
                f"past the limit of {MAX_VOCABULARY:,}.",
                'Set corpus.tokenizer = "byte".',
            )
        super().__init__([symbol.encode() for symbol in self.symbols])
        tokens = {symbol: token for token, symbol in enumerate(self.symbols)}
        self._table = symbol_table(tokens, missing=self.size)

    def _look_up(self, text: str) -> Tokens:
        """Each character's token, or `size` if it has none."""
        tokens = np.empty(len(text), TOKEN)
        for start in range(0, len(text), PIECE):
            points = code_points(text[start : start + PIECE])
            self._table.take(points, out=tokens[start : start + PIECE], mode="clip")
        return tokens

    def encode_known(self, text: str) -> Tokens:
        tokens = self._look_up(text)
        return tokens[tokens != self.size] if tokens.max(initial=0) == self.size else tokens

    def lacks(self, text: str) -> NDArray[np.bool_]:
        return self._look_up(text) == self.size

    def starts(self, text: str, tokens: Tokens) -> Longs:
        return np.flatnonzero(~self.lacks(text))

    def grown(self, pieces: Iterable[str]) -> "CharTokenizer":
        """With a text's new symbols appended. The old ones keep their numbers."""
        return CharTokenizer(self.symbols + symbols_of(pieces), in_order=True)

    def encode_marked(self, text: str) -> Tokens:
        real = code_points(text) != ord(MARKER)
        tokens = np.full(len(text), self.size, TOKEN)
        tokens[real] = self.encode(text.replace(MARKER, ""))
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        index = tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, TOKEN)
        return from_code_points(code_points(self.symbols + MARKER)[index]).replace(END, SEPARATOR)

    def describe(self) -> dict[str, str]:
        return {"kind": self.kind, "symbols": self.symbols}


class ByteTokenizer(Tokenizer):
    """One token for each byte of UTF-8, so that any text can be encoded.

    Example:
        >>> ByteTokenizer().encode("é").tolist()
        [195, 169]
    """

    kind = "byte"

    def __init__(self) -> None:
        super().__init__([bytes([byte]) for byte in range(256)])

    def encode_known(self, text: str) -> Tokens:
        return np.frombuffer(text.encode(errors="replace"), np.uint8).astype(TOKEN)

    def describe(self) -> dict[str, str]:
        return {"kind": self.kind}


UNKNOWN = "<unk>"
_RESERVED = (UNKNOWN, "\n", END)
_WORD = re.compile(f"[^\\s{END}]+|[\n{END}]")
_MAX_COUNTED_WORDS = 1 << 21


class WordTokenizer(Tokenizer):
    """One token for each word between white space, and one for a newline. Others are `<unk>`.

    Args:
        words: The vocabulary, which follows `<unk>`, the newline and the document separator.

    Example:
        >>> tokenizer = WordTokenizer(["the", "heron"])
        >>> tokenizer.decode(tokenizer.encode("the grey heron"))
        'the <unk> heron'
    """

    kind = "word"
    is_learned = True
    is_lossless = False

    def __init__(self, words: Iterable[str]) -> None:
        self.words = [word for word in dict.fromkeys(words) if word not in _RESERVED]
        names = [*_RESERVED, *self.words]
        self._tokens = {name: token for token, name in enumerate(names)}
        surface = [name if name in ("\n", END) else f" {name}" for name in names]
        super().__init__([name.encode() for name in surface])

    @classmethod
    def learn(cls, pieces: Iterable[str], size: int) -> "WordTokenizer":
        """A vocabulary of `size` tokens: the most frequent words in a text's `pieces`."""
        return cls(_words_by_frequency(pieces)[: size - len(_RESERVED)])

    def encode_known(self, text: str) -> Tokens:
        words = _WORD.findall(text)
        tokens = map(self._tokens.get, words, repeat(self._tokens[UNKNOWN]))
        return np.fromiter(tokens, TOKEN, len(words))

    def starts(self, text: str, tokens: Tokens) -> Longs:
        return np.fromiter((word.start() for word in _WORD.finditer(text)), np.int64, len(tokens))

    def bounds(self, text: str, tokens: Tokens) -> tuple[Longs, Longs]:
        places = chain.from_iterable(map(re.Match.span, _WORD.finditer(text)))
        edges = np.fromiter(places, np.int64, 2 * len(tokens))
        return edges[::2], edges[1::2]

    def is_oov(self, text: str, tokens: Tokens, starts: Longs, stops: Longs) -> NDArray[np.bool_]:
        """A literal `<unk>` is a word like any other."""
        literals = [found.start() for found in re.finditer(UNKNOWN, text)]
        is_literal = np.isin(starts, literals) & (stops - starts == len(UNKNOWN))
        return (tokens == self._tokens[UNKNOWN]) & ~is_literal

    def safe_cut(self, text: str) -> int:
        return last_word_end(text)

    def grown(self, pieces: Iterable[str]) -> "WordTokenizer":
        """With a text's new words appended. The old ones keep their numbers."""
        words = list(dict.fromkeys(self.words + _words_by_frequency(pieces)))
        return WordTokenizer(words[: MAX_VOCABULARY - len(_RESERVED)])

    def decode(self, tokens: Iterable[int]) -> str:
        return super().decode(tokens).replace("\n ", "\n").removeprefix(" ")

    def describe(self) -> dict[str, str]:
        return {"kind": self.kind, "words": " ".join(self.words)}


def _words_by_frequency(pieces: Iterable[str]) -> list[str]:
    counts: Counter[str] = Counter()
    for piece in pieces:
        counts.update(_WORD.findall(piece))
        if len(counts) > _MAX_COUNTED_WORDS:  # the rarest of so many will not make the vocabulary
            counts = Counter(dict(counts.most_common(_MAX_COUNTED_WORDS // 2)))
    words = (word for word in counts if word not in _RESERVED)
    return sorted(words, key=lambda word: (-counts[word], word))


_SPACE_PIECE = "\u2581"
# These always go as bytes. SentencePiece would read its sign for a space back as a space.
_BREAKS = f"\n{END}{_SPACE_PIECE}"
_SENTENCE_LENGTH = 1000
_LONGEST_WORD = 64  # characters. More is a script without spaces, or no prose.


class BpeTokenizer(Tokenizer):
    """Byte-pair encoding with byte fallback. SentencePiece learns it, and a kernel encodes.

    Args:
        model: A serialized SentencePiece model, as `learn` makes one.

    Example:
        >>> tokenizer = BpeTokenizer.learn("the heron and the ferry", size=300)
        >>> tokenizer.decode(tokenizer.encode("the café"))
        'the café'
    """

    kind = "bpe"
    is_learned = True

    def __init__(self, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.model = model
        processor = SentencePieceProcessor(model_proto=model)
        byte_tokens = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        surface = {token: bytes([byte]) for byte, token in enumerate(byte_tokens)}
        surface[processor.unk_id()] = "\ufffd".encode()
        self._learned = {
            processor.id_to_piece(token).replace(_SPACE_PIECE, " "): token
            for token in range(processor.get_piece_size())
            if token not in surface
        }
        surface |= {token: piece.encode() for piece, token in self._learned.items()}
        super().__init__([surface[token] for token in range(len(surface))])
        self._byte_tokens = np.array(byte_tokens, TOKEN)
        symbols = {piece: token for piece, token in self._learned.items() if len(piece) == 1}
        self._table = symbol_table(symbols, missing=self.size)

    @classmethod
    def learn(cls, text: str, size: int) -> "BpeTokenizer":
        """Learn a vocabulary of at most `size` tokens from `text`."""
        from sentencepiece import SentencePieceTrainer

        model = io.BytesIO()
        try:
            SentencePieceTrainer.train(
                sentence_iterator=_sentences(text),
                model_writer=model,
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                byte_fallback=True,
                normalization_rule_name="identity",
                add_dummy_prefix=False,
                remove_extra_whitespaces=False,
                allow_whitespace_only_pieces=True,
                bos_id=-1,
                eos_id=-1,
                num_threads=1,
                minloglevel=2,
            )
        except (RuntimeError, ValueError):
            raise InputError(
                f"No BPE vocabulary of {size:,} could be learned. It needs words, and room for "
                f"257 byte tokens and the text's {len(set(text)):,} symbols.",
                'Raise corpus.vocab_size, or set corpus.tokenizer = "byte".',
            ) from None
        return cls(model.getvalue())

    @cached_property
    def _merges(self) -> "Merges":
        from agpt_core.text.bpe_encoder import Merges

        return Merges.from_vocabulary(self._learned, self.size)

    def encode_known(self, text: str) -> Tokens:
        return self._merges.apply(self._symbols(text), self._learned.get(" ", self.size))

    def _symbols(self, text: str) -> Tokens:
        """A token for each character that has one, and for each byte of the others."""
        utf8 = np.frombuffer(text.encode(errors="replace"), np.uint8)
        symbols = self._table.take(code_points(text), mode="clip")
        if len(symbols) == len(utf8):
            return np.where(symbols < self.size, symbols, self._byte_tokens.take(utf8))
        begins = begins_character(utf8)
        by_byte = symbols.take(np.cumsum(begins) - 1)
        is_known = by_byte < self.size
        return np.where(is_known, by_byte, self._byte_tokens.take(utf8))[begins | ~is_known]

    def extents(self, text: str, starts: Longs, stops: Longs) -> tuple[Longs, Longs]:
        """Its whole word, less the spaces before it, so that every vocabulary skips the same."""
        points = code_points(text)
        is_space = points == ord(" ")
        is_break = (points == ord("\n")) | (points == ord(END))
        begins_word = np.r_[True, (is_space[1:] & ~is_space[:-1]) | is_break[1:] | is_break[:-1]]
        edges = np.r_[np.flatnonzero(begins_word), len(points)]
        word = np.cumsum(begins_word)[starts] - 1
        word_starts, word_stops = edges[word], edges[word + 1]
        letters = np.r_[np.flatnonzero(~is_space), len(points)]
        firsts = letters[np.searchsorted(letters, word_starts)]
        firsts = np.where(firsts < word_stops, firsts, word_starts)
        is_word = word_stops - firsts <= _LONGEST_WORD
        return np.where(is_word, firsts, starts), np.where(is_word, word_stops, stops)

    def safe_cut(self, text: str) -> int:
        return last_word_end(text)

    def describe(self) -> dict[str, str]:
        return {"kind": self.kind, "model": base64.b64encode(self.model).decode()}


def _sentences(text: str) -> Iterator[str]:
    for line in re.split(f"[{_BREAKS}]", text):
        for start in range(0, len(line), _SENTENCE_LENGTH):
            yield line[start : start + _SENTENCE_LENGTH]


def restore_tokenizer(description: Any) -> Tokenizer:
    """The tokenizer whose `describe` gave `description`."""
    try:
        match description["kind"]:
            case "char":
                return CharTokenizer(description["symbols"], in_order=True)
            case "byte":
                return ByteTokenizer()
            case "word":
                return WordTokenizer(description["words"].split())
            case "bpe":
                return BpeTokenizer(base64.b64decode(description["model"], validate=True))
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError):
        pass
    raise InputError("Its vocabulary is damaged, or from a newer agpt.")
