"""Compares a kernel with its plain twin, on random inputs, in outputs and all gradients."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jssl.compute import Compute
from jssl.kernels.declaration import Example, Kernel, Sizes
from jssl.trees import Tree

MARGIN = 2  # A kernel's error may be this many times the plain path's.
_FLOAT32_ERROR = 5e-6  # What the order of float32 sums may cost. The plain path is its own reference there.


class Error(NamedTuple):
    """Distances from the float32 result, relative to its size."""

    overall: float
    worst_row: float


def obstacle(kernel: Kernel, compute: Compute, sizes: Sizes) -> str | None:
    """Why the kernel, as `compute` has it, must not be used at these sizes. None if it passes."""
    try:
        found, plain = errors(kernel, compute, sizes)
    except Exception as failure:  # Compilers and libraries raise all kinds.
        first_line = str(failure).strip().partition("\n")[0]
        return f"it raised {type(failure).__name__}: {first_line}"
    for name in found:
        for where, error, allowed in zip(("", " in its worst row"), found[name], plain[name], strict=True):
            if not math.isfinite(error):
                return f"its {name} is not finite"
            if not error <= (limit := MARGIN * max(allowed, _FLOAT32_ERROR)):
                return f"its {name} is off by {error:.1e}{where} (limit {limit:.1e})"
    return None


def errors(kernel: Kernel, compute: Compute, sizes: Sizes) -> tuple[dict[str, Error], dict[str, Error]]:
    """The kernel's errors and the plain path's, for each output and gradient."""
    example = kernel.example(np.random.default_rng(0), compute.dtype, **sizes)
    plain, alone = compute.with_kernels({}), compute.with_kernels({kernel.name: compute.choice[kernel.name]})
    in_float32 = {name: x.astype(np.float32) for name, x in example.inputs.items()}
    rng, shapes = np.random.default_rng(1), jax.eval_shape(lambda: example.function(plain, **example.inputs))
    weights = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32).astype(x.dtype), shapes)
    with jax.default_matmul_precision("highest"):
        exact = _results(example, dataclasses.replace(plain, dtype=jnp.float32), in_float32, weights)
    of_kernel, of_plain = (_results(example, path, example.inputs, weights) for path in (alone, plain))
    return _distances(of_kernel, exact), _distances(of_plain, exact)


def with_gradients(example: Example, compute: Compute) -> Callable[[Tree, Tree], tuple[Tree, Tree]]:
    """From the inputs and the outputs' gradients to the outputs and the inputs' gradients."""

    def run(inputs: Tree, weights: Tree) -> tuple[Tree, Tree]:
        outputs, backward = jax.vjp(lambda inputs: example.function(compute, **inputs), inputs)
        return outputs, backward(jax.tree.map(lambda weight, y: weight.astype(y.dtype), weights, outputs))[0]

    return jax.jit(run)


def _results(example: Example, compute: Compute, inputs: Tree, weights: Tree) -> dict[str, np.ndarray]:
    outputs, grads = with_gradients(example, compute)(inputs, weights)
    # Without a backward pass, as in a teacher, another kernel may run.
    alone = jax.jit(lambda inputs: example.function(compute, **inputs))(inputs)
    named = {"output": jax.tree.leaves(outputs)[-1], "output in inference": jax.tree.leaves(alone)[-1]}
    named |= {f"gradient for {name}": grad for name, grad in grads.items()}
    return {name: np.asarray(x).astype(np.float32).reshape(-1, x.shape[-1]) for name, x in named.items()}


def _distances(found: dict[str, np.ndarray], exact: dict[str, np.ndarray]) -> dict[str, Error]:
    def distance(x: np.ndarray, y: np.ndarray) -> Error:
        squares = np.square(x - y).sum(1) / max(np.square(y).sum(1).mean(), np.finfo(np.float32).tiny)
        return Error(math.sqrt(squares.mean()), math.sqrt(squares.max()))

    with np.errstate(all="ignore"):
        return {name: distance(found[name], exact[name]) for name in exact}
