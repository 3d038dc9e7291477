"""The counts that the attention bridge is made from: of tails, of leaves and of candidates."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from agpt_core.base.arrays import Floats, Ints, IntsOut, LongsOut, Matrix, Tokens
from agpt_core.kernels.jit import kernel
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.suffix_link import internal_nodes
from agpt_core.synthesis.walk import Entries
from agpt_core.trie.radix import Trie


@dataclass(frozen=True)
class BridgeData:
    ranks: Ints
    """The starts that have a symbol after their leaf."""
    tail: Ints
    """Each rank's tail, as a row of the matrices below."""
    features: sparse.csr_array
    """P_in of each tail, then a one-hot of each of its last symbols."""
    after_tail: sparse.csr_array
    leaf: Ints
    after_leaf: sparse.csr_array
    bridges: Tokens
    unigram: Floats
    candidates: Entries
    outgoing: Matrix
    """P_out of each candidate."""

    def bayes_inverse(self, ranks: Ints, smoothing: float, *, leave_out: bool = True) -> Matrix:
        """∝ P(x)·P_suffix(tail | x), where P_suffix(tail | x) is count(tail x) / count(x)."""
        joint = self.after_tail[self.tail[ranks]].toarray()
        if leave_out:
            joint -= self.after_leaf[self.leaf[ranks]].toarray()
        joint += smoothing * self.unigram
        return joint / joint.sum(axis=1, keepdims=True)


def gather(source: Source, candidates: int, tail_symbols: int) -> BridgeData:
    trie, mirror, size = source.trie, source.suffix_trie, source.tokenizer.size
    count, depth = len(trie.tokens), trie.depth
    ranks = np.flatnonzero(trie.starts + depth < count).astype(np.int32)
    lengths, mirrored = np.maximum(source.tail_lengths[ranks], 1), source.mirrored_ranks[ranks]
    # A tail is a run of the suffix trie's ranks that agree on its length.
    tail, runs, found = np.zeros(count, np.int32), [], 0
    for length in np.unique(lengths).tolist():
        of_length = lengths == length
        cuts = np.append(np.flatnonzero(mirror.shared < length), count)
        used, which = np.unique(
            cuts.searchsorted(mirrored[of_length], "right"), return_inverse=True
        )
        tail[ranks[of_length]], found = found + which, found + len(used)
        runs.append((cuts[used - 1], cuts[used] - cuts[used - 1], np.full(len(used), length)))
        source.workspace.progress(length / depth, "gathering the bridge's counts")
    first, mass, length = (np.concatenate(column) for column in zip(*runs, strict=True))
    before = _count(mirror, first, mass, length, size)
    features = [sparse.diags_array(1 / np.maximum(before.sum(axis=1), 1)) @ before]
    for back in range(tail_symbols):
        rows = np.flatnonzero(length > back)
        cells = rows, mirror.tokens[mirror.starts[first[rows]] + back]
        features.append(sparse.csr_array((np.ones(len(rows), np.float32), cells), (found, size)))
    opens_leaf = trie.shared < depth
    cuts = np.append(np.flatnonzero(opens_leaf), count)
    entries = internal_nodes(source, lambda mass: np.argsort(-mass, kind="stable")[:candidates])
    outgoing = _count(trie, *entries, size).toarray()
    outgoing /= outgoing.sum(axis=1, keepdims=True)
    return BridgeData(
        ranks=ranks,
        tail=tail,
        features=sparse.hstack(features, "csr", np.float32),
        after_tail=_count(mirror, first, mass, np.full(found, -1), size),
        leaf=np.cumsum(opens_leaf, dtype=np.int32) - 1,
        after_leaf=_count(trie, cuts[:-1], np.diff(cuts), np.full(len(cuts) - 1, depth), size),
        bridges=source.symbols_at(depth),
        unigram=outgoing[0],
        candidates=entries,
        outgoing=outgoing,
    )


def _count(trie: Trie, first: Ints, mass: Ints, offset: np.ndarray, size: int) -> sparse.csr_array:
    """For each run of ranks, the counts of the symbol `offset` places from its starts."""
    most = int(np.minimum(mass, size).sum())
    symbols, counts = np.empty(most, np.int32), np.empty(most, np.int32)
    ends, tally = np.zeros(len(first) + 1, np.int64), np.zeros(size, np.int32)
    first, mass, offset = (column.astype(np.int32) for column in (first, mass, offset))
    _count_runs(trie.tokens, trie.starts, first, mass, offset, tally, symbols, counts, ends)
    parts = counts[: ends[-1]].astype(np.float32), symbols[: ends[-1]], ends
    return sparse.csr_array(parts, (len(first), size))


@kernel
def _count_runs(
    tokens: Tokens,
    starts: Ints,
    first: Ints,
    mass: Ints,
    offset: Ints,
    tally: IntsOut,
    symbols: IntsOut,
    counts: IntsOut,
    ends: LongsOut,
) -> None:
    for run in range(len(first)):
        end = ends[run]
        for rank in range(first[run], first[run] + mass[run]):
            at = starts[rank] + offset[run]
            if 0 <= at < len(tokens):
                if not tally[tokens[at]]:
                    symbols[end] = tokens[at]
                    end += 1
                tally[tokens[at]] += 1
        for cell in range(ends[run], end):
            counts[cell], tally[symbols[cell]] = tally[symbols[cell]], 0
        ends[run + 1] = end
