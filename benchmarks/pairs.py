"""All of Zorro, beside a loop that scores a sentence at a time. ZORRO names its folder."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from agpt_core.base.arrays import Doubles
from agpt_core.base.machine import usable_cores
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.evaluators.pairs import sentence_losses
from agpt_core.evaluation.scoring import token_losses
from agpt_core.models.base import LanguageModel
from agpt_core.models.kinds import NgramOptions, TransformerOptions
from agpt_core.models.ngram import Ngram
from agpt_core.models.transformer import Transformer
from agpt_core.text.corpus import Corpus, load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.text.pairs import read_pairs
from agpt_core.text.tokenizers import Tokenizer
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from benchmarks.timing import Row, race, shown


def _loop(model: LanguageModel, tokenizer: Tokenizer, sentences: list[str]) -> Doubles:
    opening = tokenizer.opening()
    losses = []
    for sentence in sentences:
        tokens = np.concatenate((opening, tokenizer.encode(sentence)))
        losses.append(token_losses(model, tokens, range(1, len(tokens)), tokenizer.size).sum())
    return np.array(losses)


def _choices(losses: Doubles) -> Doubles:
    return np.sign((losses[1::2] - losses[::2]).round(7))


def _transformer(corpus: Corpus, **keys: Any) -> LanguageModel:
    model = Transformer(TransformerOptions(**keys), corpus.tokenizer.size)
    model.set_token_bytes(corpus.tokenizer.pieces)
    model.build(corpus.train_tokens, Workspace())
    model.initialize(0, "scaled")
    Trainer(model, corpus.train_tokens, TrainOptions(steps=50), seed=0).run()
    return model


def _kneser_ney(corpus: Corpus) -> LanguageModel:
    model = Ngram(NgramOptions(), corpus.tokenizer.size)
    model.fit(corpus.train_tokens, Workspace())
    return model


_MODELS: dict[str, tuple[str, Callable[[Corpus], LanguageModel]]] = {
    "default transformer": ("char", _transformer),
    "default transformer, BPE": ("bpe", _transformer),
    "Kneser-Ney": ("char", _kneser_ney),
    "counted": ("char", partial(_transformer, prior=7, recent=4096)),
    "counted, rich": ("char", partial(_transformer, prior=7, recent=4096, contexts="rich")),
    "counted, words, BPE": ("bpe", partial(_transformer, contexts="words")),
}


def _rows(name: str, sentences: list[str]) -> Iterator[Row]:
    tokenizer, make = _MODELS[name]
    corpus = load_corpus(CorpusOptions(source="shakespeare", tokenizer=tokenizer))
    model = make(corpus)
    if not model.prefix_tree_positions:  # nothing is shared, so a part has the ratio of the whole
        name, sentences = f"{name}, 4,000 pairs", sentences[:8000]
    score = partial(sentence_losses, model, corpus.tokenizer, sentences)
    losses = score(usable_cores())
    began = time.perf_counter()
    expected = _loop(model, corpus.tokenizer, sentences)
    looped = time.perf_counter() - began
    differing = int((_choices(losses) != _choices(expected)).sum())
    contenders = {str(threads): partial(score, threads) for threads in (1, usable_cores())}
    for threads, took in race(contenders, rounds=3, seconds=0.1).items():
        yield (
            f"Zorro, {name}, {threads} of {usable_cores()} cores",
            shown(took),
            f"A sentence at a time, {shown(looped)}. {differing} choices differ",
            f"{looped / took:.1f}× faster",
        )


def measure() -> Iterator[Row]:
    if "ZORRO" not in os.environ:
        yield "Zorro", "", "Set ZORRO to the folder of its paradigms", ""
        return
    sentences = read_pairs(os.environ["ZORRO"]).sentences
    for name in _MODELS:
        yield from _rows(name, sentences)
