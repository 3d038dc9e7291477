"""Synthetic corpora, sampled from a radix trie."""
