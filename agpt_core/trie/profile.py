"""How a trie's size and branching change with depth."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from agpt_core.base.arrays import Bytes, Doubles, DoublesOut, Floats, Ints
from agpt_core.base.tables import Table
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.kernels.jit import kernel
from agpt_core.trie.nodes import Nodes
from agpt_core.trie.radix import Trie

_BRANCHING_FLOOR = 0.01
_COLUMNS = 5
_NODES, _EDGES, _ENTROPY, _BRANCHING, _CAPS = range(_COLUMNS)


@dataclass(frozen=True)
class Profile:
    """Entry d − 1 of each array is for depth d."""

    nodes: Doubles
    """The number of nodes whose edge ends at this depth."""
    edge_chars: Doubles
    entropy: Doubles
    """The entropy of the symbol after this depth, in nats, averaged over starts."""
    branching: Doubles
    """The share of starts that are on an edge which is not a cap's."""
    caps: int

    @property
    def radix_count(self) -> int:
        return int(self.nodes.sum()) + 1

    @property
    def total_edge_chars(self) -> int:
        return int(self.edge_chars.sum())

    @property
    def d_star(self) -> int | None:
        """The depth at which the trie stops branching, or None if that is beyond it."""
        below = np.flatnonzero(self.branching < _BRANCHING_FLOOR)
        return int(below[0]) + 1 if len(below) else None

    def table(self) -> Table:
        columns = zip(self.nodes, self.edge_chars, self.entropy, self.branching, strict=True)
        where = f"= {self.d_star}" if self.d_star else f"is beyond {len(self.nodes)}"
        return Table(
            title="Depth profile",
            columns=["depth", "nodes", "edge chars", "entropy", "branching %"],
            rows=[
                [depth, int(nodes), int(chars), float(entropy), float(100 * share)]
                for depth, (nodes, chars, entropy, share) in enumerate(columns, 1)
            ],
            note=f"D* {where}: the first depth at which under 1% of starts still branch.",
        )


def profile_trie(trie: Trie, workspace: Workspace | None = None) -> Profile:
    workspace = workspace or Workspace()

    def subtree_sums(batches: Iterator[Nodes]) -> Doubles:
        sums = np.zeros((trie.depth + 1) * _COLUMNS)
        for nodes in batches:
            _accumulate(nodes.mass, nodes.start, nodes.stop, nodes.fanout, nodes.entropy, sums)
        return sums

    def build() -> Arrays:
        return {"sums": np.sum(trie.each_subtree(subtree_sums, workspace), axis=0)}

    sums = workspace.cached("profile", trie.key, build)["sums"].reshape(-1, _COLUMNS).T
    return Profile(
        nodes=sums[_NODES, 1:],
        edge_chars=np.cumsum(sums[_EDGES])[:-1],
        entropy=sums[_ENTROPY, 1:] / len(trie.tokens),
        branching=np.cumsum(sums[_BRANCHING])[:-1] / len(trie.tokens),
        caps=int(sums[_CAPS].sum()),
    )


@kernel
def _accumulate(
    mass: Ints, start: Bytes, stop: Bytes, fanout: Ints, entropy: Floats, sums: DoublesOut
) -> None:
    """Edges and branching are kept as differences from the depth before."""
    for node in range(len(mass)):
        enters = start[node] * _COLUMNS
        leaves = stop[node] * _COLUMNS
        branching = mass[node] if fanout[node] > 1 else 0
        sums[enters + _EDGES] += 1
        sums[enters + _BRANCHING] += branching
        sums[leaves + _EDGES] -= 1
        sums[leaves + _BRANCHING] -= branching
        sums[leaves + _NODES] += 1
        sums[leaves + _ENTROPY] += mass[node] * entropy[node]
        sums[leaves + _CAPS] += fanout[node] == 1
