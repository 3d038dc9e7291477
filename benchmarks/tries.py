"""The trie, beside a suffix array with its LCP array, which holds the same information."""

from collections.abc import Iterator

import numpy as np
from pydivsufsort import divsufsort, kasai

from agpt_core.base.workspace import Workspace
from agpt_core.trie.profile import profile_trie
from agpt_core.trie.radix import build_trie
from benchmarks.timing import Row, race, shown, whole


def measure() -> Iterator[Row]:
    for name in ("shakespeare", "gutenberg-5m"):
        tokens = whole(name).tokens
        text = tokens.astype(np.uint8)
        times = race(
            {
                "peer": lambda text=text: kasai(text, divsufsort(text)),
                "1 thread": lambda tokens=tokens: profile_trie(build_trie(tokens, 32)),
                "2 threads": lambda tokens=tokens: profile_trie(
                    build_trie(tokens, 32, Workspace(2)), Workspace(2)
                ),
            }
        )
        peer = times.pop("peer")
        for threads, ours in times.items():
            yield (
                f"Trie and profile, {name}, {threads}",
                shown(ours),
                f"libdivsufsort + Kasai, {shown(peer)}",
                f"{ours / peer:.2f}× its time",
            )
