"""A training step on a large vocabulary, with a sampled softmax, beside a step on characters."""

from collections.abc import Iterator

from agpt_core.base.workspace import Workspace
from agpt_core.models.kinds import TransformerOptions
from agpt_core.models.transformer import Transformer
from agpt_core.text.corpus import Corpus, load_corpus
from agpt_core.text.options import CorpusOptions
from agpt_core.training.options import TrainOptions
from agpt_core.training.trainer import Trainer
from benchmarks.timing import Row, race, shown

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
            times = race(steps, rounds=6, seconds=0.25)
            for name in MODELS:
                yield (
                    f"Step on {corpus.tokenizer.size:,} {unit}, {name}, {label}",
                    shown(times[name]),
                    f"characters, {shown(times['characters'])}",
                    f"{times[name] / times['characters']:.2f}× its time",
                )
