"""Makes a small text take the paths of a large one."""

from contextlib import contextmanager

import pytest


@contextmanager
def small_steps(size):
    """Subtrees are split, nodes listed and tables filled `size` at a time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agpt_core.trie.pieces.LARGEST_PIECE", size)
        patch.setattr("agpt_core.trie.nodes.BATCH", size)
        patch.setattr("agpt_core.synthesis.source.CHUNK", size)
        yield
