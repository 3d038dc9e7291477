"""The keys of `[corpus]`."""

import io
from typing import Literal

from pydantic import Field, field_validator

from agpt_core.base.limits import MAX_VOCABULARY
from agpt_core.base.options import Options


class CorpusOptions(Options):
    source: str = Field(
        "python-docs",
        min_length=1,
        description="A text file (or .gz), a folder, or a corpus's name.",
    )
    encoding: str = Field("utf-8", description="The encoding of the corpus's files.")
    tokenizer: Literal["char", "bpe"] = Field(
        "char", description="Characters, or byte-pair pieces learned on the training part."
    )
    vocab_size: int = Field(4096, ge=300, le=MAX_VOCABULARY, description="The most BPE tokens.")
    vocab: str | None = Field(None, description="Another corpus to take the vocabulary from.")
    holdout: float = Field(
        0.1, ge=0, le=0.9, description="The share at the end that nothing is built from."
    )
    validation: bool = Field(
        False,
        description="Also set aside the last 5% of the training part. Early stopping and the "
        "validation protocol turn it on.",
    )
    max_documents: int | None = Field(None, ge=1, description="Keep this many shuffled documents.")
    sha256: str | None = Field(
        None, pattern="^[0-9a-f]{64}$", description="Refuse a text that has another checksum."
    )

    @field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise ValueError("no such text encoding; try utf-8, latin-1 or cp1252") from None
        return name

    def unused(self) -> set[str]:
        return set() if self.tokenizer == "bpe" else {"vocab_size"}
