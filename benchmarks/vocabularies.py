"""A training step on a large vocabulary, with a sampled softmax, beside a step on characters."""

import os
from collections.abc import Iterator

from agpt_core.base.paths import home_dir
from agpt_core.base.workspace import Workspace
from agpt_core.experiment.cache import Cache
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.text.corpus import Corpus, load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from benchmarks.texts import large_text
from benchmarks.timing import Row, agpt_json, race, shown

SHAPE = {"d_model": 128, "n_layers": 2, "n_heads": 4, "seq_len": 64}
VOCABULARIES = {
    "words": CorpusOptions(source="ptb", tokenizer="word"),
    "BPE tokens": CorpusOptions(source="gutenberg-5m", tokenizer="bpe", vocab_size=32_000),
}
MODELS = {
    "plain, whole softmax": ("basic", 0),
    "plain, sampled": ("basic", 256),
    "counted, sampled": ("words", 256),
}
"""Each is `model.contexts` and `train.sampled`."""


def trainer_of(corpus: Corpus, threads: int, contexts: str = "basic", sampled: int = 0) -> Trainer:
    options = TransformerOptions.model_validate(SHAPE | {"contexts": contexts})
    model = Transformer(options, corpus.tokenizer.size)
    model.build(corpus.train_tokens, Workspace(threads))
    model.initialize(0, "scaled")
    recipe = TrainOptions(steps=10_000, batch_size=16, lr=0.01, dropout=0.1, sampled=sampled)
    return Trainer(model, corpus.train_tokens, recipe, 0, threads=threads)


def measure() -> Iterator[Row]:
    characters = load_corpus(CorpusOptions(source="shakespeare"))
    for unit, options in VOCABULARIES.items():
        corpus = load_corpus(options)
        trainers = {name: trainer_of(corpus, 2, *keys) for name, keys in MODELS.items()}
        trainers["characters"] = trainer_of(characters, 2)
        for threads, label in ((1, "1 thread"), (2, "2 threads")):
            for trainer in trainers.values():
                trainer.engine.threads = threads
            steps = {name: trainer.advance for name, trainer in trainers.items()}
            times = race(steps, rounds=8, seconds=0.2)
            for name in MODELS:
                yield (
                    f"Step on {corpus.tokenizer.size:,} {unit}, {name}, {label}",
                    shown(times[name]),
                    f"characters, {shown(times['characters'])}",
                    f"{times[name] / times['characters']:.2f}× its time",
                )


def measure_growth() -> Iterator[Row]:
    """A whole run of the word model from an empty cache, on a text and on ten times as much."""
    keys = ["corpus.tokenizer=bpe", "corpus.vocab_size=32000", "model.contexts=words"]
    keys += ["train.steps=100", "train.threads=1", "eval.max_positions=10000"]
    found = {}
    for millions in (20, 200):
        text = large_text(millions)
        Cache(home_dir()).clear()
        before = sum(os.times()[2:4])
        run = agpt_json("train", text, "--foreground", *(f"--set={key}" for key in keys))
        seconds = sum(os.times()[2:4]) - before
        memory = run["metrics"]["peak_rss_mb"]
        found[millions] = seconds, memory
        step = shown(run["metrics"]["ms_per_step"] / 1e3)
        yield (
            f"The word model on {millions} MB: CPU time, peak memory and a step",
            f"{shown(seconds)}, {memory:,.0f} MB, {step}",
            "20 MB",
            f"{seconds / found[20][0]:.1f}× time, {memory / found[20][1]:.1f}× memory",
        )
