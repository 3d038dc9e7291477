"""Corpora, tokenizers and splits."""
