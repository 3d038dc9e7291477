"""The keys of `[trie]`."""

from typing import Literal

from pydantic import Field

from agpt_core.base.limits import MAX_DEPTH
from agpt_core.base.options import Options

BUILDERS = {
    "sort": "agpt_core.trie.sort_builder:sort_subtree",
    "compact": "agpt_core.trie.compact_builder:insert_subtree",
}
LARGEST_PIECE = 1 << 20
"""The most starts that a builder is given at once."""
SHALLOWEST_SEARCHED = 16
"""A shallower trie leaves too many starts tied to look a text up in."""


class TrieOptions(Options):
    depth: int = Field(32, ge=1, le=MAX_DEPTH, description="The longest path, in tokens.")
    builder: Literal["sort", "compact"] = Field(
        "sort", description="Both give the same trie. compact is the published, slower one."
    )
    cache: bool = Field(True, description="Turn it off to time a build: nothing is read or kept.")
    reverse: bool = Field(False, description="Build the suffix trie, in a run that only builds.")

    def working_bytes(self, tokens: int, threads: int = 2) -> int:
        """The peak of a build and its profile, beyond the text itself."""
        # The trie is five bytes a token. Splitting a large subtree takes up to two more.
        per_token = 9 if self.reverse else 7
        scratch_per_start = 16 * self.depth if self.builder == "compact" else 26
        # Each thread sorts one piece at a time, and the largest subtrees are a quarter of a text.
        active_starts = min(tokens // 4, threads * LARGEST_PIECE)
        return per_token * tokens + scratch_per_start * active_starts
