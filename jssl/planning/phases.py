"""Finds the programs that a run uses, such as one for each resolution, and the costliest of them."""

import collections
import random
from typing import NamedTuple

from jssl.trainer.program import Program

SAMPLED_STEPS = 2000


class Phase(NamedTuple):
    step: int  # The first sampled step that uses it.
    share: float  # Of the run's steps.
    matmul_flops: int  # On one device, in one step.


def find_phases(program: Program) -> list[Phase]:
    """Costliest first. Each is traced, but none is compiled."""
    run = range(program.config.train.start, program.config.train.end)
    # At random, because even steps could miss a phase that recurs with their period.
    sample = sorted({run[0], run[-1], *random.Random(0).sample(run, min(len(run), SAMPLED_STEPS))})
    steps_of = collections.defaultdict(list)
    for step in sample:
        steps_of[program.task.phase(step)].append(step)
    phases = [Phase(steps[0], len(steps) / len(sample), program.matmul_flops(steps[0])) for steps in steps_of.values()]
    return sorted(phases, key=lambda phase: -phase.matmul_flops)


def describe_batch(program: Program, step: int) -> dict[str, list[int]]:
    """The shapes of one group's arrays, which tell one phase from another."""
    feed = program.task.feed
    return {name: list(array.shape) for name, array in feed.spec(feed.variant(step)).items()}
