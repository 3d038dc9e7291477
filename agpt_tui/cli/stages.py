"""Commands that each make one ordinary run: build, sample, train and eval."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agpt_tui.cli.parameters import (
    Corpus,
    Depth,
    Encoding,
    Force,
    Foreground,
    Json,
    Model,
    Name,
    Out,
    Plugins,
    Seed,
    SeqLen,
    Sets,
    Vocab,
)


def build(
    corpus: Corpus,
    depth: Depth = None,
    reverse: Annotated[
        bool, Option("--reverse", help="Build the trie of the reversed text.")
    ] = False,
    builder: Annotated[
        str | None, Option(help="The algorithm: sort or compact. [default: sort]")
    ] = None,
    sets: Sets = None,
    encoding: Encoding = None,
    name: Name = "",
    as_json: Json = False,
) -> None:
    """Build and profile the trie (prefix tree) of a whole text."""
    from agpt_tui.cli.launching import SingleRun, read_settings

    options = {
        "corpus.source": corpus,
        "corpus.encoding": encoding,
        "trie.depth": depth,
        "trie.reverse": reverse or None,
        "trie.builder": builder,
    }
    SingleRun(
        command="build",
        implied={"until": "build", "corpus.holdout": 0},
        given=read_settings(sets, options),
        name=name,
        as_json=as_json,
    ).run_and_exit()


def sample(
    corpus: Corpus,
    depth: Depth = None,
    method: Annotated[
        str, Option(help="wrap, wormhole-v1, wormhole-v2, suffix-link or attention-bridge.")
    ] = "wrap",
    tunnel: Annotated[
        str | None,
        Option(help="For wormholes: walk emits a leaf's edge, and skip omits it. [default: walk]"),
    ] = None,
    layout: Annotated[
        str | None,
        Option(help="stream, or aligned to restart every --seq-len tokens. [default: stream]"),
    ] = None,
    seq_len: SeqLen = None,
    tokens: Annotated[
        int | None, Option(help="How many tokens to sample. [default: 10000000]")
    ] = None,
    holdout: Annotated[
        bool, Option("--holdout", help="Sample from the training split only.")
    ] = False,
    seed: Seed = 42,
    out: Out = None,
    force: Force = False,
    plugins: Plugins = None,
    sets: Sets = None,
    encoding: Encoding = None,
    name: Name = "",
    as_json: Json = False,
) -> None:
    """Write a synthetic corpus, sampled from a text's trie."""
    from agpt_tui.cli.launching import SingleRun, read_settings

    options = {
        "corpus.source": corpus,
        "corpus.encoding": encoding,
        "trie.depth": depth,
        "synth.method": method,
        "synth.tunnel": tunnel,
        "synth.layout": layout,
        "synth.tokens": tokens,
        "model.seq_len": seq_len,
    }
    SingleRun(
        command="sample",
        implied={"until": "sample"} if holdout else {"until": "sample", "corpus.holdout": 0},
        given=read_settings(sets, options),
        name=name,
        as_json=as_json,
        seed=seed,
        plugins=plugins or (),
        out=out,
        force=force,
    ).run_and_exit()


def train(
    corpus: Corpus,
    steps: Annotated[int | None, Option(help="Optimizer steps. [default: 1000]")] = None,
    seq_len: SeqLen = None,
    lr: Annotated[float | None, Option(help="The peak learning rate. [default: 0.02]")] = None,
    d_model: Annotated[int | None, Option(help="The model's width. [default: 64]")] = None,
    n_layers: Annotated[int | None, Option(help="Transformer layers. [default: 2]")] = None,
    seed: Seed = 42,
    init: Annotated[
        str | None, Option(metavar="MODEL", help="A run, a checkpoint or hf:NAME to start from.")
    ] = None,
    vocab: Vocab = None,
    eval_corpus: Annotated[
        str | None, Option(metavar="CORPUS", help="Score on all of this corpus.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="Write the checkpoint: .safetensors, or .model for µGPT's format.")
    ] = None,
    force: Force = False,
    plugins: Plugins = None,
    sets: Sets = None,
    encoding: Encoding = None,
    name: Name = "",
    foreground: Foreground = False,
    as_json: Json = False,
) -> None:
    """Train and score one model.

    A file from `agpt sample` uses its source corpus for the vocabulary and for scoring.
    """
    from agpt_core.experiment.from_files import training_settings
    from agpt_tui.cli.launching import SingleRun, find_trained_model, read_settings
    from agpt_tui.cli.progress import preparing

    start = find_trained_model(init) if init else None
    options = {
        "corpus.encoding": encoding,
        "corpus.vocab": vocab,
        "model.init": str(start.path) if start else None,
        "model.seq_len": seq_len,
        "model.d_model": d_model,
        "model.n_layers": n_layers,
        "train.steps": steps,
        "train.lr": lr,
    }
    given = read_settings(sets, options)
    with preparing() as workspace:
        implied = training_settings(corpus, eval_corpus, given, workspace)
    SingleRun(
        command="train",
        implied=implied,
        given=given,
        name=name,
        as_json=as_json,
        seed=seed,
        plugins=[*(start.plugins if start else ()), *(plugins or ())],
        out=out,
        force=force,
        foreground=foreground,
    ).run_and_exit()


def evaluate(
    model: Model,
    corpus: Annotated[
        str | None, Argument(help="The corpus to score on. Optional with --pairs.")
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(
            help="A file or folder of minimal pairs, as in BLiMP. Without a corpus, MODEL may be "
            "an experiment, and each of its runs gets the score pairs_accuracy."
        ),
    ] = None,
    protocol: Annotated[
        str | None,
        Option(
            help="The text to score: heldout, validation, whole or published. [default: heldout "
            "on the model's own corpus, and whole on any other]"
        ),
    ] = None,
    max_positions: Annotated[int | None, Option(help="Score at most this many tokens.")] = None,
    vocab: Vocab = None,
    plugins: Plugins = None,
    sets: Sets = None,
    encoding: Encoding = None,
    name: Name = "",
    as_json: Json = False,
) -> None:
    """Score a run or a checkpoint file on a corpus, or on minimal pairs."""
    if not corpus:
        from agpt_tui.cli.pairs import evaluate_pairs

        for_corpus = bool(protocol or max_positions or sets or encoding or name)
        return evaluate_pairs(model, pairs, plugins or (), vocab, for_corpus, as_json)

    from agpt_core.experiment.from_files import scoring_settings, warn_of_other_code
    from agpt_core.experiment.plugins import with_own_plugins
    from agpt_core.models.checkpoint import read_checkpoint
    from agpt_tui.cli.launching import SingleRun, find_trained_model, read_settings
    from agpt_tui.cli.progress import preparing

    found = find_trained_model(model)
    used = with_own_plugins(plugins or (), found.plugins)
    if used and not found.plugins:
        warn_of_other_code(read_checkpoint(found.path), used)
    options = {
        "corpus.source": corpus,
        "corpus.encoding": encoding,
        "corpus.vocab": vocab,
        "eval.protocol": protocol,
        "eval.max_positions": max_positions,
        "eval.pairs": pairs and str(pairs),
    }
    given = read_settings(sets, options)
    with preparing() as workspace:
        implied = scoring_settings(found.path, given, workspace)
    SingleRun(
        command="eval",
        implied=implied,
        given=given,
        name=name,
        as_json=as_json,
        plugins=used,
    ).run_and_exit()
