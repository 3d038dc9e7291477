"""Lossless tokenizers: characters, and byte-pair pieces."""

import base64
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from agpt_core.base.arrays import TOKEN, CodePoints, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_VOCABULARY
from agpt_core.text.split import END, SEPARATOR

MARKER = "\ue000"
"""How the transition marker is written. Its token is one past the tokenizer's last."""
_CHUNK = 1 << 20


def code_points(text: str) -> CodePoints:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


class Tokenizer(ABC):
    def __init__(self, pieces: list[bytes]) -> None:
        self.size = len(pieces)
        self.lengths = np.array([sum(b & 0xC0 != 0x80 for b in p) for p in pieces], np.uint8)
        """The characters that begin in each token."""
        self.pieces = [
            *(p.replace(END.encode(), SEPARATOR.encode()) for p in pieces),
            MARKER.encode(),
        ]

    @abstractmethod
    def encode(self, text: str) -> Tokens: ...

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Plain JSON, for `restore_tokenizer`."""

    def encode_marked(self, text: str) -> Tokens:
        """Reads `MARKER` as the marker's token."""
        marker = np.array([self.size], TOKEN)
        parts = [tokens for part in text.split(MARKER) for tokens in (marker, self.encode(part))]
        return np.concatenate(parts[1:])

    def decode(self, tokens: Iterable[int]) -> str:
        """A model or a walk can spell half a character in byte tokens, which shows as U+FFFD."""
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")


class CharTokenizer(Tokenizer):
    """The distinct characters of `symbols`, in code-point order."""

    def __init__(self, symbols: Iterable[str]) -> None:
        self.symbols = "".join(sorted(set(symbols)))
        if len(self.symbols) > MAX_VOCABULARY:
            raise InputError(
                f"The text has {len(self.symbols):,} symbols, "
                f"past the limit of {MAX_VOCABULARY:,}.",
                'Set corpus.tokenizer = "bpe".',
            )
        super().__init__([symbol.encode() for symbol in self.symbols])

    def encode(self, text: str) -> Tokens:
        points = code_points(self.symbols)
        table = np.full(int(points.max(initial=0)) + 2, self.size, TOKEN)
        table[points] = np.arange(self.size)
        tokens = np.empty(len(text), TOKEN)
        for at in range(0, len(text), _CHUNK):
            table.take(
                code_points(text[at : at + _CHUNK]), out=tokens[at : at + _CHUNK], mode="clip"
            )
        if tokens.max(initial=0) == self.size:
            unknown = sorted(set(text) - set(self.symbols))
            shown = ", ".join(repr(symbol.replace(END, SEPARATOR)) for symbol in unknown[:8])
            raise InputError(
                f"The vocabulary lacks {len(unknown)} of this text's characters: {shown}.",
                "Keep to its symbols, or train with --vocab or --eval-corpus naming this text.",
            )
        return tokens

    def encode_marked(self, text: str) -> Tokens:
        real = code_points(text) != ord(MARKER)
        tokens = np.full(len(text), self.size, TOKEN)
        tokens[real] = self.encode(text.replace(MARKER, ""))
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        index = tokens if isinstance(tokens, np.ndarray) else np.fromiter(tokens, TOKEN)
        text = code_points(self.symbols + MARKER)[index].tobytes().decode("utf-32-le")
        return text.replace(END, SEPARATOR)

    def describe(self) -> dict[str, str]:
        return {"kind": "char", "symbols": self.symbols}


class BpeTokenizer(Tokenizer):
    """SentencePiece with every normalization off, and bytes for whatever it has no piece for."""

    # These always go as bytes. SentencePiece would read U+2581 back as a space.
    _BREAK = re.compile(f"([\n{END}\u2581])")

    def __init__(self, model: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.model = model
        self.processor = processor = SentencePieceProcessor(model_proto=model)
        names = [processor.id_to_piece(token) for token in range(processor.get_piece_size())]
        self.byte_tokens = [processor.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        pieces = [name.replace("\u2581", " ").encode() for name in names]
        for byte, token in enumerate(self.byte_tokens):
            pieces[token] = bytes([byte])
        pieces[processor.unk_id()] = "\ufffd".encode()
        super().__init__(pieces)

    @classmethod
    def learn(cls, text: str, size: int) -> "BpeTokenizer":
        from sentencepiece import SentencePieceTrainer

        def sentences() -> Iterator[str]:
            for line in cls._BREAK.split(text)[::2]:
                yield from (line[at : at + 1000] for at in range(0, len(line), 1000))

        model = io.BytesIO()
        try:
            SentencePieceTrainer.train(
                sentence_iterator=sentences(),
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
                'Raise corpus.vocab_size, or set corpus.tokenizer = "char".',
            ) from None
        return cls(model.getvalue())

    def encode(self, text: str) -> Tokens:
        def tokens() -> Iterator[int]:
            for place, part in enumerate(self._BREAK.split(text)):
                if place % 2:
                    yield from (self.byte_tokens[byte] for byte in part.encode())
                else:
                    yield from self.processor.encode(part)

        return np.fromiter(tokens(), TOKEN)

    def describe(self) -> dict[str, str]:
        return {"kind": "bpe", "model": base64.b64encode(self.model).decode()}


def restore_tokenizer(description: Any) -> Tokenizer:
    try:
        if description["kind"] == "char":
            return CharTokenizer(description["symbols"])
        return BpeTokenizer(base64.b64decode(description["model"], validate=True))
    except (KeyError, TypeError, ValueError, IndexError, RuntimeError):
        raise InputError("Its vocabulary is damaged.") from None
