"""The side of ntk.py that runs in the environment of neural-tangents. Takes a folder, and leaves its results there."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from neural_tangents import stax
from timing import seconds

jax.config.update("jax_enable_x64", True)
folder, SCALES = Path(sys.argv[1]), {"W_std": 2**0.5, "b_std": 0.1**0.5}
dense = stax.serial(*[stax.Dense(1, **SCALES), stax.Relu()] * 3, stax.Dense(1, **SCALES))[2]


def plain(x):
    return dense(x, None, "ntk")


def shifts_in_turn(x):
    return jax.lax.fori_loop(0, 32, lambda k, total: total + dense(x, jnp.roll(x, k, 1), "ntk"), 0 * x @ x.T) / 32


def shifts_at_once(x):
    return jax.vmap(lambda k: dense(x, jnp.roll(x, k, 1), "ntk"))(jnp.arange(32)).mean(0)


def pooled(x):
    # One convolution as wide as the input makes every shift; those of width 1 are the further layers.
    first = stax.Conv(1, (32,), padding="CIRCULAR", **SCALES)
    later = [stax.Relu(), stax.Conv(1, (1,), **SCALES)] * 2
    network = stax.serial(first, *later, stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1, **SCALES))
    return network[2](x[..., None], None, "ntk")


for name, ways in {"plain": [plain], "cyclic": [shifts_in_turn, shifts_at_once], "pooled": [pooled]}.items():
    x, compiled = jnp.array(np.load(folder / f"{name}.npy")), [jax.jit(way) for way in ways]
    values = [np.array(way(x)) for way in compiled]
    best = min(seconds(lambda way=way, x=x: way(x).block_until_ready(), 3) for way in compiled)
    np.savez(folder / f"{name}.npz", values=values[0], seconds=best)
