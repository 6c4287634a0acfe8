"""Finds the programs that a run uses, such as one for each resolution, and the costliest of them."""

from typing import NamedTuple

from jssl.trainer.program import Program


class Phase(NamedTuple):
    step: int  # The first sampled step that uses it.
    share: float  # Of the run's steps.
    matmul_flops: int  # On one device, in one step.


def find_phases(program: Program) -> list[Phase]:
    """Costliest first. Each is traced, but none is compiled."""
    sampled = program.sampled_phases()
    phases = [Phase(x[0], len(x) / sum(map(len, sampled)), program.matmul_flops(x[0])) for x in sampled]
    return sorted(phases, key=lambda phase: -phase.matmul_flops)


def describe_batch(program: Program, step: int) -> dict[str, list[int]]:
    """The shapes of one group's arrays, which tell one phase from another."""
    feed = program.task.feed
    return {name: list(array.shape) for name, array in feed.spec(feed.variant(step)).items()}
