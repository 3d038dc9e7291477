"""The keys of `[corpus]`."""

import io
import shlex
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from agpt_core.base.errors import InputError
from agpt_core.base.limits import MAX_VOCABULARY
from agpt_core.base.options import Options

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet"]
Documents = Literal["auto", "lines", "files", "separator", "none"]
_OutsideTokenizer = Annotated[str, Field(pattern=r"^hf:.|\.json$")]

Choice = dict[str, Any]
"""Values for keys of `[corpus]`."""


class SettingNeeded(InputError):
    """The files leave open how they are to be read. The hint is made from the choices.

    Args:
        message: What is unclear.
        choices: The settings that would settle it, each under what it does, as "to shuffle them".
    """

    def __init__(self, message: str, choices: dict[str, Choice]) -> None:
        advice = [f"{_assignments(choice)} {purpose}" for purpose, choice in choices.items()]
        super().__init__(message, f"Set {', or '.join(advice)}.")
        self.choices = list(choices.values())


def _assignments(choice: Choice) -> str:
    typed = {k: str(v).lower() if isinstance(v, bool) else v for k, v in choice.items()}
    return " and ".join(f"corpus.{key}={shlex.quote(value)}" for key, value in typed.items())


AS_TEXT: dict[str, Choice] = {"to train on the raw file": {"format": "text"}}


class CorpusOptions(Options):
    """Which text to use, and how to read, split and tokenize it.

    Its keyword arguments are the keys of a preset's `[corpus]`, each described below.

    Example:
        >>> CorpusOptions(source="reviews.csv", field="review", tokenizer="bpe").holdout
        0.1
    """

    source: str = Field(
        "python-docs",
        min_length=1,
        description="A text file, a table (JSONL, JSON, CSV, TSV, Parquet), a folder or a named "
        "corpus.",
    )
    format: Format | None = Field(
        None, description="The file format, in place of the extension. text reads the raw file."
    )
    field: str | None = Field(
        None,
        description="A table's text column, by name or by number from 1, or several, as in "
        "instruction,output. By default `text`, a chat column, or the only string column.",
    )
    header: bool | None = Field(
        None,
        description="Whether a CSV or TSV has a header. By default it is detected, and an "
        "unclear case is an error.",
    )
    documents: Documents = Field(
        "auto",
        description="What counts as a document, which is shuffled and never split. auto takes a "
        "table's rows, the text between <|endoftext|> separators, or a list's lines.",
    )
    include: tuple[str, ...] = Field(
        (), description="Glob patterns for the files of a folder, as in *.md,docs/*.txt."
    )
    valid: str | None = Field(None, description="A predefined validation split, used whole.")
    test: str | None = Field(
        None, description="A predefined test split, used whole as the held-out text."
    )
    encoding: str = Field("utf-8", description="The encoding of the corpus's files.")
    tokenizer: Literal["char", "byte", "bpe", "word"] | _OutsideTokenizer = Field(
        "char",
        description="The tokenizer. bpe and word are learned on the training split. It may also "
        "be hf:NAME, or the path of a tokenizer.json.",
    )
    vocab_size: int = Field(
        4096,
        ge=300,
        le=MAX_VOCABULARY,
        description="The largest vocabulary, for bpe or word. For words the default is "
        f"{MAX_VOCABULARY:,}.",
    )
    vocab: str | None = Field(None, description="Another corpus to take the vocabulary from.")
    holdout: float = Field(
        0.1, ge=0, le=0.9, description="The fraction that is held out as the test set."
    )
    validation: bool = Field(
        False,
        description="Set aside the last 5% of the training split as the validation slice. Early "
        "stopping and the validation protocol turn it on.",
    )
    max_documents: int | None = Field(None, ge=1, description="Keep this many shuffled documents.")
    sha256: str | None = Field(
        None,
        pattern="^[0-9a-f]{64}$",
        description="The expected checksum of the text. A mismatch is an error.",
    )

    @model_validator(mode="before")
    @classmethod
    def _keep_every_word(cls, values: Any) -> Any:
        """Each word that is made `<unk>` lowers the perplexity, so none is unless asked."""
        if isinstance(values, dict) and values.get("tokenizer") == "word":
            return {"vocab_size": MAX_VOCABULARY} | values
        return values

    @field_validator("field", mode="before")
    @classmethod
    def _join_columns(cls, columns: Any) -> Any:
        if isinstance(columns, list):
            return ",".join(map(str, columns))
        return str(columns) if type(columns) is int else columns

    @field_validator("include", mode="before")
    @classmethod
    def _split_patterns(cls, patterns: Any) -> Any:
        if isinstance(patterns, str):
            return [pattern.strip() for pattern in patterns.split(",") if pattern.strip()]
        return patterns

    @field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, name: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), name)
        except LookupError:
            raise ValueError("no such text encoding; try utf-8, latin-1 or cp1252") from None
        return name

    @property
    def has_outside_tokenizer(self) -> bool:
        return self.tokenizer not in ("char", "byte", "bpe", "word")

    def unused(self) -> set[str]:
        unused = set() if self.tokenizer in ("bpe", "word") else {"vocab_size"}
        return unused if self.include else unused | {"include"}

    def sources(self) -> list[str]:
        return [source for source in (self.source, self.valid, self.test) if source]

    def with_choice(self, choice: Choice) -> "CorpusOptions":
        return CorpusOptions(**self.model_dump() | choice)

    def for_other(self, source: str) -> "CorpusOptions":
        """The options for a second corpus, less those that describe only this one's files."""
        own = {"format", "documents", "include", "valid", "test", "sha256"}
        return CorpusOptions(**self.model_dump(exclude=own) | {"source": source})
