"""What a synthesis method works from. Its tables have one entry for each rank of the trie."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from agpt_core.base.arrays import TOKEN, Bytes, BytesOut, Floats, Ints, IntsOut, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.parallel import parallel_map
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.kernels.jit import kernel
from agpt_core.text.tokenizers import Tokenizer
from agpt_core.trie.nodes import Nodes
from agpt_core.trie.radix import Trie, build_trie

_BOUNDARY_ENTROPY = 0.1
CHUNK = 1 << 17


class Leaves(NamedTuple):
    edge_start: Bytes
    """Where in its path the edge of a start's leaf begins."""
    is_cap: Bytes


class Source:
    """A trie with the tables that synthesis methods share, each with one entry for each rank.

    Args:
        trie: From `build_trie`.
        tokenizer: The one that encoded the trie's text.
        workspace: Gives threads, a cache and progress. The default caches nothing.

    Example:
        >>> from agpt_core.text.tokenizers import CharTokenizer
        >>> tokenizer = CharTokenizer("abc")
        >>> source = Source(build_trie(tokenizer.encode("abcabc"), depth=2), tokenizer)
        >>> tokenizer.decode(source.symbols_at(0))  # each rank's first symbol
        'aabbcc'
    """

    def __init__(
        self, trie: Trie, tokenizer: Tokenizer, workspace: Workspace | None = None
    ) -> None:
        if len(trie.tokens) <= trie.depth:
            raise InputError(
                f"The text has {len(trie.tokens):,} tokens, too few to walk {trie.depth} deep.",
                "Use a longer text, or lower trie.depth.",
            )
        self.trie = trie
        self.tokenizer = tokenizer
        self.workspace = workspace or Workspace()
        self._suffix_trie: Trie | None = None

    def cached(self, kind: str, build: Callable[[], Arrays], **settings: Any) -> Arrays:
        """The arrays of `build()`, cached for all runs under `kind`, the trie and `settings`.

        Args:
            kind: The table's name in the cache.
            build: Returns arrays by name. It is called only if the cache lacks them.
            settings: All else that the arrays depend on.

        Example:
            source.cached("nth", lambda: {"symbols": source.symbols_at(n)}, n=n)["symbols"]
        """
        return self.workspace.cached(kind, {**self.trie.key, **settings}, build)

    def tabulate(self, dtype: DTypeLike, values: Callable[[slice], NDArray[Any]]) -> NDArray[Any]:
        """A table of `values(ranks)`, made a slice at a time and on all threads.

        The temporaries of an expression over all ranks at once would outweigh the trie.

        Args:
            dtype: The table's.
            values: Takes a slice of ranks, and returns their entries.

        Example:
            source.tabulate(np.uint8, lambda ranks: source.trie.starts[ranks] % 2)
        """
        table = np.empty(len(self.trie.starts), dtype)

        def fill(first: int) -> None:
            ranks = slice(first, first + CHUNK)
            table[ranks] = values(ranks)

        firsts = range(0, len(table), CHUNK)
        parallel_map(fill, firsts, self.workspace.threads, self.workspace.progress)
        return table

    def symbols_at(self, index: int | Bytes | Ints) -> Tokens:
        """`path[index]` of each rank, where index `depth` is the bridge."""
        trie = self.trie
        places = np.broadcast_to(index, len(trie.starts))

        def symbols(ranks: slice) -> Tokens:
            return trie.tokens.take(trie.starts[ranks] + places[ranks], mode="clip")

        return self.tabulate(TOKEN, symbols)

    def mirrored(self, by_position: NDArray[Any]) -> NDArray[Any]:
        """For each rank, the value at the place of the reversed text that reads its path back."""
        last = len(self.trie.tokens) - self.trie.depth

        def values(ranks: slice) -> NDArray[Any]:
            return by_position.take(last - self.trie.starts[ranks], mode="clip")

        return self.tabulate(by_position.dtype, values)

    @property
    def suffix_trie(self) -> Trie:
        """The trie of the reversed text."""
        self._suffix_trie = self._borrow_suffix_trie()
        return self._suffix_trie

    def _borrow_suffix_trie(self) -> Trie:
        """It is as large as the trie and the text, so only a method that asks for it keeps it."""
        trie = self.trie
        return self._suffix_trie or build_trie(
            trie.tokens, trie.depth, self.workspace, reverse=True
        )

    @cached_property
    def leaves(self) -> Leaves:
        """For each rank, where its leaf's edge begins, and whether that leaf is a cap."""

        def build() -> Arrays:
            return _find_leaves(self.trie, self.workspace)._asdict()

        return Leaves(**self.cached("leaves", build))

    @cached_property
    def tail_lengths(self) -> Bytes:
        """For each rank, how many final symbols of its path all but determine the one before."""

        def build() -> Arrays:
            steps = _steps_to_certainty(self._borrow_suffix_trie(), self.workspace)
            return {"lengths": self.mirrored(steps)}

        return self.cached("tails", build)["lengths"]


def _find_leaves(trie: Trie, workspace: Workspace) -> Leaves:
    leaves = Leaves(*np.zeros((2, len(trie.starts)), np.uint8))

    def mark(batches: Iterator[Nodes]) -> None:
        for first, mass, start, stop, fanout, _ in batches:
            _mark_leaves(first, mass, start, stop, fanout, trie.depth, *leaves)

    trie.each_subtree(mark, workspace)
    return leaves


def _steps_to_certainty(trie: Trie, workspace: Workspace) -> Bytes:
    """For each position, the steps down its path before the first node of low entropy."""
    steps = np.full(len(trie.starts), trie.depth, np.uint8)

    def mark(batches: Iterator[Nodes]) -> None:
        latest = np.zeros(2, np.int32)
        for first, mass, start, _, _, entropy in batches:
            _mark_certain(trie.starts, first, mass, start, entropy, latest, steps)

    trie.each_subtree(mark, workspace)
    return steps


@kernel
def _mark_leaves(
    first: Ints,
    mass: Ints,
    start: Bytes,
    stop: Bytes,
    fanout: Ints,
    depth: int,
    edge_start: BytesOut,
    is_cap: BytesOut,
) -> None:
    for node in range(len(first)):
        if stop[node] == depth:
            for rank in range(first[node], first[node] + mass[node]):
                edge_start[rank] = start[node]
                is_cap[rank] = fanout[node] == 1


@kernel
def _mark_certain(
    starts: Ints,
    first: Ints,
    mass: Ints,
    start: Bytes,
    entropy: Floats,
    latest: IntsOut,
    steps: BytesOut,
) -> None:
    """`latest` holds the ranks of the last node marked. The nodes below it are passed over."""
    for node in range(len(first)):
        if entropy[node] < _BOUNDARY_ENTROPY and not latest[0] <= first[node] < latest[1]:
            latest[0] = first[node]
            latest[1] = first[node] + mass[node]
            for rank in range(latest[0], latest[1]):
                steps[starts[rank]] = start[node]
