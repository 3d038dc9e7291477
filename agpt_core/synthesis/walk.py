"""Walking the trie.

To descend by mass is to draw one start uniformly from the entry node's ranks and copy the text
from there. So a walk costs a draw, a copy and a look-up of where to re-enter.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agpt_core.base.arrays import TOKEN, Bytes, Ints, Layout, LongsOut, Tokens, TokensOut
from agpt_core.base.errors import RunError
from agpt_core.base.workspace import Workspace
from agpt_core.kernels.jit import kernel, routine
from agpt_core.trie.radix import Trie

# A walker's state. Its entry node is the ranks from FIRST, MASS of them, with SKIP symbols behind.
RANDOM, WRITTEN, FIRST, MASS, SKIP, WALKS, ROUTED, WALKED, DEPTH, BLOCK, MARKER = range(11)
_CHUNK = 1 << 20

# Tables take any stride, so one value for all ranks takes no memory.
_ByteTable = Annotated[NDArray[np.uint8], Layout("uint8", order="A")]
_SymbolTable = Annotated[NDArray[np.uint16], Layout("uint16", order="A")]
_EntryTable = Annotated[NDArray[np.int32], Layout("int32", order="A")]


class Entries(NamedTuple):
    """Nodes to re-enter at: their ranks, and how much of their path is not emitted again."""

    first: Ints
    mass: Ints
    skip: Bytes


@dataclass(frozen=True)
class Sample:
    tokens: Tokens
    density: float
    """Tokens per transition, markers aside."""
    routed_share: float
    origins: LongsOut
    """If traced: 256 × rank + place in the path for each token, and -1 for a marker."""


class Router(ABC):
    """Samples a synthetic corpus by walking a trie, and decides where each walk re-enters.

    `Routes` covers whatever tables can express. For more, write `advance` as a kernel from this
    module's `draw_rank`, `emit` and `enter`, as the attention bridge does.

    Args:
        trie: The trie to walk.

    Example:
        >>> from agpt_core.trie.radix import build_trie
        >>> class Zeros(Router):
        ...     def advance(self, state, out, origins, until):
        ...         out[state[WRITTEN] : until] = 0
        ...         state[[WRITTEN, WALKED, WALKS]] = until
        >>> Zeros(build_trie(np.uint16([0, 1, 2]), 2)).sample(3, seed=0).tokens.tolist()
        [0, 0, 0]
    """

    def __init__(self, trie: Trie) -> None:
        self.trie = trie

    @abstractmethod
    def advance(self, state: LongsOut, out: TokensOut, origins: LongsOut, until: int) -> None:
        """Walk on until at least `until` tokens of `out` are written."""

    def sample(
        self,
        count: int,
        seed: int,
        workspace: Workspace | None = None,
        *,
        aligned_to: int | None = None,
        marker: int | None = None,
        trace: bool = False,
        watch: Callable[[Tokens], None] | None = None,
    ) -> Sample:
        """Walk until there are `count` tokens.

        Args:
            count: The length of the sample.
            seed: The same seed gives the same sample.
            workspace: Takes the progress.
            aligned_to: Restart from the root at every multiple of this many tokens.
            marker: A token to emit at each transition.
            trace: Record where each token came from, in `origins`.
            watch: Gets the tokens so far, each time there are about a million more.
        """
        state = np.zeros(MARKER + 1, np.int64)
        random = np.random.SeedSequence([seed, 2]).generate_state(1, np.uint64)
        state[RANDOM] = random.view(np.int64)[0]
        state[DEPTH] = self.trie.depth
        state[BLOCK] = aligned_to or 0
        state[MARKER] = -1 if marker is None else marker
        out = np.empty(count, TOKEN)
        origins = np.full(count if trace else 0, -1, np.int64)
        while state[WRITTEN] < count:
            self.advance(state, out, origins, min(count, int(state[WRITTEN]) + _CHUNK))
            if watch:
                watch(out[: state[WRITTEN]])
            if workspace:
                workspace.progress(int(state[WRITTEN]) / count)
        walks = int(state[WALKS])
        return Sample(out, int(state[WALKED]) / walks, int(state[ROUTED]) / walks, origins)


class Routes(Router):
    """A router given by tables, each with one value for all ranks or one for each.

    Args:
        trie: The trie to walk.
        stop: How much of its path a walk emits, from 1 to depth + 1.
        target: The index in `entries` to re-enter at. Without `entries` it is a symbol: the walk
            re-enters at the root's child for it, and emits it once.
        routed: Whether the method itself routed the walk, for the diagnostics.
        entries: The nodes to re-enter at.

    Example:
        >>> from agpt_core.trie.radix import build_trie
        >>> trie = build_trie(np.uint16([0, 1, 2] * 9), depth=2)
        >>> Routes(trie, stop=2, target=0).sample(8, seed=0).tokens[2:].tolist()
        [0, 1, 0, 1, 0, 1]
    """

    def __init__(
        self,
        trie: Trie,
        *,
        stop: ArrayLike,
        target: ArrayLike,
        routed: ArrayLike = True,
        entries: Entries | None = None,
    ) -> None:
        super().__init__(trie)
        count = len(trie.tokens)
        self.entries = _checked_entries(trie, entries)
        last_entry = len(self.entries.first) - 1
        target_type = TOKEN if entries is None else np.int32
        self.stop = _table("stop", stop, count, 1, trie.depth + 1, np.uint8)
        self.target = _table("target", target, count, 0, last_entry, target_type)
        self.routed = _table("routed", routed, count, 0, 1, np.uint8)

    def advance(self, state: LongsOut, out: TokensOut, origins: LongsOut, until: int) -> None:
        follow = _follow_symbols if self.target.dtype == TOKEN else _follow_entries
        tables = self.stop, self.target, self.routed, *self.entries
        follow(self.trie.tokens, self.trie.starts, *tables, state, out, origins, until)


def _checked_entries(trie: Trie, given: Entries | None) -> Entries:
    """The given entries, or else the root's children."""
    first, mass, skip = given or (trie.roots[:-1], np.diff(trie.roots), 0)
    count = len(trie.tokens)
    size = len(first)
    entries = Entries(
        _table("entries.first", first, size, 0, count, np.int32),
        _table("entries.mass", mass, size, 0, count, np.int32),
        _table("entries.skip", skip, size, 0, trie.depth, np.uint8),
    )
    if (entries.mass > count - entries.first).any():
        raise RunError("The router's entries reach past the trie's last rank.")
    return entries


