"""The radix trie, held as the text's start positions in sorted order.

A node is a range of ranks in that order, and its edge is a slice of the text. So the trie takes
five bytes a token at any depth, and nodes are listed a subtree at a time when they are wanted.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from agpt_core.base.arrays import TOKEN, Bytes, Ints, IntsOut, Tokens
from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays, Workspace, digest
from agpt_core.kernels.jit import kernel
from agpt_core.trie.nodes import Nodes, list_nodes
from agpt_core.trie.options import BUILDERS

Result = TypeVar("Result")


@dataclass(frozen=True)
class Trie:
    tokens: Tokens
    depth: int
    starts: Ints
    """The position at each rank. Ties are in order of position."""
    shared: Bytes
    """How many symbols each rank's path has in common with the one before, up to depth + 1."""
    roots: Ints
    """The starts of symbol s are the ranks from `roots[s]` to `roots[s + 1]`."""
    key: dict[str, str | int]
    """What the trie is made from, for the cache keys of whatever is derived from it."""

    def nodes(self, symbol: int) -> Nodes:
        low, high = self.roots[symbol : symbol + 2].tolist()
        return list_nodes(self.starts, self.shared, self.depth, low, high)

    def each_subtree(self, work: Callable[[Nodes], Result], workspace: Workspace) -> list[Result]:
        symbols = _largest_first(self.roots)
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
    workspace = workspace or Workspace()
    tokens = np.ascontiguousarray(tokens[::-1] if reverse else tokens)
    key: dict[str, str | int] = {
        "tokens": digest(tokens),
        "depth": depth,
        "builder": builder,
        "layout": 1,
    }

    def build() -> Arrays:
        symbols = int(tokens.max()) + 1
        # Symbols move up by one, so that the end of the text sorts before them all.
        padded = np.zeros(len(tokens) + depth + 1, TOKEN)
        np.add(tokens, 1, out=padded[: len(tokens)])
        roots, starts = np.zeros(symbols + 2, np.int32), np.empty(len(tokens), np.int32)
        _group_by_symbol(tokens, roots, starts)
        shared = np.zeros(len(tokens), np.uint8)
        build_subtree = pkgutil.resolve_name(BUILDERS[builder])

        def subtree(symbol: int) -> None:
            ranks = slice(roots[symbol], roots[symbol + 1])
            build_subtree(padded, symbols, depth, starts[ranks], shared[ranks])

        parallel_map(subtree, _largest_first(roots[:-1]), workspace.threads, workspace.progress)
        return {"starts": starts, "shared": shared, "roots": roots[:-1]}

    arrays = workspace.cached("trie", key, build)
    return Trie(tokens, depth, arrays["starts"], arrays["shared"], arrays["roots"], key)


def _largest_first(roots: Ints) -> list[int]:
    sizes = np.diff(roots)
    return np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)].tolist()


@kernel
def _group_by_symbol(tokens: Tokens, roots: IntsOut, starts: IntsOut) -> None:
    for at in range(len(tokens)):
        roots[tokens[at] + 2] += 1
    for symbol in range(2, len(roots)):
        roots[symbol] += roots[symbol - 1]
    for at in range(len(tokens)):
        starts[roots[tokens[at] + 1]] = at
        roots[tokens[at] + 1] += 1
