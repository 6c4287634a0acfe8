"""Estimates from a step that was compiled for GPUs, but not run. Figures are for one device and one step."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jssl.planning import cost, hlo
from jssl.planning.gpus import Gpu, Target
from jssl.trainer import batches, flops
from jssl.trainer.program import Program
from jssl.trees import Tree

# The running step's batch, the one before it, whose metrics are not yet read, and those that are fetched ahead.
_RESIDENT_BATCHES = 2 + batches.PREFETCH


class Memory(NamedTuple):
    """Bytes."""

    state: int
    batches: int
    temporaries: int = 0  # Activations, gradients and gathered weights.


def resident_memory(program: Program, step: int) -> Memory:
    """What shapes alone tell."""
    return Memory(_bytes_on_device(program.shapes), _RESIDENT_BATCHES * _bytes_on_device(program.batch_shapes(step)))


def compiled_memory(program: Program, step: int) -> Memory:
    sizes: Any = program.compiled(step).memory_analysis()
    new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return resident_memory(program, step)._replace(temporaries=sizes.temp_size_in_bytes + new_outputs)


def kernels_of(program: Program, step: int) -> list[cost.Kernel]:
    module = hlo.parse(program.compiled(step).as_text() or "")
    return cost.kernels(module, flops.pallas_costs(program.trace(step).jaxpr))


def roofline(kernels: Sequence[cost.Kernel], gpu: Gpu) -> dict[str, Any]:
    by_kind = dict.fromkeys(("matrix products", "attention", "collectives", "other"), 0.0)
    for kernel in kernels:
        by_kind[kernel.kind] += kernel.seconds(gpu)
    used = {"pallas" if kernel.is_pallas else "cudnn" for kernel in kernels if kernel.kind == "attention"}
    return {
        "matmul_tflop": sum(kernel.calls * kernel.flops for kernel in kernels) / 1e12,
        "memory_traffic_gb": sum(kernel.calls * kernel.bytes for kernel in kernels) / 1e9,
        "kernel_calls": sum(kernel.calls for kernel in kernels),
        "attention": " and ".join(sorted(used)) or "xla",
        "roofline_seconds": sum(by_kind.values()),
        "roofline_seconds_by_kind": by_kind,
    }


def communication(kernels: Sequence[cost.Kernel], target: Target) -> dict[str, Any]:
    calls: collections.Counter[Any] = collections.Counter()
    overlapping = calls.copy()
    for kernel in kernels:
        if kernel.collective and len(kernel.collective.group) > 1:
            calls[kernel.collective] += kernel.calls
            overlapping[kernel.collective] += kernel.calls * kernel.overlaps_backward
    rows = [
        {
            "operation": collective.operation,
            "devices": len(collective.group),
            "between_nodes": max(collective.group) // target.per_node > min(collective.group) // target.per_node,
            "arrays": list(map(str, collective.arrays)),
            "calls": count,
            "calls_beside_backward_pass": overlapping[collective],
            "bytes": round(count * collective.sent_bytes),
            "seconds": count * collective.seconds(target),
        }
        for collective, count in calls.items()
    ]
    return {
        "collective_bytes": sum(row["bytes"] for row in rows),
        "collective_seconds": sum(row["seconds"] for row in rows),
        "collectives": sorted(rows, key=lambda row: -row["bytes"]),
    }


def _bytes_on_device(shapes: Tree) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
