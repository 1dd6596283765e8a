"""Times one likelihood-and-gradient step beside invariantkernels, and checks that both give the same numbers.

Usage: python benchmarks/training_step.py [part of a case's name]
"""

import sys
import time
from statistics import median

import torch
from cases import CASES

ROUNDS = 3


def seconds(step, budget=0.5):
    """The times of as many calls as fit the budget, and of one at least."""
    times = []
    while sum(times) < budget:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


print("| case | ours, ms | peer, ms | ratio | GPyTorch with no symmetry, ms |\n|---|---|---|---|---|")
for name, case in CASES.items():
    if len(sys.argv) > 1 and sys.argv[1] not in name:
        continue
    steps = [case.ours(), case.peer(), case.plain()]
    results = [step() for step in steps]  # also compiles and warms up
    torch.testing.assert_close(results[0], results[1], rtol=1e-5, atol=1e-7)
    # Taking turns spreads the machine's noise over all three.
    rounds = [[median(seconds(step)) for step in steps] for _ in range(ROUNDS)]
    ours, peer, plain = (1e3 * median(times) for times in zip(*rounds, strict=True))
    print(f"| {name} | {ours:,.1f} | {peer:,.0f} | {peer / ours:.1f}× | {plain:,.1f} |", flush=True)
