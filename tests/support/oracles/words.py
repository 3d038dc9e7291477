"""The word model's features and the sampled softmax, straight from their definitions."""

from typing import NamedTuple

import numpy as np

from tests.support.oracles import counts, twins


class Described(NamedTuple):
    """Each is [windows, length, …], for the token after each input."""

    features: np.ndarray
    """[…, symbol, feature]"""
    summary: np.ndarray
    scores: np.ndarray
    """[…, symbol]: what the shortlist ranks by, or −1 for a token that is no candidate."""


def describe(text, counted, options, symbols, positions, orders=None):
    """`orders` is the order of each position's prior, where dropout has lowered it."""
    orders = [options.prior] * positions.size if orders is None else orders
    priors = counts.cross_fitted(text, counted, options.prior, symbols)
    rows = [
        _position(text[:at], priors[at], order, options.recent, symbols)
        for at, order in zip(positions.flat, orders, strict=True)
    ]
    return Described(
        *(np.reshape(c, (*positions.shape, *c[0].shape)) for c in zip(*rows, strict=True))
    )


def _position(history, prior, order, recent, symbols):
    context = history[max(0, len(history) - order + 1) :]
    p, _ = prior.predict(context)
    u, _ = prior.predict("")
    is_candidate = u >= np.sort(u)[-min(16, len(u))]
    summary, weight = [], 1
    for size in range(len(prior.levels) - 1, 0, -1):
        followers, amounts = prior.levels[size]
        seen = followers[history[-size:]] if size <= len(context) else {}
        found = np.array([seen.get(symbol, 0) for symbol in symbols])
        taken = np.array([0, *amounts])[np.minimum(found, 3)]
        is_candidate |= weight * (found - taken) / max(1, found.sum()) > 0.002
        backoff = taken.sum() / found.sum() if seen else 1
        weight *= backoff
        summary = [np.log1p(found.sum()) / 5, backoff, *summary]
    summary = [1, *summary]
    if not recent:
        return np.log([p, u]).T, np.array(summary), np.where(is_candidate, p, -1)
    near, far, one, two = np.zeros((4, len(symbols)))
    ones = twos = 0
    far_age = max(recent / 4, 50)
    for age, at in enumerate(range(len(history) - 1, max(0, len(history) - recent) - 1, -1)):
        word = symbols.index(history[at])
        uses = [j for j in range(max(1, at - 32), at) if history[j] == history[at]]
        is_counted = len(uses) < 3 and all(history[j - 1] != history[at - 1] for j in uses)
        near[word] += is_counted * np.exp(-age / 50) / 50
        far[word] += is_counted * np.exp(-age / far_age) / far_age
        if at and age < recent - 1 and history[at - 1] == history[-1]:
            one[word] += is_counted * np.exp(-age / far_age)
            ones += 1
            if at > 1 and history[at - 2] == history[-2]:
                two[word] += is_counted * np.exp(-age / far_age)
                twos += 1
    one /= ones + 1
    two /= twos + 1
    cached = np.log1p([near / (50 * u + 0.002), far / u, far / p, one / p, two / p])
    features = np.concatenate((np.log([p, u]), cached / [[1], [2], [4], [2], [2]])).T
    summary += [np.log1p(ones) / 2, np.log1p(twos)]
    scores = np.where(is_candidate | (one > 0), p + 0.3 * (one + two), -1)
    return features, np.array(summary), scores


def transformer(w, windows, options, described, shortlists, mask=lambda name: 1):
    """`shortlists` is [windows, length, 16]."""
    table = w["embedding"]
    listed = np.take_along_axis(described.features, shortlists[..., None], 2)
    weights = np.exp(listed[..., 0] / 2) + (listed[..., 3] / 8 if options.recent else 0)
    sums = np.einsum("btk,btkd->btd", weights, table[shortlists])
    x = 4 * table[windows] + twins.linear(w, "counts.read", sums)
    x = x + described.summary @ w["counts.summary"]
    h = twins.blocks(w, x * mask("embedding"), options, mask)
    logits = twins.linear(w, "projection", h * mask("output")) @ table.T + w.get("head.bias", 0)
    return logits + np.einsum(
        "btk,btvk->btv", twins.linear(w, "counts.gates", h), described.features
    )


def sampled(logits, targets, shared, probs, shortlists=None):
    """Logits whose softmax at the target is the sampled softmax's."""
    offsets = np.full(logits.shape, -np.inf)
    offsets[..., shared] = -np.log(probs[shared])
    np.put_along_axis(offsets, targets[..., None].astype(int), 0, -1)
    if shortlists is not None:
        np.put_along_axis(offsets, shortlists, 0, -1)
    return logits + offsets
