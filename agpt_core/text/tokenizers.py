"""Tokenizers: characters, bytes, words, byte-pair pieces, and those of a `tokenizer.json`."""

import base64
import io
import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from agpt_core.base.arrays import TOKEN, Longs, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_VOCABULARY
from agpt_core.text.files import checksum, composed
from agpt_core.text.hub import require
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
    start: int | None = None
    """The token that a pretrained model reads before every text, if this is its tokenizer."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.size = len(pieces)
        self.lengths = np.array([sum(b & 0xC0 != 0x80 for b in p) for p in pieces], np.int32)
        """The characters that begin in each token."""
        self.continues = np.array([p[:1] != b"" and p[0] & 0xC0 == 0x80 for p in pieces], np.bool_)
        """Whether each token begins inside a character."""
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

    def encode_each(self, lines: Sequence[str]) -> tuple[Tokens, Longs]:
        """All the lines' tokens, each line encoded alone, and how many each has.

        A line with a character or word that the vocabulary lacks has none.
        """
        encoded = []
        for line in lines:
            tokens = self.encode_known(line)
            is_known = not self.lacks(line).any()
            if is_known and not self.is_lossless:
                is_known = not self.is_oov(line, tokens, *self.bounds(line, tokens)).any()
            encoded.append(tokens if is_known else tokens[:0])
        return np.concatenate(encoded), np.array([len(tokens) for tokens in encoded], np.int64)

    def starts(self, text: str, tokens: Tokens) -> Longs:
        """The character offset in `text` of each of its `tokens`."""
        lengths = self.lengths[tokens]
        return np.cumsum(lengths, dtype=np.int64) - lengths

    def bounds(self, text: str, tokens: Tokens) -> tuple[Longs, Longs]:
        """Where in `text` each token's characters start and stop. Bytes share their character."""
        starts = self.starts(text, tokens)
        return starts - self.continues[tokens], starts + self.lengths[tokens]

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
        """The context of a text's first token: `start`, or a newline if it has a token."""
        if self.start is not None:
            return np.array([self.start], TOKEN)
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
        'Use only its characters, or train with corpus.tokenizer = "byte", which covers any text.',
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

    def encode_each(self, lines: Sequence[str]) -> tuple[Tokens, Longs]:
        tokens = self._look_up("".join(lines))
        lengths = np.fromiter(map(len, lines), np.int64)
        lacking = np.flatnonzero(tokens == self.size)
        if not len(lacking):
            return tokens, lengths
        is_known = np.ones(len(lines), np.bool_)
        is_known[np.searchsorted(np.cumsum(lengths), lacking, side="right")] = False
        return tokens[np.repeat(is_known, lengths)], lengths * is_known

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

    def encode_each(self, lines: Sequence[str]) -> tuple[Tokens, Longs]:
        tokens = self.encode_known("\n".join([*lines, ""]))  # no piece spans a line's end
        is_end = tokens == self._byte_tokens[ord("\n")]
        return tokens[~is_end], np.diff(np.flatnonzero(is_end), prepend=-1) - 1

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
        return _word_extents(text, starts, stops)

    def safe_cut(self, text: str) -> int:
        return last_word_end(text)

    def describe(self) -> dict[str, str]:
        return {"kind": self.kind, "model": base64.b64encode(self.model).decode()}


def _word_extents(text: str, starts: Longs, stops: Longs) -> tuple[Longs, Longs]:
    """Each token's whole word, less the spaces before it, so that all vocabularies skip alike."""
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


def _sentences(text: str) -> Iterator[str]:
    for line in re.split(f"[{_BREAKS}]", text):
        for start in range(0, len(line), _SENTENCE_LENGTH):
            yield line[start : start + _SENTENCE_LENGTH]


