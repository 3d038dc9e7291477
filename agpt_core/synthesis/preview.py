"""A short sample, with each token labelled by its part of the walk."""

from itertools import groupby
from typing import Literal

from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import Router

Part = Literal["branching", "tunnel", "transition"]


def preview(
    source: Source, router: Router, count: int, seed: int, *, marker: bool = False
) -> list[tuple[Part, str]]:
    """A transition is a marker, or the first token after a re-entry."""
    marker_token = source.tokenizer.size if marker else None
    sample = router.sample(count, seed, marker=marker_token, trace=True)
    origins = sample.origins.tolist()
    leaves = source.leaves

    def part(at: int) -> Part:
        rank, place = divmod(origins[at], 256)
        if origins[at] < 0 or (at and origins[at] != origins[at - 1] + 1):
            return "transition"
        in_tunnel = leaves.is_cap[rank] and leaves.edge_start[rank] <= place < source.trie.depth
        return "tunnel" if in_tunnel else "branching"

    runs = groupby(range(count), part)
    return [(name, source.tokenizer.decode(sample.tokens[list(run)])) for name, run in runs]
