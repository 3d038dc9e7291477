"""The prior and the recent followers, straight from their definitions, on strings."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from agpt_core.counts.contexts import ContextKind


def discounts(counts):
    n = Counter(counts)
    if not (n[1] and n[2] and n[3]):
        return [0.5, 1, 1.5]
    found = [c - (c + 1) * n[1] / (n[1] + 2 * n[2]) * n[c + 1] / n[c] for c in (1, 2, 3)]
    return found if all(0 < d <= c for c, d in enumerate(found, 1)) else [0.5, 1, 1.5]


class KneserNey:
    """Fitted on some pieces of text, with no gram across two of them."""

    def __init__(self, pieces, order, symbols):
        self.symbols = symbols
        self.levels = []

        def ngrams(size):
            return [p[at : at + size] for p in pieces for at in range(len(p) - size + 1)]

        for size in range(1, order + 1):
            counts = Counter(
                ngrams(size) if size == order else [g[1:] for g in {*ngrams(size + 1)}]
            )
            followers = defaultdict(dict)
            for ngram, count in counts.items():
                followers[ngram[:-1]][ngram[-1]] = count
            self.levels.append((followers, discounts(counts.values())))

    def predict(self, history):
        """The distribution of the next symbol, and each order's total count."""
        p = np.full(len(self.symbols), 1 / len(self.symbols))
        totals = []
        for size, (followers, amounts) in enumerate(self.levels):
            seen = followers[history[len(history) - size :]] if size <= len(history) else {}
            counts = np.array([seen.get(symbol, 0) for symbol in self.symbols])
            taken = np.array([0, *amounts])[np.minimum(counts, 3)]
            if seen:
                p = (counts - taken + taken.sum() * p) / counts.sum()
            totals.append(counts.sum())
        return p, totals


def cross_fitted(text, counted, order, symbols, earlier=()):
    """What predicts each position of `text`, whose first `counted` symbols are the training part.

    `earlier` are texts that were counted before it.
    """
    folds = [at * 10 // counted for at in range(counted)]

    def without(fold):
        before = "".join(s for s, own in zip(text, folds, strict=False) if own < fold)
        after = "".join(s for s, own in zip(text, folds, strict=False) if own > fold)
        return KneserNey([before, after, *earlier], order, symbols)

    models = [without(fold) for fold in range(11)]
    return [models[fold] for fold in folds] + [models[10]] * (len(text) + 1 - counted)


def context_of(history, kind, size):
    """What two places must share, or None."""
    if kind == ContextKind.TOKENS:
        return history[-size:] if len(history) >= size else None
    last = history[-1]
    line = history[-100:].rpartition("\n")[2]
    if kind == ContextKind.COLUMN:
        return (len(line) + 1) // size, last.isupper() if last.isalpha() else last
    if kind == ContextKind.WORDS:
        words = re.split("[^a-z]+", history[-64:].lower())[::-1] + [""] * 8
        return None if last.isalpha() else last, [words[n] for n in range(8) if size >> n & 1]
    openings = re.findall("(?<=\n\n)[^\n]*", history[-1024:])
    if not history.endswith("\n\n" + line) or len(openings) <= size:
        return None
    return line, openings[-1 - size]


def latest_places(text, context, reach):
    """For each position from 1 on, the latest earlier ones with its context, the newest first."""
    earlier = defaultdict(list)
    found = [[]]
    for at in range(1, len(text) + 1):
        shared = context_of(text[:at], context.kind, context.size)
        places = [] if shared is None else earlier[repr(shared)]
        found.append(
            [place for place in places[::-1] if at - place <= reach][: context.max_matches]
        )
        places.append(at)
    return found


class Dense(NamedTuple):
    """Each has a row for each position."""

    prior: np.ndarray
    summary: np.ndarray
    shares: np.ndarray
    """[position, symbol, context]"""
    strengths: np.ndarray
    """[position, symbol, context, strength]"""

    def at(self, positions):
        return Dense(*(table[positions] for table in self))


def without_copies(text, places, size):
    """Less those whose passage, up to the follower, also ends between the oldest and them."""

    def is_copy(place):
        passage = text[max(0, place + 1 - size) : place + 1]
        return len(passage) == size and passage in text[max(0, places[-1] + 1 - size) : place]

    return [place for place in places if not is_copy(place)]


def features(text, counted, options, symbols, earlier=(), begins=0):
    """For every position of `text`, and the one after it, with a history from `begins` on."""
    rows = len(text) + 1
    prior = np.ones((rows, len(symbols)))
    summary = [[] for _ in range(rows)]
    if options.prior:
        for at, model in enumerate(cross_fitted(text, counted, options.prior, symbols, earlier)):
            prior[at], totals = model.predict(text[begins:at])
            summary[at] += [np.log1p(total) / 5 for total in totals]
    cache_spec = options.cache_spec
    contexts = cache_spec.contexts if options.recent else ()
    shares = np.zeros((rows, len(symbols), len(contexts)))
    strengths = np.zeros((*shares.shape, cache_spec.strengths))
    for k, context in enumerate(contexts):
        for at, places in enumerate(latest_places(text, context, options.recent)):
            read = places = [place for place in places if place > begins]
            if cache_spec.copies:
                places = without_copies(text, read, cache_spec.copies.size)
            followers = [symbols.index(text[place]) for place in places]
            counts = np.bincount(followers, minlength=len(symbols))
            share = counts / (len(places) + 1)
            shares[at, :, k] = share
            summary[at].append(np.log1p(len(places)))
            if not cache_spec.weighted:
                strengths[at, :, k, 0] = np.log1p(counts)
                continue
            weights = [1000 / (1000 + at - place) for place in places]
            strengths[at, :, k, 0] = np.log1p(share / prior[at]) / 2
            strengths[at, :, k, 1] = np.log1p(np.bincount(followers, weights, len(symbols)))
            strengths[at, :, k, 2] = 2 * share
            summary[at].append((14 - np.log(at - read[0])) / 5 if places else 0)
            summary[at].append(2 * np.sqrt(prior[at, followers]).mean() if places else 0)
    return Dense(prior, np.array(summary), shares, strengths)


def densified(counts, batch):
    """What the product gives for a batch, in the form of `features`."""
    sqrt_probs, summary, followers = counts.features(batch)
    shape = len(summary), counts.vocab_size
    shares = np.zeros((*shape, len(counts.contexts)))
    strengths = np.zeros((*shares.shape, counts.cache_spec.strengths))
    if followers:
        cells = followers.rows, followers.symbols, followers.contexts
        np.add.at(shares, cells, followers.shares)
        np.add.at(strengths, cells, followers.strengths)
    prior = np.ones(shape) if sqrt_probs is None else sqrt_probs.astype(np.float64) ** 2
    return Dense(prior, summary, shares, strengths)
