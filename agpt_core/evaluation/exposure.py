"""Whether a model saw the text that it is scored on.

In the text that it learned from, ranges decide. Any other text is compared with that one: closely
while it is at hand, and otherwise by the sketch that the checkpoint keeps.
"""

import base64
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Workspace
from agpt_core.evaluation.selection import Selection
from agpt_core.text import overlap
from agpt_core.text.long_text import LongText
from agpt_core.text.options import CorpusOptions
from agpt_core.text.overlap import Match, Sample, Sketch, Stretch
from agpt_core.text.records import Exposure, Provenance, StoredSample
from agpt_core.text.samples import SampleFile, read_sample
from agpt_core.text.sources import is_at_hand, short_name
from agpt_core.text.split import SplitText, read_split

Seen = Literal["seen", "unseen", "unknown"]

_SEEN_SHARE = 0.05  # less than this is the boilerplate that unrelated texts share
_FEWEST_TRIED = 20  # with fewer passages to look up, finding none is no evidence
_SUSPECT_ODDS = 1.25  # two halves of one collection differ by up to about 1.1
_SUSPECT_DEVIATIONS = 3


@dataclass(frozen=True)
class Overlap:
    seen: Seen
    share: float | None = None
    """Of the scored text, in long passages and whole lines that the model learned from."""


def corpus_exposure(split: SplitText, found_at: CorpusOptions, workspace: Workspace) -> Exposure:
    """The training part."""
    stretch = Stretch(split.text, split.train.characters, split.is_list)
    return _exposure(stretch, split.checksum, found_at, workspace)


def file_exposure(file: SampleFile, found_at: CorpusOptions, workspace: Workspace) -> Exposure:
    stretch = Stretch(file.text, range(len(file.text)))
    exposure = _exposure(stretch, file.checksum, found_at, workspace)
    return exposure.model_copy(update={"is_file": True, "accounted_for": file.is_as_recorded})


def _exposure(
    stretch: Stretch, checksum: str, options: CorpusOptions, workspace: Workspace
) -> Exposure:
    sketch = overlap.cached_sketch(stretch, checksum, overlap.STORED_SIZE, workspace)
    stored = [
        StoredSample(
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
        start=stretch.characters.start,
        stop=stretch.characters.stop,
        sketch=tuple(stored),
        corpus=options,
    )


def judge(
    provenance: Provenance,
    split: SplitText,
    selection: Selection,
    at_hand: Mapping[str, LongText],
    workspace: Workspace,
) -> Overlap:
    """`at_hand` has the texts that the run has read, by checksum."""
    texts = {split.checksum: split.text, **at_hand}
    overlaps = [
        _overlap(exposure, split, selection, texts, workspace) for exposure in provenance.exposures
    ]
    labels = {overlap.seen for overlap in overlaps}
    shares = [overlap.share for overlap in overlaps if overlap.share is not None]
    share = max(shares, default=None)
    if "seen" in labels:
        return Overlap("seen", share)
    return Overlap(
        "unseen" if provenance.complete and "unknown" not in labels else "unknown", share
    )


def _overlap(
    exposure: Exposure,
    split: SplitText,
    selection: Selection,
    texts: Mapping[str, LongText],
    workspace: Workspace,
) -> Overlap:
    scored = Stretch(split.text, selection.characters, split.is_list)
    is_same_text = exposure.checksum == split.checksum
    if is_same_text:
        shared = range(
            max(exposure.start, scored.characters.start), min(exposure.stop, scored.characters.stop)
        )
        if shared:
            return Overlap("seen", len(shared) / len(scored.characters))
        if selection.without_repeats:
            return Overlap("unseen", 0.0)
    text = texts.get(exposure.checksum) or _read_again(exposure, workspace)
    known = _best_sketch(exposure, text, workspace)
    if known is None:
        return Overlap("unknown")
    matches = overlap.match(known, scored, selection.repeats, workspace)
    whole = [matches[overlap.UNITS], matches[overlap.PASSAGES]]
    tried = sum(match.tried for match in whole)
    share = max(match.found * match.cover for match in whole)
    if share >= _SEEN_SHARE:
        return Overlap("seen", share)
    if not text and exposure.corpus and exposure.corpus.source == split.options.source:
        # The same files, read or split differently: a sketch can miss what they share.
        return Overlap("unknown", share)
    if is_same_text or exposure.accounted_for:
        return Overlap("unseen", share)
    if tried < _FEWEST_TRIED:
        return Overlap("unknown")
    shorter = min(len(scored.characters), exposure.stop - exposure.start)
    suspect = any(
        _is_too_familiar(matches[width], known[width], shorter // int(width))
        for width in overlap.FRAGMENTS
    )
    return Overlap("unknown" if suspect else "unseen", share)


def _is_too_familiar(match: Match, known: Sample, disjoint_fragments: int) -> bool:
    """The sign of a training text that was made from the scored one, as a trie's sample is.

    A fresh text from the same source finds its fragments in the training text about as often as
    the training text's own fragments recur. One that finds them clearly more often is not fresh.
    """
    tried = min(match.tried, disjoint_fragments)
    if tried <= 0 or not known.hashes.size:
        return False
    expected = known.repeated
    spread = math.sqrt(max(expected * (1 - expected), 1 / tried) / tried)
    is_likelier = match.found * (1 - expected) > _SUSPECT_ODDS * expected * (1 - match.found)
    return is_likelier and match.found - expected > _SUSPECT_DEVIATIONS * spread


def _best_sketch(exposure: Exposure, text: LongText | None, workspace: Workspace) -> Sketch | None:
    if text and 0 <= exposure.start < exposure.stop <= len(text):
        is_list = bool(exposure.corpus and exposure.corpus.documents == "lines")
        stretch = Stretch(text, range(exposure.start, exposure.stop), is_list)
        return overlap.cached_sketch(stretch, exposure.checksum, overlap.CLOSE_SIZE, workspace)
    stored = {
        sample.kind: Sample(sample.ceiling, _uint32s(sample.hashes), sample.repeated)
        for sample in exposure.sketch
    }
    return stored if set(stored) >= set(overlap.KINDS) else None


def _read_again(exposure: Exposure, workspace: Workspace) -> LongText | None:
    """Its text, if that is where it was and as it was. Nothing is downloaded for this."""
    options = exposure.corpus
    if options is None or not all(map(is_at_hand, options.sources())):
        return None
    try:
        found = (read_sample if exposure.is_file else read_split)(options, workspace)
    except InputError:
        return None
    return found.text if found.checksum == exposure.checksum else None


def _uint32s(content: bytes) -> np.ndarray:
    return np.frombuffer(content, "<u4", len(content) // 4)
