"""A trained model with its vocabulary, for notebooks. `agpt_core.load` makes one."""

import codecs
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from agpt_core.base.arrays import Doubles, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.machine import usable_cores
from agpt_core.evaluation.evaluators import Score
from agpt_core.evaluation.evaluators.pairs import score_pairs
from agpt_core.evaluation.scoring import token_losses
from agpt_core.experiment.from_files import open_checkpoint, restore_model
from agpt_core.models.base import LanguageModel
from agpt_core.models.checkpoint import Checkpoint
from agpt_core.models.generation import generate
from agpt_core.models.huggingface import save_huggingface
from agpt_core.runs.store.lookup import locate_model
from agpt_core.text import spans
from agpt_core.text.pairs import read_pairs
from agpt_core.text.symbols import code_points, from_code_points
from agpt_core.text.tokenizers import Tokenizer

if TYPE_CHECKING:
    from torch import nn

AnyPath = str | PathLike[str]


@dataclass(frozen=True, repr=False, eq=False)
class TokenScores:
    """What `TrainedModel.score` returns. Iterating gives each token's text with its loss."""

    tokens: list[str]
    """Each token's text. A character of several tokens is in the last, and the others are empty."""
    nll: Doubles
    """Each token's loss, in nats."""
    characters: int
    utf8_bytes: int
    left_out: int
    """Characters that the vocabulary lacks, or such words, which are read as `<unk>`."""

    @property
    def ppl(self) -> float:
        """Perplexity: exp(mean loss). Lower is better."""
        return math.exp(self.nll.mean())

    @property
    def bpc(self) -> float:
        """Bits per scored character."""
        return float(self.nll.sum()) / math.log(2) / self.characters

    @property
    def bpb(self) -> float:
        """Bits per scored byte of UTF-8."""
        return float(self.nll.sum()) / math.log(2) / self.utf8_bytes

    def __len__(self) -> int:
        return len(self.tokens)

    def __iter__(self) -> Iterator[tuple[str, float]]:
        return zip(self.tokens, self.nll.tolist(), strict=True)

    def __repr__(self) -> str:
        left_out = f", left_out={self.left_out}" if self.left_out else ""
        return f"TokenScores({len(self)} tokens, ppl={self.ppl:.4f}, bpc={self.bpc:.4f}{left_out})"


