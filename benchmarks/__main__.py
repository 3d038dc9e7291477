"""Print each stage beside its peer and its limit, as Markdown. Run it on an idle machine."""

import argparse
import os
import pkgutil
import tempfile

PARTS = (
    "steps",
    "switches",
    "counts",
    "vocabularies",
    "growth",
    "treebank",
    "gpu",
    "scoring",
    "pretrained",
    "pairs",
    "pretrained-pairs",
    "corpora",
    "tries",
    "sampling",
    "scaling",
    "large",
    "startup",
    "comparing",
    "loop",
    "lens",
    "tui",
)
# Any other part is the `measure` of the module of its name.
_ELSEWHERE = {
    "pretrained-pairs": "pretrained:measure_pairs",
    "large": "scaling:measure_large",
    "growth": "vocabularies:measure_growth",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"some of: {', '.join(PARTS)}")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from agpt_core.base.machine import cpu_name, usable_cores

    print(f"{cpu_name()}, {usable_cores()} cores\n")
    print("| Work | agpt | Peer or limit | Ratio |\n|---|---:|---|---:|")
    for part in parts:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            os.environ["AGPT_HOME"] = home
            function = _ELSEWHERE.get(part, f"{part}:measure")
            for row in pkgutil.resolve_name(f"benchmarks.{function}")():
                print("| " + " | ".join(row) + " |", flush=True)


main()
