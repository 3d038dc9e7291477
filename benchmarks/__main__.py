"""Print each stage beside its peer and its limit, as Markdown. Run it on an idle machine."""

import argparse
import os
import pkgutil
import tempfile

PARTS = (
    "steps",
    "switches",
    "products",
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
    "tui",
)
# Any other part is the `measure` of the module of its name.
_ELSEWHERE = {
    "switches": "steps:measure_switches",
    "products": "steps:measure_products",
    "pretrained-pairs": "pretrained:measure_pairs",
    "large": "scaling:measure_large",
    "growth": "vocabularies:measure_growth",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    about = f"some of: {', '.join(PARTS)}. A few take a selection, as in steps:nanogpt,1"
    parser.add_argument("parts", nargs="*", metavar="PART", help=about)
    parts = [part.replace(":", ",").split(",") for part in parser.parse_args().parts or PARTS]
    if unknown := {name for name, *_ in parts} - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from benchmarks import peers

    peers.unlock_mkl()
    print(f"{peers.machine()}\n")
    print("| Work | agpt | Peer or limit | Ratio |\n|---|---:|---|---:|")
    for name, *selection in parts:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            os.environ["AGPT_HOME"] = home
            function = _ELSEWHERE.get(name, f"{name}:measure")
            for row in pkgutil.resolve_name(f"benchmarks.{function}")(*selection):
                print("| " + " | ".join(row) + " |", flush=True)
    print("", *(f"- {name}: {about}" for name, about in peers.libraries().items()), sep="\n")


main()
