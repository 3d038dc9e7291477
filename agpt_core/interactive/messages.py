"""Requests to the numerics process, and its answers. Importing them loads no numba."""

from dataclasses import dataclass, field
from typing import Literal

from agpt_core.base.arrays import Doubles
from agpt_core.experiment.settings import Settings
from agpt_core.lens.findings import Breakdown, CloseUp, Copy, Extremes, Losses, TokenizedText
from agpt_core.text.inspection import Inspection
from agpt_core.text.options import CorpusOptions


@dataclass(frozen=True)
class NumericsRequest:
    """A new request cancels the previous one of its type."""

    request_id: int = field(default=0, kw_only=True, compare=False)


@dataclass(frozen=True)
class Answer:
    request_id: int = field(default=0, kw_only=True, compare=False)


@dataclass(frozen=True)
class Progress(Answer):
    fraction: float
    note: str


@dataclass(frozen=True)
class Failure(Answer):
    message: str


@dataclass(frozen=True)
class InspectRequest(NumericsRequest):
    options: CorpusOptions


@dataclass(frozen=True)
class Inspected(Answer):
    inspection: Inspection


@dataclass(frozen=True)
class ProfileRequest(NumericsRequest):
    settings: Settings


@dataclass(frozen=True)
class TrieProfile(Answer):
    """Entry d − 1 of each array is for depth d."""

    nodes: Doubles
    entropy: Doubles
    branching: Doubles
    radix_count: int
    caps: int
    d_star: int | None


@dataclass(frozen=True)
class BrowseRequest(NumericsRequest):
    settings: Settings
    prefix: str


@dataclass(frozen=True)
class TrieNode:
    path: str
    edge: str
    """The part of the path after the prefix, or after the parent's path."""
    mass: int
    entropy: float
    is_cap: bool


@dataclass(frozen=True)
class Branches(Answer):
    node: TrieNode | None
    children: list[TrieNode]


@dataclass(frozen=True)
class PreviewRequest(NumericsRequest):
    settings: Settings
    tokens: int
    seed: int


@dataclass(frozen=True)
class Preview(Answer):
    spans: list[tuple[Literal["branching", "tunnel", "transition"], str]]
    density: float
    routed_share: float


@dataclass(frozen=True)
class GenerateRequest(NumericsRequest):
    run: str
    prompt: str
    tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True)
class Generated(Answer):
    text: str
    """All the text generated so far."""
    is_complete: bool


@dataclass(frozen=True)
class Copied(Answer):
    """Follows the complete text. Positions count from the start of the prompt."""

    copies: list[Copy] | None
    """None if the training text is unavailable."""


@dataclass(frozen=True)
class WarmUpRequest(NumericsRequest):
    """Import what the lens is likely to need. It has no answer."""


@dataclass(frozen=True)
class LensRequest(NumericsRequest):
    """Its answers come in the order below."""

    run: str
    other: str | None
    text: str | None
    """A corpus to score all of. Unset, the text that the run was scored on."""


@dataclass(frozen=True)
class LensText(Answer):
    text: TokenizedText


@dataclass(frozen=True)
class LensLosses(Answer):
    losses: Losses
    extremes: Extremes | None
    """None while only the text's opening is scored."""


@dataclass(frozen=True)
class LensAnalysis(Answer):
    breakdown: Breakdown
    notes: list[str]


@dataclass(frozen=True)
class CloseUpRequest(NumericsRequest):
    of: LensRequest
    position: int


@dataclass(frozen=True)
class CloseUpAnswer(Answer):
    close_up: CloseUp


@dataclass(frozen=True)
class TimingRequest(NumericsRequest):
    pass


@dataclass(frozen=True)
class AttentionTimes(Answer):
    lengths: list[int]
    seconds: dict[str, list[float]]
