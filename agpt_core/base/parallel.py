"""A thread pool for kernels that release the GIL."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class _Pool:
    """The process's shared thread pool. It grows when a caller asks for more threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._size = 0
        self._executor = ThreadPoolExecutor(1)

    def start(self, task: Callable[[], None], copies: int) -> list[Future[None]]:
        with self._lock:
            if copies > self._size:
                self._executor.shutdown(wait=False)
                self._executor = ThreadPoolExecutor(copies, thread_name_prefix="agpt")
                self._size = copies
            return [self._executor.submit(task) for _ in range(copies)]


_POOL = _Pool()


def parallel_map(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int,
    progress: Callable[[float], None] | None = None,
) -> list[Result]:
    """Apply `work` to each item, keeping order. The caller also works, and calls `progress`."""
    if not progress and (threads < 2 or len(items) < 2):
        return [work(item) for item in items]  # the fast path: a training step calls this
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))

    def drain(report: Callable[[float], None] | None = None) -> None:
        try:
            for index in pending:
                results[index] = work(items[index])
                if report:
                    report((index + 1) / len(items))
        finally:
            for _ in pending:  # after an error, drain the queue so other threads stop
                pass

    extra_threads = min(threads, len(items)) - 1
    if extra_threads < 1:
        drain(progress)
        return results
    futures = _POOL.start(drain, extra_threads)
    try:
        drain(progress)
    except BaseException:
        wait(_started(futures))
        raise
    for future in _started(futures):
        future.result()
    return results


def parallel_stream(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[tuple[Item, Result]]:
    """Yield `(item, work(item))` in order, with only a few items per thread in memory."""
    pending = iter(items)
    while batch := list(islice(pending, 4 * threads)):
        yield from zip(batch, parallel_map(work, batch, threads), strict=True)


def _started(futures: list[Future[None]]) -> list[Future[None]]:
    """Cancel the futures that have not started: they may be queued behind their own caller."""
    return [future for future in futures if not future.cancel()]
