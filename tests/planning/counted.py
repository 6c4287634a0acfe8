"""A small transformer whose FLOPs can be counted by hand, and ways to run the commands."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp

from jssl import cli
from jssl.kernels.attention import attention

TOY = str(Path(__file__).with_name("toy.py"))
L, B, N, H, E = 3, 4, 16, 2, 32
D, F = H * E, 96

# Forward, for each token of each block: q, k and v; the scores and their mix of values; two layers.
_FORWARD = 2 * D * 3 * D + 2 * 2 * N * D + 2 * 2 * D * F
# The backward pass has two products for each one.
HAND_COUNT = 3 * L * B * N * _FORWARD


def gradient(scan, implementation="xla"):
    def block(x, weights):
        qkv, up, down = weights
        q, k, v = (part.reshape(B, N, H, E) for part in jnp.split(x @ qkv, 3, -1))
        return jnp.tanh(attention(q, k, v, N, implementation).reshape(B, N, D) @ up) @ down, None

    def loss(x, weights):
        if scan:
            x = jax.lax.scan(block, x, weights)[0]
        else:
            for layer in range(L):
                x = block(x, [w[layer] for w in weights])[0]
        return jnp.square(x.astype(jnp.float32)).sum()

    return jax.jit(jax.grad(loss, (0, 1)))


def arguments(dtype, sharding=None):
    x, *weights = (
        jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        for shape in [(B, N, D), (L, D, 3 * D), (L, D, F), (L, F, D)]
    )
    return x, weights


def report(capsys, *command):
    capsys.readouterr()
    cli.execute([*command, "--json"])
    return json.loads(capsys.readouterr().out)
