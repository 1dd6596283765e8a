"""sGDML 1.0.3 on given frames, through its own classes."""

import logging

import numpy as np
import torch
from sgdml.predict import GDMLPredict
from sgdml.train import GDMLTrain

import torch_invariant as ti

logging.disable(logging.WARNING)
SIGMAS = range(10, 100, 10)


def train(frames, count, sigma, use_torch=True):
    charges = frames["nuclear_charges"]
    permutations = ti.molecules.atom_permutations(charges, frames["coords"]).orbit(torch.arange(len(charges))).numpy()
    data = {"z": charges, "R": frames["coords"][:count], "E": frames["energies"][:count], "F": frames["forces"][:count]}
    data |= {"name": np.array("molecule"), "theory": np.array("DFT")}
    trainer = GDMLTrain(use_torch=use_torch)
    return trainer.train(trainer.create_task(data, count, data, 0, sigma, perms=permutations))


def predictor(model, use_torch=True):
    inner = GDMLPredict(model, use_torch=use_torch, max_processes=1)
    return lambda coords: inner.predict(coords.reshape(len(coords), -1))


def search(frames, count):
    """The model of the sigma that does best on the last 200 training frames."""

    def error(model):
        return np.abs(predictor(model)(frames["coords"][-200:])[1] - frames["forces"][-200:].reshape(200, -1)).mean()

    return min((train(frames, count, sigma) for sigma in SIGMAS), key=error)
