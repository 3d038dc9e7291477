"""The keys of `[eval]`, and the tokens that they pick."""

from typing import Literal

from pydantic import Field

from agpt_core.base.errors import InputError
from agpt_core.base.options import Options
from agpt_core.text.corpus import Corpus

PUBLISHED_POSITIONS = 4096


class EvalOptions(Options):
    protocol: Literal["heldout", "validation", "published"] = Field(
        "heldout",
        description="heldout scores the held-out part, and validation the slice for tuning. "
        "published trains on the whole corpus and scores 4,096 of its tokens.",
    )
    max_positions: int | None = Field(None, ge=1, description="Score at most this many tokens.")
    corpus: str | None = Field(None, description="Score on this corpus instead.")
    analyse: bool = Field(
        False, description="Add the model's own analysis, such as graph attention's divergence."
    )


def scored_range(corpus: Corpus, options: EvalOptions, seq_len: int) -> range:
    if options.protocol == "published":
        scored = corpus.train[seq_len:][:PUBLISHED_POSITIONS]
    else:
        scored = corpus.heldout if options.protocol == "heldout" else corpus.validation
    if not scored:
        raise InputError(
            f"{corpus.split.name} leaves the {options.protocol} protocol nothing to score.",
            "Use a longer text, a larger corpus.holdout or a shorter model.seq_len.",
        )
    return scored[: options.max_positions]
