"""Runs and experiments, as the store gives them."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from agpt_core.base.tables import Table

State = Literal["queued", "running", "done", "failed", "stopped", "interrupted"]


@dataclass(frozen=True)
class Experiment:
    id: str
    command: str
    """What launched it: run, build, sample, train or eval."""
    preset: dict[str, Any]
    """With its overrides applied and every value resolved."""
    jobs: int | None
    scheduler: str | None
    environment: dict[str, str]
    """The launching shell's settings, since one supervisor serves many."""
    created: float


@dataclass(frozen=True)
class Run:
    id: str
    number: int
    """Its place among all runs, in order of launch."""
    experiment: str
    arm: str
    seed: int | None
    config: dict[str, Any]
    point: dict[str, Any]
    published: dict[str, float] | None
    memory_estimate: int
    state: State
    stage: str | None
    progress: float
    note: str
    error: str | None
    bad_input: bool
    pid: int | None
    attempt: int
    stop_wanted: bool
    threads: int
    metrics: dict[str, Any]
    seconds: dict[str, float]
    cache: dict[str, bool | None]
    """The cache entries that it uses, and whether each was a hit."""
    tables: list[Table]
    sample: str
    machine: dict[str, str]
    revision: int
    folder: Path

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def log_tail(self) -> str:
        """The last 100 kB."""
        if not self.log.is_file():
            return ""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - 100_000))
            return file.read().decode(errors="replace").rstrip()

    def to_json(self) -> dict[str, Any]:
        hidden = {"number", "bad_input", "stop_wanted", "revision"}
        return {k: v for k, v in asdict(self).items() if k not in hidden} | {
            "folder": str(self.folder)
        }
