"""The radix trie and its walks, written straight from their definitions."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass


@dataclass
class Node:
    path: str
    start: int
    mass: int
    following: Counter
    children: dict

    @property
    def entropy(self):
        total = sum(self.following.values())
        return -sum(n / total * math.log(n / total) for n in self.following.values())

    def below(self):
        for child in self.children.values():
            yield child
            yield from child.below()


def naive_trie(text, depth):
    follows, masses = defaultdict(Counter), Counter()
    for start in range(len(text)):
        piece = text[start : start + depth + 1]
        for length in range(len(piece)):
            follows[piece[:length]][piece[length]] += 1
            masses[piece[: length + 1]] += 1

    def grow(path):
        start, mass = len(path) - 1, masses[path]
        while len(path) < depth and len(follows[path]) == 1:
            path += next(iter(follows[path]))
        return Node(path, start, mass, follows[path], branch(path)) if follows[path] else None

    def branch(path):
        grown = {symbol: grow(path + symbol) for symbol in follows[path] if len(path) < depth}
        return {symbol: node for symbol, node in grown.items() if node}

    return Node("", 0, len(text), follows[""], branch(""))


def leaf_of(root, path):
    node = root
    while node and len(node.path) < len(path):
        node = node.children.get(path[len(node.path)])
    return node


def tail_length(suffix_root, path):
    backwards = path[::-1]
    for steps in range(len(path)):
        node = leaf_of(suffix_root, backwards[: steps + 1])
        if node and node.entropy < 0.1:
            return steps
    return len(path)


def literal_walk(text, depth, method, skip, count, rng):
    """Descends one child at a time, by mass."""
    root, suffix_root = naive_trie(text, depth), naive_trie(text[::-1], depth)

    def pick(counts):
        return rng.choices(list(counts), list(counts.values()))[0]

    def enter(node, symbol):
        """None for a start that runs into the end of the text."""
        child = node.children.get(symbol)
        return (
            child if child and rng.random() * child.mass < sum(child.following.values()) else None
        )

    out, entry = "", None
    while len(out) < count:
        node = enter(root, entry or pick(root.following))
        while node and len(node.path) < depth:
            node = enter(node, pick(node.following))
        if not node:
            entry = None
        elif method == "wrap" or len(node.following) > 1 or node.start == 0:
            out, entry = out + node.path, pick(node.following)
        else:
            steps = tail_length(suffix_root, node.path) if method == "wormhole-v2" else 0
            entry = node.path[depth - steps if 0 < steps < depth else node.start]
            out += node.path[: node.start] if skip else node.path
    return out[:count]
