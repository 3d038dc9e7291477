"""A laboratory for small language models, as a typed library."""

__version__ = "0.1.0"
