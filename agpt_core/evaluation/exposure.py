"""Whether a model saw the text that it is scored on."""

import base64
from typing import Literal

import numpy as np

from agpt_core.base.arrays import Words
from agpt_core.text.passages import passage_hashes
from agpt_core.text.records import Exposure, Provenance
from agpt_core.text.split import SplitText

Seen = Literal["seen", "unseen", "unknown"]

_ANCHORS = 2048
_FEWEST_ANCHORS = 5  # a text with fewer is too short to be known again
_SEEN_SHARE = 0.05  # less than this is the boilerplate that unrelated texts share


def _anchors(text: str, ceiling: int) -> Words:
    kept = [hashes[hashes <= np.uint64(ceiling)] for hashes in passage_hashes(text)]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *kept]))


def training_provenance(split: SplitText, *, maybe_derived: bool = False) -> Provenance:
    ceiling = min(2**64 - 1, 2**64 * _ANCHORS // split.train_stop)
    anchors = _anchors(split.parts()[0], ceiling).astype("<u8").tobytes()
    exposure = Exposure(
        name=split.name,
        checksum=split.checksum,
        start=0,
        stop=split.train_stop,
        maybe_derived=maybe_derived,
        ceiling=ceiling,
        anchors=base64.b64encode(anchors),
    )
    return Provenance(exposures=(exposure,))


def was_seen(provenance: Provenance, split: SplitText, characters: range) -> Seen:
    """In the same text, ranges decide. In another, which may be an edited copy, passages do."""
    certain = provenance.complete
    for exposure in provenance.exposures:
        if exposure.checksum == split.checksum:
            if exposure.start < characters.stop and characters.start < exposure.stop:
                return "seen"
            continue
        scored = _anchors(split.text[characters.start : characters.stop], exposure.ceiling)
        known = np.frombuffer(exposure.anchors, "<u8", len(exposure.anchors) // 8)
        if len(scored) and np.isin(scored, known).mean() >= _SEEN_SHARE:
            return "seen"
        certain &= len(scored) >= _FEWEST_ANCHORS and not exposure.maybe_derived
    return "unseen" if certain else "unknown"
