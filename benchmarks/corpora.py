"""From a JSONL file of 50 or 500 MB to a run's first step: the first time, and the second."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sentencepiece import SentencePieceProcessor

from agpt_core.base.paths import home_dir
from agpt_core.experiment.cache import Cache
from agpt_core.text.long_text import PIECE
from agpt_core.text.options import CorpusOptions
from agpt_core.text.reading import read_corpus
from agpt_core.text.tokenizers import BpeTokenizer
from benchmarks.texts import large_table
from benchmarks.timing import AGPT, Row, agpt_json, race, shown

# A process inherits its parent's peak, so a small one stands between this one and the command.
_MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak if sys.platform == "darwin" else 1024 * peak, file=sys.stderr)
"""


class _Cost(NamedTuple):
    seconds: float
    peak_mb: float
    """Of the command or of its worker, whichever is higher."""

    def __str__(self) -> str:
        return f"{shown(self.seconds)}, {self.peak_mb:,.0f} MB"

    def against(self, other: "_Cost") -> str:
        time_ratio = self.seconds / other.seconds
        return f"{time_ratio:.1f}× time, {self.peak_mb / other.peak_mb:.1f}× memory"


def _train(path: Path, tokenizer: str, steps: int) -> _Cost:
    """The whole command, with next to nothing to score."""
    command = [*AGPT, "train", str(path), "--steps", str(steps), "--json"]
    command += ["--set", f"corpus.tokenizer={tokenizer}", "--set", "eval.max_positions=1000"]
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _MEASURING, *command], capture_output=True, check=True
    )
    seconds = time.perf_counter() - began
    command_mb = int(done.stderr.split()[-1]) / 1e6
    return _Cost(seconds, max(command_mb, json.loads(done.stdout)["metrics"]["peak_rss_mb"]))


def _costs(path: Path) -> dict[str, _Cost]:
    Cache(home_dir()).clear()
    return {
        "first run, one step": _train(path, "char", 1),
        "second run, one step": _train(path, "char", 1),
        "third run, 200 steps": _train(path, "char", 200),
        "then with BPE, one step": _train(path, "bpe", 1),
    }


def _bpe_beside_its_peer() -> Row:
    text = str(read_corpus(CorpusOptions(source="gutenberg-5m")).texts["train"])
    tokenizer = BpeTokenizer.learn(text, 4096)
    peer = SentencePieceProcessor(model_proto=tokenizer.model)
    piece = text[:PIECE]
    lines = piece.split("\n")
    contenders = {
        "ours": lambda: tokenizer.encode(piece),
        "peer": lambda: peer.encode(lines, num_threads=1),
    }
    times = race(contenders, seconds=0.2)
    return (
        "BPE of a million characters, 1 thread",
        shown(times["ours"] * 1e6 / PIECE),
        f"SentencePiece, {shown(times['peer'] * 1e6 / PIECE)}",
        f"{times['peer'] / times['ours']:.1f}× faster",
    )


def measure() -> Iterator[Row]:
    # So that the kernels are compiled.
    agpt_json("train", "python-docs", "--steps", 1, "--set", "corpus.tokenizer=bpe")
    yield _bpe_beside_its_peer()
    small = _costs(large_table(50))
    for work, cost in small.items():
        yield f"50 MB of JSONL, {work}", str(cost), "", ""
    for work, cost in _costs(large_table(500)).items():
        yield f"500 MB of JSONL, {work}", str(cost), "50 MB", cost.against(small[work])
