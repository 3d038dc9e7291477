"""Continuing a prompt."""

import codecs
import math
from collections.abc import Iterator

import numpy as np

from agpt_core.base.arrays import TOKEN, Floats
from agpt_core.base.errors import InputError
from agpt_core.models.base import LanguageModel
from agpt_core.text.tokenizers import Tokenizer


def generate(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompt: str = "",
    tokens: int = 400,
    *,
    temperature: float = 0.8,
    top_k: int | None = None,
    seed: int = 0,
) -> Iterator[str]:
    """Continue a prompt, and yield the text one token at a time.

    Sampling uses the Gumbel-max trick, and never picks a transition marker.

    Args:
        model: Any language model.
        tokenizer: The one that it was trained with.
        prompt: The text to continue. If it is empty, the model starts as after a line's end.
        tokens: How many tokens to generate.
        temperature: Divides the logits. 0 is greedy decoding.
        top_k: Sample from this many of the likeliest tokens only.
        seed: The same seed gives the same text.

    Raises:
        InputError: If the vocabulary lacks a character of the prompt.

    Example:
        >>> from agpt_core.models.checkpoint import read_checkpoint
        >>> checkpoint = read_checkpoint("model.safetensors")
        >>> len(list(generate(checkpoint.model(), checkpoint.tokenizer(), "The ", tokens=20)))
        20
    """
    if not 0 <= temperature < math.inf:
        raise InputError(f"A temperature of {temperature} is impossible.", "Give 0 or more.")
    if top_k and top_k < 0:
        raise InputError(f"A top-k of {top_k} is impossible.", "Give 1 or more, or leave it out.")
    prompt = tokenizer.normalize(prompt)
    try:
        new_tokens = tokenizer.encode(prompt) if prompt else tokenizer.opening()
    except InputError as error:
        raise InputError(
            f"The model cannot read this prompt. {error.message}", "Leave them out."
        ) from None
    if prompt and tokenizer.start is not None:
        new_tokens = np.concatenate((tokenizer.opening(), new_tokens))

    def continuation(new_tokens: np.ndarray) -> Iterator[str]:
        rng = np.random.default_rng(seed)
        decoder = model.decoder()
        text = codecs.getincrementaldecoder("utf-8")("replace")
        for _ in range(tokens):
            logits = decoder.feed(new_tokens)[: tokenizer.size]  # without the marker
            token = _sample(logits, temperature, top_k, rng)
            new_tokens = np.array([token], TOKEN)
            yield text.decode(tokenizer.pieces[token])

    return continuation(new_tokens)


def _sample(logits: Floats, temperature: float, top_k: int | None, rng: np.random.Generator) -> int:
    """The Gumbel noise is that of `rng.gumbel`, whose logarithms are not vectorized."""
    uniform = 1 - rng.random(len(logits))
    if not top_k or top_k >= len(logits):
        return int(np.argmax(logits - temperature * np.log(-np.log(uniform))))
    top = np.flatnonzero(~(logits < np.partition(logits, -top_k)[-top_k]))  # with any ties
    top = top[np.argsort(-logits[top], kind="stable")[:top_k]]
    return int(top[np.argmax(logits[top] - temperature * np.log(-np.log(uniform[top])))])
