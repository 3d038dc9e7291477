"""Speed and memory, each beside its peer or its limit. Run `python -m benchmarks --help`."""
