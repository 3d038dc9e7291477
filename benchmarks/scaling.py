"""`agpt build` on Gutenberg 5M, and on a text ten times its size."""

from collections.abc import Iterator

from agpt_core.base.paths import home_dir
from agpt_core.experiment.cache import Cache
from agpt_core.synthesis.methods import WrapOptions
from agpt_core.synthesis.source import Source
from agpt_core.synthesis.wrap import wrap
from agpt_core.trie.radix import build_trie
from benchmarks.timing import Row, agpt_json, shown, whole


def _build(source: object, depth: int = 32) -> tuple[float, float, float]:
    """The median build's seconds, peak megabytes, and megabytes on disk."""
    results, cache = [], Cache(home_dir())
    for _ in range(3):
        cache.clear()
        run = agpt_json("build", source, "--depth", depth)
        disk = sum(entry.size for entry in cache.entries()) / 1e6
        results.append((run["seconds"]["build"], run["metrics"]["peak_rss_mb"], disk))
    return sorted(results)[1]


def measure() -> Iterator[Row]:
    # Ten copies would be all ties. A walk of a shallow trie has the novels' statistics and few.
    corpus, large = whole("gutenberg-5m"), home_dir() / "large.txt"
    walk = wrap(Source(build_trie(corpus.tokens, 8), corpus.tokenizer), WrapOptions())
    large.write_text(corpus.tokenizer.decode(walk.sample(50_000_000, 0).tokens), encoding="utf-8")
    base = _build("gutenberg-5m")
    for name, found in (
        ("5M, depth 32", base),
        ("5M, depth 48", _build("gutenberg-5m", 48)),
        ("50M, depth 32", _build(large)),
    ):
        growth = f"{found[0] / base[0]:.1f}× time, {found[1] / base[1]:.1f}× memory" * (
            found is not base
        )
        yield (
            f"`agpt build`, {name}",
            f"{shown(found[0])}, {found[1]:,.0f} MB, {found[2]:,.0f} MB on disk",
            "5M, depth 32" * bool(growth),
            growth,
        )