def _table(name: str, given: ArrayLike, size: int, low: int, high: int, dtype: Any) -> Any:
    """Kernels check no bounds, and a plugin may have made these."""
    values = np.asarray(given)
    if values.shape not in ((), (size,)) or not low <= values.min() <= values.max() <= high:
        raise RunError(f"The router's {name} must be 1 or {size:,} values from {low} to {high}.")
    return np.broadcast_to(values.astype(dtype, copy=False), size)


@routine
def random_bits(state: LongsOut) -> np.uint64:
    """32 bits of SplitMix64."""
    bits = np.uint64(state[RANDOM]) + np.uint64(0x9E3779B97F4A7C15)
    state[RANDOM] = bits
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (bits ^ (bits >> np.uint64(31))) >> np.uint64(32)


@routine
def enter(state: LongsOut, first: int, mass: int, skip: int) -> None:
    """Set the node that the next walk starts from."""
    state[FIRST] = first
    state[MASS] = mass
    state[SKIP] = skip


@routine
def draw_rank(state: LongsOut, starts: Ints) -> int:
    """A start of the entry node. With no node, or too near the text's end, one from the root."""
    while True:
        if not state[MASS]:
            enter(state, 0, len(starts), 0)
        rank = state[FIRST] + np.int64(random_bits(state) * np.uint64(state[MASS]) >> np.uint64(32))
        if starts[rank] + state[DEPTH] < len(starts):
            return rank
        state[MASS] = 0


@routine
def emit(
    state: LongsOut,
    tokens: Tokens,
    start: int,
    rank: int,
    stop: int,
    out: TokensOut,
    origins: LongsOut,
) -> bool:
    """Copy a walk and its marker. False if the next walk must restart from the root."""
    at = state[WRITTEN]
    skip = state[SKIP]
    end = len(out)
    state[MASS] = 0
    if stop <= skip:
        return False
    if state[BLOCK]:
        end = min(end, at - at % state[BLOCK] + state[BLOCK])
    count = min(stop - skip, end - at)
    for i in range(count):
        out[np.uintp(at + i)] = tokens[np.uintp(start + skip + i)]
    if len(origins):
        for i in range(count):
            origins[at + i] = 256 * rank + skip + i
    at += count
    if state[MARKER] >= 0 and at < end:
        out[at] = state[MARKER]
        at += 1
    state[WRITTEN] = at
    state[WALKS] += 1
    state[WALKED] += stop - skip
    return at < end


@routine
def _follow(
    tokens: Tokens,
    starts: Ints,
    stop: _ByteTable,
    target: _SymbolTable | _EntryTable,
    routed: _ByteTable,
    entries: Entries,
    state: LongsOut,
    out: TokensOut,
    origins: LongsOut,
    until: int,
) -> None:
    first, mass, skip = entries
    while state[WRITTEN] < until:
        rank = draw_rank(state, starts)
        entry = target[rank]
        state[ROUTED] += routed[rank] if stop[rank] > state[SKIP] else 0
        if emit(state, tokens, starts[rank], rank, stop[rank], out, origins):
            enter(state, first[entry], mass[entry], skip[entry])


# A kernel has one signature, so each width of `target` has its own.
@kernel
def _follow_symbols(
    tokens: Tokens,
    starts: Ints,
    stop: _ByteTable,
    target: _SymbolTable,
    routed: _ByteTable,
    first: _EntryTable,
    mass: _EntryTable,
    skip: _ByteTable,
    state: LongsOut,
    out: TokensOut,
    origins: LongsOut,
    until: int,
) -> None:
    entries = Entries(first, mass, skip)
    _follow(tokens, starts, stop, target, routed, entries, state, out, origins, until)


@kernel
def _follow_entries(
    tokens: Tokens,
    starts: Ints,
    stop: _ByteTable,
    target: _EntryTable,
    routed: _ByteTable,
    first: _EntryTable,
    mass: _EntryTable,
    skip: _ByteTable,
    state: LongsOut,
    out: TokensOut,
    origins: LongsOut,
    until: int,
) -> None:
    entries = Entries(first, mass, skip)
    _follow(tokens, starts, stop, target, routed, entries, state, out, origins, until)
