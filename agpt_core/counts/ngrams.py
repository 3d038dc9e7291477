"""The distinct n-grams of a text, read off its trie one order at a time.

The tree holds every gram, level by level and sorted, with the empty gram at 0. A gram's children
are the grams that add one token to it, so a context's followers lie side by side.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from agpt_core.base.arrays import TOKEN, Bytes, Ints, IntsOut, Longs, Tokens
from agpt_core.base.errors import InputError
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.kernels.jit import kernel, routine
from agpt_core.nn.parameters import checked_tensor
from agpt_core.trie.radix import build_trie
from agpt_core.trie.sort_builder import sort_subtree  # noqa: F401 (compiles with this module)

AT_ONCE = 32

_INT = ir.IntType(32)
_TOKENS = ir.VectorType(ir.IntType(16), AT_ONCE)
_FIRST_LANE = ir.VectorType(_INT, AT_ONCE)([0] * AT_ONCE)
_ZERO_IS_ALLOWED = ir.IntType(1)(0)


@intrinsic
def first_match(_: Any, tokens: Any, start: Any, wanted: Any) -> Any:
    """How far `wanted` lies from `start`, among `AT_ONCE` tokens that must exist, or `AT_ONCE`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        data = context.make_array(tokens)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), _TOKENS.as_pointer())
        one = builder.insert_element(_TOKENS(ir.Undefined), args[2], _INT(0))
        repeated = builder.shuffle_vector(one, one, _FIRST_LANE)
        equal = builder.icmp_unsigned("==", builder.load(address, align=2), repeated)
        offset = builder.cttz(builder.bitcast(equal, ir.IntType(AT_ONCE)), _ZERO_IS_ALLOWED)
        return builder.zext(offset, ir.IntType(64))

    return types.intp(tokens, types.intp, types.uint16), generate


@dataclass(frozen=True)
class Level:
    """The distinct grams of one size, sorted. A gram is named by its index in its level."""

    size: int
    contexts: int
    """How many grams are one token shorter."""
    parents: Ints
    """Each gram without its last token."""
    suffixes: Ints
    """Each gram without its first token."""
    symbols: Tokens
    """Each gram's last token."""
    occurrences: Ints
    places: Ints
    """The gram that starts at each position of the text."""


def list_levels(tokens: Tokens, order: int, workspace: Workspace) -> Iterator[Level]:
    """The grams of each size from 1 to `order`."""
    trie = build_trie(tokens, max(1, order - 1), Workspace(workspace.threads))
    shorter = np.zeros(len(tokens) + 1, np.int32)
    contexts = 1
    for size in range(1, order + 1):
        places = np.zeros(max(0, len(tokens) - size + 1), np.int32)
        firsts = np.empty(len(places), np.int32)
        occurrences = np.empty(len(places), np.int32)
        found = _number_grams(trie.starts, trie.shared, size, places, firsts, occurrences)
        firsts = firsts[:found]
        yield Level(
            size,
            contexts,
            parents=shorter[firsts],
            suffixes=shorter[firsts + 1],
            symbols=tokens[firsts + size - 1],
            occurrences=occurrences[:found].copy(),
            places=places,
        )
        shorter = places
        contexts = found
        workspace.progress(size / order)


@kernel
def _number_grams(
    starts: Ints, shared: Bytes, size: int, places: IntsOut, firsts: IntsOut, occurrences: IntsOut
) -> int:
    """Number the gram at each place, and give each gram a place and a count. Returns how many."""
    found = 0
    for rank in range(len(starts)):
        start = starts[rank]
        if start < len(places):
            if shared[rank] < size:
                firsts[found] = start
                occurrences[found] = 0
                found += 1
            places[start] = found - 1
            occurrences[found - 1] += 1
    return found


@dataclass(frozen=True)
class Tree:
    children: Longs
    """The children of gram g are the grams from `children[g]` to `children[g + 1]`."""
    symbols: Tokens
    """Each gram's last token."""

    def tensors(self) -> Arrays:
        return {"children": self.children, "symbols": self.symbols}

    @classmethod
    def load(cls, tensors: Arrays, vocab_size: int) -> "Tree":
        children = checked_tensor(tensors, "children", (-1,), np.int64)
        symbols = checked_tensor(tensors, "symbols", (-1,), TOKEN)
        in_order = len(children) > 1 and children[0] == 1 and (children[1:] >= children[:-1]).all()
        if not in_order or children[-1] != len(symbols) or symbols.max() >= vocab_size:
            raise InputError("Its tree of n-grams points outside itself.")
        return cls(children, symbols)


class TreeBuilder:
    def __init__(self) -> None:
        self._fanouts = [np.ones(1, np.int32)]  # the first child comes after the empty gram
        self._symbols = [np.zeros(1, TOKEN)]

    def add(self, level: Level) -> None:
        fanouts = np.bincount(level.parents, minlength=level.contexts)
        self._fanouts.append(fanouts.astype(np.int32))
        self._symbols.append(level.symbols)

    def tree(self) -> Tree:
        children = np.cumsum(np.concatenate(self._fanouts), dtype=np.int64)
        return Tree(children, np.concatenate(self._symbols))


@routine
def child(children: Longs, symbols: Tokens, gram: int, symbol: int) -> int:
    """The gram that adds `symbol` to `gram`, or -1."""
    if not 0 <= gram < len(children) - 1:
        return -1
    low = children[gram]
    left = children[gram + 1] - low
    while left > AT_ONCE:
        half = left >> 1
        low += half if symbols[np.uintp(low + half)] <= symbol else 0
        left -= half
    offset = 0
    if low + AT_ONCE <= len(symbols):
        offset = first_match(symbols, low, symbol)
    else:
        while offset < left and symbols[low + offset] != symbol:
            offset += 1
    return low + offset if offset < left else -1
