"""The radix trie of a corpus."""
