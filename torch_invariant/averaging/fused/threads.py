"""Runs compiled jobs on as many threads as torch uses."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch

from .lanes import lane_count

Job = TypeVar("Job")
Result = TypeVar("Result")

# Work is counted in terms of a narrow input, of which a core does about a billion a second.
_WORTH_THREADS = 1_500_000
_MAX_JOB = 50_000_000  # an interrupt waits for one job
_MAX_PENDING = 256  # bounds the results that wait to be summed


def divide(work: float) -> tuple[int, float]:
    """How many threads this much work deserves, and how much of it to put in one job."""
    threads = torch.get_num_threads() if work > _WORTH_THREADS else 1
    return threads, min(_MAX_JOB, work / (6 * threads) if threads > 1 else _MAX_JOB)


def run_all(jobs: Sequence[Job], run: Callable[[Any, Job], Result], scratches: Sequence[Any]) -> Iterator[Result]:
    """The results of all jobs, in order, from one thread for each scratch. The calling thread works too."""
    for first in range(0, len(jobs), _MAX_PENDING):
        waiting = deque(enumerate(jobs[first : first + _MAX_PENDING]))
        results: dict[int, Result] = {}

        def drain(scratch: Any, waiting: deque = waiting, results: dict = results) -> None:
            while True:
                try:
                    number, job = waiting.popleft()
                except IndexError:
                    return
                results[number] = run(scratch, job)

        helpers = [_pool(os.getpid()).submit(drain, scratch) for scratch in scratches[1:]]
        try:
            drain(scratches[0])
        finally:
            waiting.clear()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        yield from (results[number] for number in sorted(results))


def run_over(loop: Callable[..., None], size: int, work_each: float, arguments: tuple, vectors: int = 0) -> None:
    """Call ``loop(*arguments, scratch, start, stop)`` on runs of ``size`` entries, with a scratch of ``vectors``."""
    dtype = arguments[0].dtype
    (threads, work), lanes = divide(size * work_each), lane_count(dtype)
    step = lanes * max(1, int(work / work_each / lanes))
    jobs = [(start, min(start + step, size)) for start in range(0, size, step)]
    scratches = [aligned(dtype, vectors, lanes) for _ in range(min(threads, len(jobs)))]
    list(run_all(jobs, lambda scratch, job: loop(*arguments, scratch, *job), scratches))


def aligned(dtype: np.dtype, *shape: int) -> np.ndarray:
    """Empty memory from torch, which aligns it to cache lines."""
    return torch.empty(shape, dtype=torch.float64 if dtype.itemsize == 8 else torch.float32, device="cpu").numpy()


def carved(dtype: np.dtype, *counts: int) -> list[np.ndarray]:
    """Empty arrays with these numbers of vectors, from one allocation."""
    vectors = aligned(dtype, sum(counts), lane_count(dtype))
    return [vectors[stop - count : stop] for count, stop in zip(counts, accumulate(counts), strict=True)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torch_invariant")
