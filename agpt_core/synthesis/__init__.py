"""Synthetic corpora, sampled by random walks on a radix trie.

A cap is a node that exactly one symbol follows. Its edge is a tunnel, whose first symbol is its
head. The bridge is the symbol after a path, and a marker is a reserved token between two walks.
"""
