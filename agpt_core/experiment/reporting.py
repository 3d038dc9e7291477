"""A run's workspace. It gathers what the stages report, for whoever passes it on."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from agpt_core.base.machine import peak_resident_mb, resident_mb
from agpt_core.base.tables import Table
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.experiment.cache import Cache

STAGES = ("compile", "corpus", "build", "sample", "train", "eval")
# What no plugin has a hand in, so that its runs share these with all others.
_PLUGIN_FREE = {"trie", "profile", "leaves", "tails", "tokenizer", "tokens"}


def log(message: str) -> None:
    with suppress(OSError):  # the disk may be what failed
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}", file=sys.stderr, flush=True)


class Stopped(BaseException):
    """Unwinds a run that was told to stop. No plugin's `except Exception` catches it."""


@dataclass
class Update:
    """What changed since the last one. It is plain JSON, so it can cross a network."""

    fields: dict[str, Any] = field(default_factory=dict)
    points: dict[str, list[tuple[int, float, float]]] = field(default_factory=dict)
    """Step, value and seconds, by curve. The memory curve's step is the stage's number."""
    rewind: dict[str, int] = field(default_factory=dict)
    """Before the points are added, these curves lose all past the given step."""


class RunWorkspace(Workspace):
    """Stages call it from the main thread, while another thread calls `flush`."""

    def __init__(
        self,
        folder: Path,
        cache: Cache,
        send: Callable[[Update], None],
        seconds: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__()
        self.folder, self.cache, self.send = folder, cache, send
        self.plugin_checksums: list[str] = []
        self.stop_wanted = False
        self.uses_cache = True
        self.stage_name = STAGES[0]
        self.seconds = dict(seconds or {})
        self.metrics: dict[str, Any] = {}
        self._tables: list[Table] = []
        self._cache_hits: dict[str, bool | None] = {}
        self._since: float | None = None
        self._pending = Update()
        self._lock, self._sending = threading.RLock(), threading.Lock()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        before = self.stage_name if self.seconds else None
        self._switch(name, running=True)
        try:
            if name != before:
                log(name)
            self.flush()
            yield
        finally:
            self._switch(name, running=False)

    def _switch(self, name: str, *, running: bool) -> None:
        with self._lock:
            self._count_time()
            if self._since is not None:
                self._note_memory()
            self.stage_name, self._since = name, time.perf_counter() if running else None
            if running:
                self._pending.fields |= {"stage": name, "progress": 0.0, "note": ""}

    def _count_time(self) -> None:
        if self._since is not None:
            before, self._since = self._since, time.perf_counter()
            self.seconds[self.stage_name] = (
                self.seconds.get(self.stage_name, 0) + self._since - before
            )

    def _note_memory(self) -> None:
        now, stage = resident_mb(), STAGES.index(self.stage_name)
        self._pending.points.setdefault("memory", []).append(
            (stage, now, sum(self.seconds.values()))
        )
        self.metrics |= {"rss_mb": now, "peak_rss_mb": max(now, peak_resident_mb())}
        if stage > STAGES.index("build"):  # the same whether or not the cache was hit
            self.metrics["working_rss_mb"] = max(now, self.metrics.get("working_rss_mb", 0))

    def progress(self, fraction: float, note: str = "") -> None:
        self.show(progress=fraction, note=note)
        if self.stop_wanted:
            raise Stopped

    def curve(self, name: str, step: int, value: float) -> None:
        if not math.isfinite(value):  # the run is about to fail, and will say so
            return
        with self._lock:
            self._count_time()
            point = step, float(value), self.seconds.get(self.stage_name, 0.0)
            self._pending.points.setdefault(name, []).append(point)

    def rewind(self, step: int, *curves: str) -> None:
        with self._lock:
            self._pending.rewind |= dict.fromkeys(curves, step)

    def show(self, **fields: Any) -> None:
        with self._lock:
            self._pending.fields |= fields

    def record(self, **metrics: Any) -> None:
        with self._lock:
            self.metrics |= metrics

    def table(self, table: Table) -> None:
        self._tables.append(table)
        self.show(tables=list(self._tables))

    def cached(self, kind: str, inputs: Mapping[str, Any], build: Callable[[], Arrays]) -> Arrays:
        if not self.uses_cache:
            return build()
        if self.plugin_checksums and kind not in _PLUGIN_FREE:
            inputs = {**inputs, "plugins": self.plugin_checksums}
        name = self.cache.name(kind, inputs)

        def build_afresh() -> Arrays:
            self.rewind(0, kind)  # its training curve, if an earlier attempt began one
            return build()

        self._cache_hits.setdefault(name, None)
        self.show(cache=dict(self._cache_hits))
        arrays, hit = self.cache.get(name, build_afresh)
        self._cache_hits[name] = hit and self._cache_hits[name] is not False
        self.show(cache=dict(self._cache_hits))
        return arrays

    def silenced(self) -> AbstractContextManager[object]:
        """No flush happens inside this."""
        return self._sending

    def flush(self, *, with_memory: bool = False) -> None:
        """Pass on what is pending. If that fails, it stays pending."""
        with self._sending:
            with self._lock:
                self._count_time()
                if with_memory:
                    self._note_memory()
                update, self._pending = self._pending, Update()
                update.fields |= {"metrics": dict(self.metrics), "seconds": dict(self.seconds)}
            try:
                self.send(update)
            except BaseException:
                with self._lock:
                    update.fields |= self._pending.fields
                    update.rewind |= self._pending.rewind
                    for name, points in self._pending.points.items():
                        update.points.setdefault(name, []).extend(points)
                    self._pending = update
                raise