_END_TOKENS = (SEPARATOR, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_PROBE = f"A b  c\n\n\td. É ﬁ² 語🦩 \u00a0\u200b\x07{END} x "
"""A tokenizer that gives this back is taken to be lossless, and is held to that for each text."""
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_SUBSTITUTES = iter(range(0x100, 0x200))
BYTE_LEVEL = [chr(byte if byte in _PRINTABLE else next(_SUBSTITUTES)) for byte in range(256)]
"""`ByteLevel` writes a printable byte as its Latin-1 character, and the rest from U+0100 on."""


class HfTokenizer(Tokenizer):
    """A `tokenizer.json`, run by the `tokenizers` library.

    It encodes the text and nothing else: no special token or space is added, nothing is cut off,
    and the name of a special token is ordinary text.

    Args:
        definition: The text of the file.
        size: The model's vocabulary, if that is padded beyond the file's.
        start: The token that the model reads before a text.
        end: The token between documents. Unset, it is the special token of a usual name.

    Example:
        tokenizer = HfTokenizer(Path("tokenizer.json").read_text())
        print(tokenizer.encode("The cat"), tokenizer.is_lossless)
    """

    kind = "hf"

    def __init__(
        self, definition: str, size: int = 0, start: int | None = None, end: int | None = None
    ) -> None:
        self.definition = definition
        parts = self._open()
        names = {token: name for name, token in self._backend.get_vocab().items()}
        size = max(size, max(names, default=0) + 1)
        if size > MAX_VOCABULARY:
            raise InputError(
                f"Its vocabulary has {size:,} tokens, past the limit of {MAX_VOCABULARY:,}.",
                "Choose one with fewer, such as GPT-2's.",
            )
        added = self._backend.get_added_tokens_decoder()
        special = {held.content: token for token, held in added.items() if held.special}
        usual = (special[name] for name in _END_TOKENS if name in special)
        self.end = end if end in added else next(usual, None)
        model = parts["model"]
        unknown = model.get("unk_token")
        self._unknown = self._backend.token_to_id(unknown) if unknown else model.get("unk_id")
        pieces = dict.fromkeys(range(size), "\ufffd".encode()) | self._pieces(parts, names)
        pieces |= {token: held.content.encode() for token, held in added.items()}
        if self.end is not None:
            pieces[self.end] = END.encode()
        if start is not None and start not in pieces:
            raise ValueError("the start token is outside the vocabulary")
        self._bytes = list(pieces.values())
        super().__init__(self._bytes)
        self.start = start
        try:
            self.is_lossless = self._spells(_PROBE, self._encode(_PROBE))
        except InputError:
            self.is_lossless = False
        if not self.is_lossless:
            self._open()

    @classmethod
    def of_model(cls, definition: str, size: int, bos: Any, eos: Any) -> "HfTokenizer":
        """For a model with `size` tokens. `bos` and `eos` are as its config gives them."""
        listed = [token[0] if token and isinstance(token, list) else token for token in (bos, eos)]
        start, end = (token if token in range(size) else None for token in listed)
        tokenizer = cls(definition, size, end if start is None else start, end)
        if tokenizer.size > size:
            raise InputError(
                f"Its tokenizer has {tokenizer.size:,} tokens, and its model only {size:,}.",
                "Save the model with its own tokenizer.",
            )
        if tokenizer.start is None:
            tokenizer.start = tokenizer.end
        return tokenizer

    def parts(self) -> dict[str, Any]:
        """The `tokenizer.json` that is in effect."""
        parts = json.loads(self.definition)
        if "dropout" in parts["model"]:
            parts["model"]["dropout"] = None
        if self.is_lossless:  # a lossy one may mark each word's start with that space
            _drop_prefix_space(parts)
        return parts | {"truncation": None, "padding": None, "post_processor": None}

    def _open(self) -> dict[str, Any]:
        require("tokenizers", "tokenizers", "A tokenizer.json")
        import tokenizers

        try:
            parts = self.parts()
            self._backend = tokenizers.Tokenizer.from_str(json.dumps(parts))
        except Exception as error:  # noqa: BLE001 (the library raises no narrower class)
            hint = "Give a file that tokenizers or transformers saved."
            raise InputError(f"That is not a tokenizer.json: {str(error)[:200]}.", hint) from None
        self._backend.encode_special_tokens = True
        return parts

    def _pieces(self, parts: dict[str, Any], names: dict[int, str]) -> dict[int, bytes]:
        """Each token's bytes, as it reads in the middle of a text."""
        if any(step["type"] == "ByteLevel" for step in _steps(parts)):
            byte_of = {name: bytes([byte]) for byte, name in enumerate(BYTE_LEVEL)}
            return {
                token: b"".join(byte_of.get(symbol) or symbol.encode() for symbol in name)
                for token, name in names.items()
            }
        decoder = self._backend.decoder
        pieces = {
            token: (decoder.decode(["a", name])[1:] if decoder else f" {name}").encode()
            for token, name in names.items()
        }
        if parts["model"].get("byte_fallback"):
            fallback = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
            pieces |= {token: fallback[name] for token, name in names.items() if name in fallback}
        return pieces

    def _documents(self, text: str) -> Iterator[tuple[str, Any]]:
        """Each stretch between two `end` tokens, with its `Encoding`."""
        for document in [text] if self.end is None else text.split(END):
            try:
                yield document, self._backend.encode(document, add_special_tokens=False)
            except Exception as error:  # noqa: BLE001
                hint = "Choose a tokenizer that has a token for every byte."
                raise InputError(f"The tokenizer cannot encode this text: {error}.", hint) from None

    def _encode(self, text: str) -> list[int]:
        ended = ([*encoding.ids, self.end or 0] for _, encoding in self._documents(text))
        return list(chain.from_iterable(ended))[:-1]

    def _spells(self, text: str, tokens: list[int]) -> bool:
        return b"".join(map(self._bytes.__getitem__, tokens)) == text.encode()

    def encode_known(self, text: str) -> Tokens:
        tokens = self._encode(text)
        if self.is_lossless and not self._spells(text, tokens):
            spelled = b"".join(map(self._bytes.__getitem__, tokens)).decode(errors="replace")
            differs = (at for at, (a, b) in enumerate(zip(text, spelled, strict=False)) if a != b)
            place = next(differs, max(0, min(len(text) - 1, len(spelled))))
            raise InputError(
                f"The tokenizer changes the text at {text[place : place + 20]!r}, so a score "
                "would not be of this text.",
                "Remove that character, or choose another tokenizer.",
            )
        return np.array(tokens, TOKEN)

    def starts(self, text: str, tokens: Tokens) -> Longs:
        return super().starts(text, tokens) if self.is_lossless else self.bounds(text, tokens)[0]

    def bounds(self, text: str, tokens: Tokens) -> tuple[Longs, Longs]:
        if self.is_lossless:
            return super().bounds(text, tokens)
        found = []
        first = 0
        for document, encoding in self._documents(text):
            found.append(first + np.array([*encoding.offsets, (len(document), len(document) + 1)]))
            first += len(document) + 1
        starts, stops = np.concatenate(found)[:-1].T
        return starts, stops

    def extents(self, text: str, starts: Longs, stops: Longs) -> tuple[Longs, Longs]:
        return _word_extents(text, starts, stops) if self.is_lossless else (starts, stops)

    def is_oov(self, text: str, tokens: Tokens, starts: Longs, stops: Longs) -> NDArray[np.bool_]:
        if self.is_lossless or self._unknown is None:
            return super().is_oov(text, tokens, starts, stops)
        return tokens == self._unknown

    def safe_cut(self, text: str) -> int:
        return last_word_end(text)

    def describe(self) -> dict[str, str]:
        tokens = {"size": self.size, "start": self.start, "end": self.end}
        return {"kind": self.kind, "json": self.definition, "tokens": json.dumps(tokens)}


def read_tokenizer_json(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise InputError(f"Cannot read {path}: {reason}.", "Check corpus.tokenizer.") from None


def _steps(parts: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The normalizers, pre-tokenizers and decoders of a `tokenizer.json`, at any depth."""
    for stage in ("normalizer", "pre_tokenizer", "decoder"):
        inner = parts.get(stage.replace("_", "") + "s") or [parts.get(stage)]
        for step in filter(None, inner):
            yield step
            yield from _steps(step)


def _drop_prefix_space(parts: dict[str, Any]) -> None:
    """A space in front of each piece of a long text would be scored, but is not in the text."""
    for step in _steps(parts):
        match step["type"]:
            case "ByteLevel":
                step["add_prefix_space"] = False
            case "Metaspace":
                step |= {"add_prefix_space": False, "prepend_scheme": "never"}
            case "Prepend":
                step["prepend"] = ""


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
            case "hf":
                return HfTokenizer(description["json"], **json.loads(description["tokens"]))
    except (KeyError, TypeError, ValueError, IndexError, AttributeError, RuntimeError):
        pass
    raise InputError("Its vocabulary is damaged, or from a newer agpt.")
