"""Ordered parallel maps: threads for work that releases the GIL, and processes for work that holds it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Starting the processes takes about a second, and few threads rarely wait for the GIL.
_MIN_ITEMS_FOR_PROCESSES = 1000
_MIN_CORES_FOR_PROCESSES = 4


def count_available_cores() -> int:
    """Count the cores in this process's CPU affinity, unless FUNDUS_CORES overrides the count."""
    if core_limit := os.environ.get("FUNDUS_CORES"):  # set for concurrent jobs
        return int(core_limit)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Map `function` over `items` in order, with bounded prefetching to keep memory constant."""
    thread_count = min(count_available_cores(), 32)
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def map_in_processes(function: Callable[[T], R], items: Iterable[T], item_count: int) -> Iterator[R]:
    """`map` in order, for a picklable `function` made of many short NumPy and OpenCV calls."""
    if item_count < _MIN_ITEMS_FOR_PROCESSES or count_available_cores() < _MIN_CORES_FOR_PROCESSES:
        return map_in_threads(function, items)
    import joblib

    with joblib.parallel_config("loky", inner_max_num_threads=1, idle_worker_timeout=10):
        pool = joblib.Parallel(min(count_available_cores(), 64), batch_size=16, max_nbytes=None, return_as="generator")
        return pool(map(joblib.delayed(function), items))
