"""Graph attention's graph: tokens on a sphere, their nearest neighbours, and the edges' curvature.

It stands apart from the model because scipy is slow to import, and a cached graph needs none.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import svds
from scipy.spatial import KDTree

from agpt_core.base.arrays import Doubles, Floats, Ints, Tokens

_FREQUENT = 10  # a bigram seen this often is an edge, for curvature


def pair_counts(tokens: Tokens, size: int, distance: int = 1) -> sparse.csr_array:
    """[u, v] counts v standing `distance` after u."""
    first = tokens[:-distance]
    second = tokens[distance:]
    return sparse.coo_array((np.ones(len(first)), (first, second)), (size, size)).tocsr()


def positive_pmi(tokens: Tokens, size: int, window: int) -> sparse.csr_array:
    """Positive pointwise mutual information (Church and Hanks, 1990) within `window` tokens."""
    counts = pair_counts(tokens, size)
    for distance in range(2, window + 1):
        counts += pair_counts(tokens, size, distance)
    pairs = sparse.coo_array(counts + counts.T)
    totals = pairs.sum(axis=1)
    pairs.data = np.log(pairs.data * totals.sum() / (totals[pairs.row] * totals[pairs.col])).clip(0)
    return pairs.tocsr()


def transitions(tokens: Tokens, size: int) -> sparse.csr_array:
    """P(next | token)"""
    counts = pair_counts(tokens, size)
    return sparse.diags_array(1 / np.maximum(counts.sum(axis=1), 1)) @ counts


def substrate(tokens: Tokens, size: int, kind: str, dimensions: int, window: int) -> Doubles:
    """[size, dimensions]: the normalized rows of UΣ of a truncated SVD. Unseen tokens stay at 0."""
    rng = np.random.default_rng(0)
    if kind == "random":
        points = rng.normal(size=(size, dimensions))
    else:
        matrix = positive_pmi(tokens, size, window) if kind == "pmi" else transitions(tokens, size)
        if np.count_nonzero(abs(matrix).sum(axis=0)) <= 2 * dimensions + 20:  # too few for ARPACK
            columns = matrix[:, np.flatnonzero(abs(matrix).sum(axis=0))].toarray()
            left, values, _ = np.linalg.svd(np.pad(columns, ((0, 0), (0, 1))), full_matrices=False)
        else:
            left, values, _ = svds(matrix, dimensions, v0=rng.normal(size=size))
        points = (left * values)[:, np.argsort(-values)[:dimensions]]
    points[np.bincount(tokens, minlength=size) == 0] = 0
    norms = np.linalg.norm(points, axis=1, keepdims=True)
    return np.where(norms > 1e-12, points / np.maximum(norms, 1e-12), 0)


def nearest_neighbours(points: Doubles, count: int) -> Ints:
    """Each token's `count` nearest others, from those on the sphere where there are enough."""
    tokens = np.arange(len(points))
    placed = np.flatnonzero(points.any(axis=1))
    pool = placed if len(placed) > count else tokens
    found = pool[KDTree(points[pool]).query(points, range(1, count + 2))[1]]
    itself_last = np.argsort(found == tokens[:, None], axis=1, kind="stable")
    return np.take_along_axis(found, itself_last[:, :count], axis=1).astype(np.int32)


def curvature(tokens: Tokens, neighbours: Ints) -> Floats:
    """2·|N(u) ∩ N(v)| / (|N(u)| + |N(v)|) − 1 of each edge, and 0 where both sets are empty."""
    frequent = pair_counts(tokens, len(neighbours)) >= _FREQUENT
    linked = (frequent + frequent.T).astype(np.int32)
    degrees = linked.sum(axis=1)
    result = np.zeros(neighbours.shape, np.float32)
    for column, others in enumerate(neighbours.T):
        common = (linked * linked[others]).sum(axis=1)
        sizes = degrees + degrees[others]
        result[:, column] = np.where(sizes, 2 * common / np.maximum(sizes, 1) - 1, 0)
    return result


def uncertainty_ranks(tokens: Tokens, size: int) -> Floats:
    """For each token, the share of the text whose tokens have a higher next-token entropy.

    A token counts half of its own occurrences, so those under a fraction cover about that fraction.
    """
    terms = transitions(tokens, size)
    terms.data = -terms.data * np.log(terms.data)
    order = np.argsort(-terms.sum(axis=1), kind="stable")
    counts = np.bincount(tokens, minlength=size)[order]
    ranks = np.empty(size, np.float32)
    ranks[order] = (np.cumsum(counts) - counts / 2) / len(tokens)
    return ranks.clip(0, 1 - 1e-6)
