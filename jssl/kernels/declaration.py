"""How an optional kernel declares itself, and how a traced program tells the sizes at which it calls one."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.typing import DTypeLike

from jssl.compute import Compute
from jssl.kernels.launch import Launch, Tiling
from jssl.trees import Tree

Sizes = dict[str, Any]  # Plain numbers and flags. `batch` counts sequences, and `tokens` is their length.

_MARK = "jssl kernel "


class Example(NamedTuple):
    """A call of an operation on random inputs."""

    function: Callable[..., Tree]  # Of a Compute, which decides whether the kernel runs, and of the inputs.
    inputs: dict[str, np.ndarray]  # Each gets a gradient. Those in the compute dtype follow it to float32.
    # Inputs with the padding that a model adds once, so that a timing does not count adding it.
    padded: Callable[[Compute], dict[str, np.ndarray]] | None = None


def small_batch(sizes: Sizes) -> Sizes:
    return sizes | {"batch": 3}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Kernel:
    name: str
    example: Callable[..., Example]  # Of a random generator, the dtype and the sizes.
    sizes: Sizes  # For the check, if a run's programs do not call the kernel.
    for_check: Callable[[Sizes], Sizes] = small_batch  # Makes a call's sizes cheap to check.
    tilings: tuple[Tiling, ...] = (Tiling(0),)  # The first is the default.
    families: tuple[str, ...] = ("hopper",)  # The GPUs that it is built for.
    default_on: tuple[str, ...] = ()  # Where `auto` takes it. Add a family once it has been timed there, and won.

    def launch(self, compute: Compute) -> Launch | None:
        """None if the plain twin is to run."""
        tiling = dict(compute.kernels).get(self.name)
        return None if tiling is None else Launch(self.tilings[tiling], compute.interpret)

    def mark(self, result: jax.Array, **sizes: Any) -> jax.Array:
        """Leaves the arguments of `example` in the traced program, wherever the kernel could run. The compiled
        program is unchanged."""
        return checkpoint_name(result, _MARK + json.dumps([self.name, sizes]))


def calls_in(programs: Iterable[core.ClosedJaxpr]) -> list[tuple[str, Sizes]]:
    """The distinct kernels and sizes that these programs could call."""
    names = {equation.params["name"] for equation in equations(programs) if equation.primitive.name == "name"}
    found = [name.removeprefix(_MARK) for name in names if name.startswith(_MARK)]
    return [(name, sizes) for name, sizes in map(json.loads, sorted(found))]


def equations(programs: Iterable[core.ClosedJaxpr]) -> Iterator[core.JaxprEqn]:
    """At every depth. A jaxpr that several equations share, as unrolled blocks do, is visited once."""
    waiting, seen = [program.jaxpr for program in programs], set()
    while waiting:
        if (jaxpr := waiting.pop()) not in seen:
            seen.add(jaxpr)
            yield from jaxpr.eqns
            waiting += [inner for equation in jaxpr.eqns for inner in core.jaxprs_in_params(equation.params)]


def normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike, scale: float = 1.0) -> np.ndarray:
    return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)
