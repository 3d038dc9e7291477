"""The keys of `[trie]`."""

from typing import Literal

from pydantic import Field

from agpt_core.base.limits import MAX_DEPTH
from agpt_core.base.options import Options

BUILDERS = {
    "sort": "agpt_core.trie.sort_builder:sort_subtree",
    "compact": "agpt_core.trie.compact_builder:insert_subtree",
}


class TrieOptions(Options):
    depth: int = Field(32, ge=1, le=MAX_DEPTH, description="The longest path, in tokens.")
    builder: Literal["sort", "compact"] = Field(
        "sort", description="Both give the same trie. compact is the published, slower one."
    )
    cache: bool = Field(True, description="Turn it off to time a build: nothing is read or kept.")
    reverse: bool = Field(False, description="Build the suffix trie, in a run that only builds.")
