"""Workspaces with a cache. A run's also gathers what its stages report."""

import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

from agpt_core.base.fingerprint import code_fingerprint
from agpt_core.base.machine import peak_resident_mb, resident_mb
from agpt_core.base.tables import Table
from agpt_core.base.workspace import Arrays, Workspace
from agpt_core.experiment.cache import Cache
from agpt_core.experiment.metrics import Metrics
from agpt_core.experiment.outcome import (
    DEVICE_MEMORY_CURVE,
    MEMORY_CURVE,
    SHARED_STAGES,
    STAGE_NAMES,
    Earlier,
    Point,
    Status,
    Update,
)

# No plugin can affect what these build, so a plugin's runs share it with all others.
_PREPARING = ("agpt_core.text.", "agpt_core.evaluation.")
_BELOW_PLUGINS = (*_PREPARING, "agpt_core.trie.", "agpt_core.synthesis.source")


def log(message: str) -> None:
    with suppress(OSError):  # the disk may be what failed
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}", file=sys.stderr, flush=True)


class Stopped(BaseException):
    """Unwinds work that was told to stop. No plugin's `except Exception` catches it."""


class Pruned(BaseException):
    """Unwinds a search's trial whose loss is above its pruning threshold."""


class CachingWorkspace(Workspace):
    """An entry's key holds its inputs, and a fingerprint of the code that builds it."""

    def __init__(self, cache: Cache, threads: int = 1) -> None:
        super().__init__(threads)
        self.cache = cache
        self.scratch = cache.scratch
        self.plugin_fingerprint = ""

    def entry_name(self, kind: str, inputs: Mapping[str, Any], build: Callable[[], Arrays]) -> str:
        module = (build.func if isinstance(build, functools.partial) else build).__module__
        code = code_fingerprint(module)
        if not module.startswith(_BELOW_PLUGINS):
            code += self.plugin_fingerprint
        return self.cache.name(kind, {"inputs": dict(inputs), "code": code})

    def cached(self, kind: str, inputs: Mapping[str, Any], build: Callable[[], Arrays]) -> Arrays:
        arrays, _ = self.cache.get(self.entry_name(kind, inputs, build), build)
        return arrays


class RunWorkspace(CachingWorkspace):
    """Stages call it from the main thread, while another thread calls `flush`."""

    def __init__(
        self,
        folder: Path,
        cache: Cache,
        send: Callable[[Update], None],
        earlier: Earlier | None = None,
    ) -> None:
        super().__init__(cache)
        self.folder = folder
        self.send = send
        self.earlier = earlier or Earlier()
        self.seconds = dict(self.earlier.seconds)
        self.metrics = Metrics()
        self.stage_name = STAGE_NAMES[0]
        self.stop_wanted = False
        self.has_work_to_save = False
        """While this is set, a stop waits for the stage to save a checkpoint."""
        self.inputs_are_copies = False
        """Temporary copies, as on a cluster, so their text is not worth caching."""
        self._uses_cache = True
        self._cache_hits: dict[str, bool | None] = {}
        self._tables: list[Table] = []
        self._timed_since: float | None = None
        self._pending = Update()
        self._lock = threading.RLock()
        self._sending = threading.Lock()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        if name != self.stage_name or not self.seconds:
            log(name)
        with self._lock:
            self.stage_name = name
            self._timed_since = time.perf_counter()
            self.show(stage=name, progress=0.0, note="")
        try:
            self.flush()
            yield
        finally:
            with self._lock:
                self._count_time()
                self._sample_memory()
                self._timed_since = None
                self.has_work_to_save = False

    def _count_time(self) -> None:
        if self._timed_since is not None:
            now = time.perf_counter()
            before = self.seconds.get(self.stage_name, 0)
            self.seconds[self.stage_name] = before + now - self._timed_since
            self._timed_since = now

    def _sample_memory(self) -> None:
        now = resident_mb()
        point = Point(STAGE_NAMES.index(self.stage_name), now, sum(self.seconds.values()))
        self._pending.points.setdefault(MEMORY_CURVE, []).append(point)
        if self.metrics.device_mb:
            on_device = point._replace(value=self.metrics.device_mb)
            self._pending.points.setdefault(DEVICE_MEMORY_CURVE, []).append(on_device)
        self.record(rss_mb=now, peak_rss_mb=max(now, peak_resident_mb()))
        if self.stage_name not in SHARED_STAGES:
            working = now - (self.metrics.compile_mb or 0)
            self.record(working_rss_mb=max(working, self.metrics.working_rss_mb or 0))

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """The compiler keeps its memory, so what is taken in here is no part of a run's cost."""
        before = resident_mb()
        yield
        self.record(compile_mb=max(0.0, resident_mb() - before))

    def progress(self, fraction: float, note: str = "") -> None:
        self.show(progress=fraction, note=note)
        if self.stop_wanted:
            raise Stopped

    def curve(self, name: str, step: int, value: float) -> None:
        if not math.isfinite(value):  # the run is about to fail, and will say so
            return
        with self._lock:
            self._count_time()
            point = Point(step, float(value), self.seconds.get(self.stage_name, 0.0))
            self._pending.points.setdefault(name, []).append(point)

    def rewind(self, step: int, *curves: str) -> None:
        with self._lock:
            self._pending.rewind |= dict.fromkeys(curves, step)

    def show(self, **status: Unpack[Status]) -> None:
        with self._lock:
            self._pending.status |= status

    def record(self, **metrics: Any) -> None:
        """Each name is one that `Metrics` declares."""
        with self._lock:
            self.metrics = self.metrics.updated(**metrics)

    def table(self, table: Table) -> None:
        self._tables.append(table)
        self.show(tables=list(self._tables))

    def bypass_cache(self) -> None:
        """From now on, rebuild everything and cache nothing."""
        self._uses_cache = False

    def cached(self, kind: str, inputs: Mapping[str, Any], build: Callable[[], Arrays]) -> Arrays:
        if not self._uses_cache or (kind == "text" and self.inputs_are_copies):
            return build()
        if build.__module__.startswith(_PREPARING):  # the launch has done it, for every run alike
            return super().cached(kind, inputs, build)

        def build_afresh() -> Arrays:
            self.rewind(0, kind)  # its training curve, if an earlier attempt began one
            return build()

        name = self.entry_name(kind, inputs, build)
        self._cache_hits.setdefault(name, None)
        self.show(cache=dict(self._cache_hits))
        arrays, hit = self.cache.get(name, build_afresh)
        built_earlier_in_this_run = self._cache_hits[name] is False
        self._cache_hits[name] = hit and not built_earlier_in_this_run
        self.show(cache=dict(self._cache_hits))
        return arrays

    def silenced(self) -> AbstractContextManager[object]:
        """No flush happens inside this."""
        return self._sending

    def flush(self, *, with_memory: bool = False) -> None:
        """Send the pending update. If that fails, it stays pending."""
        with self._sending:
            update = self._take_pending(with_memory)
            try:
                self.send(update)
            except BaseException:
                with self._lock:
                    update.absorb(self._pending)
                    self._pending = update
                raise

    def _take_pending(self, with_memory: bool) -> Update:
        with self._lock:
            self._count_time()
            if with_memory:
                self._sample_memory()
            self.show(metrics=self.metrics, seconds=dict(self.seconds))
            update = self._pending
            self._pending = Update()
        return update
