"""Utilities that every layer shares. Nothing here imports numba."""

from pathlib import Path

VERSION = "0.3.0"
PACKAGE_DIR = Path(__file__).parents[1]
"""The folder of `agpt_core`."""
