"""Contamination: whether a model was trained on the text that it is scored on.

Within the training text itself, character ranges decide. Any other text is compared with a sketch
of the training text: a fine one while that is available, or else the one in the checkpoint.
"""

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from agpt_core.base.aliases import alias_of
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.selection import Selection
from agpt_core.text import overlap
from agpt_core.text.long_text import LongText
from agpt_core.text.options import CorpusOptions
from agpt_core.text.overlap import HashSample, Sketch, SketchMatch, TextRange
from agpt_core.text.records import Exposure, Provenance, StoredHashSample
from agpt_core.text.samples import SampleFile, read_sample
from agpt_core.text.sources import is_available, short_name
from agpt_core.text.split import SplitText, read_split

Seen = Literal["seen", "unseen", "unknown"]

_SEEN_SHARE = 0.05  # less than this is the boilerplate that unrelated texts share
_MIN_SAMPLED = 20  # with fewer passages to look up, finding none is no evidence
_MAX_ODDS_RATIO = 1.25  # two halves of one collection differ by up to about 1.1
_MAX_Z_SCORE = 3


@dataclass(frozen=True)
class Contamination:
    seen: Seen
    share: float | None = None
    """The share of the scored text in long passages and whole lines that were trained on."""


def corpus_exposure(split: SplitText, options: CorpusOptions, workspace: Workspace) -> Exposure:
    """The record that a model was trained on the training part of `split`."""
    region = TextRange(split.text, split.train.characters)
    return _exposure(region, split.checksum, options, workspace)


def file_exposure(file: SampleFile, options: CorpusOptions, workspace: Workspace) -> Exposure:
    region = TextRange(file.text, range(len(file.text)))
    exposure = _exposure(region, file.checksum, options, workspace)
    return exposure.model_copy(update={"is_file": True, "accounted_for": file.matches_record})


def _exposure(
    region: TextRange, checksum: str, options: CorpusOptions, workspace: Workspace
) -> Exposure:
    sketch = overlap.cached_sketch(region, checksum, overlap.STORED_SIZE, workspace)
    stored = [
        StoredHashSample(
            kind=kind,
            ceiling=sample.ceiling,
            hashes=base64.b64encode(sample.hashes.astype("<u4").tobytes()),
            repeated=sample.repeated,
        )
        for kind, sample in sketch.items()
    ]
    return Exposure(
        name=short_name(options.source),
        checksum=checksum,
        start=region.characters.start,
        stop=region.characters.stop,
        sketch=tuple(stored),
        corpus=options,
        has_separators=region.text.has_separators,
    )


def check_contamination(
    provenance: Provenance,
    split: SplitText,
    selection: Selection,
    loaded_texts: Mapping[str, LongText],
    workspace: Workspace,
) -> Contamination:
    """Label the selected tokens of `split` as seen, unseen or unknown to a model.

    Args:
        provenance: All that the model, its trie and its starting checkpoint were trained on.
        loaded_texts: The texts that the run has read already, by checksum.
    """
    texts = {split.checksum: split.text, **loaded_texts}
    results = [
        _check_exposure(exposure, split, selection, texts, workspace)
        for exposure in provenance.exposures
    ]
    labels = {result.seen for result in results}
    shares = [result.share for result in results if result.share is not None]
    share = max(shares, default=None)
    if "seen" in labels:
        return Contamination("seen", share)
    return Contamination(
        "unseen" if provenance.complete and "unknown" not in labels else "unknown", share
    )


def _check_exposure(
    exposure: Exposure,
    split: SplitText,
    selection: Selection,
    texts: Mapping[str, LongText],
    workspace: Workspace,
) -> Contamination:
    scored = TextRange(split.text, selection.characters)
    is_same_text = exposure.checksum == split.checksum
    # A predefined split is other files, which the training text may have been made from.
    is_own_cut = is_same_text and not selection.is_ready_made
    if is_same_text:
        shared = range(
            max(exposure.start, scored.characters.start), min(exposure.stop, scored.characters.stop)
        )
        if shared:
            return Contamination("seen", len(shared) / len(scored.characters))
        if is_own_cut and selection.without_repeats:
            return Contamination("unseen", 0.0)
    text = texts.get(exposure.checksum) or _reread(exposure, workspace)
    sketch = _best_sketch(exposure, text, workspace)
    if sketch is None:
        return Contamination("unknown")
    matches = overlap.match(sketch, scored, selection.repeats, workspace)
    whole = [matches[overlap.UNITS], matches[overlap.PASSAGES]]
    sampled = sum(match.sampled for match in whole)
    share = max(match.hit_rate * match.coverage for match in whole)
    if share >= _SEEN_SHARE:
        return Contamination("seen", share)
    source = split.options.source
    if not text and exposure.corpus and exposure.corpus.source in (source, alias_of(source)):
        # The same files, read or split differently: a sketch can miss what they share.
        return Contamination("unknown", share)
    if is_own_cut or exposure.accounted_for:
        return Contamination("unseen", share)
    if sampled < _MIN_SAMPLED:
        return Contamination("unknown")
    shorter = min(len(scored.characters), exposure.stop - exposure.start)
    looks_derived = any(
        _has_excess_overlap(matches[width], sketch[width], shorter // int(width), share)
        for width in overlap.FRAGMENTS
    )
    return Contamination("unknown" if looks_derived else "unseen", share)


def _has_excess_overlap(
    match: SketchMatch, sketch: HashSample, disjoint_fragments: int, verbatim_share: float
) -> bool:
    """The sign of a training text that was made from the scored one, as a trie's sample is.

    A fresh text from the same source finds its fragments in the training text about as often as
    the training text's own fragments recur. One that finds them clearly more often is not fresh.
    The fragments in its few verbatim passages are no such sign.
    """
    sampled = min(match.sampled, disjoint_fragments)
    if sampled <= 0 or not sketch.hashes.size:
        return False
    expected = sketch.repeated
    standard_error = math.sqrt(max(expected * (1 - expected), 1 / sampled) / sampled)
    observed = (match.hit_rate - verbatim_share) / (1 - verbatim_share)
    is_likelier = observed * (1 - expected) > _MAX_ODDS_RATIO * expected * (1 - observed)
    return is_likelier and observed - expected > _MAX_Z_SCORE * standard_error


def _best_sketch(exposure: Exposure, text: LongText | None, workspace: Workspace) -> Sketch | None:
    if text and 0 <= exposure.start < exposure.stop <= len(text):
        region = TextRange(text, range(exposure.start, exposure.stop))
        return overlap.cached_sketch(region, exposure.checksum, overlap.CACHED_SIZE, workspace)
    stored = {
        sample.kind: HashSample(sample.ceiling, _uint32s(sample.hashes), sample.repeated)
        for sample in exposure.sketch
    }
    return stored if set(stored) >= set(overlap.KINDS) else None


def _reread(exposure: Exposure, workspace: Workspace) -> LongText | None:
    """The exposure's text, if today's reader rebuilds it exactly. Nothing is downloaded."""
    options = exposure.corpus
    if options is None or not all(map(is_available, options.sources())):
        return None
    try:
        found = (read_sample if exposure.is_file else read_split)(options, workspace)
    except InputError:
        return None
    return found.text if found.checksum == exposure.checksum else None


def _uint32s(content: bytes) -> np.ndarray:
    return np.frombuffer(content, "<u4", len(content) // 4)
