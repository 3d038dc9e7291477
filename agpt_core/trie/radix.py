"""The radix trie, held as a depth-limited suffix array with its LCP array.

The text's start positions are sorted (Manber and Myers, 1993), and a start's index in that order is
its rank. A node is a range of ranks, its mass is the size of that range, and its edge is a slice of
the text. So the trie takes five bytes a token at any depth, and nodes are listed in batches on
demand.
"""

import pkgutil
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from agpt_core.base.arrays import Bytes, Ints, Tokens
from agpt_core.base.fingerprint import code_fingerprint
from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays, Workspace, digest
from agpt_core.trie.nodes import Nodes, list_nodes
from agpt_core.trie.options import BUILDERS
from agpt_core.trie.pieces import Piece, cut_into_pieces, group_by_symbol

Result = TypeVar("Result")


@dataclass(frozen=True)
class Trie:
    """Every path of `depth` tokens in a text. `build_trie` makes one."""

    tokens: Tokens
    depth: int
    starts: Ints
    """The suffix array: the text position at each rank. Ties are in order of position."""
    shared: Bytes
    """The LCP array: each rank's common prefix length with the one before, up to depth + 1."""
    roots: Ints
    """The starts of symbol s are the ranks from `roots[s]` to `roots[s + 1]`."""
    key: dict[str, str | int]
    """What the trie is made from, for the cache keys of whatever is derived from it."""

    def nodes(self, symbol: int) -> Iterator[Nodes]:
        """The nodes of one symbol's subtree, in batches."""
        ranks = range(self.roots[symbol], self.roots[symbol + 1])
        return list_nodes(self.starts, self.shared, self.depth, len(self.roots) - 1, ranks)

    def each_subtree(
        self, work: Callable[[Iterator[Nodes]], Result], workspace: Workspace
    ) -> list[Result]:
        """`work` of each subtree's batches of nodes, the largest subtree first."""
        sizes = np.diff(self.roots)
        symbols = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist()
        return parallel_map(
            lambda symbol: work(self.nodes(symbol)), symbols, workspace.threads, workspace.progress
        )


def build_trie(
    tokens: Tokens,
    depth: int,
    workspace: Workspace | None = None,
    *,
    reverse: bool = False,
    builder: str = "sort",
) -> Trie:
    """Index every path of `depth` tokens in a text.

    Args:
        tokens: The text, as uint16.
        depth: The longest path, in tokens.
        workspace: Gives threads, a cache and progress. The default caches nothing.
        reverse: Index the reversed text, which gives the suffix trie.
        builder: A value of `trie.builder`. All give the same trie.

    Example:
        >>> trie = build_trie(np.uint16([0, 1, 0, 1, 2]), depth=2)
        >>> len(find(trie, np.uint16([0, 1])).ranks)  # occurrences
        2
    """
    workspace = workspace or Workspace()
    tokens = np.ascontiguousarray(tokens[::-1] if reverse else tokens)
    key: dict[str, str | int] = {
        "tokens": digest(tokens),
        "depth": depth,
        "builder": builder,
        "code": code_fingerprint(BUILDERS[builder]),
    }

    def build() -> Arrays:
        return _sort_starts(tokens, depth, builder, workspace)

    arrays = workspace.cached("trie", key, build)
    return Trie(tokens, depth, arrays["starts"], arrays["shared"], arrays["roots"], key)


def _sort_starts(tokens: Tokens, depth: int, builder: str, workspace: Workspace) -> Arrays:
    build_subtree = pkgutil.resolve_name(BUILDERS[builder])
    starts, roots = group_by_symbol(tokens)
    shared = np.zeros(len(tokens), np.uint8)
    symbols = len(roots) - 1

    def sort(piece: Piece) -> None:
        build_subtree(tokens, symbols, piece.level, depth, starts[piece.ranks], shared[piece.ranks])

    pieces = cut_into_pieces(tokens, depth, roots, starts, shared, workspace)
    parallel_map(sort, pieces, workspace.threads, workspace.progress)
    return {"starts": starts, "shared": shared, "roots": roots}


@dataclass(frozen=True)
class Node:
    path: Tokens
    """From the root to the end of the edge."""
    ranks: range
    following: dict[int, range]
    """The ranks that go on with each symbol. Their lengths are the endpoint counts."""

    @property
    def is_cap(self) -> bool:
        return len(self.path) > 0 and len(self.following) == 1

    @property
    def entropy(self) -> float:
        counts = np.array([len(ranks) for ranks in self.following.values()])
        return float((counts / counts.sum() * np.log(counts.sum() / counts)).sum())


def find(trie: Trie, prefix: Tokens) -> Node | None:
    """The node whose edge holds the prefix's last symbol, or the root for an empty prefix."""
    if len(prefix) > trie.depth:
        return None

    def path(start: int) -> list[int]:
        return trie.tokens[start : start + len(prefix)].tolist()

    low = bisect_left(trie.starts, prefix.tolist(), key=path)
    high = bisect_right(trie.starts, prefix.tolist(), key=path)
    return _node(trie, range(low, high), trie.depth if len(prefix) else 0)


def children(trie: Trie, node: Node, most: int | None = None) -> list[Node]:
    """The node's `most` children of highest mass, in descending order."""
    if len(node.path) == trie.depth:
        return []
    below = sorted(node.following.values(), key=len, reverse=True)[:most]
    found = [_node(trie, ranks, trie.depth) for ranks in below]
    return [child for child in found if child]


def _node(trie: Trie, ranks: range, deepest: int) -> Node | None:
    """Starts that run into the end of the text sort first, and make no branch."""
    for live in ranks:
        shared = trie.shared[live + 1 : ranks.stop]
        stop = int(shared.min(initial=deepest))
        start = int(trie.starts[live])
        if start + stop < len(trie.tokens):
            cuts = [live, *(np.flatnonzero(shared == stop) + live + 1).tolist(), ranks.stop]
            symbols = trie.tokens[trie.starts[cuts[:-1]] + stop].tolist()
            following = dict(zip(symbols, map(range, cuts, cuts[1:]), strict=True))
            return Node(trie.tokens[start : start + stop], ranks, following)
    return None