@dataclass(frozen=True, repr=False, eq=False)
class TrainedModel:
    """A trained model with its tokenizer. It takes and returns text.

    Example:
        >>> import agpt_core
        >>> model = agpt_core.load("model.safetensors")
        >>> model.decode(model.encode("The cat"))
        'The cat'
    """

    checkpoint: Checkpoint
    model: LanguageModel
    tokenizer: Tokenizer

    @classmethod
    def open(
        cls, run_or_path: AnyPath, plugins: Sequence[AnyPath] = (), vocab: AnyPath | None = None
    ) -> "TrainedModel":
        found = locate_model(fspath(run_or_path))
        if isinstance(plugins, str | PathLike):
            plugins = [plugins]
        checkpoint = open_checkpoint(found.path, found.plugins, [fspath(p) for p in plugins])
        return cls(checkpoint, *restore_model(checkpoint, fspath(vocab) if vocab else None))

    def encode(self, text: str) -> list[int]:
        """The token ids of `text`. Raises InputError if the vocabulary lacks a character."""
        return self.tokenizer.encode(self.tokenizer.normalize(text)).tolist()

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of these token ids."""
        return self.tokenizer.decode(map(int, tokens))

    def score(self, text: str) -> TokenScores:
        """The loss of every token of a text. The first is predicted as after a line's end.

        A pretrained model reads its start token before the text instead.

        Args:
            text: Of any length. Characters and words that the vocabulary lacks are left out.

        Example:
            >>> scores = TrainedModel.open("model.safetensors").score("The cat")
            >>> scores.tokens[:3], scores.nll.shape
            (['T', 'h', 'e'], (7,))
        """
        text = self.tokenizer.normalize(text)
        tokens = self.tokenizer.encode_known(text)
        starts, stops = self.tokenizer.bounds(text, tokens)
        is_oov = self.tokenizer.is_oov(text, tokens, starts, stops)
        if is_oov.all():
            raise InputError("That text has no token that the model knows.")
        is_lacking = self.tokenizer.lacks(text)
        in_oov = spans.as_mask(np.r_[0, stops][spans.from_mask(is_oov, 0)], range(len(text)))
        scored = from_code_points(code_points(text)[~is_lacking & ~in_oov])
        text_of = codecs.getincrementaldecoder("utf-8")("replace").decode
        token_texts = [text_of(self.tokenizer.pieces[token]) for token in tokens[~is_oov].tolist()]
        left_out = int(is_lacking.sum() + is_oov.sum())
        losses = self._losses(tokens)[~is_oov]
        return TokenScores(token_texts, losses, len(scored), len(scored.encode()), left_out)

    def score_pairs(self, pairs: AnyPath) -> Score:
        """How often a grammatical sentence gets a lower loss than its ungrammatical partner.

        Args:
            pairs: A file or a folder of minimal pairs, in BLiMP's or Zorro's form.

        Example:
            score = agpt_core.load("quickstart-1.1").score_pairs("zorro")
            print(score.value, score.values.means())  # in all, and by paradigm
        """
        return score_pairs(
            self.model, self.tokenizer, read_pairs(Path(pairs).expanduser()), usable_cores()
        )

    def _losses(self, tokens: Tokens) -> Doubles:
        symbols = self.tokenizer.size
        if self.tokenizer.start is not None:
            text = np.concatenate((self.tokenizer.opening(), tokens))
            return token_losses(self.model, text, range(1, len(text)), symbols)
        opened = np.concatenate((self.tokenizer.opening(), tokens[:1]))
        first = token_losses(self.model, opened, range(1, 2), symbols)
        if len(tokens) == 1:
            return first
        later = range(1, len(tokens))
        rest = token_losses(self.model, tokens, later, symbols, threads=usable_cores())
        return np.concatenate((first, rest))

    def generate(
        self,
        prompt: str = "",
        tokens: int = 400,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        seed: int = 42,
    ) -> str:
        """The text that follows a prompt.

        Args:
            prompt: The text to continue.
            tokens: How many tokens to generate.
            temperature: Divides the logits. 0 is greedy decoding.
            top_k: Sample from this many of the likeliest tokens only.
            seed: The same seed gives the same text.

        Example:
            >>> len(TrainedModel.open("model.safetensors").generate("The ", tokens=20))
            20
        """
        pieces = generate(
            self.model,
            self.tokenizer,
            prompt,
            tokens,
            temperature=temperature,
            top_k=top_k,
            seed=seed,
        )
        return "".join(pieces)

    def to_torch(self) -> "nn.Module":
        """A copy as an `nn.Module`, on the CPU and in eval mode.

        It takes [batch, length] tokens to [batch, length, vocab_size] logits. It needs the `torch`
        extra, and a transformer or a `torch_model`.
        """
        from agpt_core.models.pytorch.model import to_module

        return to_module(self.checkpoint)

    def export_hf(self, folder: AnyPath, *, force: bool = False) -> None:
        """Write a folder that `transformers` loads. The model must have Llama's shape.

        Args:
            folder: Where to write.
            force: Write into a folder that is not empty.

        Example:
            >>> TrainedModel.open("model.safetensors").export_hf("my-model")
            >>> Path("my-model/config.json").exists()
            True
        """
        save_huggingface(self.checkpoint, Path(folder).expanduser(), force=force)

    def __repr__(self) -> str:
        kind = self.checkpoint.description.model["kind"]
        vocabulary = f"{self.tokenizer.size} {self.tokenizer.kind} tokens"
        return f"TrainedModel({kind}, {vocabulary}, from {self.checkpoint.path})"
