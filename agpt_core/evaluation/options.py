"""The keys of `[eval]`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from agpt_core.base.options import Options

Protocol = Literal["heldout", "validation", "whole", "published"]
PAIRS_ACCURACY = "pairs_accuracy"


class EvalOptions(Options):
    protocol: Protocol = Field(
        "heldout",
        description="The text to score. heldout is the test set, and validation the validation "
        "slice. whole is all of a text, and is the default for another corpus. published trains "
        "on the whole corpus and scores 4,096 of its tokens.",
    )
    repeats: Literal["score", "skip"] | None = Field(
        None,
        description="Whether to score passages that duplicate earlier text. By default they are "
        "scored in a predefined split, and skipped in a split that agpt made.",
    )
    max_positions: int | None = Field(None, ge=1, description="Score at most this many tokens.")
    corpus: str | None = Field(None, description="Score on this corpus instead.")
    pairs: str | None = Field(
        None, description="A file or folder of minimal pairs, which gives pairs_accuracy."
    )
    analyse: bool = Field(
        False, description="Add the model's own analysis, such as graph attention's divergence."
    )

    def unused(self) -> set[str]:
        return set() if self.pairs else {"pairs"}

    @model_validator(mode="after")
    def _check_repeats(self) -> Self:
        if self.repeats == "skip" and self.protocol in ("whole", "published"):
            raise ValueError(
                f"the protocol {self.protocol} scores every token, and skips no repeats"
            )
        return self
