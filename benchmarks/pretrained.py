"""Scoring with a pretrained model, beside a plain `transformers` program. It downloads two."""

import math
import os
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import agpt_core
from agpt_core.evaluation.evaluators.pairs import sentence_losses
from agpt_core.text.pairs import read_pairs
from agpt_core.text.sources import NAMED
from benchmarks.timing import Row, shown

MODELS = ("distilbert/distilgpt2", "openai-community/gpt2")
_CHARACTERS = 7000


def measure() -> Iterator[Row]:
    torch.set_num_threads(1)
    text = NAMED["shakespeare"].read()[:_CHARACTERS]
    for name in MODELS:
        yield _race(name, text)


def measure_pairs() -> Iterator[Row]:
    """On 200 pairs, spread evenly over the folder that ZORRO names."""
    if "ZORRO" not in os.environ:
        return
    torch.set_num_threads(1)
    pairs = np.reshape(read_pairs(os.environ["ZORRO"]).sentences, (-1, 2))
    for name in MODELS:
        yield _race_on_pairs(name, pairs[:: len(pairs) // 200].ravel().tolist())


def _race(name: str, text: str) -> Row:
    ours = agpt_core.load(f"hf:{name}")
    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=len(text))
    model = AutoModelForCausalLM.from_pretrained(name)
    ours.score("Warm up.")
    plain_bits(model, tokenizer("Warm up.").input_ids)
    began = time.perf_counter()
    scores = ours.score(text)
    between = time.perf_counter()
    bpb = plain_bits(model, tokenizer(text).input_ids) / len(text.encode())
    own_seconds, plain_seconds = between - began, time.perf_counter() - between
    np.testing.assert_allclose(scores.bpb, bpb, rtol=1e-3)
    return (
        f"{name} on {len(scores):,} tokens, 1 thread",
        f"{shown(own_seconds)}, {scores.bpb:.6f} bits per byte",
        f"transformers, {shown(plain_seconds)}, {bpb:.6f}",
        f"{own_seconds / plain_seconds:.2f}× its time",
    )


@torch.inference_mode()
def plain_bits(model: torch.nn.Module, ids: list[int]) -> float:
    """Of the tokens after the start token, in windows that advance half a context."""
    tokens = torch.tensor([model.config.bos_token_id, *ids])
    context = model.config.max_position_embeddings
    done, nats = 1, 0.0
    while done < len(tokens):
        stop = min(len(tokens), done + (context if done == 1 else context // 2))
        logits = model(tokens[None, max(0, stop - 1 - context) : stop - 1]).logits[0, done - stop :]
        nats += functional.cross_entropy(logits, tokens[done:stop], reduction="sum").item()
        done = stop
    return nats / math.log(2)


def _race_on_pairs(name: str, sentences: list[str]) -> Row:
    ours = agpt_core.load(f"hf:{name}")
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = AutoModelForCausalLM.from_pretrained(name)

    @torch.inference_mode()
    def plain_losses(batch: list[str]) -> np.ndarray:
        opened = [tokenizer.bos_token + sentence for sentence in batch]
        inputs = tokenizer(opened, padding=True, return_tensors="pt")
        logits = model(**inputs).logits[:, :-1]
        targets = inputs.input_ids[:, 1:]
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return (losses.view_as(targets) * inputs.attention_mask[:, 1:]).sum(1).numpy()

    sentence_losses(ours.model, ours.tokenizer, sentences[:2])
    plain_losses(sentences[:2])
    began = time.perf_counter()
    own = sentence_losses(ours.model, ours.tokenizer, sentences)
    between = time.perf_counter()
    firsts = range(0, len(sentences), 32)
    plain = np.concatenate([plain_losses(sentences[first : first + 32]) for first in firsts])
    own_seconds, plain_seconds = between - began, time.perf_counter() - between
    np.testing.assert_allclose(own, plain, rtol=1e-3)
    differing = int(((own[::2] < own[1::2]) != (plain[::2] < plain[1::2])).sum())
    return (
        f"{name} on {len(sentences) // 2} pairs, 1 thread",
        shown(own_seconds),
        f"transformers in batches of 32, {shown(plain_seconds)}. {differing} choices differ",
        f"{own_seconds / plain_seconds:.2f}× its time",
    )
