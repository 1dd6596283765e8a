"""Reads the public data sets of the examples, from the folder that TORCH_INVARIANT_DATA names."""

import os
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

GRID_INPUTS = [f"{quantity}{node}" for quantity in ("tau", "p", "g") for node in range(1, 5)]
ETHANOL_ATOM_SWAPS = [[0, 1, 2, 3, 4, 5, 7, 6, 8], [0, 1, 2, 4, 3, 6, 5, 7, 8]]
ATOM_PAIRS = list(combinations(range(9), 2))


def find(name, source):
    path = Path(os.environ.get("TORCH_INVARIANT_DATA", ".")) / name
    if not path.is_file():
        sys.exit(f"{path} is missing. Download it from {source}, and set TORCH_INVARIANT_DATA to its folder.")
    return path


def grid_stability():
    """10,000 simulated power grids of one producer and three consumers (Arzamasov, Böhm and Jochem, 2018)."""
    path = find("Data_for_UCI_named.csv", 'the UCI repository\'s "Electrical Grid Stability Simulated Data"')
    try:
        table = pd.read_csv(path, usecols=[*GRID_INPUTS, "stab"], dtype=float).dropna(how="all")
    except ValueError as error:
        sys.exit(f"Cannot read {path} ({error}). Use the file as published: UTF-8, with commas and decimal points.")
    return table[GRID_INPUTS], table["stab"]


def molecule(name, split):
    """1,000 frames of revised MD17, in Å and kcal/mol (Christensen and von Lilienfeld, 2020)."""
    with np.load(find(f"rmd17_{name}_{split}_01.npz", "github.com/andersx/rmd17-npz")) as frames:
        return dict(frames)


def ethanol(split):
    """Inverse distances and energies."""
    frames = molecule("ethanol", split)
    first, second = frames["coords"][:, ATOM_PAIRS].transpose(2, 0, 1, 3)
    return 1 / np.linalg.norm(first - second, axis=-1), frames["energies"]


def on_pairs(atoms):
    """How a reordering of ethanol's atoms reorders their distances."""
    return [ATOM_PAIRS.index(tuple(sorted((atoms[i], atoms[j])))) for i, j in ATOM_PAIRS]
