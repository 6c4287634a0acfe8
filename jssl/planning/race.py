"""Times each of our own kernels against its plain twin, at the sizes that a run calls it with."""

import logging
import statistics
from typing import Any

import jax
import numpy as np

from jssl.compute import Compute
from jssl.kernels import check, choice
from jssl.kernels.declaration import Example, Kernel, Sizes, calls_in
from jssl.planning import text, timing
from jssl.trainer.program import Program

logger = logging.getLogger(__name__)

LEAST_GAIN = 0.02  # Of the twin's time. Anything less may be noise.


def race(program: Program, steps: int, warm_up: int) -> dict[str, Any]:
    """The twins run as in `program`, which must have none of our kernels, and so with cuDNN where it is in use."""
    twin = program.layout.compute
    calls, results = calls_in(program.trace_phases(twin.with_kernels({}))), {}
    for name, kernel in choice.OWN.items():
        cases = [sizes for called, sizes in calls if called == name]
        reason = choice.unsupported(kernel, twin) if cases else "it suits none of this config's sizes"
        results[name] = {"skipped": reason} if reason else _of_kernel(kernel, twin, cases, steps, warm_up)
    overrides = [
        f"--config.train.{key}.{name}={value}"
        for name, result in results.items()
        if result.get("winner") is not None
        for key, value in (("kernel", "on"), ("kernel_tiling", result["winner"]))
    ]
    return {"kernels": results, "overrides": overrides, "interpreted": twin.interpret} | timing.environment(1)


def _of_kernel(kernel: Kernel, twin: Compute, cases: list[Sizes], steps: int, warm_up: int) -> dict[str, Any]:
    examples = [kernel.example(np.random.default_rng(0), twin.dtype, **sizes) for sizes in cases]
    plain, tilings = [_milliseconds(example, twin, steps, warm_up) for example in examples], []
    for number, tiling in enumerate(kernel.tilings):
        logger.info("Checking and timing the %s kernel with tiling %d.", kernel.name, number)
        compute = twin.with_kernels(twin.choice | {kernel.name: number})
        failed = next(filter(None, (check.obstacle(kernel, compute, kernel.for_check(x)) for x in cases)), None)
        times = None if failed else [_milliseconds(example, compute, steps, warm_up) for example in examples]
        tilings.append({"tiling": tiling._asdict(), "failed": failed, "ms": times})
    return {"cases": cases, "twin_ms": plain, "tilings": tilings, "winner": winner(plain, [x["ms"] for x in tilings])}


def winner(twin: list[list[float]], tilings: list[Any]) -> int | None:
    """The fastest tiling over all cases, if it beats the twin. A step runs passes with and without gradients."""
    totals = {number: np.sum(times) for number, times in enumerate(tilings) if times}
    best = min(totals, key=totals.__getitem__, default=None)
    return best if best is not None and totals[best] < (1 - LEAST_GAIN) * np.sum(twin) else None


def _milliseconds(example: Example, compute: Compute, steps: int, warm_up: int) -> list[float]:
    """Of a forward pass alone, and of one with its backward pass."""
    inputs = jax.device_put(example.padded(compute) if example.padded else example.inputs)
    forward, both = jax.jit(lambda inputs: example.function(compute, **inputs)), check.with_gradients(example, compute)
    weights = forward(inputs)  # Random enough. A GPU multiplies zeros faster than real data.
    calls = (lambda: forward(inputs)), (lambda: both(inputs, weights))
    return [1000 * statistics.median(timing.durations(call, steps, 1 + warm_up)) for call in calls]


def describe(report: dict[str, Any]) -> str:
    rows, notes = [("Kernel", "Sequences x tokens", "Tiling", "Forward, ms", "With backward, ms", "Speed-up")], []
    for name, result in report["kernels"].items():
        notes += [f"{name} was skipped: {result['skipped']}."] if "skipped" in result else []
        tilings = dict(enumerate(result.get("tilings", [])))
        notes += [f"{name}, tiling {n}, failed its check: {x['failed']}." for n, x in tilings.items() if x["failed"]]
        for index, sizes in enumerate(result.get("cases", [])):
            twin = result["twin_ms"][index]
            for label, ms in ({"twin": twin} | {str(n): x["ms"][index] for n, x in tilings.items() if x["ms"]}).items():
                shape, gain = f"{sizes['batch']} x {sizes['tokens']}", f"{sum(twin) / sum(ms):.2f}"
                rows.append((name, shape, label, text.figure(ms[0]), text.figure(ms[1]), gain))
    if report["interpreted"]:
        notes.append("Without a GPU the kernels are interpreted, so these times say nothing about their speed.")
    overrides = "\n  ".join(report["overrides"])
    notes.append(f"These overrides win:\n  {overrides}" if overrides else "No kernel beats its twin here.")
    parts = [text.table(rows, "<<<>>>")] * (len(rows) > 1)
    return "\n\n".join([*parts, "\n".join(notes), text.table(text.environment(report), "<<")])
