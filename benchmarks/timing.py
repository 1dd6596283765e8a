"""How the benchmarks time a call."""

import time
from statistics import median


def seconds(call, budget=1.0):
    """The median time of as many calls as fit the budget, and of one at least."""
    times = []
    while sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return median(times)


def timed(call, *arguments):
    """The result of one call, and its time."""
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start
