"""Perplexity protocols, and what a score may be trusted for."""
