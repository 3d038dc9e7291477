"""Threads for kernels that release the GIL."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@functools.cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="agpt")


def parallel_map(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int,
    progress: Callable[[float], None] | None = None,
) -> list[Result]:
    """`work` of each item, in order. The caller works too, and it alone calls `progress`."""
    results: list[Any] = [None] * len(items)
    waiting = iter(range(len(items)))

    def drain(report: Callable[[float], None] | None) -> None:
        try:
            for index in waiting:
                results[index] = work(items[index])
                if report:
                    report((index + 1) / len(items))
        finally:
            for _ in waiting:  # after an error, leave the others nothing to start
                pass

    helping = [
        _helpers(threads - 1).submit(drain, None) for _ in range(min(threads, len(items)) - 1)
    ]
    try:
        drain(progress)
    except BaseException:
        wait(helping)
        raise
    for helper in helping:
        helper.result()
    return results
