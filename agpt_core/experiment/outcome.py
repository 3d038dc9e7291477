"""What a run reports to its worker: updates as it goes, then how it ended."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypedDict

from agpt_core.base.tables import Table
from agpt_core.experiment.metrics import Metrics

State = Literal["queued", "running", "done", "failed", "stopped", "interrupted", "pruned"]
"""Only a search's trial is pruned: it ended early, as its loss was far above earlier trials'."""

STAGE_NAMES = ("compile", "corpus", "build", "sample", "train", "eval")
"""Stored memory curves name a stage by its place here, so a new one goes at the end."""
SHARED_STAGES = ("compile", "corpus", "build")
"""Their work is cached for all runs, so their cost depends on which run came first."""

TRAINING_CURVE = "train"
RATE_CURVE = "lr"
GRADIENT_CURVE = "gradient_norm"
"""Before clipping."""
PROBE_CURVE = "heldout"
"""The loss on a sample of the scored text."""
MEMORY_CURVE = "memory"
DEVICE_MEMORY_CURVE = "device_memory"
MEMORY_CURVES = (MEMORY_CURVE, DEVICE_MEMORY_CURVE)
"""Their steps are places in `STAGE_NAMES`."""
STANDARD_CURVES = (TRAINING_CURVE, RATE_CURVE, GRADIENT_CURVE, PROBE_CURVE, *MEMORY_CURVES)
"""Any other curve is a method's or a model's own."""

SAMPLE_FILE = "sample.txt"
"""In the folder of a run that stops after sampling."""


class Point(NamedTuple):
    step: int
    value: float
    seconds: float


class Status(TypedDict, total=False):
    """The fields of its own record that a run may set."""

    stage: str
    progress: float
    note: str
    metrics: Metrics
    seconds: dict[str, float]
    cache: dict[str, bool | None]
    tables: list[Table]
    sample: str
    machine: dict[str, str]
    code: str


@dataclass
class Update:
    """What has changed since the last one."""

    status: Status = field(default_factory=lambda: Status())
    points: dict[str, list[Point]] = field(default_factory=dict)
    rewind: dict[str, int] = field(default_factory=dict)
    """Before the points are added, these curves lose all past the given step."""

    def absorb(self, later: "Update") -> None:
        self.status |= later.status
        self.rewind |= later.rewind
        for name, points in later.points.items():
            self.points.setdefault(name, []).extend(points)


@dataclass(frozen=True)
class Outcome:
    state: State
    error: str | None = None
    bad_input: bool = False


@dataclass(frozen=True)
class Earlier:
    """What a resumed run's earlier attempts left in its record."""

    seconds: dict[str, float] = field(default_factory=dict)
    code: str = ""
