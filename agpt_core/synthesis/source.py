"""What a synthesis method works from. Its tables have one entry for each rank of the trie."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from agpt_core.base.arrays import Bytes, Ints, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.text.tokenizers import Tokenizer
from agpt_core.trie.nodes import Nodes, paint
from agpt_core.trie.radix import Trie, build_trie

BOUNDARY_ENTROPY = 0.1


class Leaves(NamedTuple):
    edge_start: Bytes
    """Where in its path the edge of a start's leaf begins."""
    is_cap: Bytes


class Source:
    def __init__(
        self, trie: Trie, tokenizer: Tokenizer, workspace: Workspace | None = None
    ) -> None:
        if len(trie.tokens) <= trie.depth:
            raise InputError(
                f"The text has {len(trie.tokens):,} tokens, too few to walk {trie.depth} deep.",
                "Use a longer text, or lower trie.depth.",
            )
        self.trie, self.tokenizer, self.workspace = trie, tokenizer, workspace or Workspace()

    def cached(self, kind: str, build: Callable[[], Arrays], **settings: Any) -> Arrays:
        """Arrays that follow from the trie and `settings`, built once for all runs."""
        return self.workspace.cached(kind, {**self.trie.key, **settings}, build)

    def symbols_at(self, index: int | Bytes | Ints) -> Tokens:
        """`path[index]` of each rank, where index `depth` is the bridge."""
        return self.trie.tokens.take(self.trie.starts + index, mode="clip")

    @cached_property
    def suffix_trie(self) -> Trie:
        return build_trie(self.trie.tokens, self.trie.depth, self.workspace, reverse=True)

    @cached_property
    def mirrored_ranks(self) -> Ints:
        """For each rank, the suffix trie's rank that reads the same path backwards."""
        trie, count = self.trie, len(self.trie.tokens)
        ranks = np.empty(count, np.int32)
        ranks[self.suffix_trie.starts] = np.arange(count, dtype=np.int32)
        return ranks.take(count - trie.depth - trie.starts, mode="clip")

    @cached_property
    def leaves(self) -> Leaves:
        def build() -> Arrays:
            codes = np.zeros(len(self.trie.tokens), np.int32)

            def mark(nodes: Nodes) -> None:
                leaf = nodes.stop == self.trie.depth
                values = nodes.start[leaf].astype(np.int32) * 2 + (nodes.fanout[leaf] == 1)
                paint(nodes.first[leaf], nodes.mass[leaf], values, codes)

            self.trie.each_subtree(mark, self.workspace)
            return {
                "edge_start": (codes >> 1).astype(np.uint8),
                "is_cap": (codes & 1).astype(np.uint8),
            }

        return Leaves(**self.cached("leaves", build))

    @cached_property
    def tail_lengths(self) -> Bytes:
        """The steps back from each path's end before the symbol in front is all but certain."""

        def build() -> Arrays:
            steps = np.full(len(self.trie.tokens), self.trie.depth, np.int32)

            def mark(nodes: Nodes) -> None:
                # Ancestors paint last, as the first low entropy on a path is the one that counts.
                low = np.flatnonzero(nodes.entropy < BOUNDARY_ENTROPY)[::-1]
                paint(nodes.first[low], nodes.mass[low], nodes.start[low].astype(np.int32), steps)

            self.suffix_trie.each_subtree(mark, self.workspace)
            return {"lengths": steps.astype(np.uint8)[self.mirrored_ranks]}

        return self.cached("tails", build)["lengths"]
