"""Compiled numerics."""
