"""A router of your own: at a cap, jump to the last capital letter of the path."""

import numpy as np
from pydantic import Field

from agpt_core.synthesis.methods import METHODS, Method, WalkOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.walk import Routes


class CapitalOptions(WalkOptions):
    reach: int = Field(16, ge=1, description="How far back from the path's end to look.")


def last_capital(source: Source, options: CapitalOptions) -> Routes:
    depth = source.trie.depth
    is_capital = np.array([piece.isupper() for piece in source.tokenizer.pieces])
    place = np.full(len(source.trie.tokens), depth)  # one entry for each start; depth is the bridge
    for index in range(max(1, depth - options.reach), depth):
        place[is_capital[source.symbols_at(index)] & (source.leaves.is_cap == 1)] = index
    # Emit the path up to that letter, then re-enter the trie at it.
    return Routes(source.trie, stop=place, target=source.symbols_at(place), routed=place < depth)


METHODS.register(
    Method(
        name="last-capital", summary="Jump to a capital.", options=CapitalOptions, code=last_capital
    )
)
