"""What is checked before a run is queued, so that bad input is refused at once."""

from dataclasses import dataclass, replace
from pathlib import Path

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.options import scored_range
from agpt_core.experiment.config import RunConfig
from agpt_core.experiment.inputs import Inputs, Sources, learns_bpe, prepare_inputs, read_sources
from agpt_core.experiment.keys import CORPUS_KEYS
from agpt_core.text.named import NAMED, NamedCorpus
from agpt_core.training.options import shard_count

_INTERPRETER_BYTES = 220_000_000  # Python, numpy and numba
_SIZE_KEYS = ("d_model", "n_layers", "hidden", "neighbours", "curvature", "plasticity")


@dataclass(frozen=True)
class CheckedRun:
    config: RunConfig
    """With the checksum of every input."""
    memory: int
    """An estimate of its peak, in bytes."""


def corpora_to_fetch(configs: list[RunConfig]) -> list[NamedCorpus]:
    names = {config.settings().get(key) for config in configs for key in CORPUS_KEYS}
    return [corpus for corpus in NAMED.values() if corpus.name in names and corpus.missing()]


def check_runs(configs: list[RunConfig]) -> list[CheckedRun]:
    """Each distinct set of inputs is read once."""
    by_inputs: dict[tuple[object, ...], list[int]] = {}
    for place, c in enumerate(configs):
        extras = c.trains and getattr(c.synth, "path", None), getattr(c.synth, "marker", False)
        key = c.corpus, c.scores and c.eval.corpus, c.has_model and c.init, c.plugins, extras
        by_inputs.setdefault(key, []).append(place)
    checked: dict[int, CheckedRun] = {}
    for places in by_inputs.values():
        first = configs[places[0]]
        sources = read_sources(first)
        # A worker learns BPE, with progress on show. It finds what is wrong with the result.
        inputs = None if learns_bpe(first, sources) else prepare_inputs(first, sources, Workspace())
        for place in places:
            config = configs[place]
            _check_fits_checkpoint(config, sources)
            if inputs:
                _check_lengths(config, inputs)
            corpus = config.corpus.model_copy(update={"sha256": sources.split.source_checksum})
            pinned = replace(config, corpus=corpus, checksums=sources.checksums)
            vocab_size = inputs.vocab_size if inputs else config.corpus.vocab_size
            checked[place] = CheckedRun(pinned, estimate_memory(config, sources, vocab_size))
    return [checked[place] for place in range(len(configs))]


def _check_fits_checkpoint(config: RunConfig, sources: Sources) -> None:
    if not sources.init:
        return
    own, kind = sources.init.options(), sources.init.description.model["kind"]
    pairs: dict[str, tuple[object, object]] = {"kind": (kind, config.kind.name)}
    for key in (*_SIZE_KEYS, "heads", "order"):
        pairs["n_heads" if key == "heads" else key] = (
            getattr(own, key, None),
            getattr(config.model, key, None),
        )
    for key, (held, wanted) in pairs.items():
        if held != wanted:
            message = f"{Path(str(config.init)).name} has model.{key} = {held}, not {wanted}."
            raise InputError(message, "Leave that key unset, and the checkpoint brings it.")


def _check_lengths(config: RunConfig, inputs: Inputs) -> None:
    real = len(inputs.corpus.train)
    needs = (
        [(real, "trie.depth", config.trie.depth)] if config.has_trie and config.method.walks else []
    )
    if config.trains and config.kind.neural and not config.samples:
        trained = real if inputs.file_tokens is None else len(inputs.file_tokens)
        needs.append((trained, "model.seq_len", config.model.seq_len))
    for length, key, needed in needs:
        if length <= needed:
            raise InputError(
                f"The text is too short: {length:,} tokens to train on, with {key} = {needed}.",
                f"Use a longer text, or lower {key}.",
            )
    if config.scores:
        scored_range(inputs.scored, config.eval, config.model.seq_len)


def estimate_memory(config: RunConfig, sources: Sources, vocab_size: int) -> int:
    real, file = len(sources.split.text), len(sources.file.text) if sources.file else 0
    total = _INTERPRETER_BYTES + 14 * (real + file)
    sampled = getattr(config.synth, "tokens", 0) if config.samples else 0
    if config.has_trie:
        per_token = {"attention-bridge": 200, "suffix-link": 50, "none": 16}.get(
            config.method.name, 36
        )
        total += real * (per_token + 4 * config.trie.depth * (config.trie.builder == "compact"))
        total += sampled * (14 if config.until == "sample" else 2)
    if config.has_model:
        model, batch = config.model, config.train.batch_size if config.trains else 1
        copies = 6 + shard_count(batch, model.seq_len) if config.trains else 2
        rows = max(batch * model.seq_len, 1024)
        total += 4 * copies * model.weight_count(vocab_size)
        total += model.working_bytes(vocab_size, rows, sampled or file or real)
    return total
