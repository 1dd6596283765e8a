"""Times one likelihood-and-gradient step beside invariantkernels, and checks that both give the same numbers.

Usage: python benchmarks/training_step.py [part of a case's name]
"""

import sys
from statistics import geometric_mean, median

import torch
from cases import CASES
from timing import seconds

ROUNDS = 3


ratios = []
print("| case | ours, ms | peer, ms | ratio | GPyTorch with no symmetry, ms |\n|---|---|---|---|---|")
for name, case in CASES.items():
    if len(sys.argv) > 1 and sys.argv[1] not in name:
        continue
    steps = [case.ours(), case.peer(), case.plain()]
    results = [step() for step in steps]  # also compiles and warms up
    torch.testing.assert_close(results[0], results[1], rtol=1e-5, atol=1e-7)
    # Taking turns spreads the machine's noise over all three.
    rounds = [[seconds(step, 0.5) for step in steps] for _ in range(ROUNDS)]
    ours, peer, plain = (1e3 * median(times) for times in zip(*rounds, strict=True))
    print(f"| {name} | {ours:,.1f} | {peer:,.0f} | {peer / ours:.1f}× | {plain:,.1f} |", flush=True)
    ratios.append(peer / ours)
print(f"\nThe geometric mean of the first four ratios is {geometric_mean(ratios[:4]):.1f}×.")
